//! Runs tests across real processes, on a real or a simulated GPU.
//!
//! A test binary sets `harness = false` and hands its cases to [`main`]. Each case runs in a
//! process of its own, with a watchdog, and nothing that it starts outlives it. It fails if it
//! returns an error, or if any thread of it or of a peer panics, crashes or [warns](warnings)
//! unexpectedly. A case that cannot run [skips](skip) with a reason, and is counted as ignored.
//! What a case prints is shown if it fails, so print what each turn of a loop is about to try.
//!
//! ```no_run
//! use ferrolane_harness::{Launch, Outcome, cases};
//!
//! fn a_peer_keeps_its_state() -> Outcome {
//!     let mut peer = Launch::new().set("strict", "y").spawn(40, |start: u32| Ok(start))?;
//!     // The closure runs in the other process.
//!     peer.call(2, |sum, more: u32| Ok(*sum += more))?;
//!     assert_eq!(peer.call((), |sum, ()| Ok(*sum))?, 42);
//!     peer.kill()
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     ferrolane_harness::main(|suite| cases!(suite, [a_peer_keeps_its_state]))
//! }
//! ```
//!
//! # GPUs
//!
//! | The case says | Its tag | By default it finds | With `FERROLANE_TEST_GPU=real` |
//! |---|---|---|---|
//! | nothing | | no driver | no driver |
//! | [`Case::gpu`] | `[gpu]` | one simulated GPU | the machine's driver; with no GPU it fails |
//! | [`Case::simulated`] | `[sim]` | that many simulated GPUs | it is skipped |
//!
//! Each process takes up to a second to start on a real GPU, so loop over sizes and shapes inside
//! one case.
//!
//! # Running
//!
//! The arguments are libtest's: a filter (a tag is one), `--skip`, `--list`, `--nocapture`,
//! `--test-threads`. The user's own `FERROLANE_*` settings do not reach the cases.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `FERROLANE_TEST_GPU` | `sim` (the default) or `real` |
//! | `FERROLANE_TEST_SEED` | repeats the patterns and shapes of the run that printed this number |
//! | `FERROLANE_TEST_TIMEOUT` | the seconds that the watchdog gives every case |

mod allocations;
pub mod conformance;
mod driver;
mod journal;
mod mock;
mod options;
mod outcome;
mod pattern;
mod peer;
mod process;
mod runner;
mod shape;
mod suite;
pub mod warnings;
mod wire;

pub use allocations::CountingAllocator;
pub use driver::{driver_is_loaded, driver_is_simulated};
pub use mock::Mock;
pub use options::{scratch, seed};
pub use outcome::{Outcome, PATIENCE, Stop, assert_error, eventually, fail, skip};
pub use pattern::{GUARD, Shadow, check_bytes, pattern, rng};
pub use peer::{Data, Launch, Peer, Reply};
pub use runner::main;
pub use serde_bytes::ByteBuf;
pub use shape::{AREA, BlockList, Round, Shape, rounds};
pub use suite::{Case, Suite};
pub use wire::Fd;
