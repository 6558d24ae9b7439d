//! The places where no GPU's memory lies. To look here is far quicker than to ask a GPU's driver.

use std::{ffi::c_int, mem::MaybeUninit, ops::Range, ptr, sync::LazyLock};

use nix::libc;

/// `start_brk` is field 47 of a process's `stat`. The second, its name, may hold any character.
static START: LazyLock<usize> = LazyLock::new(|| {
    let stat = std::fs::read("/proc/thread-self/stat").unwrap_or_default();
    let after_name =
        stat.rsplit(|&byte| byte == b')').next().and_then(|it| str::from_utf8(it).ok());
    let start = after_name.and_then(|it| it.split_whitespace().nth(47 - 3)?.parse().ok());
    start.filter(|&start| start > 0).unwrap_or(usize::MAX)
});

/// Where the heap ends. UCX's memory hooks patch `sbrk`, which then makes a system call.
#[cfg(target_env = "gnu")]
#[inline]
fn end() -> usize {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    // SAFETY: glibc exports its record of the break, a pointer that it stores whole.
    unsafe extern "C" {
        safe static __curbrk: AtomicUsize;
    }
    __curbrk.load(Relaxed)
}

#[cfg(not(target_env = "gnu"))]
fn end() -> usize {
    0
}

/// Whether it is in the heap that `brk` grows, where `malloc` keeps small blocks.
#[inline]
pub(crate) fn is_in_heap(address: usize) -> bool {
    (*START..end()).contains(&address)
}

/// Whether it is among the constants and globals of the program's own file.
#[inline]
pub(crate) fn is_in_image(address: usize) -> bool {
    static SEGMENTS: LazyLock<Vec<Range<usize>>> = LazyLock::new(segments);
    SEGMENTS.iter().rev().any(|segment| segment.contains(&address))
}

fn segments() -> Vec<Range<usize>> {
    unsafe extern "C" fn read(
        info: *mut libc::dl_phdr_info,
        _: usize,
        out: *mut libc::c_void,
    ) -> c_int {
        // SAFETY: the loader passes a record with that many headers, and `out` is `segments` below.
        unsafe {
            let libc::dl_phdr_info { dlpi_addr, dlpi_phdr, dlpi_phnum, .. } = *info;
            let headers = std::slice::from_raw_parts(dlpi_phdr, dlpi_phnum.into());
            let loaded = headers.iter().filter(|it| it.p_type == libc::PT_LOAD);
            let start = |it: &libc::Elf64_Phdr| (dlpi_addr + it.p_vaddr) as usize;
            *out.cast() =
                Vec::from_iter(loaded.map(|it| start(it)..start(it) + it.p_memsz as usize));
        }
        1
    }
    let mut segments = Vec::new();
    // SAFETY: the callback writes this vector, and stops at the first object, which is the program.
    unsafe { libc::dl_iterate_phdr(Some(read), (&raw mut segments).cast()) };
    segments
}

/// Whether it is in the frame of one of this function's callers.
#[inline]
pub(crate) fn is_on_stack(address: usize) -> bool {
    thread_local!(static STACK: Range<usize> = stack());
    let mark = 0u8;
    let here = ptr::from_ref(&mark).addr();
    // A coroutine runs elsewhere, with any memory between it and the thread's stack.
    STACK.with(|stack| stack.contains(&here) && (here..stack.end).contains(&address))
}

fn stack() -> Range<usize> {
    /// The kernel keeps at least this much below the main stack free, even if that has no limit.
    const MOST: usize = 128 << 20;
    let (mut attributes, mut start, mut len) = (MaybeUninit::uninit(), ptr::null_mut(), 0usize);
    // SAFETY: the attributes are used only if the first call has initialised them.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut len);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    start.addr() + len.saturating_sub(MOST)..start.addr() + len
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use super::*;

    #[test]
    fn only_the_heap_is_in_it() {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        for line in maps.lines() {
            let start = usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
            // The kernel's label may also cover the program's zeroed data before it.
            assert!(!is_in_heap(start) || line.ends_with("[heap]"), "{line}");
        }
        assert!(maps.contains("[heap]") && is_in_heap(*START));
    }

    #[test]
    fn the_image_and_the_stack_hold_only_their_own() {
        let (local, mapped) = (0u8, vec![0u8; 64 << 20]);
        let addresses =
            [(&raw const START).addr(), (&raw const local).addr(), mapped.as_ptr().addr()];
        assert_eq!(addresses.map(is_in_image), [true, false, false]);
        assert_eq!(addresses.map(is_on_stack), [false, true, false]);
        assert!(!std::thread::spawn(move || is_on_stack(addresses[1])).join().unwrap());
    }
}
