//! What all the handles of one worker share, and how their threads wait.

use std::{
    sync::Arc,
    task::{Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use crate::{
    Context, PeerId, Result,
    domains::Domains,
    engine::{Core, Engine, Locked, Stop},
    protocol::dispatch,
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
}

impl Shared {
    pub(super) fn start(context: &Context, id: PeerId) -> Result<Arc<Self>> {
        let shared = Arc::new(Self { core: Core::start(context, id)?, context: context.clone() });
        shared.lock().shared = Arc::downgrade(&shared);
        Ok(shared)
    }

    #[inline]
    pub(crate) fn lock(&self) -> Locked<'_> {
        self.core.lock()
    }

    #[inline]
    pub(crate) fn domains(&self) -> &Arc<Domains> {
        &self.context.domains
    }

    /// Gives up the lock after a poll, and runs the handlers that it has made due.
    #[inline]
    pub(super) fn unlock(self: &Arc<Self>, mut engine: Locked<'_>) {
        let due = engine.take_on_dispatch();
        drop(engine);
        if due {
            dispatch(self);
        }
    }

    /// Asks `ready`, and if it has nothing, polls and asks again.
    #[inline]
    pub(super) fn test<T>(
        self: &Arc<Self>,
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Option<T> {
        let mut engine = self.lock();
        let value = ready(&mut engine).or_else(|| {
            engine.poll();
            ready(&mut engine)
        });
        self.unlock(engine);
        value
    }

    /// Polls for a while and then sleeps, until `ready` has a value or the time is up.
    /// `subscribe` sees to it that the waker is woken when that may have changed.
    #[inline]
    pub(super) fn wait<T>(
        self: &Arc<Self>,
        timeout: Duration,
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
        subscribe: impl FnMut(&mut Engine, &Waker) -> Option<Waker>,
    ) -> Option<T> {
        let spin = self.domains().config.spin.min(timeout);
        let mut started = None;
        loop {
            for _ in 0..if spin.is_zero() { 1 } else { POLLS_PER_CLOCK_READ } {
                if let Some(value) = self.test(&mut ready) {
                    return Some(value);
                }
            }
            let waited = started.get_or_insert_with(Instant::now).elapsed();
            if waited >= timeout {
                return None;
            } else if waited >= spin {
                return self.sleep(timeout - waited, ready, subscribe);
            } else if waited >= YIELD_AFTER {
                thread::yield_now();
            }
        }
    }

    /// Leaves the engine to the service thread.
    fn sleep<T>(
        &self,
        timeout: Duration,
        mut ready: impl FnMut(&mut Engine) -> Option<T>,
        mut subscribe: impl FnMut(&mut Engine, &Waker) -> Option<Waker>,
    ) -> Option<T> {
        let (started, waker) = (Instant::now(), thread_waker());
        loop {
            let mut engine = self.lock();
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

    /// Waits for what a control frame or a chore brings about.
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
        let ready = |engine: &mut Engine| match step(engine) {
            Ok(value) => Some(Ok(value)),
            Err(Stop::Failed(error)) => Some(Err(error)),
            Err(Stop::Wait) => None,
        };
        self.block_until(Duration::MAX, ready).expect("the wait has no time-out")
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let handlers = self.lock().clear_handlers(None);
        drop(handlers);
        self.lock().close_all();
        self.block_until(LINGER, |engine| engine.connections.iter().next().is_none().then_some(()));
        let lanes = self.lock().shut_down();
        drop(lanes);
        self.lock().release_memory();
        // The process may be about to exit, and no driver call should race with that.
        self.domains().chores.catch_up(LINGER);
    }
}
