//! One case for each set of transports, and for each pair of memory types.

use std::env;

use ferrolane::MemoryType;

use crate::{Case, INTERFACE, Launch, Outcome, Pair, Suite, skip};

/// A value of `FERROLANE_TLS` that leaves different paths than the others do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TransportSet {
    /// Its part of a case's name.
    pub name: &'static str,
    /// The setting.
    pub tls: &'static str,
    /// The transports that may then carry payload between the two sides.
    pub carriers: &'static [&'static str],
}

impl TransportSet {
    /// The default.
    pub const ALL: Self = Self { name: "all", tls: "all", carriers: &["shm", "cma", "cuda_ipc"] };
    /// Shared memory alone.
    pub const SHM: Self = Self { name: "shm", tls: r"\shm,cuda_copy", carriers: &["shm"] };
    /// Cross-memory attach alone.
    pub const CMA: Self = Self { name: "cma", tls: "cma,shm:aux,cuda_copy", carriers: &["cma"] };
    /// TCP over loopback.
    pub const TCP: Self = Self { name: "tcp", tls: "tcp,cuda_copy", carriers: &["tcp"] };
    /// Two contexts of one process.
    pub const SELF: Self =
        Self { name: "self", tls: "self,cuda_copy", carriers: &["self", "cuda_copy"] };
    /// libfabric, [between hosts](Case::between_hosts). Its cases are skipped unless
    /// `FERROLANE_TEST_OFI` is `y`, or names adapters, which both sides then share.
    pub const OFI: Self = Self { name: "ofi", tls: "ofi,cuda_copy", carriers: &["ofi"] };
    /// Each of the above.
    pub const EACH: [Self; 6] = [Self::ALL, Self::SHM, Self::CMA, Self::TCP, Self::SELF, Self::OFI];

    /// Where the other side must run.
    pub fn launch(self) -> Launch {
        if self == Self::SELF { Launch::in_this_process() } else { Launch::new() }
    }

    /// With [`Self::SHM`] nothing reaches the heap, so a rendezvous there rightly warns.
    pub fn allow_heap_rendezvous() {
        crate::warnings::allow("a receive from host to host memory");
    }

    /// Both sides, for a case that was added for this set.
    #[track_caller]
    pub fn pair(self) -> Outcome<Pair> {
        Pair::new(&self.launch())
    }
}

impl Suite {
    /// Adds the case `SET::name`, whose processes all use that set.
    pub fn case_on(
        &mut self,
        set: TransportSet,
        name: impl std::fmt::Display,
        body: impl FnOnce() -> Outcome + 'static,
    ) -> &mut Case {
        let name = format!("{}::{name}", set.name);
        let devices = env::var("FERROLANE_TEST_OFI").ok().filter(|_| set == TransportSet::OFI);
        if set == TransportSet::OFI && devices.is_none() {
            return self.case(name, || skip("FERROLANE_TEST_OFI is not set"));
        }
        let body = move || {
            if set == TransportSet::SHM {
                TransportSet::allow_heap_rendezvous();
            }
            body()
        };
        let case = self.case(name, body).set("tls", set.tls);
        match devices.as_deref() {
            Some("y") => case.between_hosts().set("ofi_devices", INTERFACE),
            Some(adapters) => case.set("ofi_devices", adapters),
            None => case,
        }
    }

    /// Adds the case `SET::LOCAL_to_REMOTE` for each set and each pair of memory types.
    pub fn matrix(&mut self, body: fn(TransportSet, MemoryType, MemoryType) -> Outcome) {
        for set in TransportSet::EACH {
            for &local in MemoryType::ALL {
                for &remote in MemoryType::ALL {
                    self.case_on(set, format!("{local}_to_{remote}"), move || {
                        body(set, local, remote)
                    })
                    .gpu_if(!(local.is_host() && remote.is_host()));
                }
            }
        }
    }
}
