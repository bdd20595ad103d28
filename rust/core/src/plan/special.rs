//! Finds the special tokens that truncation would cut from a line.

use std::ops::Range;

use super::Lines;
use super::grid::Placement;
use crate::recipe::SpecialTokens;

impl SpecialTokens {
    /// Returns the range of special tokens at the truncated end of line `line`. They replace as
    /// many tokens at that end of the part that `place` keeps.
    ///
    /// For example, `[CLS] a b c [SEP]` truncated to 4 tokens becomes `[CLS] a b [SEP]`, and the
    /// range is `4..5`.
    pub(super) fn spared(&self, lines: &Lines, line: usize, place: &Placement) -> Range<usize> {
        let (len, from_left) = (lines.lines[line].len, place.skip > 0);
        // `nth` counts from the end that is truncated.
        let id = |nth: usize| lines.integer(line, if from_left { nth } else { len - 1 - nth });
        let cut = len - place.len;
        let is_padding = |nth: &usize| self.pad_id.is_some() && id(*nth) == self.pad_id;
        let padding = (0..cut).take_while(is_padding).count();
        if padding == cut {
            return 0..0;
        }
        let is_special = |nth: &usize| id(*nth).is_some_and(|id| self.ids.contains(&id));
        let most = self.count.min(place.len);
        let count = (padding..padding + most).take_while(is_special).count();
        let start = if from_left {
            padding
        } else {
            len - padding - count
        };
        start..start + count
    }
}
