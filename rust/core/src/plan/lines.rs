//! The innermost lists of a batch, before any padding.

use super::{Origin, Span, product};
use crate::{Fault, Number, Result};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Line {
    /// The line's flat index among the outer axes. With outer axes `[2, 3]`, the first line of the
    /// second row has slot 3.
    pub slot: usize,
    /// The number of tokens in the line.
    pub len: usize,
    pub row: usize,
}

#[derive(Default)]
pub(crate) struct Lines<'a> {
    pub column: &'a str,
    pub lines: Vec<Line>,
    /// The spans, measured in values, of which a token has `stride()`. A null is a gap between
    /// spans.
    pub spans: Vec<Span<'a>>,
    /// For a packed view, one span for each piece, measured in tokens.
    pub pieces: Vec<Span<'a>>,
    /// The size of the batch axis, and of one more axis for each level of lists around the lines.
    pub outer: Vec<usize>,
    /// The length of each row's outermost list. It is empty unless the lines are nested in lists.
    pub members: Vec<usize>,
    /// The size of each axis within one token.
    pub features: Vec<usize>,
    /// The length of every line if the type fixes it.
    pub fixed_len: Option<usize>,
    /// Whether lines are single values, with no axis of their own.
    pub scalar: bool,
    /// Whether a null left a gap inside a line.
    pub has_gaps: bool,
}

impl Lines<'_> {
    /// Returns the number of values in one token.
    pub fn stride(&self) -> usize {
        product(&self.features)
    }

    pub fn lens(&self) -> impl Iterator<Item = usize> {
        self.lines.iter().map(|line| line.len)
    }

    /// Returns whether each row is as long as the same row of `text`. The result is false unless
    /// `text` is a column of plain lists.
    pub fn has_first_axis_of(&self, text: &Self) -> bool {
        match (self.outer.len(), text.outer.len()) {
            (1, 1) => self.lens().eq(text.lens()),
            (_, 1) => self.members.iter().copied().eq(text.lens()),
            _ => false,
        }
    }

    /// Returns the value at `index` of a line, or `None` if it is null or not an integer. Once the
    /// spans are placed, `index` counts from the start of the grid.
    pub fn integer(&self, line: usize, index: usize) -> Option<i64> {
        let is_before = |span: &Span| (span.line, span.range().end) <= (line, index);
        let span = self.spans.get(self.spans.partition_point(is_before))?;
        let skipped = index.checked_sub(span.at).filter(|_| span.line == line)?;
        span.origin.get(skipped).integer()
    }

    /// Checks that the lines can share the grid of `lead`.
    pub fn check_aligned(&self, lead: &Self) -> Result<()> {
        let differs = |index: &usize| {
            let key = |lines: &Self| lines.lines.get(*index).map(|line| (line.slot, line.len));
            key(self) != key(lead)
        };
        let fault = || Fault::Misaligned(lead.column.to_owned());
        let error = match (0..self.lines.len().max(lead.lines.len())).find(differs) {
            Some(index) => {
                let candidates = [self, lead].map(|lines| lines.lines.get(index));
                let first = candidates.into_iter().flatten().min_by_key(|it| it.slot);
                fault().at(first.map_or(0, |line| line.row))
            }
            None if self.outer != lead.outer => fault().into(),
            None => return Ok(()),
        };
        Err(error.in_column(self.column))
    }

    pub fn replace_values(&mut self, constant: i64) {
        for span in &mut self.spans {
            span.origin = Origin::Constant(Number::Signed(constant));
        }
    }

    /// Appends each line of `tail` to the same line here. Both must be plain lists.
    pub fn join(&mut self, tail: Self) {
        let lines = &mut self.lines;
        self.spans.extend(tail.spans.iter().map(|span| Span {
            at: span.at.saturating_add(lines[span.line].len),
            ..*span
        }));
        self.spans.sort_by_key(|span| span.line);
        for (line, more) in lines.iter_mut().zip(&tail.lines) {
            line.len = line.len.saturating_add(more.len);
        }
        self.has_gaps |= tail.has_gaps;
        self.fixed_len = None;
    }

    /// Adds the lines of `below` as further rows. Both must be plain lists.
    pub fn stack(&mut self, below: Self) {
        let count = self.lines.len();
        self.spans.extend(below.spans.iter().map(|span| Span {
            line: span.line + count,
            ..*span
        }));
        self.lines.extend(below.lines.iter().map(|line| Line {
            slot: line.slot + count,
            ..*line
        }));
        self.outer = vec![self.lines.len()];
        self.has_gaps |= below.has_gaps;
        self.fixed_len = None;
    }
}
