//! Sealed memory files and their mappings.
//!
//! Touching a mapping past its file's end raises `SIGBUS`. So every file is sealed against
//! shrinking, and a peer's file is checked for that seal before it is mapped.

use std::{ffi::CStr, num::NonZeroUsize, os::fd::OwnedFd, path::Path, ptr::NonNull};

use ferrolane_uct::{Access, Error, ErrorKind, Refusal, Result, fork::WithheldPages};
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, SealFlag, fcntl},
    libc,
    sys::{
        memfd::{MFdFlags, memfd_create},
        mman::{MapFlags, ProtFlags, mmap, munmap},
        resource::{Resource, getrlimit},
        stat::fstat,
    },
    unistd::ftruncate,
};

use crate::{available, ticket::damaged};

/// An allocation looks at the free memory again after this much, since others allocate too.
const POPULATE_STEP: usize = 256 << 20;
/// Below this size, reading the limits would take longer than allocating.
const CHECK_FROM: usize = 256 << 10;

pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` has no precondition, and Linux always knows this name.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// A file of `len` zeros that nobody can resize. It takes no memory until it is touched.
pub(crate) fn sealed_file(name: &CStr, len: usize) -> Result<OwnedFd> {
    // The limit holds for memory files too, and the kernel enforces it with a deadly signal.
    if let Ok((limit, _)) = getrlimit(Resource::RLIMIT_FSIZE)
        && len as u64 > limit
    {
        let message =
            format!("cannot make {len} bytes of shared memory: `ulimit -f` allows {limit}");
        return Err(Error::new(ErrorKind::OutOfResources, message));
    }
    let create = || {
        let file = memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        ftruncate(&file, len.try_into().map_err(|_| Errno::ENOMEM)?)?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        Ok(file)
    };
    create().map_err(|cause: Errno| Error::os(format!("make {len} bytes of shared memory"), cause))
}

/// The size of a peer's file, below which it can never shrink.
pub(crate) fn sealed_len(file: &OwnedFd) -> Result<usize, Refusal> {
    let seals = fcntl(file, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_truncate);
    if !seals.is_ok_and(|seals| seals.contains(SealFlag::F_SEAL_SHRINK)) {
        return Err(damaged("its descriptor is no sealed memory file"));
    }
    let status = fstat(file).map_err(|cause| Error::os("inspect shared memory", cause))?;
    Ok(status.st_size as usize)
}

/// A new file of at least `len` bytes, mapped and with all its pages in place.
pub(crate) fn allocate(len: usize) -> Result<(OwnedFd, Mapping)> {
    let refuse = |why: String| {
        let message = format!("cannot allocate {len} bytes of shared memory: {why}");
        Error::new(ErrorKind::OutOfResources, message)
    };
    let require = |needed: usize| {
        let left = if needed < CHECK_FROM { None } else { available::memory(Path::new("/")) };
        match left.filter(|&left| left < needed) {
            Some(left) => Err(refuse(format!("only {} are available", left + (len - needed)))),
            None => Ok(()),
        }
    };
    require(len)?;
    let pages = whole_pages(len)?;
    let size = pages.get();
    let file = sealed_file(c"ferrolane-memory", size)?;
    let mapping = Mapping::own(&file, pages)?;
    for done in (0..size).step_by(POPULATE_STEP) {
        if done > 0 {
            require(len - done)?;
        }
        mapping
            .populate(done, POPULATE_STEP.min(size - done), libc::MADV_POPULATE_WRITE)
            .map_err(|cause| refuse(cause.desc().into()))?;
    }
    Ok((file, mapping))
}

fn whole_pages(len: usize) -> Result<NonZeroUsize> {
    len.max(1).checked_next_multiple_of(page_size()).and_then(NonZeroUsize::new).ok_or_else(|| {
        let message = format!("{len} bytes of shared memory exceed the address space");
        Error::new(ErrorKind::OutOfResources, message)
    })
}

fn cannot_map(len: usize, cause: Errno) -> Error {
    // Mapping takes no memory yet, so the kernel's words for this would mislead.
    let limits =
        if cause == Errno::ENOMEM { " within vm.max_map_count and `ulimit -v`" } else { "" };
    Error::os(format!("map {len} bytes of shared memory{limits}"), cause)
}

/// Pages of a file, shared with whoever else maps them.
pub(crate) struct Mapping {
    start: NonNull<libc::c_void>,
    len: usize,
    withheld: Option<WithheldPages>,
}

// SAFETY: a mapping belongs to the process, and this type only gives out its address.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` bytes from the page at `offset` on, and touches none. A forked child gets zeros.
    pub(crate) fn new(file: &OwnedFd, offset: usize, len: usize, access: Access) -> Result<Self> {
        let protection = match access {
            Access::ReadOnly => ProtFlags::PROT_READ,
            Access::ReadWrite => ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
        };
        let len = whole_pages(len)?;
        let (start, withheld) = WithheldPages::map(file, offset, len, protection)
            .map_err(|cause| cannot_map(len.get(), cause))?;
        Ok(Self { start, len: len.get(), withheld: Some(withheld) })
    }

    /// Maps an allocation of this process, which a forked child may go on using.
    fn own(file: &OwnedFd, len: NonZeroUsize) -> Result<Self> {
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so no other mapping is replaced.
        let start = unsafe { mmap(None, len, protection, MapFlags::MAP_SHARED, file, 0) }
            .map_err(|cause| cannot_map(len.get(), cause))?;
        Ok(Self { start, len: len.get(), withheld: None })
    }

    /// Maps pages that their owner has populated, so that no transfer pays for a fault.
    pub(crate) fn import(
        file: &OwnedFd,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let mapping = Self::new(file, offset, len, access)?;
        // A read fault maps many pages at once, and leaves those of a memory file writable.
        mapping
            .populate(0, mapping.len, libc::MADV_POPULATE_READ)
            .map_err(|cause| Error::os(format!("populate {len} bytes of shared memory"), cause))?;
        Ok(mapping)
    }

    #[inline]
    pub(crate) fn address(&self) -> usize {
        self.start.as_ptr() as usize
    }

    fn populate(&self, offset: usize, len: usize, advice: libc::c_int) -> nix::Result<()> {
        let start = self.address() + offset;
        // SAFETY: the range lies in this mapping, and neither advice changes its contents.
        let advise = |advice| Errno::result(unsafe { libc::madvise(start as _, len, advice) });
        // Huge pages are a wish, which many kernels turn down.
        let _ = advise(libc::MADV_HUGEPAGE);
        match advise(advice) {
            // Linux before 5.14 lacks the advice.
            Err(Errno::EINVAL) => {
                for page in (start..start + len).step_by(page_size()) {
                    // SAFETY: the page is mapped, and lies inside a file that cannot shrink.
                    unsafe { (page as *const u8).read_volatile() };
                }
                Ok(())
            }
            result => result.map(drop),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.withheld.take().is_none_or(|pages| pages.are_mapped()) {
            // SAFETY: the range came from `mmap`, and its users keep `self` alive.
            let _ = unsafe { munmap(self.start, self.len) };
        }
    }
}
