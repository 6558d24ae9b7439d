//! The options of `ferrolane perf`.

use std::{net::Ipv6Addr, path::PathBuf, time::Duration};

use clap::{Args, ValueEnum, value_parser};
use ferrolane::{Context, MemoryType};

use super::grid_args::GridArgs;
use crate::{
    commands::{MEMORY_HELP, file_args::FileArgs},
    common::{
        memory::{self, Allocator},
        output::remark,
        usage::{LenientEnum, Usage},
    },
    report::Format,
    spec::{Length, MemoryPair, Test},
};

/// The default of ucx_perftest.
const UCX_PORT: u16 = 13337;

#[derive(Debug, Args)]
pub(crate) struct PerfArgs {
    /// Use the listener on this host as the peer, as ucx_perftest does
    #[arg(conflicts_with_all = ["listen", "connect", "max_memory", "idle_peers"])]
    host: Option<String>,
    /// The port of HOST [default: 13337]; with no HOST, serve clients at this port
    #[arg(short, long, conflicts_with_all = ["listen", "connect"])]
    pub(super) port: Option<u16>,
    /// What to measure; ucx_perftest's names work too [default: put_bw,get_bw]
    #[arg(short, long = "test", value_name = "TEST", value_delimiter = ',')]
    #[arg(value_parser = LenientEnum::<Test>::new())]
    pub(super) tests: Vec<Test>,
    #[arg(short, long, value_name = "TYPE[,TYPE]", help = MEMORY_HELP)]
    pub(super) memory: Option<MemoryPair>,
    /// Bytes per operation or block, as 4096, 4k, 4KiB or 1.5M
    /// [default: a sweep for bandwidth, 8 for latency, 4k for lists]
    #[arg(short, long = "size", value_name = "SIZE[,SIZE...]", value_delimiter = ',')]
    #[arg(value_parser = ferrolane::parse_size)]
    pub(super) sizes: Vec<usize>,
    /// Blocks in each transfer of list_put and list_get [default: 4096]
    #[arg(long, value_name = "N")]
    pub(super) blocks: Option<usize>,
    /// Where the buffers come from
    #[arg(long, value_name = "KIND", default_value = "library")]
    #[arg(value_parser = LenientEnum::<Allocator>::new())]
    pub(super) alloc: Allocator,
    /// Timed iterations [default: as many as take --seconds]
    #[arg(short = 'n', long, value_parser = value_parser!(u64).range(1..))]
    iterations: Option<u64>,
    /// About how long the timed part of each test and size takes
    #[arg(long, value_name = "S", default_value = "0.25", conflicts_with = "iterations")]
    #[arg(value_parser = parse_seconds)]
    pub(super) seconds: Duration,
    /// Iterations before the timed ones [default: a window or more, for a fifth of --seconds]
    #[arg(short, long)]
    warmup: Option<u64>,
    /// Operations in flight [default: 32 for bandwidth, within 1 GiB of buffers; else 1]
    #[arg(short = 'O', long)]
    pub(super) window: Option<usize>,
    /// Give all operations in flight the same source and target, as ucx_perftest does
    #[arg(long)]
    pub(super) reuse: bool,
    /// The CPU of this process, and that of the peer that it starts
    #[arg(short, long, value_name = "CPU[,CPU]", value_delimiter = ',')]
    #[arg(value_parser = |text: &str| text.trim().parse::<usize>())]
    pub(super) cpus: Vec<usize>,
    /// Serve clients at HOST:PORT or unix:PATH until stopped
    #[arg(long, value_name = "ADDR", conflicts_with_all = CLIENT_OPTIONS)]
    pub(super) listen: Option<String>,
    /// Use the listener at HOST:PORT or unix:PATH as the peer
    #[arg(long, value_name = "ADDR")]
    pub(super) connect: Option<String>,
    /// The most memory that the listener, or the peer that is started, gives to tests
    #[arg(long, value_name = "SIZE", default_value = "8GiB", conflicts_with = "connect")]
    #[arg(value_parser = ferrolane::parse_size)]
    pub(super) max_memory: usize,
    /// Keep this many more peers connected to both sides, doing nothing
    #[arg(long, value_name = "N", conflicts_with = "connect")]
    #[arg(value_parser = value_parser!(u16).range(..=1024))]
    pub(super) idle_peers: Option<u16>,
    /// Have the peer fill its GPU with 200 us kernels meanwhile
    #[arg(long, conflicts_with = "listen")]
    pub(super) busy_peer: bool,
    /// Run a stand-in for a model's step on this process's GPU meanwhile, and time it too
    #[arg(long, conflicts_with = "listen")]
    pub(super) beside_compute: bool,
    /// Also time a plain copy of as many bytes inside this process
    #[arg(long)]
    pub(super) baseline: bool,
    /// Measure every pair of a local and a remote GPU [default test: put_bw at 64 MiB]
    #[arg(long, conflicts_with_all = ["listen", "beside_compute", "baseline", "plot"])]
    pub(super) matrix: bool,
    /// Print only the final results, and no progress
    #[arg(short = 'f', long = "final")]
    pub(super) only_final: bool,
    /// Print one JSON object for each test and size
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print comma-separated values
    #[arg(long)]
    csv: bool,
    /// Draw bandwidth and time against size
    #[arg(long, value_name = "FILE.svg")]
    pub(super) plot: Option<PathBuf>,
    #[command(flatten)]
    pub(super) grids: GridArgs,
    #[command(flatten)]
    pub(super) files: FileArgs,
}

impl PerfArgs {
    /// Turns `HOST` and `-p` into `--connect`, or into `--listen` on every interface.
    pub(super) fn resolve_address(&mut self) -> Result<(), Usage> {
        let port = self.port.unwrap_or(UCX_PORT);
        let Some(host) = self.host.as_deref().map(str::trim) else {
            self.listen = self.port.map(|port| format!("*:{port}")).or(self.listen.take());
            return Ok(());
        };
        // A zone may follow the address, and a port may follow that.
        let (ip, zone) = host.split_once('%').unwrap_or((host, ""));
        let is_bare_v6 = ip.parse::<Ipv6Addr>().is_ok() && !zone.contains(':');
        self.connect = Some(if Test::from_str(host, true).is_ok() {
            return Err(Usage(format!("{host} is a test and no host: write -t {host}")));
        } else if is_bare_v6 {
            format!("[{host}]:{port}")
        } else if !host.contains(':') || host.ends_with(']') {
            format!("{host}:{port}")
        } else if self.port.is_none() {
            host.into()
        } else {
            return Err(Usage(format!("{host} is a whole address, so it takes no -p")));
        });
        Ok(())
    }

    pub(super) fn length(&self) -> Length {
        Length { warmup: self.warmup, iterations: self.iterations, time: self.seconds }
    }

    pub(super) fn format(&self) -> Format {
        match (self.json, self.csv) {
            (true, _) => Format::Json,
            (_, true) => Format::Csv,
            _ => Format::Table,
        }
    }

    /// The memory type of a test that has just one: `asked`, or else the GPU's if there is one.
    pub(super) fn memory_type(&self, context: &Context, asked: Option<MemoryType>) -> MemoryType {
        match asked {
            Some(memory) => memory,
            None if self.alloc.needs_cuda() || memory::has_gpu(context) => MemoryType::Cuda,
            None => {
                remark(
                    "note: no GPU is usable (`ferrolane info` says why), so this uses host memory",
                );
                MemoryType::Host
            }
        }
    }

    pub(super) fn check_allocator(&self, memory: MemoryType) -> Result<(), Usage> {
        if self.alloc.needs_cuda() && memory != MemoryType::Cuda {
            return Err(Usage("--alloc vmm and --alloc pool need cuda memory".into()));
        }
        Ok(())
    }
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
