//! Interleaves sources so that every prefix of the result holds each source in proportion to its
//! weight.
//!
//! A row is due at the amount that its source has given up to the row's middle, divided by the
//! source's weight. The row that is due first comes next. Applied to all sources at once, this rule
//! would let the errors of many light sources add up in a heavy one, so it is applied in two steps:
//! within bands of sources, and then among the bands.
//!
//! Sources whose weights lie within a factor of two form a band. In a band of `k` sources, one that
//! has the fraction `p` of the weight stays within `(1 + p * (k - 2)) / 2` rows of its share of the
//! band.
//!
//! The bands are the leaves of a Huffman tree over their weights, and each inner node keeps its two
//! sides within half a row of their shares. A band bears a node's error in proportion to its
//! fraction of that side's weight. Going up a Huffman tree, these fractions shrink at least as fast
//! as the reciprocals of the Fibonacci numbers, whose sum is 3.36. So no band is further from its
//! share than 1.68 times the longest row, and since `p <= 2 / (k + 1)`, no source is either.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::hint::select_unpredictable;

use crate::interrupt::Pulse;
use crate::pool::with_capacity;
use crate::prefetch::{ROWS_AHEAD, prefetch};
use crate::random::Random;
use crate::{Fault, Result};

/// One source of a mix.
#[derive(Debug, Clone, Copy)]
pub struct Ingredient<'a> {
    /// The sizes of the source's next rows, in order.
    pub sizes: &'a [u32],
    /// The weight, which must be finite and not negative. A source of weight 0 gives no rows.
    pub weight: f64,
    /// The total size of the rows that the source has already given. It is the only state that a
    /// mix needs to continue.
    pub taken: u64,
}

/// Returns the source of each row of the mix, and the number of rows that each source gives. The
/// mix ends when the total size taken reaches `limit`, or when a source has given its last row.
///
/// # Panics
///
/// If there are more than 65,536 sources.
pub fn interleave(sources: &[Ingredient], limit: u64) -> Result<(Vec<u16>, Vec<usize>)> {
    assert!(sources.len() <= 1 << u16::BITS, "too many sources");
    let mut rows = vec![0; sources.len()];
    let weighted = || (sources.iter().zip(0..)).filter(|(it, _)| it.weight > 0.0);
    if weighted().next().is_none() || weighted().any(|(it, _)| it.sizes.is_empty()) {
        return Ok((Vec::new(), rows));
    }
    let scale = 2f64.powi(63) / sources.iter().map(|it| it.weight).sum::<f64>();
    let mut by_magnitude = BTreeMap::<u32, Vec<Side>>::new();
    for (it, source) in weighted() {
        let (weight, size) = ((it.weight * scale).ceil() as u64, it.sizes[0]);
        by_magnitude.entry(weight.ilog2()).or_default().push(Side {
            weight,
            taken: it.taken,
            next: Row { size, source },
        });
    }
    let mut places = vec![(0, 0); sources.len()];
    for (band, members) in by_magnitude.values().enumerate() {
        for (member, side) in members.iter().enumerate() {
            places[side.next.source as usize] = (band, member);
        }
    }
    let mut bands: Vec<_> = by_magnitude.into_values().map(Band::new).collect();
    let mut tree = Tree::new(bands.iter().map(Band::as_side).collect());

    let mut turns = with_capacity(sources.iter().map(|it| it.sizes.len()).sum())?;
    let mut pulse = Pulse::default();
    while tree.root.taken < limit {
        pulse.step()?;
        let given = tree.root.next;
        let source = given.source as usize;
        turns.push(source as u16);
        rows[source] += 1;
        prefetch(sources[source].sizes.get(rows[source] + ROWS_AHEAD));
        let Some(&size) = sources[source].sizes.get(rows[source]) else {
            break;
        };
        let (band, member) = places[source];
        tree.advance(band, bands[band].advance(member, Row { size, ..given }));
    }
    Ok((turns, rows))
}

#[derive(Debug, Clone, Copy, Default)]
struct Row {
    size: u32,
    source: u32,
}

/// One source or a set of sources, with the row that it would give next.
#[derive(Debug, Clone, Copy, Default)]
struct Side {
    weight: u64,
    taken: u64,
    next: Row,
}

impl Side {
    #[inline(always)]
    fn advance(&mut self, next: Row) {
        (self.taken, self.next) = (self.taken + u64::from(self.next.size), next);
    }

    /// Returns the total size given up to the middle of the next row, doubled to keep it whole.
    #[inline(always)]
    fn middle(&self) -> u64 {
        2 * self.taken + u64::from(self.next.size)
    }

    /// Returns the next row of whichever side is due first. A tie goes to the left side, and
    /// `is_left` says whether that is `self`.
    #[inline(always)]
    fn due_first(&self, other: &Self, is_left: bool) -> Row {
        let own = u128::from(self.middle()) * u128::from(other.weight);
        let rival = u128::from(other.middle()) * u128::from(self.weight);
        select_unpredictable(own < rival + u128::from(is_left), self.next, other.next)
    }
}

/// A tournament tree over sources of similar weight. Entry `n` is the winner of the entries `2 * n`
/// and `2 * n + 1`.
struct Band {
    members: Vec<Side>,
    entries: Vec<Entry>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Entry {
    /// When the row is due, as the bits of a positive float. The bits sort as the floats do.
    due: u64,
    row: Row,
}

impl Entry {
    #[inline(always)]
    fn of(side: &Side) -> Self {
        let due = (side.middle() as f64 * (1.0 / side.weight as f64)).to_bits();
        let row = side.next;
        Self { due, row }
    }

    #[inline(always)]
    fn winner(self, other: Self, is_left: bool) -> Self {
        select_unpredictable(self.due < other.due + u64::from(is_left), self, other)
    }
}

impl Band {
    fn new(members: Vec<Side>) -> Self {
        let mut entries = vec![Entry::default(); members.len()];
        entries.extend(members.iter().map(Entry::of));
        for at in (1..members.len()).rev() {
            entries[at] = entries[2 * at].winner(entries[2 * at + 1], true);
        }
        Self { members, entries }
    }

    fn as_side(&self) -> Side {
        Side {
            weight: self.members.iter().map(|it| it.weight).sum(),
            taken: self.members.iter().map(|it| it.taken).sum(),
            next: self.entries[1].row,
        }
    }

    /// Moves a member on to `next`, and returns the band's next row.
    #[inline(always)]
    fn advance(&mut self, member: usize, next: Row) -> Row {
        self.members[member].advance(next);
        let (mut at, mut best) = (
            self.members.len() + member,
            Entry::of(&self.members[member]),
        );
        while at > 1 {
            self.entries[at] = best;
            best = best.winner(self.entries[at ^ 1], at.is_multiple_of(2));
            at /= 2;
        }
        best.row
    }
}

/// The Huffman tree over the bands. Merge `n`, an inner node, joins the sides `2 * n` and
/// `2 * n + 1`.
struct Tree {
    root: Side,
    sides: Vec<Side>,
    /// The index in `sides` of each leaf. `merges` holds the same for each merge. The root's index
    /// is past the end of `sides`.
    leaves: Vec<usize>,
    merges: Vec<usize>,
}

impl Tree {
    /// Builds the tree over the leaves in `made`, which must not be empty.
    fn new(mut made: Vec<Side>) -> Self {
        let (leaves, mut sides) = (made.len(), Vec::new());
        let mut places = vec![0; 2 * leaves - 1];
        let weights = made.iter().map(|side| side.weight);
        let mut lightest: BinaryHeap<_> = weights.zip(0..).map(Reverse).collect();
        while let Some(Reverse((_, number))) = lightest.pop() {
            let place = sides.len();
            places[number] = place;
            sides.push(made[number]);
            if let [left, right] = &sides[place - place % 2..] {
                let weight = left.weight + right.weight;
                lightest.push(Reverse((weight, made.len())));
                made.push(Side {
                    weight,
                    taken: left.taken + right.taken,
                    next: left.due_first(right, true),
                });
            }
        }
        Self {
            root: sides.remove(sides.len() - 1),
            sides,
            merges: places.split_off(leaves),
            leaves: places,
        }
    }

    /// Advances `leaf`, which gave the root's row, to its row `next`, and updates the nodes above.
    #[inline(always)]
    fn advance(&mut self, leaf: usize, mut next: Row) {
        let mut at = self.leaves[leaf];
        while at < self.sides.len() {
            self.sides[at].advance(next);
            next = self.sides[at].due_first(&self.sides[at ^ 1], at.is_multiple_of(2));
            at = self.merges[at / 2];
        }
        self.root.advance(next);
    }
}

/// Returns the rows of a source in one pass for each seed, each pass in the order of
/// [`permutation`](crate::permutation). One extra row, the source's first, follows the last pass.
pub fn shuffled_passes(len: u32, seeds: impl ExactSizeIterator<Item = u64>) -> Result<Vec<u32>> {
    let count = seeds.len().saturating_mul(len as usize);
    let (mut rows, mut pulse) = (with_capacity(count.saturating_add(1))?, Pulse::default());
    for seed in seeds {
        let start = rows.len();
        rows.extend(0..len);
        Random::new(seed).shuffle(&mut rows[start..], &mut pulse)?;
        pulse.step()?;
    }
    rows.push(0);
    Ok(rows)
}

/// Returns the rows of a mix. Each turn names a source, and takes that source's next entry in
/// `rows` plus its offset in `firsts`.
///
/// For example, the turns `[1, 0, 1]` with the rows `[[4], [2, 0]]` and the offsets `[0, 10]` give
/// `[12, 4, 10]`.
pub fn take_in_turn(turns: &[u16], rows: &[&[u32]], firsts: &[i64]) -> Result<Vec<i64>> {
    let (mut order, mut counts) = (with_capacity(turns.len())?, vec![0; rows.len()]);
    let mut pulse = Pulse::default();
    for source in turns.iter().map(|&turn| usize::from(turn)) {
        pulse.step()?;
        let (index, len) = (counts[source], rows[source].len());
        prefetch(rows[source].get(index + ROWS_AHEAD));
        let Some(row) = rows[source].get(index) else {
            let index = index as i64;
            return Err(Fault::Index { index, len }.into());
        };
        order.push(firsts[source] + i64::from(*row));
        counts[source] += 1;
    }
    Ok(order)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ingredients<'a>(sizes: &'a [Vec<u32>], weights: &[f64]) -> Vec<Ingredient<'a>> {
        let ingredient = |(sizes, &weight): (&'a Vec<u32>, _)| Ingredient {
            sizes,
            weight,
            taken: 0,
        };
        sizes.iter().zip(weights).map(ingredient).collect()
    }

    #[test]
    fn every_prefix_is_near_the_shares() {
        let mut random = Random::new(0);
        for case in 0..300 {
            let count = 1 + random.below(40);
            let weights: Vec<_> = (0..count).map(|_| random.unit().powi(case % 9)).collect();
            let mut size = |_| [0, 1, 7, 100, 100][random.below(5)];
            let sizes: Vec<Vec<u32>> = (0..count)
                .map(|_| (0..500).map(&mut size).collect())
                .collect();
            let sum: f64 = weights.iter().sum();
            let (mut rows, mut taken, mut total) = (vec![0; count], vec![0.0; count], 0.0);
            for turn in interleave(&ingredients(&sizes, &weights), u64::MAX)
                .unwrap()
                .0
            {
                let source = usize::from(turn);
                let size = f64::from(sizes[source][rows[source]]);
                (rows[source], total) = (rows[source] + 1, total + size);
                taken[source] += size;
                for (taken, weight) in taken.iter().zip(&weights) {
                    assert!((taken - total * weight / sum).abs() <= 168.0);
                }
            }
            assert!(rows.contains(&500));
        }
    }

    #[test]
    fn goes_on_from_what_was_taken() {
        let sizes = [vec![3; 40], vec![2; 40], vec![5; 40], vec![]];
        let mut sources = ingredients(&sizes, &[1.0, 1.0, 2.0, 0.0]);
        let turns = |sources: &[Ingredient], limit| interleave(sources, limit).unwrap().0;
        let (whole, first) = (turns(&sources, 100), turns(&sources, 31));
        for &turn in &first {
            let source = &mut sources[usize::from(turn)];
            source.taken += u64::from(source.sizes[0]);
            source.sizes = &source.sizes[1..];
        }
        assert_eq!([first, turns(&sources, 100)].concat(), whole);
    }

    #[test]
    fn each_pass_is_the_permutation_of_its_seed() {
        let passes = [7, 8].map(|seed| crate::permutation(100, seed).unwrap());
        let rows = shuffled_passes(100, [7, 8].into_iter()).unwrap();
        let expected = passes.concat().into_iter().chain([0]);
        assert!(rows.into_iter().map(i64::from).eq(expected));
    }

    #[test]
    fn takes_rows_in_turn() {
        let taken = take_in_turn(&[1, 0, 1], &[&[4], &[2, 0]], &[0, 10]);
        assert_eq!(taken, Ok(vec![12, 4, 10]));
        assert!(take_in_turn(&[0, 0], &[&[4]], &[0]).is_err());
    }
}
