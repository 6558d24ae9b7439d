//! The importer's side of keys. A lease lasts from the owner's grant until we give it back.

use std::{
    collections::VecDeque,
    ops::{Index, IndexMut},
    os::fd::OwnedFd,
    sync::Arc,
};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use slab::Slab;
use smallvec::SmallVec;

use super::{
    KeyEvent, KeyNews,
    imports::{Finished, ImportQueue},
    regions::stale_key,
    routes::Routes,
    shared_files::SharedFiles,
};
use crate::{
    Access, Error, ErrorKind, Key, Piece, Reason, Refusal, Result,
    base::{
        ConnId, LeaseId, PerConnection, Placement, RegionId, RequestId, TransportId, WaitFor, fits,
    },
    lane::{NotReady, unsupported},
    memory::{BufferRef, Domains, KeptTicket, QuickToDrop, Storage},
    peer::{Connections, Peers},
    request::{Imported, Link, Outcome, Requests},
    select::Verdict,
    sys::EventSender,
    uct::{Device, gate},
    wire::{Frame, Grant, RegionInfo, out_of_turn},
};

/// With this many of a peer's regions leased, it may export no more to us.
const MAX_LEASED: usize = 1 << 20;
const MAX_UNANSWERED: usize = 1 << 17;

/// Who keeps a lease alive, beside the operations that use it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Holder {
    /// A [`RemoteRegion`](crate::RemoteRegion), or the request that is importing one.
    Handle,
    /// The peer, whose cached export it is and who will revoke it.
    Exporter,
    Nobody,
}

/// One transport's import of a lease, for use near one device.
struct Import {
    by: (TransportId, Option<Device>),
    /// `None` while it is under way.
    result: Option<Verdict<BufferRef>>,
}

pub(crate) struct Lease {
    pub conn: ConnId,
    /// `None` until the grant has come.
    pub region: Option<RegionInfo>,
    /// Set if the region is a view.
    pub placement: Option<Arc<Placement>>,
    pub routes: Routes,
    /// Why it can no longer be used.
    ended: Option<Error>,
    holder: Holder,
    /// The operations and imports that are under way.
    users: usize,
    /// A local buffer, and how many operations in a transport share this one reference to it.
    shared_buffer: Option<(BufferRef, usize)>,
    tickets: Vec<(TransportId, Result<KeptTicket, Refusal>)>,
    imports: Vec<Import>,
    release: Option<Arc<ReleaseOnDrop>>,
}

impl Lease {
    fn new(conn: ConnId, holder: Holder) -> Self {
        let (region, routes, ended, users, shared_buffer, tickets, imports, release) =
            Default::default();
        Self {
            conn,
            region,
            placement: None,
            routes,
            ended,
            holder,
            users,
            shared_buffer,
            tickets,
            imports,
            release,
        }
    }

    /// Whether it is of a cached export. The peer then chose the ranges, and nobody has checked them.
    pub(crate) fn is_of_export(&self) -> bool {
        self.holder == Holder::Exporter
    }

    #[inline]
    pub(crate) fn require_live(&self) -> Result<()> {
        self.ended.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Keeps its mappings until [`Leases::stop_using`].
    #[inline]
    pub(crate) fn start_using(&mut self) {
        self.users += 1;
    }

    /// Keeps `buffer` alive until [`Self::unshare_buffer`], unless it keeps another already. That spares
    /// a window of operations the atomic counting of references.
    #[inline(always)]
    pub(crate) fn share_buffer(&mut self, buffer: &Arc<Storage>) -> bool {
        match &mut self.shared_buffer {
            Some((shared, count)) if Arc::ptr_eq(buffer, shared) => *count += 1,
            Some(_) => return false,
            empty => *empty = Some((BufferRef::new(buffer), 1)),
        }
        true
    }

    #[inline]
    pub(crate) fn unshare_buffer(&mut self) {
        self.shared_buffer.take_if(|(_, count)| {
            *count -= 1;
            *count == 0
        });
    }

    /// Each of these keeps the owner's revocation waiting.
    pub(crate) fn mappings(&self) -> impl Iterator<Item = BufferRef> {
        self.imports.iter().filter_map(|import| import.result.clone()?.ok())
    }

    /// Lets imports that were refused be tried again.
    pub(super) fn forget_refusals(&mut self) {
        self.imports.retain(|import| !matches!(import.result, Some(Err(_))));
    }

    #[cfg(test)]
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = &Arc<crate::uct::KeptFd>> {
        self.tickets.iter().filter_map(|(_, ticket)| ticket.as_ref().ok()).flat_map(|it| &it.fds)
    }
}

/// The leases whose last mapping has gone, and whose owners have yet to be told.
struct Unmapped {
    leases: Mutex<Vec<(ConnId, RegionId)>>,
    events: EventSender<KeyEvent>,
}

/// Gives a lease back when it is dropped. Each import shares it, so that is after the last unmap.
struct ReleaseOnDrop(Arc<Unmapped>, ConnId, RegionId);

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        let Self(unmapped, conn, region) = self;
        let mut leases = unmapped.leases.lock();
        leases.push((*conn, *region));
        // This may be dropped under the worker's lock. One event serves all that come until it does.
        if leases.len() == 1 {
            unmapped.events.send_after(|| KeyEvent::Unmapped);
        }
    }
}

struct PendingImport {
    request: RequestId,
    leases: Vec<LeaseId>,
    /// It ends well even if some keys are refused. Otherwise it has just one key.
    may_lack_some: bool,
}

#[derive(Default)]
struct OfConnection {
    /// The leases that have been granted, or are of exports whose grant is on its way.
    by_region: HashMap<RegionId, SmallVec<[LeaseId; 2]>>,
    /// The same, with those that have not been granted or have ended.
    all: HashSet<LeaseId>,
    /// The requests that wait for grants, in the order in which those will come.
    importing: VecDeque<PendingImport>,
    /// How many of our imports the peer has not answered.
    unanswered: usize,
    /// How many leases the peer has granted that we have not given back.
    unreleased: usize,
    files: SharedFiles,
}

pub(crate) struct Leases {
    all: Slab<Lease>,
    of: PerConnection<OfConnection>,
    pub(super) news: VecDeque<KeyNews>,
    queue: ImportQueue,
    unmapped: Arc<Unmapped>,
    domains: Arc<Domains>,
}

/// Every byte of the region must be one of its view's, since our own copies rely on that.
fn check_placement(Grant { region, placement, .. }: &Grant) -> Result<()> {
    match placement {
        Some(it) if !fits(Piece::new(it.skip, region.len), it.view.bytes()) => {
            Err(Error::new(ErrorKind::Protocol, "it granted a region that is longer than its view"))
        }
        _ => Ok(()),
    }
}

impl Index<LeaseId> for Leases {
    type Output = Lease;

    #[inline(always)]
    fn index(&self, id: LeaseId) -> &Lease {
        &self.all[id]
    }
}

impl IndexMut<LeaseId> for Leases {
    #[inline(always)]
    fn index_mut(&mut self, id: LeaseId) -> &mut Lease {
        &mut self.all[id]
    }
}

impl Leases {
    pub(super) fn new(domains: &Arc<Domains>, events: EventSender<KeyEvent>) -> Self {
        let (all, of, news) = Default::default();
        let unmapped = Arc::new(Unmapped { leases: Mutex::default(), events: events.clone() });
        let queue = ImportQueue::new(&domains.background, events);
        Self { all, of, news, queue, unmapped, domains: domains.clone() }
    }

    pub(super) fn add_connection(&mut self, id: ConnId) {
        self.of.insert(id, OfConnection::default());
    }

    pub(super) fn forget_connection(&mut self, id: ConnId) {
        self.of.remove(id);
    }

    /// For a worker whose transports have been closed.
    pub(crate) fn release_memory(&mut self) {
        self.all.clear();
    }

    pub(crate) fn is_any_unreleased(&self, id: ConnId) -> bool {
        self.of[id].unreleased > 0
    }

    /// Refuses imports that would overfill the control socket's queue, which would break the connection.
    pub(crate) fn require_room(&self, id: ConnId, count: usize) -> Result<()> {
        let unanswered = self.of[id].unanswered;
        if unanswered + count <= MAX_UNANSWERED {
            return Ok(());
        }
        let message =
            format!("the peer has yet to answer {unanswered} imports; wait for those first");
        Err(Error::new(ErrorKind::OutOfResources, message))
    }

    /// Asks the peer of an open connection for all these keys at once.
    pub(crate) fn import(
        &mut self,
        peers: &mut Peers,
        id: ConnId,
        keys: &[Key],
        (request, may_lack_some): (RequestId, bool),
    ) {
        let leases = keys.iter().map(|key| {
            let lease = self.all.insert(Lease::new(id, Holder::Handle));
            peers.queue_control(id, &Frame::Import { lease: lease as u32, key: key.0.secret }, &[]);
            lease
        });
        let leases = Vec::from_iter(leases);
        peers.flush_control(id);
        self.of[id].unanswered += leases.len();
        self.of[id].all.extend(&leases);
        self.of[id].importing.push_back(PendingImport { request, leases, may_lack_some });
    }

    /// Ends the requests whose keys have all been answered.
    pub(crate) fn finish_imports(&mut self, requests: &mut Requests, link: &Arc<Link>) {
        let is_answered = |lease: &Lease| lease.region.is_some() || lease.ended.is_some();
        while let Some(PendingImport { request, leases, may_lack_some }) = self.of[link.id]
            .importing
            .pop_front_if(|it| it.leases.last().is_none_or(|&last| is_answered(&self.all[last])))
        {
            let leases = leases.into_iter().map(|id| {
                let granted =
                    self.all[id].require_live().and(self.all[id].region.ok_or_else(out_of_turn));
                let placement = self.all[id].placement.clone();
                granted.map(|region| (id, region, placement)).inspect_err(|_| self.drop_handle(id))
            });
            let imported = Imported { link: link.clone(), leases: leases.collect() };
            let result = match imported.leases.first() {
                Some(Err(error)) if !may_lack_some => Err(error.clone()),
                _ => Ok(Outcome::Imported(Box::new(imported))),
            };
            requests.complete(request, result);
        }
    }

    /// Forgets a request that waits for grants. Those that still come are given back.
    pub(crate) fn withdraw_import(&mut self, id: ConnId, request: RequestId) {
        let importing = &mut self.of[id].importing;
        let withdrawn = importing
            .iter()
            .position(|it| it.request == request)
            .and_then(|at| importing.remove(at));
        withdrawn.into_iter().flat_map(|it| it.leases).for_each(|lease| self.drop_handle(lease));
    }

    /// The answer to one of our imports, on a connection that has not ended.
    pub(crate) fn on_granted(
        &mut self,
        id: ConnId,
        lease: LeaseId,
        grant: Result<Grant>,
        fds: Vec<OwnedFd>,
    ) -> Result<()> {
        let was_asked =
            |it: &&mut Lease| it.conn == id && it.region.is_none() && !it.is_of_export();
        let asked = self.all.get_mut(lease).filter(was_asked).ok_or_else(out_of_turn)?;
        self.of[id].unanswered = self.of[id].unanswered.saturating_sub(1);
        match grant {
            Ok(grant) => {
                check_placement(&grant)?;
                self.of[id].by_region.entry(grant.region.id).or_default().push(lease);
                self.install_grant(lease, grant, fds);
            }
            Err(error) => asked.ended = Some(error),
        }
        self.release_if_drained(lease);
        Ok(())
    }

    /// The lease on one of the peer's cached exports. Its grant may still be on the control socket.
    pub(crate) fn of_export(&mut self, id: ConnId, region: RegionId) -> LeaseId {
        let OfConnection { by_region, all, .. } = &mut self.of[id];
        let known = by_region.entry(region).or_default();
        known.iter().copied().find(|&lease| self.all[lease].is_of_export()).unwrap_or_else(|| {
            let lease = self.all.insert(Lease::new(id, Holder::Exporter));
            known.push(lease);
            all.insert(lease);
            lease
        })
    }

    /// The grant of a cached export, on a connection that has not ended.
    pub(crate) fn on_exported(
        &mut self,
        id: ConnId,
        grant: Grant,
        fds: Vec<OwnedFd>,
    ) -> Result<()> {
        check_placement(&grant)?;
        let lease = self.of_export(id, grant.region.id);
        if self.all[lease].region.is_some() {
            return Err(out_of_turn());
        } else if self.of[id].by_region.len() > MAX_LEASED {
            return Err(Error::new(ErrorKind::Protocol, "it has exported too many buffers"));
        }
        self.install_grant(lease, grant, fds);
        Ok(())
    }

    fn install_grant(&mut self, id: LeaseId, grant: Grant, fds: Vec<OwnedFd>) {
        let (lease, mut fds, region) = (&mut self.all[id], fds.into_iter(), grant.region);
        let of = &mut self.of[lease.conn];
        let tickets = grant.tickets.into_iter().filter_map(|(name, ticket)| {
            let ticket = ticket.and_then(|ticket| ticket.join(&mut fds));
            let ticket = ticket.map(|ticket| of.files.share(ticket, &region));
            Some((self.domains.transport_named(&name)?, ticket))
        });
        lease.tickets = tickets.collect();
        lease.tickets.shrink_to_fit();
        (lease.region, lease.placement) = (Some(region), grant.placement.map(Arc::from));
        lease.release = Some(Arc::new(ReleaseOnDrop(self.unmapped.clone(), lease.conn, region.id)));
        of.unreleased += 1;
        self.news.push_back(KeyNews::LeaseChanged(id));
    }

    /// A transport's import of a live lease. It runs in the background if it could block.
    pub(super) fn attach(
        &mut self,
        connections: &Connections,
        id: LeaseId,
        transport: TransportId,
        near: Option<Device>,
    ) -> Result<BufferRef, NotReady> {
        let (lease, wait) = (&mut self.all[id], NotReady::Wait(WaitFor::Lease(id)));
        let (Some(region), Some(release)) = (lease.region, &lease.release) else {
            return Err(wait);
        };
        let near = near.filter(|_| !region.memory_type.is_host());
        if let Some(import) = lease.imports.iter().find(|import| import.by == (transport, near)) {
            return Ok(import.result.clone().ok_or(wait)??);
        }
        let ticket = lease.tickets.iter().find(|(other, _)| *other == transport);
        let ticket = ticket.ok_or_else(|| unsupported("the owner did not export it"))?.1.clone()?;
        let owner = connections[lease.conn].peer_as_seen_by(transport).cloned();
        let owner = owner.ok_or_else(|| unsupported("the owner does not offer it"))?;
        // With no device and nothing to map, there is nothing that could block. Mapping only takes
        // a little time, which is better than a background thread that a waiting stream may block.
        let maps_nothing = region.memory_type.is_host() && ticket.fds.is_empty();
        let is_quick = maps_nothing || region.memory_type.is_host() && gate::is_closed();
        let (domains, release) = (self.domains.clone(), release.clone());
        let len = lease.placement.as_ref().map_or(region.len, |it| it.view.extent().end);
        let import = move || -> Verdict<BufferRef> {
            let keys = domains.transports[transport].md()?.keys();
            let attachment = keys.ok_or_else(|| unsupported("it has no keys"))?.import(
                &owner,
                &ticket.get()?,
                near,
            )?;
            let mut memory = *attachment.memory();
            if (memory.len, memory.memory_type) != (len, region.memory_type) {
                return Err(Refusal::new(Reason::Failed, "the ticket is not the region's").into());
            } else if region.access == Access::ReadOnly {
                memory.access = region.access;
            } else if memory.access != region.access {
                return Err(Refusal::new(Reason::Failed, "the ticket is read-only").into());
            }
            let (origin, owner) = (region.origin, (attachment, release));
            Ok(BufferRef::from(match maps_nothing {
                true => Storage::with_origin(
                    &domains,
                    memory,
                    origin,
                    QuickToDrop { _owner: Box::new(owner) },
                ),
                false => Storage::with_origin(&domains, memory, origin, owner),
            }))
        };
        lease.imports.reserve_exact(1);
        if is_quick {
            let result = import();
            lease.imports.push(Import { by: (transport, near), result: Some(result.clone()) });
            return Ok(result?);
        }
        lease.imports.push(Import { by: (transport, near), result: None });
        lease.start_using();
        self.queue.push(move || Finished { lease: id, by: (transport, near), result: import() });
        Err(wait)
    }

    pub(super) fn on_imported(&mut self, Finished { lease: id, by, result }: Finished) {
        if let Some(import) = self.all[id].imports.iter_mut().find(|import| import.by == by) {
            import.result = Some(result);
        }
        self.news.push_back(KeyNews::LeaseChanged(id));
        self.stop_using(id);
    }

    pub(super) fn on_unmapped(&mut self, peers: &mut Peers) {
        let unmapped = std::mem::take(&mut *self.unmapped.leases.lock());
        for of_one_peer in unmapped.chunk_by(|a, b| a.0 == b.0) {
            let id = of_one_peer[0].0;
            let Some(of) = self.of.get_mut(id) else { continue };
            of.unreleased -= of_one_peer.len();
            for &(_, region) in of_one_peer {
                peers.queue_control(id, &Frame::Release(region), &[]);
            }
            peers.flush_control(id);
            peers.keep_polling(id);
        }
    }

    /// The caller must stop the tasks on the leases that this adds to `in_use`.
    pub(crate) fn on_revoke(&mut self, id: ConnId, region: RegionId, in_use: &mut Vec<LeaseId>) {
        for lease in self.of[id].by_region.remove(&region).unwrap_or_default() {
            self.all[lease].ended.get_or_insert_with(stale_key);
            in_use.extend((self.all[lease].users > 0).then_some(lease));
            self.release_if_drained(lease);
        }
    }

    /// Ends a connection's leases, and returns those whose tasks the caller must stop.
    pub(crate) fn end_connection(&mut self, id: ConnId, end: &Error) -> Vec<LeaseId> {
        self.of[id].by_region.clear();
        let mut in_use = Vec::new();
        for lease in std::mem::take(&mut self.of[id].all) {
            // A peer revokes its regions when it closes, so the close is the better explanation.
            self.all[lease].ended = Some(end.clone());
            in_use.extend((self.all[lease].users > 0).then_some(lease));
            self.release_if_drained(lease);
        }
        in_use
    }

    pub(crate) fn drop_handle(&mut self, lease: LeaseId) {
        self.all[lease].holder = Holder::Nobody;
        self.release_if_drained(lease);
    }

    #[inline]
    pub(crate) fn stop_using(&mut self, id: LeaseId) {
        let lease = &mut self.all[id];
        lease.users -= 1;
        if lease.users == 0 && (lease.ended.is_some() || lease.holder == Holder::Nobody) {
            self.release_if_drained(id);
        }
    }

    /// Unmaps a lease that is over and unused, and forgets it if no handle is left.
    fn release_if_drained(&mut self, id: LeaseId) {
        let lease = &mut self.all[id];
        // One whose grant is still to come stays, to be given back then.
        let is_unwanted = lease.holder == Holder::Nobody && lease.region.is_some();
        if lease.users > 0 || !(is_unwanted || lease.ended.is_some()) {
            return;
        }
        (lease.tickets, lease.imports, lease.routes, lease.release) = Default::default();
        self.news.push_back(KeyNews::LeaseChanged(id));
        if lease.holder == Holder::Handle {
            return;
        }
        let Lease { conn, region, .. } = self.all.remove(id);
        let Some(of) = self.of.get_mut(conn) else { return };
        of.all.remove(&id);
        if let Some(region) = region
            && let Some(known) = of.by_region.get_mut(&region.id)
        {
            known.retain(|lease| *lease != id);
            if known.is_empty() {
                of.by_region.remove(&region.id);
            }
        }
    }
}
