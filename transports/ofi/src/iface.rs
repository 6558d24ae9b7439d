//! A worker's ports: progress, sleep, and the entry points for messages, transfers and keys.

use std::{
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
        unix::fs::MetadataExt,
    },
    ptr::null_mut,
    sync::Arc,
    time::Duration,
};

use ferrolane_uct::{
    Access, Attachment, Channel, ChannelId, Channels, Endpoint, Error, Event, Exporter, Iface,
    Memory, NetworkLink, Peer, Query, Readiness, Reason, Refusal, Result, Scope, Ticket,
};
use nix::{
    errno::Errno,
    sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    fabric::Port,
    keys,
    lanes::{self, Rates},
    md::Shared,
    messages::{Messaging, OfiChannel},
    random,
    rma::{OfiEndpoint, Transfers},
    routes::{IfaceAddress, Rail, Route, damaged, decode, encode},
};

/// A poll may cost a system call, which would slow the transports that are really in use. So ports
/// that only may have something to do are polled once in this many rounds, and after a sleep.
const IDLE_PERIOD: u32 = 64;
/// How often a provider that has no descriptor to sleep on is polled.
const POLL_INTERVAL: Duration = Duration::from_micros(500);

/// What a channel's ticket says.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    /// As the accepting side sees it.
    pub route: Route,
    pub key: u64,
}

pub(crate) struct OfiIface {
    shared: Arc<Shared>,
    address: IfaceAddress,
    /// The locks are never contended, since every call comes under the worker's lock.
    messaging: Arc<Mutex<Messaging>>,
    transfers: Option<Arc<Mutex<Transfers>>>,
    /// It holds the ports' descriptors only during a sleep, since that slows each of their events.
    epoll: Epoll,
    watched: Vec<RawFd>,
    rounds: u32,
    /// The last round did not poll for messages.
    has_skipped: bool,
}

impl OfiIface {
    pub(crate) fn open(shared: &Arc<Shared>) -> Result<Self> {
        let secret = random()?;
        let messaging = Messaging::open(shared, secret)?;
        let rails = shared.nics.iter().zip(messaging.faces()).map(|(nic, (port, beacon))| {
            Ok(Rail {
                name: port.name()?,
                format: nic.info.address_format(),
                network: nic.network.clone(),
                beacon,
                is_local: nic.is_local(),
                gb_s: nic.put.gb_s,
            })
        });
        let namespace = std::fs::metadata("/proc/thread-self/ns/net");
        let address = IfaceAddress {
            secret,
            provider: shared.nics[0].info.provider().to_owned(),
            namespace: namespace
                .map_err(|cause| Error::os("identify the network namespace", cause))?
                .ino(),
            rails: rails.collect::<Result<_>>()?,
        };
        let failed = |cause| Error::os("make an epoll set", cause);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?;
        epoll.add(messaging.doorbell(), EpollEvent::new(EpollFlags::EPOLLIN, 0)).map_err(failed)?;
        let (shared, messaging) = (shared.clone(), Arc::new(Mutex::new(messaging)));
        let (transfers, watched, rounds, has_skipped) = Default::default();
        Ok(Self { shared, address, messaging, transfers, epoll, watched, rounds, has_skipped })
    }

    fn routes(&self, peer: &Peer) -> Result<(IfaceAddress, Vec<Route>), Refusal> {
        let address = IfaceAddress::read(&peer.address)?;
        let same_host = peer.identity.host == self.shared.identity.host;
        let is_near = same_host && address.namespace == self.address.namespace;
        if is_near && !self.shared.config.carries_messages {
            // Each buffer that is lent to such a peer would be registered with every adapter.
            return Err(Refusal::new(Reason::Disabled, "unasked, it is used only between hosts")
                .with_remedy("set FERROLANE_OFI_DEVICES"));
        }
        let routes = self.address.routes(&address, same_host)?;
        Ok((address, routes))
    }
}

/// Adds a port's descriptors to the epoll set, unless it has work now.
fn watch(port: &Port, epoll: &Epoll, watched: &mut Vec<RawFd>) -> Readiness {
    if !port.queue.may_sleep() {
        return Readiness::Busy;
    }
    let add = |entry: libc::pollfd| {
        let event = EpollEvent::new(EpollFlags::from_bits_truncate(entry.events.into()), 0);
        // SAFETY: the provider has just named it, and is not called meanwhile.
        let added = epoll.add(unsafe { BorrowedFd::borrow_raw(entry.fd) }, event);
        watched.extend(added.is_ok().then_some(entry.fd));
        matches!(added, Ok(()) | Err(Errno::EEXIST))
    };
    match port.queue.descriptors().is_some_and(|mut entries| entries.all(add)) {
        true => Readiness::Idle,
        false => Readiness::PollAfter(POLL_INTERVAL),
    }
}

fn sooner(a: Readiness, b: Readiness) -> Readiness {
    match (a, b) {
        (Readiness::PollAfter(a), Readiness::PollAfter(b)) => Readiness::PollAfter(a.min(b)),
        (Readiness::Idle, other) | (other, Readiness::Idle) => other,
        _ => Readiness::Busy,
    }
}

impl Iface for OfiIface {
    fn address(&self) -> Vec<u8> {
        encode(&self.address)
    }

    fn reach(&self, query: &Query<'_>) -> Result<(), Refusal> {
        query.require_access(self.shared.caps.access)?;
        if query.scope == Scope::Device {
            query.peer.require_host(&self.shared.identity)?;
        }
        if self.routes(query.peer)?.0 == self.address && query.scope == Scope::Device {
            // This keeps it from being the mem_type endpoint, whose transfers come with no key.
            return Err(Refusal::new(Reason::Unsupported, "it copies nothing without a key"));
        }
        Ok(())
    }

    fn connect(&mut self, peer: &Peer) -> Result<Box<dyn Endpoint>, Refusal> {
        let (address, routes) = self.routes(peer)?;
        let new = || Arc::new(Mutex::new(Transfers::new(&self.shared)));
        Ok(Box::new(OfiEndpoint::new(self.transfers.get_or_insert_with(new), &address, routes)))
    }

    fn links(&self, peer: &Peer) -> Vec<NetworkLink> {
        let Ok((address, routes)) = self.routes(peer) else { return Vec::new() };
        let theirs = Rates::new(address.rails.iter().map(|it| Some(it.gb_s)).collect(), false);
        let lanes = lanes::rank(&routes, &self.shared.host_rates, &theirs);
        let link =
            |Route { ours, theirs }| self.shared.nics[ours].link_to(&address.rails[theirs].name);
        lanes.iter().map(|lane| link(routes[lane.path])).collect()
    }

    fn channels(&mut self) -> Option<&mut dyn Channels> {
        self.shared.config.carries_messages.then_some(self)
    }

    fn exporter(&mut self) -> Option<&mut dyn Exporter> {
        Some(self)
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        let everything = self.rounds.is_multiple_of(IDLE_PERIOD);
        self.rounds = self.rounds.wrapping_add(1);
        let before = events.len();
        if let Some(transfers) = &self.transfers {
            transfers.lock().progress(everything, events);
        }
        // Somebody waits for these completions, so messages may sit out one round.
        self.has_skipped = events.len() > before && !everything && !self.has_skipped;
        self.messaging.lock().progress(everything, !self.has_skipped, events);
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.0.as_fd())
    }

    fn arm(&mut self) -> Readiness {
        self.rounds = 0;
        let (mut messaging, transfers) =
            (self.messaging.lock(), self.transfers.as_ref().map(|it| it.lock()));
        let mut readiness = sooner(
            messaging.arm(),
            transfers.as_ref().map_or(Readiness::Idle, |it| it.readiness()),
        );
        for port in
            messaging.ports().map(|port| &*port).chain(transfers.iter().flat_map(|it| it.ports()))
        {
            if readiness != Readiness::Busy {
                readiness = sooner(readiness, watch(port, &self.epoll, &mut self.watched));
            }
        }
        readiness
    }

    fn disarm(&mut self) {
        self.messaging.lock().disarm();
        for fd in self.watched.drain(..) {
            // SAFETY: it takes no pointer. It fails only for a descriptor that has been closed.
            unsafe {
                libc::epoll_ctl(self.epoll.0.as_raw_fd(), libc::EPOLL_CTL_DEL, fd, null_mut())
            };
        }
    }
}

impl Channels for OfiIface {
    fn offer(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        _: Option<OwnedFd>,
    ) -> Result<(Box<dyn Channel>, Ticket), Refusal> {
        let ((address, routes), key) = (self.routes(peer)?, random()?);
        let channel = OfiChannel::open(&self.messaging, id, key, &address, routes[0])?;
        let route = Route { ours: routes[0].theirs, theirs: routes[0].ours };
        let bytes = encode(&Offer { route, key: OfiChannel::other_end(key) });
        Ok((Box::new(channel), Ticket { bytes, fds: Vec::new() }))
    }

    fn accept(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        _: Option<OwnedFd>,
        ticket: Ticket,
    ) -> Result<Box<dyn Channel>, Refusal> {
        let (address, routes) = self.routes(peer)?;
        let offer = decode::<Offer>(&ticket.bytes).filter(|offer| routes.contains(&offer.route));
        let Offer { route, key } = offer.ok_or_else(|| damaged("ticket"))?;
        Ok(Box::new(OfiChannel::open(&self.messaging, id, key, &address, route)?))
    }
}

impl Exporter for OfiIface {
    unsafe fn export(
        &mut self,
        memory: &Memory,
        access: Access,
    ) -> Result<(Ticket, Attachment), Refusal> {
        // SAFETY: the caller keeps the memory for longer than the attachment.
        unsafe { keys::export(&self.shared, self.messaging.lock().ports(), memory, access) }
    }
}
