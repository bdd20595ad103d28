//! Finds the tokens that lie in given spans of a text.
//!
//! The engine gives no offsets. But if the tokens spell out the text exactly, the offsets follow
//! from the tokens' lengths.

use std::ops::Range;

use tk_encode::pipeline::Token;

use crate::model::byte_of;
use crate::pipeline::Pipeline;

struct Spelling {
    bytes: Vec<u8>,
    is_added: bool,
}

/// The bytes of text that each token stands for, indexed by id.
pub(crate) struct Spellings(Vec<Spelling>);

impl Spellings {
    pub fn of(pipeline: &Pipeline) -> Self {
        let spell = |id| {
            let token = pipeline.tokenizer.id_to_token(id).unwrap_or_default();
            let bytes = match (pipeline.byte_level, fallback_byte(&token)) {
                (true, _) => token.chars().filter_map(byte_of).collect(),
                (false, Some(byte)) => vec![byte],
                (false, None) => token.replace('▁', " ").into_bytes(),
            };
            let is_added = false;
            Spelling { bytes, is_added }
        };
        let mut spellings: Vec<_> = (0..pipeline.id_count).map(spell).collect();
        for token in &pipeline.added {
            spellings[token.id as usize] = Spelling {
                bytes: token.content.clone().into_bytes(),
                is_added: true,
            };
        }
        Self(spellings)
    }

    /// Returns 1 for each token that overlaps one of `spans`, and 0 for the others. The spans are
    /// in order and count characters. Returns `None` if the tokenizer's own offsets might give a
    /// different mask.
    pub fn mask(&self, text: &str, ids: &[Token], spans: &[(usize, usize)]) -> Option<Vec<u8>> {
        let spans = in_bytes(text, spans)?;
        let overlaps = |start: usize, end: usize| {
            let next = spans.partition_point(|span| span.end <= start);
            spans.get(next).is_some_and(|span| span.start < end)
        };
        let (mut start, mut may_add_space) = (0, true);
        let mut mask = Vec::with_capacity(ids.len());
        for id in ids {
            let spelling = self.0.get(id.id() as usize)?;
            let rest = &text.as_bytes()[start..];
            let bytes = match &spelling.bytes[..] {
                bytes if rest.starts_with(bytes) => bytes,
                [b' ', bytes @ ..] if may_add_space && rest.starts_with(bytes) => bytes,
                _ => return None,
            };
            // A space that the tokenizer added belongs to the character after it.
            let end = start + bytes.len().max(1);
            // Some tokenizers leave a token's spaces out of its offsets.
            let leading = bytes.iter().take_while(|&&byte| byte == b' ').count();
            let trailing = bytes.iter().rev().take_while(|&&it| it == b' ').count();
            let (first, last) = (start + leading, end - trailing);
            let is_inside = overlaps(start, end);
            // With such a tokenizer, a token of only spaces covers either no character or the first
            // one of the next word. The mask must be the same in each case.
            let differs = |least: usize| is_inside != overlaps(first, last.max(first + least));
            if leading + trailing > 0 && (differs(0) || differs(1)) {
                return None;
            }
            mask.push(is_inside.into());
            (start, may_add_space) = (start + bytes.len(), spelling.is_added);
        }
        (start == text.len()).then_some(mask)
    }
}

/// Returns the byte that a byte-fallback token such as `<0x0A>` stands for.
fn fallback_byte(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

/// Converts `spans` from characters to bytes of `text`. Returns `None` if they overlap or are out
/// of order.
fn in_bytes(text: &str, spans: &[(usize, usize)]) -> Option<Vec<Range<usize>>> {
    let (mut characters, mut bytes) = (0, 0);
    let mut advance_to = |target: usize| {
        let mut rest = text[bytes..].char_indices();
        let step = rest.nth(target.checked_sub(characters)?);
        (characters, bytes) = (target, step.map_or(text.len(), |(step, _)| bytes + step));
        Some(bytes)
    };
    (spans.iter())
        .map(|&(start, end)| Some(advance_to(start)?..advance_to(end)?))
        .collect()
}
