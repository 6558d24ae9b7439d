//! A transport that sends each message as one packet of a Unix socket.
//!
//! Messages are all that a transport needs: Ferrolane builds put, get and atomics on them.

mod channel;

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use ferrolane_uct::{
    Caps, Channel, ChannelId, Channels, Cost, Endpoint, Environment, Error, Event, Identity, Iface,
    Md, MemoryTypes, MessageCaps, Peer, Query, Reason, Refusal, Ticket, Transport,
};
use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout},
    socket::{AddressFamily, SockFlag, SockType, socketpair},
};

use crate::channel::{MAX_PAYLOAD, Socket};

ferrolane_uct::export_plugin!(Datagram);

/// The transport. A program that links this crate adds it with `ContextBuilder::transport`.
pub struct Datagram;

// SAFETY: it gives out no memory, and its channels copy just the spans that they are given.
unsafe impl Transport for Datagram {
    fn name(&self) -> &str {
        "datagram"
    }

    fn open(&self, environment: &Environment) -> Result<Arc<dyn Md>, Refusal> {
        let mut caps = Caps::default();
        caps.access = MemoryTypes::HOST;
        // Selection ranks by this, so take it from `ferrolane perf`.
        caps.messages = Some(MessageCaps::new(MAX_PAYLOAD, Cost::new(4000.0, 30.0, 2.0)));
        Ok(Arc::new(Domain { caps, own: environment.identity }))
    }
}

struct Domain {
    caps: Caps,
    own: Identity,
}

impl Md for Domain {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn open_iface(&self) -> Result<Box<dyn Iface>, Refusal> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
            .map_err(|cause| Error::os("create an epoll instance", cause))?;
        Ok(Box::new(Sockets { own: self.own, epoll: Arc::new(epoll) }))
    }
}

struct Sockets {
    own: Identity,
    epoll: Arc<Epoll>,
}

impl Iface for Sockets {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reach(&self, query: &Query<'_>) -> Result<(), Refusal> {
        query.require_access(MemoryTypes::HOST)?;
        query.peer.require_host(&self.own)?;
        if !query.peer.shares_descriptors {
            return Err(Refusal::new(Reason::NoUnixSocket, "no Unix socket leads to the peer")
                .with_remedy("connect through a unix:PATH that both processes can see"));
        }
        Ok(())
    }

    fn connect(&mut self, _: &Peer) -> Result<Box<dyn Endpoint>, Refusal> {
        Err(Refusal::new(Reason::Unsupported, "it carries only messages"))
    }

    fn channels(&mut self) -> Option<&mut dyn Channels> {
        Some(self)
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        let mut ready = [EpollEvent::empty(); 16];
        // Only a signal can make it fail, and then the next call finds the same sockets.
        let count = self.epoll.wait(&mut ready, EpollTimeout::ZERO).unwrap_or(0);
        events.extend(ready[..count].iter().map(|it| Event::Readable(ChannelId(it.data() as u32))));
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.0.as_fd())
    }
}

impl Channels for Sockets {
    fn offer(
        &mut self,
        _: &Peer,
        id: ChannelId,
        _: Option<OwnedFd>,
    ) -> Result<(Box<dyn Channel>, Ticket), Refusal> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)
            .map_err(|cause| Error::os("create a pair of sockets", cause))?;
        let ticket = Ticket { bytes: Vec::new(), fds: vec![Arc::new(theirs)] };
        Ok((Socket::open(Arc::new(ours), id, &self.epoll)?, ticket))
    }

    fn accept(
        &mut self,
        _: &Peer,
        id: ChannelId,
        _: Option<OwnedFd>,
        ticket: Ticket,
    ) -> Result<Box<dyn Channel>, Refusal> {
        let [socket] = &ticket.fds[..] else {
            return Err(Refusal::new(Reason::Failed, "the ticket must carry one socket"));
        };
        Ok(Socket::open(socket.clone(), id, &self.epoll)?)
    }
}
