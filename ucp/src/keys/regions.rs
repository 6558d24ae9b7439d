//! The owner's side of keys: what is exposed, who holds it, and taking it back.

use std::{
    collections::{BTreeSet, VecDeque},
    os::fd::OwnedFd,
    sync::{Arc, Weak},
};

use foldhash::{HashMap, HashSet};

use super::{KeyEvent, KeyNews, allocations::Allocations};
use crate::{
    Access, Error, ErrorKind, Piece, Reason, Refusal, Result,
    base::{
        ConnId, ExportId, IDLE_ROUNDS, PerConnection, Placement, RegionId, RequestId, TransportId,
    },
    lane::unsupported,
    memory::{BufferRef, Checked, DeviceTickets, Exposer, KeptTicket, Storage},
    peer::{Connection, Connections, Peers},
    request::{Continuation, Done},
    sys::{EventSender, Housekeeping},
    uct::{Attachment, Uuid},
    wire::{Frame, Grant, RegionInfo, WireTicket},
};

pub(crate) struct Exposed {
    /// The keys that network adapters made. They come first, to be dropped while the memory lives.
    remote_keys: Vec<(TransportId, Attachment)>,
    pub storage: BufferRef,
    pub piece: Piece,
    pub access: Access,
    /// `None` for a cached export, which is granted to one peer and cannot be asked for.
    pub key: Option<Uuid>,
    tickets: Vec<(TransportId, Result<KeptTicket, Refusal>)>,
    /// Keeps those of device memory for other exports of the same storage.
    _made: Option<Arc<DeviceTickets>>,
    /// The connections that hold a lease on it.
    holders: HashSet<ConnId>,
    /// How many copies and sends of ours are using it for each peer.
    serving: HashMap<ConnId, usize>,
    /// Peers may no longer use it.
    is_recalled: bool,
    is_revoked: bool,
    revocation: Option<RequestId>,
}

impl Exposed {
    /// The offset in the storage's memory at which the tickets start.
    fn start(&self) -> usize {
        self.storage.extent_of(self.piece).offset
    }
}

/// One peer's leases on one region.
#[derive(Default)]
struct PeerLeases {
    count: usize,
    /// The peer has a ticket, so it can reach the memory without us.
    is_direct: bool,
    /// The peer has an adapter's key, or a mapping on another host, so its bytes may be on the wire
    /// after it has hung up.
    may_land_late: bool,
    /// The rounds of housekeeping since the peer died.
    rounds_dead: Option<u8>,
    /// The ends of the failed operations on borrowed memory that wait for the peer to let go.
    waiting: Vec<(Continuation, Result<Done>)>,
}

/// Revokes a region when it is dropped, which may be under the worker's lock.
pub(crate) struct RegionGuard(EventSender<KeyEvent>, RegionId);

impl Drop for RegionGuard {
    fn drop(&mut self) {
        let region = self.1;
        self.0.send_after(move || KeyEvent::Unused(region));
    }
}

pub(crate) struct Regions {
    exposed: HashMap<RegionId, Exposed>,
    /// Keys are secrets that peers could guess at, so this one hashes with a strong function.
    by_key: std::collections::HashMap<Uuid, RegionId>,
    held: PerConnection<HashMap<RegionId, PeerLeases>>,
    allocations: Allocations,
    /// The regions whose storage the call hook watches, by that storage's id.
    watched: BTreeSet<(usize, RegionId)>,
    last_id: RegionId,
    /// Whether every transport has exported all the device memory that was ever given a key, if any was.
    pub are_device_regions_mappable: Option<bool>,
    pub(super) news: VecDeque<KeyNews>,
    events: EventSender<KeyEvent>,
    exposer: Weak<dyn Exposer>,
    housekeeping: Housekeeping,
}

pub(crate) fn stale_key() -> Error {
    Error::new(ErrorKind::StaleKey, "the key is stale: its region has been revoked")
}

impl Regions {
    pub(super) fn new(
        housekeeping: &Housekeeping,
        events: EventSender<KeyEvent>,
        exposer: Weak<dyn Exposer>,
    ) -> Self {
        let (exposed, by_key, held, allocations, watched, last_id, news) = Default::default();
        let housekeeping = housekeeping.clone();
        Self {
            exposed,
            by_key,
            held,
            allocations,
            watched,
            last_id,
            are_device_regions_mappable: None,
            news,
            events,
            exposer,
            housekeeping,
        }
    }

    pub(super) fn add_connection(&mut self, id: ConnId) {
        self.held.insert(id, HashMap::default());
    }

    pub(super) fn forget_connection(&mut self, id: ConnId) {
        self.on_closed(id);
        self.held.remove(id);
    }

    /// For a worker whose transports have been closed.
    pub(crate) fn release_memory(&mut self) {
        self.exposed.clear();
    }

    pub(crate) fn guard(&self, region: RegionId) -> RegionGuard {
        RegionGuard(self.events.clone(), region)
    }

    /// `made` has the tickets of the range if that is device memory. A cached export has no key, and
    /// names the one peer that it is for.
    pub(crate) fn expose(
        &mut self,
        peers: &mut Peers,
        (range, made): (Checked<'_>, Option<Arc<DeviceTickets>>),
        access: Access,
        (key, only_for): (Option<Uuid>, Option<ConnId>),
    ) -> RegionId {
        let Checked { storage, piece } = range;
        let extent = storage.extent_of(piece);
        let (memory, domains) = (storage.memory.part(extent.offset, extent.len), &storage.domains);
        let mut remote_keys = Vec::new();
        let tickets = (0..domains.transports.len()).filter_map(|transport| {
            // An adapter's key pins the memory, which is wasted on a peer that it does not reach.
            let surveyed = only_for.map(|id| &peers.connections[id].topology.transports[transport]);
            if let Some(surveyed) = surveyed.filter(|it| !it.caps.nics.is_empty())
                && let Err(refusal) = surveyed.reaches(memory.memory_type)
            {
                return Some((transport, Err(Arc::unwrap_or_clone(refusal))));
            }
            let ticket = peers
                .ifaces
                .export(transport, (&memory, storage.is_borrowed), access, made.as_deref())?
                .map(|(ticket, key)| {
                    remote_keys.extend(key.map(|key| (transport, key)));
                    ticket
                });
            Some((transport, ticket))
        });
        let tickets = Vec::from_iter(tickets);
        let allocation = made.as_ref().and_then(|it| it.allocation.clone());
        if made.is_some() && key.is_some() {
            let is_mappable = tickets.iter().all(|(_, ticket)| ticket.is_ok());
            self.are_device_regions_mappable =
                Some(is_mappable && self.are_device_regions_mappable != Some(false));
        }
        let exposed = Exposed {
            tickets,
            _made: made,
            remote_keys,
            storage: BufferRef::new(storage),
            piece,
            access,
            key,
            holders: HashSet::default(),
            serving: HashMap::default(),
            is_recalled: false,
            is_revoked: false,
            revocation: None,
        };
        self.last_id += 1;
        let id = self.last_id;
        if let Some(watch) = storage.watch.get() {
            watch.note_exposure(&self.exposer);
            self.watched.insert((storage.id(), id));
        }
        self.exposed.insert(id, exposed);
        self.by_key.extend(key.map(|key| (key, id)));
        if let Some(allocation) = allocation {
            for freed in self.allocations.add(allocation, id) {
                // A cached export ends by itself, and its importer would wait for a second grant.
                if self.exposed.get(&freed).is_some_and(|it| it.key.is_some()) {
                    self.recall(peers, freed);
                }
            }
        }
        id
    }

    /// Whether a peer could reach the region through this transport.
    pub(super) fn check_ticket(
        &self,
        region: RegionId,
        transport: TransportId,
    ) -> Result<(), Refusal> {
        let ticket = self.exposed[&region].tickets.iter().find(|(other, _)| *other == transport);
        let (_, ticket) = ticket.ok_or_else(|| unsupported("it does not export this memory"))?;
        ticket.as_ref().map(drop).map_err(Refusal::clone)
    }

    /// Answers a peer that asks for the region with this key. The caller flushes the control socket.
    pub(crate) fn on_import(&mut self, peers: &mut Peers, id: ConnId, lease: u32, key: Uuid) {
        let (grant, fds) = match self.by_key.get(&key) {
            Some(&region) if !self.exposed[&region].storage.is_freed() => {
                let (grant, fds) = self.grant(peers, id, region);
                (Ok(grant), fds)
            }
            _ => (Err(stale_key()), Vec::new()),
        };
        let answer = if fds.is_empty() { Peers::queue_control } else { Peers::send_control };
        answer(peers, id, &Frame::Granted { lease, grant }, &fds);
    }

    /// Notes one more lease, and gives the tickets of the transports that reach this peer.
    pub(super) fn grant(
        &mut self,
        peers: &mut Peers,
        id: ConnId,
        region: RegionId,
    ) -> (Grant, Vec<Arc<OwnedFd>>) {
        let Connection { topology, remote, identity, .. } = &peers.connections[id];
        let exposed = self.exposed.get_mut(&region).expect("granted regions are exposed");
        let held = self.held[id].entry(region).or_default();
        let (memory, mut fds) = (&exposed.storage.memory, Vec::new());
        // The importer knows as well as we do that these transports cannot reach us.
        let is_relevant = |(transport, _): &&(TransportId, _)| {
            let reach = topology.transports[*transport].reaches(memory.memory_type);
            !reach.is_err_and(|why| matches!(why.reason, Reason::OtherHost | Reason::OtherProcess))
        };
        let tickets = exposed.tickets.iter().filter(is_relevant).map(|(transport, ticket)| {
            let surveyed = &topology.transports[*transport];
            // The kernel may let the peer reach us although it does not let us reach the peer.
            let reached =
                surveyed.reaches(memory.memory_type).or_else(|refusal| match refusal.reason {
                    Reason::PermissionDenied if remote.is_unix() => Ok(()),
                    _ => Err(Arc::unwrap_or_clone(refusal)),
                });
            let ticket = reached.and_then(|()| match ticket {
                Ok(ticket) if ticket.fds.is_empty() || remote.is_unix() => {
                    Ok(WireTicket::split(&ticket.get()?, &mut fds))
                }
                Ok(_) => {
                    Err(Refusal::new(Reason::NoUnixSocket, "this memory travels as descriptors")
                        .with_remedy("connect through a Unix socket"))
                }
                Err(refusal) => Err(refusal.clone()),
            });
            held.is_direct |= ticket.is_ok();
            held.may_land_late |=
                ticket.is_ok() && identity.host != exposed.storage.domains.identity.host;
            if ticket.is_ok() && exposed.remote_keys.iter().any(|(other, _)| other == transport) {
                held.may_land_late = true;
                peers.ifaces.activate(*transport);
            }
            (surveyed.name.to_string(), ticket)
        });
        let tickets = tickets.collect();
        held.count += 1;
        exposed.holders.insert(id);
        let region = RegionInfo {
            id: region,
            len: exposed.piece.len,
            memory_type: memory.memory_type,
            device: memory.device.map(|device| device.uuid),
            access: exposed.access,
            origin: exposed.storage.origin.plus(exposed.start()),
        };
        let placement = exposed.storage.placement().map(|Placement { view, skip }| {
            Box::new(Placement { view: view.within_extent(), skip: skip + exposed.piece.offset })
        });
        (Grant { region, placement, tickets }, fds)
    }

    /// The region, if this peer may still use it.
    pub(crate) fn held_by(&self, id: ConnId, region: RegionId) -> Option<&Exposed> {
        let is_usable = |exposed: &&Exposed| !exposed.is_recalled && !exposed.storage.is_freed();
        self.exposed.get(&region).filter(is_usable).filter(|_| self.held[id].contains_key(&region))
    }

    pub(crate) fn has_key(&self, key: &Uuid) -> bool {
        self.by_key.contains_key(key)
    }

    /// Whether the region is exposed, or its revocation is pending.
    pub(super) fn contains(&self, region: RegionId) -> bool {
        self.exposed.contains_key(&region)
    }

    pub(crate) fn is_any_held_by(&self, id: ConnId) -> bool {
        !self.held[id].is_empty()
    }

    /// Queues the end of a failed operation on borrowed memory for when the peer cannot touch that
    /// export any more. While the connection works, the peer's replies have said so already.
    #[cold]
    pub(crate) fn once_released(
        &mut self,
        peers: &Peers,
        (id, export): (ConnId, ExportId),
        then: Continuation,
        result: Result<Done>,
    ) {
        let has_ended = peers.connections.get(id).is_some_and(Connection::has_ended);
        let held = self.held.get_mut(id).filter(|_| has_ended).into_iter().flatten();
        // Earlier exports of the same storage were idle when they were ended.
        match held
            .filter(|(region, _)| self.exposed[region].storage.id() == export)
            .max_by_key(|it| *it.0)
        {
            Some((_, held)) => held.waiting.push((then, result)),
            None => self.news.push_back(KeyNews::Released(then, result)),
        }
    }

    /// Keeps a revocation waiting until [`Self::unpin`].
    pub(crate) fn pin(&mut self, region: RegionId, id: ConnId) {
        if let Some(exposed) = self.exposed.get_mut(&region) {
            *exposed.serving.entry(id).or_default() += 1;
        }
    }

    pub(crate) fn unpin(&mut self, region: RegionId, id: ConnId) {
        if let Some(Exposed { serving, .. }) = self.exposed.get_mut(&region)
            && let Some(count) = serving.get_mut(&id)
        {
            *count -= 1;
            if *count == 0 {
                serving.remove(&id);
            }
        }
        self.withdraw_if_free(region);
    }

    /// Takes a region back. `request` ends when nobody can reach it any more.
    pub(crate) fn revoke(
        &mut self,
        peers: &mut Peers,
        region: RegionId,
        request: Option<RequestId>,
    ) {
        let exposed = self.exposed.get_mut(&region).expect("a region is revoked once");
        (exposed.is_revoked, exposed.revocation) = (true, request);
        self.recall(peers, region);
        self.withdraw_if_free(region);
    }

    /// Recalls the user's regions in this storage. Says how many regions it has, cached exports included.
    pub(super) fn recall_keys_of(&mut self, peers: &mut Peers, storage: &Storage) -> usize {
        let regions =
            Vec::from_iter(self.watched.range((storage.id(), 0)..(storage.id() + 1, 0)).copied());
        for (_, region) in &regions {
            if self.exposed[region].key.is_some() {
                self.recall(peers, *region);
            }
        }
        regions.len()
    }

    /// Makes the key stale, and asks the holders to let go.
    fn recall(&mut self, peers: &mut Peers, region: RegionId) {
        let Some(exposed) = self.exposed.get_mut(&region).filter(|it| !it.is_recalled) else {
            return;
        };
        exposed.is_recalled = true;
        self.news.extend((!exposed.serving.is_empty()).then_some(KeyNews::Recalled(region)));
        exposed.key.inspect(|key| _ = self.by_key.remove(key));
        for id in Vec::from_iter(exposed.holders.iter().copied()) {
            peers.send_control(id, &Frame::Revoke(region), &[]);
            // We check each access of a peer that has no ticket, so we need not hear from it.
            if !self.held[id][&region].is_direct {
                self.release(id, region);
            }
        }
    }

    /// The peer has given one lease back.
    pub(crate) fn on_release(&mut self, id: ConnId, region: RegionId) {
        if let Some(held) = self.held[id].get_mut(&region) {
            held.count -= 1;
            if held.count == 0 {
                self.release(id, region);
            }
        }
    }

    /// The peer has given all its leases back.
    pub(crate) fn on_closed(&mut self, id: ConnId) {
        self.release_where(id, |_| true);
    }

    /// The connection has failed, so the peer can reach only what it has a ticket for.
    pub(crate) fn on_broken(&mut self, id: ConnId) {
        self.release_where(id, |held| !held.is_direct);
    }

    /// The peer has exited. Only the puts that it may have left on the wire are still waited for.
    pub(crate) fn on_exit(&mut self, id: ConnId) {
        self.release_where(id, |held| !held.may_land_late);
        self.release_soon(id);
    }

    /// Releases what the peer holds after a few rounds of housekeeping.
    pub(crate) fn release_soon(&mut self, id: ConnId) {
        for held in self.held[id].values_mut() {
            held.rounds_dead.get_or_insert(0);
            self.housekeeping.schedule();
        }
    }

    /// Says whether a dead peer still holds anything.
    pub(super) fn expire_dead_peers(&mut self, peers: &mut Peers) -> bool {
        let ended = peers.connections.iter().filter(|conn| conn.has_ended());
        let ended = Vec::from_iter(ended.map(|conn| (conn.link.id, conn.is_exiting())));
        let mut any = false;
        for (id, is_exiting) in ended {
            for rounds in self.held[id].values_mut().filter_map(|held| held.rounds_dead.as_mut()) {
                (*rounds, any) = (*rounds + u8::from(!is_exiting), true);
            }
            self.release_where(id, |held| held.rounds_dead >= Some(IDLE_ROUNDS));
            peers.keep_polling(id);
        }
        any
    }

    fn release_where(&mut self, id: ConnId, which: impl Fn(&PeerLeases) -> bool) {
        let released = self.held[id].iter().filter(|(_, held)| which(held));
        for region in Vec::from_iter(released.map(|(&region, _)| region)) {
            self.release(id, region);
        }
    }

    fn release(&mut self, id: ConnId, region: RegionId) {
        let waiting = self.held[id].remove(&region).into_iter().flat_map(|held| held.waiting);
        self.news.extend(waiting.map(|(then, result)| KeyNews::Released(then, result)));
        self.exposed.entry(region).and_modify(|exposed| _ = exposed.holders.remove(&id));
        self.withdraw_if_free(region);
    }

    /// Ends a revoked region once nobody uses it.
    fn withdraw_if_free(&mut self, region: RegionId) {
        let is_free =
            |it: &Exposed| it.is_revoked && it.holders.is_empty() && it.serving.is_empty();
        if self.exposed.get(&region).is_some_and(is_free)
            && let Some(exposed) = self.exposed.remove(&region)
        {
            self.allocations.remove(exposed.storage.memory.address + exposed.start(), region);
            self.watched.remove(&(exposed.storage.id(), region));
            let revocation = exposed.revocation;
            if exposed.remote_keys.is_empty() {
                return self.news.extend(revocation.map(KeyNews::Revoked));
            }
            // Taking an adapter's key back may block.
            self.events.send_after(move || {
                drop(exposed);
                KeyEvent::Withdrawn(revocation)
            });
        }
    }

    /// Says who keeps a revocation waiting.
    pub(crate) fn describe_holders(&self, connections: &Connections, region: RegionId) -> String {
        let exposed = self.exposed.get(&region).into_iter();
        let ids =
            BTreeSet::from_iter(exposed.flat_map(|it| it.holders.iter().chain(it.serving.keys())));
        let holders = ids.into_iter().filter_map(|&id| connections.get(id));
        match Vec::from_iter(holders.map(|conn| &*conn.link.name)) {
            holders if holders.is_empty() => "a transfer that we are serving for a peer".into(),
            holders => {
                holders.join(" and ")
                    + ", which may be stopped, or have it mapped, in a stream or in a graph"
            }
        }
    }
}
