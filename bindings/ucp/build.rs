//! Links the library so that it can stand in for UCX's, and leaves it where the wheel finds it.

use std::{env, fs, os::unix::fs::symlink, path::PathBuf};

const FILE: &str = "libferrolane_ucp.so";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Cargo would pass `rustc-link-arg-cdylib` on to the Python extension, which depends on this crate.
    // The loader takes it for the `libucp.so.0` that a client needs. It is never unloaded, since its
    // threads and their destructors may outlast a `dlclose`.
    println!("cargo::rustc-link-arg=-Wl,-soname,libucp.so.0,-z,nodelete");
    // With its own unwinder it loads no `libgcc_s` ahead of a newer one that a program brings.
    println!("cargo::rustc-link-lib=static:+whole-archive,-bundle=gcc_eh");

    // Maturin packs a second library only from a build script's folder. The link dangles until
    // this crate has been built.
    let link = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join(FILE);
    _ = fs::remove_file(&link);
    symlink(format!("../../../deps/{FILE}"), link).expect("the folder is ours");
}
