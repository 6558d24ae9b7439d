//! One end of a connection: two rings and the shared words in one file, and a doorbell for each
//! side.

use std::{
    mem::offset_of,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use ferrolane_uct::{
    Access, Channel, ChannelId, Envelope, Error, HostSpan, MAX_HEADER, Posted, Refusal, Result,
    SHARED_WORDS, SharedWords, Ticket, Token,
};
use nix::sys::epoll::{EpollEvent, EpollFlags};

use super::{
    Shared,
    doorbell::Doorbell,
    ring::{Next, Port, Reader, Ring, Turns, Watch, Writer},
};
use crate::{
    mapping::{self, Mapping},
    ticket::damaged,
};

/// Names the layout of the file. It changes whenever [`File`] does.
const FORMAT: &[u8] = b"rings/1";
const FILE_LEN: usize = size_of::<File>();

#[repr(C)]
struct File {
    rings: [Ring; 2],
    words: [[AtomicU64; SHARED_WORDS]; 2],
}

/// What a channel shares with its iface.
pub(super) struct Connection {
    mapping: Mapping,
    /// The index of the ring that we write: 0 for the side that offered.
    side: usize,
    /// The addresses of the ring that we write and of the ring that we read.
    outgoing: usize,
    incoming: usize,
    watch: Watch,
    peer_bell: Doorbell,
    closed: AtomicBool,
}

impl Connection {
    #[inline]
    fn file(&self) -> &File {
        // SAFETY: the mapping is page-aligned, holds the file, and lives as long as `self`. The
        // file is all cells, and valid whatever its bytes are.
        unsafe { &*(self.mapping.address() as *const File) }
    }

    #[inline]
    fn outgoing(&self) -> &Ring {
        // SAFETY: it is the address of a ring in the file.
        unsafe { &*(self.outgoing as *const Ring) }
    }

    #[inline]
    fn incoming(&self) -> &Ring {
        // SAFETY: it is the address of a ring in the file.
        unsafe { &*(self.incoming as *const Ring) }
    }

    #[inline]
    fn ring_if_owed(&self) {
        if self.watch.must_ring(self.outgoing()) {
            self.peer_bell.ring();
        }
    }

    /// One poll.
    #[inline]
    pub(super) fn readable(&self) -> bool {
        self.ring_if_owed();
        self.watch.readable(self.incoming())
    }

    /// Returns whether there is work already.
    pub(super) fn arm(&self) -> bool {
        self.ring_if_owed();
        self.watch.arm(self.incoming(), self.outgoing())
    }

    pub(super) fn disarm(&self) {
        self.watch.disarm(self.incoming(), self.outgoing());
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }
}

pub(super) struct RingChannel {
    pub(super) connection: Arc<Connection>,
    pub(super) own_bell: Doorbell,
    shared: Arc<Shared>,
    writer: Writer,
    reader: Reader,
}

/// Makes the file and the doorbells of a new connection.
pub(super) fn new_ticket() -> Result<Ticket> {
    let file = Arc::new(mapping::sealed_file(c"ferrolane-rings", FILE_LEN)?);
    Ok(Ticket { bytes: FORMAT.to_vec(), fds: vec![file, Doorbell::new()?.0, Doorbell::new()?.0] })
}

impl RingChannel {
    pub(super) fn open(
        ticket: &Ticket,
        id: ChannelId,
        side: usize,
        shared: &Arc<Shared>,
        turns: Arc<Turns>,
    ) -> Result<Self, Refusal> {
        if ticket.bytes != FORMAT {
            return Err(damaged("it names an unknown ring format"));
        }
        let [file, bells @ ..] = <&[_; 3]>::try_from(&ticket.fds[..])
            .map_err(|_| damaged("it must carry three descriptors"))?;
        if mapping::sealed_len(file)? != FILE_LEN {
            return Err(damaged("its file has the wrong size"));
        }
        let (own_bell, peer_bell) =
            (Doorbell::adopt(&bells[side])?, Doorbell::adopt(&bells[side ^ 1])?);
        let mapping = Mapping::new(file, 0, FILE_LEN, Access::ReadWrite)?;
        let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, id.0.into());
        shared
            .epoll
            .add(&own_bell.0, event)
            .map_err(|cause| Error::os("watch a doorbell", cause))?;
        let [outgoing, incoming] = [side & 1, !side & 1]
            .map(|index| mapping.address() + offset_of!(File, rings) + index * size_of::<Ring>());
        let (watch, closed) = (Watch::sharing(turns), false.into());
        let connection = Connection { mapping, side, outgoing, incoming, watch, peer_bell, closed };
        Ok(Self {
            connection: Arc::new(connection),
            own_bell,
            shared: shared.clone(),
            writer: Writer::default(),
            reader: Reader::default(),
        })
    }
}

#[inline]
fn port<'a>(ring: &'a Ring, watch: &'a Watch, bell: &'a Doorbell) -> Port<'a, impl Fn()> {
    Port { ring, watch, bell: || bell.ring() }
}

/// The general paths. They are not inlined, so that the paths for short messages save no registers.
impl RingChannel {
    /// # Safety
    /// That of [`Channel::send`].
    #[inline(never)]
    unsafe fn send_any(&mut self, header: &[u8], payload: &[HostSpan]) -> Result<Posted> {
        let port =
            port(self.connection.outgoing(), &self.connection.watch, &self.connection.peer_bell);
        // SAFETY: the caller keeps to the limits, and vouches for the payload.
        let sent = unsafe { self.writer.send(port, header, payload) }?;
        Ok(if sent { Posted::Done(()) } else { Posted::Full })
    }

    #[inline(never)]
    fn receive_any(&mut self, header: &mut [u8; MAX_HEADER]) -> Result<Option<Envelope>> {
        let port =
            port(self.connection.incoming(), &self.connection.watch, &self.connection.peer_bell);
        let envelope = self.reader.receive(port, header)?;
        if envelope.is_some() {
            self.connection.watch.expect_to_send();
        }
        Ok(envelope)
    }
}

impl Channel for RingChannel {
    unsafe fn send(&mut self, header: &[u8], payload: &[HostSpan], _: Token) -> Result<Posted> {
        let Self { connection, writer, .. } = self;
        if payload.is_empty() && writer.send_short(connection.outgoing(), &connection.watch, header)
        {
            return Ok(Posted::Done(()));
        }
        // SAFETY: the contract is the same.
        unsafe { self.send_any(header, payload) }
    }

    fn receive(&mut self, header: &mut [u8; MAX_HEADER]) -> Result<Option<Envelope>> {
        let connection = &*self.connection;
        match self.reader.receive_short(connection.incoming(), &connection.watch, header) {
            Next::Empty => Ok(None),
            Next::Short(header_len) => {
                connection.watch.expect_to_send();
                Ok(Some(Envelope { header_len, payload_len: 0 }))
            }
            Next::Other => self.receive_any(header),
        }
    }

    unsafe fn read(&mut self, into: &[HostSpan]) -> Result<usize> {
        let port =
            port(self.connection.incoming(), &self.connection.watch, &self.connection.peer_bell);
        // SAFETY: the caller vouches for `into`.
        Ok(unsafe { self.reader.read(port, into) })
    }

    /// The peer's mapping keeps the ring.
    fn has_delivered(&mut self) -> bool {
        true
    }

    fn shared_words(&self) -> Option<SharedWords<'_>> {
        let (words, side) = (&self.connection.file().words, self.connection.side);
        Some(SharedWords { ours: &words[side], theirs: &words[side ^ 1] })
    }
}

impl Drop for RingChannel {
    fn drop(&mut self) {
        self.connection.ring_if_owed();
        // The peer holds the same eventfd, so closing ours would leave it in the set.
        let _ = self.shared.epoll.delete(&self.own_bell.0);
        self.connection.closed.store(true, Relaxed);
        self.shared.has_closed.store(true, Relaxed);
    }
}
