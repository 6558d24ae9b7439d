//! One process's share of a check: a memory domain, an iface, and a strict account of its events.

use std::{
    any::Any,
    collections::{BTreeMap, HashMap, HashSet},
    os::fd::BorrowedFd,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use fastrand::Rng;
use ferrolane::Context;
use ferrolane_uct::{
    Attachment, Caps, Channel, ChannelId, Device, Endpoint, Environment, Event, Identity, Iface,
    Md, Readiness, Reason, Refusal, Setting, Settings, Token, Transport,
};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;

use super::memory::{Allocation, Memories};
use crate::{
    Outcome, TIMEOUT, fail,
    peer::{IDLE_HOOK, IdleHook},
    rng, skip,
};

/// The transports under test. A peer lists the same cases, and so finds them here too.
static ENROLLED: Mutex<BTreeMap<String, Arc<dyn Transport>>> = Mutex::new(BTreeMap::new());

/// Makes a transport known by its name, and tells what it can do when no setting has a value.
pub(super) fn register(transport: Arc<dyn Transport>) -> Outcome<Caps> {
    ENROLLED.lock().insert(transport.name().to_owned(), transport.clone());
    // Every process lists the cases, and most must start with no context behind them.
    match transport.open(&Environment::new(Identity::current()?, Settings::default())) {
        Ok(md) => Ok(md.caps().clone()),
        Err(refusal) => skip(refusal),
    }
}

pub(super) fn transport(name: &str) -> Arc<dyn Transport> {
    ENROLLED.lock()[name].clone()
}

/// What a context would open `transport` with. Only a context parses settings, so one is built
/// with a stand-in that declares the same ones.
pub(super) fn environment(transport: &dyn Transport) -> Outcome<Environment> {
    struct StandIn(Vec<Setting>, OnceLock<Environment>);
    // SAFETY: it never opens.
    unsafe impl Transport for StandIn {
        fn name(&self) -> &str {
            "stand_in"
        }

        fn settings(&self) -> &[Setting] {
            &self.0
        }

        fn open(&self, environment: &Environment) -> Result<Arc<dyn Md>, Refusal> {
            self.1.get_or_init(|| environment.clone());
            Err(Refusal::new(Reason::Unsupported, "it only takes note of the settings"))
        }
    }
    let stand_in = Arc::new(StandIn(transport.settings().to_vec(), OnceLock::new()));
    Context::builder().shared_transport(stand_in.clone()).build()?;
    Ok(stand_in.1.get().expect("a context opens every transport").clone())
}

pub(super) fn open_md(transport: &dyn Transport) -> Outcome<Arc<dyn Md>> {
    Ok(transport.open(&environment(transport)?)?)
}

/// The fields are in the order in which the contract has them dropped.
pub(super) struct Side {
    pub(super) endpoint: Option<Box<dyn Endpoint>>,
    pub(super) channels: HashMap<u32, Box<dyn Channel>>,
    pub(super) iface: Box<dyn Iface>,
    /// What each pending operation may still read.
    pending: HashMap<u64, Vec<u8>>,
    /// What its `Exporter` has made.
    pub(super) keys: Vec<Attachment>,
    /// What the other side may import.
    pub(super) exposed: Vec<Allocation>,
    pub(super) memories: Memories,
    pub(super) md: Arc<dyn Md>,
    pub(super) results: Vec<ferrolane_uct::Result<u64>>,
    /// The channels that the last progress called readable.
    pub(super) readable: HashSet<ChannelId>,
    prepared: HashSet<Device>,
    tokens: u64,
    rng: Rng,
}

impl Side {
    pub(super) fn open(name: String) -> Outcome<Self> {
        let transport = transport(&name);
        let environment = environment(&*transport)?;
        let md = transport.open(&environment)?;
        md.probe()?;
        Ok(Self {
            endpoint: None,
            channels: HashMap::new(),
            iface: md.open_iface()?,
            pending: HashMap::new(),
            keys: Vec::new(),
            exposed: Vec::new(),
            memories: Memories::new(md.clone(), &environment),
            md,
            results: Vec::new(),
            readable: HashSet::new(),
            prepared: HashSet::new(),
            tokens: 0,
            rng: rng(),
        })
    }

    /// The far side. An adapter's peer may need its progress, so that goes on between calls.
    pub(super) fn open_far(name: String) -> Outcome<Self> {
        let mut side = Self::open(name)?;
        IDLE_HOOK.set(side.iface.exporter().map(|_| Self::serve as IdleHook));
        Ok(side)
    }

    /// Progresses and sleeps, as the service thread would, until there is a call.
    fn serve(this: &mut dyn Any, call: BorrowedFd<'_>) {
        let side: &mut Self = this.downcast_mut().expect("the peer holds a side");
        loop {
            side.progress().expect("progress keeps the contract");
            let timeout = match side.iface.arm() {
                // Nobody is going to read that message now.
                Readiness::Busy if !side.readable.is_empty() => PollTimeout::from(1u8),
                Readiness::Busy => PollTimeout::ZERO,
                Readiness::PollAfter(_) => PollTimeout::from(1u8),
                Readiness::Idle => PollTimeout::NONE,
            };
            let fds = [call].into_iter().chain(side.iface.wake_fd());
            let mut fds = Vec::from_iter(fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
            let is_called = poll(&mut fds, timeout).is_ok() && fds[0].any() == Some(true);
            side.iface.disarm();
            if is_called {
                return;
            }
        }
    }

    pub(super) fn prepare(&mut self, device: Option<Device>) -> Outcome {
        let new = device.filter(|&device| self.prepared.insert(device));
        Ok(new.and_then(|device| self.iface.prepare(device)).map_or(Ok(()), |setup| setup())?)
    }

    /// A token whose high bits are in use too.
    pub(super) fn token(&mut self) -> Token {
        self.tokens += 1;
        Token(self.tokens.wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    /// Expects exactly one completion for `token`, and keeps `payload` intact until then.
    pub(super) fn expect_completion(&mut self, token: Token, payload: Vec<u8>) {
        self.pending.insert(token.0, payload);
    }

    pub(super) fn progress(&mut self) -> Outcome {
        let earlier = Event::Readable(ChannelId(u32::MAX));
        let mut events = vec![earlier.clone()];
        self.iface.progress(&mut events);
        assert_eq!(events.first(), Some(&earlier), "progress may only append");
        self.readable.clear();
        for event in events.drain(1..) {
            match event {
                Event::Completed(token, result) => {
                    let Some(mut payload) = self.pending.remove(&token.0) else {
                        return fail(format!("{token:?} completed, but was not pending"));
                    };
                    scribble(&mut payload);
                    self.results.push(result);
                }
                Event::Readable(id) => drop(self.readable.insert(id)),
                other => return fail(format!("nothing here should cause {other:?}")),
            }
        }
        Ok(())
    }

    /// Progresses until `attempt` gives a value. In between it sleeps whenever the iface allows,
    /// so a lost wake-up is a failure.
    #[track_caller]
    pub(super) fn until<T>(
        &mut self,
        what: &str,
        mut attempt: impl FnMut(&mut Self) -> Outcome<Option<T>>,
    ) -> Outcome<T> {
        let (start, mut spins) = (Instant::now(), self.rng.u32(..8).pow(2));
        loop {
            self.progress()?;
            if let Some(value) = attempt(self)? {
                return Ok(value);
            }
            if start.elapsed() > TIMEOUT {
                return fail(format!("gave up waiting for {what}"));
            }
            match spins.checked_sub(1) {
                Some(left) => spins = left,
                None if self.sleep()? => {}
                None => return fail(format!("the iface slept through {what}")),
            }
        }
    }

    /// Sleeps as the worker would. It is false if a promised wake-up did not come.
    fn sleep(&mut self) -> Outcome<bool> {
        let mut readiness = self.iface.arm();
        if readiness == Readiness::Idle && self.rng.bool() {
            readiness = self.iface.arm();
        }
        let woken = match readiness {
            Readiness::Busy => true,
            Readiness::PollAfter(time) => self.wakes_within(time).map(|_| true)?,
            Readiness::Idle => self.wakes_within(TIMEOUT)?,
        };
        self.iface.disarm();
        Ok(woken)
    }

    pub(super) fn wakes_within(&self, time: Duration) -> Outcome<bool> {
        let fd = self.iface.wake_fd().map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        Ok(poll(&mut Vec::from_iter(fd), PollTimeout::try_from(time)?)? > 0)
    }

    /// Progresses until the iface is idle, and leaves it armed.
    #[track_caller]
    pub(super) fn settle(&mut self) -> Outcome {
        self.settle_until(|readiness| readiness == Readiness::Idle)
    }

    #[track_caller]
    pub(super) fn settle_until(&mut self, is_enough: fn(Readiness) -> bool) -> Outcome {
        crate::eventually("the iface is idle", || {
            self.iface.disarm();
            self.progress()?;
            Ok(is_enough(self.iface.arm()))
        })
    }

    /// Waits for every pending operation, and takes all results so far.
    #[track_caller]
    pub(super) fn drain(&mut self) -> Outcome<Vec<ferrolane_uct::Result<u64>>> {
        self.until("completions", |side| Ok(side.pending.is_empty().then_some(())))?;
        Ok(std::mem::take(&mut self.results))
    }

    /// [`Self::drain`] for operations that must succeed, and are no atomics.
    #[track_caller]
    pub(super) fn complete_all(&mut self) -> Outcome {
        for result in self.drain()? {
            assert_eq!(result?, 0, "only an atomic completes with a value");
        }
        Ok(())
    }
}

/// Overwrites what the transport has said it no longer reads.
pub(super) fn scribble(bytes: &mut [u8]) {
    bytes.fill(0xdd);
    std::hint::black_box(bytes);
}

/// A timer of seconds is there for failures, and does not stand in for a wake-up.
pub(super) fn allows_sleep(readiness: Readiness) -> bool {
    match readiness {
        Readiness::Busy => false,
        Readiness::PollAfter(time) => time.as_secs() > 0,
        Readiness::Idle => true,
    }
}
