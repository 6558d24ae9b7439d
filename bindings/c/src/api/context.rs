//! Contexts and settings.

use std::{
    ffi::c_char,
    sync::OnceLock,
    thread::{self, Thread},
};

use ferrolane::Context;

use super::*;
use crate::{
    arguments::{array, check_flags, memory_type_of, text},
    boundary::{create, free, named, report, required},
    sized,
};

/// Settings, transports and memory. One serves a whole process.
pub struct fl_context(pub(crate) Context);

/// For `fl_context_options`: reads no `FERROLANE_*` variable, and so no file.
pub const FL_IGNORE_ENVIRONMENT: u64 = 1;

/// A setting, such as `{"tls", "shm,cuda"}`. Fixed.
#[repr(C)]
pub struct fl_setting {
    /// Its name, without `FERROLANE_`.
    pub name: *const c_char,
    /// Its value, as in the environment.
    pub value: *const c_char,
}

/// Describes a context.
#[repr(C)]
pub struct fl_context_options {
    /// Set by `FL_INIT`.
    pub struct_size: usize,
    /// `FL_IGNORE_ENVIRONMENT`.
    pub flags: u64,
    /// These override the environment and the file.
    pub settings: *const fl_setting,
    /// How many there are.
    pub setting_count: usize,
}

/// Rust never frees its record of the main thread, and points only into the middle of it. With a
/// pointer to its start, a leak check of the program is clean.
static FIRST_THREAD: OnceLock<Thread> = OnceLock::new();

/// Checks the settings and opens the transports. No GPU driver is loaded until GPU memory is used
/// or asked about.
#[no_mangle]
pub unsafe extern "C" fn fl_context_create(
    options: *const fl_context_options,
    context: Option<&mut *mut fl_context>,
) -> fl_status {
    // SAFETY: the caller lends the struct, its array and their texts.
    create(named!(context), || unsafe {
        let fl_context_options { flags, settings, setting_count, .. } =
            sized::read_or_default(named!(options))?;
        check_flags(flags, FL_IGNORE_ENVIRONMENT)?;
        FIRST_THREAD.get_or_init(thread::current);
        let mut builder = Context::builder();
        if flags & FL_IGNORE_ENVIRONMENT != 0 {
            builder = builder.ignore_environment();
        }
        for &fl_setting { name, value } in array(named!(settings), setting_count)? {
            builder = builder.set(text(named!(name))?, text(named!(value))?);
        }
        builder.build().map(fl_context)
    })
}

/// Its threads end when its workers and buffers are gone too.
#[no_mangle]
pub extern "C" fn fl_context_free(context: Option<Box<fl_context>>) {
    free(context);
}

/// Lists every setting, with the value in force.
#[no_mangle]
pub extern "C" fn fl_context_settings(
    context: Option<&fl_context>,
    json: Option<&mut *mut c_char>,
) -> fl_status {
    report(json, || Ok(required!(context).0.settings()))
}

/// Lists every transport, and whether it works here. This initialises their drivers.
#[no_mangle]
pub extern "C" fn fl_context_transports(
    context: Option<&fl_context>,
    json: Option<&mut *mut c_char>,
) -> fl_status {
    report(json, || Ok(required!(context).0.transports()))
}

/// Lists every file backend, and whether it can take any file here. This loads their libraries.
#[no_mangle]
pub extern "C" fn fl_context_file_backends(
    context: Option<&fl_context>,
    json: Option<&mut *mut c_char>,
) -> fl_status {
    report(json, || Ok(required!(context).0.file_backends()))
}

/// Tells which transport copies between this type and host memory, and why not the others.
#[no_mangle]
pub extern "C" fn fl_context_explain_mem_type(
    context: Option<&fl_context>,
    memory_type: fl_memory_type,
    json: Option<&mut *mut c_char>,
) -> fl_status {
    report(json, || Ok(required!(context).0.explain_mem_type(memory_type_of(memory_type)?)))
}
