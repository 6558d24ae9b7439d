//! A run of `transpose` or `halo`.

use std::fmt;

use clap::ValueEnum;
use ferrolane::MemoryType;
use ferrolane_groups::{Axis, Decomposition, Field, Way};
use serde::{Deserialize, Serialize};

use super::{Test, Timing};
use crate::common::memory::Allocator;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum WorkspaceKind {
    Auto,
    Explicit,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Layout {
    /// x is fastest in every pencil
    Default,
    /// Each pencil's own axis is fastest
    #[value(alias = "axis-contiguous")]
    Contiguous,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Direction {
    Xy,
    Yz,
    Zy,
    Yx,
}

/// One run, which gives one row of results.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct GridSpec {
    pub test: Test,
    pub decomposition: Decomposition,
    pub layout: Layout,
    pub workspace: WorkspaceKind,
    pub direction: Direction,
    pub element_size: usize,
    pub halo: usize,
    pub in_place: bool,
    pub memory: MemoryType,
    pub alloc: Allocator,
}

impl GridSpec {
    /// The fields of the input and of the output.
    pub(crate) fn fields(&self) -> [Field; 2] {
        let axes = match self.direction {
            Direction::Xy => [Axis::X, Axis::Y],
            Direction::Yz => [Axis::Y, Axis::Z],
            Direction::Zy => [Axis::Z, Axis::Y],
            Direction::Yx => [Axis::Y, Axis::X],
        };
        let axes = if self.test == Test::Halo { [axes[0]; 2] } else { axes };
        axes.map(|axis| Field::new(axis, self.element_size).halo([self.halo; 3]))
    }

    pub(crate) fn check(&self, ranks: usize) -> ferrolane::Result<()> {
        let (grid, [field, output]) = (&self.decomposition, self.fields());
        grid.check(ranks)?;
        grid.pencil(0, field)?;
        grid.pencil(0, output)?;
        let mut updated = Axis::ALL.into_iter().filter(|_| self.test == Test::Halo);
        updated.try_for_each(|along| grid.check_halo(field, along))
    }
}

impl fmt::Display for GridSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([x, y, z], [p0, p1]) = (self.decomposition.size(), self.decomposition.process_grid());
        let Self { test, element_size, memory, .. } = self;
        write!(
            f,
            "{test} of {x} x {y} x {z} elements of {element_size} bytes on {p0} x {p1} ranks, {memory} memory"
        )
    }
}

/// What rank 0 has measured.
pub(crate) struct GridResult {
    pub iterations: u64,
    pub timing: Timing,
    /// The bytes that all ranks together move in one iteration.
    pub bytes: usize,
    pub way: Way,
    pub transport: String,
    pub fault: Option<String>,
}
