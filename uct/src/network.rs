//! What the layer above and a channel on TCP sockets tell each other about their lanes.
//!
//! A link is a way through the network to a peer, and a lane is one socket on a link.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use serde::Serialize;

use crate::Uuid;

/// A way through the network to a peer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NetworkLink {
    /// This host's interface, or its RDMA adapter.
    pub interface: String,
    /// The peer's address. It is unspecified for an adapter that has none.
    pub peer: IpAddr,
}

impl NetworkLink {
    /// A link from its two ends.
    pub fn new(interface: impl Into<String>, peer: IpAddr) -> Self {
        Self { interface: interface.into(), peer: peer.to_canonical() }
    }

    /// The link within a host.
    #[doc(hidden)]
    pub fn loopback() -> Self {
        Self::new("lo", Ipv4Addr::LOCALHOST.into())
    }
}

impl fmt::Display for NetworkLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}", self.interface, self.peer)
    }
}

/// What one link has carried for a connection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LinkCount {
    /// The link.
    #[serde(flatten)]
    pub link: NetworkLink,
    /// How many working sockets it has now. A pair of RDMA adapters counts as one.
    pub sockets: u64,
    /// The bytes that were given to it, with headers and with what was sent again.
    pub sent: u64,
    /// The bytes that came over it.
    pub received: u64,
    /// How often it has failed.
    pub failures: u64,
}

impl LinkCount {
    /// The counts of a link that has not been used.
    pub fn new(link: NetworkLink) -> Self {
        Self { link, sockets: 0, sent: 0, received: 0, failures: 0 }
    }
}

/// The terms on which two peers keep a stream of bytes between them.
#[derive(Clone, PartialEq, Eq)]
pub struct Session {
    /// What each new lane must prove.
    pub secret: Uuid,
    /// Whether this side has made the connection. That side decides which lanes there are.
    pub is_dialer: bool,
    /// Whether every lane uses TLS.
    pub is_encrypted: bool,
    /// How long the stream may have no working lane.
    pub timeout: Duration,
    /// The link of the first socket.
    pub first: NetworkLink,
    /// The links on which this side can ask for further sockets.
    pub dialable: Vec<NetworkLink>,
    /// The peer cannot dial, so it needs a second lane to be there before its first one fails.
    pub needs_standby: bool,
}

impl Session {
    /// The terms for one socket that is neither encrypted nor replaced.
    pub fn single() -> Self {
        Self {
            secret: Uuid([0; 16]),
            is_dialer: false,
            is_encrypted: false,
            timeout: Duration::from_secs(10),
            first: NetworkLink::loopback(),
            dialable: Vec::new(),
            needs_standby: false,
        }
    }
}

/// Leaves the secret out.
impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({})", self.first)
    }
}

/// News of a stream's lanes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LaneEvent {
    /// It wants a socket, and will ask again if none comes.
    Dial {
        /// An index of [`Session::dialable`].
        link: usize,
        /// It grows after each failure, so that a link's ports can be tried in turn.
        turn: usize,
    },
    /// A link has stopped carrying bytes.
    Down(NetworkLink),
    /// A link that had failed works again.
    Up(NetworkLink),
}

/// Where a further socket comes from. It has proved nothing yet.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NewLane {
    /// It answers a [`LaneEvent::Dial`], and may still be connecting.
    Dialed {
        /// That event's link.
        link: usize,
        /// What must be sent first, for the peer's listener.
        preamble: Vec<u8>,
        /// How many bytes that listener sends first.
        greeting_len: usize,
    },
    /// The peer has dialled it.
    Accepted(NetworkLink),
}
