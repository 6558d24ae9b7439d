//! Streams of bytes.

use super::*;
use crate::{inbox::Prefix, stream::Receive};

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_send_nbx(
    ep: *const Ep,
    buffer: Pointer,
    count: usize,
    param: Param,
) -> ucs_status_ptr_t {
    operate_on(ep, param, |ep, call| {
        let data = typed(buffer, count, param).source(ep.worker())?;
        Ok(ep.send_message(call, Prefix::STREAM, &[], data))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_send_nb(
    ep: *const Ep,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    cb: AnyCallback,
    flags: c_uint,
) -> ucs_status_ptr_t {
    ucp_stream_send_nbx(ep, buffer, count, &param(datatype, cb, flags))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_nbx(
    ep: *const Ep,
    buffer: Pointer,
    count: usize,
    len: *mut usize,
    param: Param,
) -> ucs_status_ptr_t {
    operate((*ep).worker(), param, Reports::Length, |worker, call| {
        let typed = typed(buffer, count, param);
        let waits_for_all = flags(param) & UCP_STREAM_RECV_FLAG_WAITALL != 0;
        let receive = Receive::new(typed.target(worker)?, typed.element_size(), waits_for_all);
        Ok((*ep).receive_stream(call, receive, len.as_mut()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_nb(
    ep: *const Ep,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    cb: AnyCallback,
    len: *mut usize,
    flags: c_uint,
) -> ucs_status_ptr_t {
    ucp_stream_recv_nbx(ep, buffer, count, len, &param(datatype, cb, flags))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_data_nb(ep: *const Ep, len: *mut usize) -> ucs_status_ptr_t {
    let (worker, ep) = (enter(ep), &*ep);
    let Some((mut chunk, read)) = ep.stream.take_chunk() else {
        return ep
            .failure()
            .filter(|_| ep.inbox.is_idle())
            .map_or(ptr::null_mut(), Failure::pointer);
    };
    let data = chunk[read..].as_mut_ptr().cast();
    *len = chunk.len() - read;
    worker.lent_chunks.borrow_mut().insert(data, chunk);
    data
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_data_release(ep: *const Ep, data: Pointer) {
    enter(ep).lent_chunks.borrow_mut().remove(&data);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_worker_poll(
    worker: *const Worker,
    ready: *mut ucp_stream_poll_ep_t,
    most: usize,
    _flags: c_uint,
) -> isize {
    let worker = Worker::enter(worker);
    let mut count = 0;
    for ep in worker
        .eps
        .borrow()
        .values()
        .filter(|ep| !ep.is_closed.get() && ep.stream.has_bytes())
        .take(most)
    {
        let (ep, user_data) = (ep.handle(), ep.user_data.get());
        *ready.offset(count) = ucp_stream_poll_ep_t { ep, user_data, flags: 0, reserved: [0; 16] };
        count += 1;
    }
    count
}
