//! What a transport can do and what that costs, as plain data.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{MemoryType, MemoryTypes};

/// A one-sided operation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Operation {
    /// Copy local memory to the peer's.
    Put,
    /// Copy the peer's memory to local memory.
    Get,
    /// Change one word of the peer's memory. Its operands count as local host memory.
    Atomic,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Put => "put",
            Self::Get => "get",
            Self::Atomic => "atomic",
        })
    }
}

/// The time from posting an operation to its completion, as a linear model.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    /// Nanoseconds for an operation of no size.
    pub latency_ns: f64,
    /// Nanoseconds for each piece.
    pub piece_ns: f64,
    /// Bytes per nanosecond, which is decimal GB/s.
    pub gb_s: f64,
}

impl Cost {
    /// A cost from its three figures.
    pub const fn new(latency_ns: f64, piece_ns: f64, gb_s: f64) -> Self {
        Self { latency_ns, piece_ns, gb_s }
    }

    /// Nanoseconds for `bytes` in all, in this many pieces.
    pub fn time_ns(&self, bytes: usize, pieces: usize) -> f64 {
        self.latency_ns + self.piece_ns * pieces as f64 + bytes as f64 / self.gb_s
    }
}

/// One operation between one pair of memory types.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Link {
    /// What it does.
    pub operation: Operation,
    /// The type of the caller's memory.
    pub local: MemoryType,
    /// The type of the peer's memory.
    pub remote: MemoryType,
    /// The most bytes that one operation may move.
    pub max_len: usize,
    /// Its cost.
    pub cost: Cost,
    /// Its cost when the two ranges are on different devices.
    pub cross_device_cost: Cost,
}

impl Link {
    /// A link with no size limit, whose cost does not depend on the devices.
    pub fn new(operation: Operation, local: MemoryType, remote: MemoryType, cost: Cost) -> Self {
        Self { operation, local, remote, max_len: usize::MAX, cost, cross_device_cost: cost }
    }
}

/// What a transport's [`Channel`](crate::Channel)s carry.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MessageCaps {
    /// The longest payload, beside the header. At least 8 KiB.
    pub max_payload: usize,
    /// The cost of one message, one way.
    pub cost: Cost,
    /// Whether a channel runs on a TCP socket that the layer above connects and authenticates.
    pub needs_socket: bool,
    /// Whether a channel keeps the terms of [`Peer::session`](crate::Peer): it takes further
    /// sockets, and encrypts them all if it is told to.
    #[doc(hidden)]
    #[serde(skip)]
    pub has_lanes: bool,
}

impl MessageCaps {
    /// Messages that need no socket.
    pub fn new(max_payload: usize, cost: Cost) -> Self {
        Self { max_payload, cost, needs_socket: false, has_lanes: false }
    }
}

/// A network adapter, as `info` lists it. The transport picks one for each operation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Nic {
    /// Its name in the transport's settings.
    pub name: String,
    /// Whatever else tells it apart, such as its driver and its PCI address.
    pub details: String,
    /// The cost of a put from host memory through it.
    pub cost: Cost,
}

impl Nic {
    /// An adapter from its parts.
    pub fn new(name: impl Into<String>, details: impl Into<String>, cost: Cost) -> Self {
        Self { name: name.into(), details: details.into(), cost }
    }
}

/// Everything that selection knows of a transport. The default can do nothing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Caps {
    /// The memory types that its memory domain can access.
    pub access: MemoryTypes,
    /// The types that its [`Allocator`](crate::Allocator) gives.
    pub allocate: MemoryTypes,
    /// The types of local memory that must pass its [`Registrar`](crate::Registrar) before use.
    pub register: MemoryTypes,
    /// The types that its [`Keys`](crate::Keys) export and import.
    pub export: MemoryTypes,
    /// The types whose imports are mappings, valid at an address of this process.
    pub map: MemoryTypes,
    /// Its one-sided operations.
    pub links: Vec<Link>,
    /// Its active messages.
    pub messages: Option<MessageCaps>,
    /// The network adapters that it chooses among.
    pub nics: Vec<Nic>,
    /// Whether its puts and gets take a [`Layout::Strided`](crate::Layout), at no cost for each
    /// piece. If not, they get a view as short lists of pieces. A plugin always does.
    #[serde(default)]
    pub views: bool,
}

impl Caps {
    /// Adds put and get between these types, at one cost.
    pub fn add_put_and_get(&mut self, local: MemoryType, remote: MemoryType, cost: Cost) {
        self.links
            .extend([Operation::Put, Operation::Get].map(|op| Link::new(op, local, remote, cost)));
    }

    /// The link for this operation and pair of types.
    pub fn link(&self, op: Operation, local: MemoryType, remote: MemoryType) -> Option<&Link> {
        self.links
            .iter()
            .find(|link| (link.operation, link.local, link.remote) == (op, local, remote))
    }
}
