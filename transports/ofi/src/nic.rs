//! An adapter, its price, and what its provider does not do by itself.

use std::{
    net::Ipv4Addr,
    sync::{Arc, OnceLock},
};

use ferrolane_topology::{PciAddress, Place, live};
use ferrolane_uct::{Cost, NetworkLink, Result};

use crate::{
    fabric::{Domain, Info},
    messages::MAX_PACKET,
    subnet,
};

/// Providers that move bytes with the CPU, and Linux's drivers that imitate RDMA hardware.
const SOFTWARE: [&str; 5] = ["tcp", "net", "sockets", "udp", "shm"];
const IMITATIONS: [&str; 2] = [SOFT_ROCE, "siw"];
const SOFT_ROCE: &str = "rxe";

/// RxM cuts a longer message up, and in libfabric 2.6 it crashes if it is closed with half of one.
const RXM_EAGER: usize = 16 << 10;

/// These lose to `shm` and `tcp` at every size. A put waits for the target's attention too.
const SOFTWARE_PUT: Cost = Cost::new(62_000.0, 1500.0, 3.0);
const SOFTWARE_MESSAGE: Cost = Cost::new(6500.0, 30.0, 2.0);
/// Typical of RDMA adapters, and not measured. The rate is for one that does not state its own.
const HARDWARE_PUT: Cost = Cost::new(4000.0, 150.0, 11.0);
/// A CPU copies each message twice.
const HARDWARE_MESSAGE: Cost = Cost::new(2500.0, 40.0, 6.0);
/// The share of a link's speed that is left for payload.
const GOODPUT: f64 = 0.9;

/// One adapter of the chosen provider.
pub(crate) struct Nic {
    pub info: Arc<Info>,
    pub place: Option<Place>,
    /// Adapters with the same one reach each other with no router.
    pub network: String,
    /// Its provider gives a put to a queue pair, and reports the acknowledgement as the delivery,
    /// although the bytes may still be in the peer's adapter. A read on that pair waits for them.
    pub acknowledges_early: bool,
    /// Once a put or a get has failed, no more of it is sent. For a software provider, the kernel may
    /// go on.
    pub may_repeat: bool,
    pub put: Cost,
    pub message: Cost,
    /// Opened with the first worker, since some providers start threads.
    domain: OnceLock<Arc<Domain>>,
}

impl Nic {
    pub(crate) fn new(info: Info) -> Self {
        let (put, message) = match is_hardware(&info) {
            false => (SOFTWARE_PUT, SOFTWARE_MESSAGE),
            true => {
                let rate = info.bits_per_second().map(|bits| bits as f64 / 8e9 * GOODPUT);
                let put = Cost { gb_s: rate.unwrap_or(HARDWARE_PUT.gb_s), ..HARDWARE_PUT };
                (put, Cost { gb_s: put.gb_s.min(HARDWARE_MESSAGE.gb_s), ..HARDWARE_MESSAGE })
            }
        };
        let place =
            info.pci_address().and_then(|address| live::place_of(PciAddress::parse(&address)?));
        // Some providers do not tell the address. EFA's domains are named `DEVICE-rdm`.
        let place =
            place.or_else(|| live::place_of_adapter(info.device().trim_end_matches("-rdm")));
        let network = subnet::of(info.source()).unwrap_or_else(|| info.fabric().to_owned());
        let acknowledges_early = info.has_layer("verbs") && info.has_layer("ofi_rxm");
        let may_repeat = !is_software_provider(&info);
        let (info, domain) = (Arc::new(info), OnceLock::new());
        Self { info, place, network, acknowledges_early, may_repeat, put, message, domain }
    }

    pub(crate) fn domain(&self) -> Result<&Arc<Domain>> {
        if let Some(domain) = self.domain.get() {
            return Ok(domain);
        }
        // A failure is not kept, since it may be a lack of descriptors.
        let opened = Domain::open(&self.info).map_err(|it| it.context(self.info.device()))?;
        Ok(self.domain.get_or_init(|| opened))
    }

    /// The longest message to give the provider.
    pub(crate) fn max_packet(&self) -> usize {
        if self.info.has_layer("ofi_rxm") { RXM_EAGER } else { MAX_PACKET }
    }

    pub(crate) fn is_soft_roce(&self) -> bool {
        self.info.device().starts_with(SOFT_ROCE)
    }

    /// Whether it reaches no farther than its own network namespace.
    pub(crate) fn is_local(&self) -> bool {
        matches!(self.info.device(), "lo" | "shm")
    }

    /// How users see its pair with the peer's port of this name.
    pub(crate) fn link_to(&self, name: &[u8]) -> NetworkLink {
        // The name of a port of `efa` begins with an IPv6 address.
        let bare = name.first_chunk::<16>().filter(|_| self.info.has_layer("efa"));
        let peer = bare.map(|&bytes| bytes.into()).or_else(|| subnet::ip_in(name));
        NetworkLink::new(self.info.device(), peer.unwrap_or(Ipv4Addr::UNSPECIFIED.into()))
    }

    pub(crate) fn describe(&self) -> ferrolane_uct::Nic {
        let mut details = format!("{} on {}", self.info.provider(), self.network);
        if let Some(Place { pci, numa_node, .. }) = &self.place {
            details += &format!(", PCI {pci}");
            details.extend(numa_node.map(|node| format!(", NUMA node {node}")));
        }
        ferrolane_uct::Nic::new(self.info.device(), details, self.put)
    }
}

pub(crate) fn is_software_provider(info: &Info) -> bool {
    SOFTWARE.iter().any(|layer| info.has_layer(layer))
}

pub(crate) fn is_hardware(info: &Info) -> bool {
    !is_software_provider(info) && !IMITATIONS.iter().any(|it| info.device().starts_with(it))
}
