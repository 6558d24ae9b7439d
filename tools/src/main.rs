//! The `ferrolane` command.

use std::{env, process::Command, process::ExitCode};

fn main() -> ExitCode {
    ExitCode::from(ferrolane_tools::run(env::args_os(), &|| env::current_exe().map(Command::new)))
}
