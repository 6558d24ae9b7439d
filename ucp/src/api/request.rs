//! Operations in flight.

use std::{borrow::Cow, fmt, pin::Pin, sync::Arc, task, task::Poll, time::Duration};

use super::{endpoint::of_another_worker, shared::Shared, signal};
use crate::{
    Error, ErrorKind, Result,
    base::RequestId,
    request::{Follower, Outcome, Waited, cancelled},
    worker::{Engine, describe_wait},
};

/// Converts the engine's outcome to a request's value. A value that needs the worker takes over the
/// request's reference to it.
pub(super) type Convert<T> = fn(Outcome, Cow<'_, Arc<Shared>>) -> T;

pub(super) const UNIT: Convert<()> = |outcome, _| _ = outcome.into_word();

pub(super) struct Pending<T> {
    pub shared: Arc<Shared>,
    pub id: RequestId,
    convert: Convert<T>,
}

pub(super) enum State<T> {
    Ready(Result<T>),
    /// A message that must not be lost, and the function that puts it back if the request is
    /// dropped.
    Returnable(T, fn(T)),
    Pending(Pending<T>),
    Taken,
}

/// An operation that has been started. Poll it, wait for it, or await it on any runtime.
///
/// It ends with a value or an error, whatever the peer does. Dropping it frees nothing that the
/// operation still uses, and lets the operation run. But a receive or a wait for a signal that is
/// dropped after a wait for it has timed out, or while it is awaited, is [given up](Self::give_up).
pub struct Request<T = ()>(pub(super) State<T>);

impl<T> Request<T> {
    #[inline(always)]
    pub(super) fn ready(result: Result<T>) -> Self {
        Self(State::Ready(result))
    }

    #[inline(always)]
    pub(super) fn returnable(value: T, put_back: fn(T)) -> Self {
        Self(State::Returnable(value, put_back))
    }

    #[inline(always)]
    pub(super) fn new(
        shared: &Arc<Shared>,
        engine: &mut Engine,
        id: RequestId,
        convert: Convert<T>,
    ) -> Self {
        engine.settle();
        if engine.io.requests.can_be_dropped(id)
            && let Some(result) = engine.take_result(id)
        {
            return Self::ready(result.map(|outcome| convert(outcome, Cow::Borrowed(shared))));
        }
        Self::pending(shared, id, convert)
    }

    #[inline(always)]
    pub(super) fn pending(shared: &Arc<Shared>, id: RequestId, convert: Convert<T>) -> Self {
        Self(State::Pending(Pending { shared: shared.clone(), id, convert }))
    }

    /// Calls `start` under the worker's lock, and returns the request that it has opened.
    #[inline(always)]
    pub(super) fn start(
        shared: &Arc<Shared>,
        convert: Convert<T>,
        start: impl FnOnce(&mut Engine) -> RequestId,
    ) -> Self {
        match shared.lock() {
            Ok(mut engine) => {
                let id = start(&mut engine);
                Self::new(shared, &mut engine, id, convert)
            }
            Err(error) => Self::ready(Err(error)),
        }
    }

    /// Whether it has ended. This makes no progress.
    #[inline(always)]
    pub fn is_done(&self) -> bool {
        let State::Pending(Pending { shared, id, .. }) = &self.0 else { return true };
        is_complete(shared, *id)
    }

    /// Like [`test`](Self::test), but only says whether the request has succeeded. An error stays
    /// unread.
    #[doc(hidden)]
    pub fn has_succeeded(&self) -> Option<bool> {
        let State::Pending(Pending { shared, id, .. }) = &self.0 else {
            return Some(!matches!(self.0, State::Ready(Err(_))));
        };
        shared.test(|engine| engine.io.requests.has_succeeded(*id)).unwrap_or(Some(false))
    }

    /// Whether a test or a wait has given its result. After an [`ErrorKind::Timeout`] that tells
    /// whether the operation itself has failed, or only the wait.
    pub fn is_taken(&self) -> bool {
        matches!(self.0, State::Taken)
    }

    /// The result, if it has ended. If it has not, this polls the worker once first.
    #[inline(always)]
    pub fn test(&mut self) -> Option<Result<T>> {
        self.resolve(test)
    }

    /// Waits for the result: polling at first, and then asleep.
    #[inline(always)]
    pub fn wait(mut self) -> Result<T> {
        if !matches!(self.0, State::Ready(_)) {
            return self.wait_to_the_end();
        }
        let State::Ready(result) = std::mem::replace(&mut self.0, State::Taken) else {
            unreachable!()
        };
        // The request owns nothing now, so skip its drop.
        std::mem::forget(self);
        result
    }

    fn wait_to_the_end(mut self) -> Result<T> {
        self.wait_timeout(Duration::MAX)
    }

    /// Waits at most this long. After an [`ErrorKind::Timeout`], which says what it is waiting
    /// for, the operation goes on and can be waited for again.
    #[inline(always)]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<T> {
        let State::Pending(Pending { shared, id, .. }) = &self.0 else {
            return self.test().expect("it has ended");
        };
        // In a window of puts, nearly all have ended by the time that they are waited for.
        if size_of::<T>() == 0
            && free_if_succeeded(shared, *id)
            && let State::Pending(it) = std::mem::replace(&mut self.0, State::Taken)
        {
            return Ok((it.convert)(Outcome::NONE, Cow::Owned(it.shared)));
        }
        self.wait_while_pending(timeout)
    }

    #[inline]
    fn wait_while_pending(&mut self, timeout: Duration) -> Result<T> {
        self.resolve(|shared, id| shared.poll_briefly(timeout, || test(shared, id)))
            .unwrap_or_else(|| self.wait_on(timeout))
    }

    #[inline(never)]
    fn wait_on(&mut self, timeout: Duration) -> Result<T> {
        let result = self.resolve(|shared, id| wait(shared, id, timeout));
        result.unwrap_or_else(|| Err(self.timed_out(timeout)))
    }

    /// Waits without polling, for a request that the service thread ends. Polling would only keep
    /// that thread from the worker's lock.
    pub(super) fn wait_asleep(mut self) -> Result<T> {
        self.sleep_for(Duration::MAX).expect("the wait has no time-out")
    }

    /// Like [`Self::wait_asleep`], for at most this long.
    pub(super) fn sleep_for(&mut self, timeout: Duration) -> Option<Result<T>> {
        self.resolve(|shared, id| sleep(shared, id, timeout))
    }

    /// Asks it to end early, with [`ErrorKind::Cancelled`]. It must still be waited for: once it
    /// has ended, no more of its bytes land.
    ///
    /// This withdraws a receive that no message has matched, and whatever has not been started of
    /// a put, a get or an atomic. Anything else runs to its end.
    pub fn cancel(&self) {
        if let State::Pending(Pending { shared, id, .. }) = &self.0 {
            shared.with_engine(|engine| engine.cancel(*id));
        }
    }

    /// Ends a receive, a wait for a signal or an `accept` with [`ErrorKind::Cancelled`], even if
    /// its message, signal or connection has come. The next such request then gets that, in the
    /// original order. Other kinds of operation are not affected, nor is one that holds a stream.
    ///
    /// This always works on a request that has been awaited, or on which a wait has timed out. Any
    /// other request may have ended already, and then keeps its result. A long message that was
    /// being copied may change the buffer until this request has ended, and other receives into the
    /// buffer wait for that.
    pub fn give_up(&mut self) {
        match &self.0 {
            State::Pending(Pending { shared, id, .. }) => give_up(shared, *id),
            State::Returnable(..) => {
                put_back(&mut self.0);
                self.0 = State::Ready(Err(cancelled()));
            }
            State::Ready(_) | State::Taken => {}
        }
    }

    /// Marks the request as awaited, so that dropping it gives it up.
    #[doc(hidden)]
    pub fn note_awaited(&self) {
        if let State::Pending(Pending { shared, id, .. }) = &self.0 {
            shared.with_engine(|engine| engine.receiver.note_wait(&mut engine.io, *id, false));
        }
    }

    /// Takes the result that the request holds, or else the one that `fetch` gets from the engine.
    #[inline(always)]
    fn resolve(
        &mut self,
        fetch: impl FnOnce(&Arc<Shared>, RequestId) -> Option<Result<Outcome>>,
    ) -> Option<Result<T>> {
        let fetched = match &self.0 {
            State::Pending(pending) => Some(fetch(&pending.shared, pending.id)?),
            State::Ready(_) | State::Returnable(..) | State::Taken => None,
        };
        Some(match (std::mem::replace(&mut self.0, State::Taken), fetched) {
            (State::Ready(result), _) => result,
            (State::Returnable(value, _), _) => Ok(value),
            (State::Pending(Pending { shared, convert, .. }), Some(result)) => {
                result.map(|outcome| convert(outcome, Cow::Owned(shared)))
            }
            _ => Err(already_taken()),
        })
    }

    #[cold]
    fn timed_out(&self, timeout: Duration) -> Error {
        let State::Pending(Pending { shared, id, .. }) = &self.0 else { return already_taken() };
        let why = shared.lock().map(|engine| describe_wait(&engine, *id)).unwrap_or_default();
        Error::new(ErrorKind::Timeout, format!("timed out after {timeout:?}: {why}"))
    }
}

impl Request {
    /// One request for several of one worker. It ends when they all have, with one of their errors
    /// if any failed. Cancelling it cancels them.
    pub fn all(requests: impl IntoIterator<Item = Self>) -> Result<Self> {
        let (mut pending, mut failure) = (Vec::new(), None);
        for mut request in requests {
            if matches!(request.0, State::Pending(_)) {
                pending.push(request);
            } else if let Some(Err(error)) = request.test() {
                failure.get_or_insert(error);
            }
        }
        let Some(Self(State::Pending(first))) = pending.first() else {
            return Ok(Self::ready(failure.map_or(Ok(()), Err)));
        };
        let shared = first.shared.clone();
        let id_of = |request: &Self| match &request.0 {
            State::Pending(it) if Arc::ptr_eq(&it.shared, &shared) => Ok(it.id),
            _ => Err(of_another_worker("request")),
        };
        let mut members = pending.iter().map(id_of).collect::<Result<Vec<_>>>()?;
        let mut engine = shared.lock()?;
        pending.iter_mut().for_each(|request| request.0 = State::Taken);
        let wakers: Vec<_> =
            members.iter().filter_map(|&id| engine.io.requests.set_waker(id, None)).collect();
        members.extend(failure.map(|error| engine.io.requests.open_ended(Err(error))));
        let group = engine.group(members);
        let request = Self::new(&shared, &mut engine, group, UNIT);
        drop(engine);
        drop(wakers);
        Ok(request)
    }
}

#[inline]
fn is_complete(shared: &Shared, id: RequestId) -> bool {
    let Ok(engine) = shared.lock() else { return true };
    let is_complete = engine.io.requests.is_complete(id);
    engine.unlock_settled();
    is_complete
}

#[inline]
fn free_if_succeeded(shared: &Shared, id: RequestId) -> bool {
    let Ok(mut engine) = shared.lock() else { return false };
    let is_free = engine.io.requests.free_if_succeeded(id);
    engine.unlock_settled();
    is_free
}

#[inline]
fn test(shared: &Arc<Shared>, id: RequestId) -> Option<Result<Outcome>> {
    let mut engine = match shared.lock() {
        Ok(engine) => engine,
        Err(error) => return Some(Err(error)),
    };
    let outcome = if engine.io.requests.is_complete(id) { None } else { engine.poll_for(id) };
    outcome.map(Ok).or_else(|| engine.take_result(id))
}

#[inline(never)]
fn wait(shared: &Arc<Shared>, id: RequestId, timeout: Duration) -> Option<Result<Outcome>> {
    let subscribe = |engine: &mut Engine, waker: &_| engine.io.requests.set_waker(id, Some(waker));
    shared
        .wait(timeout, || test(shared, id), |engine| engine.take_result(id), subscribe)
        .or_else(|| time_out(shared, id))
}

fn sleep(shared: &Shared, id: RequestId, timeout: Duration) -> Option<Result<Outcome>> {
    let subscribe = |engine: &mut Engine, waker: &_| engine.io.requests.set_waker(id, Some(waker));
    shared.core.sleep(timeout, |engine| engine.take_result(id), subscribe)
}

/// Checks for a result once more and records the time-out, under one lock, so that no message can
/// arrive in between.
#[cold]
fn time_out(shared: &Shared, id: RequestId) -> Option<Result<Outcome>> {
    let engine = &mut *shared.lock().ok()?;
    let result = engine.take_result(id);
    if result.is_none() {
        engine.receiver.note_wait(&mut engine.io, id, true);
    }
    result
}

#[cold]
fn give_up(shared: &Shared, id: RequestId) {
    let Ok(mut engine) = shared.lock() else { return };
    let (read, signal_waits) = (engine.give_up(id), engine.watches.take_returnable(id));
    drop(engine);
    // The program may write to the buffer as soon as this returns.
    read.inspect(|read| shared.await_own_copy(&|_| read.has_come() || read.failure().is_some()));
    signal_waits.iter().for_each(|wait| signal::give_back(shared, wait));
    if !signal_waits.is_empty() {
        shared.with_engine(|engine| engine.io.requests.cancel_success(id));
    }
}

#[cold]
pub(super) fn already_taken() -> Error {
    Error::new(ErrorKind::InvalidArgument, "the request's result has been taken already")
}

impl<T> Unpin for Request<T> {}

impl<T> Future for Request<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        let result = self.get_mut().resolve(|shared, id| {
            test(shared, id).or_else(|| {
                // The waker that this replaces is dropped after the lock.
                let (_replaced, result) = shared.with_engine(|engine| {
                    engine.hand_over();
                    match engine.take_result(id) {
                        None => {
                            engine.receiver.note_wait(&mut engine.io, id, false);
                            (engine.io.requests.set_waker(id, Some(context.waker())), None)
                        }
                        result => (None, result),
                    }
                })?;
                result
            })
        });
        result.map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Drop for Request<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let State::Pending(Pending { shared, id, .. }) = &self.0 {
            abandon(shared, *id);
        } else if matches!(self.0, State::Returnable(..)) {
            put_back(&mut self.0);
        }
    }
}

#[cold]
fn put_back<T>(state: &mut State<T>) {
    if let State::Returnable(value, put_back) = std::mem::replace(state, State::Taken) {
        put_back(value);
    }
}

fn abandon(shared: &Shared, id: RequestId) {
    let Ok(mut engine) = shared.lock() else { return };
    let waker = engine.io.requests.stop_watching(id);
    if matches!(engine.io.requests.waited(id), Waited::Awaited | Waited::Receive(_)) {
        drop((engine, waker));
        give_up(shared, id);
        shared.with_engine(|engine| engine.abandon(id, Follower::Nobody));
        return;
    }
    engine.abandon(id, Follower::Nobody);
    drop((engine, waker));
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_done() { "Request(done)" } else { "Request(pending)" })
    }
}
