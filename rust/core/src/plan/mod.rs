//! Plans, which say where each value of an output comes from.
//!
//! [`read`] finds the [`Lines`] of a column, and a [`Grid`] gives each line its place. The result
//! is a [`Plan`]: spans in output order, with padding wherever there is no span. Masks, positions
//! and labels are derived from those spans.

mod documents;
mod features;
mod grid;
mod group;
mod lines;
mod ranges;
mod read;
mod restarts;
mod special;

use std::ops::Range;
use std::sync::atomic::AtomicBool;

pub(crate) use documents::Documents;
pub(crate) use grid::Grid;
pub(crate) use group::Placed;
pub(crate) use lines::Lines;
pub(crate) use ranges::Ranges;
pub(crate) use read::{Nulls, Reader};

use crate::values::Values;
use crate::{DType, Number};

/// Everything needed to write one output.
pub(crate) struct Plan<'a> {
    /// The spans, which are in ascending order, do not overlap, and lie within `shape`.
    pub spans: Vec<Span<'a>>,
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub pad: Number,
    /// The column that an error names if a value does not fit `dtype`.
    pub column: &'a str,
    /// Whether the fill rounded a whole number.
    pub rounded: AtomicBool,
}

impl Plan<'_> {
    /// Returns the size of the output in bytes. The result saturates at `usize::MAX`.
    pub fn bytes(&self) -> usize {
        product(&self.shape).saturating_mul(self.dtype.size())
    }
}

/// A run of `len` consecutive values of an output.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Span<'a> {
    pub origin: Origin<'a>,
    /// Where the span starts. This counts from the start of its line until a [`Grid`] places the
    /// span, and from the start of the output afterwards.
    pub at: usize,
    pub len: usize,
    pub line: usize,
    /// The source row, for messages.
    pub row: usize,
}

/// Where the values of a span come from.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Origin<'a> {
    /// Stored values, from this index on.
    Stored(&'a Values, usize),
    Constant(Number),
    /// Integers that count up from this one.
    Count(i64),
}

impl<'a> Span<'a> {
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.at..self.at + self.len
    }

    /// Returns the part of the span that lies inside `range`, if there is any.
    #[inline]
    pub fn clip(&self, range: &Range<usize>) -> Option<Self> {
        let at = self.at.max(range.start);
        let end = (self.at + self.len).min(range.end);
        (at < end).then(|| Self {
            origin: self.origin.skip(at - self.at),
            at,
            len: end - at,
            ..*self
        })
    }

    #[inline]
    pub fn with(&self, origin: Origin<'a>) -> Self {
        Self { origin, ..*self }
    }
}

impl Origin<'_> {
    #[inline]
    pub fn skip(self, count: usize) -> Self {
        match self {
            Self::Stored(values, start) => Self::Stored(values, start + count),
            Self::Constant(_) => self,
            Self::Count(first) => Self::Count(first.saturating_add(count as i64)),
        }
    }

    pub fn get(self, index: usize) -> Number {
        match self.skip(index) {
            Self::Stored(values, index) => values.get(index),
            Self::Constant(value) => value,
            Self::Count(value) => Number::Signed(value),
        }
    }

    pub fn integer(value: usize) -> Self {
        Self::Constant(Number::Unsigned(value as u64))
    }
}

/// Returns the number of elements in `shape`. The result saturates at `usize::MAX`.
pub(crate) fn product(shape: &[usize]) -> usize {
    shape.iter().fold(1, |size, &len| size.saturating_mul(len))
}
