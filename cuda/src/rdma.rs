//! What a network adapter needs of a GPU: a handle to its memory, and order for its writes.

use std::{
    ffi::c_int,
    ops::Range,
    os::fd::{FromRawFd, OwnedFd},
};

use crate::{Context, Result, api::output};

/// `CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER`.
const OWNER: u32 = 100;
/// `CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX`.
const CURRENT_CONTEXT: u32 = 0;
/// `CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD`.
const DMA_BUF: u32 = 1;

impl Context {
    /// Returns once its work sees what adapters have written to its memory.
    pub fn flush_rdma_writes(&self) -> Result<()> {
        // SAFETY: it takes no pointer.
        self.with(|api| unsafe { api.cuFlushGPUDirectRDMAWrites(CURRENT_CONTEXT, OWNER) })
    }

    /// A dma-buf of its device memory. Both ends of the range are multiples of the host's page size.
    pub fn dma_buf(&self, range: Range<usize>) -> Result<OwnedFd> {
        let (start, len) = (range.start as u64, range.len());
        // SAFETY: the driver checks the range, and stores a new descriptor that nobody else owns.
        self.with(|api| unsafe {
            let export = |fd: *mut c_int| {
                api.cuMemGetHandleForAddressRange(fd.cast(), start, len, DMA_BUF, 0)
            };
            output(export).map(|fd| OwnedFd::from_raw_fd(fd))
        })
    }
}
