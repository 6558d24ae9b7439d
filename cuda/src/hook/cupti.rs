//! CUPTI's callback interface, loaded at run time.

use std::{
    error::Error as _,
    ffi::{CStr, c_char, c_void},
    ptr::{null, null_mut},
};

use libloading::os::unix::{Library, RTLD_LAZY};

use super::HookError;
use crate::{Status, api::Handle};

const LIBRARIES: [&str; 3] = ["libcupti.so.13", "libcupti.so.12", "libcupti.so"];
const MULTIPLE_SUBSCRIBERS: u32 = 39;

pub(super) const DRIVER_DOMAIN: u32 = 1;
pub(super) const RESOURCE_DOMAIN: u32 = 3;
pub(super) const STATE_DOMAIN: u32 = 6;
/// In the resource domain. The data starts with the context.
pub(super) const CONTEXT_ENDS: u32 = 2;
/// In the state domain.
pub(super) const FATAL_ERROR: u32 = 1;

/// The start of `CUpti_CallbackData`.
#[repr(C)]
pub(super) struct CallbackData {
    /// 0 at the call's entry, 1 at its exit.
    pub site: u32,
    _function: *const c_char,
    pub arguments: *const usize,
    /// Valid at the exit.
    pub status: *const Status,
    _kernel: *const c_char,
    pub context: usize,
}

pub(super) type Callback = unsafe extern "C" fn(*mut c_void, u32, u32, *const c_void);

#[derive(Clone, Copy)]
pub(super) struct Cupti {
    subscribe: unsafe extern "C" fn(*mut *mut c_void, Callback, *const c_void) -> u32,
    unsubscribe: unsafe extern "C" fn(*mut c_void) -> u32,
    enable: unsafe extern "C" fn(u32, *mut c_void, u32, u32) -> u32,
    callback_name: unsafe extern "C" fn(u32, u32, *mut *const c_char) -> u32,
    result_text: unsafe extern "C" fn(u32, *mut *const c_char) -> u32,
}

impl Cupti {
    /// Opens `library`, or else the copy that the program has loaded, or else the newest.
    /// It is never unloaded, since the driver keeps pointers into it.
    pub(super) fn load(library: Option<&str>) -> Result<Self, HookError> {
        let failed = |error: libloading::Error| {
            HookError::NoCupti(
                error.source().map_or_else(|| error.to_string(), ToString::to_string),
            )
        };
        // SAFETY: CUPTI's initialisers ask nothing of their caller.
        let open = |name: &str, flags| unsafe { Library::open(Some(name), RTLD_LAZY | flags) };
        let first_of = |flags| LIBRARIES.iter().find_map(|name| open(name, flags).ok());
        // SAFETY: it only reads what the kernel gave this process.
        let is_privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
        let library = match library {
            Some(_) if is_privileged => {
                let why = "a setuid or setcap program takes only the copy that the loader finds";
                return Err(HookError::NoCupti(why.into()));
            }
            Some(name) => open(name, 0).map_err(failed)?,
            None => first_of(libc::RTLD_NOLOAD).or_else(|| first_of(0)).ok_or_else(|| {
                HookError::NoCupti(format!("the loader finds none of {}", LIBRARIES.join(", ")))
            })?,
        };
        // SAFETY: these are CUPTI's signatures.
        let cupti = unsafe {
            Self {
                subscribe: *library.get("cuptiSubscribe").map_err(failed)?,
                unsubscribe: *library.get("cuptiUnsubscribe").map_err(failed)?,
                enable: *library.get("cuptiEnableCallback").map_err(failed)?,
                callback_name: *library.get("cuptiGetCallbackName").map_err(failed)?,
                result_text: *library.get("cuptiGetResultString").map_err(failed)?,
            }
        };
        std::mem::forget(library);
        Ok(cupti)
    }

    /// The symbol of each driver call, in the order of their ids.
    pub(super) fn driver_calls(self) -> Result<impl Iterator<Item = &'static str>, HookError> {
        // SAFETY: the output is a pointer.
        let name_of = move |id, name| unsafe { (self.callback_name)(DRIVER_DOMAIN, id, name) };
        // A refusal ends the list, and must not pass for an empty one.
        self.check("cuptiGetCallbackName", name_of(0, &mut null()))?;
        // SAFETY: CUPTI stores null or a static C string.
        Ok((0..).map_while(move |id| unsafe { text(|name| name_of(id, name)) }))
    }

    /// Takes the process's one slot. No callback is enabled yet.
    pub(super) fn subscribe(self, callback: Callback) -> Result<Subscription, HookError> {
        let mut handle = null_mut();
        // SAFETY: the output is a handle.
        self.check("cuptiSubscribe", unsafe { (self.subscribe)(&mut handle, callback, null()) })?;
        Ok(Subscription { cupti: self, handle: Handle(handle) })
    }

    fn check(self, call: &'static str, status: u32) -> Result<(), HookError> {
        match status {
            0 => Ok(()),
            MULTIPLE_SUBSCRIBERS => Err(HookError::SlotTaken),
            _ => {
                // SAFETY: CUPTI stores null or a static C string.
                let text = unsafe { text(|text| (self.result_text)(status, text)) };
                Err(HookError::Call { call, status, text: text.unwrap_or("unknown error") })
            }
        }
    }
}

/// # Safety
/// `call` stores nothing, null or a static C string.
unsafe fn text(call: impl FnOnce(*mut *const c_char) -> u32) -> Option<&'static str> {
    let mut text = null();
    // SAFETY: the caller vouches for the string.
    (call(&mut text) == 0 && !text.is_null())
        .then(|| unsafe { CStr::from_ptr(text) })?
        .to_str()
        .ok()
}

/// The subscriber's slot, which is free again when this is dropped.
pub(super) struct Subscription {
    cupti: Cupti,
    handle: Handle<*mut c_void>,
}

impl Subscription {
    pub(super) fn enable(&mut self, domain: u32, id: u32) -> Result<(), HookError> {
        // SAFETY: the handle is live, and `&mut` serialises these calls as CUPTI asks.
        let status = unsafe { (self.cupti.enable)(1, self.handle.0, domain, id) };
        self.cupti.check("cuptiEnableCallback", status)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // SAFETY: we subscribed, and unsubscribe only here.
        let status = unsafe { (self.cupti.unsubscribe)(self.handle.0) };
        if let Err(error) = self.cupti.check("cuptiUnsubscribe", status) {
            tracing::debug!("cannot release a CUDA resource: {error}");
        }
    }
}
