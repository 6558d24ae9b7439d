//! Transports and their memory domains.

use std::{num::NonZeroU32, ops::Range, os::fd::OwnedFd, sync::Arc};

use crate::{
    Access, Attachment, CallHook, Caps, CopyPool, Device, DeviceInfo, HookListener, Identity,
    Iface, Memory, MemoryType, Peer, Refusal, Result, Setting, Settings, Streams, Uuid,
};

/// What a transport is opened with.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Environment {
    /// This process.
    pub identity: Identity,
    /// The value of every setting, the transport's own included.
    pub settings: Settings,
    /// The threads that help with large copies by the CPU.
    #[doc(hidden)]
    pub copy_pool: Arc<CopyPool>,
}

impl Environment {
    /// An environment from its parts, with no copy threads.
    pub fn new(identity: Identity, settings: Settings) -> Self {
        Self { identity, settings, copy_pool: Arc::default() }
    }
}

/// A way to move bytes: what a plugin implements first.
///
/// # Safety
/// Its memory domain, and every object that comes from that, keeps the contract of its trait. In
/// particular:
///
/// - An allocation, a registration, and an import of a type in [`Caps::map`] are memory of this
///   process, as their [`Memory`] describes it, until their [`Attachment`] is dropped.
/// - [`DeviceAccess::detect`] describes the range that it was asked about, and truly.
/// - An operation touches only the bytes that it was given, and none once it is complete or its
///   iface is dropped. Others may be using them, so it makes no reference to them, and copies them
///   with [`copy_bytes`](crate::copy_bytes), a system call or a device.
/// - A channel's lengths and counts of bytes are true.
/// - If it wraps another transport, all this still holds with what it changes, such as the
///   capabilities, the tickets or the environment.
///
/// So safe code cannot be one:
///
/// ```compile_fail,E0200
/// # use std::sync::Arc;
/// # use ferrolane_uct::{Environment, Md, Refusal, Transport};
/// struct Wild(Arc<dyn Md>);
///
/// impl Transport for Wild {
///     fn name(&self) -> &str {
///         "wild"
///     }
///
///     fn open(&self, _: &Environment) -> Result<Arc<dyn Md>, Refusal> {
///         Ok(self.0.clone())
///     }
/// }
/// ```
pub unsafe trait Transport: Send + Sync {
    /// Its name in `FERROLANE_TLS` and on the wire: lower-case letters, digits and `_`.
    fn name(&self) -> &str;

    /// The other names that select it in `FERROLANE_TLS`. Transports may share one.
    fn aliases(&self) -> &[&str] {
        &[]
    }

    /// The settings that it reads. Transports may share one.
    fn settings(&self) -> &[Setting] {
        &[]
    }

    /// Opens its memory domain. This is cheap: it loads no driver and starts no thread.
    fn open(&self, environment: &Environment) -> Result<Arc<dyn Md>, Refusal>;
}

/// A memory domain: a transport's presence in one context.
pub trait Md: Send + Sync {
    /// What the transport can do where it works at all.
    fn caps(&self) -> &Caps;

    /// Finds out whether it works here, initialising its driver if need be, and lists its devices.
    /// It wakes no device. It is called only when the user asks about its memory types.
    fn probe(&self) -> Result<Vec<DeviceInfo>, Refusal> {
        Ok(Vec::new())
    }

    /// Opens the iface of one worker.
    fn open_iface(&self) -> Result<Box<dyn Iface>, Refusal>;

    /// Allocation of the types in [`Caps::allocate`].
    fn allocator(&self) -> Option<&dyn Allocator> {
        None
    }

    /// Detection and blocking copies of device memory.
    fn device_access(&self) -> Option<&dyn DeviceAccess> {
        None
    }

    /// Registration of the types in [`Caps::register`].
    fn registrar(&self) -> Option<&dyn Registrar> {
        None
    }

    /// Export and import of the types in [`Caps::export`].
    fn keys(&self) -> Option<&dyn Keys> {
        None
    }

    /// Work on the program's streams.
    #[doc(hidden)]
    fn streams(&self) -> Option<&dyn Streams> {
        None
    }

    /// Starts watching the program's calls to the driver, if the settings ask for that. It is
    /// called once, when the context is made. An error is only a warning.
    #[doc(hidden)]
    fn hook_calls(&self, listener: HookListener) -> Option<Result<Box<dyn CallHook>>> {
        let _ = listener;
        None
    }
}

/// Allocates memory that the fastest paths can reach.
pub trait Allocator {
    /// Allocates `len` zeroed bytes, aligned to at least 256; `len` may be 0. Device memory comes
    /// from the device `ordinal`, or else from the one that the program is using, or else from
    /// the first.
    fn allocate(
        &self,
        memory_type: MemoryType,
        len: usize,
        ordinal: Option<u32>,
    ) -> Result<Attachment>;
}

/// The rates of payload between two devices. They are whole numbers so that they can be compared.
#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeviceRates {
    /// Of a copy from the memory of one straight into that of the other.
    pub direct_mb_s: NonZeroU32,
    /// The most that adapters can carry between them, if that is known.
    pub network_mb_s: Option<NonZeroU32>,
}

/// What the CPU needs to deal with memory that it must not dereference.
pub trait DeviceAccess {
    /// Describes a range that its driver knows, pinned host memory included, and returns `None`
    /// for any other. A range that leaves its allocation is an error. This initialises no driver:
    /// one that the process has not initialised owns no memory.
    fn detect(&self, address: usize, len: usize) -> Result<Option<Memory>>;

    /// The device allocation that holds `address` now: a number that no other allocation of this
    /// process ever has, and its addresses. `None` if the driver does not tell. It must not block.
    fn allocation(&self, address: usize) -> Option<(u64, Range<usize>)> {
        let _ = address;
        None
    }

    /// Fails unless its own device may access live device memory in this way.
    #[doc(hidden)]
    fn check_access(&self, memory: &Memory, access: Access) -> Result<()> {
        let _ = (memory, access);
        Ok(())
    }

    /// The rates between one of our devices and another device, where the machine tells them. It
    /// makes no call that a waiting stream can block.
    #[doc(hidden)]
    fn rates(&self, ours: Device, theirs: Uuid) -> Option<DeviceRates> {
        let _ = (ours, theirs);
        None
    }

    /// Whether [`rates`](Self::rates) answers at once. Its first call reads the machine.
    #[doc(hidden)]
    fn is_surveyed(&self, ours: Device) -> bool {
        let _ = ours;
        true
    }

    /// The rate of the link between the host and this device, or any that is in use, in percent of
    /// the rate that the transport's costs assume. It calls no driver.
    #[doc(hidden)]
    fn host_link_percent(&self, ours: Option<Device>) -> Option<u16> {
        let _ = ours;
        None
    }

    /// The number and the CPUs of the NUMA node that has all the devices in use, if the machine has
    /// other nodes too. It calls no driver.
    #[doc(hidden)]
    fn numa_node(&self) -> Option<(u32, Vec<usize>)> {
        None
    }

    /// Copies all of `from` into `into`, and returns when the bytes are there.
    ///
    /// # Safety
    /// `from` is live device memory that this transport accesses, as long as `into`.
    unsafe fn read(&self, from: &Memory, into: &mut [u8]) -> Result<()>;

    /// Copies `from` over all of `into`, and returns when the bytes are there.
    ///
    /// # Safety
    /// `into` is live device memory that this transport accesses, as long as `from`.
    unsafe fn write(&self, from: &[u8], into: &Memory) -> Result<()>;
}

/// Makes local memory usable by a transport, as pinning does.
pub trait Registrar {
    /// Registers a whole allocation or import, once, for transfers through `device` and others.
    ///
    /// # Safety
    /// `memory` outlives the attachment.
    unsafe fn register(
        &self,
        memory: &Memory,
        device: Option<Device>,
    ) -> Result<Attachment, Refusal>;
}

/// Bytes and descriptors that one side of a transport hands to the other.
#[derive(Debug, Clone, Default)]
pub struct Ticket {
    /// Whatever the transport likes.
    pub bytes: Vec<u8>,
    /// They arrive only where [`Peer::shares_descriptors`] holds.
    pub fds: Vec<Arc<OwnedFd>>,
}

/// Lends memory to peers.
pub trait Keys {
    /// Describes live memory so that a peer can import it. Unlike the other calls of a memory
    /// domain this one must not block.
    fn export(&self, memory: &Memory, access: Access) -> Result<Ticket, Refusal>;

    /// Whether it may export more than a peer is meant to use, up to the whole address space.
    ///
    /// That needs tickets which pin nothing, and with which a peer reaches no more than it could
    /// with a ticket for one byte of the range. Only such a transport is given borrowed memory.
    #[doc(hidden)]
    fn has_coarse_tickets(&self) -> bool {
        false
    }

    /// Opens what `owner` exported, for use together with memory on `near`, or with host memory.
    /// The attachment covers exactly the exported range. The ticket may be damaged.
    ///
    /// A refusal concerns this ticket alone and must not be remembered against others.
    fn import(
        &self,
        owner: &Peer,
        ticket: &Ticket,
        near: Option<Device>,
    ) -> Result<Attachment, Refusal>;
}
