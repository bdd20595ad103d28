//! Follows a column's offsets from the rows of a batch down to its values.

use std::ops::Range;

use super::lines::{Line, Lines};
use super::{Origin, Span, features, product};
use crate::recipe::{Axis, Input, Segment, Separator};
use crate::view::{Location, Selection};
use crate::{Column, Error, Fault, Number, Result};

/// Roughly what planning one nested list costs. List views can overlap, so a small column can
/// describe a great many lists, and they must count against `max_bytes` as well.
const PLAN_BYTES_PER_LIST: usize = 128;
const LISTS_ALWAYS_ALLOWED: usize = 1 << 20;

/// What to do with a null: treat it as padding, or return an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Nulls {
    Pad,
    Raise,
    /// An error whose message is for packing, where padding is not an option.
    RaiseInPack,
}

/// Reads the selected rows of columns into [`Lines`].
#[derive(Clone, Copy)]
pub(crate) struct Reader<'s> {
    pub positions: &'s [usize],
    pub selection: &'s Selection<'s>,
    pub nulls: Nulls,
    /// Whether the rows are stacked without padding. The lists of each outer level must then be
    /// equally long, and a null list gives no line.
    pub stacked: bool,
    pub max_bytes: usize,
}

impl Reader<'_> {
    /// Reads the segments of each block of `input`, joins them end to end, and stacks the blocks.
    pub fn input<'a>(mut self, input: &Input, columns: &[&'a Column]) -> Result<Lines<'a>> {
        if input.pad_nulls {
            self.nulls = Nulls::Pad;
        }
        let segment = |segment: &Segment| {
            let mut lines =
                self.column(columns, segment.column, &input.features, input.separator)?;
            if let Some(constant) = segment.constant {
                lines.replace_values(constant);
            }
            Ok(lines)
        };
        let block = |segments: &Vec<Segment>| combine(segments.iter().map(segment), Lines::join);
        combine(input.blocks.iter().map(block), Lines::stack)
    }

    /// Reads the lines of `columns[index]`. `axes` describes the levels that belong to one token.
    pub fn column<'a>(
        &self,
        columns: &[&'a Column],
        index: usize,
        axes: &[Axis],
        separator: Separator,
    ) -> Result<Lines<'a>> {
        let column = columns[index];
        let selection = match column.view() {
            Some(view) => &view.select(self.positions)?.named(self.positions),
            None => self.selection,
        };
        let sizes = features::sizes(column, axes, selection, self.max_bytes)
            .map_err(|error| error.in_column(column.name()))?;
        let mut walk = Walk {
            reader: *self,
            columns,
            column,
            axes,
            sizes: &sizes,
            out: Lines {
                column: column.name(),
                ..Lines::default()
            },
            stride: product(&sizes),
        };
        match selection {
            Selection::Rows(rows) if column.depth() == 0 => walk.scalars(rows),
            Selection::Rows(rows) => walk.lists(rows),
            Selection::Packs {
                pieces,
                members,
                separators,
            } => walk.packs(pieces, members, separators, separator),
        }
        .map_err(|error| error.in_column(column.name()))?;
        let mut lines = walk.out;
        lines.features = sizes;
        Ok(lines)
    }
}

fn combine<'a>(
    mut items: impl Iterator<Item = Result<Lines<'a>>>,
    merge: impl Fn(&mut Lines<'a>, Lines<'a>),
) -> Result<Lines<'a>> {
    let mut all = items.next().transpose()?.unwrap_or_default();
    for item in items {
        merge(&mut all, item?);
    }
    Ok(all)
}

/// One pass over one column.
struct Walk<'s, 'a> {
    reader: Reader<'s>,
    columns: &'s [&'a Column],
    column: &'a Column,
    /// The axes of the features. `sizes` holds the size that each has in this batch.
    axes: &'s [Axis],
    sizes: &'s [usize],
    out: Lines<'a>,
    stride: usize,
}

impl<'a> Walk<'_, 'a> {
    fn scalars(&mut self, rows: &[Location]) -> Result<()> {
        (self.out.outer, self.out.scalar) = (vec![rows.len()], true);
        self.out.fixed_len = Some(1);
        for (slot, place) in rows.iter().enumerate() {
            self.values(place, place.index..place.index + 1, 0)?;
            self.end_line(slot, 1, place.row);
        }
        Ok(())
    }

    fn lists(&mut self, rows: &[Location]) -> Result<()> {
        self.prefetch(rows);
        self.out.outer.push(rows.len());
        let depth = self.column.depth() - 1 - self.sizes.len();
        self.out.fixed_len = self.column.fixed_size(depth);
        if depth == 0 {
            return self.lines(0, rows.iter().copied().enumerate());
        }
        let mut lists: Vec<_> = rows.iter().copied().enumerate().collect();
        for outer in 0..depth {
            lists = self.children(outer, &lists)?;
        }
        self.lines(depth, lists.into_iter())
    }

    fn prefetch<'r>(&self, rows: impl IntoIterator<Item = &'r Location>) {
        let level = self.column.level(0);
        for place in rows {
            level[place.chunk].prefetch(place.index);
        }
    }

    /// Adds an outer axis for the lists at `depth`, and returns their members. Each member comes
    /// with its slot, which is its flat index among the outer axes.
    fn children(
        &mut self,
        depth: usize,
        lists: &[(usize, Location)],
    ) -> Result<Vec<(usize, Location)>> {
        let mut extents = Vec::with_capacity(lists.len());
        let (mut axis, mut count) = (self.column.fixed_size(depth), 0usize);
        for (slot, place) in lists {
            let Some(extent) = self.extent(depth, place)? else {
                continue;
            };
            let longest = axis.get_or_insert(extent.len());
            if self.reader.stacked && extent.len() != *longest {
                return Err(super::grid::ragged(extent.len(), *longest).at(place.row));
            }
            *longest = extent.len().max(*longest);
            count = count.saturating_add(extent.len());
            extents.push((slot, place, extent));
        }
        if depth == 0 {
            self.out.members = vec![0; lists.len()];
            for (slot, _, extent) in &extents {
                self.out.members[**slot] = extent.len();
            }
        }
        let (axis, max_bytes) = (axis.unwrap_or(0), self.reader.max_bytes);
        self.out.outer.push(axis);
        let most_lists = LISTS_ALWAYS_ALLOWED.max(max_bytes / PLAN_BYTES_PER_LIST);
        if count > most_lists || product(&self.out.outer) > isize::MAX as usize {
            return Err(Fault::TooLarge(max_bytes).into());
        }
        let mut children = Vec::with_capacity(count);
        for (slot, place, extent) in extents {
            let members = extent.map(|index| Location { index, ..*place });
            children.extend((slot * axis..).zip(members));
        }
        Ok(children)
    }

    fn lines(
        &mut self,
        depth: usize,
        lists: impl ExactSizeIterator<Item = (usize, Location)>,
    ) -> Result<()> {
        self.out.lines.reserve(lists.len());
        self.out.spans.reserve(lists.len());
        for (slot, place) in lists {
            match self.extent(depth, &place)? {
                Some(extent) => {
                    let len = extent.len();
                    self.tokens(&place, extent, 0)?;
                    self.end_line(slot, len, place.row);
                }
                None if self.reader.stacked => {}
                None => self.end_line(slot, 0, place.row),
            }
        }
        Ok(())
    }

    /// Adds one line for each pack, made of its pieces and their separators. `tokens` holds the
    /// separator token of each chunk.
    fn packs(
        &mut self,
        pieces: &[(Location, usize)],
        members: &[(Range<usize>, usize)],
        tokens: &[Option<i64>],
        separator: Separator,
    ) -> Result<()> {
        self.prefetch(pieces.iter().map(|(place, _)| place));
        self.out.outer.push(members.len());
        self.out.lines.reserve(members.len());
        self.out.pieces.reserve(pieces.len());
        self.out.spans.reserve(2 * pieces.len());
        for (slot, (members, size)) in members.iter().enumerate() {
            let (members, mut filled) = (&pieces[members.clone()], 0);
            for (place, start) in members {
                let stored = self.extent(0, place)?.unwrap_or(0..0);
                let token = tokens[place.chunk].filter(|_| !stored.is_empty());
                let whole = stored.len() + usize::from(token.is_some());
                let start = whole.min(*start);
                let end = whole.min(start.saturating_add(size - filled));
                let kept = |index: usize| stored.start + index.min(stored.len());
                self.tokens(place, kept(start)..kept(end), filled)?;
                if let Some(token) = token.filter(|_| start < end && end > stored.len()) {
                    let value = self.at_separator(place, stored.end - 1, token, separator);
                    let at = (filled + end - start - 1).saturating_mul(self.stride);
                    let span = self.span(Origin::Constant(value), at, self.stride, place);
                    self.out.spans.push(span);
                }
                let piece = self.span(Origin::Count(0), filled, end - start, place);
                self.out.pieces.push(piece);
                filled += end - start;
            }
            let row = members.first().map_or(0, |(place, _)| place.row);
            self.end_line(slot, filled, row);
        }
        Ok(())
    }

    /// Returns the column's value at the separator `token`. `last` is the index of the document's
    /// last token, which the separator follows.
    fn at_separator(&self, place: &Location, last: usize, token: i64, rule: Separator) -> Number {
        let before = (self.sizes.is_empty())
            .then(|| self.column.leaf(place.chunk).get(last))
            .flatten();
        match (rule, before.and_then(Number::integer)) {
            (Separator::Repeat, _) => before.unwrap_or(Number::ZERO),
            (Separator::Value(value), _) => Number::Signed(value),
            (Separator::Increment, before) => Number::Signed(before.unwrap_or(0).saturating_add(1)),
            (Separator::Token, _) => Number::Signed(token),
            (Separator::Target { ignored, ids }, before) => {
                let is_id = |label| ids.is_none_or(|ids| self.last_id(ids, place) == Some(label));
                let follows_target = before.is_some_and(|label| label != ignored && is_id(label));
                Number::Signed(if follows_target { token } else { ignored })
            }
        }
    }

    /// Returns the last id that the column `ids` holds in the row at `place`.
    fn last_id(&self, ids: usize, place: &Location) -> Option<i64> {
        let ids = self.columns[ids];
        let extent = ids.level(0)[place.chunk].extent(place.index).ok()??;
        let last = extent.last().filter(|_| ids.depth() == 1)?;
        ids.leaf(place.chunk).get(last)?.integer()
    }

    /// Adds the tokens in `range` to the current line, starting at its token `at`.
    #[inline(always)]
    fn tokens(&mut self, place: &Location, range: Range<usize>, at: usize) -> Result<()> {
        if self.sizes.is_empty() {
            return self.values(place, range, at);
        }
        let end = at.saturating_add(range.len()).saturating_mul(self.stride);
        if end > isize::MAX as usize {
            return Err(Fault::TooLarge(self.reader.max_bytes).at(place.row));
        }
        self.features(self.sizes, place, range, at * self.stride)
    }

    /// Adds the lists in `range`, each of shape `sizes`, to the current line, starting at its value
    /// `at`.
    fn features(
        &mut self,
        sizes: &[usize],
        place: &Location,
        range: Range<usize>,
        at: usize,
    ) -> Result<()> {
        let Some((&size, inner)) = sizes.split_first() else {
            return self.values(place, range, at);
        };
        let depth = self.column.depth() - sizes.len();
        let level = &self.column.level(depth)[place.chunk];
        let list = |index| Location { index, ..*place };
        if !range.is_empty() && level.fixed_size() == Some(size) && !level.has_nulls() {
            let first = self.extent(depth, &list(range.start))?.unwrap_or(0..0);
            let last = self.extent(depth, &list(range.end - 1))?.unwrap_or(0..0);
            return self.features(inner, place, first.start..last.end, at);
        }
        let may_be_short = self.axes[self.axes.len() - sizes.len()] == Axis::Longest;
        let stride = product(sizes);
        for (count, index) in range.enumerate() {
            match self.extent(depth, &list(index))? {
                Some(extent) if extent.len() == size || (may_be_short && extent.len() < size) => {
                    self.out.has_gaps |= extent.len() < size;
                    self.features(inner, place, extent, at + count * stride)?;
                }
                Some(extent) => {
                    let fault = Fault::Ragged {
                        len: extent.len(),
                        expected: size,
                        reason: "all of its inner lists must be equally long",
                    };
                    return Err(fault.at(place.row));
                }
                None => self.out.has_gaps = true,
            }
        }
        Ok(())
    }

    /// Adds the values in `range` to the current line, starting at its value `at`. A null that is
    /// allowed leaves a gap.
    #[inline(always)]
    fn values(&mut self, place: &Location, range: Range<usize>, at: usize) -> Result<()> {
        let leaf = self.column.leaf(place.chunk);
        if !leaf.has_nulls() {
            self.stored(place, range, at);
            return Ok(());
        }
        let valid = leaf.valid(range.clone());
        if valid.iter().map(Range::len).sum::<usize>() < range.len() {
            self.allow_null(place)?;
            self.out.has_gaps = true;
        }
        for part in valid {
            self.stored(place, part.clone(), at + part.start - range.start);
        }
        Ok(())
    }

    #[inline(always)]
    fn stored(&mut self, place: &Location, range: Range<usize>, at: usize) {
        let values = &self.column.leaf(place.chunk).values;
        // Features that are stored as lists arrive token by token, but mostly lie end to end, so
        // the last span is extended where possible.
        if at > 0
            && let Some(last) = self.out.spans.last_mut()
            && let Origin::Stored(earlier, start) = last.origin
            && std::ptr::eq(earlier, values)
            && (last.line, last.row) == (self.out.lines.len(), place.row)
            && (last.at + last.len, start + last.len) == (at, range.start)
        {
            last.len += range.len();
            return;
        }
        let span = self.span(Origin::Stored(values, range.start), at, range.len(), place);
        self.out.spans.push(span);
    }

    #[inline(always)]
    fn span(&self, origin: Origin<'a>, at: usize, len: usize, place: &Location) -> Span<'a> {
        Span {
            origin,
            at,
            len,
            line: self.out.lines.len(),
            row: place.row,
        }
    }

    #[inline(always)]
    fn end_line(&mut self, slot: usize, len: usize, row: usize) {
        self.out.lines.push(Line { slot, len, row });
    }

    /// Returns the range that a list covers in the level below, or `None` for a null that is
    /// allowed.
    #[inline(always)]
    fn extent(&self, depth: usize, place: &Location) -> Result<Option<Range<usize>>> {
        match self.column.level(depth)[place.chunk].extent(place.index) {
            Ok(None) => self.allow_null(place).map(|()| None),
            extent => extent.map_err(|fault| fault.at(place.row)),
        }
    }

    fn allow_null(&self, place: &Location) -> Result<(), Error> {
        match self.reader.nulls {
            Nulls::Pad => Ok(()),
            Nulls::Raise => Err(Fault::Null.at(place.row)),
            Nulls::RaiseInPack => Err(Fault::NullInPack.at(place.row)),
        }
    }
}
