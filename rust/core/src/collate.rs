//! Makes one batch: plans every output, checks their size, and only then fills them.

use crate::checks::Made;
use crate::fill::{Outputs, fill};
use crate::masking::mask;
use crate::plan::{Nulls, Placed, Plan, Reader};
use crate::random::Random;
use crate::recipe::Masking;
use crate::second_thread::wake_if_expected;
use crate::{Column, Fault, Recipe, Result, Tensor, View};

pub struct Batch {
    /// One value for each output of each group, in order.
    pub values: Vec<Value>,
    /// The indices of the checks that found something, counted through all groups.
    pub findings: Vec<usize>,
}

pub enum Value {
    Tensor(Tensor),
    Integer(usize),
}

/// Collates the rows at `positions` of `view`. Only masking uses `seed`.
///
/// # Panics
///
/// Panics if `recipe` was not made for `columns`, or if their chunks do not have the lengths that
/// `view` was built with.
pub fn collate(
    recipe: &Recipe,
    columns: &[&Column],
    view: &View,
    positions: &[usize],
    seed: u64,
) -> Result<Batch> {
    wake_if_expected();
    let reader = Reader {
        positions,
        selection: &view.select(positions)?,
        nulls: if recipe.pad_nulls {
            Nulls::Pad
        } else {
            Nulls::Raise
        },
        stacked: false,
        max_bytes: recipe.max_bytes,
    };
    let mut groups = Vec::with_capacity(recipe.groups.len());
    let mut first_plans = Vec::with_capacity(recipe.groups.len());
    let mut plans = Vec::new();
    let mut integers = Vec::new();
    for group in &recipe.groups {
        let placed = Placed::new(group, columns, reader)?;
        first_plans.push(plans.len());
        for output in &group.outputs {
            match placed.plan(output) {
                Some(plan) => plans.push(plan),
                None => integers.push((plans.len() + integers.len(), placed.longest_document())),
            }
        }
        groups.push(placed);
    }
    if plans.iter().map(Plan::bytes).fold(0, usize::saturating_add) > recipe.max_bytes {
        let largest = plans.iter().max_by_key(|plan| plan.bytes());
        let error = crate::Error::from(Fault::TooLarge(recipe.max_bytes));
        return Err(error.in_column(largest.map_or("", |plan| plan.column)));
    }

    let outputs = match recipe.groups.iter().any(|group| group.masking.is_some()) {
        true => Outputs::ReadNext,
        false => Outputs::HandedOut,
    };
    let mut tensors = fill(&plans, outputs)?;
    let mut random = Random::new(seed);
    let (mut findings, mut number) = (Vec::new(), 0);
    for ((group, placed), first) in recipe.groups.iter().zip(&groups).zip(first_plans) {
        if let Some(masking) = &group.masking {
            apply(masking, placed, &mut tensors[first..], &mut random)?;
        }
        let made = Made {
            placed,
            plans: &plans[first..],
            tensors: &tensors[first..],
            groups: &groups,
        };
        for check in &group.checks {
            findings.extend(made.shows(check).then_some(number));
            number += 1;
        }
    }
    let mut values: Vec<_> = tensors.into_iter().map(Value::Tensor).collect();
    for (index, integer) in integers {
        values.insert(index, Value::Integer(integer));
    }
    Ok(Batch { values, findings })
}

/// Applies `masking` to the filled outputs of one group. `tensors` starts at its first output.
fn apply(
    masking: &Masking,
    placed: &Placed,
    tensors: &mut [Tensor],
    random: &mut Random,
) -> Result<()> {
    let offsets_input = masking.words.as_ref().and_then(|words| words.offsets_input);
    let scratch = offsets_input.and_then(|input| placed.scratch(input));
    let offsets = fill(scratch.as_slice(), Outputs::ReadNext)?;
    let offsets = offsets.first().map(Tensor::elements);
    let (before, after) = tensors.split_at_mut(masking.labels_output);
    let (ids, labels) = (&mut before[masking.ids_output], &mut after[0]);
    mask(
        masking,
        &placed.maskable(masking),
        offsets,
        ids,
        labels,
        random,
    )
}
