//! `file_read` and `file_write`, which need no peer.

mod read;
mod report;
mod write;

use std::{collections::BTreeSet, path::Path, time::Duration};

use anyhow::{Context as _, Result, bail};
use ferrolane::{Context, File, MemoryType, Protocol, Worker};

use self::report::Row;
use super::{Test, progress_bar};
use crate::{
    cli::{PerfArgs, Usage},
    cpus, files,
    output::remark,
};

const FEWEST_ITERATIONS: u64 = 3;
const DEFAULT_WRITE_SIZE: usize = 256 << 20;

/// What every run of one command has in common.
struct Bench<'a> {
    args: &'a PerfArgs,
    context: Context,
    worker: Worker,
    memory: MemoryType,
}

/// The sizes of a run.
struct Shape {
    files: usize,
    /// Those of all files.
    bytes: usize,
    window: usize,
}

/// What the last pass finds out, outside the timed part.
#[derive(Default)]
struct Findings {
    /// The backend, its mode and the protocol. A folder may span file systems.
    paths: BTreeSet<(String, &'static str, Protocol)>,
    fault: Option<String>,
}

impl Findings {
    fn note_path(&mut self, file: &File, memory: MemoryType) -> Result<()> {
        let path = file.explain(memory)?;
        self.paths.insert((path.backend, path.mode, path.protocol));
        Ok(())
    }

    /// Both slices hold the bytes from `offset` on.
    fn compare(&mut self, path: &Path, offset: usize, found: &[u8], wanted: &[u8]) {
        if self.fault.is_none() && found != wanted {
            let at = offset + found.iter().zip(wanted).take_while(|(a, b)| a == b).count();
            self.fault = Some(format!("the buffer and {} differ at byte {at}", path.display()));
        }
    }
}

/// One iteration: all the files, once.
trait Pass {
    fn shape(&self) -> Shape;

    /// Returns the time that counts. With `findings`, it also checks the bytes.
    fn run(&mut self, findings: Option<&mut Findings>) -> Result<Duration>;
}

/// Whether the command line is about files.
pub(super) fn is_meant(args: &PerfArgs) -> bool {
    args.files.given().next().is_some() || args.tests.iter().any(|test| test.is_file())
}

pub(super) fn run(args: &PerfArgs) -> Result<()> {
    cpus::check(&args.cpus, &cpus::allowed()?)?;
    cpus::bind(&args.cpus)?;
    let context = args.files.context()?;
    check_usage(args)?;
    let path = args.files.path(&args.tests[0].to_string())?;
    let memory = match args.memory {
        None if args.alloc.needs_cuda() => MemoryType::Cuda,
        asked => files::memory_type(&context, asked)?,
    };
    if args.alloc.needs_cuda() && memory != MemoryType::Cuda {
        bail!(Usage("--alloc vmm and --alloc pool need cuda memory".into()));
    }
    if args.memory.is_none() && memory.is_host() {
        remark("note: no GPU is usable (`ferrolane info` says why), so this uses host memory");
    }
    let bench = Bench { args, worker: context.worker()?, context, memory };
    let sizes: Vec<_> = args.sizes.iter().copied().map(Some).collect();
    let (mut created, mut previous) = (None, None);
    for &test in &args.tests {
        for &size in if sizes.is_empty() { &[None] } else { &sizes[..] } {
            let (row, fault) = if test == Test::FileRead {
                bench.measure(test, read::Reading::new(&bench, path, size)?)
            } else {
                let size = size.unwrap_or(DEFAULT_WRITE_SIZE);
                write::Writing::measure(&bench, (path, &mut created), size)
            }?;
            row.print(args, previous.replace(test))?;
            if let Some(fault) = fault {
                bail!("{test}: the wrong bytes arrived: {fault}");
            }
        }
    }
    Ok(())
}

fn check_usage(args: &PerfArgs) -> Result<(), Usage> {
    let of_peers = [
        ("--blocks", args.blocks.is_some()),
        ("--listen", args.listen.is_some()),
        ("--connect", args.connect.is_some()),
        ("--idle-peers", args.idle_peers.is_some()),
        ("--busy-peer", args.busy_peer),
        ("--baseline", args.baseline),
        ("--plot", args.plot.is_some()),
        ("an option of the grid tests", super::grids::is_asked_for(args)),
    ];
    let fault = if !args.tests.iter().any(|test| test.is_file()) {
        let option = args.files.given().next().unwrap_or_default();
        format!("{option} goes with -t file_read and -t file_write")
    } else if let Some(other) = args.tests.iter().find(|test| !test.is_file()) {
        format!("{other} needs a peer, so it cannot share a run with file_read or file_write")
    } else if let Some((option, _)) = of_peers.iter().find(|(_, given)| *given) {
        format!("{option} does not go with file_read and file_write")
    } else if args.sizes.contains(&0) {
        "a size must be at least 1 byte".into()
    } else if args.window == Some(0) {
        "the window must be at least 1".into()
    } else {
        return Ok(());
    };
    Err(Usage(fault))
}

impl Bench<'_> {
    /// The row, and the first wrong byte if there is one.
    fn measure(&self, test: Test, mut pass: impl Pass) -> Result<(Row, Option<String>)> {
        let (shape, bar) = (pass.shape(), progress_bar(test.to_string())?);
        let mut run = |findings: Option<&mut Findings>| pass.run(findings).context(test);
        let mut pace = self.args.seconds;
        for _ in 0..self.args.warmup.unwrap_or(1) {
            pace = run(None)?;
        }
        let iterations = self.args.iterations.unwrap_or_else(|| {
            FEWEST_ITERATIONS.max(self.args.seconds.div_duration_f64(pace) as u64)
        });
        bar.set_length(iterations);
        let (mut times, mut findings) = (Vec::new(), Findings::default());
        for left in (0..iterations).rev() {
            times.push(run((left == 0).then_some(&mut findings))?);
            bar.inc(1);
        }
        Ok((Row::new(self, test, &shape, times, &findings), findings.fault))
    }
}
