//! The engine: a worker's parts, and the loop that carries news from one to another.
//!
//! Nothing here blocks or runs the user's code. A part never calls a part above it. It queues an event
//! or a continuation instead, and [`Engine::settle`] routes all of those before the lock is given up.

use std::{
    ops::ControlFlow,
    os::fd::BorrowedFd,
    sync::{Arc, Weak},
    task::Waker,
    time::{Duration, Instant},
};

use super::{
    driver::{Driver, Mode, Takeover},
    inbox::Inbox,
    lock::Core,
};
use crate::{
    PeerId, Received, Result,
    base::{Spares, WaitFor},
    handshake::Handshakes,
    keys::{KeyNews, Keys},
    lane::{Ifaces, Issuer, LocalTransport},
    memory::{Domains, deferred_free},
    message::{Receiver, Sender},
    peer::{Connector, Lanes, PeerEvent, Peers},
    request::{Continuation, Done, Observer, Outcome, QueueId, Requests, Wakeups},
    stream::{Raises, StreamWords, Watches},
    sys::{EventHandler, EventSender, FdKind, Housekeeping, Interfaces, WakeFds, Watcher},
    transfer::{Bundles, FileJob, FileOperations, Io, Server, Tasks, Transfers, end_in_transport},
    uct::{ChannelId, Event, LaneEvent, Token},
    wire::Policy,
};

/// How soon work that no descriptor reports is looked at again.
const RETRY: Duration = Duration::from_micros(50);

/// What came of trying to arm the transports.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Armed {
    Idle,
    /// They are not armed, since there is work.
    Busy,
    /// They are not armed, since work is in flight whose end wakes nobody.
    MustPoll,
}

/// Whether the service thread may stop driving an engine that has nothing to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rest {
    No,
    /// Only if a descriptor will report all further work.
    Sleep,
    SleepOrNap,
}

/// What a round of the service thread has found.
pub(super) enum Round {
    Worked,
    Idle,
    MustPoll,
}

pub(crate) struct Engine {
    pub io: Io,
    pub connector: Connector,
    pub transfers: Transfers,
    pub files: FileOperations,
    pub sender: Sender,
    pub receiver: Receiver,
    pub stream_words: StreamWords,
    pub watches: Watches,
    pub raises: Raises,
    pub server: Server,
    pub(super) inbox: Inbox,
    pub(super) driver: Driver,
    watcher: Watcher,
    pub(super) events: Vec<Event>,
    is_shut_down: bool,
}

/// The parts of an engine that can fail to start.
pub(super) struct Descriptors(Watcher, Driver, Housekeeping, Handshakes, Lanes);

impl Descriptors {
    pub(super) fn open(
        watcher: &Watcher,
        domains: &Domains,
        interfaces: Arc<Interfaces>,
    ) -> Result<Self> {
        let policy = Policy { host: domains.identity.host, encrypt: domains.config.encrypt };
        let lanes = Lanes::new(interfaces.clone());
        let handshakes = Handshakes::new(watcher, interfaces, (policy, domains.config.timeout))?;
        Ok(Self(
            watcher.clone(),
            Driver::new(watcher)?,
            Housekeeping::new(watcher)?,
            handshakes,
            lanes,
        ))
    }

    pub(super) fn takeover(&self) -> Arc<Takeover> {
        self.1.takeover.clone()
    }
}

fn events_to<E>(core: &Weak<Core>, domains: &Domains) -> EventSender<E>
where
    Core: EventHandler<E>,
{
    EventSender::new(Weak::<Core>::clone(core), &domains.background)
}

/// Starting and stopping.
impl Engine {
    pub(super) fn new(
        core: &Weak<Core>,
        domains: &Arc<Domains>,
        id: PeerId,
        descriptors: Descriptors,
    ) -> Self {
        let Descriptors(watcher, driver, housekeeping, handshakes, lanes) = descriptors;
        let ifaces = Ifaces::open(domains, events_to(core, domains));
        let wakeups = Wakeups::new(id, domains.config.log);
        let io = Io {
            domains: domains.clone(),
            requests: Requests::new(wakeups, Observer::new(&domains.config), driver.clock.clone()),
            peers: Peers::new(
                (domains, id),
                watcher.clone(),
                (ifaces, lanes),
                events_to(core, domains),
            ),
            keys: Keys::new(
                domains,
                &housekeeping,
                events_to(core, domains),
                Weak::<Core>::clone(core),
            ),
            tasks: Tasks::default(),
            bundles: Bundles::default(),
            spares: Spares::default(),
            housekeeping,
        };
        let connector = Connector::new(handshakes, events_to(core, domains));
        let transfers = Transfers::new(events_to(core, domains), events_to(core, domains));
        let (files, sender, receiver, stream_words, watches, raises, server, inbox, events) =
            Default::default();
        Self {
            io,
            connector,
            transfers,
            files,
            sender,
            receiver,
            stream_words,
            watches,
            raises,
            server,
            inbox,
            driver,
            watcher,
            events,
            is_shut_down: false,
        }
    }

    pub(super) fn is_shut_down(&self) -> bool {
        self.is_shut_down
    }

    /// Stops the engine once no connection is left. The caller drops the transports outside the lock,
    /// and then calls [`Self::release_memory`].
    pub(crate) fn shut_down(&mut self) -> Vec<LocalTransport> {
        self.is_shut_down = true;
        let transports = self.io.peers.ifaces.close();
        self.driver.give_to_service(&mut self.io.peers.ifaces);
        self.io.housekeeping.cancel();
        transports
    }

    /// Drops what the transports might have touched.
    pub(crate) fn release_memory(&mut self) {
        (self.io.tasks, self.io.requests, self.receiver, self.server) = Default::default();
        (self.io.bundles, self.stream_words, self.raises, self.files) = Default::default();
        self.transfers.release_memory();
        self.io.peers.release_memory();
        self.io.keys.leases.release_memory();
        self.io.keys.regions.release_memory();
    }
}

/// Polling, and routing what the parts have queued.
impl Engine {
    /// Polls on behalf of a caller, and says whether anything happened.
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> bool {
        self.driver.on_poll(&mut self.io.peers.ifaces);
        self.progress()
    }

    /// A caller that only takes fast paths must drive the engine too, so that other peers are served
    /// and the transports stay disarmed.
    #[inline(always)]
    pub(crate) fn count_fast_paths(&mut self, count: u64) {
        if self.driver.on_fast_paths(count) {
            self.poll_in_passing();
        }
    }

    #[inline(never)]
    fn poll_in_passing(&mut self) {
        self.poll();
    }

    /// Like [`Self::poll`], on behalf of an empty completion queue. If all that has come is an eager
    /// message for its lone receive, this breaks with that receive's token and result.
    #[inline(always)]
    pub(crate) fn poll_for_queue(&mut self, queue: QueueId) -> ControlFlow<(u64, Received), bool> {
        self.driver.on_poll(&mut self.io.peers.ifaces);
        let has_watched = self.look();
        let mut worked = has_watched;
        match (&self.events[..], self.has_chores()) {
            ([], false) => return ControlFlow::Continue(worked),
            (&[Event::Readable(channel)], false) if !has_watched => {
                worked = self.receive_for_queue(queue, channel)?;
            }
            _ => {}
        }
        ControlFlow::Continue(self.work_off() | worked)
    }

    #[inline(always)]
    fn progress(&mut self) -> bool {
        let has_watched = self.look();
        let is_idle = self.events.is_empty() && !self.has_chores();
        (!is_idle && self.work_off()) | has_watched
    }

    /// Gathers the transports' events, and says whether a watched word has changed.
    #[inline(always)]
    fn look(&mut self) -> bool {
        let has_watched = !self.watches.is_empty() && self.poll_watches();
        self.io.peers.ifaces.progress(&mut self.events);
        has_watched
    }

    /// Whether there is work that no event reports.
    #[inline(always)]
    fn has_chores(&self) -> bool {
        !self.io.peers.polled().is_empty() || self.transfers.needs_polling(&self.io.tasks)
    }

    #[inline(never)]
    fn poll_watches(&mut self) -> bool {
        let any = self.watches.poll(&mut self.io);
        self.settle();
        any
    }

    fn work_off(&mut self) -> bool {
        let mut worked = false;
        self.io.tasks.begin_poll();
        // They are popped in the order of their coming.
        if self.events.len() > 1 {
            self.events.reverse();
        }
        while let Some(event) = self.events.pop() {
            worked |= match event {
                Event::Completed(token, result) => {
                    self.on_completed(token, result);
                    true
                }
                Event::Readable(channel) => self.on_readable(channel),
                Event::Lanes(channel, event) => self.on_lane_event(channel, event),
                _ => false,
            };
        }
        if self.transfers.needs_polling(&self.io.tasks) {
            worked |= self.transfers.poll(&mut self.io, Instant::now);
        }
        self.settle();
        if !self.io.peers.polled().is_empty() {
            worked |= self.poll_connections();
            self.settle();
        }
        worked
    }

    #[cold]
    #[inline(never)]
    #[allow(clippy::boxed_local, reason = "unboxing it would cost the loop above")]
    fn on_lane_event(&mut self, channel: ChannelId, event: Box<LaneEvent>) -> bool {
        let Io { peers, requests, .. } = &mut self.io;
        let id = peers.connections.at(channel.0 as usize);
        id.map(|id| peers.on_lane_event(&mut requests.wakeups, id, *event)).is_some()
    }

    #[inline]
    fn on_completed(&mut self, token: Token, result: Result<u64>) {
        match token.into() {
            Issuer::Request(request) => end_in_transport(&mut self.io, request, result),
            Issuer::Task(task) => self.transfers.on_completed(&mut self.io, task, result),
            Issuer::Send(send) => self.io.peers.on_sent(send, result),
            Issuer::Receive(request) => self.receiver.on_fetched(&mut self.io, request, result),
        }
    }

    #[inline(always)]
    pub(super) fn is_settled(&self) -> bool {
        let Io { requests, peers, keys, tasks, .. } = &self.io;
        requests.is_settled() & peers.is_settled() & keys.is_settled() & !tasks.any_runnable()
    }

    /// Routes what the parts have queued, until nothing is left.
    #[inline(always)]
    pub(crate) fn settle(&mut self) {
        while !self.is_settled() {
            self.settle_one();
        }
    }

    fn settle_one(&mut self) {
        let io = &mut self.io;
        if let Some((continuation, result)) = io.requests.next_resumable() {
            self.resume(continuation, result);
        } else if let Some(event) = io.peers.next_event() {
            match event {
                PeerEvent::Opened(id) => self.on_opened(id),
                PeerEvent::Broken(id) => self.on_broken(id),
                PeerEvent::Sent(then, result) => {
                    self.resume(then, result.map(|()| Done::default()))
                }
            }
        } else if let Some(news) = io.keys.next_news() {
            match news {
                KeyNews::LeaseChanged(lease) => io.tasks.unpark(WaitFor::Lease(lease)),
                KeyNews::Recalled(region) => self.server.stop_serving(&mut io.tasks, region),
                KeyNews::Revoked(request) => io.requests.complete(request, Ok(Outcome::NONE)),
                KeyNews::Released(then, result) => self.resume(then, result),
                KeyNews::Warning(message) => io.requests.wakeups.warn(message),
                KeyNews::Log(topic, peer, text) => {
                    io.requests.wakeups.log(topic, Some(peer), || text)
                }
            }
        } else {
            self.transfers.run_next_task(io);
        }
    }

    /// Gives the result of a step to the part that started it.
    fn resume(&mut self, continuation: Continuation, result: Result<Done>) {
        use Continuation as Then;
        let Self { io, transfers, files, sender, receiver, server, raises, watches, .. } = self;
        match continuation {
            Then::None => {}
            Then::Request(request) => {
                io.requests.complete(request, result.map(|done| Outcome::Word(done.value)))
            }
            Then::Unhold(request) => io.requests.unhold(request),
            Then::Operation(it) => {
                io.peers.connections[it.conn].end_operation(&mut io.requests, it, result)
            }
            Then::StreamOperation(it, path) => {
                io.peers.connections[it.conn].end_one_sided(&mut io.requests, (it, path), result)
            }
            Then::Bundle(id) => io.end_bundle(id, result),
            Then::File(request) => {
                files.end(io, &mut transfers.file_jobs, request, result.map(drop))
            }
            Then::WakeTask(task) => io.tasks.wake(task),
            Then::StartTask(task) => io.tasks.start(task, result.map(drop)),
            Then::Part { task, part } => transfers.on_part_done(io, task, part, result),
            Then::Reply(id) => server.reply(io, id, result.map(|done| done.value)),
            Then::ReplySent(id) => server.on_reply_sent(io, id),
            Then::Send { conn, space, request } => {
                sender.on_stream_reached(io, (conn, space, request), result.map(drop))
            }
            Then::Notify { conn, request } => {
                sender.keep_promise(io, conn, request, result.map(drop))
            }
            Then::StartReceive { request, sequence } => {
                receiver.on_wait_over(io, (request, sequence), result.map(drop))
            }
            Then::Receive(request) => receiver.on_moved(io, request, result.map(|done| done.path)),
            Then::ReadBack(id) => receiver.on_read_back(io, id, result.map(drop)),
            Then::Raise(id, step) => raises.on_step(io, watches, (id, step), result),
        }
    }

    pub(super) fn on_file_jobs_ended(&mut self) {
        let Self { io, transfers, files, .. } = self;
        for (job, result) in transfers.file_jobs.take_ended() {
            match job {
                FileJob::Part(task) => transfers.on_file_job(io, Some((task, result))),
                FileJob::Sync(request, file, epoch) => {
                    files.end_sync(io, &mut transfers.file_jobs, (request, file, epoch), result)
                }
                FileJob::Close(request, unread) => {
                    drop(files.end_barrier(io, request, unread, result))
                }
            }
        }
        transfers.on_file_job(io, None);
    }
}

/// Sleeping, and the service thread.
impl Engine {
    /// Makes this caller the driver, as a poll would.
    pub(crate) fn take_over(&mut self) {
        self.driver.give_to_caller(&mut self.io.peers.ifaces);
    }

    /// Whoever has started work is expected to poll for it. If they do not, the timer sees to it.
    pub(super) fn keep_driven(&mut self) {
        if self.io.peers.ifaces.needs_progress() {
            self.take_over();
        }
    }

    /// For a caller that is about to sleep.
    pub(crate) fn hand_over(&mut self) {
        self.settle();
        self.keep_driven();
        if self.driver.mode() == Mode::Caller && self.fall_asleep(true) != Armed::Idle {
            self.driver.wake_service(&mut self.io.peers.ifaces);
        }
    }

    /// Subscribes a sleeper to whatever is not the end of one request.
    pub(crate) fn add_waiter(&mut self, waker: &Waker) -> Option<Waker> {
        self.io.requests.wakeups.add_waiter(waker);
        None
    }

    /// Arms the transports unless they have work, or need naps and `may_nap` is not set. With
    /// [`Armed::Idle`] it gives the time after which work that no descriptor reports is looked at.
    fn arm(
        &mut self,
        may_nap: bool,
        mut watch: impl FnMut(&Watcher, BorrowedFd<'_>) -> bool,
    ) -> (Armed, Option<Duration>) {
        let retry = self.io.tasks.any_stalled().then_some(RETRY);
        let handover =
            self.transfers.next_deadline().map(|due| due.saturating_duration_since(Instant::now()));
        let mut nap = [retry, self.watches.nap(), handover].into_iter().flatten().min();
        let poll_after =
            |time: Option<Duration>| nap = nap.into_iter().chain([time.unwrap_or(RETRY)]).min();
        let ifaces = &mut self.io.peers.ifaces;
        if !ifaces.arm(|fd| watch(&self.watcher, fd), poll_after) {
            (Armed::Busy, None)
        } else if nap.is_some() && !may_nap {
            ifaces.disarm();
            (Armed::MustPoll, None)
        } else {
            (Armed::Idle, nap)
        }
    }

    /// For a caller whose last poll has found nothing, and that would sleep on `fds`.
    pub(super) fn arm_for_caller(&mut self, fds: &mut WakeFds) -> Armed {
        if !self.is_settled() {
            return Armed::Busy;
        }
        let watch = |_: &Watcher, fd: BorrowedFd<'_>| {
            fds.add(&fd);
            true
        };
        self.arm(false, watch).0
    }

    /// Has the transports wake the service thread, if there is nothing to do.
    fn fall_asleep(&mut self, may_nap: bool) -> Armed {
        if self.progress() {
            return Armed::Busy;
        }
        let (armed, nap) =
            self.arm(may_nap, |watcher, fd| watcher.watch_once(fd, FdKind::Iface).is_ok());
        if armed == Armed::Idle {
            self.driver.fall_asleep(nap);
        }
        armed
    }

    /// One round of the service thread, which goes on unless this gives `None`.
    pub(super) fn drive(&mut self, rest: Rest) -> Option<Round> {
        if self.is_shut_down || self.driver.mode() != Mode::Service {
            return None;
        } else if rest == Rest::No {
            return Some(if self.progress() { Round::Worked } else { Round::Idle });
        }
        match self.fall_asleep(rest == Rest::SleepOrNap) {
            Armed::Idle => None,
            Armed::Busy => Some(Round::Worked),
            Armed::MustPoll => Some(Round::MustPoll),
        }
    }

    /// Handles a ready descriptor, and says whether the service thread should now drive this engine.
    pub(super) fn on_event(&mut self, kind: FdKind, index: usize) -> bool {
        if self.is_shut_down {
            return false;
        }
        let (Io { peers, requests, .. }, driver) = (&mut self.io, &mut self.driver);
        match (kind, peers.connections.at(index)) {
            (FdKind::Takeover, _) => {
                driver.on_timer(&mut peers.ifaces);
                return driver.mode() == Mode::Service;
            }
            // It was watched for an earlier sleep, and now wakes the caller too.
            (FdKind::Iface, _) if driver.mode() == Mode::Watched => return false,
            (FdKind::Housekeeping, _) => self.keep_house(),
            (FdKind::Control, Some(id)) => self.on_control(id),
            (FdKind::LaneTimer, _) => self.on_lane_timer(),
            (FdKind::Exit, Some(id)) => self.on_exit(id),
            (FdKind::Iface | FdKind::Control | FdKind::Exit, _) => {}
            (
                FdKind::Listener | FdKind::Incoming | FdKind::Outgoing | FdKind::HandshakeTimer,
                _,
            ) => {
                self.connector.on_ready(peers, requests, (kind, index), Instant::now());
                // Polling between the steps of a handshake would only take the CPU from the peer.
                if driver.is_armed() && !peers.ifaces.needs_progress() {
                    return false;
                }
            }
        }
        self.settle();
        if self.driver.is_armed() {
            self.driver.switch_to(Mode::Service, &mut self.io.peers.ifaces);
        }
        self.driver.mode() == Mode::Service
    }

    /// Lets the caches and pools that have not been used expire.
    fn keep_house(&mut self) {
        let Self { io, transfers, server, .. } = self;
        io.housekeeping.cancel();
        self.receiver.expire();
        self.receiver.buffer_unmatched(io);
        // A task that waits for its pool to be pinned has taken no slot yet, and unpinning could
        // deadlock with a stream that waits.
        let has_staging = io.tasks.any_parked()
            || !deferred_free::no_stream_can_wait()
            || (transfers.staging.expire(!self.files.is_idle())
                | server.staging.expire()
                | server.long_staging.expire()
                | io.peers.connections.expire_staging());
        if io.keys.expire(&mut io.peers) || has_staging {
            io.housekeeping.schedule();
        }
    }
}
