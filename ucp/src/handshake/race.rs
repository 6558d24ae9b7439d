//! Dials several places at staggered times, and keeps the first that proves the secret. It is a
//! state machine with no I/O.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use zerocopy::{FromBytes, IntoBytes};

use super::{
    Input, Output,
    dialer::{Action, SocketId},
};
use crate::{
    Error, ErrorKind, Result,
    sys::Place,
    wire::{Greeting, Policy, Proof, SocketUse, Terms, Welcome, out_of_turn},
};

/// The delay between the starts of two places. It shrinks so that all start within `ALL_STARTED`.
pub(super) const STAGGER: Duration = Duration::from_millis(200);
const ALL_STARTED: Duration = Duration::from_millis(600);
/// No event tells when a Unix listener's backlog has room again, so it is tried at this interval.
pub(super) const BACKLOG_RETRY: Duration = Duration::from_millis(5);

/// What a dialer's proofs are made of.
#[derive(Clone, Copy)]
pub(super) struct Credentials<'a> {
    pub secret: &'a [u8],
    pub policy: Policy,
    pub is_for_channel: bool,
}

/// The exchange of proofs with one place.
struct Attempt {
    socket: SocketId,
    place: Place,
    retry_at: Option<Instant>,
    received: Vec<u8>,
    /// Set once we have answered the greeting.
    answered: Option<(Greeting, Proof)>,
}

impl Attempt {
    /// Returns the terms once the listener has proved itself.
    fn advance(
        &mut self,
        input: Input,
        Credentials { secret, policy, is_for_channel }: Credentials<'_>,
        now: Instant,
        actions: &mut VecDeque<Action>,
    ) -> Result<Option<Terms>> {
        let (bytes, user) = match input {
            Input::Bytes(bytes, user) => (bytes, user),
            Input::Frame(..) => return Err(out_of_turn()),
            Input::BacklogFull => {
                self.retry_at = Some(now + BACKLOG_RETRY);
                return Ok(None);
            }
        };
        self.received.extend(bytes);
        if let Some((greeting, proof)) = &self.answered {
            let Ok(welcome) = Welcome::read_from_bytes(&self.received) else { return Ok(None) };
            return greeting.confirm(secret, proof, &welcome).map(Some);
        }
        if let Ok(greeting) = Greeting::read_from_bytes(&self.received) {
            let socket = match self.place.tcp() {
                _ if is_for_channel => SocketUse::Channel,
                Some(at) if at.ip().to_canonical().is_loopback() => SocketUse::Loopback,
                Some(_) => SocketUse::Network,
                None => SocketUse::Unix,
            };
            let proof = greeting.answer(secret, policy, socket)?;
            user?;
            actions.push_back(Action::Send(self.socket, Output::Bytes(proof.as_bytes().into())));
            self.received.clear();
            self.answered = Some((greeting, proof));
        }
        Ok(None)
    }
}

pub(super) struct Race {
    waiting: VecDeque<(SocketId, Place)>,
    stagger: Duration,
    next_start: Instant,
    attempts: Vec<Attempt>,
    failures: Vec<Error>,
}

impl Race {
    /// The places' sockets are numbered from `first`.
    pub(super) fn new(places: &[Place], first: SocketId, now: Instant) -> Self {
        let waiting = (first..).zip(places.iter().cloned()).collect();
        let stagger = STAGGER.min(ALL_STARTED / places.len().max(1) as u32);
        Self { waiting, stagger, next_start: now, attempts: Vec::new(), failures: Vec::new() }
    }

    /// How many bytes of its next record are missing, if the socket is still in the race.
    pub(super) fn missing(&self, socket: SocketId) -> Option<usize> {
        let attempt = self.attempts.iter().find(|attempt| attempt.socket == socket)?;
        let len = attempt.answered.as_ref().map_or(size_of::<Greeting>(), |_| size_of::<Welcome>());
        Some(len - attempt.received.len())
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        let retries = self.attempts.iter().filter_map(|attempt| attempt.retry_at);
        retries.chain(self.waiting.front().map(|_| self.next_start)).min()
    }

    /// Connects to the places that are due.
    pub(super) fn on_time(&mut self, now: Instant, actions: &mut VecDeque<Action>) {
        if let Some((socket, place)) = self.waiting.pop_front_if(|_| now >= self.next_start) {
            let (retry_at, received) = (Some(now), Vec::new());
            self.attempts.push(Attempt { socket, place, retry_at, received, answered: None });
            self.next_start = now + self.stagger;
        }
        for attempt in &mut self.attempts {
            if attempt.retry_at.take_if(|at| now >= *at).is_some() {
                actions.push_back(Action::Connect(attempt.socket, attempt.place.clone()));
            }
        }
    }

    /// Returns the terms if this socket has won, and an error if no place is left.
    pub(super) fn handle(
        &mut self,
        (socket, input): (SocketId, Result<Input>),
        credentials: Credentials<'_>,
        now: Instant,
        actions: &mut VecDeque<Action>,
    ) -> Result<Option<Terms>> {
        let Some(at) = self.attempts.iter().position(|it| it.socket == socket) else {
            return Ok(None);
        };
        input.and_then(|it| self.attempts[at].advance(it, credentials, now, actions)).or_else(
            |error| {
                self.failures.push(error.context(self.attempts.remove(at).place));
                self.next_start = now;
                let is_lost = self.attempts.is_empty() && self.waiting.is_empty();
                if is_lost { Err(self.failure()) } else { Ok(None) }
            },
        )
    }

    /// The error of a race that no place has won. It says what happened at each place that was
    /// tried.
    pub(super) fn failure(&self) -> Error {
        let silent = Error::new(ErrorKind::Unreachable, "no answer within FERROLANE_TIMEOUT");
        let unanswered = self.attempts.iter().map(|attempt| silent.context(&attempt.place));
        let all = self.failures.iter().cloned().chain(unanswered).map(|error| error.to_string());
        let telling = self.failures.iter().map(Error::kind).find(|&it| it != silent.kind());
        Error::new(telling.unwrap_or(silent.kind()), Vec::from_iter(all).join("; "))
    }
}
