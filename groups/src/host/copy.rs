//! Copies boxes on the CPU.

use std::mem::MaybeUninit;

use ferrolane::uct::{copy_bytes, copy_word};

use super::lines::{self, LINE};
use crate::movement::{Dimension, Form, Movement};

/// An operation that writes this much would push its own output out of a core's cache.
const STREAM_FROM: usize = 8 << 20;
/// A shorter row has too few whole cache lines to stream.
const SHORTEST_STREAMED_ROW: usize = 4 * LINE;
/// The CPU fetches only a little ahead of each place that is being read, and stops at each page. So
/// this many rows that lie far apart are copied at once, which keeps memory busy.
const BANDS: usize = 8;
/// A row of this length is itself cut into bands.
const BANDED_ROW: usize = 64 << 10;
/// A tile of a transposed copy fits the first-level cache: this many rows of the target, and this
/// many bytes of each.
const TILE_ROWS: usize = 32;
const TILE_ROW: usize = 512;

/// How the bytes of one operation are stored.
#[derive(Clone, Copy)]
pub(crate) struct Copier {
    /// Whether stores go around the cache, which saves reading the lines that they replace.
    streams: bool,
}

impl Copier {
    pub(crate) fn for_total(bytes: usize) -> Self {
        Self { streams: bytes >= STREAM_FROM }
    }

    /// When this returns, whoever sees a later store of this thread sees the copies.
    ///
    /// # Safety
    /// The boxes are live host memory, and the targets may be written.
    pub(crate) unsafe fn copy(self, movements: &[Movement]) {
        let outer = |it: &Movement| (it.dimensions[1].len, it.dimensions[2].len);
        let alike = |a: &Movement, b: &Movement| {
            self.streams_rows(a) && self.streams_rows(b) && outer(a) == outer(b)
        };
        for group in movements.chunk_by(alike) {
            let Movement { to, from, form, dimensions } = group[0];
            let (to, from) = (to as *mut u8, from as *const u8);
            // SAFETY: each function stays within the boxes, for which the caller vouches.
            unsafe {
                match (form, dimensions[0].len) {
                    _ if self.streams_rows(&group[0]) => stream_rows(group),
                    (Form::Rows, 4) => rows(to, from, 4, dimensions),
                    (Form::Rows, 8) => rows(to, from, 8, dimensions),
                    (Form::Rows, 16) => rows(to, from, 16, dimensions),
                    (Form::Rows, len) => rows(to, from, len, dimensions),
                    (Form::Transposed { element_size: 4 }, _) => {
                        self.tiles::<4, 4>(to, from, dimensions)
                    }
                    (Form::Transposed { element_size: 8 }, _) => {
                        self.tiles::<8, 2>(to, from, dimensions)
                    }
                    (Form::Transposed { .. }, _) => self.tiles::<16, 1>(to, from, dimensions),
                }
            }
        }
        if self.streams {
            lines::finish_streaming();
        }
    }

    fn streams_rows(self, movement: &Movement) -> bool {
        self.streams
            && movement.form == Form::Rows
            && movement.dimensions[0].len >= SHORTEST_STREAMED_ROW
    }

    #[inline(always)]
    unsafe fn row(self, to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            if self.streams && len >= SHORTEST_STREAMED_ROW {
                lines::stream::<1>((to, 0), (from, 0), len);
            } else {
                copy_bytes(from, to, len);
            }
        }
    }

    /// Turns each tile over in a buffer, so that both boxes are walked along their rows. Their
    /// strides are often powers of two, at which a cache holds only a few rows.
    unsafe fn tiles<const SIZE: usize, const BLOCK: usize>(
        self,
        to: *mut u8,
        from: *const u8,
        [along, across, planes]: [Dimension; 3],
    ) {
        #[repr(align(64))]
        struct Tile([[u8; TILE_ROW]; TILE_ROWS]);
        let mut tile = MaybeUninit::<Tile>::uninit();
        // SAFETY: this only takes the address.
        let tile = unsafe { &raw mut (*tile.as_mut_ptr()).0 }.cast::<u8>();
        let columns = TILE_ROW / SIZE;
        for plane in 0..planes.len {
            for column in (0..along.len).step_by(columns) {
                let width = columns.min(along.len - column);
                for row in (0..across.len).step_by(TILE_ROWS) {
                    let height = TILE_ROWS.min(across.len - row);
                    // SAFETY: the tile's cells lie in both boxes, and only those that `turn_over`
                    // has written are read from the buffer.
                    unsafe {
                        let from = from.add(plane * planes.from + column * along.from + row * SIZE);
                        turn_over::<SIZE, BLOCK>(tile, (from, along.from), width, height);
                        let to = to.add(plane * planes.to + column * SIZE + row * across.to);
                        for at in 0..height {
                            self.row(to.add(at * across.to), tile.add(at * TILE_ROW), width * SIZE);
                        }
                    }
                }
            }
        }
    }
}

/// It is inlined so that the rows of a thin halo, whose length is then known, cost no call.
#[inline(always)]
unsafe fn rows(to: *mut u8, from: *const u8, len: usize, [_, rows, planes]: [Dimension; 3]) {
    for plane in 0..planes.len {
        for row in 0..rows.len {
            // SAFETY: this is one row of each box.
            unsafe {
                let from = from.add(plane * planes.from + row * rows.from);
                copy_word(from, to.add(plane * planes.to + row * rows.to), len);
            }
        }
    }
}

/// Copies boxes that have equally many rows, a row of each in turn. The parts of a transpose lie
/// side by side in the source's rows, which are so read from end to end.
unsafe fn stream_rows(movements: &[Movement]) {
    let [_, Dimension { len: rows, .. }, Dimension { len: planes, .. }] = movements[0].dimensions;
    let band = rows / BANDS;
    for plane in 0..planes {
        for row in (0..band).chain(band * BANDS..rows) {
            for &Movement { to, from, dimensions: [run, rows, planes], .. } in movements {
                let to = (to + plane * planes.to + row * rows.to) as *mut u8;
                let from = (from + plane * planes.from + row * rows.from) as *const u8;
                // SAFETY: these are rows of each box.
                unsafe {
                    if row < band {
                        lines::stream::<BANDS>(
                            (to, band * rows.to),
                            (from, band * rows.from),
                            run.len,
                        );
                    } else {
                        stream_row(to, from, run.len);
                    }
                }
            }
        }
    }
}

unsafe fn stream_row(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the bands and the rest after them make up the caller's ranges.
    unsafe {
        if len < BANDED_ROW {
            return lines::stream::<1>((to, 0), (from, 0), len);
        }
        let band = len / BANDS;
        lines::stream::<BANDS>((to, band), (from, band), band);
        copy_bytes(from.add(band * BANDS), to.add(band * BANDS), len % BANDS);
    }
}

/// Makes the `width` source rows of `height` elements the columns of `tile`. A square of `BLOCK`
/// elements a side is turned in registers.
#[inline(always)]
unsafe fn turn_over<const SIZE: usize, const BLOCK: usize>(
    tile: *mut u8,
    (from, stride): (*const u8, usize),
    width: usize,
    height: usize,
) {
    let source = |column: usize, row: usize| from.wrapping_add(column * stride + row * SIZE);
    let target = |column: usize, row: usize| tile.wrapping_add(row * TILE_ROW + column * SIZE);
    let (whole_width, whole_height) = (width - width % BLOCK, height - height % BLOCK);
    for column in (0..whole_width).step_by(BLOCK) {
        for next in column..column + BLOCK {
            lines::fetch(source(next, TILE_ROWS), TILE_ROWS * SIZE);
        }
        for row in (0..whole_height).step_by(BLOCK) {
            // SAFETY: the square lies in the source's box and in the tile.
            unsafe {
                lines::turn_square::<SIZE, BLOCK>(
                    (target(column, row), TILE_ROW),
                    (source(column, row), stride),
                );
            }
        }
    }
    for column in 0..width {
        for row in if column < whole_width { whole_height } else { 0 }..height {
            // SAFETY: so does each element that is left.
            unsafe { copy_word(source(column, row), target(column, row), SIZE) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streamed_rows_land_at_any_alignment() {
        let source = Vec::from_iter((0..1 << 19).map(|at: u32| (at % 251) as u8 + 1));
        for (len, rows, planes, gap) in
            [(256, 19, 2, 0), (321, 8, 3, 7), (1000, 7, 1, 64), (BANDED_ROW + 13, 2, 1, 3)]
        {
            // Two parts share the source's rows, and each has its half of the target.
            let (mut target, half) =
                (vec![0u8; 2 * (len + gap) * rows * planes], (len + gap) * rows * planes);
            let (mut expected, start) = (target.clone(), target.as_mut_ptr() as usize);
            let dimensions = [
                (len, 1, 1),
                (rows, len + gap, 2 * len),
                (planes, (len + gap) * rows, 2 * len * rows),
            ];
            let dimensions = dimensions.map(|(len, to, from)| Dimension { len, to, from });
            let parts = [0, 1].map(|part| {
                for row in 0..rows * planes {
                    expected[part * half + row * (len + gap)..][..len]
                        .copy_from_slice(&source[(2 * row + part) * len..][..len]);
                }
                Movement {
                    to: start + part * half,
                    from: source.as_ptr() as usize + part * len,
                    form: Form::Rows,
                    dimensions,
                }
            });
            // SAFETY: the loop above has indexed the same ranges.
            unsafe { Copier::for_total(STREAM_FROM).copy(&parts) };
            assert!(target == expected, "{rows} x {planes} rows of {len}");
        }
    }
}
