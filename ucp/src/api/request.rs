//! Operations in flight.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use super::shared::Shared;
use crate::{
    Error, ErrorKind, Result,
    engine::{Engine, Outcome, RequestId},
};

/// Makes a request's value of the engine's outcome.
pub(super) type Convert<T> = fn(Outcome, &mut Engine, &Arc<Shared>) -> T;

pub(super) enum State<T> {
    Ready(Result<T>),
    Pending { shared: Arc<Shared>, id: RequestId, convert: Convert<T> },
    Taken,
}

/// An operation that has been started. Poll it, wait for it, or await it on any runtime.
///
/// It ends with a value or an error, whatever the peer does. Dropping it does not stop the
/// operation, and frees nothing that the operation still uses.
pub struct Request<T = ()>(pub(super) State<T>);

impl Request {
    #[inline]
    pub(super) fn of_unit(shared: &Arc<Shared>, engine: &mut Engine, id: RequestId) -> Self {
        Self::new(shared, engine, id, |_, _, _| ())
    }
}

impl<T> Request<T> {
    #[inline]
    pub(super) fn ready(result: Result<T>) -> Self {
        Self(State::Ready(result))
    }

    #[inline]
    pub(super) fn new(
        shared: &Arc<Shared>,
        engine: &mut Engine,
        id: RequestId,
        convert: Convert<T>,
    ) -> Self {
        engine.settle();
        match engine.can_be_dropped(id).then(|| take(engine, shared, id, convert)).flatten() {
            Some(result) => Self::ready(result),
            None => Self(State::Pending { shared: shared.clone(), id, convert }),
        }
    }

    /// Whether it has ended. This makes no progress.
    #[inline]
    pub fn is_done(&self) -> bool {
        match &self.0 {
            State::Pending { shared, id, .. } => shared.lock().is_complete(*id),
            State::Ready(_) | State::Taken => true,
        }
    }

    /// The result, if it has ended. If it has not, this polls the worker once first.
    #[inline]
    pub fn test(&mut self) -> Option<Result<T>> {
        self.resolve(|shared, id, convert| shared.test(|engine| take(engine, shared, id, convert)))
    }

    /// Waits for the result: polling at first, and then asleep.
    #[inline]
    pub fn wait(mut self) -> Result<T> {
        self.wait_timeout(Duration::MAX)
    }

    /// Waits at most this long. After an [`ErrorKind::Timeout`], which says what it is waiting
    /// for, the operation goes on and can be waited for again.
    #[inline]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<T> {
        let result = self.resolve(|shared, id, convert| {
            let ready = |engine: &mut Engine| take(engine, shared, id, convert);
            shared.wait(timeout, ready, |engine, waker| engine.wake_when_complete(id, Some(waker)))
        });
        result.unwrap_or_else(|| Err(self.timed_out(timeout)))
    }

    /// Asks it to end early, with [`ErrorKind::Cancelled`]. It must still be waited for: once it
    /// has ended, no more of its bytes land.
    ///
    /// This withdraws a receive that no message has matched, and whatever has not been started of
    /// a put, a get or an atomic. Anything else runs to its end.
    pub fn cancel(&self) {
        if let State::Pending { shared, id, .. } = &self.0 {
            shared.lock().cancel(*id);
        }
    }

    /// The result that is here, or else the one that `fetch` gets from the engine.
    #[inline]
    fn resolve(
        &mut self,
        fetch: impl FnOnce(&Arc<Shared>, RequestId, Convert<T>) -> Option<Result<T>>,
    ) -> Option<Result<T>> {
        let fetched = match &self.0 {
            State::Pending { shared, id, convert } => Some(fetch(shared, *id, *convert)?),
            State::Ready(_) | State::Taken => None,
        };
        match std::mem::replace(&mut self.0, State::Taken) {
            State::Ready(result) => Some(result),
            State::Pending { .. } => fetched,
            State::Taken => Some(Err(already_taken())),
        }
    }

    #[cold]
    fn timed_out(&self, timeout: Duration) -> Error {
        let State::Pending { shared, id, .. } = &self.0 else { return already_taken() };
        let why = shared.lock().describe_wait(*id);
        Error::new(ErrorKind::Timeout, format!("timed out after {timeout:?}: {why}"))
    }
}

#[inline]
fn take<T>(
    engine: &mut Engine,
    shared: &Arc<Shared>,
    id: RequestId,
    convert: Convert<T>,
) -> Option<Result<T>> {
    Some(engine.take_result(id)?.map(|outcome| convert(outcome, engine, shared)))
}

pub(super) fn already_taken() -> Error {
    Error::new(ErrorKind::InvalidArgument, "the request's result has been taken already")
}

impl<T> Unpin for Request<T> {}

impl<T> Future for Request<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        let result = self.get_mut().resolve(|shared, id, convert| {
            shared.test(|engine| take(engine, shared, id, convert)).or_else(|| {
                let mut engine = shared.lock();
                engine.hand_over();
                let replaced = engine.wake_when_complete(id, Some(context.waker()));
                let result = take(&mut engine, shared, id, convert);
                drop(engine);
                drop(replaced);
                result
            })
        });
        result.map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Drop for Request<T> {
    #[inline]
    fn drop(&mut self) {
        if let State::Pending { shared, id, .. } = &self.0 {
            abandon(shared, *id);
        }
    }
}

fn abandon(shared: &Shared, id: RequestId) {
    let mut engine = shared.lock();
    let waker = engine.wake_when_complete(id, None);
    engine.abandon(id, None);
    drop(engine);
    drop(waker);
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_done() { "Request(done)" } else { "Request(pending)" })
    }
}
