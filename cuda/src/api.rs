//! The driver's entry points.
//!
//! cudarc supplies the types, in the version that the program chooses. The symbols are the same for
//! every version, and a test build checks each signature against the bindings of CUDA 13.0.
//! cudarc's own functions are not called: they panic on a missing symbol, and return an enum that a
//! newer driver's status would not fit.
//!
//! While one thread of the program captures a graph, CUDA lets certain calls of any thread spoil
//! that capture. It does not say which, so those that query, wait, or get or release memory or code
//! are marked `[beside_captures]`, and are made in the relaxed capture mode.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    mem::offset_of,
    ptr,
};

use cudarc::driver::sys::*;
use libloading::os::unix::Library;

use crate::{Error, Result, Status, driver::is_forked, hook::OwnCall};

type ErrorText = unsafe extern "C" fn(Status, *mut *const c_char) -> Status;

macro_rules! check_signature {
    // cudarc has it only for CUDA 12. Every driver has it, unlike its successor.
    (cuStreamGetCaptureInfo_v2: $($type:ty),*) => {};
    // We pass a number, since CUDA 11 gives some of the names to other attributes.
    (cuDeviceGetAttribute: $($type:ty),*) => {};
    // We pass numbers, since the bindings of older toolkits lack the types.
    (cuFlushGPUDirectRDMAWrites: $($type:ty),*) => {};
    (cuMemGetHandleForAddressRange: $($type:ty),*) => {};
    ($name:ident: $($type:ty),*) => {
        #[cfg(test)]
        const _: unsafe fn($($type),*) -> CUresult = cudarc::driver::sys::$name;
    };
}

/// Fails the build if a version of the bindings lays a structure out in another way than the driver.
macro_rules! check_layouts {
    ($($type:ty: $size:literal $(, $($field:ident).+ at $offset:literal)*;)*) => {
        const _: () = {$(
            assert!(size_of::<$type>() == $size);
            $(assert!(offset_of!($type, $($field).+) == $offset);)*
        )*};
    };
}

check_layouts! {
    CUuuid: 16;
    CUipcMemHandle: 64;
    CUmemPoolPtrExportData: 64;
    CUmemLocation: 8, type_ at 0;
    CUmemAccessDesc: 12, location at 0, flags at 8;
    CUmemAllocationProp: 32, requestedHandleTypes at 4, location at 8,
        allocFlags.gpuDirectRDMACapable at 25;
    CUmemPoolProps: 88, allocType at 0, handleTypes at 4, location at 8;
    CUDA_MEMCPY2D: 128, srcDevice at 32, dstDevice at 88, WidthInBytes at 112;
    CUstreamBatchMemOpParams: 48, waitValue.address at 8, waitValue.flags at 24,
        writeValue.address at 8;
}

macro_rules! entry_points {
    ($($([$guard:ident])? $name:ident($($arg:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Api {
            $($name: Option<unsafe extern "C" fn($($type),*) -> Status>,)*
            error_text: Option<ErrorText>,
            _library: Library,
        }

        $(check_signature!($name: $($type),*);)*

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Api {
            /// # Safety
            /// `library` is a CUDA driver.
            pub(crate) unsafe fn resolve(library: Library) -> Self {
                // SAFETY: these are the driver's signatures, and `Self` keeps the library open.
                unsafe {
                    Self {
                        $($name: library.get(stringify!($name)).ok().map(|symbol| *symbol),)*
                        error_text: library.get("cuGetErrorString").ok().map(|symbol| *symbol),
                        _library: library,
                    }
                }
            }

            $(
                #[inline]
                pub(crate) unsafe fn $name(&self, $($arg: $type),*) -> Result<()> {
                    if is_forked() {
                        return Err(Error::Forked);
                    }
                    let Some(function) = self.$name else {
                        return Err(Error::MissingSymbol(stringify!($name)));
                    };
                    $(let _guard = self.$guard();)?
                    let _own = OwnCall::begin();
                    // SAFETY: the caller keeps to the entry point's documentation.
                    match unsafe { function($($arg),*) } {
                        Status::SUCCESS => Ok(()),
                        status => Err(self.failure(stringify!($name), status)),
                    }
                }
            )*
        }
    };
}

impl Api {
    #[cold]
    fn failure(&self, call: &'static str, status: Status) -> Error {
        // Polling meets this status all the time, and must not allocate.
        if status == Status::NOT_READY {
            return Error::Call { call, status, text: String::new() };
        }
        let mut text = ptr::null();
        // SAFETY: the driver stores null or the address of a static C string.
        let text = unsafe {
            self.error_text.map(|error_text| error_text(status, &mut text));
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        Error::Call { call, status, text: text.to_string_lossy().into_owned() }
    }
}

/// Runs a call that has one output, and returns that.
///
/// # Safety
/// All zeroes are a valid `T`.
#[inline]
pub(crate) unsafe fn output<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    // SAFETY: the caller vouches for the type.
    let mut value = unsafe { std::mem::zeroed() };
    call(&mut value)?;
    Ok(value)
}

/// One of the driver's opaque handles.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Handle<T>(pub(crate) T);

// SAFETY: the driver is thread-safe, and we never dereference a handle.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

entry_points! {
    cuInit(flags: c_uint);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: CUdevice);
    cuDeviceGetP2PAttribute(
        value: *mut c_int, attribute: CUdevice_P2PAttribute, from: CUdevice, to: CUdevice
    );

    cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, active: *mut c_int);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuDevicePrimaryCtxReset_v2(device: CUdevice);
    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxGetId(context: CUcontext, id: *mut u64);
    cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
    [beside_captures]
    cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);

    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    [beside_captures]
    cuMemAlloc_v2(address: *mut CUdeviceptr, len: usize);
    [beside_captures]
    cuMemAllocManaged(address: *mut CUdeviceptr, len: usize, flags: c_uint);
    [beside_captures]
    cuMemFree_v2(address: CUdeviceptr);
    [beside_captures]
    cuMemHostAlloc(address: *mut *mut c_void, len: usize, flags: c_uint);
    [beside_captures]
    cuMemFreeHost(address: *mut c_void);
    [beside_captures]
    cuMemHostRegister_v2(address: *mut c_void, len: usize, flags: c_uint);
    [beside_captures]
    cuMemHostUnregister(address: *mut c_void);
    cuMemHostGetDevicePointer_v2(mapped: *mut CUdeviceptr, address: *mut c_void, flags: c_uint);
    cuPointerGetAttributes(count: c_uint, attributes: *mut CUpointer_attribute,
        values: *mut *mut c_void, address: CUdeviceptr);
    [beside_captures]
    cuMemGetHandleForAddressRange(handle: *mut c_void, address: CUdeviceptr, len: usize,
        kind: c_uint, flags: u64);
    [beside_captures]
    cuFlushGPUDirectRDMAWrites(target: c_uint, scope: c_uint);

    [beside_captures]
    cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: CUdeviceptr);
    [beside_captures]
    cuIpcOpenMemHandle_v2(address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
    [beside_captures]
    cuIpcCloseMemHandle(address: CUdeviceptr);

    cuMemGetAllocationGranularity(granularity: *mut usize, properties: *const CUmemAllocationProp,
        option: CUmemAllocationGranularity_flags);
    [beside_captures]
    cuMemCreate(handle: *mut CUmemGenericAllocationHandle, len: usize,
        properties: *const CUmemAllocationProp, flags: u64);
    cuMemRetainAllocationHandle(handle: *mut CUmemGenericAllocationHandle, address: *mut c_void);
    [beside_captures]
    cuMemRelease(handle: CUmemGenericAllocationHandle);
    [beside_captures]
    cuMemAddressReserve(address: *mut CUdeviceptr, len: usize, alignment: usize, hint: CUdeviceptr,
        flags: u64);
    [beside_captures]
    cuMemAddressFree(address: CUdeviceptr, len: usize);
    [beside_captures]
    cuMemMap(address: CUdeviceptr, len: usize, offset: usize, handle: CUmemGenericAllocationHandle,
        flags: u64);
    [beside_captures]
    cuMemUnmap(address: CUdeviceptr, len: usize);
    [beside_captures]
    cuMemSetAccess(address: CUdeviceptr, len: usize, access: *const CUmemAccessDesc, count: usize);
    cuMemGetAccess(flags: *mut u64, location: *const CUmemLocation, address: CUdeviceptr);
    [beside_captures]
    cuMemExportToShareableHandle(shared: *mut c_void, handle: CUmemGenericAllocationHandle,
        kind: CUmemAllocationHandleType, flags: u64);
    [beside_captures]
    cuMemImportFromShareableHandle(handle: *mut CUmemGenericAllocationHandle, shared: *mut c_void,
        kind: CUmemAllocationHandleType);

    cuDeviceGetDefaultMemPool(pool: *mut CUmemoryPool, device: CUdevice);
    [beside_captures]
    cuMemPoolCreate(pool: *mut CUmemoryPool, properties: *const CUmemPoolProps);
    [beside_captures]
    cuMemPoolDestroy(pool: CUmemoryPool);
    [beside_captures]
    cuMemPoolSetAccess(pool: CUmemoryPool, access: *const CUmemAccessDesc, count: usize);
    [beside_captures]
    cuMemPoolGetAccess(flags: *mut CUmemAccess_flags, pool: CUmemoryPool,
        location: *mut CUmemLocation);
    [beside_captures]
    cuMemAllocFromPoolAsync(address: *mut CUdeviceptr, len: usize, pool: CUmemoryPool,
        stream: CUstream);
    [beside_captures]
    cuMemPoolExportToShareableHandle(shared: *mut c_void, pool: CUmemoryPool,
        kind: CUmemAllocationHandleType, flags: u64);
    [beside_captures]
    cuMemPoolImportFromShareableHandle(pool: *mut CUmemoryPool, shared: *mut c_void,
        kind: CUmemAllocationHandleType, flags: u64);
    [beside_captures]
    cuMemPoolExportPointer(data: *mut CUmemPoolPtrExportData, address: CUdeviceptr);
    [beside_captures]
    cuMemPoolImportPointer(address: *mut CUdeviceptr, pool: CUmemoryPool,
        data: *mut CUmemPoolPtrExportData);

    cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    cuStreamGetPriority(stream: CUstream, priority: *mut c_int);
    cuStreamBatchMemOp_v2(stream: CUstream, count: c_uint, entries: *mut CUstreamBatchMemOpParams,
        flags: c_uint);
    [beside_captures]
    cuStreamQuery(stream: CUstream);
    [beside_captures]
    cuStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuStreamWriteValue32_v2(stream: CUstream, address: CUdeviceptr, value: u32, flags: c_uint);
    cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream);
    cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: CUstream);
    cuMemcpyPeerAsync(
        to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext,
        len: usize, stream: CUstream
    );
    cuMemsetD8Async(address: CUdeviceptr, value: u8, len: usize, stream: CUstream);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    [beside_captures]
    cuEventQuery(event: CUevent);
    [beside_captures]
    cuEventSynchronize(event: CUevent);

    cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
    cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus);
    cuStreamGetCaptureInfo_v2(stream: CUstream, status: *mut CUstreamCaptureStatus, id: *mut u64,
        graph: *mut CUgraph, dependencies: *mut *const CUgraphNode, count: *mut usize);
    [beside_captures]
    cuGraphDestroy(graph: CUgraph);
    [beside_captures]
    cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    [beside_captures]
    cuGraphExecDestroy(executable: CUgraphExec);
    cuUserObjectCreate(object: *mut CUuserObject, data: *mut c_void, destroy: CUhostFn,
        references: c_uint, flags: c_uint);
    cuUserObjectRelease(object: CUuserObject, references: c_uint);
    cuGraphRetainUserObject(graph: CUgraph, object: CUuserObject, references: c_uint,
        flags: c_uint);

    [beside_captures]
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    [beside_captures]
    cuModuleUnload(module: CUmodule);
    [beside_captures]
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuLaunchKernel(function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared: c_uint, stream: CUstream,
        parameters: *mut *mut c_void, extra: *mut *mut c_void);
}
