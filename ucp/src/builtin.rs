//! The built-in transports. No other file of this crate names one.

use std::sync::Arc;

use ferrolane_tl_cuda::{CudaCopy, CudaIpc};
use ferrolane_tl_host::{Cma, SelfTransport, Shm};
use ferrolane_tl_tcp::Tcp;

use crate::uct::Transport;

/// The transports that a [`Context`](crate::Context) has unless its builder says otherwise.
pub fn builtin_transports() -> Vec<Arc<dyn Transport>> {
    vec![
        Arc::new(SelfTransport),
        Arc::new(Shm),
        Arc::new(Cma),
        Arc::new(Tcp),
        Arc::new(CudaCopy),
        Arc::new(CudaIpc),
    ]
}
