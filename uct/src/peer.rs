//! Who a peer is, and the question of whether a transport reaches it.

use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, MemoryTypes, Reason, Refusal, Result, Session, Uuid};

/// Names a process. A pid would not do: containers repeat them, and the kernel reuses them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    /// The running kernel's boot id, which containers on one host share.
    pub host: Uuid,
    /// A random id, drawn afresh in a forked child.
    pub process: Uuid,
}

impl Identity {
    /// This process.
    pub fn current() -> Result<Self> {
        static CURRENT: Mutex<Option<(u32, Identity)>> = Mutex::new(None);
        let mut current = CURRENT.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let pid = std::process::id();
        match *current {
            Some((owner, identity)) if owner == pid => Ok(identity),
            _ => Ok(current.insert((pid, Self { host: boot_id()?, process: Uuid::random()? })).1),
        }
    }
}

fn boot_id() -> Result<Uuid> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    let text =
        std::fs::read_to_string(PATH).map_err(|cause| Error::os(format!("read {PATH}"), cause))?;
    u128::from_str_radix(&text.trim().replace('-', ""), 16)
        .map(|id| Uuid(id.to_be_bytes()))
        .map_err(|cause| Error::new(ErrorKind::Io, format!("{PATH} holds no UUID: {cause}")))
}

/// A peer as one transport sees it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// Who it is.
    pub identity: Identity,
    /// What its iface gave as [`Iface::address`](crate::Iface::address). It may be damaged.
    pub address: Vec<u8>,
    /// Its pid as this process would name it, if it can.
    pub pid: Option<u32>,
    /// Whether the descriptors of a [`Ticket`](crate::Ticket) can travel to it.
    pub shares_descriptors: bool,
    /// The terms for a channel on TCP sockets, when one is being opened.
    #[doc(hidden)]
    pub session: Option<Box<Session>>,
}

impl Peer {
    /// A peer that has no pid here, and that no descriptor can reach.
    pub fn new(identity: Identity, address: Vec<u8>) -> Self {
        Self { identity, address, pid: None, shares_descriptors: false, session: None }
    }

    /// The same peer at the other end of a Unix socket.
    #[must_use]
    pub fn over_unix_socket(self, pid: Option<u32>) -> Self {
        Self { pid, shares_descriptors: true, ..self }
    }

    /// Refuses a peer that is not on the host of `own`.
    pub fn require_host(&self, own: &Identity) -> Result<(), Refusal> {
        if self.identity.host == own.host {
            return Ok(());
        }
        Err(Refusal::new(Reason::OtherHost, "the peer is on another host"))
    }

    /// Refuses a peer that is not the process `own`.
    pub fn require_process(&self, own: &Identity) -> Result<(), Refusal> {
        self.require_host(own)?;
        if self.identity.process == own.process {
            return Ok(());
        }
        Err(Refusal::new(Reason::OtherProcess, "the peer is another process"))
    }
}

/// How near a peer must be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Any route counts.
    Network,
    /// The peer must also be on this host.
    Device,
}

/// Asks whether a transport reaches a peer.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Query<'a> {
    /// Whom to reach.
    pub peer: &'a Peer,
    /// How near it must be.
    pub scope: Scope,
    /// The memory types that the transport must access.
    pub needs: MemoryTypes,
}

impl<'a> Query<'a> {
    /// A query from its parts.
    pub fn new(peer: &'a Peer, scope: Scope, needs: MemoryTypes) -> Self {
        Self { peer, scope, needs }
    }

    /// Refuses a query that needs a memory type outside `access`.
    pub fn require_access(&self, access: MemoryTypes) -> Result<(), Refusal> {
        match (self.needs - access).types().next() {
            None => Ok(()),
            Some(missing) => {
                let reason =
                    if missing.is_host() { Reason::NoHostMemory } else { Reason::Unsupported };
                Err(Refusal::new(reason, format!("it cannot access {missing} memory")))
            }
        }
    }
}
