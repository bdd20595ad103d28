//! Builds the tokenizer of `tk-encode`, and runs one text through it.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tk_encode::Result;
use tk_encode::piece_normalizers::{PrependScheme, WhitespaceMatch};
use tk_encode::pipeline::{
    EncodeOptions, Normalizer, PieceNormalizer, PostProcessor, PreTokenize, Token, Tokenizer,
    normalize_all,
};

use crate::added::{self, Added};
use crate::{doubts, model};

#[derive(Deserialize)]
struct TokenizerFile<'a> {
    added_tokens: Vec<Added>,
    normalizer: Value,
    pre_tokenizer: Value,
    post_processor: Value,
    #[serde(borrow)]
    model: &'a RawValue,
}

pub(crate) struct Pipeline {
    /// Every stage but the templates. An id that it gives from `id_count` on is made up, and puts
    /// the text in doubt.
    pub tokenizer: Tokenizer,
    pub templates: PostProcessor,
    pub added: Vec<Added>,
    pub byte_level: bool,
    pub id_count: u32,
}

impl Pipeline {
    pub fn load(json: &str) -> Result<Self> {
        let file: TokenizerFile = serde_json::from_str(json)?;
        doubts::require_known_splits(&file.pre_tokenizer)?;
        let kind = model::kind(file.model.get())?;
        let mut config = json!({
            "normalizer": file.normalizer,
            "pre_tokenizer": file.pre_tokenizer,
            "post_processor": file.post_processor,
            "model": {"type": kind},
        });
        tk_convert::canonicalize_value(&mut config)?;
        let byte_level = config["model"]["byte_level"] == true;
        // `tk-serialize` would round the scores of a Unigram model and renumber the added tokens,
        // so it reads only the other stages.
        config["model"] = json!({"type": "WordLevel", "vocab": {}, "unk_token": ""});
        let stages = tk_serialize::from_json(&config.to_string())?;

        let added = file.added_tokens;
        let counts = added.iter().map(|token| token.id.saturating_add(1));
        let id_count = counts.fold(0, u32::max);
        let (model, id_count) = model::build(&kind, file.model.get(), byte_level, id_count)?;
        let normalizers = stages.get_normalizers();
        let word_starts = stages.get_piece_normalizer();
        let tokenizer = Tokenizer::from_parts(
            added::matcher(&added, normalizers, id_count)?,
            (normalizers.iter().map(copy_of_normalizer)).collect::<Result<_>>()?,
            word_starts.map(copy_of_word_starts).transpose()?,
            stages.get_pre_tokenizer().clone(),
            model,
            PostProcessor::default(),
            None,
            Default::default(),
            None,
            None,
        );
        let templates = stages.get_post_processor();
        Ok(Self {
            tokenizer,
            templates: PostProcessor::new(templates.single().clone(), templates.pair().clone())?,
            added,
            byte_level,
            id_count,
        })
    }

    /// Returns the ids of `text` without the special tokens around it, or `None` if they are in
    /// doubt.
    pub fn encode(&self, text: &str, split_special_tokens: bool) -> Option<Vec<Token>> {
        if doubts::may_differ(&self.tokenizer, text).ok()? {
            return None;
        }
        let options = EncodeOptions::no_specials().with_encode_special_tokens(split_special_tokens);
        let mut ids = Vec::with_capacity(text.len() / 3 + 8);
        self.tokenizer.encode_into(text, &options, &mut ids).ok()?;
        let highest = ids.iter().map(|token| token.id()).fold(0, u32::max);
        (highest < self.id_count).then_some(ids)
    }

    /// Returns `text` as it is normalized, and the length in bytes of each word that the model
    /// would get if there were no added tokens.
    pub fn split(&self, text: &str) -> Result<(String, Vec<usize>)> {
        let normalized = normalize_all(self.tokenizer.get_normalizers(), text)?.into_owned();
        let (marked, mut words) = (self.with_word_starts(&normalized), Vec::new());
        if !marked.is_empty() {
            let splitter = self.tokenizer.get_pre_tokenizer();
            splitter.pre_tokenize(&marked, &mut Default::default(), &mut words)?;
        }
        let lengths = words.iter().map(|word| word.range().len());
        Ok((normalized, lengths.collect()))
    }

    /// Returns `text` with the `▁` or the leading space that is written before it is split.
    fn with_word_starts(&self, text: &str) -> String {
        let after = |mark: char, word: &str| match word.is_empty() || word.starts_with(mark) {
            true => word.to_owned(),
            false => format!("{mark}{word}"),
        };
        let metaspace = match self.tokenizer.get_piece_normalizer() {
            Some(PieceNormalizer::Metaspace(metaspace)) => metaspace,
            Some(_) => return after(' ', text),
            None => return text.to_owned(),
        };
        let mark = metaspace.delimiter();
        let replaced = text.replace(' ', &mark.to_string());
        match (metaspace.whitespace_match(), metaspace.prepend()) {
            (WhitespaceMatch::AnyUnicode, _) => {
                text.split_whitespace().map(|it| after(mark, it)).collect()
            }
            (_, PrependScheme::Never) => replaced,
            _ => after(mark, &replaced),
        }
    }
}

/// Clones a normalizer. Each kind implements `Clone`, but the enum of them does not.
fn copy_of_normalizer(normalizer: &Normalizer) -> Result<Normalizer> {
    use Normalizer::*;
    Ok(match normalizer {
        Bert(step) => Bert(*step),
        ByteLevel(step) => ByteLevel(step.clone()),
        Lowercase(step) => Lowercase(*step),
        NFC(step) => NFC(*step),
        NFD(step) => NFD(*step),
        NFKC(step) => NFKC(*step),
        NFKD(step) => NFKD(*step),
        Nmt(step) => Nmt(*step),
        Precompiled(step) => Precompiled(step.clone()),
        Prepend(step) => Prepend(step.clone()),
        Replace(step) => Replace(step.clone()),
        Strip(step) => Strip(*step),
        StripAccents(step) => StripAccents(step.clone()),
        other => return Err(format!("it has the step {other:?}").into()),
    })
}

fn copy_of_word_starts(word_starts: &PieceNormalizer) -> Result<PieceNormalizer> {
    use PieceNormalizer::*;
    Ok(match word_starts {
        Metaspace(step) => Metaspace(step.clone()),
        PrefixSpace(step) => PrefixSpace(step.clone()),
        other => return Err(format!("it has the step {other:?}").into()),
    })
}
