//! The reductions, broadcasts, gathers and scatters of a [`Group`].

use ferrolane::{Result, Slice};

use super::{Blocks, Collective, Kind};
use crate::{DataType, Group, Order, ReduceOp, gpu::Left, reduction::Reduction};

/// A buffer's length says how much is moved, so it must be exact. A buffer that only the root needs
/// is ignored on the other ranks, and may be [`Slice::EMPTY`] there.
///
/// The input and the output may overlap only so that this rank's own bytes stay where they are: the
/// two are the same range, or the shorter one is this rank's block of the longer one.
///
/// With [`Order::On`], a call on GPU memory that the ranks can map returns without waiting for them.
/// If it then fails, the group is broken, and the next call or [`synchronize`](Self::synchronize)
/// has the error. Any other call returns when it has finished.
impl Group {
    /// Combines the inputs of all ranks element by element, and stores the result in every output.
    pub fn all_reduce<'a>(
        &self,
        input: impl Into<Slice<'a>>,
        output: impl Into<Slice<'a>>,
        (data_type, op): (DataType, ReduceOp),
        order: impl Into<Order>,
    ) -> Result<()> {
        let kind = Kind::AllReduce(Reduction { data_type, op });
        self.collective(kind, (input.into(), output.into()), order.into())
    }

    /// [`all_reduce`](Self::all_reduce), but only the root gets the result.
    pub fn reduce<'a>(
        &self,
        input: impl Into<Slice<'a>>,
        output: impl Into<Slice<'a>>,
        (data_type, op): (DataType, ReduceOp),
        root: usize,
        order: impl Into<Order>,
    ) -> Result<()> {
        let kind = Kind::Reduce(Reduction { data_type, op }, root);
        self.collective(kind, (input.into(), output.into()), order.into())
    }

    /// Combines inputs that have a block for each rank, and gives each rank its block of the result.
    pub fn reduce_scatter<'a>(
        &self,
        input: impl Into<Slice<'a>>,
        output: impl Into<Slice<'a>>,
        (data_type, op): (DataType, ReduceOp),
        order: impl Into<Order>,
    ) -> Result<()> {
        let kind = Kind::ReduceScatter(Reduction { data_type, op });
        self.collective(kind, (input.into(), output.into()), order.into())
    }

    /// Copies the root's data over that of all other ranks.
    pub fn broadcast<'a>(
        &self,
        data: impl Into<Slice<'a>>,
        root: usize,
        order: impl Into<Order>,
    ) -> Result<()> {
        let data = data.into();
        self.collective(Kind::Broadcast(root), (data, data), order.into())
    }

    /// Stores the inputs of all ranks, one after another, in every output.
    pub fn all_gather<'a>(
        &self,
        input: impl Into<Slice<'a>>,
        output: impl Into<Slice<'a>>,
        order: impl Into<Order>,
    ) -> Result<()> {
        self.collective(Kind::AllGather, (input.into(), output.into()), order.into())
    }

    /// [`all_gather`](Self::all_gather), but only the root gets the result.
    pub fn gather<'a>(
        &self,
        input: impl Into<Slice<'a>>,
        output: impl Into<Slice<'a>>,
        root: usize,
        order: impl Into<Order>,
    ) -> Result<()> {
        self.collective(Kind::Gather(root), (input.into(), output.into()), order.into())
    }

    /// Gives each rank its block of the root's input.
    pub fn scatter<'a>(
        &self,
        input: impl Into<Slice<'a>>,
        output: impl Into<Slice<'a>>,
        root: usize,
        order: impl Into<Order>,
    ) -> Result<()> {
        self.collective(Kind::Scatter(root), (input.into(), output.into()), order.into())
    }

    /// Sends each rank its block of the input, and receives each rank's in its block of the output.
    ///
    /// The blocks lie side by side, and the lists have their lengths by rank. The buffers may be
    /// longer, and may overlap in any way. On a GPU one of them must have a byte. Unlike
    /// [`all_to_all`](Self::all_to_all) it makes no plan there, so it suits buffers that change.
    pub fn all_to_all_v<'a>(
        &self,
        (input, sends): (impl Into<Slice<'a>>, &[usize]),
        (output, receives): (impl Into<Slice<'a>>, &[usize]),
        order: impl Into<Order>,
    ) -> Result<()> {
        let blocks = Blocks { sends: sends.into(), receives: receives.into() };
        let (slices, order) = ((input.into(), output.into()), order.into());
        self.watch(self.in_step(|engine| engine.all_to_all_v(&blocks, slices, order))?)
    }

    /// Whether collectives on a stream are known to return without waiting for the other ranks.
    #[doc(hidden)]
    pub fn only_enqueues(&self) -> bool {
        self.in_step(|engine| Ok(engine.only_enqueues())).unwrap_or(false)
    }

    fn collective(&self, kind: Kind, slices: (Slice<'_>, Slice<'_>), order: Order) -> Result<()> {
        let is_scatter = matches!(kind, Kind::ReduceScatter(_) | Kind::Scatter(_));
        let len = if is_scatter { slices.1 } else { slices.0 }.piece().len;
        self.watch(
            self.in_step(|engine| engine.collective(Collective { kind, len }, slices, order))?,
        )
    }

    fn watch(&self, left: Option<Left>) -> Result<()> {
        let Some(mut left) = left else { return Ok(()) };
        let watched = self.peers.watchdog.add(self, Box::new(move |group| left.is_pending(group)));
        watched.map_err(|error| self.abort(error))
    }
}
