//! Ferrolane's transport for messages over TCP.
//!
//! The layer above connects and authenticates each socket, and builds put, get and atomics on
//! these messages. This crate frames them, and moves large payloads between the socket and their
//! own memory with no copy in between. `ferrolane-net` encrypts them, and spreads them over sockets.
//!
//! This crate is internal to `ferrolane`, and may change in any release.

mod connection;
mod frame;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
mod iface;
mod inbox;
mod outbox;
mod poller;
mod ticker;

use std::sync::Arc;

use ferrolane_net::Spread;
use ferrolane_uct::{
    Caps, Cost, Environment, Identity, Iface, Md, MemoryTypes, MessageCaps, Refusal, Setting,
    SettingKind, Transport,
};

/// On loopback. A real network is slower, but then no other built-in transport competes.
const MESSAGE: Cost = Cost::new(5500.0, 30.0, 5.0);

const SOCKETS: Setting = Setting {
    name: "tcp_sockets",
    kind: SettingKind::Choice(&["auto", "1", "2", "3", "4", "5", "6", "7", "8", "12", "16"]),
    default: "auto",
    help: "How many sockets carry long transfers to one peer, with at least one on each link. \
           `auto` opens up to 8 once the transfers are fast, as far as there are copy threads.",
};

/// Active messages over TCP sockets.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tcp;

// SAFETY: it gives out no memory, and its channels copy just the spans that they are given.
unsafe impl Transport for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    fn settings(&self) -> &[Setting] {
        &[SOCKETS]
    }

    fn open(&self, environment: &Environment) -> Result<Arc<dyn Md>, Refusal> {
        let mut messages = MessageCaps::new(frame::MAX_PAYLOAD, MESSAGE);
        (messages.needs_socket, messages.has_lanes) = (true, true);
        let mut caps = Caps::default();
        caps.access = MemoryTypes::HOST;
        caps.messages = Some(messages);
        let sockets = environment.settings.text(SOCKETS.name).and_then(|it| it.parse().ok());
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let spread = Spread { pool: environment.copy_pool.clone(), sockets, cpus };
        Ok(Arc::new(TcpMd { identity: environment.identity, caps, spread }))
    }
}

struct TcpMd {
    identity: Identity,
    caps: Caps,
    spread: Spread,
}

impl Md for TcpMd {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn open_iface(&self) -> Result<Box<dyn Iface>, Refusal> {
        Ok(Box::new(iface::TcpIface::new(self.identity, self.spread.clone())?))
    }
}
