//! Builds the engine's model from the `model` of a `tokenizer.json`.
//!
//! The model is not loaded with `tk-serialize`, which would parse the vocabulary twice and round
//! the scores of a Unigram model.

use serde::Deserialize;
use tk_encode::Result;
use tk_encode::models::bpe::{BpeConfig, Merges, PipelineBPE, Vocab};
use tk_encode::models::unigram::Unigram;
use tk_encode::models::wordlevel::WordLevel;
use tk_encode::models::wordpiece::WordPiece;
use tk_encode::pipeline::PipelineModel;
use tk_encode::utils::byte_level::BYTES_CHAR_LOOKUP;

/// The fields of all four kinds of model. `V` is the type of the vocabulary.
#[derive(Deserialize)]
struct Fields<V> {
    vocab: V,
    #[serde(default)]
    merges: Merges,
    unk_token: Option<String>,
    unk_id: Option<usize>,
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
) -> Result<(PipelineModel, u32)> {
    if kind == "Unigram" {
        let fields: Fields<Vec<(String, f64)>> = serde_json::from_str(json)?;
        let id_count = id_count.max(fields.vocab.len().try_into()?);
        let model = Unigram::from(fields.vocab, fields.unk_id, fields.byte_fallback)?;
        return Ok((PipelineModel::Unigram(model), id_count));
    }
    let fields: Fields<Vocab> = serde_json::from_str(json)?;
    let counts = fields.vocab.values().map(|id| id.saturating_add(1));
    let id_count = counts.fold(id_count, u32::max);
    let model = match kind {
        "BPE" => PipelineModel::BPE(bpe(fields, byte_level, id_count)?),
        "WordPiece" => {
            let model = WordPiece::builder()
                .vocab(fields.vocab)
                .unk_token(fields.unk_token.unwrap_or_default())
                .continuing_subword_prefix(fields.continuing_subword_prefix.unwrap_or_default())
                .max_input_chars_per_word(fields.max_input_chars_per_word.unwrap_or_default());
            PipelineModel::WordPiece(model.build()?.try_into()?)
        }
        "WordLevel" => {
            let model = WordLevel::builder()
                .vocab(fields.vocab)
                .unk_token(fields.unk_token.unwrap_or_default());
            PipelineModel::WordLevel(model.build()?)
        }
        _ => return Err(format!("it has a model of the kind {kind}").into()),
    };
    Ok((model, id_count))
}

fn bpe(mut fields: Fields<Vocab>, byte_level: bool, id_count: u32) -> Result<PipelineBPE> {
    // The engine needs a token for every byte, so missing ones are made up here. Their ids lie
    // beyond the real ones, and a row that gets such an id is in doubt.
    for (byte, made_up) in (0..=u8::MAX).zip(id_count..u32::MAX) {
        let token = match (byte_level, fields.byte_fallback) {
            (true, _) => BYTES_CHAR_LOOKUP[usize::from(byte)].to_string(),
            (false, true) => format!("<{byte:#04X}>"),
            (false, false) => break,
        };
        fields.vocab.entry(token).or_insert(made_up);
    }
    PipelineBPE::from_config(BpeConfig {
        vocab: fields.vocab,
        merges: fields.merges,
        byte_level,
        unk_token: fields.unk_token,
        continuing_subword_prefix: fields.continuing_subword_prefix,
        end_of_word_suffix: fields.end_of_word_suffix,
        fuse_unk: fields.fuse_unk,
        byte_fallback: fields.byte_fallback,
        ignore_merges: fields.ignore_merges,
        dropout: fields.dropout,
        ..BpeConfig::default()
    })
}
