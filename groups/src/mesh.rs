//! The connections between all ranks, and what happens when one of them fails.
//!
//! A rank that cannot go on tells all the others why, and closes its connections. So a rank need
//! only watch the one that it is waiting for.

use std::{thread, time::Duration};

use ferrolane::{
    Buffer, Context, Endpoint, Error, ErrorKind, Match, Received, Request, Result, Slice, Worker,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    error::{malformed, name_ranks},
    patience::{GLANCE, Patience},
};

const CONTROL: u64 = 0;
const DATA: u64 = 1;
const ALARM: u64 = 2;
const FAREWELL: u64 = 3;
/// The longest control message.
const INBOX_LEN: usize = 64 << 10;
/// How long the ranks that are waiting too get to answer an alarm.
const ROLL_CALL: Duration = Duration::from_secs(2);

/// Why a collective call ended early.
pub(crate) enum Stop {
    /// All ranks have this error, and are still in step.
    Agreed(Error),
    /// This rank cannot stay in step.
    Broken(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Broken(error)
    }
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("plain data always serializes")
}

/// Transfers, each with its peer.
type Posted<T> = Vec<(usize, Result<Request<T>>)>;

fn all_started<T>(posted: Posted<T>) -> Result<Vec<(usize, Request<T>)>> {
    let started =
        |(peer, request): (_, Result<_>)| Ok((peer, request.map_err(|it| blame(peer, it))?));
    posted.into_iter().map(started).collect()
}

pub(crate) struct Link {
    pub endpoint: Endpoint,
    pub same_host: bool,
}

pub(crate) struct Mesh {
    pub context: Context,
    pub worker: Worker,
    pub rank: usize,
    pub timeout: Duration,
    /// By rank; `None` for this one.
    links: Vec<Option<Link>>,
    inbox: Buffer,
    broken: Option<Error>,
}

impl Mesh {
    pub(crate) fn new(
        context: &Context,
        worker: Worker,
        (rank, links): (usize, Vec<Option<Link>>),
        timeout: Duration,
    ) -> Self {
        let inbox = context.adopt(vec![0; INBOX_LEN]);
        Self { context: context.clone(), worker, rank, timeout, links, inbox, broken: None }
    }

    pub(crate) fn size(&self) -> usize {
        self.links.len()
    }

    pub(crate) fn link(&self, peer: usize) -> &Link {
        self.links[peer].as_ref().expect("a rank has a link to every other")
    }

    pub(crate) fn links(&self) -> impl Iterator<Item = (usize, &Link)> {
        self.links.iter().enumerate().filter_map(|(peer, link)| Some((peer, link.as_ref()?)))
    }

    /// It may go by rendezvous, so hear from the others before waiting for it.
    pub(crate) fn tell(&self, peer: usize, message: &impl Serialize) -> Result<Request> {
        let bytes = self.context.adopt(encode(message));
        self.link(peer).endpoint.send(CONTROL, &bytes).map_err(|error| blame(peer, error))
    }

    pub(crate) fn hear<T: DeserializeOwned>(&self, peer: usize) -> Result<T> {
        let from = Match::tag(CONTROL).source(&self.link(peer).endpoint);
        let mut bytes = vec![0; self.wait(peer, self.worker.recv(from, &self.inbox))?.len];
        self.inbox.read(0, &mut bytes)?;
        postcard::from_bytes(&bytes).map_err(|cause| malformed(peer, cause))
    }

    pub(crate) fn send(&self, peer: usize, data: Slice<'_>) -> Result<Request> {
        self.link(peer).endpoint.send(DATA, data)
    }

    pub(crate) fn receive(&self, peer: usize, data: Slice<'_>) -> Result<Request<Received>> {
        self.worker.recv(Match::tag(DATA).source(&self.link(peer).endpoint), data)
    }

    /// Waits for something that `peer` has a part in.
    pub(crate) fn wait<T>(&self, peer: usize, request: Result<Request<T>>) -> Result<T> {
        let wait = |request| Patience::new(self.timeout).wait(request, || self.check_quiet());
        request.and_then(wait).map_err(|error| blame(peer, error))
    }

    pub(crate) fn wait_for_all(&self, sends: Posted<()>, receives: Posted<Received>) -> Result<()> {
        // A rank may be waiting for what could not be posted, so that fails before any wait.
        let (sends, receives) = (all_started(sends)?, all_started(receives)?);
        sends.into_iter().try_for_each(|(peer, send)| self.wait(peer, Ok(send)))?;
        receives.into_iter().try_for_each(|(peer, receive)| self.wait(peer, Ok(receive)).map(drop))
    }

    pub(crate) fn bid_farewell(&self) {
        // A rank that cannot be told has gone already.
        self.links().for_each(|(_, link)| drop(link.endpoint.send(FAREWELL, Slice::EMPTY)));
    }

    /// Whether a rank has gone after finishing its work.
    pub(crate) fn has_left_in_order(&self, peer: usize, end: &Error) -> bool {
        let farewell = Match::tag(FAREWELL).source(&self.link(peer).endpoint);
        end.kind() == ErrorKind::Closed || self.worker.probe(farewell).is_some()
    }

    /// Fails if another rank has raised the alarm.
    pub(crate) fn check_quiet(&self) -> Result<()> {
        match self.worker.probe(ALARM) {
            None => Ok(()),
            Some(_) => Err(Error::new(ErrorKind::Closed, "another rank has given up")),
        }
    }

    pub(crate) fn check_whole(&self) -> Result<()> {
        self.broken.as_ref().map_or(Ok(()), |cause| Err(cause.context("the group is broken")))
    }

    /// Breaks the group on all ranks, and returns the root cause.
    #[cold]
    pub(crate) fn break_up(&mut self, own: Error) -> Error {
        let mut silent: Vec<_> = self.links().map(|(peer, _)| peer).collect();
        let cause = match (own.kind(), self.take_alarms(&mut silent)) {
            (ErrorKind::Closed | ErrorKind::PeerFailed | ErrorKind::Timeout, Some(earlier)) => {
                earlier
            }
            (ErrorKind::Closed | ErrorKind::PeerFailed | ErrorKind::Timeout, None) => own,
            _ => own.context(format_args!("rank {}", self.rank)),
        };
        let alarm = self.context.adopt(encode(&cause));
        for (_, link) in self.links() {
            // A rank that cannot be told has gone already.
            let _ = link.endpoint.send(ALARM, &alarm);
        }
        let cause = if cause.kind() == ErrorKind::Timeout { self.call_roll(silent) } else { cause };
        self.links().for_each(|(_, link)| drop(link.endpoint.clone().close()));
        self.broken.insert(cause).clone()
    }

    /// The rank that a wait was for may itself be waiting, so this finds those that are not.
    fn call_roll(&self, mut silent: Vec<usize>) -> Error {
        let patience = Patience::new(ROLL_CALL);
        while !silent.is_empty() && patience.check().is_ok() {
            thread::sleep(GLANCE);
            self.take_alarms(&mut silent);
        }
        let limit = format!("FERROLANE_GROUP_TIMEOUT, which is {:?}", self.timeout);
        let message = match silent.is_empty() {
            true => format!("the ranks gave up waiting for each other after {limit}"),
            false => format!("{} did not take part within {limit}", name_ranks(&silent)),
        };
        Error::new(ErrorKind::Timeout, message)
    }

    /// Strikes the ranks that have raised the alarm off `silent`, and returns the first one's
    /// cause.
    fn take_alarms(&self, silent: &mut Vec<usize>) -> Option<Error> {
        let mut first = None;
        while let Some(alarm) = self.worker.claim(ALARM) {
            silent.retain(|&peer| self.link(peer).endpoint.peer() != alarm.peer());
            first = first.or_else(|| postcard::from_bytes(alarm.data()?).ok());
        }
        first
    }
}

/// Names the rank in an error that says that it has gone.
pub(crate) fn blame(peer: usize, error: Error) -> Error {
    match error.kind() {
        ErrorKind::PeerFailed => error.context(format_args!("rank {peer} has died")),
        ErrorKind::Closed => error.context(format_args!("rank {peer} has left the group")),
        _ => error,
    }
}
