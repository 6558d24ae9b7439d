//! A transfer between an agent's memory and a peer's.
//!
//! Posting never waits for the peer, nor for a long copy. A transfer that needs a connection or keys,
//! or would keep the CPU copying, is queued on the peer's backlog and started from there.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{self, Poll, Wake},
    time::Duration,
};

use ferrolane::{
    Buffer,
    uct::{Direction, fork::Generation, give_way},
};
use foldhash::HashMap;
use parking_lot::Mutex;

use super::{
    connection::{Link, Target, Targets},
    desc::Memory,
    directory::Directory,
    error::{Failure, Result, Status},
    notes::{self, Sending},
    peer::Peer,
    plan::{Part, Plan},
    table::Entry,
    usage::{Claim, wait_until_over},
};

/// A copy of more bytes between host buffers takes milliseconds, and is made in the background.
const LONG_COPY: usize = 16 << 20;

/// The local memory, by the serial of its registration. Deregistering waits for the claims.
type Buffers = HashMap<u64, (Buffer, Claim)>;

#[derive(Default)]
struct HasEnded(AtomicBool);

impl Wake for HasEnded {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    Queued(Buffers),
    Running {
        sending: Sending,
        refusal: Option<Failure>,
        /// For a long copy, a part of which each test of the request would make.
        has_ended: Option<Arc<HasEnded>>,
    },
    Over(Result<()>),
}

struct State {
    peer: Arc<Peer>,
    sender: Arc<str>,
    plan: Plan<Target>,
    is_write: bool,
    is_long: bool,
    /// It was made from lists that nobody has prepared.
    is_one_off: bool,
    /// If it is empty, none is sent.
    note: Vec<u8>,
    stage: Stage,
    /// Whether a stale key is worth asking the peer which of its registrations are left.
    may_retry: bool,
}

/// The backlog shares it while it is queued.
#[derive(Clone)]
pub(super) struct PeerTransfer(Arc<Mutex<State>>, Generation);

impl PeerTransfer {
    pub(super) fn new(
        (sender, peer): (Arc<str>, Arc<Peer>),
        (plan, bytes): (Plan<Target>, usize),
        (is_write, is_one_off): (bool, bool),
        note: Vec<u8>,
    ) -> Self {
        let Part { local, remote, .. } = &plan.parts[0];
        let is_long = bytes > LONG_COPY
            && [local.name, remote.name].iter().all(|it| it.desc.memory == Memory::Dram);
        let (stage, may_retry) = (Stage::Idle, false);
        let state =
            State { peer, sender, plan, is_write, is_long, is_one_off, note, stage, may_retry };
        Self(Arc::new(Mutex::new(state)), Generation::current())
    }

    /// A `note` that is not empty replaces the last one.
    pub(super) fn post(&self, directory: &Directory, note: Vec<u8>) -> Result<()> {
        let state = &mut *self.0.lock();
        if !note.is_empty() {
            state.note = note;
        }
        if !state.note.is_empty() {
            state.peer.unsent.lock().require_room(&state.peer.name)?;
        }
        state.plan.rebind_local(&directory.memory.table)?;
        state.may_retry = true;
        self.start_or_queue(state)
    }

    fn start_or_queue(&self, state: &mut State) -> Result<()> {
        state.peer.require_known()?;
        state.rebind_remote()?;
        let claim = |part: &Part<_>| part.local.claim(Some(&state.peer), !state.is_write);
        let link = state.peer.connection.ready(state.targets()).filter(|_| !state.is_long);
        if let Some(started) = link.map(|link| state.start(&link, claim)) {
            state.stage = started;
            return Ok(());
        }
        let buffers = state.plan.parts.iter().map(|it| Ok((it.local.name.serial, claim(it)?)));
        let (buffers, this) = (buffers.collect::<Result<_>>()?, self.clone());
        let job = Box::new(move |reached| this.start_queued(reached));
        state.peer.reach_later(state.targets().cloned().collect(), Some(job))?;
        state.stage = Stage::Queued(buffers);
        Ok(())
    }

    fn start_queued(&self, mut reached: Result<()>) {
        loop {
            let mut state = self.0.lock();
            let Some(missing) = state.resume(reached) else { return };
            let peer = state.peer.clone();
            drop(state);
            reached = peer.reach(&missing);
        }
    }

    pub(super) fn test(&self) -> Option<Result<()>> {
        if let Err(forked) = self.1.require_current() {
            return Some(Err(forked.into()));
        }
        // Only the backlog contends for it, and that may be copying.
        let Some(mut state) = self.0.try_lock().filter(|it| !it.is_with_our_threads()) else {
            // They may need the CPU on which the program polls.
            give_way();
            return None;
        };
        let state = &mut *state;
        match state.test()? {
            // Another registration of the peer's may cover the same memory.
            Err(why) if why.status == Status::NotFound && std::mem::take(&mut state.may_retry) => {
                state.peer.connection.give_back(state.targets());
                self.start_or_queue(state).err().map(Err)
            }
            outcome => Some(outcome),
        }
    }

    /// Says whether it is over.
    pub(super) fn stop(&self, timeout: Duration) -> bool {
        let Some(mut state) = self.0.try_lock_for(timeout) else { return false };
        if let Stage::Running { sending: Sending { request, .. }, has_ended, .. } = &mut state.stage
        {
            // A wait replaces the request's waker.
            *has_ended = None;
            request.cancel();
            if wait_until_over(request, timeout).is_err() {
                return false;
            }
        }
        state.stage = Stage::Idle;
        true
    }

    /// The seconds that the cost model expects. It blocks for the keys, which decide the path.
    pub(super) fn estimate(&self, directory: &Directory) -> Result<f64> {
        loop {
            let mut state = self.0.lock();
            state.peer.require_known()?;
            state.plan.rebind_local(&directory.memory.table)?;
            state.rebind_remote()?;
            if let Some(link) = state.peer.connection.ready(state.targets()) {
                return state.estimate(&link);
            }
            let (peer, missing) = (state.peer.clone(), state.targets().cloned().collect());
            drop(state);
            peer.reach(&missing)?;
        }
    }
}

impl State {
    fn targets(&self) -> impl Iterator<Item = &Arc<Entry<Target>>> {
        self.plan.parts.iter().map(|part| &part.remote)
    }

    fn rebind_remote(&mut self) -> Result<()> {
        let blame = |why: Failure| why.status.because(format!("agent {:?}: {why}", self.peer.name));
        self.may_retry |= self.plan.rebind_remote(&self.peer.targets).map_err(blame)?;
        Ok(())
    }

    /// `claim` gives a part's memory, and what must be held until that part has been posted.
    fn start<C>(&self, link: &Link, claim: impl Fn(&Part<Target>) -> Result<(Buffer, C)>) -> Stage {
        let blame = |error| Failure::from(self.peer.blame(error));
        // Many short parts would else be copied as they are posted, and no release could stop them.
        let endpoint = link.endpoint.for_batch(if self.is_long { self.plan.size().0 } else { 0 });
        let posted = self.plan.post(|part| {
            let remote = (&*endpoint, link.region(&part.remote));
            let (buffer, _held) = claim(part)?;
            part.post_to_peer(&buffer, remote, (self.is_write, self.is_long)).map_err(blame)
        });
        let running = posted.and_then(|(request, refusal)| {
            let sending = match refusal.is_none() && !self.note.is_empty() {
                true => notes::send(&link.endpoint, &self.sender, &self.note, Some(request)),
                false => Ok(request.into()),
            };
            Ok(Stage::Running { sending: sending.map_err(blame)?, refusal, has_ended: None })
        });
        running.unwrap_or_else(|why| Stage::Over(Err(why)))
    }

    /// Starts it if it is still queued. If it cannot start yet, this gives what must be imported.
    fn resume(&mut self, reached: Result<()>) -> Option<Targets> {
        if !matches!(self.stage, Stage::Queued(_)) {
            return None;
        }
        let ready = reached.and_then(|()| self.rebind_remote());
        self.stage = match (ready, &self.stage) {
            (Ok(()), Stage::Queued(buffers)) => match self.peer.connection.ready(self.targets()) {
                Some(link) => {
                    self.start(&link, |it| Ok((buffers[&it.local.name.serial].0.clone(), ())))
                }
                None => return Some(self.targets().cloned().collect()),
            },
            (ready, _) => Stage::Over(ready),
        };
        if let (Stage::Running { sending, has_ended, .. }, true) = (&mut self.stage, self.is_long) {
            // Awaiting it hands the rest of the copy to the service thread.
            let waker = has_ended.insert(Arc::default()).clone().into();
            let polled =
                Pin::new(&mut sending.request).poll(&mut task::Context::from_waker(&waker));
            if let Poll::Ready(result) = polled {
                self.stage = Stage::Over(self.conclude(result));
            }
        }
        None
    }

    /// Whether a test would get it no further.
    fn is_with_our_threads(&self) -> bool {
        match &self.stage {
            Stage::Running { has_ended: Some(it), .. } => !it.0.load(Relaxed),
            stage => matches!(stage, Stage::Queued(_)),
        }
    }

    fn test(&mut self) -> Option<Result<()>> {
        match &mut self.stage {
            Stage::Idle | Stage::Queued(_) => None,
            Stage::Running { sending, .. } => sending.request.test().map(|it| self.conclude(it)),
            Stage::Over(outcome) => Some(outcome.clone()),
        }
    }

    fn conclude(&mut self, result: ferrolane::Result<()>) -> Result<()> {
        match std::mem::take(&mut self.stage) {
            Stage::Running { refusal: Some(refusal), .. } => Err(refusal),
            _ => result.map_err(|error| self.peer.blame(error).into()),
        }
    }

    /// The parts are in flight together, so only one of them waits out its latency.
    fn estimate(&self, link: &Link) -> Result<f64> {
        let direction = if self.is_write { Direction::Put } else { Direction::Get };
        let (mut latency_ns, mut moving_ns) = (0.0_f64, 0.0);
        for part in &self.plan.parts {
            let ((buffer, _claim), (bytes, pieces)) = (part.local.claim(None, false)?, part.size());
            let cost = link.region(&part.remote).cost(direction, &buffer, bytes, pieces)?;
            latency_ns = latency_ns.max(cost.latency_ns);
            moving_ns += cost.time_ns(bytes, pieces) - cost.latency_ns;
        }
        Ok((latency_ns + moving_ns) / 1e9)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        if let Stage::Running { sending, .. } = std::mem::take(&mut self.stage)
            && !self.note.is_empty()
            && !sending.request.is_done()
        {
            self.peer.unsent.lock().add(sending, self.note.len());
        }
        // A registration that one transfer moves whole is usually a tensor that its owner is about
        // to deregister. That takes a round trip for each one that we still hold. If it is used
        // again after all, we keep it.
        let is_spent = |part: &&Part<Target>| {
            self.is_one_off
                && part.size().0 == part.remote.name.desc.len
                && !part.remote.was_given_back.swap(true, Relaxed)
        };
        self.peer
            .connection
            .give_back(self.plan.parts.iter().filter(is_spent).map(|it| &it.remote));
    }
}
