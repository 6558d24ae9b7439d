//! Lists the ways to do a job, and prices them.

use std::{num::NonZeroU32, sync::Arc};

use super::{
    Job, Plan, Purpose, Route, SurveyedTransport, Topology, Verdict, Way, mem_type::Copiers,
    table::Table,
};
use crate::{
    MemoryType,
    MemoryType::Host,
    Protocol, Reason, Refusal,
    base::{FRAGMENT, MAX_INLINE},
    uct::{Cost, MemoryTypes, Operation},
};

/// The average time until a peer that is not expecting a request notices it.
const ATTENTION_NS: f64 = 50_000.0;
/// Exporting a buffer, and the bookkeeping on both sides of a rendezvous.
const RENDEZVOUS_NS: f64 = 100.0;
/// Describing one piece in a message, and checking it at the other end.
const DESCRIBE_PIECE_NS: f64 = 10.0;
/// A CPU copy into a staging buffer that a device reads next.
const CPU_STAGING: Cost = Cost::new(50.0, 10.0, 9.0);
/// A CPU copy into a staging buffer that another core reads next, as with a ring.
const CPU_STAGING_FOR_CPU: Cost = Cost { gb_s: 3.5, ..CPU_STAGING };
/// The second copy of an eager message, if a third of them come before their receives.
const UNEXPECTED_COPY: Cost = Cost::new(0.0, 0.0, 60.0);
/// The share of its slowest stage's rate that a pipeline keeps.
pub(super) const PIPELINE_EFFICIENCY: f64 = 0.9;
/// The price of a plan that is refused before it has one.
const UNPRICED: Cost = Cost::new(0.0, 0.0, 1.0);

/// Every plan that capabilities allow, refused or not.
pub(crate) fn list(topology: &Topology, own_copiers: &Copiers, job: Job) -> Vec<Plan> {
    // An atomic's operands are host memory, whatever buffer is being asked about.
    let job = if job.purpose == Purpose::Atomic { Job { local: Host, ..job } } else { job };
    let us = View { topology, ours: own_copiers, theirs: &topology.peer_copiers, job };
    let mut plans = if job.purpose == Purpose::Send { us.sends() } else { us.transfers() };
    plans.sort_by_key(|plan| plan.route);
    plans
}

/// Adapts a table of sends to host memory that no transport has allocated, and that therefore none
/// can map.
pub(crate) fn without_mapping(topology: &Topology, mut sends: Table) -> Table {
    let refusal = Arc::new(Refusal::new(Reason::NotExportable, "the memory is not shared memory"));
    // The sender decides on `Inline` before it looks at the memory.
    let is_inline = |plan: &Plan| plan.route.way == Way::Inline;
    let inline_to =
        sends.ranges().find(|row| is_inline(&sends.plans()[row.2])).map_or(0, |row| row.1);
    if let Some(inline) = sends.plans().iter().position(is_inline) {
        sends.limit(inline, inline_to);
    }
    for at in 0..sends.plans().len() {
        let Plan { route: Route { way, transport, .. }, protocol, .. } = sends.plans()[at];
        let maps_its_own = topology.transports[usize::from(transport)].caps.allocate.has(Host);
        // Writing the receiver's buffer may work, but is not worth counting on unless it is forced.
        let is_forced = protocol == Protocol::RndvPut && sends.forces(protocol);
        if maps_its_own && way != Way::Message && !way.is_eager() && !is_forced {
            sends.refuse(at, refusal.clone());
        }
    }
    sends
}

/// A job, seen from the side that carries it out.
#[derive(Clone, Copy)]
struct View<'a> {
    topology: &'a Topology,
    ours: &'a Copiers,
    theirs: &'a Copiers,
    job: Job,
}

impl View<'_> {
    /// The peer's view, were it to move the same bytes for this purpose.
    fn of_peer(&self, purpose: Purpose) -> Self {
        let job = Job { purpose, local: self.job.remote, remote: self.job.local, ..self.job };
        Self { ours: self.theirs, theirs: self.ours, job, ..*self }
    }

    fn sends(&self) -> Vec<Plan> {
        let (carrier, messages) = (self.topology.carrier, self.topology.messages);
        let mut plans = self.of_peer(Purpose::Fetch).transfers();
        for plan in &mut plans {
            // The RTS adds one message's latency. `FINISHED` adds none, since the receive does not
            // wait for it.
            plan.cost.latency_ns += messages.cost.latency_ns + RENDEZVOUS_NS;
        }
        if self.job.local.is_host() {
            let verdict = self.topology.transports[carrier].reaches(Host);
            let mut copied = in_series(messages.cost, UNEXPECTED_COPY);
            // Over sockets, the three packets of a rendezvous take longer than that copy at any size.
            copied.gb_s = if messages.has_lanes { messages.cost.gb_s } else { copied.gb_s };
            let inline = Cost { latency_ns: copied.latency_ns * 0.9, ..copied };
            let max_copied = messages.max_payload.min(FRAGMENT);
            plans.push(self.plan(Way::Inline, carrier, inline, MAX_INLINE, verdict.clone()));
            plans.push(self.plan(Way::Copied, carrier, copied, max_copied, verdict));
        }
        plans
    }

    fn transfers(&self) -> Vec<Plan> {
        let mut plans = self.unstaged();
        if self.job.purpose != Purpose::Atomic {
            let from_staging = Self { job: Job { local: Host, ..self.job }, ..*self };
            plans.extend(from_staging.unstaged().into_iter().map(|inner| self.staged(inner)));
            if !(self.job.local.is_host() && self.job.remote.is_host()) {
                self.bound_by_device_path(&mut plans);
            }
        }
        plans
    }

    /// Where a device's own link leads to the other range, adapters and staging cross that link or
    /// slower ones, whatever their transports state. So they win only where the machine is known to
    /// make them faster, and never by a latency that is only typical.
    fn bound_by_device_path(&self, plans: &mut [Plan]) {
        let has_adapter = |plan: &Plan| {
            !self.topology.transports[usize::from(plan.route.transport)].caps.nics.is_empty()
        };
        let own =
            plans.iter().filter(|it| it.verdict.is_ok() && it.detour == 0 && !has_adapter(it));
        let faster = |a: Cost, b: Cost| if b.gb_s > a.gb_s { b } else { a };
        let Some(direct) = own.map(|plan| plan.cost).reduce(faster) else { return };
        let network = self.job.rates.and_then(|it| it.network_mb_s).map_or(direct.gb_s, gb_s);
        for plan in plans {
            if has_adapter(plan) {
                plan.cost.latency_ns = plan.cost.latency_ns.max(direct.time_ns(0, 1) + 1.0);
                plan.cost.gb_s = plan.cost.gb_s.min(network);
            }
            if plan.detour == 2 && self.job.rates.is_some() {
                plan.cost.gb_s = plan.cost.gb_s.min(direct.gb_s * PIPELINE_EFFICIENCY);
            }
        }
    }

    fn unstaged(&self) -> Vec<Plan> {
        let mut plans = self.one_sided();
        if self.job.purpose != Purpose::Atomic {
            let peer = self.of_peer(self.job.purpose.direction().flipped().into());
            plans.extend(peer.one_sided().into_iter().map(|inner| self.by_peer(inner)));
            // The peer needs plans of its own for staging only if the channel may not carry
            // payload. Otherwise it stages through messages.
            let is_auxiliary =
                self.topology.transports[self.topology.carrier].reaches(Host).is_err();
            if is_auxiliary && self.job.local.is_host() && !self.job.remote.is_host() {
                plans.extend(peer.staged_without_mapping().map(|inner| self.by_peer(inner)));
            }
        }
        if self.job.local.is_host() {
            plans.push(self.by_message());
        }
        plans
    }

    fn one_sided(&self) -> Vec<Plan> {
        let transports = self.topology.transports.iter().enumerate();
        let plans = transports
            .flat_map(|(at, transport)| [self.direct(at, transport), self.mapped(at, transport)]);
        plans.flatten().collect()
    }

    /// Plans that stage device memory through a transport which cannot map host memory. If such a
    /// transport cannot access device memory either, it has no other way to move it.
    fn staged_without_mapping(&self) -> impl Iterator<Item = Plan> {
        let from_staging = Self { job: Job { local: Host, ..self.job }, ..*self };
        let transports = self.topology.transports.iter().enumerate();
        let transports = transports.filter(|(_, transport)| !transport.caps.map.has(Host));
        transports.filter_map(move |(at, transport)| {
            Some(self.staged(from_staging.direct(at, transport)?))
        })
    }

    fn direct(&self, at: usize, transport: &SurveyedTransport) -> Option<Plan> {
        let Job { purpose, local, remote, cross_device, rates, .. } = self.job;
        let link = transport.caps.link(purpose.operation(), local, remote)?;
        if !transport.caps.export.has(remote) {
            return None;
        }
        let mut needs = MemoryTypes::from(remote);
        needs.set(local.into(), purpose != Purpose::Atomic || local == remote);
        let mut cost = if cross_device { link.cross_device_cost } else { link.cost };
        // A copy through a mapping, whose cost depends on the devices, crosses the link between them.
        if let Some(rates) = rates.filter(|_| transport.caps.map.has(remote) && cost != link.cost) {
            cost.gb_s = gb_s(rates.direct_mb_s);
        }
        if local.is_host() != remote.is_host() && transport.caps.nics.is_empty() {
            cost = self.over_host_link(cost);
        }
        Some(self.plan(Way::Direct, at, cost, link.max_len, transport.reaches(needs)))
    }

    fn mapped(&self, at: usize, transport: &SurveyedTransport) -> Option<Plan> {
        let Job { purpose, local, remote, .. } = self.job;
        let refused = |verdict| Some(self.plan(Way::Mapped, at, UNPRICED, usize::MAX, verdict));
        let caps = &transport.caps;
        if !remote.is_host() && caps.access.has(remote) && !caps.export.has(remote) {
            let refusal = not_exportable(&caps.export, remote)?;
            return refused(transport.reaches(remote).and(Err(refusal)));
        }
        if purpose == Purpose::Atomic || local.is_host() == remote.is_host() {
            return None;
        }
        // Host memory must be pinned for this, which is safe only in a transport's own allocations.
        if !caps.map.has(remote) || (remote.is_host() && !caps.allocate.has(Host)) {
            return None;
        }
        let (device, from_host) = match local.is_host() {
            true => (remote, purpose.direction()),
            false => (local, purpose.direction().flipped()),
        };
        let priced = transport.reaches(remote).and_then(|()| {
            let cost = self.copy_cost(self.ours, device, from_host.into())?;
            Ok((cost, self.ours.get(device)?.max_len))
        });
        match priced {
            Ok((cost, max_len)) => Some(self.plan(Way::Mapped, at, cost, max_len, Ok(()))),
            Err(refusal) => refused(Err(refusal)),
        }
    }

    fn by_peer(&self, inner: Plan) -> Plan {
        let way = match inner.route {
            Route { staged: true, .. } => Way::PeerStaged,
            Route { way: Way::Direct, .. } => Way::PeerDirect,
            _ => Way::PeerMapped,
        };
        let cost = Cost {
            latency_ns: inner.cost.latency_ns + self.round_trip_ns(),
            piece_ns: inner.cost.piece_ns + DESCRIBE_PIECE_NS,
            gb_s: inner.cost.gb_s * PIPELINE_EFFICIENCY,
        };
        self.plan(way, inner.route.transport.into(), cost, inner.max_len, inner.verdict)
    }

    fn by_message(&self) -> Plan {
        let Job { purpose, remote, .. } = self.job;
        let (carrier, wire) = (self.topology.carrier, self.topology.messages.cost);
        let mut cost =
            Cost::new(self.round_trip_ns(), wire.piece_ns + DESCRIBE_PIECE_NS, wire.gb_s);
        // An atomic has no payload, so an auxiliary transport may carry it.
        let mut verdict = match purpose {
            Purpose::Atomic => Ok(()),
            _ => self.topology.transports[carrier].reaches(Host),
        };
        if !remote.is_host() {
            match self.copy_cost(self.theirs, remote, purpose.operation()) {
                Ok(copy) => cost = pipelined(cost, copy),
                Err(refusal) => verdict = verdict.and(Err(refusal)),
            }
        }
        self.plan(Way::Message, carrier, cost, usize::MAX, verdict)
    }

    fn staged(&self, mut inner: Plan) -> Plan {
        let Job { purpose, local, .. } = self.job;
        let copy = match local.is_host() {
            true if self.job.remote.is_host() => Ok(CPU_STAGING_FOR_CPU),
            true => Ok(CPU_STAGING),
            false => self.copy_cost(self.ours, local, purpose.direction().flipped().into()),
        };
        match copy {
            Ok(copy) => inner.cost = pipelined(inner.cost, copy),
            Err(refusal) => inner.verdict = inner.verdict.and(Err(refusal)),
        }
        if inner.max_len >= FRAGMENT {
            inner.max_len = usize::MAX;
        }
        inner.route.staged = true;
        Plan { protocol: self.protocol(inner.route), detour: self.detour(inner.route), ..inner }
    }

    fn copy_cost(&self, of: &Copiers, device: MemoryType, from_host: Operation) -> Verdict<Cost> {
        Ok(self.over_host_link(of.get(device)?.cost(from_host)?))
    }

    /// The peer's link is taken to be like ours.
    fn over_host_link(&self, cost: Cost) -> Cost {
        Cost { gb_s: cost.gb_s * (f64::from(self.job.host_link_percent) / 100.0), ..cost }
    }

    /// A request and its reply.
    fn round_trip_ns(&self) -> f64 {
        2.0 * self.topology.messages.cost.latency_ns + attention_ns(self.job.purpose)
    }

    fn plan(
        &self,
        way: Way,
        transport: usize,
        cost: Cost,
        max_len: usize,
        verdict: Verdict,
    ) -> Plan {
        let route = Route { staged: false, way, transport: transport as u8 };
        let (protocol, detour) = (self.protocol(route), self.detour(route));
        Plan { route, protocol, detour, cost, max_len, verdict }
    }

    fn detour(&self, route: Route) -> u8 {
        match route.way {
            _ if route.staged => 2,
            Way::Message | Way::PeerStaged => 2,
            // A rendezvous needs both sides anyway.
            Way::PeerDirect | Way::PeerMapped if self.job.purpose != Purpose::Fetch => 1,
            _ => 0,
        }
    }

    fn protocol(&self, Route { staged, way, transport }: Route) -> Protocol {
        let Job { purpose, remote, .. } = self.job;
        // Host memory that a transport maps is copied by the CPU, however the transport is asked.
        let maps =
            remote.is_host() && self.topology.transports[usize::from(transport)].caps.map.has(Host);
        let (one_sided, rendezvous) = match way {
            _ if staged => (Protocol::Staged, Protocol::RndvStaged),
            Way::PeerStaged => (Protocol::Staged, Protocol::RndvStaged),
            Way::Direct if maps => (Protocol::Direct, Protocol::RndvMap),
            Way::Direct => (Protocol::Direct, Protocol::RndvGet),
            Way::Mapped => (Protocol::Mapped, Protocol::RndvMap),
            Way::PeerDirect | Way::PeerMapped => (Protocol::PeerCopy, Protocol::RndvPut),
            Way::Message if remote.is_host() => (Protocol::Message, Protocol::RndvGet),
            Way::Message => (Protocol::Message, Protocol::RndvStaged),
            Way::Inline => (Protocol::Inline, Protocol::Inline),
            Way::Copied => (Protocol::Copied, Protocol::Copied),
        };
        if purpose == Purpose::Fetch { rendezvous } else { one_sided }
    }
}

/// The time until the peer notices a request. It is 0 in a rendezvous, whose sender is already
/// waiting.
pub(super) fn attention_ns(purpose: Purpose) -> f64 {
    if purpose == Purpose::Fetch { 0.0 } else { ATTENTION_NS }
}

/// Why a transport that shares other device memory does not share this type.
fn not_exportable(export: &MemoryTypes, memory: MemoryType) -> Option<Arc<Refusal>> {
    let exportable = export.types().find(|other| !other.is_host())?;
    let message = format!("{memory} memory cannot be shared with another process");
    let remedy = format!("use {exportable} memory");
    Some(Arc::new(Refusal::new(Reason::NotExportable, message).with_remedy(remedy)))
}

fn gb_s(mb_s: NonZeroU32) -> f64 {
    f64::from(mb_s.get()) / 1000.0
}

fn in_series(a: Cost, b: Cost) -> Cost {
    let gb_s = (a.gb_s.recip() + b.gb_s.recip()).recip();
    Cost::new(a.latency_ns + b.latency_ns, a.piece_ns + b.piece_ns, gb_s)
}

fn pipelined(a: Cost, b: Cost) -> Cost {
    Cost { gb_s: a.gb_s.min(b.gb_s) * PIPELINE_EFFICIENCY, ..in_series(a, b) }
}
