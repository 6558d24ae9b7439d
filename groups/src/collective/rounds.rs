//! Runs a collective by messages, in rounds that each move one slot's worth of every task.
//!
//! First each source hands its part to the task's owner, which combines the parts. Then the owner
//! hands the result to the targets. So a rank sends and receives less than twice its data, however
//! many ranks there are. While it combines one round, the next one's parts and the last one's results
//! are under way.
//!
//! A message that comes before its receive may be copied once more. So a rank posts the receives for
//! a round's results, and for the next round's parts, before it sends its parts: no peer can send
//! either without those. The workspace therefore has three sets of slots, each with one for every
//! rank's part. A rank's own slot has its result, unless its output does.

use std::mem::take;

use ferrolane::{Buffer, MemoryType, Received, Request, Result, Slice};

use super::{Pattern, Task};
use crate::{
    agreement::{Vote, agree},
    gpu::Gpu,
    host,
    job::{Buffers, address},
    mesh::{DATA, Mesh, Posted, RESULT, Stop},
};

const HOST_ROUND: usize = 4 << 20;
const GPU_ROUND: usize = 16 << 20;
const SETS: usize = 3;
/// A slot is a multiple of this.
const SLOT_UNIT: usize = 64 << 10;

pub(super) struct Rounds {
    workspace: Buffer,
    slot_len: usize,
}

/// The sends and the receives of a round's parts, or of its results.
type Messages = (Posted<()>, Posted<Received>);

impl Rounds {
    /// With a GPU, it is for that GPU's memory.
    #[cold]
    pub(super) fn set_up(mesh: &Mesh, gpu: Option<&mut Gpu>) -> Result<Self, Stop> {
        let round = if gpu.is_some() { GPU_ROUND } else { HOST_ROUND };
        let slot_len = round.div_ceil(mesh.size()).next_multiple_of(SLOT_UNIT);
        let len = SETS * mesh.size() * slot_len;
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
        let (mut parts, mut results) = <([Messages; SETS], [Messages; SETS])>::default();
        parts[0].1 = round(0).receive_parts()?;
        let start = |number: usize, parts: &mut [Messages], results: &mut [Messages]| {
            parts[(number + 1) % SETS].1 = round(number + 1).receive_parts()?;
            wait(take(&mut results[number % SETS]))?;
            results[number % SETS].1 = round(number).receive_results()?;
            round(number).send_parts().map(|sends| parts[number % SETS].0 = sends)
        };
        start(0, &mut parts, &mut results)?;
        for number in 0..pattern.task(0).len.div_ceil(self.slot_len) {
            wait(take(&mut parts[number % SETS]))?;
            start(number + 1, &mut parts, &mut results)?;
            // SAFETY: the caller vouches for the buffers, and no message is using this round's slots.
            unsafe { round(number).combine(gpu) }?;
            results[number % SETS].0 = round(number).send_result()?;
        }
        results.into_iter().try_for_each(wait)
    }
}

/// Those past the last have no messages.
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
        (self.number % SETS * self.pattern.size + rank) * self.rounds.slot_len
    }

    fn slot(&self, rank: usize, len: usize) -> Slice<'_> {
        self.rounds.workspace.slice(self.slot_offset(rank), len)
    }

    /// Each rank starts with the one after it, so that not all turn to the same one at once.
    fn post<T>(&self, start: impl Fn(usize) -> Option<Result<Request<T>>>) -> Result<Posted<T>> {
        let peers = (1..self.pattern.size).map(|step| (self.mesh.rank + step) % self.pattern.size);
        Posted::new(peers.filter_map(|peer| Some((peer, start(peer)?))))
    }

    fn send_parts(&self) -> Result<Posted<()>> {
        self.post(|peer| {
            let task = Some(self.task(peer)).filter(|task| task.reads(self.mesh.rank))?;
            Some(self.mesh.send(peer, DATA, self.buffers.input.slice(task.from, task.len)))
        })
    }

    fn receive_parts(&self) -> Result<Posted<Received>> {
        let own = self.task(self.mesh.rank);
        self.post(|it| own.reads(it).then(|| self.mesh.receive(it, DATA, self.slot(it, own.len))))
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

    fn send_result(&self) -> Result<Posted<()>> {
        let own = self.task(self.mesh.rank);
        let send = |peer| self.mesh.send(peer, RESULT, self.result(&own));
        self.post(|peer| self.pattern.writes(&own, peer).then(|| send(peer)))
    }

    /// In place, a result lands on this rank's part only after its owner has received that part.
    fn receive_results(&self) -> Result<Posted<Received>> {
        self.post(|peer| {
            let task =
                Some(self.task(peer)).filter(|it| self.pattern.writes(it, self.mesh.rank))?;
            Some(self.mesh.receive(peer, RESULT, self.buffers.output.slice(task.to, task.len)))
        })
    }
}
