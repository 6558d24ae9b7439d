//! Ferrolane's file backends.
//!
//! [`Posix`] reads and writes host memory with plain system calls. [`Cufile`] hands GPU memory to
//! NVIDIA's library, which is loaded when the first file needs it.
//!
//! This crate is internal to `ferrolane`, and may change in any release.

mod cufile;
mod posix;
mod span;

pub use cufile::Cufile;
pub use posix::Posix;
