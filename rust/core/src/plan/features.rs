//! Measures the axes of features whose size depends on the rows of the batch.

use crate::recipe::Axis;
use crate::view::{Location, Selection};
use crate::{Column, Fault, Result};

/// Returns the size of each of `axes` among the selected rows. The axes describe the innermost
/// levels of `column`.
pub(super) fn sizes(
    column: &Column,
    axes: &[Axis],
    selection: &Selection,
    max_bytes: usize,
) -> Result<Vec<usize>> {
    let fixed = |axis: &Axis| match axis {
        Axis::Fixed(size) => Some(*size),
        Axis::Longest | Axis::Equal => None,
    };
    let mut survey = Survey {
        column,
        axes,
        sizes: axes.iter().map(fixed).collect(),
        max_bytes,
        lists: 0,
    };
    if let Some(innermost) = survey.sizes.iter().rposition(Option::is_none) {
        let last = column.depth() - axes.len() + innermost;
        let mut visit = |place: &Location| {
            let row = place.index..place.index + 1;
            (survey.visit(place.chunk, row, 0, last)).map_err(|fault| fault.at(place.row))
        };
        match selection {
            Selection::Rows(rows) => rows.iter().try_for_each(visit)?,
            Selection::Packs { pieces, .. } => pieces.iter().try_for_each(|it| visit(&it.0))?,
        }
    }
    Ok(survey.sizes.into_iter().map(|it| it.unwrap_or(0)).collect())
}

struct Survey<'a> {
    column: &'a Column,
    axes: &'a [Axis],
    sizes: Vec<Option<usize>>,
    max_bytes: usize,
    /// The number of lists visited so far, which is limited to `max_bytes`. Arrow's list views can
    /// overlap, so a small column can describe more lists than could ever be visited.
    lists: usize,
}

impl Survey<'_> {
    /// Visits `lists` at `depth`, and all that they hold down to the depth `last`.
    fn visit(
        &mut self,
        chunk: usize,
        lists: std::ops::Range<usize>,
        depth: usize,
        last: usize,
    ) -> Result<(), Fault> {
        self.lists = self.lists.saturating_add(lists.len());
        if self.lists > self.max_bytes {
            return Err(Fault::TooLarge(self.max_bytes));
        }
        let level = &self.column.level(depth)[chunk];
        let axis = (depth + self.axes.len()).checked_sub(self.column.depth());
        for index in lists {
            let Some(extent) = level.extent(index)? else {
                continue;
            };
            if let Some(axis) = axis {
                let size = self.sizes[axis].get_or_insert(extent.len());
                if self.axes[axis] == Axis::Longest {
                    *size = extent.len().max(*size);
                }
            }
            if depth < last {
                self.visit(chunk, extent, depth + 1, last)?;
            }
        }
        Ok(())
    }
}
