//! What two workers tell each other, and the connection that is made of it.

use std::{os::fd::OwnedFd, sync::Arc};

use foldhash::HashSet;
use socket2::Socket;

use super::{
    closing::Closing,
    connection::{Connection, Descriptions, RemoteTransport},
    credit::{ReceiveCredit, SendCredit},
    lanes::Network,
    order::Order,
    peers::{PeerEvent, Peers},
};
use crate::{
    Error, ErrorKind, Reason, Refusal, Result,
    base::{ConnId, TransportId},
    config::Usage,
    handshake::{Introduction, LocalWorker},
    lane::Lane,
    memory::{Domains, StagingPool},
    request::{ConnectionCounters, Link},
    select::{Sharing, SurveyedTransport, Topology, Verdict},
    sys::{FdKind, Remote, watch_for_silence},
    uct::{Channel, ChannelId, Channels, Identity, MemoryTypes, Peer, Query, Scope, Ticket, Uuid},
    wire::{
        Control, Description, Frame, Hello, StreamKind, StreamName, Terms, TransportOffer,
        out_of_turn,
    },
};

/// The size at which transports are compared as carriers of messages.
const TYPICAL_MESSAGE: usize = 256;

fn as_peer(identity: Identity, remote: Remote, offer: &TransportOffer) -> Peer {
    let peer = Peer::new(identity, offer.address.clone());
    match remote {
        Remote::Unix { pid } => peer.over_unix_socket(pid),
        Remote::Tcp(..) => peer,
    }
}

fn not_on_peer() -> Refusal {
    Refusal::new(Reason::NotOnPeer, "the peer lacks it, or its FERROLANE_TLS leaves it out")
}

/// More than the peer has threads to wait for them.
const MAX_DESCRIPTIONS_OWED: usize = 4096;

/// The drivers have been probed for the peer of this connection, who waits for our description.
pub(crate) struct Probed(ConnId);

impl Peers {
    fn needs_socket(&self, transport: TransportId) -> bool {
        self.domains.transports[transport].caps.messages.is_some_and(|it| it.needs_socket)
    }

    /// Asks the peer to probe its drivers, and returns the count of answers to wait for.
    pub(crate) fn ask_description(&mut self, link: &Link, types: MemoryTypes) -> Result<u64> {
        let descriptions = &mut self.connections.open(link)?.descriptions;
        descriptions.asked += 1;
        let asked = descriptions.asked;
        self.send_control(link.id, &Frame::Describe(types), &[]);
        Ok(asked)
    }

    pub(crate) fn on_describe(&mut self, id: ConnId, types: MemoryTypes) -> Result<()> {
        let owed = &mut self.connections[id].descriptions.owed;
        *owed += 1;
        if *owed > MAX_DESCRIPTIONS_OWED {
            return Err(out_of_turn());
        }
        let domains = self.domains.clone();
        self.probes.send_after(move || {
            domains.probe(types);
            Probed(id)
        });
        Ok(())
    }

    pub(crate) fn on_probed(&mut self, Probed(id): Probed) {
        if let Some(conn) = self.connections.get_mut(id) {
            conn.descriptions.owed -= 1;
            self.send_control(id, &Frame::Described(self.description()), &[]);
        }
    }

    pub(crate) fn on_described(&mut self, id: ConnId, description: Description) {
        let mut transports = std::mem::take(&mut self.connections[id].transports);
        let conn = &self.connections[id];
        let topology = self.survey(
            (conn.identity, conn.remote, &conn.network.terms),
            description,
            conn.topology.carrier,
            &mut transports,
        );
        let conn = &mut self.connections[id];
        (conn.topology, conn.transports) = (topology, transports);
        conn.tables.clear();
        conn.descriptions.received += 1;
    }

    fn description(&self) -> Description {
        let transports = self.domains.transports.iter().enumerate().map(|(transport, domain)| {
            let (usage, address) = match self.ifaces.get(transport) {
                Ok(iface) => (domain.usage, iface.address()),
                Err(_) => (Usage::NONE, Vec::new()),
            };
            TransportOffer { name: domain.name.to_string(), usage, address }
        });
        Description {
            transports: transports.collect(),
            copiers: self.domains.copiers(MemoryTypes::all()),
        }
    }

    fn reach(
        &self,
        transport: TransportId,
        (peer, terms): (&Peer, &Terms),
        needs: MemoryTypes,
    ) -> Result<(), Refusal> {
        let query = Query::new(peer, Scope::Network, needs);
        query.require_access(self.domains.transports[transport].caps.access)?;
        let iface = self.ifaces.get(transport)?;
        iface.reach(&query)?;
        let can_encrypt =
            self.domains.transports[transport].caps.messages.is_some_and(|it| it.has_lanes);
        // What would reach the peer's host memory on another host may cross a network on this one.
        let crosses_network = || {
            let mut elsewhere = peer.clone();
            elsewhere.identity.host.0[0] ^= 1;
            peer.identity.host != self.domains.identity.host
                || iface.reach(&Query::new(&elsewhere, Scope::Network, MemoryTypes::HOST)).is_ok()
        };
        if terms.refuses_plain && !can_encrypt && crosses_network() {
            let message = "it does not encrypt, and one side has FERROLANE_ENCRYPT=always";
            return Err(Refusal::new(Reason::Unencrypted, message));
        }
        Ok(())
    }

    fn offer_for<'a>(
        &self,
        transport: TransportId,
        description: &'a Description,
    ) -> Option<&'a TransportOffer> {
        description
            .transports
            .iter()
            .find(|offer| *offer.name == *self.domains.transports[transport].name)
    }

    /// Judges a transport as the carrier of messages. Of those that pass, the least rank is the best.
    fn judge_carrier(
        &self,
        transport: TransportId,
        peer: &Introduction,
    ) -> Result<(Peer, (bool, f64)), Refusal> {
        let domain = &self.domains.transports[transport];
        let unsupported = || Refusal::new(Reason::Unsupported, "it carries no messages");
        let messages = domain.caps.messages.ok_or_else(unsupported)?;
        if !domain.usage.control {
            return Err(domain.disabled("leaves it out"));
        }
        let offer = self.offer_for(transport, &peer.hello.description);
        let offer = offer.filter(|offer| offer.usage.control).ok_or_else(not_on_peer)?;
        let (terms, peer) = (&peer.terms, as_peer(peer.hello.identity, peer.remote, offer));
        self.reach(transport, (&peer, terms), MemoryTypes::HOST)?;
        let auxiliary = !(domain.usage.payload && offer.usage.payload);
        Ok((peer, (auxiliary, messages.cost.time_ns(TYPICAL_MESSAGE, 1))))
    }

    fn choose_carrier(
        &self,
        peer: &Introduction,
        refused: &[(TransportId, Refusal)],
    ) -> Result<TransportId> {
        let (mut ranks, mut reasons) = (Vec::new(), String::new());
        for (transport, domain) in self.domains.transports.iter().enumerate() {
            let earlier = refused.iter().find(|(other, _)| *other == transport);
            match earlier
                .map_or_else(|| self.judge_carrier(transport, peer), |(_, why)| Err(why.clone()))
            {
                Ok((_, rank)) => ranks.push((rank, transport)),
                Err(_) if domain.caps.messages.is_none() => {}
                Err(refusal) => reasons += &format!("\n  {}: {refusal}", domain.name),
            }
        }
        let best = ranks.iter().min_by(|(a, _), (b, _)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        best.map(|&(_, transport)| transport).ok_or_else(|| {
            let message = format!("no transport can carry messages to {}:{reasons}", peer.name());
            Error::new(ErrorKind::NoPath, message)
        })
    }

    fn channels(&mut self, transport: TransportId) -> Result<&mut dyn Channels, Refusal> {
        let unsupported = || Refusal::new(Reason::Unsupported, "it opens no channels");
        self.ifaces.get_mut(transport)?.channels().ok_or_else(unsupported)
    }

    /// The peer as a channel of this transport is to see it, and the ways there.
    fn prepare_channel(
        &self,
        transport: TransportId,
        (peer, is_dialer): (&Introduction, bool),
    ) -> Result<(Peer, Box<Network>), Refusal> {
        let ((mut seen, _), network) =
            (self.judge_carrier(transport, peer)?, self.lanes.survey(peer, is_dialer));
        let session = || network.session(StreamKind::Channel, self.domains.config.timeout).into();
        let messages = self.domains.transports[transport].caps.messages;
        seen.session = messages.is_some_and(|it| it.has_lanes).then(session);
        Ok((seen, network.into()))
    }

    fn add_connection(
        &mut self,
        mut control: Control,
        peer: Introduction,
        (id, carrier, channel, network): <Self as LocalWorker>::Channel,
    ) -> Result<ConnId> {
        let (name, Introduction { hello, remote, exit, .. }) = (peer.name(), peer);
        if let Some(socket) = control.socket().filter(|_| !remote.is_unix()) {
            watch_for_silence(socket, self.domains.config.timeout)
                .map_err(|cause| Error::os("set the socket's time-outs", cause))?;
        }
        let watch = |exit| self.watcher.watch(exit, FdKind::Exit, id.index as usize);
        let exit = exit.map(watch).transpose()?;
        self.lanes.add(
            (id, &network),
            &mut control,
            (&self.watcher, self.domains.config.timeout),
        )?;
        let (opened, end, final_counters) = Default::default();
        let link = Arc::new(Link { id, peer: hello.worker, name, opened, end, final_counters });
        let mut transports: Vec<_> =
            self.domains.transports.iter().map(|_| RemoteTransport::default()).collect();
        let peers_transports = hello.description.transports.iter().map(|offer| {
            self.domains.transport_named(&offer.name).map(|transport| transport as u8)
        });
        let peers_transports = peers_transports.collect();
        let topology = self.survey(
            (hello.identity, remote, &network.terms),
            hello.description,
            carrier,
            &mut transports,
        );
        let Domains { config, identity, .. } = &*self.domains;
        self.connections.insert(Connection {
            link,
            identity: hello.identity,
            remote,
            network,
            topology,
            lane: Lane::new(channel),
            closing: Closing::default(),
            order: Order::default(),
            send_credit: SendCredit::new(hello.message_window, hello.is_congested),
            receive_credit: ReceiveCredit::new(config.message_window),
            sharing: Sharing::new(config.sharing, identity.process.0 < hello.identity.process.0),
            staging: StagingPool::default(),
            long_staging: StagingPool::long(),
            counters: ConnectionCounters::new(transports.len()),
            unanswered: 0,
            has_needed_our_device: false,
            control: Some(control),
            exit,
            is_polled: false,
            waiting: HashSet::default(),
            unconfirmed: 0,
            tables: Vec::new(),
            transports,
            peers_transports,
            descriptions: Descriptions::default(),
        });
        self.ifaces.activate(carrier);
        self.events.push_back(PeerEvent::Opened(id));
        self.flush_control(id);
        Ok(id)
    }

    /// Asks every transport about the peer, and notes in `transports` how each one sees it.
    fn survey(
        &self,
        (identity, remote, terms): (Identity, Remote, &Terms),
        description: Description,
        carrier: TransportId,
        transports: &mut [RemoteTransport],
    ) -> Topology {
        let surveyed = self.domains.transports.iter().zip(transports).enumerate();
        let surveyed = surveyed.map(|(transport, (domain, remote_transport))| {
            let offer = self.offer_for(transport, &description).filter(|offer| offer.usage.payload);
            remote_transport.peer = offer.map(|offer| as_peer(identity, remote, offer));
            let judge = |needs| {
                domain.may_carry_payload()?;
                domain.md()?;
                let peer = remote_transport.peer.as_ref().ok_or_else(not_on_peer)?;
                self.reach(transport, (peer, terms), MemoryTypes::from_bits_retain(needs))
            };
            let mut verdicts: Vec<Verdict> = Vec::new();
            for verdict in (0..=MemoryTypes::all().bits()).map(judge) {
                let verdict = verdict.map_err(Arc::new);
                verdicts.push(
                    verdicts.iter().find(|known| **known == verdict).cloned().unwrap_or(verdict),
                );
            }
            SurveyedTransport { name: domain.name.clone(), caps: domain.caps.clone(), verdicts }
        });
        let transports = surveyed.collect();
        let messages =
            self.domains.transports[carrier].caps.messages.expect("a carrier has messages");
        Topology { transports, carrier, messages, peer_copiers: description.copiers }
    }
}

impl LocalWorker for Peers {
    type Channel = (ConnId, TransportId, Box<dyn Channel>, Box<Network>);

    fn identity(&self) -> Identity {
        self.domains.identity
    }

    fn hello(&self) -> Box<Hello> {
        Box::new(Hello {
            identity: self.domains.identity,
            worker: self.id,
            pid: std::process::id(),
            message_window: self.domains.config.message_window,
            is_congested: self.is_congested,
            description: self.description(),
            cookie: Uuid([0; 16]),
            local_name: None,
            salt: Uuid([0; 16]),
            places: self.lanes.places.clone(),
        })
    }

    fn choose_transport(
        &self,
        peer: &Introduction,
        refused: &[(TransportId, Refusal)],
    ) -> Result<(TransportId, bool)> {
        self.choose_carrier(peer, refused).map(|chosen| (chosen, self.needs_socket(chosen)))
    }

    fn offer_channel(
        &mut self,
        peer: &Introduction,
        transport: TransportId,
        socket: Option<OwnedFd>,
    ) -> Result<(Self::Channel, String, Ticket), Refusal> {
        let ((seen, network), id) =
            (self.prepare_channel(transport, (peer, true))?, self.connections.next_id());
        let (channel, ticket) =
            self.channels(transport)?.offer(&seen, ChannelId(id.index), socket)?;
        Ok((
            (id, transport, channel, network),
            self.domains.transports[transport].name.to_string(),
            ticket,
        ))
    }

    fn accept_channel(
        &mut self,
        peer: &Introduction,
        transport: &str,
        ticket: Ticket,
        socket: Option<OwnedFd>,
    ) -> Result<Self::Channel, Refusal> {
        let transport = self.domains.transport_named(transport).ok_or_else(not_on_peer)?;
        let ((seen, network), id) =
            (self.prepare_channel(transport, (peer, false))?, self.connections.next_id());
        let missing = || Refusal::new(Reason::Failed, "its socket did not arrive");
        let socket =
            self.needs_socket(transport).then(|| socket.ok_or_else(missing)).transpose()?;
        let channel =
            self.channels(transport)?.accept(&seen, ChannelId(id.index), socket, ticket)?;
        Ok((id, transport, channel, network))
    }

    fn adopt(
        &mut self,
        mut control: Control,
        peer: Introduction,
        channel: Self::Channel,
    ) -> Result<ConnId> {
        control.relabel(&self.watcher, FdKind::Control, channel.0.index as usize);
        self.add_connection(control, peer, channel)
    }

    fn join_stream(&mut self, name: &StreamName, socket: Socket) {
        self.accept_lane(name, socket);
    }
}
