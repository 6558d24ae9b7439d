//! Reads this machine from the kernel's files. What cannot be read is left unstated.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

pub use crate::pci::lane_gb_s;
use crate::{
    Adapter, Bridge, Gpu, Machine, NumaNode, PciAddress, Place, machine::parse_uuid, models::Ids,
    nvml,
};

/// Names a folder that stands for `/`, so that a test can present another machine.
pub const ROOT_VARIABLE: &str = "FERROLANE_TEST_ROOT";

fn rooted(path: &str) -> PathBuf {
    env::var_os(ROOT_VARIABLE).map_or_else(|| "/".into(), PathBuf::from).join(path)
}

fn read(folder: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(folder.join(name)).ok()?.trim().to_owned())
}

/// The names in a folder, sorted.
fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.filter_map(|it| it.file_name().into_string().ok()));
    names.sort();
    names
}

/// The number at the start of a file such as `32.0 GT/s PCIe`.
fn figure(folder: &Path, name: &str) -> Option<f64> {
    read(folder, name)?.split(' ').next()?.parse().ok().filter(|&figure| figure > 0.0)
}

/// This machine as the kernel's files describe it. This loads no library and opens no GPU.
pub fn without_nvlinks() -> Machine {
    let mut machine = Machine { numa_nodes: numa_nodes(), ..Machine::default() };
    let devices = rooted("sys/bus/pci/devices");
    for name in names(&devices) {
        add_device(&mut machine, &devices.join(name));
    }
    machine
}

fn add_device(machine: &mut Machine, folder: &Path) -> Option<()> {
    let hex = |name| u32::from_str_radix(read(folder, name)?.strip_prefix("0x")?, 16).ok();
    // Displays, networks and serial buses. Most devices are none of those.
    let class = hex("class").filter(|class| [0x02, 0x03, 0x0c].contains(&(class >> 16)))? >> 8;
    let ids =
        Ids { class: class as u16, vendor: hex("vendor")? as u16, device: hex("device")? as u16 };
    if ids.is_gpu() {
        let mut gpu = Gpu::new(place_at(folder)?, ids.device);
        let about = rooted("proc/driver/nvidia/gpus").join(gpu.place.pci.to_string());
        let about = read(&about, "information").unwrap_or_default();
        let field = |name| about.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
        gpu.name = field("Model:").map_or(gpu.name, String::from);
        gpu.uuid = field("GPU UUID:").and_then(parse_uuid);
        machine.gpus.push(gpu);
        return Some(());
    }
    let name = names(&folder.join("infiniband")).into_iter().next();
    if name.is_some() || ids.is_adapter() {
        let gbit_s = |name| figure(&folder.join("infiniband").join(name), "ports/1/rate");
        let network_gb_s = name.as_ref().and_then(gbit_s).map(|rate| rate / 8.0);
        machine.adapters.push(Adapter { place: place_at(folder)?, name, network_gb_s });
    }
    Some(())
}

/// The real NVML knows nothing of a machine that a test presents.
fn nvml_library() -> PathBuf {
    let folder = env::var_os(ROOT_VARIABLE).map(|_| rooted("lib")).unwrap_or_default();
    folder.join("libnvidia-ml.so.1")
}

/// The GPUs as NVML lists them, for a sandbox that has no sysfs.
pub(crate) fn gpus_of_nvml() -> Vec<Gpu> {
    let mut gpus = nvml::gpus(&nvml_library()).unwrap_or_default();
    gpus.sort();
    gpus.into_iter().map(|(pci, device_id)| Gpu::new(Place::new(pci), device_id)).collect()
}

/// The GPU with this address, without its NVLinks.
pub fn gpu_at(pci: PciAddress) -> Option<Gpu> {
    let mut machine = Machine::default();
    add_device(&mut machine, &rooted("sys/bus/pci/devices").join(pci.to_string()));
    machine.gpus.pop()
}

/// Asks NVML about one GPU, by its number in [`Machine::gpus`], and about no other.
pub fn read_nvlinks(machine: &mut Machine, gpu: usize) {
    let gpus = Vec::from_iter(machine.gpus.iter().map(|gpu| gpu.place.pci));
    let gpu = &mut machine.gpus[gpu];
    if let Some(links) = nvml::links(&nvml_library(), gpu.place.pci, &gpus) {
        gpu.nvlinks = Some(Vec::new());
        links.into_iter().for_each(|link| gpu.add_nvlink(link.to, link.gb_s));
    }
}

/// The place of the device with this address.
pub fn place_of(pci: PciAddress) -> Option<Place> {
    place_at(&rooted("sys/bus/pci/devices").join(pci.to_string()))
}

/// The place of an RDMA device or a network interface.
pub fn place_of_adapter(name: &str) -> Option<Place> {
    let classes = ["sys/class/infiniband", "sys/class/net"];
    classes.into_iter().find_map(|class| place_at(&rooted(class).join(name).join("device")))
}

/// The names of the RDMA devices that are hardware and have a link up.
pub fn active_adapters() -> Vec<String> {
    let class = rooted("sys/class/infiniband");
    let is_active = |name: &String| {
        let (device, ports) = (class.join(name), class.join(name).join("ports"));
        let is_up = |port| read(&ports.join(port), "state").is_some_and(|it| it == "4: ACTIVE");
        // Soft-RoCE and Soft-iWARP name the network interface that they run on.
        !device.join("parent").exists() && names(&ports).into_iter().any(is_up)
    };
    names(&class).into_iter().filter(is_active).chain(names(&rooted("sys/class/cxi"))).collect()
}

/// A device's real folder lies inside those of its bridges, and they in one like `pci0000:3a`.
fn place_at(link: &Path) -> Option<Place> {
    let folder = link.canonicalize().ok()?;
    let mut chain = folder
        .ancestors()
        .filter_map(|folder| Some((folder, PciAddress::parse(folder.file_name()?.to_str()?)?)));
    let (own, pci) = chain.next()?;
    let mut bridges = Vec::from_iter(chain.map(|(it, pci)| Bridge { pci, gb_s: link_rate(it) }));
    bridges.reverse();
    let root = folder.iter().find_map(|name| {
        let (domain, bus) = name.to_str()?.strip_prefix("pci")?.split_once(':')?;
        Some((u32::from_str_radix(domain, 16).ok()?, u8::from_str_radix(bus, 16).ok()?))
    });
    // The kernel writes -1 for a node that it does not know.
    let numa_node = read(own, "numa_node").and_then(|node| node.parse().ok());
    Some(Place { pci, gb_s: link_rate(own), root, bridges, numa_node })
}

/// The current speed would not do: an idle GPU lowers it. A link that is not stated has 255 lanes.
fn link_rate(folder: &Path) -> Option<f64> {
    let lanes = figure(folder, "max_link_width").filter(|&lanes| lanes <= 32.0)?;
    Some(lanes * lane_gb_s(figure(folder, "max_link_speed")?))
}

/// The NUMA nodes that have CPUs.
pub fn numa_nodes() -> Vec<NumaNode> {
    let folder = rooted("sys/devices/system/node");
    let mut nodes = Vec::from_iter(names(&folder).iter().filter_map(|name| {
        let id = name.strip_prefix("node")?.parse().ok()?;
        let mut cpus = Vec::new();
        for range in read(&folder.join(name), "cpulist")?.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
        }
        Some(NumaNode { id, cpus })
    }));
    nodes.sort_by_key(|node| node.id);
    nodes
}

/// Whether this process is given an IMEX channel, without which CUDA has no fabric handles.
pub fn has_imex_channel() -> bool {
    !names(&rooted("dev/nvidia-caps-imex-channels")).is_empty()
}
