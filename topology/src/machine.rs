//! The description of a machine.

use std::path::Path;

use serde::Serialize;

use crate::{Error, PciAddress, Place, live, lstopo, models};

/// One host. Rates are in GB/s, in one direction, before any protocol takes its share.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Machine {
    /// Its NUMA nodes that have CPUs.
    pub numa_nodes: Vec<NumaNode>,
    /// Its NVIDIA GPUs, by address.
    pub gpus: Vec<Gpu>,
    /// Its network adapters that can do RDMA, by address.
    pub adapters: Vec<Adapter>,
}

/// A NUMA node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NumaNode {
    /// The operating system's number for it.
    pub id: u32,
    /// The numbers of its CPUs.
    pub cpus: Vec<usize>,
}

/// A GPU.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Gpu {
    /// Where it is.
    pub place: Place,
    /// Its PCI device id, which tells the model.
    pub device_id: u16,
    /// The product's name.
    pub name: String,
    /// Its name in every process, if that is stated.
    pub uuid: Option<[u8; 16]>,
    /// `None` if nothing is stated, and empty if it is known to have none.
    pub nvlinks: Option<Vec<NvLink>>,
}

/// One or more links of a GPU that lead to the same end.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct NvLink {
    /// Where they lead.
    pub to: LinkEnd,
    /// Their rate together.
    pub gb_s: f64,
}

/// The far end of an [`NvLink`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LinkEnd {
    /// Another GPU.
    Gpu(PciAddress),
    /// An NVSwitch. All of a machine's switches count as one.
    Switch,
    /// The CPU, as with NVLink-C2C.
    Cpu,
}

/// A network adapter that can do RDMA.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Adapter {
    /// Where it is.
    pub place: Place,
    /// Its RDMA device, such as `mlx5_0`, if that is stated.
    pub name: Option<String>,
    /// The rate of its network, if that is stated.
    pub network_gb_s: Option<f64>,
}

impl Machine {
    /// Reads the XML that `lstopo` writes, in version 2 or 3. It opens no other file or address.
    pub fn from_lstopo(xml: &str) -> Result<Self, Error> {
        lstopo::read(xml)
    }

    /// Reads a file that `lstopo` has written.
    pub fn from_lstopo_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        lstopo::read_file(path.as_ref())
    }

    /// This machine, from sysfs and from NVML if that is installed. Like `nvidia-smi`, it asks
    /// about every GPU, and creates a CUDA context on none.
    pub fn live() -> Self {
        let mut machine = live::without_nvlinks();
        if machine.gpus.is_empty() {
            machine.gpus = live::gpus_of_nvml();
        }
        (0..machine.gpus.len()).for_each(|gpu| live::read_nvlinks(&mut machine, gpu));
        machine
    }
}

impl Gpu {
    /// A GPU whose UUID and links are not stated.
    pub fn new(place: Place, device_id: u16) -> Self {
        let name = models::find(device_id)
            .map_or_else(|| format!("NVIDIA 10de:{device_id:04x}"), |model| model.name.into());
        Self { place, device_id, name, uuid: None, nvlinks: None }
    }

    /// The rate of its stated links to this end.
    pub fn nvlink_gb_s(&self, to: LinkEnd) -> f64 {
        let links = self.nvlinks.iter().flatten().filter(|link| link.to == to);
        links.fold(0.0, |sum, link| sum + link.gb_s)
    }

    pub(crate) fn add_nvlink(&mut self, to: LinkEnd, gb_s: f64) {
        let links = self.nvlinks.get_or_insert_default();
        match links.iter_mut().find(|link| link.to == to) {
            Some(link) => link.gb_s += gb_s,
            None => links.push(NvLink { to, gb_s }),
        }
    }
}

impl Adapter {
    /// An adapter whose name and network are not stated.
    pub fn new(place: Place) -> Self {
        Self { place, name: None, network_gb_s: None }
    }
}

/// Reads a UUID as NVIDIA's tools write it, `GPU-` and 32 hexadecimal digits with dashes.
pub(crate) fn parse_uuid(text: &str) -> Option<[u8; 16]> {
    let digits = text.trim().strip_prefix("GPU-")?.replace('-', "");
    u128::from_str_radix(&digits, 16).ok().map(u128::to_be_bytes)
}
