//! Runs a collective in rounds, each of which moves one slot's worth of every task.
//!
//! First each source hands its part to the task's owner, which combines the parts. Then the owner
//! hands the result to the targets. So a rank sends and receives less than twice its data, however
//! many ranks there are.
//!
//! A workspace has a slot for each rank. A rank's own holds its result. That of a peer that has
//! mapped the workspace holds what the peer is to read, and an empty message tells it when. That of
//! any other peer receives its messages. Two ranks that map each other send both empty messages of
//! every round, which also say that the slots of the other half may be written again.

use ferrolane::{Buffer, MemoryType, Result, Slice};

use super::{Pattern, Task};
use crate::{
    agreement::{Vote, agree},
    error::malformed,
    gpu::Gpu,
    host,
    job::{Buffers, Span, address},
    mesh::{Mesh, Stop},
    sharing::{Share, Sharing},
};

/// The bytes of a round among ranks that map each other, which stay in a core's own cache.
const MAPPED_ROUND: usize = 512 << 10;
/// A round of messages costs several round trips, so it is longer.
const MESSAGE_ROUND: usize = 8 << 20;
const GPU_ROUND: usize = 32 << 20;
/// A slot is a multiple of this.
const SLOT_UNIT: usize = 64 << 10;

pub(super) struct Rounds {
    workspace: Buffer,
    slot_len: usize,
    /// By rank: its workspace, if the two ranks have mapped each other's.
    mapped: Vec<Option<Buffer>>,
}

impl Rounds {
    /// With a GPU, it is for that GPU's memory, and maps nothing.
    #[cold]
    pub(super) fn set_up(
        mesh: &Mesh,
        sharing: &mut Sharing,
        gpu: Option<&mut Gpu>,
    ) -> Result<Self, Stop> {
        let on_host = gpu.is_none();
        let slot_len = |round: usize| round.div_ceil(mesh.size()).next_multiple_of(SLOT_UNIT);
        let longest = slot_len(if on_host { MESSAGE_ROUND } else { GPU_ROUND });
        let workspace = match gpu {
            Some(gpu) => gpu.load_reductions().and_then(|()| {
                mesh.context.alloc_on(MemoryType::Cuda, longest * mesh.size(), gpu.ordinal())
            }),
            None => mesh.context.alloc(MemoryType::Host, longest * mesh.size()),
        };
        let workspace = workspace.map_err(|it| it.context("the collectives cannot be set up"));
        agree(mesh, workspace.clone().map(|_| Vote::default()))?;
        let mut rounds =
            Self { workspace: workspace?, slot_len: longest, mapped: vec![None; mesh.size()] };
        if on_host {
            rounds.map_neighbours(mesh, sharing)?;
            let mut vote = Vote::default();
            let unmapped = mesh.links().find(|(peer, _)| rounds.mapped[*peer].is_none());
            vote.by_messages = unmapped.map(|(peer, _)| (mesh.rank, peer));
            if agree(mesh, Ok(vote))?.by_messages.is_none() {
                rounds.slot_len = slot_len(MAPPED_ROUND);
            }
        }
        Ok(rounds)
    }

    fn map_neighbours(&mut self, mesh: &Mesh, sharing: &mut Sharing) -> Result<()> {
        let neighbours = Vec::from_iter(mesh.neighbours());
        let own = sharing.share(mesh, Span::whole(&self.workspace))?;
        let theirs: Vec<Share> = mesh.swap_control(&neighbours, |_| own)?;
        for (&peer, share) in neighbours.iter().zip(theirs) {
            self.mapped[peer] = sharing.map(mesh, (peer, share), &self.workspace)?.ok();
            let is_odd =
                |it: &Buffer| it.len() != self.workspace.len() || !it.memory_type().is_host();
            if self.mapped[peer].as_ref().is_some_and(is_odd) {
                return Err(malformed(peer, "a workspace of the wrong length or memory"));
            }
        }
        let have_mapped = mesh.swap_control(&neighbours, |peer| self.mapped[peer].is_some())?;
        for (peer, has_mapped) in neighbours.into_iter().zip(have_mapped) {
            self.mapped[peer].take_if(|_| !has_mapped);
        }
        Ok(())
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
        (0..pattern.task(0).len).step_by(self.slot_len).try_for_each(|start| {
            let round = Round { rounds: self, mesh, pattern, buffers, start };
            // SAFETY: the caller vouches for the buffers.
            unsafe {
                round.hand_in()?;
                round.combine(gpu)?;
                round.hand_out()
            }
        })
    }
}

/// Its steps need what [`Rounds::run`] needs.
struct Round<'a> {
    rounds: &'a Rounds,
    mesh: &'a Mesh,
    pattern: &'a Pattern,
    buffers: Buffers<'a>,
    start: usize,
}

impl Round<'_> {
    fn task(&self, owner: usize) -> Task {
        self.pattern.task(owner).part(self.start, self.rounds.slot_len)
    }

    fn own_slot(&self, rank: usize, len: usize) -> Slice<'_> {
        self.rounds.workspace.slice(rank * self.rounds.slot_len, len)
    }

    fn slot_address(&self, workspace: &Buffer, rank: usize) -> usize {
        address(workspace) + rank * self.rounds.slot_len
    }

    /// Each rank starts with the one after it, so that not all turn to the same one at once.
    fn peers(&self) -> impl Iterator<Item = usize> {
        (1..self.pattern.size).map(|step| (self.mesh.rank + step) % self.pattern.size)
    }

    /// The peers whose workspaces are mapped, with those.
    fn mapped(&self) -> impl Iterator<Item = (usize, &Buffer)> {
        self.peers().filter_map(|peer| Some((peer, self.rounds.mapped[peer].as_ref()?)))
    }

    /// Swaps an empty message with each mapped peer, and these with each of the others.
    fn swap<'a>(
        &self,
        outgoing: impl Fn(usize) -> Option<Slice<'a>>,
        incoming: impl Fn(usize) -> Option<Slice<'a>>,
    ) -> Result<()> {
        let notice = |peer: usize| self.rounds.mapped[peer].as_ref().map(|_| Slice::EMPTY);
        let receive =
            |peer| Some((peer, self.mesh.receive(peer, notice(peer).or_else(|| incoming(peer))?)));
        let send =
            |peer| Some((peer, self.mesh.send(peer, notice(peer).or_else(|| outgoing(peer))?)));
        let receives = self.peers().filter_map(receive).collect();
        self.mesh.wait_for_all(self.peers().filter_map(send).collect(), receives)
    }

    unsafe fn hand_in(&self) -> Result<()> {
        let (rank, input) = (self.mesh.rank, self.buffers.input);
        let part_for = |peer| Some(self.task(peer)).filter(|task| task.reads(rank));
        for (peer, task) in self.mapped().filter_map(|(peer, _)| Some((peer, part_for(peer)?))) {
            let slot = self.slot_address(&self.rounds.workspace, peer);
            // SAFETY: the task lies in the input, and fits a slot.
            unsafe { host::copy(slot, input.address() + task.from, task.len) };
        }
        let own = self.task(rank);
        self.swap(
            |peer| part_for(peer).map(|task| input.slice(task.from, task.len)),
            |peer| own.reads(peer).then(|| self.own_slot(peer, own.len)),
        )
    }

    unsafe fn combine(&self, gpu: Option<&Gpu>) -> Result<()> {
        let (rank, workspace) = (self.mesh.rank, &self.rounds.workspace);
        let (own, reduction) = (self.task(rank), self.pattern.reduction());
        let input = self.buffers.input.address() + own.from;
        let output =
            self.pattern.writes(&own, rank).then(|| self.buffers.output.address() + own.to);
        let is_wanted = self.peers().any(|peer| self.pattern.writes(&own, peer));
        let result = is_wanted.then(|| self.slot_address(workspace, rank));
        let targets = Vec::from_iter(output.into_iter().chain(result));
        if targets.is_empty() {
            return Ok(());
        } else if let Some(gpu) = gpu {
            let slots = (address(workspace), self.rounds.slot_len);
            // SAFETY: the task lies in the buffers, and fits a slot.
            return unsafe { gpu.combine(self.mesh, (reduction, &own), (input, slots), &targets) };
        }
        let source = |source: usize| match &self.rounds.mapped[source] {
            Some(theirs) => self.slot_address(theirs, rank),
            None if source == rank => input,
            None => self.slot_address(workspace, source),
        };
        // SAFETY: as above.
        unsafe {
            host::combine(reduction, &Vec::from_iter(own.sources.map(source)), &targets, own.len)
        };
        Ok(())
    }

    unsafe fn hand_out(&self) -> Result<()> {
        let (rank, output) = (self.mesh.rank, self.buffers.output);
        let result_of = |peer| Some(self.task(peer)).filter(|task| self.pattern.writes(task, rank));
        let own = self.task(rank);
        self.swap(
            |peer| self.pattern.writes(&own, peer).then(|| self.own_slot(rank, own.len)),
            |peer| result_of(peer).map(|task| output.slice(task.to, task.len)),
        )?;
        for (peer, theirs) in self.mapped() {
            if let Some(Task { to, len, .. }) = result_of(peer) {
                // SAFETY: the task lies in the output, and fits a slot.
                unsafe { host::copy(output.address() + to, self.slot_address(theirs, peer), len) };
            }
        }
        Ok(())
    }
}
