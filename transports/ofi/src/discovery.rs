//! Chooses the provider and the adapters to use.

use std::collections::BTreeSet;

use ferrolane_topology::live;
use ferrolane_uct::{Reason, Refusal, Result};

use crate::{
    fabric::{
        Info, Library,
        sys::{FI_ATOMIC, FI_HMEM, FI_MR_LOCAL},
    },
    messages::MAX_PACKET,
    nic::{Nic, is_hardware, is_software_provider},
    settings::{Config, Devices, GpuDirect, LOOPBACK},
};

/// The providers that are taken unasked, the best first. Some others offer any network interface.
const OF_ADAPTERS: [&str; 3] = ["cxi", "efa", "verbs;ofi_rxm"];
/// Providers whose atomics are instructions of the target's CPU. Any other's would not be atomic
/// with those of the owner, of `shm`, and of peers that send theirs as messages.
const CPU_ATOMICS: [&str; 3] = ["ofi_rxm", "ofi_rxd", "shm"];

/// At least one adapter. Unless the settings name something, this loads libfabric only on a host
/// that has an RDMA adapter and whose network is open.
pub(crate) fn find(config: &Config) -> Result<Vec<Nic>, Refusal> {
    match &config.devices {
        Some(devices) => named(config, devices),
        None => match adapters(config) {
            Err(why) if config.is_named && !is_about_an_adapter(config, &why) => {
                named(config, &Devices::only(LOOPBACK))
            }
            found => found,
        },
    }
}

/// Whether the user should hear of this, in place of getting a transport that works on loopback.
fn is_about_an_adapter(config: &Config, why: &Refusal) -> bool {
    config.is_network_open && why.reason == Reason::Disabled
}

fn list(provider: &str, extra: u64) -> Result<Vec<Info>, Refusal> {
    Ok(Info::list(Library::get()?, provider, extra)?.into_iter().filter(is_usable).collect())
}

fn is_usable(info: &Info) -> bool {
    // A link-local address means nothing without the dialer's own interface. The other two are
    // second faces of an adapter, with less to offer.
    let is_odd = info.fabric().starts_with("fe80:")
        || info.fabric() == "efa-direct"
        || info.device().ends_with("-xrc");
    !is_odd && info.limits().len >= MAX_PACKET && info.limits().vector > 0
}

/// Every RDMA adapter of the best provider that has any.
fn adapters(config: &Config) -> Result<Vec<Nic>, Refusal> {
    if !config.is_network_open {
        return Err(Refusal::new(
            Reason::Disabled,
            "it opens no adapter while the network is closed",
        )
        .with_remedy("set FERROLANE_NET_DEVICES on both sides"));
    }
    if live::active_adapters().is_empty() {
        return Err(Refusal::new(Reason::NoDevice, "this host has no RDMA adapter with a link"));
    }
    let chosen = [&*config.provider];
    for provider in if config.provider.is_empty() { &OF_ADAPTERS[..] } else { &chosen } {
        if let Some(best) = list(provider, 0)?.iter().find(|offer| is_hardware(offer)) {
            return of_provider(config, best, is_hardware);
        }
    }
    Err(Refusal::new(Reason::NoDevice, "libfabric offers none of this host's RDMA adapters")
        .with_remedy(
            "see `fi_info -t FI_EP_RDM`; `verbs` needs /dev/infiniband, the adapter's driver from \
             rdma-core, and an IP address on the adapter's interface",
        ))
}

/// Those of these devices that belong to the best provider that has any.
fn named(config: &Config, devices: &Devices) -> Result<Vec<Nic>, Refusal> {
    let offers = list(&config.provider, 0)?;
    let exists = |name: &&String| offers.iter().any(|it| it.device().eq_ignore_ascii_case(name));
    let unknown = devices.names.iter().find(|name| !exists(name));
    match (offers.iter().find(|offer| devices.allow(offer.device())), unknown) {
        (Some(best), None) => of_provider(config, best, |offer| devices.allow(offer.device())),
        _ => Err(no_device(config, &offers, unknown)),
    }
}

/// The wanted adapters of `best`'s provider, with the capabilities that all of them have.
fn of_provider(
    config: &Config,
    best: &Info,
    is_wanted: impl Fn(&Info) -> bool,
) -> Result<Vec<Nic>, Refusal> {
    require_no_cache(best)?;
    let one_each = |extras| -> Result<Vec<Info>, Refusal> {
        let (mut offers, mut seen) = (list(best.provider(), extras)?, BTreeSet::new());
        offers.retain(|it| {
            it.provider() == best.provider() && is_wanted(it) && seen.insert(it.device().to_owned())
        });
        Ok(offers)
    };
    let wants_gpu = match config.gpu_direct {
        GpuDirect::Auto => is_hardware(best),
        other => other == GpuDirect::Always,
    };
    let wants_atomics = CPU_ATOMICS.iter().any(|layer| best.has_layer(layer));
    let (mut chosen, mut extras) = (one_each(0)?, 0);
    for (extra, _) in [(FI_HMEM, wants_gpu), (FI_ATOMIC, wants_atomics)].iter().filter(|it| it.1) {
        let richer = one_each(extras | extra)?;
        if richer.len() == chosen.len() {
            (chosen, extras) = (richer, extras | extra);
        }
    }
    if chosen.is_empty() {
        return Err(no_device(config, &[], None));
    }
    Ok(chosen.into_iter().map(Nic::new).collect())
}

fn no_device(config: &Config, offers: &[Info], unknown: Option<&String>) -> Refusal {
    let who = match &*config.provider {
        "" => "libfabric".to_owned(),
        provider => format!("libfabric's provider `{provider}`"),
    };
    if offers.is_empty() {
        let message = format!("{who} offers no reliable-datagram endpoint with put and get");
        return Refusal::new(Reason::NoDevice, message).with_remedy("see `fi_info -t FI_EP_RDM`");
    }
    let message = match unknown {
        Some(name) => format!("{who} has no device `{name}`"),
        None => format!("FERROLANE_OFI_DEVICES leaves out every device of {who}"),
    };
    let known = Vec::from_iter(BTreeSet::from_iter(offers.iter().map(Info::device))).join(", ");
    Refusal::new(Reason::NoDevice, message)
        .with_remedy(format!("set FERROLANE_OFI_DEVICES to some of {known}"))
}

/// libfabric's own cache keeps a closed key valid, widens its rights, and patches `mmap`.
fn require_no_cache(info: &Info) -> Result<(), Refusal> {
    // `efa` has a cache only for programs that register nothing themselves.
    let bypasses_it = info.has_layer("efa") && info.limits().needs(FI_MR_LOCAL);
    if is_software_provider(info) || bypasses_it || !Library::get()?.has_cache {
        return Ok(());
    }
    let message =
        "libfabric is running with its registration cache, which keeps revoked keys valid";
    Err(Refusal::new(Reason::Disabled, message).with_remedy("set FI_MR_CACHE_MAX_COUNT=0"))
}
