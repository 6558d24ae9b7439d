//! Runs an [`Acceptor`] on each socket that a listener has accepted.

use std::{os::fd::OwnedFd, sync::Arc, time::Instant};

use foldhash::{HashMap, HashSet};
use slab::Slab;
use socket2::Socket;

use super::{
    Event, LocalWorker, Output,
    acceptor::{Acceptor, Listener, Step},
    socket::{HandshakeSocket, failed},
};
use crate::{
    Result,
    base::ListenerId,
    sys::{FdKind, Watcher},
    uct::Uuid,
    wire::{Frame, out_of_turn},
};

/// Accepting pauses while this many sockets have not proved the secret.
const MAX_UNPROVED: usize = 256;
/// Accepting also pauses at this many unfinished handshakes. The limit must exceed any burst of
/// honest dialers, since a handshake over TCP ends only when its second socket has been accepted.
const MAX_HANDSHAKES: usize = 16 << 10;

struct Handshake {
    acceptor: Acceptor,
    socket: HandshakeSocket,
    /// The dialer's second socket, for the channel.
    joined: Option<OwnedFd>,
}

#[derive(Default)]
pub(super) struct Incoming {
    handshakes: Slab<Handshake>,
    unproved: HashSet<usize>,
    /// The handshakes that no second socket has joined yet.
    by_cookie: HashMap<Uuid, usize>,
}

impl Incoming {
    pub(super) fn is_full(&self) -> bool {
        self.handshakes.len() >= MAX_HANDSHAKES || self.unproved.len() >= MAX_UNPROVED
    }

    pub(super) fn is_empty(&self) -> bool {
        self.handshakes.is_empty()
    }

    /// Starts a handshake, and returns its deadline.
    pub(super) fn greet(
        &mut self,
        socket: Socket,
        listener: Arc<Listener>,
        watcher: &Watcher,
        now: Instant,
    ) -> Result<Instant> {
        socket.set_nonblocking(true).map_err(failed)?;
        let (index, secret) = (self.handshakes.vacant_key(), &*listener.secret);
        let mut socket = HandshakeSocket::new(
            socket,
            (secret, listener.timeout),
            watcher,
            (FdKind::Incoming, index),
        )?;
        let (acceptor, greeting) = Acceptor::new(listener, now)?;
        socket.send(greeting)?;
        self.unproved.insert(index);
        self.by_cookie.insert(acceptor.cookie, index);
        let deadline = acceptor.deadline(false);
        self.handshakes.insert(Handshake { acceptor, socket, joined: None });
        Ok(deadline)
    }

    fn remove(&mut self, index: usize) -> Handshake {
        let handshake = self.handshakes.remove(index);
        self.unproved.remove(&index);
        self.by_cookie.remove(&handshake.acceptor.cookie);
        handshake
    }

    /// Returns how many it has removed.
    fn remove_if(&mut self, condition: impl Fn(&Handshake) -> bool) -> usize {
        let found = self.handshakes.iter().filter(|(_, it)| condition(it)).map(|(index, _)| index);
        let found = Vec::from_iter(found);
        found.iter().for_each(|&index| drop(self.remove(index)));
        found.len()
    }

    pub(super) fn drop_those_of(&mut self, listener: ListenerId) {
        self.remove_if(|handshake| handshake.acceptor.listener.id == listener);
    }

    /// Drops the handshakes that are overdue, and returns how many those were.
    pub(super) fn expire(&mut self, crowded: bool, now: Instant) -> usize {
        self.remove_if(|handshake| now >= handshake.acceptor.deadline(crowded))
    }

    pub(super) fn next_timeout(&self) -> Option<Instant> {
        self.handshakes.iter().map(|(_, it)| it.acceptor.deadline(false)).min()
    }

    pub(super) fn on_ready(
        &mut self,
        index: usize,
        worker: &mut impl LocalWorker,
    ) -> Option<Event> {
        let Handshake { acceptor, socket, .. } = self.handshakes.get_mut(index)?;
        let last_step = exchange(acceptor, socket, worker).transpose();
        if acceptor.missing() == 0 {
            self.unproved.remove(&index);
        }
        let (last_step, handshake) = (last_step?, self.remove(index));
        let concluded = last_step.and_then(|step| self.conclude(handshake, step, worker));
        concluded.unwrap_or(Some(Event::Dropped))
    }

    /// Carries out a handshake's last step.
    fn conclude(
        &mut self,
        Handshake { acceptor, mut socket, joined }: Handshake,
        step: Step,
        worker: &mut impl LocalWorker,
    ) -> Result<Option<Event>> {
        match step {
            Step::Wait | Step::Send(_) | Step::Moved => Ok(None),
            Step::Refuse(output) => socket.send(output).map(|()| Some(Event::Dropped)),
            Step::Join(cookie) => {
                let first = self.by_cookie.remove(&cookie).ok_or_else(out_of_turn)?;
                self.handshakes[first].joined = Some(socket.duplicate()?);
                socket.send(Output::Frame(Frame::Joined)).map(|()| None)
            }
            Step::Lane(name) => {
                // It may have been dialled just before its connection ended, so it is no stranger.
                worker.join_stream(&name, socket.duplicate()?.into());
                Ok(None)
            }
            Step::Open { peer, transport, ticket, fds } => {
                let mut fds = fds.into_iter();
                let channel = ticket.join(&mut fds).and_then(|ticket| {
                    worker.accept_channel(&peer, &transport, ticket, joined.or(fds.next()))
                });
                let answer = Frame::Opened(channel.as_ref().map(drop).map_err(Clone::clone));
                let mut control = socket.finish(&answer, &[]);
                let channel = channel.inspect_err(|_| drop(control.flush()))?;
                let conn = worker.adopt(control, peer, channel)?;
                Ok(Some(Event::Accepted(acceptor.listener.id, conn)))
            }
        }
    }
}

/// Feeds the acceptor all that has arrived, and returns its last step if it gets that far.
fn exchange(
    acceptor: &mut Acceptor,
    socket: &mut HandshakeSocket,
    worker: &impl LocalWorker,
) -> Result<Option<Step>> {
    while let Some(input) = socket.receive(acceptor.missing())? {
        match acceptor.handle(input, worker)? {
            Step::Wait => {}
            Step::Send(output) => socket.send(output)?,
            last => return Ok(Some(last)),
        }
    }
    Ok(None)
}
