//! How the library is linked. The Python tests beside this file run UCX's clients on it.

use std::{env, process::Command};

#[test]
fn it_has_the_name_of_ucxs_and_needs_only_the_c_library() {
    let library = env::current_exe().unwrap().with_file_name("libferrolane_ucp.so");
    let printed = Command::new("readelf").arg("--dynamic").arg(library).output().unwrap();
    let printed = String::from_utf8(printed.stdout).unwrap();
    let named = |tag| printed.lines().filter(move |line| line.contains(tag));
    assert!(named("(SONAME)").any(|line| line.ends_with("[libucp.so.0]")), "{printed}");
    let of_glibc = ["[libc.", "[libm.", "[libdl.", "[librt.", "[libpthread.", "[libutil.", "[ld-"];
    for needed in named("(NEEDED)") {
        assert!(of_glibc.iter().any(|name| needed.contains(name)), "{needed}");
    }
}
