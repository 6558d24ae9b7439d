//! The receiving side of an endpoint's stream of bytes.
//!
//! As in UCX, a send ends whether or not the peer has posted a receive. So a message goes straight
//! to a receive that has room for it, and otherwise to a chunk of our own.

use std::{cell::RefCell, collections::VecDeque};

use ferrolane::Message;

use crate::{
    abi::*,
    datatype::Data,
    endpoint::Ep,
    request::{Call, Outcome, Request},
    span::Span,
    status::{Failure, Result, status_of},
    worker::Worker,
};

pub(crate) struct Receive {
    target: Data,
    filled: usize,
    /// It ends when it has a multiple of this many bytes.
    unit: usize,
}

impl Receive {
    pub(crate) fn new(target: Data, element_size: usize, waits_for_all: bool) -> Self {
        let unit = if waits_for_all { target.span.len() } else { element_size };
        Self { target, filled: 0, unit }
    }

    fn room(&self) -> Span {
        self.target.span.part(self.filled, usize::MAX)
    }

    fn is_satisfied(&self) -> bool {
        self.room().len() == 0 || self.filled > 0 && self.filled.is_multiple_of(self.unit)
    }

    fn end(self, worker: &Worker, result: Result) -> Outcome {
        let result = result.and_then(|()| self.target.unpack(worker, self.filled));
        Outcome::new(status_of(result), 0, self.filled)
    }
}

/// At most one of the two has entries.
#[derive(Default)]
pub(crate) struct Stream {
    /// Each with how many of its bytes have been read.
    chunks: RefCell<VecDeque<(Vec<u8>, usize)>>,
    receives: RefCell<VecDeque<(Receive, Request)>>,
}

impl Stream {
    pub(crate) fn has_bytes(&self) -> bool {
        !self.chunks.borrow().is_empty()
    }

    /// The oldest chunk, and the offset of its unread bytes.
    pub(crate) fn take_chunk(&self) -> Option<(Vec<u8>, usize)> {
        self.chunks.borrow_mut().pop_front()
    }

    /// Gives a receive the bytes that are waiting. Returns its result if that ends it.
    fn fill(&self, worker: &Worker, receive: &mut Receive) -> Option<Result> {
        let mut chunks = self.chunks.borrow_mut();
        while let (Some((chunk, read)), 1..) = (chunks.front_mut(), receive.room().len()) {
            let len = receive.room().len().min(chunk.len() - *read);
            if let Err(error) = receive.room().write(worker, &chunk[*read..][..len]) {
                return Some(Err(error.into()));
            }
            receive.filled += len;
            *read += len;
            chunks.pop_front_if(|(chunk, read)| *read == chunk.len());
        }
        receive.is_satisfied().then_some(Ok(()))
    }

    fn serve_receives(&self, worker: &Worker) {
        loop {
            let Some((mut receive, request)) = self.receives.borrow_mut().pop_front() else {
                return;
            };
            match self.fill(worker, &mut receive) {
                Some(result) => request.complete(receive.end(worker, result)),
                None => return self.receives.borrow_mut().push_front((receive, request)),
            }
        }
    }
}

impl Ep {
    /// `len` is set if it ends at once.
    pub(crate) fn receive_stream(
        &self,
        call: Call,
        mut receive: Receive,
        len: Option<&mut usize>,
    ) -> ucs_status_ptr_t {
        let (worker, stream) = (self.worker(), &self.stream);
        if stream.receives.borrow().is_empty()
            && let Some(result) = stream.fill(worker, &mut receive)
        {
            len.into_iter().for_each(|len| *len = receive.filled);
            return call.end(worker, receive.end(worker, result));
        } else if let Some(failure) = self.failure().filter(|_| self.inbox.is_idle()) {
            return call.refuse(worker, failure);
        }
        self.connect();
        let request = call.open(worker);
        stream.receives.borrow_mut().push_back((receive, request));
        request.for_client()
    }

    pub(crate) fn on_stream_message(&self, message: Message) {
        if self.is_closed.get() || message.is_empty() {
            return;
        }
        let has_room = |(receive, _): &mut (Receive, _)| receive.room().len() >= message.len();
        let Some((mut receive, request)) = self.stream.receives.borrow_mut().pop_front_if(has_room)
        else {
            return self.fetch_bytes(message, 1, |ep, fetched| match fetched {
                Ok(chunk) => {
                    ep.stream.chunks.borrow_mut().push_back(chunk);
                    ep.stream.serve_receives(ep.worker());
                }
                Err(failure) => ep.lose_bytes(failure),
            });
        };
        self.fetch(message, receive.room(), move |ep, fetched| match fetched {
            Ok(len) => {
                receive.filled += len;
                ep.stream.receives.borrow_mut().push_front((receive, request));
                ep.stream.serve_receives(ep.worker());
            }
            Err(failure) => {
                ep.stream.receives.borrow_mut().push_front((receive, request));
                ep.lose_bytes(failure);
            }
        });
    }

    /// A stream with a gap must not go on.
    fn lose_bytes(&self, failure: Failure) {
        self.abort(failure);
        self.fail_stream(failure);
    }

    pub(crate) fn fail_stream(&self, failure: Failure) {
        for (receive, request) in self.stream.receives.take() {
            request.complete(receive.end(self.worker(), Err(failure)));
        }
    }
}
