//! A UCP context.

use std::fmt::Write;

use crate::{mapping::Registry, request::Layout};

pub(crate) struct Context {
    pub core: ferrolane::Context,
    pub features: u64,
    pub requests: Layout,
    pub registry: Registry,
}

impl Context {
    /// The transports that work here, in the lines that Open MPI and UCXX look for.
    pub(crate) fn describe(&self) -> String {
        let mut text = format!("#\n# UCP context, on Ferrolane {}\n#\n", env!("CARGO_PKG_VERSION"));
        let working = self.core.transports().into_iter().filter(|it| it.refusal.is_none());
        for (index, transport) in working.enumerate() {
            let (name, device) = (&transport.name, device_of(&transport.name).to_string_lossy());
            _ = writeln!(text, "# resource {index} : md {index} dev 0 flags -- {name}/{device}");
        }
        text + "#\n"
    }
}

/// What to report as a transport's device. Ours choose theirs for each transfer.
pub(crate) fn device_of(transport: &str) -> &'static std::ffi::CStr {
    match transport {
        "self" | "shm" | "cma" => c"memory",
        "cuda_copy" | "cuda_ipc" => c"cuda",
        _ => c"network",
    }
}
