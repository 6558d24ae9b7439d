//! Requests and datatypes.

use std::ffi::c_int;

use super::*;
use crate::datatype::Generic;

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_check_status(request: Pointer) -> ucs_status_t {
    Request::from_client(request).outcome().map_or(UCS_INPROGRESS, |it| it.status)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_is_completed(request: Pointer) -> c_int {
    Request::from_client(request).outcome().is_some().into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_request_test(
    request: Pointer,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    let Some(outcome) = Request::from_client(request).outcome() else { return UCS_INPROGRESS };
    if !info.is_null() {
        *info = outcome.info;
    }
    outcome.status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_test(
    request: Pointer,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    ucp_tag_recv_request_test(request, info)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_recv_request_test(
    request: Pointer,
    len: *mut usize,
) -> ucs_status_t {
    let Some(outcome) = Request::from_client(request).outcome() else { return UCS_INPROGRESS };
    *len = outcome.info.length;
    outcome.status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_query(
    request: Pointer,
    attr: *mut ucp_request_attr_t,
) -> ucs_status_t {
    attempt(|| {
        let status = ucp_request_check_status(request);
        if let Some(to) = given!(attr.debug_string if UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
            let room = given!(attr.debug_string_size if UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE);
            let state = if status == UCS_INPROGRESS { "in progress" } else { "ended" };
            let room = required(room, "UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE")?;
            write_text(&format!("a request of Ferrolane, {state}"), to, room);
        }
        answer!(attr.status = status, if UCP_REQUEST_ATTR_FIELD_STATUS);
        answer!(attr.mem_type = UCS_MEMORY_TYPE_UNKNOWN, if UCP_REQUEST_ATTR_FIELD_MEM_TYPE);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_cancel(worker: *const Worker, request: Pointer) {
    Request::from_client(request).cancel(&Worker::enter(worker));
}

/// Unlike `ucp_request_free`, this lets the callback run.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_release(request: Pointer) {
    let request = Request::from_client(request);
    request.release(&Worker::enter(request.worker()));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_request_free(request: Pointer) {
    let request = Request::from_client(request);
    let worker = Worker::enter(request.worker());
    request.silence();
    request.release(&worker);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_create_generic(
    ops: *const ucp_generic_dt_ops_t,
    context: Pointer,
    datatype: *mut u64,
) -> ucs_status_t {
    *datatype = Generic { ops: *ops, context }.into_handle();
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_destroy(datatype: u64) {
    if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC {
        drop(Box::from_raw(Generic::of_handle(datatype)));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_query(datatype: u64, attr: *mut ucp_datatype_attr_t) -> ucs_status_t {
    attempt(|| {
        let buffer = match given!(attr.buffer if UCP_DATATYPE_ATTR_FIELD_BUFFER) {
            None if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG => ptr::null_mut(),
            buffer => required(buffer, "UCP_DATATYPE_ATTR_FIELD_BUFFER")?,
        };
        let count = given!(attr.count if UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1);
        let typed = Typed::new(buffer, count, datatype, Hint::None);
        answer!(attr.packed_size = typed.packed_len()?, if UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE);
        Ok(())
    })
}
