//! The iface and its channels, which are handles to one [`Poller`].

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use ferrolane_net::{Silence, Spread, Stream, Tcp};
use ferrolane_uct::{
    Channel, ChannelId, Channels, Endpoint, Envelope, Error, Event, HostSpan, Identity, Iface,
    LinkCount, MAX_HEADER, MemoryTypes, NewLane, Peer, Posted, Query, Readiness, Reason, Refusal,
    Result, Scope, Session, Ticket, Token,
};
use nix::sys::epoll::{Epoll, EpollCreateFlags};
use parking_lot::Mutex;

use crate::{connection::Connection, frame::FORMAT, outbox::IfaceBuffers, poller::Poller};

struct Shared {
    epoll: Arc<Epoll>,
    /// Never contended, since every call comes under the worker's lock.
    poller: Mutex<Poller>,
}

pub(crate) struct TcpIface {
    identity: Identity,
    spread: Spread,
    shared: Arc<Shared>,
    /// Whether the poller may hold anything. Workers that use no TCP poll this iface too.
    in_use: bool,
}

impl TcpIface {
    pub(crate) fn new(identity: Identity, spread: Spread) -> Result<Self> {
        let failed = |cause| Error::os("make an epoll set", cause);
        let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?);
        let poller = Mutex::new(Poller::new(&epoll).map_err(failed)?);
        Ok(Self { identity, spread, shared: Arc::new(Shared { epoll, poller }), in_use: false })
    }

    fn open(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        socket: Option<OwnedFd>,
    ) -> Result<Box<dyn Channel>, Refusal> {
        let socket =
            socket.ok_or_else(|| Refusal::new(Reason::Failed, "it was given no socket"))?;
        let session = peer.session.as_deref().cloned().unwrap_or_else(Session::single);
        let socket = Tcp::new(socket, session.timeout, Silence::Ignored)
            .map_err(|cause| Error::os("set up the TCP socket", cause))?;
        let stream = Stream::new(socket, session, Some(self.spread.clone()));
        let key = self.shared.poller.lock().open(&self.shared.epoll, id, stream)?;
        self.in_use = true;
        Ok(Box::new(TcpChannel { shared: self.shared.clone(), key }))
    }
}

impl Iface for TcpIface {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reach(&self, query: &Query<'_>) -> Result<(), Refusal> {
        query.require_access(MemoryTypes::HOST)?;
        match query.scope {
            Scope::Network => Ok(()),
            Scope::Device => query.peer.require_host(&self.identity),
        }
    }

    fn connect(&mut self, _: &Peer) -> Result<Box<dyn Endpoint>, Refusal> {
        Err(Refusal::new(Reason::Unsupported, "it carries only messages"))
    }

    fn channels(&mut self) -> Option<&mut dyn Channels> {
        Some(self)
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        if self.in_use {
            let mut poller = self.shared.poller.lock();
            poller.progress(&self.shared.epoll, events);
            self.in_use = !poller.is_empty();
        }
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.shared.epoll.0.as_fd())
    }

    fn arm(&mut self) -> Readiness {
        self.shared.poller.lock().arm(&self.shared.epoll)
    }

    fn disarm(&mut self) {
        self.shared.poller.lock().disarm();
    }
}

impl Channels for TcpIface {
    fn offer(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        socket: Option<OwnedFd>,
    ) -> Result<(Box<dyn Channel>, Ticket), Refusal> {
        Ok((self.open(peer, id, socket)?, Ticket { bytes: FORMAT.to_vec(), fds: Vec::new() }))
    }

    fn accept(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        socket: Option<OwnedFd>,
        ticket: Ticket,
    ) -> Result<Box<dyn Channel>, Refusal> {
        if ticket.bytes != FORMAT {
            let message = "the ticket is damaged: it names an unknown frame format";
            return Err(Refusal::new(Reason::Failed, message));
        }
        self.open(peer, id, socket)
    }
}

struct TcpChannel {
    shared: Arc<Shared>,
    key: usize,
}

impl TcpChannel {
    fn with<T>(&self, call: impl FnOnce(&mut Connection, &mut IfaceBuffers) -> T) -> T {
        self.shared.poller.lock().with(self.key, call)
    }
}

impl Channel for TcpChannel {
    unsafe fn send(&mut self, header: &[u8], payload: &[HostSpan], token: Token) -> Result<Posted> {
        // SAFETY: the caller vouches for the payload.
        self.with(|Connection { stream, outbox, .. }, _| unsafe {
            outbox.send(stream, header, payload, token)
        })
    }

    fn expect_more(&mut self) {
        self.shared.poller.lock().expect_more(self.key);
    }

    fn receive(&mut self, header: &mut [u8; MAX_HEADER]) -> Result<Option<Envelope>> {
        self.with(|Connection { stream, inbox, .. }, _| inbox.receive(stream, header))
    }

    unsafe fn read(&mut self, into: &[HostSpan]) -> Result<usize> {
        // SAFETY: the caller vouches for the spans.
        self.with(|Connection { stream, inbox, .. }, buffers| unsafe {
            inbox.read(stream, into, &mut buffers.spans)
        })
    }

    fn has_delivered(&mut self) -> bool {
        self.with(|connection, _| connection.stream.has_delivered())
    }

    fn add_lane(&mut self, socket: OwnedFd, origin: NewLane) {
        self.with(|Connection { stream, .. }, _| {
            // The stream asks again for a socket that does not come.
            if let Ok(socket) = Tcp::new(socket, stream.session().timeout, Silence::Ignored) {
                stream.add_lane(socket, origin);
            }
        });
    }

    fn links(&self) -> Vec<LinkCount> {
        self.shared.poller.lock().links(self.key)
    }
}

impl Drop for TcpChannel {
    fn drop(&mut self) {
        self.shared.poller.lock().close(self.key);
    }
}
