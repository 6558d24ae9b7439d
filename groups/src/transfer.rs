//! Sends and receives between two ranks.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, Weak},
    task::{self, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use ferrolane::{
    Endpoint, Error, ErrorKind, Mark, Match, Received, Request, Result, Slice, Stream, Worker,
};
use parking_lot::Mutex;

use crate::{
    Group,
    deadline::{CHECK_INTERVAL, Deadline},
    error::invalid,
    mesh::{USER_TAGS, blame},
    peers::Peers,
};

/// When an operation starts. An `Option<Stream>` converts to `On` or `Now`.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Order {
    /// At once.
    Now,
    /// When the stream has finished its present work.
    After(Stream),
    /// The same, but the stream's later work waits for the operation.
    On(Stream),
}

impl Order {
    pub(crate) fn stream(self) -> Option<Stream> {
        match self {
            Self::Now => None,
            Self::After(stream) | Self::On(stream) => Some(stream),
        }
    }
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
    progress: Arc<Mutex<Progress>>,
    group: Group,
}

struct Progress {
    state: State,
    holds: Arc<Holds>,
    /// A peer can make the copy with these while a waiting stream keeps this rank out of the driver.
    tickets: Option<Box<dyn Send + Sync>>,
}

/// The streams that wait for a transfer, whose end wakes this.
#[derive(Default)]
struct Holds(Mutex<Vec<Mark>>);

impl Wake for Holds {
    fn wake(self: Arc<Self>) {
        let holds = std::mem::take(&mut *self.0.lock());
        drop(holds);
    }
}

/// The transfers of GPU memory, of all groups, that no stream may be waiting for.
static UNATTENDED: Mutex<Vec<Listed>> = Mutex::new(Vec::new());

type Listed = (Weak<Mutex<Progress>>, Weak<Peers>);

/// The workers whose pending transfers need this process to call the driver, since they hold no
/// stream whose kernel could make their copies.
pub(crate) fn unattended() -> Vec<Worker> {
    let upgrade = |it: &Listed| it.0.upgrade().zip(it.1.upgrade());
    let mut all = Vec::from_iter(UNATTENDED.lock().iter().filter_map(upgrade));
    // A thread that is waiting for one may keep it locked.
    all.retain(|(it, _)| it.try_lock().is_none_or(|it| it.is_unattended()));
    all.dedup_by_key(|(_, peers)| Arc::as_ptr(peers));
    all.iter().map(|(_, peers)| peers.worker.clone()).collect()
}

/// These are not collective, and any thread may call them at any time. The messages between two
/// ranks that have the same tag match in the order of the calls. A rank may send to itself.
impl Group {
    /// Starts a send. It may not end until the other rank has started its receive.
    pub fn send<'a>(
        &self,
        data: impl Into<Slice<'a>>,
        rank: usize,
        tag: u32,
        order: impl Into<Order>,
    ) -> Result<Transfer> {
        let (to, tag, data) =
            (self.endpoint_or_loopback(rank)?, USER_TAGS + u64::from(tag), data.into());
        let order = order.into();
        let tickets = tickets_of(data, order);
        let request = match order {
            Order::Now => to.send(tag, data),
            Order::After(stream) => to.mark(stream).and_then(|it| to.after(&it).send(tag, data)),
            Order::On(stream) => to.on(stream).send(tag, data),
        };
        let request = request.map_err(|error| self.explain_end(Some(rank), error))?;
        let state = State::Sending(request, Transferred { rank, len: data.piece().len });
        Ok(self.transfer(state, tickets))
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
            which = which.source(self.endpoint_or_loopback(rank)?);
        }
        let order = order.into();
        let tickets = tickets_of(buffer, order);
        let request = match order {
            Order::Now => worker.recv(which, buffer),
            Order::After(stream) => {
                worker.mark(stream).and_then(|it| worker.after(&it).recv(which, buffer))
            }
            Order::On(stream) => worker.on(stream).recv(which, buffer),
        };
        let request = request.map_err(|error| self.explain_end(rank, error))?;
        Ok(self.transfer(State::Receiving(request, rank), tickets))
    }

    fn transfer(&self, state: State, tickets: Option<Box<dyn Send + Sync>>) -> Transfer {
        let is_unattended = tickets.is_some();
        let progress = Arc::new(Mutex::new(Progress { state, holds: Arc::default(), tickets }));
        if is_unattended {
            let mut all = UNATTENDED.lock();
            all.retain(|(it, _)| it.strong_count() > 0);
            all.push((Arc::downgrade(&progress), Arc::downgrade(&self.peers)));
        }
        Transfer { progress, group: self.clone() }
    }

    fn endpoint_or_loopback(&self, rank: usize) -> Result<&Endpoint> {
        let Peers { worker, loopback, .. } = &*self.peers;
        if rank != self.rank() {
            return self.endpoint(rank);
        }
        loopback.get_or_init(|| worker.connect(&worker.address())).as_ref().map_err(Error::clone)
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

/// `None` for host memory, and for a transfer that holds its stream from the start.
fn tickets_of(memory: Slice<'_>, order: Order) -> Option<Box<dyn Send + Sync>> {
    let on_gpu = memory.buffer().filter(|it| !it.memory_type().is_host());
    on_gpu.filter(|_| !matches!(order, Order::On(_))).map(|it| it.keep_tickets())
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
            let patience = Some(left.min(CHECK_INTERVAL));
            if let Some(result) = self.progress.lock().advance(&self.group, patience, &deadline) {
                return result;
            } else if left <= CHECK_INTERVAL {
                let message = format!("the transfer has not ended within {timeout:?}");
                return Err(Error::new(ErrorKind::Timeout, message));
            }
        }
    }

    /// Like [`wait`](Self::wait), but the stream's later work waits in place of this thread.
    ///
    /// If the transfer fails after this has returned, the stream goes on and the group is broken.
    /// Where the GPU has no hardware queue left for a waiting stream, this thread waits.
    pub fn wait_on(&mut self, stream: Stream) -> Result<()> {
        if let Some(result) = self.test() {
            return result.map(drop);
        }
        let hold = match self.group.peers.worker.hold(stream) {
            Err(error) if error.kind() == ErrorKind::OutOfResources => {
                return self.wait_timeout(Duration::MAX).map(drop);
            }
            hold => hold?,
        };
        self.progress.lock().holds.0.lock().push(hold);
        if let Some(result) = self.test() {
            return result.map(drop);
        }
        let (progress, mut deadline) = (self.progress.clone(), Deadline::new(Duration::MAX));
        let is_pending = move |group: &Group| {
            deadline.limit = group.peers.timeout();
            let result = progress.lock().advance(group, None, &deadline);
            result.map(|result| result.map_err(|error| group.abort(error))).is_none()
        };
        let watched = self.group.peers.watchdog.add(&self.group, Box::new(is_pending));
        watched.or_else(|_| self.wait_timeout(Duration::MAX).map(drop))
    }

    /// The result, if it has ended.
    pub fn test(&mut self) -> Option<Result<Transferred>> {
        self.progress.lock().advance(&self.group, None, &Deadline::new(Duration::MAX))
    }
}

impl Progress {
    fn is_unattended(&self) -> bool {
        self.holds.0.lock().is_empty()
            && match &self.state {
                State::Sending(request, _) => !request.is_done(),
                State::Receiving(request, _) => !request.is_done(),
                State::Ended(_) => false,
            }
    }

    fn advance(
        &mut self,
        group: &Group,
        patience: Option<Duration>,
        deadline: &Deadline,
    ) -> Option<Result<Transferred>> {
        let (peers, holds) = (&group.peers, &self.holds);
        let (ended, rank) = match &mut self.state {
            State::Ended(result) => (Some(result.clone()), None),
            State::Sending(request, sent) => {
                (holds.poll(request, patience).map(|it| it.map(|()| *sent)), Some(Some(sent.rank)))
            }
            State::Receiving(request, rank) => {
                let name_sender = |Received { peer, len, .. }| {
                    let sender = peers.all().find(|(_, it)| it.peer() == peer);
                    Transferred { rank: sender.map_or(group.rank(), |(rank, _)| rank), len }
                };
                (holds.poll(request, patience).map(|it| it.map(name_sender)), Some(*rank))
            }
        };
        let ended = match (ended, rank) {
            (Some(ended), None) => ended,
            (Some(ended), Some(rank)) => ended.map_err(|error| group.explain_end(rank, error)),
            (None, rank) => {
                let is_from_any = rank == Some(None);
                let has_peer = || if is_from_any { peers.check_any_left() } else { Ok(()) };
                let may_go_on =
                    peers.check_not_aborted().and_then(|()| peers.check_none_has_died());
                let cause =
                    may_go_on.and_then(|()| has_peer()).and_then(|()| deadline.check()).err()?;
                if let State::Receiving(request, _) = &self.state {
                    request.cancel();
                }
                Err(group.abort(cause))
            }
        };
        (self.state, self.tickets) = (State::Ended(ended.clone()), None);
        self.holds.wake_by_ref();
        Some(ended)
    }
}

impl Holds {
    /// The request's result. If it has none, its end will wake these.
    fn poll<T>(
        self: &Arc<Self>,
        request: &mut Request<T>,
        patience: Option<Duration>,
    ) -> Option<Result<T>> {
        let result = patience.map(|it| request.wait_timeout(it)).or_else(|| request.test());
        if request.is_taken() || self.0.lock().is_empty() {
            return result.filter(|_| request.is_taken());
        }
        match Pin::new(request).poll(&mut task::Context::from_waker(&Waker::from(self.clone()))) {
            Poll::Ready(result) => Some(result),
            Poll::Pending => None,
        }
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.progress.lock().state {
            State::Sending(..) => "Transfer(sending)",
            State::Receiving(..) => "Transfer(receiving)",
            State::Ended(_) => "Transfer(ended)",
        })
    }
}
