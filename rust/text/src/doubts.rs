//! Finds where `tk-encode` may differ from `tokenizers` 0.x in a way that no check of a single
//! character shows.

use serde_json::Value;
use tk_encode::Result;
use tk_encode::piece_normalizers::PrependScheme;
use tk_encode::pipeline::{Normalize, Normalizer, PieceNormalizer, Tokenizer, normalize_all};

/// A `Precompiled` normalizer looks up a grapheme as a whole only if it has at most so many bytes.
const SHORT_GRAPHEME: usize = 5;

/// Refuses the pre-tokenizers that the engine mistakes for others. It runs every variant of GPT-4's
/// pattern that takes several digits as if it took three, and it skips any step that follows the
/// three of DeepSeek.
pub(crate) fn require_known_splits(pre_tokenizer: &Value) -> Result<()> {
    let steps = match &pre_tokenizer["pretokenizers"] {
        Value::Array(steps) => &steps[..],
        _ => &[],
    };
    steps.iter().try_for_each(require_known_splits)?;
    let pattern = pre_tokenizer["pattern"]["Regex"]
        .as_str()
        .unwrap_or_default();
    let is_variant = |digits| pattern.contains(&format!(r"]?\p{{L}}+|\p{{N}}{digits}| ?[^"));
    let splits = steps
        .iter()
        .filter(|step| step["type"] != "ByteLevel" || step["use_regex"] == true);
    let is_longer = splits.count() > 3 && steps[0]["pattern"]["Regex"] == r"\p{N}{1,3}";
    match is_variant("{1,2}") || is_variant("+") || is_longer {
        true => Err("it splits words by a pattern that the engine mistakes for another".into()),
        false => Ok(()),
    }
}

/// Returns whether the tokenizer might give other ids for `text`, although it treats each character
/// as the engine does.
pub(crate) fn may_differ(tokenizer: &Tokenizer, text: &str) -> Result<bool> {
    let normalizers = tokenizer.get_normalizers();
    if let Some(PieceNormalizer::Metaspace(metaspace)) = tokenizer.get_piece_normalizer()
        && metaspace.prepend() == PrependScheme::First
        && loses_its_start(normalizers, text)?
    {
        return Ok(true);
    }
    for (at, step) in normalizers.iter().enumerate() {
        if matches!(step, Normalizer::Precompiled(_))
            && !text.is_ascii()
            && depends_on_graphemes(step, &normalize_all(&normalizers[..at], text)?)?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns whether normalizing may remove the first character of `text`. The tokenizer then no
/// longer takes the first word for the first, and writes no `▁` before it.
fn loses_its_start(normalizers: &[Normalizer], text: &str) -> Result<bool> {
    let start = |bytes| normalize_all(normalizers, &text[..text.ceil_char_boundary(bytes)]);
    let first = start(1)?;
    Ok(!text.is_empty() && (first.is_empty() || !start(64)?.starts_with(&*first)))
}

/// Returns whether the result of a `Precompiled` step may depend on the version of Unicode's rules
/// for graphemes.
///
/// The rules that look beyond two characters have changed, and each involves a character of three
/// bytes. So only a short grapheme with such a character can end elsewhere in another version, and
/// that matters only if it is normalized otherwise than its parts are. For example, U+00A0 U+09CD
/// becomes one space, unless the consonant after it belongs to the same grapheme.
fn depends_on_graphemes(step: &Normalizer, text: &str) -> Result<bool> {
    for ((start, first), second) in text.char_indices().zip(text.chars().skip(1)) {
        let (first, second) = (first.len_utf8(), second.len_utf8());
        if first.max(second) < 3 || first + second > SHORT_GRAPHEME {
            continue;
        }
        let pair = &text[start..start + first + second];
        let whole = step.normalize(pair)?;
        if whole != pair
            && whole != step.normalize(&pair[..first])? + step.normalize(&pair[first..])?
        {
            return Ok(true);
        }
    }
    Ok(false)
}
