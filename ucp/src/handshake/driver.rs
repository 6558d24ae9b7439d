//! All of a worker's listening sockets and unfinished handshakes, and their one timer.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use socket2::Socket;

use super::{
    DialId, Event, LocalWorker, dialer::Dialer, incoming::Incoming, listening::Listening,
    outgoing::Outgoing,
};
use crate::{
    Result,
    base::ListenerId,
    sys::{FdKind, Interfaces, Place, Timer, Watcher},
    wire::Policy,
};

/// How long accepting stays paused, unless a handshake ends sooner and makes room.
const PAUSE: Duration = Duration::from_millis(100);
/// Longer time-outs are cut to this, so that adding one to an `Instant` cannot overflow.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(u32::MAX as u64);

pub(crate) struct Handshakes {
    watcher: Watcher,
    interfaces: Arc<Interfaces>,
    policy: Policy,
    timeout: Duration,
    listening: Listening,
    incoming: Incoming,
    outgoing: HashMap<DialId, Outgoing>,
    timer: Timer,
    /// When the timer is set to fire. It is not moved when a handshake ends, so it may fire early.
    due: Option<Instant>,
    events: Vec<Event>,
}

impl Handshakes {
    /// Each handshake may last `timeout`.
    pub(crate) fn new(
        watcher: &Watcher,
        interfaces: Arc<Interfaces>,
        (policy, timeout): (Policy, Duration),
    ) -> Result<Self> {
        let timer = Timer::new(watcher, FdKind::HandshakeTimer)?;
        let (watcher, timeout) = (watcher.clone(), timeout.min(LONGEST_TIMEOUT));
        let (listening, incoming, outgoing, due, events) = Default::default();
        Ok(Self {
            watcher,
            interfaces,
            policy,
            timeout,
            listening,
            incoming,
            outgoing,
            timer,
            due,
            events,
        })
    }

    pub(crate) fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// Starts to accept, on these listening sockets, the dialers that prove `secret`.
    pub(crate) fn listen(
        &mut self,
        id: ListenerId,
        secret: &[u8],
        sockets: Vec<(Socket, Place)>,
    ) -> Result<()> {
        self.listening.open(
            id,
            (secret, self.policy, self.timeout),
            sockets,
            (&self.watcher, &self.interfaces),
        )
    }

    /// Closes the listener's sockets, and ends its unfinished handshakes.
    pub(crate) fn close_listener(&mut self, id: ListenerId) {
        self.listening.close(id);
        self.incoming.drop_those_of(id);
        self.stop_timer_if_idle();
    }

    /// Starts a dial, which connects to the first place that proves `secret`. It ends with
    /// [`Event::Dialed`].
    pub(crate) fn dial(
        &mut self,
        id: DialId,
        (places, secret): (Vec<Place>, &[u8]),
        worker: &mut impl LocalWorker,
        now: Instant,
    ) {
        let dialer = Dialer::new(places, (secret, self.policy), now, now + self.timeout);
        self.outgoing.insert(
            id,
            Outgoing::new(
                id,
                dialer,
                self.watcher.clone(),
                (self.interfaces.clone(), self.timeout),
            ),
        );
        self.run_dial(id, worker, now, |_| ());
    }

    /// Forgets a dial, and closes the sockets that the worker has not adopted. No event follows.
    pub(crate) fn cancel(&mut self, id: DialId) {
        self.outgoing.remove(&id);
        self.stop_timer_if_idle();
    }

    /// Takes the listener's answer to the dial's last offer, or the reason why none will come.
    pub(crate) fn on_answer(
        &mut self,
        id: DialId,
        answer: Result<()>,
        worker: &mut impl LocalWorker,
        now: Instant,
    ) {
        self.run_dial(id, worker, now, |dialer| dialer.on_answer(answer, now));
    }

    /// Handles an event of the service thread on one of our descriptors.
    pub(crate) fn on_ready(
        &mut self,
        (kind, index): (FdKind, usize),
        worker: &mut impl LocalWorker,
        now: Instant,
    ) {
        match kind {
            FdKind::Listener => self.accept(index, now),
            FdKind::Incoming => {
                self.events.extend(self.incoming.on_ready(index, worker));
                if self.listening.is_paused() && !self.incoming.is_full() {
                    self.listening.set_paused(false);
                }
            }
            FdKind::Outgoing => self.run_dial(index, worker, now, |_| ()),
            FdKind::HandshakeTimer => self.on_timer(worker, now),
            _ => {}
        }
        self.stop_timer_if_idle();
    }

    fn accept(&mut self, index: usize, now: Instant) {
        if self.incoming.is_full() {
            self.listening.set_paused(true);
        } else if let Some((socket, listener)) = self.listening.accept(index) {
            let own = socket.local_addr().map(|own| own.as_socket());
            let admitted = own.is_ok_and(|own| own.is_none_or(|it| self.interfaces.admit(it.ip())));
            match admitted.then(|| self.incoming.greet(socket, listener, &self.watcher, now)) {
                Some(Ok(deadline)) => self.wake_by(deadline, now),
                _ => self.events.push(Event::Dropped),
            }
        }
        if self.listening.is_paused() {
            self.wake_by(now + PAUSE, now);
        }
    }

    /// Applies `first` to the dial's state machine, and then runs that until it must wait or has
    /// ended.
    fn run_dial(
        &mut self,
        id: DialId,
        worker: &mut impl LocalWorker,
        now: Instant,
        first: impl FnOnce(&mut Dialer),
    ) {
        let Some(outgoing) = self.outgoing.get_mut(&id) else { return };
        first(&mut outgoing.dialer);
        match (outgoing.run(worker, now, &mut self.events), outgoing.dialer.next_timeout()) {
            (None, due) => self.wake_by(due, now),
            (Some(result), _) => {
                self.cancel(id);
                self.events.push(Event::Dialed(id, result));
            }
        }
    }

    fn on_timer(&mut self, worker: &mut impl LocalWorker, now: Instant) {
        self.due = None;
        self.timer.set(None);
        let expired = self.incoming.expire(self.listening.is_paused(), now);
        self.events.extend((0..expired).map(|_| Event::Dropped));
        self.listening.set_paused(false);
        let dials =
            Vec::from_iter(self.outgoing.iter().map(|(&id, it)| (it.dialer.next_timeout(), id)));
        for &(_, id) in dials.iter().filter(|(due, _)| now >= *due) {
            self.run_dial(id, worker, now, |dialer| dialer.on_time(now));
        }
        let later = dials.iter().map(|&(due, _)| due).filter(|&due| now < due);
        if let Some(due) = later.chain(self.incoming.next_timeout()).min() {
            self.wake_by(due, now);
        }
    }

    /// Makes sure that the timer fires no later than `due`.
    fn wake_by(&mut self, due: Instant, now: Instant) {
        if self.due.is_none_or(|set| due < set) {
            self.due = Some(due);
            self.timer.set(Some(due.saturating_duration_since(now)));
        }
    }

    /// An idle worker must not wake the service thread.
    fn stop_timer_if_idle(&mut self) {
        let is_idle = self.incoming.is_empty() && self.outgoing.is_empty();
        if is_idle && !self.listening.is_paused() && self.due.take().is_some() {
            self.timer.set(None);
        }
    }
}
