//! Loads libfabric, and owns its objects.

use std::{
    any::type_name,
    env,
    ffi::{CStr, c_char, c_int},
    fmt,
    mem::zeroed,
    ptr::{NonNull, null, null_mut},
    sync::OnceLock,
};

use ferrolane_uct::{Error, ErrorKind, Reason, Refusal, Result, add_variable, plugin::warn_later};
use nix::errno::Errno;

use super::sys::{FI_ENOKEY, Ptr, fi_fabric_attr, fi_info, fid, fid_fabric};

const FILE: &str = "libfabric.so.1";
const OLDEST: u32 = 1 << 16 | 17;
/// The newest version of the interface that this was written against.
const NEWEST: u32 = WITH_DMA_BUF;
const WITH_DMA_BUF: u32 = 1 << 16 | 20;

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;

/// libfabric's few real functions. It is never unloaded.
pub(crate) struct Library {
    /// The version of the interface that we ask for.
    pub(super) version: u32,
    /// Its registration cache is on, since it had been started before us or the user wants that.
    pub has_cache: bool,
    pub(super) getinfo: GetInfo,
    pub(super) dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub(super) freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub(super) fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, Ptr) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    _file: libloading::Library,
}

impl Library {
    pub(crate) fn get() -> Result<&'static Self, Refusal> {
        static LIBRARY: OnceLock<Result<Library, Refusal>> = OnceLock::new();
        let library = LIBRARY.get_or_init(|| {
            let missing = |why| {
                Refusal::new(Reason::NoDevice, why).with_remedy(
                    "install libfabric 1.17 or later, or name its folder in LD_LIBRARY_PATH",
                )
            };
            match keeping_signal_handlers(Self::load) {
                Ok(library) if library.version >= OLDEST => Ok(library),
                Ok(old) => Err(missing(format!("libfabric 1.{} is too old", old.version as u16))),
                Err(error) => {
                    let cause = std::error::Error::source(&error).unwrap_or(&error);
                    Err(missing(format!("libfabric cannot be loaded: {cause}")))
                }
            }
        });
        library.as_ref().map_err(Refusal::clone)
    }

    pub(super) fn takes_dma_bufs(&self) -> bool {
        self.version >= WITH_DMA_BUF
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: these are the functions' types in every version of this soname, and the file
        // stays loaded beside the pointers.
        unsafe {
            let file = libloading::Library::new(FILE)?;
            Ok(Self {
                version: file.get::<unsafe extern "C" fn() -> u32>("fi_version")?().min(NEWEST),
                has_cache: start_without_cache(&file)?,
                getinfo: *file.get("fi_getinfo")?,
                dupinfo: *file.get("fi_dupinfo")?,
                freeinfo: *file.get("fi_freeinfo")?,
                fabric: *file.get("fi_fabric")?,
                strerror: *file.get("fi_strerror")?,
                _file: file,
            })
        }
    }
}

/// Starts libfabric with its registration cache off if that is still possible, and says whether the
/// cache is on all the same. It reads that setting once, and only from the environment.
///
/// # Safety
/// `file` is libfabric.
unsafe fn start_without_cache(file: &libloading::Library) -> Result<bool, libloading::Error> {
    const NAME: &CStr = c"FI_MR_CACHE_MAX_COUNT";
    // SAFETY: these are the functions' types, and the setting is a `size_t`. Our variable is the
    // last one, so removing it moves no other under a thread that reads them.
    unsafe {
        let get = file
            .get::<unsafe extern "C" fn(Ptr, *const c_char, *mut usize) -> c_int>("fi_param_get")?;
        let list =
            file.get::<unsafe extern "C" fn(*mut Ptr, *mut c_int) -> c_int>("fi_getparams")?;
        let free = file.get::<unsafe extern "C" fn(Ptr)>("fi_freeparams")?;
        let mut count = usize::MAX;
        let mut read = || get(null_mut(), c"mr_cache_max_count".as_ptr(), &mut count);
        // It knows of no setting until it has started.
        let is_ours = read() == -libc::ENOENT && env::var_os(&*NAME.to_string_lossy()).is_none();
        if is_ours {
            add_variable(c"FI_MR_CACHE_MAX_COUNT=0");
        }
        // This is the cheapest call that starts it.
        let mut settings = null_mut();
        if list(&mut settings, &mut 0) == 0 && !settings.is_null() {
            free(settings);
        }
        read();
        if is_ours {
            libc::unsetenv(NAME.as_ptr());
        }
        Ok(count != 0)
    }
}

/// Debian's libfabric depends on a library that takes over the fatal signals when it is loaded.
fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM, sigaction};
    let before = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM].map(|signal| {
        // SAFETY: zeros are a valid `sigaction`, and this call only reads the disposition.
        unsafe {
            let mut action = zeroed();
            sigaction(signal, null(), &mut action);
            (signal, action)
        }
    });
    let loaded = load();
    for (signal, action) in before {
        // SAFETY: it puts back what the program had.
        unsafe { sigaction(signal, &action, null_mut()) };
    }
    loaded
}

/// One of libfabric's error numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Code(pub c_int);

impl Code {
    pub(crate) const AGAIN: Self = Self(libc::EAGAIN);

    #[inline]
    pub(super) fn check(status: isize) -> Result<usize, Self> {
        usize::try_from(status).map_err(|_| Self(-status as c_int))
    }

    /// Whether this process has run out of something.
    pub(crate) fn is_exhaustion(self) -> bool {
        matches!(self.0, libc::ENOMEM | libc::EMFILE | libc::ENFILE)
    }

    /// The failure of a local call. `action` completes "cannot ...".
    #[cold]
    pub(crate) fn cannot(self, action: &str) -> Error {
        let kind = if self.is_exhaustion() { ErrorKind::OutOfResources } else { ErrorKind::Io };
        let hint = match self.0 {
            libc::ENOMEM => {
                ", which is also its word for a lack of descriptors or of locked memory"
            }
            _ => "",
        };
        Error::new(kind, format!("libfabric cannot {action}: {self}{hint}"))
    }

    /// The failure of an operation on its way to a peer.
    #[cold]
    pub(crate) fn in_transit(self) -> Error {
        let kind = match self.0 {
            libc::EACCES | libc::EPERM | libc::EKEYREJECTED | FI_ENOKEY => {
                ErrorKind::PermissionDenied
            }
            _ if self.is_exhaustion() => ErrorKind::OutOfResources,
            _ => ErrorKind::PeerFailed,
        };
        Error::new(kind, format!("libfabric reports a failed transfer: {self}"))
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Ok(library) = Library::get() else { return write!(f, "error {}", self.0) };
        // SAFETY: it returns a static string for any number.
        f.write_str(&unsafe { CStr::from_ptr((library.strerror)(self.0)) }.to_string_lossy())
    }
}

/// The result of opening something that a provider need not have. A shortage does not tell.
pub(super) fn if_offered<T>(opened: Result<T>) -> Result<Option<T>> {
    match opened {
        Err(error) if error.kind() == ErrorKind::OutOfResources => Err(error),
        other => Ok(other.ok()),
    }
}

pub(super) fn call(action: &str, status: c_int) -> Result<()> {
    Code::check(status as isize).map(drop).map_err(|code| code.cannot(action))
}

/// An open object of libfabric. `T` begins with a `fid`.
pub(super) struct Object<T>(NonNull<T>);

// SAFETY: domains are opened with `FI_THREAD_SAFE`.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// # Safety
    /// When `open` returns zero, it has stored a new object that begins with a `fid`.
    pub(super) unsafe fn open(
        action: &str,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<Self> {
        let mut raw = null_mut();
        Errno::clear();
        let status = open(&mut raw);
        // Providers report a lack of descriptors under other names.
        let cause = Code(Errno::last_raw());
        call(action, if status < 0 && cause.is_exhaustion() { -cause.0 } else { status })?;
        NonNull::new(raw).map(Self).ok_or_else(|| Code(libc::EINVAL).cannot(action))
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }

    #[inline]
    pub(super) fn fid(&self) -> *mut fid {
        self.raw().cast()
    }

    /// The caller closes this one before `other`.
    pub(super) fn bind<U>(&self, action: &str, other: &Object<U>, flags: u64) -> Result<()> {
        // SAFETY: both are open.
        call(action, unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other.fid(), flags) })
    }

    /// # Safety
    /// `argument` is what `command` takes.
    pub(super) unsafe fn control(&self, action: &str, command: c_int, argument: Ptr) -> Result<()> {
        // SAFETY: it is open, and the caller vouches for the argument.
        call(action, unsafe { ((*(*self.fid()).ops).control)(self.fid(), command, argument) })
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: it is open, and is closed only here. A refusal leaks it.
        let status = unsafe { ((*(*self.fid()).ops).close)(self.fid()) };
        if let Err(code) = Code::check(status as isize) {
            let kind = type_name::<T>().rsplit("::").next().unwrap_or_default();
            warn_later(format!("libfabric cannot close a `{kind}`, which stays in use: {code}"));
        }
    }
}
