//! Signals, at their owner and at an importer.

use std::ffi::{c_char, CString};

use ferrolane::{RemoteSignal, Signal};

use super::*;
use crate::{
    arguments::text,
    boundary::{c_string, create, free, guard, named, required},
    order::{in_order, Options},
    pending::start,
};

/// What peers raise to tell this worker, or one of its streams, to go on. It counts each peer's
/// signals apart.
pub struct fl_signal(Signal, CString);

/// A peer's signal.
pub struct fl_remote_signal(RemoteSignal);

/// Makes a signal. It needs no GPU, and holds a file descriptor.
#[no_mangle]
pub extern "C" fn fl_signal_create(
    worker: Option<&fl_worker>,
    signal: Option<&mut *mut fl_signal>,
) -> fl_status {
    create(named!(signal), || {
        let signal = required!(worker).0.signal()?;
        let key = c_string(signal.key());
        Ok(fl_signal(signal, key))
    })
}

/// Its key goes stale once no wait or graph uses it.
#[no_mangle]
pub extern "C" fn fl_signal_free(signal: Option<Box<fl_signal>>) {
    free(signal);
}

/// The text that a connected peer imports it with.
#[no_mangle]
pub extern "C" fn fl_signal_key(
    signal: Option<&fl_signal>,
    key: Option<&mut *const c_char>,
) -> fl_status {
    guard(|| {
        *required!(key) = required!(signal).1.as_ptr();
        Ok(())
    })
}

/// Asks the peer for the signal that has this key. It blocks for a few round trips.
#[no_mangle]
pub unsafe extern "C" fn fl_import_signal(
    endpoint: Option<&fl_endpoint>,
    key: *const c_char,
    signal: Option<&mut *mut fl_remote_signal>,
) -> fl_status {
    create(named!(signal), || {
        // SAFETY: the caller lends the text.
        let key = unsafe { text(named!(key)) }?.parse()?;
        required!(endpoint).0.import_signal(&key).map(fl_remote_signal)
    })
}

/// Operations in flight on it go on.
#[no_mangle]
pub extern "C" fn fl_remote_signal_free(signal: Option<Box<fl_remote_signal>>) {
    free(signal);
}

/// Raises the peer's signal once. On a stream, the peer sees all the stream's earlier writes first.
#[no_mangle]
pub unsafe extern "C" fn fl_raise_signal(
    endpoint: Option<&fl_endpoint>,
    signal: Option<&fl_remote_signal>,
    options: *const fl_options,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    // SAFETY: the caller lends the options.
    start(request, || unsafe {
        let (endpoint, signal) = (&required!(endpoint).0, &required!(signal).0);
        Options::read(options)?
            .run(endpoint, |order| in_order!(order, endpoint, |it| it.raise_signal(signal)))
    })
}

/// `fl_put`, and a signal when its bytes are there. If the put fails on the way, the peer's waits
/// for our signals end with an error.
#[no_mangle]
pub unsafe extern "C" fn fl_put_signal(
    endpoint: Option<&fl_endpoint>,
    buffer: Option<&fl_buffer>,
    offset: usize,
    len: usize,
    remote: Option<&fl_remote>,
    remote_offset: usize,
    signal: Option<&fl_remote_signal>,
    options: *const fl_options,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    // SAFETY: the caller lends the options.
    start(request, || unsafe {
        let (endpoint, signal) = (&required!(endpoint).0, &required!(signal).0);
        let ours = required!(buffer).0.slice(offset, len);
        let theirs = required!(remote).0.at(remote_offset);
        Options::read(options)?.run(endpoint, |order| {
            in_order!(order, endpoint, |it| it.put_signal(ours, theirs, signal))
        })
    })
}

/// Consumes one signal of this endpoint's peer, and ends when that has come. It fails if the peer
/// dies or either side closes first.
#[no_mangle]
pub unsafe extern "C" fn fl_wait_signal(
    endpoint: Option<&fl_endpoint>,
    signal: Option<&fl_signal>,
    options: *const fl_options,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    // SAFETY: the caller lends the options.
    start(request, || unsafe {
        let (endpoint, signal) = (&required!(endpoint).0, &required!(signal).0);
        Options::read(options)?
            .run(endpoint, |order| in_order!(order, endpoint, |it| it.wait_signal(signal)))
    })
}
