//! The transport on the installed libfabric. Without one, the cases that need it are skipped.
//!
//! | Variable | Runs, in place of the usual cases |
//! |---|---|
//! | `FERROLANE_TEST_OFI_ADAPTER` | the conformance suite on `PROVIDER:DEVICES`, such as `verbs:mlx5_0` |
//! | `FERROLANE_TEST_OFI_DOUBLE` | the cases for `strict` or `posing`, whose C file must be first in `LD_LIBRARY_PATH` |

mod conformance;
mod faults;
mod posing;
mod registrations;
mod unasked;
mod workers;

use std::{env, process::ExitCode};

use ferrolane_harness::INTERFACE;

fn main() -> ExitCode {
    ferrolane_harness::main(|suite| {
        let double = env::var("FERROLANE_TEST_OFI_DOUBLE").unwrap_or_default();
        if let Ok(adapter) = env::var("FERROLANE_TEST_OFI_ADAPTER") {
            let (provider, device) = adapter.split_once(':').expect("it is PROVIDER:DEVICES");
            conformance::add(
                suite,
                "adapter",
                &[("ofi_provider", provider), ("ofi_devices", device)],
            );
        } else if double == "posing" {
            suite.group("posing", posing::add);
        } else if double == "strict" {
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
            suite.group("unasked", unasked::add);
        }
    })
}
