//! What any thread may ask about the other ranks, also while another is in a collective call.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use ferrolane::{Endpoint, Error, ErrorKind, Match, Result, Worker, uct::fork::Generation};
use parking_lot::Mutex;

use crate::{
    mesh::{ABORT, EXIT, blame},
    watchdog::Watchdog,
};

/// How long a wait goes on after the death of a rank that it is not for. That rank may have done its
/// part, and then the wait is about to end.
const GRACE: Duration = Duration::from_millis(400);

pub(crate) struct Peers {
    pub worker: Worker,
    /// By rank; `None` for this one.
    pub endpoints: Vec<Option<Endpoint>>,
    /// The program's, in place of the setting.
    pub own_timeout: Mutex<Option<Duration>>,
    /// Why a thread of this rank has aborted the group.
    pub given_up: OnceLock<Error>,
    /// For this rank's sends to itself, from the first one on.
    pub loopback: OnceLock<Result<Endpoint>>,
    pub watchdog: Arc<Watchdog>,
    /// A forked child lacks the memory that the ranks share.
    pub generation: Generation,
    /// The longest that a wait polls.
    pub spin: Duration,
    default_timeout: Duration,
    first_death: OnceLock<Instant>,
}

impl Peers {
    pub(crate) fn new(worker: Worker, endpoints: Vec<Option<Endpoint>>, timeout: Duration) -> Self {
        let (own_timeout, given_up, loopback, watchdog, first_death) = Default::default();
        let spin = worker.context().setting_values().duration("spin").unwrap_or_default();
        Self {
            worker,
            endpoints,
            own_timeout,
            given_up,
            loopback,
            watchdog,
            generation: Generation::current(),
            spin,
            default_timeout: timeout,
            first_death,
        }
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (usize, &Endpoint)> {
        self.endpoints.iter().enumerate().filter_map(|(rank, it)| Some((rank, it.as_ref()?)))
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.own_timeout.lock().unwrap_or(self.default_timeout)
    }

    pub(crate) fn describe_timeout(&self) -> String {
        match *self.own_timeout.lock() {
            Some(timeout) => format!("the group's time-out, which is {timeout:?}"),
            None => format!("FERROLANE_GROUP_TIMEOUT, which is {:?}", self.default_timeout),
        }
    }

    /// Whether a rank has gone after finishing its work.
    pub(crate) fn has_left_in_order(&self, peer: &Endpoint, end: &Error) -> bool {
        end.kind() == ErrorKind::Closed
            || self.worker.probe(Match::tag(EXIT).source(peer)).is_some()
    }

    pub(crate) fn check_not_given_up(&self) -> Result<()> {
        self.given_up.get().cloned().map_or(Ok(()), Err)
    }

    /// Fails if any rank has aborted the group.
    pub(crate) fn check_not_aborted(&self) -> Result<()> {
        match self.worker.probe(ABORT) {
            None => self.check_not_given_up(),
            Some(_) => Err(Error::new(ErrorKind::Closed, "another rank has given up")),
        }
    }

    /// For a wait for a rank that may be busy elsewhere, and so cannot tell of a death.
    pub(crate) fn check_none_has_died(&self) -> Result<()> {
        let death = |(rank, peer): (_, &Endpoint)| {
            let end = peer.status().err().filter(|end| !self.has_left_in_order(peer, end))?;
            Some(blame(rank, end))
        };
        let death = self.all().find_map(death);
        let is_due = |_: &Error| self.first_death.get_or_init(Instant::now).elapsed() > GRACE;
        death.filter(is_due).map_or(Ok(()), Err)
    }

    /// Fails once no rank is left that could send.
    pub(crate) fn check_any_left(&self) -> Result<()> {
        let ends = self.all().map(|(rank, it)| it.status().err().map(|end| blame(rank, end)));
        let ends = ends.collect::<Option<Vec<_>>>().unwrap_or_default();
        ends.into_iter().min_by_key(|end| end.kind() != ErrorKind::PeerFailed).map_or(Ok(()), Err)
    }
}
