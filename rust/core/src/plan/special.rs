//! Finds the special tokens that truncation would cut from a line.

use std::ops::Range;

use super::Lines;
use super::grid::Placement;
use crate::recipe::SpecialTokens;

impl SpecialTokens {
    /// The tokens of line `line` to keep in place of the last, or first, that `place` has room for.
    pub(super) fn spared(&self, lines: &Lines, line: usize, place: &Placement) -> Range<usize> {
        let (len, from_left) = (lines.lines[line].len, place.skip > 0);
        // Counted from the end that is cut.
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
