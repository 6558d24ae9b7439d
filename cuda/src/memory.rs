//! Plain device memory, managed memory and pinned host memory.
//!
//! New memory is not zeroed. A length of 0 gives one byte, so that it has an address.

use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP,
    CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_READ_ONLY,
    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED, CUmemAttach_flags,
};

use crate::{Context, Error, Result, api::output};

/// The size to ask the driver for, whose own rounding would overflow near `usize::MAX`.
pub(crate) fn request(len: usize) -> Result<usize> {
    if len > 1 << 56 { Err(Error::TooLarge) } else { Ok(len.max(1)) }
}

/// Memory from `cuMemAlloc` or `cuMemAllocManaged`. Dropping it waits for the GPU.
#[derive(Debug)]
pub struct DeviceMemory {
    context: Context,
    address: usize,
}

impl DeviceMemory {
    /// Allocates plain device memory, which has an [`IpcHandle`](crate::IpcHandle).
    pub fn new(context: &Context, len: usize) -> Result<Self> {
        let len = request(len)?;
        // SAFETY: the output is an integer.
        let address = context.with(|api| unsafe { output(|at| api.cuMemAlloc_v2(at, len)) })?;
        Ok(Self { context: context.clone(), address: address as usize })
    }

    /// Allocates managed memory.
    pub fn managed(context: &Context, len: usize) -> Result<Self> {
        let (len, flags) = (request(len)?, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32);
        // SAFETY: the output is an integer.
        let at =
            context.with(|api| unsafe { output(|at| api.cuMemAllocManaged(at, len, flags)) })?;
        Ok(Self { context: context.clone(), address: at as usize })
    }

    /// Its first byte.
    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: we allocated it, and free it only here.
        self.context.clean_up(|api| unsafe { api.cuMemFree_v2(self.address as u64) });
    }
}

/// Pinned host memory that every context reaches at the same address as the CPU.
///
/// It vanishes when the context is reset.
#[derive(Debug)]
pub struct PinnedMemory {
    context: Context,
    address: usize,
}

impl PinnedMemory {
    /// Allocates it.
    pub fn new(context: &Context, len: usize) -> Result<Self> {
        let (len, flags) = (request(len)?, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: the output is a pointer.
        let at = context.with(|api| unsafe { output(|at| api.cuMemHostAlloc(at, len, flags)) })?;
        Ok(Self { context: context.clone(), address: at as usize })
    }

    /// Its first byte.
    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: we allocated it, and free it only here.
        self.context.clean_up(|api| unsafe { api.cuMemFreeHost(self.address as *mut _) });
    }
}

/// Keeps host memory pinned, and mapped for every context.
#[derive(Debug)]
pub struct HostRegistration {
    context: Context,
    address: usize,
}

impl HostRegistration {
    /// Pins a range. One that the CPU may not write needs `read_only`.
    ///
    /// # Safety
    /// The range stays mapped until the registration is dropped.
    pub unsafe fn new(
        context: &Context,
        address: usize,
        len: usize,
        read_only: bool,
    ) -> Result<Self> {
        // A GPU that lacks the flag refuses it, even for a range that needs none.
        let has_flag = CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED;
        let read_only = read_only && context.device().attribute(has_flag)? != 0;
        let access = if read_only { CU_MEMHOSTREGISTER_READ_ONLY } else { 0 };
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | access;
        // SAFETY: the caller vouches for the range.
        context.with(|api| unsafe { api.cuMemHostRegister_v2(address as *mut _, len, flags) })?;
        Ok(Self { context: context.clone(), address })
    }
}

impl Drop for HostRegistration {
    fn drop(&mut self) {
        // SAFETY: we registered it, and undo that only here.
        self.context.clean_up(|api| unsafe { api.cuMemHostUnregister(self.address as *mut _) });
    }
}

impl Context {
    /// The address at which its kernels reach pinned host memory.
    pub fn mapped_address(&self, host: usize) -> Result<usize> {
        // SAFETY: the driver only looks the address up, and the output is an integer.
        self.with(|api| unsafe {
            Ok(output(|at| api.cuMemHostGetDevicePointer_v2(at, host as *mut _, 0))? as usize)
        })
    }
}
