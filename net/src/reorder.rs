//! The bytes that have come before their turn.

use std::{collections::BTreeMap, ops::Range};

use ferrolane_uct::HostSpan;

use crate::{segment::WINDOW, spans::scatter};

/// About what an entry takes beside its bytes.
const OVERHEAD: usize = 64;
/// Bytes that are sent again may be cut differently, and are then held twice.
const MOST_HELD: usize = 4 * WINDOW as usize;

/// The memory that one call fills with the stream's bytes.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub spans: &'a [HostSpan],
    /// The offset of the first byte of `spans`, and that past the last.
    pub start: u64,
    pub end: u64,
    /// Below this offset, bytes may land before those in front of them have.
    pub any_order_below: u64,
}

#[derive(Default)]
pub(crate) struct Reorder {
    /// Every byte below this offset has been delivered.
    pub next: u64,
    /// By their first and last offsets. Those with no bytes are in the caller's memory already.
    early: BTreeMap<(u64, u64), Vec<u8>>,
    held: usize,
}

impl Reorder {
    pub(crate) fn is_empty(&self) -> bool {
        self.early.is_empty()
    }

    pub(crate) fn is_overfull(&self) -> bool {
        self.held > MOST_HELD
    }

    /// Whether [`Self::deliver`] would get further.
    #[inline]
    pub(crate) fn has_next(&self) -> bool {
        self.early.first_key_value().is_some_and(|(&(start, _), _)| start <= self.next)
    }

    /// These bytes have landed in the caller's memory.
    #[inline]
    pub(crate) fn on_landed(&mut self, bytes: Range<u64>) {
        match bytes.start <= self.next {
            true => self.next = self.next.max(bytes.end),
            false => self.insert(bytes, Vec::new()),
        }
    }

    pub(crate) fn insert(&mut self, range: Range<u64>, bytes: Vec<u8>) {
        self.held += OVERHEAD + bytes.capacity();
        if let Some(twin) = self.early.insert((range.start, range.end), bytes) {
            self.held -= OVERHEAD + twin.capacity();
        }
    }

    /// Moves on over the bytes whose turn has come.
    ///
    /// # Safety
    /// The target's spans are writable.
    #[inline]
    pub(crate) unsafe fn deliver(&mut self, target: Target<'_>) {
        while let Some(entry) = self.early.first_entry().filter(|it| it.key().0 <= self.next) {
            let (start, end) = *entry.key();
            if end > self.next {
                let rest = entry.get().get((self.next - start) as usize..).unwrap_or_default();
                // SAFETY: the caller vouches for the spans.
                unsafe { scatter(rest, target.spans, (self.next - target.start) as usize) };
                self.next = end.min(target.end);
            }
            if end > self.next {
                return;
            }
            self.held -= OVERHEAD + entry.remove().capacity();
        }
    }
}
