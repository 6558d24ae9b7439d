//! Lets other threads run while a client spins on `progress`, as MPI does even where there are more
//! ranks than CPUs.

use std::{
    cell::Cell,
    thread,
    time::{Duration, Instant},
};

use ferrolane::uct::give_way;
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};

/// A thread that is kept from its CPU for this long shares it with one that does not sleep.
const TIME_SLICE: Duration = Duration::from_micros(500);
/// It then naps for this many times as long, up to a limit, before it tries spinning again.
const NAPS_PER_LOSS: u32 = 32;
const LONGEST_NAPPING: Duration = Duration::from_millis(500);
const NAP: Duration = Duration::from_micros(10);

#[derive(Clone, Copy)]
struct Usage {
    at: Instant,
    cpu_time: Duration,
    sleeps: i64,
}

impl Usage {
    fn now() -> Option<Self> {
        let usage = getrusage(UsageWho::RUSAGE_THREAD).ok()?;
        let micros = (usage.user_time() + usage.system_time()).num_microseconds();
        let (cpu_time, sleeps) =
            (Duration::from_micros(micros as u64), usage.voluntary_context_switches());
        Some(Self { at: Instant::now(), cpu_time, sleeps })
    }

    /// For how long the thread has waited for a CPU. If it has slept, that is not known.
    fn lost_since(self, earlier: Self) -> Option<Duration> {
        let ran = self.cpu_time.saturating_sub(earlier.cpu_time);
        (self.sleeps == earlier.sleeps).then(|| (self.at - earlier.at).saturating_sub(ran))
    }
}

/// A yield alone is not enough. It reaches no thread of another scheduling group, and MPICH gives
/// each rank a session, and so a group, of its own.
pub(crate) fn rest() {
    thread_local! {
        static LAST: Cell<Option<Usage>> = const { Cell::new(None) };
        static NAPS_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
    }
    let Some(now) = Usage::now() else { return give_way() };
    let lost = LAST.replace(Some(now)).and_then(|last| now.lost_since(last));
    if let Some(lost) = lost.filter(|&lost| lost > TIME_SLICE) {
        NAPS_UNTIL.set(Some(now.at + (lost * NAPS_PER_LOSS).min(LONGEST_NAPPING)));
    }
    match NAPS_UNTIL.get().is_some_and(|end| now.at < end) {
        true => thread::sleep(NAP),
        false => give_way(),
    }
}
