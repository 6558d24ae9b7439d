//! Cuts a transfer into operations that a provider takes.

use ferrolane_uct::Span;

use crate::fabric::{Segments, sys::fi_rma_iov};

/// Where a transfer's offsets count from.
#[derive(Clone, Copy, Default)]
pub(super) struct Bases {
    pub local: usize,
    pub remote: u64,
    pub key: u64,
}

/// How far a list of spans has been posted.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Cursor {
    pub span: usize,
    pub offset: usize,
}

impl Cursor {
    /// The next operation's ranges, and the cursor after them. Neighbours become one range.
    #[inline]
    pub(super) fn gather(
        mut self,
        (count, span): (usize, impl Fn(usize) -> Span),
        bases: Bases,
        (most_ranges, mut room): (usize, usize),
    ) -> (Segments, Self) {
        let (mut segments, mut end) = (Segments::new(), None);
        while self.span < count {
            let whole = span(self.span);
            let (local, remote) = (whole.local + self.offset, whole.remote + self.offset);
            let len = (whole.len - self.offset).min(room);
            if len > 0 {
                if end != Some((local, remote)) {
                    if segments.count == most_ranges {
                        break;
                    }
                    let addr = bases.remote.wrapping_add(remote as u64);
                    segments.local[segments.count].iov_base = (bases.local + local) as *mut _;
                    segments.remote[segments.count] = fi_rma_iov { addr, len: 0, key: bases.key };
                    segments.count += 1;
                }
                segments.local[segments.count - 1].iov_len += len;
                segments.remote[segments.count - 1].len += len;
                (end, room) = (Some((local + len, remote + len)), room - len);
            }
            if self.offset + len < whole.len {
                self.offset += len;
                break;
            }
            self = Self { span: self.span + 1, offset: 0 };
        }
        (segments, self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each operation's ranges, as local address, remote address and length.
    fn cut(
        spans: &[(usize, usize, usize)],
        limits: (usize, usize),
    ) -> Vec<Vec<(usize, u64, usize)>> {
        let span = |n: usize| Span { local: spans[n].0, remote: spans[n].1, len: spans[n].2 };
        let (mut cursor, mut operations) = (Cursor::default(), Vec::new());
        while cursor.span < spans.len() {
            let bases = Bases { local: 1000, remote: 2000, key: 0 };
            let (segments, next) = cursor.gather((spans.len(), span), bases, limits);
            let pairs = segments.local.iter().zip(&segments.remote).take(segments.count);
            assert!(pairs.clone().all(|(local, remote)| local.iov_len == remote.len));
            operations.push(pairs.map(|(a, b)| (a.iov_base as usize, b.addr, b.len)).collect());
            cursor = next;
        }
        operations
    }

    #[test]
    fn neighbours_merge_and_empty_spans_vanish() {
        let spans = [(0, 0, 0), (0, 10, 4), (9, 9, 0), (4, 14, 4), (8, 30, 1), (50, 50, 0)];
        assert_eq!(cut(&spans, (1, 100)), [[(1000, 2010, 8)], [(1008, 2030, 1)]]);
        assert_eq!(cut(&spans, (4, 9)), [[(1000, 2010, 8), (1008, 2030, 1)]]);
    }

    #[test]
    fn a_long_span_is_cut_at_the_size_limit() {
        let expected =
            [vec![(1000, 2000, 10)], vec![(1010, 2010, 5), (1020, 2040, 5)], vec![(1025, 2045, 1)]];
        assert_eq!(cut(&[(0, 0, 15), (20, 40, 6)], (4, 10)), expected);
    }
}
