//! Plans the outputs of one [`Group`].

use std::cell::OnceCell;

use super::restarts::{first_position, restarts};
use super::{Documents, Grid, Lines, Nulls, Origin, Plan, Ranges, Reader, Span};
use crate::recipe::{Boundaries, Content, Group, Masking, Output, Separator};
use crate::{Column, DType, Fault, Number, Result};

/// A group's inputs, checked and placed on their grid.
pub(crate) struct Placed<'a> {
    group: &'a Group,
    pub inputs: Vec<Lines<'a>>,
    pub grid: Grid,
    documents: Option<Documents<'a>>,
    /// The position to which stored positions go back, if they mark the documents.
    first_position: Option<i64>,
    /// The positions of the tokens that are attended to. They are found on first use, because plain
    /// padding never needs them, and finding them can mean reading a stored mask.
    real: OnceCell<Ranges>,
}

impl<'a> Placed<'a> {
    pub fn new(group: &'a Group, columns: &[&'a Column], mut reader: Reader) -> Result<Self> {
        reader.stacked = group.padding.is_none();
        let mut inputs: Vec<Lines> = Vec::with_capacity(group.inputs.len());
        for input in &group.inputs {
            let lines = reader.input(input, columns)?;
            if let Some(lead) = inputs.first() {
                lines.check_aligned(lead)?;
            }
            inputs.push(lines);
        }
        let name = inputs[0].column;
        let mut grid = Grid::new(&inputs[0], group.padding.as_ref(), reader.max_bytes)
            .map_err(|error| error.in_column(name))?;
        if let Some(special) = &group.special_tokens {
            (grid.spare(special, &inputs[0])).map_err(|error| error.in_column(name))?;
        }
        for (lines, input) in inputs.iter_mut().zip(&group.inputs) {
            let stride = lines.stride();
            match input.cut_whole {
                true => grid.place_whole(&mut lines.spans, stride),
                false => grid.place(&mut lines.spans, stride),
            }
            .map_err(|error| error.in_column(lines.column))?;
        }
        let mut placed = Self {
            group,
            inputs,
            grid,
            documents: None,
            first_position: None,
            real: OnceCell::new(),
        };
        placed.documents =
            (placed.find_documents(columns, reader)).map_err(|error| error.in_column(name))?;
        placed.follow_positions()?;
        Ok(placed)
    }

    fn find_documents(
        &self,
        columns: &[&'a Column],
        mut reader: Reader,
    ) -> Result<Option<Documents<'a>>> {
        let Some(boundaries) = self.group.documents else {
            return Ok(None);
        };
        let lead = &self.inputs[0];
        let spans = match boundaries {
            Boundaries::Rows | Boundaries::Positions(_) => Documents::whole(lead),
            Boundaries::Pieces => lead.pieces.clone(),
            Boundaries::Column(column) => {
                // A null length counts as 0 at most, so the lengths must still add up.
                reader.nulls = Nulls::Pad;
                let lengths = reader.column(columns, column, &[], Separator::Repeat)?;
                Documents::listed(lead, &lengths)?
            }
        };
        if let Some(mask) = self.group.stored_mask {
            self.check_mask(&self.inputs[mask])?;
        }
        Documents::place(spans, &self.grid, self.real()).map(Some)
    }

    /// Splits the documents where their stored positions restart, if the recipe says that those
    /// mark them. Any other restart within a document is an error.
    fn follow_positions(&mut self) -> Result<()> {
        if let (Some(Boundaries::Positions(input)), Some(documents)) =
            (self.group.documents, &mut self.documents)
        {
            let Lines { spans, column, .. } = &self.inputs[input];
            let restarts = restarts(spans);
            self.first_position =
                first_position(spans, &restarts).map_err(|error| error.in_column(column))?;
            documents.split(restarts.iter().map(|restart| restart.at));
        }
        let inputs = self.inputs.iter().zip(&self.group.inputs);
        for (lines, _) in inputs.filter(|(_, input)| input.must_rise) {
            let is_known = |at| (self.documents.as_ref()).is_some_and(|known| known.starts_at(at));
            let restarts = restarts(&self.real().keep(&lines.spans));
            if let Some(hidden) = restarts.iter().find(|restart| !is_known(restart.at)) {
                let error = Fault::HiddenDocuments.at(hidden.row);
                return Err(error.in_column(lines.column));
            }
        }
        Ok(())
    }

    /// Returns an error if a stored mask holds values other than 0 and 1, as a mask that numbers
    /// documents does. Otherwise records the real tokens, to save reading the mask again.
    fn check_mask(&self, mask: &Lines) -> Result<()> {
        let ones = Ranges::matching(&mask.spans, 1, true);
        for span in &mask.spans {
            if let Some(at) = ones.first_missing(span.range())
                && span.origin.get(at - span.at).integer() != Some(0)
            {
                return Err(Fault::NumberedMask.at(span.row).in_column(mask.column));
            }
        }
        self.real
            .get_or_init(|| covered(&ones.keep(&self.tokens(0))));
        Ok(())
    }

    /// Returns the plan for `output`, or `None` if the output is not a tensor.
    pub fn plan(&self, output: &Output) -> Option<Plan<'a>> {
        let (mut input, mut features, mut shape) = (0, &[][..], self.grid.shape.clone());
        let spans = match (&output.content, &self.documents) {
            (&Content::Values(index), _) => {
                (input, features) = (index, &self.inputs[index].features);
                self.inputs[index].spans.clone()
            }
            (&Content::StoredMask(index), _) => {
                (input, features) = (index, &self.inputs[index].features);
                self.without_gaps(&self.inputs[index])
            }
            (&Content::Mask(index), _) => self.tokens(index),
            (&Content::ValueMask(index), _) => {
                features = &self.inputs[index].features;
                ones(&self.inputs[index]).collect()
            }
            (Content::Kept, _) => {
                shape = vec![self.grid.places.len(), 5];
                self.kept()
            }
            (
                Content::NextTokens {
                    input: index,
                    gates,
                },
                _,
            ) => {
                input = *index;
                self.next_tokens(input, gates)
            }
            (Content::Blank, _) => Vec::new(),
            (&Content::Positions(start), Some(documents)) => {
                documents.positions(start.or(self.first_position).unwrap_or(0))
            }
            (&Content::Positions(start), None) => self.positions(start.unwrap_or(0)),
            (Content::DocumentIndex, Some(documents)) => documents.indices(),
            (Content::DocumentOffsets, Some(documents)) => {
                let ends = documents.ends();
                shape = vec![ends.len() + 1];
                ends
            }
            (Content::LongestDocument | Content::DocumentIndex | Content::DocumentOffsets, _) => {
                return None;
            }
        };
        shape.extend_from_slice(features);
        Some(Plan {
            spans,
            shape,
            dtype: output.dtype,
            pad: output.pad,
            column: self.inputs[input].column,
            rounded: false.into(),
        })
    }

    /// Returns the spans of `Content::Kept`, which are five numbers for each line.
    fn kept(&self) -> Vec<Span<'a>> {
        let mut spans = Vec::new();
        for (index, line) in self.inputs[0].lines.iter().enumerate() {
            let [first, second] = self.grid.kept(index);
            for number in [line.len, first.start, first.end, second.start, second.end] {
                spans.push(Span {
                    origin: Origin::integer(number),
                    at: spans.len(),
                    len: 1,
                    line: index,
                    row: line.row,
                });
            }
        }
        spans
    }

    pub fn longest_document(&self) -> usize {
        self.documents.as_ref().map_or(0, Documents::longest)
    }

    /// Returns the spans of the tokens that `masking` may choose. A word never continues from one
    /// span into the next.
    pub fn maskable(&self, masking: &Masking) -> Vec<Span<'a>> {
        let mut spans = self.real().keep(&self.inputs[0].spans);
        // A span that is not stored is a separator, which is never masked.
        spans.retain(|span| matches!(span.origin, Origin::Stored(..)));
        match masking.special_input {
            Some(input) => Ranges::matching(&self.inputs[input].spans, 0, true).keep(&spans),
            None => spans,
        }
    }

    /// Returns a plan that copies `input` as int64, for values that masking needs but that are not
    /// an output.
    pub fn scratch(&self, input: usize) -> Option<Plan<'a>> {
        self.plan(&Output {
            dtype: DType::Int64,
            pad: Number::ZERO,
            content: Content::Values(input),
        })
    }

    /// Returns spans of ones where `input` has tokens. A token that lacks any of its features is
    /// left out.
    fn tokens(&self, input: usize) -> Vec<Span<'a>> {
        let lines = &self.inputs[input];
        let (ones, stride) = (ones(lines), lines.stride());
        if stride == 1 {
            return ones.collect();
        }
        let mut tokens: Vec<Span> = Vec::new();
        for span in ones {
            match tokens.last_mut() {
                Some(last) if (last.line, last.range().end) == (span.line, span.at) => {
                    last.len += span.len;
                }
                _ => tokens.push(span),
            }
        }
        tokens.retain_mut(|span| {
            let end = span.range().end / stride;
            span.at = span.at.div_ceil(stride);
            span.len = end.saturating_sub(span.at);
            span.len > 0
        });
        tokens
    }

    /// Returns the spans of `lines`, without the tokens at which the first input has a null.
    fn without_gaps(&self, lines: &Lines<'a>) -> Vec<Span<'a>> {
        if !self.inputs[0].has_gaps {
            return lines.spans.clone();
        }
        let in_values = |span: &Span| span.at * lines.stride()..span.range().end * lines.stride();
        let tokens: Ranges = self.tokens(0).iter().map(in_values).collect();
        tokens.keep(&lines.spans)
    }

    /// Returns the positions of the real tokens, which are the ones that are attended to.
    fn real(&self) -> &Ranges {
        self.real.get_or_init(|| {
            let tokens = self.tokens(0);
            match self.group.stored_mask {
                Some(mask) => covered(&self.non_zero(mask).keep(&tokens)),
                None => covered(&tokens),
            }
        })
    }

    fn non_zero(&self, input: usize) -> Ranges {
        Ranges::matching(&self.inputs[input].spans, 0, false)
    }

    fn positions(&self, start: i64) -> Vec<Span<'a>> {
        let mut spans = self.real().keep(&self.tokens(0));
        let (mut line, mut next) = (0, start);
        for span in &mut spans {
            if span.line != line {
                (line, next) = (span.line, start);
            }
            span.origin = Origin::Count(next);
            next = next.saturating_add(span.len as i64);
        }
        spans
    }

    /// Returns the spans of `Content::NextTokens`. The first token of a row, of a document or after
    /// padding has nothing to be predicted from, so it gets no label.
    fn next_tokens(&self, input: usize, gates: &[usize]) -> Vec<Span<'a>> {
        let predictable: Ranges = (self.real().iter())
            .map(|range| range.start + usize::from(range.start % self.grid.width != 0)..range.end)
            .collect();
        let mut spans = predictable.keep(&self.inputs[input].spans);
        if let Some(documents) = &self.documents {
            spans = documents.continuations().keep(&spans);
        }
        for &gate in gates {
            spans = self.non_zero(gate).keep(&spans);
        }
        spans
    }
}

fn ones<'a>(lines: &Lines<'a>) -> impl Iterator<Item = Span<'a>> {
    (lines.spans.iter()).map(|span| span.with(Origin::Constant(Number::ONE)))
}

fn covered(spans: &[Span]) -> Ranges {
    spans.iter().map(Span::range).collect()
}
