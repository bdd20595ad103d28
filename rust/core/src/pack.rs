//! Decides which documents share a pack, from their lengths alone.

use std::collections::BTreeMap;
use std::iter::repeat_n;
use std::num::NonZeroUsize;

use serde::Deserialize;

use crate::interrupt::Pulse;
use crate::pool::with_capacity;
use crate::random::Random;
use crate::{Fault, Result};

/// What becomes of a document that is longer than a pack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Overflow {
    Error,
    Split,
    Truncate,
    Drop,
}

/// The arrays of [`Packs`](crate::Packs), and the number of tokens in each pack.
///
/// Every piece is in a pack, so the last offset is the number of pieces.
#[derive(Debug, Default, PartialEq)]
pub struct Packing {
    pub offsets: Vec<i64>,
    pub rows: Vec<i64>,
    pub starts: Option<Vec<i64>>,
    pub sizes: Vec<i64>,
}

/// Joins the documents in order, leaves out the first `skip` tokens, and cuts a pack every `length`
/// tokens. If `drop_last` is set, a last pack that is not full is left out.
pub fn concat(
    lengths: &[i64],
    length: NonZeroUsize,
    drop_last: bool,
    mut skip: i64,
) -> Result<Packing> {
    let length = length.get();
    let tokens = (lengths.iter()).fold(0usize, |sum, &len| sum.saturating_add(len as usize));
    let packs = tokens.div_ceil(length);
    let most_pieces = lengths.len().saturating_add(packs);
    let (mut rows, mut starts) = (with_capacity(most_pieces)?, with_capacity(most_pieces)?);
    let mut offsets = with_capacity(packs.saturating_add(1))?;
    offsets.push(0);
    let (mut filled, mut pulse) = (0, Pulse::default());
    for (row, &len) in lengths.iter().enumerate() {
        let mut start = skip.min(len);
        skip -= start;
        while start < len {
            pulse.step()?;
            rows.push(row as i64);
            starts.push(start);
            let taken = ((len - start) as usize).min(length - filled);
            (start, filled) = (start + taken as i64, filled + taken);
            if filled == length {
                offsets.push(rows.len() as i64);
                filled = 0;
            }
        }
    }
    let mut sizes = vec![length as i64; offsets.len() - 1];
    if filled > 0 && !drop_last {
        offsets.push(rows.len() as i64);
        sizes.push(filled as i64);
    }
    // The pieces of a dropped pack must go too. Otherwise, joining this packing to another would
    // put them in the next pack.
    let kept = offsets[sizes.len()] as usize;
    rows.truncate(kept);
    starts.truncate(kept);
    Ok(Packing {
        offsets,
        rows,
        starts: Some(starts),
        sizes,
    })
}

/// Packs the documents by best-fit-decreasing, and returns the packs in a random order.
///
/// Documents of one length are interchangeable, so the search runs on their histogram, and
/// documents are dealt to the resulting [`Shape`]s afterwards.
pub fn best_fit(
    lengths: &[i64],
    length: NonZeroUsize,
    overflow: Overflow,
    seed: u64,
) -> Result<Packing> {
    let (mut random, mut pulse) = (Random::new(seed), Pulse::default());
    let mut pieces = Pieces::new(lengths, length.get(), overflow, &mut random)?;
    let shapes = shapes(&pieces.counts(), length.get());

    let mut sizes = with_capacity(shapes.iter().map(|shape| shape.packs).sum())?;
    for (index, shape) in shapes.iter().enumerate() {
        sizes.extend(repeat_n(index as i64, shape.packs));
    }
    random.shuffle(&mut sizes, &mut pulse)?;

    let mut offsets = with_capacity(sizes.len() + 1)?;
    let mut rows = with_capacity(pieces.rows.len())?;
    let mut starts = with_capacity(pieces.starts.len())?;
    offsets.push(0);
    // To save memory, each entry names the pack's shape until it is replaced by its size.
    for size in &mut sizes {
        let (first, mut shape) = (rows.len(), &shapes[std::mem::take(size) as usize]);
        while shape.copies > 0 {
            for piece in pieces.take(shape.len, shape.copies) {
                rows.push(pieces.rows[piece].into());
                starts.extend(pieces.starts.get(piece));
            }
            *size += (shape.len * shape.copies) as i64;
            shape = &shapes[shape.parent];
        }
        // Following the parents gave the pieces in reverse, from the last that was added.
        rows[first..].reverse();
        starts.get_mut(first..).unwrap_or_default().reverse();
        offsets.push(rows.len() as i64);
        pulse.steps(rows.len() - first)?;
    }
    Ok(Packing {
        offsets,
        rows,
        starts: (!starts.is_empty()).then_some(starts),
        sizes,
    })
}

/// The pieces to pack, sorted by length and shuffled within each length.
struct Pieces {
    rows: Vec<u32>,
    /// Where each piece starts in its document. It is empty unless a document is split.
    starts: Vec<i64>,
    /// For each length, the index of the first piece of that length that is not yet taken. One more
    /// entry at the end holds the total number of pieces.
    next: Vec<usize>,
}

impl Pieces {
    fn new(lengths: &[i64], limit: usize, overflow: Overflow, random: &mut Random) -> Result<Self> {
        if u32::try_from(lengths.len()).is_err() {
            return Err(Fault::TooManyDocuments.into());
        }
        let longest = lengths.iter().map(|&len| len as usize).max().unwrap_or(0);
        if overflow == Overflow::Error
            && let Some(row) = lengths.iter().position(|&len| len as usize > limit)
        {
            let len = lengths[row] as usize;
            return Err(Fault::Overflow { len, limit }.at(row));
        }
        // `cut` returns how many full pieces of `limit` tokens a document gives, and the length of
        // its remaining piece, which is 0 if there is none.
        let cut = |len: i64| match (len as usize, overflow) {
            (len, _) if len <= limit => (0, len),
            (len, Overflow::Split) => (len / limit, len % limit),
            (_, Overflow::Truncate) => (1, 0),
            _ => (0, 0),
        };

        let (top, mut pulse) = (longest.min(limit), Pulse::default());
        let mut next = with_capacity(top.saturating_add(2))?;
        next.resize(top + 2, 0usize);
        for (full, rest) in lengths.iter().map(|&len| cut(len)) {
            pulse.step()?;
            next[top] = next[top].saturating_add(full);
            next[rest] = next[rest].saturating_add(usize::from(rest > 0));
        }
        let mut count = 0usize;
        for end in &mut next {
            count = count.saturating_add(*end);
            *end = count;
        }

        let splits = overflow == Overflow::Split && longest > limit;
        let (mut rows, mut starts) = (with_capacity(count)?, Vec::new());
        rows.resize(count, 0);
        if splits {
            starts = with_capacity(count)?;
            starts.resize(count, 0);
        }
        for (row, (full, rest)) in lengths.iter().map(|&len| cut(len)).enumerate() {
            let lens = repeat_n(limit, full).chain((rest > 0).then_some(rest));
            for (part, len) in lens.enumerate() {
                pulse.step()?;
                next[len] -= 1;
                rows[next[len]] = row as u32;
                if splits {
                    starts[next[len]] = (part * limit) as i64;
                }
            }
        }
        for bucket in next.windows(2).filter(|it| it[1] - it[0] > 1) {
            // Using one seed for both shuffles keeps each start with its row.
            let seed = random.below(usize::MAX) as u64;
            Random::new(seed).shuffle(&mut rows[bucket[0]..bucket[1]], &mut pulse)?;
            if splits {
                Random::new(seed).shuffle(&mut starts[bucket[0]..bucket[1]], &mut pulse)?;
            }
        }
        Ok(Self { rows, starts, next })
    }

    /// Returns each length that occurs with its number of pieces, longest first.
    fn counts(&self) -> Vec<(usize, usize)> {
        let counts = self.next.windows(2).map(|it| it[1] - it[0]).enumerate();
        counts.filter(|&(_, count)| count > 0).rev().collect()
    }

    /// Takes the next `count` pieces of length `len`, and returns their indices.
    fn take(&mut self, len: usize, count: usize) -> std::ops::Range<usize> {
        self.next[len] += count;
        self.next[len] - count..self.next[len]
    }
}

/// The layout that `packs` packs share: the pieces of the shape `parent`, followed by `copies`
/// pieces of length `len`.
#[derive(Default)]
struct Shape {
    parent: usize,
    len: usize,
    copies: usize,
    packs: usize,
}

/// Runs best-fit-decreasing on the histogram `counts`, and returns the shapes of the packs. Shape 0
/// is the empty pack, of which there are as many as needed.
fn shapes(counts: &[(usize, usize)], length: usize) -> Vec<Shape> {
    let mut shapes = vec![Shape::default()];
    let mut by_room: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for &(len, mut left) in counts {
        while left > 0 {
            let tightest = by_room.range_mut(len..).next();
            let tightest = tightest.and_then(|(&room, open)| Some((room, open.pop()?)));
            let (room, parent) = tightest.unwrap_or((length, 0));
            // A pack that takes a piece stays the tightest fit until it has no room for another, so
            // it takes all its copies at once.
            let copies = (room / len).min(left);
            let mut packs = left / copies;
            if parent != 0 {
                packs = packs.min(shapes[parent].packs);
                shapes[parent].packs -= packs;
                let open = by_room.entry(room).or_default();
                open.extend((shapes[parent].packs > 0).then_some(parent));
                if open.is_empty() {
                    by_room.remove(&room);
                }
            }
            left -= packs * copies;
            let open = by_room.entry(room - copies * len).or_default();
            open.push(shapes.len());
            shapes.push(Shape {
                parent,
                len,
                copies,
                packs,
            });
        }
    }
    shapes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn naive_sizes(lengths: &[i64], length: i64) -> Vec<i64> {
        let mut lengths = lengths.to_vec();
        lengths.sort_unstable();
        let mut packs: Vec<i64> = Vec::new();
        for len in lengths.into_iter().rev().filter(|&len| len > 0) {
            match packs.iter_mut().filter(|it| **it + len <= length).max() {
                Some(pack) => *pack += len,
                None => packs.push(len),
            }
        }
        packs.sort_unstable();
        packs
    }

    #[test]
    fn best_fit_fills_packs_as_the_textbook_algorithm_does() {
        let mut random = Random::new(0);
        for seed in 0..2000 {
            let length = NonZeroUsize::MIN.saturating_add(random.below(70));
            let most = 1 + random.below(length.get());
            let lengths: Vec<_> = (0..random.below(80))
                .map(|_| random.below(most + 1) as i64)
                .collect();
            let mut packing = best_fit(&lengths, length, Overflow::Error, seed).unwrap();
            for (pack, size) in packing.offsets.windows(2).zip(&packing.sizes) {
                let rows = &packing.rows[pack[0] as usize..pack[1] as usize];
                let tokens: i64 = rows.iter().map(|&row| lengths[row as usize]).sum();
                assert_eq!(tokens, *size);
            }
            packing.rows.sort_unstable();
            let documents = (0..lengths.len() as i64).filter(|&row| lengths[row as usize] > 0);
            assert_eq!(packing.rows, documents.collect::<Vec<_>>());
            packing.sizes.sort_unstable();
            assert_eq!(packing.sizes, naive_sizes(&lengths, length.get() as i64));
        }
    }

    #[test]
    fn concat_cuts_through_documents() {
        let packing = concat(&[3, 0, 7], NonZeroUsize::new(4).unwrap(), false, 0).unwrap();
        let expected = Packing {
            offsets: vec![0, 2, 3, 4],
            rows: vec![0, 2, 2, 2],
            starts: Some(vec![0, 0, 1, 5]),
            sizes: vec![4, 4, 2],
        };
        assert_eq!(packing, expected);
    }

    #[test]
    fn concat_keeps_no_piece_of_a_dropped_pack() {
        let packing = concat(&[3, 2, 1], NonZeroUsize::new(4).unwrap(), true, 0).unwrap();
        let expected = Packing {
            offsets: vec![0, 2],
            rows: vec![0, 1],
            starts: Some(vec![0, 0]),
            sizes: vec![4],
        };
        assert_eq!(packing, expected);
    }
}
