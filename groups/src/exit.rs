//! What a rank does if its process ends normally while it still has its group.
//!
//! To the others that looks like a death, and a death ends their waits and may have spoiled their
//! work on streams. So a rank whose own work has finished says so.

use std::{
    sync::{Arc, Once, Weak, mpsc},
    time::Duration,
};

use ferrolane::uct::start_thread;
use parking_lot::Mutex;

use crate::engine::Engine;

const TIMEOUT: Duration = Duration::from_secs(1);

/// With the process of each, since a forked child has no part in them.
static GROUPS: Mutex<Vec<(u32, Weak<Mutex<Engine>>)>> = Mutex::new(Vec::new());

pub(crate) fn announce_at_exit(engine: &Arc<Mutex<Engine>>) {
    static REGISTERED: Once = Once::new();
    // SAFETY: the C library runs the function before it unloads the code. It does so before the
    // handler that delivers messages, which the group's worker has registered earlier.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    // A forked child may find it locked for good.
    if let Some(mut groups) = GROUPS.try_lock_for(TIMEOUT) {
        groups.retain(|(_, engine)| engine.strong_count() > 0);
        groups.push((std::process::id(), Arc::downgrade(engine)));
    }
}

extern "C" fn at_exit() {
    announce_exit();
}

/// Does now what a normal exit does, for a process that is about to call `_exit`.
pub fn announce_exit() {
    let Some(groups) = GROUPS.try_lock_for(TIMEOUT) else { return };
    let own = groups.iter().filter(|(process, _)| *process == std::process::id());
    // They are leaked, since dropping one would call the driver.
    let engines = &*Vec::from_iter(own.filter_map(|(_, engine)| engine.upgrade())).leak();
    if engines.is_empty() {
        return;
    }
    // A signal handler may have called `exit` on a thread that holds a worker's lock.
    let (done, wait) = mpsc::channel::<()>();
    let announce = move || {
        engines.iter().filter_map(|engine| engine.try_lock()).for_each(|it| it.announce_exit());
        drop(done);
    };
    if start_thread("ferrolane-exit", announce).is_ok() {
        let _ = wait.recv_timeout(TIMEOUT);
    }
}
