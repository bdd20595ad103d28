//! Runs a recipe's checks on a finished batch. Python gives a warning for each check that finds
//! something.

use std::sync::atomic::Ordering::Relaxed;

use crate::plan::{Lines, Placed, Plan, Ranges, product};
use crate::recipe::{Change, Check, Effect, Excuse};
use crate::{DType, Tensor};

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
