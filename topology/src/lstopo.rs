//! Reads the XML that hwloc's `lstopo` writes, in versions 2 and 3.

mod document;

use std::{collections::HashMap, fs::File, io::Read, path::Path};

use document::Element;

use crate::{
    Adapter, Bridge, Gpu, LinkEnd, Machine, NumaNode, PciAddress, Place, machine::parse_uuid,
    models::Ids,
};

/// The file of a machine with a thousand CPUs has about 2 MiB.
const MAX_BYTES: u64 = 64 << 20;
const MAX_DEVICES: usize = 1024;

/// Why a description cannot be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file cannot be read.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// It ends before its last element does.
    #[error("it is cut off: it ends at line {line}, inside <{inside}>")]
    CutOff {
        /// Its last line.
        line: usize,
        /// The innermost element that is not closed.
        inside: String,
    },
    /// It is something else.
    #[error("it is no topology: {0}; `lstopo --whole-io FILE.xml` writes one")]
    NoTopology(String),
    /// It declares or uses an XML entity.
    #[error("line {line} has an XML entity, and entities are never expanded or fetched")]
    Entity {
        /// Where, counted from 1.
        line: usize,
    },
    /// It is a topology with a fault.
    #[error("line {line}: {message}")]
    Invalid {
        /// Where, counted from 1.
        line: usize,
        /// What is wrong.
        message: String,
    },
}

pub(crate) fn read_file(path: &Path) -> Result<Machine, Error> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Error::NoTopology(format!("it has more than {} MiB", MAX_BYTES >> 20)));
    }
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = bytes[..] {
        return Err(Error::NoTopology("it is in UTF-16, not UTF-8".into()));
    }
    // Names come from firmware, in any encoding.
    read(&String::from_utf8_lossy(&bytes))
}

pub(crate) fn read(xml: &str) -> Result<Machine, Error> {
    let top = document::parse(xml)?;
    let version = top.get("version").unwrap_or("1");
    let is_version_2 = match version.split('.').next() {
        Some("2") => true,
        Some("3") => false,
        _ => {
            let message = format!("its format has version {version}; only 2 and 3 are read");
            return Err(top.invalid(message));
        }
    };
    let root = top.children("object").next();
    let root = root.ok_or_else(|| Error::NoTopology("it describes no machine".into()))?;
    let mut walk = Walk { is_version_2, machine: Machine::default(), ends: HashMap::new() };
    walk.visit(root, &Above::default())?;
    for matrix in top.children("distances2").chain(top.children("distances2hetero")) {
        if matrix.get("name") == Some("NVLinkBandwidth") {
            walk.read_nvlinks(matrix)?;
        }
    }
    let mut machine = walk.machine;
    machine.numa_nodes.sort_by_key(|node| node.id);
    machine.gpus.sort_by_key(|gpu| gpu.place.pci);
    machine.adapters.sort_by_key(|adapter| adapter.place.pci);
    Ok(machine)
}

/// What an object inherits from those above it.
#[derive(Clone, Default)]
struct Above {
    numa_node: Option<u32>,
    root: Option<(u32, u8)>,
    bridges: Vec<Bridge>,
}

struct Walk<'a> {
    is_version_2: bool,
    machine: Machine,
    /// What each object is to an NVLink, by its `gp_index`.
    ends: HashMap<&'a str, LinkEnd>,
}

impl<'a> Walk<'a> {
    fn visit(&mut self, object: &'a Element, above: &Above) -> Result<(), Error> {
        let mut below = above.clone();
        match object.required("type", Some)? {
            "PCIDev" => return self.add_device(object, above),
            "Bridge" if object.get("pci_busid").is_some() => below.bridges.push(Bridge {
                pci: object.required("pci_busid", PciAddress::parse)?,
                gb_s: link_rate(object)?,
            }),
            "Bridge" => below.root = object.optional("bridge_pci", first_bus)?,
            "NUMANode" => {
                let id = object.required("os_index", |text| text.parse().ok())?;
                let cpus = object.optional("cpuset", bits)?.filter(|cpus| !cpus.is_empty());
                self.machine.numa_nodes.extend(cpus.map(|cpus| NumaNode { id, cpus }));
                self.name_end(object, LinkEnd::Cpu);
            }
            kind => {
                // hwloc hangs a device from the machine itself if it knows of no nearer place.
                let nodes = object.optional("nodeset", bits)?.unwrap_or_default();
                if let Some(&first) =
                    nodes.first().filter(|_| kind != "Machine" || nodes.len() == 1)
                {
                    below.numa_node = Some(first as u32);
                }
                if kind == "Package" {
                    self.name_end(object, LinkEnd::Cpu);
                }
            }
        }
        object.children("object").try_for_each(|child| self.visit(child, &below))
    }

    fn name_end(&mut self, object: &'a Element, end: LinkEnd) {
        self.ends.extend(object.get("gp_index").map(|index| (index, end)));
    }

    fn add_device(&mut self, object: &'a Element, above: &Above) -> Result<(), Error> {
        let pci = object.required("pci_busid", PciAddress::parse)?;
        let ids = object.required("pci_type", ids)?;
        let Above { numa_node, root, bridges } = above.clone();
        let place = Place { pci, gb_s: link_rate(object)?, root, bridges, numa_node };
        let rdma = object.children("object").find(|child| self.is_rdma(child));
        if !ids.is_gpu() && !ids.is_adapter() && rdma.is_none() {
            // Any other PCI device that an NVLink leads to is a switch.
            self.name_end(object, LinkEnd::Switch);
            return Ok(());
        }

        let Machine { gpus, adapters, .. } = &self.machine;
        let mut known = gpus.iter().map(|it| &it.place).chain(adapters.iter().map(|it| &it.place));
        if known.any(|place| place.pci == pci) {
            return Err(object.invalid(format!("a second device has the address {pci}")));
        } else if gpus.len() + adapters.len() == MAX_DEVICES {
            return Err(object.invalid(format!("it has over {MAX_DEVICES} GPUs and adapters")));
        }
        if !ids.is_gpu() {
            let name = rdma.and_then(|it| it.get("name")).map(printable);
            self.machine.adapters.push(Adapter { name, ..Adapter::new(place) });
            return Ok(());
        }
        let faces = || object.children("object").chain([object]);
        let info = |name| {
            let mut infos = faces().flat_map(|face| face.children("info"));
            infos.find(|info| info.get("name") == Some(name))?.get("value")
        };
        let mut gpu = Gpu::new(place, ids.device);
        gpu.name = info("GPUModel").or_else(|| info("PCIDevice")).map_or(gpu.name, printable);
        gpu.uuid = info("NVIDIAUUID").and_then(parse_uuid);
        self.machine.gpus.push(gpu);
        faces().for_each(|face| self.name_end(face, LinkEnd::Gpu(pci)));
        Ok(())
    }

    /// The type of an OS device is a number in version 2, and a set of bits in version 3.
    fn is_rdma(&self, object: &Element) -> bool {
        let kind = object.get("osdev_type").and_then(|kind| kind.parse::<u64>().ok());
        kind.is_some_and(|kind| if self.is_version_2 { kind == 3 } else { kind & 32 != 0 })
    }

    /// The matrix has a row and a column for each end, and rates in MB/s.
    fn read_nvlinks(&mut self, matrix: &Element) -> Result<(), Error> {
        let words = |name| matrix.children(name).flat_map(|part| part.text.split_whitespace());
        let ends = Vec::from_iter(words("indexes").map(|word| {
            let index = word.split_once(':').map_or(word, |(_type, index)| index);
            self.ends.get(index).copied()
        }));
        let rates = words("u64values").map(|word| {
            let unreadable = |_| matrix.invalid(format!("the NVLink rate `{word}` is no number"));
            word.parse::<u64>().map_err(unreadable)
        });
        let rates = rates.collect::<Result<Vec<_>, _>>()?;
        if ends.is_empty() || rates.len() != ends.len() * ends.len() {
            let (rates, ends) = (rates.len(), ends.len());
            return Err(matrix.invalid(format!("there are {rates} NVLink rates for {ends} ends")));
        }
        for gpu in &mut self.machine.gpus {
            let own = Some(LinkEnd::Gpu(gpu.place.pci));
            let row = ends.iter().zip(rates.chunks(ends.len())).find(|(end, _)| **end == own);
            // hwloc leaves out the GPUs that NVML did not show it, as in a batch job.
            let Some((_, row)) = row else { continue };
            gpu.nvlinks = Some(Vec::new());
            for (&end, &mb_s) in ends.iter().zip(row) {
                if let Some(end) = end.filter(|_| end != own && mb_s > 0) {
                    gpu.add_nvlink(end, mb_s as f64 / 1000.0);
                }
            }
        }
        Ok(())
    }
}

/// A name goes to a terminal, which must not take it for commands.
fn printable(name: &str) -> String {
    name.replace(char::is_control, " ")
}

/// hwloc writes 0 for a rate that it does not know.
fn link_rate(object: &Element) -> Result<Option<f64>, Error> {
    let rate = |text: &str| text.parse().ok().filter(|rate| (0.0..1e6).contains(rate));
    Ok(object.optional("pci_link_speed", rate)?.filter(|&rate| rate > 0.0))
}

/// Reads `0000:[2b-3b]`.
fn first_bus(text: &str) -> Option<(u32, u8)> {
    let (domain, buses) = text.split_once(":[")?;
    let bus = u8::from_str_radix(buses.split_once('-')?.0, 16).ok()?;
    Some((u32::from_str_radix(domain, 16).ok()?, bus))
}

/// Reads the start of `0302 [10de:1db8] [10de:131d] a1`.
fn ids(text: &str) -> Option<Ids> {
    let mut words = text.split([' ', '[', ':', ']']).filter(|word| !word.is_empty());
    let mut next = || u16::from_str_radix(words.next()?, 16).ok();
    Some(Ids { class: next()?, vendor: next()?, device: next()? })
}

/// Reads a bitmap such as `0x00000303,,0x1`: words of 32 bits, the highest first, and empty for 0.
/// One that starts with `0xf...f` goes on for ever, which tells nothing.
fn bits(text: &str) -> Option<Vec<usize>> {
    let mut set = Vec::new();
    for (at, word) in text.rsplit(',').enumerate() {
        if !["", "0xf...f"].contains(&word) {
            let word = u32::from_str_radix(word.strip_prefix("0x")?, 16).ok()?;
            set.extend((0..32).filter(|bit| word >> bit & 1 != 0).map(|bit| at * 32 + bit));
        }
    }
    Some(set)
}
