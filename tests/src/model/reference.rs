//! The plain reference: vectors of bytes, changed by one operation after another.

use std::{fmt::Debug, ops::Range};

use ferrolane::{
    AtomicOp, Result,
    uct::{Direction, Span},
};
use ferrolane_harness::{Outcome, check_bytes};

use super::script::Operation;

/// What a buffer must hold.
#[derive(Default)]
pub(super) struct Image {
    bytes: Vec<u8>,
    /// 1 for each byte that a failed operation may or may not have written. Unlike `bool`s, bytes
    /// are filled and searched quickly in a build that is not optimised.
    doubtful: Vec<u8>,
}

impl Image {
    pub(super) fn new(bytes: Vec<u8>) -> Self {
        Self { doubtful: vec![0; bytes.len()], bytes }
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Lets a part of it hold anything.
    pub(super) fn doubt(&mut self, at: usize, len: usize) {
        self.doubtful[at..at + len].fill(1);
    }

    pub(super) fn part(&self, at: usize, len: usize) -> &[u8] {
        &self.bytes[at..at + len]
    }

    /// `span.local` is in `source`.
    pub(super) fn copy(&mut self, source: &Self, span: Span, succeeded: bool) {
        let (from, to) = (span.local..span.local + span.len, span.remote..span.remote + span.len);
        if succeeded {
            self.bytes[to.clone()].copy_from_slice(&source.bytes[from.clone()]);
            self.doubtful[to].copy_from_slice(&source.doubtful[from]);
        } else {
            self.doubtful[to].fill(1);
        }
    }

    fn atomic<W: Into<u64> + Copy + Debug>(
        &mut self,
        at: usize,
        op: AtomicOp<W>,
        old: Option<u64>,
    ) {
        let word: Range<usize> = at..at + size_of::<W>();
        let Some(old) = old else { return self.doubtful[word].fill(1) };
        if !self.doubtful[word.clone()].contains(&1) {
            let returned = &old.to_le_bytes()[..word.len()];
            assert_eq!(returned, &self.bytes[word.clone()], "the old value of {op:?} at {at}");
        }
        let new = match op {
            AtomicOp::Add(operand) => old.wrapping_add(operand.into()),
            AtomicOp::And(operand) => old & operand.into(),
            AtomicOp::Or(operand) => old | operand.into(),
            AtomicOp::Xor(operand) => old ^ operand.into(),
            AtomicOp::Swap(new) => new.into(),
            AtomicOp::CompareSwap { expected, new } if expected.into() == old => new.into(),
            _ => old,
        };
        self.bytes[word.clone()].copy_from_slice(&new.to_le_bytes()[..word.len()]);
        self.doubtful[word].fill(0);
    }

    /// Compares every byte that is certain, and learns the others.
    pub(super) fn check(&mut self, what: &str, actual: &[u8]) -> Outcome {
        learn(&mut self.bytes, &self.doubtful, actual);
        self.doubtful.fill(0);
        check_bytes(what, actual, &self.bytes)
    }
}

/// Takes over the doubtful bytes of `actual`. Halving finds their runs without a step per byte.
fn learn(bytes: &mut [u8], doubtful: &[u8], actual: &[u8]) {
    if bytes == actual || !doubtful.contains(&1) {
        return;
    }
    if !doubtful.contains(&0) {
        return bytes.copy_from_slice(actual);
    }
    let half = bytes.len() / 2;
    learn(&mut bytes[..half], &doubtful[..half], &actual[..half]);
    learn(&mut bytes[half..], &doubtful[half..], &actual[half..]);
}

/// Does what an operation with this result did, and checks an atomic's old value.
pub(super) fn apply(
    operation: &Operation,
    result: &Result<u64>,
    (local, remote): (&mut Image, &mut Image),
) {
    let old = result.as_ref().ok().copied();
    match operation {
        Operation::Atomic32(at, op) => remote.atomic(*at, *op, old),
        Operation::Atomic64(at, op) => remote.atomic(*at, *op, old),
        Operation::Transfer(Direction::Put, shape) => {
            shape.layout().spans().for_each(|span| remote.copy(local, span, result.is_ok()));
        }
        Operation::Transfer(Direction::Get, shape) => {
            for Span { local: to, remote: from, len } in shape.layout().spans() {
                local.copy(remote, Span { local: from, remote: to, len }, result.is_ok());
            }
        }
    }
}
