//! Safe wrappers over the CUDA driver. They know nothing of communication.
//!
//! The driver is loaded when it is first asked for, and a missing library or entry point is an
//! [`Error`]. Any thread may make any call, and finds its current context unchanged. Every handle
//! keeps its [`Context`]; if the program resets the device first, calls fail and destructors do
//! nothing. The same holds in a forked child, which never calls the driver. No call spoils a graph
//! capture that the program has under way on another stream.
//!
//! Addresses are plain `usize` values of the unified address space.
//!
//! ```rust
//! # if ferrolane_cuda::Driver::init().is_err() { return Ok(()); } // The manual's tests give it a GPU.
//! use ferrolane_cuda::{DeviceMemory, Driver};
//!
//! let context = Driver::init()?.device(0)?.primary_context()?;
//! let memory = DeviceMemory::new(&context, 1 << 20)?;
//! println!("{:#x}; {} bytes are left", memory.address(), context.free_memory()?);
//! # Ok::<(), ferrolane_cuda::Error>(())
//! ```

mod api;
mod context;
mod device;
mod driver;
mod error;
mod graph;
// Internal to Ferrolane's CUDA transports.
#[doc(hidden)]
pub mod hook;
mod ipc;
mod memop;
mod memory;
mod module;
mod pointer;
mod pool;
mod rdma;
mod stream;
mod vmm;

pub use context::{Context, Entered};
pub use device::Device;
pub use driver::Driver;
pub use error::{Error, Result, Status};
pub use graph::{Capture, CaptureMode, ExecutableGraph, Graph, Relaxed};
pub use ipc::{IpcHandle, IpcMapping};
pub use memop::{BarrierScope, Condition, MemOpFeature, MemOps};
pub use memory::{DeviceMemory, HostRegistration, PinnedMemory};
pub use module::{Kernel, Module};
pub use pointer::{Allocation, AllocationKind};
pub use pool::{Pool, PoolHandle, PoolMemory};
pub use stream::{Event, Stream};
pub use vmm::{FabricHandle, VirtualMemory};
