//! A file that is registered with cuFile, and the synchronous calls.

use std::{os::fd::AsRawFd, sync::Arc};

use ferrolane_cuda::Driver;
use ferrolane_uct::{
    Direction, EnqueuedTransfer, FileIo, FileMode, FileStreams, FileTransfer, Memory, MemoryType,
    OpenFile, Reason, Refusal, Result, Span, Stream,
};
use nix::errno::Errno;
use parking_lot::Mutex;

use super::{
    api::{Descriptor, DescriptorHandle, HANDLE_TYPE_OPAQUE_FD, Handle},
    session::Session,
    status::{self, device_error},
};
use crate::span::{finish, joined, rest, within};

const BLOCK: usize = 4096;

pub(super) struct CufileFile {
    handle: Handle,
    mode: FileMode,
    on_streams: bool,
    /// With `O_DIRECT`, cuFile rewrites the whole block around a partial one.
    partial_writes: Option<Mutex<()>>,
    session: Arc<Session>,
    /// The descriptor stays open for as long as cuFile knows it.
    _file: Arc<OpenFile>,
}

/// A transfer as cuFile's calls take it.
pub(super) struct Job<'a> {
    pub session: &'a Session,
    pub file: Handle,
    pub direction: Direction,
    address: usize,
    pub registered_base: Option<usize>,
    pub spans: Vec<Span>,
}

impl CufileFile {
    pub(super) fn register(
        session: &Arc<Session>,
        file: &Arc<OpenFile>,
        mode: FileMode,
        on_streams: bool,
    ) -> Result<Self, Refusal> {
        let fd = file.direct.as_ref().unwrap_or(&file.cached).as_raw_fd();
        let handle = DescriptorHandle { fd, unused: 0 };
        let mut descriptor = Descriptor { kind: HANDLE_TYPE_OPAQUE_FD, handle, fs_ops: 0 };
        let (mut handle, _relaxed) = (0, session.driver.beside_captures());
        // SAFETY: the driver is open, both pointers are valid, and the result keeps the file open.
        unsafe { (session.api.calls.handle_register)(&mut handle, &mut descriptor) }
            .check("cuFileHandleRegister")
            .map_err(|error| Refusal::new(Reason::FileRefused, error.to_string()))?;
        let partial_writes = file.direct.as_ref().map(|_| Mutex::default());
        Ok(Self {
            handle,
            mode,
            on_streams,
            partial_writes,
            session: session.clone(),
            _file: file.clone(),
        })
    }

    fn job(&self, &FileTransfer { direction, memory, spans, .. }: &FileTransfer<'_>) -> Job<'_> {
        Job {
            session: &self.session,
            file: self.handle,
            direction,
            address: memory.address,
            registered_base: self.session.registered_base(memory),
            spans: joined(spans).collect(),
        }
    }
}

impl FileIo for CufileFile {
    fn mode(&self) -> &FileMode {
        &self.mode
    }

    fn mode_for(&self, memory: MemoryType) -> FileMode {
        if memory == MemoryType::Cuda {
            return self.mode.clone();
        }
        let obstacle = Some("only cuda memory has a direct path");
        super::mode::describe(&self.session, obstacle, self.on_streams && !memory.is_host())
    }

    unsafe fn transfer(&self, transfer: &FileTransfer<'_>) -> Result<()> {
        let (job, _relaxed) = (self.job(transfer), self.session.driver.beside_captures());
        let is_partial = job.direction == Direction::Put
            && job.spans.iter().any(|span| !(span.remote | span.len).is_multiple_of(BLOCK));
        let alone = self.partial_writes.as_ref().filter(|_| is_partial).map(Mutex::lock);
        // SAFETY: the caller vouches for the memory and the spans.
        unsafe {
            // Batches and streams belong to a context, which host memory does not have.
            if transfer.memory.memory_type.is_host() {
                return job.run_synchronously();
            }
            let (_, context) = self.session.locate(transfer.memory)?;
            let _entered = context.enter().map_err(device_error)?;
            // With stream calls in use, this is also the turn of a registered allocation.
            let mut stream = self.on_streams.then(|| self.session.stream_for(job.registered_base));
            match &mut stream {
                _ if alone.is_some() => job.run_synchronously(),
                // The first stream call loads a kernel.
                Some(stream) if !transfer.holds_stream => job.run_on_own_stream(stream, &context),
                _ if job.spans.len() == 1 => job.run_synchronously(),
                _ => job.run_as_batch(&context),
            }
        }
    }

    /// A stream call can block its caller, so it is made only on request. The program's streams
    /// cannot be made to take turns at a registered allocation.
    fn streams(&self, memory: &Memory) -> Option<&dyn FileStreams> {
        (self.on_streams && self.session.registered_base(memory).is_none()).then_some(self)
    }
}

impl FileStreams for CufileFile {
    unsafe fn enqueue(
        &self,
        transfer: &FileTransfer<'_>,
        stream: Stream,
    ) -> Result<Arc<dyn EnqueuedTransfer>> {
        let (job, _relaxed) = (self.job(transfer), self.session.driver.beside_captures());
        // SAFETY: our caller makes the same promises.
        unsafe {
            let (_, context) = self.session.locate(transfer.memory)?;
            let _entered = context.enter().map_err(device_error)?;
            Ok(Arc::new(job.enqueue(&job.spans, stream.as_raw())?))
        }
    }
}

impl Drop for CufileFile {
    fn drop(&mut self) {
        if !Driver::is_forked() {
            let _relaxed = self.session.driver.beside_captures();
            // SAFETY: we registered it, and each transfer has held a reference to this.
            unsafe { (self.session.api.calls.handle_deregister)(self.handle) };
        }
    }
}

impl Job<'_> {
    /// A span's first byte as a base and an offset. cuFile knows a registered buffer by its base,
    /// and its stream calls fail for any other buffer unless the offset is 0.
    pub(super) fn place(&self, span: Span) -> (usize, i64) {
        let address = self.address + span.local;
        let base = self.registered_base.unwrap_or(address);
        (base, (address - base) as i64)
    }

    /// # Safety
    /// The spans lie in valid memory, whose context is current.
    pub(super) unsafe fn run_synchronously(&self) -> Result<()> {
        // SAFETY: our caller makes the same promises.
        self.spans.iter().try_for_each(|&span| unsafe { self.finish(span) })
    }

    /// Deals with the result of a batch's entry or of a stream call. A short count does not say
    /// what stopped it, so the synchronous call finishes the span or finds that out.
    ///
    /// # Safety
    /// As for [`Self::run_synchronously`].
    pub(super) unsafe fn conclude(&self, call: &str, span: Span, result: isize) -> Result<()> {
        let done = status::count(call, self.direction, result, None);
        let done = done.map_err(|error| within(span, error))?;
        // SAFETY: our caller makes the same promises.
        unsafe { self.finish(rest(span, done.min(span.len))) }
    }

    /// # Safety
    /// As for [`Self::run_synchronously`].
    unsafe fn finish(&self, span: Span) -> Result<()> {
        let calls = &self.session.api.calls;
        let (call, name) = match self.direction {
            Direction::Get => (calls.read, "cuFileRead"),
            Direction::Put => (calls.write, "cuFileWrite"),
        };
        finish(self.direction, span, |left| {
            let (base, offset) = self.place(left);
            Errno::clear();
            // SAFETY: the file is registered, and the caller vouches for the range.
            let result = unsafe { call(self.file, base, left.len, left.remote as i64, offset) };
            status::count(name, self.direction, result, Some(Errno::last()))
        })
    }
}
