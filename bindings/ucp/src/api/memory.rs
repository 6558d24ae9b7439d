//! Mappings and their keys.

use std::ffi::c_int;

use ferrolane::Access;
use zerocopy::IntoBytes;

use super::{context::share, *};
use crate::{
    context::Context,
    mapping::Mapping,
    rkey::{PackedKey, Rkey},
};

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_map(
    context: *const Context,
    params: *const ucp_mem_map_params_t,
    memh: *mut *mut Mapping,
) -> ucs_status_t {
    attempt(|| {
        if (*params).field_mask & UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER != 0 {
            return Err(Failure::unsupported("exported memory handles"));
        }
        let len = given!(params.length if UCP_MEM_MAP_PARAM_FIELD_LENGTH);
        let len = required(len, "UCP_MEM_MAP_PARAM_FIELD_LENGTH")?;
        let address =
            given!(params.address if UCP_MEM_MAP_PARAM_FIELD_ADDRESS).unwrap_or(ptr::null_mut());
        let flags = given!(params.flags if UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let access = match given!(params.prot if UCP_MEM_MAP_PARAM_FIELD_PROT) {
            Some(prot) if prot & UCP_MEM_MAP_PROT_REMOTE_WRITE == 0 => Access::ReadOnly,
            _ => Access::ReadWrite,
        };
        let memory_type = match given!(params.memory_type if UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE) {
            None | Some(UCS_MEMORY_TYPE_UNKNOWN) => Some(MemoryType::Host),
            Some(code) => MEMORY_TYPES.iter().find(|it| it.0 == code).map(|it| it.1),
        };
        let allocates = flags & UCP_MEM_MAP_ALLOCATE != 0;
        let fixed = (flags & UCP_MEM_MAP_FIXED != 0).then_some(address);
        let is_page = !address.is_null()
            && address.addr().is_multiple_of(libc::sysconf(libc::_SC_PAGESIZE) as usize);
        if fixed.is_some() && !(allocates && is_page && memory_type == Some(MemoryType::Host)) {
            return Err(Failure::invalid(
                "UCP_MEM_MAP_FIXED only allocates host memory at a page's start",
            ));
        }
        *memh = Box::into_raw(if allocates && len > 0 {
            // OpenSHMEM tries an adapter's memory first, and expects to be refused.
            let memory_type = memory_type.ok_or(Failure(UCS_ERR_UNSUPPORTED))?;
            Mapping::allocate(share(context), (memory_type, len), fixed, access)
        } else {
            Mapping::register(share(context), (address, len), access)
        }?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_unmap(_: *const Context, memh: *mut Mapping) -> ucs_status_t {
    attempt(|| {
        drop(Box::from_raw(required(memh.as_mut(), "a memory handle")?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_query(
    memh: *const Mapping,
    attr: *mut ucp_mem_attr_t,
) -> ucs_status_t {
    let mapping = &*memh;
    let known = MEMORY_TYPES.iter().find(|it| it.1 == mapping.memory_type());
    answer!(attr.address = ptr::with_exposed_provenance_mut(mapping.address), if UCP_MEM_ATTR_FIELD_ADDRESS);
    answer!(attr.length = mapping.len(), if UCP_MEM_ATTR_FIELD_LENGTH);
    answer!(attr.mem_type = known.map_or(UCS_MEMORY_TYPE_UNKNOWN, |it| it.0), if UCP_MEM_ATTR_FIELD_MEM_TYPE);
    UCS_OK
}

/// The advice is only a hint, and no path of ours gains by it.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_advise(
    _: *const Context,
    _: *const Mapping,
    _params: Pointer,
) -> ucs_status_t {
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_pack(
    _: *const Context,
    memh: *const Mapping,
    buffer: *mut *mut u8,
    len: *mut usize,
) -> ucs_status_t {
    attempt(|| {
        let key = required(memh.as_ref(), "a memory handle")?.expose()?;
        (*buffer, *len) = (copy_out(key.as_bytes(), 0)?, size_of_val(&key));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_memh_pack(
    memh: *const Mapping,
    params: *const ucp_memh_pack_params_t,
    buffer: *mut *mut u8,
    len: *mut usize,
) -> ucs_status_t {
    match given!(params.flags if UCP_MEMH_PACK_PARAM_FIELD_FLAGS).unwrap_or(0)
        & UCP_MEMH_PACK_FLAG_EXPORT
    {
        0 => ucp_rkey_pack(ptr::null(), memh, buffer, len),
        _ => Failure::unsupported("exported memory handles").0,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_buffer_release(buffer: Pointer) {
    libc::free(buffer);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_memh_buffer_release(buffer: Pointer, _params: Pointer) {
    libc::free(buffer);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_rkey_unpack(
    ep: *const Ep,
    buffer: *const u8,
    rkey: *mut *mut Rkey,
) -> ucs_status_t {
    attempt(|| {
        let new = Rkey::new(PackedKey::read(buffer)?, (*ep).worker(), (*ep).handle());
        *rkey = Box::into_raw(Box::new(new));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_destroy(rkey: *mut Rkey) {
    drop(Box::from_raw(rkey));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_ptr(
    rkey: *const Rkey,
    remote: u64,
    local: *mut *mut u8,
) -> ucs_status_t {
    let worker = Worker::enter((*rkey).worker);
    attempt(|| {
        let ep = worker.eps.borrow().get(&(*rkey).ep).cloned();
        let ep = ep.ok_or(Failure(UCS_ERR_UNREACHABLE))?;
        *local = (*rkey).pointer(&ep, remote)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_compare(
    _: *const Worker,
    first: *const Rkey,
    second: *const Rkey,
    _params: Pointer,
    order: *mut c_int,
) -> ucs_status_t {
    *order = (*first).packed.cmp(&(*second).packed) as c_int;
    UCS_OK
}
