//! `ferrolane perf`: times transfers between two processes, and checks what arrived.

mod atomics;
mod baseline;
mod busy;
mod client;
mod files;
pub(crate) mod grids;
mod indices;
mod launch;
mod loops;
mod meter;
mod pattern;
mod plan;
mod plot;
mod rally;
mod report;
mod side;
mod signals;
mod spec;
mod wire;
#[cfg(test)]
mod wire_format;

use std::path::Path;

use anyhow::{Context as _, Result, bail};
use ferrolane::{Context, MemoryType};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::report::Row;
pub(crate) use self::{
    busy::Computation,
    side::{Role, Side},
    spec::{Spec, Test},
    wire::Wire,
};
use crate::{
    Relaunch,
    cli::{MemoryPair, PerfArgs, Usage, address_error},
    cpus,
    link::Link,
    memory,
    output::{self, exact_size},
    server,
};

pub(crate) fn run(args: &PerfArgs, relaunch: Relaunch<'_>) -> Result<()> {
    if files::is_meant(args) {
        return files::run(args);
    }
    if grids::is_asked_for(args) {
        return grids::run(args, relaunch);
    }
    let allowed = cpus::allowed()?;
    cpus::check(&args.cpus, &allowed)?;
    if let Some(address) = &args.listen {
        return listen(address, args);
    }
    if args.tests.contains(&Test::Launch) {
        return launch::run(args);
    }
    // Bad usage is reported before anything starts. The default memory type cannot add any.
    plan::plan(args, args.memory.unwrap_or(MemoryPair::both(MemoryType::Cuda)))?;
    args.plot.as_deref().map(check_plot_path).transpose()?;

    let link = connect(args, relaunch, allowed)?;
    let _idle = args.idle_peers.map(|count| link.add_idle_peers(relaunch, count)).transpose()?;
    let mut rows = Vec::new();
    for spec in plan::plan(args, choose_memory(args, &link)?)? {
        let name = format!("{} at {}", spec.test, exact_size(spec.size));
        let bar = progress_bar(name.clone())?;
        let outcome = client::measure(&link, spec, args, &bar)
            .map_err(|error| link.root_cause(error).context(name.clone()))?;
        let baseline = args.baseline.then(|| baseline::measure(&spec, args)).transpose();
        let row = Row::new(&spec, &outcome, baseline.context("cannot time the plain copy")?);
        drop(bar);
        row.print(args, rows.last())?;
        if let Some(fault) = outcome.fault {
            bail!("{name}: the wrong bytes arrived: {fault}");
        }
        rows.push(row);
    }
    args.plot.iter().try_for_each(|path| plot::write(path, &rows))
}

fn listen(address: &str, args: &PerfArgs) -> Result<()> {
    cpus::bind(&args.cpus)?;
    let context = Context::new()?;
    let worker = context.worker()?;
    let listener = worker.listen(address).map_err(address_error)?;
    output::print(format_args!("listening on {}", listener.address()))?;
    server::serve(&context, &worker, || listener.accept(), args.max_memory)
}

/// Binds before the context exists, so that its threads share this one's CPU.
fn connect(args: &PerfArgs, relaunch: Relaunch<'_>, allowed: Vec<usize>) -> Result<Link> {
    if let Some(address) = &args.connect {
        cpus::bind(&args.cpus)?;
        return Link::dial(Context::new()?, address);
    }
    let (own, peers) = args.cpus.split_at(args.cpus.len().min(1));
    cpus::bind(own)?;
    let peers = if peers.is_empty() { allowed } else { peers.to_vec() };
    Link::spawn(Context::new()?, relaunch, peers, args.max_memory)
}

fn choose_memory(args: &PerfArgs, link: &Link) -> Result<MemoryPair> {
    if let Some(memory) = args.memory {
        return Ok(memory);
    }
    let lacking = if args.alloc.needs_cuda() {
        None
    } else if !memory::has_gpu(&link.context) {
        Some("no GPU is usable (`ferrolane info` says why)")
    } else {
        (!link.peer_has_gpu()?).then_some("the peer has no usable GPU")
    };
    lacking
        .inspect(|cause| output::remark(format_args!("note: {cause}, so this uses host memory")));
    Ok(MemoryPair::both(if lacking.is_some() { MemoryType::Host } else { MemoryType::Cuda }))
}

/// Catches the likely slips before a long run, not after it.
fn check_plot_path(path: &Path) -> Result<(), Usage> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
        Err(Usage(format!("--plot writes SVG, so {} must end in .svg", path.display())))
    } else if let Some(folder) = folder.filter(|folder| !folder.is_dir()) {
        Err(Usage(format!("--plot: there is no folder {}", folder.display())))
    } else {
        Ok(())
    }
}

/// A bar on standard error, which shows only if that is a terminal.
fn progress_bar(name: String) -> Result<ProgressBar> {
    let style =
        ProgressStyle::with_template("{msg:24} [{bar:40}] {percent:>3}%")?.progress_chars("=> ");
    let bar = ProgressBar::new(1).with_style(style).with_message(name);
    bar.tick();
    Ok(bar.with_finish(ProgressFinish::AndClear))
}
