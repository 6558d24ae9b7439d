//! The names by which the parts of a worker refer to each other's entries.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Result, uct::Uuid};

/// Names a worker. It is random, so a restarted peer has a new one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PeerId(pub(crate) u64);

impl PeerId {
    pub(crate) fn random() -> Result<Self> {
        Ok(Self(u128::from_le_bytes(Uuid::random()?.0) as u64))
    }
}

impl From<PeerId> for u64 {
    #[inline]
    fn from(id: PeerId) -> Self {
        id.0
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerId({self})")
    }
}

/// Names a connection. Indices are reused, and the serial number tells apart the connections that
/// have had one index.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ConnId {
    pub index: u32,
    pub serial: u32,
}

/// Names a listener. It is never reused.
pub(crate) type ListenerId = u64;

/// Names a region among those of its owner. It is never reused.
pub(crate) type RegionId = u64;

pub(crate) type LeaseId = usize;

pub(crate) type RequestId = usize;

pub(crate) type TaskId = usize;

/// Names a posted receive that no message has matched yet.
pub(crate) type PostedId = u32;

/// A transport's index among those of a context, which are sorted by name.
pub(crate) type TransportId = usize;

/// A class of messages. A receive matches only messages of its own space.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    Tagged,
    /// The active messages of one id.
    Active(u16),
    Notifications,
}

impl Space {
    /// The index of the space's window of credit, which is also the space's number on the wire.
    #[inline(always)]
    pub(crate) fn window(self) -> usize {
        match self {
            Self::Tagged => 0,
            Self::Active(_) => 1,
            Self::Notifications => 2,
        }
    }
}

/// The id of the storage that a protocol has exported to a peer.
pub(crate) type ExportId = usize;

/// Names a put, get, copy or atomic that a peer has asked this worker for.
pub(crate) type IncomingId = usize;

/// Names a task that may not start yet. The serial number tells it from a later task with its id.
#[derive(Debug, Clone, Copy)]
pub(crate) struct DeferredTask {
    pub id: TaskId,
    pub serial: u64,
}

/// Background work that a task can wait for. The end of each wakes its own tasks and no others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum WaitFor {
    /// The grant of this lease, or one of its imports.
    Lease(LeaseId),
    /// The registration of the storage with this id.
    Registration(usize, TransportId),
    /// The preparation of one of this transport's devices.
    Device(TransportId),
    /// The reading of the links between this machine's devices.
    Survey,
    /// More staging memory for files.
    FilePool,
    /// The end of a call that is blocking a GPU's driver, of which no event tells.
    Driver,
}
