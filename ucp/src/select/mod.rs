//! Selection: pure functions from plain data to the cheapest path for each size.
//!
//! [`plans`] lists every way that the transports' capabilities offer, each with its cost or the
//! reason why it drops out. A [`Table`] ranks them, and ranks them again when one is refused for
//! a particular key. Nothing here calls a transport.

pub(crate) mod mem_type;
pub(crate) mod plans;
pub(crate) mod prediction;
mod rejection;
pub(crate) mod sharing;
mod table;

use std::{fmt, sync::Arc};

pub(crate) use mem_type::{Copier, Copiers};
pub use rejection::Rejection;
pub(crate) use rejection::{rejections, slower};
use serde::Serialize;
pub(crate) use sharing::{MAX_BURST, Mover, Sharing, SharingMode};
pub(crate) use table::Table;

use crate::{
    MemoryType, Refusal, Result,
    uct::{Caps, Cost, DeviceRates, Direction, MemoryTypes, MessageCaps, Operation},
};

/// How an operation's bytes travel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Protocol {
    /// A transport reaches the peer's memory by itself.
    Direct,
    /// The peer's memory is mapped, and the mem_type endpoint copies.
    Mapped,
    /// The peer reaches our memory and makes the one copy.
    PeerCopy,
    /// The bytes travel in messages, and the peer checks each access.
    Message,
    /// The bytes pass through staging buffers, in a pipeline.
    Staged,
    /// A message whose data travels in its header.
    Inline,
    /// A message whose data follows its header.
    Copied,
    /// A rendezvous in which the receiver reads the sender's buffer.
    RndvGet,
    /// A rendezvous in which the sender writes the receiver's buffer.
    RndvPut,
    /// A rendezvous in which the receiver maps the sender's buffer.
    RndvMap,
    /// A rendezvous through staging buffers.
    RndvStaged,
}

impl Protocol {
    /// In the order of their numbers on the wire.
    pub(crate) const ALL: [Self; 11] = [
        Self::Direct,
        Self::Mapped,
        Self::PeerCopy,
        Self::Message,
        Self::Staged,
        Self::Inline,
        Self::Copied,
        Self::RndvGet,
        Self::RndvPut,
        Self::RndvMap,
        Self::RndvStaged,
    ];

    /// Its name in JSON and in the `proto` setting.
    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Mapped => "mapped",
            Self::PeerCopy => "peer_copy",
            Self::Message => "message",
            Self::Staged => "staged",
            Self::Inline => "inline",
            Self::Copied => "copied",
            Self::RndvGet => "rndv_get",
            Self::RndvPut => "rndv_put",
            Self::RndvMap => "rndv_map",
            Self::RndvStaged => "rndv_staged",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A value, or the refusal that prevents it. One refusal is shared by all the plans that it rules
/// out.
pub(crate) type Verdict<T = ()> = Result<T, Arc<Refusal>>;

/// What is known of one transport's ability to reach one peer.
pub(crate) struct SurveyedTransport {
    pub name: Arc<str>,
    pub caps: Arc<Caps>,
    /// Whether it may carry payload there, for each set of memory types that it must access.
    pub verdicts: Vec<Verdict>,
}

impl SurveyedTransport {
    pub(crate) fn reaches(&self, needs: impl Into<MemoryTypes>) -> Verdict {
        self.verdicts[needs.into().bits() as usize].clone()
    }
}

/// Everything that is known of the ways to one peer.
pub(crate) struct Topology {
    /// Sorted by name, so that ties break alike on both sides.
    pub transports: Vec<SurveyedTransport>,
    /// The transport of the connection's channel.
    pub carrier: usize,
    pub messages: MessageCaps,
    pub peer_copiers: mem_type::Copiers,
}

impl Topology {
    /// Whether any transport may map this memory of the peer.
    pub(crate) fn may_map(&self, memory: MemoryType) -> bool {
        self.transports.iter().any(|it| it.caps.map.has(memory) && it.reaches(memory).is_ok())
    }
}

/// What a table is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Put,
    Get,
    Atomic,
    /// The receiver's get in a rendezvous.
    Fetch,
    /// The sender's choice between eager and rendezvous.
    Send,
}

impl Purpose {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Put => "put",
            Self::Get => "get",
            Self::Atomic => "atomic",
            Self::Fetch => "receive",
            Self::Send => "send",
        }
    }

    #[inline]
    pub(crate) fn direction(self) -> Direction {
        match self {
            Self::Get | Self::Fetch => Direction::Get,
            Self::Put | Self::Atomic | Self::Send => Direction::Put,
        }
    }

    fn operation(self) -> Operation {
        if self == Self::Atomic { Operation::Atomic } else { self.direction().into() }
    }
}

impl From<Direction> for Purpose {
    #[inline]
    fn from(direction: Direction) -> Self {
        match direction {
            Direction::Put => Self::Put,
            Direction::Get => Self::Get,
        }
    }
}

/// The question that a table answers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Job {
    pub purpose: Purpose,
    pub local: MemoryType,
    pub remote: MemoryType,
    /// The two ranges are known to be on different devices.
    pub cross_device: bool,
    /// The rates between those devices, where the machine tells them.
    pub rates: Option<DeviceRates>,
    /// The rate of the link between device and host, in percent of what the transports assume.
    pub host_link_percent: u16,
    /// They are on one device and in two processes, so [`sharing`] has a say in who copies.
    pub shares_device: bool,
}

impl Job {
    pub(crate) fn new(purpose: Purpose, local: MemoryType, remote: MemoryType) -> Self {
        Self {
            purpose,
            local,
            remote,
            cross_device: false,
            rates: None,
            host_link_percent: 100,
            shares_device: false,
        }
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { purpose, local, remote, .. } = self;
        match purpose {
            Purpose::Atomic => write!(f, "an atomic on {remote} memory"),
            Purpose::Put | Purpose::Send => {
                write!(f, "a {} from {local} to {remote} memory", purpose.name())
            }
            Purpose::Get | Purpose::Fetch => {
                write!(f, "a {} from {remote} to {local} memory", purpose.name())
            }
        }
    }
}

/// How bytes cross between the processes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Way {
    Direct,
    Mapped,
    /// The peer makes the copy, as [`Self::Direct`] does.
    PeerDirect,
    /// The peer makes the copy, as [`Self::Mapped`] does.
    PeerMapped,
    /// The peer makes the copy as [`Self::Direct`] does, through staging buffers of its own.
    PeerStaged,
    Message,
    Inline,
    Copied,
}

impl Way {
    /// Whether a message carries its data with it.
    #[inline]
    pub(crate) fn is_eager(self) -> bool {
        matches!(self, Self::Inline | Self::Copied)
    }
}

/// Names a plan.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route {
    /// The bytes pass through a staging buffer on our side.
    pub staged: bool,
    pub way: Way,
    pub transport: u8,
}

impl Route {
    /// The route that the peer takes to our buffer, if it is the peer who copies.
    pub(crate) fn peers_half(self) -> Option<Self> {
        let (staged, way) = match self.way {
            Way::PeerDirect => (false, Way::Direct),
            Way::PeerMapped => (false, Way::Mapped),
            Way::PeerStaged => (true, Way::Direct),
            _ => return None,
        };
        Some(Self { staged, way, ..self })
    }
}

/// One way to do a job.
#[derive(Debug, Clone)]
pub(crate) struct Plan {
    pub route: Route,
    pub protocol: Protocol,
    /// How indirect the plan is: 0 for one copy by this side, 1 for one copy by the peer, and 2 for
    /// staging or messages.
    pub detour: u8,
    pub cost: Cost,
    pub max_len: usize,
    pub verdict: Verdict,
}

/// The transport and the protocol that carried an operation.
#[derive(Debug, Clone, Copy)]
pub(crate) struct UsedPath {
    pub transport: u8,
    pub protocol: Protocol,
}
