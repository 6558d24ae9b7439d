//! The staged protocol, a pipeline through pinned host buffers.
//!
//! A transfer is cut into fragments, each of which has a slot and two legs: a local copy between
//! the user's buffer and the slot, and a transfer between the slot and the target by any other
//! protocol. Several fragments are in flight, so that the two legs overlap.

use std::sync::Arc;

use slab::Slab;

use super::{
    Io,
    layout::{KeptLayout, pack, pack_blocks},
    task::{OpSpec, Queue, RouteChoice, RunNow, Target},
};
use crate::{
    Error, MemoryType, Piece, Result,
    base::{ConnId, FRAGMENT, LONG_FRAGMENT, TaskId, WaitFor},
    keys::CannotStart,
    lane::{NotReady, Operand},
    memory::{BufferRef, Domains, StagingPool, StagingSlot, Storage, copy_on_cpu},
    peer::Peers,
    request::Continuation,
    select::{Route, Way},
    sys::EventSender,
    uct::{Device, Direction, Layout, gate},
};

/// Below this, the fixed costs of a fragment outweigh the overlap.
const MIN_FRAGMENT: usize = 256 << 10;
/// Even a short transfer is cut into this many, so that its legs overlap.
const MIN_FRAGMENTS: usize = 4;
const MAX_PIECES: usize = 2048;
/// The copies of a transfer this long bypass the cache, which could not hold it.
const PAST_CACHE: usize = 4 << 20;

/// Whose pool a slot is from.
#[derive(Clone, Copy)]
pub(super) enum PoolKind {
    Connection(ConnId),
    /// A connection's pool of long fragments.
    Long(ConnId),
    /// The pool of copies within this process, and of those that we make for peers.
    Local,
    Files,
}

struct Fragment {
    slot: StagingSlot,
    buffer: BufferRef,
    is_on_last_leg: bool,
    bytes: usize,
    /// Its pieces or blocks, in the buffer and in the target.
    ends: KeptLayout,
    /// Where pieces lie in the slot.
    in_slot: Vec<Piece>,
}

impl Fragment {
    /// From the slot to the buffer, and from the slot to the target.
    fn legs(&self) -> [Layout<'_>; 2] {
        match self.ends.view() {
            Layout::Blocks { size, local, remote } => {
                [local, remote].map(|end| pack_blocks(size, end, self.slot.offset))
            }
            Layout::Pieces { local, remote } => {
                [local, remote].map(|remote| Layout::Pieces { local: &self.in_slot, remote })
            }
            _ => unreachable!("a fragment is a list"),
        }
    }
}

/// The background thread has allocated more staging memory for files, or has failed to.
pub(crate) struct FileChunk(Result<BufferRef>);

/// A worker's staging memory, and the fragments that are using it.
pub(crate) struct Staging {
    fragments: Slab<Fragment>,
    local: StagingPool,
    /// A stream has been held, so the local pool stays pinned for when nothing else can be.
    is_reserved: bool,
    files: StagingPool,
    is_file_pool_growing: bool,
    /// Why the pool for files could not grow last time.
    shortage: Option<Error>,
    events: EventSender<FileChunk>,
}

impl Staging {
    pub(super) fn new(events: EventSender<FileChunk>) -> Self {
        let (fragments, local, is_reserved, files, is_file_pool_growing, shortage) =
            Default::default();
        Self { fragments, local, is_reserved, files, is_file_pool_growing, shortage, events }
    }

    pub(super) fn release_memory(&mut self) {
        *self = Self::new(self.events.clone());
    }

    /// `None` for a connection that has been forgotten.
    pub(super) fn pool<'a>(
        &'a mut self,
        peers: &'a mut Peers,
        kind: PoolKind,
    ) -> Option<&'a mut StagingPool> {
        match kind {
            PoolKind::Connection(conn) => {
                peers.connections.get_mut(conn).map(|conn| &mut conn.staging)
            }
            PoolKind::Long(conn) => {
                peers.connections.get_mut(conn).map(|conn| &mut conn.long_staging)
            }
            PoolKind::Local => Some(&mut self.local),
            PoolKind::Files => Some(&mut self.files),
        }
    }

    fn take_slot(&mut self, io: &mut Io, kind: PoolKind) -> Result<Option<StagingSlot>> {
        match kind {
            PoolKind::Connection(conn) => io.peers.connections[conn].staging.take(&io.domains),
            PoolKind::Long(conn) => io.peers.connections[conn].long_staging.take(&io.domains),
            PoolKind::Local => self.local.take(&io.domains),
            // The background thread may be blocked until this transfer has ended.
            PoolKind::Files if self.files.chunks().is_empty() && gate::is_closed() => {
                self.files.take(&io.domains)
            }
            PoolKind::Files => Ok(self.files.take_free().or_else(|| {
                self.grow_file_pool(&io.domains);
                None
            })),
        }
    }

    fn grow_file_pool(&mut self, domains: &Arc<Domains>) {
        if !self.is_file_pool_growing && self.files.chunks().len() < domains.files.chunks {
            self.is_file_pool_growing = true;
            let domains = domains.clone();
            self.events.send_after(move || FileChunk(StagingPool::new_chunk(&domains, FRAGMENT)));
        }
    }

    /// Makes the pool for files as large as it may be, and ready for copies to and from
    /// `device_memory`. `afresh` is for the first call of a series.
    pub(crate) fn fill_file_pool(
        &mut self,
        io: &mut Io,
        device_memory: &Arc<Storage>,
        afresh: bool,
    ) -> Result<(), CannotStart> {
        if let Some(error) = self.shortage.take().filter(|_| !afresh) {
            return Err(error.into());
        }
        self.grow_file_pool(&io.domains);
        self.files.mark_used();
        for chunk in self.files.chunks() {
            io.peers.ifaces.mem_type_path(Some(chunk), device_memory)?;
        }
        if self.is_file_pool_growing { Err(CannotStart::Wait(WaitFor::FilePool)) } else { Ok(()) }
    }

    /// Readies the copies between this device and the local pool, before a stream is held. If they are
    /// refused, so is each operation that needs them.
    pub(crate) fn reserve(&mut self, io: &mut Io, device: Device) -> Result<(), CannotStart> {
        let Ok(copier) = io.domains.copier(MemoryType::Cuda) else { return Ok(()) };
        let (chunk, ifaces) = (self.local.chunk(&io.domains)?, &mut io.peers.ifaces);
        self.is_reserved = true;
        let prepared = ifaces.prepare_device(copier.transport, device);
        match prepared.and_then(|()| ifaces.register(copier.transport, chunk, Some(device))) {
            Err(NotReady::Wait(wait)) => Err(CannotStart::Wait(wait)),
            _ => Ok(()),
        }
    }

    /// Whether host memory that is waiting to be pinned must reach `device` through the local pool.
    pub(super) fn must_bounce(
        &self,
        peers: &mut Peers,
        domains: &Domains,
        device: &Arc<Storage>,
    ) -> bool {
        let is_ready = |chunk| peers.ifaces.mem_type_path(Some(chunk), device).is_ok();
        domains.is_background_blocked()
            && self.local.chunks().first().map(|it| &**it).is_some_and(is_ready)
    }

    /// Gives the error if the pool is left with no memory at all.
    pub(super) fn on_file_chunk(&mut self, FileChunk(chunk): FileChunk) -> Option<&Error> {
        self.is_file_pool_growing = false;
        self.shortage = chunk.map(|chunk| self.files.add(chunk)).err();
        self.shortage.as_ref().filter(|_| self.files.chunks().is_empty())
    }

    /// One round of housekeeping. Says whether any pool still has memory.
    pub(crate) fn expire(&mut self, has_file_operations: bool) -> bool {
        (!self.is_reserved && self.local.expire()) | (has_file_operations || self.files.expire())
    }
}

pub(super) struct Staged {
    pub pool: PoolKind,
    /// The route of the leg between the slot and the target.
    pub onward: RouteChoice,
}

impl Staged {
    pub(super) fn step(
        &self,
        io: &mut Io,
        staging: &mut Staging,
        id: TaskId,
        operand: Operand<'_>,
    ) -> Result<RunNow> {
        let Operand::Move { local, layout, bytes } = operand else { return Ok(None) };
        let most = if matches!(self.pool, PoolKind::Long(_)) { LONG_FRAGMENT } else { FRAGMENT };
        let size = (bytes / MIN_FRAGMENTS).next_multiple_of(4096).clamp(MIN_FRAGMENT, most);
        // Packets name blocks by their indices, so they need not become pieces.
        let keeps_blocks =
            matches!(self.onward, RouteChoice::Given(Route { way: Way::Message, .. }));
        // Copy threads gain more than a finer overlap does.
        let is_helped = |size| local.is_host() && io.domains.copy_pool.would_help(size);
        let size = if !is_helped(size) && is_helped(2 * size) { 2 * size } else { size };
        io.housekeeping.schedule();
        while !io.tasks[id].is_all_started() {
            let slot = staging.take_slot(io, self.pool)?;
            let task = &mut io.tasks[id];
            let Some(slot) = slot else {
                if task.enters(Queue::Staging)
                    && let Some(pool) = staging.pool(&mut io.peers, self.pool)
                {
                    pool.waiting.push_back(id);
                }
                break;
            };
            let blocks = keeps_blocks.then(|| task.cursor.slice_blocks(layout, size)).flatten();
            let (ends, in_slot, bytes) = match blocks {
                Some((blocks, bytes)) => {
                    (KeptLayout::new(blocks, &mut io.spares), Vec::new(), bytes)
                }
                None => {
                    let [mut local, mut remote, mut in_slot] =
                        [(); 3].map(|()| io.spares.pieces.take());
                    let bytes = task.cursor.cut(layout, (size, MAX_PIECES), |span| {
                        local.push(Piece::new(span.local, span.len));
                        remote.push(Piece::new(span.remote, span.len));
                    });
                    pack(&local, slot.offset, &mut in_slot);
                    (KeptLayout::Pieces { local, remote }, in_slot, bytes)
                }
            };
            task.in_flight += 1;
            let buffer = BufferRef::new(local);
            let fragment = Fragment { slot, buffer, is_on_last_leg: false, bytes, ends, in_slot };
            let part = staging.fragments.insert(fragment);
            let fragment = &mut staging.fragments[part];
            if let Some(leg) = self.start_leg(io, id, part, fragment) {
                io.tasks.wake(leg);
            } else {
                fragment.is_on_last_leg = true;
                // The fragment leaves before the next one is copied, or nothing would overlap.
                return Ok(self.start_leg(io, id, part, fragment).map(|leg| [leg, id]));
            }
        }
        Ok(None)
    }

    /// Gives the task of a fragment's present leg, or `None` if the CPU has made that copy here.
    fn start_leg(
        &self,
        io: &mut Io,
        id: TaskId,
        part: usize,
        fragment: &Fragment,
    ) -> Option<TaskId> {
        let Fragment { slot, buffer, is_on_last_leg, bytes, .. } = fragment;
        let (whole, [to_buffer, to_target]) = (&io.tasks[id], fragment.legs());
        let direction = whole.spec.purpose.direction();
        let (spec, layout) = if *is_on_last_leg == (direction == Direction::Put) {
            (OpSpec { route: self.onward, ..whole.spec.clone() }, to_target)
        } else if !buffer.is_host() {
            (OpSpec::new(Target::Local(buffer.clone()), direction.flipped().into()), to_buffer)
        } else {
            let layout = to_buffer.flipped();
            copy_on_cpu([buffer, &slot.chunk], direction, layout, whole.bytes >= PAST_CACHE);
            return None;
        };
        let leg = Operand::Move { local: &slot.chunk, layout, bytes: *bytes };
        Some(io.add_task(spec, leg, Continuation::Part { task: id, part }))
    }

    /// A leg of the fragment `part` has ended. Says whether the fragment has ended too.
    pub(super) fn on_part_done(
        &self,
        io: &mut Io,
        staging: &mut Staging,
        (id, part): (TaskId, usize),
        is_ok: bool,
    ) -> bool {
        let fragment = &mut staging.fragments[part];
        if is_ok
            && io.tasks[id].result.is_ok()
            && !std::mem::replace(&mut fragment.is_on_last_leg, true)
            && let Some(leg) = self.start_leg(io, id, part, fragment)
        {
            io.tasks.wake(leg);
            return false;
        }
        let Fragment { slot, ends, in_slot, .. } = staging.fragments.remove(part);
        io.spares.pieces.give(in_slot);
        ends.recycle(&mut io.spares);
        if let Some(pool) = staging.pool(&mut io.peers, self.pool) {
            pool.put_back(slot);
        }
        true
    }
}
