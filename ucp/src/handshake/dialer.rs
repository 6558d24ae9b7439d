//! The dialer's half of the handshake, over all its sockets, as a state machine with no I/O.

use std::{collections::VecDeque, mem::take, time::Instant};

use super::{
    Input, Introduction, LocalWorker, Output,
    race::{Credentials, Race},
};
use crate::{
    Error, ErrorKind, Refusal, Result,
    base::TransportId,
    sys::{Place, Remote, hung_up_early},
    wire::{Frame, Policy, Terms, out_of_turn},
};

/// Names a socket among those of one dial. It is never reused.
pub(super) type SocketId = usize;

/// What the driver must do. Afterwards it closes each socket for which [`Dialer::missing`] is
/// `None`.
pub(super) enum Action {
    Connect(SocketId, Place),
    Send(SocketId, Output),
    /// Offer a channel on this transport, and pass the answer to [`Dialer::on_answer`].
    Offer(Greeted, TransportId, ChannelSocket),
    End(Result<()>),
}

/// Where a channel's TCP socket comes from.
#[derive(Debug, PartialEq)]
pub(super) enum ChannelSocket {
    NotNeeded,
    /// The driver makes both ends, and sends one along with the offer.
    Loopback,
    Joined(SocketId),
}

/// A socket on which hellos have been exchanged.
pub(super) struct Greeted {
    pub socket: SocketId,
    pub peer: Introduction,
}

/// What the newest socket is for. An earlier socket that has been greeted stays open meanwhile.
#[derive(Default)]
enum Purpose {
    #[default]
    First,
    /// It leads to the peer's Unix socket, and is to replace this TCP socket.
    Nearer(Greeted),
    /// It is the second TCP socket, for the channel of this transport.
    Channel(Greeted, TransportId),
}

enum Stage {
    Racing(Race),
    /// We have sent `Hello` or `Join` on the socket that won.
    Asking {
        socket: SocketId,
        terms: Terms,
    },
    Offering(TransportId),
}

pub(super) struct Dialer {
    places: Vec<Place>,
    secret: Vec<u8>,
    policy: Policy,
    deadline: Instant,
    /// The transports whose channels turned out not to open, with the reasons.
    refused: Vec<(TransportId, Refusal)>,
    purpose: Purpose,
    stage: Stage,
    next_socket: SocketId,
    actions: VecDeque<Action>,
}

impl Dialer {
    /// Starts a dial, which connects to the first place that proves `secret`.
    pub(super) fn new(
        places: Vec<Place>,
        (secret, policy): (&[u8], Policy),
        now: Instant,
        deadline: Instant,
    ) -> Self {
        let (stage, next_socket) = (Stage::Racing(Race::new(&places, 0, now)), places.len());
        let (secret, (refused, purpose, actions)) = (secret.into(), Default::default());
        let mut this = Self {
            places,
            secret,
            policy,
            deadline,
            refused,
            purpose,
            stage,
            next_socket,
            actions,
        };
        this.on_time(now);
        this
    }

    pub(super) fn secret(&self) -> &[u8] {
        &self.secret
    }

    pub(super) fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// How many plain bytes to read from the socket, or 0 to read frames. `None` if the dial no
    /// longer uses it.
    pub(super) fn missing(&self, socket: SocketId) -> Option<usize> {
        match &self.stage {
            _ if self.is_held(socket) => Some(0),
            Stage::Racing(race) => race.missing(socket),
            Stage::Asking { socket: asked, .. } => (*asked == socket).then_some(0),
            Stage::Offering(_) => None,
        }
    }

    /// Whether this is the greeted socket that stays open while another is dialled.
    fn is_held(&self, socket: SocketId) -> bool {
        matches!(&self.purpose, Purpose::Nearer(it) | Purpose::Channel(it, _) if it.socket == socket)
    }

    /// When [`Self::on_time`] must be called.
    pub(super) fn next_timeout(&self) -> Instant {
        let Stage::Racing(race) = &self.stage else { return self.deadline };
        race.next_timeout().map_or(self.deadline, |due| due.min(self.deadline))
    }

    pub(super) fn on_time(&mut self, now: Instant) {
        match &mut self.stage {
            Stage::Racing(race) if now < self.deadline => race.on_time(now, &mut self.actions),
            _ if now < self.deadline => {}
            Stage::Racing(race) if !matches!(self.purpose, Purpose::Nearer(_)) => {
                self.actions.push_back(Action::End(Err(race.failure())));
            }
            _ => {
                let message = "the handshake did not end within FERROLANE_TIMEOUT";
                let error = Error::new(ErrorKind::Unreachable, message);
                self.actions.push_back(Action::End(Err(error)));
            }
        }
    }

    /// Takes the listener's answer to the offer. After a refusal the dial starts again, with the
    /// next transport.
    pub(super) fn on_answer(&mut self, answer: Result<()>, now: Instant) {
        match (&self.stage, answer.as_ref().err().and_then(Error::refusal)) {
            (&Stage::Offering(transport), Some(refusal)) => {
                self.refused.push((transport, refusal.clone()));
                self.race(&self.places.clone(), Purpose::First, now);
                self.on_time(now);
            }
            _ => self.actions.push_back(Action::End(answer)),
        }
    }

    /// Takes a socket's input, or its failure.
    pub(super) fn handle(
        &mut self,
        socket: SocketId,
        input: Result<Input>,
        worker: &impl LocalWorker,
        now: Instant,
    ) {
        let result = match self.missing(socket) {
            None => return,
            Some(_) if self.is_held(socket) => {
                Err(input.map_or(hung_up_early(), |_| out_of_turn()))
            }
            Some(_) => self.advance(socket, input, worker, now).or_else(|error| {
                let Purpose::Nearer(first) = take(&mut self.purpose) else { return Err(error) };
                // The peer's Unix socket is out of reach, as it is from another network namespace.
                self.choose_channel(first, worker, now)
            }),
        };
        match result {
            Ok(()) => self.on_time(now),
            Err(error) => self.actions.push_back(Action::End(Err(error))),
        }
    }

    fn advance(
        &mut self,
        socket: SocketId,
        input: Result<Input>,
        worker: &impl LocalWorker,
        now: Instant,
    ) -> Result<()> {
        match (&mut self.stage, input) {
            (Stage::Racing(race), input) => {
                let is_for_channel = matches!(self.purpose, Purpose::Channel(..));
                let credentials =
                    Credentials { secret: &self.secret, policy: self.policy, is_for_channel };
                let won = race.handle((socket, input), credentials, now, &mut self.actions)?;
                let Some(terms) = won else { return Ok(()) };
                self.actions.push_back(Action::Send(socket, Output::LastBytes(Vec::new(), terms)));
                let frame = match &self.purpose {
                    Purpose::Channel(first, _) => Frame::Join(first.peer.hello.cookie),
                    _ => Frame::Hello(worker.hello()),
                };
                self.actions.push_back(Action::Send(socket, Output::Frame(frame)));
                self.stage = Stage::Asking { socket, terms };
                Ok(())
            }
            (Stage::Asking { terms, .. }, Ok(Input::Frame((Frame::Hello(hello), fds), from))) => {
                let terms = terms.salted(hello.salt);
                let peer = Introduction::new(worker.identity(), (hello, fds), from, terms)?;
                self.on_hello(Greeted { socket, peer }, worker, now)
            }
            (_, Ok(Input::Frame((Frame::Joined, _), _))) => {
                let Purpose::Channel(first, transport) = take(&mut self.purpose) else {
                    return Err(out_of_turn());
                };
                self.offer(first, transport, ChannelSocket::Joined(socket));
                Ok(())
            }
            (_, input) => input.and(Err(out_of_turn())),
        }
    }

    fn on_hello(&mut self, new: Greeted, worker: &impl LocalWorker, now: Instant) -> Result<()> {
        let Introduction { hello, remote, .. } = &new.peer;
        let may_move = !remote.is_unix() && hello.identity.host == worker.identity().host;
        let chosen = match (take(&mut self.purpose), hello.local_name) {
            (Purpose::First, Some(name)) if may_move => {
                self.race(&[Place::Abstract(name)], Purpose::Nearer(new), now);
                return Ok(());
            }
            (Purpose::First, _) => new,
            (Purpose::Nearer(first), _) if first.peer.hello.worker != hello.worker => first,
            (Purpose::Nearer(first), _) => {
                // `Moved` only keeps the listener from counting the first socket as dropped.
                self.actions.push_back(Action::Send(first.socket, Output::Frame(Frame::Moved)));
                new
            }
            (Purpose::Channel(..), _) => return Err(out_of_turn()),
        };
        self.choose_channel(chosen, worker, now)
    }

    fn choose_channel(
        &mut self,
        on: Greeted,
        worker: &impl LocalWorker,
        now: Instant,
    ) -> Result<()> {
        let (transport, needs_socket) = worker.choose_transport(&on.peer, &self.refused)?;
        match on.peer.remote {
            _ if !needs_socket => self.offer(on, transport, ChannelSocket::NotNeeded),
            Remote::Unix { .. } => self.offer(on, transport, ChannelSocket::Loopback),
            // The same port again, so that one firewall rule or forwarded port is enough.
            Remote::Tcp(at, _) => {
                self.race(&[Place::Tcp(at)], Purpose::Channel(on, transport), now)
            }
        }
        Ok(())
    }

    fn race(&mut self, places: &[Place], purpose: Purpose, now: Instant) {
        (self.stage, self.purpose) =
            (Stage::Racing(Race::new(places, self.next_socket, now)), purpose);
        self.next_socket += places.len();
    }

    fn offer(&mut self, on: Greeted, transport: TransportId, socket: ChannelSocket) {
        self.stage = Stage::Offering(transport);
        self.actions.push_back(Action::Offer(on, transport, socket));
    }
}
