//! Puts the segments of all lanes back in order.

use std::{mem::take, time::Duration};

use ferrolane_uct::{Error, ErrorKind, HostSpan, Result};

use super::{Stream, sending::STRIPE};
use crate::{
    Socket,
    lane::{LONG_SEGMENT, Lane},
    reorder::Target,
    segment::{ACKNOWLEDGE, MOVED, RESEND, WINDOW},
    spans::{span_of, total},
};

/// The peer is told of this many bytes even if no segment is going its way.
const ACKNOWLEDGE_AFTER: u64 = 256 << 10;
/// How long early bytes wait in their socket, from where they could be read with no further copy.
/// After that they are taken out, since the missing ones may lie behind them.
const TURN: Duration = Duration::from_micros(300);
/// One thread takes them out, which is far slower than several that read in place. So where there
/// are several, they wait for as long as the bytes in front of them keep coming, and then this long.
const TURN_WHEN_WIDE: Duration = Duration::from_millis(1);

impl<S: Socket> Stream<S> {
    /// Whether [`Self::pull`] has work that no event of a socket will announce.
    #[inline]
    pub fn has_input(&self) -> bool {
        self.reorder.has_next() || self.lanes.iter().any(|it| it.join.is_none() && it.has_input())
    }

    /// Whether bytes may be landing ahead of what [`Self::pull`] has reported.
    #[inline]
    pub fn is_striped(&self) -> bool {
        self.lanes.len() > 1 || !self.reorder.is_empty()
    }

    /// Fills the spans with the next bytes, as many as have arrived. The stream's end is an error.
    ///
    /// Among the first `any_order` bytes, some may land beyond those that it reports. They are not
    /// written again when their turn comes, so the caller must go on with the same memory.
    ///
    /// # Safety
    /// The spans are writable, with at least one byte in all.
    pub unsafe fn pull(&mut self, into: &[HostSpan], any_order: usize) -> Result<usize> {
        let start = self.reorder.next;
        let (end, any_order_below) = (start + total(into) as u64, start + any_order as u64);
        let target = Target { spans: into, start, end, any_order_below };
        let readable = match self.lanes.len() {
            0 | 1 => 1,
            _ => S::readable(self.lanes.iter().map(|lane| &lane.wire.socket)),
        };
        for (at, lane) in self.lanes.iter_mut().enumerate() {
            lane.is_drained = readable >> at & 1 == 0;
        }
        // SAFETY: the caller vouches for the spans.
        unsafe {
            self.reorder.deliver(target);
            while self.reorder.next < end && self.read_lanes(target) {}
            if self.reorder.next > start && self.is_wide() {
                self.lanes.iter_mut().for_each(|lane| lane.waiting_since = None);
            }
            if self.reorder.next < end && self.take_early_bytes() {
                self.reorder.deliver(target);
            }
        }
        let got = self.reorder.next - start;
        if any_order as u64 >= LONG_SEGMENT || (got > 0 && self.bulk.is_some() && any_order > 0) {
            self.count_bulk(got);
        }
        if self.reorder.next >= any_order_below.max(self.told + ACKNOWLEDGE_AFTER) {
            self.due.get_or_insert(0);
        }
        self.collect();
        match &self.failure {
            Some(failure) if got == 0 => Err(failure.clone()),
            _ => Ok(got as usize),
        }
    }

    /// Like [`Self::pull`], for a slice that is not empty.
    pub fn read(&mut self, into: &mut [u8]) -> Result<usize> {
        assert!(!into.is_empty());
        // SAFETY: the span is a borrowed slice.
        unsafe { self.pull(&[span_of(into)], 0) }
    }

    /// Tells the peer at once what has been read, since it may be waiting to reuse its memory.
    pub fn acknowledge(&mut self) {
        if self.told < self.reorder.next {
            self.due.get_or_insert(0);
            self.flush();
        }
    }

    /// Lets each lane read what it has for the target. Says whether another round may get further.
    ///
    /// # Safety
    /// The target's spans are writable.
    #[inline]
    unsafe fn read_lanes(&mut self, target: Target<'_>) -> bool {
        let before = self.reorder.next;
        let is_long = target.any_order_below >= before + 2 * STRIPE && self.is_wide();
        let (pool, lanes) = (self.spread.as_ref().filter(|_| is_long), &mut self.lanes);
        if let Some(spread) = pool {
            let is_in_turn = |lane: &Lane<S>| {
                lane.incoming.is_empty() || lane.incoming.start <= target.any_order_below
            };
            let due = lanes.iter_mut().filter(|lane| lane.may_receive() && is_in_turn(lane));
            spread.pool.for_each(due, |lane| {
                let counted = lane.arrivals.bytes;
                // SAFETY: the caller vouches for the spans. Two lanes write the same bytes only if the
                // peer has sent them twice, and neither makes a reference to them.
                unsafe { lane.receive(target, before) };
                (lane.arrivals.bytes - counted) as usize
            });
        }
        for lane in lanes.iter_mut() {
            if pool.is_none() && lane.may_receive() {
                // SAFETY: the caller vouches for the spans.
                unsafe { lane.receive(target, self.reorder.next) };
            }
            lane.arrivals.landed.drain(..).for_each(|bytes| self.reorder.on_landed(bytes));
        }
        // SAFETY: the caller vouches for the spans.
        unsafe { self.reorder.deliver(target) };
        self.reorder.next > before && self.lanes.iter().any(Lane::may_receive)
    }

    /// Reads the bytes that have waited too long for their turn. Says whether there were any.
    #[inline]
    fn take_early_bytes(&mut self) -> bool {
        let (next, mut any) = (self.reorder.next, false);
        let patience = match self.spread {
            Some(_) if self.is_wide() => TURN_WHEN_WIDE,
            Some(_) => TURN,
            None => Duration::ZERO,
        };
        for lane in &mut self.lanes {
            if lane.incoming.is_empty() || lane.incoming.start <= next || !lane.may_receive() {
                continue;
            }
            let now = S::now();
            if now - *lane.waiting_since.get_or_insert(now) < patience {
                continue;
            }
            while lane.has_segment(next) && !self.reorder.is_overfull() {
                let start = lane.incoming.start;
                let mut bytes = lane.read_away(lane.incoming.end - start);
                if bytes.is_empty() {
                    break;
                }
                bytes.shrink_to_fit();
                self.reorder.insert(start..lane.incoming.start, bytes);
                any = true;
            }
        }
        any
    }

    /// Acts on what the lanes have read beside the stream's bytes.
    #[inline]
    fn collect(&mut self) {
        let (mut acknowledged, mut flags, mut moved_to, mut any_fault) = (0, 0, None, false);
        for (at, lane) in self.lanes.iter_mut().enumerate() {
            let its_flags = take(&mut lane.arrivals.flags);
            self.links[lane.link].count.received += take(&mut lane.arrivals.bytes);
            (acknowledged, flags) =
                (lane.arrivals.acknowledged.max(acknowledged), flags | its_flags);
            moved_to = moved_to.or((its_flags & MOVED != 0 && lane.is_usable()).then_some(at));
            any_fault |= lane.fault.is_some();
        }
        if acknowledged > self.highest || self.reorder.is_overfull() {
            return self.fail(Error::new(ErrorKind::Protocol, "it sent a malformed segment"));
        }
        let mut may_write = self.due.is_some();
        if acknowledged > self.log.acknowledged {
            may_write |= self.assigned >= self.log.acknowledged + WINDOW;
            self.log.acknowledge(acknowledged);
            self.assigned = self.assigned.max(acknowledged);
        }
        if flags != 0 || any_fault {
            moved_to.into_iter().for_each(|at| self.lanes.swap(0, at));
            if flags & (ACKNOWLEDGE | RESEND) != 0 {
                self.due.get_or_insert(0);
            }
            if flags & RESEND != 0 {
                self.must_resend = true;
                self.test_other_lanes();
            }
            self.repair();
        } else if may_write {
            self.flush();
        }
    }
}
