//! Gives a connection's two streams the sockets that they ask for, and those that the peer opens.

use std::{net::SocketAddr, os::fd::OwnedFd, sync::Arc, time::Duration};

use ferrolane_net::{Silence, TICK, Tcp};
use foldhash::{HashMap, HashSet};
use socket2::Socket;

use super::peers::Peers;
use crate::{
    Result,
    base::ConnId,
    handshake::Introduction,
    request::Wakeups,
    sys::{FdKind, Interfaces, NetworkRoute, Remote, Timer, Topic, Watcher},
    uct::{LaneEvent, NetworkLink, NewLane, Session},
    wire::{Control, Frame, Greeting, Proof, StreamKind, StreamName, Terms},
};

/// How one connection crosses the network.
pub(crate) struct Network {
    pub terms: Terms,
    is_dialer: bool,
    /// The first is that of the handshake. A connection on a Unix socket has none.
    routes: Vec<NetworkRoute>,
    /// The peer has no way to dial us.
    needs_standby: bool,
}

impl Network {
    fn dialable(&self) -> impl Iterator<Item = &NetworkRoute> {
        self.routes.iter().filter(|route| route.is_dialable())
    }

    pub(super) fn session(&self, kind: StreamKind, timeout: Duration) -> Session {
        let session = self.terms.session(kind, self.is_dialer, timeout);
        let Some(first) = self.routes.first() else {
            let dialable = Vec::from_iter(self.is_dialer.then(NetworkLink::loopback));
            return Session { dialable, ..session };
        };
        let dialable = self.dialable().map(|route| route.link.clone()).collect();
        Session {
            first: first.link.clone(),
            dialable,
            needs_standby: self.needs_standby,
            ..session
        }
    }
}

/// What a worker keeps for the lanes of all its connections.
pub(crate) struct Lanes {
    /// Where this worker's address is reached.
    pub places: Vec<SocketAddr>,
    interfaces: Arc<Interfaces>,
    streams: HashMap<StreamName, (ConnId, StreamKind)>,
    /// It exists while there are control streams, and runs while any is `ticking`.
    timer: Option<Timer>,
    ticking: HashSet<ConnId>,
}

impl Lanes {
    pub(crate) fn new(interfaces: Arc<Interfaces>) -> Self {
        let (places, streams, timer, ticking) = Default::default();
        Self { places, interfaces, streams, timer, ticking }
    }

    pub(super) fn survey(&self, peer: &Introduction, is_dialer: bool) -> Network {
        let routes = match peer.remote {
            Remote::Unix { .. } => Vec::new(),
            Remote::Tcp(theirs, ours) => {
                self.interfaces.routes((ours, theirs), is_dialer, &peer.hello.places)
            }
        };
        let needs_standby = is_dialer && self.places.is_empty() && routes.len() > 1;
        Network { terms: peer.terms, is_dialer, routes, needs_standby }
    }

    /// Lets the peer add sockets to the connection's streams.
    pub(super) fn add(
        &mut self,
        (id, network): (ConnId, &Network),
        control: &mut Control,
        (watcher, timeout): (&Watcher, Duration),
    ) -> Result<()> {
        if let Some(stream) = control.stream() {
            if self.timer.is_none() {
                self.timer = Some(Timer::new(watcher, FdKind::LaneTimer)?);
            }
            stream.renew(network.session(StreamKind::Control, timeout));
        }
        if !network.routes.is_empty() {
            let kinds = [StreamKind::Control, StreamKind::Channel];
            self.streams.extend(kinds.map(|kind| (network.terms.name(kind), (id, kind))));
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, id: ConnId, network: &Network) {
        self.ticking.remove(&id);
        if !network.routes.is_empty() {
            for kind in [StreamKind::Control, StreamKind::Channel] {
                self.streams.remove(&network.terms.name(kind));
            }
        }
        self.timer.take_if(|_| self.streams.is_empty());
    }
}

impl Peers {
    /// Follows each use of a control stream. Its links fail when the channel's do, so only those of
    /// the channel are reported.
    pub(super) fn tend_control(&mut self, id: ConnId) {
        let Some(stream) = self.control(id).and_then(Control::stream) else { return };
        let (needs_tick, events) = (stream.needs_tick(), std::mem::take(stream.events()));
        if needs_tick && self.lanes.ticking.insert(id) && self.lanes.ticking.len() == 1 {
            self.lanes.timer.iter().for_each(|timer| timer.set(Some(TICK)));
        }
        for event in events {
            if let LaneEvent::Dial { link, turn } = event {
                self.dial_lane((id, StreamKind::Control), link, turn);
            }
        }
    }

    /// Returns the connections whose control frames must now be looked at.
    pub(crate) fn tick_controls(&mut self) -> HashSet<ConnId> {
        self.lanes.timer.iter().for_each(|timer| timer.set(None));
        let ticking = std::mem::take(&mut self.lanes.ticking);
        for &id in &ticking {
            self.control(id).and_then(Control::stream).into_iter().for_each(|stream| stream.tick());
        }
        ticking
    }

    #[cold]
    pub(crate) fn on_lane_event(&mut self, wakeups: &mut Wakeups, id: ConnId, event: LaneEvent) {
        let conn = &self.connections[id];
        let (name, peer) = (&conn.link.name, Some(conn.link.peer));
        match event {
            LaneEvent::Dial { link, turn } => self.dial_lane((id, StreamKind::Channel), link, turn),
            LaneEvent::Up(link) => wakeups
                .log(Topic::Connection, peer, || format!("the link to {name} is back: {link}")),
            LaneEvent::Down(link) => {
                let (links, text) =
                    (conn.lane.links(), format!("a link to {name} has failed: {link}"));
                // With one link the connection either resumes or ends with an error.
                match links.len() > 1 && links.iter().any(|it| it.link == link && it.failures == 1)
                {
                    true => wakeups.warn(text + "; its work moves to the others until it is back"),
                    false => wakeups.log(Topic::Connection, peer, || text),
                }
            }
        }
    }

    /// Failures are ignored, since the stream asks again.
    fn dial_lane(&mut self, (id, kind): (ConnId, StreamKind), link: usize, turn: usize) {
        let network = &self.connections[id].network;
        let dialed = network.dialable().nth(link).map(|route| route.dial(turn));
        match dialed {
            Some(Ok(socket)) => {
                let preamble = Proof::of_lane(network.terms.name(kind));
                let origin =
                    NewLane::Dialed { link, preamble, greeting_len: size_of::<Greeting>() };
                self.add_lane((id, kind), socket.into(), origin);
            }
            None if network.routes.is_empty() => {
                if let Ok((ours, theirs)) = self.lanes.interfaces.ports.loopback_pair() {
                    self.send_control(id, &Frame::Lane, &[Arc::new(theirs)]);
                    let origin = NewLane::Dialed { link, preamble: Vec::new(), greeting_len: 0 };
                    self.add_lane((id, kind), ours, origin);
                }
            }
            _ => {}
        }
    }

    /// The peer has sent a loopback socket for the channel.
    pub(crate) fn on_lane(&mut self, id: ConnId, socket: OwnedFd) {
        self.add_lane(
            (id, StreamKind::Channel),
            socket,
            NewLane::Accepted(NetworkLink::loopback()),
        );
    }

    /// A listener has accepted a socket that names a stream.
    pub(super) fn accept_lane(&mut self, name: &StreamName, socket: Socket) {
        let (Some(&stream), Ok(Remote::Tcp(theirs, ours))) =
            (self.lanes.streams.get(name), Remote::of(&socket))
        else {
            return;
        };
        let link = self.lanes.interfaces.link(ours, theirs.ip());
        self.add_lane(stream, socket.into(), NewLane::Accepted(link));
    }

    fn add_lane(&mut self, (id, kind): (ConnId, StreamKind), socket: OwnedFd, origin: NewLane) {
        if kind == StreamKind::Channel {
            self.connections[id].lane.add_lane(socket, origin);
            return self.ifaces.mark_needs_progress();
        }
        if let Some(stream) = self.control(id).and_then(Control::stream)
            && let Ok(socket) = Tcp::new(socket, stream.session().timeout, Silence::Ends)
        {
            stream.add_lane(socket, origin);
            self.flush_control(id);
        }
    }
}
