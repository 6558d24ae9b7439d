//! Makes Open MPI and MPICH choose UCX, and leaves an MPI that has none as it is.

use std::{
    env,
    ffi::OsString,
    fs,
    os::unix::process::parent_id,
    path::{Path, PathBuf},
    process::Command,
};

/// These only raise UCX's rank. To name it would stop an Open MPI that lacks it.
const OPEN_MPI: [(&str, &str); 4] = [
    ("OMPI_MCA_pml_ucx_tls", "any"),
    ("OMPI_MCA_pml_ucx_devices", "any"),
    // Debian's configuration leaves UCX out of both.
    ("OMPI_MCA_pml", ""),
    ("OMPI_MCA_osc", "^pt2pt"),
];
const OPEN_MPI_LAUNCHERS: [&str; 5] = ["mpirun", "mpiexec", "orterun", "oshrun", "shmemrun"];
/// Open MPI refuses `-x` if this list of variables to pass on is set.
const PASSED_ON: &str = "OMPI_MCA_mca_base_env_list";

/// Sets the variables that the user has not. `command` has no arguments yet.
pub(super) fn choose_ucx(command: &mut Command, arguments: &[OsString]) {
    let program = PathBuf::from(command.get_program());
    let folder = match program.parent().filter(|it| !it.as_os_str().is_empty()) {
        Some(folder) => Some(folder.to_owned()),
        None => path().into_iter().find(|folder| folder.join(&program).is_file()),
    };
    let name = program.file_stem().unwrap_or_default();
    let is_of_open_mpi = folder.as_ref().is_some_and(|it| it.join("ompi_info").is_file());
    // Debian has both MPIs in one folder, and links that choose between them.
    let target = folder.as_ref().and_then(|it| it.join(program.file_name()?).canonicalize().ok());
    let is_hydra = target.is_some_and(|it| it.to_string_lossy().ends_with(".hydra"));
    if OPEN_MPI_LAUNCHERS.iter().any(|it| name == *it) && is_of_open_mpi && !is_hydra {
        pass_on(command, arguments);
    }
    let mut defaults = OPEN_MPI.to_vec();
    if env::var_os("MPIR_CVAR_NOLOCAL").is_none() || env::var_os("MPIR_CVAR_CH4_NETMOD").is_none() {
        // If we are a rank, our parent is MPICH's launcher.
        let parent = fs::read_link(format!("/proc/{}/exe", parent_id())).ok();
        let near = folder.into_iter().chain(parent.and_then(|it| Some(it.parent()?.to_owned())));
        let mut tools = near.chain(path()).map(|folder| folder.join("mpichversion"));
        if tools.find(|it| it.is_file()).is_some_and(|it| has_ucx(&it)) {
            // Without the second, MPICH keeps messages within a host to itself.
            defaults.extend([("MPIR_CVAR_CH4_NETMOD", "ucx"), ("MPIR_CVAR_NOLOCAL", "1")]);
        }
    }
    command.envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
}

fn path() -> Vec<PathBuf> {
    env::var_os("PATH").iter().flat_map(env::split_paths).collect()
}

/// An MPICH without it would refuse to start, or lose its shared memory.
fn has_ucx(mpichversion: &Path) -> bool {
    let printed = Command::new(mpichversion).arg("--device").output();
    printed.is_ok_and(|it| String::from_utf8_lossy(&it.stdout).contains("ucx"))
}

/// Open MPI gives the ranks on other hosts only its own variables, unless it is told of more.
fn pass_on(launcher: &mut Command, arguments: &[OsString]) {
    let ours = launcher.get_envs().map(|(name, _)| name.to_owned());
    let settings = env::vars_os().map(|(name, _)| name);
    let settings = settings.filter(|name| name.as_encoded_bytes().starts_with(b"FERROLANE_"));
    let names = Vec::from_iter(ours.chain(settings));
    // `-x` would reach only the first of several programs.
    let has_several = arguments.iter().any(|it| it == ":") && arguments.iter().all(|it| it != "-x");
    match env::var_os(PASSED_ON) {
        None if !has_several => launcher.args(names.into_iter().flat_map(|it| ["-x".into(), it])),
        listed => {
            launcher.env(PASSED_ON, [Vec::from_iter(listed), names].concat().join(";".as_ref()))
        }
    };
}
