//! A UCP endpoint. Each has a connection of its own, so closing one leaves the peer's endpoint to
//! us working.
//!
//! MPI makes an endpoint to every rank and uses few of them, so one connects at its first use.
//! Messages wait in a backlog meanwhile. A put, a get or an atomic blocks instead, as it must for
//! its key anyway; the peer's service thread answers both.

use std::{
    cell::{Cell, RefCell},
    iter,
    net::SocketAddr,
    ptr,
    rc::{Rc, Weak},
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use ferrolane::{
    Address, Endpoint, Error, ErrorKind, Key, RemoteRegion, Request, Slice, uct::start_thread,
};
use foldhash::HashMap;

use crate::{
    abi::*,
    datatype::Data,
    inbox::{Inbox, Name},
    request::{self, Call, Outcome},
    rkey::Secret,
    span::Span,
    status::{Failure, Result, warn_once},
    stream::Stream,
    watches::WatchId,
    worker::Worker,
};

/// Open MPI unpacks a dynamic window's key anew for each access, so this many imports are kept.
const MOST_IMPORTS: usize = 1024;

/// How long a close waits for the peer to receive the next of the messages that are left.
const GRACE: Duration = Duration::from_secs(10);

enum Link {
    Idle(Address),
    Connecting(WatchId),
    Open(Endpoint),
    Failed(Failure),
}

/// An operation that waits for the connection.
type Waiting = Box<dyn FnOnce(&Worker, Result<&Endpoint>)>;

pub(crate) struct Ep {
    this: Weak<Self>,
    worker: *const Worker,
    /// How the peer's messages name it. One that dials has none until it is connected.
    pub name: RefCell<Option<Name>>,
    link: RefCell<Link>,
    backlog: RefCell<Vec<Waiting>>,
    imports: RefCell<HashMap<Secret, RemoteRegion>>,
    pub error_handler: Cell<Option<ucp_err_handler_t>>,
    pub user_data: Cell<Pointer>,
    /// It only replies, on the connection of the peer's endpoint.
    is_guest: Cell<bool>,
    pub is_closed: Cell<bool>,
    /// How many operations with a client's request have not ended.
    in_flight: Cell<usize>,
    awaiting_receives: Cell<usize>,
    /// The request that closes it, which ends after all of those, and its status.
    close_request: Cell<Option<request::Request>>,
    close_result: Cell<Result>,
    grace: Cell<Option<mpsc::Sender<()>>>,
    /// A put, a get or an atomic has outlasted its call: ever, and since the last fence.
    has_posted: Cell<bool>,
    is_unfenced: Cell<bool>,
    pub inbox: Inbox,
    pub stream: Stream,
}

/// Counts an operation for as long as it lasts.
pub(crate) struct InFlight {
    ep: Rc<Ep>,
    awaits_receive: bool,
}

impl InFlight {
    #[inline]
    pub(crate) fn end<T>(self, result: ferrolane::Result<T>) -> Result<T> {
        result.map_err(|error| self.ep.blame(error))
    }
}

impl Drop for InFlight {
    #[inline]
    fn drop(&mut self) {
        let Self { ep, awaits_receive } = self;
        ep.in_flight.update(|count| count - 1);
        ep.awaiting_receives.update(|count| count - usize::from(*awaits_receive));
        ep.close_request.get().inspect(|&request| ep.advance_close(request));
    }
}

impl Ep {
    fn new(worker: &Worker, link: Link) -> Rc<Self> {
        let ep = Rc::new_cyclic(|this| Self {
            this: this.clone(),
            worker,
            name: RefCell::default(),
            link: RefCell::new(link),
            backlog: RefCell::default(),
            imports: RefCell::default(),
            error_handler: Cell::default(),
            user_data: Cell::new(ptr::null_mut()),
            is_guest: Cell::default(),
            is_closed: Cell::default(),
            in_flight: Cell::default(),
            awaiting_receives: Cell::default(),
            grace: Cell::default(),
            close_request: Cell::default(),
            close_result: Cell::new(Ok(())),
            has_posted: Cell::default(),
            is_unfenced: Cell::default(),
            inbox: Inbox::default(),
            stream: Stream::default(),
        });
        worker.eps.borrow_mut().insert(ep.handle(), ep.clone());
        ep
    }

    /// An endpoint to a worker's address. It takes over the one that has been made for replies if
    /// its counterpart's messages have come first.
    pub(crate) fn to_worker(worker: &Worker, peer: u64, address: Address) -> Rc<Self> {
        let name = worker.router.next_name(peer);
        let Some(ep) = worker.router.find(&name) else {
            let ep = Self::new(worker, Link::Idle(address));
            worker.router.register(name, &ep);
            return ep;
        };
        ep.is_guest.set(false);
        ep.imports.take();
        ep.link.replace(Link::Idle(address));
        ep
    }

    pub(crate) fn for_replies(worker: &Worker, name: Name, endpoint: Endpoint) -> Rc<Self> {
        let ep = Self::new(worker, Link::Open(endpoint));
        ep.is_guest.set(true);
        worker.router.register(name, &ep);
        ep
    }

    pub(crate) fn to_listener(worker: &Worker, address: SocketAddr) -> Rc<Self> {
        let ep = Self::new(worker, Link::Failed(Failure(UCS_ERR_NOT_CONNECTED)));
        ep.await_connection(worker.core.dial_async(&address.to_string()));
        ep
    }

    /// A connection that a listener has taken. Its inbox stays shut until the client wants it.
    pub(crate) fn accepted(worker: &Worker, endpoint: Endpoint) -> Rc<Self> {
        let ep = Self::new(worker, Link::Open(endpoint.clone()));
        ep.inbox.shut();
        ep.on_open(endpoint);
        ep
    }

    /// Makes an endpoint of a connection request.
    pub(crate) fn accept(&self) {
        self.inbox.open();
        self.serve_later();
    }

    pub(crate) fn reject(&self) {
        self.abort(Failure(UCS_ERR_REJECTED));
        self.close(Call::SILENT, true);
    }

    pub(crate) fn handle(&self) -> Pointer {
        ptr::from_ref(self).cast_mut().cast()
    }

    #[inline]
    pub(crate) fn rc(&self) -> Rc<Self> {
        self.this.upgrade().expect("it is in use")
    }

    #[inline]
    pub(crate) fn worker(&self) -> &Worker {
        // SAFETY: only a worker and its operations hold an endpoint.
        unsafe { &*self.worker }
    }

    pub(crate) fn endpoint(&self) -> Option<Endpoint> {
        match &*self.link.borrow() {
            Link::Open(endpoint) => Some(endpoint.clone()),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn is_open_on(&self, endpoint: &Endpoint) -> bool {
        matches!(&*self.link.borrow(), Link::Open(own) if own == endpoint)
    }

    /// Why nothing more will come, once that is so.
    pub(crate) fn failure(&self) -> Option<Failure> {
        match *self.link.borrow() {
            _ if self.is_closed.get() => Some(Failure(UCS_ERR_CANCELED)),
            Link::Failed(failure) => Some(failure),
            _ => None,
        }
    }

    /// The status for an error. A client with no error handler may not expect to lose its peer, so
    /// the cause of that is printed too.
    #[cold]
    pub(crate) fn blame(&self, error: Error) -> Failure {
        if let Link::Failed(aborted @ Failure(UCS_ERR_CANCELED)) = *self.link.borrow() {
            return aborted;
        }
        let is_loss = matches!(error.kind(), ErrorKind::PeerFailed | ErrorKind::Unreachable);
        if is_loss && self.error_handler.get().is_none() && !self.is_closed.get() {
            warn_once(&error);
        }
        error.into()
    }

    /// Starts to connect, unless that has been done.
    pub(crate) fn connect(&self) {
        let connection = match &*self.link.borrow() {
            Link::Idle(address) => self.worker().core.connect_async(address),
            _ => return,
        };
        self.await_connection(connection);
    }

    fn await_connection(&self, connection: Request<Endpoint>) {
        let (worker, ep) = (self.worker(), self.rc());
        worker.connecting.update(|count| count + 1);
        let watch = worker.watches.add(connection, move |_, result| ep.on_connected(result));
        self.link.replace(Link::Connecting(watch));
    }

    /// Runs none of the client's callbacks, since it may be called within a put.
    fn on_connected(&self, result: ferrolane::Result<Endpoint>) {
        let worker = self.worker();
        worker.connecting.update(|count| count - 1);
        let result = result.map_err(|error| match (self.blame(error), &*self.name.borrow()) {
            (Failure(UCS_ERR_UNREACHABLE), None) => Failure(UCS_ERR_NOT_CONNECTED),
            (failure, _) => failure,
        });
        self.link.replace(result.clone().map_or_else(Link::Failed, Link::Open));
        for operation in self.backlog.take() {
            operation(worker, result.as_ref().map_err(|failure| *failure));
        }
        match result {
            Ok(endpoint) => self.on_open(endpoint),
            Err(_) => self.serve_later(),
        }
    }

    fn on_open(&self, endpoint: Endpoint) {
        let (worker, ep) = (self.worker(), self.rc());
        let is_unnamed = self.name.borrow().is_none();
        let has_streams = worker.context.features & UCP_FEATURE_STREAM != 0;
        if is_unnamed || has_streams || self.error_handler.get().is_some() {
            worker.watches.add(endpoint.closed(), move |_, result| ep.on_end(result));
        }
        if is_unnamed {
            worker.router.register(Name::Connection(endpoint), &self.rc());
        }
    }

    fn on_end(&self, result: ferrolane::Result<()>) {
        let worker = self.worker();
        worker.router.catch_up(worker);
        if let Some(name @ Name::Connection(_)) = &*self.name.borrow() {
            worker.router.forget(name);
        }
        let failure = result.map_or_else(Failure::from, |()| Failure(UCS_ERR_CONNECTION_RESET));
        if self.endpoint().is_some() {
            self.link.replace(Link::Failed(failure));
        }
        self.imports.take();
        self.serve();
    }

    /// Whether one of its operations may not have ended.
    pub(crate) fn may_be_busy(&self) -> bool {
        self.has_posted.get() || self.in_flight.get() > 0
    }

    pub(crate) fn has_backlog(&self) -> bool {
        !self.backlog.borrow().is_empty()
    }

    pub(crate) fn discard_backlog(&self) {
        self.backlog.take();
    }

    /// Blocks until it is connected.
    pub(crate) fn connect_now(&self) -> Result<Endpoint> {
        self.connect();
        let watch = match &*self.link.borrow() {
            Link::Open(endpoint) => return Ok(endpoint.clone()),
            Link::Failed(failure) => return Err(*failure),
            Link::Connecting(watch) => *watch,
            Link::Idle(_) => unreachable!("it has started to connect"),
        };
        self.worker().watches.finish(self.worker(), watch);
        self.connect_now()
    }

    /// Blocks until the peer has granted the key, however long that peer is stopped.
    pub(crate) fn import(&self, secret: Secret) -> Result<(Endpoint, RemoteRegion)> {
        let (endpoint, mut imports) = (self.connect_now()?, self.imports.borrow_mut());
        if let Some(region) = imports.get(&secret) {
            return Ok((endpoint, region.clone()));
        }
        let region = loop {
            match endpoint.import(&Key::new(endpoint.peer(), secret)) {
                Err(error) if error.kind() == ErrorKind::Timeout => warn_once(error),
                region => break region.map_err(|error| self.blame(error))?,
            }
        };
        if imports.len() == MOST_IMPORTS {
            imports.clear();
        }
        imports.insert(secret, region.clone());
        Ok((endpoint, region))
    }

    /// `awaits_receive` is for a send that cannot end until the peer's program receives it.
    #[inline]
    pub(crate) fn begin(&self, awaits_receive: bool) -> InFlight {
        self.in_flight.update(|count| count + 1);
        self.awaiting_receives.update(|count| count + usize::from(awaits_receive));
        InFlight { ep: self.rc(), awaits_receive }
    }

    /// Has `post` start an operation on `data`, now or when it is connected.
    #[inline(always)]
    pub(crate) fn submit(
        &self,
        call: Call,
        data: Data,
        awaits_receive: bool,
        post: impl FnOnce(&Endpoint, Slice<'_>) -> ferrolane::Result<Request> + 'static,
    ) -> ucs_status_ptr_t {
        let (worker, link) = (self.worker(), self.link.borrow());
        let Link::Open(endpoint) = &*link else {
            drop(link);
            return self.submit_later(call, data, awaits_receive, post);
        };
        let started = data.span.lend(
            worker,
            #[inline(always)]
            |slice| post(endpoint, slice),
        );
        drop(link);
        match started {
            Ok(operation) if operation.is_done() => {
                let result = operation.wait();
                drop(data);
                call.end(worker, result.map_err(|error| self.blame(error)).into())
            }
            Ok(operation) => self.follow(call, data, awaits_receive, operation),
            Err(error) => call.refuse(worker, self.blame(error)),
        }
    }

    #[inline(never)]
    fn follow(
        &self,
        call: Call,
        data: Data,
        awaits_receive: bool,
        operation: Request,
    ) -> ucs_status_ptr_t {
        let in_flight = self.begin(awaits_receive);
        call.follow_later(self.worker(), operation, move |_, result| {
            drop(data);
            in_flight.end(result).into()
        })
    }

    #[cold]
    #[inline(never)]
    fn submit_later(
        &self,
        call: Call,
        data: Data,
        awaits_receive: bool,
        post: impl FnOnce(&Endpoint, Slice<'_>) -> ferrolane::Result<Request> + 'static,
    ) -> ucs_status_ptr_t {
        if let Link::Failed(failure) = *self.link.borrow() {
            return call.refuse(self.worker(), failure);
        }
        let (request, span) = (call.open(self.worker()), data.span);
        self.start(
            awaits_receive,
            move |worker, endpoint| span.lend(worker, |slice| post(endpoint, slice)),
            move |_, result| {
                drop(data);
                request.complete(result.into());
            },
        );
        request.for_client()
    }

    /// Has `post` start an operation, now or when it is connected. `then` runs in a later `progress`.
    fn start(
        &self,
        awaits_receive: bool,
        post: impl FnOnce(&Worker, &Endpoint) -> ferrolane::Result<Request> + 'static,
        then: impl FnOnce(&Self, Result) + 'static,
    ) {
        let in_flight = self.begin(awaits_receive);
        self.when_connected(move |worker, endpoint| {
            match endpoint.and_then(|it| post(worker, it).map_err(|it| in_flight.ep.blame(it))) {
                Ok(operation) => {
                    _ = worker.watches.add(operation, move |_, result| {
                        then(&in_flight.ep, result.map_err(|error| in_flight.ep.blame(error)))
                    })
                }
                Err(failure) => worker.watches.defer(move |_| then(&in_flight.ep, Err(failure))),
            }
        });
    }

    fn when_connected(&self, operation: impl FnOnce(&Worker, Result<&Endpoint>) + 'static) {
        self.connect();
        let endpoint = match &*self.link.borrow() {
            Link::Open(endpoint) => Ok(endpoint.clone()),
            Link::Failed(failure) => Err(*failure),
            _ => return self.backlog.borrow_mut().push(Box::new(operation)),
        };
        operation(self.worker(), endpoint.as_ref().map_err(|failure| *failure));
    }

    /// Notes a put, a get or an atomic that has outlasted its call.
    #[inline]
    pub(crate) fn note_posted(&self) {
        self.has_posted.set(true);
        if !self.is_unfenced.replace(true) {
            self.worker().unfenced.borrow_mut().push(self.rc());
        }
    }

    pub(crate) fn fence(&self) {
        self.is_unfenced.set(false);
        if let Link::Open(endpoint) = &*self.link.borrow() {
            endpoint.fence();
        }
    }

    pub(crate) fn flush(&self, call: Call) -> ucs_status_ptr_t {
        if matches!(*self.link.borrow(), Link::Idle(_)) {
            return call.end(self.worker(), Outcome::OK);
        }
        self.submit(call, Span::EMPTY.into(), false, |endpoint, _| Ok(endpoint.flush()))
    }

    /// Ends after its operations, since a client then frees what their callbacks use. `force` makes
    /// them fail.
    pub(crate) fn close(&self, call: Call, force: bool) -> ucs_status_ptr_t {
        let (worker, _kept) = (self.worker(), self.rc());
        self.is_closed.set(true);
        self.error_handler.set(None);
        if self.is_unfenced.get() {
            worker.unfenced.borrow_mut().retain(|it| !ptr::eq(&**it, self));
        }
        // A connection keeps its name until it ends, since messages may come until then.
        if let Some(name @ Name::Pair(..)) = &*self.name.borrow() {
            worker.router.forget(name);
        }
        self.serve();
        if force {
            self.backlog
                .take()
                .into_iter()
                .for_each(|it| it(worker, Err(Failure(UCS_ERR_CANCELED))));
        }
        let is_open = !matches!(*self.link.borrow(), Link::Idle(_) | Link::Failed(_));
        let (is_guest, has_posted) = (self.is_guest.get(), self.has_posted.get());
        let aborts = force && !is_guest && self.endpoint().is_some() && self.may_be_busy();
        // Only a flush waits for the puts and gets that have no request.
        if is_open && has_posted {
            let flush = |_: &Worker, endpoint: &Endpoint| Ok(endpoint.flush());
            self.start(false, flush, move |ep, result| {
                ep.close_result.set(if force { Ok(()) } else { result })
            });
        }
        if aborts {
            self.abort(Failure(UCS_ERR_CANCELED));
        } else if is_open && !is_guest {
            // The core delivers the sends that have ended, so nobody need wait for the peer.
            self.when_connected(|_, endpoint| _ = endpoint.map(|it| it.clone().close()));
        }
        if self.in_flight.get() == 0 {
            worker.eps.borrow_mut().remove(&self.handle());
            return call.end(worker, Outcome::OK);
        }
        let request = call.open(worker);
        self.close_request.set(Some(request));
        self.advance_close(request);
        request.for_client()
    }

    #[cold]
    fn advance_close(&self, request: request::Request) {
        if self.in_flight.get() == 0 {
            self.close_request.set(None);
            self.grace.take();
            self.worker().eps.borrow_mut().remove(&self.handle());
            // The last operation's own callback is still to come.
            let result = self.close_result.get();
            self.worker().watches.defer(move |_| request.complete(result.into()));
        } else if self.in_flight.get() == self.awaiting_receives.get() {
            let grace = self.grace.take().unwrap_or_else(|| {
                let (grace, news) = mpsc::channel();
                self.when_connected(|_, it| _ = it.map(|it| abort_after_grace(it.clone(), news)));
                grace
            });
            _ = grace.send(());
            self.grace.set(Some(grace));
        }
    }

    /// Fails it, and drops the messages that wait.
    pub(crate) fn abort(&self, failure: Failure) {
        if let Some(endpoint) = self.endpoint() {
            endpoint.abort();
            self.link.replace(Link::Failed(failure));
        }
        self.inbox.clear();
    }

    /// Tells the client's error handler, once.
    pub(crate) fn report(&self, failure: Failure) {
        if let Some(ucp_err_handler_t { cb: Some(handler), arg }) = self.error_handler.take() {
            // SAFETY: the client has given this handler and argument for this endpoint.
            unsafe { handler(arg, self.handle(), failure.0) };
        }
    }
}

/// UCX's close cancels the sends that wait for a receive, so they must not keep ours waiting for
/// ever. The client may be asleep, so a thread keeps the time. Any news starts it anew.
fn abort_after_grace(endpoint: Endpoint, news: mpsc::Receiver<()>) {
    let waiting = endpoint.clone();
    let wait = move || {
        let end = iter::repeat_with(|| news.recv_timeout(GRACE)).find_map(Result::err);
        if end == Some(RecvTimeoutError::Timeout) {
            warn_once("an endpoint was closed with a message that has not been received");
            waiting.abort();
        }
    };
    if start_thread("ferrolane-close", wait).is_err() {
        endpoint.abort();
    }
}
