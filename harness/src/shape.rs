//! Shapes of transfers, and a standard set that covers the sizes and alignments that matter.

use fastrand::Rng;
use ferrolane_uct::{Direction, Indexed, Layout, Piece, Span};

use crate::{Shadow, rng};

/// The length of the ranges that [`rounds`] stay within.
pub const AREA: usize = 5 << 19;

/// Blocks named by index: an [`Indexed`] that owns its list.
#[derive(Debug, Clone)]
pub struct BlockList {
    /// The offset of block 0.
    pub base: usize,
    /// The distance from one block's start to the next one's.
    pub stride: usize,
    /// The number of blocks that there are.
    pub count: usize,
    /// The blocks to move.
    pub indices: Vec<u32>,
}

impl BlockList {
    fn indexed(&self) -> Indexed<'_> {
        Indexed { base: self.base, stride: self.stride, indices: &self.indices }
    }
}

/// A [`Layout`] that owns its lists.
#[derive(Debug, Clone)]
pub enum Shape {
    /// One contiguous range.
    Range(Span),
    /// Pieces, by their local and their remote places.
    Pieces(Vec<Piece>, Vec<Piece>),
    /// Blocks of one size, by their local and their remote places.
    Blocks(usize, BlockList, BlockList),
}

impl Shape {
    /// The first `len` bytes of both sides.
    pub fn whole(len: usize) -> Self {
        Self::Range(Span { local: 0, remote: 0, len })
    }

    /// `count` blocks of `size` bytes, drawn from twice as many on each side. They lie within
    /// `2 * count * (size + gap) + gap` bytes; a `gap` of 0 leaves them aligned like their size.
    pub fn blocks(size: usize, count: usize, gap: usize) -> Self {
        let list = |base, stride| {
            let mut indices: Vec<u32> = (0..).take(2 * count).collect();
            rng().shuffle(&mut indices);
            indices.truncate(count);
            BlockList { base, stride, count: 2 * count, indices }
        };
        Self::Blocks(size, list(gap, size + gap / 2), list(gap / 3, size + gap))
    }

    /// Pieces of these sizes, in a different order and at odd places on each side.
    pub fn pieces(sizes: &[usize]) -> Self {
        Self::Pieces(scatter(sizes, &mut rng()), scatter(sizes, &mut rng()))
    }

    /// The same, as a transport takes it.
    pub fn layout(&self) -> Layout<'_> {
        match self {
            Self::Range(span) => Layout::Range(*span),
            Self::Pieces(local, remote) => Layout::Pieces { local, remote },
            Self::Blocks(size, local, remote) => {
                Layout::Blocks { size: *size, local: local.indexed(), remote: remote.indexed() }
            }
        }
    }

    /// The bytes that it moves.
    pub fn bytes(&self) -> usize {
        self.layout().spans().map(|span| span.len).sum()
    }

    /// Makes the transfer between two shadows.
    pub fn apply(&self, direction: Direction, local: &mut Shadow, remote: &mut Shadow) {
        for Span { local: here, remote: there, len } in self.layout().spans() {
            match direction {
                Direction::Put => remote.write(there, &local.bytes()[here..][..len]),
                Direction::Get => local.write(here, &remote.bytes()[there..][..len]),
            }
        }
    }
}

fn scatter(sizes: &[usize], rng: &mut Rng) -> Vec<Piece> {
    let mut order: Vec<_> = (0..sizes.len()).collect();
    rng.shuffle(&mut order);
    let (mut pieces, mut end) = (vec![Piece::default(); sizes.len()], 0);
    for n in order {
        pieces[n] = Piece::new(end + rng.usize(..20), sizes[n]);
        end = pieces[n].offset + sizes[n];
    }
    pieces
}

/// Transfers that touch no byte twice, so they may be in flight together.
#[derive(Debug, Clone)]
pub struct Round {
    /// What it is meant to catch.
    pub name: &'static str,
    /// The transfers.
    pub shapes: Vec<Shape>,
}

/// Every layout, at the sizes and alignments where copies change their method, within [`AREA`].
pub fn rounds() -> Vec<Round> {
    let mut rng = rng();
    let around_powers = (0..18).flat_map(|power| [-1, 0, 1].map(|by| (1 << power) + by));
    let around_powers: Vec<_> = around_powers.filter(|&n| n > 0).map(|n: i32| n as usize).collect();
    let one_by_one = |sizes: &[usize]| -> Vec<_> {
        Shape::pieces(sizes).layout().spans().map(Shape::Range).collect()
    };
    let every_alignment = (0..256).map(|n| {
        let (local, remote) = (n * 1024 + n % 16, (255 - n) * 1024 + n / 16);
        Span { local, remote, len: rng.usize(1..1000) }
    });
    let (local, remote) = every_alignment
        .map(|span| (Piece::new(span.local, span.len), Piece::new(span.remote, span.len)))
        .unzip();
    let tiny: Vec<_> = (0..2500).map(|_| rng.usize(..48)).collect();
    let mixed = [&around_powers[..], &[0, 0, (1 << 20) + 3], &tiny[..100]].concat();
    let adjacent = |first| (0..64).map(|n| Piece::new(first + n * 1000, 1000)).collect();

    let round = |name, shapes| Round { name, shapes };
    vec![
        round("the whole range", vec![Shape::whole(AREA)]),
        round("a long odd range", vec![Shape::Range(Span { local: 3, remote: 6, len: AREA - 7 })]),
        round("ranges around each power of two", one_by_one(&around_powers)),
        round("pieces at every pair of alignments", vec![Shape::Pieces(local, remote)]),
        round("pieces of mixed sizes, some empty", vec![Shape::pieces(&mixed)]),
        round("more pieces than a system call takes", vec![Shape::pieces(&tiny)]),
        round("adjacent pieces", vec![Shape::Pieces(adjacent(0), adjacent(AREA - 64_000))]),
        round("aligned blocks", vec![Shape::blocks(4096, 300, 0)]),
        round("many small odd blocks", vec![Shape::blocks(37, 5000, 22)]),
        round("a few long odd blocks", vec![Shape::blocks(300_004, 4, 36)]),
    ]
}
