//! Defers the release of device memory until no stream is waiting for us or for a peer.
//!
//! Freeing, unmapping and unpinning wait for every stream, and meanwhile the driver lets no thread
//! of the process launch anything. If a stream is waiting for something that needs a launch, that
//! is a deadlock. The driver's lock covers the whole process, so this module's state is global too.
//!
//! A wait in a graph defers releases only while a replay is blocked at it. Replays that are merely
//! queued cannot be seen, and deferring for a graph's whole life could be for ever.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
    thread,
    thread::ThreadId,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{
    Stream,
    sys::Background,
    uct::{Device, KeepAlive, gate},
};

/// `CU_STREAM_PER_THREAD`, the handle that names a different stream in each thread.
const PER_THREAD_STREAM: usize = 2;

/// Identifies a stream and the thread that uses it. The thread matters because two threads may take
/// the worker's lock in another order than they enqueued on the stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct StreamKey {
    pub stream: Stream,
    pub device: Device,
    pub thread: Option<ThreadId>,
}

impl StreamKey {
    /// A key that is the same for all threads that use one stream.
    fn of_any_thread(self) -> Self {
        Self { thread: self.thread.filter(|_| self.stream.as_raw() == PER_THREAD_STREAM), ..self }
    }
}

/// A wait that was captured in a graph.
pub(crate) trait GraphWait: Send + Sync {
    /// Whether a replay of the graph is blocked at this wait now.
    fn holds_a_replay(&self) -> bool;
}

/// How long a new wait lets running releases finish first. A slower release is either in the
/// driver, which then delays the wait by itself, or in a user's destructor, which may need the
/// waiting thread.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(100);
/// How often to check a graph's wait that is deferring a release.
const GRAPH_POLL: Duration = Duration::from_millis(2);

struct State {
    /// How many waits each stream has. `None` stands for graphs and unknown streams.
    waits: Vec<(Option<StreamKey>, usize)>,
    in_graphs: Vec<Weak<dyn GraphWait>>,
    /// Releases that are running or about to.
    releases: usize,
    deferred: VecDeque<KeepAlive>,
}

static STATE: Mutex<State> = Mutex::new(State {
    waits: Vec::new(),
    in_graphs: Vec::new(),
    releases: 0,
    deferred: VecDeque::new(),
});
/// Notified when a release ends, and when a stream's last wait ends.
static CHANGED: Condvar = Condvar::new();

/// Represents a wait that a stream has not passed yet. While any exists, releases are deferred and
/// engines make no call of the driver.
pub(crate) struct StreamWait {
    _deferral: Deferral,
    pub gate: gate::Closed,
}

/// While any exists, releases are deferred.
pub(crate) struct Deferral {
    stream: Option<StreamKey>,
    background: Background,
}

impl Deferral {
    /// For a wait that the caller is about to enqueue itself. No release must get ahead of that, so
    /// this waits longer for those that are running.
    pub(crate) fn begin(background: &Background) -> Self {
        let (mut state, timeout) = (STATE.lock(), 20 * RELEASE_TIMEOUT);
        CHANGED.wait_while_for(&mut state, |it| it.waits.is_empty() && it.releases > 0, timeout);
        state.defer(None, background)
    }
}

impl State {
    fn await_releases(state: &mut MutexGuard<'_, Self>) {
        CHANGED.wait_while_for(state, |it| it.waits.is_empty() && it.releases > 0, RELEASE_TIMEOUT);
    }

    fn add_wait(&mut self, stream: Option<StreamKey>, background: &Background) -> StreamWait {
        StreamWait { _deferral: self.defer(stream, background), gate: gate::close() }
    }

    fn defer(&mut self, stream: Option<StreamKey>, background: &Background) -> Deferral {
        match self.waits.iter_mut().find(|(known, _)| *known == stream) {
            Some((_, count)) => *count += 1,
            None => self.waits.push((stream, 1)),
        }
        Deferral { stream, background: background.clone() }
    }

    /// How many other streams of the same device are waiting.
    fn other_waiting_streams(&self, stream: StreamKey) -> usize {
        let others = self.waits.iter().filter_map(|(other, _)| *other);
        others.filter(|other| *other != stream && other.device == stream.device).count()
    }
}

/// Create one before the wait is enqueued, and outside the worker's lock.
impl StreamWait {
    pub(crate) fn begin(stream: StreamKey, background: &Background) -> Self {
        let mut state = STATE.lock();
        State::await_releases(&mut state);
        state.add_wait(Some(stream.of_any_thread()), background)
    }

    /// Like [`Self::begin`], but first blocks until at most `most` streams of the device would be
    /// waiting. Returns `None` on a time-out.
    pub(crate) fn begin_among(
        most: usize,
        timeout: Duration,
        stream: StreamKey,
        background: &Background,
    ) -> Option<Self> {
        let (stream, started, mut state) = (stream.of_any_thread(), Instant::now(), STATE.lock());
        loop {
            // The end of the other streams' waits may have started the deferred releases.
            State::await_releases(&mut state);
            if state.other_waiting_streams(stream) < most {
                return Some(state.add_wait(Some(stream), background));
            }
            let left = timeout.checked_sub(started.elapsed()).filter(|_| most > 0)?;
            CHANGED.wait_for(&mut state, left);
        }
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        let mut state = STATE.lock();
        let ended = state.waits.extract_if(.., |(stream, count)| {
            *count -= usize::from(*stream == self.stream);
            *count == 0
        });
        if ended.count() > 0 {
            CHANGED.notify_all();
        }
        if state.waits.is_empty() && !state.deferred.is_empty() {
            // Count the release now, and not when its job starts, so that it runs even if the
            // program begins another wait at once.
            state.releases += 1;
            let background = self.background.clone();
            self.background.run(move || {
                let _releasing = Releasing;
                while let Some(next) = next_deferred(&background) {
                    drop(next);
                }
            });
        }
    }
}

fn next_deferred(background: &Background) -> Option<KeepAlive> {
    stand_in_for_graphs(background);
    let mut state = STATE.lock();
    if state.waits.is_empty() { state.deferred.pop_front() } else { None }
}

/// Ends a release that has been counted, even if a destructor panics.
struct Releasing;

impl Drop for Releasing {
    fn drop(&mut self) {
        STATE.lock().releases -= 1;
        CHANGED.notify_all();
    }
}

/// Records a wait that a graph has captured, for as long as the graph holds it.
pub(crate) fn note_graph_wait(wait: Weak<dyn GraphWait>) {
    let in_graphs = &mut STATE.lock().in_graphs;
    in_graphs.retain(|other| other.strong_count() > 0);
    in_graphs.push(wait);
}

/// How many other streams of the same device are waiting.
pub(crate) fn other_waiting_streams(stream: StreamKey) -> usize {
    STATE.lock().other_waiting_streams(stream.of_any_thread())
}

/// Whether no stream is waiting and no graph holds a wait. Optional releases should happen only
/// then.
pub(crate) fn no_stream_can_wait() -> bool {
    let state = STATE.lock();
    state.waits.is_empty() && state.in_graphs.iter().all(|it| it.strong_count() == 0)
}

/// If a graph's replay is blocked at a wait, defers releases until no replay is.
fn stand_in_for_graphs(background: &Background) {
    // The last reference to a signal releases memory, so none is dropped under the lock.
    fn blocked() -> Option<Arc<dyn GraphWait>> {
        let in_graphs: Vec<_> = STATE.lock().in_graphs.iter().filter_map(Weak::upgrade).collect();
        in_graphs.into_iter().find(|wait| wait.holds_a_replay())
    }
    if STATE.lock().waits.is_empty() && blocked().is_some() {
        let waiting = STATE.lock().add_wait(None, background);
        let _ = crate::uct::start_thread("ferrolane-frees", move || {
            while blocked().is_some() {
                thread::sleep(GRAPH_POLL);
            }
            drop(waiting);
        });
    }
}

/// Drops `value` here and now if no stream is waiting, and otherwise later on a background thread.
pub(crate) fn release(value: impl Send + 'static, background: &Background) {
    stand_in_for_graphs(background);
    let mut state = STATE.lock();
    if !state.waits.is_empty() {
        return state.deferred.push_back(Box::new(value));
    }
    state.releases += 1;
    drop(state);
    let _releasing = Releasing;
    drop(value);
}
