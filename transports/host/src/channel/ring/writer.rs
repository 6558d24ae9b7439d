//! The side of a ring that sends.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ferrolane_uct::{HostSpan, Result};

use super::{
    INLINE, PAYLOAD_BITS, Port, Position, Ring, SHORT, SLOTS, Turns, Watch, corrupt, laps_with,
};
use crate::prefetch;

/// How many slots past the next one the writer prefetches. The reader may be polling the next.
const LOOK_AHEAD: u32 = 3;
/// The reader overtakes the hints for a longer message.
const HINTED_BYTES: usize = 5 << 10;

#[derive(Default)]
pub(crate) struct Writer {
    pub(super) next: Position,
    /// The reader's report, as last seen.
    pub(super) freed: Position,
    /// The first few sends since a message came from the peer.
    unanswered: u32,
}

impl Writer {
    /// Appends a short message, if there is known to be room and neither side sleeps. Otherwise it
    /// does nothing and returns `false`, and the caller uses [`Self::send`].
    #[inline(always)]
    pub(crate) fn send_short(&mut self, ring: &Ring, watch: &Watch, header: &[u8]) -> bool {
        let number = self.next.slots;
        if !SHORT.contains(&header.len())
            || self.next.since(self.freed).slots >= SLOTS as u32
            || watch.armed.load(Relaxed)
            || ring.reader_sleeps.is_seen()
        {
            return false;
        }
        let slot = ring.slot(number);
        // SAFETY: a short header fits into a slot.
        unsafe { slot.inline.write(0, header.as_ptr(), header.len()) };
        slot.stamp.store(laps_with(number) << 32 | (header.len() << PAYLOAD_BITS) as u64, Release);
        self.next.slots = number.wrapping_add(1);
        watch.owes_check.store(true, Relaxed);
        self.look_ahead(ring, watch);
        true
    }

    /// Appends a message, or returns `false` for lack of room.
    ///
    /// # Safety
    /// The header and the payload are within their limits, and the payload is readable.
    #[inline]
    pub(crate) unsafe fn send(
        &mut self,
        port: Port<'_, impl Fn()>,
        header: &[u8],
        payload: &[HostSpan],
    ) -> Result<bool> {
        let Port { ring, watch, bell } = port;
        let payload_len: usize = payload.iter().map(|span| span.len).sum();
        let len = header.len() + payload_len;
        let end = self.next.after(len);
        if !end.since(self.freed).fits() && !self.find_room(ring, watch, end)? {
            return Ok(false);
        }

        let slot = ring.slot(self.next.slots);
        let mut at = 0;
        let mut append = |from: *const u8, part: usize| {
            // SAFETY: the parts are readable and add up to `len`, which fits where it goes.
            unsafe {
                if len <= INLINE {
                    slot.inline.write(at, from, part);
                } else {
                    ring.write_bulk(self.next.bulk as usize + at, from, part);
                }
            }
            at += part;
        };
        append(header.as_ptr(), header.len());
        for span in payload.iter().filter(|span| span.len > 0) {
            append(span.address as *const u8, span.len);
        }
        let lengths = (header.len() << PAYLOAD_BITS | payload_len) as u64;
        slot.stamp.store(laps_with(self.next.slots) << 32 | lengths, Release);
        let start = std::mem::replace(&mut self.next, end);
        let is_polled = !watch.armed.load(Relaxed);
        watch.owes_check.store(is_polled, Relaxed);
        if if is_polled { ring.reader_sleeps.take_if_seen() } else { ring.reader_sleeps.take() } {
            bell();
        }
        self.look_ahead(ring, watch);
        if len > INLINE && self.unanswered == 0 {
            self.hand_over_bulk(ring, start, len.min(HINTED_BYTES));
        }
        Ok(true)
    }

    /// While it waits for the answer, the writer has time to speed both the reader's loads and its
    /// own next stores. A stream would only be slowed by this.
    #[inline(never)]
    fn hand_over_bulk(&self, ring: &Ring, start: Position, len: usize) {
        ring.bulk_lines(start.bulk, len).for_each(prefetch::for_others);
        if self.next.after(len).since(self.freed).fits() {
            ring.bulk_lines(self.next.bulk, len).for_each(prefetch::for_write);
        }
    }

    /// Stores wait until the slot's line is ours, so a stream claims lines early. A
    /// ping-pong does not: the reader would miss on the next slot just before it answers.
    #[inline(always)]
    fn look_ahead(&mut self, ring: &Ring, watch: &Watch) {
        let Turns { has_heard, next_slot } = &*watch.turns;
        if has_heard.load(Relaxed) {
            has_heard.store(false, Relaxed);
            next_slot.store(std::ptr::from_ref(ring.slot(self.next.slots)).addr(), Relaxed);
            self.unanswered = 0;
        } else if self.unanswered < LOOK_AHEAD - 1 {
            next_slot.store(0, Relaxed);
            self.unanswered += 1;
        } else if self.next.since(self.freed).slots + LOOK_AHEAD < SLOTS as u32 {
            let slot = ring.slot(self.next.slots.wrapping_add(LOOK_AHEAD));
            prefetch::for_write(std::ptr::from_ref(slot).cast());
        }
    }

    #[cold]
    fn find_room(&mut self, ring: &Ring, watch: &Watch, end: Position) -> Result<bool> {
        if self.refresh(ring, end)? {
            return Ok(true);
        }
        // Another thread may be asleep on the iface already, and will not arm it again.
        if watch.armed.load(Relaxed) {
            ring.writer_sleeps.raise();
            if self.refresh(ring, end)? {
                return Ok(true);
            }
        }
        watch.blocked.store(true, Relaxed);
        watch.blocked_at.store(self.freed.pack(), Relaxed);
        Ok(false)
    }

    /// Loads the reader's report, and returns whether there is room up to `end`.
    fn refresh(&mut self, ring: &Ring, end: Position) -> Result<bool> {
        let freed = Position::unpack(ring.freed.load(Acquire));
        if !self.next.since(freed).fits() {
            return Err(corrupt("its read position is impossible"));
        }
        self.freed = freed;
        Ok(end.since(freed).fits())
    }
}
