//! The rows of a view as lengths, or as the buffers of Arrow lists.

use std::ops::Range;

use serde::Deserialize;

use crate::fill::fill;
use crate::plan::{Grid, Nulls, Plan, Reader};
use crate::pool::with_capacity;
use crate::recipe::{Axis, Padding, Separator};
use crate::{Column, DType, Fault, Number, Result, Tensor, View};

/// How to copy a column.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Export {
    pub dtype: DType,
    pub features: Vec<Axis>,
    pub separator: Separator,
    /// What a null becomes. Without it, a null is an error.
    pub null: Option<i64>,
}

/// Rows end to end, with no padding.
pub struct Lists {
    /// An axis of tokens, then those of the features.
    pub values: Tensor,
    /// Where each row starts, in tokens, then where the last one ends.
    pub offsets: Vec<i64>,
    /// For a packed view, the length of each piece, and where each row starts among them.
    pub piece_lens: Vec<i64>,
    pub piece_offsets: Vec<i64>,
}

/// Copies the rows at `positions` of the first of `columns`, which holds numbers or plain lists.
///
/// The others are for the separator to refer to.
pub fn export(
    columns: &[&Column],
    how: &Export,
    view: &View,
    positions: &[usize],
) -> Result<Lists> {
    let reader = Reader {
        positions,
        selection: &view.select(positions)?,
        nulls: how.null.map_or(Nulls::RaiseInPack, |_| Nulls::Pad),
        stacked: false,
        max_bytes: usize::MAX,
    };
    let mut lines = reader.column(columns, 0, &how.features, how.separator)?;
    let joined = Padding {
        joined: true,
        ..Padding::default()
    };
    let grid = Grid::new(&lines, Some(&joined), reader.max_bytes)?;
    let stride = lines.stride();
    grid.place(&mut lines.spans, stride)?;
    let plan = Plan {
        spans: lines.spans,
        shape: [&[grid.width], &lines.features[..]].concat(),
        dtype: how.dtype,
        pad: Number::Signed(how.null.unwrap_or(0)),
        column: lines.column,
        rounded: false.into(),
    };
    let starts = grid.places.iter().map(|place| place.at);
    let pieces_before = (0..=positions.len()).scan(0, |count, line| {
        let later = lines.pieces[*count..].iter();
        *count += later.take_while(|piece| piece.line < line).count();
        Some(*count as i64)
    });
    Ok(Lists {
        values: fill(&[plan])?.remove(0),
        offsets: starts.chain([grid.width]).map(|at| at as i64).collect(),
        piece_lens: lines.pieces.iter().map(|piece| piece.len as i64).collect(),
        piece_offsets: pieces_before.collect(),
    })
}

/// For each row of a view without packs, the length of its longest list at `depth`.
///
/// A null counts as empty if `allow_nulls`.
pub fn lengths(column: &Column, view: &View, depth: usize, allow_nulls: bool) -> Result<Vec<i64>> {
    let mut lengths = with_capacity(view.len())?;
    view.for_each_row(|place| {
        let len = match column.level(0)[place.chunk].extent(place.index) {
            Ok(Some(extent)) if depth > 0 => longest(column, place.chunk, extent, 1, depth),
            Ok(None) if !allow_nulls => Err(Fault::NullInPack),
            extent => extent.map(|extent| extent.map_or(0, |extent| extent.len())),
        };
        let len = len.map_err(|fault| fault.at(place.row).in_column(column.name()))?;
        lengths.push(len as i64);
        Ok(())
    })?;
    Ok(lengths)
}

/// The longest list at `depth`, within those that `extent` spans at `level`.
fn longest(
    column: &Column,
    chunk: usize,
    mut extent: Range<usize>,
    level: usize,
    depth: usize,
) -> Result<usize, Fault> {
    extent.try_fold(0, |most, index| {
        Ok(most.max(match column.level(level)[chunk].extent(index)? {
            Some(inner) if level < depth => longest(column, chunk, inner, level + 1, depth)?,
            inner => inner.map_or(0, |inner| inner.len()),
        }))
    })
}
