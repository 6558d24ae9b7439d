//! The call hook's check of a stretch of code.

use std::ffi::c_char;

use ferrolane::WorkScope;
use parking_lot::Mutex;

use super::*;
use crate::{
    arguments::text,
    boundary::{create, free, guard, invalid, json_of, named, required},
    order::{Options, Order},
};

/// A stretch of one thread's code that should leave no GPU work pending. It sees nothing unless
/// `FERROLANE_CUDA_HOOK` has turned the call hook on.
pub struct fl_work_scope(Mutex<Option<WorkScope>>);

/// Begins a scope for the calling thread's work. Its warning gives this name.
#[no_mangle]
pub unsafe extern "C" fn fl_work_scope_begin(
    context: Option<&fl_context>,
    name: *const c_char,
    scope: Option<&mut *mut fl_work_scope>,
) -> fl_status {
    create(named!(scope), || {
        // SAFETY: the caller lends the text.
        let scope = required!(context).0.work_scope(unsafe { text(named!(name)) }?);
        Ok(fl_work_scope(Mutex::new(Some(scope))))
    })
}

/// Ends it, and warns of the work that it has left and nobody has waited for. It never waits. With
/// `FL_ON_STREAM`, what follows goes on with that stream, whose work is then in order. `json`, which
/// may be null, gets `watched`, and as `pending` each stream with work left. The handle remains to
/// be freed.
#[no_mangle]
pub unsafe extern "C" fn fl_work_scope_finish(
    scope: Option<&fl_work_scope>,
    options: *const fl_options,
    mut json: Option<&mut *mut c_char>,
) -> fl_status {
    guard(|| {
        json.iter_mut().for_each(|json| **json = std::ptr::null_mut());
        // SAFETY: the caller lends the options.
        let successor = match unsafe { Options::read(options) }?.only_order()? {
            Order::Now => None,
            Order::On(stream) => Some(stream),
            Order::After(_) => return Err(invalid("a scope takes no mark")),
        };
        let open = required!(scope).0.lock().take();
        let scope = open.ok_or_else(|| invalid("the scope has finished already"))?;
        let watched = scope.is_watched();
        let pending = match successor {
            Some(stream) => scope.finish_on(stream),
            None => scope.finish(),
        };
        if let Some(json) = json {
            *json = json_of(&serde_json::json!({ "watched": watched, "pending": pending }));
        }
        Ok(())
    })
}

/// Finishes it, unless that has been done.
#[no_mangle]
pub extern "C" fn fl_work_scope_free(scope: Option<Box<fl_work_scope>>) {
    free(scope);
}
