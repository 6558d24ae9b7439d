//! The library, its configuration and its contexts.

use std::sync::Arc;

use super::*;
use crate::{
    config::Config,
    context::Context,
    request::{HEADER_SIZE, Layout},
    settings,
};

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get_version(major: *mut c_uint, minor: *mut c_uint, release: *mut c_uint) {
    (*major, *minor, *release) = (1, 22, 0);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_lib_query(attr: *mut ucp_lib_attr_t) -> ucs_status_t {
    answer!(attr.max_thread_level = UCS_THREAD_MODE_MULTI, if UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL);
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_read(
    prefix: *const c_char,
    _file: *const c_char,
    config: *mut *mut Config,
) -> ucs_status_t {
    *config = Box::into_raw(Box::new(Config::read(text(prefix).as_deref())));
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_release(config: *mut Config) {
    drop(Box::from_raw(config));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_modify(
    config: *mut Config,
    name: *const c_char,
    value: *const c_char,
) -> ucs_status_t {
    attempt(|| {
        let name = required(text(name), "a setting's name")?;
        (*config).set(&name, &required(text(value), "a setting's value")?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_print(
    config: *const Config,
    stream: *mut libc::FILE,
    title: *const c_char,
    flags: c_uint,
) {
    if flags & UCS_CONFIG_PRINT_HEADER != 0 {
        print(stream, &format!("\n#\n# {}\n#\n\n", text(title).unwrap_or_default()));
    }
    if flags & UCS_CONFIG_PRINT_CONFIG != 0 {
        print(stream, &(*config).to_string());
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_init_version(
    _major: c_uint,
    _minor: c_uint,
    params: *const ucp_params_t,
    config: *const Config,
    context: *mut *const Context,
) -> ucs_status_t {
    attempt(|| {
        let features = given!(params.features if UCP_PARAM_FIELD_FEATURES);
        let features = required(features, "UCP_PARAM_FIELD_FEATURES")?;
        let requests = Layout {
            size: given!(params.request_size if UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0),
            init: given!(params.request_init if UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
            cleanup: given!(params.request_cleanup if UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
        };
        let core = match config.as_ref() {
            Some(config) => settings::open_context(config),
            None => settings::open_context(&Config::read(None)),
        }?;
        let registry = Default::default();
        *context = Arc::into_raw(Arc::new(Context { core, features, requests, registry }));
        Ok(())
    })
}

/// One more reference to the context behind a handle.
pub(super) unsafe fn share(context: *const Context) -> Arc<Context> {
    Arc::increment_strong_count(context);
    Arc::from_raw(context)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_cleanup(context: *const Context) {
    drop(Arc::from_raw(context));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_context_query(
    _: *const Context,
    attr: *mut ucp_context_attr_t,
) -> ucs_status_t {
    // To find out whether there is a GPU would load its driver into every rank.
    let memory_types = MEMORY_TYPES.iter().map(|(code, _)| 1 << code).sum();
    answer!(attr.request_size = HEADER_SIZE, if UCP_ATTR_FIELD_REQUEST_SIZE);
    answer!(attr.thread_mode = UCS_THREAD_MODE_MULTI, if UCP_ATTR_FIELD_THREAD_MODE);
    answer!(attr.memory_types = memory_types, if UCP_ATTR_FIELD_MEMORY_TYPES);
    answer!(attr.name = name("ferrolane"), if UCP_ATTR_FIELD_NAME);
    answer!(attr.device_counter_size = 0, if UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE);
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_context_print_info(context: *const Context, stream: *mut libc::FILE) {
    print(stream, &(*context).describe());
}
