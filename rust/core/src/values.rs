//! The innermost array of one chunk of a column.

use std::ops::Range;

use arrow_buffer::{ArrowNativeType, BooleanBuffer, ScalarBuffer};
use arrow_data::ArrayData;
use arrow_schema::DataType;
use half::f16;

use crate::number::Element;
use crate::{Fault, Number, Result};

#[derive(Debug, Clone)]
pub(crate) enum Values {
    /// The null type, whose elements are all null.
    Null,
    Bool(BooleanBuffer),
    Int8(ScalarBuffer<i8>),
    Int16(ScalarBuffer<i16>),
    Int32(ScalarBuffer<i32>),
    Int64(ScalarBuffer<i64>),
    UInt8(ScalarBuffer<u8>),
    UInt16(ScalarBuffer<u16>),
    UInt32(ScalarBuffer<u32>),
    UInt64(ScalarBuffer<u64>),
    Float16(ScalarBuffer<f16>),
    Float32(ScalarBuffer<f32>),
    Float64(ScalarBuffer<f64>),
}

/// Evaluates `$body` with `$numbers` as an iterator over `$range`, compiled once for each type.
macro_rules! with_numbers {
    ($values:expr, $range:expr, $numbers:ident => $body:expr) => {
        with_numbers!(@arms $values, $range, $numbers, $body,
            Int8 Int16 Int32 Int64 UInt8 UInt16 UInt32 UInt64 Float16 Float32 Float64)
    };
    (@arms $values:expr, $range:expr, $numbers:ident, $body:expr, $($variant:ident)*) => {
        match $values {
            Values::Null => {
                let $numbers = $range.map(|_| Number::ZERO);
                $body
            }
            Values::Bool(bits) => {
                let $numbers = $range.map(|index| u8::from(bits.value(index)).number());
                $body
            }
            $(Values::$variant(buffer) => {
                let $numbers = buffer[$range].iter().map(|value| value.number());
                $body
            })*
        }
    };
}
pub(crate) use with_numbers;

impl Values {
    pub fn new(data: &ArrayData) -> Result<Self> {
        let len = data.len();
        Ok(match data.data_type() {
            DataType::Null => Self::Null,
            DataType::Boolean => Self::Bool(bits(data)?),
            DataType::Int8 => Self::Int8(buffer(data, 0, len)?),
            DataType::Int16 => Self::Int16(buffer(data, 0, len)?),
            DataType::Int32 => Self::Int32(buffer(data, 0, len)?),
            DataType::Int64 => Self::Int64(buffer(data, 0, len)?),
            DataType::UInt8 => Self::UInt8(buffer(data, 0, len)?),
            DataType::UInt16 => Self::UInt16(buffer(data, 0, len)?),
            DataType::UInt32 => Self::UInt32(buffer(data, 0, len)?),
            DataType::UInt64 => Self::UInt64(buffer(data, 0, len)?),
            DataType::Float16 => Self::Float16(buffer(data, 0, len)?),
            DataType::Float32 => Self::Float32(buffer(data, 0, len)?),
            DataType::Float64 => Self::Float64(buffer(data, 0, len)?),
            other => return Err(Fault::Unsupported(other.to_string()).into()),
        })
    }

    /// Returns the number of values. The null type has no buffer to run past, so its length is
    /// `usize::MAX`.
    #[inline(always)]
    pub fn len(&self) -> usize {
        match self {
            Self::Null => usize::MAX,
            Self::Bool(bits) => bits.len(),
            Self::Int8(buffer) => buffer.len(),
            Self::Int16(buffer) => buffer.len(),
            Self::Int32(buffer) => buffer.len(),
            Self::Int64(buffer) => buffer.len(),
            Self::UInt8(buffer) => buffer.len(),
            Self::UInt16(buffer) => buffer.len(),
            Self::UInt32(buffer) => buffer.len(),
            Self::UInt64(buffer) => buffer.len(),
            Self::Float16(buffer) => buffer.len(),
            Self::Float32(buffer) => buffer.len(),
            Self::Float64(buffer) => buffer.len(),
        }
    }

    pub fn get(&self, index: usize) -> Number {
        with_numbers!(self, index..index + 1, numbers => numbers.into_iter().next())
            .unwrap_or(Number::ZERO)
    }

    /// Counts the consecutive values at the start of `range` that equal `value`. If `equal` is
    /// false, counts those that differ from `value`.
    pub fn streak(&self, range: Range<usize>, value: i64, equal: bool) -> usize {
        with_numbers!(self, range, numbers => {
            numbers.take_while(|number| (number.integer() == Some(value)) == equal).count()
        })
    }

    /// Counts the consecutive values at the start of `range` that are each higher than the one
    /// before. The first value always counts.
    pub fn rising(&self, range: Range<usize>) -> usize {
        let mut before = None;
        with_numbers!(self, range, numbers => {
            let rises = |number: &Number| !falls(std::mem::replace(&mut before, number.integer()), *number);
            numbers.take_while(rises).count()
        })
    }

    /// Returns the memory behind `range`, for prefetching. It is empty for nulls and booleans,
    /// which are too small to gain from a prefetch.
    #[inline(always)]
    pub fn bytes(&self, range: Range<usize>) -> &[u8] {
        match self {
            Self::Int8(buffer) => bytemuck::cast_slice(&buffer[range]),
            Self::Int16(buffer) => bytemuck::cast_slice(&buffer[range]),
            Self::Int32(buffer) => bytemuck::cast_slice(&buffer[range]),
            Self::Int64(buffer) => bytemuck::cast_slice(&buffer[range]),
            Self::UInt8(buffer) => &buffer[range],
            Self::UInt16(buffer) => bytemuck::cast_slice(&buffer[range]),
            Self::UInt32(buffer) => bytemuck::cast_slice(&buffer[range]),
            Self::UInt64(buffer) => bytemuck::cast_slice(&buffer[range]),
            Self::Float16(buffer) => bytemuck::cast_slice(&buffer[range]),
            Self::Float32(buffer) => bytemuck::cast_slice(&buffer[range]),
            Self::Float64(buffer) => bytemuck::cast_slice(&buffer[range]),
            Self::Null | Self::Bool(_) => &[],
        }
    }
}

/// Returns whether `number` is an integer that is no higher than the integer `before` it.
#[inline(always)]
pub(crate) fn falls(before: Option<i64>, number: Number) -> bool {
    matches!((before, number.integer()), (Some(before), Some(number)) if number <= before)
}

const SHORT_BUFFER: Fault = Fault::Corrupt("a buffer is missing, short or misaligned");

/// Returns the `len` items of buffer `index` that belong to `data`. A missing, short or misaligned
/// buffer is an error here, where arrow-rs would panic.
pub(crate) fn buffer<T: ArrowNativeType>(
    data: &ArrayData,
    index: usize,
    len: usize,
) -> Result<ScalarBuffer<T>> {
    if data.is_empty() {
        return Ok(Vec::new().into());
    }
    let buffer = data.buffers().get(index).ok_or(SHORT_BUFFER)?;
    let end = data.offset().checked_add(len).ok_or(SHORT_BUFFER)?;
    if end > buffer.len() / size_of::<T>() || !buffer.as_ptr().cast::<T>().is_aligned() {
        return Err(SHORT_BUFFER.into());
    }
    Ok(ScalarBuffer::new(buffer.clone(), data.offset(), len))
}

fn bits(data: &ArrayData) -> Result<BooleanBuffer> {
    if data.is_empty() {
        return Ok(BooleanBuffer::new_unset(0));
    }
    let buffer = data.buffers().first().ok_or(SHORT_BUFFER)?;
    let end = data.offset().checked_add(data.len()).ok_or(SHORT_BUFFER)?;
    if end.div_ceil(8) > buffer.len() {
        return Err(SHORT_BUFFER.into());
    }
    Ok(BooleanBuffer::new(
        buffer.clone(),
        data.offset(),
        data.len(),
    ))
}
