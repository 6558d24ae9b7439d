//! The object that connects, exposes and receives.

use std::{sync::Arc, time::Instant};

use ferrolane::{Access, ErrorKind, Match};
use pyo3::{exceptions::PyTypeError, prelude::*};

use crate::{
    buffer::Memory,
    device::DeviceHandle,
    dispatcher::Dispatcher,
    endpoint::Endpoint,
    error::{Error, Result, report},
    hold::Hold,
    interpreter::{Detached, SIGNAL_CHECK, check_signals, interruptible},
    logging::report_unraisable,
    message::{Delivery, Message, Received, receiving},
    names::Address,
    region::{Region, RemoteRegion},
    request::{Request, duration},
    signal::Signal,
    stream::{Stream, in_order},
};

/// Connects to peers, exposes memory to them, and receives their messages.
///
/// Its operations advance while a thread waits or polls, and otherwise in the background, with no
/// need of the GIL. It lives until its last endpoint, region and request are gone.
#[pyclass(frozen, module = "ferrolane")]
pub(crate) struct Worker {
    pub inner: Detached<ferrolane::Worker>,
    pub context: ferrolane::Context,
}

/// Which tagged messages the arguments of a receive name.
pub(crate) fn matching(
    tag: Option<u64>,
    mask: Option<u64>,
    source: Option<&Endpoint>,
) -> Match<'_> {
    let which = tag.map_or(Match::any(), |tag| Match::masked(tag, mask.unwrap_or(u64::MAX)));
    source.map_or(which, |source| which.source(&source.inner))
}

/// `held` lives until the connection has come.
fn accepting(
    context: &ferrolane::Context,
    accept: ferrolane::Request<ferrolane::Endpoint>,
    held: impl Send + 'static,
) -> Request {
    let context = context.clone();
    Request::map(accept, move |endpoint| {
        let _ = &held;
        Endpoint::new(&context, endpoint)
    })
}

pub(crate) fn delivering(
    context: &ferrolane::Context,
    next: ferrolane::Request<ferrolane::Message>,
) -> Request {
    let context = context.clone();
    Request::map(Delivery::new(next), move |message| Message::new(&context, message))
}

#[pymethods]
impl Worker {
    /// What its peers know it by.
    #[getter]
    fn id(&self) -> String {
        self.inner.id().to_string()
    }

    /// How to reach it: from this host, and from others if the setting `net_devices` is given.
    #[getter]
    fn address(&self) -> Address {
        Address(self.inner.address())
    }

    /// Connects to the worker with this address, which need not do anything about it.
    fn connect(&self, py: Python<'_>, address: &Bound<'_, PyAny>) -> Result<Endpoint> {
        let (worker, address) = (self.inner.clone(), Address::of(address)?);
        Ok(Endpoint::new(&self.context, interruptible(py, move || worker.connect(&address))?))
    }

    /// The next connection that a peer has made to `address`. Those that nobody accepts are served
    /// all the same.
    fn accept(&self) -> Request {
        accepting(&self.context, self.inner.accept(), ())
    }

    /// Listens at `HOST:PORT` or `unix:PATH` for peers that prove the setting `token`.
    ///
    /// Outside loopback a token is required, unless `allow_unauthenticated` is set. TCP payloads
    /// are not encrypted.
    fn listen(&self, py: Python<'_>, address: String) -> Result<Listener> {
        let worker = self.inner.clone();
        let listener = interruptible(py, move || worker.listen(&address))?;
        Ok(Listener { inner: Arc::new(listener.into()), context: self.context.clone() })
    }

    /// Connects to a listener. The data then takes the best transport, not this socket.
    ///
    /// While nobody answers, it tries again for `within` seconds.
    #[pyo3(signature = (address, *, within = 0.0))]
    fn dial(&self, py: Python<'_>, address: &str, within: f64) -> Result<Endpoint> {
        let (timeout, started) = (duration(Some(within))?, Instant::now());
        loop {
            // In short attempts, so that Ctrl-C leaves no thread behind that goes on trying.
            let attempt = timeout.saturating_sub(started.elapsed()).min(SIGNAL_CHECK);
            let (worker, address) = (self.inner.clone(), address.to_owned());
            match interruptible(py, move || worker.dial_within(&address, attempt)) {
                Err(Error::Ours(error))
                    if error.kind() == ErrorKind::Unreachable && started.elapsed() < timeout =>
                {
                    check_signals(py)?;
                }
                dialled => return Ok(Endpoint::new(&self.context, dialled?)),
            }
        }
    }

    /// Lets the peers that are given the region's key get, and unless `readonly` put, this memory.
    ///
    /// A peer on this host may map it, and can then see the whole allocation that it is part of.
    #[pyo3(signature = (array, *, readonly = false))]
    fn expose(&self, array: &Bound<'_, PyAny>, readonly: bool) -> Result<Region> {
        let memory = Memory::of(&self.context, array)?;
        let access = access(&memory, readonly)?;
        memory.wait_until_ready(array.py())?;
        Ok(Region::new(self.inner.expose(memory.slice(), access)?))
    }

    /// Polls the transports once, and says whether anything happened. Handlers that this makes due
    /// run on their own thread.
    fn progress(&self, py: Python<'_>) -> bool {
        // Here Ctrl-C would be raised inside a handler, and cost it its message.
        py.detach(|| self.inner.poll())
    }

    /// `Endpoint.flush` on every connection.
    fn flush(&self) -> Request {
        Request::new(self.inner.flush())
    }

    /// Receives the earliest tagged message that matches, now or when it comes.
    ///
    /// A message matches if its tag equals `tag` on the bits of `mask`, or if `tag` is `None`. With
    /// `source` it must come from that peer, whose death then fails the receive. A message that is
    /// longer than the array is consumed, and gives `MessageError`. `stream` is as for
    /// `Endpoint.put`.
    #[pyo3(signature = (tag, array, *, mask = None, source = None, stream = None))]
    fn recv(
        &self,
        tag: Option<u64>,
        array: &Bound<'_, PyAny>,
        mask: Option<u64>,
        source: Option<&Endpoint>,
        stream: Option<Stream>,
    ) -> Result<Request> {
        let (py, memory) = (array.py(), Memory::target(&self.context, array)?);
        let which = matching(tag, mask, source);
        let request = in_order!(py, memory.order(py, stream)?, memory.len(), *self.inner, |via| {
            via.recv(which, memory.slice())
        });
        Ok(receiving(request?, memory))
    }

    /// The earliest tagged message that matches as in `recv`, if one is waiting. It stays there.
    #[pyo3(signature = (tag = None, *, mask = None, source = None))]
    fn probe(
        &self,
        py: Python<'_>,
        tag: Option<u64>,
        mask: Option<u64>,
        source: Option<&Endpoint>,
    ) -> Option<Received> {
        py.detach(|| self.inner.probe(matching(tag, mask, source))).map(Received)
    }

    /// Like `probe`, but takes the message, so that no other receive can.
    #[pyo3(signature = (tag = None, *, mask = None, source = None))]
    fn claim(
        &self,
        py: Python<'_>,
        tag: Option<u64>,
        mask: Option<u64>,
        source: Option<&Endpoint>,
    ) -> Option<Message> {
        let message = py.detach(|| self.inner.claim(matching(tag, mask, source)))?;
        Some(Message::new(&self.context, message))
    }

    /// The next notification, whose bytes are its `header`. If the request is dropped or
    /// cancelled, none is lost.
    fn notification(&self) -> Request {
        delivering(&self.context, self.inner.notification())
    }

    /// The next active message with this id, unless the id has a handler. If the request is
    /// dropped or cancelled, none is lost.
    fn am_recv(&self, id: u16) -> Request {
        delivering(&self.context, self.inner.am_recv(id))
    }

    /// Calls `handler` with each active message of this id, those that are waiting included.
    ///
    /// Handlers run one at a time and in order, on a thread of their own. `SystemExit` and
    /// `KeyboardInterrupt` go on to the main thread, and whatever else they raise to
    /// `sys.unraisablehook`. One that refers to this worker keeps it alive until
    /// `am_clear_handler`. A peer's send that is still waiting for a handler when this process exits
    /// fails with `MessageError`.
    fn am_set_handler(&self, id: u16, handler: Bound<'_, PyAny>) -> Result<()> {
        if !handler.is_callable() {
            return Err(PyTypeError::new_err("the handler is not callable").into());
        }
        let (context, dispatcher) = (self.context.clone(), Dispatcher::start(handler.py())?);
        let handler = handler.unbind();
        Ok(self.inner.am_set_handler(id, move |message| {
            let mut unhandled = Some(message);
            dispatcher.call(|py| {
                let message = unhandled.take().map(|it| Message::new(&context, it));
                if let Err(error) = handler.call1(py, (message,)) {
                    report_unraisable(py, error, Some(handler.bind(py)));
                }
            });
            // The interpreter is exiting, and a sender that waits must not hear of a success.
            unhandled.into_iter().for_each(ferrolane::Message::reject);
        })?)
    }

    /// Lets the active messages of this id wait for `am_recv` again.
    fn am_clear_handler(&self, py: Python<'_>, id: u16) {
        py.detach(|| self.inner.am_clear_handler(id));
    }

    /// How many connections it has, and how many it has dropped for breaking the protocol.
    fn counters<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        report(py, &self.inner.counters())
    }

    /// Its operations that have not ended, oldest first, each with what it waits for.
    fn pending<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        report(py, &py.detach(|| self.inner.pending())?)
    }

    /// A snapshot of its totals and latencies.
    fn metrics<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        report(py, &py.detach(|| self.inner.metrics())?)
    }

    /// Makes a signal. It needs no GPU.
    fn signal(&self, py: Python<'_>) -> Result<Signal> {
        Ok(Signal(py.detach(|| self.inner.signal())?.into()))
    }

    /// Holds a stream for sends and receives that depend on each other. Two peers that each send
    /// and then receive with `stream=` would wait for ever.
    fn hold(this: Py<Self>, py: Python<'_>, stream: Stream) -> Result<Hold> {
        let place = stream.place(None)?;
        let mark =
            py.detach(|| place.enter().and_then(|_entered| this.get().inner.hold(place.0)))?;
        Ok(Hold::new(this, mark))
    }

    /// Makes a handle for the kernels of the GPU on which the `local` arrays lie.
    ///
    /// `local` is the memory that peers write or read while those kernels run, and that has the words
    /// for which they wait. A kernel names a region by its index in `remote`, which pairs each with
    /// the endpoint that imported it. This waits for the GPU's running work.
    fn device_handle(
        &self,
        py: Python<'_>,
        local: &Bound<'_, PyAny>,
        remote: Vec<(Py<Endpoint>, Py<RemoteRegion>)>,
    ) -> Result<DeviceHandle> {
        DeviceHandle::new(self, py, local, remote)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", *self.inner)
    }
}

fn access(memory: &Memory, readonly: bool) -> Result<Access> {
    if readonly {
        return Ok(Access::ReadOnly);
    }
    memory.require_writable()?;
    Ok(Access::ReadWrite)
}

/// Takes connections until it and its unfinished `accept`s are dropped. Those that it has taken
/// stay.
#[pyclass(frozen, module = "ferrolane")]
pub(crate) struct Listener {
    inner: Arc<Detached<ferrolane::Listener>>,
    context: ferrolane::Context,
}

#[pymethods]
impl Listener {
    /// Where it listens, with port 0 resolved.
    #[getter]
    fn address(&self) -> &str {
        self.inner.address()
    }

    /// The next connection. Those that nobody accepts are served all the same.
    fn accept(&self) -> Request {
        accepting(&self.context, self.inner.accept(), self.inner.clone())
    }

    fn __repr__(&self) -> String {
        format!("{:?}", **self.inner)
    }
}
