//! Builds the engine's model from the `model` of a `tokenizer.json`.

use serde::Deserialize;
use tk_encode::Result;
use tk_encode::models::bpe::{BPE, BpeConfig, Merges, Vocab};
use tk_encode::models::unigram::Unigram;
use tk_encode::models::wordlevel::WordLevel;
use tk_encode::models::wordpiece::{WordPiece, WordPieceConfig};
use tk_encode::pipeline::Model;

/// The fields of all four kinds of model. `V` is the type of the vocabulary.
#[derive(Deserialize)]
struct Fields<V> {
    vocab: V,
    #[serde(default)]
    merges: Merges,
    unk_token: Option<String>,
    unk_id: Option<u32>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    max_input_chars_per_word: Option<usize>,
    dropout: Option<f32>,
    #[serde(default)]
    fuse_unk: bool,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

pub(crate) fn kind(json: &str) -> Result<String> {
    #[derive(Deserialize)]
    struct Tagged {
        r#type: String,
    }
    Ok(serde_json::from_str::<Tagged>(json)?.r#type)
}

/// Returns the model, and one more than its highest id or `id_count`, whichever is larger.
pub(crate) fn build(
    kind: &str,
    json: &str,
    byte_level: bool,
    id_count: u32,
) -> Result<(Model, u32)> {
    if kind == "Unigram" {
        let fields: Fields<Vec<(String, f64)>> = serde_json::from_str(json)?;
        let id_count = id_count.max(fields.vocab.len().try_into()?);
        let model = Unigram::from(fields.vocab, fields.unk_id, fields.byte_fallback)?;
        return Ok((Model::Unigram(model), id_count));
    }
    let fields: Fields<Vocab> = serde_json::from_str(json)?;
    let counts = fields.vocab.values().map(|id| id.saturating_add(1));
    let id_count = counts.fold(id_count, u32::max);
    let model = match kind {
        "BPE" => Model::BPE(bpe(fields, byte_level, id_count)?),
        "WordPiece" => {
            let mut config = WordPieceConfig::default();
            config.vocab = fields.vocab;
            config.unk_token = fields.unk_token.unwrap_or_default();
            config.continuing_subword_prefix = fields.continuing_subword_prefix.unwrap_or_default();
            config.max_input_chars_per_word = fields.max_input_chars_per_word;
            Model::WordPiece(WordPiece::from_config(config)?)
        }
        "WordLevel" => {
            let model = WordLevel::builder()
                .vocab(fields.vocab)
                .unk_token(fields.unk_token.unwrap_or_default());
            Model::WordLevel(model.build()?)
        }
        _ => return Err(format!("it has a model of the kind {kind}").into()),
    };
    Ok((model, id_count))
}

fn bpe(mut fields: Fields<Vocab>, byte_level: bool, id_count: u32) -> Result<BPE> {
    if byte_level {
        // The tokenizer never gives an entry outside the byte-level alphabet, but the engine would
        // take one such as "  " for "ĠĠ".
        fields.vocab.retain(|token, _| {
            token.chars().all(|it| byte_of(it).is_some())
                || Some(token) == fields.unk_token.as_ref()
        });
    } else if fields.byte_fallback {
        // The engine needs a token for every byte, so missing ones get made-up ids.
        for (byte, made_up) in (0..=u8::MAX).zip(id_count..u32::MAX) {
            fields
                .vocab
                .entry(format!("<{byte:#04X}>"))
                .or_insert(made_up);
        }
    }
    let mut config = BpeConfig::default();
    config.vocab = fields.vocab;
    config.merges = fields.merges;
    config.byte_level = byte_level;
    config.unk_token = fields.unk_token;
    config.continuing_subword_prefix = fields.continuing_subword_prefix;
    config.end_of_word_suffix = fields.end_of_word_suffix;
    config.fuse_unk = fields.fuse_unk;
    config.byte_fallback = fields.byte_fallback;
    config.ignore_merges = fields.ignore_merges;
    config.dropout = fields.dropout;
    BPE::from_config(config)
}

/// Returns the byte that `letter` stands for in a byte-level vocabulary. A visible byte of Latin-1
/// stands for itself, and the others follow in order from U+0100 on.
pub(crate) fn byte_of(letter: char) -> Option<u8> {
    let is_visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..);
    match u8::try_from(letter) {
        Ok(byte) => Some(byte).filter(is_visible),
        Err(_) => (0..=u8::MAX)
            .filter(|byte| !is_visible(byte))
            .nth(letter as usize - 0x100),
    }
}
