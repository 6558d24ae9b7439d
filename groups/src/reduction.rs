//! What a reduction computes.

use std::{fmt, str::FromStr};

use ferrolane::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::error::invalid;

/// Declares an enum whose variants have names, which `Display` and `FromStr` use.
macro_rules! named {
    ($(#[$doc:meta])* $name:ident, $what:literal { $($(#[$about:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum $name {
            $(#[doc = concat!("`", $text, "`.")] $(#[$about])* $variant,)*
        }

        impl $name {
            /// Every one of them.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
            const NAMES: &[&str] = &[$($text),*];
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(Self::NAMES[*self as usize])
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let at = Self::NAMES.iter().position(|name| name.eq_ignore_ascii_case(text.trim()));
                at.map(|at| Self::ALL[at]).ok_or_else(|| {
                    invalid(format!("`{text}` is no {}; there are {}", $what, Self::NAMES.join(", ")))
                })
            }
        }
    };
}

named! {
    /// The type of a reduction's elements.
    DataType, "type that can be reduced" {
        I8 = "int8",
        U8 = "uint8",
        I16 = "int16",
        U16 = "uint16",
        I32 = "int32",
        U32 = "uint32",
        I64 = "int64",
        U64 = "uint64",
        /// It is combined as `f32`, and rounded once.
        F16 = "float16",
        /// It is combined as `f32`, and rounded once.
        Bf16 = "bfloat16",
        F32 = "float32",
        F64 = "float64",
    }
}

named! {
    /// How the ranks' elements are combined, which is always in the order of the ranks. Integers
    /// wrap around.
    ReduceOp, "reduction" {
        Sum = "sum",
        Product = "product",
        /// It is NaN if any element is.
        Min = "min",
        /// It is NaN if any element is.
        Max = "max",
        /// The sum, divided by the number of ranks. That of integers does not wrap around, and is
        /// rounded towards zero.
        Average = "average",
        /// Bitwise, for integers.
        And = "and",
        /// Bitwise, for integers.
        Or = "or",
        /// Bitwise, for integers.
        Xor = "xor",
    }
}

impl DataType {
    /// The bytes of an element.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Reduction {
    pub data_type: DataType,
    pub op: ReduceOp,
}

impl Reduction {
    /// Says why it cannot be applied to this many bytes, if it cannot.
    pub(crate) fn check(self, len: usize) -> Result<()> {
        let Self { data_type, op } = self;
        if data_type.is_float() && matches!(op, ReduceOp::And | ReduceOp::Or | ReduceOp::Xor) {
            Err(invalid(format!("`{op}` takes integers, not {data_type}")))
        } else if !len.is_multiple_of(data_type.size()) {
            Err(invalid(format!("{len} bytes are no whole number of {data_type} elements")))
        } else {
            Ok(())
        }
    }
}
