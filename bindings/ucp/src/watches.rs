//! Runs a continuation inside `progress` when one of the core's requests has ended.

use std::{any::Any, cell::RefCell};

use ferrolane::{CompletionQueue, Request, Result};
use slab::Slab;

use crate::{request, worker::Worker};

/// Names a watch until its continuation runs.
pub(crate) type WatchId = usize;

trait Watch {
    /// Says whether the request has ended.
    fn test(&mut self) -> bool;
    fn cancel(&self);
    /// Waits for the request, and runs the continuation.
    fn finish(self: Box<Self>, worker: &Worker);
    /// Cancels and drops the request, and gives the continuation, which may own its memory.
    fn abandon(self: Box<Self>) -> Box<dyn Any>;
}

struct Continued<T, F> {
    request: Request<T>,
    result: Option<Result<T>>,
    then: F,
}

impl<T, F: FnOnce(&Worker, Result<T>) + 'static> Watch for Continued<T, F> {
    fn test(&mut self) -> bool {
        self.result = self.request.test();
        self.result.is_some()
    }

    fn cancel(&self) {
        self.request.cancel();
    }

    fn finish(self: Box<Self>, worker: &Worker) {
        let Self { request, result, then } = *self;
        then(worker, result.unwrap_or_else(|| request.wait()));
    }

    fn abandon(self: Box<Self>) -> Box<dyn Any> {
        self.request.cancel();
        Box::new(self.then)
    }
}

pub(crate) struct Watches {
    /// Its tokens are the ids of watches, and those of tagged receives.
    queue: CompletionQueue,
    watched: RefCell<Slab<Box<dyn Watch>>>,
}

impl Watches {
    pub(crate) fn new(queue: CompletionQueue) -> Self {
        Self { queue, watched: RefCell::default() }
    }

    #[inline]
    pub(crate) fn queue(&self) -> &CompletionQueue {
        &self.queue
    }

    pub(crate) fn add<T: 'static>(
        &self,
        request: Request<T>,
        then: impl FnOnce(&Worker, Result<T>) + 'static,
    ) -> WatchId {
        let mut watched = self.watched.borrow_mut();
        // This fails only in a forked child, where the worker starts nothing.
        _ = self.queue.watch(&request, watched.vacant_key() as u64);
        watched.insert(Box::new(Continued { request, result: None, then }))
    }

    /// Runs `then` in the next `progress`.
    pub(crate) fn defer(&self, then: impl FnOnce(&Worker) + 'static) {
        let ended = Request::all([]).expect("no request is of another worker");
        self.add(ended, |worker, _| then(worker));
    }

    /// Polls the worker, and ends what is due. Says whether anything happened.
    #[inline(always)]
    pub(crate) fn poll(&self, worker: &Worker) -> bool {
        self.queue.poll(
            #[inline(always)]
            |token, received| match received {
                // SAFETY: only `Call::receive` posts receives on this queue.
                Some(result) => unsafe { request::Request::end_receive(worker, token, result) },
                // The token of a watch that has been finished early may name a newer one.
                None => _ = self.finish_if_done(worker, token as WatchId),
            },
        )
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

    pub(crate) fn cancel(&self, id: WatchId) {
        self.watched.borrow()[id].cancel();
    }

    /// Cancels all requests and receives, and runs no continuation. What it returns must be kept
    /// until they have ended.
    pub(crate) fn abandon_all(&self) -> Vec<Box<dyn Any>> {
        self.queue.withdraw_all();
        self.watched.take().into_iter().map(|(_, watch)| watch.abandon()).collect()
    }
}
