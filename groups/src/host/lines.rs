//! The vector instructions of the copies. They are SSE2, which every x86-64 CPU has; other CPUs
//! take plain copies.

pub(super) use implementation::{fetch, finish_streaming, stream, turn_square};

pub(super) const LINE: usize = 64;

#[cfg(target_arch = "x86_64")]
mod implementation {
    use std::arch::{asm, x86_64::*};

    use ferrolane::uct::copy_bytes;

    use super::LINE;

    /// `_mm_loadu_si128` of the `N`th vector at `from`, which another thread may be writing.
    #[inline(always)]
    unsafe fn load<const N: usize>(from: *const __m128i) -> __m128i {
        let vector;
        // SAFETY: the caller vouches for the 16 bytes.
        unsafe {
            asm!("movups {}, [{} + {}]", out(xmm_reg) vector, in(reg) from, const 16 * N,
                options(readonly, nostack, preserves_flags));
        }
        vector
    }

    /// Starts loading a range into the cache. The range need not exist.
    #[inline(always)]
    pub(in crate::host) fn fetch(start: *const u8, len: usize) {
        for at in (0..len).step_by(LINE) {
            // SAFETY: a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(start.wrapping_add(at).cast()) };
        }
    }

    /// Copies `ROWS` rows of at least a line, a line of each in turn, and stores the whole lines
    /// around the cache. Each side is an address and a stride.
    #[inline(always)]
    pub(in crate::host) unsafe fn stream<const ROWS: usize>(
        to: (*mut u8, usize),
        from: (*const u8, usize),
        len: usize,
    ) {
        let mut aligned = [(to.0, from.0); ROWS];
        let mut heads = [0; ROWS];
        let mut body = len;
        for row in 0..ROWS {
            let (to, from) = (to.0.wrapping_add(row * to.1), from.0.wrapping_add(row * from.1));
            let head = to.addr().wrapping_neg() % LINE;
            (aligned[row], heads[row]) = ((to.wrapping_add(head), from.wrapping_add(head)), head);
            body = body.min((len - head) / LINE * LINE);
        }
        // SAFETY: each row's head, body and tail lie in the caller's ranges, and the stores of the
        // body are aligned.
        unsafe {
            for line in 0..body / LINE {
                for (to, from) in aligned {
                    let (to, from) = (
                        to.add(line * LINE).cast::<__m128i>(),
                        from.add(line * LINE).cast::<__m128i>(),
                    );
                    let (a, b) = (load::<0>(from), load::<1>(from));
                    let (c, d) = (load::<2>(from), load::<3>(from));
                    _mm_stream_si128(to, a);
                    _mm_stream_si128(to.add(1), b);
                    _mm_stream_si128(to.add(2), c);
                    _mm_stream_si128(to.add(3), d);
                }
            }
            if body < len {
                for ((to, from), head) in aligned.into_iter().zip(heads) {
                    copy_bytes(from.sub(head), to.sub(head), head);
                    copy_bytes(from.add(body), to.add(body), len - head - body);
                }
            }
        }
    }

    /// Orders the stores of [`stream`] before this thread's later ones.
    pub(in crate::host) fn finish_streaming() {
        // SAFETY: a fence has no precondition.
        unsafe { _mm_sfence() };
    }

    /// Transposes a square whose rows are 16 bytes. Each side is an address and a stride.
    #[inline(always)]
    pub(in crate::host) unsafe fn turn_square<const SIZE: usize, const BLOCK: usize>(
        to: (*mut u8, usize),
        from: (*const u8, usize),
    ) {
        const { assert!(SIZE * BLOCK == 16) };
        // SAFETY: the caller vouches for `BLOCK` rows on each side.
        unsafe {
            let load = |row: usize| load::<0>(from.0.add(row * from.1).cast());
            let store = |row: usize, bytes| _mm_storeu_si128(to.0.add(row * to.1).cast(), bytes);
            let store_pair = |row: usize, first, second| {
                store(row, _mm_unpacklo_epi64(first, second));
                store(row + 1, _mm_unpackhi_epi64(first, second));
            };
            match BLOCK {
                1 => store(0, load(0)),
                2 => store_pair(0, load(0), load(1)),
                _ => {
                    let (a, b, c, d) = (load(0), load(1), load(2), load(3));
                    store_pair(0, _mm_unpacklo_epi32(a, b), _mm_unpacklo_epi32(c, d));
                    store_pair(2, _mm_unpackhi_epi32(a, b), _mm_unpackhi_epi32(c, d));
                }
            }
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod implementation {
    use ferrolane::uct::{copy_bytes, copy_word};

    pub(in crate::host) fn fetch(_: *const u8, _: usize) {}

    pub(in crate::host) unsafe fn stream<const ROWS: usize>(
        to: (*mut u8, usize),
        from: (*const u8, usize),
        len: usize,
    ) {
        for row in 0..ROWS {
            // SAFETY: the caller vouches for the ranges.
            unsafe { copy_bytes(from.0.add(row * from.1), to.0.add(row * to.1), len) };
        }
    }

    pub(in crate::host) fn finish_streaming() {}

    #[inline(always)]
    pub(in crate::host) unsafe fn turn_square<const SIZE: usize, const BLOCK: usize>(
        to: (*mut u8, usize),
        from: (*const u8, usize),
    ) {
        for (row, column) in (0..BLOCK * BLOCK).map(|at| (at / BLOCK, at % BLOCK)) {
            // SAFETY: the caller vouches for `BLOCK` rows on each side.
            unsafe {
                let to = to.0.add(row * to.1 + column * SIZE);
                copy_word(from.0.add(column * from.1 + row * SIZE), to, SIZE);
            }
        }
    }
}
