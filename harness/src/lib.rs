//! Runs tests across real processes, on a real or a simulated GPU.
//!
//! A test binary sets `harness = false` and hands its cases to [`main`]. Each case runs in a
//! process of its own, with a watchdog, and nothing that it starts outlives it. It fails if it
//! returns an error, or if any thread of it or of a peer panics, crashes or [warns](warnings)
//! unexpectedly. A case that cannot run [skips](skip) with a reason, and is counted as ignored.
//! What a case prints is shown if it fails, so print what each iteration of a loop is about to try.
//!
//! ```no_run
//! use ferrolane_harness::{Kind, Launch, Outcome, Pair, cases};
//!
//! fn a_put_fails_once_the_peer_is_dead() -> Outcome {
//!     let mut pair = Pair::new(&Launch::new())?;
//!     let mut local = pair.local(Kind::Cuda, 4096)?;
//!     let mut window = pair.window(Kind::UserCuda, 4096)?;
//!     pair.put_and_get(&mut local, &mut window)?; // It checks every byte, and the guards.
//!
//!     // The closure runs in the other process.
//!     let len = pair.puppet.call(window.exposed.index, |node, i| Ok(node.buffers[&i].len()))?;
//!     assert!(len > 4096);
//!
//!     pair.puppet.kill()?;
//!     assert!(pair.endpoint.closed().wait().is_err());
//!     assert!(pair.endpoint.put(local.range(), &window.region).and_then(|it| it.wait()).is_err());
//!     Ok(())
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     ferrolane_harness::main(|suite| {
//!         cases!(suite, [a_put_fails_once_the_peer_is_dead].gpu().set("strict", "y"));
//!     })
//! }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | add cases, and say what they need | [`Suite`], [`cases!`], [`Case`] |
//! | add one per transport set and pair of memory types | [`Suite::matrix`], [`Suite::case_on`] |
//! | run closures in another process; stop it or kill it | [`Launch`], [`Peer`] |
//! | give each process a network namespace | [`Case::between_hosts`] |
//! | have a peer expose memory, and move bytes to it | [`Puppet`], [`Pair`] |
//! | fill and check memory of any kind | [`Kind`], [`Guarded`], [`Shadow`], [`pattern`] |
//! | cover layouts, sizes and alignments | [`rounds`], [`Shape`] |
//! | expect an error, a warning or a change | [`assert_error`], [`warnings`], [`eventually`] |
//! | change a transport's capabilities, costs and verdicts | [`Mock`] |
//! | make a transport fail, refuse, fill up or delay | [`Faulty`] |
//! | check a transport against the contract | [`conformance`] |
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
//! | `FERROLANE_TEST_SHARED_GPU` | the `shared_gpu` setting of every case that does not set its own |
//! | `FERROLANE_TEST_TIMEOUT` | the seconds that the watchdog gives every case |

mod allocations;
pub mod conformance;
mod driver;
mod faulty;
mod hosts;
mod journal;
mod memory;
mod mock;
mod options;
mod outcome;
mod pair;
mod pattern;
mod peer;
mod process;
mod puppet;
mod runner;
mod shape;
mod suite;
mod variants;
pub mod warnings;
mod wire;

pub use allocations::CountingAllocator;
pub use driver::{driver_is_loaded, driver_is_simulated};
pub use faulty::{Faults, Faulty};
pub use hosts::{INTERFACE, SECOND_INTERFACE};
pub use memory::{Guarded, Kind};
pub use mock::Mock;
pub use options::{scratch, seed};
pub use outcome::{Outcome, Stop, TIMEOUT, assert_error, eventually, fail, require_command, skip};
pub use pair::{Pair, Window};
pub use pattern::{GUARD, Shadow, check_bytes, pattern, pattern_of, rng};
pub use peer::{Data, Launch, Peer, Reply};
pub use puppet::{Exposed, Node, Puppet};
pub use runner::main;
pub use serde_bytes::ByteBuf;
pub use shape::{AREA, BlockList, Round, Shape, rounds};
pub use suite::{Case, Suite};
pub use variants::TransportSet;
pub use wire::Fd;
