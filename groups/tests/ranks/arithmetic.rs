//! What a reduction must give, computed slowly and in another way than the library's.

use fastrand::Rng;
use ferrolane_groups::{
    DataType::{self, *},
    ReduceOp::{self, *},
};

/// The bits of a float's exponent and of its fraction.
fn format(data_type: DataType) -> Option<(u32, u32)> {
    [(F16, (5, 10)), (Bf16, (8, 7)), (F32, (8, 23)), (F64, (11, 52))]
        .into_iter()
        .find_map(|(float, format)| (float == data_type).then_some(format))
}

pub(crate) fn is_defined(data_type: DataType, op: ReduceOp) -> bool {
    format(data_type).is_none() || !matches!(op, And | Or | Xor)
}

/// Any bits, or as often a float near 1, whose sums must be rounded.
pub(crate) fn draw(data_type: DataType, rng: &mut Rng) -> u64 {
    let bits = rng.u64(..) >> (64 - 8 * data_type.size());
    match format(data_type).filter(|_| rng.bool()) {
        Some((exponent, fraction)) => {
            let near_one = (1 << (exponent - 1)) - rng.u64(..4);
            bits & !(((1 << exponent) - 1) << fraction) | near_one << fraction
        }
        None => bits,
    }
}

/// The value of a 16-bit float with no sign, as if the format had no infinity.
fn magnitude(bits: u64, (exponent, fraction): (u32, u32)) -> f64 {
    let (power, digits) = ((bits >> fraction) as i32, bits % (1 << fraction));
    let digits = digits + (u64::from(power > 0) << fraction);
    digits as f64 * 2f64.powi(power.max(1) - (1 << (exponent - 1)) + 1 - fraction as i32)
}

fn infinity((exponent, fraction): (u32, u32)) -> u64 {
    ((1 << exponent) - 1) << fraction
}

fn widen(bits: u64, format: (u32, u32)) -> f32 {
    let size = match (bits & 0x7fff).cmp(&infinity(format)) {
        std::cmp::Ordering::Less => magnitude(bits & 0x7fff, format) as f32,
        std::cmp::Ordering::Equal => f32::INFINITY,
        std::cmp::Ordering::Greater => f32::NAN,
    };
    if bits > 0x7fff { -size } else { size }
}

/// Searches for the nearest 16-bit float. A tie goes to the even one.
fn narrow(value: f32, format: (u32, u32)) -> u64 {
    let (size, mut below) = (f64::from(value.abs()), 0);
    for bit in (0..15).rev().map(|it| 1 << it) {
        if below + bit < infinity(format) && magnitude(below + bit, format) <= size {
            below += bit;
        }
    }
    let middle = (magnitude(below, format) + magnitude(below + 1, format)) / 2.0;
    let nearest = below + u64::from(size > middle || size == middle && below % 2 == 1);
    if value.is_nan() { 0x7fff } else { nearest | u64::from(value.is_sign_negative()) << 15 }
}

macro_rules! reduce_floats {
    ($float:ty, $op:expr, $values:expr) => {{
        let values: Vec<$float> = $values.collect();
        let step = |a: $float, b: $float| match $op {
            _ if a.is_nan() || b.is_nan() => <$float>::NAN,
            Product => a * b,
            Min if b < a => b,
            Max if b > a => b,
            Min | Max => a,
            _ => a + b,
        };
        let result = values[1..].iter().copied().fold(values[0], step);
        if $op == Average { result / values.len() as $float } else { result }
    }};
}

/// Takes and gives elements as their bits.
pub(crate) fn reduce(data_type: DataType, op: ReduceOp, elements: &[u64]) -> u64 {
    let (all, unused) = (elements.iter().copied(), 128 - 8 * data_type.size());
    match (data_type, format(data_type)) {
        (F64, _) => reduce_floats!(f64, op, all.map(f64::from_bits)).to_bits(),
        (F32, _) => {
            reduce_floats!(f32, op, all.map(|it| f32::from_bits(it as u32))).to_bits().into()
        }
        (_, Some(format)) => {
            narrow(reduce_floats!(f32, op, all.map(|it| widen(it, format))), format)
        }
        (_, None) => {
            let wrap = |value: i128| match data_type {
                I8 | I16 | I32 | I64 => value << unused >> unused,
                _ => ((value << unused).cast_unsigned() >> unused).cast_signed(),
            };
            let step = |a: i128, b: i128| match op {
                Product => a.wrapping_mul(b),
                Min => a.min(b),
                Max => a.max(b),
                And => a & b,
                Or => a | b,
                Xor => a ^ b,
                _ => a + b,
            };
            let result = all.map(|it| wrap(it.into())).reduce(step).expect("there is a rank");
            (if op == Average { result / elements.len() as i128 } else { result }) as u64
        }
    }
}

/// Makes all NaNs alike, since processors differ in which one they make.
pub(crate) fn unify_nans(data_type: DataType, bytes: &mut [u8]) {
    let Some(format @ (exponent, fraction)) = format(data_type) else { return };
    for element in bytes.chunks_exact_mut(data_type.size()) {
        let bits = element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        if bits % (1 << (exponent + fraction)) > infinity(format) {
            element.fill(0xff);
        }
    }
}
