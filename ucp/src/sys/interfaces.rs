//! The `net_devices` setting.

use std::{
    collections::BTreeSet,
    fs,
    net::{IpAddr, SocketAddr},
    path::Path,
};

use nix::{
    ifaddrs::{InterfaceAddress, getifaddrs},
    net::if_::InterfaceFlags,
    sys::socket::SockaddrStorage,
};

use super::{Ports, routes::OwnAddresses};
use crate::{
    Error, Result,
    config::{Config, split_list, unknown},
};

const SETTING: &str = "net_devices";
/// An address lists no more than this.
const MAX_ADDRESSES: usize = 32;
/// How the names start that container runtimes and hypervisors give their interfaces.
const OF_CONTAINERS: [&str; 16] = [
    "br-",
    "cali",
    "cilium",
    "cni",
    "docker",
    "flannel",
    "kube-",
    "lxc",
    "lxd",
    "nodelocal",
    "podman",
    "tunl",
    "veth",
    "virbr",
    "vxlan",
    "weave",
];

/// Where we may listen, and from where we may dial.
pub(crate) struct Interfaces {
    /// The addresses of the interfaces that the user picked, if any were, with the best first.
    picked: Option<Vec<IpAddr>>,
    /// Whether the items of the setting name those to leave out, and the items.
    selection: (bool, Vec<String>),
    pub ports: Ports,
    pub(super) own: OwnAddresses,
}

/// The host's network interfaces, with an entry for each address.
pub(super) fn list() -> Result<impl Iterator<Item = InterfaceAddress>> {
    getifaddrs().map_err(|cause| Error::os("list the network interfaces", cause))
}

pub(super) fn ip_of(interface: &InterfaceAddress) -> Option<IpAddr> {
    ip_in(interface.address?)
}

pub(super) fn ip_in(address: SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
    v4.or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

fn is_link_local(ip: &IpAddr) -> bool {
    matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local())
}

/// The numbers of the interfaces on which a link-local address may be, with the best first.
pub(super) fn link_local_zones() -> Result<Vec<u32>> {
    let on_links = list()?.filter(|it| ip_of(it).as_ref().is_some_and(is_link_local));
    let zone = |it: InterfaceAddress| Some(it.address?.as_sockaddr_in6()?.scope_id());
    let mut seen = BTreeSet::new();
    let zones = best_first(on_links.collect()).filter_map(zone).filter(|&it| seen.insert(it));
    Ok(zones.take(MAX_ADDRESSES).collect())
}

/// Sorts addresses by how likely another host is to reach them. Interfaces of one rank take turns,
/// so one with many addresses does not push the others out.
fn best_first(all: Vec<InterfaceAddress>) -> impl Iterator<Item = InterfaceAddress> {
    let routed = with_default_route();
    let rank = |it: &InterfaceAddress| match &*it.interface_name {
        _ if it.flags.contains(InterfaceFlags::IFF_LOOPBACK) => 3,
        name if routed.contains(name) => 0,
        name if Path::new("/sys/class/net").join(name).join("device").exists() => 0,
        name if OF_CONTAINERS.iter().any(|start| name.starts_with(start)) => 2,
        _ => 1,
    };
    let mut keyed: Vec<(_, InterfaceAddress)> = Vec::new();
    for it in all {
        let turn =
            keyed.iter().filter(|(_, seen)| seen.interface_name == it.interface_name).count();
        let is_down = !it.flags.contains(InterfaceFlags::IFF_RUNNING);
        keyed.push(((rank(&it), turn, is_down, ip_of(&it).is_some_and(|ip| ip.is_ipv6())), it));
    }
    keyed.sort_by_key(|(key, _)| *key);
    keyed.into_iter().map(|(_, it)| it)
}

/// The names of the interfaces that a default route leads through.
fn with_default_route() -> BTreeSet<String> {
    // Each table with its columns for the interface and for the mask.
    let tables = [("/proc/net/route", 0, 7), ("/proc/net/ipv6_route", 9, 1)];
    let mut names = BTreeSet::new();
    for (path, name, mask) in tables {
        for line in fs::read_to_string(path).unwrap_or_default().lines() {
            let row = Vec::from_iter(line.split_whitespace());
            if row.get(mask).is_some_and(|mask| mask.bytes().all(|digit| digit == b'0')) {
                names.extend(row.get(name).map(|name| name.to_string()));
            }
        }
    }
    names
}

/// Whether an item of the setting is this name, or is its start and then `*`.
fn selects(item: &str, name: &str) -> bool {
    let name = name.to_lowercase();
    item.strip_suffix('*').map_or(item == name, |start| name.starts_with(start))
}

impl Interfaces {
    pub(crate) fn pick(config: &Config) -> Result<Self> {
        let ports = Ports::pick(config)?;
        if config.text(SETTING).is_empty() {
            return Ok(Self {
                picked: None,
                selection: (true, Vec::new()),
                ports,
                own: OwnAddresses::default(),
            });
        }
        let wrong = |why| config.wrong(SETTING, why);
        let (deny, items) = split_list(config.text(SETTING)).map_err(wrong)?;
        let mut all = Vec::from_iter(list()?);
        let is_known = |item: &str| all.iter().any(|it| selects(item, &it.interface_name));
        if let Some(name) = items.iter().find(|item| !item.ends_with('*') && !is_known(item)) {
            let known = BTreeSet::from_iter(all.iter().map(|it| &*it.interface_name));
            return Err(wrong(unknown("network interface", name, known)));
        }
        all.retain(|it| {
            items.iter().any(|item| selects(item, &it.interface_name)) != deny
                && it.flags.contains(InterfaceFlags::IFF_UP)
                && ip_of(it).is_some()
        });
        let mut all = Vec::from_iter(best_first(all));
        all.sort_by_key(|it| items.iter().position(|item| selects(item, &it.interface_name)));
        let addresses = Vec::from_iter(all.iter().filter_map(ip_of));
        if addresses.iter().all(is_link_local) {
            return Err(wrong("no interface that it picks is up and has an address".into()));
        }
        Ok(Self {
            picked: Some(addresses),
            selection: (deny, items),
            ports,
            own: OwnAddresses::default(),
        })
    }

    /// Whether the setting leaves any interface out.
    pub(super) fn is_limited(&self) -> bool {
        !self.selection.1.is_empty()
    }

    /// Whether we may dial through this interface, which may have come after the setting was read.
    pub(super) fn allows(&self, name: &str) -> bool {
        self.selection.1.iter().any(|item| selects(item, name)) != self.selection.0
    }

    /// The addresses at which other hosts reach a socket that listens here.
    pub(crate) fn reaching(&self, bound: &[SocketAddr]) -> Vec<SocketAddr> {
        let mut found =
            Vec::from_iter(bound.iter().filter(|at| !at.ip().is_unspecified()).copied());
        for any in bound.iter().filter(|at| at.ip().is_unspecified()) {
            let all =
                best_first(list().into_iter().flatten().collect()).filter_map(|it| ip_of(&it));
            // On its own, `[::]` takes IPv4 too.
            let is_taken =
                |ip: &IpAddr| ip.is_ipv6() == any.is_ipv6() || any.is_ipv6() && bound.len() == 1;
            found.extend(all.filter(is_taken).map(|ip| SocketAddr::new(ip, any.port())));
        }
        found.retain(|at| self.admit(at.ip()) && !is_link_local(&at.ip()));
        found.truncate(MAX_ADDRESSES);
        found
    }

    /// The IP addresses at which a worker listens for peers that have its address.
    pub(crate) fn for_addresses(&self) -> impl Iterator<Item = IpAddr> {
        // A link-local address means nothing without the dialer's own interface.
        self.picked.iter().flatten().copied().filter(|ip| !is_link_local(ip)).take(MAX_ADDRESSES)
    }

    /// Whether a listener takes connections that arrive at this address of ours.
    pub(crate) fn admit(&self, own: IpAddr) -> bool {
        let own = own.to_canonical();
        own.is_loopback() || self.picked.as_ref().is_none_or(|picked| picked.contains(&own))
    }
}
