//! Workers, their addresses and their events.

use std::{ffi::c_int, os::fd::AsRawFd};

use ferrolane::Error;
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};

use super::{context::share, *};
use crate::{
    context::Context,
    inbox::MAX_AM_HEADER,
    worker::{ADDRESS_ROOM, read_address},
};

/// Room for what `ucp_request_query` says of a request.
const MAX_DEBUG_STRING: usize = 256;

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_create(
    context: *const Context,
    params: *const ucp_worker_params_t,
    worker: *mut *mut Worker,
) -> ucs_status_t {
    attempt(|| {
        let mode = given!(params.thread_mode if UCP_WORKER_PARAM_FIELD_THREAD_MODE);
        let name = given!(params.name if UCP_WORKER_PARAM_FIELD_NAME).and_then(|it| text(it));
        let alignment = given!(params.am_alignment if UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT);
        let mode = mode.unwrap_or(UCS_THREAD_MODE_SINGLE);
        let new =
            Worker::new(share(context), mode, name.map(Cow::into_owned), alignment.unwrap_or(1))?;
        if let Some(epoll) = given!(params.event_fd if UCP_WORKER_PARAM_FIELD_EVENT_FD) {
            let data = given!(params.user_data if UCP_WORKER_PARAM_FIELD_USER_DATA);
            let data = data.map_or(0, |it| it.expose_provenance() as u64);
            let mut event = libc::epoll_event { events: libc::EPOLLIN as u32, u64: data };
            let ours = new.core.event_fd().as_raw_fd();
            Errno::result(libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, ours, &mut event))
                .map_err(|cause| Error::os("add a worker to the client's epoll set", cause))?;
        }
        *worker = Box::into_raw(new);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_destroy(worker: *mut Worker) {
    drop(Box::from_raw(worker));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_query(
    worker: *const Worker,
    attr: *mut ucp_worker_attr_t,
) -> ucs_status_t {
    answer!(attr.thread_mode = (*worker).thread_mode, if UCP_WORKER_ATTR_FIELD_THREAD_MODE);
    answer!(attr.max_am_header = MAX_AM_HEADER, if UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER);
    answer!(attr.name = name(&(*worker).name), if UCP_WORKER_ATTR_FIELD_NAME);
    answer!(attr.max_debug_string = MAX_DEBUG_STRING, if UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING);
    match (*attr).field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS {
        0 => UCS_OK,
        _ => ucp_worker_get_address(
            worker,
            &raw mut (*attr).address,
            &raw mut (*attr).address_length,
        ),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_get_address(
    worker: *const Worker,
    address: *mut *mut u8,
    len: *mut usize,
) -> ucs_status_t {
    attempt(|| {
        let bytes = (*worker).address();
        (*address, *len) = (copy_out(&bytes, ADDRESS_ROOM)?, bytes.len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_release_address(_: *const Worker, address: Pointer) {
    libc::free(address);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_address_query(
    address: *const u8,
    attr: *mut ucp_worker_address_attr_t,
) -> ucs_status_t {
    attempt(|| {
        answer!(attr.worker_uid = read_address(address)?.0, if UCP_WORKER_ADDRESS_ATTR_FIELD_UID);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_print_info(worker: *const Worker, stream: *mut libc::FILE) {
    let Worker { name, core, .. } = &*worker;
    let pending = core.pending().unwrap_or_default();
    let pending = String::from_iter(pending.iter().map(|it| format!("# pending: {it}\n")));
    let connections = core.counters().connections;
    print(
        stream,
        &format!("#\n# UCP worker '{name}'\n#\n# connections: {connections}\n{pending}#\n"),
    );
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_progress(worker: *const Worker) -> c_uint {
    Worker::progress(worker).into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_fence(worker: *const Worker) -> ucs_status_t {
    Worker::enter(worker).fence();
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_flush_nbx(worker: *const Worker, param: Param) -> ucs_status_ptr_t {
    operate(worker, param, Reports::Nothing, |worker, call| Ok(worker.flush(call)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_flush_nb(
    worker: *const Worker,
    _: c_uint,
    cb: AnyCallback,
) -> ucs_status_ptr_t {
    ucp_worker_flush_nbx(worker, &param(BYTES, cb, 0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_flush(worker: *const Worker) -> ucs_status_t {
    wait(worker, ucp_worker_flush_nb(worker, 0, None))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_get_efd(worker: *const Worker, fd: *mut c_int) -> ucs_status_t {
    *fd = (*worker).core.event_fd().as_raw_fd();
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_arm(worker: *const Worker) -> ucs_status_t {
    if (*worker).core.arm() { UCS_OK } else { UCS_ERR_BUSY }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_signal(worker: *const Worker) -> ucs_status_t {
    (*worker).core.wake();
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_wait(worker: *const Worker) -> ucs_status_t {
    let core = &(*worker).core;
    let mut fds = [PollFd::new(core.event_fd(), PollFlags::POLLIN)];
    match core.arm().then(|| poll(&mut fds, PollTimeout::NONE)) {
        None | Some(Ok(_) | Err(Errno::EINTR)) => UCS_OK,
        Some(Err(cause)) => Failure::from(Error::os("wait for a worker", cause)).0,
    }
}

/// The caller looks at its memory again, so this may return at any time.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_: *const Worker, _address: Pointer) {
    std::hint::spin_loop();
}
