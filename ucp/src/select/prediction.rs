//! The time that one operation is expected to take on a plan, while its peer is polling.
//!
//! A plan's price is made for ranking. It is one straight line, leaves out what all paths of a kind
//! have in common, and allows for a peer that is asleep. The figures here are fitted to
//! `benchmarks/selection.py` on two Xeon machines with an H200.

use serde::Serialize;

use super::{
    Job, Mover, Plan, Purpose, Route, Table, Topology, Way,
    plans::{PIPELINE_EFFICIENCY, attention_ns},
};
use crate::{MemoryType::Host, base::FRAGMENT, uct::CopyPool};

/// The tasks on both sides of a request that the peer serves.
const SERVED_NS: f64 = 2_000.0;
/// The requests on both sides of a rendezvous in which the receiver copies.
const RENDEZVOUS_NS: f64 = 550.0;
/// Matching an eager message, and for one with a payload the cache lines that change cores.
const INLINE_NS: f64 = 100.0;
const COPIED_NS: f64 = 400.0;
/// A staging slot, and the task of each leg.
const STAGED_NS: f64 = 1_000.0;
/// What staging of device memory keeps of its rate while its legs are too short to overlap.
const WITHOUT_OVERLAP: f64 = 0.6;
/// What each copy thread adds to one core's rate, and the most that they all reach.
const GAIN_PER_THREAD: f64 = 0.4;
const MOST_GAIN: f64 = 2.7;
const GAIN_OF_SOCKETS: f64 = 2.1;
/// A price is that of a copy from main memory. A short one finds its bytes in a cache.
const GAIN_IN_L1: f64 = 4.5;
const GAIN_IN_L2: f64 = 1.35;
const LEAST_PAST_L1: usize = 24 << 10;
/// Threads that copy through the kernel gain only on different page tables.
const LEAST_THREADED_UNMAPPED: usize = 4 << 20;

/// The expected time of an operation of `from` bytes or more, up to the next segment.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Segment {
    /// The least size in bytes.
    pub from: usize,
    /// The part of the time that does not depend on the size.
    pub latency_ns: f64,
    /// The rate at which the time grows.
    pub gb_s: f64,
}

/// The segments of the sizes `from..=to`, in their order.
pub(crate) fn predict(
    (job, table, plan): (Job, &Table, &Plan),
    topology: &Topology,
    copy_threads: usize,
    (from, to): (usize, usize),
) -> Vec<Segment> {
    let latency_ns = latency_ns((job, table, plan), topology);
    let mut segments = Vec::<Segment>::new();
    for (start, gain) in gains((job, table, plan), topology, copy_threads) {
        let segment = Segment { from: start.max(from), latency_ns, gb_s: plan.cost.gb_s * gain };
        segments.pop_if(|last| last.from == segment.from);
        if start <= to && segments.last().is_none_or(|last| last.gb_s != segment.gb_s) {
            segments.push(segment);
        }
    }
    segments
}

/// The sizes at which the rate changes, and the new rate in times that of the plan's price.
fn gains(
    (job, table, plan): (Job, &Table, &Plan),
    topology: &Topology,
    copy_threads: usize,
) -> Vec<(usize, f64)> {
    let threads = (1.0 + GAIN_PER_THREAD * copy_threads as f64).min(MOST_GAIN);
    let caps = &topology.transports[usize::from(plan.route.transport)].caps;
    // In a rendezvous the receiver carries out the plan, and the bytes come from another core.
    let is_send = job.purpose == Purpose::Send;
    let staged = if is_send { job.remote } else { job.local };
    let is_cpus_copy = matches!(plan.route.way, Way::Direct | Way::PeerDirect)
        && job.local.is_host()
        && job.remote.is_host()
        && caps.nics.is_empty();
    let long = CopyPool::LEAST_BYTES;
    match plan.route.staged {
        true if !staged.is_host() => vec![(0, WITHOUT_OVERLAP), (FRAGMENT + 1, 1.0)],
        true => {
            // Threads speed up only the CPU's leg.
            let other_leg = table.find(Route { staged: false, ..plan.route });
            let most = other_leg.map_or(1.0, |at| table.plans()[at].cost.gb_s / plan.cost.gb_s);
            vec![(0, 1.0), (long, threads.min(most * PIPELINE_EFFICIENCY).max(1.0))]
        }
        false if is_cpus_copy && caps.map.has(Host) => {
            let shortest = if is_send { GAIN_IN_L2 } else { GAIN_IN_L1 };
            vec![(0, shortest), (LEAST_PAST_L1, GAIN_IN_L2), (long, threads)]
        }
        false if is_cpus_copy => {
            vec![(0, GAIN_IN_L2), (long, 1.0), (LEAST_THREADED_UNMAPPED, threads)]
        }
        // Its threads each read or write a socket of their own.
        false if plan.route.way == Way::Message && topology.messages.has_lanes => {
            vec![(0, 1.0), (long, threads.min(GAIN_OF_SOCKETS))]
        }
        false => vec![(0, 1.0)],
    }
}

fn latency_ns((job, table, plan): (Job, &Table, &Plan), topology: &Topology) -> f64 {
    let Plan { route, cost, .. } = *plan;
    let is_send = job.purpose == Purpose::Send;
    let to_device = topology.peer_copiers.get(job.remote).ok().filter(|_| !job.remote.is_host());
    let to_device = to_device.map_or(0.0, |it| it.to_device.latency_ns + SERVED_NS);
    let added = match route.way {
        Way::Inline => INLINE_NS + to_device,
        Way::Copied => COPIED_NS + to_device,
        // Two processes that share a GPU let one of them make the copies of both.
        Way::Direct if is_send && !job.local.is_host() && !job.cross_device => SERVED_NS,
        Way::Direct | Way::Mapped if is_send => RENDEZVOUS_NS,
        Way::Direct | Way::Mapped => 0.0,
        // The price of these has no guess at the peer's attention.
        _ if is_send || table.is_repriced && route == Mover::Peer.route(route.transport) => {
            SERVED_NS
        }
        _ => SERVED_NS - attention_ns(job.purpose),
    };
    cost.time_ns(0, 1) + added + if route.staged { STAGED_NS } else { 0.0 }
}
