//! Cuts a sequence of rows into batches.

use crate::recipe::Padding;
use crate::{Fault, Result};

#[derive(Debug, Clone, Copy)]
pub struct Budget {
    pub rows: Option<usize>,
    pub tokens: Option<usize>,
    /// How the batches will be padded, which decides what they count against `tokens`.
    pub padding: Padding,
}

/// Makes each batch as long as `budget` allows, and returns their bounds within `order`.
pub fn cut_batches(lengths: &[i64], order: &[i64], budget: Budget) -> Result<Vec<i64>> {
    let limit = budget.tokens.unwrap_or(usize::MAX);
    let most_rows = budget.rows.unwrap_or(usize::MAX);
    let padding = budget.padding;
    let cost = |rows: usize, width: usize| {
        let lines = if padding.joined { 1 } else { rows };
        padding.rounded(width).saturating_mul(lines)
    };
    let mut bounds = vec![0];
    let (mut rows, mut width) = (0, 0usize);
    for (position, &index) in order.iter().enumerate() {
        let row = index as usize;
        let out_of_range = Fault::Index {
            index,
            len: lengths.len(),
        };
        let len = *lengths.get(row).ok_or(out_of_range)? as usize;
        let alone = padding.line_width(len);
        if cost(1, alone) > limit {
            let len = cost(1, alone);
            return Err(Fault::OverBudget { len, limit }.at(row));
        }
        rows += 1;
        width = padding.widened(width, len);
        if rows > most_rows || cost(rows, width) > limit {
            bounds.push(position as i64);
            (rows, width) = (1, alone);
        }
    }
    bounds.extend((rows > 0).then_some(order.len() as i64));
    Ok(bounds)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(lengths: &[i64], tokens: usize, multiple: usize, joined: bool) -> Result<Vec<i64>> {
        let order: Vec<_> = (0..lengths.len() as i64).collect();
        let budget = Budget {
            rows: Some(5),
            tokens: Some(tokens),
            padding: Padding {
                multiple: Some(multiple),
                joined,
                ..Padding::default()
            },
        };
        cut_batches(lengths, &order, budget)
    }

    #[test]
    fn counts_the_width_that_a_batch_will_have() {
        assert_eq!(cut(&[2, 2, 2, 2, 8], 8, 1, false), Ok(vec![0, 4, 5]));
        assert_eq!(cut(&[2, 2, 2, 2, 8], 8, 4, false), Ok(vec![0, 2, 4, 5]));
        assert_eq!(cut(&[1, 6, 1, 1], 8, 1, true), Ok(vec![0, 3, 4]));
        assert_eq!(cut(&[0; 7], 8, 1, false), Ok(vec![0, 5, 7]));
        assert_eq!(cut(&[], 8, 1, false), Ok(vec![0]));
    }

    #[test]
    fn names_a_row_that_is_too_long_alone() {
        assert_eq!(cut(&[2, 9], 8, 1, false).unwrap_err().row(), Some(1));
    }
}
