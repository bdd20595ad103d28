//! Makes one batch: plans every output, checks their size, and only then fills them.

use crate::fill::fill;
use crate::masking::mask;
use crate::plan::{Nulls, Placed, Plan, Reader};
use crate::random::Random;
use crate::recipe::{Content, Masking};
use crate::{Column, Fault, Recipe, Result, Tensor, View};

pub struct Batch {
    /// One for each output of each group, in order.
    pub values: Vec<Value>,
    /// A column in which truncation left a row without a target.
    pub without_target: Option<String>,
}

pub enum Value {
    Tensor(Tensor),
    Integer(usize),
}

/// Collates the rows at `positions` of `view`. Only masking uses `seed`.
///
/// # Panics
///
/// If `recipe` was not made for `columns`, or they are not chunked as `view` was told.
pub fn collate(
    recipe: &Recipe,
    columns: &[&Column],
    view: &View,
    positions: &[usize],
    seed: u64,
) -> Result<Batch> {
    let reader = Reader {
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
    let mut plans = Vec::new();
    let mut integers = Vec::new();
    let mut without_target = None;
    for group in &recipe.groups {
        let placed = Placed::new(group, columns, reader)?;
        let first = plans.len();
        for output in &group.outputs {
            let Some(plan) = placed.plan(output) else {
                integers.push((plans.len() + integers.len(), placed.longest_document()));
                continue;
            };
            if let Content::Labels(_) | Content::NextTokens { .. } = output.content
                && placed.cuts_all_targets(&plan)
            {
                without_target = Some(plan.column.to_owned());
            }
            plans.push(plan);
        }
        groups.extend((group.masking.as_ref()).map(|masking| (masking, placed, first)));
    }
    if plans.iter().map(Plan::bytes).fold(0, usize::saturating_add) > recipe.max_bytes {
        let largest = plans.iter().max_by_key(|plan| plan.bytes());
        let error = crate::Error::from(Fault::TooLarge(recipe.max_bytes));
        return Err(error.in_column(largest.map_or("", |plan| plan.column)));
    }

    let mut tensors = fill(&plans)?;
    let mut random = Random::new(seed);
    for (masking, placed, first) in &groups {
        apply(masking, placed, &mut tensors[*first..], &mut random)?;
    }
    let mut values: Vec<_> = tensors.into_iter().map(Value::Tensor).collect();
    for (index, integer) in integers {
        values.insert(index, Value::Integer(integer));
    }
    Ok(Batch {
        values,
        without_target,
    })
}

fn apply(
    masking: &Masking,
    placed: &Placed,
    tensors: &mut [Tensor],
    random: &mut Random,
) -> Result<()> {
    let offsets_input = masking.words.as_ref().and_then(|words| words.offsets_input);
    let offsets = fill(offsets_input.and_then(|it| placed.scratch(it)).as_slice())?;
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
