//! `ferrolane explain`: the path of each operation, and why the other transports drop out.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use ferrolane::{
    Access, Buffer, Context, Endpoint, Explanation, FileOptions, Key, MemoryType, Path, Region,
    Rejection,
};

use super::{
    MEMORY_HELP,
    file_args::{FileArgs, one_memory_type},
    refusals::{details, rejection_row},
};
use crate::{
    common::{
        memory::{self, Allocator, SAMPLE_LEN},
        output::{exact_size, figure, print, print_json, print_table},
        usage::LenientEnum,
    },
    remote::{Link, Relaunch},
    spec::MemoryPair,
};

#[derive(Debug, Args)]
pub(crate) struct ExplainArgs {
    #[arg(short, long, value_name = "TYPE[,TYPE]", help = MEMORY_HELP)]
    memory: Option<MemoryPair>,
    /// Where the buffers come from
    #[arg(long, value_name = "KIND", default_value = "library", conflicts_with = "file")]
    #[arg(value_parser = LenientEnum::<Allocator>::new())]
    alloc: Allocator,
    /// Where the peer is
    #[arg(long, default_value = "process", conflicts_with = "connect")]
    #[arg(value_parser = LenientEnum::<Placement>::new())]
    peer: Placement,
    /// Explain the paths to the `perf --listen` at HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDR")]
    connect: Option<String>,
    /// Show the paths between the GPUs of the machine in lstopo's FILE.xml [default: this machine]
    #[arg(long, value_name = "FILE.xml", conflicts_with_all = ["memory", "alloc", "peer", "connect", "FileArgs"])]
    topology: Option<Option<PathBuf>>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    files: FileArgs,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Placement {
    /// This very process
    #[value(name = "self")]
    Itself,
    /// Another process on this host
    Process,
}

pub(crate) fn run(args: &ExplainArgs, relaunch: Relaunch<'_>) -> Result<()> {
    if let Some(file) = &args.topology {
        return super::topology::run(file.as_deref(), args.json);
    }
    if let Some(option) = args.files.given().next() {
        return explain_file(args, option);
    }
    let context = Context::new()?;
    let (peer, (memory, explanation)) = match (&args.connect, args.peer) {
        (Some(address), _) => {
            let link = Link::dial(context, address)?;
            (format!("the listener at {address}"), explain_link(&link, args)?)
        }
        (None, Placement::Process) => {
            let link = Link::spawn(context, relaunch, Vec::new(), SAMPLE_LEN)?;
            ("another process on this host".into(), explain_link(&link, args)?)
        }
        (None, Placement::Itself) => ("this process".into(), explain_self(&context, args)?),
    };
    if args.json {
        return print_json(&explanation);
    }
    print(format_args!("To {peer}: {memory}"))?;
    print_tables(&explanation)
}

/// `option` is the first option for files that was given.
fn explain_file(args: &ExplainArgs, option: &str) -> Result<()> {
    let context = args.files.context()?;
    let path = args.files.path(option)?;
    let memory = one_memory_type(args.memory)?
        .unwrap_or_else(|| default_memory(memory::has_gpu(&context)).local);
    let explanation = context
        .worker()?
        .open_with(path, FileOptions::new().direct(args.files.direct))?
        .explain(memory)?;
    if args.json {
        return print_json(&explanation);
    }
    print(format_args!("Between {} and {memory} memory", path.display()))?;
    let chosen = [
        explanation.backend,
        explanation.mode.into(),
        explanation.protocol.to_string(),
        explanation.description,
    ];
    print_table("Path", ["BACKEND", "MODE", "PROTOCOL", "HOW"], [chosen])?;
    let rejected = explanation.rejected.iter().map(rejection_row);
    print_table("Not used", ["BACKEND", "REASON", "DETAILS"], rejected)
}

fn default_memory(has_gpu: bool) -> MemoryPair {
    MemoryPair::both(if has_gpu { MemoryType::Cuda } else { MemoryType::Host })
}

fn explain_link(link: &Link, args: &ExplainArgs) -> Result<(MemoryPair, Explanation)> {
    let memory = match args.memory {
        Some(memory) => memory,
        None => default_memory(memory::has_gpu(link.context()) && link.peer_has_gpu()?),
    };
    args.alloc.check(memory.has(MemoryType::Cuda))?;
    link.use_gpus(memory)?;
    let key = match args.alloc {
        Allocator::Library => link.peer_sample(memory.remote),
        alloc => link.peer_buffer(memory, alloc),
    }?;
    let local = args.alloc.sample(link.context(), memory.local)?;
    Ok((memory, explain(link.endpoint(), memory, local.zip(key))?))
}

fn explain_self(context: &Context, args: &ExplainArgs) -> Result<(MemoryPair, Explanation)> {
    let memory = args.memory.unwrap_or_else(|| default_memory(memory::has_gpu(context)));
    args.alloc.check(memory.has(MemoryType::Cuda))?;
    let worker = context.worker()?;
    let endpoint = worker.connect(&worker.address())?;
    let sample = |memory_type: MemoryType, gpu: Option<u32>| {
        if memory.names_a_gpu() {
            memory::use_gpu(gpu.unwrap_or(0))?;
        }
        args.alloc.sample(context, memory_type)
    };
    let (local, target) =
        (sample(memory.local, memory.gpus[0])?, sample(memory.remote, memory.gpus[1])?);
    let region = target.map(|target| worker.expose(&target, Access::ReadWrite)).transpose()?;
    Ok((memory, explain(&endpoint, memory, local.zip(region.as_ref().map(Region::key)))?))
}

/// Real buffers show what a transfer will do, since mapping can fail where all else is in order.
fn explain(
    endpoint: &Endpoint,
    memory: MemoryPair,
    buffers: Option<(Buffer, Key)>,
) -> ferrolane::Result<Explanation> {
    match buffers {
        Some((local, key)) => endpoint.import(&key)?.explain(&local),
        None => endpoint.explain(memory.local, memory.remote),
    }
}

fn print_tables(explanation: &Explanation) -> Result<()> {
    if explanation.paths.is_empty() {
        print("\nNo transport can move bytes between these memory types.")?;
    }
    let rows = explanation.paths.iter().map(|path| {
        let mut how = path.description.clone();
        how += if path.encrypted { "; encrypted" } else { "" };
        if let Some(Rejection { transport, reason, message, remedy, .. }) = &path.fallback {
            let cause = details(message, remedy.as_deref());
            how += &format!("\nfallback from {transport} [{reason}]: {cause}");
        }
        let longest = path.predicted.last().filter(|_| path.op != "atomic");
        let rate = longest.map_or(String::new(), |it| figure(it.gb_s));
        let (transport, protocol) = (path.transport.clone(), path.protocol.to_string());
        [path.op.to_owned(), sizes(path), transport, protocol, times(path), rate, how]
    });
    print_table("Paths", ["OP", "SIZES", "TRANSPORT", "PROTOCOL", "TIME us", "GB/s", "HOW"], rows)?;
    let rows = explanation.links.iter().map(|link| [link.interface.clone(), link.peer.to_string()]);
    print_table("Network links", ["INTERFACE", "PEER"], rows)?;

    let header = ["TRANSPORT", "REASON", "DETAILS"];
    print_table("Not used", header, explanation.rejected.iter().map(rejection_row))?;
    for choice in &explanation.mem_type {
        let title =
            format!("Copies between {} and host memory (the mem_type endpoint)", choice.memory);
        let chosen =
            choice.chosen.iter().map(|name| [name.clone(), "chosen".into(), String::new()]);
        print_table(&title, header, chosen.chain(choice.rejected.iter().map(rejection_row)))?;
    }
    Ok(())
}

fn sizes(path: &Path) -> String {
    match (path.from, path.to >= isize::MAX as usize) {
        (0, true) => "any".into(),
        (from, true) => format!("{} and up", exact_size(from)),
        (from, false) => format!("{} to {}", exact_size(from), exact_size(path.to)),
    }
}

/// The predicted microseconds at both ends of the range.
fn times(path: &Path) -> String {
    let [least, most] = [path.from, path.to].map(|size| figure(path.time_ns(size) / 1e3));
    match path.to >= isize::MAX as usize {
        true => format!("{least} and up"),
        false if path.op == "atomic" => most,
        false => format!("{least} to {most}"),
    }
}
