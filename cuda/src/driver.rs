//! Loading and initialising the driver, and finding out whether the program has done so.

use std::{
    error::Error as _,
    ffi::{c_int, c_void},
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::{
    Device, Error, Result,
    api::{Api, output},
};

/// The versioned name: a plain `libcuda.so` may be the toolkit's link-time stub.
const LIBRARY: &str = "libcuda.so.1";

static API: OnceLock<Api> = OnceLock::new();
static OUTCOME: OnceLock<Result<Driver>> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);

#[inline]
pub(crate) fn is_forked() -> bool {
    FORKED.load(Relaxed)
}

/// The driver, loaded and initialised. Initialising it creates no context on any GPU.
#[derive(Clone, Copy)]
pub struct Driver(pub(crate) &'static Api);

impl Driver {
    /// Loads and initialises the driver. Only the first call is slow, and its outcome is final.
    pub fn init() -> Result<Self> {
        if is_forked() {
            return Err(Error::Forked);
        }
        let start = || {
            let api = load(RTLD_LAZY)?;
            watch_for_forks();
            // SAFETY: zero is the only valid value of the flags.
            unsafe { api.cuInit(0) }.map(|()| Self(api))
        };
        OUTCOME.get_or_init(start).clone()
    }

    /// What [`Self::init`] gave, if it has been called. This touches no library and never blocks.
    pub fn outcome() -> Option<Result<Self>> {
        if is_forked() { Some(Err(Error::Forked)) } else { OUTCOME.get().cloned() }
    }

    /// The driver, if any code of this process has initialised it. This does not do so.
    pub fn if_initialised() -> Option<Self> {
        if is_forked() {
            return None;
        }
        if let Some(outcome) = OUTCOME.get() {
            return outcome.as_ref().ok().copied();
        }
        // Like nearly every call, this one fails before `cuInit`.
        Self(already_loaded()?).device_count().ok()?;
        Self::init().ok()
    }

    /// Whether this process was forked from one that had initialised the driver.
    #[inline]
    pub fn is_forked() -> bool {
        is_forked()
    }

    /// The number of visible GPUs.
    pub fn device_count(self) -> Result<u32> {
        // SAFETY: the output is an integer.
        Ok(unsafe { output(|count| self.0.cuDeviceGetCount(count)) }? as u32)
    }

    /// The visible GPU with this number.
    pub fn device(self, ordinal: u32) -> Result<Device> {
        let count = self.device_count()?;
        if ordinal >= count {
            return Err(Error::NoSuchDevice { ordinal, count });
        }
        // SAFETY: the output is an integer.
        let raw = unsafe { output(|device| self.0.cuDeviceGet(device, ordinal as c_int)) }?;
        Ok(Device { api: self.0, raw, ordinal })
    }

    /// Every visible GPU.
    pub fn devices(self) -> Result<Vec<Device>> {
        (0..self.device_count()?).map(|ordinal| self.device(ordinal)).collect()
    }
}

impl std::fmt::Debug for Driver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(LIBRARY)
    }
}

/// Loads the driver, and does not initialise it.
pub(crate) fn require_library() -> Result<()> {
    load(RTLD_LAZY).map(drop)
}

fn load(flags: c_int) -> Result<&'static Api> {
    if let Some(api) = API.get() {
        return Ok(api);
    }
    // SAFETY: the driver's initialisers ask nothing of their caller.
    let library = unsafe { Library::open(Some(LIBRARY), flags) }.map_err(|error| {
        Error::NoDriver(error.source().map_or_else(|| error.to_string(), ToString::to_string))
    })?;
    // SAFETY: a library of this name is the CUDA driver.
    Ok(API.get_or_init(|| unsafe { Api::resolve(library) }))
}

/// Asking the loader for an absent library searches the file system, so the answer is kept until
/// the process loads something new.
fn already_loaded() -> Option<&'static Api> {
    static ABSENT_AT: AtomicU64 = AtomicU64::new(u64::MAX);
    let loads = libraries_ever_loaded();
    if API.get().is_none() && ABSENT_AT.load(Relaxed) == loads {
        return None;
    }
    load(RTLD_LAZY | libc::RTLD_NOLOAD).inspect_err(|_| ABSENT_AT.store(loads, Relaxed)).ok()
}

fn libraries_ever_loaded() -> u64 {
    unsafe extern "C" fn read(info: *mut libc::dl_phdr_info, _: usize, out: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and `out` is `loads` below.
        unsafe { *out.cast() = (*info).dlpi_adds };
        1
    }
    let mut loads = 0u64;
    // SAFETY: the callback writes one `u64`, and stops the walk at its first object.
    unsafe { libc::dl_iterate_phdr(Some(read), (&raw mut loads).cast()) };
    loads
}

fn watch_for_forks() {
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
    }
    // SAFETY: the handler only stores to an atomic, which a forked child may do.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}
