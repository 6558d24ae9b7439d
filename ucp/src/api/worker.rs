//! The object that connects, receives and makes progress.

use std::{
    borrow::Cow,
    fmt,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    os::fd::{AsFd, BorrowedFd},
    panic::AssertUnwindSafe,
    sync::Arc,
    task::Wake,
};

use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

use super::{
    listener,
    message::{receive, received},
    request::UNIT,
    shared::Shared,
};
use crate::{
    Access, Address, CompletionQueue, Context, Endpoint, Error, Listener, Match, Message, Metrics,
    PeerId, PendingOperation, Received, Region, Request, Result, Slice, WorkerCounters,
    base::{ListenerId, Space},
    message::{Dispatcher, Handler, Pattern},
    request::StreamPosition,
    sys::{Background, Place},
    uct::Uuid,
    wire::AddressFields,
    worker::{Engine, list_pending, metrics},
};

/// Connects to peers, exposes memory to them, and receives their messages. Clones share it.
///
/// Its operations advance while a thread polls or waits, and otherwise on the context's service
/// thread. It has one lock, so threads that must not contend take a worker each.
///
/// It lives until its last endpoint, region and request are gone. It then gives its peers up to a
/// second to finish, and waits until they have every message whose send has succeeded.
#[derive(Clone)]
pub struct Worker {
    pub(crate) shared: Arc<Shared>,
    address: Arc<Address>,
    /// The listener behind its address.
    listener: ListenerId,
    event_fd: Arc<EventFdWaker>,
}

struct EventFdWaker(EventFd);

impl Wake for EventFdWaker {
    fn wake(self: Arc<Self>) {
        // The write fails only if the counter is full, and the descriptor is then readable already.
        let _ = self.0.write(1);
    }
}

impl Context {
    /// Makes a worker, which connects to peers and runs operations.
    pub fn worker(&self) -> Result<Worker> {
        let (id, secret) = (PeerId::random()?, Uuid::random()?);
        let event_fd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map_err(|cause| Error::os("create a worker", cause))?;
        let mut sockets = vec![listener::bind(&Place::Abstract(id.0))?];
        let places = self.interfaces.for_addresses().map(|ip| SocketAddr::new(ip, 0));
        sockets.extend(self.interfaces.ports.listen(&Vec::from_iter(places))?);
        let network = sockets.iter().filter_map(|(_, place)| place.tcp());
        let address =
            Arc::new(Address(AddressFields { worker: id, secret, network: network.collect() }));
        let shared = Shared::start(self, id)?;
        shared.lock()?.io.peers.lanes.places.clone_from(&address.0.network);
        let listener = shared.lock()?.connector.listen(&secret.0, sockets)?;
        Ok(Worker { shared, address, listener, event_fd: Arc::new(EventFdWaker(event_fd)) })
    }

    /// The interfaces that `FERROLANE_NET_DEVICES` picks, with the best first, and their addresses.
    pub fn interfaces(&self) -> Vec<(String, IpAddr)> {
        self.interfaces.picked()
    }

    /// The range of `FERROLANE_PORTS`, if it is set.
    pub fn ports(&self) -> Option<RangeInclusive<u16>> {
        self.interfaces.ports.0.clone()
    }
}

impl Worker {
    /// The context that made it.
    pub fn context(&self) -> &Context {
        &self.shared.context
    }

    /// The id by which its peers know it.
    pub fn id(&self) -> PeerId {
        self.address.0.worker
    }

    /// The address that peers connect to. It works on this host, and from other hosts if
    /// `FERROLANE_NET_DEVICES` is set.
    pub fn address(&self) -> Address {
        Address::clone(&self.address)
    }

    /// Waits for the next connection that a peer makes to [`address`](Self::address). A connection
    /// works even if the program never accepts it.
    pub fn accept(&self) -> Request<Endpoint> {
        listener::accept(&self.shared, self.listener)
    }

    /// Listens at `HOST:PORT` or `unix:PATH` for peers that prove `FERROLANE_TOKEN`.
    ///
    /// It listens at each address of `HOST` that this host has, and `*` means all of them. Port 0
    /// picks a free port, within `FERROLANE_PORTS`.
    ///
    /// Outside loopback a token is required, unless `FERROLANE_ALLOW_UNAUTHENTICATED` is set.
    /// With no token, encryption keeps out only those who just listen.
    pub fn listen(&self, address: &str) -> Result<Listener> {
        Listener::new(&self.shared, address)
    }

    /// Lets the peers that are given the region's key reach this memory.
    ///
    /// A peer on this host may map it, and can then see the whole allocation that it is part of.
    /// Registered memory that does not allow the access, such as a read-only mapping, is refused.
    pub fn expose<'a>(&self, memory: impl Into<Slice<'a>>, access: Access) -> Result<Region> {
        Region::new(self, memory.into(), access, Uuid::random()?)
    }

    /// Like [`expose`](Self::expose), under a secret of 16 random bytes that the caller has drawn.
    /// Several workers can so expose the same memory under one secret, from which a peer of any of
    /// them makes the key with [`Key::new`](crate::Key::new). One worker refuses a secret in use.
    pub fn expose_under<'a>(
        &self,
        secret: [u8; 16],
        memory: impl Into<Slice<'a>>,
        access: Access,
    ) -> Result<Region> {
        Region::new(self, memory.into(), access, Uuid(secret))
    }

    /// Polls the transports once and runs the handlers that are due. Says whether anything happened.
    #[inline]
    pub fn progress(&self) -> bool {
        let Ok(mut engine) = self.shared.lock() else { return false };
        let (worked, due) = (engine.poll(), engine.receiver.mailboxes.handlers.take_on_dispatch());
        drop(engine);
        due.inspect(|&due| dispatch(&self.shared, due));
        worked
    }

    /// Like [`progress`](Self::progress), but leaves the handlers to their own thread.
    #[doc(hidden)]
    pub fn poll(&self) -> bool {
        self.shared.with_engine(Engine::poll).unwrap_or(false)
    }

    /// [`Endpoint::flush`] on every connection.
    pub fn flush(&self) -> Request {
        Request::start(&self.shared, UNIT, |engine| {
            let flushes = engine.io.peers.flush_all(&mut engine.io.requests);
            engine.group(flushes)
        })
    }

    /// Receives the earliest tagged message that matches, now or when it comes.
    ///
    /// A message that is longer than the buffer is consumed, and ends this with
    /// [`ErrorKind::Truncated`](crate::ErrorKind::Truncated). An earlier receive into the same bytes
    /// whose last wait has timed out is [given up](Request::give_up).
    #[inline]
    pub fn recv<'a>(
        &self,
        which: impl Into<Match<'a>>,
        buffer: impl Into<Slice<'a>>,
    ) -> Result<Request<Received>> {
        let (pattern, from) = which.into().resolve(&self.shared)?;
        let buffer = buffer.into().check_for("recv", self.shared.domains(), true)?;
        let mut engine = self.shared.lock()?;
        if engine.receiver.guards.is_careful() {
            return Ok(receive(
                &self.shared,
                engine,
                &StreamPosition::default(),
                (pattern, from),
                buffer,
            ));
        }
        if let Some(outcome) = engine.receive_at_once(Space::Tagged, &pattern, buffer) {
            return Ok(Request::ready(Ok(outcome.into_received())));
        }
        let Engine { io, receiver, .. } = &mut *engine;
        let id = receiver.post(io, Space::Tagged, (pattern, from), buffer);
        Ok(Request::new(&self.shared, &mut engine, id, received))
    }

    /// Lets [`Request::give_up`] work on every later receive, even on one that was never waited for.
    /// It is for languages in which a task can be cancelled before it has looked at its request.
    #[doc(hidden)]
    pub fn record_receives(&self) {
        self.shared.with_engine(|engine| engine.receiver.guards.record_all());
    }

    /// The earliest tagged message that matches, if one is waiting. It stays where it is.
    pub fn probe<'a>(&self, which: impl Into<Match<'a>>) -> Option<Received> {
        let pattern = which.into().pattern();
        self.shared.test(|engine| engine.receiver.mailboxes.probe(&mut engine.io, &pattern)).ok()?
    }

    /// Like [`probe`](Self::probe), but takes the message, so that no other receive can.
    pub fn claim<'a>(&self, which: impl Into<Match<'a>>) -> Option<Message> {
        let pattern = which.into().pattern();
        let claim = |engine: &mut Engine| engine.receiver.mailboxes.claim(&mut engine.io, &pattern);
        Some(Message::new(self.shared.clone(), self.shared.test(claim).ok()??))
    }

    /// Starts to buffer the unmatched messages whose senders allow that by `FERROLANE_BUFFERED_SEND`,
    /// so that their sends end. It happens by itself within 0.2 s; call this when you are idle.
    pub fn buffer_unmatched(&self) {
        self.shared.with_engine(|engine| engine.receiver.buffer_unmatched(&mut engine.io));
    }

    /// The next notification, whose bytes are its [`header`](Message::header). If the request is
    /// dropped, none is lost.
    pub fn notification(&self) -> Request<Message> {
        self.next_message(Space::Notifications, 0)
    }

    /// The next active message with this id, unless the id has a handler. If the request is
    /// dropped, none is lost.
    pub fn am_recv(&self, id: u16) -> Request<Message> {
        self.next_message(Space::Active(id), id.into())
    }

    #[inline]
    fn next_message(&self, space: Space, tag: u64) -> Request<Message> {
        let pattern = Pattern::exact(tag);
        let mut engine = match self.shared.lock() {
            Ok(engine) => engine,
            Err(error) => return Request::ready(Err(error)),
        };
        if let Some(outcome) = engine.receive_at_once(space, &pattern, None) {
            let message = Message::delivered(outcome, Cow::Borrowed(&self.shared));
            return Request::returnable(message, Message::put_back);
        }
        let Engine { io, receiver, .. } = &mut *engine;
        let id = receiver.post(io, space, (pattern, None), None);
        Request::new(&self.shared, &mut engine, id, Message::delivered)
    }

    /// Calls `handler` with each active message of this id, those that are waiting included.
    ///
    /// Handlers run one at a time and in order, on a thread of their own or inside
    /// [`progress`](Self::progress), and never inside a wait. They may call anything, but hold up the
    /// other handlers while they do. One that holds a handle of this worker keeps it alive until it
    /// is cleared.
    pub fn am_set_handler(
        &self,
        id: u16,
        mut handler: impl FnMut(Message) + Send + 'static,
    ) -> Result<()> {
        let shared = Arc::downgrade(&self.shared);
        // The upgrade always succeeds, since the thread that runs a handler holds the worker.
        let handler: Handler = Arc::new(Mutex::new(move |arrival| {
            if let Some(shared) = shared.upgrade() {
                handler(Message::new(shared, arrival));
            }
        }));
        let mut engine = self.shared.lock()?;
        engine.receiver.mailboxes.handlers.require_dispatcher(|| start_dispatcher(&self.shared))?;
        let replaced = engine.receiver.mailboxes.set_handler(id, handler);
        drop((engine, replaced));
        Ok(())
    }

    /// Lets the active messages of this id wait for [`am_recv`](Self::am_recv) again.
    pub fn am_clear_handler(&self, id: u16) {
        self.shared.with_engine(|engine| engine.receiver.clear_handlers(&mut engine.io, Some(id)));
    }

    /// A descriptor for `epoll`. After [`arm`](Self::arm) it turns readable when a request ends, a
    /// message or a connection comes, or a connection ends.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.event_fd.0.as_fd()
    }

    /// Says whether to sleep on [`event_fd`](Self::event_fd) now. If not, something has happened
    /// since the last call: look at the requests again, and then call this again.
    pub fn arm(&self) -> bool {
        let Ok(mut engine) = self.shared.lock() else { return false };
        // The read clears the descriptor, and fails harmlessly if that is clear already.
        let _ = self.event_fd.0.read();
        engine.hand_over();
        engine.io.requests.wakeups.arm(self.event_fd.clone().into())
    }

    /// Wakes a thread that sleeps on [`event_fd`](Self::event_fd), or else makes the next
    /// [`arm`](Self::arm) return `false`.
    pub fn wake(&self) {
        self.shared.with_engine(|engine| engine.io.requests.wakeups.announce());
    }

    /// Makes a queue that tells which of this worker's requests have ended.
    pub fn completion_queue(&self) -> Result<CompletionQueue> {
        CompletionQueue::new(&self.shared)
    }

    /// The counts of what has happened to its connections.
    pub fn counters(&self) -> WorkerCounters {
        self.shared.with_engine(|engine| engine.counters()).unwrap_or_default()
    }

    /// Its operations that have not ended, oldest first, each with what it waits for. Any thread may
    /// ask, also while others wait.
    pub fn pending(&self) -> Result<Vec<PendingOperation>> {
        Ok(list_pending(&*self.shared.lock()?))
    }

    /// A snapshot of its totals and latencies. [`Context::prometheus`] gives the same as text.
    pub fn metrics(&self) -> Result<Metrics> {
        Ok(metrics(&*self.shared.lock()?))
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker({})", self.id())
    }
}

/// Starts the thread that runs handlers when the program is not calling `progress`.
fn start_dispatcher(shared: &Arc<Shared>) -> Result<Dispatcher> {
    let ((thread, _), shared) = (Background::start("ferrolane-handlers")?, Arc::downgrade(shared));
    Ok(Box::new(move || {
        let shared = shared.clone();
        thread.run(move || shared.upgrade().iter().for_each(|it| dispatch(it, usize::MAX)));
    }))
}

/// Runs the handlers of the messages that are due. After `most` of them it leaves the rest to the
/// handlers' thread.
fn dispatch(shared: &Shared, most: usize) {
    for handled in 0.. {
        let next = shared.with_engine(|Engine { io, receiver, .. }| {
            receiver.mailboxes.next_call(io, handled < most)
        });
        let Some((handler, arrival)) = next.flatten() else { return };
        // The panic hook reports a handler's panic, and the other messages must still be handled.
        let _ = std::panic::catch_unwind(AssertUnwindSafe(|| (handler.lock())(arrival)));
    }
}
