//! Operations in flight, of any type, as one Python class.

use std::{
    pin::Pin,
    sync::Arc,
    task::{self, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use ferrolane::ErrorKind;
use parking_lot::Mutex;
use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    sync::PyOnceLock,
    types::{PyGenericAlias, PyType},
};

use crate::{
    error::{Error, Result},
    interpreter::SIGNAL_CHECK,
};

/// How long a wait keeps an operation to itself, and so how late another thread's `cancel` can be.
const FIRST_WAIT: Duration = Duration::from_millis(5);

/// What [`Request`] needs of an operation. The methods are those of [`ferrolane::Request`], and
/// none is called once one has given the result.
pub(crate) trait Operation: Send + 'static {
    type Output: Send + 'static;

    /// Whether it has ended with an error. Only a wait takes that, since `done` does not show it:
    /// until then a flush, a sync or a file's close reports it.
    fn withholds_error(&self) -> bool {
        false
    }
    fn is_done(&self) -> bool;
    fn test(&mut self) -> Option<ferrolane::Result<Self::Output>>;
    fn wait_timeout(&mut self, timeout: Duration) -> ferrolane::Result<Self::Output>;
    fn poll(&mut self, waker: &Waker) -> Poll<ferrolane::Result<Self::Output>>;
    fn cancel(&self);
    /// Not needed where `cancel` and dropping both put back what it has taken.
    fn give_up(&mut self) {}
    fn note_awaited(&self) {}
}

impl<T: Send + 'static> Operation for ferrolane::Request<T> {
    type Output = T;

    fn withholds_error(&self) -> bool {
        self.is_done() && self.has_succeeded() == Some(false)
    }

    fn is_done(&self) -> bool {
        self.is_done() && self.has_succeeded() == Some(true)
    }

    fn test(&mut self) -> Option<ferrolane::Result<T>> {
        self.has_succeeded()?.then(|| self.test())?
    }

    fn wait_timeout(&mut self, timeout: Duration) -> ferrolane::Result<T> {
        self.wait_timeout(timeout)
    }

    fn poll(&mut self, waker: &Waker) -> Poll<ferrolane::Result<T>> {
        Future::poll(Pin::new(self), &mut task::Context::from_waker(waker))
    }

    fn cancel(&self) {
        self.cancel();
    }

    fn give_up(&mut self) {
        self.give_up();
    }

    fn note_awaited(&self) {
        self.note_awaited();
    }
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Test,
    Wait(Duration),
    Watch(&'a Waker),
}

enum Progress {
    /// With the time-out's error, after a wait.
    Pending(Option<ferrolane::Error>),
    Ended(ferrolane::Result<Py<PyAny>>),
}

/// An [`Operation`] with its type erased.
trait Steps: Send {
    fn withholds_error(&self) -> bool;
    fn step(&mut self, py: Python<'_>, step: Step<'_>) -> PyResult<Progress>;
    fn cancel(&self);
    fn give_up(&mut self);
    fn note_awaited(&self);
}

struct Converted<O, F>(O, F);

impl<O: Operation, F, V> Steps for Converted<O, F>
where
    F: Fn(O::Output) -> V + Send,
    V: for<'py> IntoPyObject<'py>,
{
    fn withholds_error(&self) -> bool {
        self.0.withholds_error()
    }

    fn step(&mut self, py: Python<'_>, step: Step<'_>) -> PyResult<Progress> {
        let Self(operation, convert) = self;
        let result = match step {
            _ if operation.is_done() => operation.test(),
            Step::Test => py.detach(|| operation.test()),
            Step::Wait(timeout) => match py.detach(|| operation.wait_timeout(timeout)) {
                Err(error) if error.kind() == ErrorKind::Timeout => {
                    return Ok(Progress::Pending(Some(error)));
                }
                result => Some(result),
            },
            Step::Watch(waker) => match py.detach(|| operation.poll(waker)) {
                Poll::Ready(result) => Some(result),
                Poll::Pending => None,
            },
        };
        Ok(match result {
            None => Progress::Pending(None),
            Some(Ok(value)) => Progress::Ended(Ok(convert(value).into_py_any(py)?)),
            Some(Err(error)) => Progress::Ended(Err(error)),
        })
    }

    fn cancel(&self) {
        self.0.cancel();
    }

    fn give_up(&mut self) {
        self.0.give_up();
    }

    fn note_awaited(&self) {
        self.0.note_awaited();
    }
}

/// Every thread and task that sleeps on one request.
#[derive(Default)]
struct Sleepers(Mutex<Vec<Waker>>);

impl Wake for Sleepers {
    fn wake(self: Arc<Self>) {
        let sleepers = std::mem::take(&mut *self.0.lock());
        sleepers.into_iter().for_each(Waker::wake);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Its lock is never held across a step, which releases the GIL.
#[derive(Default)]
struct State {
    /// `None` while a thread is stepping it, and once it has ended.
    operation: Option<Box<dyn Steps>>,
    /// It was cancelled meanwhile.
    cancel: bool,
    sleepers: Option<Arc<Sleepers>>,
}

/// An operation that has been started. Wait for it, poll it, or await it in asyncio.
///
/// It ends with a value or an error, whatever the peer does, and gives the same one each time.
/// Dropping it frees nothing that the operation still uses, and lets the operation run. But a
/// receive or a wait for a signal is given up if its task is cancelled, or if it is dropped after a
/// wait has timed out: its message or signal goes to the next one.
#[pyclass(frozen, module = "ferrolane")]
pub(crate) struct Request {
    state: Mutex<State>,
    result: PyOnceLock<ferrolane::Result<Py<PyAny>>>,
}

impl Request {
    /// One whose value is `None`.
    pub(crate) fn new(operation: impl Operation<Output = ()>) -> Self {
        Self::holding(operation, ())
    }

    /// One whose value is `None`, and that keeps `held` until it has ended. If the library's
    /// reference to a buffer is the last one, letting go of it wakes two threads.
    pub(crate) fn holding(
        operation: impl Operation<Output = ()>,
        held: impl Send + 'static,
    ) -> Self {
        Self::map(operation, move |()| {
            let _ = &held;
            None::<bool>
        })
    }

    /// One whose value `convert` makes. That is dropped when the operation has ended.
    pub(crate) fn map<O: Operation, V: for<'py> IntoPyObject<'py>>(
        operation: O,
        convert: impl Fn(O::Output) -> V + Send + 'static,
    ) -> Self {
        let operation: Box<dyn Steps> = Box::new(Converted(operation, convert));
        let state = State { operation: Some(operation), ..State::default() };
        Self { state: Mutex::new(state), result: PyOnceLock::new() }
    }

    /// Gives the error of a wait that has timed out.
    fn step(&self, py: Python<'_>, step: Step<'_>) -> Option<ferrolane::Error> {
        let mut operation = self.state.lock().operation.take()?;
        let progress = operation.step(py, step).unwrap_or_else(|cause| {
            let message = format!("cannot make the request's value: {cause}");
            Progress::Ended(Err(ferrolane::Error::new(ErrorKind::OutOfResources, message)))
        });
        let (operation, timed_out) = match progress {
            Progress::Pending(timed_out) => (Some(operation), timed_out),
            Progress::Ended(result) => {
                // Only the thread that has the operation gets here.
                let _ = self.result.set(py, result);
                (None, None)
            }
        };
        let is_watched = operation.is_some() && matches!(step, Step::Watch(_));
        self.put_back(operation, is_watched);
        timed_out
    }

    /// Unless it is left with the sleepers' waker, they must watch again: they may have found it
    /// out, and a wait replaces their waker with its own.
    fn put_back(&self, operation: Option<Box<dyn Steps>>, is_watched: bool) {
        let mut state = self.state.lock();
        state.operation = operation;
        let cancel = std::mem::take(&mut state.cancel);
        let sleepers = state.sleepers.clone().filter(|_| !is_watched);
        drop(state);
        sleepers.into_iter().for_each(Wake::wake);
        if cancel {
            self.cancel();
        }
    }

    /// Says whether it has ended. If not, `waker` is woken when it may have.
    pub(crate) fn watch(&self, py: Python<'_>, waker: Waker) -> bool {
        let sleepers = self.state.lock().sleepers.get_or_insert_default().clone();
        let mut wakers = sleepers.0.lock();
        if !wakers.iter().any(|known| known.will_wake(&waker)) {
            wakers.push(waker);
        }
        drop(wakers);
        self.step(py, Step::Watch(&sleepers.into()));
        self.result.get(py).is_some()
    }

    /// Sleeps until it has ended or `timeout` has passed since `started`.
    fn sleep(&self, py: Python<'_>, started: Instant, timeout: Duration) -> PyResult<()> {
        thread_local!(static WAKER: Waker = Arc::new(Unpark(thread::current())).into());
        crate::interpreter::check_signals(py)?;
        while !self.watch(py, WAKER.with(Waker::clone)) {
            let left = timeout.saturating_sub(started.elapsed());
            if left.is_zero() {
                break;
            }
            crate::interpreter::check_signals(py)?;
            py.detach(|| thread::park_timeout(left.min(SIGNAL_CHECK)));
            crate::interpreter::check_signals(py)?;
        }
        Ok(())
    }

    fn outcome(&self, py: Python<'_>) -> Option<Result<Py<PyAny>>> {
        Some(match self.result.get(py)? {
            Ok(value) => Ok(value.clone_ref(py)),
            Err(error) => Err(error.clone().into()),
        })
    }
}

/// A time-out in seconds, where `None` is for ever.
pub(crate) fn duration(seconds: Option<f64>) -> Result<Duration> {
    match seconds {
        None => Ok(Duration::MAX),
        Some(seconds) if seconds.is_nan() => Err(Error::invalid("the time-out is not a number")),
        // A deadline that has passed gives a negative one.
        Some(seconds) => Ok(Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)),
    }
}

#[pymethods]
impl Request {
    /// Returns the operation's value or raises its error, after at most `timeout` seconds.
    ///
    /// After a `TimeoutError`, which says what it is waiting for, or after Ctrl-C, the operation
    /// goes on and can be waited for again.
    #[pyo3(signature = (timeout = None))]
    pub(crate) fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Py<PyAny>> {
        let timeout = duration(timeout)?;
        let first = timeout.min(FIRST_WAIT);
        let waited = self.step(py, Step::Wait(first)).map_or(Duration::ZERO, |_| first);
        if let Some(outcome) = self.outcome(py) {
            return outcome;
        }
        self.sleep(py, Instant::now(), timeout - waited)?;
        let timed_out = self.step(py, Step::Wait(Duration::ZERO)).map(|error| error.to_string());
        self.outcome(py).unwrap_or_else(|| {
            let why = timed_out.as_ref().and_then(|text| Some(text.split_once(": ")?.1));
            let why = why.unwrap_or("another thread is waiting for it too");
            Err(Error::new(ErrorKind::Timeout, format!("timed out after {timeout:?}: {why}")))
        })
    }

    /// Polls once, and says whether it has ended. If so, `wait` does not block.
    fn done(&self, py: Python<'_>) -> bool {
        self.step(py, Step::Test);
        self.result.get(py).is_some()
            || self.state.lock().operation.as_ref().is_some_and(|it| it.withholds_error())
    }

    /// Asks it to end early, with `CancelledError`. Once it has ended, no more of its bytes land.
    ///
    /// This withdraws a receive that no message has matched, and whatever has not been started of
    /// a put, a get or an atomic. Anything else runs to its end.
    fn cancel(&self) {
        let mut state = self.state.lock();
        let Some(operation) = state.operation.take() else {
            state.cancel = true;
            return;
        };
        drop(state);
        operation.cancel();
        self.put_back(Some(operation), false);
    }

    /// For a task that is cancelled while it awaits this.
    fn _give_up(&self) {
        // With another thread waiting for it too, its result is not lost.
        let operation = self.state.lock().operation.take();
        if let Some(mut operation) = operation {
            operation.give_up();
            self.put_back(Some(operation), false);
        }
        self.cancel();
    }

    /// `asyncio.isfuture` reads this before a task is made of the request.
    #[getter]
    fn _asyncio_future_blocking(&self) -> Option<bool> {
        let operation = self.state.lock().operation.take()?;
        operation.note_awaited();
        self.put_back(Some(operation), false);
        None
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        static RESULT_OF: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        RESULT_OF.import(this.py(), "ferrolane._aio", "result_of")?.call1((this,))
    }

    /// For asyncio: takes one step as a coroutine. A task then runs it with no wrapper, which
    /// would hide a cancellation that comes before the first step.
    #[pyo3(signature = (value, /))]
    fn send<'py>(
        this: &Bound<'py, Self>,
        value: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        static STEP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        STEP.import(this.py(), "ferrolane._aio", "step")?.call1((this, value))
    }

    /// For asyncio: gives the request up, and raises `error`.
    #[pyo3(signature = (error, /))]
    fn throw(&self, error: Bound<'_, PyAny>) -> PyResult<()> {
        self._give_up();
        Err(PyErr::from_value(error))
    }

    /// For asyncio: gives the request up.
    fn close(&self) {
        self._give_up();
    }

    /// Lets annotations name the value's type, as in `Request[int]`.
    #[classmethod]
    #[pyo3(signature = (item, /))]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        item: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class.as_any(), item)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        match self.result.get(py) {
            None => "Request(pending)".into(),
            Some(Ok(_)) => "Request(done)".into(),
            Some(Err(error)) => format!("Request(failed: {error})"),
        }
    }
}
