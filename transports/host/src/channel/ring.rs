//! A ring of messages with one writer and one reader, and the rules for waking either.
//!
//! Each message takes a slot. The reader polls the slot's stamp, which the writer stores last, so
//! a short message costs one cache line transfer. A message too long for its slot lies in the
//! bulk area, where both sides work out its place from the lengths alone. No payload ever covers
//! a stamp, so nothing needs clearing between laps.
//!
//! The reader reports its position only now and then, and the writer looks at it only when the
//! ring seems full.
//!
//! A side that wants to sleep raises its flag and then looks for work; the other side publishes
//! work and then looks at the flag. With a full fence between the two steps on each side, at
//! least one of them sees the other. The writer's fence waits for the slot's cache line, so a writer
//! that is being polled only glances at the flag, and makes the real check at the next poll.
//!
//! Short messages have a path of their own on each side, which handles only the usual case. It calls
//! no function, so it saves no registers. That matters in a stream of messages: the CPU queues every
//! store behind the one that waits for a slot's cache line, and stalls when that queue is full.
//!
//! The peer may write anything anywhere. Each word is loaded once and checked before it is used.

// The `loom` tests include this file by its path, so its modules need theirs.
#[path = "ring/reader.rs"]
mod reader;
#[cfg(all(test, not(loom)))]
#[path = "ring/tests.rs"]
mod tests;
#[path = "ring/writer.rs"]
mod writer;

use std::sync::{
    Arc,
    atomic::{
        self, AtomicBool,
        Ordering::{Relaxed, SeqCst},
    },
};

use ferrolane_uct::{Error, ErrorKind};
pub(crate) use reader::{Next, Reader};
pub(crate) use writer::Writer;

use super::cells::{
    ALIGN, AtomicU64, BULK, Bytes, INLINE, MAX_HEADER, MAX_PAYLOAD, SHORT, SLOTS, fence,
};
use crate::prefetch;

/// The reader reports its position when it has freed this many slots, or this many bulk bytes.
const REPORT_SLOTS: u32 = SLOTS as u32 / 4;
const REPORT_BULK: u32 = BULK as u32 / 8;

const PAYLOAD_BITS: u32 = 17;

const _: () = {
    assert!(SLOTS.is_power_of_two() && BULK.is_power_of_two(), "positions wrap at 2^32");
    assert!(MAX_PAYLOAD < 1 << PAYLOAD_BITS && MAX_HEADER < 1 << (32 - PAYLOAD_BITS));
    assert!(*SHORT.start() > 0 && *SHORT.end() <= INLINE && *SHORT.end() <= MAX_HEADER);
    // A reader that has read everything leaves room for any message, reported or not.
    assert!(MAX_HEADER + MAX_PAYLOAD + REPORT_BULK as usize <= BULK);
};

/// The shared state. All zeros is an empty ring, and any other content is safe to use.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Ring {
    /// The reader's last reported [`Position`]. The flags' alignment gives it a line of its own.
    freed: AtomicU64,
    reader_sleeps: Flag,
    writer_sleeps: Flag,
    slots: Slots,
    bulk: Bytes<BULK>,
}

#[repr(transparent)]
struct Slots([Slot; SLOTS]);

impl Default for Slots {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Slot::default()))
    }
}

#[derive(Default)]
#[repr(C)]
struct Slot {
    /// From the top: the laps that have written it (32 bits), the header's length, the payload's.
    stamp: AtomicU64,
    inline: Bytes<INLINE>,
}

/// Raised by a side that wants its doorbell rung.
#[derive(Default)]
#[repr(C, align(128))]
struct Flag(AtomicU64);

impl Flag {
    /// The caller must look for work after this.
    fn raise(&self) {
        // Swaps, as `loom` does not order a plain store against the other side's swap.
        self.0.swap(1, Relaxed);
        fence(SeqCst);
    }

    fn lower(&self) {
        self.0.swap(0, Relaxed);
    }

    /// Whether to ring, after publishing work. One sleep is rung for once.
    #[inline]
    fn take(&self) -> bool {
        fence(SeqCst);
        self.take_if_seen()
    }

    /// It may miss a flag that is being raised just now.
    #[inline]
    fn is_seen(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    #[inline]
    fn take_if_seen(&self) -> bool {
        self.is_seen() && self.0.swap(0, Relaxed) != 0
    }
}

/// The slots and bulk bytes used so far, both wrapping.
#[derive(Clone, Copy, Default)]
struct Position {
    slots: u32,
    bulk: u32,
}

impl Position {
    #[inline]
    fn pack(self) -> u64 {
        u64::from(self.slots) << 32 | u64::from(self.bulk)
    }

    #[inline]
    fn unpack(word: u64) -> Self {
        Self { slots: (word >> 32) as u32, bulk: word as u32 }
    }

    /// The position after a message of `len` bytes in all.
    #[inline]
    fn after(self, len: usize) -> Self {
        let bulk = if len <= INLINE { 0 } else { len.next_multiple_of(ALIGN) };
        Self { slots: self.slots.wrapping_add(1), bulk: self.bulk.wrapping_add(bulk as u32) }
    }

    #[inline]
    fn since(self, earlier: Self) -> Self {
        let slots = self.slots.wrapping_sub(earlier.slots);
        Self { slots, bulk: self.bulk.wrapping_sub(earlier.bulk) }
    }

    #[inline]
    fn fits(self) -> bool {
        self.slots <= SLOTS as u32 && self.bulk <= BULK as u32
    }
}

/// How often the slot of message `number` was written before that message.
#[inline]
fn laps_before(number: u32) -> u64 {
    u64::from(number / SLOTS as u32)
}

/// The count in the stamp of message `number`.
#[inline]
fn laps_with(number: u32) -> u64 {
    laps_before(number.wrapping_add(SLOTS as u32))
}

#[cold]
fn corrupt(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer corrupted the shared ring: {what}"))
}

impl Ring {
    #[inline]
    fn slot(&self, number: u32) -> &Slot {
        &self.slots.0[number as usize % SLOTS]
    }

    /// The cache lines of `len` bulk bytes from `at` on.
    #[inline]
    fn bulk_lines(&self, at: u32, len: usize) -> impl Iterator<Item = *const u8> {
        let start = std::ptr::from_ref(&self.bulk).cast::<u8>();
        (0..len).step_by(ALIGN).map(move |line| start.wrapping_add((at as usize + line) % BULK))
    }

    /// # Safety
    /// `len` is at most [`BULK`], and `from` is readable for that many bytes.
    unsafe fn write_bulk(&self, at: usize, from: *const u8, len: usize) {
        let first = len.min(BULK - at % BULK);
        // SAFETY: the first part stops at the area's end, and the second fits from its start.
        unsafe {
            self.bulk.write(at % BULK, from, first);
            if first < len {
                self.bulk.write(0, from.add(first), len - first);
            }
        }
    }

    /// # Safety
    /// `len` is at most [`BULK`], and `into` is writable for that many bytes.
    unsafe fn read_bulk(&self, at: usize, into: *mut u8, len: usize) {
        let first = len.min(BULK - at % BULK);
        // SAFETY: as in `write_bulk`.
        unsafe {
            self.bulk.read(at % BULK, into, first);
            if first < len {
                self.bulk.read(0, into.add(first), len - first);
            }
        }
    }
}

/// What the poller of a connection knows of its reader and writer. It is private to one process,
/// and the worker's lock orders all accesses.
#[derive(Default)]
pub(crate) struct Watch {
    /// The number of the first message that is not wholly read.
    unread: atomic::AtomicU32,
    /// Whether the writer found its ring full, and the reader's report at that time.
    blocked: AtomicBool,
    blocked_at: atomic::AtomicU64,
    armed: AtomicBool,
    /// Whether the writer has sent without making sure that the reader is awake.
    owes_check: AtomicBool,
    turns: Arc<Turns>,
}

/// Tells a ping-pong from a stream. The connections with one peer share it, since two workers that
/// have each connected to the other send on one connection and receive on another.
#[derive(Default)]
pub(crate) struct Turns {
    /// Whether a message has come since the last send.
    has_heard: AtomicBool,
    /// If the last send was an answer, the address of the slot after it, and otherwise 0.
    next_slot: atomic::AtomicUsize,
}

impl Watch {
    pub(crate) fn sharing(turns: Arc<Turns>) -> Self {
        Self { turns, ..Self::default() }
    }

    /// A message has come. If it answers our last one, we will likely answer it too, and fetching
    /// the slot for that can overlap with whatever our user does in between.
    #[inline]
    pub(crate) fn expect_to_send(&self) {
        let Turns { has_heard, next_slot } = &*self.turns;
        if !has_heard.load(Relaxed) {
            has_heard.store(true, Relaxed);
            if let slot @ 1.. = next_slot.load(Relaxed) {
                prefetch::for_write(std::ptr::without_provenance(slot));
            }
        }
    }

    /// Whether to ring for the messages sent so far. Each poll and each arming must ask this.
    #[inline]
    pub(crate) fn must_ring(&self, outgoing: &Ring) -> bool {
        if !self.owes_check.load(Relaxed) {
            return false;
        }
        self.owes_check.store(false, Relaxed);
        outgoing.reader_sleeps.take()
    }

    /// Whether the reader has a message, or an error, to get.
    #[inline]
    pub(crate) fn readable(&self, incoming: &Ring) -> bool {
        let number = self.unread.load(Relaxed);
        incoming.slot(number).stamp.load(Relaxed) >> 32 != laps_before(number)
    }

    /// Asks the peer to ring for messages, and for room if the writer lacks it. Returns whether
    /// there is such work already.
    pub(crate) fn arm(&self, incoming: &Ring, outgoing: &Ring) -> bool {
        self.armed.store(true, Relaxed);
        incoming.reader_sleeps.raise();
        if self.blocked.load(Relaxed) {
            outgoing.writer_sleeps.raise();
            if outgoing.freed.load(Relaxed) != self.blocked_at.load(Relaxed) {
                // New room is announced once: the writer may have nothing left to send.
                self.blocked.store(false, Relaxed);
                return true;
            }
        }
        self.readable(incoming)
    }

    pub(crate) fn disarm(&self, incoming: &Ring, outgoing: &Ring) {
        self.armed.store(false, Relaxed);
        incoming.reader_sleeps.lower();
        if self.blocked.load(Relaxed) {
            outgoing.writer_sleeps.lower();
        }
    }
}

/// One side's view of one ring.
#[derive(Clone, Copy)]
pub(crate) struct Port<'a, Bell> {
    pub(crate) ring: &'a Ring,
    pub(crate) watch: &'a Watch,
    /// Wakes the other side.
    pub(crate) bell: Bell,
}
