//! Turns `UCX_TLS` and `UCX_NET_DEVICES` into defaults, which Ferrolane's own variables override.

use std::fs;

use ferrolane::{Context, Reason};
use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags};

use crate::{
    config::Config,
    status::{Failure, Result, warn_once},
};

/// Up to this size UCX ends a blocking send without a receive, and programs rely on it.
pub(crate) const BUFFERED_SEND: usize = 256 << 10;

const ADAPTERS: &str = "/sys/class/infiniband";

/// A list in UCX's grammar. `all` is the list that denies nothing.
#[derive(Debug, Clone, PartialEq)]
struct List {
    denies: bool,
    items: Vec<String>,
}

impl List {
    fn parse(text: &str) -> Self {
        let text = text.trim();
        let (denies, list) = text.strip_prefix('^').map_or((false, text), |list| (true, list));
        let items = list.split(',').map(str::trim).filter(|it| !it.is_empty());
        let items = Vec::from_iter(items.map(String::from));
        match items.is_empty() || items.iter().any(|it| it.eq_ignore_ascii_case("all")) {
            true => Self { denies: true, items: Vec::new() },
            false => Self { denies, items },
        }
    }

    fn translate<I: IntoIterator<Item = String>>(&self, each: impl FnMut(&String) -> I) -> Self {
        let mut items = Vec::from_iter(self.items.iter().flat_map(each));
        items.sort();
        items.dedup();
        Self { denies: self.denies, items }
    }

    fn text(&self) -> String {
        match (self.items.join(","), self.denies) {
            (list, _) if list.is_empty() => "all".into(),
            (list, true) => format!("^{list}"),
            (list, false) => list,
        }
    }
}

/// The transport that has the job of one of UCX's.
fn counterpart(item: &str, denies: bool, has_adapter: bool) -> Option<String> {
    let item = item.to_lowercase();
    let (name, aux) = item.strip_suffix(":aux").map_or((&*item, ""), |name| (name, ":aux"));
    let name = name.trim_start_matches('\\');
    let family = name.split('_').next().unwrap_or(name);
    let ours = match (name, family) {
        // UCX has several of each kind, and to deny one of them leaves the others.
        ("posix" | "sysv" | "xpmem" | "knem", _) | (_, "rc" | "ud" | "dc") if denies => None,
        ("self" | "tcp" | "sm" | "shm" | "mm" | "cma" | "cuda" | "cuda_copy" | "cuda_ipc", _) => {
            Some(name)
        }
        ("posix" | "sysv" | "xpmem", _) => Some("mm"),
        ("knem", _) => Some("cma"),
        (_, "ib" | "rc" | "ud" | "dc" | "srd" | "ugni") => {
            if !has_adapter && !denies {
                warn_once("UCX_TLS asks for RDMA, but this host has no adapter; `tcp` is used");
            }
            Some(if has_adapter || denies { "ofi" } else { "tcp" })
        }
        (_, "gdr" | "gga" | "rocm" | "ze" | "gaudi" | "sockcm" | "rdmacm") => None,
        _ => {
            warn_once(format_args!("UCX_TLS names `{name}`, which is no transport"));
            None
        }
    };
    ours.map(|ours| format!("{ours}{aux}"))
}

fn transports(tls: &List, has_adapter: bool) -> Result<String> {
    let mut ours = tls.translate(|item| counterpart(item, tls.denies, has_adapter));
    if !ours.denies {
        if ours.items.is_empty() {
            let list = tls.text();
            return Err(Failure::invalid(format_args!("UCX_TLS={list} leaves no transport")));
        }
        // A worker's endpoint to itself needs no permission from its user.
        ours.items.push("self".into());
    }
    Ok(ours.text())
}

/// The network interfaces that are up and have an address which another host could use.
fn interfaces() -> Vec<String> {
    let usable = getifaddrs().into_iter().flatten().filter(|it| {
        let has_address = it.address.is_some_and(|address| {
            let v6 = address.as_sockaddr_in6();
            address.as_sockaddr_in().is_some()
                || v6.is_some_and(|it| !it.ip().is_unicast_link_local())
        });
        has_address && it.flags.contains(InterfaceFlags::IFF_UP)
    });
    usable.map(|it| it.interface_name).collect()
}

/// The RDMA adapter of an item such as `mlx5_0:1`, if this host has it.
fn adapter(item: &str) -> Option<&str> {
    let name = item.split(':').next()?;
    fs::exists(format!("{ADAPTERS}/{name}")).ok()?.then_some(name)
}

/// The interfaces for control sockets and `tcp`. An adapter stands for its own interfaces.
fn net_devices(devices: &List, usable: &[String]) -> String {
    let ours = devices.translate(|item| {
        let folder = adapter(item).map(|name| format!("{ADAPTERS}/{name}/device/net"));
        let entries = folder.and_then(|it| fs::read_dir(it).ok()).into_iter().flatten().flatten();
        let names = entries.filter_map(|it| it.file_name().into_string().ok());
        names.chain([item.clone()]).filter(|name| usable.contains(name))
    });
    let has_none = match ours.denies {
        true => usable.iter().all(|name| ours.items.contains(name)),
        // An adapter with no IP address still needs a control socket, on any interface.
        false => ours.items.is_empty() && !devices.items.iter().any(|it| adapter(it).is_some()),
    };
    if has_none && !devices.items.is_empty() {
        let list = devices.text();
        warn_once(format_args!(
            "UCX_NET_DEVICES={list} leaves no interface that is up, so no other host can connect"
        ));
    }
    if has_none { String::new() } else { ours.text() }
}

pub(crate) fn open_context(config: &Config) -> Result<Context> {
    let [tls, devices] = ["TLS", "NET_DEVICES"].map(|name| List::parse(config.get(name)));
    let has_adapter = fs::read_dir(ADAPTERS).is_ok_and(|mut it| it.next().is_some());
    let mut builder = Context::builder()
        .set_default("tls", transports(&tls, has_adapter)?)
        .set_default("net_devices", net_devices(&devices, &interfaces()))
        .set_default("buffered_send", BUFFERED_SEND.to_string())
        // A program that listens outside loopback has asked for a port as open as UCX's.
        .set_default("allow_unauthenticated", "y");
    let adapters = devices.translate(|item| adapter(item).map(String::from));
    if !adapters.items.is_empty() {
        builder = builder.set_default("ofi_devices", adapters.text());
    }
    let context = builder.build()?;
    // The remedy would be our allocator, which a UCX program cannot call.
    for transport in ["shm", "cuda_copy"] {
        context.expect_fallbacks(transport, Reason::NotExportable);
        context.expect_fallbacks(transport, Reason::NotPinned);
    }
    Ok(context)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transports_get_their_counterparts() {
        for (theirs, ours) in [
            ("all", "all"),
            (" ", "all"),
            ("tcp", "tcp,self"),
            ("Sysv, posix ,knem,gdr_copy", "cma,mm,self"),
            ("rc_x,ud:aux,cuda", "cuda,ofi,ofi:aux,self"),
            ("^cuda_ipc,ib", "^cuda_ipc,ofi"),
            ("^posix,ud,rocm", "all"),
        ] {
            assert_eq!(transports(&List::parse(theirs), true).as_deref(), Ok(ours));
        }
        assert_eq!(transports(&List::parse("rc,sm"), false).as_deref(), Ok("sm,tcp,self"));
        assert!(transports(&List::parse("rocm_ipc"), true).is_err());
    }

    #[test]
    fn only_usable_interfaces_are_named() {
        let usable = ["lo", "eth0"].map(String::from);
        for (theirs, ours) in [
            ("all", "all"),
            ("eth0,eth7", "eth0"),
            ("^lo,eth7", "^lo"),
            ("^eth7", "all"),
            ("eth7", ""),
            ("^lo,eth0", ""),
        ] {
            assert_eq!(net_devices(&List::parse(theirs), &usable), ours);
        }
        assert_eq!(net_devices(&List::parse("all"), &[]), "");
    }
}
