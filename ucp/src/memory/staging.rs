//! Pools of host buffers that bytes pass through. They exist only while they are being used.

use std::{collections::VecDeque, sync::Arc};

use super::{
    domains::Domains,
    storage::{BufferRef, Storage},
};
use crate::{
    MemoryType, Result,
    base::{DEPTH, FRAGMENT, IDLE_ROUNDS, LONG_FRAGMENT, TaskId},
    sys::preferring_node,
};

/// [`FRAGMENT`] or [`LONG_FRAGMENT`] bytes of a pool.
pub(crate) struct StagingSlot {
    pub chunk: BufferRef,
    pub offset: usize,
}

impl StagingSlot {
    pub(crate) fn is_long(&self) -> bool {
        self.chunk.memory.len > DEPTH * FRAGMENT
    }
}

/// Grows by chunks of [`DEPTH`] slots, each of which is pinned and exported as one.
#[derive(Default)]
pub(crate) struct StagingPool {
    chunks: Vec<BufferRef>,
    free: Vec<StagingSlot>,
    pub waiting: VecDeque<TaskId>,
    idle_rounds: u8,
    is_long: bool,
}

impl StagingPool {
    /// One whose slots have [`LONG_FRAGMENT`] bytes.
    pub(crate) fn long() -> Self {
        Self { is_long: true, ..Self::default() }
    }

    fn slot_len(&self) -> usize {
        if self.is_long { LONG_FRAGMENT } else { FRAGMENT }
    }

    /// The chunk, and the threads that copy into it, go to the NUMA node of the devices in use.
    pub(crate) fn new_chunk(domains: &Arc<Domains>, slot_len: usize) -> Result<BufferRef> {
        let devices = domains.device_access(MemoryType::Cuda).ok();
        let (node, cpus) = devices.and_then(|devices| devices.numa_node()).unzip();
        domains.copy_pool.keep_on(cpus.unwrap_or_default());
        let allocate = || Storage::allocate(domains, MemoryType::Host, DEPTH * slot_len, None);
        let chunk = node.map_or_else(allocate, |node| preferring_node(node, allocate));
        chunk.map(BufferRef::from).map_err(|error| error.context("no staging buffers"))
    }

    pub(crate) fn add(&mut self, chunk: BufferRef) {
        let len = self.slot_len();
        let slots =
            (0..DEPTH).rev().map(|at| StagingSlot { chunk: chunk.clone(), offset: at * len });
        self.free.extend(slots);
        self.chunks.push(chunk);
    }

    pub(crate) fn chunks(&self) -> &[BufferRef] {
        &self.chunks
    }

    pub(crate) fn mark_used(&mut self) {
        self.idle_rounds = 0;
    }

    /// Takes a free slot, if there is one. It never allocates.
    pub(crate) fn take_free(&mut self) -> Option<StagingSlot> {
        self.mark_used();
        self.free.pop()
    }

    /// For a pool of one chunk: returns that chunk, which is allocated on first use.
    pub(crate) fn chunk(&mut self, domains: &Arc<Domains>) -> Result<&BufferRef> {
        self.mark_used();
        if self.chunks.is_empty() {
            self.add(Self::new_chunk(domains, self.slot_len())?);
        }
        Ok(&self.chunks[0])
    }

    /// For a pool of one chunk: takes a free slot, if there is one.
    pub(crate) fn take(&mut self, domains: &Arc<Domains>) -> Result<Option<StagingSlot>> {
        self.chunk(domains)?;
        Ok(self.free.pop())
    }

    /// Takes a slot, and allocates another chunk if none is free. It is for callers that cannot
    /// wait.
    pub(crate) fn take_growing(&mut self, domains: &Arc<Domains>) -> Result<StagingSlot> {
        if self.free.is_empty() {
            self.add(Self::new_chunk(domains, self.slot_len())?);
        }
        Ok(self.take_free().expect("it has just grown"))
    }

    pub(crate) fn put_back(&mut self, slot: StagingSlot) {
        // When a connection ends its pool is emptied, and slots that come back later are dropped.
        if !self.chunks.is_empty() {
            self.free.push(slot);
        }
    }

    /// The next task to wake, while there is a slot for it.
    pub(crate) fn next_waiting(&mut self) -> Option<TaskId> {
        self.waiting.pop_front_if(|_| !self.free.is_empty())
    }

    /// Counts a round of housekeeping, and frees a pool that has stayed idle. Returns whether the
    /// pool still has memory.
    pub(crate) fn expire(&mut self) -> bool {
        if !self.chunks.is_empty() && self.free.len() == self.chunks.len() * DEPTH {
            self.idle_rounds += 1;
            if self.idle_rounds >= IDLE_ROUNDS {
                *self = Self { is_long: self.is_long, ..Self::default() };
            }
        }
        !self.chunks.is_empty()
    }
}
