//! The path between two GPUs, and the rate of payload on it.

use std::fmt;

use serde::Serialize;

use crate::{
    Adapter, Distance, Gpu, LinkEnd, Machine, Place,
    models::{self, Model},
    pci::{IDLE_LANE_GB_S, lane_gb_s},
    share_out,
};

/// What is left of a link's rate for payload. An H100 copies 50 GB/s over 16 lanes of PCIe 5.
const PAYLOAD_SHARE: f64 = 50.0 / (32.0 * 16.0 / 8.0 * 128.0 / 130.0);
/// What a copy between two GPUs keeps of PCIe's rate when it crosses to another NUMA node.
const SHARE_ACROSS_NODES: f64 = 0.5;
/// What is left of a network's rate for payload.
const GOODPUT: f64 = 0.9;
/// What staging keeps of its slowest stage's rate.
const SHARE_OF_A_PIPELINE: f64 = 0.9;
/// An adapter of which nothing is stated is taken to have 100 Gb/s.
const USUAL_NETWORK_GB_S: f64 = 12.5;
/// Boards with up to this many GPUs join each pair directly, and have no switch.
const MOST_IN_A_MESH: usize = 4;

/// What a copy crosses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Path {
    /// NVLinks from one end to the other.
    NvLink,
    /// NVLinks and an NVSwitch.
    NvSwitch,
    /// PCIe.
    Pcie,
    /// An adapter beside each GPU, and the network.
    Network,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NvLink => "nvlink",
            Self::NvSwitch => "nvswitch",
            Self::Pcie => "pcie",
            Self::Network => "network",
        })
    }
}

/// The rates of payload between two GPUs of one host.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rates {
    /// What a copy from one GPU's memory straight into the other's crosses.
    pub path: Path,
    /// The rate of that copy.
    pub direct_gb_s: f64,
    /// The rate through the adapters of each GPU. `None` on a machine with no adapter.
    pub network_gb_s: Option<f64>,
}

impl Machine {
    /// The rates from one of its GPUs to another, by their numbers in [`Self::gpus`].
    #[doc(hidden)]
    pub fn rates(&self, from: usize, to: usize) -> Rates {
        self.rates_with(&self.adapters_of_gpus(), from, to)
    }

    pub(crate) fn rates_with(&self, adapters: &[Vec<usize>], from: usize, to: usize) -> Rates {
        let (a, b) = (&self.gpus[from], &self.gpus[to]);
        let (path, raw) = self.nvlink(a, b).unwrap_or_else(|| {
            let is_across = a.place.distance(&b.place) == Distance::Sockets;
            let raw = pcie(a, &b.place, b.pcie_gb_s());
            (Path::Pcie, if is_across { raw * SHARE_ACROSS_NODES } else { raw })
        });
        let [ours, theirs] = [from, to].map(|gpu| self.network_gb_s(gpu, &adapters[gpu]));
        let network_gb_s = ours.zip(theirs).map(|(ours, theirs)| ours.min(theirs));
        Rates { path, direct_gb_s: raw * PAYLOAD_SHARE, network_gb_s }
    }

    /// For each GPU, the numbers of its adapters.
    pub(crate) fn adapters_of_gpus(&self) -> Vec<Vec<usize>> {
        let gpus = Vec::from_iter(self.gpus.iter().map(|gpu| &gpu.place));
        share_out(&gpus, &Vec::from_iter(self.adapters.iter().map(|it| (&it.place, it.gb_s()))))
    }

    /// The rate of one transfer between a GPU and the network. Its adapters share the GPU's link.
    pub(crate) fn network_gb_s(&self, gpu: usize, adapters: &[usize]) -> Option<f64> {
        let gpu = &self.gpus[gpu];
        let rates = adapters.iter().map(|&at| {
            let adapter = &self.adapters[at];
            let through_pcie = pcie(gpu, &adapter.place, f64::INFINITY) * PAYLOAD_SHARE;
            let share = gpu.place.distance(&adapter.place).adapter_share();
            (adapter.gb_s().min(through_pcie) * share, through_pcie * share)
        });
        let (sum, most) = rates.reduce(|a, b| (a.0 + b.0, a.1.max(b.1)))?;
        Some(sum.min(most))
    }

    /// The same rate for bytes that are staged through the host's memory.
    pub(crate) fn staged_network_gb_s(&self, gpu: &Gpu, adapters: &[usize]) -> Option<f64> {
        let sum = adapters.iter().map(|&at| self.adapters[at].gb_s()).reduce(|a, b| a + b)?;
        Some(sum.min(gpu.host_path().1) * SHARE_OF_A_PIPELINE)
    }

    fn nvlink(&self, a: &Gpu, b: &Gpu) -> Option<(Path, f64)> {
        match (&a.nvlinks, &b.nvlinks) {
            (None, None) => {
                return self.assumed_nvlink(a).filter(|_| self.assumed_nvlink(b).is_some());
            }
            (None, Some(_)) => return self.nvlink(b, a),
            // Device 0 stands for a model that nobody has told.
            (Some(_), None) if b.device_id != a.device_id && b.device_id != 0 => {
                self.assumed_nvlink(b)?;
            }
            _ => {}
        }
        // A running program asks NVML only about its own GPU.
        let theirs = if b.nvlinks.is_some() { b } else { a };
        let switched = a.nvlink_gb_s(LinkEnd::Switch).min(theirs.nvlink_gb_s(LinkEnd::Switch));
        let direct = a.nvlink_gb_s(LinkEnd::Gpu(b.place.pci));
        let best =
            if switched > direct { (Path::NvSwitch, switched) } else { (Path::NvLink, direct) };
        (best.1 > 0.0).then_some(best)
    }

    /// How the model's usual board joins it to each other GPU.
    pub(crate) fn assumed_nvlink(&self, gpu: &Gpu) -> Option<(Path, f64)> {
        let Model { nvlink_gb_s: all, is_switched, .. } = models::find(gpu.device_id)?;
        Some(match self.gpus.len() {
            count @ 2..=MOST_IN_A_MESH if !is_switched => (Path::NvLink, all / (count - 1) as f64),
            _ => (Path::NvSwitch, all),
        })
    }
}

/// The raw rate of the narrowest link between a GPU and a device whose own link has `gb_s`.
fn pcie(gpu: &Gpu, other: &Place, gb_s: f64) -> f64 {
    let shared = gpu.place.shared_bridges(other);
    let bridges = gpu.place.narrowest_bridge(shared).min(other.narrowest_bridge(shared));
    gpu.pcie_gb_s().min(gb_s).min(bridges)
}

impl Gpu {
    /// The raw rate of its PCIe link when it is at work. An idle link keeps its lanes.
    pub(crate) fn pcie_gb_s(&self) -> f64 {
        self.place.working_gb_s().unwrap_or_else(|| {
            let lanes = self.place.gb_s.map_or(16.0, |idle| idle / IDLE_LANE_GB_S);
            lanes * lane_gb_s(models::pcie_gt_s(self.device_id))
        })
    }

    /// The path to the host's memory, and its rate.
    #[doc(hidden)]
    pub fn host_path(&self) -> (Path, f64) {
        let c2c = self.assumed_c2c_gb_s().unwrap_or(self.nvlink_gb_s(LinkEnd::Cpu));
        let pcie = self.pcie_gb_s().min(self.place.narrowest_bridge(0));
        let (path, raw) = if c2c > 0.0 { (Path::NvLink, c2c) } else { (Path::Pcie, pcie) };
        (path, raw * PAYLOAD_SHARE)
    }

    /// Its model's C2C, if no link to the CPU is stated. hwloc lists NVLinks and no C2C.
    pub(crate) fn assumed_c2c_gb_s(&self) -> Option<f64> {
        let gb_s = models::find(self.device_id)?.c2c_gb_s;
        (gb_s > 0.0 && self.nvlink_gb_s(LinkEnd::Cpu) == 0.0).then_some(gb_s)
    }

    /// The rate to a GPU that its NVSwitch reaches, which may be on another host.
    #[doc(hidden)]
    pub fn switched_gb_s(&self) -> Option<f64> {
        let raw = match self.nvlinks {
            Some(_) => self.nvlink_gb_s(LinkEnd::Switch),
            None => models::find(self.device_id)?.nvlink_gb_s,
        };
        (raw > 0.0).then_some(raw * PAYLOAD_SHARE)
    }
}

impl Adapter {
    /// The rate of payload that its own two links allow.
    fn gb_s(&self) -> f64 {
        let pcie = self.place.working_gb_s().map(|raw| raw * PAYLOAD_SHARE);
        let network = self.network_gb_s.map(|raw| raw * GOODPUT);
        pcie.into_iter().chain(network).reduce(f64::min).unwrap_or(USUAL_NETWORK_GB_S * GOODPUT)
    }
}
