//! The tests between two processes: the client's side, and `--listen`.

use std::path::Path;

use anyhow::{Context as _, Result, bail};
use ferrolane::{Context, ErrorKind, MemoryType};

use super::{PerfArgs, plan};
use crate::{
    common::{
        cpus, memory,
        output::{self, exact_size, progress_bar},
        usage::{Usage, address_error},
    },
    measure::{Step, time_plain_copy},
    remote::{self, Link, Relaunch},
    report::TransferReport,
    spec::{MemoryPair, TransferSpec},
};

/// `allowed` has the CPUs that this process may use.
pub(super) fn run(args: &PerfArgs, relaunch: Relaunch<'_>, allowed: Vec<usize>) -> Result<()> {
    // Bad usage is reported before anything starts. The default memory type cannot add any.
    plan::plan(args, args.memory.unwrap_or(MemoryPair::both(MemoryType::Cuda)))?;
    if args.matrix && args.memory.is_some_and(|it| it.has(MemoryType::Host) || it.names_a_gpu()) {
        bail!(Usage("--matrix tries every GPU, so its -m is cuda or cuda-managed".into()));
    }
    args.plot.as_deref().map(check_plot_path).transpose()?;

    if args.matrix {
        return run_matrix(args, relaunch, &allowed);
    }
    let link = connect(args, relaunch, allowed)?;
    let _idle = args.idle_peers.map(|count| link.add_idle_peers(relaunch, count)).transpose()?;
    let memory = choose_memory(args, &link)?;
    link.use_gpus(memory)?;
    let mut report = TransferReport::new(args.format(), memory);
    let mut step = args.beside_compute.then(Step::new).transpose()?;
    for spec in plan::plan(args, memory)? {
        measure(args, &link, spec, step.as_mut(), &mut report)?;
    }
    args.plot.iter().try_for_each(|path| report.plot(path))
}

/// Each figure gets a new context and a new peer, since a GPU that was used before offers more paths.
fn run_matrix(args: &PerfArgs, relaunch: Relaunch<'_>, allowed: &[usize]) -> Result<()> {
    let connect = || connect(args, relaunch, allowed.to_vec());
    let memory = args.memory.unwrap_or(MemoryPair::both(MemoryType::Cuda));
    let counts = [memory::gpu_count()?, connect()?.peer_gpu_count()?];
    let mut report = TransferReport::of_matrices(args.format(), memory);
    for mut spec in plan::plan(args, memory)? {
        for ours in 0..counts[0] {
            for theirs in 0..counts[1] {
                spec.memory.gpus = [Some(ours), Some(theirs)];
                let link = connect()?;
                let _idle =
                    args.idle_peers.map(|it| link.add_idle_peers(relaunch, it)).transpose()?;
                link.use_gpus(spec.memory)?;
                measure(args, &link, spec, None, &mut report).with_context(|| spec.memory)?;
            }
        }
        report.print_matrix(counts)?;
    }
    Ok(())
}

/// Runs one test at one size, and adds its row.
fn measure(
    args: &PerfArgs,
    link: &Link,
    spec: TransferSpec,
    step: Option<&mut Step>,
    report: &mut TransferReport,
) -> Result<()> {
    let name = format!("{} at {}", spec.test, exact_size(spec.size));
    let bar = progress_bar(name.clone())?;
    let result = remote::measure_transfers(link, spec, args.length(), (args.busy_peer, step), &bar)
        .map_err(|error| link.root_cause(error).context(name.clone()))?;
    let baseline = args.baseline.then(|| time_plain_copy(&spec, args.seconds)).transpose();
    let baseline = baseline.context("cannot time the plain copy")?;
    drop(bar);
    report.add(&spec, &result, baseline)?;
    match result.fault {
        Some(fault) => bail!("{name}: the wrong bytes arrived: {fault}"),
        None => Ok(()),
    }
}

pub(super) fn listen(address: &str, args: &PerfArgs) -> Result<()> {
    cpus::bind(&args.cpus)?;
    let context = Context::new()?;
    let worker = context.worker()?;
    let listener = match (worker.listen(address), args.port) {
        (Err(error), Some(port)) if error.kind() == ErrorKind::Config => {
            output::remark("note: only this host can connect, since FERROLANE_TOKEN is not set");
            worker.listen(&format!("localhost:{port}"))
        }
        (listener, _) => listener,
    };
    let listener = listener.map_err(address_error)?;
    output::print(format_args!("listening on {}", listener.address()))?;
    remote::serve(&context, &worker, || listener.accept(), args.max_memory)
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
    } else if !memory::has_gpu(link.context()) {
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
