//! Workers and listeners.

use std::{
    ffi::{c_char, CString},
    os::fd::AsRawFd,
};

use ferrolane::{Listener, Worker};

use super::*;
use crate::{
    arguments::text,
    boundary::{c_string, create, free, guard, named, report, required},
    pending::{start, start_for_handle},
};

/// Connects to peers, exposes memory to them, and receives their messages. It has one lock, so
/// threads that must not contend take a worker each.
pub struct fl_worker(pub(crate) Worker, CString);

/// Takes connections at a socket address.
pub struct fl_listener(Listener, CString);

/// Makes a worker. Its operations advance while a thread polls or waits, and otherwise on the
/// context's service thread.
#[no_mangle]
pub extern "C" fn fl_worker_create(
    context: Option<&fl_context>,
    worker: Option<&mut *mut fl_worker>,
) -> fl_status {
    create(named!(worker), || {
        let worker = required!(context).0.worker()?;
        let address = c_string(worker.address());
        Ok(fl_worker(worker, address))
    })
}

/// The worker lives until its other handles are gone too. The last of them gives its peers up to a
/// second to finish.
#[no_mangle]
pub extern "C" fn fl_worker_free(worker: Option<Box<fl_worker>>) {
    free(worker);
}

/// What its peers know it by.
#[no_mangle]
pub extern "C" fn fl_worker_id(worker: Option<&fl_worker>, id: Option<&mut u64>) -> fl_status {
    guard(|| {
        *required!(id) = required!(worker).0.id().into();
        Ok(())
    })
}

/// The text for a peer's `fl_connect`. It holds a secret: whoever has it can connect.
#[no_mangle]
pub extern "C" fn fl_worker_address(
    worker: Option<&fl_worker>,
    address: Option<&mut *const c_char>,
) -> fl_status {
    guard(|| {
        *required!(address) = required!(worker).1.as_ptr();
        Ok(())
    })
}

/// Waits for the next connection to its address. Those that nobody accepts are served all the same.
#[no_mangle]
pub unsafe extern "C" fn fl_worker_accept(
    worker: Option<&fl_worker>,
    endpoint: *mut *mut fl_endpoint,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    // SAFETY: the caller keeps a result's place for as long as its request.
    unsafe { start_for_handle(request, named!(endpoint), || Ok(required!(worker).0.accept())) }
}

/// Polls the transports once, and runs the handlers that are due. `worked`, which may be null, says
/// whether anything happened.
#[no_mangle]
pub extern "C" fn fl_worker_progress(
    worker: Option<&fl_worker>,
    worked: Option<&mut bool>,
) -> fl_status {
    guard(|| {
        *worked.unwrap_or(&mut false) = required!(worker).0.progress();
        Ok(())
    })
}

/// `fl_flush` on every connection.
#[no_mangle]
pub extern "C" fn fl_worker_flush(
    worker: Option<&fl_worker>,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    start(request, || Ok(required!(worker).0.flush()))
}

/// A descriptor for `epoll`, which you must not read or close. After `fl_worker_arm` it turns
/// readable when a request ends, a message or a connection comes, or a connection ends.
#[no_mangle]
pub extern "C" fn fl_worker_event_fd(
    worker: Option<&fl_worker>,
    fd: Option<&mut i32>,
) -> fl_status {
    guard(|| {
        *required!(fd) = required!(worker).0.event_fd().as_raw_fd();
        Ok(())
    })
}

/// Says whether to sleep on that descriptor now. If not, something has happened since the last
/// call: test the requests, and call this again.
#[no_mangle]
pub extern "C" fn fl_worker_arm(
    worker: Option<&fl_worker>,
    may_sleep: Option<&mut bool>,
) -> fl_status {
    guard(|| {
        let may_sleep = required!(may_sleep);
        *may_sleep = required!(worker).0.arm();
        Ok(())
    })
}

/// Tells what has happened to its connections.
#[no_mangle]
pub extern "C" fn fl_worker_counters(
    worker: Option<&fl_worker>,
    json: Option<&mut *mut c_char>,
) -> fl_status {
    report(json, || Ok(required!(worker).0.counters()))
}

/// Listens at "HOST:PORT" or "unix:PATH" for peers that prove `FERROLANE_TOKEN`. Outside loopback
/// a token is required. TCP payloads are not encrypted.
#[no_mangle]
pub unsafe extern "C" fn fl_listen(
    worker: Option<&fl_worker>,
    address: *const c_char,
    listener: Option<&mut *mut fl_listener>,
) -> fl_status {
    create(named!(listener), || {
        // SAFETY: the caller lends the text.
        let listener = required!(worker).0.listen(unsafe { text(named!(address)) }?)?;
        let address = c_string(listener.address());
        Ok(fl_listener(listener, address))
    })
}

/// The connections that it has taken stay.
#[no_mangle]
pub extern "C" fn fl_listener_free(listener: Option<Box<fl_listener>>) {
    free(listener);
}

/// Where it listens, with port 0 resolved.
#[no_mangle]
pub extern "C" fn fl_listener_address(
    listener: Option<&fl_listener>,
    address: Option<&mut *const c_char>,
) -> fl_status {
    guard(|| {
        *required!(address) = required!(listener).1.as_ptr();
        Ok(())
    })
}

/// Waits for its next connection. Those that nobody accepts are served all the same.
#[no_mangle]
pub unsafe extern "C" fn fl_listener_accept(
    listener: Option<&fl_listener>,
    endpoint: *mut *mut fl_endpoint,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    // SAFETY: the caller keeps a result's place for as long as its request.
    unsafe { start_for_handle(request, named!(endpoint), || Ok(required!(listener).0.accept())) }
}

/// Waits until the peers have every message whose send has succeeded, and files their writes.
/// `exit` does this by itself. Call it before `_exit` or `exec`.
#[no_mangle]
pub extern "C" fn fl_prepare_exit() -> fl_status {
    guard(|| {
        ferrolane::prepare_exit();
        Ok(())
    })
}
