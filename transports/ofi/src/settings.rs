//! The transport's settings.

use std::time::Duration;

use ferrolane_uct::{Setting, SettingKind, Settings};

pub(crate) const LOOPBACK: &str = "lo";

pub(crate) const TABLE: &[Setting] = &[
    Setting {
        name: "ofi_devices",
        kind: SettingKind::Text,
        default: "auto",
        help: "The libfabric domains on which `ofi` opens endpoints, such as `mlx5_0`: `all`, a \
               list, or `^` and a list. `auto` takes every RDMA adapter if `net_devices` is set.",
    },
    Setting {
        name: "ofi_provider",
        kind: SettingKind::Text,
        default: "",
        help: "The libfabric provider, such as `verbs` or `efa`. Unless it is set, `ofi` takes the \
               first one that libfabric offers for the devices.",
    },
    Setting {
        name: "ofi_gpu_direct",
        kind: SettingKind::Choice(&["auto", "always", "never"]),
        default: "auto",
        help: "Whether `ofi` registers GPU memory with a provider that has `FI_HMEM`. `auto` does \
               so on RDMA hardware, with the adapters that share the GPU's NUMA node.",
    },
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum GpuDirect {
    Auto,
    Always,
    Never,
}

/// The adapters that the user allows.
#[derive(Debug)]
pub(crate) struct Devices {
    deny: bool,
    pub names: Vec<String>,
}

impl Devices {
    pub(crate) fn only(name: &str) -> Self {
        Self { deny: false, names: vec![name.into()] }
    }

    pub(crate) fn all() -> Self {
        Self { deny: true, names: Vec::new() }
    }

    /// `None` for `auto`.
    fn parse(text: &str) -> Option<Self> {
        let (deny, names) = split(text);
        match names[..] {
            [] | ["auto"] => None,
            ["all"] if !deny => Some(Self::all()),
            _ => Some(Self { deny, names: names.into_iter().map(String::from).collect() }),
        }
    }

    pub(crate) fn allow(&self, device: &str) -> bool {
        self.names.iter().any(|name| name.eq_ignore_ascii_case(device)) != self.deny
    }
}

/// Whether a list starts with `^`, and its items.
fn split(text: &str) -> (bool, Vec<&str>) {
    let (deny, list) = text.strip_prefix('^').map_or((false, text), |list| (true, list));
    (deny, list.split(',').map(str::trim).filter(|name| !name.is_empty()).collect())
}

pub(crate) struct Config {
    /// `None` leaves the choice to us.
    pub devices: Option<Devices>,
    pub provider: String,
    pub gpu_direct: GpuDirect,
    /// The context's `timeout`.
    pub timeout: Duration,
    /// The user lets other hosts reach this process.
    pub is_network_open: bool,
    /// The settings name this transport, its devices or its provider.
    pub is_named: bool,
    /// Messages may take it too. Nobody has said that adapters which we found ourselves reach the
    /// peer, and unlike a put or a get, a connection's messages cannot move to another transport.
    pub carries_messages: bool,
}

impl Config {
    pub(crate) fn read(settings: &Settings) -> Self {
        let text = |name| settings.text(name).unwrap_or_default().trim().to_ascii_lowercase();
        let (devices, provider) = (Devices::parse(&text("ofi_devices")), text("ofi_provider"));
        let tls = text("tls").replace('\\', "").replace(":aux", "");
        let (leaves_out, transports) = split(&tls);
        let is_listed = !leaves_out && transports.contains(&"ofi");
        let is_named = is_listed || devices.is_some() || !provider.is_empty();
        Self {
            devices,
            provider: provider.replace(' ', ""),
            gpu_direct: match &*text("ofi_gpu_direct") {
                "always" => GpuDirect::Always,
                "never" => GpuDirect::Never,
                _ => GpuDirect::Auto,
            },
            timeout: settings.duration("timeout").unwrap_or(Duration::from_secs(10)),
            is_network_open: !matches!(&*text("net_devices"), "" | LOOPBACK),
            is_named,
            carries_messages: is_named || (leaves_out && transports.contains(&"tcp")),
        }
    }
}

/// Whether `FERROLANE_TLS` leaves this transport no use, so that libfabric need not be loaded.
pub(crate) fn is_left_out(settings: &Settings) -> bool {
    let tls = settings.text("tls").unwrap_or("all").trim().to_ascii_lowercase().replace('\\', "");
    match split(&tls) {
        (true, names) => names.contains(&"ofi"),
        (false, names) => !names.iter().any(|name| matches!(*name, "all" | "ofi" | "ofi:aux")),
    }
}

#[cfg(test)]
mod tests {
    use ferrolane_uct::Value;

    use super::*;

    #[test]
    fn devices_are_listed_or_left_to_us() {
        let allowed = |text| {
            Devices::parse(text).map(|it| ["lo", "eth0", "MLX5_0"].map(|name| it.allow(name)))
        };
        for nothing in ["", "auto", ",", "^"] {
            assert_eq!(allowed(nothing), None, "{nothing:?}");
        }
        assert_eq!(allowed("all"), Some([true; 3]));
        assert_eq!(allowed("eth0 , mlx5_0,"), Some([false, true, true]));
        assert_eq!(allowed("^ eth0"), Some([true, false, true]));
    }

    #[test]
    fn the_list_of_transports_says_what_it_is_for() {
        for (tls, expected) in [
            ("all", [false, false, false]),
            (r"shm, \OFI", [false, true, true]),
            ("cma,ofi:aux", [false, true, true]),
            ("^tcp", [false, false, true]),
            ("^ofi", [true, false, false]),
            ("tcp,cuda", [true, false, false]),
        ] {
            let mut settings = Settings::default();
            settings.insert("tls", Value::Text(tls.into()));
            let Config { is_named, carries_messages, .. } = Config::read(&settings);
            assert_eq!([is_left_out(&settings), is_named, carries_messages], expected, "{tls}");
        }
    }
}
