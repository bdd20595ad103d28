//! Views, which say which rows of a source to read, in which order, and how to join them into
//! packs.

use std::iter::zip;
use std::ops::Range;

use arrow_buffer::ScalarBuffer;

use crate::prefetch::prefetch;
use crate::{Fault, Result};

/// An order over the rows of a source, or over packs of them. A position is an index into a view.
#[derive(Debug)]
pub struct View {
    chunks: Chunks,
    packs: Option<Packs>,
    /// The pack at each position, or the source row if there are no packs. `None` keeps the stored
    /// order.
    order: Option<ScalarBuffer<i64>>,
}

/// Rows made of pieces of the source's rows. A piece runs until its row ends or its pack is full.
#[derive(Debug)]
pub struct Packs {
    /// Pack `i` is made of the pieces `offsets[i]..offsets[i + 1]`.
    pub offsets: ScalarBuffer<i64>,
    /// The source row of each piece.
    pub rows: ScalarBuffer<i64>,
    /// Where in its row each piece starts. `None` if all start at 0.
    pub starts: Option<ScalarBuffer<i64>>,
    /// The number of tokens in each pack.
    pub sizes: ScalarBuffer<i64>,
    /// For each chunk, the token that is appended to each of its rows that is not empty, if there
    /// is such a token.
    pub separators: Vec<Option<i64>>,
}

/// Where a row is: its number in the whole source, its chunk, and its index within that chunk.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Location {
    pub row: usize,
    pub chunk: usize,
    pub index: usize,
}

/// The rows of one batch, found once for all columns.
pub(crate) enum Selection<'a> {
    Rows(Vec<Location>),
    Packs {
        /// Each piece's row, and where in it the piece starts.
        pieces: Vec<(Location, usize)>,
        /// For each pack, its range in `pieces` and its number of tokens.
        members: Vec<(Range<usize>, usize)>,
        separators: &'a [Option<i64>],
    },
}

impl Selection<'_> {
    /// Replaces the row numbers with the selected `positions`, so that errors name positions in the
    /// view and not rows of the source.
    pub fn named(mut self, positions: &[usize]) -> Self {
        match &mut self {
            Self::Rows(rows) => zip(rows, positions).for_each(|(place, &at)| place.row = at),
            Self::Packs {
                pieces, members, ..
            } => {
                for ((own, _), &at) in zip(members, positions) {
                    (pieces[own.clone()].iter_mut()).for_each(|(place, _)| place.row = at);
                }
            }
        }
        self
    }
}

impl View {
    pub fn new(
        chunk_lens: &[usize],
        packs: Option<Packs>,
        order: Option<ScalarBuffer<i64>>,
    ) -> Self {
        Self {
            chunks: Chunks::new(chunk_lens),
            packs,
            order,
        }
    }

    pub fn len(&self) -> usize {
        match (&self.order, &self.packs) {
            (Some(order), _) => order.len(),
            (None, Some(packs)) => packs.offsets.len().saturating_sub(1),
            (None, None) => self.chunks.rows(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the position that `index` names. A negative index counts from the end.
    #[inline]
    pub fn position(&self, index: i64) -> Result<usize> {
        let len = self.len();
        checked(if index < 0 { index + len as i64 } else { index }, len)
            .map_err(|_| Fault::Index { index, len }.into())
    }

    /// Returns the source row at `position`. The view must have no packs.
    #[inline(always)]
    pub(crate) fn locate(&self, position: usize) -> Result<Location> {
        self.chunks.locate(self.ordered(position)?)
    }

    /// Visits the source row at each position of a view without packs.
    #[inline]
    pub(crate) fn for_each_row(&self, mut visit: impl FnMut(Location) -> Result<()>) -> Result<()> {
        if self.order.is_some() {
            return (0..self.len()).try_for_each(|position| visit(self.locate(position)?));
        }
        for (chunk, ends) in self.chunks.starts.windows(2).enumerate() {
            for (index, row) in (ends[0]..ends[1]).enumerate() {
                visit(Location { row, chunk, index })?;
            }
        }
        Ok(())
    }

    #[inline]
    fn ordered(&self, position: usize) -> Result<i64> {
        match &self.order {
            Some(order) => get(order, position as i64),
            None => Ok(position as i64),
        }
    }

    /// Finds the source rows at `positions`, or the pieces of the packs there.
    pub(crate) fn select(&self, positions: &[usize]) -> Result<Selection<'_>> {
        if let Some(order) = &self.order {
            (positions.iter()).for_each(|&position| prefetch(order.get(position)));
        }
        let Some(packs) = &self.packs else {
            let mut rows = Vec::with_capacity(positions.len());
            for &position in positions {
                rows.push(self.locate(position)?);
            }
            return Ok(Selection::Rows(rows));
        };
        let (mut pieces, mut members) = (Vec::new(), Vec::with_capacity(positions.len()));
        for &position in positions {
            let (pack, first) = (self.ordered(position)?, pieces.len());
            for piece in get(&packs.offsets, pack)?..get(&packs.offsets, pack + 1)? {
                let start = (packs.starts.as_ref()).map_or(Ok(0), |starts| get(starts, piece))?;
                pieces.push((
                    self.chunks.locate(get(&packs.rows, piece)?)?,
                    start as usize,
                ));
            }
            members.push((first..pieces.len(), get(&packs.sizes, pack)? as usize));
        }
        Ok(Selection::Packs {
            pieces,
            members,
            separators: &packs.separators,
        })
    }
}

#[inline]
fn checked(index: i64, len: usize) -> Result<usize> {
    match usize::try_from(index) {
        Ok(position) if position < len => Ok(position),
        _ => Err(Fault::Index { index, len }.into()),
    }
}

#[inline]
fn get(values: &[i64], index: i64) -> Result<i64> {
    Ok(values[checked(index, values.len())?])
}

/// Finds a row's chunk, in constant time if the chunks are of similar size and otherwise by binary
/// search.
#[derive(Debug)]
struct Chunks {
    /// The first row of each chunk, then the number of rows.
    starts: Vec<usize>,
    /// Entry `i` is the chunk that holds row `i << shift`. A lookup starts from there.
    landmarks: Vec<usize>,
    shift: u32,
}

impl Chunks {
    fn new(lens: &[usize]) -> Self {
        let mut starts = vec![0];
        let mut rows = 0usize;
        for len in lens {
            rows = rows.saturating_add(*len);
            starts.push(rows);
        }
        let shift = (rows / lens.len().max(1)).max(1).ilog2();
        let landmarks = (0..rows).step_by(1 << shift);
        Self {
            landmarks: landmarks.map(|row| search(&starts, row)).collect(),
            starts,
            shift,
        }
    }

    fn rows(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    #[inline(always)]
    fn locate(&self, row: i64) -> Result<Location> {
        let row = checked(row, self.rows())?;
        let mut chunk = self.landmarks[row >> self.shift];
        chunk += usize::from(self.starts[chunk + 1] <= row);
        if self.starts[chunk + 1] <= row {
            chunk = search(&self.starts, row);
        }
        let index = row - self.starts[chunk];
        Ok(Location { row, chunk, index })
    }
}

fn search(starts: &[usize], row: usize) -> usize {
    starts.partition_point(|&start| start <= row) - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_every_row_among_uneven_and_empty_chunks() {
        let lens = [0, 1, 1, 0, 0, 1, 500, 3, 0, 64, 1, 0];
        let chunks = Chunks::new(&lens);
        let expected = (lens.iter().enumerate())
            .flat_map(|(chunk, &len)| (0..len).map(move |index| (chunk, index)));
        for (row, place) in expected.enumerate() {
            let found = chunks.locate(row as i64).unwrap();
            assert_eq!((found.chunk, found.index), place);
        }
        assert!(chunks.locate(571).is_err());
        assert!(chunks.locate(-1).is_err());
    }

    #[test]
    fn negative_indices_count_from_the_end() {
        let view = View::new(&[3], None, None);
        assert_eq!(view.position(-3), Ok(0));
        assert!(view.position(-4).is_err());
        assert!(view.position(i64::MIN).is_err());
    }
}
