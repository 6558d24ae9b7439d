//! Runs a collective by messages, in rounds that each move one slot's worth of every task.
//!
//! First each source hands its part to the task's owner, which combines the parts. Then the owner
//! hands the result to the targets. So a rank sends and receives less than twice its data, however
//! many ranks there are. While it combines one round, the next one's parts and the last one's results
//! are under way.
//!
//! The workspace has a half for the even rounds and one for the odd ones, each with a slot for every
//! rank's part. A rank's own slot has its result, unless its output does.

use ferrolane::{Buffer, MemoryType, Received, Result, Slice};

use super::{Pattern, Task};
use crate::{
    agreement::{Vote, agree},
    gpu::Gpu,
    host,
    job::{Buffers, address},
    mesh::{Mesh, Posted, Stop},
};

const HOST_ROUND: usize = 4 << 20;
const GPU_ROUND: usize = 16 << 20;
/// A slot is a multiple of this.
const SLOT_UNIT: usize = 64 << 10;

pub(super) struct Rounds {
    workspace: Buffer,
    slot_len: usize,
}

/// The messages of one half of a round.
type Messages = (Posted<()>, Posted<Received>);

impl Rounds {
    /// With a GPU, it is for that GPU's memory.
    #[cold]
    pub(super) fn set_up(mesh: &Mesh, gpu: Option<&mut Gpu>) -> Result<Self, Stop> {
        let round = if gpu.is_some() { GPU_ROUND } else { HOST_ROUND };
        let slot_len = round.div_ceil(mesh.size()).next_multiple_of(SLOT_UNIT);
        let len = 2 * mesh.size() * slot_len;
        let workspace = match gpu {
            Some(gpu) => gpu
                .load_reductions()
                .and_then(|()| mesh.context.alloc_on(MemoryType::Cuda, len, gpu.ordinal())),
            None => mesh.context.alloc(MemoryType::Host, len),
        };
        let workspace = workspace.map_err(|it| it.context("the collectives cannot be set up"));
        agree(mesh, workspace.clone().map(|_| Vote::default()))?;
        Ok(Self { workspace: workspace?, slot_len })
    }

    /// # Safety
    /// The buffers have the pattern's lengths, and are of the memory that this was set up for.
    pub(super) unsafe fn run(
        &self,
        mesh: &Mesh,
        gpu: Option<&Gpu>,
        pattern: &Pattern,
        buffers: Buffers<'_>,
    ) -> Result<()> {
        let round = |number| Round { rounds: self, mesh, pattern, buffers, number };
        let wait = |(sends, receives)| mesh.wait_for_all(sends, receives);
        let (mut parts, mut results) = (round(0).hand_in()?, <[Messages; 2]>::default());
        for number in 0..pattern.task(0).len.div_ceil(self.slot_len) {
            wait(std::mem::replace(&mut parts, round(number + 1).hand_in()?))?;
            wait(std::mem::take(&mut results[number % 2]))?;
            // SAFETY: the caller vouches for the buffers, and no message is using this round's slots.
            unsafe { round(number).combine(gpu) }?;
            results[number % 2] = round(number).hand_out()?;
        }
        results.into_iter().try_for_each(wait)
    }
}

/// One past the last has no messages.
struct Round<'a> {
    rounds: &'a Rounds,
    mesh: &'a Mesh,
    pattern: &'a Pattern,
    buffers: Buffers<'a>,
    number: usize,
}

impl Round<'_> {
    fn task(&self, owner: usize) -> Task {
        self.pattern.task(owner).part(self.number * self.rounds.slot_len, self.rounds.slot_len)
    }

    fn slot_offset(&self, rank: usize) -> usize {
        (self.number % 2 * self.pattern.size + rank) * self.rounds.slot_len
    }

    fn slot(&self, rank: usize, len: usize) -> Slice<'_> {
        self.rounds.workspace.slice(self.slot_offset(rank), len)
    }

    /// Each rank starts with the one after it, so that not all turn to the same one at once.
    fn post<'a>(
        &self,
        outgoing: impl Fn(usize) -> Option<Slice<'a>>,
        incoming: impl Fn(usize) -> Option<Slice<'a>>,
    ) -> Result<Messages> {
        let Self { mesh, pattern: Pattern { size, .. }, .. } = self;
        let peers = (1..*size).map(|step| (mesh.rank + step) % size);
        let receive = |peer| Some((peer, mesh.receive(peer, incoming(peer)?)));
        let receives = Posted::new(peers.clone().filter_map(receive))?;
        let send = |peer| Some((peer, mesh.send(peer, outgoing(peer)?)));
        Ok((Posted::new(peers.filter_map(send))?, receives))
    }

    fn hand_in(&self) -> Result<Messages> {
        let (rank, input, own) = (self.mesh.rank, self.buffers.input, self.task(self.mesh.rank));
        let part_for = |peer| Some(self.task(peer)).filter(|task| task.reads(rank));
        self.post(
            |peer| part_for(peer).map(|task| input.slice(task.from, task.len)),
            |peer| own.reads(peer).then(|| self.slot(peer, own.len)),
        )
    }

    /// Where this rank's task puts its result.
    fn result(&self, own: &Task) -> Slice<'_> {
        match self.pattern.writes(own, self.mesh.rank) {
            true => self.buffers.output.slice(own.to, own.len),
            false => self.slot(self.mesh.rank, own.len),
        }
    }

    /// # Safety
    /// That of [`Rounds::run`].
    unsafe fn combine(&self, gpu: Option<&Gpu>) -> Result<()> {
        let (rank, reduction) = (self.mesh.rank, self.pattern.reduction());
        let (own, slot_len) = (self.task(rank), self.rounds.slot_len);
        let result = self.result(&own);
        let Some(buffer) = result.buffer().filter(|_| own.len > 0) else { return Ok(()) };
        let target = address(buffer) + result.piece().offset;
        let input = self.buffers.input.address() + own.from;
        let slots = address(&self.rounds.workspace) + self.slot_offset(0);
        if let Some(gpu) = gpu {
            // SAFETY: the task lies in the buffers, and fits a slot.
            return unsafe {
                gpu.combine(rank, (reduction, &own), (input, (slots, slot_len)), target)
            };
        }
        let source = |source: usize| if source == rank { input } else { slots + source * slot_len };
        let sources = Vec::from_iter(own.sources.map(source));
        // SAFETY: as above.
        unsafe { host::combine(reduction, &sources, &[target], own.len) };
        Ok(())
    }

    fn hand_out(&self) -> Result<Messages> {
        let (rank, output, own) = (self.mesh.rank, self.buffers.output, self.task(self.mesh.rank));
        let result_of = |peer| Some(self.task(peer)).filter(|task| self.pattern.writes(task, rank));
        self.post(
            |peer| self.pattern.writes(&own, peer).then(|| self.result(&own)),
            |peer| result_of(peer).map(|task| output.slice(task.to, task.len)),
        )
    }
}
