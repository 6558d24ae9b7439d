//! The reductions, broadcasts, gathers and scatters of a [`Group`].

use ferrolane::{Result, Slice, Stream};

use super::{Collective, Kind};
use crate::{DataType, Group, ReduceOp, reduction::Reduction};

/// A buffer's length says how much is moved, so it must be exact. A buffer that only the root needs
/// is ignored on the other ranks, and may be [`Slice::EMPTY`] there.
///
/// The input and the output may overlap only so that this rank's own bytes stay where they are: the
/// two are the same range, or the shorter one is this rank's block of the longer one.
impl Group {
    /// Combines the inputs of all ranks element by element, and stores the result in every output.
    pub fn all_reduce<'a>(
        &self,
        input: impl Into<Slice<'a>>,
        output: impl Into<Slice<'a>>,
        (data_type, op): (DataType, ReduceOp),
        stream: Option<Stream>,
    ) -> Result<()> {
        let kind = Kind::AllReduce(Reduction { data_type, op });
        self.collective(kind, (input.into(), output.into()), stream)
    }

    /// [`all_reduce`](Self::all_reduce), but only the root gets the result.
    pub fn reduce<'a>(
        &self,
        input: impl Into<Slice<'a>>,
        output: impl Into<Slice<'a>>,
        (data_type, op): (DataType, ReduceOp),
        root: usize,
        stream: Option<Stream>,
    ) -> Result<()> {
        let kind = Kind::Reduce(Reduction { data_type, op }, root);
        self.collective(kind, (input.into(), output.into()), stream)
    }

    /// Combines inputs that have a block for each rank, and gives each rank its block of the result.
    pub fn reduce_scatter<'a>(
        &self,
        input: impl Into<Slice<'a>>,
        output: impl Into<Slice<'a>>,
        (data_type, op): (DataType, ReduceOp),
        stream: Option<Stream>,
    ) -> Result<()> {
        let kind = Kind::ReduceScatter(Reduction { data_type, op });
        self.collective(kind, (input.into(), output.into()), stream)
    }

    /// Copies the root's data over that of all other ranks.
    pub fn broadcast<'a>(
        &self,
        data: impl Into<Slice<'a>>,
        root: usize,
        stream: Option<Stream>,
    ) -> Result<()> {
        let data = data.into();
        self.collective(Kind::Broadcast(root), (data, data), stream)
    }

    /// Stores the inputs of all ranks, one after another, in every output.
    pub fn all_gather<'a>(
        &self,
        input: impl Into<Slice<'a>>,
        output: impl Into<Slice<'a>>,
        stream: Option<Stream>,
    ) -> Result<()> {
        self.collective(Kind::AllGather, (input.into(), output.into()), stream)
    }

    /// [`all_gather`](Self::all_gather), but only the root gets the result.
    pub fn gather<'a>(
        &self,
        input: impl Into<Slice<'a>>,
        output: impl Into<Slice<'a>>,
        root: usize,
        stream: Option<Stream>,
    ) -> Result<()> {
        self.collective(Kind::Gather(root), (input.into(), output.into()), stream)
    }

    /// Gives each rank its block of the root's input.
    pub fn scatter<'a>(
        &self,
        input: impl Into<Slice<'a>>,
        output: impl Into<Slice<'a>>,
        root: usize,
        stream: Option<Stream>,
    ) -> Result<()> {
        self.collective(Kind::Scatter(root), (input.into(), output.into()), stream)
    }

    fn collective(
        &self,
        kind: Kind,
        (input, output): (Slice<'_>, Slice<'_>),
        stream: Option<Stream>,
    ) -> Result<()> {
        let is_scatter = matches!(kind, Kind::ReduceScatter(_) | Kind::Scatter(_));
        let len = if is_scatter { output } else { input }.piece().len;
        self.in_step(|engine| engine.collective(Collective { kind, len }, (input, output), stream))
    }
}
