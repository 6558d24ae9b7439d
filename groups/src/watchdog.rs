//! Looks after the operations that a stream waits for, and that no thread of the program does.

use std::{
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use ferrolane::{Error, Result, uct::start_thread};
use parking_lot::Mutex;

use crate::{Group, group::WeakGroup};

const INTERVAL: Duration = Duration::from_millis(100);

/// Says whether its operation is still pending. If that has failed, it first breaks the group and
/// releases the stream.
type Check = Box<dyn FnMut(&Group) -> bool + Send>;

/// Its thread runs only while there is something to check.
#[derive(Default)]
pub(crate) struct Watchdog {
    /// With whether the thread is running.
    added: Mutex<(Vec<Check>, bool)>,
    /// It stays locked while they run, which may take long.
    checks: Mutex<Vec<Check>>,
}

impl Watchdog {
    pub(crate) fn add(self: &Arc<Self>, group: &Group, check: Check) -> Result<()> {
        let (added, is_running) = &mut *self.added.lock();
        if !*is_running {
            let (watchdog, group) = (Arc::downgrade(self), group.downgrade());
            start_thread("ferrolane-watch", move || keep_watch(&watchdog, &group))
                .map_err(|it| Error::os("start a thread", it))?;
            *is_running = true;
        }
        added.push(check);
        Ok(())
    }

    /// Says whether any operation is still pending.
    pub(crate) fn check(&self, group: &Group) -> bool {
        let mut checks = self.checks.lock();
        checks.append(&mut self.added.lock().0);
        checks.retain_mut(|check| check(group));
        !checks.is_empty()
    }
}

fn keep_watch(watchdog: &Weak<Watchdog>, group: &WeakGroup) -> Option<()> {
    loop {
        thread::sleep(INTERVAL);
        let (watchdog, group) = (watchdog.upgrade()?, group.upgrade()?);
        if !watchdog.check(&group) {
            let (added, is_running) = &mut *watchdog.added.lock();
            *is_running = !added.is_empty();
            is_running.then_some(())?;
        }
    }
}
