//! Reductions on the CPU, with the arithmetic of `kernels/reduce.cu`.
//!
//! Each loop is simple enough for the compiler to vectorise, and runs over a block that stays in
//! the first-level cache. So every source is read once, and every target written once.

use ferrolane::uct::copy_bytes;

use super::lines;
use crate::{DataType, ReduceOp, reduction::Reduction};

const BLOCK: usize = 256;

/// Combines `len` bytes of each source in order, and stores the result in each target.
///
/// # Safety
/// The ranges are live host memory, and the targets may be written. Any two are the same or apart.
pub(crate) unsafe fn combine(
    reduction: Option<Reduction>,
    sources: &[usize],
    targets: &[usize],
    len: usize,
) {
    // SAFETY: the caller vouches for the ranges, and the CPU has the instructions.
    unsafe {
        match reduction.filter(|_| sources.len() > 1) {
            None => targets.iter().for_each(|&target| copy(target, sources[0], len)),
            #[cfg(target_arch = "x86_64")]
            Some(it) if is_x86_feature_detected!("avx2") => with_avx2(it, sources, targets, len),
            Some(it) => by_type(it, sources, targets, len),
        }
    }
}

/// # Safety
/// As for [`combine`].
pub(crate) unsafe fn copy(to: usize, from: usize, len: usize) {
    if to != from {
        // SAFETY: the caller vouches for the ranges.
        unsafe { copy_bytes(from as *const u8, to as *mut u8, len) };
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn with_avx2(reduction: Reduction, sources: &[usize], targets: &[usize], len: usize) {
    // SAFETY: the caller vouches for the ranges.
    unsafe { by_type(reduction, sources, targets, len) }
}

#[inline(always)]
unsafe fn by_type(reduction: Reduction, sources: &[usize], targets: &[usize], len: usize) {
    let job = (reduction.op, sources, targets, len);
    // SAFETY: the caller vouches for the ranges.
    unsafe {
        match reduction.data_type {
            DataType::I8 => reduce_integers::<i8>(job),
            DataType::U8 => reduce_integers::<u8>(job),
            DataType::I16 => reduce_integers::<i16>(job),
            DataType::U16 => reduce_integers::<u16>(job),
            DataType::I32 => reduce_integers::<i32>(job),
            DataType::U32 => reduce_integers::<u32>(job),
            DataType::I64 => reduce_integers::<i64>(job),
            DataType::U64 => reduce_integers::<u64>(job),
            DataType::F16 => reduce::<Half>(job),
            DataType::Bf16 => reduce::<Bfloat>(job),
            DataType::F32 => reduce::<f32>(job),
            DataType::F64 => reduce::<f64>(job),
        }
    }
}

type Job<'a> = (ReduceOp, &'a [usize], &'a [usize], usize);

#[inline(always)]
unsafe fn reduce_integers<T: Element>((op, sources, targets, len): Job<'_>)
where
    Exact<T>: Element,
{
    // SAFETY: the caller vouches for the ranges.
    unsafe {
        match op {
            ReduceOp::Average => reduce::<Exact<T>>((ReduceOp::Average, sources, targets, len)),
            _ => reduce::<T>((op, sources, targets, len)),
        }
    }
}

#[inline(always)]
unsafe fn reduce<T: Element>((op, sources, targets, len): Job<'_>) {
    use ReduceOp::*;
    let mut block = [T::Wide::default(); BLOCK];
    for start in (0..len).step_by(BLOCK * size_of::<T>()) {
        let block = &mut block[..BLOCK.min((len - start) / size_of::<T>())];
        // The sources are read in turn, which hides their next lines from the CPU's own prefetcher.
        let ahead = (start + BLOCK * size_of::<T>())..len.min(start + 2 * BLOCK * size_of::<T>());
        sources.iter().for_each(|it| lines::fetch((it + ahead.start) as *const u8, ahead.len()));
        // SAFETY: the block's elements lie in each range.
        unsafe {
            fold::<T>(block, sources[0] + start, |_, first| first);
            for source in sources[1..].iter().map(|source| source + start) {
                match op {
                    Sum | Average => fold::<T>(block, source, |a, b| a.apply(Sum, b)),
                    Product => fold::<T>(block, source, |a, b| a.apply(Product, b)),
                    Min => fold::<T>(block, source, |a, b| a.apply(Min, b)),
                    Max => fold::<T>(block, source, |a, b| a.apply(Max, b)),
                    And => fold::<T>(block, source, |a, b| a.apply(And, b)),
                    Or => fold::<T>(block, source, |a, b| a.apply(Or, b)),
                    Xor => fold::<T>(block, source, |a, b| a.apply(Xor, b)),
                }
            }
            if op == Average {
                for sum in &mut *block {
                    *sum = sum.divide(sources.len() as u32);
                }
            }
            for target in targets {
                for (at, &result) in block.iter().enumerate() {
                    ((target + start) as *mut T).add(at).write_unaligned(T::narrow(result));
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn fold<T: Element>(
    block: &mut [T::Wide],
    source: usize,
    apply: impl Fn(T::Wide, T::Wide) -> T::Wide,
) {
    for (at, so_far) in block.iter_mut().enumerate() {
        // SAFETY: the caller vouches for as many elements as the block has.
        *so_far = apply(*so_far, unsafe { (source as *const T).add(at).read_unaligned() }.widen());
    }
}

/// A type as it is stored.
trait Element: Copy {
    type Wide: Number;

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

/// A type that the CPU computes with.
trait Number: Copy + Default {
    fn apply(self, op: ReduceOp, other: Self) -> Self;
    fn divide(self, count: u32) -> Self;
}

impl<T: Number> Element for T {
    type Wide = Self;

    #[inline(always)]
    fn widen(self) -> Self {
        self
    }

    #[inline(always)]
    fn narrow(wide: Self) -> Self {
        wide
    }
}

/// An integer that is computed with in a type that holds any sum.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Exact<T>(T);

macro_rules! integers {
    ($($integer:ty $(as $wider:ty)?),*) => {$(
        $(impl Element for Exact<$integer> {
            type Wide = $wider;

            #[inline(always)]
            fn widen(self) -> $wider {
                self.0.into()
            }

            #[inline(always)]
            fn narrow(wide: $wider) -> Self {
                Self(wide as $integer)
            }
        })?

        impl Number for $integer {
            #[inline(always)]
            fn apply(self, op: ReduceOp, other: Self) -> Self {
                match op {
                    ReduceOp::Sum | ReduceOp::Average => self.wrapping_add(other),
                    ReduceOp::Product => self.wrapping_mul(other),
                    ReduceOp::Min => self.min(other),
                    ReduceOp::Max => self.max(other),
                    ReduceOp::And => self & other,
                    ReduceOp::Or => self | other,
                    ReduceOp::Xor => self ^ other,
                }
            }

            #[inline(always)]
            fn divide(self, count: u32) -> Self {
                // Only the types that `Exact` computes with get here, and they hold any count.
                self / count as Self
            }
        }
    )*};
}

integers!(i8 as i64, i16 as i64, i32 as i64, i64 as i128, i128);
integers!(u8 as u64, u16 as u64, u32 as u64, u64 as i128);

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Number for $float {
            #[inline(always)]
            fn apply(self, op: ReduceOp, other: Self) -> Self {
                match op {
                    ReduceOp::Product => self * other,
                    ReduceOp::Min => if other < self || other.is_nan() { other } else { self },
                    ReduceOp::Max => if other > self || other.is_nan() { other } else { self },
                    // `Reduction::check` refuses the bitwise ones.
                    _ => self + other,
                }
            }

            #[inline(always)]
            fn divide(self, count: u32) -> Self {
                self / count as Self
            }
        }
    )*};
}

floats!(f32, f64);

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Bfloat(u16);

impl Element for Bfloat {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let bits = wide.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
        Self(if wide.is_nan() { 0x7fc0 } else { rounded as u16 })
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Half(u16);

// These are bits of an `f32`. The conversions have no branch, and make no subnormal `f32`, which
// is slow and which a program may have told the CPU to flush.
const REBIAS: u32 = 112 << 23;
const SMALLEST_NORMAL: u32 = 113 << 23;
const TOO_LARGE: u32 = 143 << 23;

impl Element for Half {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        let (sign, rest) = (u32::from(self.0 & 0x8000) << 16, u32::from(self.0 & 0x7fff) << 13);
        let subnormal = f32::from_bits(rest + SMALLEST_NORMAL) - f32::from_bits(SMALLEST_NORMAL);
        let normal = rest + if rest >= 31 << 23 { 2 * REBIAS } else { REBIAS };
        f32::from_bits(sign | if rest < 1 << 23 { subnormal.to_bits() } else { normal })
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let (sign, rest) = (wide.to_bits() >> 16 & 0x8000, wide.abs().to_bits());
        // The last bit of 0.5 is worth the least `f16`, so this sum rounds as we must.
        let subnormal = (wide.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let normal = rest.wrapping_sub(REBIAS - 0xfff - (rest >> 13 & 1)) >> 13;
        let finite = if rest < SMALLEST_NORMAL { subnormal } else { normal };
        let number = sign | if rest >= TOO_LARGE { 0x7c00 } else { finite };
        Self(if wide.is_nan() { 0x7e00 } else { number as u16 })
    }
}
