//! Keys: who may reach which memory, and by which route.
//!
//! A key is a lease. The owner of a region grants it to an importer, who holds it until either side
//! takes it back. Protocols export their buffers in the same way, without being asked.

mod allocations;
mod exports;
mod imports;
mod leases;
mod prepare;
mod regions;
mod routes;
mod routing;
mod shared_files;

use std::sync::{Arc, Weak};

pub(crate) use exports::Offer;
pub(crate) use leases::Lease;
pub(crate) use regions::{RegionGuard, Regions, stale_key};
pub(crate) use routes::ReadyPlan;
pub(crate) use routing::{CannotStart, FallbackWarning, Picked, RouteQuery};

use self::{exports::CachedExports, leases::Leases};
use crate::{
    PeerId, Result,
    base::{ConnId, LeaseId, RegionId, RequestId},
    memory::{Domains, Exposer, Storage},
    peer::Peers,
    request::{Continuation, Done},
    sys::{EventSender, Housekeeping, Topic},
};

/// Background work that has ended.
pub(crate) enum KeyEvent {
    Imported(Vec<imports::Finished>),
    /// The last mappings of some leases have gone, so their owners can be told.
    Unmapped,
    /// A region's remote keys have been taken back, which ends its revocation.
    Withdrawn(Option<RequestId>),
    /// The last user of a region that has no handle of its own has gone.
    Unused(RegionId),
}

/// News for the layers above, which the worker routes before it is unlocked.
pub(crate) enum KeyNews {
    /// What the tasks on this lease were waiting for has happened, or never will.
    LeaseChanged(LeaseId),
    /// The work that we do for peers on this region must stop.
    Recalled(RegionId),
    Revoked(RequestId),
    /// A peer that this step was waiting for has let go of our memory.
    Released(Continuation, Result<Done>),
    Warning(String),
    Log(Topic, PeerId, String),
}

pub(crate) struct Keys {
    pub regions: Regions,
    pub exports: CachedExports,
    pub leases: Leases,
    domains: Arc<Domains>,
    housekeeping: Housekeeping,
}

impl Keys {
    pub(crate) fn new(
        domains: &Arc<Domains>,
        housekeeping: &Housekeeping,
        events: EventSender<KeyEvent>,
        exposer: Weak<dyn Exposer>,
    ) -> Self {
        Self {
            regions: Regions::new(housekeeping, events.clone(), exposer),
            exports: CachedExports::new(housekeeping),
            leases: Leases::new(domains, events),
            domains: domains.clone(),
            housekeeping: housekeeping.clone(),
        }
    }

    pub(crate) fn add_connection(&mut self, id: ConnId) {
        self.regions.add_connection(id);
        self.exports.add_connection(id);
        self.leases.add_connection(id);
    }

    pub(crate) fn forget_connection(&mut self, id: ConnId) {
        self.regions.forget_connection(id);
        self.exports.forget_connection(id);
        self.leases.forget_connection(id);
    }

    #[inline(always)]
    pub(crate) fn is_settled(&self) -> bool {
        self.leases.news.is_empty() & self.regions.news.is_empty()
    }

    pub(crate) fn next_news(&mut self) -> Option<KeyNews> {
        self.leases.news.pop_front().or_else(|| self.regions.news.pop_front())
    }

    pub(crate) fn on_event(&mut self, peers: &mut Peers, event: KeyEvent) {
        match event {
            KeyEvent::Imported(all) => all.into_iter().for_each(|it| self.leases.on_imported(it)),
            KeyEvent::Unmapped => self.leases.on_unmapped(peers),
            KeyEvent::Withdrawn(request) => self.regions.news.extend(request.map(KeyNews::Revoked)),
            KeyEvent::Unused(region) => self.regions.revoke(peers, region, None),
        }
    }

    /// Takes back memory that the call hook saw the program free. Says how many regions had it.
    pub(crate) fn recall_freed(&mut self, peers: &mut Peers, storage: &Storage) -> usize {
        let count = self.regions.recall_keys_of(peers, storage);
        self.exports.end_idle_of(&mut self.regions, peers, storage.id());
        count
    }

    /// One round of housekeeping. Says whether anything is left that may expire.
    pub(crate) fn expire(&mut self, peers: &mut Peers) -> bool {
        self.exports.expire(&mut self.regions, peers) | self.regions.expire_dead_peers(peers)
    }
}
