//! The simulator's own promises. Each test runs itself again in a process on the simulator.

#[macro_use]
mod support;

mod devices;
mod kernels;
mod memory;
mod sharing;
mod streams;
