//! Chooses a task's route and protocol, and the next route if that one is refused.

use std::{sync::Arc, time::Instant};

use super::{
    Io,
    dispatch::{ProtocolState, Transfers},
    file::FileCalls,
    local_copy::LocalCopy,
    one_sided::OneSided,
    split_copy::{LEAST_SPLIT, MOST_UNANSWERED, SplitCopy},
    staged::{PoolKind, Staged},
    task::{OpSpec, RouteChoice, Target, Task, Work},
    trial::Trial,
    two_sided::TwoSided,
    views::{OneSidedViews, Views},
};
use crate::{
    Access, Error, ErrorKind, MemoryType, Piece, Protocol, Result,
    base::{ConnId, FRAGMENT, LONG_FRAGMENT, LeaseId, Placement, TaskId, WaitFor, check_range},
    keys::{CannotStart, Lease, Picked, RouteQuery},
    lane::{NotReady, Operand},
    memory::check_apart,
    peer::Peers,
    request::Continuation,
    select::{Job, Purpose, Route, Table, UsedPath, Way},
    uct::{Backing, gate},
    wire::{Claim, RegionInfo},
};

/// The transfers that are worth pinning long fragments for: once several sockets are open, and before.
const LEAST_LONG: [usize; 2] = [16 << 20, 256 << 20];

impl Transfers {
    pub(super) fn choose(
        &mut self,
        io: &mut Io,
        id: TaskId,
        operand: Operand<'_>,
    ) -> Result<ProtocolState, CannotStart> {
        let staged = |pool| ProtocolState::Staged(Staged { pool, onward: RouteChoice::Cheapest });
        Ok(match (&io.tasks[id].spec.target, operand.local()) {
            (&Target::Lease(lease), _) => return self.choose_for_lease(io, id, lease, operand),
            (Target::File(target), Some(local)) if !target.takes(local) => staged(PoolKind::Files),
            (Target::File(target), _) => ProtocolState::File(FileCalls { target: target.clone() }),
            (Target::Local(other), _) if other.is_host() => {
                ProtocolState::LocalCopy(LocalCopy { other: other.clone() })
            }
            // The heap is not pinned, so it goes to the device through staging.
            (Target::Local(_), Some(local)) if local.memory.backing == Backing::Foreign => {
                staged(PoolKind::Local)
            }
            (Target::Local(device), local) => match io.peers.ifaces.mem_type_path(local, device) {
                Err(NotReady::Wait(_))
                    if self.staging.must_bounce(&mut io.peers, &io.domains, device) =>
                {
                    staged(PoolKind::Local)
                }
                path => one_sided(
                    OneSided::new(path?, None),
                    Views::of(local, device.shared_placement()),
                ),
            },
        })
    }

    fn choose_for_lease(
        &mut self,
        io: &mut Io,
        id: TaskId,
        lease: LeaseId,
        operand: Operand<'_>,
    ) -> Result<ProtocolState, CannotStart> {
        let Lease { conn, region, .. } = io.keys.leases[lease];
        let region = region.ok_or(CannotStart::Wait(WaitFor::Lease(lease)))?;
        let OpSpec { purpose, route: choice, .. } = io.tasks[id].spec;
        if io.keys.leases[lease].is_of_export() {
            check_peers_ranges((&region, &io.keys.leases[lease].placement), purpose, operand)?;
        }
        let is_staged_by_peer =
            !region.memory_type.is_host() || io.keys.leases[lease].placement.is_some();
        let query = RouteQuery { lease, purpose, local: operand.local(), may_give_way: true };
        let two_sided = |route, claim, fragment| {
            let it = TwoSided { conn, region, is_staged_by_peer, fragment, route, claim };
            Ok(ProtocolState::TwoSided(it))
        };

        if let RouteChoice::HandOver(route) = choice {
            io.tasks[id].spec.route = RouteChoice::Cheapest;
            if self.can_hand_over(&io.peers, conn, MOST_UNANSWERED) {
                let path = UsedPath { transport: route.transport, protocol: Protocol::RndvPut };
                io.tasks[id].route = Some((route, path));
                return two_sided(route, self.hand_over(io, conn, id, None), FRAGMENT);
            }
        }
        let mut picked = match choice {
            RouteChoice::Given(route) => {
                io.keys.pick_route(&mut io.peers, query, route, operand.size().0)?
            }
            RouteChoice::Trial(route) => {
                return Trial::new(io, query, &region, route).map(ProtocolState::Trial);
            }
            _ => io.keys.pick_cheapest(&mut io.peers, query, operand.size())?,
        };
        let (task, mut claim) = (&mut io.tasks[id], Claim::NONE);
        task.warning = picked.warning.take();
        if let Some(warning) = task.warning.take_if(|_| picked.route.peers_half().is_none()) {
            io.keys.warn_once(*warning);
        }
        if let Some(lost) = picked.lost_transport
            && !std::mem::replace(&mut task.has_fallen_back, true)
        {
            io.peers.connections[conn].counters.fallbacks[usize::from(lost)] += 1;
        }
        // The peer may get a copy within a shared device, but only at the first attempt.
        if picked.shares_device
            && !matches!(choice, RouteChoice::Given(_))
            && !std::mem::replace(&mut task.shares_device, true)
        {
            let can_hand_over = self.can_hand_over(&io.peers, conn, 0);
            picked =
                io.keys.pick_mover(&mut io.peers, query, picked, operand.size(), can_hand_over);
            if picked.route.way == Way::PeerDirect {
                claim = self.hand_over(io, conn, id, Some(Instant::now()));
            }
        }
        io.tasks[id].route = Some((picked.route, picked.path));

        let local_type = query.local.map_or(MemoryType::Host, |it| it.memory.memory_type);
        let fragment = |io: &Io| {
            let is_staged = picked.route.staged || is_staged_by_peer;
            longest_fragment(io, (conn, id), is_staged.then_some([local_type, region.memory_type]))
        };

        Ok(match picked.direct {
            Some(direct) => match self.plan_split(io, id, query, &picked) {
                Some((route, rate)) => ProtocolState::SplitCopy(SplitCopy::Planned(route, rate)),
                None => one_sided(
                    OneSided::new(direct, Some(conn)),
                    Views::of(query.local, io.keys.leases[lease].placement.as_ref()),
                ),
            },
            None if picked.route.staged => {
                // The connection's slots may all be waiting for the peer, whose request waits for this.
                let is_for_peer = matches!(io.tasks[id].then, Continuation::Reply(_));
                let pool = match picked.route.way {
                    _ if is_for_peer => PoolKind::Local,
                    Way::Message if fragment(io) > FRAGMENT => PoolKind::Long(conn),
                    _ => PoolKind::Connection(conn),
                };
                ProtocolState::Staged(Staged {
                    pool,
                    onward: RouteChoice::Given(Route { staged: false, ..picked.route }),
                })
            }
            None => return two_sided(picked.route, claim, fragment(io)),
        })
    }

    /// The route and the rate with which a message's sender can help, where that is quicker.
    fn plan_split(
        &self,
        io: &mut Io,
        id: TaskId,
        query: RouteQuery<'_>,
        own: &Picked,
    ) -> Option<(Route, f64)> {
        let (task, conn) = (&io.tasks[id], io.keys.leases[query.lease].conn);
        let may_help = task.bytes >= LEAST_SPLIT
            && matches!(task.then, Continuation::Receive(_))
            && query.local?.is_host()
            && own.direct?.remote.memory_type.is_host()
            && io.domains.config.forced.is_none()
            && io.peers.connections[conn].identity != io.domains.identity
            && self.can_hand_over(&io.peers, conn, MOST_UNANSWERED);
        may_help.then(|| io.keys.pick_helping_route(&mut io.peers, query, own))?
    }

    /// A job's table as it stands after what has been learned of a shared device.
    pub(crate) fn steered(&self, peers: &Peers, conn: ConnId, job: Job, mut table: Table) -> Table {
        if job.shares_device
            && matches!(job.purpose, Purpose::Put | Purpose::Get)
            && self.can_hand_over(peers, conn, 0)
        {
            peers.connections[conn].sharing.steer(&mut table, job.purpose);
        }
        table
    }
}

/// The most payload in each of a task's packets. `staged` has our memory's type and the peer's, if
/// either side stages it.
fn longest_fragment(
    io: &Io,
    (conn, id): (ConnId, TaskId),
    staged: Option<[MemoryType; 2]>,
) -> usize {
    let (task, conn) = (&io.tasks[id], &io.peers.connections[conn]);
    let messages = conn.topology.messages;
    let is_worth_staging = |[ours, theirs]: [MemoryType; 2]| {
        let is_wide = || conn.lane.links().iter().map(|link| link.sockets).sum::<u64>() > 1;
        let copiers = &conn.topology.peer_copiers;
        (task.bytes >= LEAST_LONG[1] || task.bytes >= LEAST_LONG[0] && is_wide())
            // Pinning may block behind a stream that waits.
            && !gate::is_closed()
            && (ours.is_host() || io.domains.copier(ours).is_ok_and(|it| it.max_len >= LONG_FRAGMENT))
            && (theirs.is_host() || copiers.get(theirs).is_ok_and(|it| it.max_len >= LONG_FRAGMENT))
    };
    // A staged task has decided for its legs.
    let is_leg = matches!(task.then, Continuation::Part { .. });
    let is_long = messages.has_lanes
        && task.bytes > FRAGMENT
        && (is_leg || staged.is_none_or(is_worth_staging));
    messages.max_payload.min(if is_long { LONG_FRAGMENT } else { FRAGMENT })
}

fn one_sided(plain: OneSided, views: Option<Views>) -> ProtocolState {
    match views {
        Some(views) => ProtocolState::Views(OneSidedViews::new(plain, views)),
        None => ProtocolState::OneSided(plain),
    }
}

/// The ranges came from the peer, before the grant that says how long its buffer is.
fn check_peers_ranges(
    remote @ (region, _): (&RegionInfo, &Option<Arc<Placement>>),
    purpose: Purpose,
    operand: Operand<'_>,
) -> Result<()> {
    if purpose == Purpose::Put && region.access == Access::ReadOnly {
        return Err(Error::new(ErrorKind::PermissionDenied, "the peer's buffer is read-only"));
    }
    if let Operand::Move { local, layout, .. } = operand {
        for span in layout.spans() {
            check_range("peer's buffer", Piece::new(span.remote, span.len), region.len)?;
        }
        if purpose == Purpose::Fetch {
            check_apart(local, remote, layout)?;
        }
    }
    Ok(())
}

/// Strikes out the route of a task that it has refused, and says whether the task may try another.
/// Moving the same bytes again does no harm, and an atomic that was refused did nothing.
#[cold]
pub(super) fn strike_refused_route(io: &mut Io, id: TaskId) -> bool {
    let Task { spec, work, result, route, .. } = &io.tasks[id];
    let (
        &OpSpec { target: Target::Lease(lease), purpose, route: RouteChoice::Cheapest, .. },
        Some((route, _)),
        Some(refusal),
    ) = (spec, route, result.as_ref().err().and_then(Error::refusal))
    else {
        return false;
    };
    let local = work.as_ref().and_then(Work::local);
    io.keys.refuse_route(
        RouteQuery { lease, purpose, local, may_give_way: true },
        *route,
        refusal.clone(),
    );
    true
}
