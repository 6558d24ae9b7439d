//! Tells a forked child from the process that made a context.
//!
//! The child has the context's memory but none of its threads, and shares its sockets and its
//! `epoll` set with the parent. Using them, or closing them in good order, would harm the parent.

use std::sync::{
    Once,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use crate::{Error, ErrorKind, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// The process that something was made in. Comparing it costs no system call.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Generation(u32);

impl Generation {
    pub(crate) fn current() -> Self {
        static WATCHING: Once = Once::new();
        WATCHING.call_once(|| {
            // SAFETY: the handler only adds to an atomic, which is safe right after a fork.
            unsafe { nix::libc::pthread_atfork(None, None, Some(count_fork)) };
        });
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    #[inline]
    pub(crate) fn require_current(self) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(forked()) }
    }
}

#[cold]
fn forked() -> Error {
    let message = "this belongs to the process that this one was forked from; make a new context";
    Error::new(ErrorKind::Closed, message)
}
