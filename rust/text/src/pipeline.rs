//! Runs one text through the stages of `tk-encode`, in the order that `tokenizers` 0.x uses.
//!
//! The loop that comes with `tk-encode` is not used. It writes `▁` before it looks for normalized
//! added tokens, which gives different ids, and it takes a lock that a fork could leave held.

use std::borrow::Cow;

use ahash::AHashMap;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tk_encode::Result;
use tk_encode::normalizers::metaspace::{MetaspaceNormalizer, PrependBehavior};
use tk_encode::pipeline::{
    Model, Normalizer, NormalizerChain, PipelineModel, PipelineModelScratch, PipelineNormalizer,
    PipelinePostProcessor, PipelineToken, PipelineTokenizer, PreTokenizer, PreTokenizerScratch,
    Segment, Span, SpecialSegmentIterator, normalize_all,
};
use tk_encode::vocab::bucket_added_vocabulary::{AddedToken, AddedVocabulary};

use crate::model;

#[derive(Deserialize)]
struct TokenizerFile<'a> {
    added_tokens: Vec<Added>,
    normalizer: Value,
    pre_tokenizer: Value,
    post_processor: Value,
    #[serde(borrow)]
    model: &'a RawValue,
}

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

pub(crate) struct Pipeline {
    /// The normalizers, the pre-tokenizer and the templates, held in a tokenizer with an empty
    /// model.
    stages: PipelineTokenizer,
    /// The step in which the pre-tokenizer marks the starts of words, with `▁` or a leading space,
    /// before it splits a text.
    word_starts: Option<MetaspaceNormalizer>,
    matcher: AddedVocabulary,
    /// The sorted ids of the added tokens that the engine may match differently from the tokenizer.
    doubtful: Vec<u32>,
    pub added: Vec<Added>,
    pub model: PipelineModel,
    pub byte_level: bool,
    pub id_count: u32,
}

/// A thread's buffers, and its cache of words.
pub(crate) struct Scratch {
    model: PipelineModelScratch,
    splitter: PreTokenizerScratch,
    words: Vec<Span>,
}

impl Pipeline {
    pub fn load(json: &str) -> Result<Self> {
        let mut file: TokenizerFile = serde_json::from_str(json)?;
        let adds_space = file.pre_tokenizer["type"] == "ByteLevel"
            && file.pre_tokenizer["add_prefix_space"].take() == true;
        let kind = model::kind(file.model.get())?;
        let mut config = json!({
            "normalizer": file.normalizer,
            "pre_tokenizer": file.pre_tokenizer,
            "post_processor": file.post_processor,
            "model": {"type": kind},
        });
        tk_convert::canonicalize_value(&mut config)?;
        let byte_level = config["model"]["byte_level"] == true;
        config["model"] = json!({"type": "WordLevel", "vocab": {}, "unk_token": ""});
        let stages = tk_serialize::from_json(&config.to_string())?;

        let word_starts = match stages.get_normalizers().last() {
            Some(PipelineNormalizer::Metaspace(metaspace)) => Some(metaspace.clone()),
            _ => adds_space.then(|| MetaspaceNormalizer::new(' ', PrependBehavior::Always, false)),
        };
        let added = file.added_tokens;
        let counts = added.iter().map(|token| token.id.saturating_add(1));
        let (model, id_count) = model::build(
            &kind,
            file.model.get(),
            byte_level,
            counts.fold(0, u32::max),
        )?;
        Ok(Self {
            matcher: matcher(&added, normalizers(&stages))?,
            doubtful: doubtful(&added),
            stages,
            word_starts,
            added,
            model,
            byte_level,
            id_count,
        })
    }

    pub fn templates(&self) -> &PipelinePostProcessor {
        self.stages.get_post_processor()
    }

    pub fn new_scratch(&self) -> Scratch {
        Scratch {
            model: self.model.init_scratch(),
            splitter: PreTokenizerScratch::default(),
            words: Vec::new(),
        }
    }

    /// Returns the ids of `text` without the special tokens around it, or `None` if they are in
    /// doubt.
    pub fn encode(
        &self,
        text: &str,
        split_special_tokens: bool,
        scratch: &mut Scratch,
    ) -> Option<Vec<PipelineToken>> {
        let trusted = |id| {
            let is_doubtful = self.doubtful.binary_search(&id).is_ok();
            (!is_doubtful).then(|| PipelineToken::from(id))
        };
        let mut ids = Vec::with_capacity(text.len() / 3 + 8);
        for raw in SpecialSegmentIterator::new(text, &self.matcher, false, split_special_tokens) {
            let (text, start) = match raw {
                Segment::Text { text, input_offset } => (text, input_offset),
                Segment::SpecialToken(id) => {
                    ids.push(trusted(id)?);
                    continue;
                }
            };
            let text = normalize_all(normalizers(&self.stages), text, start).ok()?;
            for part in
                SpecialSegmentIterator::new(&text, &self.matcher, true, split_special_tokens)
            {
                match part {
                    Segment::SpecialToken(id) => ids.push(trusted(id)?),
                    Segment::Text { text, input_offset } => {
                        let text = self.split(text, start + input_offset, scratch)?;
                        let Scratch { model, words, .. } = scratch;
                        (self.model.tokenize_spans(&text, words, model, &mut ids)).ok()?;
                    }
                }
            }
        }
        Some(ids)
    }

    /// Returns the length in bytes of each word that the model would get if there were no added
    /// tokens.
    pub fn word_lengths(&self, text: &str, scratch: &mut Scratch) -> Option<Vec<usize>> {
        let text = normalize_all(normalizers(&self.stages), text, 0).ok()?;
        self.split(&text, 0, scratch)?;
        let words = scratch.words.iter();
        Some(words.map(|word| word.range().len()).collect())
    }

    /// Splits `text` into words, which it leaves in `scratch` as ranges. Returns the text that the
    /// ranges refer to, in which `word_starts` has been applied.
    fn split<'a>(
        &self,
        text: &'a str,
        start: usize,
        scratch: &mut Scratch,
    ) -> Option<Cow<'a, str>> {
        let text = match &self.word_starts {
            Some(word_starts) => word_starts.normalize(text, start).ok()?,
            None => Cow::Borrowed(text),
        };
        // The ranges have 32 bits and the model does not check them, so a longer text is refused.
        u32::try_from(text.len()).ok()?;
        scratch.words.clear();
        let splitter = self.stages.get_pre_tokenizer();
        (splitter.pre_tokenize(&text, &mut scratch.splitter, &mut scratch.words)).ok()?;
        Some(text)
    }
}

/// Returns the tokenizer's own normalizers. A trailing `Metaspace` is left out, because it stands
/// for the first half of the pre-tokenizer and is run by `split`.
fn normalizers(stages: &PipelineTokenizer) -> &[PipelineNormalizer] {
    match stages.get_normalizers() {
        [own @ .., PipelineNormalizer::Metaspace(_)] => own,
        own => own,
    }
}

fn matcher(added: &[Added], normalizers: &[PipelineNormalizer]) -> Result<AddedVocabulary> {
    let ids: AHashMap<_, _> = added.iter().map(|it| (&*it.content, it.id)).collect();
    let tokens = added.iter().map(|token| AddedToken {
        content: token.content.clone(),
        // A single-word token is matched anywhere, and a match then puts the row in doubt.
        single_word: false,
        lstrip: token.lstrip,
        rstrip: token.rstrip,
        normalized: token.normalized,
        special: token.special,
    });
    let mut matcher = AddedVocabulary::new();
    let id_of = |content: &str| ids.get(content).copied();
    matcher.add_tokens(tokens, 0, id_of, Some(&NormalizerChain(normalizers)))?;
    Ok(matcher)
}

/// Returns the sorted ids of the added tokens that put a row in doubt.
fn doubtful(added: &[Added]) -> Vec<u32> {
    // The tokenizer finds a token that starts with whitespace even in the spaces that an `rstrip`
    // token before it has stripped.
    let is_spaced = |token: &Added| token.content.starts_with(char::is_whitespace);
    let any_is_spaced = added.iter().any(is_spaced);
    let doubtful = (added.iter()).filter(|it| it.single_word || (it.rstrip && any_is_spaced));
    let mut ids: Vec<_> = doubtful.map(|token| token.id).collect();
    ids.sort_unstable();
    ids
}
