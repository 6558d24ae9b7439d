//! Copies made by our kernels, many pieces to a launch.
//!
//! A launch takes the CPU about as long as a hundred posts, so a transfer that finds the stream
//! busy waits for company. Up to [`MANY_RANGES`] pieces travel in the kernel's parameter. Longer
//! lists are uploaded first, a chunk at a time, so that the GPU moves one chunk while the CPU
//! prepares the next.

use std::{collections::VecDeque, ptr, sync::Arc};

use ferrolane_cuda::{self as cuda, Context, DeviceMemory, Kernel};
use ferrolane_uct::{Event, Indexed, Result, Token};

use super::{
    Move,
    lane::{Lane, Signal},
    ring::Ring,
};
use crate::{
    error::Cannot,
    kernels::{
        self, Batch, Completion, FEW_RANGES, Kernels, LANE_BYTES, MANY_RANGES, MAX_THREADS,
        RANGE_LANES, RANGE_TILE, Range, Ranges,
    },
};

const CHUNK_BYTES: usize = 256 << 10;
const CHUNK_RANGES: usize = CHUNK_BYTES / size_of::<Range>();
const CHUNK_BLOCKS: usize = CHUNK_BYTES / (2 * size_of::<u32>());
const RING_BYTES: usize = 8 * CHUNK_BYTES;
/// Longer pieces are cut up, so that the tiles of a chunk can be counted in 31 bits.
const MAX_PIECE: usize = 64 << 20;
const _: () = assert!(CHUNK_BLOCKS * (MAX_PIECE / RANGE_TILE as usize) < 1 << 31);
/// Copying this much takes the GPU about as long as a launch takes the CPU.
const LAUNCH_BYTES: u64 = 4 << 20;
const GRID_PER_MULTIPROCESSOR: u32 = 32;
/// This many blocks fill PCIe. More would only keep the program's kernels waiting.
const GRID_OVER_PCIE: u32 = 32;

/// Blocks whose bases are addresses.
#[derive(Clone, Copy)]
pub(super) struct Blocks<'a> {
    pub(super) size: usize,
    pub(super) from: Indexed<'a>,
    pub(super) to: Indexed<'a>,
}

pub(super) struct GatherLane {
    // Dropped first: that waits for the kernels that use the rest.
    lane: Lane<Range>,
    launcher: Launcher,
    ring: Ring,
    /// The `first_tile` of the next range to be queued.
    next_tile: u32,
    /// Whether a transfer was queued since the last poll, so that more may be coming.
    in_burst: bool,
}

struct Launcher {
    kernels: Arc<Kernels>,
    /// One chunk, which the stream's order lets every launch reuse, and then the arrival counter.
    scratch: DeviceMemory,
    max_grid: u32,
}

impl GatherLane {
    pub(super) fn new(context: &Context, kernels: Arc<Kernels>, over_pcie: bool) -> Result<Self> {
        let lane = Lane::new(context, RING_BYTES)?;
        let launcher = || {
            let scratch = DeviceMemory::new(context, CHUNK_BYTES + size_of::<u32>())?;
            // SAFETY: the word is ours, and the lane waits for its stream before that is freed.
            unsafe { lane.stream().fill(scratch.address() + CHUNK_BYTES, 0, size_of::<u32>()) }?;
            let whole_gpu = context.device().multiprocessors()? * GRID_PER_MULTIPROCESSOR;
            Ok(Launcher {
                kernels,
                scratch,
                max_grid: if over_pcie { GRID_OVER_PCIE } else { whole_gpu },
            })
        };
        let launcher = launcher().cannot("allocate a queue's GPU memory")?;
        Ok(Self { lane, launcher, ring: Ring::new(RING_BYTES), next_tile: 0, in_burst: false })
    }

    pub(super) fn is_idle(&mut self) -> bool {
        self.lane.is_idle()
    }

    /// # Safety
    /// The ranges stay valid until `token` completes, and this context's kernels reach them.
    #[inline]
    pub(super) unsafe fn post(&mut self, moves: impl Iterator<Item = Move>, token: Token) {
        let is_lone = self.lane.is_idle();
        for Move { mut to, mut from, mut len } in moves {
            while len > 0 {
                let part = len.min(MAX_PIECE);
                self.lane.push(Range { to, from, len: part as u32, first_tile: self.next_tile });
                self.next_tile = self.next_tile.wrapping_add((part as u32).div_ceil(RANGE_TILE));
                (to, from, len) = (to + part, from + part, len - part);
                if self.lane.queued().len().is_multiple_of(CHUNK_RANGES) {
                    self.launch_queued();
                }
            }
        }
        self.lane.close_operation(token);
        self.in_burst = true;
        if is_lone || self.is_worth_a_launch() {
            self.launch_queued();
        }
    }

    /// # Safety
    /// As for [`Self::post`].
    pub(super) unsafe fn post_blocks(&mut self, blocks: Blocks<'_>, token: Token) {
        let count = blocks.from.indices.len();
        let mut done = 0;
        if count > MANY_RANGES && (1..=MAX_PIECE).contains(&blocks.size) {
            self.launch_queued();
            let chunk = count.div_ceil(count.div_ceil(CHUNK_BLOCKS));
            while done < count && self.launch_blocks(&blocks, done..count.min(done + chunk)) {
                done += chunk;
            }
        }
        // What the GPU has no room for yet waits in the queue, as ranges.
        let Blocks { size: len, from, to } = blocks;
        let rest = (done..count).map(|n| Move { to: to.offset(n), from: from.offset(n), len });
        // SAFETY: our caller makes the same promises.
        unsafe { self.post(rest, token) }
    }

    #[inline]
    pub(super) fn progress(&mut self, events: &mut Vec<Event>) -> bool {
        if self.lane.has_operations() {
            let in_burst = std::mem::take(&mut self.in_burst);
            if !self.lane.queued().is_empty() {
                // One launch behind the running one keeps the GPU fed.
                let depth = if in_burst { 1 } else { 2 };
                if self.lane.in_flight() < depth || self.is_worth_a_launch() {
                    self.launch_queued();
                }
            }
            self.lane.report(events, |_| 0);
        }
        self.lane.has_operations()
    }

    pub(super) fn flush(&mut self) -> bool {
        self.launch_queued();
        self.lane.has_news()
    }

    /// The more the GPU has to do already, the larger a batch may grow at no cost.
    #[inline]
    fn is_worth_a_launch(&mut self) -> bool {
        let Some(first) = self.lane.queued().front() else { return false };
        let bytes =
            u64::from(self.next_tile.wrapping_sub(first.first_tile)) * u64::from(RANGE_TILE);
        self.lane.queued().len() >= MANY_RANGES
            || (bytes >= LAUNCH_BYTES && bytes >= LAUNCH_BYTES << self.lane.in_flight().min(4))
    }

    fn launch_queued(&mut self) {
        while !self.lane.queued().is_empty() && self.lane.can_submit() {
            let count = self.lane.queued().len().min(CHUNK_RANGES);
            let end_tile = self.lane.queued().get(count).map_or(self.next_tile, |r| r.first_tile);
            let staged = if count > MANY_RANGES {
                let Some(staged) = self.reserve(count * size_of::<Range>(), count) else { return };
                staged
            } else {
                0
            };
            // SAFETY: `post`'s caller vouches for the ranges, and `staged` has room for a table.
            self.lane.submit(count, |lane, signal| unsafe {
                self.launcher.ranges(lane, signal, count, end_tile, staged)
            });
        }
    }

    /// Returns false if the launch has to wait.
    fn launch_blocks(&mut self, blocks: &Blocks<'_>, chunk: std::ops::Range<usize>) -> bool {
        if !self.lane.queued().is_empty() || !self.lane.can_submit() {
            return false;
        }
        let Some(staged) = self.reserve(chunk.len() * 2 * size_of::<u32>(), 1) else {
            return false;
        };
        let mut blocks = *blocks;
        blocks.from.indices = &blocks.from.indices[chunk.clone()];
        blocks.to.indices = &blocks.to.indices[chunk];
        // SAFETY: `post_blocks`'s caller vouches for the blocks, and `staged` has room for both lists.
        self.lane.submit(1, |lane, signal| unsafe {
            self.launcher.blocks(lane, signal, &blocks, staged)
        });
        true
    }

    /// The address of `len` pinned bytes that last for the next `items` items.
    fn reserve(&mut self, len: usize, items: usize) -> Option<usize> {
        let until = self.lane.submitted() + items as u64;
        Some(self.lane.space().0 + self.ring.reserve(len, until, self.lane.finished())?)
    }
}

impl Launcher {
    fn completion(&self, Signal { flag, value }: Signal) -> Completion {
        Completion { arrivals: self.scratch.address() + CHUNK_BYTES, flag, value }
    }

    /// # Safety
    /// As for [`Kernel::launch`].
    unsafe fn launch<P>(
        &self,
        lane: &Lane<Range>,
        kernel: &Kernel<P>,
        threads: u64,
        parameter: &P,
    ) -> cuda::Result<()> {
        let block = threads.next_multiple_of(RANGE_LANES.into()).min(MAX_THREADS.into());
        let grid = threads.div_ceil(block).min(self.max_grid.into());
        // SAFETY: our caller makes the same promises.
        unsafe { kernel.launch(lane.stream(), grid as u32, block as u32, parameter) }
    }

    /// Launches the first `count` queued ranges, whose tiles end at `end_tile`.
    ///
    /// # Safety
    /// The ranges are valid, and so is room for them at `staged` if they exceed [`MANY_RANGES`].
    unsafe fn ranges(
        &self,
        lane: &Lane<Range>,
        signal: Signal,
        count: usize,
        end_tile: u32,
        staged: usize,
    ) -> cuda::Result<()> {
        let queued = lane.queued();
        let first_tile = queued[0].first_tile;
        let tiles = end_tile.wrapping_sub(first_tile);
        let batch = Batch {
            completion: self.completion(signal),
            ranges_per_tile: ((count as u64) << 32).div_ceil(tiles.into()),
            first_tile,
            tiles,
            count: count as u32,
        };
        let (kernels, threads) = (&*self.kernels, u64::from(tiles) * u64::from(RANGE_LANES));
        // SAFETY: the caller vouches for the ranges and the room, and a chunk fits the scratch.
        unsafe {
            if count <= FEW_RANGES {
                self.launch(lane, &kernels.few_ranges, threads, &inline(batch, queued))
            } else if count <= MANY_RANGES {
                self.launch(lane, &kernels.many_ranges, threads, &inline(batch, queued))
            } else {
                copy_front(queued, std::slice::from_raw_parts_mut(staged as *mut Range, count));
                let ranges = self.scratch.address();
                let _entered = lane.stream().context().enter()?;
                lane.stream().copy(ranges, staged, count * size_of::<Range>())?;
                self.launch(lane, &kernels.range_table, threads, &Ranges { batch, ranges })
            }
        }
    }

    /// # Safety
    /// The blocks are valid and at most a chunk, and so is room for both lists at `staged`.
    unsafe fn blocks(
        &self,
        lane: &Lane<Range>,
        signal: Signal,
        &Blocks { size, from, to }: &Blocks<'_>,
        staged: usize,
    ) -> cuda::Result<()> {
        let (size, count, list_len) = (size as u32, from.indices.len(), size_of_val(from.indices));
        let (lanes, table) = (lanes_per_tile(size), self.scratch.address());
        let tiles_per_block = size.div_ceil(lanes * LANE_BYTES);
        let side =
            |Indexed { base, stride, .. }, indices| kernels::Indexed { base, stride, indices };
        let parameter = kernels::Blocks {
            completion: self.completion(signal),
            to: side(to, table),
            from: side(from, table + list_len),
            size,
            tiles: count as u32 * tiles_per_block,
            tiles_per_block,
            log2_lanes: lanes.ilog2(),
        };
        let threads = u64::from(parameter.tiles) * u64::from(lanes);
        let _entered = lane.stream().context().enter()?;
        // SAFETY: the caller vouches for the blocks and the room, and a chunk fits the scratch.
        unsafe {
            ptr::copy_nonoverlapping(to.indices.as_ptr(), staged as *mut u32, count);
            ptr::copy_nonoverlapping(from.indices.as_ptr(), (staged + list_len) as *mut u32, count);
            lane.stream().copy(table, staged, 2 * list_len)?;
            self.launch(lane, &self.kernels.blocks, threads, &parameter)
        }
    }
}

/// The fewest threads that take a block in one tile, but enough to cover a cache line at once.
fn lanes_per_tile(size: u32) -> u32 {
    size.div_ceil(LANE_BYTES).max(size.div_ceil(16).min(8)).next_power_of_two().min(RANGE_LANES)
}

fn inline<const N: usize>(batch: Batch, queued: &VecDeque<Range>) -> Ranges<[Range; N]> {
    let mut ranges = [Range::default(); N];
    copy_front(queued, &mut ranges[..batch.count as usize]);
    Ranges { batch, ranges }
}

fn copy_front(queued: &VecDeque<Range>, into: &mut [Range]) {
    let (front, back) = queued.as_slices();
    let (first, second) = into.split_at_mut(into.len().min(front.len()));
    first.copy_from_slice(&front[..first.len()]);
    second.copy_from_slice(&back[..second.len()]);
}
