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
    /// The bytes that a failed operation may or may not have written.
    doubtful: Vec<bool>,
}

impl Image {
    pub(super) fn new(bytes: Vec<u8>) -> Self {
        Self { doubtful: vec![false; bytes.len()], bytes }
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// `span.local` is in `source`.
    pub(super) fn copy(&mut self, source: &Self, span: Span, succeeded: bool) {
        let (from, to) = (span.local..span.local + span.len, span.remote..span.remote + span.len);
        if succeeded {
            self.bytes[to.clone()].copy_from_slice(&source.bytes[from.clone()]);
            self.doubtful[to].copy_from_slice(&source.doubtful[from]);
        } else {
            self.doubtful[to].fill(true);
        }
    }

    fn atomic<W: Into<u64> + Copy + Debug>(
        &mut self,
        at: usize,
        op: AtomicOp<W>,
        old: Option<u64>,
    ) {
        let word: Range<usize> = at..at + size_of::<W>();
        let Some(old) = old else { return self.doubtful[word].fill(true) };
        if !self.doubtful[word.clone()].contains(&true) {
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
        self.doubtful[word].fill(false);
    }

    /// Compares every byte that is certain, and learns the others.
    pub(super) fn check(&mut self, what: &str, actual: &[u8]) -> Outcome {
        if self.bytes != actual {
            let bytes = self.bytes.iter_mut().zip(actual).zip(&self.doubtful);
            bytes
                .filter(|(_, doubtful)| **doubtful)
                .for_each(|((byte, actual), _)| *byte = *actual);
        }
        self.doubtful.fill(false);
        check_bytes(what, actual, &self.bytes)
    }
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
