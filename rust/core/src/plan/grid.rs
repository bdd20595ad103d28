//! The shape of an output, and the place of each line in it.

use std::num::NonZeroUsize;
use std::ops::Range;

use super::{Lines, Span, product};
use crate::recipe::{Padding, Side, SpecialTokens};
use crate::{Fault, Overflow, Result, best_fit};

/// The layout of a batch's lines. All sizes and positions count tokens, not values.
pub(crate) struct Grid {
    pub shape: Vec<usize>,
    pub width: usize,
    /// The placement of each line.
    pub places: Vec<Placement>,
    /// For each line, the special tokens that truncation keeps. The vector is empty unless `spare`
    /// has found a truncated line.
    spared: Vec<Range<usize>>,
    /// Whether the lines may lie in a different order from the one they were read in.
    reordered: bool,
    max_bytes: usize,
}

/// Where one line lies in the flattened grid, and how much of it is kept.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Placement {
    pub at: usize,
    /// How many tokens truncation takes from the start of the line.
    pub skip: usize,
    pub len: usize,
    pub truncated: bool,
}

impl Grid {
    /// Lays `lines` out with `padding`, or stacks them if there is none.
    pub fn new(lines: &Lines, padding: Option<&Padding>, max_bytes: usize) -> Result<Self> {
        let rules = padding.copied().unwrap_or_default();
        let mut places = truncate(lines, &rules)?;
        let width = match padding {
            Some(padding) => padding.width(lines.lens()),
            None => common_length(lines)?,
        };
        if width == usize::MAX {
            return Err(Fault::TooLarge(max_bytes).into());
        }

        let mut shape = Vec::with_capacity(lines.outer.len() + 1);
        let shares_rows = rules.joined || rules.packed;
        if !rules.flat {
            shape.extend_from_slice(if shares_rows { &[1] } else { &lines.outer });
        }
        shape.extend((!lines.scalar).then_some(width));
        check_size(product(&shape), max_bytes)?;

        if rules.packed {
            shape[0] = pack(&mut places, width, max_bytes)?;
        } else {
            let mut end = 0;
            for (place, line) in places.iter_mut().zip(&lines.lines) {
                place.at = match rules.side {
                    _ if rules.joined => end,
                    Side::Right => line.slot * width,
                    Side::Left => line.slot * width + (width - place.len),
                };
                end = place.at + place.len;
            }
        }
        Ok(Self {
            shape,
            width,
            places,
            spared: Vec::new(),
            reordered: rules.packed,
            max_bytes,
        })
    }

    /// Returns the number of tokens in the grid, padding included.
    pub fn size(&self) -> usize {
        product(&self.shape)
    }

    /// Makes truncation keep the special tokens of `lines`, which must not be placed yet.
    pub fn spare(&mut self, special: &SpecialTokens, lines: &Lines) -> Result<()> {
        if self.is_cut() {
            let places = self.places.iter().enumerate();
            let spared = places.map(|(line, place)| special.spared(lines, line, place));
            self.spared = spared.collect::<Result<_>>()?;
        }
        Ok(())
    }

    pub fn is_cut(&self) -> bool {
        self.places.iter().any(|place| place.truncated)
    }

    /// Returns whether any line starts in the middle of a row.
    pub fn is_moved(&self) -> bool {
        (self.places.iter()).any(|place| place.len > 0 && place.at % self.width != 0)
    }

    /// Returns whether this grid and `other` keep the same tokens of each line and put them in the
    /// same places. Both grids must be for lines of the same lengths.
    pub fn is_like(&self, other: &Self) -> bool {
        let keeps_alike = |line| self.kept(line) == other.kept(line);
        self.places == other.places && (0..self.places.len()).all(keeps_alike)
    }

    /// Returns the tokens that truncation leaves of a line, as two ranges. The second is empty
    /// unless special tokens are spared.
    pub fn kept(&self, line: usize) -> [Range<usize>; 2] {
        let Placement { skip, len, .. } = self.places[line];
        match self.spared.get(line).filter(|it| !it.is_empty()).cloned() {
            None => [skip..skip + len, 0..0],
            Some(spared) if skip == 0 => [0..len - spared.len(), spared],
            Some(spared) => [spared.clone(), skip + spared.len()..skip + len],
        }
    }

    /// Moves `spans` to their places in the grid, and drops what is truncated. `stride` is the
    /// number of values in a token.
    pub fn place(&self, spans: &mut Vec<Span>, stride: usize) -> Result<()> {
        if self.spared.is_empty() {
            return self.place_whole(spans, stride);
        }
        check_size(self.size().saturating_mul(stride), self.max_bytes)?;
        let parts = spans.iter().flat_map(|span| self.parts(span, stride));
        *spans = parts.collect();
        spans.sort_by_key(|span| span.at);
        Ok(())
    }

    /// Works as `place` does, for spans that stand for documents. A document stays one span even if
    /// truncation cuts out its middle to keep special tokens.
    pub fn place_documents(&self, spans: &mut Vec<Span>) -> Result<()> {
        if self.spared.is_empty() {
            return self.place_whole(spans, 1);
        }
        let rejoined = spans.iter().filter_map(|span| {
            self.parts(span, 1).reduce(|first, second| Span {
                len: first.len + second.len,
                ..first
            })
        });
        *spans = rejoined.collect();
        spans.sort_by_key(|span| span.at);
        Ok(())
    }

    /// Returns the parts of `span` that truncation keeps, moved to their places in the grid.
    fn parts<'a>(
        &self,
        span: &Span<'a>,
        stride: usize,
    ) -> impl Iterator<Item = Span<'a>> + use<'a> {
        let mut at = self.places[span.line].at;
        let parts = self.kept(span.line).map(|kept| {
            let part = span.clip(&(kept.start * stride..kept.end * stride));
            let moved = part.map(|part| Span {
                at: part.at - kept.start * stride + at * stride,
                ..part
            });
            at += kept.len();
            moved
        });
        parts.into_iter().flatten()
    }

    /// Works as `place` does, but keeps one unbroken range of each line and spares no special
    /// tokens.
    pub fn place_whole(&self, spans: &mut Vec<Span>, stride: usize) -> Result<()> {
        check_size(self.size().saturating_mul(stride), self.max_bytes)?;
        spans.retain_mut(|span| {
            let place = &self.places[span.line];
            if place.truncated {
                let kept = place.skip * stride..(place.skip + place.len) * stride;
                let Some(clipped) = span.clip(&kept) else {
                    return false;
                };
                *span = clipped;
                span.at -= kept.start;
            }
            span.at += place.at * stride;
            span.len > 0
        });
        if self.reordered {
            spans.sort_unstable_by_key(|span| span.at);
        }
        Ok(())
    }
}

/// Packs the lines into rows of `width` tokens, and returns the number of rows, which is at least
/// one.
fn pack(places: &mut [Placement], width: usize, max_bytes: usize) -> Result<usize> {
    let lengths: Vec<_> = places.iter().map(|place| place.len as i64).collect();
    let length = NonZeroUsize::new(width).unwrap_or(NonZeroUsize::MIN);
    // The seed is fixed, so that the same rows always give the same batch.
    let packing = best_fit(&lengths, length, Overflow::Error, 0)?;
    let rows = packing.sizes.len().max(1);
    check_size(rows.saturating_mul(width), max_bytes)?;
    for (row, bounds) in packing.offsets.windows(2).enumerate() {
        let mut at = row * width;
        for &line in &packing.rows[bounds[0] as usize..bounds[1] as usize] {
            let place = &mut places[line as usize];
            place.at = at;
            at += place.len;
        }
    }
    Ok(rows)
}

/// Returns how much of each line is kept, with `at` not yet set. A line over `max_length` is an
/// error if truncation is off.
fn truncate(lines: &Lines, rules: &Padding) -> Result<Vec<Placement>> {
    let limit = rules.max_length.unwrap_or(usize::MAX);
    if rules.truncation.is_none()
        && let Some(line) = lines.lines.iter().find(|line| line.len > limit)
    {
        let len = line.len;
        return Err(Fault::TooLong { len, limit }.at(line.row));
    }
    let from_left = rules.truncation == Some(Side::Left);
    let places = lines.lines.iter().map(|line| {
        let len = rules.kept(line.len);
        Placement {
            at: 0,
            skip: if from_left { line.len - len } else { 0 },
            len,
            truncated: len < line.len,
        }
    });
    Ok(places.collect())
}

fn common_length(lines: &Lines) -> Result<usize> {
    let first = lines.lines.first().map(|line| line.len);
    let expected = lines.fixed_len.or(first).unwrap_or(0);
    match lines.lines.iter().find(|line| line.len != expected) {
        Some(line) => Err(ragged(line.len, expected).at(line.row)),
        None => Ok(expected),
    }
}

pub(super) fn ragged(len: usize, expected: usize) -> Fault {
    Fault::Ragged {
        len,
        expected,
        reason: "a stacked column is not padded, so its rows must be equally long",
    }
}

/// Returns an error if so many values cannot fit in `max_bytes`, even at one byte each. Passing
/// this check is what keeps the index arithmetic from overflowing.
fn check_size(values: usize, max_bytes: usize) -> Result<()> {
    if values > max_bytes.min(isize::MAX as usize) {
        return Err(Fault::TooLarge(max_bytes).into());
    }
    Ok(())
}
