//! Ferrolane's transport for messages over TCP.
//!
//! The layer above connects and authenticates each socket, and builds put, get and atomics on
//! these messages. This crate frames them, and moves large payloads between the socket and their
//! own memory with no copy in between. Nothing is encrypted.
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
mod socket;

use std::sync::Arc;

use ferrolane_uct::{
    Caps, Cost, Environment, Identity, Iface, Md, MemoryTypes, MessageCaps, Refusal, Transport,
};

/// On loopback. A real network is slower, but then no other built-in transport competes.
const MESSAGE: Cost = Cost::new(5500.0, 30.0, 5.0);

/// Active messages over a TCP socket.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tcp;

// SAFETY: it gives out no memory, and its channels copy just the spans that they are given.
unsafe impl Transport for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    fn open(&self, environment: &Environment) -> Result<Arc<dyn Md>, Refusal> {
        let mut messages = MessageCaps::new(frame::MAX_PAYLOAD, MESSAGE);
        messages.needs_socket = true;
        let mut caps = Caps::default();
        caps.access = MemoryTypes::HOST;
        caps.messages = Some(messages);
        Ok(Arc::new(TcpMd { identity: environment.identity, caps }))
    }
}

struct TcpMd {
    identity: Identity,
    caps: Caps,
}

impl Md for TcpMd {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn open_iface(&self) -> Result<Box<dyn Iface>, Refusal> {
        Ok(Box::new(iface::TcpIface::new(self.identity)?))
    }
}
