//! The part of `cufile.h` that we use. Codes are plain integers, since a newer library may return
//! any value.

use std::{
    error::Error as _,
    ffi::{c_int, c_uint, c_void},
    fs::File,
    sync::OnceLock,
};

use ferrolane_uct::{Reason, Refusal};
use libloading::Library;
use nix::libc::timespec;

use super::status::Status;

/// The versioned name, which is the only one in NVIDIA's wheels and run-time packages.
const LIBRARY: &str = "libcufile.so.0";
const MODULES: &str = "/proc/modules";

pub(super) const HANDLE_TYPE_OPAQUE_FD: c_int = 1;
pub(super) const BATCH: c_int = 1;
pub(super) const OPCODE_READ: c_int = 0;
pub(super) const OPCODE_WRITE: c_int = 1;
pub(super) const EVENT_WAITING: c_int = 0x01;
pub(super) const EVENT_PENDING: c_int = 0x02;
pub(super) const EVENT_COMPLETE: c_int = 0x10;
/// Both offsets and the size are known when a stream call is made.
pub(super) const STREAM_FIXED_ARGUMENTS: c_uint = 1 | 2 | 4;
pub(super) const PARAM_FORCE_COMPAT_MODE: c_int = 2;

/// A `CUfileHandle_t`, a `CUfileBatchHandle_t` or a `CUstream`.
pub(super) type Handle = usize;

/// `CUfileDescr_t`.
#[repr(C)]
pub(super) struct Descriptor {
    pub kind: c_int,
    pub handle: DescriptorHandle,
    pub fs_ops: usize,
}

/// The union of a descriptor and a pointer.
#[repr(C, align(8))]
pub(super) struct DescriptorHandle {
    pub fd: c_int,
    pub unused: c_int,
}

/// `CUfileDrvProps_t`.
#[derive(Default)]
#[repr(C)]
pub(super) struct Properties {
    pub nvfs_major_version: c_uint,
    pub nvfs_minor_version: c_uint,
    pub poll_thresh_size: usize,
    /// In KiB.
    pub max_direct_io_size: usize,
    pub status_flags: c_uint,
    pub control_flags: c_uint,
    pub feature_flags: c_uint,
    pub max_device_cache_size: c_uint,
    pub per_buffer_cache_size: c_uint,
    pub max_device_pinned_mem_size: c_uint,
    pub max_batch_io_size: c_uint,
    pub max_batch_io_timeout_msecs: c_uint,
    /// The call takes no size, so a newer library could write further.
    pub spare: [u64; 16],
}

/// `CUfileIOParams_t`.
#[repr(C)]
pub(super) struct BatchEntry {
    pub mode: c_int,
    pub base: usize,
    pub file_offset: i64,
    pub base_offset: i64,
    pub size: usize,
    pub file: Handle,
    pub opcode: c_int,
    pub cookie: usize,
}

/// `CUfileIOEvents_t`.
#[derive(Clone, Default)]
#[repr(C)]
pub(super) struct BatchEvent {
    pub cookie: usize,
    pub status: c_int,
    /// Declared unsigned, but negative on error.
    pub count: isize,
}

/// The file, the base address, the size, the file's offset and the base's offset.
pub(super) type DataCall = unsafe extern "C" fn(Handle, usize, usize, i64, i64) -> isize;
/// The same by pointers, then the place of the result, and the stream.
pub(super) type StreamCall = unsafe extern "C" fn(
    Handle,
    usize,
    *mut usize,
    *mut i64,
    *mut i64,
    *mut isize,
    Handle,
) -> Status;

/// Declares a table of entry points, which is there only if all of them are.
macro_rules! entry_points {
    ($(#[$doc:meta])* $table:ident { $($field:ident = $symbol:literal: $type:ty,)+ }) => {
        $(#[$doc])*
        pub(super) struct $table {
            $(pub $field: $type,)+
        }

        impl $table {
            /// The error is the first missing symbol.
            ///
            /// # Safety
            /// The library is cuFile, and stays loaded.
            unsafe fn resolve(library: &Library) -> Result<Self, &'static str> {
                // SAFETY: the types are those of `cufile.h`.
                unsafe { Ok(Self { $($field: *library.get($symbol).map_err(|_| $symbol)?,)+ }) }
            }
        }
    };
}

entry_points!(
    /// What no library may lack.
    Calls {
        driver_open = "cuFileDriverOpen": unsafe extern "C" fn() -> Status,
        driver_close = "cuFileDriverClose_v2": unsafe extern "C" fn() -> Status,
        handle_register = "cuFileHandleRegister":
            unsafe extern "C" fn(*mut Handle, *mut Descriptor) -> Status,
        handle_deregister = "cuFileHandleDeregister": unsafe extern "C" fn(Handle),
        buf_register = "cuFileBufRegister": unsafe extern "C" fn(usize, usize, c_int) -> Status,
        buf_deregister = "cuFileBufDeregister": unsafe extern "C" fn(usize) -> Status,
        read = "cuFileRead": DataCall,
        write = "cuFileWrite": DataCall,
    }
);

entry_points!(
    /// Batches.
    BatchCalls {
        set_up = "cuFileBatchIOSetUp": unsafe extern "C" fn(*mut Handle, c_uint) -> Status,
        submit = "cuFileBatchIOSubmit":
            unsafe extern "C" fn(Handle, c_uint, *mut BatchEntry, c_uint) -> Status,
        get_status = "cuFileBatchIOGetStatus":
            unsafe extern "C" fn(Handle, c_uint, *mut c_uint, *mut BatchEvent, *mut timespec) -> Status,
        cancel = "cuFileBatchIOCancel": unsafe extern "C" fn(Handle) -> Status,
        destroy = "cuFileBatchIODestroy": unsafe extern "C" fn(Handle),
    }
);

entry_points!(
    /// Since CUDA 12.2.
    StreamCalls {
        register = "cuFileStreamRegister": unsafe extern "C" fn(Handle, c_uint) -> Status,
        deregister = "cuFileStreamDeregister": unsafe extern "C" fn(Handle) -> Status,
        read = "cuFileReadAsync": StreamCall,
        write = "cuFileWriteAsync": StreamCall,
    }
);

entry_points!(
    /// What the open driver can do.
    PropertyCall {
        get = "cuFileDriverGetProperties": unsafe extern "C" fn(*mut Properties) -> Status,
    }
);

entry_points!(
    /// A thousand times the major version, and ten times the minor one.
    VersionCall {
        get = "cuFileGetVersion": unsafe extern "C" fn(*mut c_int) -> Status,
    }
);

entry_points!(
    /// Since CUDA 12.9.
    ParameterCall {
        get_bool = "cuFileGetParameterBool": unsafe extern "C" fn(c_int, *mut c_void) -> Status,
    }
);

pub(super) struct Api {
    pub calls: Calls,
    pub batches: Option<BatchCalls>,
    pub streams: Result<StreamCalls, Refusal>,
    pub properties: Option<PropertyCall>,
    pub parameters: Option<ParameterCall>,
    version: Option<VersionCall>,
    _library: Library,
}

impl Api {
    /// Loading the library starts nothing and writes no log. It is never unloaded.
    pub(super) fn load() -> Result<&'static Self, Refusal> {
        static API: OnceLock<Result<Api, Refusal>> = OnceLock::new();
        API.get_or_init(Self::resolve).as_ref().map_err(Refusal::clone)
    }

    /// Refuses where opening the driver would never return. cuFile 1, from 1.15 to 1.20 at least,
    /// reads the list of kernel modules until its end, even if it could not open it.
    pub(super) fn require_startable(&self) -> Result<(), Refusal> {
        let mut version = 0;
        if let Some(call) = &self.version {
            // SAFETY: the output is an integer, and the call needs no open driver.
            let _ = unsafe { (call.get)(&mut version) };
        }
        match File::open(MODULES) {
            Err(cause) if version < 2000 => {
                let message = format!("cuFile cannot start without {MODULES}: {cause}");
                Err(Refusal::new(Reason::NoLibrary, message)
                    .with_remedy("use the posix backend, or a kernel with loadable modules"))
            }
            _ => Ok(()),
        }
    }

    fn resolve() -> Result<Self, Refusal> {
        let too_old = |symbol| missing(format!("{LIBRARY} is too old: it lacks {symbol}"));
        // SAFETY: a library of this name is cuFile, whose initialisers ask nothing of their caller.
        // It is kept beside its entry points.
        unsafe {
            let library = Library::new(LIBRARY).map_err(|error| {
                missing(error.source().map_or_else(|| error.to_string(), ToString::to_string))
            })?;
            Ok(Self {
                calls: Calls::resolve(&library).map_err(too_old)?,
                batches: BatchCalls::resolve(&library).ok(),
                streams: StreamCalls::resolve(&library).map_err(too_old),
                properties: PropertyCall::resolve(&library).ok(),
                parameters: ParameterCall::resolve(&library).ok(),
                version: VersionCall::resolve(&library).ok(),
                _library: library,
            })
        }
    }
}

fn missing(message: String) -> Refusal {
    Refusal::new(Reason::NoLibrary, message)
        .with_remedy("install cuFile of CUDA 12.2 or later, and put it on LD_LIBRARY_PATH")
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    /// The figures are those of `cufile.h` 1.15.
    #[test]
    fn the_structures_are_laid_out_as_in_the_header() {
        assert_eq!(size_of::<Status>(), 8);
        assert_eq!((offset_of!(Descriptor, handle), size_of::<Descriptor>()), (8, 24));
        assert_eq!((offset_of!(BatchEntry, file), size_of::<BatchEntry>()), (40, 64));
        assert_eq!((offset_of!(BatchEvent, count), size_of::<BatchEvent>()), (16, 24));
        assert_eq!(offset_of!(Properties, status_flags), 24);
        assert_eq!(offset_of!(Properties, max_batch_io_size), 48);
    }
}
