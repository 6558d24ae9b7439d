//! Copies by the CPU, for the lengths at which `memcpy` is not the quickest.

/// `ptr::copy_nonoverlapping`, with no call for the lengths of the shortest messages.
///
/// It moves whole words, so a later load of one is served straight from the store before it.
///
/// # Safety
/// That of `ptr::copy_nonoverlapping`.
#[inline(always)]
pub unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each word lies within the `len` bytes that the caller vouches for.
    unsafe {
        let word = |at| {
            to.add(at).cast::<u64>().write_unaligned(from.add(at).cast::<u64>().read_unaligned())
        };
        if !(8..=32).contains(&len) {
            return to.copy_from_nonoverlapping(from, len);
        }
        word(0);
        if len > 16 {
            word(8);
            word(len - 16);
        }
        word(len - 8);
    }
}

/// `ptr::copy` of each source, target and length, for targets that this core will not read soon.
/// Their lines go to memory without being fetched first, and before any later store.
///
/// # Safety
/// That of `ptr::copy`.
#[inline]
pub unsafe fn copy_past_cache(copies: impl IntoIterator<Item = (*const u8, *mut u8, usize)>) {
    let mut copies = copies.into_iter().peekable();
    // SAFETY: the caller vouches for the ranges, and every x86-64 CPU has the fence.
    unsafe {
        while let Some((from, to, len)) = copies.next() {
            #[cfg(target_arch = "x86_64")]
            if x86_64::LENGTHS.contains(&len) && from.addr().abs_diff(to.addr()) >= len {
                x86_64::stream(from, to, len, copies.peek().map_or(from, |next| next.0));
                continue;
            }
            to.copy_from(from, len);
        }
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_sfence();
    }
}

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use std::arch::x86_64::{
        __m128i, _MM_HINT_T1, _mm_loadu_si128, _mm_prefetch, _mm_stream_si128,
    };

    /// A shorter copy has few whole lines. A longer one bypasses the cache in the C library too,
    /// which has a loop for each make of CPU.
    pub(super) const LENGTHS: std::ops::Range<usize> = 512..128 << 20;
    const LINE: usize = 64;
    /// The CPU's own prefetcher stops at the end of each page.
    const AHEAD: usize = 4 << 10;

    /// Towards its end it fetches the start of the `next` source.
    ///
    /// # Safety
    /// The ranges are valid, apart, and at least a line long. A store fence follows.
    pub(super) unsafe fn stream(from: *const u8, to: *mut u8, len: usize, next: *const u8) {
        let ahead = AHEAD.min(len);
        let head = to.addr().wrapping_neg() % LINE;
        let end = len - (len - head) % LINE;
        // SAFETY: every access lies in the ranges, each streamed line is aligned, and every x86-64
        // CPU has SSE2. A prefetch never faults.
        unsafe {
            to.copy_from_nonoverlapping(from, head);
            for at in (head..end).step_by(LINE) {
                let wanted = match (at + ahead).checked_sub(len) {
                    Some(beyond) => next.wrapping_add(beyond),
                    None => from.add(at + ahead),
                };
                _mm_prefetch::<_MM_HINT_T1>(wanted.cast());
                let (from, to) = (from.add(at).cast::<__m128i>(), to.add(at).cast::<__m128i>());
                let line = [0, 1, 2, 3].map(|part| _mm_loadu_si128(from.add(part)));
                (0..line.len()).for_each(|part| _mm_stream_si128(to.add(part), line[part]));
            }
            to.add(end).copy_from_nonoverlapping(from.add(end), len - end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_ranges_are_moved_whole() {
        let mut bytes: Vec<u8> = (0..4000u32).map(|at| (at % 251) as u8).collect();
        let (expected, start) = (bytes[..3000].to_vec(), bytes.as_mut_ptr());
        // SAFETY: both ranges lie inside the vector.
        unsafe { copy_past_cache([(start.cast_const(), start.add(100), 3000)]) };
        assert_eq!(bytes[100..3100], expected);
    }

    #[test]
    fn each_copy_moves_just_its_bytes_at_any_alignment() {
        let source: Vec<u8> = (0..5000u32).map(|at| (at % 251) as u8 + 1).collect();
        // SAFETY: its callers keep the contract of `copy_short`.
        let past_cache = |from, to, len| unsafe { copy_past_cache([(from, to, len)]) };
        for copy in [copy_short as unsafe fn(_, _, _), past_cache] {
            for len in (0..40).chain(500..580).chain([4900]) {
                for at in [0, 1, 15, 16, 47, 63] {
                    let mut target = vec![0; source.len()];
                    // SAFETY: both ranges lie inside their vectors.
                    unsafe { copy(source[3..].as_ptr(), target[at..].as_mut_ptr(), len) };
                    assert_eq!(target[at..][..len], source[3..][..len]);
                    assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), len);
                }
            }
        }
    }
}
