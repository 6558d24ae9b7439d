//! Put, get, atomics, flush and fence.

use std::{
    borrow::Cow,
    hint::black_box,
    sync::{
        Arc,
        atomic::{Ordering, fence},
    },
};

use super::{
    batch::Batch,
    indirect,
    request::{Convert, UNIT},
    stream::When,
};
use crate::{
    Access, AtomicOp, Blocks, Buffer, Endpoint, Error, ErrorKind, Indices, Piece, RemoteBlocks,
    RemoteRegion, RemoteSlice, Request, Result, Slice, Word,
    base::{check_alignment, check_pairs, check_pieces, check_range},
    lane::Operand,
    memory::{Checked, Storage, check_apart},
    request::Continuation,
    select::Purpose,
    transfer::{RangeMove, Started, is_long_batch, start_operation},
    uct,
    uct::{Layout, Span},
    worker::{Engine, Locked},
};

/// A transfer whose ranges have been checked.
#[derive(Clone, Copy)]
pub(super) struct Move<'a> {
    pub purpose: Purpose,
    pub region: &'a RemoteRegion,
    /// `None` if it has no bytes.
    pub operand: Option<Operand<'a>>,
}

impl<'a> Move<'a> {
    #[inline(always)]
    fn new(
        purpose: Purpose,
        local: &'a Arc<Storage>,
        region: &'a RemoteRegion,
        layout: Layout<'a>,
        bytes: usize,
    ) -> Result<Self> {
        check_apart(local, (region.info(), region.placement()), layout)?;
        let operand = (bytes > 0).then_some(Operand::Move { local, layout, bytes });
        Ok(Self { purpose, region, operand })
    }
}

const fn purpose_of(gets: bool) -> Purpose {
    if gets { Purpose::Get } else { Purpose::Put }
}

#[inline(always)]
fn name_of(purpose: Purpose) -> &'static str {
    if purpose == Purpose::Get { "get" } else { "put" }
}

/// One-sided transfers. The peer need not call the library.
///
/// Each is checked in full before any byte moves, and ends when its bytes are in their destination.
/// Those in flight together land in any order, unless a [`fence`](Self::fence) is between them.
/// Lists are copied, or used up, before the call returns.
///
/// One whose sources overlap its destinations is refused with [`ErrorKind::InvalidArgument`]. That
/// can happen within a process, or with a [mapping](RemoteRegion::map).
impl Endpoint {
    /// Copies `local` to the peer's memory at `remote`.
    #[inline]
    pub fn put<'a>(
        &self,
        local: impl Into<Slice<'a>>,
        remote: impl Into<RemoteSlice<'a>>,
    ) -> Result<Request> {
        self.move_range::<false>(local.into(), remote.into())
    }

    /// Fills `local` from the peer's memory at `remote`.
    #[inline]
    pub fn get<'a>(
        &self,
        local: impl Into<Slice<'a>>,
        remote: impl Into<RemoteSlice<'a>>,
    ) -> Result<Request> {
        self.move_range::<true>(local.into(), remote.into())
    }

    /// Copies each local piece to the remote piece at the same place in its list.
    pub fn put_list(
        &self,
        local: &Buffer,
        from: &[Piece],
        remote: &RemoteRegion,
        to: &[Piece],
    ) -> Result<Request> {
        self.start_list(self.pieces(Purpose::Put, (local, from), (remote, to))?)
    }

    /// Fills each local piece from the remote piece at the same place in its list.
    pub fn get_list(
        &self,
        local: &Buffer,
        to: &[Piece],
        remote: &RemoteRegion,
        from: &[Piece],
    ) -> Result<Request> {
        self.start_list(self.pieces(Purpose::Get, (local, to), (remote, from))?)
    }

    /// Copies local block `from[n]` to remote block `to[n]`, for each `n`. This is the fastest form
    /// of list.
    pub fn put_blocks(
        &self,
        local: &Blocks,
        from: &[u32],
        remote: &RemoteBlocks,
        to: &[u32],
    ) -> Result<Request> {
        self.start_list(self.blocks(Purpose::Put, (local, from), (remote, to))?)
    }

    /// Fills local block `to[n]` from remote block `from[n]`, for each `n`.
    pub fn get_blocks(
        &self,
        local: &Blocks,
        to: &[u32],
        remote: &RemoteBlocks,
        from: &[u32],
    ) -> Result<Request> {
        self.start_list(self.blocks(Purpose::Get, (local, to), (remote, from))?)
    }

    /// [`put_blocks`](Self::put_blocks) with indices that may be in a buffer, on either side or both.
    ///
    /// Such indices are read when the transfer starts, and must not change until it has ended. If a
    /// GPU makes the copy, it reads them where they are. One that is out of range fails the request
    /// with [`ErrorKind::OutOfRange`]. Its pair of blocks is not moved, and the others may be.
    ///
    /// In these cases the host reads the indices instead, so a graph cannot capture the transfer:
    /// - The path is staged, is `tcp`, or goes from host to host, or `cuda_copy_mode` is `calls`.
    /// - The local and the remote blocks may be the same memory, as in a copy within one cache.
    /// - The blocks have gaps inside them, or uneven steps between them.
    /// - The indices are misaligned, on another GPU, or in host memory.
    pub fn put_blocks_indirect<'a>(
        &self,
        local: &Blocks,
        from: impl Into<Indices<'a>>,
        remote: &RemoteBlocks,
        to: impl Into<Indices<'a>>,
    ) -> Result<Request> {
        indirect::start(
            (self, When::Now, true),
            Purpose::Put,
            (local, from.into()),
            (remote, to.into()),
        )
    }

    /// [`get_blocks`](Self::get_blocks), with indices as for
    /// [`put_blocks_indirect`](Self::put_blocks_indirect).
    pub fn get_blocks_indirect<'a>(
        &self,
        local: &Blocks,
        to: impl Into<Indices<'a>>,
        remote: &RemoteBlocks,
        from: impl Into<Indices<'a>>,
    ) -> Result<Request> {
        indirect::start(
            (self, When::Now, true),
            Purpose::Get,
            (local, to.into()),
            (remote, from.into()),
        )
    }

    /// Ends when all earlier puts, gets and atomics have.
    ///
    /// It fails if the peer has failed, or with an error since the last flush that nobody has read.
    pub fn flush(&self) -> Request {
        // A copy by the CPU may still be in its store buffer.
        fence(Ordering::SeqCst);
        Request::start(&self.shared, UNIT, |Engine { io, .. }| {
            io.peers.flush(&mut io.requests, &self.link)
        })
    }

    /// Makes later puts, gets and atomics start only when all earlier ones have ended. It does not
    /// block.
    pub fn fence(&self) {
        fence(Ordering::SeqCst);
        self.shared.with_engine(|engine| {
            engine.io.peers.connections.get_mut(self.link.id).map(|conn| conn.order.fence())
        });
    }

    /// Returns the handle through which to post a batch of lists with this many bytes in all. For a
    /// large batch, it leaves most of the CPU's copying to later polls, so that the caller can
    /// answer Ctrl-C.
    #[doc(hidden)]
    pub fn for_batch(&self, bytes: usize) -> Cow<'_, Self> {
        let mut handle = Cow::Borrowed(self);
        if is_long_batch(bytes) {
            handle.to_mut().is_paced = true;
        }
        handle
    }

    /// Starts a batch that was made for this endpoint.
    #[doc(hidden)]
    pub fn start_batch(&self, batch: &Batch<'_>) -> Result<Request> {
        batch.start(|transfer| self.start_list(transfer))
    }

    pub(super) fn start_list(&self, transfer: Move<'_>) -> Result<Request> {
        if self.is_paced
            && let Move { purpose, region, operand: Some(operand @ Operand::Move { local, .. }) } =
                transfer
            && local.is_host()
            && region.memory_type().is_host()
        {
            self.check_region(purpose, region)?;
            local.require_allocated()?;
            let mut engine = self.shared.lock()?;
            engine.io.keys.leases[region.lease()].require_live()?;
            engine.io.peers.connections.open(&self.link)?;
            // Claim the polling, or the service thread would start copying between two posts.
            engine.take_over();
            let transfer = (region.lease(), purpose, operand);
            let (_, operation) = engine.io.spawn_operation(transfer, Continuation::Operation);
            return Ok(Request::new(&self.shared, &mut engine, operation.request, UNIT));
        }
        self.start_unordered(transfer)
    }

    #[inline(always)]
    fn move_range<const GETS: bool>(
        &self,
        local: Slice<'_>,
        remote: RemoteSlice<'_>,
    ) -> Result<Request> {
        match remote.region.memory_type().is_host() {
            true => self.move_host_range::<GETS>(local, remote),
            false => self.move_device_range::<GETS>(local, remote),
        }
    }

    #[inline(never)]
    fn move_host_range<const GETS: bool>(
        &self,
        local: Slice<'_>,
        remote: RemoteSlice<'_>,
    ) -> Result<Request> {
        self.start_unordered(self.range(purpose_of(GETS), local, remote)?)
    }

    #[inline(never)]
    fn move_device_range<const GETS: bool>(
        &self,
        local: Slice<'_>,
        remote: RemoteSlice<'_>,
    ) -> Result<Request> {
        let Move { purpose, region, operand } = self.range(purpose_of(GETS), local, remote)?;
        let Some(Operand::Move { local, layout: Layout::Range(span), .. }) = operand else {
            return self.move_nothing(purpose, region);
        };
        local.admit(name_of(purpose))?;
        self.check_region(purpose, region)?;
        let transfer = RangeMove { lease: region.lease(), purpose, local, span };
        let mut engine = self.shared.lock()?;
        let Some(id) = engine.io.join_bundle(transfer) else {
            // Handing over a real copy lets the compiler keep the original in registers.
            let span = Span { len: black_box(span.len), ..span };
            return self.start_outside_bundle(engine, RangeMove { span, ..transfer });
        };
        engine.unlock_settled();
        Ok(Request::pending(&self.shared, id, UNIT))
    }

    #[inline(never)]
    fn start_outside_bundle(&self, mut engine: Locked<'_>, it: RangeMove<'_>) -> Result<Request> {
        let started = match engine.io.open_bundle(it) {
            Some(id) => Started::Pending(id),
            None => start_operation(&mut engine.io, it.lease, it.purpose, it.operand())?,
        };
        Ok(match started {
            Started::Done(_) => Request::ready(Ok(())),
            Started::Pending(id) => Request::new(&self.shared, &mut engine, id, UNIT),
        })
    }

    #[inline(always)]
    pub(super) fn range<'a>(
        &self,
        purpose: Purpose,
        local: Slice<'a>,
        RemoteSlice { region, offset }: RemoteSlice<'a>,
    ) -> Result<Move<'a>> {
        let local = local.check(self.shared.domains(), purpose == Purpose::Get)?;
        let len = local.map_or(0, |local| local.piece.len);
        check_range("region", Piece::new(offset, len), region.len())?;
        let Some(Checked { storage, piece }) = local else {
            return Ok(Move { purpose, region, operand: None });
        };
        let layout = Layout::Range(Span { local: piece.offset, remote: offset, len });
        Move::new(purpose, storage, region, layout, len)
    }

    pub(super) fn pieces<'a>(
        &self,
        purpose: Purpose,
        (buffer, local): (&'a Buffer, &'a [Piece]),
        (region, remote): (&'a RemoteRegion, &'a [Piece]),
    ) -> Result<Move<'a>> {
        let storage = buffer.usable(self.shared.domains(), purpose == Purpose::Get)?;
        check_pairs(local, remote)?;
        check_pieces("buffer", local, buffer.len())?;
        let bytes = check_pieces("region", remote, region.len())?;
        Move::new(purpose, storage, region, Layout::Pieces { local, remote }, bytes)
    }

    pub(super) fn blocks<'a>(
        &self,
        purpose: Purpose,
        (ours, local): (&'a Blocks, &'a [u32]),
        (theirs, remote): (&'a RemoteBlocks, &'a [u32]),
    ) -> Result<Move<'a>> {
        let storage = ours.buffer.usable(self.shared.domains(), purpose == Purpose::Get)?;
        let (layout, bytes) = ours.stride.pair(local, (theirs.stride, remote), ["remote"; 2])?;
        Move::new(purpose, storage, &theirs.region, layout, bytes)
    }

    /// Starts a transfer that is not ordered with a stream.
    #[inline(always)]
    fn start_unordered(&self, transfer: Move<'_>) -> Result<Request> {
        if let Some(Operand::Move { local, .. }) = transfer.operand {
            local.admit(name_of(transfer.purpose))?;
        }
        self.start_move(transfer)
    }

    #[inline(always)]
    pub(super) fn start_move(
        &self,
        Move { purpose, region, operand }: Move<'_>,
    ) -> Result<Request> {
        let Some(operand) = operand else { return self.move_nothing(purpose, region) };
        self.start(purpose, region, operand, (|_| (), UNIT))
    }

    fn move_nothing(&self, purpose: Purpose, region: &RemoteRegion) -> Result<Request> {
        self.check_region(purpose, region)?;
        self.shared.lock()?.io.keys.leases[region.lease()].require_live()?;
        Ok(Request::ready(Ok(())))
    }

    #[inline(always)]
    pub(super) fn check_region(&self, purpose: Purpose, region: &RemoteRegion) -> Result<()> {
        if !Arc::ptr_eq(region.link(), &self.link) {
            let message = "the region was imported through another endpoint";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        if purpose != Purpose::Get && region.access() == Access::ReadOnly {
            return Err(Error::new(ErrorKind::PermissionDenied, "the key is read-only"));
        }
        Ok(())
    }

    /// `at_once` makes the request's value if the operation ends within this call, and `later` if
    /// not.
    #[inline(always)]
    pub(super) fn start<T>(
        &self,
        purpose: Purpose,
        region: &RemoteRegion,
        operand: Operand<'_>,
        (at_once, later): (impl FnOnce(u64) -> T, Convert<T>),
    ) -> Result<Request<T>> {
        self.check_region(purpose, region)?;
        let mut engine = self.shared.lock()?;
        Ok(match start_operation(&mut engine.io, region.lease(), purpose, operand)? {
            Started::Done(word) => {
                engine.unlock_settled();
                Request::ready(Ok(at_once(word)))
            }
            Started::Pending(id) => Request::new(&self.shared, &mut engine, id, later),
        })
    }

    /// Changes one aligned word of the peer's memory, and ends with its old value.
    ///
    /// Atomics on one word are atomic with each other whichever transports carry them, since they
    /// all run where the memory is: on its host's CPUs, or on its GPU.
    #[inline]
    pub fn atomic<'a, W: Word>(
        &self,
        remote: impl Into<RemoteSlice<'a>>,
        op: AtomicOp<W>,
    ) -> Result<Request<W>> {
        let RemoteSlice { region, offset } = remote.into();
        let word = Piece::new(offset, W::WIDTH.bytes());
        check_range("region", word, region.len())?;
        check_alignment(region.info().origin.plus(offset).address, word)?;
        let (op, operand, expected) = match op {
            AtomicOp::Add(operand) => (uct::AtomicOp::Add, operand, 0),
            AtomicOp::And(operand) => (uct::AtomicOp::And, operand, 0),
            AtomicOp::Or(operand) => (uct::AtomicOp::Or, operand, 0),
            AtomicOp::Xor(operand) => (uct::AtomicOp::Xor, operand, 0),
            AtomicOp::Swap(operand) => (uct::AtomicOp::Swap, operand, 0),
            AtomicOp::CompareSwap { expected, new } => {
                (uct::AtomicOp::CompareSwap, new, expected.into())
            }
        };
        let atomic = uct::Atomic { op, width: W::WIDTH, offset, operand: operand.into(), expected };
        let later: Convert<W> = |outcome, _| W::truncate(outcome.into_word());
        self.start(Purpose::Atomic, region, Operand::Atomic(&atomic), (W::truncate, later))
    }
}
