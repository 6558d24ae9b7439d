//! `pread` and `pwrite` on host memory.
//!
//! `O_DIRECT` takes only whole, aligned pages. Other requests pass through an aligned buffer, and
//! the partial pages at the ends of a write go through the page cache, which merges them with the
//! bytes beside them.

use std::{cell::RefCell, fs::File, io, os::fd::AsRawFd, sync::Arc};

use ferrolane_uct::{
    Direction, Environment, FileBackend, FileDomain, FileIo, FileMode, FileTransfer, MemoryTypes,
    OpenFile, Refusal, Result, Span, copy_bytes,
};
use memmap2::{Advice, MmapMut};
use nix::{errno::Errno, libc};

use crate::span::{finish, joined, os_error};

/// One thread's share of a large transfer.
const MAX_BYTES: usize = 1 << 20;
const MAX_CACHED_SPANS: usize = 256;
/// Each of these waits for the disk, so few go to one thread.
const MAX_DIRECT_SPANS: usize = 8;

/// The `posix` file backend. It needs nothing installed.
#[derive(Debug, Clone, Copy)]
pub struct Posix;

// SAFETY: it accesses host memory alone, and just the given spans, within the call.
unsafe impl FileBackend for Posix {
    fn name(&self) -> &str {
        "posix"
    }

    fn open(&self, _: &Environment, _named: bool) -> Result<Box<dyn FileDomain>> {
        Ok(Box::new(Self))
    }
}

impl FileDomain for Posix {
    fn access(&self) -> MemoryTypes {
        MemoryTypes::HOST
    }

    fn attach(&self, file: &Arc<OpenFile>) -> Result<Arc<dyn FileIo>, Refusal> {
        let (name, how, max_spans) = match file.direct {
            Some(_) => ("o_direct", "past the page cache, with O_DIRECT", MAX_DIRECT_SPANS),
            None => ("page_cache", "through the page cache", MAX_CACHED_SPANS),
        };
        let description = format!("parallel pread and pwrite {how}");
        let mode = FileMode::new(name, description, (MAX_BYTES, max_spans));
        // SAFETY: `sysconf` has no precondition, and Linux always knows this name.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        Ok(Arc::new(PosixFile { file: file.clone(), mode, page }))
    }
}

struct PosixFile {
    file: Arc<OpenFile>,
    mode: FileMode,
    page: usize,
}

impl FileIo for PosixFile {
    fn mode(&self) -> &FileMode {
        &self.mode
    }

    unsafe fn transfer(&self, transfer: &FileTransfer<'_>) -> Result<()> {
        let FileTransfer { direction, memory, spans, .. } = *transfer;
        joined(spans).try_for_each(|span| {
            finish(direction, span, |Span { local, remote: offset, len }| {
                let call = Call { direction, address: memory.address + local, offset, len };
                // SAFETY: the caller vouches for the span, and this is a part of it.
                let count = unsafe {
                    match &self.file.direct {
                        Some(direct) => self.step_directly(direct, call),
                        None => call.on(&self.file.cached),
                    }
                };
                count.map_err(|cause| os_error(direction, cause))
            })
        })
    }
}

impl PosixFile {
    /// Moves the first bytes of a request, and returns how many.
    ///
    /// # Safety
    /// As for [`Call::on`].
    unsafe fn step_directly(&self, direct: &File, call: Call) -> nix::Result<usize> {
        let Call { direction, address, offset, len } = call;
        let (skew, whole_pages) = (offset % self.page, len - len % self.page);
        let partial = (self.page - skew).min(len);
        let is_partial = skew > 0 || whole_pages == 0;
        // SAFETY: every call covers a part of the caller's range, or of the bounce buffer.
        unsafe {
            match direction {
                _ if !is_partial && address.is_multiple_of(self.page) => {
                    Call { len: whole_pages, ..call }.on(direct)
                }
                Direction::Put if is_partial => Call { len: partial, ..call }.on(&self.file.cached),
                Direction::Put => self.with_bounce_buffer(|bounce| {
                    let len = whole_pages.min(MAX_BYTES);
                    copy_bytes(address as *const u8, bounce, len);
                    Call { address: bounce as usize, len, ..call }.on(direct)
                }),
                Direction::Get => self.with_bounce_buffer(|bounce| {
                    let wanted = len.min(MAX_BYTES);
                    let (offset, len) =
                        (offset - skew, (skew + wanted).next_multiple_of(self.page));
                    let read = Call { address: bounce as usize, offset, len, ..call }.on(direct)?;
                    let count = read.saturating_sub(skew).min(wanted);
                    copy_bytes(bounce.add(skew), address as *mut u8, count);
                    Ok(count)
                }),
            }
        }
    }

    /// Lends this thread's aligned buffer, of [`MAX_BYTES`] and a page.
    fn with_bounce_buffer(
        &self,
        work: impl FnOnce(*mut u8) -> nix::Result<usize>,
    ) -> nix::Result<usize> {
        thread_local!(static BUFFER: RefCell<Option<MmapMut>> = const { RefCell::new(None) });
        BUFFER.with_borrow_mut(|buffer| {
            let new = || bounce_buffer(MAX_BYTES + self.page).map_err(|_| Errno::ENOMEM);
            let pages = buffer.take().map_or_else(new, Ok)?;
            work(buffer.insert(pages).as_mut_ptr())
        })
    }
}

/// A `fork` in the middle of a direct transfer could leave its pages, and the bytes, to the child.
fn bounce_buffer(len: usize) -> io::Result<MmapMut> {
    let pages = MmapMut::map_anon(len)?;
    pages.advise(Advice::DontFork)?;
    Ok(pages)
}

/// One system call. It takes an address, since memory that others may write lends no slice.
#[derive(Clone, Copy)]
struct Call {
    direction: Direction,
    address: usize,
    offset: usize,
    len: usize,
}

impl Call {
    /// # Safety
    /// The `len` bytes at `address` are host memory, and may be written if this is a read.
    unsafe fn on(self, file: &File) -> nix::Result<usize> {
        let (fd, address, offset) = (file.as_raw_fd(), self.address as *mut _, self.offset as _);
        loop {
            // SAFETY: the caller vouches for the range, and the descriptor is open.
            let count = unsafe {
                match self.direction {
                    Direction::Get => libc::pread(fd, address, self.len, offset),
                    Direction::Put => libc::pwrite(fd, address, self.len, offset),
                }
            };
            match Errno::result(count) {
                Err(Errno::EINTR) => {}
                result => return result.map(|count| count as usize),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forked_child_gets_no_bounce_buffer() {
        let pages = bounce_buffer(MAX_BYTES).unwrap();
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let (_, entry) = maps.split_once(&format!("{:x}-", pages.as_ptr().addr())).unwrap();
        let flags = entry.lines().find(|line| line.starts_with("VmFlags:")).unwrap();
        assert!(flags.split(' ').any(|flag| flag == "dc"), "{flags}");
    }
}
