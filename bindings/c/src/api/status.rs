//! Statuses, the texts behind them, and warnings.

use std::{
    cell::Cell,
    ffi::{c_char, c_void, CString},
    fmt::{self, Write as _},
    io::Write as _,
    sync::{Arc, Once},
};

use parking_lot::RwLock;
use tracing::{field::Field, level_filters::LevelFilter, Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::{
    boundary::{c_string, free, guard, invalid, last},
    callback::{stop_warnings_at_exit, User, WARNINGS},
};

/// `FL_OK`, or one of `FL_ERROR_*`. Later versions may add errors.
pub type fl_status = i32;

/// The call succeeded.
pub const FL_OK: fl_status = 0;
/// A setting has a wrong name or value.
pub const FL_ERROR_CONFIG: fl_status = 1;
/// An argument is null or malformed, or does not go with the others.
pub const FL_ERROR_INVALID_ARGUMENT: fl_status = 2;
/// A range or an index lies outside its memory.
pub const FL_ERROR_OUT_OF_RANGE: fl_status = 3;
/// The key or the mapping does not allow this access, or the peer refused our secret.
pub const FL_ERROR_PERMISSION_DENIED: fl_status = 4;
/// The key was revoked, or its owner never issued it.
pub const FL_ERROR_STALE_KEY: fl_status = 5;
/// Memory, pinned memory or descriptors ran out.
pub const FL_ERROR_OUT_OF_RESOURCES: fl_status = 6;
/// No transport can do this, or strict mode forbids the ones that can.
pub const FL_ERROR_NO_PATH: fl_status = 7;
/// Nobody answered at the address.
pub const FL_ERROR_UNREACHABLE: fl_status = 8;
/// The peer died, or the connection to it broke.
pub const FL_ERROR_PEER_FAILED: fl_status = 9;
/// The endpoint or the worker was closed.
pub const FL_ERROR_CLOSED: fl_status = 10;
/// The time ran out.
pub const FL_ERROR_TIMEOUT: fl_status = 11;
/// The operation was cancelled.
pub const FL_ERROR_CANCELLED: fl_status = 12;
/// A message was longer than the buffer that was to receive it.
pub const FL_ERROR_TRUNCATED: fl_status = 13;
/// The receiver declined the message.
pub const FL_ERROR_REJECTED: fl_status = 14;
/// The peer sent something that the protocol does not allow.
pub const FL_ERROR_PROTOCOL: fl_status = 15;
/// The GPU or its driver reported an error.
pub const FL_ERROR_DEVICE: fl_status = 16;
/// The operating system reported an error.
pub const FL_ERROR_IO: fl_status = 17;
/// A bug in Ferrolane. The call's handles may no longer work.
pub const FL_ERROR_INTERNAL: fl_status = 18;

/// Takes a warning, on any thread. The text is lent for the call.
pub type fl_warning_fn = Option<extern "C" fn(user: *mut c_void, message: *const c_char)>;

/// Says, on any thread, that the library has let go of what came with `user`.
pub type fl_release_fn = Option<extern "C" fn(user: *mut c_void)>;

/// The library's version, such as "0.1.0".
#[no_mangle]
pub extern "C" fn fl_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// A status's name, such as "stale_key", or else "unknown".
#[no_mangle]
pub extern "C" fn fl_status_name(status: fl_status) -> *const c_char {
    let name = match status {
        FL_OK => "ok\0",
        FL_ERROR_CONFIG => "config\0",
        FL_ERROR_INVALID_ARGUMENT => "invalid_argument\0",
        FL_ERROR_OUT_OF_RANGE => "out_of_range\0",
        FL_ERROR_PERMISSION_DENIED => "permission_denied\0",
        FL_ERROR_STALE_KEY => "stale_key\0",
        FL_ERROR_OUT_OF_RESOURCES => "out_of_resources\0",
        FL_ERROR_NO_PATH => "no_path\0",
        FL_ERROR_UNREACHABLE => "unreachable\0",
        FL_ERROR_PEER_FAILED => "peer_failed\0",
        FL_ERROR_CLOSED => "closed\0",
        FL_ERROR_TIMEOUT => "timeout\0",
        FL_ERROR_CANCELLED => "cancelled\0",
        FL_ERROR_TRUNCATED => "truncated\0",
        FL_ERROR_REJECTED => "rejected\0",
        FL_ERROR_PROTOCOL => "protocol\0",
        FL_ERROR_DEVICE => "device\0",
        FL_ERROR_IO => "io\0",
        FL_ERROR_INTERNAL => "internal\0",
        _ => "unknown\0",
    };
    name.as_ptr().cast()
}

/// The cause of this thread's last failure, or "". It lives until the thread's next one.
#[no_mangle]
pub extern "C" fn fl_error_message() -> *const c_char {
    last(|failure| &failure.message)
}

/// The reason code of that failure, such as "no_device", if a path was refused; or else "".
#[no_mangle]
pub extern "C" fn fl_error_reason() -> *const c_char {
    last(|failure| &failure.reason)
}

/// Frees a `char *` that the library gave.
#[no_mangle]
pub unsafe extern "C" fn fl_string_free(string: *mut c_char) {
    // SAFETY: every such string comes from `CString::into_raw`.
    free((!string.is_null()).then(|| unsafe { CString::from_raw(string) }));
}

/// Sends the process's warnings to `handler`, or with null to standard error, where they go at
/// first. When it returns, the handler before it is no longer running, so no handler may call it.
#[no_mangle]
pub extern "C" fn fl_set_warning_handler(handler: fl_warning_fn, user: *mut c_void) -> fl_status {
    static INSTALL: Once = Once::new();
    guard(|| {
        if IS_WARNING.get() {
            return Err(invalid("a warning handler cannot be replaced from within itself"));
        }
        *HANDLER.write() = Some((handler, User::lend(user, None, Ok)?));
        stop_warnings_at_exit();
        INSTALL.call_once(|| {
            let subscriber = tracing_subscriber::registry().with(LevelFilter::WARN).with(ToHandler);
            // This copy of `tracing` is private to the library, so nobody else has set one.
            let _ = tracing::subscriber::set_global_default(subscriber);
        });
        Ok(())
    })
}

static HANDLER: RwLock<Option<(fl_warning_fn, Arc<User>)>> = RwLock::new(None);
thread_local!(static IS_WARNING: Cell<bool> = const { Cell::new(false) });

struct ToHandler;

impl<S: Subscriber> Layer<S> for ToHandler {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| {
            let _ = write!(message, "{value:?}");
        });
        let handled = WARNINGS.pass(|| {
            let Some((Some(handler), user)) = &*HANDLER.read_recursive() else { return false };
            let (message, was_warning) = (c_string(&message), IS_WARNING.replace(true));
            handler(user.pointer, message.as_ptr());
            IS_WARNING.set(was_warning);
            true
        });
        if handled != Some(true) {
            // With standard error gone there is nobody left to tell.
            let _ = writeln!(std::io::stderr(), "ferrolane: warning: {message}");
        }
    }
}
