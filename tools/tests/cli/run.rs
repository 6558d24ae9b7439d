//! `run`, in the command that Cargo installs. The Python package's tests cover what it imports.

use std::{env, fs, os::unix::process::ExitStatusExt, process::Command};

use tempfile::TempDir;

use crate::support::Run;

/// A folder with as much of the Python package as the command looks at.
fn site_packages() -> TempDir {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::create_dir_all(folder.path().join("ferrolane/as-nixl")).unwrap();
    fs::write(folder.path().join("ferrolane/__init__.py"), "").unwrap();
    fs::write(folder.path().join("sitecustomize.py"), "print('hello')").unwrap();
    folder
}

/// The command is in `bin` of that folder, so it finds no library that Cargo has built.
fn run(site: &TempDir, program: &[&str]) -> Command {
    let installed = site.path().join("bin/ferrolane");
    if !installed.exists() {
        fs::create_dir(site.path().join("bin")).unwrap();
        fs::hard_link(env!("CARGO_BIN_EXE_ferrolane"), &installed).unwrap();
    }
    let mut command = Command::new(installed);
    command.env_clear().env("PATH", env::var_os("PATH").unwrap()).env("PYTHONPATH", site.path());
    command.arg("run").args(program);
    command
}

/// A C install, with an empty library and no Python package. Its `bin` gets these shell scripts.
fn c_install(tools: &[(&str, &str)]) -> TempDir {
    let site = site_packages();
    fs::remove_dir(site.path().join("ferrolane/as-nixl")).unwrap();
    fs::create_dir_all(site.path().join("libexec/ferrolane")).unwrap();
    let library = site.path().join("libexec/ferrolane/libferrolane_ucp.so");
    Command::new("cc").args(["-shared", "-x", "c", "/dev/null", "-o"]).arg(library).exits(0);
    run(&site, &["true"]).exits(0);
    for (name, script) in tools {
        // A file that this process has had open for writing may be busy in a child of another test.
        let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#;
        Command::new("sh")
            .args(["-c", write])
            .arg(site.path().join("bin").join(name))
            .arg(script)
            .exits(0);
    }
    site
}

#[test]
fn libucp_needs_no_python_package() {
    let site = c_install(&[]);
    let show = ["printenv", "LD_PRELOAD", "OMPI_MCA_pml", "OMPI_MCA_pml_ucx_tls", "PYTHONPATH"];
    let mut command = run(&site, &show);
    let printed = command.env("LD_PRELOAD", "libm.so.6").env("OMPI_MCA_pml", "ob1").exits(0);
    let site = site.path().display();
    let library = format!("{site}/libexec/ferrolane/libferrolane_ucp.so");
    assert_eq!(printed.stdout, format!("libm.so.6:{library}\nob1\nany\n{site}\n"));
}

#[test]
fn only_an_mpich_with_ucx_is_told_to_use_it() {
    for (device, expected) in [("echo ch4:ofi ucx", "ucx 1\n"), ("echo ch4:ofi", "\n")] {
        let mpiexec = ("mpiexec", "echo $MPIR_CVAR_CH4_NETMOD $MPIR_CVAR_NOLOCAL $*");
        let site = c_install(&[("mpichversion", device), mpiexec]);
        let launcher = site.path().join("bin/mpiexec");
        assert_eq!(run(&site, &[launcher.to_str().unwrap()]).exits(0).stdout, expected);
    }
}

#[test]
fn open_mpi_passes_our_variables_on() {
    const LIST: &str = "OMPI_MCA_mca_base_env_list";
    let site = c_install(&[("ompi_info", ""), ("mpirun", &format!("echo ${LIST} $*"))]);
    let launcher = site.path().join("bin/mpirun");
    let mpirun = || run(&site, &[launcher.to_str().unwrap(), "app"]);
    let printed = mpirun().env("FERROLANE_SPIN", "0").exits(0);
    assert_eq!(printed.stdout, "-x LD_PRELOAD -x FERROLANE_SPIN app\n");
    assert_eq!(mpirun().env(LIST, "A=1").exits(0).stdout, "A=1;LD_PRELOAD app\n");
    assert_eq!(mpirun().args([":", "other"]).exits(0).stdout, "LD_PRELOAD app : other\n");
}

#[test]
fn it_finds_the_package_through_python() {
    let site = site_packages();
    let printed = run(&site, &["--", "printenv", "PYTHONPATH"]).exits(0);
    assert_eq!(printed.stdout, format!("{0}/ferrolane/as-nixl:{0}\n", site.path().display()));
}

#[test]
fn without_the_package_and_libucp_nothing_runs() {
    let site = site_packages();
    fs::remove_dir(site.path().join("ferrolane/as-nixl")).unwrap();
    let echo = || run(&site, &["/bin/echo", "ran"]);
    for printed in [echo().exits(2), echo().env("PATH", site.path()).exits(2)] {
        assert!(printed.stdout.is_empty() && printed.stderr.contains("install the wheel"));
    }
}

#[test]
fn the_status_is_the_programs_or_a_shells() {
    let site = site_packages();
    run(&site, &["sh", "-c", "exit 7"]).exits(7);
    let piped = run(&site, &["sh", "-c", "kill -PIPE $$"]).status().unwrap();
    assert_eq!(piped.signal(), Some(libc::SIGPIPE));
    assert!(run(&site, &["/no/such"]).exits(127).stderr.contains("cannot run `/no/such`"));
    run(&site, &["/dev/null"]).exits(126);
    run(&site, &[]).exits(2);
}
