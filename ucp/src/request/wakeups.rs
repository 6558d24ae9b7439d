//! Whom to wake, what to warn of and what to log. These run the user's code, so they wait for the
//! unlock.

use std::task::Waker;

use foldhash::HashSet;
use smallvec::SmallVec;
use tracing::level_filters::LevelFilter;

use crate::{
    PeerId,
    sys::{LogEvent, Topic},
};

/// Beyond this many remembered choices of paths, all are forgotten and may be logged again.
const MAX_LOGGED_CHOICES: usize = 4096;

#[derive(Default)]
pub(crate) struct Wakeups {
    due: Vec<Waker>,
    warnings: Vec<String>,
    events: Vec<LogEvent>,
    logged_choices: HashSet<String>,
    /// The worker's id, and the finest level that it prints.
    log: Option<(PeerId, LevelFilter)>,
    /// Callers that wait for the result of a control frame or of background work.
    waiters: Vec<Waker>,
    /// Makes the worker's event descriptor readable. It is set while the worker is armed.
    event_fd: Option<Waker>,
    /// A request has ended or something has arrived since the worker was last armed.
    has_news: bool,
}

impl Wakeups {
    pub(crate) fn new(worker: PeerId, printed: LevelFilter) -> Self {
        Self { log: Some((worker, printed)), ..Self::default() }
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.due.is_empty()
    }

    #[inline]
    pub(super) fn wake(&mut self, waker: Waker) {
        self.due.push(waker);
    }

    pub(crate) fn warn(&mut self, message: String) {
        self.warnings.push(message);
        // So that each unlock has only one list to look at.
        self.wake(Waker::noop().clone());
    }

    /// Queues an event, if anybody may want it. A choice of a path is told only once.
    pub(crate) fn log(
        &mut self,
        topic: Topic,
        peer: Option<PeerId>,
        text: impl FnOnce() -> String,
    ) {
        if !self.log.is_some_and(|(_, printed)| topic.is_wanted(printed)) {
            return;
        }
        let text = text();
        if matches!(topic, Topic::Selection | Topic::Fallback) {
            if self.logged_choices.contains(&text) {
                return;
            } else if self.logged_choices.len() == MAX_LOGGED_CHOICES {
                self.logged_choices.clear();
            }
            self.logged_choices.insert(text.clone());
        }
        self.events.push(LogEvent { topic, peer, text });
        self.wake(Waker::noop().clone());
    }

    /// Wakes whoever sleeps on the worker's event descriptor.
    #[inline(always)]
    pub(crate) fn announce(&mut self) {
        self.has_news = true;
        if let Some(event_fd) = self.event_fd.take() {
            self.wake(event_fd);
        }
    }

    /// Has the next news wake `event_fd`, and says so. It refuses once if there has been news.
    pub(crate) fn arm(&mut self, event_fd: Waker) -> bool {
        let is_quiet = !std::mem::take(&mut self.has_news);
        self.event_fd = is_quiet.then_some(event_fd);
        is_quiet
    }

    pub(crate) fn add_waiter(&mut self, waker: &Waker) {
        if !self.waiters.iter().any(|known| known.will_wake(waker)) {
            self.waiters.push(waker.clone());
        }
    }

    /// Has each waiter look again at what it is waiting for.
    #[inline]
    pub(crate) fn wake_waiters(&mut self) {
        if !self.waiters.is_empty() {
            self.due.append(&mut self.waiters);
        }
    }

    /// Gives what the caller must run once it has unlocked the worker.
    pub(crate) fn take(&mut self) -> impl FnOnce() + use<> {
        let due: SmallVec<[Waker; 8]> = self.due.drain(..).collect();
        let warnings = std::mem::take(&mut self.warnings);
        let (events, log) = (std::mem::take(&mut self.events), self.log);
        move || {
            if let Some((worker, printed)) = log {
                events.iter().for_each(|event| event.emit(worker, printed));
            }
            warnings.iter().for_each(|message| crate::base::warn(message));
            due.into_iter().for_each(Waker::wake);
        }
    }
}
