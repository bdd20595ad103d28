//! BERT's random masking, applied to a tensor of ids that is already filled.

use crate::number::Element;
use crate::plan::Span;
use crate::random::Random;
use crate::recipe::{Masking, Words};
use crate::{DType, Fault, Number, Result, Tensor};

/// Chooses random tokens in `maskable`, copies them to `labels`, and hides them in `ids`.
pub(crate) fn mask(
    masking: &Masking,
    maskable: &[Span],
    offsets: Option<&[[i64; 2]]>,
    ids: &mut Tensor,
    labels: &mut Tensor,
    random: &mut Random,
) -> Result<()> {
    let masker = Masker {
        masking,
        maskable,
        offsets,
        dtype: ids.dtype(),
    };
    match ids.dtype() {
        DType::Int32 => masker.run::<i32>(ids.elements_mut(), labels.elements_mut(), random),
        DType::Int64 => masker.run::<i64>(ids.elements_mut(), labels.elements_mut(), random),
        other => Err(Fault::Unsupported(other.to_string()).into()),
    }
}

struct Masker<'a> {
    masking: &'a Masking,
    maskable: &'a [Span<'a>],
    offsets: Option<&'a [[i64; 2]]>,
    dtype: DType,
}

impl Masker<'_> {
    fn run<T: Element + Into<i64>>(
        &self,
        ids: &mut [T],
        labels: &mut [T],
        random: &mut Random,
    ) -> Result<()> {
        let masking = self.masking;
        let mut specials = masking.special_ids.clone();
        specials.sort_unstable();
        let is_special = |id: T| specials.binary_search(&id.into()).is_ok();
        // Drawing the distance to the next chosen token takes one random number for each choice,
        // instead of one for each token.
        let mut gaps = random.gaps(masking.probability);
        let mut until_next = gaps.next_gap();
        for span in self.maskable {
            let (mut at, end) = (span.at, span.range().end);
            while at < end {
                let word_end = if let Some(words) = &masking.words {
                    let breaks = |&next: &usize| {
                        self.starts_word(words, next, ids[next].into()) || is_special(ids[next - 1])
                    };
                    (at + 1..end).find(breaks).unwrap_or(end)
                } else {
                    let skipped = until_next.min(end - at - 1);
                    (at, until_next) = (at + skipped, until_next - skipped);
                    at + 1
                };
                if until_next == 0 {
                    for token in at..word_end {
                        if !is_special(ids[token]) {
                            labels[token] = ids[token];
                            ids[token] = self.disguise(ids[token], random)?;
                        }
                    }
                    until_next = gaps.next_gap();
                } else {
                    until_next -= 1;
                }
                at = word_end;
            }
        }
        Ok(())
    }

    fn starts_word(&self, words: &Words, token: usize, id: i64) -> bool {
        let marked = usize::try_from(id).is_ok_and(|id| words.starts.get(id) == Some(&true));
        let detached = |offsets: &[[i64; 2]]| {
            let [start, end] = offsets[token - 1];
            let earliest = if words.split_overlaps { end } else { start };
            !(earliest..=end).contains(&offsets[token][0])
        };
        marked || self.offsets.is_some_and(detached)
    }

    /// Returns what a chosen token becomes: the mask id, a random id, or its own id.
    fn disguise<T: Element>(&self, id: T, random: &mut Random) -> Result<T> {
        let masking = self.masking;
        let value = match random.unit() {
            draw if draw < masking.mask_share => masking.mask_id.into(),
            draw if draw < masking.mask_share + masking.random_share => {
                random.below(masking.vocabulary as usize) as u64
            }
            _ => return Ok(id),
        };
        let (value, dtype) = (Number::Unsigned(value), self.dtype);
        match T::exactly(value) {
            (id, true) => Ok(id),
            _ => Err(Fault::DoesNotFit { value, dtype }.into()),
        }
    }
}
