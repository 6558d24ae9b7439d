//! The `uct` contract, on every built-in transport.

use std::sync::Arc;

use ferrolane_harness::{
    Suite,
    conformance::{self, Reach},
};
use ferrolane_tl_cuda::{CudaCopy, CudaIpc};
use ferrolane_tl_host::{Cma, SelfTransport, Shm};
use ferrolane_tl_tcp::Tcp;

pub(crate) fn add(suite: &mut Suite) {
    suite.group("shm", |suite| conformance::add(suite, Arc::new(Shm), Reach::Host, &[]));
    suite.group("self", |s| conformance::add(s, Arc::new(SelfTransport), Reach::Process, &[]));
    suite.group("cma", |suite| conformance::add(suite, Arc::new(Cma), Reach::Host, &[]));
    suite.group("tcp", |suite| conformance::add(suite, Arc::new(Tcp), Reach::Network, &[]));
    for mode in ["kernel", "calls"] {
        let settings = &[("cuda_copy_mode", mode)];
        suite.group(format!("cuda_copy::{mode}"), |suite| {
            conformance::add(suite, Arc::new(CudaCopy), Reach::Process, settings);
        });
        suite.group(format!("cuda_ipc::{mode}"), |suite| {
            conformance::add(suite, Arc::new(CudaIpc), Reach::Host, settings);
        });
    }
}
