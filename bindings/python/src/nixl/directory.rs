//! All that an agent knows: its own memory, and its peers.

use std::{collections::HashMap, sync::Arc};

use ferrolane::{Context, Worker};
use parking_lot::RwLock;

use super::{
    error::{Result, Status},
    metadata::Metadata,
    peer::Peer,
    registry::{Ending, Registration, Registry, not_registered},
    table::Desc,
};

pub(super) struct Directory {
    pub context: Context,
    pub worker: Worker,
    pub registry: RwLock<Registry>,
    /// The agent as the target of its own transfers.
    itself: Arc<Peer>,
    peers: RwLock<HashMap<String, Arc<Peer>>>,
}

impl Directory {
    pub(super) fn new(name: String, context: Context) -> Result<Self> {
        let worker = context.worker()?;
        let itself = Arc::new(Peer::new(name, worker.address(), &worker));
        Ok(Self { context, worker, registry: RwLock::default(), itself, peers: RwLock::default() })
    }

    pub(super) fn name(&self) -> &str {
        &self.itself.name
    }

    /// Registers all of the ranges, or none.
    ///
    /// # Safety
    /// Each is memory of this process until it is deregistered.
    pub(super) unsafe fn register(&self, descs: &[Desc]) -> Result<()> {
        let made = descs.iter().map(|&desc| {
            // SAFETY: our caller makes the same promise.
            unsafe { Registration::new(&self.context, &self.worker, desc) }
        });
        let made = made.collect::<Result<Vec<_>>>()?;
        let mut registry = self.registry.write();
        for registration in made {
            let key = registration.key;
            self.itself.learn(&[(registry.add(registration), key)], 0);
        }
        Ok(())
    }

    /// Deregisters those that are registered. The error is about the first of the others.
    pub(super) fn deregister(&self, descs: &[Desc]) -> (Vec<Ending>, Result<()>) {
        let (mut ended, mut outcome) = (Vec::new(), Ok(()));
        let mut registry = self.registry.write();
        for &desc in descs {
            match registry.remove(desc) {
                Ok(over) if over.is_empty() => {}
                Ok(over) => {
                    self.itself.targets.write().remove(desc);
                    ended.extend(over);
                }
                Err(unknown) => outcome = outcome.and(Err(unknown)),
            }
        }
        drop(registry);
        (ended.iter().filter_map(|it| it.end()).collect(), outcome)
    }

    /// Refuses new transfers, and waits for those in flight, since the memory is about to be freed.
    pub(super) fn end_registrations(&self) {
        let endings: Vec<_> =
            self.registry.read().table.iter().filter_map(|it| it.1.end()).collect();
        // Nobody is left to hear of a peer that stays silent.
        let _ = endings.into_iter().try_for_each(Ending::wait);
    }

    pub(super) fn metadata(&self) -> Metadata {
        let registry = self.registry.read();
        let regions = registry.table.iter().map(|(name, it)| (*name, it.key)).collect();
        Metadata { regions, complete_below: registry.next_serial, ..self.bare_metadata() }
    }

    pub(super) fn partial_metadata(&self, descs: &[Desc]) -> Result<Metadata> {
        let registry = self.registry.read();
        let regions = descs.iter().map(|&desc| {
            let newest = registry.table.of(desc).last();
            newest.map(|(name, it)| (*name, it.key)).ok_or_else(|| not_registered(desc))
        });
        Ok(Metadata { regions: regions.collect::<Result<_>>()?, ..self.bare_metadata() })
    }

    fn bare_metadata(&self) -> Metadata {
        let (agent, address) = (self.name().into(), self.worker.address());
        Metadata { agent, address, regions: Vec::new(), complete_below: 0 }
    }

    /// Adds a peer, or more of its memory, and returns its name.
    pub(super) fn add_peer(&self, metadata: &[u8]) -> Result<String> {
        let Metadata { agent, address, regions, complete_below } = Metadata::from_bytes(metadata)?;
        if agent == self.name() {
            return Err(Status::InvalidParam.because(format!("{agent:?} is this agent's own name")));
        }
        let mut peers = self.peers.write();
        match peers.get(&agent).filter(|known| !known.has_failed()) {
            Some(known) if known.address == address => known.learn(&regions, complete_below),
            Some(_) => {
                return Err(Status::NotAllowed.because(format!(
                    "another agent is known as {agent:?}; call remove_remote_agent first"
                )));
            }
            None => {
                let peer = Peer::new(agent.clone(), address, &self.worker);
                peer.learn(&regions, complete_below);
                peers.insert(agent.clone(), Arc::new(peer));
            }
        }
        Ok(agent)
    }

    pub(super) fn remove_peer(&self, name: &str) {
        let removed = self.peers.write().remove(name);
        removed.iter().for_each(|peer| peer.disconnect());
    }

    pub(super) fn peer(&self, name: &str) -> Result<Arc<Peer>> {
        if name == self.name() {
            return Ok(self.itself.clone());
        }
        self.peers.read().get(name).cloned().ok_or_else(|| {
            Status::NotFound.because(format!("the metadata of agent {name:?} has not been added"))
        })
    }
}

/// A handle that outlives its agent must keep neither memory exposed nor a connection open.
impl Drop for Directory {
    fn drop(&mut self) {
        self.end_registrations();
        self.peers.get_mut().values().chain([&self.itself]).for_each(|peer| peer.disconnect());
    }
}
