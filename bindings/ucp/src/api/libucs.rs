//! Two functions of UCX's `libucs`, which UCXX calls although it links only to `libucp`. UCX's own
//! `libucp` brings that library along. We cannot, since most programs that preload us lack it. So
//! these pass each call on to the `libucs` that the client has loaded.

use std::{
    ffi::{c_int, c_void},
    mem::transmute,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use super::*;

/// The path of the first `libucs` that is loaded. A wheel's may have a hash in its name.
unsafe fn loaded_libucs() -> Option<CString> {
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, found: Pointer) -> c_int {
        let path = CStr::from_ptr((*info).dlpi_name);
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let is_libucs = name.starts_with(b"libucs.") || name.starts_with(b"libucs-");
        *found.cast() = is_libucs.then(|| path.to_owned());
        is_libucs.into()
    }
    let mut found = None::<CString>;
    libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast());
    found
}

/// It takes no lock of ours, since the loader may call it while it holds its own.
unsafe fn find(name: &CStr, known: &AtomicPtr<c_void>) -> Option<Pointer> {
    if known.load(Relaxed).is_null() {
        let path = loaded_libucs().unwrap_or(c"libucs.so.0".into());
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY).as_mut()?;
        known.store(libc::dlsym(library, name.as_ptr()), Relaxed);
    }
    Some(known.load(Relaxed)).filter(|it| !it.is_null())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_status_string(status: ucs_status_t) -> *const c_char {
    static THEIRS: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    type Function = unsafe extern "C" fn(ucs_status_t) -> *const c_char;
    match find(c"ucs_status_string", &THEIRS) {
        Some(theirs) => transmute::<Pointer, Function>(theirs)(status),
        None => lasting(&format!("UCX status {status}")),
    }
}

/// Stable Rust cannot define a variadic function. On x86-64 and AArch64 Linux such arguments travel
/// as named ones do, so this names more of each kind than any message has, and passes them all on.
macro_rules! log_dispatch {
    ($($word:ident)*; $($float:ident)*) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn ucs_log_dispatch(
            file: Pointer,
            line: c_uint,
            function: Pointer,
            level: c_uint,
            component: Pointer,
            format: *const c_char,
            $($word: usize,)*
            $($float: f64,)*
        ) {
            static THEIRS: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
            type Function =
                unsafe extern "C" fn(Pointer, c_uint, Pointer, c_uint, Pointer, *const c_char, ...);
            // The format may print `errno`.
            let errno = nix::errno::Errno::last();
            let theirs = find(c"ucs_log_dispatch", &THEIRS);
            errno.set();
            if let Some(theirs) = theirs {
                let theirs = transmute::<Pointer, Function>(theirs);
                theirs(file, line, function, level, component, format, $($word,)* $($float,)*);
            } else {
                let mut message = [0; 1024];
                libc::snprintf(message.as_mut_ptr(), message.len(), format, $($word,)* $($float,)*);
                ferrolane::warn(&CStr::from_ptr(message.as_ptr()).to_string_lossy());
            }
        }
    };
}

log_dispatch!(
    w0 w1 w2 w3 w4 w5 w6 w7 w8 w9 w10 w11 w12 w13 w14 w15
    w16 w17 w18 w19 w20 w21 w22 w23 w24 w25 w26 w27 w28 w29 w30 w31;
    f0 f1 f2 f3 f4 f5 f6 f7
);
