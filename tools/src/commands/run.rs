//! `ferrolane run`, which becomes a program whose environment leads it to Ferrolane.

use std::{
    env,
    ffi::OsString,
    io,
    os::unix::{ffi::OsStringExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::mpi;
use crate::common::usage::Usage;

/// The folder of the Python package that has modules of NIXL's names.
const AS_NIXL: &str = "as-nixl";
/// The library whose soname is `libucp.so.0`.
const LIBUCP: &str = "libferrolane_ucp.so";

#[derive(Debug, clap::Args)]
pub(crate) struct RunArgs {
    /// The program to become, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// The program could not be started.
#[derive(Debug, thiserror::Error)]
#[error("cannot run `{}`", program.display())]
pub(crate) struct NotStarted {
    program: OsString,
    source: io::Error,
}

impl NotStarted {
    /// The exit status that a shell would give.
    pub(crate) fn status(&self) -> u8 {
        if self.source.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
    }
}

/// Returns only if it fails. `package` is the Python package that we are part of, if any.
pub(crate) fn run(args: &RunArgs, package: Option<&Path>) -> Result<()> {
    let beside_us = if package.is_some() { None } else { libucp_beside_us() };
    let package = package.map(PathBuf::from).or_else(package_of_python3);
    let libucp = beside_us.or_else(|| package.as_deref().and_then(libucp_in));
    if package.is_none() && libucp.is_none() {
        let why = "`run` needs Ferrolane's Python package or its libucp, and finds neither; \
            install the wheel or the C library, and use the `ferrolane` command that comes with it";
        return Err(Usage(why.into()).into());
    }
    let (program, arguments) = args.command.split_first().context("no program is named")?;
    let mut command = Command::new(program);
    if let Some(package) = package {
        prepend(&mut command, "PYTHONPATH", &package.join(AS_NIXL))?;
    }
    if let Some(libucp) = libucp {
        preload(&mut command, &libucp)?;
        mpi::choose_ucx(&mut command, arguments);
    }
    // This also gives SIGPIPE, which Rust and Python ignore, its default action back.
    let source = command.args(arguments).exec();
    Err(NotStarted { program: program.clone(), source }.into())
}

/// The paths that `variable` lists, but for `path`.
fn others(variable: &str, path: &Path) -> Vec<PathBuf> {
    // An empty list has no entries, whereas an empty entry is the working directory.
    let listed = env::var_os(variable).filter(|list| !list.is_empty());
    listed.iter().flat_map(env::split_paths).filter(|other| other != path).collect()
}

fn set_list(command: &mut Command, variable: &str, paths: &[PathBuf], ours: &Path) -> Result<()> {
    let list = env::join_paths(paths);
    command
        .env(variable, list.with_context(|| format!("{variable} cannot list {}", ours.display()))?);
    Ok(())
}

/// Makes `path` the first of the paths that `variable` lists.
fn prepend(command: &mut Command, variable: &str, path: &Path) -> Result<()> {
    set_list(command, variable, &[vec![path.into()], others(variable, path)].concat(), path)
}

/// Ours comes last, since a sanitizer's runtime must be the first.
fn preload(command: &mut Command, mut library: &Path) -> Result<()> {
    // A space would end the entry, so the loader must search for such a library.
    if let Some(folder) = library.parent().filter(|it| it.to_string_lossy().contains(' ')) {
        prepend(command, "LD_LIBRARY_PATH", folder)?;
        library = Path::new(LIBUCP);
    }
    let paths = [others("LD_PRELOAD", library), vec![library.into()]].concat();
    set_list(command, "LD_PRELOAD", &paths, library)
}

fn libucp_in(folder: &Path) -> Option<PathBuf> {
    Some(folder.join(LIBUCP)).filter(|it| it.is_file())
}

/// Where Cargo builds it, or where the C library's `install` puts it.
fn libucp_beside_us() -> Option<PathBuf> {
    let command = env::current_exe().ok()?;
    let folder = command.parent()?;
    libucp_in(folder).or_else(|| libucp_in(&folder.parent()?.join("libexec/ferrolane")))
}

/// Where the Python on the `PATH` has the package. Cargo installs the command without it.
fn package_of_python3() -> Option<PathBuf> {
    const FIND: &str = "import importlib.util, os, sys; \
        origin = importlib.util.find_spec('ferrolane').origin; \
        sys.stdout.buffer.write(b'\\0' + os.fsencode(os.path.dirname(origin)) + b'\\0')";
    // With -P, a folder named `ferrolane` in the working directory is not taken for it.
    let printed = Command::new("python3").args(["-P", "-c", FIND]).output().ok()?.stdout;
    // A `sitecustomize` may print too.
    let answer = printed.split(|&byte| byte == 0).nth(1)?;
    Some(PathBuf::from(OsString::from_vec(answer.into()))).filter(|it| it.join(AS_NIXL).is_dir())
}
