//! The way to a peer's memory: an endpoint, and the regions imported through it. A connection that
//! has broken is made again when it is next needed.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use ferrolane::{
    Address, Endpoint, ErrorKind, Key, RemoteRegion, Request, Result, Worker, uct::fork::Generation,
};
use foldhash::{HashMap, HashSet};
use parking_lot::{MappedRwLockReadGuard, Mutex, RwLock, RwLockReadGuard};

use super::table::Entry;

/// Enough to hide a round trip, and few enough that a busy peer answers within the time-out.
const KEYS_PER_IMPORT: usize = 4096;

/// One of a peer's registrations.
pub(super) struct Target {
    pub key: Key,
    /// A transfer has given its lease back once already.
    pub was_given_back: AtomicBool,
}

pub(super) type Targets = Vec<Arc<Entry<Target>>>;

pub(super) struct Link {
    pub endpoint: Endpoint,
    /// By the serial of their registration.
    regions: HashMap<u64, RemoteRegion>,
    /// It has broken, and the program has added the peer's metadata again since.
    is_forgiven: bool,
}

impl Link {
    /// For a target that [`Connection::ready`] was asked about.
    pub(super) fn region(&self, target: &Entry<Target>) -> &RemoteRegion {
        &self.regions[&target.name.serial]
    }
}

pub(super) struct Connection {
    pub address: Address,
    worker: Worker,
    timeout: Duration,
    link: RwLock<Option<Link>>,
    /// Held while connecting.
    dialing: Mutex<()>,
    was_unreachable: AtomicBool,
    generation: Generation,
}

impl Connection {
    pub(super) fn new(worker: &Worker, address: Address) -> Self {
        let timeout = worker.context().setting_values().duration("timeout");
        let timeout = timeout.expect("every context has that setting");
        let (link, dialing, was_unreachable) = Default::default();
        let (worker, generation) = (worker.clone(), Generation::current());
        Self { address, worker, timeout, link, dialing, was_unreachable, generation }
    }

    /// A forked child has none, and must not wait for a lock that a thread of its parent held. A
    /// caller may hold another peer's link, so this does not queue behind a writer.
    fn link(&self) -> Option<MappedRwLockReadGuard<'_, Link>> {
        let link = self.generation.is_current().then(|| self.link.read_recursive())?;
        RwLockReadGuard::try_map(link, Option::as_ref).ok()
    }

    fn change_link(&self, change: impl FnOnce(&mut Link)) {
        if self.generation.is_current() {
            self.link.write().as_mut().map(change);
        }
    }

    /// The link, if it works and has all of these imported.
    #[inline]
    pub(super) fn ready<'a>(
        &self,
        targets: impl IntoIterator<Item = &'a Arc<Entry<Target>>>,
    ) -> Option<MappedRwLockReadGuard<'_, Link>> {
        self.link().filter(|link| {
            targets.into_iter().all(|it| link.regions.contains_key(&it.name.serial))
                && link.endpoint.status().is_ok()
        })
    }

    /// The endpoint, if it works.
    pub(super) fn endpoint(&self) -> Option<Endpoint> {
        self.ready([]).map(|link| link.endpoint.clone())
    }

    /// Blocks if there is no endpoint that works.
    pub(super) fn connect(&self) -> Result<Endpoint> {
        self.generation.require_current()?;
        let _dialing = self.dialing.lock();
        if let Some(endpoint) = self.endpoint() {
            return Ok(endpoint);
        }
        // A flush of the new endpoint would not wait for a GPU's copy that the old one has started.
        self.flush().map(|mut flush| flush.wait_timeout(self.timeout));
        let connected = self.worker.connect(&self.address);
        self.was_unreachable.store(connected.is_err(), Relaxed);
        let (endpoint, regions) = (connected?, HashMap::default());
        *self.link.write() = Some(Link { endpoint: endpoint.clone(), regions, is_forgiven: false });
        Ok(endpoint)
    }

    /// Connects, and imports those that it lacks, in bulk. Returns the stale ones.
    pub(super) fn import(&self, targets: &Targets) -> Result<Targets> {
        let (endpoint, mut seen, mut stale) = (self.connect()?, HashSet::default(), Vec::new());
        let mut missing = Vec::from_iter(targets.iter().filter(|it| seen.insert(it.name.serial)));
        self.link()
            .inspect(|link| missing.retain(|it| !link.regions.contains_key(&it.name.serial)));
        for batch in missing.chunks(KEYS_PER_IMPORT) {
            let keys = Vec::from_iter(batch.iter().map(|target| target.key));
            let imported = endpoint.import_all(&keys)?.wait_timeout(self.timeout)?;
            let mut regions = Vec::with_capacity(batch.len());
            for (&target, region) in batch.iter().zip(imported) {
                match region {
                    Err(error) if error.kind() == ErrorKind::StaleKey => stale.push(target.clone()),
                    region => regions.push((target, region?)),
                }
            }
            self.change_link(|link| {
                // Otherwise the link may be a newer one.
                if endpoint.status().is_ok() {
                    let listed = regions.into_iter().filter(|(target, _)| target.is_listed());
                    link.regions.extend(listed.map(|(target, it)| (target.name.serial, it)));
                }
            });
        }
        Ok(stale)
    }

    /// Gives their leases back, once the operations in flight have ended.
    pub(super) fn give_back<'a>(&self, targets: impl IntoIterator<Item = &'a Arc<Entry<Target>>>) {
        let mut serials = targets.into_iter().map(|target| target.name.serial).peekable();
        if serials.peek().is_some() {
            self.change_link(|link| {
                RemoteRegion::drop_all(serials.filter_map(|it| link.regions.remove(&it)))
            });
        }
    }

    pub(super) fn flush(&self) -> Option<Request> {
        self.link().map(|link| link.endpoint.flush())
    }

    pub(super) fn has_failed(&self) -> bool {
        self.was_unreachable.load(Relaxed)
            || self.link().is_some_and(|link| !link.is_forgiven && link.endpoint.status().is_err())
    }

    /// Makes it count as working until it fails again.
    pub(super) fn forgive(&self) {
        if self.has_failed() {
            self.was_unreachable.store(false, Relaxed);
            self.change_link(|link| link.is_forgiven = link.endpoint.status().is_err());
        }
    }

    /// It closes after what is in flight.
    pub(super) fn close(&self) {
        drop(self.link().map(|link| link.endpoint.clone().close()));
    }

    pub(super) fn is_closed(&self) -> bool {
        self.link().is_none_or(|link| link.endpoint.closed().is_done())
    }
}
