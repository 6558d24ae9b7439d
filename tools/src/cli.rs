//! The grammar of the command line.

use std::{fmt, path::PathBuf, str::FromStr, time::Duration};

use clap::{Args, Parser, ValueEnum, value_parser};
use ferrolane::{ErrorKind, MemoryType};

use crate::{files::FileArgs, memory::Allocator, peer::Role, perf::Test};

/// A command line that parses but makes no sense.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Usage(pub(crate) String);

/// Reports an `ADDR` that the library finds malformed as bad usage.
pub(crate) fn address_error(error: ferrolane::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::InvalidArgument => Usage(error.to_string()).into(),
        _ => error.into(),
    }
}

/// Moves bytes between the GPU and host memory of different processes.
#[derive(Debug, Parser)]
#[command(name = "ferrolane", bin_name = "ferrolane", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Subcommand,
}

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Subcommand {
    /// List the transports and devices of this machine
    Info(InfoArgs),
    /// Show which path each operation takes, and why not the others
    Explain(ExplainArgs),
    /// Measure bandwidth and latency, and check the bytes that arrive
    Perf(Box<PerfArgs>),
    /// The processes that the other commands start
    #[command(subcommand, hide = true)]
    Peer(Role),
}

#[derive(Debug, Args)]
pub(crate) struct InfoArgs {
    /// List the settings instead, with their values and where those came from
    #[arg(long)]
    pub(crate) config: bool,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

const MEMORY_HELP: &str = "Local and remote memory: host, cuda or cuda-managed \
    [default: cuda if both sides have a GPU, else host]";

#[derive(Debug, Args)]
pub(crate) struct ExplainArgs {
    #[arg(short, long, value_name = "TYPE[,TYPE]", help = MEMORY_HELP)]
    pub(crate) memory: Option<MemoryPair>,
    /// Where the peer is
    #[arg(long, default_value = "process", conflicts_with = "connect")]
    #[arg(value_parser = Tidy::<Placement>::new())]
    pub(crate) peer: Placement,
    /// Explain the paths to the `perf --listen` at HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDR")]
    pub(crate) connect: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) files: FileArgs,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Placement {
    /// This very process
    #[value(name = "self")]
    Itself,
    /// Another process on this host
    Process,
}

#[derive(Debug, Args)]
pub(crate) struct PerfArgs {
    /// What to measure; ucx_perftest's names work too [default: put_bw,get_bw]
    #[arg(short, long = "test", value_name = "TEST", value_delimiter = ',')]
    #[arg(value_parser = Tidy::<Test>::new())]
    pub(crate) tests: Vec<Test>,
    #[arg(short, long, value_name = "TYPE[,TYPE]", help = MEMORY_HELP)]
    pub(crate) memory: Option<MemoryPair>,
    /// Bytes per operation or block, as 4096, 4k, 4KiB or 1.5M
    /// [default: a sweep for bandwidth, 8 for latency, 4k for lists]
    #[arg(short, long = "size", value_name = "SIZE[,SIZE...]", value_delimiter = ',')]
    #[arg(value_parser = ferrolane::parse_size)]
    pub(crate) sizes: Vec<usize>,
    /// Blocks in each transfer of list_put and list_get [default: 4096]
    #[arg(long, value_name = "N")]
    pub(crate) blocks: Option<usize>,
    /// Where the buffers come from
    #[arg(long, value_name = "KIND", default_value = "library")]
    #[arg(value_parser = Tidy::<Allocator>::new())]
    pub(crate) alloc: Allocator,
    /// Timed iterations [default: as many as take --seconds]
    #[arg(short = 'n', long, value_parser = value_parser!(u64).range(1..))]
    pub(crate) iterations: Option<u64>,
    /// About how long the timed part of each test and size takes
    #[arg(long, value_name = "S", default_value = "0.25", conflicts_with = "iterations")]
    #[arg(value_parser = parse_seconds)]
    pub(crate) seconds: Duration,
    /// Iterations before the timed ones [default: a window or more, for a fifth of --seconds]
    #[arg(short, long)]
    pub(crate) warmup: Option<u64>,
    /// Operations in flight [default: 32 for bandwidth, within 1 GiB of buffers; else 1]
    #[arg(short = 'O', long)]
    pub(crate) window: Option<usize>,
    /// Give all operations in flight the same source and target, as ucx_perftest does
    #[arg(long)]
    pub(crate) reuse: bool,
    /// The CPU of this process, and that of the peer that it starts
    #[arg(short, long, value_name = "CPU[,CPU]", value_delimiter = ',')]
    #[arg(value_parser = |text: &str| text.trim().parse::<usize>())]
    pub(crate) cpus: Vec<usize>,
    /// Serve clients at HOST:PORT or unix:PATH until stopped
    #[arg(long, value_name = "ADDR", conflicts_with_all = CLIENT_OPTIONS)]
    pub(crate) listen: Option<String>,
    /// Use the listener at HOST:PORT or unix:PATH as the peer
    #[arg(long, value_name = "ADDR")]
    pub(crate) connect: Option<String>,
    /// The most memory that the listener, or the peer that is started, gives to tests
    #[arg(long, value_name = "SIZE", default_value = "8GiB", conflicts_with = "connect")]
    #[arg(value_parser = ferrolane::parse_size)]
    pub(crate) max_memory: usize,
    /// Keep this many more peers connected to both sides, doing nothing
    #[arg(long, value_name = "N", conflicts_with = "connect")]
    #[arg(value_parser = value_parser!(u16).range(..=1024))]
    pub(crate) idle_peers: Option<u16>,
    /// Have the peer fill its GPU with 200 us kernels meanwhile
    #[arg(long, conflicts_with = "listen")]
    pub(crate) busy_peer: bool,
    /// Also time a plain copy of as many bytes inside this process
    #[arg(long)]
    pub(crate) baseline: bool,
    /// Print one JSON object for each test and size
    #[arg(long, conflicts_with = "csv")]
    pub(crate) json: bool,
    /// Print comma-separated values
    #[arg(long)]
    pub(crate) csv: bool,
    /// Draw bandwidth and time against size
    #[arg(long, value_name = "FILE.svg")]
    pub(crate) plot: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) grids: crate::perf::grids::GridArgs,
    #[command(flatten)]
    pub(crate) files: FileArgs,
}

/// The client chooses the test, so a listener takes none of these.
const CLIENT_OPTIONS: [&str; 16] = [
    "tests",
    "memory",
    "sizes",
    "blocks",
    "alloc",
    "iterations",
    "seconds",
    "warmup",
    "window",
    "reuse",
    "connect",
    "idle_peers",
    "baseline",
    "json",
    "csv",
    "plot",
];

fn parse_seconds(text: &str) -> anyhow::Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.trim().parse()?)?)
}

/// Parses a [`ValueEnum`] whatever its letter case and the spaces around it.
#[derive(Clone)]
pub(crate) struct Tidy<E: ValueEnum + Send + Sync + 'static>(clap::builder::EnumValueParser<E>);

impl<E: ValueEnum + Send + Sync> Tidy<E> {
    pub(crate) fn new() -> Self {
        Self(clap::builder::EnumValueParser::new())
    }
}

impl<E: ValueEnum + Send + Sync> clap::builder::TypedValueParser for Tidy<E> {
    type Value = E;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &std::ffi::OsStr,
    ) -> Result<E, clap::Error> {
        let tidy = value.to_string_lossy().trim().to_ascii_lowercase();
        self.0.parse_ref(command, arg, tidy.as_ref())
    }

    fn possible_values(
        &self,
    ) -> Option<Box<dyn Iterator<Item = clap::builder::PossibleValue> + '_>> {
        self.0.possible_values()
    }
}

/// The memory types of the two sides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct MemoryPair {
    pub(crate) local: MemoryType,
    pub(crate) remote: MemoryType,
}

impl MemoryPair {
    pub(crate) fn both(memory: MemoryType) -> Self {
        Self { local: memory, remote: memory }
    }

    pub(crate) fn has(self, memory: MemoryType) -> bool {
        self.local == memory || self.remote == memory
    }

    pub(crate) fn is_host(self) -> bool {
        self == Self::both(MemoryType::Host)
    }
}

impl FromStr for MemoryPair {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        match text.split(',').collect::<Vec<_>>()[..] {
            [both] => Ok(Self::both(both.parse()?)),
            [local, remote] => Ok(Self { local: local.parse()?, remote: remote.parse()? }),
            _ => anyhow::bail!("give one memory type, or a local and a remote one"),
        }
    }
}

impl fmt::Display for MemoryPair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "local {} memory, remote {} memory", self.local, self.remote)
    }
}
