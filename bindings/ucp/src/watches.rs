//! Runs a continuation inside `progress` when one of the core's requests has ended.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use ferrolane::{CompletionQueue, Request, Result};
use slab::Slab;

use crate::{request, worker::Worker};

/// How long a worker that is destroyed waits for the transfers that use its client's memory.
const LAST_WAIT: Duration = Duration::from_secs(1);

/// Names a watch until its continuation runs.
pub(crate) type WatchId = usize;

trait Watch {
    /// Says whether the request has ended.
    fn test(&mut self) -> bool;
    fn receive(&self) -> Option<request::Request>;
    fn cancel(&self);
    /// Waits for the request, and runs the continuation.
    fn finish(self: Box<Self>, worker: &Worker);
    fn abandon(self: Box<Self>, deadline: Instant);
}

struct Continued<T, F> {
    request: Request<T>,
    result: Option<Result<T>>,
    then: F,
    /// The request uses memory that the client or the continuation owns.
    borrows: bool,
    /// The client's request, if it is of a tagged receive.
    receive: Option<request::Request>,
}

impl<T, F: FnOnce(&Worker, Result<T>)> Watch for Continued<T, F> {
    fn test(&mut self) -> bool {
        self.result = self.request.test();
        self.result.is_some()
    }

    fn receive(&self) -> Option<request::Request> {
        self.receive
    }

    fn cancel(&self) {
        self.request.cancel();
    }

    fn finish(self: Box<Self>, worker: &Worker) {
        let Self { request, result, then, .. } = *self;
        then(worker, result.unwrap_or_else(|| request.wait()));
    }

    fn abandon(mut self: Box<Self>, deadline: Instant) {
        self.request.cancel();
        if self.borrows {
            _ = self.request.wait_timeout(deadline.saturating_duration_since(Instant::now()));
            if !self.request.is_done() {
                std::mem::forget(self.then);
            }
        }
    }
}

pub(crate) struct Watches {
    queue: CompletionQueue,
    watched: RefCell<Slab<Box<dyn Watch>>>,
    /// Keeps its capacity between polls.
    tokens: Cell<Vec<u64>>,
}

impl Watches {
    pub(crate) fn new(queue: CompletionQueue) -> Self {
        Self { queue, watched: RefCell::default(), tokens: Cell::default() }
    }

    /// Watches a request that uses none of the client's memory.
    pub(crate) fn event<T: 'static>(
        &self,
        request: Request<T>,
        then: impl FnOnce(&Worker, Result<T>) + 'static,
    ) -> WatchId {
        self.add(Continued { request, result: None, then, borrows: false, receive: None })
    }

    /// Watches a request that uses the memory of the client or of `then`.
    #[inline]
    pub(crate) fn transfer<T: 'static>(
        &self,
        request: Request<T>,
        receive: Option<request::Request>,
        then: impl FnOnce(&Worker, Result<T>) + 'static,
    ) -> WatchId {
        self.add(Continued { request, result: None, then, borrows: true, receive })
    }

    /// Runs `then` in the next `progress`.
    pub(crate) fn defer(&self, then: impl FnOnce(&Worker) + 'static) {
        let ended = Request::all([]).expect("no request is of another worker");
        self.event(ended, |worker, _| then(worker));
    }

    #[inline]
    fn add<T: 'static, F>(&self, watch: Continued<T, F>) -> WatchId
    where
        F: FnOnce(&Worker, Result<T>) + 'static,
    {
        let mut watched = self.watched.borrow_mut();
        // This fails only in a forked child, where the worker starts nothing.
        _ = self.queue.watch(&watch.request, watched.vacant_key() as u64);
        watched.insert(Box::new(watch))
    }

    /// Polls the worker, and runs the continuations that are due. Returns their number.
    #[inline]
    pub(crate) fn poll(&self, worker: &Worker) -> usize {
        let mut tokens = self.tokens.take();
        let count = self.queue.drain(&mut tokens);
        for token in tokens.drain(..) {
            // The token of a watch that has been finished early may name a newer one.
            self.finish_if_done(worker, token as WatchId);
        }
        self.tokens.set(tokens);
        count
    }

    pub(crate) fn finish_if_done(&self, worker: &Worker, id: WatchId) -> bool {
        let is_done = self.watched.borrow_mut().get_mut(id).is_some_and(|it| it.test());
        if is_done {
            self.finish(worker, id);
        }
        is_done
    }

    /// Blocks until the request has ended, and runs no other continuation.
    pub(crate) fn finish(&self, worker: &Worker, id: WatchId) {
        let watch = self.watched.borrow_mut().remove(id);
        watch.finish(worker);
    }

    pub(crate) fn is_of_receive(&self, id: WatchId, receive: request::Request) -> bool {
        self.watched.borrow().get(id).is_some_and(|it| it.receive() == Some(receive))
    }

    pub(crate) fn cancel(&self, id: WatchId) {
        self.watched.borrow()[id].cancel();
    }

    /// Ends all watches, and runs no continuation.
    pub(crate) fn abandon_all(&self) {
        let deadline = Instant::now() + LAST_WAIT;
        self.watched.take().into_iter().for_each(|(_, watch)| watch.abandon(deadline));
    }
}
