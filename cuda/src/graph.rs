//! Capturing a stream's work in a graph, and replaying it.

use std::{
    ffi::c_void,
    marker::PhantomData,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr::null_mut,
};

use cudarc::driver::sys::{
    CUgraph, CUgraphExec, CUstreamCaptureMode, CUstreamCaptureMode_enum::*,
    CUstreamCaptureStatus_enum::*, CUuserObject_flags,
};
use parking_lot::Mutex;

use crate::{
    Context, Driver, Error, Result, Stream,
    api::{Api, Handle, output},
    error::log_cleanup,
};

/// Whose allocations, frees, queries and waits spoil a capture.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CaptureMode {
    /// Any thread's. This is PyTorch's default.
    Global,
    /// The capturing thread's.
    ThreadLocal,
    /// Nobody's, unless they name the captured stream.
    Relaxed,
}

impl Stream {
    /// Starts recording the stream's work in place of running it.
    pub fn begin_capture(&self, mode: CaptureMode) -> Result<()> {
        let mode = match mode {
            CaptureMode::Global => CU_STREAM_CAPTURE_MODE_GLOBAL,
            CaptureMode::ThreadLocal => CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            CaptureMode::Relaxed => CU_STREAM_CAPTURE_MODE_RELAXED,
        };
        // SAFETY: the handle is live.
        self.context().with(|api| unsafe { api.cuStreamBeginCapture_v2(self.raw(), mode) })
    }

    /// Ends the capture that began on this stream, also if it has been spoiled and so fails.
    pub fn end_capture(&self) -> Result<Graph> {
        // SAFETY: the handle is live, and the output is a handle.
        let end = |api: &Api| unsafe { output(|graph| api.cuStreamEndCapture(self.raw(), graph)) };
        Ok(Graph { raw: Handle(self.context().with(end)?).into(), context: self.context().clone() })
    }

    /// The capture that it is in, if any. Asking spoils none.
    pub fn capture(&self) -> Result<Option<Capture<'_>>> {
        const NONE: u32 = CU_STREAM_CAPTURE_STATUS_NONE as u32;
        const ACTIVE: u32 = CU_STREAM_CAPTURE_STATUS_ACTIVE as u32;
        let (mut status, mut id, mut graph) = (NONE, 0, null_mut());
        let status_out = (&raw mut status).cast();
        // SAFETY: the handle is live, the outputs are integers and a handle, and the rest optional.
        self.context().with(|api| unsafe {
            api.cuStreamIsCapturing(self.raw(), status_out)?;
            if status_out.cast::<u32>().read() != ACTIVE {
                return Ok(());
            }
            let (stream, id, graph) = (self.raw(), &mut id, &mut graph);
            api.cuStreamGetCaptureInfo_v2(stream, status_out, id, graph, null_mut(), null_mut())
        })?;
        match status {
            NONE => Ok(None),
            ACTIVE => Ok(Some(Capture { stream: self, id, graph: Handle(graph) })),
            _ => Err(Error::CaptureInvalidated),
        }
    }
}

/// A capture that was under way when [`Stream::capture`] asked.
#[derive(Debug)]
pub struct Capture<'a> {
    stream: &'a Stream,
    id: u64,
    graph: Handle<CUgraph>,
}

impl Capture<'_> {
    /// A number that no other capture of this process ever has. Streams that join it share it.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Keeps `value` until the graph and all its executables are destroyed and their launches have
    /// finished. If this fails, `value` is dropped too.
    ///
    /// A thread of the driver drops it, so its destructor must neither call CUDA nor block.
    ///
    /// # Safety
    /// The capture has not ended.
    pub unsafe fn keep<T: Send + 'static>(&self, value: T) -> Result<()> {
        unsafe extern "C" fn destroy<T>(value: *mut c_void) {
            // SAFETY: this is the box below, which is destroyed once.
            let value = unsafe { Box::from_raw(value.cast::<T>()) };
            // A panic has been printed, and must not unwind into the driver.
            let _ = catch_unwind(AssertUnwindSafe(|| drop(value)));
        }
        let flags = CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        // SAFETY: the box has one owner, the object if that is made, and the graph is live.
        self.stream.context().with(|api| unsafe {
            let value = Box::into_raw(Box::new(value)).cast();
            let create = |out| api.cuUserObjectCreate(out, value, Some(destroy::<T>), 1, flags);
            let object = output(create).inspect_err(|_| destroy::<T>(value))?;
            let retained = api.cuGraphRetainUserObject(self.graph.0, object, 1, 0);
            log_cleanup(api.cuUserObjectRelease(object, 1));
            retained
        })
    }
}

/// Captured work.
#[derive(Debug)]
pub struct Graph {
    context: Context,
    /// The driver lets only one thread at a time use a graph, even to read it.
    raw: Mutex<Handle<CUgraph>>,
}

impl Graph {
    /// Prepares it for launches. The result does not need the graph any more.
    pub fn instantiate(&self) -> Result<ExecutableGraph> {
        let graph = self.raw.lock();
        // SAFETY: the graph is live and locked, and the output is a handle.
        let raw = self.context.with(|api| unsafe {
            output(|raw| api.cuGraphInstantiateWithFlags(raw, graph.0, 0))
        })?;
        Ok(ExecutableGraph { context: self.context.clone(), raw: Handle(raw) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let graph = self.raw.get_mut().0;
        // SAFETY: the capture gave us the graph, and we destroy it only here.
        self.context.clean_up(|api| unsafe { api.cuGraphDestroy(graph) });
    }
}

/// A graph that can be launched. Dropping it does not wait for its launches, which still finish.
#[derive(Debug)]
pub struct ExecutableGraph {
    context: Context,
    raw: Handle<CUgraphExec>,
}

impl ExecutableGraph {
    /// Enqueues one replay. It runs after this executable's earlier replays, on whatever stream.
    ///
    /// # Safety
    /// All that the captured calls needed holds again, until the stream has passed this. No other
    /// thread is launching it.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        self.context.check_alive()?;
        // SAFETY: both handles are live, and the caller vouches for the work.
        stream.context().with(|api| unsafe { api.cuGraphLaunch(self.raw.0, stream.raw()) })
    }
}

impl Drop for ExecutableGraph {
    fn drop(&mut self) {
        // SAFETY: we made the executable, and destroy it only here.
        self.context.clean_up(|api| unsafe { api.cuGraphExecDestroy(self.raw.0) });
    }
}

/// Puts the thread's former capture mode back when dropped.
#[must_use]
pub struct Relaxed<'a> {
    api: &'a Api,
    former: CUstreamCaptureMode,
    _this_thread: PhantomData<*const ()>,
}

impl Driver {
    /// Keeps the calling thread's allocations, frees, queries and waits from spoiling a capture on
    /// another stream, until the guard is dropped. It is for calls to other CUDA libraries: those of
    /// this crate see to that themselves.
    pub fn beside_captures(self) -> Option<Relaxed<'static>> {
        self.0.beside_captures()
    }
}

impl Api {
    #[inline]
    pub(crate) fn beside_captures(&self) -> Option<Relaxed<'_>> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the driver swaps one valid mode for another.
        unsafe { self.cuThreadExchangeStreamCaptureMode(&mut mode) }.ok()?;
        Some(Relaxed { api: self, former: mode, _this_thread: PhantomData })
    }
}

impl Drop for Relaxed<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: as in `beside_captures`.
        log_cleanup(unsafe { self.api.cuThreadExchangeStreamCaptureMode(&mut self.former) });
    }
}
