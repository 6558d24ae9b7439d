//! A connection, and the messages that are sent on it.

use ferrolane::Slice;
use pyo3::{prelude::*, pybacked::PyBackedBytes};

use crate::{
    buffer::Memory,
    error::{Result, report},
    interpreter::{Detached, interruptible},
    names::Key,
    region::RemoteRegion,
    request::Request,
    stream::{Order, Stream, in_order},
    worker::delivering,
};

/// A connection to another worker.
///
/// It closes, after the work that was started on it, when it is dropped or its `with` block ends.
#[pyclass(frozen, module = "ferrolane")]
pub(crate) struct Endpoint {
    pub inner: Detached<ferrolane::Endpoint>,
    pub context: ferrolane::Context,
}

impl Endpoint {
    pub(crate) fn new(context: &ferrolane::Context, endpoint: ferrolane::Endpoint) -> Self {
        Self { inner: endpoint.into(), context: context.clone() }
    }
}

#[pymethods]
impl Endpoint {
    /// The id of the worker at the other end.
    #[getter]
    fn peer(&self) -> String {
        self.inner.peer().to_string()
    }

    /// Raises the reason why it takes no new operations, if there is one.
    fn check(&self) -> Result<()> {
        Ok(self.inner.status()?)
    }

    /// Ends when the connection does: well if it was closed, and with the cause if it failed.
    fn closed(&self) -> Request {
        Request::new(self.inner.closed())
    }

    /// Closes the connection, and ends when both sides have finished their work.
    fn close(&self) -> Request {
        Request::new(self.inner.clone().close())
    }

    /// Asks the peer for the region that has this key. It blocks for one round trip.
    fn import_key(&self, py: Python<'_>, key: &Bound<'_, PyAny>) -> Result<RemoteRegion> {
        let (endpoint, key) = (self.inner.clone(), Key::of(key)?);
        let region = interruptible(py, move || endpoint.import(&key))?;
        Ok(RemoteRegion { inner: region.into(), context: self.context.clone() })
    }

    /// Sends a tagged message. It ends when the array may be changed again, or with `sync` when a
    /// receive has matched it. Any send may last until the peer receives it, so post your own
    /// receive before you wait.
    ///
    /// The messages of one endpoint match in the order of their sending, whatever their sizes.
    /// `stream` is as for `put`.
    #[pyo3(signature = (tag, array, *, sync = false, stream = None))]
    fn send(
        &self,
        tag: u64,
        array: &Bound<'_, PyAny>,
        sync: bool,
        stream: Option<Stream>,
    ) -> Result<Request> {
        let (py, memory) = (array.py(), Memory::of(&self.context, array)?);
        let request = in_order!(py, memory.order(py, stream)?, memory.len(), *self.inner, |via| {
            if sync { via.send_sync(tag, memory.slice()) } else { via.send(tag, memory.slice()) }
        });
        Ok(Request::holding(request?, memory))
    }

    /// Sends an active message, with a header of at most `MAX_HEADER` bytes that is copied at once.
    /// It ends as a `send` does.
    #[pyo3(signature = (id, header, array = None, *, stream = None))]
    fn am_send(
        &self,
        py: Python<'_>,
        id: u16,
        header: PyBackedBytes,
        array: Option<&Bound<'_, PyAny>>,
        stream: Option<Stream>,
    ) -> Result<Request> {
        let memory = array.map(|array| Memory::of(&self.context, array)).transpose()?;
        let order = match &memory {
            Some(memory) => memory.order(py, stream)?,
            None => Order::new(py, stream, &[])?,
        };
        let (data, len) = memory.as_ref().map_or((Slice::EMPTY, 0), |it| (it.slice(), it.len()));
        let request = in_order!(py, order, len, *self.inner, |via| via.am_send(id, &header, data));
        Ok(Request::holding(request?, memory))
    }

    /// Sends a notification of at most `MAX_HEADER` bytes now, whatever else is in flight.
    fn notify(&self, message: PyBackedBytes) -> Result<Request> {
        Ok(Request::new(self.inner.notify(&message)?))
    }

    /// `Worker.notification`, of this endpoint's peer alone. It fails if that peer dies or leaves
    /// first.
    fn notification(&self) -> Request {
        delivering(&self.context, self.inner.notification())
    }

    /// The path of each operation at each size between these memory types, and why not the others.
    ///
    /// It speaks of memory from `Context.alloc`. `RemoteRegion.explain` speaks of real arrays.
    #[pyo3(signature = (local = "host", remote = None))]
    fn explain<'py>(
        &self,
        py: Python<'py>,
        local: &str,
        remote: Option<&str>,
    ) -> Result<Bound<'py, PyAny>> {
        let (endpoint, remote, local) =
            (self.inner.clone(), remote.unwrap_or(local).parse()?, local.parse()?);
        report(py, &interruptible(py, move || endpoint.explain(local, remote))?)
    }

    /// What has carried the operations that were started on it, and how many fell back or failed.
    fn counters<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        report(py, &self.inner.counters())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close();
    }

    fn __repr__(&self) -> String {
        format!("{:?}", *self.inner)
    }
}
