//! The rules for the GIL.
//!
//! A call that may block releases it. The library's service and chores threads never wait for it:
//! they leave what needs Python to a courier thread, so a busy interpreter cannot hold up a peer.

use std::{
    mem::ManuallyDrop,
    ops::Deref,
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
    time::Duration,
};

use crossbeam_channel::{RecvTimeoutError, Sender};
use ferrolane::ErrorKind;
use pyo3::{ffi, prelude::*};

use crate::error::{Error, Result};

/// How long Ctrl-C may go unanswered.
pub(crate) const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// A copy of this size takes a few microseconds. Getting the GIL back can take milliseconds.
const WORTH_RELEASING: usize = 64 << 10;

/// Starts an operation that may copy `bytes` before it returns.
#[inline]
pub(crate) fn post<T: Send>(py: Python<'_>, bytes: usize, start: impl FnOnce() -> T + Send) -> T {
    if bytes < WORTH_RELEASING { start() } else { py.detach(start) }
}

/// Runs a call that waits for a peer. After Ctrl-C it goes on alone, and its result is dropped.
pub(crate) fn interruptible<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> ferrolane::Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, result) = crossbeam_channel::bounded(1);
    spawn("fl-call", move || drop(sender.send(call())))?;
    loop {
        match py.detach(|| result.recv_timeout(SIGNAL_CHECK)) {
            Ok(result) => return Ok(result?),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::new(ErrorKind::Io, "the call's thread has panicked"));
            }
        }
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let spawned = ferrolane::uct::start_thread(name, work);
    Ok(spawned.map(drop).map_err(|cause| ferrolane::Error::os("start a thread", cause))?)
}

/// A handle whose destructor may block, as freeing GPU memory or closing a worker does. It is
/// dropped without the GIL.
pub(crate) struct Detached<T: Send>(ManuallyDrop<T>);

impl<T: Send> From<T> for Detached<T> {
    fn from(handle: T) -> Self {
        Self(ManuallyDrop::new(handle))
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        // SAFETY: nothing uses the field after this.
        let handle = unsafe { ManuallyDrop::take(&mut self.0) };
        if is_python_thread() {
            Python::try_attach(|py| py.detach(|| drop(handle)));
        }
    }
}

/// References to Python objects that any thread may drop, without waiting for the GIL.
#[derive(Default)]
pub(crate) struct Owner(Vec<Py<PyAny>>);

impl Owner {
    pub(crate) fn new(object: Bound<'_, PyAny>) -> Self {
        Self(vec![object.unbind()])
    }
}

impl FromIterator<Self> for Owner {
    fn from_iter<I: IntoIterator<Item = Self>>(owners: I) -> Self {
        Self(owners.into_iter().flat_map(|mut owner| std::mem::take(&mut owner.0)).collect())
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // A Python thread that has released the GIL lets go of it when it has the GIL again.
        if !is_python_thread() {
            let objects = std::mem::take(&mut self.0);
            with_gil_soon(move |_| drop(objects));
        }
    }
}

fn is_python_thread() -> bool {
    // SAFETY: this reads a thread-local, and needs neither the GIL nor a live interpreter.
    !unsafe { ffi::PyGILState_GetThisThreadState() }.is_null()
}

type Errand = Box<dyn FnOnce(Python<'_>) + Send>;

struct Courier {
    process: u32,
    errands: Sender<Errand>,
}

/// Leaked, and behind no lock, so that a forked child can always start its own.
static COURIER: AtomicPtr<Courier> = AtomicPtr::new(ptr::null_mut());

fn courier() -> Option<&'static Courier> {
    // SAFETY: it is null or leaked.
    unsafe { COURIER.load(Ordering::Acquire).as_ref() }
}

/// Must come before the library starts a thread.
pub(crate) fn start_courier(_: Python<'_>) -> Result<()> {
    let process = std::process::id();
    if courier().is_none_or(|courier| courier.process != process) {
        let (errands, queue) = crossbeam_channel::unbounded::<Errand>();
        spawn("fl-python", move || {
            for first in &queue {
                let due = [first].into_iter().chain(queue.try_iter());
                Python::try_attach(|py| due.for_each(|errand| errand(py)));
            }
        })?;
        COURIER.store(Box::into_raw(Box::new(Courier { process, errands })), Ordering::Release);
    }
    Ok(())
}

/// Runs `errand` now on a thread of Python's, and else on the courier. It is dropped if the
/// interpreter has gone.
pub(crate) fn with_gil_soon(errand: impl FnOnce(Python<'_>) + Send + 'static) {
    if is_python_thread() {
        Python::try_attach(errand);
    } else if let Some(courier) = courier() {
        // The courier's thread never ends.
        let _ = courier.errands.send(Box::new(errand));
    }
}
