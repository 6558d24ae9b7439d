//! Runs a collective on host memory through slots that all ranks of one host have mapped.
//!
//! The bytes move in rounds, and each round in three stages. The sources copy their parts into the
//! owners' slots, each owner combines them, and the targets copy the results out. Three successive
//! rounds do one stage each between two barriers, so a slot is needed twice. A task with one source
//! has no first stage, and that source fills in its result.
//!
//! One core cannot fill the memory bus, so a long collective is cut into lanes. Each lane has its
//! own slots and barrier. Threads take the lanes in order, so ranks need not have equally many.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use ferrolane::{Buffer, Result, uct::CopyPool};

use super::{Pattern, Task};
use crate::{
    agreement::{Notes, Vote, agree},
    counter::Counter,
    host,
    job::{Buffers, address},
    mesh::{Mesh, Stop},
    peers::Peers,
    sharing::{IfMapped, Sharing},
};

/// A lane's bytes in a round. With the slots, three rounds of them stay in a core's own cache.
const ROUND: usize = 256 << 10;
const SLOT_UNIT: usize = 8 << 10;
const MAX_LANES: usize = 4;
/// The lanes' barriers come before the slots.
const BARRIERS_LEN: usize = 4 << 10;

pub(super) struct Slots {
    memory: Buffer,
    slot_len: usize,
    /// By lane: the count at which its last barrier has ended.
    lanes: Vec<AtomicU32>,
    pool: CopyPool,
}

/// The threads that this rank may use, if each rank of the host takes as many.
fn threads(mesh: &Mesh) -> usize {
    let setting = mesh.context.setting_values().text("copy_threads");
    let helpers = |most| CopyPool::new(most).threads();
    let allowed = helpers(setting.and_then(|it| it.trim().parse().ok()).unwrap_or(0));
    // A pool leaves two CPUs out.
    let cpus = helpers(usize::MAX) + 2;
    (1 + allowed / mesh.size()).min(cpus / mesh.size()).clamp(1, MAX_LANES)
}

impl Slots {
    #[cold]
    pub(super) fn set_up(mesh: &Mesh, sharing: &mut Sharing) -> Result<IfMapped<Self>, Stop> {
        let (size, own) = (mesh.size(), Notes::of(mesh.rank, &[threads(mesh) as u8]));
        let vote = agree(mesh, Ok(Vote::default().notes(own)))?;
        let fewest = vote.notes.by_rank(size).into_iter().flatten().min();
        let lanes = fewest.map_or(1, |&it| usize::from(it)).clamp(1, MAX_LANES);
        let slot_len = ROUND.div_ceil(size).next_multiple_of(SLOT_UNIT);
        let memory = sharing.among_all(mesh, BARRIERS_LEN + lanes * 2 * size * size * slot_len)?;
        let (pool, lanes) = (CopyPool::new(lanes - 1), (0..lanes).map(|_| 0.into()).collect());
        Ok(memory.map(|memory| Self { memory, slot_len, lanes, pool }))
    }

    /// # Safety
    /// The buffers are host memory, and have the pattern's lengths.
    pub(super) unsafe fn run(
        &self,
        mesh: &Mesh,
        pattern: &Pattern,
        buffers: Buffers<'_>,
    ) -> Result<()> {
        let longest = pattern.task(0).len;
        let is_long = longest * pattern.size >= CopyPool::LEAST_BYTES;
        let lanes = if is_long { self.lanes.len() } else { 1 };
        let (len, failure) = (longest.div_ceil(lanes).next_multiple_of(64), OnceLock::new());
        let (input, output) = (buffers.input.address(), buffers.output.address());
        let (rank, peers) = (mesh.rank, &*mesh.peers);
        self.pool.for_each(0..lanes, |number| {
            let lane = Lane { slots: self, pattern, rank, input, output, number, len };
            let may_go_on = || failure.get().cloned().map_or(Ok(()), Err);
            // SAFETY: the caller vouches for the buffers, and the lanes have no byte in common.
            let done = may_go_on().and_then(|()| unsafe { lane.run(peers, may_go_on) });
            let _ = done.map_err(|error| failure.set(error));
            len
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

/// The `number`th `len` bytes of every task. Its stages need what [`Slots::run`] needs.
struct Lane<'a> {
    slots: &'a Slots,
    pattern: &'a Pattern,
    rank: usize,
    input: usize,
    output: usize,
    number: usize,
    len: usize,
}

impl Lane<'_> {
    unsafe fn run(&self, peers: &Peers, may_go_on: impl Fn() -> Result<()>) -> Result<()> {
        let rounds = self.len.div_ceil(self.slots.slot_len);
        let first_step = usize::from(self.pattern.task(0).sources.len() == 1);
        for step in first_step..rounds + 2 {
            if step > first_step {
                self.barrier(peers, &may_go_on)?;
            }
            let round_at = |stage| step.checked_sub(stage).filter(|&round| round < rounds);
            // SAFETY: the caller vouches for the buffers. Each slot's writer and its readers have a
            // barrier between them, and the next call's vote is one too.
            unsafe {
                round_at(2).inspect(|&round| self.copy_out(round));
                round_at(1).inspect(|&round| self.combine(round));
                round_at(0).inspect(|&round| self.copy_in(round));
            }
        }
        Ok(())
    }

    fn barrier(&self, peers: &Peers, may_go_on: impl Fn() -> Result<()>) -> Result<()> {
        // SAFETY: the memory starts with a counter for each lane, and they are atomic.
        let counter = unsafe { &*self.slots.memory.as_ptr().cast::<Counter>().add(self.number) };
        let size = self.pattern.size as u32;
        let end = self.slots.lanes[self.number].fetch_add(size, Relaxed).wrapping_add(size);
        counter.add_towards(end);
        counter.wait(peers, (end, Duration::MAX), may_go_on).map(drop)
    }

    /// Each rank starts with the one after it, so that not all turn to the same one at once.
    fn tasks(&self, round: usize) -> impl Iterator<Item = (usize, Task)> {
        let (size, slot_len) = (self.pattern.size, self.slots.slot_len);
        (1..=size).map(move |step| {
            let owner = (self.rank + step) % size;
            let task = self.pattern.task(owner).part(self.number * self.len, self.len);
            (owner, task.part(round * slot_len, slot_len))
        })
    }

    /// The address of a source's part of a task. The owner's own slot has the result.
    fn slot(&self, round: usize, owner: usize, source: usize) -> usize {
        let size = self.pattern.size;
        let slot = ((2 * self.number + round % 2) * size + owner) * size + source;
        address(&self.slots.memory) + BARRIERS_LEN + slot * self.slots.slot_len
    }

    unsafe fn copy_in(&self, round: usize) {
        for (owner, task) in self.tasks(round) {
            if task.reads(self.rank) && task.maker(owner) != self.rank {
                let slot = self.slot(round, owner, self.rank);
                // SAFETY: the task lies in the input, and fits a slot.
                unsafe { host::copy(slot, self.input + task.from, task.len) };
            }
        }
    }

    unsafe fn combine(&self, round: usize) {
        let is_ours = |(owner, task): &(_, Task)| task.len > 0 && task.maker(*owner) == self.rank;
        for (owner, task) in self.tasks(round).filter(is_ours) {
            let source = |source| match source == self.rank {
                true => self.input + task.from,
                false => self.slot(round, owner, source),
            };
            let sources = Vec::from_iter(task.sources.clone().map(source));
            let writes = |rank| self.pattern.writes(&task, rank);
            let is_wanted = task.targets.clone().any(|rank| rank != self.rank && writes(rank));
            let result = is_wanted.then(|| self.slot(round, owner, owner));
            let output = writes(self.rank).then(|| self.output + task.to);
            let targets = Vec::from_iter(result.into_iter().chain(output));
            // SAFETY: the task lies in the buffers, and fits a slot.
            unsafe { host::combine(self.pattern.reduction(), &sources, &targets, task.len) };
        }
    }

    unsafe fn copy_out(&self, round: usize) {
        for (owner, task) in self.tasks(round) {
            if self.pattern.writes(&task, self.rank) && task.maker(owner) != self.rank {
                // SAFETY: the task lies in the output, and fits a slot.
                unsafe {
                    host::copy(self.output + task.to, self.slot(round, owner, owner), task.len)
                };
            }
        }
    }
}
