//! An agent whose metadata we have. Nothing is asked of it until it is first used.

use std::{
    collections::HashSet,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ferrolane::{Address, Endpoint, Key, RemoteRegion, Worker};
use parking_lot::{Mutex, RwLock};

use super::{
    dlist::{Dlist, Rows},
    error::{Result, Status},
    table::{Name, Table},
    unsent::Unsent,
};

/// One of a peer's registrations.
pub(super) struct Target {
    key: Key,
    imported: OnceLock<RemoteRegion>,
}

pub(super) struct Peer {
    pub name: String,
    pub address: Address,
    pub targets: RwLock<Table<Target>>,
    pub unsent: Mutex<Unsent>,
    worker: Worker,
    endpoint: OnceLock<Endpoint>,
    /// Held while connecting.
    dialing: Mutex<()>,
    was_unreachable: AtomicBool,
    is_removed: AtomicBool,
}

impl Peer {
    pub(super) fn new(name: String, address: Address, worker: &Worker) -> Self {
        let (targets, unsent, endpoint, dialing, was_unreachable, is_removed) = Default::default();
        let worker = worker.clone();
        Self {
            name,
            address,
            targets,
            unsent,
            worker,
            endpoint,
            dialing,
            was_unreachable,
            is_removed,
        }
    }

    /// Takes in the regions of some metadata, which need not be the latest that we have seen.
    pub(super) fn learn(&self, regions: &[(Name, Key)], complete_below: u64) {
        let mut targets = self.targets.write();
        if complete_below > 0 {
            let listed: HashSet<_> = regions.iter().map(|(name, _)| name.serial).collect();
            targets.retain(|name| name.serial >= complete_below || listed.contains(&name.serial));
        }
        for &(name, key) in regions {
            // Only the newest registration of a range is ever used.
            let newest = targets.of(name.desc).last().map(|(known, _)| known.serial);
            if newest < Some(name.serial) {
                targets.remove(name.desc);
                targets.insert(name, Target { key, imported: OnceLock::new() });
            }
        }
    }

    /// The connection, which the first call makes.
    #[inline]
    pub(super) fn endpoint(&self) -> Result<&Endpoint> {
        if self.is_removed.load(Relaxed) {
            return Err(Status::NotFound.because(format!("agent {:?} was removed", self.name)));
        }
        self.endpoint.get().map_or_else(|| self.connect(), Ok)
    }

    fn connect(&self) -> Result<&Endpoint> {
        let _dialing = self.dialing.lock();
        if let Some(endpoint) = self.endpoint.get() {
            return Ok(endpoint);
        }
        let connected = self.worker.connect(&self.address);
        self.was_unreachable.store(connected.is_err(), Relaxed);
        let endpoint = connected.map_err(|error| self.blame(error))?;
        Ok(self.endpoint.get_or_init(|| endpoint))
    }

    pub(super) fn resolve(&self, rows: &Rows) -> Result<Dlist<Arc<Target>>> {
        let unknown =
            format_args!("are not within one registration that {:?} has told us of", self.name);
        Dlist::resolve(rows, &self.targets.read(), unknown)
    }

    pub(super) fn import(&self, target: &Target) -> Result<RemoteRegion> {
        let endpoint = self.endpoint()?;
        if let Some(region) = target.imported.get() {
            return Ok(region.clone());
        }
        let region = endpoint.import(&target.key).map_err(|error| self.blame(error))?;
        Ok(target.imported.get_or_init(|| region).clone())
    }

    pub(super) fn has_reached(&self, targets: &[Arc<Target>]) -> bool {
        self.endpoint.get().is_some() && targets.iter().all(|it| it.imported.get().is_some())
    }

    /// Connects, and imports these.
    pub(super) fn reach(&self, targets: &[Arc<Target>]) -> Result<()> {
        self.endpoint()?;
        targets.iter().try_for_each(|target| self.import(target).map(drop))
    }

    /// Gives an error the name that the program knows this peer by.
    pub(super) fn blame(&self, error: ferrolane::Error) -> ferrolane::Error {
        error.context(format!("agent {:?}", self.name))
    }

    pub(super) fn has_failed(&self) -> bool {
        self.was_unreachable.load(Relaxed)
            || self.endpoint.get().is_some_and(|endpoint| endpoint.status().is_err())
    }

    /// Refuses new work. The connection closes after what is in flight.
    pub(super) fn disconnect(&self) {
        self.is_removed.store(true, Relaxed);
        drop(self.endpoint.get().cloned().map(Endpoint::close));
    }
}
