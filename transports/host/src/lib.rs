//! Ferrolane's transports for host memory on one machine.
//!
//! | Transport | Reaches | Memory | Put and get | Atomics | Messages |
//! |---|---|---|---|---|---|
//! | [`SelfTransport`] | this process | any | CPU copy | yes | rings |
//! | [`Shm`] | peers on a Unix socket | its own allocations | CPU copy | yes | rings |
//! | [`Cma`] | peers that we may trace | any | kernel copy | no | no |
//!
//! Every operation finishes inside the call that posts it, so nothing is ever in flight.
//!
//! This crate is internal to `ferrolane`, and may change in any release.

mod available;
mod channel;
mod cma;
mod direct;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
mod mapping;
mod prefetch;
mod same_process;
mod shm;
mod ticket;
#[cfg(test)]
mod wire_format;

pub use cma::Cma;
pub use same_process::SelfTransport;
pub use shm::Shm;
