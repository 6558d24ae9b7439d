//! How a grid is split among ranks.

use std::{fmt, ops::Range};

use ferrolane::Result;
use serde::{Deserialize, Serialize};

use super::{
    Axis::{self, X, Y, Z},
    Field, Pencil,
    pencil::{cells, check_element_size},
};
use crate::error::invalid;

/// Where rank `r` sits in a process grid of `P0 x P1`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RankOrder {
    /// At `(r / P1, r % P1)`.
    RowMajor,
    /// At `(r % P0, r / P0)`.
    ColumnMajor,
}

/// A 3-D grid, split into pencils among `P0 x P1` ranks.
///
/// | Pencil | x | y | z |
/// |---|---|---|---|
/// | X | whole | in `P0` parts | in `P1` parts |
/// | Y | in `P0` parts | whole | in `P1` parts |
/// | Z | in `P0` parts | in `P1` parts | whole |
///
/// Where a split is uneven, the first parts are one longer. This is plain data: the calls that
/// take it check it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[must_use]
pub struct Decomposition {
    size: [usize; 3],
    split_size: [usize; 3],
    process_grid: [usize; 2],
    rank_order: RankOrder,
    /// Of each pencil, fastest first.
    pub(super) memory_orders: [[Axis; 3]; 3],
}

impl Decomposition {
    /// Every pencil is stored with x fastest and z slowest, and ranks are in row-major order.
    pub fn new(size: [usize; 3], process_grid: [usize; 2]) -> Self {
        let (rank_order, memory_orders) = (RankOrder::RowMajor, [Axis::ALL; 3]);
        Self { size, split_size: size, process_grid, rank_order, memory_orders }
    }

    /// Stores these pencils with their own axis fastest: x, y, z; then y, z, x; then z, x, y.
    pub fn axis_contiguous(self, pencils: impl IntoIterator<Item = Axis>) -> Self {
        let orders = [[X, Y, Z], [Y, Z, X], [Z, X, Y]];
        pencils.into_iter().fold(self, |all, pencil| all.memory_order(pencil, orders[pencil]))
    }

    /// Stores one pencil's axes in this order, fastest first.
    pub fn memory_order(mut self, pencil: Axis, order: [Axis; 3]) -> Self {
        self.memory_orders[pencil] = order;
        self
    }

    /// Sets how ranks are numbered.
    pub fn rank_order(self, rank_order: RankOrder) -> Self {
        Self { rank_order, ..self }
    }

    /// Splits this smaller size instead, and gives the rest of each axis to its last part.
    pub fn split_size(self, split_size: [usize; 3]) -> Self {
        Self { split_size, ..self }
    }

    pub(crate) fn with_process_grid(self, process_grid: [usize; 2]) -> Self {
        Self { process_grid, ..self }
    }

    /// The cells along x, y and z.
    pub fn size(&self) -> [usize; 3] {
        self.size
    }

    /// `P0` and `P1`.
    pub fn process_grid(&self) -> [usize; 2] {
        self.process_grid
    }

    /// Says why it cannot be split among this many ranks, if it cannot. It is enough that the
    /// pencils along one axis can.
    pub fn check(&self, ranks: usize) -> Result<()> {
        let (Self { size, split_size, .. }, [p0, p1]) = (self, self.process_grid);
        if p0.checked_mul(p1) != Some(ranks) || ranks == 0 {
            return Err(invalid(format!(
                "a process grid of {p0} x {p1} does not fit {ranks} ranks"
            )));
        }
        if cells(*size).is_none() {
            return Err(invalid(format!("a grid of {size:?} has too many cells")));
        }
        if let Some(axis) = Axis::ALL.into_iter().find(|&axis| split_size[axis] > size[axis]) {
            let (split, size) = (split_size[axis], size[axis]);
            return Err(invalid(format!(
                "the split size along {axis} is {split}, which is over the grid's {size}"
            )));
        }
        for pencil in Axis::ALL {
            let order = self.memory_orders[pencil];
            if !Axis::ALL.iter().all(|axis| order.contains(axis)) {
                let message =
                    format!("the {pencil} pencil's memory order {order:?} repeats an axis");
                return Err(invalid(message));
            }
        }
        // A flat grid has only one pencil that can be split, and its others are never used.
        self.check_pencil(X)
            .or_else(|why| self.check_pencil(Y).or(self.check_pencil(Z)).or(Err(why)))
    }

    fn check_pencil(&self, pencil: Axis) -> Result<()> {
        for axis in Axis::ALL {
            let (cells, parts) = (self.split_size[axis], self.parts(pencil, axis));
            if cells < parts {
                return Err(invalid(format!(
                    "some {pencil} pencil would be empty: {cells} cells along {axis} are split \
                     among {parts} ranks"
                )));
            }
        }
        Ok(())
    }

    /// What `rank` stores of a field.
    pub fn pencil(&self, rank: usize, field: Field) -> Result<Pencil> {
        self.check(self.ranks())?;
        if rank >= self.ranks() {
            return Err(invalid(format!("there is no rank {rank} among {}", self.ranks())));
        }
        self.check_pencil(field.axis)?;
        check_element_size(field.element_size)?;
        let interior = self.interior(rank, field.axis);
        let shape = interior.each_ref().map(Range::len);
        let (stored_shape, memory_order) =
            (field.stored_shape(shape)?, self.memory_orders[field.axis]);
        let (mut strides, mut stride) = ([0; 3], 1);
        for axis in memory_order {
            strides[axis] = stride;
            stride *= stored_shape[axis];
        }
        let (start, Field { halo, element_size, .. }) = (interior.map(|cells| cells.start), field);
        Ok(Pencil { start, shape, halo, stored_shape, strides, memory_order, element_size })
    }

    pub(super) fn ranks(&self) -> usize {
        self.process_grid[0].saturating_mul(self.process_grid[1])
    }

    /// The dimension of the process grid that splits `axis` in this pencil.
    pub(super) fn splitter(pencil: Axis, axis: Axis) -> Option<usize> {
        Axis::ALL.into_iter().filter(|&other| other != pencil).position(|other| other == axis)
    }

    pub(super) fn parts(&self, pencil: Axis, axis: Axis) -> usize {
        Self::splitter(pencil, axis).map_or(1, |dimension| self.process_grid[dimension])
    }

    pub(super) fn place_of(&self, rank: usize) -> [usize; 2] {
        let [p0, p1] = self.process_grid;
        match self.rank_order {
            RankOrder::RowMajor => [rank / p1, rank % p1],
            RankOrder::ColumnMajor => [rank % p0, rank / p0],
        }
    }

    /// The rank that sits where `rank` does, but at `index` in one dimension.
    pub(super) fn rank_beside(&self, rank: usize, dimension: usize, index: usize) -> usize {
        let (mut place, [p0, p1]) = (self.place_of(rank), self.process_grid);
        place[dimension] = index;
        match self.rank_order {
            RankOrder::RowMajor => place[0] * p1 + place[1],
            RankOrder::ColumnMajor => place[0] + place[1] * p0,
        }
    }

    fn part(&self, axis: Axis, parts: usize, index: usize) -> Range<usize> {
        let (each, longer) = (self.split_size[axis] / parts, self.split_size[axis] % parts);
        let start = |index: usize| index * each + index.min(longer);
        start(index)..if index + 1 == parts { self.size[axis] } else { start(index + 1) }
    }

    /// The global cells of a rank's pencil.
    pub(super) fn interior(&self, rank: usize, pencil: Axis) -> [Range<usize>; 3] {
        let place = self.place_of(rank);
        Axis::ALL.map(|axis| {
            let index = Self::splitter(pencil, axis).map_or(0, |dimension| place[dimension]);
            self.part(axis, self.parts(pencil, axis), index)
        })
    }

    /// The shortest and the longest part of `axis` in this pencil.
    pub(super) fn part_lengths(&self, pencil: Axis, axis: Axis) -> (usize, usize) {
        let parts = self.parts(pencil, axis);
        let len = |index| self.part(axis, parts, index).len();
        // Lengths fall from the first part on, but the last may have been given more.
        let last = len(parts - 1);
        (len(parts.saturating_sub(2)).min(last), len(0).max(last))
    }
}

impl fmt::Display for Decomposition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([x, y, z], [p0, p1]) = (self.size, self.process_grid);
        write!(f, "{x} x {y} x {z} cells on {p0} x {p1} ranks")?;
        if self.rank_order == RankOrder::ColumnMajor {
            f.write_str(" in column-major order")?;
        }
        if self.split_size != self.size {
            write!(f, ", split as {:?}", self.split_size)?;
        }
        if self.memory_orders != [Axis::ALL; 3] {
            write!(f, ", stored as {:?}", self.memory_orders)?;
        }
        Ok(())
    }
}
