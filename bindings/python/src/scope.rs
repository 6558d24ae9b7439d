//! The call hook's check of a stretch of code.

use ferrolane::PendingWork;
use parking_lot::Mutex;
use pyo3::{prelude::*, sync::PyOnceLock};

use crate::{
    context::Context,
    error::{Error, Result, report},
    stream::Stream,
};

/// A `with` block that should leave no GPU work pending, from `Context.work_scope`.
#[pyclass(frozen, module = "ferrolane")]
pub(crate) struct WorkScope {
    /// `None` after the block.
    open: Mutex<Option<ferrolane::WorkScope>>,
    successor: Option<Stream>,
    pending: PyOnceLock<Vec<PendingWork>>,
    /// Whether the setting `cuda_hook` has turned the hook on. If not, nothing is reported.
    #[pyo3(get)]
    watched: bool,
}

#[pymethods]
impl Context {
    /// Begins a scope. At the end of its `with` block it warns, by this name, of the GPU work that
    /// this thread has enqueued since and nobody has waited for. It never waits itself.
    ///
    /// Give `stream` if what follows goes on with that stream, whose work is then in order.
    #[pyo3(signature = (name, *, stream = None))]
    fn work_scope(&self, py: Python<'_>, name: &str, stream: Option<Stream>) -> WorkScope {
        let scope = py.detach(|| self.0.work_scope(name));
        WorkScope {
            watched: scope.is_watched(),
            open: Mutex::new(Some(scope)),
            successor: stream,
            pending: PyOnceLock::new(),
        }
    }
}

#[pymethods]
impl WorkScope {
    /// After the block: each stream on which it left work, and the last call on that stream.
    #[getter]
    fn pending<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let pending = self.pending.get(py);
        report(py, pending.ok_or_else(|| Error::invalid("the scope's block has not ended"))?)
    }

    fn __enter__(this: Bound<'_, Self>) -> Result<Bound<'_, Self>> {
        if this.get().open.lock().is_none() {
            return Err(Error::invalid("the scope's block has ended; make another scope"));
        }
        Ok(this)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) {
        let Some(scope) = self.open.lock().take() else { return };
        let pending = py.detach(|| match self.successor {
            Some(stream) => scope.finish_on(stream.on_any_gpu()),
            None => scope.finish(),
        });
        // Only the thread that has taken the scope gets here.
        let _ = self.pending.set(py, pending);
    }
}
