//! Sets of positions in an output.

use std::ops::Range;

use super::{Origin, Span};

/// Ranges in ascending order that are not empty and do not touch.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Ranges(Vec<Range<usize>>);

impl Ranges {
    /// Returns the positions at which `spans` hold `value`. If `equal` is false, returns those at
    /// which they hold any other value.
    pub fn matching(spans: &[Span], value: i64, equal: bool) -> Self {
        let mut ranges = Self::default();
        for span in spans {
            let streak = |done: usize, equal: bool| match span.origin {
                Origin::Stored(values, start) => {
                    values.streak(start + done..start + span.len, value, equal)
                }
                origin => (done..span.len)
                    .take_while(|&index| (origin.get(index).integer() == Some(value)) == equal)
                    .count(),
            };
            let mut done = 0;
            while done < span.len {
                let end = done + streak(done, equal);
                ranges.push(span.at + done..span.at + end);
                done = end + streak(end, !equal);
            }
        }
        ranges
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().cloned()
    }

    /// Returns the parts of `spans` that lie in this set. The spans must be in ascending order.
    pub fn keep<'a>(&self, spans: &[Span<'a>]) -> Vec<Span<'a>> {
        let mut kept = Vec::with_capacity(spans.len());
        let mut ranges = &self.0[..];
        for span in spans {
            let passed = ranges.iter().take_while(|held| held.end <= span.at).count();
            ranges = &ranges[passed..];
            kept.extend(ranges.iter().map_while(|held| span.clip(held)));
        }
        kept
    }

    /// Returns the first position in `range` that is not in this set.
    pub fn first_missing(&self, range: Range<usize>) -> Option<usize> {
        let next = self.0.partition_point(|held| held.end <= range.start);
        let missing = match self.0.get(next) {
            Some(held) if held.start <= range.start => held.end,
            _ => range.start,
        };
        (missing < range.end).then_some(missing)
    }

    pub fn overlaps(&self, range: Range<usize>) -> bool {
        let next = self.0.partition_point(|held| held.end <= range.start);
        !range.is_empty() && self.0.get(next).is_some_and(|held| held.start < range.end)
    }

    fn push(&mut self, range: Range<usize>) {
        match self.0.last_mut() {
            _ if range.is_empty() => {}
            Some(last) if last.end == range.start => last.end = range.end,
            _ => self.0.push(range),
        }
    }
}

/// Collects ranges, which must be in ascending order, and merges those that touch.
impl FromIterator<Range<usize>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let mut merged = Self::default();
        ranges.into_iter().for_each(|range| merged.push(range));
        merged
    }
}
