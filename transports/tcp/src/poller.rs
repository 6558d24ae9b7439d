//! Finds the connections that have work.
//!
//! One or two active sockets are asked directly, which saves a system call on each message. More
//! than that, and all idle ones, are asked through epoll.

use std::{
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use ferrolane_net::{Stream, Watch};
use ferrolane_uct::{ChannelId, Error, Event, LinkCount, Readiness, Result};
use nix::sys::{
    epoll::{Epoll, EpollEvent, EpollFlags, EpollTimeout},
    eventfd::{EfdFlags, EventFd},
};
use slab::Slab;

use crate::{connection::Connection, outbox::IfaceBuffers, ticker::Ticker};

/// The most active sockets that are asked directly.
const DIRECT: usize = 2;
/// A connection counts as idle after this many polls that found nothing.
const POLLS_UNTIL_IDLE: u32 = 2048;
/// For each this many active connections, an empty poll counts once more. So many connections that
/// have fallen silent soon count as idle, and slow only a few polls.
const CONNECTIONS_PER_WEIGHT: usize = 4;
/// Idle sockets are asked no more often than this, so they do not slow a tight polling loop.
const IDLE_INTERVAL: Duration = Duration::from_micros(3);
/// A loop that asks all sockets directly still looks at the timer this often.
const TIMER_INTERVAL: Duration = Duration::from_millis(10);
/// The keys of the doorbell and the timer in the epoll set. No connection has them.
const DOORBELL: u64 = u64::MAX;
const TIMER: u64 = DOORBELL - 1;

pub(crate) struct Poller {
    connections: Slab<Connection>,
    /// The keys of the connections that were used lately. Only these can have buffered input.
    active: Vec<usize>,
    buffers: IfaceBuffers,
    ticker: Ticker,
    /// Wakes a sleeper for completions that no socket announces.
    doorbell: EventFd,
    armed: bool,
    /// When epoll was last asked, unless the worker has slept since.
    asked: Option<Instant>,
}

impl Poller {
    pub(crate) fn new(epoll: &Epoll) -> nix::Result<Self> {
        let doorbell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        epoll
            .add(&doorbell, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, DOORBELL))?;
        let (connections, active, buffers, ticker) = Default::default();
        Ok(Self { connections, active, buffers, ticker, doorbell, armed: false, asked: None })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    /// Adds a connection, and returns its key.
    pub(crate) fn open(
        &mut self,
        epoll: &Arc<Epoll>,
        id: ChannelId,
        stream: Stream,
    ) -> Result<usize> {
        self.ticker.open(epoll, TIMER).map_err(|cause| Error::os("create a timer", cause))?;
        let watch = Watch(epoll.clone(), self.connections.vacant_key() as u64);
        let key = self.connections.insert(Connection::new(id, stream, watch));
        self.with(key, |_, _| ());
        Ok(key)
    }

    pub(crate) fn close(&mut self, key: usize) {
        self.active.retain(|&active| active != key);
        let connection = self.connections.remove(key);
        let is_its = |event: &Event| matches!(event, Event::Lanes(id, _) if *id == connection.id);
        self.buffers.events.retain(|event| !is_its(event));
        connection.close(&mut self.buffers.events);
        match self.is_empty() {
            true => self.ticker = Ticker::default(),
            false => self.ticker.remove(key),
        }
        self.wake_for_completions();
    }

    pub(crate) fn links(&self, key: usize) -> Vec<LinkCount> {
        self.connections[key].stream.counts()
    }

    /// An armed iface may have no progress to come.
    pub(crate) fn expect_more(&mut self, key: usize) {
        self.connections[key].outbox.expects_more = !self.armed;
    }

    /// Runs one of a channel's calls.
    pub(crate) fn with<T>(
        &mut self,
        key: usize,
        call: impl FnOnce(&mut Connection, &mut IfaceBuffers) -> T,
    ) -> T {
        let connection = &mut self.connections[key];
        let result = call(connection, &mut self.buffers);
        if self.armed {
            connection.release_held();
        }
        connection.settle(&mut self.buffers.events);
        self.ticker.add_if_needed(key, connection);
        self.activate(key);
        self.wake_for_completions();
        result
    }

    pub(crate) fn progress(&mut self, epoll: &Epoll, events: &mut Vec<Event>) {
        let direct = self.active.len() <= DIRECT;
        let has_idle = self.active.len() < self.connections.len();
        let interval = if has_idle { IDLE_INTERVAL } else { TIMER_INTERVAL };
        let is_due = |asked: Instant| self.armed || asked.elapsed() >= interval;
        let is_due = match self.asked {
            _ if !has_idle && !self.ticker.is_running() => false,
            Some(asked) => is_due(asked),
            // Arming asks again soon, and the wake-up was most likely for a message.
            None if !has_idle => self.asked.replace(Instant::now()).is_some(),
            None => true,
        };
        if !direct || is_due {
            self.ask_epoll(epoll);
        }
        let weight = 1 + (self.active.len() / CONNECTIONS_PER_WEIGHT) as u32;
        self.active.retain(|&key| {
            let connection = &mut self.connections[key];
            let reported = mem::replace(&mut connection.reported, EpollFlags::empty());
            // An error or a hang-up concerns both directions.
            let concerns = |other: EpollFlags| direct || !(reported - other).is_empty();
            connection.stream.poll();
            let mut wrote = connection.release_held();
            let may_read = concerns(EpollFlags::EPOLLOUT) || connection.has_input();
            let Connection { stream, inbox, outbox, .. } = connection;
            wrote |= concerns(EpollFlags::EPOLLIN) && !stream.is_flushed() && outbox.flush(stream);
            let readable = may_read && inbox.poll(stream);
            if readable {
                events.push(Event::Readable(connection.id));
            }
            connection.empty_polls = match connection.empty_polls {
                _ if readable || wrote => Some(0),
                Some(polls @ ..POLLS_UNTIL_IDLE) => Some(polls + weight),
                _ => {
                    connection.stream.shrink();
                    None
                }
            };
            let is_active = connection.empty_polls.is_some();
            let stays_direct = direct && is_active && !self.armed;
            connection.direct_polls =
                if stays_direct { connection.direct_polls.saturating_add(1) } else { 0 };
            connection.settle(&mut self.buffers.events);
            self.ticker.add_if_needed(key, connection);
            // One that epoll could not take back has an error to report.
            if !is_active && connection.has_input() {
                connection.empty_polls = Some(0);
            }
            connection.empty_polls.is_some()
        });
        events.append(&mut self.buffers.events);
    }

    pub(crate) fn arm(&mut self, epoll: &Epoll) -> Readiness {
        self.armed = true;
        for &key in &self.active {
            let connection = &mut self.connections[key];
            connection.release_held();
            connection.direct_polls = 0;
            connection.settle(&mut self.buffers.events);
            self.ticker.add_if_needed(key, connection);
            if connection.stream.is_measuring() {
                self.ticker.wake_soon();
            }
        }
        // This also clears the doorbell.
        let has_ready_socket = self.ask_epoll(epoll);
        let has_input = self.active.iter().any(|&key| self.connections[key].has_input());
        if has_ready_socket || has_input || !self.buffers.events.is_empty() {
            return Readiness::Busy;
        }
        Readiness::Idle
    }

    pub(crate) fn disarm(&mut self) {
        if mem::take(&mut self.armed) {
            self.asked = None;
        }
    }

    /// Activates the connections whose sockets are ready, and returns whether there are any.
    fn ask_epoll(&mut self, epoll: &Epoll) -> bool {
        let mut ready = [EpollEvent::empty(); 64];
        let count = epoll.wait(&mut ready, EpollTimeout::ZERO).unwrap_or(0);
        let mut found = false;
        for event in &ready[..count] {
            let key = event.data() as usize;
            if let Some(connection) = self.connections.get_mut(key) {
                connection.reported |= event.events();
                self.activate(key);
                found = true;
            } else if event.data() == TIMER {
                // A tick may make room for a sender, and a poll measures the links.
                self.on_timer();
                found = true;
            }
        }
        self.asked = Some(Instant::now());
        found
    }

    #[cold]
    fn on_timer(&mut self) {
        for _ in 0..self.ticker.on_timer().unwrap_or(0) {
            let Some(key) = self.ticker.pop() else { break };
            let connection = &mut self.connections[key];
            connection.is_ticking = false;
            connection.stream.tick();
            connection.settle(&mut self.buffers.events);
            self.ticker.add_if_needed(key, connection);
            if connection.has_input() || !connection.stream.is_flushed() {
                self.activate(key);
            }
        }
    }

    fn activate(&mut self, key: usize) {
        if self.connections[key].empty_polls.replace(0).is_none() {
            self.active.push(key);
        }
    }

    /// Another thread may be asleep on the iface already, and will not arm it again.
    fn wake_for_completions(&self) {
        if self.armed && !self.buffers.events.is_empty() {
            // The counter cannot fill up in the life of a process.
            let _ = self.doorbell.write(1);
        }
    }
}
