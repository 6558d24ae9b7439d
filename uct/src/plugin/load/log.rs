//! Takes a plugin's log to the program's `tracing` subscriber.
//!
//! A plugin mostly runs under a worker's lock, where the user's code must not run. So its lines
//! are delivered by a thread that lives for as long as there are any.

use std::{
    cell::Cell,
    collections::VecDeque,
    ffi::c_char,
    io::Write,
    sync::{Mutex, MutexGuard, PoisonError},
};

use tracing::{Dispatch, Level, dispatcher, level_filters::LevelFilter, subscriber::NoSubscriber};

use crate::plugin::{abi::*, convert::string, panics::contain};

/// A subscriber that falls this far behind loses lines, and is told how many.
const MAX_WAITING: usize = 4096;

struct Line {
    level: flp_level,
    text: String,
    subscriber: Dispatch,
}

struct Queue {
    lines: VecDeque<Line>,
    lost: u64,
    /// The process whose thread is delivering; a forked child has no such thread.
    delivering_pid: Option<u32>,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { lines: VecDeque::new(), lost: 0, delivering_pid: None });

thread_local! {
    static IS_DIRECT: Cell<bool> = const { Cell::new(false) };
}

/// Makes a call that is under no worker's lock. Its lines have arrived when it returns.
pub(super) fn directly<T>(call: impl FnOnce() -> T) -> T {
    let before = IS_DIRECT.replace(true);
    let result = call();
    IS_DIRECT.set(before);
    result
}

pub(super) extern "C" fn enabled(level: flp_level) -> bool {
    match level {
        FLP_LOG_ERROR | FLP_LOG_WARN => true,
        FLP_LOG_INFO => Level::INFO <= LevelFilter::current(),
        FLP_LOG_DEBUG => Level::DEBUG <= LevelFilter::current(),
        _ => Level::TRACE <= LevelFilter::current(),
    }
}

pub(super) unsafe extern "C" fn log(level: flp_level, name: *const c_char, text: *const c_char) {
    if enabled(level) {
        // SAFETY: the plugin passes C strings.
        submit(level, unsafe { format!("{}: {}", string(name), string(text)) });
    }
}

/// Warns as a plugin does: the subscriber runs on another thread, so a worker's lock may be held.
pub fn warn_later(text: String) {
    submit(FLP_LOG_WARN, text);
}

pub(super) fn submit(level: flp_level, text: String) {
    let line = Line { level, text, subscriber: dispatcher::get_default(Dispatch::clone) };
    if IS_DIRECT.get() || line.subscriber.is::<NoSubscriber>() {
        return line.deliver();
    }
    let (mut queue, pid) = (queue(), Some(std::process::id()));
    if queue.lines.len() < MAX_WAITING {
        queue.lines.push_back(line);
    } else {
        queue.lost += 1;
    }
    if queue.delivering_pid != pid {
        // If no thread starts, the next line tries again.
        let started = crate::start_thread("ferrolane-log", deliver_all);
        queue.delivering_pid = started.ok().and(pid);
    }
}

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn deliver_all() {
    loop {
        let mut queue = queue();
        let Some(line) = queue.lines.pop_front() else { return queue.delivering_pid = None };
        let lost = if queue.lines.is_empty() { std::mem::take(&mut queue.lost) } else { 0 };
        drop(queue);
        line.deliver();
        if lost > 0 {
            let text = format!("{lost} lines of the plugins' log came too fast, and were dropped");
            Line { level: FLP_LOG_WARN, text, ..line }.deliver();
        }
    }
}

impl Line {
    fn deliver(&self) {
        let Self { level, text, subscriber } = self;
        if subscriber.is::<NoSubscriber>() {
            if *level <= FLP_LOG_WARN {
                // With standard error gone there is nobody left to tell.
                let _ = writeln!(std::io::stderr(), "ferrolane: warning: {text}");
            }
            return;
        }
        // The subscriber's panic has been reported by its hook, and must not reach the plugin.
        let _ = contain(|| {
            dispatcher::with_default(subscriber, || match *level {
                FLP_LOG_ERROR => tracing::error!(target: "ferrolane", "{text}"),
                FLP_LOG_WARN => tracing::warn!(target: "ferrolane", "{text}"),
                FLP_LOG_INFO => tracing::info!(target: "ferrolane", "{text}"),
                FLP_LOG_DEBUG => tracing::debug!(target: "ferrolane", "{text}"),
                _ => tracing::trace!(target: "ferrolane", "{text}"),
            })
        });
    }
}
