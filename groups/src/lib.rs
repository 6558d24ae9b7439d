//! Collectives, pencil transposes and halo exchanges among the ranks of a job, on host and GPU
//! memory.
//!
//! A [`Group`] starts under `mpirun`, `torchrun` or `srun`. A [`Grid`] splits a 3-D grid among its
//! ranks. Where a peer's memory can be mapped, packing and reordering write straight into it.
//!
//! ```
//! use ferrolane::{Context, MemoryType};
//! use ferrolane_groups::{Axis, Decomposition, Field, Group, Workspace};
//!
//! let context = Context::new()?;
//! let group = Group::from_launcher(&context)?; // With no launcher it has one rank.
//! let grid = group.grid(Decomposition::new([64, 64, 64], [group.size(), 1]))?;
//!
//! let (x, y) = (Field::new(Axis::X, 8).halo([0, 1, 1]), Field::new(Axis::Y, 8));
//! let a = context.alloc(MemoryType::Host, grid.pencil(x)?.buffer_len())?; // or MemoryType::Cuda
//! let b = context.alloc(MemoryType::Host, grid.pencil(y)?.buffer_len())?;
//!
//! grid.update_halos((x, &a), [true; 3], Workspace::Auto, None)?;
//! grid.transpose((x, &a), (y, &b), Workspace::Auto, None)?;
//! # Ok::<(), ferrolane::Error>(())
//! ```
//!
//! All ranks make the same calls in the same order. Before a byte moves they compare their calls,
//! so bad input on one rank, or a disagreement, is an error on all and leaves the group usable.

mod agreement;
mod board;
mod bootstrap;
mod collective;
mod counter;
mod deadline;
mod engine;
mod error;
mod exchange;
mod exit;
mod geometry;
mod gpu;
mod grid;
mod group;
mod host;
mod job;
mod mesh;
mod movement;
mod peers;
mod plan;
mod planning;
mod reduction;
mod route;
mod sharing;
mod split;
mod transfer;
mod tuning;
mod watchdog;
#[cfg(test)]
mod wire_format;

pub use bootstrap::{Launcher, LauncherKind};
pub use exchange::all_to_all_workspace_len;
pub use geometry::{Axis, Decomposition, Field, Pencil, RankOrder};
pub use grid::Grid;
pub use group::Group;
pub use job::Workspace;
// For the Python package.
#[doc(hidden)]
pub use deadline::interruptible;
#[doc(hidden)]
pub use exit::announce_exit;
pub use reduction::{DataType, ReduceOp};
pub use route::{Route, Routes, Way};
pub use transfer::{Order, Transfer, Transferred};
pub use tuning::Workload;
