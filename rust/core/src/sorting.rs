//! Orders an epoch's rows by size, in linear time and at four bytes a row.

use crate::interrupt::Pulse;
use crate::pool::with_capacity;
use crate::prefetch::{ROWS_AHEAD, prefetch};
use crate::random::Random;
use crate::{Fault, Result};

/// Sizes of at least this number are rare, so they share one bucket, which gets a comparison sort.
const BUCKETS: usize = 1 << 20;

/// Returns the first `count` rows of `permutation(sizes.len(), seed)`, sorted by size. Rows of
/// equal size keep their shuffled order.
pub fn shuffled_by_size(sizes: &[i64], count: usize, seed: u64) -> Result<Vec<u32>> {
    let rows = u32::try_from(sizes.len()).map_err(|_| Fault::TooManyRows)?;
    let mut shuffled = with_capacity(sizes.len())?;
    shuffled.extend(0..rows);
    let mut pulse = Pulse::default();
    Random::new(seed).shuffle(&mut shuffled, &mut pulse)?;
    let (kept, dropped) = shuffled.split_at(count.min(sizes.len()));

    let bucket = |size: i64| (size as usize).min(BUCKETS);
    let last = sizes.iter().map(|&size| bucket(size)).max().unwrap_or(0);
    let mut next = vec![0u32; last + 1];
    sizes.iter().for_each(|&size| next[bucket(size)] += 1);
    dropped
        .iter()
        .for_each(|&row| next[bucket(sizes[row as usize])] -= 1);
    let mut start = 0;
    for slot in &mut next {
        start += std::mem::replace(slot, start);
    }
    let rare = next
        .get(BUCKETS)
        .map_or(kept.len(), |&start| start as usize);

    let mut sorted = with_capacity(kept.len())?;
    sorted.resize(kept.len(), 0);
    for (position, &row) in kept.iter().enumerate() {
        let ahead = kept.get(position + ROWS_AHEAD);
        prefetch(ahead.and_then(|&row| sizes.get(row as usize)));
        let slot = &mut next[bucket(sizes[row as usize])];
        sorted[*slot as usize] = row;
        *slot += 1;
        pulse.step()?;
    }
    sorted[rare..].sort_by_key(|&row| sizes[row as usize]);
    Ok(sorted)
}

/// Returns the `chosen` runs of `order`, end to end. Run `i` is `order[bounds[i]..bounds[i + 1]]`.
pub fn gather_runs<I: Copy>(order: &[I], bounds: &[i64], chosen: &[i64]) -> Result<Vec<I>> {
    let run = |index: i64| {
        let bounds = bounds.get(index as usize..)?.first_chunk::<2>()?;
        order.get(bounds[0] as usize..bounds[1] as usize)
    };
    let (mut gathered, mut pulse) = (with_capacity(order.len())?, Pulse::default());
    for (position, &index) in chosen.iter().enumerate() {
        // Reading a run misses the cache twice, for its bounds and then for its rows, so both are
        // prefetched.
        let ahead = |runs: usize| chosen.get(position + runs).copied();
        prefetch(ahead(ROWS_AHEAD).and_then(|index| bounds.get(index as usize)));
        prefetch(ahead(ROWS_AHEAD / 2).and_then(|index| run(index)?.first()));
        let len = bounds.len().saturating_sub(1);
        let rows = run(index).ok_or(Fault::Index { index, len })?;
        gathered.extend_from_slice(rows);
        pulse.steps(rows.len())?;
    }
    Ok(gathered)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_a_stable_sort_of_the_permutation() {
        let sizes: Vec<_> = (0..500)
            .map(|row| (row * row % 7 * (row % 5)) << (row % 3 * 11))
            .collect();
        for count in [0, 1, 333, 500] {
            let mut expected = crate::permutation(sizes.len(), 3).unwrap();
            expected.truncate(count);
            expected.sort_by_key(|&row| sizes[row as usize]);
            let sorted = shuffled_by_size(&sizes, count, 3).unwrap();
            assert!(sorted.into_iter().map(i64::from).eq(expected));
        }
    }

    #[test]
    fn gathers_runs_and_refuses_others() {
        assert_eq!(
            gather_runs(&[5, 6, 7], &[0, 1, 3], &[1, 0]),
            Ok(vec![6, 7, 5])
        );
        assert!(gather_runs(&[5, 6, 7], &[0, 1, 3], &[2]).is_err());
    }
}
