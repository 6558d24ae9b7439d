//! Waits that end: at a deadline, or when the program interrupts them.

use std::{
    cell::Cell,
    thread,
    time::{Duration, Instant},
};

use ferrolane::{Error, ErrorKind, Request, Result, uct::give_way};

/// How often a wait checks its deadline, and whether it is interrupted or the group is aborted.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(25);

/// A wait that nothing can wake polls for this long, and then sleeps for a small part of its time.
pub(crate) const POLL_FOR: Duration = Duration::from_millis(5);
const LONGEST_SLEEP: Duration = Duration::from_millis(20);

thread_local!(static IS_INTERRUPTED: Cell<fn() -> bool> = const { Cell::new(|| false) });

/// Runs `work`, whose waits for other ranks ask `is_interrupted` every 25 ms.
///
/// Once it says yes, the call fails with [`ErrorKind::Cancelled`] and its group is broken on all
/// ranks. This is how an interpreter lets Ctrl-C through.
pub fn interruptible<T>(is_interrupted: fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Restore(fn() -> bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_INTERRUPTED.set(self.0);
        }
    }
    let _restore = Restore(IS_INTERRUPTED.replace(is_interrupted));
    work()
}

/// The time that a wait may take.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    started: Instant,
    pub limit: Duration,
}

impl Deadline {
    pub(crate) fn new(limit: Duration) -> Self {
        Self { started: Instant::now(), limit }
    }

    pub(crate) fn waited(&self) -> Duration {
        self.started.elapsed()
    }

    /// Comes between two polls.
    pub(crate) fn pause(&self) {
        match self.waited() {
            waited if waited < POLL_FOR => give_way(),
            waited => thread::sleep((waited / 64).min(LONGEST_SLEEP)),
        }
    }

    /// Fails if it is time to give up.
    pub(crate) fn check(&self) -> Result<()> {
        if IS_INTERRUPTED.get()() {
            Err(Error::new(ErrorKind::Cancelled, "the call was interrupted"))
        } else if self.waited() >= self.limit {
            Err(Error::new(ErrorKind::Timeout, format!("nothing came within {:?}", self.limit)))
        } else {
            Ok(())
        }
    }

    /// Waits for a request, and now and then asks `may_go_on`.
    pub(crate) fn wait<T>(
        &self,
        mut request: Request<T>,
        may_go_on: impl Fn() -> Result<()>,
    ) -> Result<T> {
        loop {
            match request.wait_timeout(CHECK_INTERVAL) {
                Err(error) if error.kind() == ErrorKind::Timeout => {
                    may_go_on().and_then(|()| self.check()).inspect_err(|_| request.cancel())?;
                }
                result => return result,
            }
        }
    }
}
