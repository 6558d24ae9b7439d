//! Seeded bytes, and the record of what a piece of memory should hold.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::LazyLock,
};

use fastrand::Rng;
use parking_lot::Mutex;

use crate::{Outcome, fail, journal, seed};

/// The bytes before and after a [`Shadow`]'s range. It keeps the allocation's alignment.
pub const GUARD: usize = 256;

/// A new generator. The `n`th one of a process gives the same values in each run with this seed.
pub fn rng() -> Rng {
    static ROOT: LazyLock<Mutex<Rng>> = LazyLock::new(|| {
        let mut hasher = DefaultHasher::new();
        (seed(), journal::process_name()).hash(&mut hasher);
        Mutex::new(Rng::with_seed(hasher.finish()))
    });
    ROOT.lock().fork()
}

/// Seeded bytes that differ from those of every other call.
pub fn pattern(len: usize) -> Vec<u8> {
    pattern_of(rng().u64(..), len)
}

/// The same bytes for the same seed, in any process.
pub fn pattern_of(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Compares bytes, and says where and how widely they differ.
#[track_caller]
pub fn check_bytes(what: &str, actual: &[u8], expected: &[u8]) -> Outcome {
    if actual == expected {
        return Ok(());
    }
    if actual.len() != expected.len() {
        return fail(format!("{what} has {} bytes, not {}", actual.len(), expected.len()));
    }
    let wrong: Vec<_> = (0..actual.len()).filter(|&at| actual[at] != expected[at]).collect();
    let (count, first, last) = (wrong.len(), wrong[0], wrong[wrong.len() - 1]);
    let shown = first..actual.len().min(first + 8);
    let (got, wanted) = (&actual[shown.clone()], &expected[shown]);
    fail(format!(
        "{what} has {count} wrong bytes, from offset {first} to {last}: \
         it holds {got:02x?} in place of {wanted:02x?}"
    ))
}

/// What a range of memory should hold, with [`GUARD`] bytes on both sides that must never change.
///
/// Offsets count from the start of the range. The bytes are random throughout, so a byte that is
/// missing, misplaced or stray shows.
#[derive(Clone)]
pub struct Shadow(Vec<u8>);

impl Shadow {
    /// A fresh pattern for a range of `len` bytes.
    pub fn new(len: usize) -> Self {
        Self(pattern(len + 2 * GUARD))
    }

    /// The range and its guards: what to write into an allocation of that size.
    pub fn with_guards(&self) -> &[u8] {
        &self.0
    }

    /// The range.
    pub fn bytes(&self) -> &[u8] {
        &self.0[GUARD..self.0.len() - GUARD]
    }

    /// Notes that these bytes should have landed at `offset`.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let end = self.0.len() - GUARD;
        self.0[GUARD..end][offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Compares it with the whole allocation, guards included.
    #[track_caller]
    pub fn check(&self, what: &str, actual: &[u8]) -> Outcome {
        if actual.len() != self.0.len() {
            return check_bytes(what, actual, &self.0);
        }
        let end = self.0.len() - GUARD;
        check_bytes(&format!("the guard before {what}"), &actual[..GUARD], &self.0[..GUARD])?;
        check_bytes(&format!("the guard after {what}"), &actual[end..], &self.0[end..])?;
        check_bytes(what, &actual[GUARD..end], self.bytes())
    }
}
