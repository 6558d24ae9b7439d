//! One socket's bytes, with or without TLS.

use std::{
    io::{self, BufRead, IoSlice, Write},
    mem::MaybeUninit,
    ops::Range,
};

use ferrolane_uct::{HostSpan, copy_bytes};
use rustls::Connection;
use smallvec::SmallVec;

use crate::{
    Socket,
    spans::{cut, scatter, source_of, span_of, total},
    tls,
};

/// The most plain bytes in a record of TLS.
const RECORD: usize = 16 << 10;
/// How many are encrypted for one system call.
const BATCH: usize = 8 * RECORD + 1024;
/// The sizes of the buffer for encrypted input, which grows when a call has filled it.
const INPUT: Range<usize> = 1024..64 << 10;
/// Joining this many bytes costs less than a call with a list.
const SHORT: usize = 512;

struct Encryption {
    session: Connection,
    input: Vec<u8>,
    /// The part of `input` that the session has not had.
    unread: Range<usize>,
    has_plain_bytes: bool,
}

pub(crate) struct Wire<S> {
    pub socket: S,
    /// How many bytes the socket has taken.
    pub written: u64,
    encryption: Option<Box<Encryption>>,
}

/// Lets a session write to the socket.
struct Output<'a, S>(&'a mut S);

impl<S: Socket> Write for Output<'_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let spans: SmallVec<[_; 16]> = parts.iter().take(16).map(|it| source_of(it)).collect();
        // SAFETY: the spans are borrowed slices.
        unsafe { self.0.push(&spans) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Copies bytes that others may be writing, so that a reference to them is sound.
///
/// # Safety
/// The spans are readable.
unsafe fn gather<'a>(from: &[HostSpan], at: usize, into: &'a mut [MaybeUninit<u8>]) -> &'a [u8] {
    let (start, mut len) = (into.as_mut_ptr().cast::<u8>(), 0);
    // SAFETY: the cut is no longer than `into`, and the slice covers just what was written.
    unsafe {
        for span in cut(from, at..at + into.len()) {
            copy_bytes(span.address as *const u8, start.add(len), span.len);
            len += span.len;
        }
        std::slice::from_raw_parts(start, len)
    }
}

impl<S: Socket> Wire<S> {
    pub(crate) fn new(socket: S) -> Self {
        Self { socket, written: 0, encryption: None }
    }

    /// All further bytes pass through TLS.
    pub(crate) fn encrypt(&mut self, is_client: bool) -> io::Result<()> {
        let (session, input) = (tls::start(is_client)?, vec![0; INPUT.start]);
        let encryption = Encryption { session, input, unread: 0..0, has_plain_bytes: false };
        self.encryption = Some(Box::new(encryption));
        Ok(())
    }

    /// A value that only the two ends of this session of TLS have, or zeros if there is none. It is
    /// `None` during the session's handshake.
    pub(crate) fn binding(&self) -> Option<[u8; 32]> {
        let Some(encryption) = &self.encryption else { return Some([0; 32]) };
        let session = Some(&encryption.session).filter(|session| !session.is_handshaking())?;
        session.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None).ok()
    }

    /// Whether [`Self::pull`] can get further without the socket.
    #[inline]
    pub(crate) fn has_input(&self) -> bool {
        self.encryption.as_ref().is_some_and(|it| it.has_plain_bytes || !it.unread.is_empty())
    }

    /// Whether bytes that were taken still wait for the socket.
    #[inline]
    pub(crate) fn has_output(&self) -> bool {
        self.encryption.as_ref().is_some_and(|it| it.session.wants_write())
    }

    /// Writes the bytes that wait, and says whether none is left.
    pub(crate) fn flush(&mut self) -> io::Result<bool> {
        while let Some(it) = self.encryption.as_mut().filter(|it| it.session.wants_write()) {
            match it.session.write_tls(&mut Output(&mut self.socket))? {
                0 => return Ok(false),
                taken => self.written += taken as u64,
            }
        }
        Ok(true)
    }

    /// # Safety
    /// As for [`Socket::push`].
    pub(crate) unsafe fn push(&mut self, from: &[HostSpan]) -> io::Result<usize> {
        if self.encryption.is_some() {
            // SAFETY: the caller vouches for the spans.
            return unsafe { self.push_encrypted(from) };
        }
        // SAFETY: the caller vouches for the spans, and the joined bytes are ours.
        let taken = unsafe {
            match from.len() > 1 && total(from) <= SHORT {
                true => {
                    let mut joined = [MaybeUninit::uninit(); SHORT];
                    self.socket.push(&[source_of(gather(from, 0, &mut joined))])
                }
                false => self.socket.push(from),
            }
        }?;
        self.written += taken as u64;
        Ok(taken)
    }

    /// # Safety
    /// The spans are readable.
    #[inline(never)]
    unsafe fn push_encrypted(&mut self, from: &[HostSpan]) -> io::Result<usize> {
        let (mut record, mut taken, len) = ([MaybeUninit::uninit(); RECORD], 0, total(from));
        while self.flush()?
            && let Some(encryption) = self.encryption.as_mut().filter(|_| taken < len)
        {
            let end = len.min(taken + BATCH);
            while taken < end {
                // SAFETY: the caller vouches for the spans.
                let plain = unsafe { gather(from, taken, &mut record) };
                encryption.session.writer().write_all(plain)?;
                taken += plain.len();
            }
        }
        Ok(taken)
    }

    /// Fewer bytes than were asked for mean that the socket has been emptied.
    ///
    /// # Safety
    /// As for [`Socket::pull`].
    #[inline]
    pub(crate) unsafe fn pull(&mut self, into: &[HostSpan]) -> io::Result<usize> {
        // SAFETY: the caller vouches for the spans.
        unsafe {
            match &mut self.encryption {
                None => self.socket.pull(into),
                Some(encryption) => encryption.pull(&mut self.socket, into),
            }
        }
    }
}

impl Encryption {
    /// # Safety
    /// The spans are writable.
    unsafe fn pull(&mut self, socket: &mut impl Socket, into: &[HostSpan]) -> io::Result<usize> {
        let (room, mut got, mut is_drained) = (total(into), 0, false);
        while got < room {
            if self.has_plain_bytes {
                let mut reader = self.session.reader();
                // SAFETY: the caller vouches for the spans.
                let len = unsafe { scatter(reader.fill_buf()?, into, got) };
                reader.consume(len);
                self.has_plain_bytes = reader.fill_buf().is_ok_and(|rest| !rest.is_empty());
                got += len;
            } else if !self.unread.is_empty() {
                self.unread.start +=
                    self.session.read_tls(&mut &self.input[self.unread.clone()])?;
                let state = self.session.process_new_packets().map_err(tls::failed)?;
                // No peer of ours sends that alert, after which the session would take no input.
                if state.peer_has_closed() {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                self.has_plain_bytes = state.plaintext_bytes_to_read() > 0;
            } else if is_drained {
                break;
            } else {
                if self.unread.end == self.input.len() {
                    self.input.resize(INPUT.end.min(4 * self.input.len()), 0);
                }
                // SAFETY: the span is our buffer.
                self.unread = match unsafe { socket.pull(&[span_of(&mut self.input)]) } {
                    Ok(len) => 0..len,
                    // The socket stays broken, so the next call gets an error too.
                    Err(cause) if got > 0 && cause.kind() != io::ErrorKind::TimedOut => break,
                    Err(cause) => return Err(cause),
                };
                is_drained = self.unread.end < self.input.len();
            }
        }
        Ok(got)
    }
}
