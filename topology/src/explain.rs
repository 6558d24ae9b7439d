//! What selection does on a machine, and what had to be assumed to say so.

use serde::Serialize;

use crate::{Distance, Gpu, Machine, Path, PciAddress, Place, Rates};

/// What Ferrolane does on a [`Machine`]. Rates are those of payload in large transfers, in GB/s.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// Each GPU, in the order of [`Machine::gpus`].
    pub gpus: Vec<GpuExplanation>,
    /// Each ordered pair of two GPUs.
    pub pairs: Vec<PairExplanation>,
    /// What was assumed because the description is silent, as sentences.
    pub assumptions: Vec<String>,
}

/// One GPU's paths to the host and to the network.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct GpuExplanation {
    /// Its address.
    pub pci: PciAddress,
    /// The product's name.
    pub name: String,
    /// Where its staging memory and copy threads are kept.
    pub numa_node: Option<u32>,
    /// Its path to the host's memory.
    pub host_path: Path,
    /// The rate of that path.
    pub host_gb_s: f64,
    /// The adapters that it uses.
    pub adapters: Vec<PciAddress>,
    /// How far they are from it. At [`Distance::Sockets`], its bytes are staged through the host.
    pub adapter_distance: Option<Distance>,
    /// The rate of one transfer through the fastest of them.
    pub adapter_gb_s: Option<f64>,
}

/// The path of a large transfer between two GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PairExplanation {
    /// The GPU that makes the copy.
    pub from: PciAddress,
    /// The other one.
    pub to: PciAddress,
    /// What the bytes cross.
    pub path: Path,
    /// Their rate.
    pub gb_s: f64,
}

impl Explanation {
    /// The path between two of its GPUs.
    pub fn pair(&self, from: PciAddress, to: PciAddress) -> Option<&PairExplanation> {
        self.pairs.iter().find(|pair| (pair.from, pair.to) == (from, to))
    }
}

impl Machine {
    /// The path and the rate between each two GPUs, and each GPU's adapters, with `ofi` loaded.
    pub fn explain(&self) -> Explanation {
        let adapters = self.adapters_of_gpus();
        let gpus = self.gpus.iter().zip(&adapters).enumerate().map(|(at, (gpu, own))| {
            let places = own.iter().map(|&at| &self.adapters[at].place);
            let adapter_distance = places.clone().next().map(|place| gpu.place.distance(place));
            let (host_path, host_gb_s) = gpu.host_path();
            GpuExplanation {
                pci: gpu.place.pci,
                name: gpu.name.clone(),
                numa_node: gpu.place.numa_node,
                host_path,
                host_gb_s,
                adapters: places.map(|place| place.pci).collect(),
                adapter_distance,
                adapter_gb_s: match adapter_distance {
                    Some(Distance::Sockets) => self.staged_network_gb_s(gpu, own),
                    _ => self.network_gb_s(at, own),
                },
            }
        });
        let count = self.gpus.len();
        let pairs = (0..count).flat_map(|from| (0..count).map(move |to| (from, to)));
        let pairs = Vec::from_iter(pairs.filter(|(from, to)| from != to).map(|(from, to)| {
            let Rates { path, direct_gb_s, network_gb_s } = self.rates_with(&adapters, from, to);
            let (path, gb_s) = match network_gb_s {
                Some(gb_s) if gb_s > direct_gb_s => (Path::Network, gb_s),
                _ => (path, direct_gb_s),
            };
            let [from, to] = [from, to].map(|at| self.gpus[at].place.pci);
            PairExplanation { from, to, path, gb_s }
        }));
        Explanation { gpus: gpus.collect(), assumptions: self.assumptions(&pairs), pairs }
    }

    fn assumptions(&self, pairs: &[PairExplanation]) -> Vec<String> {
        let of_gpus = self.gpus.iter().flat_map(|gpu| {
            let (nvlink, node) = (self.of_nvlink(gpu), self.of_node(&gpu.place));
            let all = [nvlink, of_c2c(gpu), of_pcie(gpu), of_bridges(gpu), node];
            all.into_iter().flatten().map(|what| (what, "GPU", gpu.place.pci))
        });
        let of_adapters = self.adapters.iter().flat_map(|adapter| {
            let rate = adapter.network_gb_s.is_none().then(|| match adapter.place.working_gb_s() {
                Some(_) => "the network's rate is not stated; it is taken to fill the PCIe link",
                None => "no rate is stated; it is taken to be 100 Gb/s",
            });
            let all = [rate.map(String::from), self.of_node(&adapter.place)];
            all.into_iter().flatten().map(|what| (what, "adapter", adapter.place.pci))
        });

        let mut groups: Vec<(String, &str, Vec<String>)> = Vec::new();
        for (what, kind, pci) in of_gpus.chain(of_adapters) {
            match groups.iter_mut().find(|group| group.0 == what && group.1 == kind) {
                Some(group) => group.2.push(pci.to_string()),
                None => groups.push((what, kind, vec![pci.to_string()])),
            }
        }
        let mut sentences = Vec::from_iter(groups.into_iter().map(|(what, kind, devices)| {
            let all = if kind == "GPU" { self.gpus.len() } else { self.adapters.len() };
            match devices.len() == all {
                true => format!("Each {kind}: {what}."),
                false => format!("The {kind} at {}: {what}.", devices.join(", ")),
            }
        }));
        if pairs.iter().any(|pair| pair.path == Path::Pcie) {
            sentences.push(
                "Peer access over PCIe is taken to work. Only the driver can tell; where it \
                 refuses, transfers are staged or take an adapter."
                    .into(),
            );
        }
        sentences
    }

    fn of_nvlink(&self, gpu: &Gpu) -> Option<String> {
        let is_open = gpu.nvlinks.is_none() && self.gpus.len() > 1;
        is_open.then(|| match self.assumed_nvlink(gpu) {
            Some((path, gb_s)) => format!(
                "NVLink is not stated; its model is taken to have {gb_s:.0} GB/s to each other \
                 GPU, {}",
                if path == Path::NvSwitch { "through an NVSwitch" } else { "with no switch" }
            ),
            None => "NVLink is not stated; it is taken to have none".into(),
        })
    }

    fn of_node(&self, place: &Place) -> Option<String> {
        (place.numa_node.is_none() && self.numa_nodes.len() > 1)
            .then(|| "the NUMA node is not stated; it is taken to be near every node".into())
    }
}

fn of_c2c(gpu: &Gpu) -> Option<String> {
    let gb_s = gpu.assumed_c2c_gb_s()?;
    Some(format!("C2C is not stated; its model is taken to have {gb_s} GB/s"))
}

fn of_bridges(gpu: &Gpu) -> Option<String> {
    let gb_s = gpu.place.narrowest_bridge(0);
    (gb_s < gpu.pcie_gb_s() * 0.99).then(|| {
        format!(
            "a bridge above it states only {gb_s:.1} GB/s; that is believed, although a virtual \
             machine's bridges often state less than they carry"
        )
    })
}

fn of_pcie(gpu: &Gpu) -> Option<String> {
    let cause = if gpu.place.gb_s.is_some() { "that of an idle link" } else { "not stated" };
    let gb_s = gpu.place.working_gb_s().is_none().then(|| gpu.pcie_gb_s())?;
    Some(format!("the PCIe rate is {cause}; it is taken to be {gb_s:.1} GB/s"))
}
