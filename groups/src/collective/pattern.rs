//! Every collective in one form: each rank owns one task, which combines a range of some ranks'
//! inputs and stores the result in some ranks' outputs. Nothing here communicates.

use std::{fmt, ops::Range};

use ferrolane::Result;
use serde::{Deserialize, Serialize};

use crate::{error::invalid, reduction::Reduction};

/// A buffer is cut into segments at multiples of a cache line.
const SEGMENT_ALIGNMENT: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Kind {
    AllReduce(Reduction),
    Reduce(Reduction, usize),
    ReduceScatter(Reduction),
    Broadcast(usize),
    AllGather,
    Gather(usize),
    Scatter(usize),
}

/// What the ranks must agree on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Collective {
    pub kind: Kind,
    /// The bytes of a block. A buffer that is gathered or scattered has one for each rank.
    pub len: usize,
}

/// `len` bytes at `from` in the sources' inputs go to `to` in the targets' outputs.
#[derive(Clone)]
pub(crate) struct Task {
    pub sources: Range<usize>,
    pub from: usize,
    /// Those among them that have no output are left out.
    pub targets: Range<usize>,
    pub to: usize,
    pub len: usize,
}

impl Task {
    /// At most `most` of its bytes, from `start` on.
    pub(crate) fn part(self, start: usize, most: usize) -> Self {
        let len = self.len.saturating_sub(start).min(most);
        Self { from: self.from + start, to: self.to + start, len, ..self }
    }

    /// The rank that computes it in shared memory, where a single source needs no owner.
    pub(crate) fn maker(&self, owner: usize) -> usize {
        if self.sources.len() == 1 { self.sources.start } else { owner }
    }

    pub(crate) fn reads(&self, rank: usize) -> bool {
        self.len > 0 && self.sources.contains(&rank)
    }
}

/// A collective among a number of ranks.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    kind: Kind,
    len: usize,
    pub size: usize,
}

impl Pattern {
    pub(crate) fn new(Collective { kind, len }: Collective, size: usize) -> Result<Self> {
        if let Kind::Reduce(_, root)
        | Kind::Broadcast(root)
        | Kind::Gather(root)
        | Kind::Scatter(root) = kind
            && root >= size
        {
            return Err(invalid(format!("the root is {root}, but there are {size} ranks")));
        }
        let pattern = Self { kind, len, size };
        pattern.reduction().map_or(Ok(()), |it| it.check(len)).map(|()| pattern)
    }

    pub(crate) fn reduction(&self) -> Option<Reduction> {
        match self.kind {
            Kind::AllReduce(it) | Kind::Reduce(it, _) | Kind::ReduceScatter(it) => Some(it),
            _ => None,
        }
    }

    pub(crate) fn input_len(&self, rank: usize) -> usize {
        match self.kind {
            Kind::Broadcast(root) | Kind::Scatter(root) if rank != root => 0,
            Kind::ReduceScatter(_) | Kind::Scatter(_) => self.len.saturating_mul(self.size),
            _ => self.len,
        }
    }

    pub(crate) fn output_len(&self, rank: usize) -> usize {
        match self.kind {
            Kind::Reduce(_, root) | Kind::Gather(root) if rank != root => 0,
            Kind::Broadcast(root) if rank == root => 0,
            Kind::AllGather | Kind::Gather(_) => self.len.saturating_mul(self.size),
            _ => self.len,
        }
    }

    /// Rank 0's is the longest.
    pub(crate) fn task(&self, owner: usize) -> Task {
        let (all, one, len) = (0..self.size, |rank| rank..rank + 1, self.len);
        let segment = len.div_ceil(self.size).next_multiple_of(SEGMENT_ALIGNMENT);
        let segment_of = |sources, targets| {
            Task { sources, from: 0, targets, to: 0, len }.part(owner * segment, segment)
        };
        let scatter =
            |sources| Task { sources, from: owner * len, targets: one(owner), to: 0, len };
        let gather = |targets| Task { sources: one(owner), from: 0, targets, to: owner * len, len };
        match self.kind {
            Kind::AllReduce(_) => segment_of(all.clone(), all),
            Kind::Reduce(_, root) => segment_of(all, one(root)),
            Kind::Broadcast(root) => segment_of(one(root), all),
            Kind::ReduceScatter(_) => scatter(all),
            Kind::Scatter(root) => scatter(one(root)),
            Kind::AllGather => gather(all),
            Kind::Gather(root) => gather(one(root)),
        }
    }

    pub(crate) fn writes(&self, task: &Task, rank: usize) -> bool {
        task.len > 0 && task.targets.contains(&rank) && self.output_len(rank) > 0
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.len;
        let of = |Reduction { data_type, op }| format!("{len} bytes (`{op}` of {data_type})");
        match self.kind {
            Kind::AllReduce(it) => write!(f, "an all-reduce of {}", of(it)),
            Kind::Reduce(it, root) => write!(f, "a reduce of {} to rank {root}", of(it)),
            Kind::ReduceScatter(it) => write!(f, "a reduce-scatter of blocks of {}", of(it)),
            Kind::Broadcast(root) => write!(f, "a broadcast of {len} bytes from rank {root}"),
            Kind::AllGather => write!(f, "an all-gather of blocks of {len} bytes"),
            Kind::Gather(root) => write!(f, "a gather of blocks of {len} bytes to rank {root}"),
            Kind::Scatter(root) => write!(f, "a scatter of blocks of {len} bytes from rank {root}"),
        }
    }
}
