//! Learning which requests have ended without testing each one.

use std::{fmt, iter, ops::ControlFlow, sync::Arc, time::Duration};

use super::{endpoint::of_another_worker, request::State, shared::Shared};
use crate::{
    Error, ErrorKind, Match, Received, Request, Result, Slice,
    base::{RequestId, Space},
    request::{Follower, Outcome, QueueId, Subject},
    worker::{Engine, Locked, describe_wait},
};

/// How a receive of [`CompletionQueue::recv`] has begun.
#[derive(Debug)]
pub enum Receiving {
    /// Its message was waiting, and no token will come.
    Ended(Result<Received>),
    /// Its token will come, unless it is [withdrawn](CompletionQueue::withdraw).
    Posted(ReceiveId),
}

/// Together with its token, this names a receive of [`CompletionQueue::recv`].
#[derive(Debug, Clone, Copy, Default)]
pub struct ReceiveId(RequestId);

/// Tells which requests of one worker have ended, in the order of their ends.
///
/// A program with many requests in flight [watches](Self::watch) each under a token of its choice,
/// and then takes tokens from here. Each request keeps its own result, which a test then gives at once.
///
/// ```
/// use ferrolane::{Context, Slice};
///
/// let context = Context::new()?;
/// let (receiver, sender) = (context.worker()?, context.worker()?);
/// let queue = receiver.completion_queue()?;
/// let mut receives = [receiver.recv(0, Slice::EMPTY)?, receiver.recv(1, Slice::EMPTY)?];
/// queue.watch(&receives[0], 0)?;
/// queue.watch(&receives[1], 1)?;
///
/// sender.connect(&receiver.address())?.send(1, Slice::EMPTY)?.wait()?;
/// let token = queue.wait_timeout(std::time::Duration::from_secs(10))?;
/// assert_eq!(receives[token as usize].test().unwrap()?.tag, 1);
/// # Ok::<(), ferrolane::Error>(())
/// ```
pub struct CompletionQueue {
    shared: Arc<Shared>,
    id: QueueId,
}

impl CompletionQueue {
    pub(super) fn new(shared: &Arc<Shared>) -> Result<Self> {
        Ok(Self { id: shared.lock()?.io.requests.open_queue(), shared: shared.clone() })
    }

    /// Puts `token` into the queue when the request ends, or now if it has ended.
    ///
    /// A request is watched by one queue under one token, so a later call replaces an earlier one.
    /// If the request is dropped before its end, no token comes.
    pub fn watch<T>(&self, request: &Request<T>, token: u64) -> Result<()> {
        let requests = &mut self.shared.lock()?.io.requests;
        match &request.0 {
            State::Pending(it) if !Arc::ptr_eq(&it.shared, &self.shared) => {
                return Err(of_another_worker("request"));
            }
            State::Pending(it) => requests.set_follower(it.id, Follower::Queue(self.id, token)),
            State::Ready(_) | State::Returnable(..) | State::Taken => {
                requests.report(self.id, (token, None))
            }
        }
        Ok(())
    }

    /// Like [`Worker::recv`](crate::Worker::recv), but makes no request: [`poll`](Self::poll) gives
    /// the result with `token`. That is quicker for short messages. The other ways to take the token
    /// drop the result.
    ///
    /// Once a message has matched, the receive fails if that message is lost with its sender.
    #[inline(always)]
    pub fn recv<'a>(
        &self,
        which: impl Into<Match<'a>>,
        buffer: impl Into<Slice<'a>>,
        token: u64,
    ) -> Result<Receiving> {
        let (pattern, from) = which.into().resolve(&self.shared)?;
        let buffer = buffer.into().check_for("recv", self.shared.domains(), true)?;
        let engine = &mut *self.shared.lock()?;
        if engine.receiver.guards.is_careful() {
            buffer.inspect(|&buffer| engine.receiver.supersede(&mut engine.io, buffer));
        } else if let Some(outcome) = engine.receive_at_once(Space::Tagged, &pattern, buffer) {
            return Ok(Receiving::Ended(Ok(outcome.into_received())));
        }
        let id = engine.receiver.post(&mut engine.io, Space::Tagged, (pattern, from), buffer);
        if let Some(result) = engine.take_result(id) {
            return Ok(Receiving::Ended(result.map(Outcome::into_received)));
        }
        engine.io.requests.set_follower(id, Follower::Owner(self.id, token));
        Ok(Receiving::Posted(ReceiveId(id)))
    }

    /// Withdraws a receive of [`recv`](Self::recv), and says whether it did. It does not if a message
    /// has matched the receive, which then runs to its end, or if there is no such receive.
    pub fn withdraw(&self, ReceiveId(id): ReceiveId, token: u64) -> bool {
        let Ok(mut engine) = self.shared.lock() else { return false };
        let requests = &engine.io.requests;
        let is_posted = requests.owner(id) == Some((self.id, token))
            && matches!(requests.subject(id), Subject::Posted(..));
        if is_posted {
            engine.disown(id);
        }
        is_posted
    }

    /// Withdraws all receives of [`recv`](Self::recv), as dropping the queue does. Those that a
    /// message has matched run to their ends, but no token of any of them will come.
    pub fn withdraw_all(&self) {
        self.shared.with_engine(|engine| engine.disown_all(self.id));
    }

    /// Polls the worker once, and calls `each` with the tokens that are there then, oldest first. A
    /// receive of [`recv`](Self::recv) comes with its result. `each` runs outside the worker's lock,
    /// so it may call anything. Says whether anything happened.
    #[inline(always)]
    pub fn poll(&self, mut each: impl FnMut(u64, Option<Result<Received>>)) -> bool {
        let Ok(mut engine) = self.shared.lock() else { return false };
        if !engine.io.requests.reported(self.id).is_empty() {
            return self.poll_and_hand_out(engine, each);
        }
        match engine.poll_for_queue(self.id) {
            ControlFlow::Break((token, received)) => {
                engine.unlock();
                each(token, Some(Ok(received)));
            }
            ControlFlow::Continue(true) => self.hand_out(engine, each),
            ControlFlow::Continue(false) => return false,
        }
        true
    }

    #[inline(never)]
    fn poll_and_hand_out<'a>(
        &'a self,
        mut engine: Locked<'a>,
        each: impl FnMut(u64, Option<Result<Received>>),
    ) -> bool {
        engine.poll();
        self.hand_out(engine, each);
        true
    }

    /// Each token leaves the queue only when it is due, so a poll within `each` keeps the order.
    #[inline(never)]
    fn hand_out<'a>(
        &'a self,
        mut engine: Locked<'a>,
        mut each: impl FnMut(u64, Option<Result<Received>>),
    ) {
        for left in (0..engine.io.requests.reported(self.id).len()).rev() {
            let Some((token, result)) = self.next(&mut engine) else { return };
            drop(engine);
            each(token, result);
            let Some(Ok(again)) = (left > 0).then(|| self.shared.lock()) else { return };
            engine = again;
        }
    }

    /// Takes the oldest token. If there is none, this polls the worker once first. It runs no
    /// handlers.
    pub fn pop(&self) -> Option<u64> {
        self.shared.test(|engine| self.oldest(engine)).ok()?
    }

    /// Polls the worker once, appends all tokens to `tokens`, and returns how many there were.
    pub fn drain(&self, tokens: &mut Vec<u64>) -> usize {
        let before = tokens.len();
        self.shared.with_engine(|engine| {
            engine.poll();
            tokens.extend(iter::from_fn(|| self.oldest(engine)));
        });
        tokens.len() - before
    }

    /// Waits at most this long for a token: polling at first, and then asleep.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<u64> {
        self.shared.generation.require_current()?;
        let (test, ready) = (|| self.pop(), |engine: &mut Engine| self.oldest(engine));
        let wait = || self.shared.wait(timeout, test, ready, Engine::add_waiter);
        test().or_else(wait).ok_or_else(|| {
            let mut message = format!("timed out after {timeout:?}: no watched request has ended");
            let describe = |engine: &mut Engine| {
                let request = engine.io.requests.watched_by(self.id).next()?;
                Some(format!("; among them is the {}", describe_wait(engine, request)))
            };
            message.extend(self.shared.with_engine(describe).flatten());
            Error::new(ErrorKind::Timeout, message)
        })
    }

    fn oldest(&self, engine: &mut Engine) -> Option<u64> {
        self.next(engine).map(|(token, _)| token)
    }

    #[inline]
    fn next(&self, engine: &mut Engine) -> Option<(u64, Option<Result<Received>>)> {
        let (token, owned) = engine.io.requests.reported(self.id).pop_front()?;
        let result = owned.and_then(|id| engine.take_result(id));
        Some((token, result.map(|result| result.map(Outcome::into_received))))
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.withdraw_all();
        self.shared.with_engine(|engine| engine.io.requests.close_queue(self.id));
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").finish_non_exhaustive()
    }
}
