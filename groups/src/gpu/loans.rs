//! The GPU allocations that ranks have lent each other, which the launchers keep mapped.
//!
//! A framework cuts its arrays from a few allocations, and uses other arrays in each call. So whole
//! allocations are lent, and a loan keeps none alive: the program may free one whenever no
//! collective is using it. The memory stays in use until the other ranks unmap it. They unmap all of
//! a rank's memory once it has ended any loan, and everything when the group has been idle a while.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, Weak, atomic::Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use ferrolane::{
    Access, Buffer, Error, ErrorKind, MemoryType, Region, RemoteRegion, Result, uct::start_thread,
};
use ferrolane_cuda::{Allocation, Driver, Event};
use parking_lot::Mutex;

use super::wait_for;
use crate::{
    board::{Board, MAX_RANKS},
    deadline::Deadline,
    error::{OnGpu, invalid},
    job::Span,
    mesh::{Mesh, blame},
    sharing::{Share, ShareId, Unmapped},
};

const KEPT_IDLE_FOR: Duration = Duration::from_secs(1);
/// How often a busy group looks for allocations that have been freed.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// How long a launcher tries to map an allocation, while the closing of an older one is deferred.
const MAP_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_LOANS: usize = 512;

/// The loans of all groups. A thread watches them for as long as there are any.
static WATCHED: Mutex<Vec<Watched>> = Mutex::new(Vec::new());

struct Watched(Weak<Mutex<Loans>>, Weak<Board>);

struct Loan {
    number: u64,
    range: Range<usize>,
    /// One for each chunk of virtual memory, and just one for other memory.
    buffer_ids: Vec<u64>,
    region: Region,
}

impl Loan {
    fn is_allocated(&self) -> bool {
        allocations_around(self.range.clone()).is_ok_and(|(_, ids)| ids == self.buffer_ids)
    }
}

/// The range of the allocations that hold these addresses, and their ids.
fn allocations_around(bytes: Range<usize>) -> Result<(Range<usize>, Vec<u64>)> {
    let driver = Driver::init().on_gpu()?;
    let (mut range, mut ids) = (bytes.start..bytes.start, Vec::new());
    while range.end < bytes.end {
        let found = Allocation::at(driver, range.end).on_gpu()?;
        let found = found.filter(|it| it.range.contains(&range.end));
        let found = found.ok_or_else(|| invalid("a part of the buffer is not allocated"))?;
        range = range.start.min(found.range.start)..found.range.end;
        ids.push(found.buffer_id);
    }
    Ok((range, ids))
}

/// Whether another process can map it.
pub(super) fn is_exportable(span: Span<'_>) -> Result<bool> {
    let found =
        Driver::init().and_then(|driver| Allocation::at(driver, span.address())).on_gpu()?;
    Ok(found.is_some_and(|it| it.exportable || it.has_fabric_handle))
}

/// Follows a collective in its stream, if there has been one.
type End = Option<Arc<Event>>;

/// One whose stream has failed uses no memory either.
fn has_passed(end: &End) -> bool {
    end.as_ref().is_none_or(|end| end.is_finished() != Ok(false))
}

pub(super) struct Loans {
    board: Arc<Board>,
    rank: usize,
    own: Vec<Loan>,
    last_number: u64,
    staging: Option<Buffer>,
    /// What an unfinished collective may still need, each with the end of that collective.
    ended: Vec<(End, Box<dyn Send>)>,
    mapped: HashMap<ShareId, (Buffer, RemoteRegion)>,
    /// By rank: its epoch when its memory was last unmapped.
    epochs: [u32; MAX_RANKS],
    /// The end of the last collective outside a graph, which comes after all earlier ones.
    pub last_end: End,
    /// That of the last one that this rank has launched, which no rank has yet to call.
    pub last_launch: End,
    pub last_use: Instant,
    last_check: Instant,
}

impl Loans {
    pub(super) fn new(board: &Arc<Board>, rank: usize) -> Result<Arc<Mutex<Self>>> {
        let loans = Arc::new(Mutex::new(Self {
            board: board.clone(),
            rank,
            own: Vec::new(),
            last_number: 0,
            staging: None,
            ended: Vec::new(),
            mapped: HashMap::new(),
            epochs: [0; _],
            last_end: None,
            last_launch: None,
            last_use: Instant::now(),
            last_check: Instant::now(),
        }));
        let mut watched = WATCHED.lock();
        if watched.is_empty() {
            start_thread("ferrolane-loans", keep_watch)
                .map_err(|it| Error::os("start a thread", it))?;
        }
        watched.push(Watched(Arc::downgrade(&loans), Arc::downgrade(board)));
        Ok(loans)
    }

    /// Comes at the start of each call. It waits for no other rank.
    pub(super) fn tidy(&mut self) {
        self.last_use = Instant::now();
        if self.own.len() > MOST_LOANS {
            self.end_loans(|_| true);
        } else if self.last_use - self.last_check > CHECK_INTERVAL {
            self.end_freed();
        }
        self.ended.retain(|(end, _)| !has_passed(end));
        if self.has_ended_mappings() && has_passed(&self.last_launch) {
            self.unmap_ended_now();
        }
    }

    fn end_freed(&mut self) {
        self.last_check = self.last_use;
        self.end_loans(|loan| !loan.is_allocated());
    }

    fn end_loans(&mut self, ends: impl Fn(&Loan) -> bool) {
        let ended = Vec::from_iter(self.own.extract_if(.., |loan| ends(loan)));
        if !ended.is_empty() {
            self.board.epoch(self.rank).fetch_add(1, SeqCst);
            self.ended.push((self.last_end.clone(), Box::new(ended)));
        }
    }

    pub(super) fn lend(&mut self, mesh: &Mesh, span: Span<'_>) -> Result<Share> {
        let bytes = span.address()..span.address() + span.len;
        let holds_it = |it: &Loan| it.range.start <= bytes.start && bytes.end <= it.range.end;
        let loan = match self.own.iter().position(|it| holds_it(it) && it.is_allocated()) {
            Some(at) => &self.own[at],
            None => self.add_loan(mesh, bytes.clone())?,
        };
        let offset = bytes.start - loan.range.start;
        Ok(Share { number: loan.number, key: loan.region.key(), offset })
    }

    #[cold]
    fn add_loan(&mut self, mesh: &Mesh, bytes: Range<usize>) -> Result<&Loan> {
        // A peer's driver refuses new memory while it has freed memory of these addresses open.
        self.end_freed();
        let (range, buffer_ids) = allocations_around(bytes)?;
        // SAFETY: the memory is touched only by the collectives that are given buffers in it, and
        // those keep it allocated. `lend` checks that it is still this memory.
        let whole = unsafe { mesh.context.register(range.start as *mut u8, range.len(), ()) }?;
        let region = mesh.worker.expose(&whole, Access::ReadWrite)?;
        self.last_number += 1;
        Ok(self.own.push_mut(Loan { number: self.last_number, range, buffer_ids, region }))
    }

    /// At least `len` bytes that can be lent. The collectives outside graphs share them.
    pub(super) fn staging(&mut self, mesh: &Mesh, ordinal: u32, len: usize) -> Result<Buffer> {
        if let Some(old) = self.staging.take_if(|it| it.len() < len) {
            self.ended.push((self.last_end.clone(), Box::new(old)));
        }
        let len = len.next_multiple_of((len.next_power_of_two() / 4).max(256));
        let allocate = || mesh.context.alloc_on(MemoryType::Cuda, len, ordinal);
        let staging = self.staging.take().map_or_else(allocate, Ok)?;
        Ok(self.staging.insert(staging).clone())
    }

    fn has_ended_mappings(&self) -> bool {
        (0..MAX_RANKS).any(|rank| self.board.epoch(rank).load(SeqCst) != self.epochs[rank])
    }

    /// Unmaps the memory of the ranks that have ended a loan.
    pub(super) fn unmap_ended(&mut self, mesh: &Mesh) -> Result<()> {
        if self.has_ended_mappings() {
            self.last_launch.iter().try_for_each(|end| wait_for(mesh, end))?;
            self.unmap_ended_now();
        }
        Ok(())
    }

    #[cold]
    fn unmap_ended_now(&mut self) {
        let now = std::array::from_fn(|rank| self.board.epoch(rank).load(SeqCst));
        let before = std::mem::replace(&mut self.epochs, now);
        self.mapped.retain(|&(rank, _), _| before[rank] == now[rank]);
    }

    /// Maps a peer's loan for the GPU of `near`. It fails if the peer has.
    pub(super) fn map(
        &mut self,
        mesh: &Mesh,
        (peer, share): (usize, Share),
        near: &Buffer,
    ) -> Result<Result<Buffer, Unmapped>> {
        if let Some((mapping, _)) = self.mapped.get(&(peer, share.number)) {
            return Ok(Ok(mapping.clone()));
        }
        let region = mesh.link(peer).endpoint.import(&share.key).map_err(|it| blame(peer, it))?;
        let mut mapping = region.map_near(near);
        if mapping.is_err() {
            // Another group may have freed memory of the same addresses open.
            for other in all_loans() {
                let Some(mut other) = other.try_lock() else { continue };
                other.last_launch.iter().try_for_each(|end| wait_for(mesh, end))?;
                other.mapped.clear();
            }
            mapping = region.map_near(near);
        }
        let mapping = mapping.map_err(|error| Unmapped::new(&error, &region, near));
        Ok(mapping.inspect(|it| _ = self.mapped.insert((peer, share.number), (it.clone(), region))))
    }

    /// Like [`Self::map`], when other ranks' streams are waiting and there is no other way.
    pub(super) fn require(
        &mut self,
        mesh: &Mesh,
        loan: (usize, Share),
        near: &Buffer,
    ) -> Result<Buffer> {
        let mut deadline = Deadline::new(MAP_TIMEOUT);
        loop {
            if is_any_rank_awaited() {
                deadline.limit = deadline.waited() + MAP_TIMEOUT;
            }
            let reason = match self.map(mesh, loan, near)? {
                Ok(mapping) => return Ok(mapping),
                Err(Unmapped { reason, .. }) => reason,
            };
            mesh.peers.check_not_aborted()?;
            match deadline.check() {
                Err(error) if error.kind() == ErrorKind::Timeout => {
                    let message = format!("it cannot map a buffer of rank {}: {reason}", loan.0);
                    return Err(Error::new(ErrorKind::NoPath, message));
                }
                checked => checked.map(|()| deadline.pause())?,
            }
        }
    }

    fn release_if_idle(&mut self) {
        let has_any = !self.own.is_empty() || !self.mapped.is_empty() || !self.ended.is_empty();
        if has_any && self.last_use.elapsed() >= KEPT_IDLE_FOR && has_passed(&self.last_end) {
            self.end_loans(|_| true);
            (self.mapped, self.ended, self.staging) = Default::default();
        }
    }
}

fn all_loans() -> Vec<Arc<Mutex<Loans>>> {
    WATCHED.lock().iter().filter_map(|it| it.0.upgrade()).collect()
}

/// Whether a stream waits for a call that a rank has yet to make, which defers all unmappings.
fn is_any_rank_awaited() -> bool {
    let boards = Vec::from_iter(WATCHED.lock().iter().filter_map(|it| it.1.upgrade()));
    boards.iter().any(|board| board.is_ahead())
}

fn keep_watch() {
    loop {
        thread::sleep(KEPT_IDLE_FOR / 2);
        for loans in all_loans() {
            loans.try_lock().iter_mut().for_each(|it| it.release_if_idle());
        }
        let mut watched = WATCHED.lock();
        watched.retain(|it| it.0.strong_count() > 0);
        if watched.is_empty() {
            return;
        }
    }
}
