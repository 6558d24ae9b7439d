//! The interpreter's exit.

use std::{
    cell::UnsafeCell,
    ffi::{c_int, c_void},
    ptr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use pyo3::{ffi, prelude::*};

use crate::{
    dispatcher::Dispatcher,
    interpreter::{is_python_thread, raise_in_main_thread},
    nixl,
};

/// How long the exit waits for a handler that is running.
const HANDLER_TIMEOUT: Duration = Duration::from_secs(2);

/// `atexit` drops its functions when it has called them all. So this acts after the program's own,
/// which may still need handlers, and before the interpreter stops other threads and frees arrays.
#[pyclass(frozen)]
#[derive(Default)]
struct AtExit {
    /// `multiprocessing` drops them uncalled in a forked child.
    is_exiting: AtomicBool,
}

#[pymethods]
impl AtExit {
    fn __call__(&self) {
        self.is_exiting.store(true, Relaxed);
    }
}

impl Drop for AtExit {
    fn drop(&mut self) {
        if *self.is_exiting.get_mut() {
            Python::attach(|py| {
                let agents = nixl::finish_agents(py);
                prepare_exit(py);
                let calls = finish_calls(py);
                agents.and(calls).unwrap_or_else(|error| error.write_unraisable(py, None));
            });
        }
    }
}

/// Waits until the peers have every message whose send has succeeded, and files their writes.
///
/// A normal exit does this by itself. Call it before `os._exit` or `os.exec*`.
#[pyfunction]
pub(crate) fn prepare_exit(py: Python<'_>) {
    py.detach(ferrolane_groups::announce_exit);
    py.detach(ferrolane::prepare_exit);
}

/// Has a child of `multiprocessing` prepare its exit.
pub(crate) fn watch_child_process(py: Python<'_>) -> PyResult<()> {
    if let Ok(module) = py.import("sys")?.getattr("modules")?.get_item("multiprocessing")
        && !module.call_method0("parent_process")?.is_none()
    {
        py.import("ferrolane._children")?;
    }
    Ok(())
}

/// A destructor cannot raise, so what a signal's handler raises comes right after it.
fn wait_interruptibly(wait: &mut (dyn FnMut() + Send)) -> bool {
    let attached = |py: Python<'_>| {
        let unwinding = PyErr::take(py);
        py.detach(&mut *wait);
        let is_interrupted = py.check_signals().map_err(|it| raise_in_main_thread(py, it)).is_err();
        unwinding.into_iter().for_each(|error| error.restore(py));
        is_interrupted
    };
    let is_interrupted = is_python_thread().then(|| Python::try_attach(attached)).flatten();
    is_interrupted.unwrap_or_else(|| {
        wait();
        false
    })
}

pub(crate) fn register(py: Python<'_>) -> PyResult<()> {
    ferrolane::set_wait_hook(wait_interruptibly);
    py.import("atexit")?.call_method1("register", (AtExit::default(),)).map(drop)
}

/// A handler that was stopped half-way would lose its message, and might hold the lock of `stdout`.
fn finish_calls(py: Python<'_>) -> PyResult<()> {
    let (Some(dispatcher), started) = (Dispatcher::of_this_process(), Instant::now()) else {
        return Ok(());
    };
    while !dispatcher.stop() {
        if started.elapsed() > HANDLER_TIMEOUT {
            tracing::warn!("the interpreter exits while a handler is still running");
            break;
        }
        py.detach(|| thread::sleep(Duration::from_millis(1)));
        py.check_signals()?;
    }
    Ok(())
}

/// Room for a `struct _pthread_cleanup_buffer`.
type CleanupBuffer = [usize; 4];

// What `pthread_cleanup_push` and `pthread_cleanup_pop` stand for in the Linux Standard Base.
unsafe extern "C" {
    fn _pthread_cleanup_push(
        buffer: *mut CleanupBuffer,
        routine: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut CleanupBuffer, execute: c_int);
}

/// glibc runs a routine whose buffer is not on the stack before it unwinds any frame.
struct Cleanup(Box<UnsafeCell<CleanupBuffer>>);

impl Cleanup {
    fn push() -> Self {
        extern "C" fn sleep_if_finalizing(_: *mut c_void) {
            // SAFETY: any thread may call this at any time.
            if unsafe { ffi::Py_IsInitialized() } == 0 {
                loop {
                    nix::unistd::pause();
                }
            }
        }
        let cleanup = Self(Box::default());
        // SAFETY: the buffer stays in place until this thread pops it.
        unsafe { _pthread_cleanup_push(cleanup.0.get(), sleep_if_finalizing, ptr::null_mut()) };
        cleanup
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        // SAFETY: this thread has pushed it, and is ending.
        unsafe { _pthread_cleanup_pop(self.0.get(), 0) };
    }
}

/// Comes before Python code runs beneath our frames. It holds for the rest of the thread's life.
///
/// A thread that asks a finalizing interpreter for the GIL is ended by `pthread_exit`, whose
/// unwinding aborts the process at a frame of Rust. This one sleeps instead, as in Python 3.14.
#[inline]
pub(crate) fn survive_finalization() {
    thread_local!(static CLEANUP: Cleanup = Cleanup::push());
    // It fails only while the thread ends.
    let _ = CLEANUP.try_with(|_| ());
}
