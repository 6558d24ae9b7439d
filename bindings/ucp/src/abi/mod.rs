//! The constants and structures of UCP's ABI, as of UCX 1.22, under their C names.
//!
//! A client that was built for an older release passes shorter structures, and a member that the
//! field mask does not name is garbage. So members are reached one by one, through raw pointers.

#![allow(non_camel_case_types)]

#[cfg(test)]
mod tests;

use std::ffi::{c_char, c_int, c_uint, c_void};

pub(crate) type ucs_status_t = i8;
/// Null for an operation that has ended, a negative status, or a request.
pub(crate) type ucs_status_ptr_t = *mut c_void;
pub(crate) type Pointer = *mut c_void;
/// A callback whose type depends on the call that is given it.
pub(crate) type AnyCallback = Option<unsafe extern "C" fn()>;
pub(crate) type RequestHook = Option<unsafe extern "C" fn(Pointer)>;
pub(crate) type ListenerCallback = Option<unsafe extern "C" fn(Pointer, Pointer)>;
pub(crate) type AmCallback =
    unsafe extern "C" fn(Pointer, Pointer, usize, Pointer, c_uint) -> ucs_status_t;
pub(crate) type AmRecvCallback = unsafe extern "C" fn(
    Pointer,
    *const u8,
    usize,
    Pointer,
    usize,
    *const ucp_am_recv_param_t,
) -> ucs_status_t;

/// Reads one of the parameters of an operation, if their mask names it.
macro_rules! option {
    ($param:ident.$member:ident if $field:expr) => {
        ((*$param).op_attr_mask & $field != 0).then(|| (*$param).$member)
    };
}
pub(crate) use option;

pub(crate) const NO_PARAM: ucp_request_param_t = {
    // SAFETY: each member may be zero.
    unsafe { std::mem::zeroed() }
};

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub(crate) const $name: $type = $value;)*)*

        #[cfg(test)]
        const CONSTANTS: &[(&str, i128)] = &[$($((stringify!($name), $name as i128)),*),*];
    };
}

macro_rules! structures {
    ($($name:ident { $($member:ident: $type:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub(crate) struct $name { $(pub $member: $type),* }
        )*

        #[cfg(test)]
        const STRUCTURES: &[tests::Structure] = &[$(tests::Structure {
            name: stringify!($name),
            size: size_of::<$name>(),
            members: &[$(
                (stringify!($member), std::mem::offset_of!($name, $member), size_of::<$type>())
            ),*],
        }),*];
    };
}

constants! {
    ucs_status_t {
        UCS_OK = 0,
        UCS_INPROGRESS = 1,
        UCS_ERR_IO_ERROR = -3,
        UCS_ERR_NO_MEMORY = -4,
        UCS_ERR_INVALID_PARAM = -5,
        UCS_ERR_UNREACHABLE = -6,
        UCS_ERR_INVALID_ADDR = -7,
        UCS_ERR_MESSAGE_TRUNCATED = -9,
        UCS_ERR_BUSY = -15,
        UCS_ERR_CANCELED = -16,
        UCS_ERR_OUT_OF_RANGE = -19,
        UCS_ERR_TIMED_OUT = -20,
        UCS_ERR_UNSUPPORTED = -22,
        UCS_ERR_REJECTED = -23,
        UCS_ERR_NOT_CONNECTED = -24,
        UCS_ERR_CONNECTION_RESET = -25,
        UCS_ERR_LAST = -100,
    }
    usize {
        UCP_ENTITY_NAME_MAX = 32,
    }
    u64 {
        UCP_PARAM_FIELD_FEATURES = 1,
        UCP_PARAM_FIELD_REQUEST_SIZE = 1 << 1,
        UCP_PARAM_FIELD_REQUEST_INIT = 1 << 2,
        UCP_PARAM_FIELD_REQUEST_CLEANUP = 1 << 3,
        UCP_FEATURE_STREAM = 1 << 5,
        UCP_FEATURE_AM = 1 << 6,

        UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 1,
        UCP_ATTR_FIELD_REQUEST_SIZE = 1,
        UCP_ATTR_FIELD_THREAD_MODE = 1 << 1,
        UCP_ATTR_FIELD_MEMORY_TYPES = 1 << 2,
        UCP_ATTR_FIELD_NAME = 1 << 3,
        UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 1 << 4,

        UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1,
        UCP_WORKER_PARAM_FIELD_USER_DATA = 1 << 3,
        UCP_WORKER_PARAM_FIELD_EVENT_FD = 1 << 4,
        UCP_WORKER_PARAM_FIELD_NAME = 1 << 6,
        UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 1 << 7,
        UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1,
        UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
        UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 1 << 3,
        UCP_WORKER_ATTR_FIELD_NAME = 1 << 4,
        UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 1 << 5,
        UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 1,

        UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 1,
        UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 1 << 1,
        UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 1 << 2,
        UCP_LISTENER_ATTR_FIELD_SOCKADDR = 1,

        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1,
        UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2,
        UCP_EP_PARAM_FIELD_USER_DATA = 1 << 3,
        UCP_EP_PARAM_FIELD_SOCK_ADDR = 1 << 4,
        UCP_EP_PARAM_FIELD_CONN_REQUEST = 1 << 6,
        UCP_EP_ATTR_FIELD_NAME = 1,
        UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 1 << 1,
        UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 1 << 2,
        UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3,
        UCP_EP_ATTR_FIELD_USER_DATA = 1 << 4,

        UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1,
        UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1 << 1,
        UCP_MEM_MAP_PARAM_FIELD_FLAGS = 1 << 2,
        UCP_MEM_MAP_PARAM_FIELD_PROT = 1 << 3,
        UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 1 << 4,
        UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 1 << 5,
        UCP_MEM_ATTR_FIELD_ADDRESS = 1,
        UCP_MEM_ATTR_FIELD_LENGTH = 1 << 1,
        UCP_MEM_ATTR_FIELD_MEM_TYPE = 1 << 2,
        UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 1,
        UCP_MEMH_PACK_FLAG_EXPORT = 1,

        UCP_DATATYPE_CONTIG = 0,
        UCP_DATATYPE_IOV = 2,
        UCP_DATATYPE_GENERIC = 7,
        UCP_DATATYPE_SHIFT = 3,
        UCP_DATATYPE_CLASS_MASK = 7,
        UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 1,
        UCP_DATATYPE_ATTR_FIELD_BUFFER = 1 << 1,
        UCP_DATATYPE_ATTR_FIELD_COUNT = 1 << 2,

        UCP_REQUEST_ATTR_FIELD_INFO_STRING = 1,
        UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 1 << 1,
        UCP_REQUEST_ATTR_FIELD_STATUS = 1 << 2,
        UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 1 << 3,

        UCP_AM_HANDLER_PARAM_FIELD_ID = 1,
        UCP_AM_HANDLER_PARAM_FIELD_CB = 1 << 2,
        UCP_AM_HANDLER_PARAM_FIELD_ARG = 1 << 3,
        UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1,
        UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
        UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17,
    }
    c_uint {
        UCS_THREAD_MODE_SINGLE = 0,
        UCS_THREAD_MODE_MULTI = 2,
        UCS_MEMORY_TYPE_HOST = 0,
        UCS_MEMORY_TYPE_CUDA = 1,
        UCS_MEMORY_TYPE_CUDA_MANAGED = 2,
        UCS_MEMORY_TYPE_UNKNOWN = 10,
        UCS_CONFIG_PRINT_CONFIG = 1,
        UCS_CONFIG_PRINT_HEADER = 1 << 1,

        UCP_OP_ATTR_FIELD_REQUEST = 1,
        UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1,
        UCP_OP_ATTR_FIELD_USER_DATA = 1 << 2,
        UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
        UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
        UCP_OP_ATTR_FIELD_REPLY_BUFFER = 1 << 5,
        UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
        UCP_OP_ATTR_FIELD_RECV_INFO = 1 << 7,
        UCP_OP_ATTR_FIELD_MEMH = 1 << 8,
        UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,

        UCP_EP_CLOSE_FLAG_FORCE = 1,
        UCP_EP_CLOSE_MODE_FORCE = 0,
        UCP_MEM_MAP_ALLOCATE = 1 << 1,
        UCP_MEM_MAP_FIXED = 1 << 2,
        UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9,
        UCP_AM_SEND_FLAG_REPLY = 1,
        UCP_AM_SEND_FLAG_EAGER = 1 << 1,
        UCP_AM_SEND_FLAG_RNDV = 1 << 2,
        UCP_CB_PARAM_FLAG_DATA = 1,
        UCP_STREAM_RECV_FLAG_WAITALL = 1,

        UCP_ATOMIC_OP_ADD = 0,
        UCP_ATOMIC_OP_SWAP = 1,
        UCP_ATOMIC_OP_CSWAP = 2,
        UCP_ATOMIC_OP_AND = 3,
        UCP_ATOMIC_OP_OR = 4,
        UCP_ATOMIC_OP_XOR = 5,
        UCP_ATOMIC_POST_OP_ADD = 0,
        UCP_ATOMIC_POST_OP_AND = 1,
        UCP_ATOMIC_POST_OP_OR = 2,
        UCP_ATOMIC_POST_OP_XOR = 3,
    }
}

structures! {
    ucp_params_t {
        field_mask: u64,
        features: u64,
        request_size: usize,
        request_init: RequestHook,
        request_cleanup: RequestHook,
    }
    ucp_lib_attr_t { field_mask: u64, max_thread_level: c_uint }
    ucp_context_attr_t {
        field_mask: u64,
        request_size: usize,
        thread_mode: c_uint,
        memory_types: u64,
        name: [c_char; UCP_ENTITY_NAME_MAX],
        device_counter_size: usize,
    }
    ucp_worker_params_t {
        field_mask: u64,
        thread_mode: c_uint,
        cpu_mask: [u64; 16],
        events: c_uint,
        user_data: Pointer,
        event_fd: c_int,
        flags: u64,
        name: *const c_char,
        am_alignment: usize,
    }
    ucp_worker_attr_t {
        field_mask: u64,
        thread_mode: c_uint,
        address_flags: u32,
        address: *mut u8,
        address_length: usize,
        max_am_header: usize,
        name: [c_char; UCP_ENTITY_NAME_MAX],
        max_debug_string: usize,
    }
    ucp_worker_address_attr_t { field_mask: u64, worker_uid: u64 }
    ucs_sock_addr_t { addr: *const libc::sockaddr, addrlen: libc::socklen_t }
    ucp_listener_conn_handler_t { cb: ListenerCallback, arg: Pointer }
    ucp_listener_params_t {
        field_mask: u64,
        sockaddr: ucs_sock_addr_t,
        accept_handler: ucp_listener_conn_handler_t,
        conn_handler: ucp_listener_conn_handler_t,
    }
    ucp_listener_attr_t { field_mask: u64, sockaddr: libc::sockaddr_storage }
    ucp_err_handler_t {
        cb: Option<unsafe extern "C" fn(Pointer, Pointer, ucs_status_t)>,
        arg: Pointer,
    }
    ucp_ep_params_t {
        field_mask: u64,
        address: *const u8,
        err_mode: c_uint,
        err_handler: ucp_err_handler_t,
        user_data: Pointer,
        flags: c_uint,
        sockaddr: ucs_sock_addr_t,
        conn_request: Pointer,
    }
    ucp_transport_entry_t { transport_name: *const c_char, device_name: *const c_char }
    ucp_transports_t {
        entries: *mut ucp_transport_entry_t,
        num_entries: c_uint,
        entry_size: usize,
    }
    ucp_ep_attr_t {
        field_mask: u64,
        name: [c_char; UCP_ENTITY_NAME_MAX],
        local_sockaddr: libc::sockaddr_storage,
        remote_sockaddr: libc::sockaddr_storage,
        transports: ucp_transports_t,
        user_data: Pointer,
    }
    ucp_mem_map_params_t {
        field_mask: u64,
        address: *mut u8,
        length: usize,
        flags: c_uint,
        prot: c_uint,
        memory_type: c_uint,
    }
    ucp_mem_attr_t { field_mask: u64, address: *mut u8, length: usize, mem_type: c_uint }
    ucp_memh_pack_params_t { field_mask: u64, flags: u64 }
    ucp_dt_iov_t { buffer: *mut u8, length: usize }
    ucp_generic_dt_ops_t {
        start_pack: Option<unsafe extern "C" fn(Pointer, Pointer, usize) -> Pointer>,
        start_unpack: Option<unsafe extern "C" fn(Pointer, Pointer, usize) -> Pointer>,
        packed_size: Option<unsafe extern "C" fn(Pointer) -> usize>,
        pack: Option<unsafe extern "C" fn(Pointer, usize, *mut u8, usize) -> usize>,
        unpack: Option<unsafe extern "C" fn(Pointer, usize, *const u8, usize) -> ucs_status_t>,
        finish: Option<unsafe extern "C" fn(Pointer)>,
    }
    ucp_datatype_attr_t { field_mask: u64, packed_size: usize, buffer: Pointer, count: usize }
    ucp_tag_recv_info_t { sender_tag: u64, length: usize }
    ucp_request_param_t {
        op_attr_mask: u32,
        flags: u32,
        request: Pointer,
        cb: AnyCallback,
        datatype: u64,
        user_data: Pointer,
        reply_buffer: Pointer,
        memory_type: c_uint,
        recv_info: Pointer,
        memh: Pointer,
    }
    ucp_request_attr_t {
        field_mask: u64,
        debug_string: *mut c_char,
        debug_string_size: usize,
        status: ucs_status_t,
        mem_type: c_uint,
    }
    ucp_am_handler_param_t {
        field_mask: u64,
        id: c_uint,
        flags: u32,
        cb: Option<AmRecvCallback>,
        arg: Pointer,
    }
    ucp_am_recv_param_t { recv_attr: u64, reply_ep: Pointer }
    ucp_stream_poll_ep_t { ep: Pointer, user_data: Pointer, flags: c_uint, reserved: [u8; 16] }
}
