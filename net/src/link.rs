//! One link of a stream: how fast it is, and when it may be dialled again.

use std::time::{Duration, Instant};

use ferrolane_uct::{LinkCount, NetworkLink};

/// A link that leaves this much of a backlog after a whole interval is the bottleneck. Less may
/// only be waiting for a delayed acknowledgement.
pub(crate) const SATURATED: u64 = 32 << 10;
/// How long a measurement counts, in seconds.
const MEMORY: f64 = 0.05;
/// What a link's rate is multiplied by for each interval in which it keeps up.
const GROWTH: f64 = 1.5;
/// In bytes a second. Links that are never the bottleneck all get there, and so count as equal.
const HIGHEST_RATE: f64 = 25e9;
/// A link that is too slow to be given work is tried again after this long.
const PROBE_AFTER: Duration = Duration::from_secs(1);

const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
/// The longest pauses between dials of a link that has worked, and of one that never has.
const LONGEST_PAUSES: [Duration; 2] = [Duration::from_millis(800), Duration::from_secs(60)];

pub(crate) struct Link {
    pub count: LinkCount,
    pub is_down: bool,
    pub has_worked: bool,
    pub round_trip: Duration,
    /// The bytes that it has been given and has not delivered.
    pub backlog: u64,
    /// The backlog at the last measurement, and the bytes that it had been given by then.
    measured: (u64, u64),
    /// At that measurement the peer had no room for more.
    was_shut: bool,
    /// The bytes that it has delivered as the bottleneck, and the seconds that this took.
    busy: (f64, f64),
    /// What its rate is multiplied by, since it has kept up.
    boost: f64,
    saturated_at: Option<Instant>,
    /// The dials since the last that worked, and the time of the latest.
    dials: Option<(u32, Instant)>,
    turn: usize,
}

impl Link {
    pub(crate) fn new(link: NetworkLink) -> Self {
        Self {
            count: LinkCount::new(link),
            is_down: false,
            has_worked: false,
            round_trip: Duration::ZERO,
            backlog: 0,
            measured: (0, 0),
            was_shut: false,
            busy: (1e5, 1e-3),
            boost: 1.0,
            saturated_at: None,
            dials: None,
            turn: 0,
        }
    }

    fn rate(&self) -> f64 {
        (self.boost * self.busy.0.max(1.0) / self.busy.1).min(HIGHEST_RATE)
    }

    /// The seconds that it would take for this many bytes, if it had no others.
    pub(crate) fn time_for(&self, bytes: u64) -> f64 {
        self.round_trip.as_secs_f64() / 2.0 + bytes as f64 / self.rate()
    }

    /// Whether it should be given some bytes whatever its rate, to find out if that has risen.
    pub(crate) fn needs_probe(&self, now: Instant) -> bool {
        self.backlog == 0 && self.saturated_at.is_none_or(|at| now - at >= PROBE_AFTER)
    }

    #[inline]
    pub(crate) fn give(&mut self, bytes: u64) {
        (self.backlog, self.count.sent) = (self.backlog + bytes, self.count.sent + bytes);
    }

    /// Takes the true backlog, after an interval of at least a round trip. While the peer
    /// has no room, the backlog says nothing of the link.
    pub(crate) fn measure(
        &mut self,
        (backlog, is_shut): (u64, bool),
        interval: Duration,
        now: Instant,
    ) {
        let (before, given) = (self.measured.0, self.count.sent - self.measured.1);
        let (delivered, seconds) =
            ((before + given).saturating_sub(backlog), interval.as_secs_f64());
        let is_held_up = std::mem::replace(&mut self.was_shut, is_shut) || is_shut;
        if before >= delivered + SATURATED && !is_held_up {
            let kept = (-seconds / MEMORY).exp();
            self.busy = (self.busy.0 * kept + delivered as f64, self.busy.1 * kept + seconds);
            (self.boost, self.saturated_at) = (1.0, Some(now));
        } else if !is_held_up && delivered >= 2 * SATURATED && backlog < SATURATED.max(delivered) {
            self.boost *= if self.rate() < HIGHEST_RATE { GROWTH } else { 1.0 };
        }
        (self.backlog, self.measured) = (backlog, (backlog, self.count.sent));
    }

    /// Counts a dial if one is due, and returns its turn.
    pub(crate) fn dial(&mut self, is_urgent: bool, now: Instant) -> Option<usize> {
        let mut failures = 0;
        if let Some((dials, at)) = self.dials {
            let longest = LONGEST_PAUSES[usize::from(!self.has_worked)];
            let pause = (SHORTEST_PAUSE * (1 << (dials - 1).min(16))).min(longest);
            if now - at < if is_urgent { SHORTEST_PAUSE } else { pause } {
                return None;
            }
            (failures, self.turn) = (dials, self.turn + 1);
        }
        self.dials = Some((failures.saturating_add(1), now));
        Some(self.turn)
    }

    pub(crate) fn on_joined(&mut self) {
        (self.has_worked, self.dials) = (true, None);
    }
}
