//! The regions that protocols make of our buffers, so that the peer can reach them.
//!
//! Importing a buffer costs the peer far more than a transfer, so an export is cached after its use.

use std::{
    cmp::Reverse,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use foldhash::HashMap;

use super::regions::Regions;
use crate::{
    Piece, Refusal, Result,
    base::{ConnId, ExportId, IDLE_ROUNDS, PerConnection, RegionId, RequestId, TransportId},
    memory::{BufferRef, Checked, DeviceTickets, Storage},
    peer::Peers,
    sys::Housekeeping,
    uct::{Memory, gate::Pass},
    wire::Frame,
};

/// About the most unused exports that one connection keeps.
const MAX_IDLE: usize = 64;

struct CachedExport {
    region: RegionId,
    storage: BufferRef,
    /// The peer has been sent its grant.
    is_granted: bool,
    /// It lacks its tickets, so it is made again when it is next needed.
    was_blocked: bool,
    /// For borrowed device memory, the driver's number for its allocation.
    borrowed_allocation: Option<u64>,
    users: usize,
    idle_rounds: u8,
}

impl CachedExport {
    /// The references to its storage that an export accounts for: its own and its region's.
    const REFERENCES: usize = 2;

    /// Whether only exports keep the buffer alive, or the program has freed it regardless.
    fn is_orphan(&self) -> bool {
        Arc::strong_count(&self.storage) <= self.storage.exports.load(Relaxed) * Self::REFERENCES
            || self.storage.is_freed()
    }
}

/// The part of an export that one rendezvous has opened to the peer.
#[derive(Clone, Copy)]
pub(crate) struct Offer {
    pub export: ExportId,
    pub piece: Piece,
    /// The send's request, if its data is borrowed.
    pub borrower: Option<RequestId>,
}

#[derive(Default)]
struct OfConnection {
    cached: HashMap<ExportId, CachedExport>,
    /// By the id of their send.
    offered: Vec<Option<Offer>>,
    /// The ended exports of borrowed device memory that the peer may still have open.
    recalled: Vec<RegionId>,
}

pub(crate) struct CachedExports {
    of: PerConnection<OfConnection>,
    housekeeping: Housekeeping,
}

impl CachedExports {
    pub(super) fn new(housekeeping: &Housekeeping) -> Self {
        Self { of: PerConnection::default(), housekeeping: housekeeping.clone() }
    }

    pub(super) fn add_connection(&mut self, id: ConnId) {
        self.of.insert(id, OfConnection::default());
    }

    pub(super) fn forget_connection(&mut self, id: ConnId) {
        self.of.remove(id);
    }

    fn find_or_add(
        &mut self,
        regions: &mut Regions,
        peers: &mut Peers,
        id: ConnId,
        storage: &Arc<Storage>,
    ) -> &mut CachedExport {
        if self.of[id].cached.get(&storage.id()).is_none_or(|it| it.was_blocked && it.users == 0) {
            self.end(regions, peers, id, storage.id());
            self.make_room(regions, peers, id);
            if !storage.is_host() {
                self.end_freed(regions, peers);
            }
            let whole = Checked { storage, piece: Piece::new(0, storage.len) };
            let tickets = DeviceTickets::for_engine(storage);
            let was_blocked = tickets.as_ref().is_some_and(|it| it.was_blocked);
            let allocation = tickets.as_ref().and_then(|it| Some(it.allocation.as_ref()?.0));
            let borrowed_allocation = allocation.filter(|_| storage.is_borrowed);
            let region = regions.expose(peers, (whole, tickets), storage.access, (None, Some(id)));
            storage.exports.fetch_add(1, Relaxed);
            let storage = BufferRef::new(storage);
            let export = CachedExport {
                region,
                storage,
                is_granted: false,
                was_blocked,
                borrowed_allocation,
                users: 0,
                idle_rounds: 0,
            };
            self.of[id].cached.insert(export.storage.id(), export);
            self.housekeeping.schedule();
        }
        self.of[id].cached.get_mut(&storage.id()).expect("it was just made sure of")
    }

    fn make_room(&mut self, regions: &mut Regions, peers: &mut Peers, id: ConnId) {
        let cached = &self.of[id].cached;
        // With very many sends in flight, a pass for each would take quadratic time.
        if cached.len() > 4 * MAX_IDLE && !cached.len().is_power_of_two() {
            return;
        }
        let mut idle = Vec::from_iter(cached.values().filter(|export| export.users == 0));
        idle.sort_unstable_by_key(|export| (export.idle_rounds, Reverse(export.region)));
        let surplus =
            idle.iter().zip(1..).filter(|(export, rank)| *rank >= MAX_IDLE || export.is_orphan());
        for export in Vec::from_iter(surplus.map(|(export, _)| export.storage.id())) {
            self.end(regions, peers, id, export);
        }
    }

    /// Whether the peer could reach `storage` through this transport if it were exported.
    pub(super) fn check(
        &mut self,
        regions: &mut Regions,
        peers: &mut Peers,
        (id, transport): (ConnId, TransportId),
        storage: &Arc<Storage>,
    ) -> Result<(), Refusal> {
        let region = self.find_or_add(regions, peers, id, storage).region;
        regions.check_ticket(region, transport)
    }

    /// Exports `storage` until [`Self::release`], and returns the name that the peer knows it by.
    pub(crate) fn acquire(
        &mut self,
        regions: &mut Regions,
        peers: &mut Peers,
        id: ConnId,
        storage: &Arc<Storage>,
    ) -> RegionId {
        let export = self.find_or_add(regions, peers, id, storage);
        (export.users, export.idle_rounds) = (export.users + 1, 0);
        let region = export.region;
        if !std::mem::replace(&mut export.is_granted, true) {
            let (grant, fds) = regions.grant(peers, id, region);
            let recalled = &mut self.of[id].recalled;
            recalled.retain(|&earlier| regions.contains(earlier));
            match recalled.is_empty() {
                true => peers.send_grant(id, grant, &fds),
                // On the channel it would overtake their revocations.
                false => peers.send_control(id, &Frame::Export(grant), &fds),
            }
        }
        region
    }

    pub(crate) fn release(&mut self, id: ConnId, export: ExportId) {
        self.of[id].cached.entry(export).and_modify(|export| export.users -= 1);
    }

    /// Lets the peer ask for the data of this send, whose storage has been acquired.
    pub(crate) fn offer(
        &mut self,
        id: ConnId,
        (send, request): (u32, RequestId),
        data: Checked<'_>,
    ) {
        let (offered, send) = (&mut self.of[id].offered, send as usize);
        offered.resize(offered.len().max(send + 1), None);
        offered[send] = Some(Offer {
            export: data.storage.id(),
            piece: data.piece,
            borrower: data.storage.is_borrowed.then_some(request),
        });
    }

    pub(crate) fn offer_of(&self, id: ConnId, send: u64) -> Option<Offer> {
        *self.of[id].offered.get(send as usize)?
    }

    /// Releases what a send has offered.
    pub(crate) fn end_offer(&mut self, id: ConnId, send: u32) -> Option<Offer> {
        self.of[id]
            .offered
            .get_mut(send as usize)?
            .take()
            .inspect(|offer| self.release(id, offer.export))
    }

    fn end(&mut self, regions: &mut Regions, peers: &mut Peers, id: ConnId, export: ExportId) {
        if let Some(export) = self.of[id].cached.remove(&export) {
            export.storage.exports.fetch_sub(1, Relaxed);
            regions.revoke(peers, export.region, None);
            if export.borrowed_allocation.is_some() && regions.contains(export.region) {
                self.of[id].recalled.push(export.region);
            }
        }
    }

    /// Ends the exports of borrowed device memory that the program has freed. This must come before
    /// other device memory is granted, since a peer's driver may refuse to map new memory while it
    /// has freed memory of the same addresses open.
    pub(crate) fn end_freed(&mut self, regions: &mut Regions, peers: &mut Peers) {
        let Some(_pass) = Pass::new() else { return };
        let is_freed = |CachedExport { storage, borrowed_allocation, .. }: &CachedExport| {
            let Memory { address, memory_type, .. } = storage.memory;
            let now =
                || Some(storage.domains.device_access(memory_type).ok()?.allocation(address)?.0);
            borrowed_allocation.is_some_and(|then| now() != Some(then))
        };
        let freed = self.of.iter().flat_map(|(id, of)| {
            of.cached.iter().filter(|(_, it)| is_freed(it)).map(move |(&export, _)| (id, export))
        });
        for (id, export) in Vec::from_iter(freed) {
            self.end(regions, peers, id, export);
        }
    }

    /// The exports of this storage that are in use expire later, as orphans.
    pub(super) fn end_idle_of(
        &mut self,
        regions: &mut Regions,
        peers: &mut Peers,
        export: ExportId,
    ) {
        let idle =
            self.of.iter().filter(|(_, of)| of.cached.get(&export).is_some_and(|it| it.users == 0));
        for id in Vec::from_iter(idle.map(|(id, _)| id)) {
            self.end(regions, peers, id, export);
        }
    }

    pub(crate) fn end_connection(&mut self, regions: &mut Regions, peers: &mut Peers, id: ConnId) {
        for export in Vec::from_iter(self.of[id].cached.keys().copied()) {
            self.end(regions, peers, id, export);
        }
    }

    /// Says whether any export is left.
    pub(super) fn expire(&mut self, regions: &mut Regions, peers: &mut Peers) -> bool {
        let mut expired = Vec::new();
        for (id, of) in self.of.iter_mut() {
            for (&key, export) in of.cached.iter_mut().filter(|(_, export)| export.users == 0) {
                export.idle_rounds += 1;
                expired.extend(
                    (export.idle_rounds >= IDLE_ROUNDS || export.is_orphan()).then_some((id, key)),
                );
            }
        }
        expired.into_iter().for_each(|(id, export)| self.end(regions, peers, id, export));
        self.of.iter().any(|(_, of)| !of.cached.is_empty())
    }
}
