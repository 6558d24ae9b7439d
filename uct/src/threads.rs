//! Threads that leave the program's signals to the program.

use std::{
    io,
    thread::{Builder, JoinHandle},
};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

/// Those that a thread's own faults raise, and the one that profilers sample threads with.
const OWN_SIGNALS: [Signal; 8] = [
    Signal::SIGABRT,
    Signal::SIGBUS,
    Signal::SIGFPE,
    Signal::SIGILL,
    Signal::SIGPROF,
    Signal::SIGSEGV,
    Signal::SIGSYS,
    Signal::SIGTRAP,
];

/// Starts a thread that takes none of the signals that are sent to the process.
///
/// The kernel gives such a signal to any thread that has not blocked it. So a plain thread would
/// die of the `SIGTERM` that the program has since blocked to read it from a `signalfd`.
pub fn start_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let mut blocked = SigSet::all();
    OWN_SIGNALS.into_iter().for_each(|signal| blocked.remove(signal));
    // The thread inherits the mask, so there is no moment at which it has none.
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let started = Builder::new().name(name.into()).spawn(work);
    // It fails only for an unknown way of setting the mask.
    let _ = before.thread_set_mask();
    started
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_thread_takes_only_its_own_signals_and_its_starter_is_unchanged() {
        let mask = || SigSet::thread_get_mask().unwrap();
        let before = Vec::from_iter(&mask());
        let theirs = start_thread("test", mask).unwrap().join().unwrap();
        assert!(theirs.contains(Signal::SIGTERM) && theirs.contains(Signal::SIGXFSZ));
        assert!(!theirs.contains(Signal::SIGSEGV));
        assert_eq!(Vec::from_iter(&mask()), before);
    }
}
