//! `transpose` and `halo`: operations of a whole group.
//!
//! This process is rank 0 and starts the others, unless a launcher has started them all.

mod cells;
mod options;
mod report;
mod trial;

use anyhow::{Context as _, Result, bail};
use ferrolane::{Context, MemoryType};
use ferrolane_groups::{Group, Launcher};
use serde::{Deserialize, Serialize};

pub(crate) use self::options::GridArgs;
use self::{options::Run, trial::Rank};
use super::{Spec, Test, baseline, meter::Length, progress_bar};
use crate::{
    Relaunch,
    cli::{MemoryPair, PerfArgs, Usage},
    cpus, memory, output,
    peer::{PeerProcess, Role},
};

/// What a rank that we start is told.
#[derive(Serialize, Deserialize)]
struct Orders {
    rank: usize,
    size: usize,
    root: String,
    cpus: Vec<usize>,
    runs: Vec<Run>,
}

pub(super) fn is_asked_for(args: &PerfArgs) -> bool {
    args.tests.iter().any(|test| test.is_collective()) || args.grids != GridArgs::default()
}

pub(super) fn run(args: &PerfArgs, relaunch: Relaunch<'_>) -> Result<()> {
    options::check_others(args)?;
    let launcher = Launcher::detect()?.filter(|launcher| launcher.size > 1);
    let size = match (&launcher, args.grids.ranks()) {
        (Some(Launcher { kind, size, .. }), Some(ranks)) if ranks != *size => {
            bail!(Usage(format!("--ranks is {ranks}, but {kind} has started {size}")));
        }
        (Some(launcher), _) => launcher.size,
        (None, ranks) => ranks.unwrap_or(args.grids.default_ranks()),
    };
    // Bad usage is reported before anything starts. The default memory type cannot add any.
    options::runs(args, size, args.memory.map_or(MemoryType::Cuda, |pair| pair.local))?;
    let allowed = cpus::allowed()?;
    args.cpus.chunks(1).try_for_each(|cpu| cpus::check(cpu, &allowed))?;
    let cpus_of = |rank: usize| args.cpus.get(rank).map_or(allowed.clone(), |&cpu| vec![cpu]);
    let local_rank =
        launcher.as_ref().map_or(0, |launcher| launcher.local_rank.unwrap_or(launcher.rank));
    cpus::bind(&cpus_of(local_rank))?;

    let context = Context::new()?;
    let runs = options::runs(args, size, choose_memory(args, &context))?;
    let mut others = Vec::new();
    let group = if launcher.is_some() {
        Group::from_launcher(&context)?
    } else {
        let socket = std::env::temp_dir().join(format!("ferrolane-{:016x}", fastrand::u64(..)));
        let root = format!("unix:{}", socket.display());
        for rank in 1..size {
            let orders =
                Orders { rank, size, root: root.clone(), cpus: cpus_of(rank), runs: runs.clone() };
            others.push(PeerProcess::start(
                relaunch,
                &Role::Rank { orders: serde_json::to_string(&orders)? },
            )?);
        }
        Group::at_root(&context, 0, size, &root)?
    };
    let rank = Rank { context, group, local_rank };
    if rank.group.rank() == 0 { lead(&rank, &runs, args) } else { follow(&rank, &runs) }
}

fn choose_memory(args: &PerfArgs, context: &Context) -> MemoryType {
    match args.memory {
        Some(pair) => pair.local,
        None if args.alloc.needs_cuda() || memory::has_gpu(context) => MemoryType::Cuda,
        None => {
            output::remark(
                "note: no GPU is usable (`ferrolane info` says why), so this uses host memory",
            );
            MemoryType::Host
        }
    }
}

fn lead(rank: &Rank, runs: &[Run], args: &PerfArgs) -> Result<()> {
    for (at, run) in runs.iter().enumerate() {
        let outcome = rank.lead(*run, Length::of(args), progress_bar(run.test.to_string())?);
        let outcome = outcome.with_context(|| run.to_string())?;
        let (size, memory) = (outcome.bytes.max(1), MemoryPair::both(run.memory));
        let copy = Spec {
            test: Test::PutBw,
            size,
            blocks: 1,
            window: 1,
            slots: 1,
            memory,
            alloc: run.alloc,
        };
        let baseline = args.baseline.then(|| baseline::measure(&copy, args)).transpose();
        let baseline = rank.together(baseline.context("cannot time the plain copy"))?;
        report::print_row(args, (run, runs[..at].last()), &outcome, baseline)?;
        if let Some(fault) = outcome.fault {
            bail!("{run}: the wrong bytes arrived: {fault}");
        }
    }
    Ok(())
}

fn follow(rank: &Rank, runs: &[Run]) -> Result<()> {
    runs.iter().try_for_each(|run| rank.follow(*run).and_then(|()| rank.together(Ok(()))))
}

/// Plays a rank that [`run`] has started.
pub(crate) fn obey(orders: &str) -> Result<()> {
    let Orders { rank, size, root, cpus, runs } = serde_json::from_str(orders)?;
    cpus::bind(&cpus)?;
    let context = Context::new()?;
    output::print(context.worker()?.address())?;
    let group = Group::at_root(&context, rank, size, &root)?;
    // Rank 0 gets the same error, and reports it.
    let _ = follow(&Rank { context, group, local_rank: rank }, &runs);
    Ok(())
}
