//! The GPU allocations that ranks have lent to the leaders, which keep them mapped between calls.
//!
//! A framework cuts its arrays from a few allocations, and uses other arrays in each call. So whole
//! allocations are lent, and a loan keeps none alive: the program may free one whenever no
//! collective is using it. The memory stays in use until the leaders unmap it. They unmap
//! everything once any rank has noticed a free, and when the group has been idle for a second.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use ferrolane::{Access, Buffer, Error, Region, RemoteRegion, Result, uct::start_thread};
use ferrolane_cuda::{Allocation, Driver, Event};
use parking_lot::Mutex;

use super::wait_for;
use crate::{
    error::{OnGpu, invalid},
    job::Span,
    mesh::{Mesh, blame},
    sharing::{Share, ShareId, Unmapped},
};

const KEPT_IDLE_FOR: Duration = Duration::from_secs(1);
/// How often a busy group looks for allocations that have been freed.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// How long an allocation that a leader could not map is not offered again.
const REFUSED_FOR: Duration = Duration::from_secs(1);
const MOST_LOANS: usize = 512;

/// The loans of all groups. A thread watches them for as long as there are any.
static WATCHED: Mutex<Vec<Weak<Mutex<Loans>>>> = Mutex::new(Vec::new());

#[derive(Clone, Copy)]
pub(super) enum State {
    Offered,
    Mapped,
    Refused { leader: usize, at: Instant },
}

struct Loan {
    number: u64,
    range: Range<usize>,
    /// One for each chunk of virtual memory, and just one for other memory.
    buffer_ids: Vec<u64>,
    region: Region,
    state: State,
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

pub(super) struct Loans {
    own: Vec<Loan>,
    last_number: u64,
    mapped: HashMap<ShareId, (Buffer, RemoteRegion)>,
    /// This rank has ended a loan or a mapping, and the others have yet to hear of it.
    pub must_start_afresh: bool,
    /// The end of the last collective outside a graph, which comes after all earlier ones.
    pub last_end: Option<Arc<Event>>,
    pub last_use: Instant,
    last_check: Instant,
}

impl Loans {
    pub(super) fn new() -> Result<Arc<Mutex<Self>>> {
        let loans = Arc::new(Mutex::new(Self {
            own: Vec::new(),
            last_number: 0,
            mapped: HashMap::new(),
            must_start_afresh: false,
            last_end: None,
            last_use: Instant::now(),
            last_check: Instant::now(),
        }));
        let mut watched = WATCHED.lock();
        if watched.is_empty() {
            start_thread("ferrolane-loans", keep_watch)
                .map_err(|it| Error::os("start a thread", it))?;
        }
        watched.push(Arc::downgrade(&loans));
        Ok(loans)
    }

    /// Comes at the start of each call.
    pub(super) fn tidy(&mut self) {
        self.last_use = Instant::now();
        if self.own.len() > MOST_LOANS {
            self.end_loans(|_| true);
        } else if self.last_use - self.last_check > CHECK_INTERVAL {
            self.end_freed();
        }
    }

    fn end_freed(&mut self) {
        self.last_check = self.last_use;
        self.end_loans(|loan| !loan.is_allocated());
    }

    fn end_loans(&mut self, ends: impl Fn(&Loan) -> bool) {
        self.must_start_afresh |= self.own.extract_if(.., |loan| ends(loan)).count() > 0;
    }

    pub(super) fn lend(&mut self, mesh: &Mesh, span: Span<'_>) -> Result<(Share, State)> {
        let bytes = span.address()..span.address() + span.len;
        let holds_it = |it: &Loan| it.range.start <= bytes.start && bytes.end <= it.range.end;
        let loan = match self.own.iter().position(|it| holds_it(it) && it.is_allocated()) {
            Some(at) => &mut self.own[at],
            None => self.add_loan(mesh, bytes.clone())?,
        };
        if matches!(loan.state, State::Refused { at, .. } if at.elapsed() > REFUSED_FOR) {
            loan.state = State::Offered;
        }
        let offset = bytes.start - loan.range.start;
        Ok((Share { number: loan.number, key: loan.region.key(), offset }, loan.state))
    }

    #[cold]
    fn add_loan(&mut self, mesh: &Mesh, bytes: Range<usize>) -> Result<&mut Loan> {
        // A leader's driver refuses new memory while it has freed memory of these addresses open.
        self.end_freed();
        let (range, buffer_ids) = allocations_around(bytes)?;
        // SAFETY: the memory is touched only by the collectives that are given buffers in it, and
        // those keep it allocated. `lend` checks that it is still this memory.
        let whole = unsafe { mesh.context.register(range.start as *mut u8, range.len(), ()) }?;
        let region = mesh.worker.expose(&whole, Access::ReadWrite)?;
        self.last_number += 1;
        let (number, state) = (self.last_number, State::Offered);
        Ok(self.own.push_mut(Loan { number, range, buffer_ids, region, state }))
    }

    pub(super) fn set_state(&mut self, share: Share, state: State) {
        self.own.iter_mut().filter(|it| it.number == share.number).for_each(|it| it.state = state);
    }

    /// Unmaps everything, as all ranks do in the same call.
    #[cold]
    pub(super) fn start_afresh(&mut self, mesh: &Mesh) -> Result<()> {
        if !self.mapped.is_empty() {
            self.last_end.iter().try_for_each(|end| wait_for(mesh, end))?;
            self.mapped.clear();
        }
        let mapped = self.own.iter_mut().filter(|loan| matches!(loan.state, State::Mapped));
        mapped.for_each(|loan| loan.state = State::Offered);
        self.must_start_afresh = false;
        Ok(())
    }

    pub(super) fn mapping(&self, peer: usize, share: Share) -> Option<&Buffer> {
        self.mapped.get(&(peer, share.number)).map(|(mapping, _)| mapping)
    }

    /// Maps a peer's loan for the GPU of `near`. It fails if the peer has.
    #[cold]
    pub(super) fn map(
        &mut self,
        mesh: &Mesh,
        (peer, share): (usize, Share),
        near: &Buffer,
    ) -> Result<Result<(), Unmapped>> {
        if self.mapping(peer, share).is_some() {
            return Ok(Ok(()));
        }
        let region = mesh.link(peer).endpoint.import(&share.key).map_err(|it| blame(peer, it))?;
        let mapping = region.map_near(near).or_else(|_| {
            // Another group may have freed memory of the same addresses open.
            release_idle(Duration::ZERO);
            region.map_near(near)
        });
        Ok(match mapping {
            Ok(mapping) => Ok(_ = self.mapped.insert((peer, share.number), (mapping, region))),
            Err(error) => Err(Unmapped::new(&error, &region, near)),
        })
    }

    fn release_if_idle(&mut self, idle: Duration) {
        let is_in_use = |end: &Arc<Event>| end.is_finished() == Ok(false);
        let has_any = !self.own.is_empty() || !self.mapped.is_empty();
        if has_any && self.last_use.elapsed() >= idle && !self.last_end.iter().any(is_in_use) {
            self.must_start_afresh = true;
            self.mapped.clear();
            self.own.clear();
        }
    }
}

/// Ends the loans of the groups that have been in no call for this long.
fn release_idle(idle: Duration) {
    let all = Vec::from_iter(WATCHED.lock().iter().filter_map(Weak::upgrade));
    all.iter().filter_map(|loans| loans.try_lock()).for_each(|mut it| it.release_if_idle(idle));
}

fn keep_watch() {
    loop {
        thread::sleep(KEPT_IDLE_FOR / 2);
        release_idle(KEPT_IDLE_FOR);
        let mut watched = WATCHED.lock();
        watched.retain(|loans| loans.strong_count() > 0);
        if watched.is_empty() {
            return;
        }
    }
}
