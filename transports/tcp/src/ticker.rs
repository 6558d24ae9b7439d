//! The timer by which streams notice failed links. It runs only while one of them has a use for it.

use std::{
    collections::VecDeque,
    mem,
    time::{Duration, Instant},
};

use ferrolane_net::TICK;
use nix::sys::{
    epoll::{Epoll, EpollEvent, EpollFlags},
    timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags},
};

use crate::connection::Connection;

/// How long a sleeper may leave the rates of links unmeasured.
const SOON: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(crate) struct Ticker {
    /// It exists while there are connections.
    timer: Option<TimerFd>,
    /// The keys of the connections that wait for the next tick.
    keys: VecDeque<usize>,
    due: Option<Instant>,
    /// The timer fires before the tick is due.
    is_early: bool,
}

impl Ticker {
    pub(crate) fn open(&mut self, epoll: &Epoll, data: u64) -> nix::Result<()> {
        if self.timer.is_none() {
            let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
            let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
            epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, data))?;
            self.timer = Some(timer);
        }
        Ok(())
    }

    fn set(&self, after: Duration) {
        if let Some(timer) = &self.timer {
            // It fails only for a bad descriptor or time.
            let _ = timer.set(Expiration::OneShot(after.into()), TimerSetTimeFlags::empty());
        }
    }

    #[inline]
    pub(crate) fn is_running(&self) -> bool {
        self.due.is_some()
    }

    #[inline]
    pub(crate) fn add_if_needed(&mut self, key: usize, connection: &mut Connection) {
        if !connection.is_ticking && connection.stream.needs_tick() {
            connection.is_ticking = true;
            self.keys.push_back(key);
            if !self.is_running() {
                self.due = Some(Instant::now() + TICK);
                self.set(TICK);
            }
        }
    }

    pub(crate) fn remove(&mut self, key: usize) {
        self.keys.retain(|&other| other != key);
    }

    /// Has the timer fire soon, with no tick.
    pub(crate) fn wake_soon(&mut self) {
        if self.is_running() && !mem::replace(&mut self.is_early, true) {
            self.set(SOON);
        }
    }

    /// The connection that has waited longest for its tick.
    pub(crate) fn pop(&mut self) -> Option<usize> {
        self.keys.pop_front()
    }

    /// Says how many connections wait for a tick, if that is due.
    pub(crate) fn on_timer(&mut self) -> Option<usize> {
        self.is_early = false;
        let left = self.due?.saturating_duration_since(Instant::now());
        if !left.is_zero() {
            self.set(left);
            return None;
        }
        self.due = None;
        Some(self.keys.len())
    }
}
