//! Ferrolane's transport for InfiniBand, RoCE, EFA, Slingshot and whatever else libfabric drives.
//!
//! It loads libfabric at run time, and only where there is a use for it, so building it needs
//! neither the library nor its headers. `docs/ofi.md` is its manual.

mod connecting;
mod discovery;
mod fabric;
mod gpu;
mod iface;
mod keys;
mod lanes;
mod md;
mod messages;
mod nearness;
mod nic;
mod registration;
mod rma;
mod routes;
mod settings;
mod subnet;

use std::sync::Arc;

use ferrolane_uct::{Environment, Md, Refusal, Result, Setting, Transport, Uuid};

/// Messages, put, get and atomics through libfabric.
#[derive(Debug, Clone, Copy, Default)]
pub struct Ofi;

// SAFETY: it claims no mappings, and an operation completes only when the provider has reported it
// or its endpoint is closed.
unsafe impl Transport for Ofi {
    fn name(&self) -> &str {
        "ofi"
    }

    fn settings(&self) -> &[Setting] {
        settings::TABLE
    }

    fn open(&self, environment: &Environment) -> Result<Arc<dyn Md>, Refusal> {
        Ok(Arc::new(md::OfiMd::open(environment)?))
    }
}

fn random() -> Result<u64> {
    Ok(u128::from_ne_bytes(Uuid::random()?.0) as u64)
}
