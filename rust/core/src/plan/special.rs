//! Finds the special tokens that truncation would cut from a line.

use std::ops::Range;

use super::grid::Placement;
use super::{Lines, Ranges};
use crate::recipe::SpecialTokens;
use crate::{Fault, Result};

impl SpecialTokens {
    /// Returns the range of special tokens at the truncated end of line `line`. They replace as
    /// many tokens at that end of the part that `place` keeps.
    ///
    /// For example, `[CLS] a b c [SEP]` truncated to 4 tokens becomes `[CLS] a b [SEP]`, and the
    /// range is `4..5`.
    pub(super) fn spared(
        &self,
        lines: &Lines,
        line: usize,
        place: &Placement,
    ) -> Result<Range<usize>> {
        let (len, from_left) = (lines.lines[line].len, place.skip > 0);
        // `nth` counts from the end that is truncated.
        let id = |nth: usize| lines.integer(line, if from_left { nth } else { len - 1 - nth });
        let cut = len - place.len;
        let is_padding = |nth: &usize| self.pad_id.is_some() && id(*nth) == self.pad_id;
        let padding = (0..cut).take_while(is_padding).count();
        if padding == cut {
            return Ok(0..0);
        }
        let is_special = |nth: &usize| id(*nth).is_some_and(|id| self.ids.contains(&id));
        let most = self.count.min(place.len);
        let count = (padding..padding + most).take_while(is_special).count();
        let start = if from_left {
            padding
        } else {
            len - padding - count
        };
        let text = if from_left {
            start + count..len
        } else {
            0..start
        };
        let is_text = count > 0 || self.count == 0;
        if is_text && self.unbalances_pair(lines, line, text, cut - padding, from_left) {
            return Err(Fault::UnevenPair.at(lines.lines[line].row));
        }
        Ok(start..start + count)
    }

    /// Returns whether `text` holds a pair, and taking `cut` tokens from one end would leave the
    /// text at that end shorter than the other. A tokenizer would then shorten both.
    fn unbalances_pair(
        &self,
        lines: &Lines,
        line: usize,
        text: Range<usize>,
        cut: usize,
        from_left: bool,
    ) -> bool {
        let Some(separator) = self.pair_separator else {
            return false;
        };
        let first = lines.spans.partition_point(|span| span.line < line);
        let end = lines.spans.partition_point(|span| span.line <= line);
        let separators = Ranges::matching(&lines.spans[first..end], separator, true);
        let mut separators = separators
            .iter()
            .filter(|range| text.contains(&range.start));
        let Some(between) = separators.next() else {
            return false;
        };
        // At the end that is not cut stands the last separator, or `[CLS]` if the tokenizer has one.
        if from_left {
            separators.next().is_some_and(|last| {
                (between.start - text.start).saturating_sub(cut) < last.start - between.end
            })
        } else {
            let opens = lines
                .integer(line, 0)
                .is_some_and(|id| self.ids.contains(&id));
            text.end.saturating_sub(between.end + cut) < between.start.saturating_sub(opens.into())
        }
    }
}
