//! A connection, and the messages that are sent on it.

use std::{
    borrow::Cow,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use super::{
    request::{State, UNIT, already_taken},
    shared::Shared,
};
use crate::{
    Counters, Error, ErrorKind, Explanation, MAX_HEADER, MemoryType, Message, PeerId, Request,
    Result, Slice,
    base::{RequestId, Space},
    memory::DeviceTickets,
    message::{Outgoing, Pattern},
    request::{Follower, Link, Outcome},
    uct::gate,
    worker::{Engine, Locked},
};

/// A connection to another worker. Clones share it.
///
/// When the last clone is dropped the connection closes, after the work that was started on it.
#[derive(Clone)]
pub struct Endpoint {
    pub(super) shared: Arc<Shared>,
    pub(super) link: Arc<Link>,
    /// Set by [`Self::for_batch`]: lists in host memory are copied during later polls, a part at a
    /// time.
    pub(super) is_paced: bool,
    _owner: Option<Arc<Owner>>,
}

/// Closes the connection when the last clone of an endpoint is dropped.
struct Owner(Endpoint);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.shared.with_engine(|engine| engine.close(self.0.link.id));
    }
}

pub(super) fn check_header(what: &str, bytes: &[u8]) -> Result<()> {
    if bytes.len() <= MAX_HEADER {
        return Ok(());
    }
    let message = format!("{what} of {} bytes is over the limit of {MAX_HEADER}", bytes.len());
    Err(Error::new(ErrorKind::InvalidArgument, message))
}

impl Endpoint {
    /// The value of a request that accepts or dials.
    pub(super) fn connected(outcome: Outcome, shared: Cow<'_, Arc<Shared>>) -> Self {
        let Outcome::Connected(_, link) = outcome else {
            unreachable!("it ends with a connection")
        };
        let borrowing = Self::borrowing(&shared, link);
        Self { _owner: Some(Arc::new(Owner(borrowing.clone()))), ..borrowing }
    }

    /// A handle whose drop does not close the connection.
    pub(super) fn borrowing(shared: &Arc<Shared>, link: Arc<Link>) -> Self {
        Self { shared: shared.clone(), link, is_paced: false, _owner: None }
    }

    /// The context of its worker.
    pub fn context(&self) -> &crate::Context {
        &self.shared.context
    }

    /// The worker at the other end.
    pub fn peer(&self) -> PeerId {
        self.link.peer
    }

    /// Succeeds if the connection takes new operations. Otherwise the error says why it does not.
    pub fn status(&self) -> Result<()> {
        self.shared.lock()?.io.peers.connections.open(&self.link).map(drop)
    }

    /// Ends when the connection ends: with success if it was closed, and with the cause if it
    /// failed.
    pub fn closed(&self) -> Request {
        Request::start(&self.shared, UNIT, |Engine { io, .. }| {
            io.peers.when_ended(&mut io.requests, &self.link)
        })
    }

    /// Closes the connection for all clones, and ends when both sides have finished their work.
    ///
    /// Messages that were sent before arrive. Those of the peer's sends that still wait for a
    /// receive fail.
    pub fn close(self) -> Request {
        self.shared.with_engine(|engine| engine.close(self.link.id));
        self.closed()
    }

    /// Breaks the connection for all clones, without waiting for the peer. Operations that have not
    /// ended fail, and messages that have not reached the peer may be lost. The peer sees a failure.
    pub fn abort(&self) {
        let cause = Error::new(ErrorKind::Cancelled, "the endpoint was aborted");
        self.shared.with_engine(|engine| engine.io.peers.break_connection(self.link.id, cause));
    }

    /// Which paths have carried the operations that were started on this endpoint.
    pub fn counters(&self) -> Counters {
        let live = self.shared.with_engine(|engine| {
            Some(
                engine
                    .io
                    .peers
                    .connections
                    .get(self.link.id)?
                    .all_counters()
                    .read(&engine.io.domains),
            )
        });
        live.flatten().or_else(|| self.link.final_counters.get().cloned()).unwrap_or_default()
    }

    /// The paths that the library's own memory of these types would take. Both sides initialise
    /// their drivers for the device types among them.
    ///
    /// [`RemoteRegion::explain`](crate::RemoteRegion::explain) also knows what only a real buffer
    /// and key can tell.
    pub fn explain(&self, local: MemoryType, remote: MemoryType) -> Result<Explanation> {
        Explanation::of_endpoint(self, local, remote)
    }

    /// Sends a tagged message. The request ends when the data may be changed again. At any size,
    /// that may not be until the peer receives the message, so post your own receive before you
    /// wait.
    ///
    /// The messages of one endpoint match in the order of their sending, whatever their sizes.
    #[inline(always)]
    pub fn send<'a>(&self, tag: u64, data: impl Into<Slice<'a>>) -> Result<Request> {
        self.send_message((Space::Tagged, tag), &[], data.into(), false)
    }

    /// Like [`send`](Self::send), but ends only when a receive has matched the message.
    pub fn send_sync<'a>(&self, tag: u64, data: impl Into<Slice<'a>>) -> Result<Request> {
        self.send_message((Space::Tagged, tag), &[], data.into(), true)
    }

    /// Sends an active message, with a header of at most [`MAX_HEADER`] bytes that is copied at
    /// once. It ends as a [`send`](Self::send) does.
    #[inline]
    pub fn am_send<'a>(
        &self,
        id: u16,
        header: &[u8],
        data: impl Into<Slice<'a>>,
    ) -> Result<Request> {
        check_header("a header", header)?;
        self.send_message((Space::Active(id), id.into()), header, data.into(), false)
    }

    /// Sends a notification of at most [`MAX_HEADER`] bytes now, whatever else is in flight.
    pub fn notify(&self, bytes: &[u8]) -> Result<Request> {
        check_header("a notification", bytes)?;
        self.post(Outgoing::notification(bytes))
    }

    /// Sends a notification when `request` has succeeded. After a put or a flush, the peer has the
    /// data by the time it has the notification.
    ///
    /// The new request ends when the notification has left, or with the error of the old one.
    pub fn notify_after(&self, mut request: Request, bytes: &[u8]) -> Result<Request> {
        check_header("a notification", bytes)?;
        let earlier = match &request.0 {
            State::Ready(Ok(())) | State::Returnable(..) => return self.notify(bytes),
            State::Ready(Err(_)) => return Ok(request),
            State::Taken => return Err(already_taken()),
            State::Pending(pending) if Arc::ptr_eq(&pending.shared, &self.shared) => pending.id,
            State::Pending(_) => return Err(of_another_worker("request")),
        };
        let mut engine = self.shared.lock()?;
        let Engine { io, sender, .. } = &mut *engine;
        sender.require_room(&mut io.peers, &self.link, Space::Notifications)?;
        request.0 = State::Taken;
        let id = sender.promise(io, self.link.id, earlier, bytes);
        let waker = engine.io.requests.set_waker(earlier, None);
        engine.abandon(earlier, Follower::Notification(self.link.id, id));
        let request = Request::new(&self.shared, &mut engine, id, UNIT);
        drop(engine);
        drop(waker);
        Ok(request)
    }

    /// [`Worker::notification`](crate::Worker::notification), of this endpoint's peer alone. It
    /// fails if that peer dies or leaves first.
    pub fn notification(&self) -> Request<Message> {
        let mut pattern = Pattern::exact(0);
        pattern.peer = Some(self.peer());
        Request::start(&self.shared, Message::delivered, |Engine { io, receiver, .. }| {
            receiver.post(io, Space::Notifications, (pattern, Some(&self.link)), None)
        })
    }

    #[inline(always)]
    fn send_message(
        &self,
        (space, tag): (Space, u64),
        header: &[u8],
        data: Slice<'_>,
        synchronous: bool,
    ) -> Result<Request> {
        let data = data.check_for("send", self.shared.domains(), false)?;
        self.post(Outgoing { space, tag, header, data, synchronous })
    }

    #[inline(always)]
    pub(super) fn post(&self, message: Outgoing<'_>) -> Result<Request> {
        let mut engine = self.shared.lock()?;
        let Engine { io, sender, .. } = &mut *engine;
        if sender.send_inline(&mut io.peers, self.link.id, &message) {
            engine.count_fast_paths(1);
            engine.unlock();
            return Ok(Request::ready(Ok(())));
        }
        // A copy that is made only here keeps the message in registers on the fast path.
        self.post_any(engine, Outgoing { ..message })
    }

    #[inline(never)]
    fn post_any<'a>(&'a self, mut engine: Locked<'a>, message: Outgoing<'_>) -> Result<Request> {
        let Engine { io, sender, .. } = &mut *engine;
        if let Some(request) = sender.send_copied(io, self.link.id, &message) {
            return Ok(self.sent(&mut engine, request));
        }
        let _tickets;
        if let Some(data) = message.data.filter(|it| !it.storage.is_host() && gate::is_closed()) {
            drop(engine);
            _tickets = DeviceTickets::unless_blocked(data.storage);
            engine = self.shared.lock()?;
        }
        let Engine { io, sender, .. } = &mut *engine;
        sender.require_room(&mut io.peers, &self.link, message.space)?;
        let mut request = None;
        sender.send(io, self.link.id, message, &mut request);
        Ok(self.sent(&mut engine, request))
    }

    #[inline(always)]
    fn sent(&self, engine: &mut Engine, request: Option<RequestId>) -> Request {
        request.map_or(Request::ready(Ok(())), |id| Request::new(&self.shared, engine, id, UNIT))
    }
}

pub(super) fn of_another_worker(what: &str) -> Error {
    Error::new(ErrorKind::InvalidArgument, format!("the {what} belongs to another worker"))
}

/// Handles of one connection are equal, among them the one that [`Message::endpoint`] gives.
impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.link, &other.link)
    }
}

impl Eq for Endpoint {}

impl Hash for Endpoint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.link).hash(state);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Endpoint(to {})", self.link.name)
    }
}
