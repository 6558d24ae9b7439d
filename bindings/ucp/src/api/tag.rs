//! Tagged messages.

use ferrolane::{Match, Message};

use super::*;
use crate::{datatype::Data, request::Outcome, settings::BUFFERED_SEND};

/// What a probe that leaves its message returns. It must not be received.
const LEFT_IN_PLACE: *mut Message = ptr::dangling_mut();

#[inline(never)]
unsafe fn send_any(
    ep: *const Ep,
    (buffer, count, param): (Pointer, usize, Param),
    tag: u64,
    is_synchronous: bool,
) -> ucs_status_ptr_t {
    operate_on(ep, param, |ep, call| {
        let data = typed(buffer, count, param).source(ep.worker())?;
        let awaits_receive = is_synchronous || data.span.len() > BUFFERED_SEND;
        Ok(ep.submit(call, data, awaits_receive, move |endpoint, data| match is_synchronous {
            true => endpoint.send_sync(tag, data),
            false => endpoint.send(tag, data),
        }))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbx(
    ep: *const Ep,
    buffer: Pointer,
    count: usize,
    tag: u64,
    param: Param,
) -> ucs_status_ptr_t {
    // Knowing this, the compiler leaves most of the general case out.
    const UNUSUAL: u32 =
        UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    let is_usual = (*param).op_attr_mask & UNUSUAL == 0;
    let Some(span) = is_usual.then(|| typed(buffer, count, param).contiguous()).flatten() else {
        return send_any(ep, (buffer, count, param), tag, false);
    };
    let (_worker, call) = (enter(ep), Call::new(param, Reports::Nothing));
    (*ep).submit(
        call,
        span.into(),
        span.len() > BUFFERED_SEND,
        #[inline(always)]
        move |endpoint, data| endpoint.send(tag, data),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_sync_nbx(
    ep: *const Ep,
    buffer: Pointer,
    count: usize,
    tag: u64,
    param: Param,
) -> ucs_status_ptr_t {
    send_any(ep, (buffer, count, param), tag, true)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nb(
    ep: *const Ep,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    tag: u64,
    cb: AnyCallback,
) -> ucs_status_ptr_t {
    ucp_tag_send_nbx(ep, buffer, count, tag, &param(datatype, cb, 0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_sync_nb(
    ep: *const Ep,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    tag: u64,
    cb: AnyCallback,
) -> ucs_status_ptr_t {
    // Its callers do not expect it to end at once.
    ucp_tag_send_sync_nbx(ep, buffer, count, tag, &always_with_request(datatype, cb))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbr(
    ep: *const Ep,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    tag: u64,
    request: Pointer,
) -> ucs_status_t {
    status_in(ucp_tag_send_nbx(
        ep,
        buffer,
        count,
        tag,
        &in_request(param(datatype, None, 0), request),
    ))
}

fn always_with_request(datatype: u64, cb: AnyCallback) -> ucp_request_param_t {
    let mut param = param(datatype, cb, 0);
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    param
}

fn in_request(param: ucp_request_param_t, request: Pointer) -> ucp_request_param_t {
    ucp_request_param_t {
        op_attr_mask: param.op_attr_mask | UCP_OP_ATTR_FIELD_REQUEST,
        request,
        ..param
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: *const Worker,
    buffer: Pointer,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param,
) -> ucs_status_ptr_t {
    operate(
        worker,
        param,
        Reports::TagInfo,
        #[inline(always)]
        |worker, call| {
            let target = typed(buffer, count, param).target(worker)?;
            Ok(call.receive(worker, Match::masked(tag, mask), target))
        },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nb(
    worker: *const Worker,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    tag: u64,
    mask: u64,
    cb: AnyCallback,
) -> ucs_status_ptr_t {
    ucp_tag_recv_nbx(worker, buffer, count, tag, mask, &always_with_request(datatype, cb))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nbr(
    worker: *const Worker,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    tag: u64,
    mask: u64,
    request: Pointer,
) -> ucs_status_t {
    let param = in_request(always_with_request(datatype, None), request);
    status_in(ucp_tag_recv_nbx(worker, buffer, count, tag, mask, &param)).min(UCS_OK)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_probe_nb(
    worker: *const Worker,
    tag: u64,
    mask: u64,
    remove: std::ffi::c_int,
    info: *mut ucp_tag_recv_info_t,
) -> *mut Message {
    let (worker, which) = (Worker::enter(worker), Match::masked(tag, mask));
    let found = match remove {
        0 => worker.core.probe(which).map(|it| (it.tag, it.len, LEFT_IN_PLACE)),
        _ => worker.core.claim(which).map(|it| (it.tag(), it.len(), Box::into_raw(Box::new(it)))),
    };
    let Some((sender_tag, length, message)) = found else { return ptr::null_mut() };
    *info = ucp_tag_recv_info_t { sender_tag, length };
    message
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: *const Worker,
    buffer: Pointer,
    count: usize,
    message: *mut Message,
    param: Param,
) -> ucs_status_ptr_t {
    operate(worker, param, Reports::TagInfo, |worker, call| {
        if message.is_null() || message == LEFT_IN_PLACE {
            return Err(Failure::invalid(
                "only a probe that removes its message gives one to receive",
            ));
        }
        let message = Box::from_raw(message);
        let Data { span, staging } = typed(buffer, count, param).target(worker)?;
        let receive = span.lend(worker, |slice| message.recv(slice))?;
        Ok(call
            .follow(worker, receive, |worker, result| Outcome::of_receive(worker, result, staging)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_msg_recv_nb(
    worker: *const Worker,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    message: *mut Message,
    cb: AnyCallback,
) -> ucs_status_ptr_t {
    ucp_tag_msg_recv_nbx(worker, buffer, count, message, &always_with_request(datatype, cb))
}
