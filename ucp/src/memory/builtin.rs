//! The built-in transports. No other file of this crate names one.

use std::sync::Arc;

use ferrolane_tl_cuda::{CudaCopy, CudaIpc};
use ferrolane_tl_host::{Cma, SelfTransport, Shm};
use ferrolane_tl_ofi::Ofi;
use ferrolane_tl_storage::{Cufile, Posix};
use ferrolane_tl_tcp::Tcp;

use crate::uct::{FileBackend, Transport};

/// The transport that drives RDMA adapters.
pub(crate) const RDMA: &str = "ofi";

/// The transports that a [`Context`](crate::Context) has unless its builder says otherwise.
pub fn builtin_transports() -> Vec<Arc<dyn Transport>> {
    vec![
        Arc::new(SelfTransport),
        Arc::new(Shm),
        Arc::new(Cma),
        Arc::new(Tcp),
        Arc::new(CudaCopy),
        Arc::new(CudaIpc),
        Arc::new(Ofi),
    ]
}

/// The file backends, in the order in which they are offered a file.
pub(crate) fn builtin_file_backends() -> Vec<Arc<dyn FileBackend>> {
    vec![Arc::new(Posix), Arc::new(Cufile::default())]
}
