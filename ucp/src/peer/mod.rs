//! Connections: what each one knows of its peer, what is sent on it, and how it ends.

mod closing;
mod connection;
mod connector;
mod credit;
mod introduction;
mod lanes;
mod linger;
mod order;
mod peers;
mod sending;
#[cfg(test)]
mod tests;
pub(crate) use closing::{Activity, CloseStep, Closing};
pub(crate) use connection::{Connection, rank_paths};
pub(crate) use connector::{Connector, DialTarget, Resolved};
pub(crate) use introduction::Probed;
pub(crate) use lanes::Lanes;
pub(crate) use linger::{LINGER, Leaving, Linger, LingerStep};
pub(crate) use peers::{Connections, PeerEvent, Peers};
