//! Owns the parts of a worker behind one lock, polls them, and routes each event to its owner.

mod connections;
mod driver;
mod engine;
mod idle_adapters;
mod inbox;
mod lock;
mod pending;
mod requests;
mod service;
mod spin;
#[cfg(test)]
mod tests;
mod waiting;
pub(crate) use engine::Engine;
pub(crate) use lock::{Core, Locked};
pub(crate) use pending::{describe_wait, list_pending, metrics};
pub(crate) use service::Service;
pub(crate) use spin::Spin;
