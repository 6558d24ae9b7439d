//! Plain descriptions of memory and devices.

use std::{any::Any, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind};

/// Where bytes live.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
#[repr(u8)]
pub enum MemoryType {
    /// Memory of the CPU, pinned or not.
    Host,
    /// Memory of a CUDA GPU.
    Cuda,
    /// CUDA managed memory, which migrates between the two.
    CudaManaged,
}

impl MemoryType {
    /// Every type, host first.
    pub const ALL: &[Self] = &[Self::Host, Self::Cuda, Self::CudaManaged];

    /// The name used on the command line and in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Cuda => "cuda",
            Self::CudaManaged => "cuda-managed",
        }
    }

    /// Whether the CPU may dereference it.
    #[inline]
    pub fn is_host(self) -> bool {
        self == Self::Host
    }
}

impl fmt::Display for MemoryType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for MemoryType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        Self::ALL.iter().copied().find(|known| known.name() == name).ok_or_else(|| {
            let known = Self::ALL.iter().map(|known| known.name()).collect::<Vec<_>>().join(", ");
            let message = format!("`{text}` is no memory type; the types are {known}");
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }
}

bitflags::bitflags! {
    /// A set of memory types.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
    pub struct MemoryTypes: u32 {
        /// [`MemoryType::Host`].
        const HOST = 1 << MemoryType::Host as u32;
        /// [`MemoryType::Cuda`].
        const CUDA = 1 << MemoryType::Cuda as u32;
        /// [`MemoryType::CudaManaged`].
        const CUDA_MANAGED = 1 << MemoryType::CudaManaged as u32;
    }
}

impl MemoryTypes {
    /// Whether the set holds this type.
    #[inline]
    pub fn has(self, memory_type: MemoryType) -> bool {
        self.contains(memory_type.into())
    }

    /// The types in the set.
    pub fn types(self) -> impl Iterator<Item = MemoryType> {
        MemoryType::ALL.iter().copied().filter(move |&memory_type| self.has(memory_type))
    }
}

impl From<MemoryType> for MemoryTypes {
    #[inline]
    fn from(memory_type: MemoryType) -> Self {
        Self::from_bits_retain(1 << memory_type as u32)
    }
}

/// What a peer may do with a region.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(u8)]
pub enum Access {
    /// Get only.
    ReadOnly,
    /// Get, put and atomics.
    ReadWrite,
}

/// Sixteen bytes that name a host, a process or a GPU.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(transparent)]
pub struct Uuid(pub [u8; 16]);

impl Uuid {
    /// An unguessable value from the kernel's generator.
    pub fn random() -> Result<Self, Error> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes)
            .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot draw a secret: {cause}")))?;
        Ok(Self(bytes))
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex = format!("{:032x}", u128::from_be_bytes(self.0));
        write!(f, "{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }
}

impl fmt::Debug for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A device as this process uses it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Device {
    /// Its name in every process.
    pub uuid: Uuid,
    /// The driver context that reaches it. Only the device's own transports know what it means.
    pub context: u64,
}

/// A device as `info` lists it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its number in this process.
    pub ordinal: u32,
    /// Its name in every process.
    pub uuid: Uuid,
    /// The product's name.
    pub name: String,
    /// The size of its memory in bytes.
    pub memory: usize,
}

impl DeviceInfo {
    /// A device from its parts.
    pub fn new(ordinal: u32, uuid: Uuid, name: impl Into<String>, memory: usize) -> Self {
        Self { ordinal, uuid, name: name.into(), memory }
    }
}

/// What stands behind a range, which decides who can reach it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Backing {
    /// Whole pages that an [`Allocator`](crate::Allocator) or an import mapped, and that nobody
    /// else uses, so they may be pinned.
    Owned,
    /// Host memory that its user has pinned.
    Pinned,
    /// Anything else: the heap, or a device allocation of the user's.
    Foreign,
}

/// A range of memory. This describes it and owns nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[repr(C)] // Plugins read it in place.
pub struct Memory {
    /// The first byte.
    pub address: usize,
    /// The length in bytes.
    pub len: usize,
    /// A word of the transport that imported or registered it, such as a NIC's key.
    pub cookie: u64,
    /// The device that this process reaches it through; `None` for host memory.
    pub device: Option<Device>,
    /// Where it lives.
    pub memory_type: MemoryType,
    /// What stands behind it.
    pub backing: Backing,
    /// Whether it may be written.
    pub access: Access,
}

impl Memory {
    /// Writable host memory.
    pub fn host(address: usize, len: usize, backing: Backing) -> Self {
        let (memory_type, access) = (MemoryType::Host, Access::ReadWrite);
        Self { address, len, memory_type, device: None, backing, access, cookie: 0 }
    }

    /// Writable memory of a device.
    pub fn on_device(address: usize, len: usize, memory_type: MemoryType, device: Device) -> Self {
        Self { memory_type, device: Some(device), ..Self::host(address, len, Backing::Foreign) }
    }

    /// The `len` bytes from `offset` on, which the caller has checked to lie inside.
    #[inline]
    #[must_use]
    pub fn part(&self, offset: usize, len: usize) -> Self {
        Self { address: self.address + offset, len, ..*self }
    }
}

/// Memory that was allocated, registered or imported, and stays so until this is dropped.
///
/// Dropping it may block, as freeing or unpinning does. Making one touches no memory: the
/// [`Transport`](crate::Transport) or [`FileBackend`](crate::FileBackend) that gives it out vouches
/// for it.
pub struct Attachment {
    memory: Memory,
    _guard: Box<dyn Any + Send + Sync>,
}

impl Attachment {
    /// `memory` stays valid for as long as `guard` lives.
    pub fn new(memory: Memory, guard: impl Any + Send + Sync) -> Self {
        Self { memory, _guard: Box::new(guard) }
    }

    /// The range, at the address where the transport reaches it.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.memory
    }
}

impl fmt::Debug for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.memory.fmt(f)
    }
}
