//! The types of values, and exact conversion between them.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use half::f16;
use serde::Deserialize;

/// The element type of an output, named as NumPy names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DType {
    Bool,
    Int8,
    Int16,
    Int32,
    Int64,
    UInt8,
    UInt16,
    UInt32,
    UInt64,
    Float16,
    Float32,
    Float64,
}

/// Evaluates `$body` with `$T` as the [`Element`] type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_element!(@arms $dtype, $T, $body,
            Bool $crate::number::Flag, Int8 i8, Int16 i16, Int32 i32, Int64 i64,
            UInt8 u8, UInt16 u16, UInt32 u32, UInt64 u64,
            Float16 half::f16, Float32 f32, Float64 f64)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $type;
                $body
            })*
        }
    };
}
pub(crate) use with_element;

impl DType {
    pub fn size(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    /// Returns the end of the error message for a `value` that does not fit this type. It names the
    /// option that selects a wider type, or is empty if there is none to suggest.
    pub(crate) fn advice(self, value: Number) -> &'static str {
        match self {
            Self::Int32 if i64::exactly(value).1 => {
                "; dtype=\"int64\" holds it or, in an attention mask, mask_dtype=\"int64\""
            }
            Self::Bool if i64::exactly(value).1 => "; mask_dtype=\"int64\" holds it",
            Self::Float32 => "; float_dtype=\"float64\" holds it",
            _ => "",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A value of any supported type, held without loss.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(untagged)]
pub enum Number {
    Signed(i64),
    Unsigned(u64),
    Float(f64),
}

impl Number {
    pub(crate) const ZERO: Self = Self::Signed(0);
    pub(crate) const ONE: Self = Self::Signed(1);

    /// Returns the value as an `i64`, if it is a whole number in that range.
    #[inline(always)]
    pub(crate) fn integer(self) -> Option<i64> {
        let (value, exact) = i64::exactly(self);
        exact.then_some(value)
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Signed(value) => value.fmt(f),
            Self::Unsigned(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

/// A type in which inputs or outputs store their values.
///
/// Conversions go through [`Number`]. After inlining, the compiler knows the variant, so what
/// remains is a plain cast, with a comparison only where the cast can lose something.
pub(crate) trait Element: Pod + Send + Sync {
    fn number(self) -> Number;

    /// Returns the converted value, and whether it fits. The result is not an `Option`, so that
    /// loops need no branch.
    fn exactly(number: Number) -> (Self, bool);

    /// Returns true if `number` fits and is certainly not a whole number that gets rounded. A
    /// number that is not plain needs a closer look. For example, `f32` rounds 16,777,217.
    #[inline(always)]
    fn is_plain(number: Number) -> bool {
        Self::exactly(number).1
    }
}

macro_rules! integers {
    ($variant:ident: $($type:ty),*) => {$(
        impl Element for $type {
            #[inline(always)]
            fn number(self) -> Number {
                Number::$variant(self.into())
            }

            #[inline(always)]
            fn exactly(number: Number) -> (Self, bool) {
                match number {
                    Number::Signed(value) => (value as Self, Self::try_from(value).is_ok()),
                    Number::Unsigned(value) => (value as Self, Self::try_from(value).is_ok()),
                    Number::Float(value) => {
                        let in_range = value < Self::MAX as f64 + 1.0;
                        (value as Self, in_range && value as Self as f64 == value)
                    }
                }
            }
        }
    )*};
}
integers!(Signed: i8, i16, i32, i64);
integers!(Unsigned: u8, u16, u32, u64);

/// An `f64` holds every integer up to this one exactly.
pub const EXACT_IN_F64: u64 = 1 << f64::MANTISSA_DIGITS;

macro_rules! floats {
    ($($type:ty: $narrow:expr),*) => {$(
        impl Element for $type {
            #[inline(always)]
            fn number(self) -> Number {
                Number::Float(self.into())
            }

            /// `f16` and `f32` may round a value, but not to infinity. `f64` may not round at all,
            /// because it is used to store data.
            #[inline(always)]
            fn exactly(number: Number) -> (Self, bool) {
                let (wide, exact) = match number {
                    Number::Signed(value) => (value as f64, value.unsigned_abs() <= EXACT_IN_F64),
                    Number::Unsigned(value) => (value as f64, value <= EXACT_IN_F64),
                    Number::Float(value) => (value, true),
                };
                let narrow: Self = $narrow(wide);
                let may_round = size_of::<Self>() < size_of::<f64>();
                (narrow, (exact || may_round) && narrow.is_finite() == wide.is_finite())
            }

            #[inline(always)]
            fn is_plain(number: Number) -> bool {
                let (wide, exact) = f64::exactly(number);
                let is_large = wide.abs() > (1u64 << Self::MANTISSA_DIGITS) as f64;
                exact & (!is_large | (Self::exactly(number).0.number() == Number::Float(wide)))
            }
        }
    )*};
}
floats!(f16: f16::from_f64, f32: |wide| wide as f32, f64: std::convert::identity);

/// A bool as NumPy stores it, in one byte. Unlike with `bool`, any byte of a recycled buffer is a
/// valid `Flag`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Flag(u8);

impl Element for Flag {
    #[inline(always)]
    fn number(self) -> Number {
        self.0.number()
    }

    #[inline(always)]
    fn exactly(number: Number) -> (Self, bool) {
        let (byte, exact) = u8::exactly(number);
        (Self(byte), exact && byte <= 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_never_wrap() {
        assert!(!i64::exactly((1u64 << 63).number()).1);
        assert!(!i32::exactly((1i64 << 31).number()).1);
        assert!(!u16::exactly((-1i8).number()).1);
        assert_eq!(i64::exactly(u16::MAX.number()), (65535, true));
    }

    #[test]
    fn only_whole_floats_in_range_are_integers() {
        assert_eq!(Number::Float(-3.0).integer(), Some(-3));
        assert_eq!(Number::Float(-(2f64.powi(63))).integer(), Some(i64::MIN));
        for value in [0.5, f64::NAN, f64::INFINITY, 2f64.powi(63), -1e300] {
            assert_eq!(Number::Float(value).integer(), None);
        }
    }

    #[test]
    fn floats_round_but_do_not_overflow() {
        assert_eq!(f32::exactly(Number::Float(0.1)), (0.1, true));
        assert!(f32::exactly(Number::Float(f64::NAN)).1);
        assert!(!f32::exactly(Number::Float(1e300)).1);
        assert!(!f64::exactly(Number::Signed((1 << 53) + 1)).1);
    }

    #[test]
    fn flags_are_zero_or_one() {
        assert!(Flag::exactly(Number::ONE).1);
        assert!(!Flag::exactly(Number::Signed(2)).1);
        assert!(!Flag::exactly(Number::Signed(257)).1);
    }
}
