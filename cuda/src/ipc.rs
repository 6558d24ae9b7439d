//! Sharing `cuMemAlloc` memory with another process.

use std::mem::transmute;

use cudarc::driver::sys::{CUipcMem_flags, CUipcMemHandle};

use crate::{Context, Result, api::output};

/// Names a whole allocation to other processes. Its own process cannot open it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IpcHandle(pub [u8; 64]);

impl IpcHandle {
    /// The handle of the allocation of `context` that starts at `address`.
    pub fn export(context: &Context, address: usize) -> Result<Self> {
        // SAFETY: the driver only looks the address up, and a handle is 64 plain bytes.
        context.with(|api| unsafe {
            let handle = output(|handle| api.cuIpcGetMemHandle(handle, address as u64))?;
            Ok(Self(transmute::<CUipcMemHandle, [u8; 64]>(handle)))
        })
    }
}

/// Another process's allocation, which stays in use until this is dropped.
#[derive(Debug)]
pub struct IpcMapping {
    context: Context,
    address: usize,
}

impl IpcMapping {
    /// Maps it into `context`, enabling peer access if it is on another GPU.
    pub fn open(context: &Context, handle: IpcHandle) -> Result<Self> {
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: a handle is 64 plain bytes that the driver checks; the output is an integer.
        let address = context.with(|api| unsafe {
            let handle = transmute::<[u8; 64], CUipcMemHandle>(handle.0);
            output(|address| api.cuIpcOpenMemHandle_v2(address, handle, flags))
        })?;
        Ok(Self { context: context.clone(), address: address as usize })
    }

    /// The allocation's first byte in this process.
    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for IpcMapping {
    fn drop(&mut self) {
        // SAFETY: we opened it, and close it only here.
        self.context.clean_up(|api| unsafe { api.cuIpcCloseMemHandle(self.address as u64) });
    }
}
