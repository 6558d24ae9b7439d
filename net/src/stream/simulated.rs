//! Links and sockets that are simulated, on a clock that only the test moves.

use std::{
    cell::Cell,
    io,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use ferrolane_uct::HostSpan;
use nix::sys::epoll::EpollFlags;
use parking_lot::Mutex;

use crate::{Health, Socket, Watch, spans::scatter};

/// What a socket's send buffer and its receive buffer hold.
const BUFFER: usize = 300_000;
const SMALL_PACKET: usize = 1400;
const RETRANSMIT_AFTER: Duration = Duration::from_millis(200);

thread_local!(static ELAPSED: Cell<Duration> = const { Cell::new(Duration::ZERO) });

pub(super) fn now() -> Instant {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    *START + ELAPSED.get()
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum State {
    Up,
    Down,
    /// It drops large packets.
    Narrow,
}

/// One direction of a socket.
#[derive(Default)]
pub(super) struct Pipe {
    pub unsent: Vec<u8>,
    arrived: Vec<u8>,
    blocked_since: Option<Instant>,
    is_closed: bool,
    has_ended: bool,
    /// Its reader has aborted, so it delivers no more.
    is_refused: bool,
}

pub(super) struct End {
    pub pipe: Arc<Mutex<Pipe>>,
    back: Arc<Mutex<Pipe>>,
}

#[derive(Default)]
pub(super) struct Network {
    /// Each link's state, and the bytes that it carries in a step.
    pub links: Vec<(State, usize)>,
    pipes: Vec<(usize, Arc<Mutex<Pipe>>)>,
    /// All that has crossed, if it is set.
    pub recording: Option<Vec<u8>>,
}

impl Network {
    pub(super) fn connect(&mut self, link: usize) -> [End; 2] {
        let [there, back]: [Arc<Mutex<Pipe>>; 2] = Default::default();
        self.pipes.extend([(link, there.clone()), (link, back.clone())]);
        [End { pipe: there.clone(), back: back.clone() }, End { pipe: back, back: there }]
    }

    pub(super) fn step(&mut self, time: Duration) {
        ELAPSED.set(ELAPSED.get() + time);
        self.pipes.retain(|(_, pipe)| Arc::strong_count(pipe) > 1);
        for (link, pipe) in &self.pipes {
            let ((state, rate), mut pipe) = (self.links[*link], pipe.lock());
            if state == State::Down || (state == State::Narrow && pipe.unsent.len() > SMALL_PACKET)
            {
                pipe.blocked_since.get_or_insert(now());
                continue;
            }
            if pipe.is_refused {
                continue;
            }
            let Pipe { unsent, arrived, .. } = &mut *pipe;
            let len = unsent.len().min(rate).min(BUFFER - arrived.len());
            arrived.extend_from_slice(&unsent[..len]);
            self.recording.iter_mut().for_each(|all| all.extend_from_slice(&unsent[..len]));
            unsent.drain(..len);
            (pipe.blocked_since, pipe.has_ended) = (None, pipe.is_closed && pipe.unsent.is_empty());
        }
    }
}

impl Socket for End {
    fn now() -> Instant {
        now()
    }

    fn readable<'a>(_: impl Iterator<Item = &'a Self>) -> u64 {
        u64::MAX
    }

    unsafe fn pull(&mut self, into: &[HostSpan]) -> io::Result<usize> {
        assert!(into.len() <= crate::MAX_SPANS && into.iter().any(|span| span.len > 0));
        let mut pipe = self.back.lock();
        if (pipe.has_ended || pipe.is_refused) && pipe.arrived.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // SAFETY: the caller vouches for the spans.
        let len = unsafe { scatter(&pipe.arrived, into, 0) };
        pipe.arrived.drain(..len);
        Ok(len)
    }

    unsafe fn push(&mut self, from: &[HostSpan]) -> io::Result<usize> {
        assert!(from.len() <= crate::MAX_SPANS);
        let mut pipe = self.pipe.lock();
        let before = pipe.unsent.len();
        for span in from {
            let len = span.len.min(BUFFER - pipe.unsent.len());
            // SAFETY: the caller vouches for the span.
            unsafe { HostSpan { len, ..*span }.append_to(&mut pipe.unsent) };
        }
        if before == 0 {
            pipe.blocked_since = None;
        }
        Ok(pipe.unsent.len() - before)
    }

    fn health(&self) -> Option<Health> {
        let pipe = self.pipe.lock();
        let is_retrying = pipe.blocked_since.is_some_and(|it| now() - it >= RETRANSMIT_AFTER);
        let is_window_shut = pipe.arrived.len() == BUFFER;
        Some(Health {
            backlog: pipe.unsent.len(),
            is_retrying,
            is_window_shut,
            round_trip: Duration::ZERO,
        })
    }

    fn watch(&mut self, _: &Watch, _: EpollFlags) -> io::Result<()> {
        Ok(())
    }

    fn abort(&mut self) {
        self.pipe.lock().unsent.clear();
        self.back.lock().is_refused = true;
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.pipe.lock().is_closed = true;
    }
}
