//! A number in shared memory that ranks wait for.

use std::{
    hint, ptr,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::{Duration, Instant},
};

use ferrolane::{Result, uct::try_yield};

use crate::{
    deadline::{CHECK_INTERVAL, Deadline},
    peers::Peers,
};

/// A wait yields from this length on, since the rank that it is for may need this CPU.
const YIELD_AFTER: Duration = Duration::from_micros(3);

/// It wraps around.
#[repr(C, align(64))]
pub(crate) struct Counter {
    value: AtomicU32,
    sleepers: AtomicU32,
}

fn is_at_least(value: u32, target: u32) -> bool {
    value.wrapping_sub(target).cast_signed() >= 0
}

impl Counter {
    pub(crate) fn get(&self) -> u32 {
        self.value.load(SeqCst)
    }

    pub(crate) fn has_reached(&self, target: u32) -> bool {
        is_at_least(self.get(), target)
    }

    /// Adds one, and wakes the sleepers if that makes it `target`.
    pub(crate) fn add_towards(&self, target: u32) {
        let value = self.value.fetch_add(1, SeqCst).wrapping_add(1);
        if value == target && self.sleepers.load(SeqCst) > 0 {
            self.futex(libc::FUTEX_WAKE, i32::MAX as u32, None);
        }
    }

    /// Says whether it has reached `target` within `patience`. A wait that lasts asks `may_go_on`,
    /// and fails if a rank has died or aborted, or at the group's time-out.
    pub(crate) fn wait(
        &self,
        peers: &Peers,
        (target, patience): (u32, Duration),
        may_go_on: impl Fn() -> Result<()>,
    ) -> Result<bool> {
        if self.has_reached(target) || patience.is_zero() {
            return Ok(self.has_reached(target));
        }
        let deadline = Deadline::new(peers.timeout());
        if self.spin(target, peers.spin.min(patience)) {
            return Ok(true);
        }
        loop {
            let left = patience.saturating_sub(deadline.waited());
            if !left.is_zero() && self.sleep(target, left.min(CHECK_INTERVAL)) {
                return Ok(true);
            } else if deadline.waited() >= patience {
                return Ok(false);
            }
            let verdict = peers.check_not_aborted().and_then(|()| may_go_on());
            let verdict = verdict.and_then(|()| peers.check_none_has_died());
            if let Err(error) = verdict.and_then(|()| deadline.check()) {
                // The rank at fault may have done its part first.
                let is_interrupted = error.kind() == ferrolane::ErrorKind::Cancelled;
                return if !is_interrupted && self.has_reached(target) {
                    Ok(true)
                } else {
                    Err(error)
                };
            }
        }
    }

    fn spin(&self, target: u32, most: Duration) -> bool {
        let started = Instant::now();
        while !self.has_reached(target) {
            let spun = started.elapsed();
            if spun >= most || spun >= YIELD_AFTER && !try_yield() {
                return false;
            }
            hint::spin_loop();
        }
        true
    }

    fn sleep(&self, target: u32, most: Duration) -> bool {
        self.sleepers.fetch_add(1, SeqCst);
        let value = self.get();
        if !is_at_least(value, target) {
            let time = libc::timespec { tv_sec: 0, tv_nsec: most.subsec_nanos().into() };
            self.futex(libc::FUTEX_WAIT, value, Some(&time));
        }
        self.sleepers.fetch_sub(1, SeqCst);
        self.has_reached(target)
    }

    /// A wait may end early for any reason, so its callers look at the value themselves.
    fn futex(&self, operation: libc::c_int, value: u32, time: Option<&libc::timespec>) {
        let time = time.map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the kernel only reads the word and the time, which outlive the call.
        unsafe { libc::syscall(libc::SYS_futex, self.value.as_ptr(), operation, value, time) };
    }
}
