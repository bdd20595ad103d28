//! The rule for a batch's width. Grids and token budgets both follow it.

use crate::recipe::Padding;

impl Padding {
    /// How many tokens of a line are left after truncation.
    #[inline]
    pub(crate) fn kept(&self, len: usize) -> usize {
        match (self.max_length, self.truncation) {
            (Some(max_length), Some(_)) => len.min(max_length),
            _ => len,
        }
    }

    /// The width that a line of `len` tokens needs, before rounding.
    #[inline]
    pub fn line_width(&self, len: usize) -> usize {
        match self.max_length {
            Some(max_length) if self.to_max_length && !self.joined => max_length,
            _ => self.kept(len),
        }
    }

    /// The width that a batch needs once a line of `len` tokens is added to it, before rounding.
    #[inline]
    pub(crate) fn widened(&self, width: usize, len: usize) -> usize {
        if self.joined {
            width.saturating_add(self.line_width(len))
        } else {
            width.max(self.line_width(len))
        }
    }

    /// The width of a batch that needs `width`, saturating.
    #[inline]
    pub(crate) fn rounded(&self, width: usize) -> usize {
        match self.multiple {
            // A division would be most of the time that a token budget takes for a row.
            None | Some(1) => width,
            Some(multiple) => (width.checked_next_multiple_of(multiple)).unwrap_or(usize::MAX),
        }
    }

    /// The width of a batch whose lines have these lengths, saturating.
    pub(crate) fn width(&self, lens: impl Iterator<Item = usize>) -> usize {
        let empty = self.line_width(0);
        self.rounded(lens.fold(empty, |width, len| self.widened(width, len)))
    }
}
