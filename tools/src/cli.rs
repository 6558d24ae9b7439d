//! The top of the command line, which dispatches to a subcommand.

use std::path::Path;

use anyhow::Result;
use clap::Parser;

use crate::{
    commands::{
        explain::{self, ExplainArgs},
        info::{self, InfoArgs},
        perf::{self, PerfArgs},
        run::{self, RunArgs},
    },
    common::output,
    remote::{self, PeerRole, Relaunch},
};

/// Moves bytes between the GPU and host memory of different processes.
#[derive(Debug, Parser)]
#[command(name = "ferrolane", bin_name = "ferrolane", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Subcommand,
}

#[derive(Debug, clap::Subcommand)]
enum Subcommand {
    /// List the transports and devices of this machine
    Info(InfoArgs),
    /// Show which path each operation takes, and why not the others
    Explain(ExplainArgs),
    /// Measure bandwidth and latency, and check the bytes that arrive
    Perf(Box<PerfArgs>),
    /// Run a program, and all its children, with Ferrolane as `nixl` and as UCX
    Run(RunArgs),
    /// The processes that the other commands start
    #[command(subcommand, hide = true)]
    Peer(PeerRole),
}

impl Cli {
    pub(crate) fn run(self, relaunch: Relaunch<'_>, package: Option<&Path>) -> Result<()> {
        output::show_warnings(matches!(self.command, Subcommand::Peer(_)));
        match self.command {
            Subcommand::Info(args) => info::run(&args),
            Subcommand::Explain(args) => explain::run(&args, relaunch),
            Subcommand::Perf(args) => perf::run(*args, relaunch),
            Subcommand::Run(args) => run::run(&args, package),
            Subcommand::Peer(role) => remote::run_peer(role),
        }
    }
}
