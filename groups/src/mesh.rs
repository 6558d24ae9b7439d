//! The connections between all ranks, and what happens when one of them fails.
//!
//! A rank that cannot go on tells all the others why, and closes its connections. So once all ranks
//! are in a call, each need only watch the one that it is waiting for.

use std::{cell::Cell, sync::Arc, thread, time::Duration};

use ferrolane::{
    Buffer, Context, Endpoint, Error, ErrorKind, Match, Received, Request, Result, Slice, Worker,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    board::Board,
    deadline::{CHECK_INTERVAL, Deadline},
    error::{malformed, name_ranks},
    peers::Peers,
};

const CONTROL: u64 = 0;
pub(crate) const DATA: u64 = 1;
pub(crate) const ABORT: u64 = 2;
pub(crate) const EXIT: u64 = 3;
/// A collective's results may overtake the data of its later rounds.
pub(crate) const RESULT: u64 = 4;
/// The tags of the program's own sends start here.
pub(crate) const USER_TAGS: u64 = 1 << 32;
/// The longest control message.
const INBOX_LEN: usize = 64 << 10;
/// How long the ranks that are waiting too get to answer an abort.
const ABORT_REPLY_TIMEOUT: Duration = Duration::from_secs(2);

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

/// Transfers that have started, each with its peer.
pub(crate) struct Posted<T>(Vec<(usize, Request<T>)>);

impl<T> Posted<T> {
    /// A rank may be waiting for what could not be posted, so that fails before any wait.
    pub(crate) fn new(all: impl IntoIterator<Item = (usize, Result<Request<T>>)>) -> Result<Self> {
        let started =
            |(peer, request): (_, Result<_>)| Ok((peer, request.map_err(|it| blame(peer, it))?));
        all.into_iter().map(started).collect::<Result<_>>().map(Self)
    }
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

pub(crate) struct Link {
    pub endpoint: Endpoint,
    pub same_host: bool,
    pub same_process: bool,
}

pub(crate) struct Mesh {
    pub context: Context,
    pub worker: Worker,
    pub rank: usize,
    pub peers: Arc<Peers>,
    /// Once it is there, all votes go through it.
    pub board: Option<Arc<Board>>,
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
        let endpoints = links.iter().map(|link| Some(link.as_ref()?.endpoint.clone())).collect();
        let peers = Peers::new(worker.clone(), endpoints, timeout).into();
        Self {
            context: context.clone(),
            worker,
            rank,
            peers,
            board: None,
            links,
            inbox,
            broken: None,
        }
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

    /// The other ranks of this host.
    pub(crate) fn neighbours(&self) -> impl Iterator<Item = usize> {
        self.links().filter(|(_, link)| link.same_host).map(|(peer, _)| peer)
    }

    /// The other ranks of this process. A free on any of its threads waits for all their streams,
    /// and keeps those that have yet to enqueue their part out of the driver.
    pub(crate) fn housemates(&self) -> Vec<usize> {
        self.links().filter(|(_, link)| link.same_process).map(|(peer, _)| peer).collect()
    }

    /// Comes before a stream waits for the housemates. No free starts until the result is dropped.
    pub(crate) fn before_enqueuing(&self) -> Result<Option<Box<dyn Send>>> {
        let deferred = (!self.housemates().is_empty()).then(|| self.context.defer_frees());
        self.meet_housemates().map(|()| deferred)
    }

    /// Once they have all enqueued their parts, the program may free again.
    pub(crate) fn meet_housemates(&self) -> Result<()> {
        self.swap_control(&self.housemates(), |_| ()).map(drop)
    }

    /// The message may go by rendezvous, so receive from the others before waiting for it.
    pub(crate) fn send_control(&self, peer: usize, message: &impl Serialize) -> Result<Request> {
        self.send_control_with(peer, message, &[])
    }

    pub(crate) fn send_control_with(
        &self,
        peer: usize,
        message: &impl Serialize,
        tail: &[u8],
    ) -> Result<Request> {
        const USUAL_LEN: usize = 128;
        let room = Vec::with_capacity(USUAL_LEN + tail.len());
        let mut bytes = postcard::to_extend(message, room).expect("plain data always serializes");
        bytes.extend_from_slice(tail);
        let bytes = self.context.adopt(bytes);
        self.link(peer).endpoint.send(CONTROL, &bytes).map_err(|error| blame(peer, error))
    }

    pub(crate) fn receive_control<T: DeserializeOwned>(&self, peer: usize) -> Result<T> {
        self.receive_control_with(peer, &mut Vec::new())
    }

    /// Appends the bytes that follow the message to `tails`.
    pub(crate) fn receive_control_with<T: DeserializeOwned>(
        &self,
        peer: usize,
        tails: &mut Vec<u8>,
    ) -> Result<T> {
        let from = Match::tag(CONTROL).source(&self.link(peer).endpoint);
        let request = self.worker.recv(from, &self.inbox);
        let received = self.wait_while(peer, request, || self.peers.check_none_has_died())?;
        let mut bytes = vec![0; received.len];
        self.inbox.read(0, &mut bytes)?;
        let (message, tail) =
            postcard::take_from_bytes(&bytes).map_err(|it| malformed(peer, it))?;
        tails.extend_from_slice(tail);
        Ok(message)
    }

    /// Tells each of these ranks something, and returns what each has told this one.
    pub(crate) fn swap_control<T: Serialize + DeserializeOwned>(
        &self,
        peers: &[usize],
        message: impl Fn(usize) -> T,
    ) -> Result<Vec<T>> {
        let told = peers.iter().map(|&peer| Ok((peer, self.send_control(peer, &message(peer))?)));
        let told = told.collect::<Result<Vec<_>>>()?;
        let heard = peers.iter().map(|&peer| self.receive_control(peer)).collect::<Result<_>>()?;
        // This may be the last call before the process ends.
        told.into_iter().try_for_each(|(peer, send)| self.wait(peer, Ok(send))).map(|()| heard)
    }

    pub(crate) fn send(&self, peer: usize, tag: u64, data: Slice<'_>) -> Result<Request> {
        self.link(peer).endpoint.send(tag, data)
    }

    pub(crate) fn receive(
        &self,
        peer: usize,
        tag: u64,
        data: Slice<'_>,
    ) -> Result<Request<Received>> {
        self.worker.recv(Match::tag(tag).source(&self.link(peer).endpoint), data)
    }

    /// Waits for something that `peer` has a part in.
    pub(crate) fn wait<T>(&self, peer: usize, request: Result<Request<T>>) -> Result<T> {
        self.wait_while(peer, request, || Ok(()))
    }

    fn wait_while<T>(
        &self,
        peer: usize,
        request: Result<Request<T>>,
        check: impl Fn() -> Result<()>,
    ) -> Result<T> {
        let may_go_on = || self.peers.check_not_aborted().and_then(|()| check());
        // What ends a wait early names its own rank, or none.
        let is_own = Cell::new(true);
        let may_go_on = || may_go_on().inspect_err(|_| is_own.set(false));
        let wait = |request| Deadline::new(self.peers.timeout()).wait(request, may_go_on);
        request.and_then(wait).map_err(|it| if is_own.get() { blame(peer, it) } else { it })
    }

    pub(crate) fn wait_for_all(&self, sends: Posted<()>, receives: Posted<Received>) -> Result<()> {
        sends.0.into_iter().try_for_each(|(peer, send)| self.wait(peer, Ok(send)))?;
        receives.0.into_iter().try_for_each(|(peer, it)| self.wait(peer, Ok(it)).map(drop))
    }

    pub(crate) fn announce_exit(&self) {
        self.board.iter().for_each(|board| board.note_finished());
        // A rank that cannot be told has gone already.
        self.links().for_each(|(_, link)| drop(link.endpoint.send(EXIT, Slice::EMPTY)));
    }

    pub(crate) fn check_not_broken(&self) -> Result<()> {
        self.broken.as_ref().map_or(Ok(()), |cause| Err(cause.context("the group is broken")))
    }

    /// Breaks the group on all ranks, and returns the root cause.
    #[cold]
    pub(crate) fn abort(&mut self, own: Error) -> Error {
        if let Some(board) = self.board.take() {
            board.note_end_of(self.rank);
            board.defer_frees_while_ahead(&self.context);
        }
        let mut silent: Vec<_> = self.links().map(|(peer, _)| peer).collect();
        let cause = match (own.kind(), self.take_aborts(&mut silent)) {
            (ErrorKind::Closed | ErrorKind::PeerFailed | ErrorKind::Timeout, Some(earlier)) => {
                earlier
            }
            (ErrorKind::Closed | ErrorKind::PeerFailed | ErrorKind::Timeout, None) => own,
            _ => own.context(format_args!("rank {}", self.rank)),
        };
        let notice = self.context.adopt(encode(&cause));
        for (_, link) in self.links() {
            // A rank that cannot be told has gone already.
            let _ = link.endpoint.send(ABORT, &notice);
        }
        let cause =
            if cause.kind() == ErrorKind::Timeout { self.name_silent_ranks(silent) } else { cause };
        self.links().for_each(|(_, link)| drop(link.endpoint.clone().close()));
        self.broken.insert(cause).clone()
    }

    /// The rank that a wait was for may itself be waiting, so this finds those that are not.
    fn name_silent_ranks(&self, mut silent: Vec<usize>) -> Error {
        let deadline = Deadline::new(ABORT_REPLY_TIMEOUT);
        while !silent.is_empty() && deadline.check().is_ok() {
            thread::sleep(CHECK_INTERVAL);
            self.take_aborts(&mut silent);
        }
        let limit = self.peers.describe_timeout();
        let message = match silent.is_empty() {
            true => format!("the ranks gave up waiting for each other after {limit}"),
            false => format!("{} did not take part within {limit}", name_ranks(&silent)),
        };
        Error::new(ErrorKind::Timeout, message)
    }

    /// Removes the ranks that have aborted from `silent`, and returns the first one's cause.
    fn take_aborts(&self, silent: &mut Vec<usize>) -> Option<Error> {
        let mut first = None;
        while let Some(notice) = self.worker.claim(ABORT) {
            silent.retain(|&peer| self.link(peer).endpoint.peer() != notice.peer());
            first = first.or_else(|| postcard::from_bytes(notice.data()?).ok());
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
