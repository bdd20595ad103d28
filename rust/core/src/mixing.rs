//! Interleaves sources so that every prefix holds each in its share.
//!
//! The row whose middle is due first comes next. Among all sources at once, that would let the
//! errors of many light ones add up in a heavy one, so it is decided in two steps.
//!
//! Sources whose weights lie within a factor of two form a band. One that has the part `p` of a
//! band of `k` stays within `(1 + p * (k - 2)) / 2` rows of that part.
//!
//! The bands are the leaves of a Huffman tree over their weights, and each inner node keeps its two
//! sides within half a row of their shares. A band bears a node's error in proportion to its part
//! of that side. Up a Huffman tree these parts shrink at least as the reciprocals of Fibonacci's
//! numbers, whose sum is 3.36. So no band is further from its share than 1.68 of the longest rows,
//! and since `p <= 2 / (k + 1)`, no source is either.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::hint::select_unpredictable;

use crate::pool::with_capacity;
use crate::prefetch::{ROWS_AHEAD, prefetch};
use crate::{Fault, Result};

#[derive(Debug, Clone, Copy)]
pub struct Ingredient<'a> {
    /// Those of its next rows, in order.
    pub sizes: &'a [u32],
    /// Finite, and not negative. A source of weight 0 takes no turn.
    pub weight: f64,
    /// The sum of the sizes before those. It is all that a mix needs to go on.
    pub taken: u64,
}

/// Which source gives each row, until `limit` is reached in all or one source has given its last.
/// Also how many rows each gives.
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
    while tree.root.taken < limit {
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

/// A source or several, with the row that they would give next.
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

    /// Twice the sizes up to the middle of the next row.
    #[inline(always)]
    fn middle(&self) -> u64 {
        2 * self.taken + u64::from(self.next.size)
    }

    /// Of the next rows of two sides, the one that is due first. Ties go to the left one.
    #[inline(always)]
    fn due_first(&self, other: &Self, is_left: bool) -> Row {
        let own = u128::from(self.middle()) * u128::from(other.weight);
        let rival = u128::from(other.middle()) * u128::from(self.weight);
        select_unpredictable(own < rival + u128::from(is_left), self.next, other.next)
    }
}

/// A tournament among sources. Entry `n` is the winner of `2 * n` and `2 * n + 1`.
struct Band {
    members: Vec<Side>,
    entries: Vec<Entry>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Entry {
    /// The bits of a positive float, which are in the order of its values.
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

/// The Huffman tree. The sides of merge `n` are `2 * n` and `2 * n + 1`.
struct Tree {
    root: Side,
    sides: Vec<Side>,
    /// Where each leaf is among the sides, and each merge. The root's place is past their end.
    leaves: Vec<usize>,
    merges: Vec<usize>,
}

impl Tree {
    /// There must be a leaf.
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

    /// Moves the leaf that gave the root's row on to `next`.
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

/// For each of `turns` the next of that source's `rows`, counted from its `firsts`.
pub fn take_in_turn(turns: &[u16], rows: &[&[u32]], firsts: &[i64]) -> Result<Vec<i64>> {
    let (mut order, mut counts) = (with_capacity(turns.len())?, vec![0; rows.len()]);
    for source in turns.iter().map(|&turn| usize::from(turn)) {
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
    use crate::random::Random;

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
    fn takes_rows_in_turn() {
        let taken = take_in_turn(&[1, 0, 1], &[&[4], &[2, 0]], &[0, 10]);
        assert_eq!(taken, Ok(vec![12, 4, 10]));
        assert!(take_in_turn(&[0, 0], &[&[4]], &[0]).is_err());
    }
}
