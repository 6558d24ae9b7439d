//! What a provider offers on one adapter.

use std::{
    ffi::{CStr, CString, c_char, c_int},
    ptr::{NonNull, null, null_mut},
    slice,
};

use ferrolane_uct::Result;

use super::{Code, Library, sys::*};

/// The registration modes that we can honour. A provider keeps those that it needs.
const MODES: c_int =
    FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT | FI_MR_HMEM;

/// A `fi_info`, with all of its attributes present.
pub(crate) struct Info {
    pub(super) library: &'static Library,
    raw: NonNull<fi_info>,
}

// SAFETY: it is plain data that only its owner changes.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

impl Info {
    /// Every offer of reliable datagrams with messages, put, get and `extra`, the best first.
    pub(crate) fn list(library: &'static Library, provider: &str, extra: u64) -> Result<Vec<Self>> {
        let Ok(provider) = CString::new(provider) else { return Ok(Vec::new()) };
        // SAFETY: given nothing, `fi_dupinfo` makes zeroed hints with every attribute. They own
        // the provider's name, so it comes from `malloc`. The list is freed after it is copied.
        unsafe {
            let hints = Self::copy(library, null())?;
            let raw = &mut *hints.raw();
            (raw.caps, raw.mode) = (FI_MSG | FI_RMA | extra, FI_CONTEXT | FI_CONTEXT2);
            (*raw.ep_attr).r#type = FI_EP_RDM;
            (*raw.tx_attr).op_flags = FI_DELIVERY_COMPLETE;
            let domain = &mut *raw.domain_attr;
            (domain.threading, domain.mr_mode) = (FI_THREAD_SAFE, MODES);
            (domain.data_progress, domain.resource_mgmt) = (FI_PROGRESS_MANUAL, FI_RM_ENABLED);
            if !provider.is_empty() {
                (*raw.fabric_attr).prov_name = libc::strdup(provider.as_ptr());
            }
            let mut first = null_mut();
            let status = (library.getinfo)(library.version, null(), null(), 0, raw, &mut first);
            match Code::check(status as isize) {
                Ok(_) => {}
                Err(Code(libc::ENODATA)) => return Ok(Vec::new()),
                Err(code) => return Err(code.cannot("list its providers")),
            }
            let all = std::iter::successors(first.as_ref(), |info| info.next.as_ref());
            let copies = all.map(|info| Self::copy(library, info)).collect();
            (library.freeinfo)(first);
            copies
        }
    }

    unsafe fn copy(library: &'static Library, from: *const fi_info) -> Result<Self> {
        // SAFETY: the caller passes null or a live one.
        let raw = NonNull::new(unsafe { (library.dupinfo)(from) });
        let raw = raw.ok_or_else(|| Code(libc::ENOMEM).cannot("describe a device"))?;
        // SAFETY: the copy is ours. Only puts are to wait for delivery, and each one asks for that.
        unsafe { raw.as_ref().tx_attr.as_mut() }.into_iter().for_each(|tx| tx.op_flags = 0);
        Ok(Self { library, raw })
    }

    pub(super) fn raw(&self) -> *mut fi_info {
        self.raw.as_ptr()
    }

    fn top(&self) -> &fi_info {
        // SAFETY: it is ours, and libfabric only reads it.
        unsafe { self.raw.as_ref() }
    }

    /// Something that this owns and points to, if it is there.
    fn part<T>(&self, pointer: *const T) -> Option<&T> {
        // SAFETY: each caller passes one of its own fields.
        unsafe { pointer.as_ref() }
    }

    fn text(&self, pointer: Option<*mut c_char>) -> &str {
        let first = pointer.and_then(|pointer| self.part(pointer).map(|_| pointer));
        // SAFETY: its names end in a zero.
        first.and_then(|first| unsafe { CStr::from_ptr(first) }.to_str().ok()).unwrap_or_default()
    }

    /// Such as `verbs;ofi_rxm`.
    pub(crate) fn provider(&self) -> &str {
        self.text(self.part(self.top().fabric_attr).map(|it| it.prov_name))
    }

    /// Whether this is one of the provider's layers, as `verbs` and `ofi_rxm` are of the one above.
    pub(crate) fn has_layer(&self, name: &str) -> bool {
        self.provider().split(';').any(|layer| layer == name)
    }

    /// The adapter's own address, in its format.
    pub(crate) fn source(&self) -> &[u8] {
        let fi_info { src_addr, src_addrlen, .. } = *self.top();
        // SAFETY: it owns an address of that length.
        self.part(src_addr).map_or(&[], |_| unsafe { slice::from_raw_parts(src_addr, src_addrlen) })
    }

    /// The provider's name for the network. That of `verbs` is the same for nearly all adapters.
    pub(crate) fn fabric(&self) -> &str {
        self.text(self.part(self.top().fabric_attr).map(|it| it.name))
    }

    /// The name of the adapter.
    pub(crate) fn device(&self) -> &str {
        self.text(self.part(self.top().domain_attr).map(|it| it.name))
    }

    pub(crate) fn address_format(&self) -> u32 {
        self.top().addr_format
    }

    pub(crate) fn has(&self, capability: u64) -> bool {
        self.top().caps & capability != 0
    }

    pub(crate) fn limits(&self) -> Limits {
        let (tx, domain) = (self.part(self.top().tx_attr), self.part(self.top().domain_attr));
        // `cxi` does not ask for descriptors, but without them it pins each operation's memory anew.
        let implied = if self.has_layer("cxi") { FI_MR_LOCAL } else { 0 };
        Limits {
            modes: domain.map_or(0, |it| it.mr_mode) | implied,
            key_bytes: domain.map_or(0, |it| it.mr_key_size),
            len: self.part(self.top().ep_attr).map_or(0, |it| it.max_msg_size),
            inject: tx.map_or(0, |it| it.inject_size),
            queue: tx.map_or(0, |it| it.size),
            vector: tx.map_or(0, |it| it.iov_limit.min(it.rma_iov_limit)),
        }
    }

    /// Such as `0000:3b:00.0`.
    pub(crate) fn pci_address(&self) -> Option<String> {
        let bus = self.part(self.part(self.top().nic)?.bus_attr)?;
        let fi_pci_attr { domain_id, bus_id, device_id, function_id } = bus.attr;
        (bus.bus_type == FI_BUS_PCI)
            .then(|| format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}"))
    }

    pub(crate) fn bits_per_second(&self) -> Option<usize> {
        Some(self.part(self.part(self.top().nic)?.link_attr)?.speed).filter(|&speed| speed > 0)
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: it came from `fi_dupinfo`, and is freed only here.
        unsafe { (self.library.freeinfo)(self.raw()) };
    }
}

/// What a provider demands and allows.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Limits {
    modes: c_int,
    pub key_bytes: usize,
    /// The most bytes in one operation.
    pub len: usize,
    /// The longest message that it copies at once.
    pub inject: usize,
    /// The operations that an endpoint takes at a time.
    pub queue: usize,
    /// The most ranges on each side of a put or a get.
    pub vector: usize,
}

impl Limits {
    /// Whether it asks for this `FI_MR_*` mode.
    #[inline]
    pub(crate) fn needs(&self, mode: c_int) -> bool {
        self.modes & mode != 0
    }
}
