//! The documents of a packed batch.

use super::{Grid, Lines, Origin, Ranges, Span};
use crate::{Fault, Result};

/// One span for each document, which together cover the whole grid. The padding of a row counts as
/// a document of its own.
pub(crate) struct Documents<'a>(Vec<Span<'a>>);

impl<'a> Documents<'a> {
    /// Returns one document for each line, not yet placed on the grid.
    pub fn whole(lines: &Lines) -> Vec<Span<'a>> {
        let spans = lines.lines.iter().enumerate().map(|(index, line)| Span {
            origin: Origin::Count(0),
            at: 0,
            len: line.len,
            line: index,
            row: line.row,
        });
        spans.collect()
    }

    /// Splits each line into the documents that `lengths` lists for it, not yet placed on the grid.
    /// The lengths must add up to the length of the line.
    pub fn listed(lines: &Lines, lengths: &Lines<'a>) -> Result<Vec<Span<'a>>> {
        let wrong = |line: usize| {
            let line = lines.lines[line];
            let error = Fault::DocumentLengths(line.len).at(line.row);
            error.in_column(lengths.column)
        };
        let mut filled = vec![0; lines.lines.len()];
        let mut spans = Vec::new();
        for list in &lengths.spans {
            let at = &mut filled[list.line];
            for index in 0..list.len {
                let len = (list.origin.get(index).integer())
                    .and_then(|len| usize::try_from(len).ok())
                    .filter(|&len| len <= lines.lines[list.line].len - *at)
                    .ok_or_else(|| wrong(list.line))?;
                spans.push(Span {
                    origin: Origin::Count(0),
                    at: *at,
                    len,
                    ..*list
                });
                *at += len;
            }
        }
        match (0..filled.len()).find(|&line| filled[line] != lines.lines[line].len) {
            Some(line) => Err(wrong(line)),
            None => Ok(spans),
        }
    }

    /// Places `documents` on `grid`, which must pad on the right. A document with a token outside
    /// `real` holds padding, which is an error.
    pub fn place(mut documents: Vec<Span<'a>>, grid: &Grid, real: &Ranges) -> Result<Self> {
        grid.place_documents(&mut documents)?;
        let mut tiles = Vec::with_capacity(documents.len() + grid.places.len());
        let mut end = 0;
        for document in documents {
            if real.first_missing(document.range()).is_some() {
                return Err(Fault::PaddingInPack.at(document.row));
            }
            pad(&mut tiles, end, document.at, grid.width);
            end = document.range().end;
            tiles.push(document);
        }
        pad(&mut tiles, end, grid.size(), grid.width);
        Ok(Self(tiles))
    }

    /// Returns whether a document starts at `at`.
    pub fn starts_at(&self, at: usize) -> bool {
        self.0.binary_search_by_key(&at, |span| span.at).is_ok()
    }

    /// Starts a new document at each of `starts`, which must be in ascending order.
    pub fn split(&mut self, starts: impl Iterator<Item = usize>) {
        let mut starts = starts.peekable();
        for mut document in std::mem::take(&mut self.0) {
            while let Some(at) = starts.next_if(|&at| at < document.range().end) {
                let len = at - document.at;
                self.0.push(Span { len, ..document });
                (document.at, document.len) = (at, document.len - len);
            }
            self.0.push(document);
        }
    }

    /// Returns every position except the first of each document.
    pub fn continuations(&self) -> Ranges {
        (self.0.iter().map(|span| span.at + 1..span.range().end)).collect()
    }

    pub fn positions(&self, start: i64) -> Vec<Span<'a>> {
        (self.0.iter().map(|span| span.with(Origin::Count(start)))).collect()
    }

    pub fn indices(&self) -> Vec<Span<'a>> {
        let numbered = self.0.iter().enumerate();
        (numbered.map(|(index, span)| span.with(Origin::integer(index)))).collect()
    }

    /// Returns spans that hold the end of each document. They start at index 1, which leaves room
    /// for a leading 0.
    pub fn ends(&self) -> Vec<Span<'a>> {
        let ends = self.0.iter().enumerate().map(|(index, span)| Span {
            at: index + 1,
            len: 1,
            ..span.with(Origin::integer(span.range().end))
        });
        ends.collect()
    }

    pub fn longest(&self) -> usize {
        self.0.iter().map(|span| span.len).max().unwrap_or(0)
    }
}

/// Covers the padding in `at..end` with documents, one for each row of the grid that it touches.
fn pad(tiles: &mut Vec<Span>, mut at: usize, end: usize, width: usize) {
    while at < end {
        let len = (end - at).min(width - at % width);
        tiles.push(Span {
            origin: Origin::Count(0),
            at,
            len,
            line: at / width,
            row: tiles.last().map_or(0, |last| last.row),
        });
        at += len;
    }
}
