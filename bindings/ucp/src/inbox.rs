//! Active messages and the bytes of streams. Both travel as one kind of the core's active
//! messages, whose prefix names the endpoint that they are for.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
};

use ferrolane::{Endpoint, MAX_HEADER, Message, Received};
use foldhash::HashMap;
use smallvec::SmallVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    abi::*,
    datatype::{Data, zeros},
    endpoint::Ep,
    request::Call,
    span::{Hint, Span},
    status::{Result, warn_once},
    watches::WatchId,
    worker::Worker,
};

const CORE_ID: u16 = 0;
/// One `progress` takes at most this many messages, so that it returns under a flood.
const BATCH: usize = 64;
/// More batches than a peer that has gone can have left behind.
const MOST_BATCHES_LEFT: usize = 1 << 14;

pub(crate) const MAX_AM_HEADER: usize = MAX_HEADER - size_of::<Prefix>();

/// Which of our endpoints a message is for.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Name {
    /// A peer and an ordinal. As in UCX, our nth endpoint to a worker pairs with its nth to us.
    Pair(u64, u32),
    /// One that has dialled or has been accepted.
    Connection(Endpoint),
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Prefix {
    ordinal: u32,
    pub id: u16,
    /// The flags of `ucp_am_send_nbx`.
    pub flags: u8,
    is_stream: u8,
}

impl Prefix {
    const BY_CONNECTION: u32 = u32::MAX;
    pub(crate) const STREAM: Self = Self { ordinal: 0, id: 0, flags: 0, is_stream: 1 };

    pub(crate) fn active(id: u16, flags: u8) -> Self {
        Self { ordinal: 0, id, flags, is_stream: 0 }
    }

    fn of(message: &Message) -> Option<Self> {
        Self::read_from_prefix(message.header()).ok().map(|(prefix, _)| prefix)
    }
}

/// Takes a worker's messages, and gives each to its endpoint.
#[derive(Default)]
pub(crate) struct Router {
    by_name: RefCell<HashMap<Name, Rc<Ep>>>,
    /// How many endpoints have been made to each peer.
    ordinals: RefCell<HashMap<u64, u32>>,
    /// The messages that have overtaken the news of their connection.
    early: RefCell<Vec<Message>>,
    next: Cell<Option<WatchId>>,
}

impl Router {
    pub(crate) fn next_name(&self, peer: u64) -> Name {
        let mut ordinals = self.ordinals.borrow_mut();
        let count = ordinals.entry(peer).or_default();
        *count = (*count + 1) % Prefix::BY_CONNECTION;
        Name::Pair(peer, *count)
    }

    pub(crate) fn find(&self, name: &Name) -> Option<Rc<Ep>> {
        self.by_name.borrow().get(name).cloned()
    }

    pub(crate) fn register(&self, name: Name, ep: &Rc<Ep>) {
        if let Name::Connection(endpoint) = &name {
            let mut early = self.early.borrow_mut();
            ep.inbox
                .waiting
                .borrow_mut()
                .extend(early.extract_if(.., |it| it.endpoint() == *endpoint));
            if !ep.inbox.waiting.borrow().is_empty() {
                ep.serve_later();
            }
        }
        ep.name.replace(Some(name.clone()));
        self.by_name.borrow_mut().insert(name, ep.clone());
    }

    pub(crate) fn forget(&self, name: &Name) {
        self.by_name.borrow_mut().remove(name);
    }

    /// Waits for the next message.
    pub(crate) fn receive(&self, worker: &Worker) {
        self.await_message(worker, worker.core.am_recv(CORE_ID));
    }

    fn await_message(&self, worker: &Worker, request: ferrolane::Request<Message>) {
        self.next.set(Some(worker.watches.add(request, |worker, mut message| {
            let this = &worker.router;
            this.next.set(None);
            for taken in 1.. {
                // It fails only when the worker has ended.
                let Ok(arrived) = message else { return };
                this.route(worker, arrived);
                let next = worker.core.am_recv(CORE_ID);
                if taken == BATCH || !next.is_done() {
                    return this.await_message(worker, next);
                }
                message = next.wait();
            }
        })));
    }

    /// Routes the messages that have come, which precede the news of their connection's end.
    pub(crate) fn catch_up(&self, worker: &Worker) {
        for _ in 0..MOST_BATCHES_LEFT {
            if !self.next.get().is_some_and(|next| worker.watches.finish_if_done(worker, next)) {
                return;
            }
        }
    }

    fn route(&self, worker: &Worker, message: Message) {
        let Some(Prefix { ordinal, .. }) = Prefix::of(&message) else {
            return warn_once("a peer that is no UCX program has sent an active message");
        };
        let name = match ordinal {
            Prefix::BY_CONNECTION => Name::Connection(message.endpoint()),
            _ => Name::Pair(message.peer().into(), ordinal),
        };
        let ep = match (self.find(&name), name) {
            (Some(ep), _) => ep,
            (None, name @ Name::Pair(..)) => Ep::for_replies(worker, name, message.endpoint()),
            (None, Name::Connection(_)) => return self.early.borrow_mut().push(message),
        };
        ep.inbox.waiting.borrow_mut().push_back(message);
        ep.serve();
    }
}

/// An endpoint's messages, which are served in order.
#[derive(Default)]
pub(crate) struct Inbox {
    waiting: RefCell<VecDeque<Message>>,
    /// How many things keep the next message waiting: a callback, a fetch, or a client that has
    /// not yet accepted the connection.
    holds: Cell<u32>,
}

impl Inbox {
    pub(crate) fn shut(&self) {
        self.holds.update(|holds| holds + 1);
    }

    pub(crate) fn open(&self) {
        self.holds.update(|holds| holds - 1);
    }

    pub(crate) fn clear(&self) {
        self.waiting.take();
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.holds.get() == 0 && self.waiting.borrow().is_empty()
    }
}

impl Ep {
    #[inline]
    pub(crate) fn send_message(
        &self,
        call: Call,
        mut prefix: Prefix,
        header: &[u8],
        data: Data,
    ) -> ucs_status_ptr_t {
        prefix.ordinal = match *self.name.borrow() {
            Some(Name::Pair(_, ordinal)) => ordinal,
            _ => Prefix::BY_CONNECTION,
        };
        let mut bytes = SmallVec::<[u8; 96]>::from_slice(prefix.as_bytes());
        bytes.extend_from_slice(header);
        self.submit(call, data, false, move |endpoint, data| {
            endpoint.am_send(CORE_ID, &bytes, data)
        })
    }

    /// Serves the messages that wait, and after the last of them reports the endpoint's failure.
    pub(crate) fn serve(&self) {
        // A callback may close the endpoint.
        let (inbox, _kept) = (&self.inbox, self.rc());
        while inbox.holds.get() == 0 {
            let Some(message) = inbox.waiting.borrow_mut().pop_front() else { break };
            let prefix = Prefix::of(&message).expect("it has been routed");
            inbox.shut();
            match prefix.is_stream {
                0 => self.worker().handlers.on_message(self, prefix, message),
                _ => self.on_stream_message(message),
            }
            inbox.open();
        }
        if let Some(failure) = self.failure().filter(|_| inbox.is_idle()) {
            self.fail_stream(failure);
            self.report(failure);
        }
    }

    pub(crate) fn serve_later(&self) {
        let ep = self.rc();
        self.worker().watches.defer(move |_| ep.serve());
    }

    /// Moves a message's data to `span`, and holds the later messages back until `then` has run.
    pub(crate) fn fetch(
        &self,
        message: Message,
        span: Span,
        then: impl FnOnce(&Self, Result<usize>) + 'static,
    ) {
        let length = |result: ferrolane::Result<Received>| Ok(result?.len);
        match span.lend(self.worker(), |slice| message.recv(slice)) {
            Err(error) => then(self, Err(error.into())),
            Ok(request) if request.is_done() => then(self, length(request.wait())),
            Ok(request) => {
                let (ep, in_flight) = (self.rc(), self.begin(false));
                self.inbox.shut();
                self.worker().watches.add(request, move |_, result| {
                    then(&ep, length(result));
                    ep.inbox.open();
                    ep.serve();
                    drop(in_flight);
                });
            }
        }
    }

    /// Like [`Self::fetch`], to new memory. `then` gets that, and the offset of the aligned data.
    pub(crate) fn fetch_bytes(
        &self,
        message: Message,
        alignment: usize,
        then: impl FnOnce(&Self, Result<(Vec<u8>, usize)>) + 'static,
    ) {
        let len = message.len();
        let mut bytes = match zeros(len.saturating_add(alignment - 1)) {
            Ok(bytes) => bytes,
            Err(failure) => {
                message.reject();
                return then(self, Err(failure));
            }
        };
        let offset = bytes.as_ptr().addr().next_multiple_of(alignment) - bytes.as_ptr().addr();
        bytes.truncate(offset + len);
        // SAFETY: the continuation owns the bytes.
        let span = unsafe { Span::new(bytes[offset..].as_mut_ptr(), len, Hint::Host) };
        self.fetch(message, span, move |ep, result| then(ep, result.map(|_| (bytes, offset))));
    }
}
