//! Streams, the copies that run on them, and events.

use cudarc::driver::sys::{
    CUDA_MEMCPY2D, CUevent, CUevent_flags, CUmemorytype, CUstream, CUstream_flags,
};

use crate::{
    Context, Driver, Result, Status,
    api::{Handle, output},
};

/// Turns a query's outcome into "has it finished?". Only "not ready" means no: a fault is an error.
fn finished(query: Result<()>) -> Result<bool> {
    match query {
        Err(error) if error.status() == Some(Status::NOT_READY) => Ok(false),
        other => other.map(|()| true),
    }
}

/// A stream: one of ours, which does not wait for the default stream, or one that the program lends.
///
/// Dropping it does not wait for its work.
#[derive(Debug)]
pub struct Stream {
    context: Context,
    raw: Handle<CUstream>,
    owned: bool,
}

impl Stream {
    /// The handle `CU_STREAM_LEGACY`. The handle 0 names the same stream.
    pub const LEGACY: usize = 1;
    /// The handle `CU_STREAM_PER_THREAD`, which names another stream on each thread that uses it.
    pub const PER_THREAD: usize = 2;

    /// A stream of ordinary priority.
    pub fn new(context: &Context) -> Result<Self> {
        Self::with_priority(context, 0)
    }

    /// A stream whose kernels go before the waiting blocks of this process's other kernels.
    pub fn urgent(context: &Context) -> Result<Self> {
        Self::with_priority(context, i32::MIN)
    }

    /// A stream of this priority, or of the nearest that the GPU has. 0 is ordinary, and lower
    /// numbers go first.
    pub fn with_priority(context: &Context, priority: i32) -> Result<Self> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let (mut last, mut first) = (0, 0);
        // SAFETY: the outputs are integers and a handle.
        let raw = context.with(|api| unsafe {
            api.cuCtxGetStreamPriorityRange(&mut last, &mut first)?;
            output(|raw| api.cuStreamCreateWithPriority(raw, flags, priority.max(first).min(last)))
        })?;
        Ok(Self { context: context.clone(), raw: Handle(raw), owned: true })
    }

    /// Uses the program's `CUstream` or `cudaStream_t`, which dropping this leaves alone. A default
    /// stream is that of the calling thread's context, and an error if it has none.
    ///
    /// # Safety
    /// `handle` is a default stream, or a stream that is not destroyed while this is in use.
    pub unsafe fn borrow(driver: Driver, handle: usize) -> Result<Self> {
        // SAFETY: the caller vouches for the handle, and the driver has just returned the context.
        unsafe {
            let context = output(|context| driver.0.cuStreamGetCtx(handle as CUstream, context))?;
            Ok(Self::borrow_in(&Context::from_raw(driver, context)?, handle))
        }
    }

    /// [`Self::borrow`] where the context is known. This calls no driver.
    ///
    /// # Safety
    /// As for [`Self::borrow`], and the stream is of `context`.
    pub unsafe fn borrow_in(context: &Context, handle: usize) -> Self {
        Self { context: context.clone(), raw: Handle(handle as CUstream), owned: false }
    }

    /// Its `CUstream`.
    #[inline]
    pub fn handle(&self) -> usize {
        self.raw.0 as usize
    }

    /// Its priority, as [`Self::with_priority`] counts.
    pub fn priority(&self) -> Result<i32> {
        // SAFETY: the handle is live, and the output is an integer.
        self.context.with(|api| unsafe { output(|out| api.cuStreamGetPriority(self.raw.0, out)) })
    }

    pub(crate) fn raw(&self) -> CUstream {
        self.raw.0
    }

    /// Enqueues a copy between any two kinds of memory. With pageable memory it may also wait.
    ///
    /// # Safety
    /// Both ranges stay valid until the stream has passed the copy, and `to` may be written.
    pub unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        self.context
            .with(|api| unsafe { api.cuMemcpyAsync(to as u64, from as u64, len, self.raw.0) })
    }

    /// Enqueues a copy of two adjacent rows of `width` bytes, from pinned memory to a GPU's.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    pub unsafe fn copy_two_rows(&self, to: usize, from: usize, width: usize) -> Result<()> {
        let copy = CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcHost: std::ptr::null(),
            srcDevice: from as u64,
            srcArray: std::ptr::null_mut(),
            srcPitch: width,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstHost: std::ptr::null_mut(),
            dstDevice: to as u64,
            dstArray: std::ptr::null_mut(),
            dstPitch: width,
            WidthInBytes: width,
            Height: 2,
        };
        // SAFETY: the caller vouches for the ranges.
        self.context.with(|api| unsafe { api.cuMemcpy2DAsync_v2(&copy, self.raw.0) })
    }

    /// Enqueues a copy between the GPU memory of two contexts. Unlike [`Self::copy`], it also
    /// takes virtual and pool memory that the other side's GPU may not access.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    pub unsafe fn copy_across(
        &self,
        (to, to_context): (usize, &Context),
        (from, from_context): (usize, &Context),
        len: usize,
    ) -> Result<()> {
        let (target, source) = (to_context.live_handle()?, from_context.live_handle()?);
        // SAFETY: the caller vouches for the ranges, and both contexts are live.
        self.context.with(|api| unsafe {
            api.cuMemcpyPeerAsync(to as u64, target, from as u64, source, len, self.raw.0)
        })
    }

    /// Enqueues setting `len` bytes of device or managed memory to `value`.
    ///
    /// # Safety
    /// The range may be written until the stream has passed this.
    pub unsafe fn fill(&self, address: usize, value: u8, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.context
            .with(|api| unsafe { api.cuMemsetD8Async(address as u64, value, len, self.raw.0) })
    }

    /// Enqueues a store that becomes visible only after all earlier writes of the stream.
    ///
    /// # Safety
    /// `address` is the GPU's address of a word of device or pinned memory, which may be written
    /// until the stream has passed this.
    pub unsafe fn write_u32(&self, address: usize, value: u32) -> Result<()> {
        // SAFETY: the caller vouches for the word.
        self.context.with(|api| unsafe {
            api.cuStreamWriteValue32_v2(self.raw.0, address as u64, value, 0)
        })
    }

    /// Holds later work back until what `event` last recorded has finished.
    pub fn wait(&self, event: &Event) -> Result<()> {
        event.context.check_alive()?;
        // SAFETY: both handles are live.
        self.context.with(|api| unsafe { api.cuStreamWaitEvent(self.raw.0, event.raw.0, 0) })
    }

    /// Whether all its work has finished.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the handle is live.
        finished(self.context.with(|api| unsafe { api.cuStreamQuery(self.raw.0) }))
    }

    /// Waits for all its work.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        self.context.with(|api| unsafe { api.cuStreamSynchronize(self.raw.0) })
    }

    /// Its context.
    pub fn context(&self) -> &Context {
        &self.context
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: we made the stream, and destroy it only here.
            self.context.clean_up(|api| unsafe { api.cuStreamDestroy_v2(self.raw.0) });
        }
    }
}

/// Marks a point in a stream. It keeps no time, which makes it cheaper.
#[derive(Debug)]
pub struct Event {
    context: Context,
    raw: Handle<CUevent>,
}

impl Event {
    /// An event that has recorded nothing, and so counts as finished.
    pub fn new(context: &Context) -> Result<Self> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the output is a handle.
        let raw = context.with(|api| unsafe { output(|raw| api.cuEventCreate(raw, flags)) })?;
        Ok(Self { context: context.clone(), raw: Handle(raw) })
    }

    /// Marks the present end of `stream`, which is of the same context.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        if stream.context != self.context {
            stream.context.check_alive()?;
        }
        // SAFETY: both handles are live.
        self.context.with(|api| unsafe { api.cuEventRecord(self.raw.0, stream.raw.0) })
    }

    /// Whether the stream has passed the mark.
    pub fn is_finished(&self) -> Result<bool> {
        // SAFETY: the handle is live.
        finished(self.context.with(|api| unsafe { api.cuEventQuery(self.raw.0) }))
    }

    /// Waits until the stream has passed the mark.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        self.context.with(|api| unsafe { api.cuEventSynchronize(self.raw.0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: we made the event, and destroy it only here.
        self.context.clean_up(|api| unsafe { api.cuEventDestroy_v2(self.raw.0) });
    }
}
