//! Collating one value at a time. `None` means that the core must refuse the batch.

use std::num::NonZeroUsize;

use padwise_core::recipe::{Axis, Side};
use padwise_core::{Overflow, best_fit};

use super::Case;
use super::column::Tree;

pub const PAD: i64 = 1000;
pub const SEPARATOR: i64 = 2000;
pub const IGNORED: i64 = -100;

#[derive(Debug, PartialEq)]
pub struct Grid {
    pub shape: Vec<usize>,
    pub values: Vec<i64>,
}

#[derive(Clone)]
struct Token {
    values: Vec<Option<i64>>,
    real: bool,
    /// Whether a document starts here. Only joined and packed rows have documents.
    first: bool,
}

pub fn concat(rows: Vec<Tree>, length: usize, separated: bool) -> Option<Vec<Tree>> {
    let mut tokens = Vec::new();
    for row in rows {
        let Tree::List(row) = row else { return None };
        let separator = (separated && !row.is_empty()).then_some(Tree::Value(SEPARATOR));
        tokens.extend(row.into_iter().chain(separator));
    }
    let packs = tokens.chunks(length).map(|pack| Tree::List(pack.to_vec()));
    Some(packs.collect())
}

pub fn collate(case: &Case, rows: &[Tree]) -> Option<Vec<Grid>> {
    let rules = case.padding;
    let (mut shape, mut lists) = (vec![rows.len()], rows.to_vec());
    for depth in 0..case.depth - 1 - case.features.len() {
        let members = all(&lists, |list| members(case, list))?;
        let longest = members.iter().map(Vec::len).max().unwrap_or(0);
        let axis = case.chunks[0].fixed_size(depth).unwrap_or(longest);
        shape.push(axis);
        lists.clear();
        for mut list in members {
            list.resize(axis, Tree::List(Vec::new()));
            lists.extend(list);
        }
    }
    let sizes = feature_sizes(case, &lists)?;
    let mut lines = all(&lists, |list| line(case, &sizes, list))?;
    if case.has_documents() && !lines.iter().flatten().all(|token| token.real) {
        return None;
    }
    if rules.joined {
        (shape, lines) = (vec![1; usize::from(!rules.flat)], vec![lines.concat()]);
    }
    let longest = lines.iter().map(Vec::len).max().unwrap_or(0);
    let width = rules.max_length.filter(|_| rules.to_max_length);
    let width = (width.unwrap_or(longest)).next_multiple_of(rules.multiple.unwrap_or(1));
    if rules.packed {
        lines = pack(&lines, width)?;
        shape = vec![lines.len()];
    }
    shape.push(width);

    let mut value_mask = Vec::new();
    let [mut values, mut mask, mut positions, mut labels] = [const { Vec::new() }; 4];
    for line in lines {
        let padding = (0..width - line.len()).map(|index| Token {
            values: vec![None; sizes.iter().product()],
            real: false,
            first: case.has_documents() && index == 0,
        });
        let line: Vec<_> = match rules.side {
            Side::Left => padding.chain(line).collect(),
            Side::Right => line.into_iter().chain(padding).collect(),
        };
        let (mut position, mut follows_real) = (0, true);
        for token in line {
            position *= i64::from(!token.first);
            let counts = token.real || case.has_documents();
            let is_target = token.real && follows_real && !token.first;
            values.extend(token.values.iter().map(|value| value.unwrap_or(PAD)));
            value_mask.extend(token.values.iter().map(|it| i64::from(it.is_some())));
            mask.push(token.real.into());
            positions.push(if counts { position } else { 0 });
            let label = token.values.first().copied().flatten();
            labels.push(label.filter(|_| is_target).unwrap_or(IGNORED));
            (position, follows_real) = (position + i64::from(counts), token.real);
        }
    }
    if case.narrow {
        all(&values, |&value| i32::try_from(value).ok())?;
    }
    let grid = |values, features: &[usize]| Grid {
        shape: [&shape, features].concat(),
        values,
    };
    let mut grids = vec![
        grid(values, &sizes),
        grid(mask, &[]),
        grid(value_mask, &sizes),
    ];
    grids.extend((!rules.flat).then(|| grid(positions, &[])));
    grids.extend((!rules.flat && sizes.is_empty()).then(|| grid(labels, &[])));
    Some(grids)
}

/// Which lines share a row is the choice of `best_fit`, which has tests of its own.
fn pack(lines: &[Vec<Token>], width: usize) -> Option<Vec<Vec<Token>>> {
    let lengths: Vec<_> = lines.iter().map(|line| line.len() as i64).collect();
    let packing = best_fit(
        &lengths,
        NonZeroUsize::new(width.max(1))?,
        Overflow::Error,
        0,
    )
    .ok()?;
    let mut rows = vec![Vec::new(); packing.sizes.len().max(1)];
    for (row, bounds) in rows.iter_mut().zip(packing.offsets.windows(2)) {
        for at in bounds[0]..bounds[1] {
            row.extend_from_slice(&lines[packing.rows[at as usize] as usize]);
        }
    }
    Some(rows)
}

fn all<T, U>(items: &[T], convert: impl Fn(&T) -> Option<U>) -> Option<Vec<U>> {
    items.iter().map(convert).collect()
}

fn members(case: &Case, list: &Tree) -> Option<Vec<Tree>> {
    match list {
        Tree::List(members) => Some(members.clone()),
        Tree::Null if case.pad_nulls => Some(Vec::new()),
        _ => None,
    }
}

fn feature_sizes(case: &Case, lines: &[Tree]) -> Option<Vec<usize>> {
    let mut trees = all(lines, |line| members(case, line))?.concat();
    let mut sizes = Vec::new();
    for axis in &case.features {
        let lists = trees.iter().filter_map(|tree| match tree {
            Tree::List(members) => Some(members.clone()),
            _ => None,
        });
        let lists: Vec<_> = lists.collect();
        sizes.push(match axis {
            Axis::Fixed(size) => *size,
            Axis::Longest => lists.iter().map(Vec::len).max().unwrap_or(0),
            Axis::Equal => lists.first().map_or(0, Vec::len),
        });
        trees = lists.concat();
    }
    Some(sizes)
}

fn line(case: &Case, sizes: &[usize], list: &Tree) -> Option<Vec<Token>> {
    let mut tokens = all(&members(case, list)?, |tree| {
        let values = values(case, &case.features, sizes, tree)?;
        Some(Token {
            real: !values.is_empty() && values.iter().all(Option::is_some),
            values,
            first: false,
        })
    })?;
    let extra = (tokens.len()).saturating_sub(case.padding.max_length.unwrap_or(usize::MAX));
    match case.padding.truncation {
        None if extra > 0 => return None,
        Some(Side::Left) => {
            tokens.reverse();
            cut_end(case, &mut tokens, extra);
            tokens.reverse();
        }
        _ => cut_end(case, &mut tokens, extra),
    }
    if let Some(token) = tokens.first_mut() {
        token.first = case.has_documents();
    }
    Some(tokens)
}

fn cut_end(case: &Case, tokens: &mut Vec<Token>, extra: usize) {
    let (room, mut spared) = (tokens.len() - extra, Vec::new());
    if let Some(special) = &case.special_tokens {
        let is_padding =
            |token: &Token| special.pad_id.is_some() && token.values[0] == special.pad_id;
        while tokens.len() > room && tokens.last().is_some_and(is_padding) {
            tokens.pop();
        }
        let is_special =
            |token: &&Token| token.values[0].is_some_and(|id| special.ids.contains(&id));
        let last = tokens.iter().rev().take(special.count.min(room));
        spared = last.take_while(is_special).cloned().collect();
    }
    tokens.truncate(room - spared.len());
    tokens.extend(spared.into_iter().rev());
}

/// The values of one token, or of a part of it, padded to `sizes`.
fn values(case: &Case, axes: &[Axis], sizes: &[usize], tree: &Tree) -> Option<Vec<Option<i64>>> {
    let mut values = match tree {
        Tree::Corrupt => return None,
        Tree::Null => case.pad_nulls.then(Vec::new)?,
        Tree::Value(value) => vec![Some(*value); sizes.iter().product()],
        Tree::List(members) if axes[0] != Axis::Longest && members.len() != sizes[0] => {
            return None;
        }
        Tree::List(members) => {
            all(members, |it| values(case, &axes[1..], &sizes[1..], it))?.concat()
        }
    };
    values.resize(sizes.iter().product(), None);
    Some(values)
}
