//! Frames and descriptors over a socket that never blocks.
//!
//! A record is a [`Prefix`] and a body in postcard's format. The kernel passes at most 253
//! descriptors at a time, so a frame with more is preceded by records with no body.

use std::{
    collections::VecDeque,
    io::{IoSlice, IoSliceMut},
    mem::{MaybeUninit, offset_of},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use rustix::{
    io::Errno,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags,
    },
};
use socket2::Socket;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, little_endian::U32};

use super::frames::Frame;
use crate::{Error, ErrorKind, Result, uct::KeptFd};

const MAX_BODY: usize = 1 << 20;
const FDS_PER_RECORD: usize = 253;
const MAX_FD_BATCHES: usize = 64;
/// The connection fails if the peer leaves this many records unread.
const MAX_UNSENT: usize = 1 << 18;
/// About the most bytes of records that are joined for one system call.
const MOST_JOINED: usize = 32 << 10;
/// A send buffer that holds about ten records.
const NARROW_BUFFER: usize = 4096;
const ANCILLARY_SPACE: usize = rustix::cmsg_space!(ScmRights(FDS_PER_RECORD));

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Prefix {
    body_len: U32,
    fd_count: U32,
}

struct Unsent {
    bytes: Vec<u8>,
    fds: Vec<Arc<OwnedFd>>,
    /// Holds the descriptors instead of `fds` while the record waits behind others, since any
    /// number of records may wait for a stopped peer.
    kept: Vec<Arc<KeptFd>>,
}

impl Unsent {
    fn has_descriptors(&self) -> bool {
        !self.fds.is_empty() || !self.kept.is_empty()
    }
}

/// The first record. If it has no descriptors, it takes in those after it that have none either.
fn first_joined(unsent: &mut VecDeque<Unsent>) -> Option<&mut Unsent> {
    let mut first = unsent.pop_front()?;
    while !first.has_descriptors()
        && first.bytes.len() < MOST_JOINED
        && let Some(next) = unsent.pop_front_if(|next| !next.has_descriptors())
    {
        first.bytes.extend(next.bytes);
    }
    unsent.push_front(first);
    unsent.front_mut()
}

/// A frame with its descriptors. If either process ran out of descriptors, some or all are missing
/// from the end of the list.
pub(crate) type Delivery = (Frame, Vec<OwnedFd>);

/// Cuts what has arrived into frames.
#[derive(Default)]
pub(crate) struct Decoder {
    bytes: Vec<u8>,
    /// The descriptors of each record that has some.
    batches: VecDeque<Vec<OwnedFd>>,
    /// How many of the batches belong to the coming frame, and how many descriptors they should hold.
    claimed: (usize, usize),
}

impl Decoder {
    pub(crate) fn push(&mut self, bytes: &[u8], fds: Option<Vec<OwnedFd>>) -> Result<()> {
        self.bytes.extend_from_slice(bytes);
        self.batches.extend(fds);
        if self.batches.len() > MAX_FD_BATCHES {
            return Err(malformed("too many descriptors"));
        }
        Ok(())
    }

    pub(crate) fn next(&mut self) -> Result<Option<Delivery>> {
        while let Ok((prefix, rest)) = Prefix::read_from_prefix(&self.bytes) {
            let (body_len, fd_count) = (prefix.body_len.get() as usize, prefix.fd_count.get());
            if body_len > MAX_BODY {
                return Err(malformed(format!(
                    "{body_len} bytes are over the limit of {MAX_BODY}"
                )));
            }
            let Some(body) = rest.get(..body_len) else { break };
            let frame = (body_len > 0).then(|| postcard::from_bytes(body)).transpose();
            let frame = frame.map_err(malformed)?;
            self.bytes.drain(..size_of::<Prefix>() + body_len);
            self.claimed.0 += usize::from(fd_count > 0);
            self.claimed.1 += fd_count as usize;
            if self.claimed.0 > self.batches.len() || (frame.is_none() && fd_count == 0) {
                return Err(malformed("its descriptors are missing"));
            }
            if let Some(frame) = frame {
                let (batches, count) = std::mem::take(&mut self.claimed);
                let fds: Vec<_> = self.batches.drain(..batches).flatten().collect();
                return Ok(Some((frame, if fds.len() == count { fds } else { Vec::new() })));
            }
        }
        Ok(None)
    }
}

fn record(body: &[u8], fd_count: usize) -> Vec<u8> {
    let prefix =
        Prefix { body_len: (body.len() as u32).into(), fd_count: (fd_count as u32).into() };
    [prefix.as_bytes(), body].concat()
}

fn body_of(frame: &Frame) -> Vec<u8> {
    postcard::to_stdvec(frame).expect("frames always serialize")
}

/// The record of a frame that has no descriptors.
pub(super) fn encode(frame: &Frame) -> Vec<u8> {
    record(&body_of(frame), 0)
}

fn malformed(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("it sent a malformed control frame: {why}"))
}

fn broken(cause: Errno) -> Error {
    // Only a reset or a closed pipe shows that the peer has gone. A time-out or a local error does
    // not.
    let hung_up = matches!(cause, Errno::CONNRESET | Errno::PIPE);
    let kind = if hung_up { ErrorKind::PeerFailed } else { ErrorKind::Io };
    Error::new(kind, format!("the connection broke: {}", std::io::Error::from(cause)))
}

/// Shrinks the send buffer while descriptors are being sent, and restores it afterwards. That keeps
/// few descriptors in flight, which matters since all of a user's processes share one limit on
/// them.
fn fit_buffer(socket: &Socket, usual: &mut Option<usize>, for_descriptors: bool) {
    // Errors are ignored: at worst that limit is reached sooner.
    if for_descriptors && usual.is_none() {
        *usual = socket.send_buffer_size().ok();
        let _ = socket.set_send_buffer_size(NARROW_BUFFER);
    } else if let Some(size) = usual.take_if(|_| !for_descriptors) {
        // The kernel doubles what it is given.
        let _ = socket.set_send_buffer_size(size / 2);
    }
}

pub(crate) struct ControlSocket {
    socket: Socket,
    decoder: Decoder,
    unsent: VecDeque<Unsent>,
    /// The size that the send buffer had, while it is narrow.
    usual_buffer: Option<usize>,
}

impl ControlSocket {
    pub(crate) fn new(socket: Socket) -> Self {
        Self { socket, decoder: Decoder::default(), unsent: VecDeque::new(), usual_buffer: None }
    }

    pub(crate) fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Queues a frame for [`Self::flush`].
    pub(crate) fn queue(&mut self, frame: &Frame, fds: &[Arc<OwnedFd>]) {
        let body = body_of(frame);
        let (earlier, last) = fds.split_at(fds.len().saturating_sub(FDS_PER_RECORD));
        let records = earlier.chunks(FDS_PER_RECORD).map(|fds| (&[][..], fds));
        let must_wait = !self.is_flushed();
        for (body, fds) in records.chain([(&body[..], last)]) {
            let bytes = record(body, fds.len());
            let (fds, kept) = match must_wait {
                true => (Vec::new(), fds.iter().cloned().map(KeptFd::new).collect()),
                false => (fds.into(), Vec::new()),
            };
            self.unsent.push_back(Unsent { bytes, fds, kept });
        }
    }

    /// Sends what the socket takes, and says whether that was all.
    pub(crate) fn flush(&mut self) -> Result<bool> {
        while let Some(record) = first_joined(&mut self.unsent) {
            let reopen = |kept: Arc<KeptFd>| kept.get().map(|fd| record.fds.push(fd));
            if record.kept.drain(..).try_for_each(reopen).is_err() {
                self.leave_descriptors_out();
                continue;
            }
            let fds: Vec<_> = record.fds.iter().map(|fd| fd.as_fd()).collect();
            let mut space = [MaybeUninit::uninit(); ANCILLARY_SPACE];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            let has_fds = !fds.is_empty();
            if has_fds {
                ancillary.push(SendAncillaryMessage::ScmRights(&fds));
            }
            fit_buffer(&self.socket, &mut self.usual_buffer, has_fds);
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let bytes = [IoSlice::new(&record.bytes)];
            match rustix::net::sendmsg(&self.socket, &bytes, &mut ancillary, flags) {
                Ok(sent) if sent == record.bytes.len() => drop(self.unsent.pop_front()),
                Ok(sent) => {
                    record.bytes.drain(..sent);
                    record.fds.clear();
                }
                Err(Errno::AGAIN) if self.unsent.len() < MAX_UNSENT => return Ok(false),
                Err(Errno::INTR) => {}
                Err(Errno::TOOMANYREFS) if has_fds => self.leave_descriptors_out(),
                Err(cause) => return Err(broken(cause)),
            }
        }
        Ok(true)
    }

    /// Removes the unsent descriptors of the first queued frame, so that the peer refuses the
    /// tickets which needed them. The kernel counts the unreceived descriptors of all a user's
    /// processes against the sender's `ulimit -n`, and no event tells when there is room again.
    fn leave_descriptors_out(&mut self) {
        while self.unsent.pop_front_if(|it| it.bytes.len() == size_of::<Prefix>()).is_some() {}
        if let Some(record) = self.unsent.front_mut() {
            record.bytes[offset_of!(Prefix, fd_count)..size_of::<Prefix>()].fill(0);
            (record.fds, record.kept) = Default::default();
        }
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// The next frame among what has been read already.
    pub(crate) fn buffered(&mut self) -> Result<Option<Delivery>> {
        self.decoder.next()
    }

    /// The next frame, if all of it has arrived. The end of the stream is an error.
    pub(crate) fn receive(&mut self) -> Result<Option<Delivery>> {
        loop {
            if let Some(delivery) = self.decoder.next()? {
                return Ok(Some(delivery));
            }
            let mut bytes = [0; 4096];
            let mut space = [MaybeUninit::uninit(); ANCILLARY_SPACE];
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            let into = &mut [IoSliceMut::new(&mut bytes)];
            let received = match rustix::net::recvmsg(&self.socket, into, &mut ancillary, flags) {
                Ok(received) if received.bytes > 0 => received,
                Ok(_) => return Err(Error::new(ErrorKind::PeerFailed, "it hung up")),
                Err(Errno::AGAIN) => return Ok(None),
                Err(Errno::INTR) => continue,
                Err(cause) => return Err(broken(cause)),
            };
            let mut fds = Vec::new();
            for message in ancillary.drain() {
                if let RecvAncillaryMessage::ScmRights(rights) = message {
                    fds.extend(rights);
                }
            }
            // The kernel ends a read with the record that has descriptors, so this is one batch.
            let had_fds = !fds.is_empty() || received.flags.contains(ReturnFlags::CTRUNC);
            self.decoder.push(&bytes[..received.bytes], had_fds.then_some(fds))?;
        }
    }
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Type};

    use super::*;

    #[test]
    fn descriptors_stay_with_their_frames_past_the_kernels_batch() {
        let (a, b) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
        let (mut sender, mut receiver) = (ControlSocket::new(a), ControlSocket::new(b));
        let fd = Arc::new(OwnedFd::from(std::fs::File::open("/dev/null").unwrap()));
        let counts = [0, 1, 0, FDS_PER_RECORD + 7, 2];
        for count in counts {
            sender.queue(&Frame::Revoke(count as u64), &vec![fd.clone(); count]);
        }
        assert!(sender.flush().unwrap());
        for count in counts {
            let (frame, fds) = receiver.receive().unwrap().unwrap();
            assert!(matches!(frame, Frame::Revoke(id) if id == count as u64));
            assert_eq!(fds.len(), count);
        }
        assert!(receiver.receive().unwrap().is_none());
    }

    #[test]
    fn an_oversized_frame_is_refused_by_its_prefix() {
        let mut decoder = Decoder::default();
        let prefix = Prefix { body_len: (MAX_BODY as u32 + 1).into(), fd_count: 0.into() };
        decoder.push(prefix.as_bytes(), None).unwrap();
        assert_eq!(decoder.next().unwrap_err().kind(), ErrorKind::Protocol);
    }
}
