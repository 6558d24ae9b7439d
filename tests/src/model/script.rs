//! What one thread does between two buffers. The actor and the reference derive it from one seed.

use fastrand::Rng;
use ferrolane::{
    AtomicOp, Piece,
    uct::{Direction, Span},
};
use ferrolane_harness::{BlockList, Shape};

pub(super) enum Operation {
    Transfer(Direction, Shape),
    Atomic32(usize, AtomicOp<u32>),
    Atomic64(usize, AtomicOp<u64>),
}

/// What keeps a batch ahead of the next one, which may touch the same bytes.
pub(super) enum Barrier {
    Fence,
    Flush,
}

/// Operations that share no byte, each with whether it is cancelled once all are posted.
pub(super) struct Batch {
    pub operations: Vec<(Operation, bool)>,
    pub barrier: Barrier,
}

/// A size from 0 to `most`. Each order of magnitude is as likely, and so are the limits.
pub(super) fn size(rng: &mut Rng, most: usize) -> usize {
    let power = 1usize << rng.u32(..=most.max(1).ilog2());
    let size = match rng.u8(..8) {
        0 | 1 => most,
        2 | 3 => power + rng.usize(..3) - 1,
        _ => rng.usize(power..2 * power),
    };
    size.min(most)
}

/// `len` bytes somewhere in `room`, at any alignment.
fn place(rng: &mut Rng, room: Piece, len: usize) -> usize {
    let slack = rng.usize(..=room.len - len);
    room.offset + slack - slack % rng.choice([1, 1, 4, 16, 256]).unwrap_or(1)
}

/// Cuts `whole` into `count` equal parts, in a random order.
fn cut(rng: &mut Rng, whole: Piece, count: usize) -> Vec<Piece> {
    let len = whole.len / count;
    let len = if len >= 256 { len - len % 256 } else { len };
    let mut parts = Vec::from_iter((0..count).map(|n| Piece::new(whole.offset + n * len, len)));
    rng.shuffle(&mut parts);
    parts
}

/// A span in each of `count` parts of both sides.
fn spans(rng: &mut Rng, local: Piece, remote: Piece, count: usize) -> Vec<Span> {
    let rooms = cut(rng, local, count).into_iter().zip(cut(rng, remote, count));
    let span = |(local, remote): (Piece, Piece)| {
        let len = size(rng, local.len.min(remote.len));
        Span { local: place(rng, local, len), remote: place(rng, remote, len), len }
    };
    rooms.map(span).collect()
}

fn shape(rng: &mut Rng, local: Piece, remote: Piece) -> Shape {
    let room = local.len.min(remote.len);
    // Lists that must be cut up are few, since each costs as much as a whole round.
    let most = if rng.u8(..16) == 0 { 1500 } else { 40 };
    let count = size(rng, room.min(most)).max(1);
    match rng.u8(..4) {
        0 => {
            let pieces = spans(rng, local, remote, count).into_iter();
            let pieces =
                pieces.map(|it| (Piece::new(it.local, it.len), Piece::new(it.remote, it.len)));
            let (local, remote) = pieces.unzip();
            Shape::Pieces(local, remote)
        }
        1 => {
            let (block, moved) = (size(rng, room / count).max(1), rng.usize(1..=count));
            let mut list = |room: Piece| {
                let stride = if rng.bool() { block } else { room.len / count };
                let mut indices: Vec<u32> = (0..).take(count).collect();
                rng.shuffle(&mut indices);
                indices.truncate(moved);
                BlockList { base: place(rng, room, stride * count), stride, count, indices }
            };
            Shape::Blocks(block, list(local), list(remote))
        }
        _ => Shape::Range(spans(rng, local, remote, 1)[0]),
    }
}

fn atomic<W: Copy>(which: u8, operand: W, zero: W) -> AtomicOp<W> {
    match which {
        0 => AtomicOp::Add(operand),
        1 => AtomicOp::And(operand),
        2 => AtomicOp::Or(operand),
        3 => AtomicOp::Xor(operand),
        // These two leave a word at zero, and find it so, often enough for a comparison to succeed.
        4 => AtomicOp::Swap(zero),
        _ => AtomicOp::CompareSwap { expected: zero, new: operand },
    }
}

fn operation(rng: &mut Rng, local: Piece, remote: Piece) -> Operation {
    match rng.u8(..8) {
        0 => Operation::Atomic32(remote.offset + 4, atomic(rng.u8(..6), rng.u32(..), 0)),
        1 => Operation::Atomic64(remote.offset, atomic(rng.u8(..6), rng.u64(..), 0)),
        2..5 => Operation::Transfer(Direction::Put, shape(rng, local, remote)),
        _ => Operation::Transfer(Direction::Get, shape(rng, local, remote)),
    }
}

/// One-sided operations between buffers of these lengths, which are at least 4 KiB.
pub(super) fn batches(seed: u64, lens: (usize, usize)) -> Vec<Batch> {
    let rng = &mut Rng::with_seed(seed);
    let batch = |_| {
        let count = size(rng, 16).max(1);
        let [local, remote] = [lens.0, lens.1].map(|len| cut(rng, Piece::new(0, len), count));
        let operations = local.into_iter().zip(remote);
        let operations =
            operations.map(|(local, remote)| (operation(rng, local, remote), rng.u8(..16) == 0));
        let operations = operations.collect();
        Batch { operations, barrier: if rng.bool() { Barrier::Fence } else { Barrier::Flush } }
    };
    (0..=seed % 6).map(batch).collect()
}

/// Messages of one tag, from the sender's (`local`) buffer to the receiver's.
pub(super) fn messages(seed: u64, lens: (usize, usize)) -> Vec<Span> {
    let rng = &mut Rng::with_seed(seed);
    let count = size(rng, 16).max(1);
    spans(rng, Piece::new(0, lens.0), Piece::new(0, lens.1), count)
}

/// Messages that are received one at a time. Most are small enough to be sent before that, and
/// together they may be more than a stopped peer's socket takes.
pub(super) fn last_messages(seed: u64, lens: (usize, usize)) -> Vec<Span> {
    let rng = &mut Rng::with_seed(seed);
    let most = [100, 4 << 10, 16 << 10, 16 << 10, 256 << 10][rng.usize(..5)];
    let (most, count) = (most.min(lens.0).min(lens.1), rng.usize(1..300));
    let span = |_| {
        let len = size(rng, most);
        let [local, remote] = [lens.0, lens.1].map(|room| place(rng, Piece::new(0, room), len));
        Span { local, remote, len }
    };
    (0..count).map(span).collect()
}
