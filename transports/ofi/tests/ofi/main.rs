//! The plugin on the installed libfabric. Without one, the cases that need it are skipped.
//!
//! | Variable | Runs, in place of the usual cases |
//! |---|---|
//! | `FERROLANE_TEST_OFI_ADAPTER` | the conformance suite on `PROVIDER:DEVICE`, such as `verbs:mlx5_0` |
//! | `FERROLANE_TEST_OFI_STRICT` | the cases for `strict.c`, which must be first in `LD_LIBRARY_PATH` |

mod conformance;
mod faults;
mod registrations;
mod workers;

use std::{env, path::PathBuf, process::ExitCode};

use ferrolane_harness::INTERFACE;

/// Cargo builds it beside the tests.
fn plugin_file() -> PathBuf {
    env::current_exe().expect("a test has a path").with_file_name("libferrolane_ofi.so")
}

fn main() -> ExitCode {
    ferrolane_harness::main(|suite| {
        if let Ok(adapter) = env::var("FERROLANE_TEST_OFI_ADAPTER") {
            let (provider, device) = adapter.split_once(':').expect("it is PROVIDER:DEVICE");
            conformance::add(
                suite,
                "adapter",
                &[("ofi_provider", provider), ("ofi_devices", device)],
            );
        } else if env::var_os("FERROLANE_TEST_OFI_STRICT").is_some() {
            conformance::add(
                suite,
                "strict",
                &[("ofi_provider", "tcp"), ("ofi_gpu_direct", "always")],
            );
            suite.group("workers", workers::add_gpu_direct);
            suite.group("faults", faults::add_injected);
            suite.group("registrations", registrations::add);
        } else {
            suite.all_with(
                |case| case.between_hosts().set("ofi_devices", INTERFACE),
                |suite| {
                    for (name, provider) in [("tcp", "tcp"), ("tcp_rxm", "tcp;ofi_rxm")] {
                        conformance::add(suite, name, &[("ofi_provider", provider)]);
                    }
                },
            );
            suite.group("workers", workers::add);
            suite.group("faults", faults::add);
        }
    })
}
