//! Finds the tokens that rows have in common from their start, which a causal model need compute
//! only once.

use std::iter::zip;
use std::num::NonZeroUsize;

/// The distinct prefixes of some rows. Each node is the last token of one prefix.
#[derive(Debug, PartialEq, Eq)]
pub struct PrefixTree {
    /// The node of each token, with the rows end to end.
    pub nodes: Vec<i64>,
    /// For each row, how many of its first tokens belong to nodes that another row owns. The nodes
    /// of its other tokens are its own, and are numbered in the order of the rows.
    pub borrowed: Vec<i64>,
}

/// Returns the tree of rows with `lengths` tokens, or `None` if `keys` does not hold just those.
///
/// `keys` has `stride` numbers for each token, such as its id and its position. Two tokens are alike
/// if all of those are. For example, the rows `a b c` and `a b d` have the nodes `0 1 2` and `0 1 3`.
pub fn prefix_tree(keys: &[i64], stride: NonZeroUsize, lengths: &[i64]) -> Option<PrefixTree> {
    let stride = stride.get();
    let (mut rest, mut rows, mut starts) = (keys, Vec::new(), Vec::new());
    for &length in lengths {
        starts.push((keys.len() - rest.len()) / stride);
        let (row, after) =
            rest.split_at_checked(usize::try_from(length).ok()?.checked_mul(stride)?)?;
        rows.push(row);
        rest = after;
    }
    if !rest.is_empty() {
        return None;
    }

    // In sorted order, no earlier row shares more with a row than the one just before it does.
    let mut order: Vec<_> = (0..rows.len()).collect();
    order.sort_by_key(|&row| rows[row]);
    let neighbours = || zip(&order, order.iter().skip(1));
    let mut borrowed = vec![0; rows.len()];
    for (&before, &row) in neighbours() {
        let alike = zip(rows[before], rows[row]).take_while(|(a, b)| a == b);
        borrowed[row] = alike.count() / stride;
    }

    let (mut nodes, mut next) = (vec![0; keys.len() / stride], 0..);
    for (row, &start) in starts.iter().enumerate() {
        let own = &mut nodes[start + borrowed[row]..start + rows[row].len() / stride];
        zip(own, &mut next).for_each(|(node, number)| *node = number);
    }
    for (&before, &row) in neighbours() {
        nodes.copy_within(starts[before]..starts[before] + borrowed[row], starts[row]);
    }
    let borrowed = borrowed.into_iter().map(|count| count as i64).collect();
    Some(PrefixTree { nodes, borrowed })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    #[test]
    fn tokens_share_a_node_exactly_if_their_prefixes_are_equal() {
        let (mut random, stride) = (Random::new(0), NonZeroUsize::new(2).unwrap());
        for _ in 0..300 {
            let lengths: Vec<_> = (0..random.below(7))
                .map(|_| random.below(5) as i64)
                .collect();
            let size = 2 * lengths.iter().sum::<i64>();
            let keys: Vec<_> = (0..size).map(|_| (random.below(5) / 4) as i64).collect();
            let tree = prefix_tree(&keys, stride, &lengths).unwrap();

            let (mut prefixes, mut own, mut start) = (Vec::new(), Vec::new(), 0);
            for (&length, &borrowed) in zip(&lengths, &tree.borrowed) {
                let end = start + length as usize;
                prefixes.extend((start..end).map(|last| &keys[2 * start..2 * last + 2]));
                own.extend_from_slice(&tree.nodes[start + borrowed as usize..end]);
                start = end;
            }
            for (prefix, node) in zip(&prefixes, &tree.nodes) {
                for (other_prefix, other_node) in zip(&prefixes, &tree.nodes) {
                    assert_eq!(prefix == other_prefix, node == other_node);
                }
            }
            assert_eq!(own, (0..own.len() as i64).collect::<Vec<_>>());
        }
    }

    #[test]
    fn lengths_that_do_not_fit_the_keys_are_refused() {
        for lengths in [&[2][..], &[4], &[-1, 4], &[i64::MAX]] {
            assert_eq!(prefix_tree(&[7; 3], NonZeroUsize::MIN, lengths), None);
        }
    }
}
