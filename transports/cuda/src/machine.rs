//! Where a GPU is in its machine, and its rates to the other GPUs.

use std::{num::NonZeroU32, sync::OnceLock};

use ferrolane_cuda::{self as cuda, Driver};
use ferrolane_topology::{Gpu, Machine, Path, PciAddress, Place, live};
use ferrolane_uct::{DeviceRates, Uuid};

use crate::costs::PCIE_GB_S;

/// For an NVLink that only the driver tells of. It is above what any adapter gets through PCIe.
const UNKNOWN_NVLINK_GB_S: f64 = 100.0;

/// The driver is asked at once, since an engine may not call it later. The other devices' files and
/// NVML are read only when something is wanted of them, so a program with one GPU never loads NVML.
#[derive(Default)]
pub(crate) struct Surroundings {
    pci: Option<PciAddress>,
    host_gb_s: Option<f64>,
    visible: Vec<Visible>,
    numa_node: OnceLock<Option<u32>>,
    rates: OnceLock<RateTable>,
}

struct Visible {
    uuid: [u8; 16],
    pci: PciAddress,
    /// Of CUDA's links only NVLink has native atomics.
    is_on_nvlink: bool,
    has_peer_access: bool,
}

#[derive(Default)]
struct RateTable {
    of_this_host: Vec<(Uuid, Option<DeviceRates>)>,
    /// To a GPU that is not in the description, as one of another host or container is not.
    of_others: Option<DeviceRates>,
}

impl Surroundings {
    pub(crate) fn of(own: cuda::Device) -> Self {
        let pci = |device: cuda::Device| PciAddress::parse(&device.pci_address().ok()?);
        let devices = Driver::init().and_then(Driver::devices).unwrap_or_default();
        let visible = devices.into_iter().filter_map(|device| {
            let is_on_nvlink = device != own && own.has_atomics_to(device).unwrap_or(false);
            let has_peer_access = device == own || own.has_access_to(device).unwrap_or(true);
            let (uuid, pci) = (device.uuid().ok()?, pci(device)?);
            Some(Visible { uuid, pci, is_on_nvlink, has_peer_access })
        });
        let host_gb_s = pci(own).and_then(live::gpu_at).map(|mut gpu| {
            // A virtual machine's bridges often state less than they carry.
            gpu.place.bridges.clear();
            gpu.host_path().1
        });
        Self { pci: pci(own), host_gb_s, visible: visible.collect(), ..Self::default() }
    }

    /// The rate of its link to the host, in percent of the one that the default costs assume.
    pub(crate) fn host_link_percent(&self) -> Option<u16> {
        Some((self.host_gb_s? / PCIE_GB_S * 100.0).round().max(1.0) as u16)
    }

    pub(crate) fn is_surveyed(&self) -> bool {
        self.rates.get().is_some()
    }

    pub(crate) fn numa_node(&self) -> Option<u32> {
        *self.numa_node.get_or_init(|| live::place_of(self.pci?)?.numa_node)
    }

    pub(crate) fn rates_to(&self, other: Uuid) -> Option<DeviceRates> {
        let table = self.rates.get_or_init(|| self.survey().unwrap_or_default());
        let found = table.of_this_host.iter().find(|(uuid, _)| *uuid == other);
        found.map_or(table.of_others, |(_, rates)| *rates)
    }

    fn survey(&self) -> Option<RateTable> {
        let mut machine = live::without_nvlinks();
        let find = |machine: &Machine, pci| machine.gpus.iter().position(|it| it.place.pci == pci);
        // A sandbox may show the driver's GPUs and no sysfs.
        for &Visible { uuid, pci, .. } in &self.visible {
            let gpu = match find(&machine, pci) {
                Some(at) => &mut machine.gpus[at],
                None => machine.gpus.push_mut(Gpu::new(Place::new(pci), 0)),
            };
            gpu.uuid = Some(uuid);
        }
        let own = find(&machine, self.pci?)?;
        live::read_nvlinks(&mut machine, own);

        let others = machine.gpus.iter().enumerate().filter(|(at, _)| *at != own);
        let of_this_host = others.filter_map(|(at, gpu)| {
            let rates = machine.rates(own, at);
            let visible = self.visible.iter().find(|it| it.pci == gpu.place.pci);
            let direct_gb_s = match (visible, rates.path) {
                // The driver's own copy then goes to the host, and from there to the other GPU.
                (Some(it), _) if !it.has_peer_access => self.host_gb_s.unwrap_or(PCIE_GB_S) / 2.0,
                (Some(it), Path::Pcie) if it.is_on_nvlink => UNKNOWN_NVLINK_GB_S,
                _ => rates.direct_gb_s,
            };
            Some((Uuid(gpu.uuid?), rates_of(direct_gb_s, rates.network_gb_s)))
        });
        let of_others = machine.gpus[own].switched_gb_s().and_then(|gb_s| rates_of(gb_s, None));
        Some(RateTable { of_this_host: of_this_host.collect(), of_others })
    }
}

fn rates_of(direct_gb_s: f64, network_gb_s: Option<f64>) -> Option<DeviceRates> {
    let mb_s = |gb_s: f64| NonZeroU32::new((gb_s * 1000.0).round() as u32);
    Some(DeviceRates { direct_mb_s: mb_s(direct_gb_s)?, network_mb_s: network_gb_s.and_then(mb_s) })
}
