//! Host pages that both the CPU and the GPU use.

use std::{num::NonZeroUsize, ptr::NonNull};

use ferrolane_cuda::{Context, HostRegistration};
use ferrolane_uct::{Error, Result};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::error::Cannot;

/// Zeroed pages that we map and then pin. The driver's own pinned memory would not do: it vanishes
/// when the program resets the device, and polling it would then crash.
pub(super) struct PinnedPages {
    pub(super) gpu_address: usize,
    _registration: HostRegistration,
    pages: Pages,
}

struct Pages {
    address: usize,
    len: usize,
}

impl PinnedPages {
    pub(super) fn new(context: &Context, len: NonZeroUsize) -> Result<Self> {
        const ACTION: &str = "pin a queue's memory";
        // Shared, so that a fork does not move our side of them to a copy.
        let (access, flags) = (ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, MapFlags::MAP_SHARED);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mmap_anonymous(None, len, access, flags) }
            .map_err(|cause| Error::os(ACTION, cause))?;
        let pages = Pages { address: start.as_ptr() as usize, len: len.get() };
        // SAFETY: the registration is dropped before the pages.
        let registration =
            unsafe { HostRegistration::new(context, pages.address, pages.len, false) }
                .cannot(ACTION)?;
        let gpu_address = context.mapped_address(pages.address).cannot(ACTION)?;
        Ok(Self { gpu_address, _registration: registration, pages })
    }

    #[inline]
    pub(super) fn address(&self) -> usize {
        self.pages.address
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if let Some(start) = NonNull::new(self.address as *mut _) {
            // SAFETY: we mapped these pages, and nothing uses them any more.
            let _ = unsafe { munmap(start, self.len) };
        }
    }
}
