//! Watching the calls that the program makes to a device's driver. Nothing may depend on it.

use std::{ops::Range, sync::Arc, time::Instant};

use crate::Stream;

/// Tells which of the program's work it has not waited for. It watches until it is dropped.
pub trait CallHook: Send + Sync {
    /// The present place in the calling thread's work.
    fn mark(&self) -> WorkMark;

    /// The streams on which the marked thread has left work since, oldest first. What later work
    /// on the stream `joined` would wait for is left out.
    fn pending(&self, since: WorkMark, joined: Option<Stream>) -> Vec<PendingWork>;
}

/// A place in one thread's work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WorkMark {
    /// The hook's name for the thread.
    pub thread: u64,
    /// It grows with the thread's work. 0 is before any.
    pub number: u64,
}

/// A stream with work that the program has not waited for.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct PendingWork {
    /// The driver's handle of the stream.
    pub stream: usize,
    /// The stream as messages name it.
    pub stream_name: String,
    /// The driver call that enqueued the last of the work.
    pub call: &'static str,
}

impl PendingWork {
    /// One from its parts.
    pub fn new(stream: usize, stream_name: String, call: &'static str) -> Self {
        Self { stream, stream_name, call }
    }
}

impl std::fmt::Display for PendingWork {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on {}", self.call, self.stream_name)
    }
}

/// What a hook tells of its own accord.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum HookNotice {
    /// The program has freed, unpinned or unmapped each allocation that overlaps `range`.
    Freed {
        /// The driver call.
        call: &'static str,
        /// At least one byte of each.
        range: Range<usize>,
        /// What was allocated after this may have the same addresses, and is not meant.
        began: Instant,
    },
    /// Any allocation may be gone.
    /// [`DeviceAccess::allocation`](crate::DeviceAccess::allocation) tells which.
    MayHaveFreed {
        /// The driver call.
        call: &'static str,
    },
    /// It sees no more calls.
    Stopped,
}

/// It is called inside the program's driver call, and neither blocks nor calls the driver.
pub type HookListener = Arc<dyn Fn(HookNotice) + Send + Sync>;
