//! The C functions.
//!
//! # Safety
//! Each has the contract that UCP's documentation gives it: handles are alive, pointers are valid
//! for what the field masks name, buffers stay until their operations end, and a worker is used as
//! its thread mode allows. That contract is what makes each unsafe operation here sound.

#![allow(unsafe_op_in_unsafe_fn)]

use std::{
    borrow::Cow,
    collections::BTreeMap,
    ffi::{CStr, CString, c_char, c_uint},
    ptr,
};

use ferrolane::MemoryType;
use parking_lot::Mutex;

use crate::{
    abi::*,
    datatype::Typed,
    endpoint::Ep,
    request::{Call, Reports, Request},
    span::Hint,
    status::{Failure, Result, status_in, status_of},
    worker::{Entered, Worker},
};

/// Reads a member of a client's structure, if the field mask names it.
macro_rules! given {
    ($structure:ident.$member:ident if $field:expr) => {
        ((*$structure).field_mask & $field != 0).then(|| (*$structure).$member)
    };
}

/// Writes a member of a client's structure, if the field mask names it.
macro_rules! answer {
    ($structure:ident.$member:ident = $value:expr, if $field:expr) => {
        if (*$structure).field_mask & $field != 0 {
            (*$structure).$member = $value;
        }
    };
}

mod am;
mod context;
mod endpoint;
mod libucs;
mod memory;
mod request;
mod rma;
mod stream;
mod tag;
mod unsupported;
mod worker;

type Param = *const ucp_request_param_t;

const BYTES: u64 = 1 << UCP_DATATYPE_SHIFT;

/// The parameters for one of UCP's older calls, which take them one by one.
#[inline]
fn param(datatype: u64, cb: AnyCallback, flags: u32) -> ucp_request_param_t {
    let op_attr_mask =
        UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_FLAGS;
    ucp_request_param_t { op_attr_mask, flags, cb, datatype, ..NO_PARAM }
}

#[inline]
unsafe fn flags(param: Param) -> u32 {
    option!(param.flags if UCP_OP_ATTR_FIELD_FLAGS).unwrap_or(0)
}

#[inline]
unsafe fn typed(buffer: Pointer, count: usize, param: Param) -> Typed {
    let memh = option!(param.memh if UCP_OP_ATTR_FIELD_MEMH).filter(|it| !it.is_null());
    let hint = match (memh, option!(param.memory_type if UCP_OP_ATTR_FIELD_MEMORY_TYPE)) {
        (Some(mapping), _) => Hint::Mapping(mapping.cast()),
        (None, Some(UCS_MEMORY_TYPE_HOST)) => Hint::Host,
        _ => Hint::None,
    };
    let datatype = option!(param.datatype if UCP_OP_ATTR_FIELD_DATATYPE).unwrap_or(BYTES);
    Typed::new(buffer, count, datatype, hint)
}

/// Has `start` begin an operation under the worker's lock.
#[inline(always)]
unsafe fn operate(
    worker: *const Worker,
    param: Param,
    reports: Reports,
    start: impl FnOnce(&Worker, Call) -> Result<ucs_status_ptr_t>,
) -> ucs_status_ptr_t {
    let (worker, call) = (Worker::enter(worker), Call::new(param, reports));
    let started = match (*param).op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL {
        0 => start(&worker, call),
        _ => Err(Failure::unsupported("UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL")),
    };
    started.unwrap_or_else(|failure| call.refuse(&worker, failure))
}

/// [`operate`], for an operation of an endpoint that reports only its status.
#[inline(always)]
unsafe fn operate_on(
    ep: *const Ep,
    param: Param,
    start: impl FnOnce(&Ep, Call) -> Result<ucs_status_ptr_t>,
) -> ucs_status_ptr_t {
    operate(
        (*ep).worker(),
        param,
        Reports::Nothing,
        #[inline(always)]
        |_, call| start(&*ep, call),
    )
}

#[inline(always)]
unsafe fn enter<'a>(ep: *const Ep) -> Entered<'a> {
    Worker::enter((*ep).worker())
}

/// Makes progress until an operation has ended, and frees its request.
unsafe fn wait(worker: *const Worker, started: ucs_status_ptr_t) -> ucs_status_t {
    if status_in(started) != UCS_INPROGRESS {
        return status_in(started);
    }
    let request = Request::from_client(started);
    loop {
        if let Some(outcome) = request.outcome() {
            request.release(&Worker::enter(worker));
            return outcome.status;
        }
        Worker::progress(worker);
    }
}

/// Runs a function that returns a status.
fn attempt(body: impl FnOnce() -> Result) -> ucs_status_t {
    status_of(body())
}

fn required<T>(value: Option<T>, field: &str) -> Result<T> {
    value.ok_or_else(|| Failure::invalid(format_args!("{field} is missing")))
}

unsafe fn text<'a>(text: *const c_char) -> Option<Cow<'a, str>> {
    (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
}

/// Writes as much of `text` as fits, and a NUL.
unsafe fn write_text(text: &str, to: *mut c_char, room: usize) {
    if let Some(len) = room.checked_sub(1).map(|room| room.min(text.len())) {
        ptr::copy_nonoverlapping(text.as_ptr().cast(), to, len);
        *to.add(len) = 0;
    }
}

unsafe fn name(text: &str) -> [c_char; UCP_ENTITY_NAME_MAX] {
    let mut name = [0; UCP_ENTITY_NAME_MAX];
    write_text(text, name.as_mut_ptr(), name.len());
    name
}

unsafe fn print(stream: *mut libc::FILE, text: &str) {
    libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream);
}

/// A copy for the client, in at least `room` bytes that `free` takes.
unsafe fn copy_out(bytes: &[u8], room: usize) -> Result<*mut u8> {
    let copy = libc::calloc(room.max(bytes.len()), 1).cast::<u8>();
    if copy.is_null() {
        return Err(Failure(UCS_ERR_NO_MEMORY));
    }
    ptr::copy_nonoverlapping(bytes.as_ptr(), copy, bytes.len());
    Ok(copy)
}

/// A text that the client may keep for as long as it runs.
fn lasting(text: &str) -> *const c_char {
    static TEXTS: Mutex<BTreeMap<String, CString>> = Mutex::new(BTreeMap::new());
    TEXTS.lock().entry(text.into()).or_insert(CString::new(text).unwrap_or_default()).as_ptr()
}

const MEMORY_TYPES: [(c_uint, MemoryType); 3] = [
    (UCS_MEMORY_TYPE_HOST, MemoryType::Host),
    (UCS_MEMORY_TYPE_CUDA, MemoryType::Cuda),
    (UCS_MEMORY_TYPE_CUDA_MANAGED, MemoryType::CudaManaged),
];
