//! Cuts a sequence of rows into batches.

use crate::interrupt::Pulse;
use crate::prefetch::{ROWS_AHEAD, prefetch};
use crate::recipe::Padding;
use crate::{Fault, Result};

/// The most rows and the most tokens, padding included, that a batch may hold.
#[derive(Debug, Clone, Copy)]
pub struct Budget {
    pub rows: Option<usize>,
    pub tokens: Option<usize>,
}

/// What the rows of one column count against a budget. Each slice has a number for every row.
#[derive(Debug)]
pub struct Cost<'a> {
    /// The length of each row's longest line.
    pub widths: &'a [i64],
    pub padding: Padding,
    /// The size of each row along the column's other axes, each of which is padded to the longest
    /// in the batch.
    pub axes: Vec<&'a [i64]>,
}

/// The shape of one column in a batch that is being filled.
struct Shape<'a> {
    cost: &'a Cost<'a>,
    width: usize,
    axes: Vec<usize>,
}

impl Shape<'_> {
    #[inline]
    fn clear(&mut self) {
        self.width = 0;
        self.axes.iter_mut().for_each(|axis| *axis = 0);
    }

    /// Adds `row` to the batch, which then has `rows` rows, and returns the column's padded size.
    #[inline]
    fn add(&mut self, row: usize, rows: usize) -> usize {
        let Cost {
            widths,
            padding,
            axes,
        } = self.cost;
        self.width = padding.widened(self.width, widths[row] as usize);
        let lines = if padding.joined { 1 } else { rows };
        let mut size = padding.rounded(self.width).saturating_mul(lines);
        for (longest, axis) in self.axes.iter_mut().zip(axes) {
            *longest = (axis[row] as usize).max(*longest);
            size = size.saturating_mul(*longest);
        }
        size
    }
}

/// Makes each batch as long as `budget` allows, and returns the batches' bounds within `order`.
///
/// A row whose longest lines alone exceed the budget is an error. A row that exceeds it only
/// because of its other axes gets a batch to itself.
pub fn cut_batches<I>(costs: &[Cost], order: &[I], budget: Budget) -> Result<Vec<i64>>
where
    I: Copy + Into<i64>,
{
    let limit = budget.tokens.unwrap_or(usize::MAX);
    let most_rows = budget.rows.unwrap_or(usize::MAX);
    let slices = costs
        .iter()
        .flat_map(|cost| cost.axes.iter().chain([&cost.widths]));
    let len = slices.map(|slice| slice.len()).min().unwrap_or(0);
    let shapes = costs.iter().map(|cost| Shape {
        cost,
        width: 0,
        axes: vec![0; cost.axes.len()],
    });
    let mut shapes: Vec<_> = shapes.collect();
    let add = |shapes: &mut [Shape], row, rows| {
        let sizes = shapes.iter_mut().map(|shape| shape.add(row, rows));
        sizes.fold(0, usize::saturating_add)
    };

    let (mut bounds, mut rows, mut pulse) = (vec![0], 0, Pulse::default());
    for (position, &index) in order.iter().enumerate() {
        pulse.step()?;
        let index = index.into();
        let row = Some(index as usize).filter(|&row| row < len);
        let row = row.ok_or(Fault::Index { index, len })?;
        if let (Some(&ahead), Some(cost)) = (order.get(position + ROWS_AHEAD), costs.first()) {
            prefetch(cost.widths.get(ahead.into() as usize));
        }
        rows += 1;
        let mut size = add(&mut shapes, row, rows);
        if rows > 1 && (rows > most_rows || size > limit) {
            bounds.push(position as i64);
            shapes.iter_mut().for_each(Shape::clear);
            (rows, size) = (1, add(&mut shapes, row, 1));
        }
        if size > limit {
            check_lines(costs, row, limit)?;
        }
    }
    bounds.extend((rows > 0).then_some(order.len() as i64));
    Ok(bounds)
}

/// Returns an error if the longest lines of `row`, one from each column, add up to more than
/// `limit`.
#[cold]
fn check_lines(costs: &[Cost], row: usize, limit: usize) -> Result<()> {
    let width = |cost: &Cost| cost.padding.width([cost.widths[row] as usize].into_iter());
    match costs.iter().map(width).fold(0, usize::saturating_add) {
        len if len > limit => Err(Fault::OverBudget { len, limit }.at(row)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cost<'a>(widths: &'a [i64], multiple: usize, joined: bool) -> Cost<'a> {
        let padding = Padding {
            multiple: Some(multiple),
            joined,
            ..Padding::default()
        };
        let axes = Vec::new();
        Cost {
            widths,
            padding,
            axes,
        }
    }

    fn cut(costs: &[Cost]) -> Result<Vec<i64>> {
        let order: Vec<_> = (0..costs[0].widths.len() as i64).collect();
        let (rows, tokens) = (Some(5), Some(8));
        cut_batches(costs, &order, Budget { rows, tokens })
    }

    #[test]
    fn counts_the_width_that_a_batch_will_have() {
        assert_eq!(cut(&[cost(&[2, 2, 2, 2, 8], 1, false)]), Ok(vec![0, 4, 5]));
        assert_eq!(
            cut(&[cost(&[2, 2, 2, 2, 8], 4, false)]),
            Ok(vec![0, 2, 4, 5])
        );
        assert_eq!(cut(&[cost(&[1, 6, 1, 1], 1, true)]), Ok(vec![0, 3, 4]));
        assert_eq!(cut(&[cost(&[0; 7], 1, false)]), Ok(vec![0, 5, 7]));
        assert_eq!(cut(&[cost(&[], 1, false)]), Ok(vec![0]));
    }

    #[test]
    fn counts_every_axis_and_every_column() {
        let mut nested = cost(&[1, 2, 1, 8, 1], 1, false);
        nested.axes.push(&[2, 1, 1, 3, 1]);
        assert_eq!(cut(&[nested]), Ok(vec![0, 2, 3, 4, 5]));
        let pair = [cost(&[1, 3, 1], 1, false), cost(&[3, 1, 1], 1, false)];
        assert_eq!(cut(&pair), Ok(vec![0, 1, 3]));
    }

    #[test]
    fn names_a_row_that_is_too_long_alone() {
        assert_eq!(cut(&[cost(&[2, 9], 1, false)]).unwrap_err().row(), Some(1));
    }
}
