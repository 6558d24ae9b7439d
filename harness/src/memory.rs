//! Buffers of every kind that programs have, with a record of what they should hold.

use std::{any::Any, fmt};

use ferrolane::{Buffer, Context, MemoryType, Slice};
use ferrolane_cuda::{DeviceMemory, Driver, PinnedMemory};
use serde::{Deserialize, Serialize};

use crate::{GUARD, Outcome, Shadow};

/// The user's memory starts this far into its allocation, as a tensor does in a caching allocator.
const USER_OFFSET: usize = 4096 + 512;

/// A memory type, and who allocated it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// Host memory from `Context::alloc`.
    Host,
    /// A `Vec`.
    Heap,
    /// Part of the user's `cuMemHostAlloc`.
    Pinned,
    /// GPU memory from `Context::alloc`.
    Cuda,
    /// Part of the user's `cuMemAlloc`.
    UserCuda,
    /// Managed memory from `Context::alloc`.
    Managed,
    /// Part of the user's `cuMemAllocManaged`.
    UserManaged,
}

impl Kind {
    /// The kinds of one memory type. The library's own comes first.
    pub fn all_of(memory_type: MemoryType) -> &'static [Self] {
        match memory_type {
            MemoryType::Host => &[Self::Host, Self::Heap, Self::Pinned],
            MemoryType::Cuda => &[Self::Cuda, Self::UserCuda],
            MemoryType::CudaManaged => &[Self::Managed, Self::UserManaged],
            other => panic!("the harness cannot allocate {other} memory"),
        }
    }

    /// Where it lives.
    pub fn memory_type(self) -> MemoryType {
        match self {
            Self::Host | Self::Heap | Self::Pinned => MemoryType::Host,
            Self::Cuda | Self::UserCuda => MemoryType::Cuda,
            Self::Managed | Self::UserManaged => MemoryType::CudaManaged,
        }
    }

    /// Whether allocating it uses a GPU.
    pub fn needs_gpu(self) -> bool {
        !matches!(self, Self::Host | Self::Heap)
    }

    /// A buffer of this kind. The user's kinds come from GPU 0.
    pub fn allocate(self, context: &Context, len: usize) -> Outcome<Buffer> {
        let gpu = || Driver::init()?.device(0)?.primary_context();
        let whole = USER_OFFSET + len + GUARD;
        let (start, owner): (_, Box<dyn Any + Send + Sync>) = match self {
            Self::Host | Self::Cuda | Self::Managed => {
                return Ok(context.alloc(self.memory_type(), len)?);
            }
            Self::Heap => return Ok(context.adopt(vec![0; len])),
            Self::Pinned => {
                let memory = PinnedMemory::new(&gpu()?, whole)?;
                (memory.address(), Box::new(memory))
            }
            Self::UserCuda | Self::UserManaged => {
                let new =
                    if self == Self::UserCuda { DeviceMemory::new } else { DeviceMemory::managed };
                let memory = new(&gpu()?, whole)?;
                (memory.address(), Box::new(memory))
            }
        };
        // SAFETY: the range lies inside the allocation that `owner` keeps, and nothing refers to it.
        let buffer = unsafe { context.register((start + USER_OFFSET) as *mut u8, len, owner) }?;
        assert_eq!(buffer.memory_type(), self.memory_type());
        Ok(buffer)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Heap => "heap",
            Self::Pinned => "pinned",
            Self::UserCuda => "user-cuda",
            Self::UserManaged => "user-cuda-managed",
            library => library.memory_type().name(),
        })
    }
}

/// A local range between two guards, filled with a pattern.
pub struct Guarded {
    /// The range with its guards: the range starts at offset [`GUARD`].
    pub buffer: Buffer,
    /// What it should hold.
    pub shadow: Shadow,
}

impl Guarded {
    /// A range of `len` bytes.
    pub fn new(context: &Context, kind: Kind, len: usize) -> Outcome<Self> {
        Self::within(kind.allocate(context, len + 2 * GUARD)?)
    }

    /// The range that is left of `buffer` without the guards.
    pub fn within(buffer: Buffer) -> Outcome<Self> {
        let shadow = Shadow::new(buffer.len() - 2 * GUARD);
        buffer.write(0, shadow.with_guards())?;
        Ok(Self { buffer, shadow })
    }

    /// The whole range.
    pub fn range(&self) -> Slice<'_> {
        self.slice(0, self.shadow.bytes().len())
    }

    /// A part of the range.
    pub fn slice(&self, offset: usize, len: usize) -> Slice<'_> {
        self.buffer.slice(GUARD + offset, len)
    }

    /// Fills it with a new pattern.
    pub fn refill(&mut self) -> Outcome {
        *self = Self::within(self.buffer.clone())?;
        Ok(())
    }

    /// Compares every byte with the shadow.
    #[track_caller]
    pub fn check(&self) -> Outcome {
        self.shadow.check("the local range", &self.buffer.to_vec()?)
    }
}
