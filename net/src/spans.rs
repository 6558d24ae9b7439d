//! Lists of ranges of host memory.

use std::ops::Range;

use ferrolane_uct::{HostSpan, copy_bytes};

/// The most spans that the kernel takes in one call.
pub const MAX_SPANS: usize = nix::libc::UIO_MAXIOV as usize;

/// The span of bytes that may be written.
pub fn span_of(bytes: &mut [u8]) -> HostSpan {
    HostSpan { address: bytes.as_mut_ptr() as usize, len: bytes.len() }
}

/// The span of bytes that may only be read.
pub(crate) fn source_of(bytes: &[u8]) -> HostSpan {
    HostSpan { address: bytes.as_ptr() as usize, len: bytes.len() }
}

pub(crate) fn total(spans: &[HostSpan]) -> usize {
    spans.iter().map(|span| span.len).sum()
}

/// These of the list's bytes, as far as it has them. No span is empty.
pub(crate) fn cut(spans: &[HostSpan], bytes: Range<usize>) -> impl Iterator<Item = HostSpan> {
    let mut end = 0;
    let parts = spans.iter().map_while(move |span| {
        let start = end;
        end += span.len;
        let (from, to) = (bytes.start.max(start), bytes.end.min(end));
        let len = to.saturating_sub(from);
        (start < bytes.end).then_some(HostSpan { address: span.address + (from - start), len })
    });
    parts.filter(|span| span.len > 0)
}

/// Copies as much of `bytes` as fits into the list from its byte `at` on, and returns how much.
///
/// # Safety
/// The spans are writable.
pub(crate) unsafe fn scatter(bytes: &[u8], into: &[HostSpan], at: usize) -> usize {
    cut(into, at..at + bytes.len()).fold(0, |done, span| {
        // SAFETY: the cut is no longer than `bytes`, and the caller vouches for the spans.
        unsafe { copy_bytes(bytes[done..].as_ptr(), span.address as *mut u8, span.len) };
        done + span.len
    })
}
