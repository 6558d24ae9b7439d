//! The functions that only refuse. If one were missing, a client would fail to load, or would give
//! our handles to UCX's own library.

use super::*;

/// Each ignores its arguments, which the C calling conventions allow.
macro_rules! refusals {
    ($($name:ident -> $type:ty = $result:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            $result(Failure::unsupported(stringify!($name)))
        }
    )*};
}

fn status(failure: Failure) -> ucs_status_t {
    failure.0
}

fn zero<T: Default>(_: Failure) -> T {
    T::default()
}

refusals! {
    ucp_conn_request_query -> ucs_status_t = status;
    ucp_ep_evaluate_perf -> ucs_status_t = status;
    ucp_ep_modify_nb -> ucs_status_ptr_t = Failure::pointer;
    ucp_mem_print_info -> () = zero;
    ucp_request_alloc -> Pointer = zero;
    ucp_device_local_mem_list_create -> ucs_status_t = status;
    ucp_device_remote_mem_list_create -> ucs_status_t = status;
    ucp_device_get_mem_list_length -> u32 = zero;
    ucp_device_mem_list_release -> () = zero;
    ucp_device_counter_init -> ucs_status_t = status;
    ucp_device_counter_read -> u64 = zero;
}
