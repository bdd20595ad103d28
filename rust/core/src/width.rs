//! The rule for a batch's width. Grids and token budgets both follow it.

use crate::recipe::Padding;

impl Padding {
    /// Returns how many tokens truncation leaves of a line of `len` tokens.
    #[inline]
    pub(crate) fn kept(&self, len: usize) -> usize {
        match (self.max_length, self.truncation) {
            (Some(max_length), Some(_)) => len.min(max_length),
            _ => len,
        }
    }

    /// Returns the width that a line of `len` tokens needs, before rounding.
    #[inline]
    pub fn line_width(&self, len: usize) -> usize {
        match self.max_length {
            Some(max_length) if self.to_max_length && !self.joined => max_length,
            _ => self.kept(len),
        }
    }

    /// Returns the width that a batch of `width` needs once a line of `len` tokens is added, before
    /// rounding.
    #[inline]
    pub(crate) fn widened(&self, width: usize, len: usize) -> usize {
        if self.joined {
            width.saturating_add(self.line_width(len))
        } else {
            width.max(self.line_width(len))
        }
    }

    /// Rounds `width` up to a multiple of `self.multiple`. The result saturates at `usize::MAX`.
    #[inline]
    pub(crate) fn rounded(&self, width: usize) -> usize {
        match self.multiple {
            // This arm avoids a division, which would be most of the time that a token budget
            // spends on a row.
            None | Some(1) => width,
            Some(multiple) => (width.checked_next_multiple_of(multiple)).unwrap_or(usize::MAX),
        }
    }

    /// Returns the width of a batch whose lines have the lengths `lens`. The result saturates at
    /// `usize::MAX`.
    pub(crate) fn width(&self, lens: impl Iterator<Item = usize>) -> usize {
        let empty = self.line_width(0);
        self.rounded(lens.fold(empty, |width, len| self.widened(width, len)))
    }
}
