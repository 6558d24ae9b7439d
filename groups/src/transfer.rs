//! Sends and receives between two ranks.

use std::{
    fmt,
    time::{Duration, Instant},
};

use ferrolane::{Endpoint, Error, ErrorKind, Match, Received, Request, Result, Slice, Stream};

use crate::{
    Group,
    deadline::{CHECK_INTERVAL, Deadline},
    error::invalid,
    mesh::{USER_TAGS, blame},
};

/// When a send or a receive starts. An `Option<Stream>` converts to `On` or `Now`.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Order {
    /// At once.
    Now,
    /// When the stream has finished its present work. The stream runs on.
    After(Stream),
    /// The same, but the stream's later work waits for the transfer.
    On(Stream),
}

impl From<Option<Stream>> for Order {
    fn from(stream: Option<Stream>) -> Self {
        stream.map_or(Self::Now, Self::On)
    }
}

/// What a [`Transfer`] has moved.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transferred {
    /// The rank at the other end.
    pub rank: usize,
    /// The bytes of the message.
    pub len: usize,
}

enum State {
    Sending(Request, Transferred),
    Receiving(Request<Received>, Option<usize>),
    Ended(Result<Transferred>),
}

/// A send or a receive that has been started. It goes on if it is dropped, as a [`Request`] does.
#[must_use]
pub struct Transfer {
    state: State,
    group: Group,
}

/// These are not collective, and any thread may call them at any time. The messages between two
/// ranks that have the same tag match in the order of the calls.
impl Group {
    /// Starts a send. It may not end until the other rank has started its receive.
    pub fn send<'a>(
        &self,
        data: impl Into<Slice<'a>>,
        rank: usize,
        tag: u32,
        order: impl Into<Order>,
    ) -> Result<Transfer> {
        let (to, tag, data) = (self.endpoint(rank)?, USER_TAGS + u64::from(tag), data.into());
        let request = match order.into() {
            Order::Now => to.send(tag, data),
            Order::After(stream) => to.mark(stream).and_then(|it| to.after(&it).send(tag, data)),
            Order::On(stream) => to.on(stream).send(tag, data),
        };
        let request = request.map_err(|error| self.explain_end(Some(rank), error))?;
        let state = State::Sending(request, Transferred { rank, len: data.piece().len });
        Ok(Transfer { state, group: self.clone() })
    }

    /// Starts a receive from a rank, or with `None` from any. The message may be shorter than the
    /// buffer.
    pub fn recv<'a>(
        &self,
        buffer: impl Into<Slice<'a>>,
        rank: impl Into<Option<usize>>,
        tag: u32,
        order: impl Into<Order>,
    ) -> Result<Transfer> {
        let (worker, rank, buffer): (_, _, Slice<'_>) =
            (&self.peers.worker, rank.into(), buffer.into());
        let mut which = Match::tag(USER_TAGS + u64::from(tag));
        if let Some(rank) = rank {
            which = which.source(self.endpoint(rank)?);
        }
        let request = match order.into() {
            Order::Now => worker.recv(which, buffer),
            Order::After(stream) => {
                worker.mark(stream).and_then(|it| worker.after(&it).recv(which, buffer))
            }
            Order::On(stream) => worker.on(stream).recv(which, buffer),
        };
        let request = request.map_err(|error| self.explain_end(rank, error))?;
        Ok(Transfer { state: State::Receiving(request, rank), group: self.clone() })
    }

    pub(crate) fn endpoint(&self, rank: usize) -> Result<&Endpoint> {
        let endpoint = self.peers.endpoints.get(rank).and_then(Option::as_ref);
        endpoint.ok_or_else(|| invalid(format!("rank {rank} is no other rank of {self:?}")))
    }

    /// An error that says that a rank has gone breaks the group.
    fn explain_end(&self, rank: Option<usize>, error: Error) -> Error {
        if !matches!(error.kind(), ErrorKind::PeerFailed | ErrorKind::Closed) {
            return error;
        }
        let gone = || self.peers.all().find(|(_, it)| it.status().is_err()).map(|(rank, _)| rank);
        self.abort(match rank.or_else(gone) {
            Some(rank) => blame(rank, error),
            None => error,
        })
    }
}

impl Transfer {
    /// Waits until it has ended. A rank that does not answer within the group's time-out breaks the
    /// group.
    pub fn wait(mut self) -> Result<Transferred> {
        self.wait_timeout(Duration::MAX)
    }

    /// Like [`wait`](Self::wait), for at most this long. After that [`ErrorKind::Timeout`] the
    /// transfer goes on.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Transferred> {
        let (started, deadline) = (Instant::now(), Deadline::new(self.group.peers.timeout()));
        loop {
            let left = timeout.saturating_sub(started.elapsed());
            if let Some(result) = self.advance(Some(left.min(CHECK_INTERVAL))) {
                return result;
            } else if let Err(cause) = deadline.check() {
                return self.give_up(cause);
            } else if left <= CHECK_INTERVAL {
                let message = format!("the transfer has not ended within {timeout:?}");
                return Err(Error::new(ErrorKind::Timeout, message));
            }
        }
    }

    /// The result, if it has ended.
    pub fn test(&mut self) -> Option<Result<Transferred>> {
        self.advance(None)
    }

    fn advance(&mut self, patience: Option<Duration>) -> Option<Result<Transferred>> {
        fn result<T>(request: &mut Request<T>, patience: Option<Duration>) -> Option<Result<T>> {
            let result = patience.map(|it| request.wait_timeout(it)).or_else(|| request.test());
            result.filter(|_| request.is_taken())
        }
        let peers = &self.group.peers;
        let (ended, rank) = match &mut self.state {
            State::Ended(result) => return Some(result.clone()),
            State::Sending(request, sent) => {
                (result(request, patience).map(|it| it.map(|()| *sent)), Some(sent.rank))
            }
            State::Receiving(request, rank) => {
                let name_sender = |Received { peer, len, .. }| {
                    let sender = peers.all().find(|(_, it)| it.peer() == peer);
                    let (rank, _) = sender.ok_or_else(|| invalid("the sender is no rank"))?;
                    Ok(Transferred { rank, len })
                };
                (result(request, patience).map(|it| it.and_then(name_sender)), *rank)
            }
        };
        let Some(ended) = ended else {
            let has_peer = || if rank.is_none() { peers.check_any_left() } else { Ok(()) };
            let may_go_on = peers.check_not_aborted().and_then(|()| peers.check_none_has_died());
            let cause = may_go_on.and_then(|()| has_peer()).err()?;
            return Some(self.give_up(cause));
        };
        let ended = ended.map_err(|error| self.group.explain_end(rank, error));
        self.state = State::Ended(ended.clone());
        Some(ended)
    }

    fn give_up(&mut self, cause: Error) -> Result<Transferred> {
        if let State::Receiving(request, _) = &self.state {
            request.cancel();
        }
        let cause = self.group.abort(cause);
        self.state = State::Ended(Err(cause.clone()));
        Err(cause)
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.state {
            State::Sending(..) => "Transfer(sending)",
            State::Receiving(..) => "Transfer(receiving)",
            State::Ended(_) => "Transfer(ended)",
        })
    }
}
