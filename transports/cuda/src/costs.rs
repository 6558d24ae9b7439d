//! Default costs, as measured on an H100 80GB with PCIe 5.

use ferrolane_uct::{Caps, Cost, Link, MemoryType, Operation};

use crate::settings::CopyMode;

const LATENCY_NS: f64 = 9_000.0;
const WITHIN_GPU_GB_S: f64 = 1_450.0;
pub(crate) const PCIE_GB_S: f64 = 50.0;

/// Adds put and get. Two GPUs are taken to share PCIe 5, until `machine` has their own rates.
pub(crate) fn add_copies(caps: &mut Caps, mode: CopyMode, local: MemoryType, remote: MemoryType) {
    let piece_ns = match mode {
        CopyMode::Kernel { .. } => 1.0,
        CopyMode::Calls => 4_500.0,
    };
    caps.views = mode != CopyMode::Calls;
    let over_pcie = Cost::new(LATENCY_NS, piece_ns, PCIE_GB_S);
    let cost =
        if local.is_host() { over_pcie } else { Cost { gb_s: WITHIN_GPU_GB_S, ..over_pcie } };
    for operation in [Operation::Put, Operation::Get] {
        let mut link = Link::new(operation, local, remote, cost);
        link.cross_device_cost = over_pcie;
        caps.links.push(link);
    }
}

pub(crate) fn add_atomics(caps: &mut Caps, remote: MemoryType) {
    let cost = Cost::new(LATENCY_NS, 0.0, PCIE_GB_S);
    caps.links.push(Link::new(Operation::Atomic, MemoryType::Host, remote, cost));
}
