//! Reads the rows of a view into the buffers of Arrow lists, or measures their lengths.

use std::ops::Range;

use serde::Deserialize;

use crate::fill::{Outputs, fill};
use crate::interrupt::Pulse;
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
    /// The value that replaces a null. If this is `None`, a null is an error.
    pub null: Option<i64>,
}

/// Rows end to end, with no padding.
pub struct Lists {
    /// The values, with one axis for all tokens followed by the axes of the features.
    pub values: Tensor,
    /// Where each row starts, in tokens, then where the last one ends.
    pub offsets: Vec<i64>,
    /// For a packed view, the length of each piece.
    pub piece_lens: Vec<i64>,
    /// Where each row starts in `piece_lens`, then where the last one ends.
    pub piece_offsets: Vec<i64>,
}

/// Copies the rows at `positions` of the first of `columns`, which holds numbers or plain lists.
///
/// The other columns are there for `Separator::Target` to look up ids in.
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
        values: fill(&[plan], Outputs::ReadNext)?.remove(0),
        offsets: starts.chain([grid.width]).map(|at| at as i64).collect(),
        piece_lens: lines.pieces.iter().map(|piece| piece.len as i64).collect(),
        piece_offsets: pieces_before.collect(),
    })
}

/// Returns the length of each row's longest list at `depth`. The view must have no packs.
///
/// A null row counts as empty if `allow_nulls` is set, and is an error otherwise.
pub fn lengths(column: &Column, view: &View, depth: usize, allow_nulls: bool) -> Result<Vec<i64>> {
    let (mut lengths, mut pulse) = (with_capacity(view.len())?, Pulse::default());
    view.for_each_row(|place| {
        let len = match column.level(0)[place.chunk].extent(place.index) {
            Ok(Some(extent)) if depth > 0 => longest(column, place.chunk, extent, 1, depth),
            Ok(None) if !allow_nulls => Err(Fault::NullInPack),
            extent => extent.map(|extent| extent.map_or(0, |extent| extent.len())),
        };
        let len = len.map_err(|fault| fault.at(place.row).in_column(column.name()))?;
        lengths.push(len as i64);
        pulse.step()
    })?;
    Ok(lengths)
}

/// Returns the length of the longest list at `depth` within the lists `extent` of `level`.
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
