//! The listener's half of the handshake on one socket, as a state machine with no I/O.

use std::{
    mem::replace,
    net::SocketAddr,
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use zerocopy::{FromBytes, IntoBytes};

use super::{Input, Introduction, LocalWorker, Output};
use crate::{
    Result,
    base::ListenerId,
    uct::Uuid,
    wire::{Frame, Greeting, Policy, Proof, StreamName, Terms, Welcome, WireTicket, out_of_turn},
};

/// How long a socket may take to prove the secret while others are waiting to be accepted.
pub(super) const CROWDED_TIMEOUT: Duration = Duration::from_millis(500);

/// What all the handshakes of one listener share.
pub(super) struct Listener {
    pub id: ListenerId,
    pub secret: Vec<u8>,
    /// The name of the listener's abstract Unix socket, to which a dialer on the same host moves.
    pub local_name: Option<u64>,
    /// Where other hosts reach it.
    pub places: Vec<SocketAddr>,
    pub policy: Policy,
    pub timeout: Duration,
}

/// What the driver must do next. Every step but `Wait` and `Send` ends the handshake on this
/// socket.
pub(super) enum Step {
    Wait,
    Send(Output),
    /// Send this, and hang up.
    Refuse(Output),
    /// Hang up, since the dialer has moved to another socket.
    Moved,
    /// Give the socket to the handshake that has this cookie.
    Join(Uuid),
    /// Give the socket to the stream of this name.
    Lane(StreamName),
    /// Open the channel that the dialer offers.
    Open {
        peer: Introduction,
        transport: String,
        ticket: WireTicket,
        fds: Vec<OwnedFd>,
    },
}

enum Stage {
    Proving { greeting: Greeting, received: Vec<u8> },
    Proved(Terms),
    Greeted(Introduction),
    Ended,
}

pub(super) struct Acceptor {
    pub listener: Arc<Listener>,
    started: Instant,
    /// Names this handshake to the dialer's second socket. The dialer learns it from our hello.
    pub cookie: Uuid,
    stage: Stage,
}

impl Acceptor {
    /// Also returns the greeting, which the listener sends unasked.
    pub(super) fn new(listener: Arc<Listener>, now: Instant) -> Result<(Self, Output)> {
        let (greeting, cookie) = (Greeting::new(listener.policy)?, Uuid::random()?);
        let stage = Stage::Proving { greeting, received: Vec::new() };
        let output = Output::Bytes(greeting.as_bytes().into());
        Ok((Self { listener, started: now, cookie, stage }, output))
    }

    /// How many bytes of the proof have yet to arrive. Frames may be parsed only once this is 0.
    pub(super) fn missing(&self) -> usize {
        let Stage::Proving { received, .. } = &self.stage else { return 0 };
        size_of::<Proof>() - received.len()
    }

    /// When the handshake must be dropped. `crowded` says that accepting has been paused.
    pub(super) fn deadline(&self, crowded: bool) -> Instant {
        let hurried = crowded && self.missing() > 0;
        self.started + if hurried { CROWDED_TIMEOUT } else { self.listener.timeout }
    }

    pub(super) fn handle(&mut self, input: Input, worker: &impl LocalWorker) -> Result<Step> {
        Ok(match (replace(&mut self.stage, Stage::Ended), input) {
            (Stage::Proving { greeting, mut received }, Input::Bytes(bytes, user)) => {
                received.extend(bytes);
                match Proof::read_from_bytes(&received) {
                    Ok(proof) => self.judge(&greeting, &proof, user),
                    Err(_) if Greeting::may_start_with(&received) => {
                        self.stage = Stage::Proving { greeting, received };
                        Step::Wait
                    }
                    Err(_) => return Err(out_of_turn()),
                }
            }
            (Stage::Proved(terms), Input::Frame((Frame::Hello(hello), fds), remote)) => {
                let salt = Uuid::random()?;
                let peer =
                    Introduction::new(worker.identity(), (hello, fds), remote, terms.salted(salt))?;
                self.stage = Stage::Greeted(peer);
                let mut hello = worker.hello();
                (hello.cookie, hello.local_name) = (self.cookie, self.listener.local_name);
                let of_worker = replace(&mut hello.places, self.listener.places.clone());
                hello
                    .places
                    .extend(of_worker.iter().filter(|it| !self.listener.places.contains(it)));
                hello.salt = salt;
                Step::Send(Output::Frame(Frame::Hello(hello)))
            }
            (Stage::Proved(_), Input::Frame((Frame::Join(cookie), _), _)) => Step::Join(cookie),
            (Stage::Greeted(_), Input::Frame((Frame::Moved, _), _)) => Step::Moved,
            (Stage::Greeted(peer), Input::Frame((Frame::Open { transport, ticket }, fds), _)) => {
                Step::Open { peer, transport, ticket, fds }
            }
            _ => return Err(out_of_turn()),
        })
    }

    fn judge(&mut self, greeting: &Greeting, proof: &Proof, user: Result<()>) -> Step {
        if let Some(name) = proof.lane() {
            return Step::Lane(name);
        }
        let output = |welcome: Welcome| Output::Bytes(welcome.as_bytes().into());
        match (greeting.welcome(&self.listener.secret, proof), user) {
            (Err(_), _) => Step::Refuse(output(Welcome::REFUSED)),
            (_, Err(_)) => Step::Refuse(output(Welcome::OTHER_USER)),
            (Ok((welcome, terms)), Ok(())) => {
                self.stage = Stage::Proved(terms);
                Step::Send(Output::LastBytes(welcome.as_bytes().into(), terms))
            }
        }
    }
}
