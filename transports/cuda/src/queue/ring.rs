//! Hands out the pinned space from which lists are uploaded.

use std::{collections::VecDeque, ops::Range};

/// Each grant lasts until its lane has finished the work up to a given position.
pub(super) struct Ring {
    capacity: usize,
    grants: VecDeque<(Range<usize>, u64)>,
}

impl Ring {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, grants: VecDeque::new() }
    }

    /// The offset of `len` bytes, above 0, that stay reserved until `finished` reaches `until`.
    pub(super) fn reserve(&mut self, len: usize, until: u64, finished: u64) -> Option<usize> {
        while self.grants.pop_front_if(|grant| grant.1 <= finished).is_some() {}
        let len = len.next_multiple_of(64);
        let start = match (self.grants.front(), self.grants.back()) {
            (Some((oldest, _)), Some((newest, _))) if newest.start < oldest.start => {
                Some(newest.end).filter(|start| start + len <= oldest.start)
            }
            (Some(_), Some((newest, _))) if newest.end + len <= self.capacity => Some(newest.end),
            (Some((oldest, _)), _) => (len <= oldest.start).then_some(0),
            // Starting over keeps a lone list in the CPU's cache.
            _ => (len <= self.capacity).then_some(0),
        }?;
        self.grants.push_back((start..start + len, until));
        Some(start)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn live_grants_never_overlap(steps in prop::collection::vec((1..=1024usize, 0..3u64), 0..200)) {
            let mut ring = Ring::new(4096);
            let (mut granted, mut finished) = (Vec::<Range<usize>>::new(), 0);
            for (len, finish) in steps {
                finished = (finished + finish / 2).min(granted.len() as u64);
                let live = &granted[finished as usize..];
                match ring.reserve(len, granted.len() as u64 + 1, finished) {
                    Some(start) => {
                        prop_assert!(start % 64 == 0 && start + len <= 4096);
                        prop_assert!(live.iter().all(|old| old.end <= start || start + len <= old.start));
                        granted.push(start..start + len);
                    }
                    None => prop_assert!(live.len() >= 2, "refused with room to spare"),
                }
            }
        }
    }
}
