//! The contract between Ferrolane and its transports. It moves no data itself.
//!
//! | Trait | One per | Job |
//! |---|---|---|
//! | [`Transport`] | plugin | names itself and its settings |
//! | [`Md`] | context | states [`Caps`]; allocates, registers, exports and imports memory |
//! | [`Iface`] | worker | judges reachability, reports completions, sleeps |
//! | [`Endpoint`] | peer | one-sided operations: [`Rma`], [`Atomics`] |
//! | [`Channel`] | peer | ordered active messages |
//!
//! An optional ability is a trait of its own, reached through a method that returns `None` by
//! default. The layer above validates ranges and rights, so a transport checks neither.
//!
//! An [`Md`] is called from any thread and may block. Everything else is called under the
//! worker's lock, sometimes by the thread that notices dead peers, and must never wait for a peer
//! or a device. No call may panic, and a destructor is a call too.
//!
//! The layer above reads and writes memory on a transport's word, so [`Transport`] and
//! [`FileBackend`] are `unsafe` to implement. That covers every object that they give out.
//!
//! A trait gains only methods that have a default. A type that is not `#[non_exhaustive]` is fixed,
//! mostly because the C table of plugins has its layout.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("Ferrolane needs 64-bit Linux");

mod by_name;
mod caps;
mod channel;
mod copy;
mod copy_pool;
mod copy_views;
mod endpoint;
mod error;
mod file;
#[doc(hidden)]
pub mod fork;
#[doc(hidden)]
pub mod gate;
mod hook;
mod iface;
mod indirect;
mod kept;
mod largest;
mod layout;
mod md;
mod memory;
mod network;
mod peer;
pub mod plugin;
mod refusal;
mod settings;
mod stream;
mod threads;
mod variables;
mod view;
#[cfg(test)]
mod wire_format;

pub use caps::{Caps, Cost, Link, MessageCaps, Nic, Operation};
pub use channel::{
    Channel, ChannelId, Channels, Envelope, HostSpan, MAX_HEADER, SHARED_WORDS, SharedWords,
};
pub use copy::copy_bytes;
pub use endpoint::{
    Atomic, AtomicOp, Atomics, Direction, Endpoint, Posted, Rma, Token, Transfer, Width,
};
pub use error::{Error, ErrorKind, Result, Truncation};
pub use file::{
    EnqueuedTransfer, FileBackend, FileDomain, FileIo, FileMode, FileStreams, FileTransfer,
    OpenFile,
};
pub use hook::PendingWork;
pub use iface::{Event, Exporter, Iface, Readiness, Setup};
pub use layout::{Indexed, Layout, Piece, Span};
#[doc(hidden)]
pub use md::DeviceRates;
pub use md::{Allocator, DeviceAccess, Environment, Keys, Md, Registrar, Ticket, Transport};
pub use memory::{
    Access, Attachment, Backing, Device, DeviceInfo, Memory, MemoryType, MemoryTypes, Uuid,
};
pub use network::{LinkCount, NetworkLink};
pub use peer::{Identity, Peer, Query, Scope};
pub use refusal::{Reason, Refusal};
pub use settings::{Setting, SettingKind, Settings, Value};
pub use stream::Stream;
pub use view::{Axis, Strided, View};

// Only the built-in transports have these, and they may change in any release.
#[doc(hidden)]
pub use self::{
    copy::{copy_past_cache, copy_short, copy_word},
    copy_pool::CopyPool,
    copy_views::copy_views,
    hook::{CallHook, HookListener, HookNotice, WorkMark},
    indirect::{
        BadIndex, DeviceList, IndexList, IndirectRma, IndirectSide, IndirectStream,
        IndirectTransfer,
    },
    kept::KeptFd,
    largest::largest,
    network::{LaneEvent, NewLane, Session},
    stream::{Hold, HoldWords, KeepAlive, OpenStream, SignalWords, Step, Streams},
    threads::{give_way, is_crowded, start_thread, try_yield},
    variables::add_variable,
};
