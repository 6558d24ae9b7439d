//! Active messages.

use super::*;
use crate::{
    am::Handler,
    inbox::{MAX_AM_HEADER, Prefix},
};

fn checked_id(id: c_uint) -> Result<u16> {
    id.try_into()
        .map_err(|_| Failure::invalid(format_args!("the active message id {id} is over 65535")))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_set_am_recv_handler(
    worker: *const Worker,
    param: *const ucp_am_handler_param_t,
) -> ucs_status_t {
    attempt(|| {
        let id = required(given!(param.id if UCP_AM_HANDLER_PARAM_FIELD_ID), "a handler's id")?;
        let cb =
            required(given!(param.cb if UCP_AM_HANDLER_PARAM_FIELD_CB), "a handler's callback")?;
        let arg = given!(param.arg if UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or(ptr::null_mut());
        Worker::enter(worker).handlers.set(checked_id(id)?, cb.map(Handler::Recv), arg);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_set_am_handler(
    worker: *const Worker,
    id: u16,
    cb: Option<AmCallback>,
    arg: Pointer,
    _flags: u32,
) -> ucs_status_t {
    Worker::enter(worker).handlers.set(id, cb.map(Handler::Whole), arg);
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_send_nbx(
    ep: *const Ep,
    id: c_uint,
    header: *const u8,
    header_len: usize,
    buffer: Pointer,
    count: usize,
    param: Param,
) -> ucs_status_ptr_t {
    operate_on(ep, param, |ep, call| {
        let header = match header_len {
            0 => &[],
            1..=MAX_AM_HEADER => std::slice::from_raw_parts(header, header_len),
            _ => {
                return Err(Failure::invalid(format_args!(
                    "a header is over {MAX_AM_HEADER} bytes"
                )));
            }
        };
        let prefix = Prefix::active(checked_id(id)?, flags(param) as u8);
        Ok(ep.send_message(call, prefix, header, typed(buffer, count, param).source(ep.worker())?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_send_nb(
    ep: *const Ep,
    id: u16,
    buffer: Pointer,
    count: usize,
    datatype: u64,
    cb: AnyCallback,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let param = param(datatype, cb, flags | UCP_AM_SEND_FLAG_EAGER);
    ucp_am_send_nbx(ep, id.into(), ptr::null(), 0, buffer, count, &param)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: *const Worker,
    data: Pointer,
    buffer: Pointer,
    count: usize,
    param: Param,
) -> ucs_status_ptr_t {
    operate(worker, param, Reports::Length, |worker, call| {
        worker.handlers.receive(worker, call, data, typed(buffer, count, param).target(worker)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_data_release(worker: *const Worker, data: Pointer) {
    Worker::enter(worker).handlers.release(data);
}
