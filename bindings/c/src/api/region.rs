//! Memory that peers may reach, at its owner and at an importer.

use std::ffi::{c_char, CString};

use ferrolane::{Access, Region, RemoteRegion, Request};
use parking_lot::Mutex;

use super::*;
use crate::{
    arguments::{access_of, memory_code, text},
    boundary::{c_string, create, free, guard, invalid, named, report, required},
    pending::start,
    sized,
};

/// Memory of ours that the holders of its key can reach.
pub struct fl_region {
    key: CString,
    /// None once it has been revoked.
    parts: Mutex<Vec<Region>>,
}

impl fl_region {
    pub(super) fn new(keyed: Region, others: Vec<Region>) -> Self {
        let key = c_string(keyed.key());
        Self { key, parts: Mutex::new([keyed].into_iter().chain(others).collect()) }
    }
}

/// A peer's region. It does not keep the connection open.
pub struct fl_remote(pub(crate) RemoteRegion);

/// `FL_READ_ONLY` or `FL_READ_WRITE`.
pub type fl_access = u32;

/// Peers may get.
pub const FL_READ_ONLY: fl_access = 0;
/// Peers may get, put and use atomics.
pub const FL_READ_WRITE: fl_access = 1;

/// What a peer's region is.
#[repr(C)]
pub struct fl_remote_info {
    /// Set by `FL_INIT`.
    pub struct_size: usize,
    /// Its length.
    pub len: usize,
    /// Where it lives.
    pub memory_type: fl_memory_type,
    /// What its key allows.
    pub access: fl_access,
}

/// Lets the peers that are given the region's key reach a range of a buffer. A peer on this host
/// may map it, and can then see the whole allocation that it is part of.
#[no_mangle]
pub extern "C" fn fl_expose(
    worker: Option<&fl_worker>,
    buffer: Option<&fl_buffer>,
    offset: usize,
    len: usize,
    access: fl_access,
    region: Option<&mut *mut fl_region>,
) -> fl_status {
    create(named!(region), || {
        let memory = required!(buffer).0.slice(offset, len);
        Ok(fl_region::new(required!(worker).0.expose(memory, access_of(access)?)?, Vec::new()))
    })
}

/// Revokes it in the background, unless that has been done.
#[no_mangle]
pub extern "C" fn fl_region_free(region: Option<Box<fl_region>>) {
    free(region);
}

/// The text that a connected peer imports it with.
#[no_mangle]
pub extern "C" fn fl_region_key(
    region: Option<&fl_region>,
    key: Option<&mut *const c_char>,
) -> fl_status {
    guard(|| {
        *required!(key) = required!(region).key.as_ptr();
        Ok(())
    })
}

/// Makes the key stale, and ends when every importer has drained its transfers and unmapped. From
/// then on no peer changes a byte of it. The handle remains to be freed.
#[no_mangle]
pub extern "C" fn fl_region_revoke(
    region: Option<&fl_region>,
    request: Option<&mut *mut fl_request>,
) -> fl_status {
    start(request, || {
        let parts = std::mem::take(&mut *required!(region).parts.lock());
        if parts.is_empty() {
            return Err(invalid("the region has been revoked already"));
        }
        Request::all(parts.into_iter().map(Region::revoke))
    })
}

/// Asks the peer for the region that has this key. It blocks for one round trip.
#[no_mangle]
pub unsafe extern "C" fn fl_import(
    endpoint: Option<&fl_endpoint>,
    key: *const c_char,
    remote: Option<&mut *mut fl_remote>,
) -> fl_status {
    create(named!(remote), || {
        // SAFETY: the caller lends the text.
        required!(endpoint).0.import(&unsafe { text(named!(key)) }?.parse()?).map(fl_remote)
    })
}

/// Operations in flight on it go on.
#[no_mangle]
pub extern "C" fn fl_remote_free(remote: Option<Box<fl_remote>>) {
    free(remote);
}

/// Describes a peer's region.
#[no_mangle]
pub unsafe extern "C" fn fl_remote_query(
    remote: Option<&fl_remote>,
    info: *mut fl_remote_info,
) -> fl_status {
    guard(|| {
        let remote = &required!(remote).0;
        let access = if remote.access() == Access::ReadOnly { FL_READ_ONLY } else { FL_READ_WRITE };
        let memory_type = memory_code(remote.memory_type());
        let value = fl_remote_info { struct_size: 0, len: remote.len(), memory_type, access };
        // SAFETY: the caller lends the struct.
        unsafe { sized::write(named!(info), value) }
    })
}

/// Maps it, as a buffer that is the peer's memory itself. The owner's revocation waits until that
/// is freed. With several GPUs or CUDA contexts, it is mapped for the kernels that reach `near`,
/// which may be null.
#[no_mangle]
pub extern "C" fn fl_remote_map(
    remote: Option<&fl_remote>,
    near: Option<&fl_buffer>,
    buffer: Option<&mut *mut fl_buffer>,
) -> fl_status {
    create(named!(buffer), || {
        let remote = &required!(remote).0;
        near.map_or_else(|| remote.map(), |near| remote.map_near(&near.0)).map(fl_buffer)
    })
}

/// Like `fl_endpoint_explain`, with what only a real buffer and key can tell.
#[no_mangle]
pub extern "C" fn fl_remote_explain(
    remote: Option<&fl_remote>,
    buffer: Option<&fl_buffer>,
    json: Option<&mut *mut c_char>,
) -> fl_status {
    report(json, || required!(remote).0.explain(&required!(buffer).0))
}
