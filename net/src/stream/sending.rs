//! Cuts the stream into segments, and gives each to a lane.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use ferrolane_uct::HostSpan;
use smallvec::SmallVec;

use super::{Bulk, Stream, upkeep::IDLE};
use crate::{
    Socket,
    lane::{LONG_SEGMENT, Lane},
    link::SATURATED,
    segment::WINDOW,
    spans::source_of,
};

/// About the size of the segments that are spread over several lanes.
pub(super) const STRIPE: u64 = 128 << 10;
/// The most for a stripe that a thread of its own writes.
const LONGEST_STRIPE: u64 = 1 << 20;
/// The most for one segment on a lane that is alone.
const LONGEST_SEGMENT: u64 = 2 << 20;
/// The shortest time between two measurements of the links.
const MEASURE_AFTER: Duration = Duration::from_millis(1);
/// Long transfers count as fast if they move this many bytes in this time.
const FAST: (u64, Duration) = (16 << 20, Duration::from_millis(20));
/// The bytes of long transfers after which further links are worth a dial.
pub(super) const HEAVY: u64 = 2 << 20;

/// Bytes that are being spread over the lanes, in stripes of one length.
#[derive(Default)]
pub(super) struct Stripes {
    bytes: Range<u64>,
    len: u64,
}

impl<S: Socket> Stream<S> {
    /// Appends a copy of these bytes. They leave at the next [`Self::flush`].
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) {
        // SAFETY: the span is a borrowed slice.
        unsafe { self.log.copy(source_of(bytes)) }
    }

    /// Like [`Self::write`], for memory that others may be writing.
    ///
    /// # Safety
    /// The span is readable.
    #[inline]
    pub unsafe fn copy(&mut self, span: HostSpan) {
        // SAFETY: the caller vouches for the span.
        unsafe { self.log.copy(span) }
    }

    /// Appends bytes that are sent from where they lie, and returns the offset past them.
    ///
    /// # Safety
    /// The spans stay readable until [`Self::released`] has reached that offset, or the stream has
    /// failed or is dropped. A write lies between any two calls.
    pub unsafe fn lend(&mut self, spans: &[HostSpan]) -> u64 {
        // SAFETY: the caller vouches for the spans.
        spans.iter().filter(|span| span.len > 0).for_each(|&span| unsafe { self.log.lend(span) });
        self.log.end
    }

    /// No lent memory below this offset is read again.
    #[inline]
    pub fn released(&self) -> u64 {
        self.log.released
    }

    /// Whether there are bytes that no lane has been given.
    #[inline]
    pub fn has_unassigned(&self) -> bool {
        self.assigned < self.log.end
    }

    /// Whether the sockets have taken every byte.
    pub fn is_flushed(&self) -> bool {
        let is_done = |lane: &Lane<S>| !lane.is_usable() || !lane.has_output();
        !self.has_unassigned() && self.lanes.iter().all(is_done)
    }

    /// How many bytes the peer has not acknowledged.
    pub fn unacknowledged(&self) -> u64 {
        self.log.end - self.log.acknowledged
    }

    /// Whether every byte would still reach the peer if this process ended now.
    pub fn has_delivered(&self) -> bool {
        let has_delivered = |lane: &Lane<S>| {
            lane.carried <= self.log.acknowledged
                || (lane.is_confirmed
                    && !lane.has_output()
                    && lane.wire.socket.health().is_some_and(|it| it.backlog == 0))
        };
        // Bytes that were sent again may lie behind others, where a last read does not find them.
        let is_in_order = !self.must_resend && self.resent <= self.log.acknowledged;
        self.unacknowledged() == 0
            || (is_in_order
                && self.failure.is_none()
                && !self.has_unassigned()
                && self.lanes.iter().all(has_delivered))
    }

    /// Gives back the memory that a burst took.
    pub fn shrink(&mut self) {
        self.log.shrink();
    }

    /// Writes as much as the lanes take, and says whether that was anything.
    pub fn flush(&mut self) -> bool {
        let written = |this: &Self| this.lanes.iter().map(|lane| lane.wire.written).sum::<u64>();
        let mut has_moved = false;
        loop {
            let (before, assigned) = (written(self), self.assigned);
            self.assign();
            let is_long = self.lanes.len() > 1
                && self.lanes.iter().map(Lane::queued).sum::<u64>() >= 2 * STRIPE;
            let is_due = |lane: &Lane<S>| lane.join.is_none() && lane.has_output();
            let (pool, log) =
                (self.spread.as_ref().filter(|_| is_long && self.is_wide()), &self.log);
            let due = self.lanes.iter_mut().filter(|lane| is_due(lane));
            match pool {
                Some(spread) => spread.pool.for_each(due, |lane| lane.write(log)),
                None => due.for_each(|lane| _ = lane.write(log)),
            }
            let has_written = written(self) != before;
            has_moved |= has_written;
            if !self.has_unassigned() || !(has_written || self.assigned != assigned) {
                let queued = self.lanes.iter().filter_map(Lane::first_queued);
                self.written = self.written.max(queued.fold(self.assigned, u64::min));
                return has_moved;
            }
        }
    }

    /// Whether long transfers are worth several sockets and threads.
    #[inline]
    pub(super) fn is_wide(&self) -> bool {
        let is_forced = self.spread.as_ref().is_some_and(|it| it.sockets.is_some());
        self.bulk.is_some_and(|bulk| bulk.is_fast || is_forced)
    }

    #[inline]
    fn assign(&mut self) {
        let left = self.log.end.min(self.log.acknowledged + WINDOW).saturating_sub(self.assigned);
        let Some(primary) = self.lanes.first().filter(|lane| lane.is_usable()) else { return };
        if self.lanes.len() > 1 && self.spread.is_some() && left >= LONG_SEGMENT {
            self.stripe(self.assigned + left);
        } else if left > 0 && !primary.has_output() {
            self.give(0, left.min(LONGEST_SEGMENT));
        }
        if self.due.is_some() {
            self.give(0, 0);
        }
    }

    /// Spreads the bytes below this offset, as far as the lanes have room.
    #[inline(never)]
    fn stripe(&mut self, end: u64) {
        let now = S::now();
        self.measure_links(now);
        while end - self.assigned >= LONG_SEGMENT || self.stripes.bytes.contains(&self.assigned) {
            if !self.stripes.bytes.contains(&self.assigned) {
                self.stripes = self.plan_stripes(end);
            }
            let len = self.stripes.len.min(self.stripes.bytes.end - self.assigned);
            let Some(lane) = self.pick_lane(len, now) else { return };
            self.give(lane, len);
        }
    }

    /// The peer's threads fill one payload at a time, which takes as long as the lane with the most
    /// of it. So each lane gets an equal share of each payload.
    fn plan_stripes(&self, mut end: u64) -> Stripes {
        let width = self.lanes.iter().filter(|lane| lane.is_usable()).count() as u64;
        let (start, least) = (self.assigned, width * LONG_SEGMENT);
        let count = if self.is_wide() && end - start >= least {
            end = end.min(self.log.end_of_payload(start + least));
            width * (end - start).div_ceil(width * LONGEST_STRIPE)
        } else {
            (end - start + STRIPE / 2) / STRIPE
        };
        Stripes { bytes: start..end, len: (end - start).div_ceil(count) }
    }

    /// Queues the next bytes on a lane.
    #[inline]
    fn give(&mut self, at: usize, len: u64) {
        let flags = self.due.take_if(|_| at == 0).unwrap_or(0);
        let bytes = if len == 0 { 0..0 } else { self.assigned..self.assigned + len };
        let lane = &mut self.lanes[at];
        lane.queue(bytes, flags, self.reorder.next);
        self.links[lane.link].give(len);
        self.told = if at == 0 { self.reorder.next } else { self.told };
        self.assigned += len;
        self.highest = self.highest.max(self.assigned);
        if len >= LONG_SEGMENT {
            self.count_bulk(len);
        }
    }

    /// The lane whose turn it is on the link that would deliver a stripe first, unless it is full.
    fn pick_lane(&self, len: u64, now: Instant) -> Option<usize> {
        let time = |at: usize| match &self.links[at] {
            link if link.needs_probe(now) => 0.0,
            link => link.time_for(link.backlog + len),
        };
        let usable = self.lanes.iter().enumerate().filter(|(_, lane)| lane.is_usable());
        let links = usable.clone().map(|(_, lane)| lane.link);
        let link = links.min_by(|&a, &b| time(a).total_cmp(&time(b)))?;
        let on_link = usable.filter(|(_, lane)| lane.link == link);
        let (at, lane) = on_link.min_by_key(|(_, lane)| lane.carried)?;
        (lane.queued() < len.max(STRIPE) * 3 / 2).then_some(at)
    }

    fn has_several_links(&self) -> bool {
        self.lanes.iter().any(|lane| lane.link != self.lanes[0].link && lane.is_usable())
    }

    /// Whether the rates of its links can be measured now, if it is polled every few milliseconds.
    #[inline]
    pub fn is_measuring(&self) -> bool {
        self.bulk.is_some()
            && self.has_several_links()
            && self
                .lanes
                .iter()
                .any(|it| it.is_usable() && self.links[it.link].backlog >= SATURATED)
            && self
                .ticked
                .is_none_or(|(_, assigned)| assigned != self.assigned || self.is_draining())
    }

    /// Whether the peer has acknowledged anything since the last tick. A stopped peer has not.
    fn is_draining(&self) -> bool {
        self.ticked.is_some_and(|(acknowledged, _)| acknowledged != self.log.acknowledged)
    }

    pub(super) fn measure_links(&mut self, now: Instant) {
        let (interval, slowest) =
            (now - self.measured_at, self.links.iter().map(|it| it.round_trip).max());
        if !self.has_several_links()
            || interval < MEASURE_AFTER.max(2 * slowest.unwrap_or_default())
        {
            return;
        }
        self.measured_at = now;
        let mut backlogs = SmallVec::<[_; 8]>::from_elem(None, self.links.len());
        for lane in self.lanes.iter().filter(|lane| lane.is_usable()) {
            let health = lane.wire.socket.health().unwrap_or_default();
            let (backlog, is_shut) = backlogs[lane.link].get_or_insert((0, false));
            *backlog += health.backlog as u64 + lane.queued();
            *is_shut |= health.is_window_shut;
        }
        for (link, backlog) in self.links.iter_mut().zip(backlogs) {
            backlog.into_iter().for_each(|backlog| link.measure(backlog, interval, now));
        }
    }

    /// Counts the bytes of a long transfer in either direction, and dials the lanes that they deserve.
    pub(super) fn count_bulk(&mut self, bytes: u64) {
        if self.spread.is_none() {
            return;
        }
        let now = S::now();
        let before = self.bulk.filter(|it| now - it.latest < IDLE).unwrap_or(Bulk {
            bytes: 0,
            latest: now,
            since: (now, 0),
            is_fast: false,
        });
        let mut bulk = Bulk { bytes: before.bytes + bytes, latest: now, ..before };
        if now - bulk.since.0 > FAST.1 {
            bulk.since = (now, before.bytes);
        }
        bulk.is_fast |= bulk.bytes - bulk.since.1 >= FAST.0;
        self.bulk = Some(bulk);
        if (bulk.bytes >= HEAVY, bulk.is_fast) != (before.bytes >= HEAVY, before.is_fast) {
            self.dial_missing(now);
        }
    }
}
