//! What pencils should hold, worked out cell by cell and without the library.

use serde::{Deserialize, Serialize};

/// What no operation may touch holds this.
pub(crate) const SENTINEL: u8 = 0xee;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Split {
    pub size: [usize; 3],
    pub split_size: [usize; 3],
    pub process_grid: [usize; 2],
    pub column_major: bool,
    pub orders: [[usize; 3]; 3],
}

impl Split {
    pub(crate) fn plain(size: [usize; 3], process_grid: [usize; 2]) -> Self {
        Self { size, split_size: size, process_grid, column_major: false, orders: [[0, 1, 2]; 3] }
    }

    pub(crate) fn layout(
        &self,
        rank: usize,
        pencil: usize,
        element_size: usize,
        halo: [usize; 3],
        padding: [usize; 3],
    ) -> Layout {
        let [p0, p1] = self.process_grid;
        let (i, j) =
            if self.column_major { (rank % p0, rank / p0) } else { (rank / p1, rank % p1) };
        let (whole, first, second) = ((0, 1), (i, p0), (j, p1));
        let parts =
            [[whole, first, second], [first, whole, second], [first, second, whole]][pencil];
        let cells = [0, 1, 2].map(|axis| {
            let ((own, count), split) = (parts[axis], self.split_size[axis]);
            // Dealing the cells out like cards gives each part its length.
            let len = |part| (0..split).filter(|cell| cell % count == part).count();
            let rest = if own + 1 == count { self.size[axis] - split } else { 0 };
            ((0..own).map(len).sum(), len(own) + rest)
        });
        Layout { size: self.size, cells, order: self.orders[pencil], element_size, halo, padding }
    }
}

pub(crate) struct Layout {
    size: [usize; 3],
    /// The first interior cell along each axis, and their number.
    cells: [(usize, usize); 3],
    order: [usize; 3],
    element_size: usize,
    halo: [usize; 3],
    padding: [usize; 3],
}

impl Layout {
    fn stored(&self) -> [usize; 3] {
        [0, 1, 2].map(|axis| self.cells[axis].1 + 2 * self.halo[axis] + self.padding[axis])
    }

    pub(crate) fn len(&self) -> usize {
        self.stored().iter().product::<usize>() * self.element_size
    }

    /// The interior holds a round's values, and all else the sentinel.
    pub(crate) fn interior(&self, round: u32) -> Vec<u8> {
        self.with_halos(round, [None; 3])
    }

    /// So do the halos of the axes that were updated, each of which is periodic or not.
    pub(crate) fn with_halos(&self, round: u32, periodic: [Option<bool>; 3]) -> Vec<u8> {
        let (stored, mut bytes) = (self.stored(), vec![SENTINEL; self.len()]);
        // What each stored place along an axis adds to a cell's number, if it holds a cell.
        let weights = [1, self.size[0], self.size[0] * self.size[1]];
        let [fast, middle, slow] = self.order.map(|axis| {
            let term = |at| Some(self.global(axis, at, periodic[axis])? * weights[axis]);
            Vec::from_iter((0..stored[axis]).map(term))
        });
        let rows = slow.iter().flat_map(|&a| middle.iter().map(move |&b| Some(a? + b?)));
        for (row, first) in rows.zip((0..).step_by(fast.len().max(1))) {
            let Some(row) = row else { continue };
            for (place, term) in fast.iter().enumerate() {
                let Some(term) = term else { continue };
                let mut word = (row + term) as u32 * 4;
                let mut at = (first + place) * self.element_size;
                let end = at + self.element_size;
                // An unoptimised build spends most of its time here, and indexing is its quickest way.
                while at < end {
                    [bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]] =
                        (word ^ (round << 24)).to_le_bytes();
                    (word, at) = (word + 1, at + 4);
                }
            }
        }
        bytes
    }

    fn global(&self, axis: usize, stored: usize, periodic: Option<bool>) -> Option<usize> {
        let ((start, len), halo, size) = (self.cells[axis], self.halo[axis], self.size[axis]);
        let unwrapped = (start + stored).checked_sub(halo).filter(|&cell| cell < size);
        match periodic {
            _ if stored >= len + 2 * halo => None,
            _ if (halo..halo + len).contains(&stored) => unwrapped,
            None => None,
            Some(false) => unwrapped,
            Some(true) => Some((size + start + stored - halo) % size),
        }
    }
}
