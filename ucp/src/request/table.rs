//! The engine's side of each [`Request`](crate::Request). Every operation ends in
//! [`Requests::complete`].

use std::{collections::VecDeque, mem::ManuallyDrop, sync::Arc, task::Waker};

use foldhash::HashMap;

use super::{
    arrival::Arrival,
    continuation::{Continuation, Done, UserOperation},
    link::Link,
    observer::Observer,
    pending::{About, Operation, WaitsFor},
    position::{StreamPosition, StreamRequest},
    wakeups::Wakeups,
};
use crate::{
    Error, ErrorKind, Received, Result,
    base::{ConnId, LeaseId, ListenerId, Placement, PostedId, RegionId, RequestId, Space, TaskId},
    memory::{BufferRef, Failure, OwnedRange},
    select::UsedPath,
    sys::{CoarseClock, Stamp},
    wire::RegionInfo,
};

/// What a request ends with.
pub(crate) enum Outcome {
    /// An atomic's old word; 0 where there is no value.
    Word(u64),
    Received(Received),
    Message(Box<Arrival>),
    /// A connection, with the listener that took it if the peer made it.
    Connected(Option<ListenerId>, Arc<Link>),
    Imported(Box<Imported>),
}

impl Outcome {
    pub(crate) const NONE: Self = Self::Word(0);

    /// This and [`Self::into_received`] spare a short operation the call that drops any kind of outcome.
    #[inline(always)]
    pub(crate) fn into_word(self) -> u64 {
        let Self::Word(word) = *ManuallyDrop::new(self) else {
            unreachable!("it ends with a word")
        };
        word
    }

    #[inline(always)]
    pub(crate) fn into_received(self) -> Received {
        let Self::Received(received) = *ManuallyDrop::new(self) else {
            unreachable!("a receive ends with what it got")
        };
        received
    }
}

/// The answers to the imports of one request, in the order of their keys.
pub(crate) struct Imported {
    pub link: Arc<Link>,
    pub leases: Vec<Result<Granted>>,
}

/// A lease, its region, and where the bytes lie if that is a view.
pub(crate) type Granted = (LeaseId, RegionInfo, Option<Arc<Placement>>);

/// A user's operation that a transport took in the call that posted it. It needs no task.
pub(crate) struct InTransport {
    pub lease: LeaseId,
    pub epoch: u64,
    pub path: UsedPath,
    pub bytes: usize,
    /// Keeps its buffer alive, unless the lease does that.
    pub _buffer: Option<BufferRef>,
    pub lease_keeps_buffer: bool,
    pub shares_device: bool,
}

/// What a request is waiting for, as far as cancelling it or explaining a time-out must know.
#[derive(Default)]
pub(crate) enum Subject {
    #[default]
    Other,
    Task(TaskId),
    /// The task that raises a signal. Later signals count on it, so it cannot be cancelled.
    Raise(TaskId),
    /// A transport has the whole operation, under this request's id.
    Transport(InTransport),
    /// A receive that no message has matched yet.
    Posted(Space, PostedId),
    /// A receive whose message is coming out of this connection's channel.
    Arriving(ConnId),
    /// A receive with this entry among the matched ones.
    Matched(usize),
    Accept(ListenerId),
    Dial,
    Import(ConnId),
    /// The end of this connection.
    End(ConnId),
    Revocation(RegionId),
    Signal,
    /// A notification with these bytes, which follows the other request.
    After(RequestId, Vec<u8>),
    /// It ends with this error, which must learn whether it has been read.
    Report(Arc<Failure>),
    Group(Box<Group>),
}

/// How a request has been waited for, which says what dropping it means.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Waited {
    /// Dropping it lets it run.
    #[default]
    Never,
    /// Like `Never`, but the engine keeps what it would take to give it up after its end.
    Recorded,
    /// Like `Recorded`, but a completion queue has reported its end.
    Reported,
    /// A wait for it has returned before its end. Dropping it gives it up.
    Awaited,
    /// Like `Awaited`, for a receive with a buffer. It has that buffer's address if the wait timed out.
    Receive(Option<usize>),
}

/// Requests that end as one.
pub(crate) struct Group {
    /// The ids of those that have ended may be other requests' by now.
    members: Vec<RequestId>,
    left: usize,
    first_error: Option<Error>,
}

/// Names a completion queue. It is never reused.
pub(crate) type QueueId = u32;

/// Who takes a request's result in place of its handle, or learns of it beside the handle.
#[derive(Clone, Copy)]
pub(crate) enum Follower {
    /// The handle has been dropped.
    Nobody,
    Group(RequestId),
    /// The notification with this request, which is sent if all went well.
    Notification(ConnId, RequestId),
    /// This completion queue gets the token, and the handle keeps the result.
    Queue(QueueId, u64),
    /// The receive has no handle. This completion queue gets the token and the result.
    Owner(QueueId, u64),
}

/// A token in a completion queue, with its request if the queue owns that.
pub(crate) type Report = (u64, Option<RequestId>);

#[derive(Default)]
#[repr(C)] // What every operation touches stays together.
struct State {
    result: Option<Result<Outcome>>,
    waited: Waited,
    subject: Subject,
    follower: Option<Follower>,
    waker: Option<Waker>,
    /// The connection whose flushes report this request's error unless it is read first, and its epoch.
    ordered_by: Option<(ConnId, u64)>,
    /// If this is set, `about` is left from an earlier request.
    bare: Option<Operation>,
    started: Stamp,
    about: Option<About>,
}

/// Keeps a request from ending.
#[derive(Default)]
struct Hold {
    count: usize,
    /// Set if the request would have ended otherwise.
    result: Option<Result<Outcome>>,
}

#[derive(Default)]
pub(crate) struct Requests {
    /// Entries are reset in place, since moving them in and out costs as much as a send.
    states: Vec<State>,
    free: Vec<RequestId>,
    on_streams: HashMap<RequestId, StreamRequest>,
    /// Continuations whose step has ended, for the worker to route.
    resumable: VecDeque<(Continuation, Result<Done>)>,
    held: HashMap<RequestId, Hold>,
    /// A worker has few, so a search is quicker than a hash.
    queues: Vec<(QueueId, VecDeque<Report>)>,
    last_queue: QueueId,
    pub wakeups: Wakeups,
    pub observer: Observer,
    clock: CoarseClock,
}

pub(crate) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the operation was cancelled")
}

/// The life of a request.
impl Requests {
    pub(crate) fn new(wakeups: Wakeups, observer: Observer, clock: CoarseClock) -> Self {
        // A clock that nobody sets sends each start to `note_start`.
        let clock = if observer.is_on() { CoarseClock::default() } else { clock };
        Self { wakeups, observer, clock, ..Self::default() }
    }

    /// `about` is `None` for a request that is no operation of its own, such as a group.
    #[inline(always)]
    pub(crate) fn open(&mut self, about: impl Into<Option<About>>, subject: Subject) -> RequestId {
        let about = about.into();
        self.open_with(|state| (state.bare, state.about) = (None, about), || subject)
    }

    /// For a fast path, which notes only the kind of its operation and leaves the rest to the subject.
    #[inline(always)]
    pub(crate) fn open_bare(
        &mut self,
        operation: Operation,
        subject: impl FnOnce() -> Subject,
    ) -> RequestId {
        self.open_with(|state| state.bare = Some(operation), subject)
    }

    /// A subject that is made last, when nothing can panic, is written straight into its place.
    #[inline(always)]
    fn open_with(
        &mut self,
        label: impl FnOnce(&mut State),
        subject: impl FnOnce() -> Subject,
    ) -> RequestId {
        let id = self.free.pop().unwrap_or_else(|| {
            self.states.push(State::default());
            self.states.len() - 1
        });
        let state = &mut self.states[id];
        if !matches!(state.subject, Subject::Other) {
            state.subject = Subject::Other;
        }
        std::mem::forget(std::mem::replace(&mut state.subject, subject()));
        label(state);
        match self.clock.get() {
            Some(time) => state.started = time,
            None => self.note_start(id),
        }
        id
    }

    #[cold]
    #[inline(never)]
    fn note_start(&mut self, id: RequestId) {
        if let Some((about, _)) = self.about(id).filter(|_| self.observer.is_on()) {
            self.observer.on_start(&mut self.wakeups, id, &about);
        }
        self.states[id].started = Stamp::now();
    }

    /// What an operation is, and when it started, unless it has ended.
    pub(crate) fn about(&self, id: RequestId) -> Option<(About, Stamp)> {
        let State { bare, about, started, result: None, .. } = self.states[id] else { return None };
        Some((bare.map(About::bare).or(about)?, started))
    }

    pub(crate) fn set_waits_for(&mut self, id: RequestId, waits_for: WaitsFor) {
        self.states[id].about.iter_mut().for_each(|about| about.waits_for = waits_for);
    }

    /// The operations that have not ended, with the times of their starts.
    pub(crate) fn unfinished(&self) -> Vec<(RequestId, Stamp)> {
        let mut is_free = vec![false; self.states.len()];
        self.free.iter().for_each(|&id| is_free[id] = true);
        let open = (0..self.states.len()).filter(|&id| !is_free[id]);
        open.filter_map(|id| Some((id, self.about(id)?.1))).collect()
    }

    /// Opens a request that has ended already.
    pub(crate) fn open_ended(&mut self, result: Result<Outcome>) -> RequestId {
        let request = self.open(None, Subject::Other);
        self.complete(request, result);
        request
    }

    /// The id that the next request will get.
    #[inline(always)]
    pub(crate) fn next_id(&self) -> RequestId {
        self.free.last().copied().unwrap_or(self.states.len())
    }

    #[inline(always)]
    pub(crate) fn subject(&self, id: RequestId) -> &Subject {
        &self.states[id].subject
    }

    /// Returns the subject that it had.
    #[inline(always)]
    pub(crate) fn set_subject(&mut self, id: RequestId, subject: Subject) -> Subject {
        std::mem::replace(&mut self.states[id].subject, subject)
    }

    /// Like [`Self::set_subject`], where the old subject owns nothing. Dropping it would cost a short
    /// message a call that looks at every kind.
    #[inline(always)]
    pub(crate) fn set_plain_subject(&mut self, id: RequestId, subject: Subject) {
        debug_assert!(matches!(self.subject(id), Subject::Other | Subject::Posted(..)));
        std::mem::forget(self.set_subject(id, subject));
    }

    /// Ends a request.
    #[inline(always)]
    pub(crate) fn complete(&mut self, id: RequestId, result: Result<Outcome>) {
        if result.is_err() || self.observer.is_on() || !self.on_streams.is_empty() {
            return self.complete_with_care(id, result);
        }
        self.store_result(id, result);
    }

    /// Also tells the observer, and lets the request's stream go on unless something else holds it.
    #[cold]
    #[inline(never)]
    fn complete_with_care(&mut self, id: RequestId, result: Result<Outcome>) {
        self.on_streams.remove(&id);
        if let Some(about) = self.about(id).filter(|_| result.is_err() || self.observer.is_on()) {
            self.observer.on_end(&mut self.wakeups, id, about, result.as_ref());
        }
        self.store_result(id, result);
    }

    #[inline(always)]
    fn store_result(&mut self, id: RequestId, result: Result<Outcome>) {
        let state = &mut self.states[id];
        state.result = Some(result);
        if let Some(waker) = state.waker.take() {
            self.wakeups.wake(waker);
        }
        if state.follower.is_none() || self.tell_follower(id) {
            self.wakeups.announce();
        }
    }

    /// Ends requests that have succeeded and have no value.
    pub(crate) fn complete_all(&mut self, ids: impl Iterator<Item = RequestId>) {
        let is_any_on_stream = !self.on_streams.is_empty();
        for id in ids {
            match &mut self.states[id] {
                State { result: result @ None, waker: None, follower: None, .. }
                    if !is_any_on_stream =>
                {
                    *result = Some(Ok(Outcome::NONE));
                }
                _ => self.complete(id, Ok(Outcome::NONE)),
            }
        }
        self.wakeups.announce();
    }

    /// Ends a request whose error a flush must report if nobody reads it. Says whether anybody can.
    pub(crate) fn fail_ordered(&mut self, operation: UserOperation, error: Error) -> bool {
        let state = &mut self.states[operation.request];
        state.ordered_by = Some((operation.conn, operation.epoch));
        let has_handle = matches!(state.follower, None | Some(Follower::Queue(..)));
        self.complete(operation.request, Err(error));
        has_handle
    }

    /// Says whether the request still has a handle.
    #[inline(never)]
    fn tell_follower(&mut self, id: RequestId) -> bool {
        if let Some(follower @ (Follower::Queue(queue, token) | Follower::Owner(queue, token))) =
            self.states[id].follower
        {
            let state = &mut self.states[id];
            state.follower = None;
            if state.waited == Waited::Recorded {
                state.waited = Waited::Reported;
            }
            self.report(queue, (token, matches!(follower, Follower::Owner(..)).then_some(id)));
            return true;
        }
        let State { follower, result, .. } = std::mem::take(&mut self.states[id]);
        self.free.push(id);
        let error = result.and_then(Result::err);
        match follower {
            Some(Follower::Notification(conn, request)) => {
                let result = error.map_or(Ok(Done::default()), Err);
                self.resume(Continuation::Notify { conn, request }, result);
            }
            Some(Follower::Group(group)) => self.leave_group(group, error),
            _ => {}
        }
        false
    }

    /// Names who learns of the request's end, or tells them now if it has ended.
    #[inline]
    pub(crate) fn set_follower(&mut self, id: RequestId, follower: Follower) {
        self.states[id].follower = Some(follower);
        if self.is_complete(id) {
            self.tell_follower(id);
        }
    }

    /// For a request whose handle is being dropped. Returns its waker, to be dropped outside the lock.
    pub(crate) fn stop_watching(&mut self, id: RequestId) -> Option<Waker> {
        self.states[id].follower = None;
        self.set_waker(id, None)
    }

    #[inline]
    pub(crate) fn is_complete(&self, id: RequestId) -> bool {
        self.states[id].result.is_some()
    }

    pub(crate) fn has_succeeded(&self, id: RequestId) -> Option<bool> {
        self.states[id].result.as_ref().map(Result::is_ok)
    }

    /// Whether it has a result whose loss harms nobody. An error may have to be reported by a
    /// flush, and a message or a connection must go back into its queue.
    #[inline(always)]
    pub(crate) fn can_be_dropped(&self, id: RequestId) -> bool {
        let State { result, waited, .. } = &self.states[id];
        matches!(
            (result, waited),
            (Some(Ok(Outcome::Word(_) | Outcome::Received(_))), Waited::Never)
        )
    }

    /// Takes the result out, if there is one. The caller must [`Self::free`] the id or end it again.
    #[inline(always)]
    pub(crate) fn take_result(&mut self, id: RequestId) -> Option<Result<Outcome>> {
        self.states[id].result.take()
    }

    /// Frees a request that has ended with a word, unless the engine keeps more of it. Says whether
    /// it did.
    #[inline(always)]
    pub(crate) fn free_if_succeeded(&mut self, id: RequestId) -> bool {
        let State { result, waited, .. } = &mut self.states[id];
        let is_plain = matches!((&result, waited), (Some(Ok(Outcome::Word(_))), Waited::Never));
        if is_plain {
            // A word needs no drop.
            std::mem::forget(result.take());
            self.free(id);
        }
        is_plain
    }

    #[inline(always)]
    pub(crate) fn free(&mut self, id: RequestId) {
        self.free.push(id);
    }

    /// For a failed put, get or atomic: the connection and the epoch that know of its error.
    pub(crate) fn take_ordering(
        &mut self,
        id: RequestId,
    ) -> Option<(UserOperation, Option<&Error>)> {
        let State { ordered_by, result, .. } = &mut self.states[id];
        let (conn, epoch) = ordered_by.take()?;
        Some((
            UserOperation { conn, epoch, request: id },
            result.as_ref().and_then(|it| it.as_ref().err()),
        ))
    }

    /// Has a request that has ended well end as cancelled instead, and gives what it had ended with.
    pub(crate) fn cancel_success(&mut self, id: RequestId) -> Option<Outcome> {
        let result = self.states[id].result.as_mut().filter(|result| result.is_ok())?;
        std::mem::replace(result, Err(cancelled())).ok()
    }

    /// Like [`Self::cancel_success`], but only for an outcome that must not be lost.
    pub(crate) fn take_returnable(&mut self, id: RequestId) -> Option<Outcome> {
        let is_plain =
            matches!(self.states[id].result, Some(Ok(Outcome::Word(_) | Outcome::Received(_))));
        if is_plain { None } else { self.cancel_success(id) }
    }

    /// The space of a receive that no message has matched, and whose end nobody is to be told of.
    #[inline(always)]
    pub(crate) fn unwatched_receive(&self, id: RequestId) -> Option<Space> {
        match self.states[id] {
            State { subject: Subject::Posted(space, _), waker: None, follower: None, .. } => {
                Some(space)
            }
            _ => None,
        }
    }

    /// Returns the waker that it replaces, to be dropped outside the lock.
    pub(crate) fn set_waker(&mut self, id: RequestId, waker: Option<&Waker>) -> Option<Waker> {
        std::mem::replace(&mut self.states[id].waker, waker.cloned())
    }

    #[inline(always)]
    pub(crate) fn waited(&self, id: RequestId) -> Waited {
        self.states[id].waited
    }

    /// Returns how it had been waited for.
    pub(crate) fn set_waited(&mut self, id: RequestId, waited: Waited) -> Waited {
        std::mem::replace(&mut self.states[id].waited, waited)
    }

    /// Whether it may be given up even after its end.
    #[inline(always)]
    pub(crate) fn is_recorded(&self, id: RequestId) -> bool {
        !matches!(self.states[id].waited, Waited::Never)
    }
}

/// Continuations.
impl Requests {
    /// Queues a continuation. It runs before the worker is unlocked.
    #[inline]
    pub(crate) fn resume(&mut self, continuation: Continuation, result: Result<Done>) {
        if !matches!(continuation, Continuation::None) {
            self.resumable.push_back((continuation, result));
        }
    }

    #[inline(always)]
    pub(crate) fn is_settled(&self) -> bool {
        self.resumable.is_empty()
    }

    pub(crate) fn next_resumable(&mut self) -> Option<(Continuation, Result<Done>)> {
        self.resumable.pop_front()
    }
}

/// Sends of borrowed memory. The program may free such bytes as soon as the request has ended, so that
/// must wait for whatever still reads them.
impl Requests {
    /// Keeps a request from ending until the continuation that this gives has run.
    pub(crate) fn hold(&mut self, id: RequestId) -> Continuation {
        self.held.entry(id).or_default().count += 1;
        Continuation::Unhold(id)
    }

    pub(crate) fn unhold(&mut self, id: RequestId) {
        let Some(hold) = self.held.get_mut(&id) else { return };
        hold.count -= 1;
        if hold.count == 0
            && let Some(result) = self.held.remove(&id).and_then(|hold| hold.result)
        {
            self.complete(id, result);
        }
    }

    /// Ends a request as soon as nothing holds it.
    #[inline]
    pub(crate) fn complete_unless_held(&mut self, id: RequestId, result: Result<Outcome>) {
        match self.held.get_mut(&id) {
            Some(hold) => hold.result = Some(result),
            None => self.complete(id, result),
        }
    }
}

/// Groups.
impl Requests {
    /// Opens a request that ends when each member has. The caller must make each member
    /// [follow](Follower::Group) it.
    pub(crate) fn open_group(&mut self, members: Vec<RequestId>) -> RequestId {
        let left = members.len();
        let group = Box::new(Group { members, left, first_error: None });
        let group = self.open(None, Subject::Group(group));
        if left == 0 {
            self.complete(group, Ok(Outcome::NONE));
        }
        group
    }

    /// None, unless this is a group.
    pub(crate) fn unfinished_members(&self, id: RequestId) -> Vec<RequestId> {
        let Subject::Group(group) = self.subject(id) else { return Vec::new() };
        group.members.iter().copied().filter(|&member| self.is_member(member, id)).collect()
    }

    pub(crate) fn is_member(&self, id: RequestId, group: RequestId) -> bool {
        matches!(self.states[id].follower, Some(Follower::Group(of)) if of == group)
    }

    fn leave_group(&mut self, id: RequestId, error: Option<Error>) {
        let Subject::Group(group) = &mut self.states[id].subject else { return };
        group.left -= 1;
        group.first_error = group.first_error.take().or(error);
        if group.left == 0 {
            let result = group.first_error.take().map_or(Ok(Outcome::NONE), Err);
            self.complete(id, result);
        }
    }
}

/// Requests that are ordered with a stream.
impl Requests {
    /// Keeps the position's stream waiting, if it waits, until the request ends.
    pub(crate) fn hold_stream(&mut self, id: RequestId, position: &StreamPosition) {
        if position.holds_stream() && !self.is_complete(id) {
            self.put_on_stream(
                id,
                StreamRequest { position: position.clone(), buffer: None, from: None },
            );
        }
    }

    pub(crate) fn put_on_stream(&mut self, id: RequestId, request: StreamRequest) {
        self.on_streams.insert(id, request);
    }

    /// Opens a request that ends when the stream has come to the position.
    pub(crate) fn when_reached(&mut self, position: &StreamPosition) -> RequestId {
        let about = About::new(Operation::WaitStream, WaitsFor::Stream, None);
        let request = self.open(about, Subject::Other);
        position.then(self, Continuation::Request(request));
        request
    }

    #[inline]
    pub(crate) fn on_streams(&self) -> &HashMap<RequestId, StreamRequest> {
        &self.on_streams
    }

    pub(crate) fn holds_stream(&self, id: RequestId) -> bool {
        self.on_streams.get(&id).is_some_and(|it| it.position.holds_stream())
    }

    /// The position of a receive, and the buffer that has waited here for its message.
    #[inline]
    pub(crate) fn take_stream_buffer(
        &mut self,
        id: RequestId,
    ) -> (StreamPosition, Option<OwnedRange>) {
        self.on_streams
            .get_mut(&id)
            .map(|it| (it.position.clone(), it.buffer.take()))
            .unwrap_or_default()
    }

    pub(crate) fn release_all_streams(&mut self) {
        self.on_streams.clear();
    }
}

/// Completion queues.
impl Requests {
    pub(crate) fn open_queue(&mut self) -> QueueId {
        self.last_queue += 1;
        self.queues.push((self.last_queue, VecDeque::new()));
        self.last_queue
    }

    pub(crate) fn close_queue(&mut self, queue: QueueId) {
        self.queues.retain(|(id, _)| *id != queue);
    }

    #[inline]
    pub(crate) fn report(&mut self, queue: QueueId, report: Report) {
        if let Some((_, reports)) = self.queues.iter_mut().find(|(id, _)| *id == queue) {
            reports.push_back(report);
            self.wakeups.wake_waiters();
            self.wakeups.announce();
        }
    }

    /// The unfinished requests whose tokens a queue will get.
    pub(crate) fn watched_by(&self, queue: QueueId) -> impl Iterator<Item = RequestId> {
        (0..self.states.len()).filter(move |&id| {
            matches!(
                self.states[id].follower,
                Some(Follower::Queue(by, _) | Follower::Owner(by, _)) if by == queue
            )
        })
    }

    /// The queue and the token of an unfinished receive that has no handle. Any id may be given.
    #[inline(always)]
    pub(crate) fn owner(&self, id: RequestId) -> Option<(QueueId, u64)> {
        match self.states.get(id)?.follower {
            Some(Follower::Owner(queue, token)) => Some((queue, token)),
            _ => None,
        }
    }

    /// For a receive whose owner has taken its outcome on the fast path.
    #[inline(always)]
    pub(crate) fn disown(&mut self, id: RequestId) {
        self.states[id].follower = None;
    }

    /// What an open queue has been given, oldest first.
    #[inline(always)]
    pub(crate) fn reported(&mut self, queue: QueueId) -> &mut VecDeque<Report> {
        let found = self.queues.iter_mut().find(|(id, _)| *id == queue);
        &mut found.expect("a queue is open until its handle is dropped").1
    }
}
