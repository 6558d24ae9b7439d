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

/// Copies between slices of one length. The GPU reads lines from memory faster than from a CPU's
/// cache, and the CPU need not fetch them first.
#[cfg(target_arch = "x86_64")]
pub(super) fn copy_past_cache(to: &mut [u32], from: &[u32]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    // SAFETY: any bytes are valid as either type, each load covers one chunk of four words, every
    // x86-64 CPU has SSE2, and the fence orders the stores before anyone can read them.
    unsafe {
        let (head, body, tail) = to.align_to_mut::<__m128i>();
        head.copy_from_slice(&from[..head.len()]);
        tail.copy_from_slice(&from[from.len() - tail.len()..]);
        for (vector, words) in body.iter_mut().zip(from[head.len()..].chunks_exact(4)) {
            _mm_stream_si128(vector, _mm_loadu_si128(words.as_ptr().cast()));
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(super) fn copy_past_cache(to: &mut [u32], from: &[u32]) {
    to.copy_from_slice(from);
}
