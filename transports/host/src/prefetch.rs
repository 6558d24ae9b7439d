//! Hints that move a cache line early. They never fault, whatever the address.

macro_rules! hint {
    ($address:expr, $x86_64:literal, $aarch64:literal) => {{
        let _address: *const u8 = $address;
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch has no effect that a program can see.
        unsafe { std::arch::asm!($x86_64, in(reg) _address, options(nostack, readonly, preserves_flags)) };
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe { std::arch::asm!($aarch64, in(reg) _address, options(nostack, readonly, preserves_flags)) };
    }};
}

#[inline(always)]
pub(crate) fn for_read(address: *const u8) {
    hint!(address, "prefetcht0 [{}]", "prfm pldl1keep, [{}]");
}

#[inline(always)]
pub(crate) fn for_write(address: *const u8) {
    hint!(address, "prefetchw [{}]", "prfm pstl1keep, [{}]");
}

/// Moves a line that we have written to the cache that all cores share, where another finds it
/// sooner. A CPU that cannot do so ignores this.
#[inline(always)]
pub(crate) fn for_others(address: *const u8) {
    hint!(address, "cldemote [{}]", "/* {} */");
}
