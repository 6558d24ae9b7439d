//! The heap that `brk` grows, where `malloc` keeps small blocks. No GPU's memory lies there.

use std::sync::LazyLock;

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

/// This is far quicker than asking a GPU's driver.
#[inline]
pub(crate) fn is_in_heap(address: usize) -> bool {
    (*START..end()).contains(&address)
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
}
