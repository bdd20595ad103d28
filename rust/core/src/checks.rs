//! Runs a recipe's checks on a finished batch. For each check that finds something, Python raises
//! an error or gives a warning.

use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;

use crate::plan::{Lines, Placed, Plan, Ranges, Span, product};
use crate::recipe::{Change, Check, Effect, Excuse};
use crate::{DType, Tensor};

/// Labels are shifted throughout a dataset or not at all. So the check for that looks at only this
/// many targets of a batch.
const TARGETS_SAMPLED: usize = 16;
/// Fewer targets could equal the next ids by chance.
const FEWEST_SHIFTED_TARGETS: usize = 4;

/// One group of a finished batch. `plans` and `tensors` start at the group's first output.
pub(crate) struct Made<'a> {
    pub placed: &'a Placed<'a>,
    pub plans: &'a [Plan<'a>],
    pub tensors: &'a [Tensor],
    /// All groups of the batch, including this one.
    pub groups: &'a [Placed<'a>],
}

impl Made<'_> {
    /// Returns whether `check` finds its problem in this group.
    pub fn shows(&self, check: &Check) -> bool {
        match *check {
            Check::CutTargets(output) => self.has_cut_targets(&self.plans[output]),
            Check::NoTarget { output, shifted } => {
                // Truncation has a check of its own, whose warning names the remedy.
                let is_explained = shifted && self.has_cut_targets(&self.plans[output]);
                !(self.placed.grid.places.is_empty()
                    || self.has_target(output, shifted)
                    || is_explained)
            }
            Check::Shifted { labels, ids } => match self.tensors[labels].dtype() {
                DType::Int32 => self.is_shifted::<i32>(labels, ids),
                _ => self.is_shifted::<i64>(labels, ids),
            },
            Check::NumberedMask(input) => self.placed.inputs[input]
                .spans
                .iter()
                .any(numbers_documents),
            Check::UnmaskedPadding { last, pad } => {
                let mut spans = self.placed.inputs[0].spans.iter();
                spans.any(|span| ends_in_padding(span, last, pad))
            }
            Check::KeptPadding { mask, pad } => self.has_kept_padding(mask, pad),
            Check::Rounding(output) => self.plans[output].rounded.load(Relaxed),
            Check::Change(ref change) => self.has_changed(change),
        }
    }

    /// Returns whether any truncated line has only padding in `labels`.
    fn has_cut_targets(&self, labels: &Plan) -> bool {
        let grid = &self.placed.grid;
        let (true, Some(pad)) = (grid.is_cut(), labels.pad.integer()) else {
            return false;
        };
        let targets = Ranges::matching(&labels.spans, pad, false);
        let stride = product(&labels.shape[grid.shape.len()..]);
        let mut truncated = grid.places.iter().filter(|place| place.truncated);
        truncated.any(|place| !targets.overlaps(place.at * stride..(place.at + place.len) * stride))
    }

    /// Returns whether `output` holds a target: a label that is neither negative nor padding. If
    /// `shifted`, the first label of each row does not count.
    fn has_target(&self, output: usize, shifted: bool) -> bool {
        let (labels, pad) = (&self.tensors[output], self.plans[output].pad.integer());
        let is_target = |(at, label): (usize, i64)| {
            label >= 0 && Some(label) != pad && !(shifted && at % self.placed.grid.width == 0)
        };
        match labels.dtype() {
            DType::Int32 => {
                let labels = labels.elements::<i32>().iter().map(|&label| label.into());
                labels.enumerate().any(is_target)
            }
            _ => labels.elements().iter().copied().enumerate().any(is_target),
        }
    }

    fn has_kept_padding(&self, mask: usize, pad: i64) -> bool {
        let (ids, mask) = (&self.placed.inputs[0], &self.placed.inputs[mask]);
        let places = self.placed.grid.places.iter().enumerate();
        let mut truncated = places.filter(|(_, place)| place.truncated && place.len > 0);
        truncated.any(|(line, place)| {
            let uncut_end = place.at + if place.skip > 0 { place.len - 1 } else { 0 };
            mask.integer(line, uncut_end) == Some(0) && ids.integer(line, uncut_end) == Some(pad)
        })
    }

    /// Returns whether the targets in the first row of `labels` each equal the next of `ids`.
    ///
    /// Ids that are all alike, or that count up in even steps, show nothing: such labels could as
    /// well belong to the ids in their own places.
    fn is_shifted<T: Pod + Into<i64>>(&self, labels: usize, ids: usize) -> bool {
        let (labels, ids) = (&self.tensors[labels], &self.tensors[ids]);
        let (labels, ids) = (labels.elements::<T>(), ids.elements::<T>());
        let Some(first_row) = self.placed.grid.places.first() else {
            return false;
        };
        let places = first_row.at..(first_row.at + first_row.len).saturating_sub(1);
        let targets = places.filter(|&at| labels[at].into() >= 0);
        let (mut count, mut first_step, mut is_even) = (0, None, true);
        for at in targets.take(TARGETS_SAMPLED) {
            let (label, id, next) = (labels[at].into(), ids[at].into(), ids[at + 1].into());
            if label != next {
                return false;
            }
            let step = next.wrapping_sub(id);
            is_even &= *first_step.get_or_insert(step) == step;
            count += 1;
        }
        count >= FEWEST_SHIFTED_TARGETS && !is_even
    }

    /// Returns whether one of the effects in `change` happened to its input, and its excuse does
    /// not apply.
    fn has_changed(&self, change: &Change) -> bool {
        let (lines, grid) = (&self.placed.inputs[change.input], &self.placed.grid);
        let texts = || change.texts.iter().map(|&group| &self.groups[group]);
        let has_lengths_of = |text: &Placed| {
            let text = &text.inputs[0];
            lines.outer == text.outer && lines.lens().eq(text.lens())
        };
        let is_aligned = |text: &Placed| has_lengths_of(text) && grid.is_like(&text.grid);
        let befell = |effect: &Effect| match effect {
            Effect::Padded => values(lines) < grid.size() * lines.stride(),
            Effect::Cut => grid.is_cut(),
            Effect::Widened => lines.lens().max().is_some_and(|len| len < grid.width),
            Effect::Moved => grid.is_moved(),
            Effect::Slipped => texts().any(|text| {
                let has_moved = text.grid.is_cut() || text.grid.is_moved();
                has_moved && lines.has_first_axis_of(&text.inputs[0]) && !is_aligned(text)
            }),
        };
        change.effects.iter().any(befell)
            && match change.unless {
                None => true,
                Some(Excuse::Aligned) => !texts().any(is_aligned),
                Some(Excuse::NotMultiHot) => !texts().any(has_lengths_of) && is_multi_hot(lines),
            }
    }
}

/// Returns whether the last value of a mask, before any zeros at its end, is more than 1.
fn numbers_documents(mask: &Span) -> bool {
    let value = |index| mask.origin.get(index).integer().unwrap_or(0);
    let (mut last, mut end) = (0, mask.len);
    if end > 0 && value(end - 1) != 0 {
        last = end - 1;
    }
    while last + 1 < end {
        let middle = last.midpoint(end);
        *(if value(middle) == 0 {
            &mut end
        } else {
            &mut last
        }) = middle;
    }
    mask.len > 0 && value(last) > 1
}

/// Returns whether `span` ends in `last` and then one or more of `pad`. Labels that hold a negative
/// value are classes, which may have those numbers by chance.
fn ends_in_padding(span: &Span, last: i64, pad: i64) -> bool {
    let backwards = (0..span.len).rev();
    let mut values = backwards.map(|index| span.origin.get(index).integer());
    values.next() == Some(Some(pad))
        && values.find(|&value| value != Some(pad)) == Some(Some(last))
        && values.all(|value| value >= Some(0))
}

/// Returns the number of values in `lines`, not counting padding and nulls.
fn values(lines: &Lines) -> usize {
    lines.spans.iter().map(|span| span.len).sum()
}

/// Returns whether `lines` look like multi-hot labels: all of one length, with only zeros and ones.
fn is_multi_hot(lines: &Lines) -> bool {
    let is_bit = |value: crate::Number| matches!(value.integer(), Some(0 | 1));
    let mut spans = lines.spans.iter();
    lines.lens().min() == lines.lens().max()
        && !lines.spans.is_empty()
        && spans.all(|span| (0..span.len).all(|index| is_bit(span.origin.get(index))))
}
