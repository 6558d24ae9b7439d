//! Sets environment variables for libraries that take a setting in no other way.

use std::{
    ffi::{CStr, c_char},
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

unsafe extern "C" {
    static mut environ: *mut *const c_char;
}

/// Appends `NAME=value` to the environment, which has no such name yet.
///
/// `setenv` may free the list of variables under another thread's `getenv`. This leaves the old
/// list alone and puts a longer one in its place.
pub fn add_variable(assignment: &'static CStr) {
    // SAFETY: `environ` is an aligned pointer to nothing, or to a list that ends with a null. This
    // reads it as `getenv` does, so whoever changes it must already keep clear of other threads.
    unsafe {
        let current = AtomicPtr::from_ptr(&raw mut environ);
        let (mut entry, mut list) = (current.load(Ordering::Acquire), Vec::new());
        while !entry.is_null() && !(*entry).is_null() {
            list.push(*entry);
            entry = entry.add(1);
        }
        list.extend([assignment.as_ptr(), ptr::null()]);
        current.store(list.leak().as_mut_ptr(), Ordering::Release);
    }
}
