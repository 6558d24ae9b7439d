//! What all the handles of one worker share, and how their threads wait.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use crate::{
    Context, PeerId, Result,
    domains::Domains,
    engine::{Core, Engine, LocalLane, Locked, Stop},
    fork::Generation,
    protocol::dispatch,
    stream::lull,
};

/// How long a dropped worker waits for its peers to finish and let go.
const LINGER: Duration = Duration::from_secs(1);
/// A wait that has polled for this long lets other threads run in between.
const YIELD_AFTER: Duration = Duration::from_micros(50);
const POLLS_PER_CLOCK_READ: u32 = 32;

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn thread_waker() -> Waker {
    fn new() -> Waker {
        Arc::new(Unpark(thread::current())).into()
    }
    thread_local!(static WAKER: Waker = new());
    // A destructor of another thread-local may wait after this one has gone.
    WAKER.try_with(Waker::clone).unwrap_or_else(|_| new())
}

/// The worker shuts down when the last handle lets go of this.
pub(crate) struct Shared {
    core: Arc<Core>,
    pub context: Context,
    generation: Generation,
}

impl Shared {
    pub(super) fn start(context: &Context, id: PeerId) -> Result<Arc<Self>> {
        let generation = context.domains.generation;
        generation.require_current()?;
        let shared = Arc::new(Self {
            core: Core::start(context, id)?,
            context: context.clone(),
            generation,
        });
        shared.lock()?.shared = Arc::downgrade(&shared);
        Ok(shared)
    }

    /// It fails only in a forked child.
    #[inline(always)]
    pub(crate) fn lock(&self) -> Result<Locked<'_>> {
        self.generation.require_current()?;
        Ok(self.core.lock())
    }

    /// For calls that have no error to give, and so do nothing in a forked child.
    #[inline(always)]
    pub(crate) fn tidy<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> Option<T> {
        self.lock().ok().map(|mut engine| work(&mut engine))
    }

    #[inline]
    pub(crate) fn domains(&self) -> &Arc<Domains> {
        &self.context.domains
    }

    /// Gives up the lock after a poll, and runs the handlers that it has made due.
    #[inline(always)]
    pub(super) fn unlock(self: &Arc<Self>, mut engine: Locked<'_>) {
        let due = engine.take_on_dispatch();
        drop(engine);
        if due {
            dispatch(self);
        }
    }

    /// Asks `ready`, and if it has nothing, polls and asks again.
    #[inline(always)]
    pub(super) fn test<T>(
        self: &Arc<Self>,
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut engine = self.lock()?;
        let mut value = ready(&mut engine);
        if value.is_none() {
            engine.poll();
            value = ready(&mut engine);
        }
        self.unlock(engine);
        Ok(value)
    }

    /// Calls `test` for a while and then `sleep`, until one has a value or the time is up.
    #[inline]
    pub(super) fn wait<T>(
        &self,
        timeout: Duration,
        mut test: impl FnMut() -> Option<T>,
        sleep: impl FnOnce(Duration) -> Option<T>,
    ) -> Option<T> {
        let spin = self.domains().config.spin.min(timeout);
        let long_polls = || self.domains().long_polls.load(Relaxed);
        let mut started = None;
        loop {
            let before = long_polls();
            for _ in 0..if spin.is_zero() { 1 } else { POLLS_PER_CLOCK_READ } {
                if let Some(value) = test() {
                    return Some(value);
                } else if long_polls() != before {
                    break;
                }
            }
            let waited = started.get_or_insert_with(Instant::now).elapsed();
            if waited >= timeout {
                return None;
            } else if long_polls() != before {
                // Polls that copy are no spinning.
                continue;
            } else if waited >= spin {
                return sleep(timeout - waited);
            } else if waited >= YIELD_AFTER {
                thread::yield_now();
            }
        }
    }

    /// Leaves the engine to the service thread, which the caller has made sure is in this process.
    /// `subscribe` sees to it that the waker is woken when `ready` may have changed.
    pub(super) fn sleep<T>(
        &self,
        timeout: Duration,
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
        mut subscribe: impl FnMut(&mut Engine, &Waker) -> Option<Waker>,
    ) -> Option<T> {
        let (started, waker) = (Instant::now(), thread_waker());
        loop {
            let mut engine = self.core.lock();
            let value = ready(&mut engine).or_else(|| {
                engine.hand_over();
                ready(&mut engine)
            });
            let left = timeout.saturating_sub(started.elapsed());
            if value.is_some() || left.is_zero() {
                return value;
            }
            let replaced = subscribe(&mut engine, &waker);
            drop(engine);
            drop(replaced);
            thread::park_timeout(left);
        }
    }

    /// Waits for what a control frame or a chore brings about, once [`Self::lock`] has succeeded.
    pub(crate) fn block_until<T>(
        &self,
        timeout: Duration,
        ready: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Option<T> {
        self.sleep(timeout, ready, |engine, waker| {
            engine.add_onlooker(waker);
            None
        })
    }

    /// Waits for our own chores, which end whatever the peer does.
    pub(super) fn block_on<T>(
        &self,
        mut step: impl FnMut(&mut Engine) -> Result<T, Stop>,
    ) -> Result<T> {
        self.generation.require_current()?;
        let ready = |engine: &mut Engine| match step(engine) {
            Ok(value) => Some(Ok(value)),
            Err(Stop::Failed(error)) => Some(Err(error)),
            Err(Stop::Wait(_)) => None,
        };
        self.block_until(Duration::MAX, ready).expect("the wait has no time-out")
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            return std::mem::forget(self.core.clone());
        }
        let handlers = self.core.lock().clear_handlers(None);
        drop(handlers);
        self.core.lock().close_all();
        self.block_until(LINGER, |engine| engine.connections.is_empty().then_some(()));
        self.finish_files();
        let lanes = self.core.lock().shut_down();
        let (on_device, others): (Vec<_>, Vec<_>) =
            lanes.into_iter().partition(LocalLane::has_device);
        drop(others);
        if !on_device.is_empty() {
            lull::release(on_device, &self.domains().chores);
        }
        self.core.lock().release_memory();
        // The process may be about to exit, and no driver call should race with that.
        let file_jobs = self.core.lock().leave_files();
        file_jobs.map(|unused| unused.recv_timeout(LINGER));
        self.domains().chores.catch_up(LINGER);
    }
}
