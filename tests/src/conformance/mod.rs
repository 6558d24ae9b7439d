//! The `uct` contract, on every built-in transport.

use ferrolane::builtin_transports;
use ferrolane_harness::{
    Suite,
    conformance::{self, Reach},
};

pub(crate) fn add(suite: &mut Suite) {
    for transport in builtin_transports() {
        let reach = match transport.name() {
            "self" | "cuda_copy" => Reach::Process,
            "shm" | "cma" | "cuda_ipc" => Reach::Host,
            "tcp" => Reach::Network,
            // Its crate runs these cases, on each provider.
            "ofi" => continue,
            other => panic!("say here how far {other} reaches"),
        };
        conformance::add(suite, transport.clone(), reach);
        if transport.settings().iter().any(|setting| setting.name == "cuda_copy_mode") {
            conformance::add_with_setting(suite, transport, reach, ("cuda_copy_mode", "calls"));
        }
    }
}
