//! What two workers tell each other, and the connection that is made of it.

use std::{os::fd::OwnedFd, sync::Arc};

use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::{
    ConnId, Engine, Link,
    connection::{Connection, RemoteLane},
};
use crate::{
    Error, ErrorKind, MemoryType, Reason, Refusal, Result,
    api::counters::Tally,
    config::tls::Usage,
    connect::{
        control::Control,
        frames::{Description, Frame, Hello, LaneOffer, WireTicket},
        sockets::{Remote, watch_for_silence},
    },
    protocol::{MIN_MESSAGE_WINDOW, Sending},
    select::{Job, Lane, Purpose, Table, Topology, Verdict, plans, sharing::Sharing},
    service::{Source, Watched},
    uct::{Channel, ChannelId, Channels, Identity, MemoryTypes, Peer, Query, Scope, Uuid},
};

/// The size at which transports are compared as carriers of messages.
const TYPICAL_MESSAGE: usize = 256;

/// A peer's hello, and what the kernel says of it.
pub(crate) struct Introduction {
    pub hello: Box<Hello>,
    pub remote: Remote,
    exit: Option<OwnedFd>,
}

impl Introduction {
    pub(crate) fn new(
        own: Identity,
        mut hello: Box<Hello>,
        mut fds: Vec<OwnedFd>,
        remote: Remote,
    ) -> Result<Self> {
        if hello.message_window < MIN_MESSAGE_WINDOW || hello.description.lanes.len() > 256 {
            return Err(Error::new(ErrorKind::Protocol, "its hello is outside the limits"));
        }
        // Transports trust the pointers of their own process, so only the kernel can vouch for one.
        let is_us = matches!(remote, Remote::Unix { pid } if pid == Some(std::process::id()));
        if hello.identity == own && !is_us {
            hello.identity.process = Uuid::random()?;
        }
        Ok(Self { hello, remote, exit: fds.pop() })
    }

    fn name(&self) -> String {
        let Hello { worker, pid, .. } = *self.hello;
        match self.remote {
            Remote::Unix { pid: ours } => format!("peer {worker} (pid {})", ours.unwrap_or(pid)),
            Remote::Tcp(address) => format!("peer {worker} (pid {pid} at {})", address.ip()),
        }
    }
}

fn as_peer(identity: Identity, remote: Remote, offer: &LaneOffer) -> Peer {
    let peer = Peer::new(identity, offer.address.clone());
    match remote {
        Remote::Unix { pid } => peer.over_unix_socket(pid),
        Remote::Tcp(_) => peer,
    }
}

fn not_on_peer() -> Refusal {
    Refusal::new(Reason::NotOnPeer, "the peer lacks it, or its FERROLANE_TLS leaves it out")
}

impl Engine {
    /// Our hello. A listener passes its cookie and its Unix socket's name.
    pub(crate) fn hello(
        &self,
        remote: Remote,
        of_listener: Option<(Uuid, Option<u64>)>,
    ) -> (Box<Hello>, Vec<Arc<OwnedFd>>) {
        let (cookie, local_name) = of_listener.unwrap_or((Uuid([0; 16]), None));
        let hello = Hello {
            identity: self.domains.identity,
            worker: self.id,
            pid: std::process::id(),
            message_window: self.domains.config.message_window,
            is_congested: self.mailboxes.leftovers.is_congested,
            description: self.description(),
            cookie,
            local_name,
        };
        // Before Linux 5.3 there is no pidfd, and the socket's end has to do.
        let exit = remote.is_unix().then(|| pidfd_open(getpid(), PidfdFlags::empty()).ok());
        (Box::new(hello), exit.flatten().map(Arc::new).into_iter().collect())
    }

    pub(super) fn description(&self) -> Description {
        let lanes = self.domains.lanes.iter().zip(&self.lanes).map(|(domain, lane)| {
            let (usage, address) = match &lane.iface {
                Ok(iface) => (domain.usage, iface.address()),
                Err(_) => (Usage::NONE, Vec::new()),
            };
            LaneOffer { name: domain.name.to_string(), usage, address }
        });
        Description { lanes: lanes.collect(), copiers: self.domains.copiers(MemoryTypes::all()) }
    }

    fn reach(&self, lane: usize, peer: &Peer, needs: MemoryTypes) -> Result<(), Refusal> {
        let query = Query::new(peer, Scope::Network, needs);
        query.require_access(self.domains.lanes[lane].caps.access)?;
        self.lanes[lane].iface.as_ref().map_err(Refusal::clone)?.reach(&query)
    }

    fn offer_for<'a>(&self, lane: usize, description: &'a Description) -> Option<&'a LaneOffer> {
        description.lanes.iter().find(|offer| *offer.name == *self.domains.lanes[lane].name)
    }

    /// Judges a lane as the carrier of messages. Of those that pass, the least rank is the best.
    fn judge_carrier(
        &self,
        lane: usize,
        peer: &Introduction,
    ) -> Result<(Peer, (bool, f64)), Refusal> {
        let domain = &self.domains.lanes[lane];
        let unsupported = || Refusal::new(Reason::Unsupported, "it carries no messages");
        let messages = domain.caps.messages.ok_or_else(unsupported)?;
        if !domain.usage.control {
            return Err(domain.disabled("leaves it out"));
        }
        let offer = self.offer_for(lane, &peer.hello.description);
        let offer = offer.filter(|offer| offer.usage.control).ok_or_else(not_on_peer)?;
        let peer = as_peer(peer.hello.identity, peer.remote, offer);
        self.reach(lane, &peer, MemoryTypes::HOST)?;
        let auxiliary = !(domain.usage.payload && offer.usage.payload);
        Ok((peer, (auxiliary, messages.cost.time_ns(TYPICAL_MESSAGE, 1))))
    }

    pub(crate) fn choose_carrier(
        &self,
        peer: &Introduction,
        refused: &[(usize, Refusal)],
    ) -> Result<usize> {
        let (mut ranks, mut reasons) = (Vec::new(), String::new());
        for (lane, domain) in self.domains.lanes.iter().enumerate() {
            let earlier = refused.iter().find(|(other, _)| *other == lane);
            match earlier
                .map_or_else(|| self.judge_carrier(lane, peer), |(_, why)| Err(why.clone()))
            {
                Ok((_, rank)) => ranks.push((rank, lane)),
                Err(_) if domain.caps.messages.is_none() => {}
                Err(refusal) => reasons += &format!("\n  {}: {refusal}", domain.name),
            }
        }
        let best = ranks.iter().min_by(|(a, _), (b, _)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        best.map(|&(_, lane)| lane).ok_or_else(|| {
            let message = format!("no transport can carry messages to {}:{reasons}", peer.name());
            Error::new(ErrorKind::NoPath, message)
        })
    }

    fn channels(&mut self, lane: usize) -> Result<&mut dyn Channels, Refusal> {
        let unsupported = || Refusal::new(Reason::Unsupported, "it opens no channels");
        self.lanes[lane].iface()?.channels().ok_or_else(unsupported)
    }

    /// The dialer's half: offers a channel on `lane`. The sockets are its two ends.
    pub(crate) fn open_connection(
        &mut self,
        mut control: Control,
        peer: Introduction,
        lane: usize,
        ours: Option<OwnedFd>,
        theirs: Option<OwnedFd>,
    ) -> Result<Arc<Link>> {
        let (seen, _) = self.judge_carrier(lane, &peer)?;
        let id = self.connections.next_id();
        let (channel, ticket) = self.channels(lane)?.offer(&seen, ChannelId(id.index), ours)?;
        let mut fds = Vec::new();
        let ticket = WireTicket::split(&ticket, &mut fds);
        fds.extend(theirs.map(Arc::new));
        let transport = self.domains.lanes[lane].name.to_string();
        control.queue(&Frame::Open { transport, ticket }, &fds);
        let control = self.watcher.watch(control, Source::Control, id.index as usize)?;
        self.add_connection(id, control, peer, lane, channel)
    }

    /// The listener's half: opens the channel that the dialer offers.
    pub(super) fn accept_channel(
        &mut self,
        peer: &Introduction,
        (transport, ticket, fds): (&str, WireTicket, Vec<OwnedFd>),
        joined: Option<OwnedFd>,
    ) -> Result<(ConnId, usize, Box<dyn Channel>), Refusal> {
        let lane = self.domains.lane_named(transport).ok_or_else(not_on_peer)?;
        let (seen, _) = self.judge_carrier(lane, peer)?;
        let mut fds = fds.into_iter();
        let ticket = ticket.join(&mut fds)?;
        let needs_socket = self.domains.lanes[lane].caps.messages.is_some_and(|it| it.needs_socket);
        let socket = joined.or(fds.next()).filter(|_| needs_socket);
        if needs_socket && socket.is_none() {
            return Err(Refusal::new(Reason::Failed, "its socket did not arrive"));
        }
        let id = self.connections.next_id();
        Ok((id, lane, self.channels(lane)?.accept(&seen, ChannelId(id.index), socket, ticket)?))
    }

    pub(super) fn add_connection(
        &mut self,
        id: ConnId,
        control: Watched<Control>,
        peer: Introduction,
        carrier: usize,
        channel: Box<dyn Channel>,
    ) -> Result<Arc<Link>> {
        let (name, Introduction { hello, remote, exit }) = (peer.name(), peer);
        if !remote.is_unix() {
            watch_for_silence(control.socket(), self.domains.config.timeout)
                .map_err(|cause| Error::os("set the socket's time-outs", cause))?;
        }
        let watch = |exit| self.watcher.watch(exit, Source::Exit, id.index as usize);
        let exit = exit.map(watch).transpose()?;
        let (opened, end, final_counters) = Default::default();
        let link = Arc::new(Link { id, peer: hello.worker, name, opened, end, final_counters });
        let mut lanes: Vec<_> = self.lanes.iter().map(|_| RemoteLane::default()).collect();
        let lane_of_peers = hello
            .description
            .lanes
            .iter()
            .map(|offer| self.domains.lane_named(&offer.name).map(|lane| lane as u8));
        let lane_of_peers = lane_of_peers.collect();
        let topology = self.survey(hello.identity, remote, hello.description, carrier, &mut lanes);
        let eager =
            self.table(&topology, Job::new(Purpose::Send, MemoryType::Host, MemoryType::Host));
        let sending = Sending::new(eager, &topology, hello.message_window, hello.is_congested);
        self.connections.insert(Connection {
            link: link.clone(),
            identity: hello.identity,
            remote,
            control: Some(control),
            exit,
            refusing: None,
            closing: Default::default(),
            needs_attention: false,
            topology,
            tables: Vec::new(),
            tally: Tally::new(lanes.len()),
            lanes,
            lane_of_peers,
            descriptions: (0, 0),
            descriptions_owed: 0,
            channel: Some(channel),
            outbox: Default::default(),
            inbound: None,
            order: Default::default(),
            flights: Default::default(),
            sharing: Sharing::new(
                self.domains.config.sharing,
                self.domains.identity.process.0 < hello.identity.process.0,
            ),
            handovers: Default::default(),
            staging: Default::default(),
            duties: Default::default(),
            sending,
            account: Default::default(),
            holdings: Default::default(),
            loans: Default::default(),
            leases: Default::default(),
            all_leases: Default::default(),
            shared_files: Default::default(),
            unreleased: 0,
        });
        self.activate(carrier);
        self.resume_if_relieved(id);
        self.flush_control(id);
        Ok(link)
    }

    /// Asks every transport about the peer, and notes in `lanes` how each one sees it.
    pub(super) fn survey(
        &self,
        identity: Identity,
        remote: Remote,
        description: Description,
        carrier: usize,
        lanes: &mut [RemoteLane],
    ) -> Topology {
        let surveyed = self.domains.lanes.iter().zip(lanes).enumerate();
        let surveyed = surveyed.map(|(lane, (domain, remote_lane))| {
            let offer = self.offer_for(lane, &description).filter(|offer| offer.usage.payload);
            remote_lane.peer = offer.map(|offer| as_peer(identity, remote, offer));
            let judge = |needs| {
                domain.may_carry_payload()?;
                domain.md()?;
                let peer = remote_lane.peer.as_ref().ok_or_else(not_on_peer)?;
                self.reach(lane, peer, MemoryTypes::from_bits_retain(needs))
            };
            let mut verdicts: Vec<Verdict> = Vec::new();
            for verdict in (0..=MemoryTypes::all().bits()).map(judge) {
                let verdict = verdict.map_err(Arc::new);
                verdicts.push(
                    verdicts.iter().find(|known| **known == verdict).cloned().unwrap_or(verdict),
                );
            }
            Lane { name: domain.name.clone(), caps: domain.caps.clone(), verdicts }
        });
        let lanes = surveyed.collect();
        let messages = self.domains.lanes[carrier].caps.messages.expect("a carrier has messages");
        Topology { lanes, carrier, messages, peer_copiers: description.copiers }
    }

    pub(crate) fn table(&self, topology: &Topology, job: Job) -> Table {
        let copiers = self.domains.copiers(MemoryTypes::from(job.local) | job.remote.into());
        let mut plans = plans::list(topology, &copiers, job);
        plans.shrink_to_fit();
        let table = Table::new(plans, self.domains.config.forced);
        if job.purpose != Purpose::Send || !job.local.is_host() || job.remote.is_host() {
            return table;
        }
        // A sender cannot know the memory of the receive, and takes it to be the host's.
        table.eager_as_in(&self.table(topology, Job { remote: MemoryType::Host, ..job }))
    }
}
