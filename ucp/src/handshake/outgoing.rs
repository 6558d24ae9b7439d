//! Runs a [`Dialer`] on real sockets.

use std::{
    collections::BTreeMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    DialId, Event, Input, LocalWorker,
    dialer::{Action, ChannelSocket, Dialer, Greeted, SocketId},
    socket::{HandshakeSocket, failed},
};
use crate::{
    Error, ErrorKind, Refusal, Result,
    base::{ConnId, TransportId},
    sys::{FdKind, Interfaces, Place, Watcher, hung_up_early},
    wire::{Frame, WireTicket},
};

const CLOSED_PATH: &str = "this user may not use the socket's file or folder: another user needs \
                           write permission on the file, and the same FERROLANE_TOKEN on both sides";

pub(super) struct Outgoing {
    id: DialId,
    pub dialer: Dialer,
    /// These sockets share one `epoll` label, so each event makes the dial read all of them.
    sockets: BTreeMap<SocketId, HandshakeSocket>,
    watcher: Watcher,
    interfaces: Arc<Interfaces>,
    timeout: Duration,
}

impl Outgoing {
    pub(super) fn new(
        id: DialId,
        dialer: Dialer,
        watcher: Watcher,
        (interfaces, timeout): (Arc<Interfaces>, Duration),
    ) -> Self {
        Self { id, dialer, sockets: BTreeMap::new(), watcher, interfaces, timeout }
    }

    /// Carries out the dialer's actions and feeds it what has arrived. Returns the result if the
    /// dial has ended.
    pub(super) fn run(
        &mut self,
        worker: &mut impl LocalWorker,
        now: Instant,
        events: &mut Vec<Event>,
    ) -> Option<Result<()>> {
        loop {
            let news = match self.dialer.next_action() {
                Some(Action::End(result)) => return Some(result),
                Some(Action::Connect(id, place)) => {
                    self.connect(id, &place).transpose().map(|it| (id, it))
                }
                Some(Action::Send(id, output)) => {
                    let sent = self.sockets.get_mut(&id).map(|socket| socket.send(output));
                    sent.and_then(Result::err).map(|error| (id, Err(error)))
                }
                Some(Action::Offer(on, transport, socket)) => {
                    match self.offer(on, transport, socket, worker) {
                        Ok(offered) => events.push(Event::Offered(self.id, offered)),
                        Err(error) => self.dialer.on_answer(Err(error), now),
                    }
                    None
                }
                None => {
                    self.sockets.retain(|&id, _| self.dialer.missing(id).is_some());
                    let arrived = self.sockets.iter_mut().find_map(|(&id, socket)| {
                        Some((id, socket.receive(self.dialer.missing(id)?).transpose()?))
                    });
                    // With no action and no input left, the dial waits for the next event.
                    Some(arrived?)
                }
            };
            if let Some((id, input)) = news {
                self.dialer.handle(id, input, worker, now);
            }
        }
    }

    fn connect(&mut self, id: SocketId, place: &Place) -> Result<Option<Input>> {
        let dialed = self.interfaces.dial(place)?;
        let socket = match (dialed.as_ref().map_err(io::Error::kind), place) {
            (Err(io::ErrorKind::WouldBlock), Place::Abstract(_) | Place::Path(_)) => {
                return Ok(Some(Input::BacklogFull));
            }
            (Err(io::ErrorKind::PermissionDenied), Place::Path(_)) => {
                return Err(Error::new(ErrorKind::PermissionDenied, CLOSED_PATH));
            }
            _ => dialed.map_err(failed)?,
        };
        let (secret, label) = ((self.dialer.secret(), self.timeout), (FdKind::Outgoing, self.id));
        self.sockets.insert(id, HandshakeSocket::new(socket, secret, &self.watcher, label)?);
        Ok(None)
    }

    fn offer(
        &mut self,
        Greeted { socket, peer }: Greeted,
        transport: TransportId,
        for_channel: ChannelSocket,
        worker: &mut impl LocalWorker,
    ) -> Result<ConnId> {
        let mut take = |id| self.sockets.remove(&id).ok_or_else(hung_up_early);
        let (ours, theirs) = match for_channel {
            ChannelSocket::NotNeeded => (None, None),
            ChannelSocket::Joined(id) => (Some(take(id)?.duplicate()?), None),
            ChannelSocket::Loopback => {
                Some(self.interfaces.ports.loopback_pair().map_err(Refusal::from)?).unzip()
            }
        };
        let (socket, mut fds) = (take(socket)?, Vec::new());
        let (channel, transport, ticket) = worker.offer_channel(&peer, transport, ours)?;
        let ticket = WireTicket::split(&ticket, &mut fds);
        fds.extend(theirs.map(Arc::new));
        worker.adopt(socket.finish(&Frame::Open { transport, ticket }, &fds), peer, channel)
    }
}
