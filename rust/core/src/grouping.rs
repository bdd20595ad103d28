//! Splits a padded batch into a few narrower ones, where that saves a model work.

/// What a call of a model costs, in tokens.
#[derive(Debug, Clone, Copy)]
pub struct CallCost {
    /// The cost of the call itself, however small the batch is.
    pub fixed: f64,
    /// The cost of attention for each pair of positions in a row.
    pub per_pair: f64,
}

impl CallCost {
    fn of(self, rows: usize, width: i64) -> f64 {
        let width = width as f64;
        self.fixed + rows as f64 * width * (1.0 + self.per_pair * width)
    }
}

/// Finds the cheapest way to cut ascending `lengths` into batches, each padded to its longest row.
///
/// Returns the bounds of the batches. For example, `[0, 3, 5]` stands for rows `0..3` and `3..5`.
pub fn group_by_length(lengths: &[i64], cost: CallCost) -> Vec<i64> {
    // A cut between equal lengths never saves anything, so the search is quadratic only in the
    // number of distinct lengths.
    let is_cut = |&at: &usize| at == 0 || at == lengths.len() || lengths[at - 1] != lengths[at];
    let cuts: Vec<_> = (0..=lengths.len()).filter(is_cut).collect();
    // For each cut, `best` holds the least cost of the rows before it, and the index of the cut at
    // which their last batch starts.
    let mut best = vec![(0.0, 0)];
    for &end in &cuts[1..] {
        let starts = best.iter().zip(&cuts).enumerate();
        let choices = starts.map(|(index, (&(before, _), &start))| {
            (before + cost.of(end - start, lengths[end - 1]), index)
        });
        let cheapest = choices.min_by(|a, b| f64::total_cmp(&a.0, &b.0));
        best.extend(cheapest);
    }
    let (mut bounds, mut index) = (vec![lengths.len() as i64], cuts.len() - 1);
    while index > 0 {
        index = best[index].1;
        bounds.push(cuts[index] as i64);
    }
    bounds.reverse();
    bounds
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    fn total(lengths: &[i64], bounds: &[i64], cost: CallCost) -> f64 {
        let group = |it: &[i64]| cost.of((it[1] - it[0]) as usize, lengths[it[1] as usize - 1]);
        bounds.windows(2).map(group).sum()
    }

    #[test]
    fn no_other_cuts_are_cheaper() {
        let mut random = Random::new(0);
        for _ in 0..200 {
            let rows = 1 + random.below(9);
            let mut lengths: Vec<_> = (0..rows).map(|_| 1 + random.below(12) as i64).collect();
            lengths.sort_unstable();
            let cost = CallCost {
                fixed: random.below(20) as f64,
                per_pair: random.below(3) as f64 / 8.0,
            };
            let every_way = (0..1 << (rows - 1)).map(|chosen: usize| {
                let is_cut = |&at: &usize| at == 0 || at == rows || chosen >> (at - 1) & 1 == 1;
                let bounds: Vec<_> = (0..=rows).filter(is_cut).map(|at| at as i64).collect();
                total(&lengths, &bounds, cost)
            });
            let bounds = group_by_length(&lengths, cost);
            assert_eq!((bounds[0], bounds[bounds.len() - 1]), (0, rows as i64));
            assert_eq!(
                Some(total(&lengths, &bounds, cost)),
                every_way.min_by(f64::total_cmp)
            );
        }
    }

    #[test]
    fn no_rows_make_no_batch() {
        let (fixed, per_pair) = (1.0, 0.0);
        assert_eq!(group_by_length(&[], CallCost { fixed, per_pair }), [0]);
    }
}
