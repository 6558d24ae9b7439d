//! Buffers from the library's allocator, or allocated as a user's program would.

use std::{any::Any, cell::Cell};

use anyhow::{Context as _, Result};
use ferrolane::{Buffer, Context, MemoryType};
use ferrolane_cuda::{DeviceMemory, Driver, Pool, VirtualMemory};
use serde::{Deserialize, Serialize};

use super::{output::exact_size, usage::Usage};

pub(crate) const SAMPLE_LEN: usize = 4096;
/// What PyTorch's expandable segments use.
const VMM_CHUNK: usize = 20 << 20;
/// As in ucx_perftest.
const HEAP_ALIGNMENT: usize = 4096;

thread_local! {
    /// Each thread has its own, as with CUDA's current device, since a listener's clients differ.
    static NAMED_GPU: Cell<Option<u32>> = const { Cell::new(None) };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Allocator {
    /// Ferrolane's allocator
    Library,
    /// The heap, cuMemAlloc or cuMemAllocManaged
    Malloc,
    /// cuMemCreate in chunks of 20 MiB, for cuda memory
    Vmm,
    /// An exportable stream-ordered pool, for cuda memory
    Pool,
}

impl Allocator {
    /// Whether it gives cuda memory only. The other side of a mixed pair then uses the library's.
    pub(crate) fn needs_cuda(self) -> bool {
        matches!(self, Self::Vmm | Self::Pool)
    }

    /// Refuses an allocator that neither side could use.
    pub(crate) fn check(self, has_cuda_side: bool) -> Result<(), Usage> {
        if self.needs_cuda() && !has_cuda_side {
            return Err(Usage("--alloc vmm and --alloc pool need cuda memory on one side".into()));
        }
        Ok(())
    }

    /// A small buffer to ask about. If the library has no such memory, the explanation says why.
    pub(crate) fn sample(self, context: &Context, memory: MemoryType) -> Result<Option<Buffer>> {
        let buffer = self.alloc(context, memory, SAMPLE_LEN);
        let is_missing = || !memory.is_host() && context.explain_mem_type(memory).chosen.is_none();
        match buffer {
            Err(_) if self == Self::Library && is_missing() => Ok(None),
            buffer => buffer.map(Some),
        }
    }

    pub(crate) fn alloc(self, context: &Context, memory: MemoryType, len: usize) -> Result<Buffer> {
        self.try_alloc(context, memory, len)
            .with_context(|| format!("cannot get a {memory} buffer of {}", exact_size(len)))
    }

    fn try_alloc(self, context: &Context, memory: MemoryType, len: usize) -> Result<Buffer> {
        let (address, owner): (usize, Box<dyn Any + Send + Sync>) = match (self, memory) {
            (Self::Malloc, MemoryType::Host) => {
                let mut owner = heap(len.saturating_add(HEAP_ALIGNMENT))?;
                ((owner.as_mut_ptr() as usize).next_multiple_of(HEAP_ALIGNMENT), Box::new(owner))
            }
            (Self::Malloc, MemoryType::Cuda) => {
                let owner = DeviceMemory::new(&gpu()?, len)?;
                (owner.address(), Box::new(owner))
            }
            (Self::Malloc, MemoryType::CudaManaged) => {
                let owner = DeviceMemory::managed(&gpu()?, len)?;
                (owner.address(), Box::new(owner))
            }
            (Self::Vmm, MemoryType::Cuda) => {
                let owner = VirtualMemory::new(&gpu()?, len, VMM_CHUNK, true)?;
                (owner.address(), Box::new(owner))
            }
            (Self::Pool, MemoryType::Cuda) => {
                let owner = Pool::new(&gpu()?, true)?.allocate(len)?;
                (owner.address(), Box::new(owner))
            }
            _ => {
                return Ok(match NAMED_GPU.get().filter(|_| !memory.is_host()) {
                    Some(ordinal) => context.alloc_on(memory, len, ordinal),
                    None => context.alloc(memory, len),
                }?);
            }
        };
        // SAFETY: `owner` holds `len` bytes at `address` until the buffer drops it.
        Ok(unsafe { context.register(address as *mut u8, len, owner) }?)
    }
}

/// Heap memory whose pages exist.
pub(crate) fn heap(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len)?;
    bytes.resize(len, 1);
    Ok(bytes)
}

/// Makes this thread use the GPU with this ordinal from now on.
pub(crate) fn use_gpu(ordinal: u32) -> Result<()> {
    Driver::init()
        .and_then(|it| it.device(ordinal))
        .with_context(|| format!("cannot use GPU {ordinal}"))?;
    NAMED_GPU.set(Some(ordinal));
    Ok(())
}

pub(crate) fn gpu_count() -> Result<u32> {
    Driver::init().and_then(Driver::device_count).context("cannot count the GPUs")
}

/// The GPU that this thread uses. This wakes it.
pub(crate) fn gpu() -> Result<ferrolane_cuda::Context> {
    Ok(Driver::init()?.device(NAMED_GPU.get().unwrap_or(0))?.primary_context()?)
}

/// Whether this context can work with GPU memory.
pub(crate) fn has_gpu(context: &Context) -> bool {
    context.explain_mem_type(MemoryType::Cuda).chosen.is_some()
}
