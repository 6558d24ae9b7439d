//! An all-to-all whose blocks lie side by side, and have any lengths.

use ferrolane::{Piece, Result};
use serde::{Deserialize, Serialize};

use super::Task;
use crate::error::invalid;

/// By rank: the bytes that one rank sends, and those that it receives.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Blocks {
    pub sends: Vec<usize>,
    pub receives: Vec<usize>,
}

pub(crate) fn total(lens: &[usize]) -> usize {
    lens.iter().copied().fold(0, usize::saturating_add)
}

pub(super) fn pieces(lens: &[usize]) -> Vec<Piece> {
    Vec::from_iter((0..lens.len()).map(|rank| Piece::new(total(&lens[..rank]), lens[rank])))
}

impl Blocks {
    pub(crate) fn check(&self, size: usize) -> Result<()> {
        let (sends, receives) = (self.sends.len(), self.receives.len());
        if (sends, receives) == (size, size) {
            return Ok(());
        }
        Err(invalid(format!(
            "there are {sends} blocks to send and {receives} to receive, for {size} ranks"
        )))
    }

    /// The tasks of all ranks' blocks, which have been checked, each with its receiver.
    pub(crate) fn tasks(all: &[&Self]) -> Result<Vec<(usize, Task)>> {
        let pairs = (0..all.len()).flat_map(|from| (0..all.len()).map(move |to| (from, to)));
        let task = |(sender, receiver): (usize, usize)| {
            let (sends, receives) = (&all[sender].sends, &all[receiver].receives);
            let (len, expected) = (sends[receiver], receives[sender]);
            if len != expected {
                return Err(invalid(format!(
                    "rank {sender}: it sends {len} bytes to rank {receiver}, which expects {expected}"
                )));
            }
            let (from, to) = (total(&sends[..receiver]), total(&receives[..sender]));
            let (sources, targets) = (sender..sender + 1, receiver..receiver + 1);
            Ok((receiver, Task { sources, from, targets, to, len }))
        };
        pairs.map(task).collect()
    }
}
