//! Builds the engine's matcher of added tokens.

use std::borrow::Cow;
use std::collections::HashMap;

use serde::Deserialize;
use tk_encode::Result;
use tk_encode::pipeline::{Normalizer, NormalizerChain, normalize_all};
use tk_encode::vocab::{AddedToken, AddedVocabulary};

#[derive(Deserialize)]
pub(crate) struct Added {
    pub id: u32,
    pub content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: bool,
    special: bool,
}

/// Returns the matcher of `added`. A token that the tokenizer may match differently gets a made-up
/// id from `id_count` on, so a text that holds it is in doubt.
pub(crate) fn matcher(
    added: &[Added],
    normalizers: &[Normalizer],
    id_count: u32,
) -> Result<AddedVocabulary> {
    let spellings = added.iter().map(|token| match token.normalized {
        true => normalize_all(normalizers, &token.content),
        false => Ok(Cow::from(&token.content)),
    });
    let spellings: Vec<_> = spellings.collect::<Result<_>>()?;
    let mut counts = HashMap::new();
    for (token, spelling) in added.iter().zip(&spellings) {
        *counts.entry((token.normalized, spelling)).or_insert(0) += 1;
    }
    let any_is_spaced = (spellings.iter()).any(|it| it.starts_with(char::is_whitespace));

    let mut ids = HashMap::new();
    for ((token, spelling), made_up) in added.iter().zip(&spellings).zip(id_count..u32::MAX) {
        // After a single-word token that is no word, the two go on searching at different places.
        let is_doubtful = token.single_word
            // The tokenizer finds a token that starts with whitespace even in the spaces that an
            // `rstrip` token before it has stripped.
            || (token.rstrip && any_is_spaced)
            // Among tokens that are normalized alike, such as "Ab" and "ab", it picks any one.
            || counts[&(token.normalized, spelling)] > 1;
        ids.insert(
            &*token.content,
            if is_doubtful { made_up } else { token.id },
        );
    }
    // No token is passed on as single-word, so such a token is found wherever it is spelled.
    let tokens = added.iter().map(|token| {
        AddedToken::from(&token.content, token.special)
            .lstrip(token.lstrip)
            .rstrip(token.rstrip)
            .normalized(token.normalized)
    });
    let mut matcher = AddedVocabulary::new();
    let id_of = |content: &str| ids.get(content).copied();
    matcher.add_tokens(tokens, 0, id_of, Some(&NormalizerChain(normalizers)))?;
    Ok(matcher)
}
