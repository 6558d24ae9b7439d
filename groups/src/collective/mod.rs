//! The course of a reduction, a broadcast, a gather or a scatter.
//!
//! The first algorithm that is possible is the cheapest:
//!
//! 1. GPU memory of one host is mapped by one rank of each GPU, whose kernel does all the work.
//! 2. Short inputs travel with the vote, and each rank's CPU computes its own output.
//! 3. Host memory of one host goes through shared [slots].
//! 4. Anything else goes by messages, in [rounds].

mod calls;
mod pattern;
mod rounds;
mod slots;
mod uneven;

use std::sync::Arc;

use ferrolane::{Error, ErrorKind, Result, Slice};

pub(crate) use self::{
    pattern::{Collective, Kind, Pattern, Task},
    uneven::{Blocks, total},
};
use self::{rounds::Rounds, slots::Slots};
use crate::{
    Order, Workspace,
    agreement::{Call, Notes, Operation, Vote},
    board::Board,
    engine::Engine,
    error::{invalid, malformed},
    exchange::Exchange,
    gpu::{Direct, GpuLocation, Left},
    host,
    job::{Arguments, Buffers, Span},
    mesh::Stop,
    reduction::Reduction,
    sharing::IfMapped,
};

/// What the first collectives of a group set up for the later ones.
#[derive(Default)]
pub(crate) struct Collectives {
    /// The mesh has the same one.
    board: Option<IfMapped<Arc<Board>>>,
    direct: Option<IfMapped<Direct>>,
    slots: Option<IfMapped<Slots>>,
    /// For host and for GPU memory.
    rounds: [Option<Rounds>; 2],
}

/// The call has not been opened. On GPU memory, it has two ranks that cannot map each other.
type NotDirect = Option<(usize, usize)>;

/// What a collective moves.
#[derive(Clone, Copy)]
pub(crate) enum Work<'a> {
    Even(&'a Pattern),
    Uneven(&'a Blocks),
}

/// A collective that this rank can take part in.
pub(crate) struct Prepared<'a> {
    pub call: Call,
    pub work: Work<'a>,
    pub buffers: Buffers<'a>,
    pub order: Order,
    /// The first buffer that has any bytes.
    near: Option<Span<'a>>,
    on_gpu: Option<bool>,
    location: Option<GpuLocation>,
}

impl Prepared<'_> {
    /// A buffer on its GPU.
    pub(crate) fn near(&self) -> Span<'_> {
        self.near.expect("a call on a GPU has a buffer there")
    }

    pub(crate) fn vote(&self, rank: usize) -> Vote {
        Vote::default().call(rank, self.call).memory(rank, self.on_gpu, self.location.as_ref())
    }
}

impl Engine {
    fn collective(
        &mut self,
        collective: Collective,
        (input, output): (Slice<'_>, Slice<'_>),
        order: Order,
    ) -> Result<Option<Left>, Stop> {
        let (rank, pattern) = (self.mesh.rank, Pattern::new(collective, self.mesh.size()));
        let pattern = self.or_refuse(pattern)?;
        let lens = (pattern.input_len(rank), pattern.output_len(rank));
        let prepared = Buffers::exact((input, lens.0), (output, lens.1)).and_then(|buffers| {
            let (Buffers { input, output, .. }, own) = (buffers, pattern.task(rank));
            if input.overlaps(output) && input.address() + own.from != output.address() + own.to {
                return Err(invalid(
                    "the input and the output overlap, but not so that this rank's bytes stay in place",
                ));
            }
            let work = (Call::Collective(collective), Work::Even(&pattern));
            self.prepare_collective(work, (buffers, buffers), order)
        });
        let prepared = self.or_refuse(prepared)?;
        let unmapped = match self.run_directly(&prepared)? {
            Ok(left) => return Ok(left),
            Err(unmapped) => unmapped,
        };
        let (vote, buffers, location) = (prepared.vote(rank), prepared.buffers, &prepared.location);
        if let (Some((from, to)), true) = (unmapped, vote.capturing) {
            self.open(Ok(vote))?;
            return Err(Stop::Agreed(cannot_capture(from, to)));
        }
        location.iter().try_for_each(|it| it.catch_up(&self.mesh))?;
        if Notes::have_room((0..pattern.size).map(|rank| pattern.input_len(rank))) {
            self.with_the_vote(vote, &pattern, buffers)?;
        } else {
            self.open(Ok(vote))?;
            self.in_rounds(&pattern, buffers, location.is_some())?;
        }
        Ok(None)
    }

    fn all_to_all_v(
        &mut self,
        blocks: &Blocks,
        (input, output): (Slice<'_>, Slice<'_>),
        order: Order,
    ) -> Result<Option<Left>, Stop> {
        let prepared = blocks.check(self.mesh.size()).and_then(|()| {
            let used = Buffers::at_least(
                (input, total(&blocks.sends)),
                (output, total(&blocks.receives)),
            )?;
            // A rank that moves no byte may still have to launch the kernel.
            let given =
                Buffers::at_least((input, input.piece().len), (output, output.piece().len))?;
            self.prepare_collective((Call::AllToAllV, Work::Uneven(blocks)), (used, given), order)
        });
        let prepared = self.or_refuse(prepared)?;
        if let Ok(left) = self.run_directly(&prepared)? {
            return Ok(left);
        }
        let (sends, receives) = (uneven::pieces(&blocks.sends), uneven::pieces(&blocks.receives));
        let exchange = Exchange::all_to_all((self.mesh.rank, self.mesh.size()), &sends, &receives);
        let arguments = Arguments::new(input, output, Workspace::Auto, order.stream());
        self.exchange(Operation::AllToAll, exchange, arguments)?;
        if !matches!(order, Order::On(_)) {
            self.finish()?;
        }
        Ok(None)
    }

    /// Makes this rank's error everybody's.
    pub(crate) fn or_refuse<T>(&mut self, own: Result<T>) -> Result<T, Stop> {
        own.map_err(|error| self.open(Err(error.clone())).err().unwrap_or(Stop::Agreed(error)))
    }

    /// The buffers that are `given` say which memory it works on.
    fn prepare_collective<'a>(
        &self,
        (call, work): (Call, Work<'a>),
        (buffers, given): (Buffers<'a>, Buffers<'a>),
        order: Order,
    ) -> Result<Prepared<'a>> {
        let element_size = work.reduction().map_or(1, |it| it.data_type.size());
        let on_gpu = given.check_memory(element_size, order.stream())?;
        let locate = || GpuLocation::of(given, order.stream(), self.gpu.as_ref());
        let location = (on_gpu == Some(true)).then(locate).transpose()?;
        if location.as_ref().is_some_and(|it| it.capturing) && !matches!(order, Order::On(_)) {
            return Err(invalid("a call cannot wait for a stream that is capturing a graph"));
        }
        // The others may be waiting for this rank's GPU.
        let on_gpu = on_gpu.or(matches!(work, Work::Uneven(_)).then_some(false));
        let near = given.in_use().next().map(|(_, span)| span);
        Ok(Prepared { call, work, buffers, order, near, on_gpu, location })
    }

    /// Runs the first algorithm, if it is possible.
    fn run_directly(
        &mut self,
        prepared: &Prepared<'_>,
    ) -> Result<Result<Option<Left>, NotDirect>, Stop> {
        let is_first_on_gpu = prepared.location.is_some() && self.collectives.direct.is_none();
        if self.collectives.board.is_none() || is_first_on_gpu {
            self.set_up(prepared)?;
        }
        let Some(location) = &prepared.location else { return Ok(Err(None)) };
        let mut direct = self.collectives.direct.take().expect("it has been set up");
        let done = match &mut direct {
            Ok(direct) => direct.run(self, prepared, location).map(Ok),
            Err(pair) => Ok(Err(Some(*pair))),
        };
        self.collectives.direct = Some(direct);
        done
    }

    #[cold]
    fn set_up(&mut self, prepared: &Prepared<'_>) -> Result<(), Stop> {
        // So all ranks are here, and none is in another call.
        self.open(Ok(prepared.vote(self.mesh.rank)))?;
        let (rank, size) = (self.mesh.rank, self.mesh.size());
        let board = match &self.collectives.board {
            Some(board) => board.clone(),
            None => {
                let memory = self.sharing.among_all(&self.mesh, Board::len(size))?;
                // SAFETY: the memory is new, and all ranks do this.
                let board = memory.map(|it| Arc::new(unsafe { Board::new(it, rank, size) }));
                self.mesh.board = board.clone().ok();
                self.collectives.board.insert(board).clone()
            }
        };
        if let Some(location) = &prepared.location {
            self.start_gpu(Some(location))?;
            let direct = board.map(|board| Direct::set_up(self, board, prepared));
            self.collectives.direct = Some(direct.unwrap_or_else(|pair| Ok(Err(pair)))?);
        }
        Ok(())
    }

    /// Whether a collective on a stream can return before the other ranks have made it.
    pub(crate) fn only_enqueues(&self) -> bool {
        matches!(self.collectives.direct, Some(Ok(_)))
    }

    fn with_the_vote(
        &mut self,
        vote: Vote,
        pattern: &Pattern,
        buffers: Buffers<'_>,
    ) -> Result<(), Stop> {
        let (rank, input) = (self.mesh.rank, buffers.input.to_vec());
        let vote = self.open(input.map(|input| vote.notes(Notes::of(rank, &input))))?;
        let inputs = vote.notes.by_rank(pattern.size);
        if let Some(peer) = (0..pattern.size).find(|&it| inputs[it].len() != pattern.input_len(it))
        {
            return Err(malformed(peer, "an input of the wrong length").into());
        }
        let mut output = vec![0u8; buffers.output.len];
        let tasks = (0..pattern.size).map(|owner| pattern.task(owner));
        for task in tasks.filter(|task| pattern.writes(task, rank)) {
            let sources = inputs[task.sources].iter().map(|it| it.as_ptr() as usize + task.from);
            let (sources, target) =
                (Vec::from_iter(sources), output.as_mut_ptr() as usize + task.to);
            // SAFETY: the inputs and the output have the lengths that the pattern's tasks need.
            unsafe { host::combine(pattern.reduction(), &sources, &[target], task.len) };
        }
        if !output.is_empty() {
            buffers.output.buffer.write(buffers.output.offset, &output)?;
        }
        Ok(())
    }

    fn in_rounds(
        &mut self,
        pattern: &Pattern,
        buffers: Buffers<'_>,
        on_gpu: bool,
    ) -> Result<(), Stop> {
        let Self { mesh, sharing, collectives: Collectives { slots, rounds, .. }, gpu, .. } = self;
        if !on_gpu && mesh.board.is_some() {
            if slots.is_none() {
                *slots = Some(Slots::set_up(mesh, sharing)?);
            }
            if let Some(Ok(slots)) = slots {
                // SAFETY: the buffers were checked against the pattern.
                return Ok(unsafe { slots.run(mesh, pattern, buffers) }?);
            }
        }
        let mut gpu = gpu.as_mut().filter(|_| on_gpu);
        let rounds = match &mut rounds[usize::from(on_gpu)] {
            Some(rounds) => rounds,
            none => none.insert(Rounds::set_up(mesh, gpu.as_deref_mut())?),
        };
        // SAFETY: the buffers were checked against the pattern, and are of the rounds' memory.
        Ok(unsafe { rounds.run(mesh, gpu.as_deref(), pattern, buffers) }?)
    }
}

impl Work<'_> {
    pub(crate) fn reduction(self) -> Option<Reduction> {
        if let Self::Even(pattern) = self { pattern.reduction() } else { None }
    }
}

pub(crate) fn cannot_capture(from: usize, to: usize) -> Error {
    let message = format!(
        "only direct paths can be captured in a graph, and rank {from} cannot map the memory of \
         rank {to}"
    );
    Error::new(ErrorKind::NoPath, message)
}
