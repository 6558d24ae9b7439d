//! `ferrolane info`: the transports, file backends, devices and settings of this process.

use anyhow::Result;
use clap::Args;
use ferrolane::{
    Context, FileBackendInfo, MemoryType, PluginInfo, Refusal, TransportInfo,
    uct::{Caps, Cost, DeviceInfo, MemoryTypes, Nic, Operation},
};
use serde_json::{Value, json};

use super::refusals::details;
use crate::common::output::{exact_size, print, print_json, print_table};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Debug, Args)]
pub(crate) struct InfoArgs {
    /// List the settings instead, with their values and where those came from
    #[arg(long)]
    config: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &InfoArgs) -> Result<()> {
    let context = Context::new()?;
    match (args.json, args.config) {
        (true, _) => print_as_json(&context, args.config),
        (false, true) => print_settings(&context),
        (false, false) => print_transports(&context),
    }
}

fn print_as_json(context: &Context, with_settings: bool) -> Result<()> {
    let transports = context.transports();
    let described = transports.iter().map(|TransportInfo { name, caps, refusal, .. }| {
        let transport = json!({
            "name": name,
            "memory": memory_names(caps.access),
            "links": caps.links,
            "messages": caps.messages,
            "nics": caps.nics,
        });
        with_refusal(transport, "available", refusal)
    });
    let devices = devices(&transports).into_iter().map(|device| {
        let DeviceInfo { ordinal, uuid, name, memory, .. } = device;
        json!({ "ordinal": ordinal, "uuid": uuid.to_string(), "name": name, "memory": memory })
    });
    let plugins = context.plugins().iter().map(|PluginInfo { path, name, refusal, .. }| {
        with_refusal(json!({ "path": path.to_string_lossy(), "name": name }), "loaded", refusal)
    });
    let file_backends = context.file_backends().into_iter().map(|backend| {
        let FileBackendInfo { name, memory, refusal, .. } = backend;
        with_refusal(json!({ "name": name, "memory": memory }), "available", &refusal)
    });
    let interfaces = context.interfaces().into_iter();
    let interfaces = interfaces.map(|(name, address)| json!({ "name": name, "address": address }));
    let mut object = json!({
        "version": VERSION,
        "transports": described.collect::<Vec<_>>(),
        "plugins": plugins.collect::<Vec<_>>(),
        "file_backends": file_backends.collect::<Vec<_>>(),
        "devices": devices.collect::<Vec<_>>(),
        "interfaces": interfaces.collect::<Vec<_>>(),
        "mem_type": mem_type_choices(context),
    });
    if with_settings {
        let settings = context.settings().iter().map(|setting| {
            json!({
                "name": setting.name,
                "value": setting.value,
                "default": setting.default,
                "source": setting.source.to_string(),
                "help": setting.help,
            })
        });
        object["settings"] = settings.collect();
    }
    print_json(&object)
}

/// Adds whether it works, under the key `works`, and why not.
fn with_refusal(mut object: Value, works: &str, refusal: &Option<Refusal>) -> Value {
    object[works] = refusal.is_none().into();
    object["reason"] = json!(refusal.as_ref().map(|refusal| refusal.reason));
    object["message"] = json!(refusal.as_ref().map(|refusal| &refusal.message));
    object["remedy"] = json!(refusal.as_ref().and_then(|refusal| refusal.remedy.as_ref()));
    object
}

/// The columns of the state and the details; the state is `works` if nothing is refused.
fn state(works: &str, refusal: &Option<Refusal>) -> (String, String) {
    refusal.as_ref().map_or((works.into(), String::new()), |refusal| {
        (refusal.reason.to_string(), details(&refusal.message, refusal.remedy.as_deref()))
    })
}

fn print_settings(context: &Context) -> Result<()> {
    print(format_args!("Ferrolane {VERSION}"))?;
    let rows = context.settings().iter().map(|setting| {
        [
            format!("FERROLANE_{}", setting.name.to_uppercase()),
            setting.value.to_string(),
            setting.source.to_string(),
            setting.default.to_string(),
            setting.help.to_string(),
        ]
    });
    print_table("Settings", ["NAME", "VALUE", "SOURCE", "DEFAULT", "MEANING"], rows)
}

fn print_transports(context: &Context) -> Result<()> {
    print(format_args!("Ferrolane {VERSION}"))?;
    let transports = context.transports();

    let available = transports.iter().filter(|transport| transport.refusal.is_none());
    let rows = available.flat_map(|transport| {
        abilities(&transport.caps).into_iter().enumerate().map(|(row, (memory, what, cost))| {
            let name = if row == 0 { transport.name.to_string() } else { String::new() };
            [
                name,
                what,
                memory,
                format!("{} us", cost.latency_ns / 1e3),
                format!("{} GB/s", cost.gb_s),
            ]
        })
    });
    let header = ["TRANSPORT", "OPERATIONS", "LOCAL, REMOTE MEMORY", "LATENCY", "BANDWIDTH"];
    print_table("Available transports, with the costs that selection assumes", header, rows)?;

    let rows = transports.iter().filter_map(|transport| {
        let refusal = transport.refusal.as_ref()?;
        let details = details(&refusal.message, refusal.remedy.as_deref());
        Some([transport.name.to_string(), refusal.reason.to_string(), details])
    });
    print_table("Unavailable transports", ["TRANSPORT", "REASON", "DETAILS"], rows)?;

    let rows = context.plugins().iter().map(|PluginInfo { path, name, refusal, .. }| {
        let (state, details) = state("loaded", refusal);
        [path.display().to_string(), name.clone().unwrap_or_default(), state, details]
    });
    print_table("Plugins", ["FILE", "TRANSPORT", "STATE", "DETAILS"], rows)?;

    let rows = context.file_backends().into_iter().map(|backend| {
        let (state, details) = state("available", &backend.refusal);
        let memory = Vec::from_iter(backend.memory.into_iter().map(MemoryType::name));
        [backend.name, memory.join(", "), state, details]
    });
    print_table("File backends", ["BACKEND", "MEMORY", "STATE", "DETAILS"], rows)?;

    let nics = transports.iter().flat_map(|it| it.caps.nics.iter().map(move |nic| (it, nic)));
    let rows = nics.map(|(transport, Nic { name, details, cost, .. })| {
        let (latency, rate) =
            (format!("{} us", cost.latency_ns / 1e3), format!("{} GB/s", cost.gb_s));
        [transport.name.to_string(), name.clone(), latency, rate, details.clone()]
    });
    print_table(
        "Network adapters",
        ["TRANSPORT", "NAME", "LATENCY", "BANDWIDTH", "DETAILS"],
        rows,
    )?;

    let rows = context.interfaces().into_iter().map(|(name, address)| [name, address.to_string()]);
    print_table("Network interfaces that FERROLANE_NET_DEVICES picks", ["NAME", "ADDRESS"], rows)?;

    let rows = devices(&transports).into_iter().map(|device| {
        let memory = format!("{:.1} GiB", device.memory as f64 / f64::from(1 << 30));
        [device.ordinal.to_string(), device.name.clone(), memory, device.uuid.to_string()]
    });
    print_table("Devices", ["NUMBER", "NAME", "MEMORY", "UUID"], rows)
}

/// A row for each pair of memory types and cost, and one for messages.
fn abilities(caps: &Caps) -> Vec<(String, String, Cost)> {
    let mut rows: Vec<(String, Vec<Operation>, Cost)> = Vec::new();
    for link in &caps.links {
        let memory = format!("{}, {}", link.local, link.remote);
        match rows.iter_mut().find(|row| row.0 == memory && row.2 == link.cost) {
            Some(row) => row.1.push(link.operation),
            None => rows.push((memory, vec![link.operation], link.cost)),
        }
    }
    let links = rows.into_iter().map(|(memory, operations, cost)| {
        (memory, operations.iter().map(Operation::to_string).collect::<Vec<_>>().join(", "), cost)
    });
    let messages = caps.messages.map(|messages| {
        let what = format!("messages of {}", exact_size(messages.max_payload));
        ("host, host".to_owned(), what, messages.cost)
    });
    links.chain(messages).collect()
}

/// Each device once, although several transports may use it.
fn devices(transports: &[TransportInfo]) -> Vec<&DeviceInfo> {
    let mut devices: Vec<_> = transports.iter().flat_map(|transport| &transport.devices).collect();
    devices.sort_by_key(|device| (device.ordinal, device.uuid));
    devices.dedup_by_key(|device| device.uuid);
    devices
}

fn memory_names(types: MemoryTypes) -> Vec<&'static str> {
    types.types().map(MemoryType::name).collect()
}

fn mem_type_choices(context: &Context) -> Vec<ferrolane::MemTypeChoice> {
    let staged = MemoryType::ALL.iter().filter(|memory| !memory.is_host());
    staged.map(|&memory| context.explain_mem_type(memory)).collect()
}
