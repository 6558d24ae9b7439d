//! Picks an operation's route from its lease's table, and strikes out the routes that are refused.

use std::{
    collections::BTreeSet,
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    KeyNews, Keys,
    routes::{ReadyPlan, Routing, class_of},
};
use crate::{
    Error, ErrorKind, Reason, Refusal, Result,
    base::{LeaseId, MAX_HANDED_PIECES, WaitFor},
    lane::{DirectPath, NotReady, unsupported},
    memory::{Class, Storage, driver_blocked},
    peer::{Connection, Peers},
    select::{Job, Mover, Plan, Purpose, Route, Table, UsedPath, Way, rejections},
    sys::Topic,
    uct::Cost,
};

/// A plan that a blocked driver has refused is tried again after this long.
const RETRY_BLOCKED: Duration = Duration::from_millis(10);

/// Why an operation cannot start.
pub(crate) enum CannotStart {
    Wait(WaitFor),
    Failed(Error),
}

impl From<Error> for CannotStart {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<NotReady> for CannotStart {
    fn from(why: NotReady) -> Self {
        match why {
            NotReady::Wait(wait) => Self::Wait(wait),
            NotReady::Refused(refusal) => Self::Failed(Arc::unwrap_or_clone(refusal).into()),
        }
    }
}

/// What a route is wanted for.
#[derive(Clone, Copy)]
pub(crate) struct RouteQuery<'a> {
    pub lease: LeaseId,
    pub purpose: Purpose,
    /// `None` for an atomic.
    pub local: Option<&'a Arc<Storage>>,
    /// Whether a route gives way to the next while the driver is blocked. That is for the engine's
    /// tasks, which a stream may be waiting for. A call of the program waits for its route.
    pub may_give_way: bool,
}

/// A plan that is ready for an operation.
pub(crate) struct Picked {
    pub route: Route,
    pub path: UsedPath,
    pub cost: Cost,
    /// `None` unless the route is one-sided.
    pub direct: Option<DirectPath>,
    /// If this is a fallback, the transport of the more direct path that was refused.
    pub lost_transport: Option<u8>,
    /// The warning of that fallback, unless the context has given it.
    pub warning: Option<Box<FallbackWarning>>,
    /// It is our own copy within a shared device.
    pub shares_device: bool,
    routing: usize,
    plan: usize,
}

pub(crate) struct FallbackWarning {
    /// The transport that was lost, and why.
    cause: (u8, Reason),
    text: String,
}

impl Keys {
    /// The index of a lease's routing, which is built at its first use.
    fn routing(&mut self, peers: &mut Peers, query: RouteQuery<'_>) -> Result<usize, CannotStart> {
        let RouteQuery { lease: id, purpose, local, may_give_way } = query;
        let lease = &mut self.leases[id];
        lease.require_live()?;
        if let Some(index) = lease.routes.find(purpose, class_of(local)) {
            if lease.routes[index]
                .blocked
                .is_none_or(|time| may_give_way && time.elapsed() < RETRY_BLOCKED)
            {
                return Ok(index);
            }
            lease.routes.remove(index);
        }
        let region = lease.region.ok_or(CannotStart::Wait(WaitFor::Lease(id)))?;
        let conn = &mut peers.connections[lease.conn];
        let class = local.map_or(Class::OPERANDS, |local| Class::of(&local.memory));
        let devices = class.device.zip(region.device).filter(|(a, b)| a.uuid != *b);
        let rates = match devices.filter(|_| conn.topology.may_map(region.memory_type)) {
            Some(devices) => peers.ifaces.device_rates(class.memory_type, devices)?,
            None => None,
        };
        let shares_device = class.device.is_some_and(|ours| Some(ours.uuid) == region.device)
            && conn.may_share_device(&self.domains);
        let job = Job {
            cross_device: devices.is_some(),
            rates,
            shares_device,
            ..self.domains.job(purpose, [class.memory_type, region.memory_type], class.device)
        };
        let routing = lease.routes.add(class_of(local), job, conn.table(&self.domains, job));
        let by_message =
            Route { staged: false, way: Way::Message, transport: conn.topology.carrier as u8 };
        if local.is_some_and(|local| local.is_view())
            && let Some(plan) = lease.routes[routing].table.find(by_message)
        {
            let why = unsupported("a view is packed into staging buffers for messages");
            lease.routes.refuse(routing, plan, why.into());
        }
        Ok(routing)
    }

    /// The plan of a routing for an operation of this size.
    fn pick(&self, query: RouteQuery<'_>, routing: usize, size: (usize, usize)) -> Option<usize> {
        let ((bytes, pieces), lease) = (size, &self.leases[query.lease]);
        let table = &lease.routes[routing].table;
        let views = [query.local.and_then(|it| it.placement()), lease.placement.as_deref()];
        if views.iter().all(Option::is_none) {
            return table.pick(bytes, pieces);
        }
        // Packing and walking a view cost about the same on every route. A transport that needs each
        // run as a piece costs more, unless that side is packed first.
        let [ours, theirs] = views.map(|it| it.map_or(0, |it| bytes / it.view.run().max(1)));
        table.cheapest_with(bytes, |Route { staged, way, transport }| {
            let ours = if staged { 0 } else { ours };
            let runs = match way {
                _ if self.domains.transports[usize::from(transport)].caps.views => 0,
                Way::Direct | Way::PeerDirect => ours.max(theirs),
                Way::PeerStaged => ours,
                _ => 0,
            };
            pieces.max(runs)
        })
    }

    /// Prepares one plan of a routing, and remembers it if it is one-sided.
    fn ready(
        &mut self,
        peers: &mut Peers,
        query: RouteQuery<'_>,
        (routing, plan): (usize, usize),
    ) -> Result<Picked, NotReady> {
        let Routing { job, table, .. } = &self.leases[query.lease].routes[routing];
        let &Plan { route, protocol, cost, ref verdict, .. } = &table.plans()[plan];
        verdict.clone()?;
        let shares_device = job.shares_device && route == Mover::Own.route(route.transport);
        let path = UsedPath { transport: route.transport, protocol };
        let direct = self.prepare(peers, query.lease, route, query.local)?;
        if let Some(direct) = direct {
            let shared_cost = shares_device.then_some(cost);
            let ready = ReadyPlan { plan, route, is_proven: false, direct, path, shared_cost };
            self.leases[query.lease].routes.keep_ready(routing, ready);
        }
        Ok(Picked {
            route,
            path,
            cost,
            direct,
            lost_transport: None,
            warning: None,
            shares_device,
            routing,
            plan,
        })
    }

    /// Like [`Self::ready`], but refuses a plan that would have to wait for blocked background work.
    fn ready_unless_blocked(
        &mut self,
        peers: &mut Peers,
        query: RouteQuery<'_>,
        plan: (usize, usize),
    ) -> Result<Picked, NotReady> {
        match self.ready(peers, query, plan) {
            Err(NotReady::Wait(_))
                if query.may_give_way && self.domains.is_background_blocked() =>
            {
                Err(driver_blocked().into())
            }
            picked => picked,
        }
    }

    /// Like [`Self::ready_unless_blocked`], but strikes the plan out if it is refused.
    fn ready_or_refuse(
        &mut self,
        peers: &mut Peers,
        query: RouteQuery<'_>,
        (routing, plan): (usize, usize),
    ) -> Result<Picked, NotReady> {
        let picked = self.ready_unless_blocked(peers, query, (routing, plan));
        if let Err(NotReady::Refused(why)) = &picked {
            self.leases[query.lease].routes.refuse(routing, plan, why.clone());
        }
        picked
    }

    /// The cheapest plan that is not refused; `None` if all are.
    fn ready_cheapest(
        &mut self,
        peers: &mut Peers,
        query: RouteQuery<'_>,
        routing: usize,
        size: (usize, usize),
    ) -> Result<Option<Picked>, CannotStart> {
        while let Some(plan) = self.pick(query, routing, size) {
            match self.ready_or_refuse(peers, query, (routing, plan)) {
                Ok(picked) => return Ok(Some(picked)),
                Err(NotReady::Wait(wait)) => return Err(CannotStart::Wait(wait)),
                Err(NotReady::Refused(_)) => {}
            }
        }
        Ok(None)
    }

    /// Picks the route of an operation of these bytes and pieces. The caller must warn of a fallback.
    pub(crate) fn pick_cheapest(
        &mut self,
        peers: &mut Peers,
        query: RouteQuery<'_>,
        size: (usize, usize),
    ) -> Result<Picked, CannotStart> {
        let routing = self.routing(peers, query)?;
        let picked = self.ready_cheapest(peers, query, routing, size)?;
        let conn = &peers.connections[self.leases[query.lease].conn];
        match picked {
            Some(picked) => Ok(self
                .note_fallback(conn, query.lease, picked)
                .inspect(|picked| self.log_choice(conn, query.lease, picked))?),
            // There may be a path once the driver can be called again.
            None if self.leases[query.lease].routes[routing].blocked.is_some() => {
                Err(CannotStart::Wait(WaitFor::Driver))
            }
            None => Err(self.no_path(conn, query.lease, routing, size.0).into()),
        }
    }

    /// Readies a route that somebody else has chosen. A refusal is theirs to deal with.
    pub(crate) fn pick_route(
        &mut self,
        peers: &mut Peers,
        query: RouteQuery<'_>,
        route: Route,
        bytes: usize,
    ) -> Result<Picked, CannotStart> {
        let routing = self.routing(peers, query)?;
        let table = &self.leases[query.lease].routes[routing].table;
        let plan = table.find(route).filter(|&plan| bytes <= table.plans()[plan].max_len);
        let unknown =
            || NotReady::from(Refusal::new(Reason::NotOnPeer, "the other side has no such path"));
        Ok(self.ready_unless_blocked(peers, query, (routing, plan.ok_or_else(unknown)?))?)
    }

    /// The routes on which this side makes one copy, the cheapest first.
    pub(crate) fn one_sided_routes(
        &mut self,
        peers: &mut Peers,
        query: RouteQuery<'_>,
        size: (usize, usize),
    ) -> Result<Vec<Route>, CannotStart> {
        let routing = self.routing(peers, query)?;
        Ok(self.leases[query.lease].routes[routing].table.one_sided(size))
    }

    /// Picks which side makes a copy within a shared device, and counts that copy in. `own` is the
    /// plan by which we would make it.
    pub(crate) fn pick_mover(
        &mut self,
        peers: &mut Peers,
        query: RouteQuery<'_>,
        own: Picked,
        size @ (bytes, pieces): (usize, usize),
        can_hand_over: bool,
    ) -> Picked {
        let (lease, routing) = (&self.leases[query.lease], own.routing);
        let (conn, Routing { table, .. }) = (lease.conn, &lease.routes[routing]);
        let own_cost = own.cost;
        let by_peer = table.find(Mover::Peer.route(own.route.transport)).and_then(|index| {
            let plan = &table.plans()[index];
            let cost = Mover::Peer.cost(plan, query.purpose);
            let fits = bytes <= plan.max_len && pieces <= MAX_HANDED_PIECES;
            let is_preferred = peers.connections[conn].sharing.prefers_peer(own_cost, cost, size);
            (fits && is_preferred && can_hand_over).then_some((index, cost))
        });
        let (mover, cost, picked) = by_peer
            .and_then(|(plan, cost)| {
                Some((Mover::Peer, cost, self.ready_or_refuse(peers, query, (routing, plan)).ok()?))
            })
            .unwrap_or((Mover::Own, own_cost, own));
        peers.connections[conn].sharing.enter(mover, &cost, size, Instant::now);
        picked
    }

    /// The quickest route by which a message's sender could write our buffer, and its rate as a
    /// multiple of ours on `own`.
    pub(crate) fn pick_helping_route(
        &mut self,
        peers: &mut Peers,
        query: RouteQuery<'_>,
        own: &Picked,
    ) -> Option<(Route, f64)> {
        loop {
            let table = &self.leases[query.lease].routes[own.routing].table;
            let helps = |(_, plan): &(usize, &Plan)| {
                plan.verdict.is_ok()
                    && plan.route.way == Way::PeerDirect
                    && !plan.route.staged
                    && plan.max_len == usize::MAX
            };
            let plans = table.plans().iter().enumerate().filter(helps);
            let (index, plan) = plans.max_by(|a, b| a.1.cost.gb_s.total_cmp(&b.1.cost.gb_s))?;
            let rate = plan.cost.gb_s / own.cost.gb_s;
            match self.ready_or_refuse(peers, query, (own.routing, index)) {
                Ok(picked) => return Some((picked.route, rate)),
                Err(NotReady::Wait(_)) => return None,
                Err(NotReady::Refused(_)) => {}
            }
        }
    }

    /// Strikes out a route that was refused while it was being used.
    pub(crate) fn refuse_route(&mut self, query: RouteQuery<'_>, route: Route, why: Refusal) {
        let routes = &mut self.leases[query.lease].routes;
        if let Some(routing) = routes.find(query.purpose, class_of(query.local))
            && let Some(plan) = routes[routing].table.find(route)
        {
            routes.refuse(routing, plan, Arc::new(why));
        }
    }

    /// The table for this query, once the plan of each of its rows has been prepared.
    pub(crate) fn prepared_table(
        &mut self,
        peers: &mut Peers,
        query: RouteQuery<'_>,
    ) -> Result<(Job, Table), CannotStart> {
        let routing = self.routing(peers, query)?;
        let mut from = 0;
        loop {
            self.ready_cheapest(peers, query, routing, (from, 1))?;
            let Routing { job, table, .. } = &self.leases[query.lease].routes[routing];
            // A view changes which plan is the cheapest.
            let table = table.ranked_by(|bytes| self.pick(query, routing, (bytes, 1)));
            let next = table.ranges().map(|it| it.0).find(|&start| start > from);
            let Some(next) = next else { return Ok((*job, table)) };
            from = next;
        }
    }

    /// If the plan is a fallback, adds what was lost, or refuses it.
    fn note_fallback(&self, conn: &Connection, lease: LeaseId, picked: Picked) -> Result<Picked> {
        let Routing { job, table, .. } = &self.leases[lease].routes[picked.routing];
        let Some((lost, refusal)) = table.fallback(picked.plan) else { return Ok(picked) };
        let name = |route: Route| &self.domains.transports[usize::from(route.transport)].name;
        let describe = |what: fmt::Arguments<'_>| {
            let lost = format!("{} over {}", lost.protocol, name(lost.route));
            format!("{job} with {} {what}, as {lost} is refused: {refusal}", conn.link.name)
        };
        // The program cannot rule this one out, since it depends on when the peer sends.
        if self.domains.config.strict && refusal.reason != Reason::DriverBlocked {
            // It names no path, since the peer might have refused this one too.
            let fallback = describe(format_args!("would fall back"));
            return Err(Error::new(
                ErrorKind::NoPath,
                format!("FERROLANE_STRICT forbids it: {fallback}"),
            ));
        }
        let cause = (lost.route.transport, refusal.reason);
        let warning = (!self.domains.fallbacks.lock().contains(&cause)).then(|| {
            let (protocol, transport) = (picked.path.protocol, name(picked.route));
            let text = describe(format_args!("falls back to {protocol} over {transport}"));
            Box::new(FallbackWarning { cause, text })
        });
        Ok(Picked { lost_transport: Some(cause.0), warning, ..picked })
    }

    pub(crate) fn warn_once(&mut self, FallbackWarning { cause, text }: FallbackWarning) {
        if self.domains.fallbacks.lock().insert(cause) {
            self.leases.news.push_back(KeyNews::Warning(text));
        }
    }

    fn log_choice(&mut self, conn: &Connection, lease: LeaseId, picked: &Picked) {
        let printed = self.domains.config.log;
        if !Topic::Fallback.is_wanted(printed) {
            return;
        }
        let Routing { job, table, .. } = &self.leases[lease].routes[picked.routing];
        let choice = || {
            format!("{job} with {} takes {}", conn.link.name, self.domains.name_path(picked.path))
        };
        let (topic, text) = match table.fallback(picked.plan) {
            Some((_, why)) => {
                (Topic::Fallback, format!("{}, as a direct path is refused: {why}", choice()))
            }
            None if Topic::Selection.is_wanted(printed) => (Topic::Selection, choice()),
            None => return,
        };
        self.leases.news.push_back(KeyNews::Log(topic, conn.link.peer, text));
    }

    fn no_path(
        &mut self,
        conn: &Connection,
        lease: LeaseId,
        routing: usize,
        bytes: usize,
    ) -> Error {
        // The cause may pass, as a lack of descriptors does, so the next operation starts afresh.
        let Routing { job, table, .. } = self.leases[lease].routes.remove(routing);
        self.leases[lease].forget_refusals();
        // A transport may have been refused for one cause as a direct path, and another as staged.
        let refused = table.plans().iter().filter_map(|plan| {
            let name = &conn.topology.transports[usize::from(plan.route.transport)].name;
            Some(format!("\n  {name}: {}", plan.verdict.as_ref().err()?))
        });
        let mut reasons: BTreeSet<_> = refused.collect();
        let rejected = rejections(&conn.topology, &[(job, Arc::unwrap_or_clone(table))]);
        reasons.extend(rejected.iter().map(|rejection| format!("\n  {rejection}")));
        let reasons = String::from_iter(reasons);
        let message =
            format!("no path for {job} of {bytes} bytes with {}:{reasons}", conn.link.name);
        Error::new(ErrorKind::NoPath, message)
    }
}
