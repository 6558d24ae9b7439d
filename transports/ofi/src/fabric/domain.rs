//! An open adapter, and memory that is registered with it.

use std::{
    mem::zeroed,
    os::fd::{AsRawFd, BorrowedFd},
    ptr::{from_ref, null_mut},
    sync::Arc,
};

use ferrolane_uct::Result;
use parking_lot::Mutex;

use super::{
    Info, Port,
    info::Limits,
    library::{Object, call},
    sys::*,
};

/// A random key may be taken where keys are short.
const KEY_TRIES: usize = 8;

/// The fields are in the order of their closing.
pub(crate) struct Domain {
    pub(super) domain: Object<fid_domain>,
    pub(super) fabric: Object<fid_fabric>,
    pub(super) info: Arc<Info>,
    pub limits: Limits,
}

/// Memory to register.
#[derive(Clone, Copy)]
pub(crate) struct Range<'a> {
    pub address: usize,
    pub len: usize,
    /// The number of the CUDA device that it is on.
    pub gpu: Option<u32>,
    /// The `FI_*` operations that may use it.
    pub rights: u64,
    /// A dma-buf that holds it, and the address at which that starts.
    pub dma_buf: Option<(BorrowedFd<'a>, usize)>,
}

impl Range<'_> {
    pub(crate) fn host(address: usize, len: usize, rights: u64) -> Self {
        Self { address, len, gpu: None, rights, dma_buf: None }
    }
}

impl Domain {
    pub(crate) fn open(info: &Arc<Info>) -> Result<Arc<Self>> {
        // SAFETY: both calls open an object from a live description.
        unsafe {
            let fabric = Object::open("open the fabric", |out| {
                (info.library.fabric)((*info.raw()).fabric_attr, out, null_mut())
            })?;
            let domain = Object::open("open the device", |out| {
                ((*(*fabric.raw()).ops).domain)(fabric.raw(), info.raw(), out, null_mut())
            })?;
            if info.has_layer("cxi") {
                honour_descriptors(&domain)?;
            }
            Ok(Arc::new(Self { domain, fabric, info: info.clone(), limits: info.limits() }))
        }
    }

    /// Whether GPU memory should come as a dma-buf. Otherwise `verbs` makes one itself for each
    /// registration, and never closes it.
    pub(crate) fn wants_dma_bufs(&self) -> bool {
        self.info.has_layer("verbs") && self.info.library.takes_dma_bufs()
    }

    /// Registers memory for every port, where the provider binds registrations to none.
    ///
    /// # Safety
    /// The memory outlives the registration.
    pub(crate) unsafe fn register(self: &Arc<Self>, range: Range<'_>) -> Result<Mr> {
        // SAFETY: the caller vouches for the memory.
        unsafe { self.register_for(range, None) }
    }

    /// # Safety
    /// As for [`Self::register`].
    pub(super) unsafe fn register_for(
        self: &Arc<Self>,
        range: Range<'_>,
        port: Option<&Port>,
    ) -> Result<Mr> {
        let Range { address, len, gpu, rights, dma_buf } = range;
        let whole = libc::iovec { iov_base: address as Ptr, iov_len: len };
        // SAFETY: it is integers and pointers.
        let mut attributes: fi_mr_attr = unsafe { zeroed() };
        (attributes.mr_iov, attributes.iov_count, attributes.access) = (&whole, 1, rights);
        if let Some(ordinal) = gpu {
            (attributes.iface, attributes.device) = (FI_HMEM_CUDA, ordinal.into());
        }
        let dma_buf = dma_buf.map(|(fd, base_addr)| DmaBuf {
            fd: fd.as_raw_fd(),
            offset: (address - base_addr) as u64,
            len,
            base_addr,
        });
        let flags = dma_buf.as_ref().map_or(0, |dma_buf| {
            // The two share a union.
            attributes.mr_iov = from_ref(dma_buf).cast();
            MR_DMABUF
        });
        let unused_bits = 64 - 8 * self.limits.key_bytes.clamp(1, 8);
        let mut keys = [0; KEY_TRIES];
        if !self.limits.needs(FI_MR_PROV_KEY) {
            let first = crate::random()?;
            keys = std::array::from_fn(|n| first.rotate_left(8 * n as u32) >> unused_bits);
        }
        // SAFETY: the call opens a registration, of memory that the caller vouches for. Its key
        // and descriptor are final once it is enabled.
        unsafe {
            let object = Object::open(&format!("register {len} bytes"), |out| {
                let register = (*(*self.domain.raw()).mr).regattr;
                let mut statuses = keys.into_iter().map(|requested_key| {
                    register(
                        self.domain.fid(),
                        &fi_mr_attr { requested_key, ..attributes },
                        flags,
                        out,
                    )
                });
                statuses.find(|&status| status != -FI_ENOKEY).unwrap_or(-FI_ENOKEY)
            })?;
            if let Some(port) = port {
                object.bind("bind a registration", &port.endpoint, 0)?;
                object.control("enable a registration", FI_ENABLE, null_mut())?;
            }
            Ok(Mr {
                key: (*object.raw()).key,
                descriptor: (*object.raw()).mem_desc as usize,
                base: if self.limits.needs(FI_MR_VIRT_ADDR) { address as u64 } else { 0 },
                object: Arc::new(Mutex::new(Some(object))),
                _domain: self.clone(),
            })
        }
    }
}

/// Makes `cxi` use the registrations that operations come with. Its endpoints inherit this.
///
/// # Safety
/// It is an open domain of that provider.
unsafe fn honour_descriptors(domain: &Object<fid_domain>) -> Result<()> {
    const ACTION: &str = "use registered memory";
    let (fid, mut calls) = (domain.fid(), null_mut());
    // SAFETY: that name gives a static table of this type.
    unsafe {
        call(
            ACTION,
            ((*(*fid).ops).ops_open)(fid, c"dom_ops_v3".as_ptr(), 0, &mut calls, null_mut()),
        )?;
        call(ACTION, ((*calls.cast::<CxiDomainCalls>()).enable_hybrid_mr_desc)(fid, true))
    }
}

/// A registration's object, which the port that it is bound to may close early.
pub(super) type MrObject = Mutex<Option<Object<fid_mr>>>;

/// Registered memory.
pub(crate) struct Mr {
    pub key: u64,
    /// What peers call its first byte.
    pub base: u64,
    pub descriptor: usize,
    pub(super) object: Arc<MrObject>,
    _domain: Arc<Domain>,
}

impl Mr {
    /// Whether it is still of use: a bound one ends with its port.
    pub(crate) fn is_open(&self) -> bool {
        self.object.lock().is_some()
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        *self.object.lock() = None;
    }
}
