//! A pair of adapters to a peer: whether it works, and how fast.
//!
//! No transfer takes a path before a read of the peer's beacon has come back over it. So a path that
//! leads nowhere holds none of the user's memory, and the transfer can still go another way.

use std::time::{Duration, Instant};

use ferrolane_uct::{Error, LinkCount, Result};

use super::{Destination, Initiator, Operation, Owner, meter::Meter};
use crate::{
    connecting::{ConnectState, unreachable},
    fabric::{Address, Port},
    nic::Nic,
    routes::{Rail, RemoteByte, Route},
};

/// How long an unproven path is waited for before the next one is tried beside it.
const PATIENCE: Duration = Duration::from_millis(250);
/// The pause after a failed proof is as long as the path has been failing, within these bounds.
const PAUSES: [Duration; 2] = [PATIENCE, Duration::from_secs(5)];

pub(super) struct Path {
    pub route: Route,
    pub name: Vec<u8>,
    beacon: RemoteByte,
    /// The id of the port that last used it, and what that one knows.
    pub known: Option<(u64, Address)>,
    pub connect_state: ConnectState,
    /// `None` once it has been proven from its present port.
    pub doubt: Option<Doubt>,
    /// What the provider has of it.
    pub in_flight: usize,
    /// It has a [`super::Rest`] of a list, and takes nothing else until that is posted.
    pub is_backed_up: bool,
    pub meter: Meter,
    /// The bytes that it has been given to put and to get.
    pub bytes: [u64; 2],
    pub failures: u64,
    /// No long stripe has crossed it since it last failed one.
    pub is_suspect: bool,
    /// Something has come back over it since the last look for stalls.
    pub has_answered: bool,
    /// The looks that count against it since its stripes last had an answer.
    pub silent_looks: u32,
}

pub(super) struct Doubt {
    since: Instant,
    /// When the read that is in flight was posted.
    posted: Option<Instant>,
    /// Why the last try has failed, and when the next one is due.
    failure: Option<(Error, Instant)>,
}

pub(super) enum Health {
    Up(Destination),
    Connecting,
    /// It is taking too long to wait for it alone.
    Late,
    Down(Error),
}

impl Path {
    pub(super) fn new(route: Route, rail: &Rail) -> Self {
        Self {
            route,
            name: rail.name.clone(),
            beacon: rail.beacon,
            known: None,
            connect_state: ConnectState::default(),
            doubt: None,
            in_flight: 0,
            is_backed_up: false,
            meter: Meter::default(),
            bytes: [0; 2],
            failures: 0,
            is_suspect: false,
            has_answered: false,
            silent_looks: 0,
        }
    }

    /// It starts from a new port.
    pub(super) fn restart(&mut self) {
        self.connect_state = ConnectState::default();
        self.doubt.get_or_insert_with(|| Doubt {
            since: Instant::now(),
            posted: None,
            failure: None,
        });
    }

    /// An operation on it has failed.
    pub(super) fn on_failure(&mut self) {
        self.failures += u64::from(self.doubt.is_none());
        self.restart();
    }

    /// Follows a failure that a transfer goes on after. A path that drops only large packets passes
    /// its proof, so one that fails again is left alone for longer.
    pub(super) fn hold_off(&mut self, error: &Error, timeout: Duration) {
        if let Some(doubt) = self.doubt.as_mut().filter(|it| it.failure.is_none()) {
            let was_suspect = std::mem::replace(&mut self.is_suspect, true);
            let pause = if was_suspect { PAUSES[1] } else { 2 * PAUSES[0] };
            doubt.failure = Some((error.clone(), Instant::now() + pause.min(timeout / 2)));
        }
    }

    pub(super) fn count(&self, nic: &Nic) -> LinkCount {
        let mut count = LinkCount::new(nic.link_to(&self.name));
        [count.sent, count.received] = self.bytes;
        (count.sockets, count.failures) = (self.doubt.is_none().into(), self.failures);
        count
    }

    pub(super) fn on_proof(&mut self, result: Result<u64>) {
        match (result, &mut self.doubt) {
            (Err(error), Some(doubt)) => doubt.fail(error),
            // A read from before the failure proves nothing.
            (_, doubt) => _ = doubt.take_if(|it| it.posted.is_some()),
        }
    }
}

impl Doubt {
    fn fail(&mut self, error: Error) {
        let pause = self.since.elapsed().clamp(PAUSES[0], PAUSES[1]);
        (self.posted, self.failure) = (None, Some((error, Instant::now() + pause)));
    }

    fn is_due(&self) -> bool {
        self.posted.is_none() && self.failure.as_ref().is_none_or(|(_, due)| *due <= Instant::now())
    }

    fn health(&self, timeout: Duration) -> Health {
        match &self.failure {
            Some((error, _)) if error.refusal().is_some() => Health::Down(error.clone()),
            Some((error, _)) if self.since.elapsed() > timeout => {
                Health::Down(unreachable(error, timeout).into())
            }
            _ if self.posted.is_some_and(|posted| posted.elapsed() > timeout) => {
                Health::Down(unreachable("a read has no answer", timeout).into())
            }
            None if self.since.elapsed() < PATIENCE => Health::Connecting,
            _ => Health::Late,
        }
    }
}

/// Whether a path can be used now. Asking carries its proof forward.
#[inline]
pub(super) fn health(initiator: &mut Initiator, link: usize, path: usize) -> Health {
    match initiator.destination(link, path) {
        Ok(to) if initiator.links[link].paths[path].doubt.is_none() => Health::Up(to),
        Ok(to) => prove(initiator, to).unwrap_or_else(Health::Down),
        Err(error) => Health::Down(error),
    }
}

/// Reads the peer's beacon, and says whether there was room for that.
#[cold]
pub(super) fn probe(initiator: &mut Initiator, to: Destination) -> Result<bool> {
    let word = to.word(initiator.path(to).beacon);
    // SAFETY: `offer` notes the slot as lent.
    let read = |port: &Port, slot| unsafe { port.read_byte(word, slot) };
    let is_posted = initiator.offer((initiator.operations.vacant_key(), to), read)?;
    if is_posted {
        initiator.admit(Operation::new(Owner::Proof, to));
    }
    Ok(is_posted)
}

#[cold]
fn prove(initiator: &mut Initiator, to: Destination) -> Result<Health> {
    let is_due = initiator.path(to).doubt.as_ref().is_some_and(Doubt::is_due);
    let offered = is_due.then(|| probe(initiator, to));
    let timeout = initiator.shared.config.timeout;
    let Some(doubt) = &mut initiator.path(to).doubt else { return Ok(Health::Up(to)) };
    match offered {
        Some(Ok(true)) => doubt.posted = Some(Instant::now()),
        Some(Err(error)) if error.refusal().is_some() => doubt.fail(error),
        Some(Err(error)) => return Err(error),
        Some(Ok(false)) | None => {}
    }
    Ok(doubt.health(timeout))
}
