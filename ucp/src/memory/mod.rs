//! A context's open transports, and the memory and files that operations work on.
//!
//! This layer keeps memory valid for as long as anything may touch it, and frees it where that
//! cannot deadlock.

mod borrowed;
mod builtin;
mod cell;
pub(crate) mod deferred_free;
mod domains;
pub(crate) mod files;
mod hook;
mod host_copy;
mod index_check;
mod overlap;
mod parts;
pub(crate) mod plugins;
pub(crate) mod protection;
mod providers;
mod staging;
mod storage;
mod tickets;
mod view;
pub(crate) use borrowed::{BorrowedAllocations, not_for_borrowed};
pub use builtin::builtin_transports;
pub(crate) use builtin::{RDMA, builtin_file_backends};
pub(crate) use cell::{Cell, Cells};
pub(crate) use deferred_free::{GraphWait, StreamKey, StreamWait};
pub(crate) use domains::{Domain, Domains, own_peer};
pub(crate) use files::{
    Barrier, Barriers, Failure, FileCall, FileTarget, MAX_FILE_LEN, OpenedFile, contained,
};
pub use files::{FileBackendInfo, FileOptions};
pub(crate) use hook::Exposer;
pub(crate) use host_copy::{Checked, OwnedRange, append_short, copy_on_cpu};
pub(crate) use index_check::IndexCheck;
pub(crate) use overlap::{KnownMapping, check_apart};
pub(crate) use parts::{Side, check_parts_apart};
pub use plugins::PluginInfo;
pub(crate) use staging::{StagingPool, StagingSlot};
pub(crate) use storage::{BufferRef, Class, ClassId, QuickToDrop, Storage};
pub(crate) use tickets::{DeviceTickets, KeptTicket, driver_blocked};
pub(crate) use view::{Footprint, in_order_of_memory};
