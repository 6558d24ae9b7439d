//! The bytes of the stream that the peer has not acknowledged.

use std::{collections::VecDeque, ops::Range};

use ferrolane_uct::HostSpan;

use crate::spans::{MAX_SPANS, source_of};

/// A lane must finish a segment whose bytes have since arrived by another lane. It sends these.
static FILLER: [u8; 16 << 10] = [0; _];
/// The room that an idle log keeps, so that a sender with pauses does not allocate for each message.
const SPARE_BYTES: usize = 64 << 10;
const SPARE_PARTS: usize = 2 * MAX_SPANS;

enum Source {
    /// How many bytes had been copied before these.
    Copied(u64),
    /// The address of the caller's memory.
    Lent(usize),
    /// A copy of memory that was lent.
    Kept(Box<[u8]>),
}

struct Part {
    bytes: Range<u64>,
    source: Source,
}

#[derive(Default)]
pub(crate) struct Log {
    parts: VecDeque<Part>,
    copied: Vec<u8>,
    /// How many copied bytes have been removed from the front of `copied`.
    removed: u64,
    /// How many at its front now are no longer needed.
    stale: usize,
    /// The offset of the next byte.
    pub end: u64,
    pub acknowledged: u64,
    /// No lent memory below this offset is read again.
    pub released: u64,
}

impl Log {
    /// # Safety
    /// The span is readable.
    #[inline]
    pub(crate) unsafe fn copy(&mut self, span: HostSpan) {
        let (position, start) = (self.removed + self.copied.len() as u64, self.end);
        // SAFETY: the caller vouches for the span.
        unsafe { span.append_to(&mut self.copied) };
        self.end += span.len as u64;
        match self.parts.back_mut() {
            Some(Part { bytes, source: Source::Copied(_) }) => bytes.end = self.end,
            _ => self
                .parts
                .push_back(Part { bytes: start..self.end, source: Source::Copied(position) }),
        }
    }

    /// # Safety
    /// The span stays readable until [`Self::released`] has passed it.
    pub(crate) unsafe fn lend(&mut self, span: HostSpan) {
        let start = self.end;
        self.end += span.len as u64;
        match self.parts.back_mut() {
            // Only a send's own spans are joined, since each send starts with a copied header.
            Some(Part { bytes, source: Source::Lent(address) })
                if *address + (bytes.end - bytes.start) as usize == span.address =>
            {
                bytes.end = self.end
            }
            _ => self
                .parts
                .push_back(Part { bytes: start..self.end, source: Source::Lent(span.address) }),
        }
    }

    /// Appends the spans of these bytes, up to [`MAX_SPANS`] in all. Says whether they all fitted.
    #[inline]
    pub(crate) fn list(&self, mut wanted: Range<u64>, spans: &mut Vec<HostSpan>) -> bool {
        let mut parts =
            self.parts.range(self.parts.partition_point(|it| it.bytes.end <= wanted.start)..);
        while !wanted.is_empty() && spans.len() < MAX_SPANS {
            let span = if wanted.start < self.acknowledged {
                source_of(&FILLER[..FILLER.len().min((self.acknowledged - wanted.start) as usize)])
            } else {
                let Part { bytes, source } =
                    parts.next().expect("the log has what it has given out");
                let first = match source {
                    Source::Copied(at) => {
                        self.copied.as_ptr() as usize + (at - self.removed) as usize
                    }
                    Source::Lent(address) => *address,
                    Source::Kept(copy) => copy.as_ptr() as usize,
                };
                let address = first + (wanted.start - bytes.start) as usize;
                HostSpan { address, len: (bytes.end - wanted.start) as usize }
            };
            let len = span.len.min((wanted.end - wanted.start) as usize);
            spans.push(HostSpan { len, ..span });
            wanted.start += len as u64;
        }
        wanted.is_empty()
    }

    /// The first offset from this one on at which lent bytes end, or else the log's end.
    pub(crate) fn end_of_payload(&self, from: u64) -> u64 {
        let mut later = self.parts.range(self.parts.partition_point(|it| it.bytes.start < from)..);
        let header = later.find(|it| matches!(it.source, Source::Copied(_)));
        header.map_or(self.end, |it| it.bytes.start)
    }

    /// Forgets the bytes below this offset.
    pub(crate) fn acknowledge(&mut self, offset: u64) {
        (self.acknowledged, self.released) = (offset, self.released.max(offset));
        while let Some(Part { bytes, source }) = self.parts.front_mut() {
            if let Source::Copied(position) = source {
                let step = offset.clamp(bytes.start, bytes.end) - bytes.start;
                (*position, bytes.start) = (*position + step, bytes.start + step);
                self.stale += step as usize;
            }
            if bytes.end > offset {
                break;
            }
            self.parts.pop_front();
        }
        // Moving the rest only when it is the smaller half keeps the cost per byte constant.
        if self.stale >= self.copied.len() - self.stale {
            self.copied.drain(..self.stale);
            self.removed += std::mem::take(&mut self.stale) as u64;
        }
    }

    /// Copies the lent memory below this offset, so that its owner need not wait for the peer.
    pub(crate) fn release(&mut self, offset: u64) {
        for Part { bytes, source } in self.parts.iter_mut().take_while(|it| it.bytes.end <= offset)
        {
            if let Source::Lent(address) = *source {
                let (len, mut copy) = ((bytes.end - bytes.start) as usize, Vec::new());
                // SAFETY: `released` has not passed the end of this memory.
                unsafe { HostSpan { address, len }.append_to(&mut copy) };
                *source = Source::Kept(copy.into());
            }
            self.released = self.released.max(bytes.end);
        }
    }

    /// Gives back what a burst took.
    pub(crate) fn shrink(&mut self) {
        if self.copied.len() <= SPARE_BYTES && self.parts.len() <= SPARE_PARTS {
            self.copied.shrink_to(SPARE_BYTES);
            self.parts.shrink_to(SPARE_PARTS);
        }
    }
}
