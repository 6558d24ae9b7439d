//! Moves bytes between the GPU and host memory of different processes by the fastest path there
//! is, and can always say which path it took and why not the others.
//!
//! A [`Context`] holds settings and memory, a [`Worker`] runs operations, and an [`Endpoint`] is a
//! connection to another worker. Here both workers are in one process; usually the [`Address`] and
//! the [`Key`] travel to another one, by any means.
//!
//! ```
//! use ferrolane::{Access, Context, MemoryType};
//!
//! let context = Context::new()?;
//! let (owner, writer) = (context.worker()?, context.worker()?);
//!
//! let target = context.alloc(MemoryType::Host, 4096)?; // or MemoryType::Cuda
//! let region = owner.expose(&target, Access::ReadWrite)?;
//!
//! let endpoint = writer.connect(&owner.address())?;
//! let remote = endpoint.import(&region.key())?;
//! let put = endpoint.put(&context.adopt(b"hello".to_vec()), &remote)?;
//! endpoint.notify_after(put, b"done")?.wait()?;
//!
//! assert_eq!(owner.notification().wait()?.header(), b"done");
//! assert_eq!(&target.to_vec()?[..5], b"hello");
//! # Ok::<(), ferrolane::Error>(())
//! ```
//!
//! Every handle is `Send` and `Sync`, and handles may be dropped in any order with work in flight.
//! Warnings are [`tracing`] events, and go to standard error if no subscriber is set.
//! `FERROLANE_LOG=debug` prints the finer events, and [`Worker::pending`] tells what is stuck.

mod api;
mod base;
mod config;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
mod handshake;
mod keys;
mod lane;
mod memory;
mod message;
mod peer;
mod request;
mod select;
mod stream;
mod sys;
mod transfer;
mod wire;
mod worker;

pub use api::{
    AtomicOp, Blocks, Borrowed, Buffer, BufferWatch, CompletionQueue, Context, ContextBuilder,
    Element, Endpoint, Explanation, File, FileExplanation, Indices, Listener, Mark, Match,
    MemTypeChoice, Message, OnStream, Path, ReceiveId, Receiving, Region, RemoteBlocks,
    RemoteRegion, RemoteSignal, RemoteSlice, Request, Signal, Slice, Stride, TransportInfo, Word,
    WorkScope, Worker, prepare_exit, set_wait_hook,
};
// For `ferrolane-device`.
#[doc(hidden)]
pub use api::kernels;
// For `ferrolane-manifest` and the bindings.
#[doc(hidden)]
pub use api::{Batch, Part};
pub use memory::{FileBackendInfo, FileOptions, PluginInfo, builtin_transports};
// For the `ferrolane` command.
pub use base::{MAX_HEADER, PeerId, warn};
#[doc(hidden)]
pub use config::parse_size;
pub use config::{SettingValue, Source};
pub use ferrolane_topology as topology;
pub use ferrolane_uct as uct;
pub use request::{
    Bucket, Counters, Histogram, InboundCount, Metrics, Operation, PathCount, PendingOperation,
    Received, TroubleCount, WaitsFor, WorkerCounters,
};
pub use select::{Protocol, Rejection, prediction::Segment};
pub use uct::{
    Access, Error, ErrorKind, LinkCount, MemoryType, NetworkLink, PendingWork, Piece, Reason,
    Refusal, Result, Stream, Truncation,
};
pub use wire::{Address, Key};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_handle_can_be_shared_and_printed() {
        fn check<T: Send + Sync + std::fmt::Debug>() {}
        check::<(Context, ContextBuilder, Worker, Endpoint, Listener, File, WorkScope)>();
        check::<(Buffer, BufferWatch, Slice<'_>, Blocks, Region, Signal, Address, Key)>();
        check::<Indices<'_>>();
        check::<(RemoteRegion, RemoteSlice<'_>, RemoteBlocks, RemoteSignal, Match<'_>, Error)>();
        check::<(Borrowed<'_>, Request, Request<Message>, Message, Mark, Stream, OnStream<'_>)>();
    }

    #[test]
    fn a_name_is_read_from_the_bytes_of_its_text() -> Result<()> {
        let address = Context::new()?.worker()?.address();
        for end in ["", "\0", "\r\n"] {
            assert_eq!(Address::from_bytes(format!("{address}{end}").as_bytes())?, address);
        }
        assert_eq!(Address::from_bytes(&address.to_bytes())?, address);
        let mixed_up = Key::from_bytes(address.to_string().as_bytes()).unwrap_err();
        assert!(mixed_up.to_string().contains("mixed up"), "{mixed_up}");
        Ok(())
    }
}
