//! Ways to move bytes between files and memory.
//!
//! These traits stand apart from [`Transport`](crate::Transport), since a file has no peer. Every
//! call may block: the layer above makes them outside its lock, from many threads at once, and
//! stages the memory types that a backend does not access.

use std::{fs::File, sync::Arc};

use crate::{
    Attachment, Direction, Environment, Memory, MemoryTypes, Refusal, Result, Setting, Span, Stream,
};

/// A way to read and write files.
///
/// # Safety
/// Every object that comes from it keeps the contract of its trait. In particular it accesses the
/// memory types that it says, and a transfer touches only its spans, and none once it has ended.
/// Others may be using those, so it makes no reference to them. If it wraps another backend, all
/// this still holds with what it changes.
///
/// ```compile_fail,E0200
/// # use ferrolane_uct::{Environment, FileBackend, FileDomain, Result};
/// struct Wild(fn() -> Box<dyn FileDomain>);
///
/// impl FileBackend for Wild {
///     fn name(&self) -> &str {
///         "wild"
///     }
///
///     fn open(&self, _: &Environment, _: bool) -> Result<Box<dyn FileDomain>> {
///         Ok(self.0())
///     }
/// }
/// ```
pub unsafe trait FileBackend: Send + Sync {
    /// Its name in `FERROLANE_FILE_BACKEND`: lower-case letters, digits and `_`.
    fn name(&self) -> &str;

    /// The settings that it reads.
    fn settings(&self) -> &[Setting] {
        &[]
    }

    /// Checks its settings, and loads nothing. With `named`, the user has asked for this backend
    /// alone, so it takes what it would otherwise leave to a faster one.
    fn open(&self, environment: &Environment, named: bool) -> Result<Box<dyn FileDomain>>;
}

/// A file backend's presence in one context.
pub trait FileDomain: Send + Sync {
    /// The memory types that it reads and writes by itself.
    fn access(&self) -> MemoryTypes;

    /// Says why it will take no file here, if that shows without one. It wakes no device.
    fn probe(&self) -> Result<(), Refusal> {
        Ok(())
    }

    /// Takes a file on, or says why not. It is asked at most once for each file.
    fn attach(&self, file: &Arc<OpenFile>) -> Result<Arc<dyn FileIo>, Refusal>;

    /// Is shown each new buffer of device memory, and may register it. An error fails the buffer.
    ///
    /// # Safety
    /// `memory` outlives the attachment.
    unsafe fn register(&self, memory: &Memory) -> Result<Option<Attachment>> {
        let _ = memory;
        Ok(None)
    }
}

/// The descriptors of one regular file or block device.
#[derive(Debug)]
#[non_exhaustive]
pub struct OpenFile {
    /// It goes through the page cache.
    pub cached: File,
    /// The same file with `O_DIRECT`, if the user has asked for that.
    pub direct: Option<File>,
}

impl OpenFile {
    /// A file from its descriptors.
    pub fn new(cached: File, direct: Option<File>) -> Self {
        Self { cached, direct }
    }
}

/// How a backend treats one file.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileMode {
    /// The label of explanations and benchmark results.
    pub name: &'static str,
    /// The same in words, with the cause.
    pub description: String,
    /// The most bytes for one [`FileIo::transfer`]. More are shared out among threads.
    pub max_bytes: usize,
    /// Likewise, the most spans.
    pub max_spans: usize,
}

impl FileMode {
    /// A mode from its parts.
    pub fn new(
        name: &'static str,
        description: impl Into<String>,
        (max_bytes, max_spans): (usize, usize),
    ) -> Self {
        Self { name, description: description.into(), max_bytes, max_spans }
    }
}

/// A read or a write.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct FileTransfer<'a> {
    /// [`Direction::Put`] writes the file, and [`Direction::Get`] reads it.
    pub direction: Direction,
    /// A whole buffer.
    pub memory: &'a Memory,
    /// Their remote offsets are the file's. None is empty, or ends past `i64::MAX`.
    pub spans: &'a [Span],
    /// A stream may be waiting for its end, so it must do nothing that waits for the device's other
    /// work, such as loading a kernel.
    pub holds_stream: bool,
}

impl<'a> FileTransfer<'a> {
    /// A transfer from its parts.
    pub fn new(
        direction: Direction,
        memory: &'a Memory,
        spans: &'a [Span],
        holds_stream: bool,
    ) -> Self {
        Self { direction, memory, spans, holds_stream }
    }
}

/// A backend's hold on one file.
pub trait FileIo: Send + Sync {
    /// How it treats this file.
    fn mode(&self) -> &FileMode;

    /// The same for one type of memory, to explain it.
    fn mode_for(&self, _memory: crate::MemoryType) -> FileMode {
        self.mode().clone()
    }

    /// Moves every byte and returns, or fails with an error that names the span.
    ///
    /// # Safety
    /// The backend accesses the memory's type, the spans keep to the mode's limits and lie inside
    /// the memory, and that stays valid during the call.
    unsafe fn transfer(&self, transfer: &FileTransfer<'_>) -> Result<()>;

    /// Transfers of this memory that a stream makes. Without them the stream is held during an
    /// ordinary one.
    fn streams(&self, memory: &Memory) -> Option<&dyn FileStreams> {
        let _ = memory;
        None
    }
}

/// Puts a file's transfers on the program's streams.
pub trait FileStreams {
    /// Enqueues a transfer of any size, without waiting. After an error nothing was enqueued.
    ///
    /// # Safety
    /// The spans lie inside memory of the stream's device, and the stream is not capturing. The
    /// memory, this file and the result are kept until the stream has passed the transfer.
    unsafe fn enqueue(
        &self,
        transfer: &FileTransfer<'_>,
        stream: Stream,
    ) -> Result<Arc<dyn EnqueuedTransfer>>;
}

/// A transfer that is on a stream.
pub trait EnqueuedTransfer: Send + Sync {
    /// Whether every byte was moved. Unlike the other calls this one must not block.
    ///
    /// # Safety
    /// The stream has passed it.
    unsafe fn result(&self) -> Result<()>;
}
