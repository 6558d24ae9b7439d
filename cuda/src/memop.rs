//! Stream memory operations: a stream waits for a word or writes one, with no kernel and no thread.

use std::fmt;

use cudarc::driver::sys::{
    CUdevice_attribute_enum::*, CUpointer_attribute_enum::*, CUstreamBatchMemOpParams,
    CUstreamBatchMemOpType_enum::*,
};

use smallvec::SmallVec;

use crate::{Device, Error, Result, Stream, pointer::attributes};

/// The most entries that the driver takes in one call.
const BATCH_LIMIT: usize = 255;

// The bindings of CUDA 11 lack these, or have other numbers under their names.
const CAN_USE_64_BIT_STREAM_MEM_OPS: u32 = 122;
const CAN_USE_STREAM_WAIT_VALUE_NOR: u32 = 123;
const MEM_OP_BARRIER: u64 = 6;

#[cfg(test)]
const _: () = assert!(
    CAN_USE_64_BIT_STREAM_MEM_OPS == CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS as u32
        && CAN_USE_STREAM_WAIT_VALUE_NOR
            == CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR as u32
        && MEM_OP_BARRIER == CU_STREAM_MEM_OP_BARRIER as u64
        && std::mem::offset_of!(CUstreamBatchMemOpParams, memoryBarrier.flags) == 4
);

/// What ends a wait.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Condition {
    /// `word - value`, taken as signed, is not negative. So a counter may wrap around.
    AtLeast = 0,
    /// `word == value`. A value that the word holds only briefly can be missed.
    Equal = 1,
    /// `word & value` is not zero.
    And = 2,
    /// `!(word | value)` is not zero.
    Nor = 3,
}

/// Who sees the writes before a barrier ahead of those after it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum BarrierScope {
    /// The CPU and every GPU.
    System = 0,
    /// The stream's own GPU.
    Device = 1,
}

/// A kind of stream memory operation that not every GPU has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemOpFeature {
    /// [`MemOps::wait_u64`] and [`MemOps::write_u64`].
    Words64,
    /// [`Condition::Nor`].
    WaitNor,
    /// [`MemOps::flush_remote_writes`].
    FlushRemoteWrites,
}

impl fmt::Display for MemOpFeature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Words64 => "64-bit waits and writes",
            Self::WaitNor => "the NOR wait",
            Self::FlushRemoteWrites => "the flush of remote writes",
        })
    }
}

impl Device {
    /// Whether its streams can do this.
    pub fn supports(self, feature: MemOpFeature) -> Result<bool> {
        let attribute = match feature {
            MemOpFeature::Words64 => CAN_USE_64_BIT_STREAM_MEM_OPS,
            MemOpFeature::WaitNor => CAN_USE_STREAM_WAIT_VALUE_NOR,
            MemOpFeature::FlushRemoteWrites => CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES as u32,
        };
        Ok(self.numbered_attribute(attribute)? != 0)
    }

    fn require(self, feature: MemOpFeature) -> Result<()> {
        let lacking = Error::Unsupported { ordinal: self.ordinal, feature };
        if self.supports(feature)? { Ok(()) } else { Err(lacking) }
    }
}

/// A list of stream memory operations, which [`Stream::submit`] enqueues in order.
///
/// An address is the GPU's address of a word of device or pinned memory. A wait has no time limit
/// and cannot be cancelled, and CUDA's scheduler does not see the order that it makes: have the CPU
/// or another process end it, not a later launch of this one.
///
/// ```rust
/// # if ferrolane_cuda::Driver::init().is_err() { return Ok(()); } // The manual's tests give it a GPU.
/// use ferrolane_cuda::{BarrierScope, Condition, Driver, MemOps, PinnedMemory, Stream};
///
/// let context = Driver::init()?.device(0)?.primary_context()?;
/// let (stream, words) = (Stream::new(&context)?, PinnedMemory::new(&context, 16)?);
/// let (ready, done) = (words.address(), words.address() + 8);
/// let mut ops = MemOps::new();
/// ops.write_u64(ready, 1).barrier(BarrierScope::System);
/// ops.wait_u64(ready, Condition::AtLeast, 1).write_u32(done, 1);
/// // SAFETY: the words outlive the stream's work.
/// unsafe { stream.submit(&ops) }?;
/// stream.synchronize()?;
/// # Ok::<(), ferrolane_cuda::Error>(())
/// ```
///
/// Here the host enqueues a step before its input exists. Store a value that ends the wait on every
/// error path too. The thread that ends it must make no CUDA call that waits for the stream, such as
/// a free or a kernel's first launch. A graph replays the values that it captured, so reset the words
/// between replays.
///
/// ```rust
/// # let Ok(driver) = ferrolane_cuda::Driver::init() else { return Ok(()) };
/// # let stream = ferrolane_cuda::Stream::new(&driver.device(0)?.primary_context()?)?;
/// # let launch_step = |_| Ok::<(), ferrolane_cuda::Error>(());
/// # let prepare_input = || Ok::<(), ferrolane_cuda::Error>(());
/// use ferrolane_cuda::{Condition, MemOps, PinnedMemory};
/// use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
///
/// // `stream` is a `ferrolane_cuda::Stream`. `Stream::borrow` makes one from your `CUstream`.
/// let words = PinnedMemory::new(stream.context(), 8)?;
/// let (go_at, done_at) = (words.address(), words.address() + 4);
/// // SAFETY: both words are aligned, and `words` outlives their uses.
/// let [go, done] = [go_at, done_at].map(|at| unsafe { AtomicU32::from_ptr(at as *mut u32) });
/// go.store(0, SeqCst); // New memory is not zeroed.
/// done.store(0, SeqCst);
///
/// // SAFETY: `words` lives until the stream has passed the wait.
/// unsafe { stream.submit(MemOps::new().wait_u32(go_at, Condition::AtLeast, 1)) }?;
/// launch_step(&stream)?;
/// // SAFETY: and until it has passed the write.
/// unsafe { stream.submit(MemOps::new().write_u32(done_at, 1)) }?;
///
/// prepare_input()?;
/// go.store(1, SeqCst);
/// while done.load(SeqCst) == 0 {
///     std::thread::yield_now();
/// }
/// # Ok::<(), ferrolane_cuda::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
pub struct MemOps(Vec<MemOp>);

#[derive(Debug, Clone, Copy)]
enum MemOp {
    Wait(Word, Condition),
    Write(Word),
    Barrier(BarrierScope),
    FlushRemoteWrites,
}

#[derive(Debug, Clone, Copy)]
struct Word {
    address: usize,
    value: u64,
    wide: bool,
}

impl MemOps {
    /// An empty list.
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    /// Holds the stream until the 32-bit word at `address` meets `condition`.
    pub fn wait_u32(&mut self, address: usize, condition: Condition, value: u32) -> &mut Self {
        self.push(MemOp::Wait(Word { address, value: value.into(), wide: false }, condition))
    }

    /// Holds the stream until the 64-bit word at `address` meets `condition`.
    pub fn wait_u64(&mut self, address: usize, condition: Condition, value: u64) -> &mut Self {
        self.push(MemOp::Wait(Word { address, value, wide: true }, condition))
    }

    /// Stores 32 bits, which become visible only after the stream's earlier writes.
    pub fn write_u32(&mut self, address: usize, value: u32) -> &mut Self {
        self.push(MemOp::Write(Word { address, value: value.into(), wide: false }))
    }

    /// Stores 64 bits, which become visible only after the stream's earlier writes.
    pub fn write_u64(&mut self, address: usize, value: u64) -> &mut Self {
        self.push(MemOp::Write(Word { address, value, wide: true }))
    }

    /// Orders the stream's earlier writes before its later ones.
    pub fn barrier(&mut self, scope: BarrierScope) -> &mut Self {
        self.push(MemOp::Barrier(scope))
    }

    /// Makes what another device has already written to this GPU visible to later work.
    pub fn flush_remote_writes(&mut self) -> &mut Self {
        self.push(MemOp::FlushRemoteWrites)
    }

    /// Empties the list, and keeps its room.
    pub fn clear(&mut self) -> &mut Self {
        self.0.clear();
        self
    }

    /// Gives the refusal that [`Stream::submit`] would give on this GPU, and enqueues nothing.
    pub fn check(&self, device: Device) -> Result<()> {
        self.0.iter().try_for_each(|op| op.check(device))
    }

    fn push(&mut self, op: MemOp) -> &mut Self {
        self.0.push(op);
        self
    }
}

impl MemOp {
    fn check(self, device: Device) -> Result<()> {
        match self {
            Self::Wait(word, Condition::Nor) => {
                device.require(MemOpFeature::WaitNor).and_then(|()| word.check(device))
            }
            Self::Wait(word, _) | Self::Write(word) => word.check(device),
            Self::Barrier(_) => Ok(()),
            Self::FlushRemoteWrites => device.require(MemOpFeature::FlushRemoteWrites),
        }
    }

    fn encode(self) -> CUstreamBatchMemOpParams {
        let mut entry = CUstreamBatchMemOpParams { pad: [0; 6] };
        // A 32-bit value is the low half of `value64`, since the crate is little-endian.
        match self {
            Self::Wait(Word { address, value, wide }, condition) => {
                entry.operation = if wide {
                    CU_STREAM_MEM_OP_WAIT_VALUE_64
                } else {
                    CU_STREAM_MEM_OP_WAIT_VALUE_32
                };
                entry.waitValue.address = address as u64;
                entry.waitValue.__bindgen_anon_1.value64 = value;
                entry.waitValue.flags = condition as u32;
            }
            Self::Write(Word { address, value, wide }) => {
                entry.operation = if wide {
                    CU_STREAM_MEM_OP_WRITE_VALUE_64
                } else {
                    CU_STREAM_MEM_OP_WRITE_VALUE_32
                };
                entry.writeValue.address = address as u64;
                entry.writeValue.__bindgen_anon_1.value64 = value;
            }
            Self::Barrier(scope) => {
                entry.pad = [MEM_OP_BARRIER | (scope as u64) << 32, 0, 0, 0, 0, 0]
            }
            Self::FlushRemoteWrites => entry.operation = CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES,
        }
        entry
    }
}

impl Word {
    fn check(self, device: Device) -> Result<()> {
        let Self { address, wide, .. } = self;
        if wide {
            device.require(MemOpFeature::Words64)?;
        }
        let size = if wide { 8 } else { 4 };
        if !address.is_multiple_of(size) {
            return Err(Error::MisalignedWord { address, size });
        }
        let names = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED];
        match attributes(device.api, names, address as u64)? {
            [0, _] => Err(Error::UnknownWord(address)),
            [_, 0] => Ok(()),
            _ => Err(Error::ManagedWord(address)),
        }
    }
}

impl Stream {
    /// Enqueues `ops` in order, in as many batches as the driver needs. A graph captures them.
    ///
    /// Nothing is enqueued if the GPU lacks one of their kinds, or if a word is misaligned, managed
    /// or pageable. Should the driver itself refuse a batch, the batches before it still run.
    ///
    /// # Safety
    /// Each word stays valid until the stream has passed it, and those that are written may be.
    pub unsafe fn submit(&self, ops: &MemOps) -> Result<()> {
        ops.check(self.context().device())?;
        self.context().with(|api| {
            ops.0.chunks(BATCH_LIMIT).try_for_each(|batch| {
                let mut entries: SmallVec<[_; 16]> = batch.iter().map(|op| op.encode()).collect();
                let count = entries.len() as u32;
                // SAFETY: the driver copies the entries, and the caller vouches for their words.
                unsafe { api.cuStreamBatchMemOp_v2(self.raw(), count, entries.as_mut_ptr(), 0) }
            })
        })
    }
}
