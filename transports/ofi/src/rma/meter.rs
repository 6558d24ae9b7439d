//! The bytes that wait on a path, and the rate at which it has been moving them.

use std::time::{Duration, Instant};

/// A shorter stripe would measure the latency.
pub(super) const MIN_STRIPE: usize = 64 << 10;
/// The rate is that of about this much time at work.
const MEMORY_NS: f64 = 20e6;
/// An idle path's rate is forgotten after this, so that a slow one is tried again.
const SHELF_LIFE: Duration = Duration::from_secs(1);
/// A path is given this long's work, which outlasts the service thread's taking over. One whose
/// rate is not known is given only the least.
const WINDOW_NS: f64 = 2e6;
const MIN_WINDOW: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Meter {
    pub queued: usize,
    /// When it last began to work or ended a stripe.
    mark: Option<Instant>,
    bytes: f64,
    ns: f64,
}

impl Meter {
    /// In GB/s, for a path whose link has `nominal`.
    pub(super) fn rate(&mut self, nominal: f64, now: Instant) -> f64 {
        if self.queued == 0 && self.mark.is_some_and(|mark| now - mark > SHELF_LIFE) {
            *self = Self::default();
        }
        if self.ns > 0.0 { nominal.min(self.bytes / self.ns) } else { nominal }
    }

    pub(super) fn has_room(&self, gb_s: f64) -> bool {
        self.queued < MIN_WINDOW || (self.ns > 0.0 && (self.queued as f64) < gb_s * WINDOW_NS)
    }

    pub(super) fn start(&mut self, len: usize, now: Instant) {
        if self.queued == 0 {
            self.mark = Some(now);
        }
        self.queued += len;
    }

    pub(super) fn end(&mut self, len: usize, has_arrived: bool, now: Instant) {
        self.queued -= len;
        if let Some(mark) = self.mark.replace(now).filter(|_| has_arrived && len >= MIN_STRIPE) {
            let kept = if self.ns > MEMORY_NS { 0.5 } else { 1.0 };
            self.bytes = self.bytes * kept + len as f64;
            self.ns = self.ns * kept + (now - mark).as_nanos() as f64;
        }
    }
}

#[test]
fn only_time_at_work_counts_and_an_old_rate_is_forgotten() {
    let (mut meter, start) = (Meter::default(), Instant::now());
    let at = |ms| start + Duration::from_millis(ms);
    for ms in [0, 100] {
        meter.start(4_000_000, at(ms));
        meter.end(2_000_000, true, at(ms + 1));
        meter.end(2_000_000, true, at(ms + 2));
    }
    assert_eq!([meter.rate(40.0, at(200)), meter.rate(1.5, at(200))], [2.0, 1.5]);
    assert_eq!(meter.rate(40.0, at(2000)), 40.0);
}
