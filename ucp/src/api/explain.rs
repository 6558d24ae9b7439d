//! Reports which path each operation takes, and why the other transports are not used.

use std::sync::Arc;

use serde::Serialize;

use super::remote_region::silent;
use crate::{
    Access, Buffer, Endpoint, MemoryType, NetworkLink, Protocol, Reason, Refusal, Rejection,
    RemoteRegion, Request, Result,
    keys::{Picked, RouteQuery},
    lane::Ifaces,
    memory::{Domains, Storage},
    peer::{Connection, rank_paths},
    request::{Continuation, Subject},
    select::{
        Job, Plan, Purpose, Route, Table, Way, mem_type, plans,
        prediction::{Segment, predict},
        rejections, slower,
    },
    transfer::{forced_by_receiver, spawn_trial},
    uct::{Backing, Cost, Direction, MemoryTypes},
    worker::Engine,
};

/// The paths between one local and one remote memory type.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// This process's mem_type endpoint for each device type concerned.
    pub mem_type: Vec<MemTypeChoice>,
    /// The path of each operation at each size, for one contiguous range.
    pub paths: Vec<Path>,
    /// The transports that carry no put or get.
    pub rejected: Vec<Rejection>,
    /// The network links that the messages may take, if they travel on sockets, and then the pairs of
    /// RDMA adapters.
    pub links: Vec<NetworkLink>,
}

/// The transport that copies between a memory type and host memory.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct MemTypeChoice {
    /// The memory type.
    pub memory: MemoryType,
    /// The transport, if any can. Host memory needs none.
    pub chosen: Option<String>,
    /// The other transports, each with the reason why it was not chosen.
    pub rejected: Vec<Rejection>,
}

/// What carries an operation of some sizes.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Path {
    /// `put`, `get`, `atomic` or `send`.
    pub op: &'static str,
    /// The least size in bytes.
    pub from: usize,
    /// The greatest size; `isize::MAX` where there is no limit.
    pub to: usize,
    /// The transport that carries the bytes between the processes.
    pub transport: String,
    /// How it does so.
    pub protocol: Protocol,
    /// The price by which it was ranked. It allows for a peer that is slow to notice a request.
    pub cost: Cost,
    /// The expected time of one operation while the peer is polling, in the order of the sizes.
    pub predicted: Vec<Segment>,
    /// Whether its bytes are encrypted between the processes.
    pub encrypted: bool,
    /// The path in words.
    pub description: String,
    /// If this is a fallback, the more direct path that was lost.
    pub fallback: Option<Rejection>,
}

impl Path {
    /// The [predicted](Self::predicted) time of one operation of this many bytes.
    pub fn time_ns(&self, bytes: usize) -> f64 {
        let segment = self.predicted.iter().rfind(|it| it.from <= bytes.max(self.from));
        segment.map_or(f64::NAN, |it| it.latency_ns + bytes as f64 / it.gb_s)
    }
}

impl MemTypeChoice {
    pub(super) fn new(domains: &Domains, memory: MemoryType) -> Self {
        let candidates =
            if memory.is_host() { Vec::new() } else { domains.copier_candidates(memory, true) };
        let chosen = mem_type::choose(&candidates).map(|copier| copier.transport);
        let others =
            candidates.iter().enumerate().filter(|(transport, _)| Some(*transport) != chosen);
        let name = |transport: usize| &*domains.transports[transport].name;
        let rejected = others.map(|(transport, candidate)| {
            Rejection::new(name(transport), candidate.as_ref().err().unwrap_or(&slower()))
        });
        let chosen = chosen.map(|transport| name(transport).into());
        Self { memory, chosen, rejected: rejected.collect() }
    }
}

impl RemoteRegion {
    /// The paths between this region and `local`; those of `send` are for a receive into this region.
    /// Both sides import and register what a transfer would, so it shows the refusals that a transfer
    /// would meet, and makes the first one quick.
    ///
    /// It moves no bytes. It waits for the peer's answers, each for at most the `timeout` setting.
    pub fn explain(&self, local: &Buffer) -> Result<Explanation> {
        let domains = self.shared().domains();
        let storage = local.usable(domains, false)?;
        let mut tried = Vec::new();
        let mut tables = self.own_tables(storage)?;
        loop {
            let untried = tables.iter().flat_map(trials).find(|it| !tried.contains(it));
            let Some(trial) = untried else { break };
            tried.push(trial);
            if self.try_transfer(storage, trial)? {
                tables = self.own_tables(storage)?;
            }
        }
        let send = Job { purpose: Purpose::Send, shares_device: false, ..tables[0].0 };
        tables.push((send, self.send_table(storage, send)?));
        self.explanation(&tables)
    }

    /// Like [`explain`](Self::explain), but it asks the peer nothing and leaves the sends out. So only
    /// its `direct` and `mapped` paths are certain.
    #[doc(hidden)]
    pub fn prepare(&self, local: &Buffer) -> Result<Explanation> {
        self.explanation(&self.own_tables(local.usable(self.shared().domains(), false)?)?)
    }

    /// What the cost model expects of the path that would move this many bytes, in this many
    /// pieces, between the region and `local`. It prepares that path, as a transfer would. If the
    /// peer would make the copy, it waits for the peer as [`explain`](Self::explain) does.
    pub fn cost(
        &self,
        direction: Direction,
        local: &Buffer,
        bytes: usize,
        pieces: usize,
    ) -> Result<Cost> {
        let (local, purpose) = (local.usable(self.shared().domains(), false)?, direction.into());
        let query = self.query(purpose, local);
        let mut tried = Vec::new();
        loop {
            let Picked { route, cost, .. } = self.shared().block_on(|Engine { io, .. }| {
                io.keys.pick_cheapest(&mut io.peers, query, (bytes, pieces))
            })?;
            if route.peers_half().is_none() || tried.contains(&route) {
                return Ok(cost);
            }
            tried.push(route);
            self.try_transfer(local, (purpose, route))?;
        }
    }

    fn query<'a>(&self, purpose: Purpose, local: &'a Arc<Storage>) -> RouteQuery<'a> {
        let local = (purpose != Purpose::Atomic).then_some(local);
        RouteQuery { lease: self.lease(), purpose, local, may_give_way: false }
    }

    /// The tables of puts, gets and atomics, with our half of each row's route prepared.
    fn own_tables(&self, local: &Arc<Storage>) -> Result<Vec<(Job, Table)>> {
        let purposes: &[_] = match self.access() {
            Access::ReadWrite => &[Purpose::Put, Purpose::Get, Purpose::Atomic],
            Access::ReadOnly => &[Purpose::Get],
        };
        self.shared().block_on(|Engine { io, transfers, .. }| {
            let tables = purposes.iter().map(|&purpose| {
                let (job, table) =
                    io.keys.prepared_table(&mut io.peers, self.query(purpose, local))?;
                Ok((job, transfers.steered(&io.peers, self.link().id, job, table)))
            });
            tables.collect()
        })
    }

    /// The receiver chooses the kind of rendezvous, and the sender whether there is one.
    fn send_table(&self, local: &Arc<Storage>, job: Job) -> Result<Table> {
        let domains = self.shared().domains();
        let (mut table, senders) = self.with_connection(|Connection { topology, .. }, _| {
            let mut senders =
                rank_paths(domains, topology, Job { remote: MemoryType::Host, ..job });
            if job.local.is_host() && local.memory.backing != Backing::Owned {
                senders = plans::without_mapping(topology, senders);
            }
            (rank_paths(domains, topology, job), senders)
        })?;
        let mut tried = Vec::new();
        loop {
            let sends = (job, table.clone().eager_as_in(&senders));
            let untried = trials(&sends).find(|it| !tried.contains(it));
            let Some(trial) = untried else { return Ok(sends.1) };
            tried.push(trial);
            match self.run_trial(local, trial)? {
                Some(Ok(word)) => table.force(forced_by_receiver(word)),
                Some(Err(why)) => table
                    .find(trial.1)
                    .into_iter()
                    .for_each(|at| table.refuse(at, why.clone().into())),
                None => {}
            }
        }
    }

    /// Strikes out the route of a put or a get if the peer refuses it, and says whether it did.
    fn try_transfer(
        &self,
        local: &Arc<Storage>,
        (purpose, route): (Purpose, Route),
    ) -> Result<bool> {
        let Some(Err(why)) = self.run_trial(local, (purpose, route))? else { return Ok(false) };
        self.shared().lock()?.io.keys.refuse_route(self.query(purpose, local), route, why);
        Ok(true)
    }

    /// Gives `None` if the trial says nothing of the route, as when a driver is blocked for now.
    fn run_trial(
        &self,
        local: &Arc<Storage>,
        (purpose, route): (Purpose, Route),
    ) -> Result<Option<Result<u64, Refusal>>> {
        let shared = self.shared();
        let mut request = {
            let mut engine = shared.lock()?;
            let io = &mut engine.io;
            io.peers.connections.open(self.link())?;
            let id = io.requests.open(None, Subject::Other);
            spawn_trial(io, (self.lease(), purpose, route), local, Continuation::Request(id));
            Request::new(shared, &mut engine, id, |outcome, _| outcome.into_word())
        };
        let ended = request.sleep_for(shared.domains().config.timeout);
        Ok(match ended.ok_or_else(|| silent(self.link()))? {
            Ok(word) => Some(Ok(word)),
            Err(error) => {
                error.refusal().filter(|it| it.reason != Reason::DriverBlocked).cloned().map(Err)
            }
        })
    }

    fn explanation(&self, tables: &[(Job, Table)]) -> Result<Explanation> {
        let Job { local, remote, .. } = tables[0].0;
        let domains = self.shared().domains();
        let mem_type = mem_types(domains, MemoryTypes::from(local) | remote.into());
        self.with_connection(|conn, ifaces| {
            Explanation::new(mem_type, (conn, ifaces), tables, domains)
        })
    }

    fn with_connection<T>(&self, read: impl FnOnce(&Connection, &Ifaces) -> T) -> Result<T> {
        let io = &self.shared().lock()?.io;
        io.keys.leases[self.lease()].require_live()?;
        Ok(read(&io.peers.connections[self.link().id], &io.peers.ifaces))
    }
}

/// The routes of a table's rows that only the peer can judge.
fn trials((job, table): &(Job, Table)) -> impl Iterator<Item = (Purpose, Route)> {
    let routes = table.ranges().map(|(.., plan)| table.plans()[plan].route);
    let needs_peer = |route: &Route| match job.purpose {
        Purpose::Send => !route.way.is_eager(),
        _ => route.peers_half().is_some(),
    };
    routes.filter(needs_peer).map(|route| (job.purpose, route))
}

fn mem_types(domains: &Domains, types: MemoryTypes) -> Vec<MemTypeChoice> {
    (types - MemoryTypes::HOST).types().map(|memory| MemTypeChoice::new(domains, memory)).collect()
}

impl Explanation {
    pub(super) fn of_endpoint(
        endpoint: &Endpoint,
        local: MemoryType,
        remote: MemoryType,
    ) -> Result<Self> {
        let Endpoint { shared, link, .. } = endpoint;
        let (domains, types) = (shared.domains(), MemoryTypes::from(local) | remote.into());
        domains.generation.require_current()?;
        domains.probe(types);
        let mem_type = mem_types(domains, types);
        let asked = shared.lock()?.io.peers.ask_description(link, types)?;
        let explain = |Engine { io, transfers, .. }: &mut Engine| {
            match io.peers.connections.open(link) {
                Err(error) => return Some(Err(error)),
                Ok(conn) if !conn.is_described(asked) => return None,
                Ok(_) => {}
            }
            let conn = &io.peers.connections[link.id];
            let shares_device =
                !local.is_host() && !remote.is_host() && conn.may_share_device(domains);
            let tables =
                [Purpose::Put, Purpose::Get, Purpose::Atomic, Purpose::Send].map(|purpose| {
                    let job = Job { shares_device, ..domains.job(purpose, [local, remote], None) };
                    let table = rank_paths(domains, &conn.topology, job);
                    (job, transfers.steered(&io.peers, link.id, job, table))
                });
            Some(Ok(Self::new(mem_type.clone(), (conn, &io.peers.ifaces), &tables, domains)))
        };
        let explained = shared.core.block_until(domains.config.timeout, explain);
        explained.unwrap_or_else(|| Err(endpoint.silent()))
    }

    fn new(
        mem_type: Vec<MemTypeChoice>,
        (conn, ifaces): (&Connection, &Ifaces),
        tables: &[(Job, Table)],
        domains: &Domains,
    ) -> Self {
        let (is_strict, threads) = (domains.config.strict, domains.copy_pool.threads());
        let topology = &conn.topology;
        let links = conn.links(ifaces);
        let encrypts = topology.messages.has_lanes && conn.network.terms.is_encrypted;
        let name = |plan: &Plan| &*topology.transports[usize::from(plan.route.transport)].name;
        let paths = tables.iter().flat_map(|(job, table)| {
            let ranges = table.ranges().map(|(from, to, plan)| match job.purpose {
                Purpose::Atomic => (from.max(size_of::<u32>()), to.min(size_of::<u64>()), plan),
                _ => (from, to, plan),
            });
            ranges.filter(|(from, to, _)| from <= to).map(move |(from, to, index)| {
                let (plan, lost) = (&table.plans()[index], table.fallback(index));
                let fails =
                    is_strict && lost.is_some_and(|it| it.1.reason != Reason::DriverBlocked);
                let verdict =
                    if fails { "fails, as FERROLANE_STRICT forbids this path: " } else { "" };
                let description = describe(*job, plan, name(plan)) + &describe_wait(table);
                Path {
                    op: job.purpose.name(),
                    from,
                    to,
                    transport: name(plan).into(),
                    protocol: plan.protocol,
                    cost: plan.cost,
                    encrypted: encrypts && usize::from(plan.route.transport) == topology.carrier,
                    predicted: predict((*job, table, plan), topology, threads, (from, to)),
                    description: format!("{verdict}{description}"),
                    fallback: lost.map(|(lost, why)| Rejection::new(name(lost), why)),
                }
            })
        });
        // Rejections are taken from puts and gets alone. Sends can always use the channel's
        // transport, so they would hide what was refused for this key.
        let is_transfer =
            |(job, _): &&(Job, Table)| matches!(job.purpose, Purpose::Put | Purpose::Get);
        let transfers: Vec<_> = tables.iter().filter(is_transfer).cloned().collect();
        let (paths, mut rejected): (Vec<_>, _) =
            (paths.collect(), rejections(topology, &transfers));
        rejected.retain(|it| {
            it.reason != Reason::Slower || paths.iter().all(|path| path.transport != it.transport)
        });
        Self { mem_type, paths, rejected, links }
    }
}

fn describe(job: Job, plan: &Plan, transport: &str) -> String {
    // In a rendezvous the receiver carries out the plan.
    let (us, them) = if job.purpose == Purpose::Send {
        ("the receiver", "the sender")
    } else {
        ("this side", "the peer")
    };
    let way = match plan.route.way {
        Way::Direct => format!("{us} reaches the memory through {transport}"),
        Way::Mapped => {
            format!("{us} maps the memory through {transport}, and its mem_type endpoint copies")
        }
        Way::PeerDirect => format!("{them} reaches the buffer through {transport}"),
        Way::PeerMapped => {
            format!("{them} maps the buffer through {transport}, and its mem_type endpoint copies")
        }
        Way::PeerStaged => {
            format!("{them} reaches the buffer through {transport}, from its own staging buffers")
        }
        Way::Message => format!("{them} answers messages over {transport}"),
        Way::Inline => format!("in the header of a message over {transport}"),
        Way::Copied => format!("in one message over {transport}"),
    };
    if plan.route.staged { format!("through staging buffers; {way}") } else { way }
}

fn describe_wait(table: &Table) -> String {
    table.device_wait_ns.map_or_else(String::new, |wait| {
        format!(
            "; this side's own copies have waited about {:.0} us for the shared GPU",
            wait / 1e3
        )
    })
}
