//! The `ferrolane` command, which `docs/cli.md` describes.
//!
//! The library is internal: the Python package embeds it, and it may change in any release.

mod cli;
mod control;
mod cpus;
mod explain;
mod files;
mod info;
mod link;
mod memory;
mod output;
mod peer;
mod perf;
mod server;

use std::{ffi::OsString, io, process::Command};

use clap::Parser;
use ferrolane::ErrorKind;

use crate::cli::{Cli, Subcommand, Usage};

/// Makes a command that runs [`run`] in a new process, on the arguments that are added to it.
pub type Relaunch<'a> = &'a dyn Fn() -> io::Result<Command>;

/// Runs a command line, whose first word is the program's name, and returns the exit status:
/// 0 on success, 1 for a failed run, 2 for bad usage or configuration.
pub fn run(args: impl IntoIterator<Item = OsString>, relaunch: Relaunch<'_>) -> u8 {
    let cli = match Cli::try_parse_from(args) {
        Ok(cli) => cli,
        Err(error) => {
            // A closed stream leaves nowhere to complain.
            let _ = error.print();
            return if error.use_stderr() { 2 } else { 0 };
        }
    };
    output::show_warnings(matches!(cli.command, Subcommand::Peer(_)));
    let outcome = match cli.command {
        Subcommand::Info(args) => info::run(&args),
        Subcommand::Explain(args) => explain::run(&args, relaunch),
        Subcommand::Perf(args) => perf::run(&args, relaunch),
        Subcommand::Peer(role) => peer::run(role),
    };
    match outcome {
        Ok(()) => 0,
        Err(error) if error.is::<output::ReaderLeft>() => 0,
        Err(error) => {
            output::remark(format_args!("error: {error:#}"));
            let kind = error.downcast_ref().map(ferrolane::Error::kind);
            if error.is::<Usage>() || kind == Some(ErrorKind::Config) { 2 } else { 1 }
        }
    }
}
