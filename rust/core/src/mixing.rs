//! Interleaves sources so that every prefix holds each in its share.
//!
//! The sources are the leaves of a Huffman tree over their weights, and each inner node merges its
//! two sides. It takes the row whose middle is due first, which keeps both within half a row of
//! their shares of the node. A source bears a node's error in proportion to its part of that side.
//! Up a Huffman tree these parts shrink at least as the reciprocals of Fibonacci's numbers, whose
//! sum is 3.36. So no source is ever further from its share than 1.68 of the longest rows.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hint::select_unpredictable;

use crate::pool::with_capacity;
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

/// A source, or a merge of several, with the row that it would give next.
#[derive(Debug, Clone, Copy)]
struct Node {
    weight: f64,
    /// Sizes are whole numbers, which floats add exactly up to 2^53.
    taken: f64,
    size: f64,
    source: usize,
    parent: usize,
    sibling: usize,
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
    let is_spent = |source: &Ingredient| source.weight > 0.0 && source.sizes.is_empty();
    let Some((mut nodes, root)) = tree(sources).filter(|_| !sources.iter().any(is_spent)) else {
        return Ok((Vec::new(), rows));
    };
    let mut turns = with_capacity(sources.iter().map(|it| it.sizes.len()).sum())?;
    while nodes[root].taken < limit as f64 {
        let Node { source, size, .. } = nodes[root];
        turns.push(source as u16);
        rows[source] += 1;
        let Some(&next) = sources[source].sizes.get(rows[source]) else {
            break;
        };
        let (mut at, mut node) = (source, nodes[source]);
        (node.taken, node.size) = (node.taken + size, f64::from(next));
        while at != root {
            nodes[at] = node;
            let (sibling, is_left) = (&nodes[node.sibling], at < node.sibling);
            at = node.parent;
            node = merged(nodes[at], &node, sibling, is_left);
        }
        nodes[root] = node;
    }
    Ok((turns, rows))
}

/// The nodes, with the sources first, and the number of the root. None if no source has a weight.
fn tree(sources: &[Ingredient]) -> Option<(Vec<Node>, usize)> {
    let leaf = |(source, it): (usize, &Ingredient)| Node {
        weight: it.weight,
        taken: it.taken as f64,
        size: it.sizes.first().map_or(0.0, |&size| f64::from(size)),
        source,
        parent: 0,
        sibling: 0,
    };
    let mut nodes: Vec<_> = sources.iter().enumerate().map(leaf).collect();
    // The bits of positive floats are in the order of their values.
    let entry = |weight: f64, at: usize| Reverse((weight.to_bits(), at));
    let weighted = nodes.iter().filter(|node| node.weight > 0.0);
    let mut lightest: BinaryHeap<_> = weighted.map(|it| entry(it.weight, it.source)).collect();
    loop {
        let Reverse((_, one)) = lightest.pop()?;
        let Some(Reverse((_, other))) = lightest.pop() else {
            return Some((nodes, one));
        };
        let (parent, weight) = (nodes.len(), nodes[one].weight + nodes[other].weight);
        (nodes[one].parent, nodes[one].sibling) = (parent, other);
        (nodes[other].parent, nodes[other].sibling) = (parent, one);
        let node = Node {
            weight,
            ..nodes[one]
        };
        nodes.push(merged(node, &nodes[one], &nodes[other], one < other));
        lightest.push(entry(weight, parent));
    }
}

/// `parent` with the sum of its sides, and the row that is due first. Ties go to the left one.
#[inline(always)]
fn merged(parent: Node, one: &Node, other: &Node, is_left: bool) -> Node {
    let own = (2.0 * one.taken + one.size) * other.weight;
    let rival = (2.0 * other.taken + other.size) * one.weight;
    let is_due = (own < rival) | (is_left & (own == rival));
    let due = select_unpredictable(is_due, one, other);
    Node {
        taken: one.taken + other.taken,
        size: due.size,
        source: due.source,
        ..parent
    }
}

/// For each of `turns` the next of that source's `rows`, counted from its `firsts`.
pub fn take_in_turn(turns: &[u16], rows: &[&[u32]], firsts: &[i64]) -> Result<Vec<i64>> {
    let (mut order, mut counts) = (with_capacity(turns.len())?, vec![0; rows.len()]);
    for source in turns.iter().map(|&turn| usize::from(turn)) {
        let (index, len) = (counts[source], rows[source].len());
        let row = rows[source].get(index).ok_or(Fault::Index {
            index: index as i64,
            len,
        })?;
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
