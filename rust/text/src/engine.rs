//! Encodes texts, pairs, completions and chats into token ids.

use std::collections::BTreeSet;
use std::iter::repeat_n;
use std::panic::catch_unwind;
use std::sync::OnceLock;

use serde::Deserialize;
use tk_encode::Result;
use tk_encode::pipeline::Token;

use crate::characters::Characters;
use crate::pipeline::Pipeline;
use crate::spans::Spellings;
use crate::truncation::Truncation;

/// A text in doubt that has more bytes than this goes to the `StandIn`.
const LONG_TEXT: usize = 1 << 16;

/// A function that gives the tokenizer's own ids for one long text, without truncation or special
/// tokens around it. Unlike a whole row, such a text can be encoded in bounded memory. If the
/// function returns `None`, the row stays in doubt.
pub type StandIn<'a> = dyn FnMut(&str) -> Option<Vec<u32>> + 'a;

/// A row to encode. Its kind decides the *marks*, which are one extra number for each token.
pub enum Row<'a> {
    /// A single text, which gets no marks.
    Text(&'a str),
    /// A pair of texts, whose marks are the type ids.
    Pair(&'a str, &'a str),
    /// A prompt and its completion. The marks are 1 from the first token at which the ids of the
    /// joined text differ from those of the prompt alone.
    Completion(&'a str, &'a str),
    /// A rendered chat and spans of its characters. The marks are 1 for tokens that overlap a span.
    Chat(&'a str, &'a [(usize, usize)]),
}

#[derive(Deserialize)]
pub struct Options {
    add_special_tokens: bool,
    split_special_tokens: bool,
    truncation: Option<Truncation>,
    /// The text to append to a completion that does not already end with it.
    pub end_of_text: Option<String>,
}

/// The values and offsets of an Arrow list array, with ids of the type `T`.
#[derive(Default)]
pub struct Encoded<T> {
    pub ids: Vec<T>,
    pub marks: Vec<u8>,
    pub offsets: Vec<i32>,
    /// The rows that were left empty, for the tokenizer itself to encode.
    pub doubtful: Vec<usize>,
    /// The characters that have no verdict yet. The ids can be relied on only if all of these turn
    /// out to be trusted.
    pub unchecked: BTreeSet<char>,
}

pub struct Engine {
    pipeline: Pipeline,
    characters: Characters,
    spellings: OnceLock<Spellings>,
}

impl Engine {
    /// Loads an engine from the JSON that `tokenizers.Tokenizer.to_str` gives. The truncation and
    /// padding settings in the JSON are ignored.
    pub fn load(json: &str) -> Result<Self> {
        let pipeline = catch_unwind(|| Pipeline::load(json));
        Ok(Self {
            pipeline: pipeline.map_err(|_| "loading it panicked")??,
            characters: Characters::new(),
            spellings: OnceLock::new(),
        })
    }

    /// Returns one more than the highest id.
    pub fn id_count(&self) -> u32 {
        self.pipeline.id_count
    }

    pub fn is_byte_level(&self) -> bool {
        self.pipeline.byte_level
    }

    /// Records the verdicts on characters that the caller has checked. A row that holds one of
    /// `doubted` is in doubt from then on.
    pub fn record(&self, trusted: &str, doubted: &str) {
        self.characters.record(trusted, doubted);
    }

    /// Returns `text` as it is normalized, and the length in bytes of each of its words.
    pub fn split(&self, text: &str) -> Option<(String, Vec<usize>)> {
        self.pipeline.split(text).ok()
    }

    /// Encodes `rows`. A row that is in doubt, or has an id that does not fit `T`, is left empty
    /// and listed in `doubtful`.
    pub fn encode<T>(
        &self,
        rows: &[Row],
        options: &Options,
        stand_in: &mut StandIn,
    ) -> Result<Encoded<T>>
    where
        T: TryFrom<u32> + Default,
    {
        let mut run = Run {
            engine: self,
            options,
            stand_in,
            unchecked: BTreeSet::new(),
        };
        let mut encoded = Encoded::default();
        encoded.offsets.push(0);
        let fits = |id: u32| T::try_from(id).is_ok();
        for (number, row) in rows.iter().enumerate() {
            match run.row(row) {
                Some((ids, marks)) if fits(ids.iter().map(|it| it.id()).fold(0, u32::max)) => {
                    let narrowed = ids.iter().map(|it| it.id().try_into().unwrap_or_default());
                    encoded.ids.extend(narrowed);
                    encoded.marks.extend(marks);
                }
                _ => encoded.doubtful.push(number),
            }
            let end = encoded.ids.len().try_into();
            (encoded.offsets).push(end.map_err(|_| "a row has over 2 billion tokens")?);
        }
        encoded.ids.shrink_to_fit();
        encoded.marks.shrink_to_fit();
        encoded.unchecked = run.unchecked;
        Ok(encoded)
    }

    fn spellings(&self) -> &Spellings {
        // The spellings are built before `get_or_init`, because a fork during its closure would
        // leave the cell locked in the child.
        self.spellings.get().unwrap_or_else(|| {
            let spellings = Spellings::of(&self.pipeline);
            self.spellings.get_or_init(|| spellings)
        })
    }
}

type Ids = Vec<Token>;
type Marked = (Ids, Vec<u8>);

/// The state of one call of `encode`. Its methods return `None` for a row that is in doubt.
struct Run<'a, 'b> {
    engine: &'a Engine,
    options: &'a Options,
    stand_in: &'a mut StandIn<'b>,
    unchecked: BTreeSet<char>,
}

impl Run<'_, '_> {
    fn row(&mut self, row: &Row) -> Option<Marked> {
        let truncation = self.options.truncation.as_ref();
        match *row {
            Row::Text(text) => Some((self.whole(text, None, truncation)?.0, Vec::new())),
            Row::Pair(first, second) => self.whole(first, Some(second), truncation),
            Row::Completion(prompt, completion) => {
                let end = self.options.end_of_text.as_deref().unwrap_or_default();
                let end = if completion.ends_with(end) { "" } else { end };
                let (alone, _) = self.whole(prompt, None, None)?;
                let (ids, _) = self.whole(&[prompt, completion, end].concat(), None, None)?;
                let shared = alone.iter().zip(&ids).take_while(|(a, b)| a == b).count();
                let mask = (0..ids.len()).map(|at| (at >= shared).into()).collect();
                Some((cut(ids, truncation), cut(mask, truncation)))
            }
            Row::Chat(text, spans) => {
                let ids = self.bare(text)?;
                let mask = self.engine.spellings().mask(text, &ids, spans)?;
                Some((cut(ids, truncation), cut(mask, truncation)))
            }
        }
    }

    /// Returns what calling the tokenizer would: the ids and, for a pair, the type ids.
    fn whole(
        &mut self,
        first: &str,
        second: Option<&str>,
        truncation: Option<&Truncation>,
    ) -> Option<Marked> {
        let templates = &self.engine.pipeline.templates;
        let is_pair = second.is_some();
        let (template, mut second) = match second {
            Some(second) => (templates.pair(), self.bare(second)?),
            None => (templates.single(), Vec::new()),
        };
        let mut first = self.bare(first)?;
        let [prefix, infix, suffix] = match self.options.add_special_tokens {
            true => [&*template.prefix, &*template.infix, &*template.suffix],
            false => [&[][..]; 3],
        };
        if let Some(truncation) = truncation {
            let added = prefix.len() + infix.len() + suffix.len();
            let shares = truncation.shares(first.len(), second.len(), added)?;
            truncation.cut(&mut first, shares.0);
            truncation.cut(&mut second, shares.1);
        }
        let mut type_ids = Vec::new();
        if is_pair {
            type_ids.extend(prefix.iter().map(|special| special.1));
            type_ids.extend(repeat_n(template.a_type_id, first.len()));
            type_ids.extend(infix.iter().map(|special| special.1));
            type_ids.extend(repeat_n(template.b_type_id?, second.len()));
            type_ids.extend(suffix.iter().map(|special| special.1));
        }
        let mut ids = first;
        ids.splice(..0, prefix.iter().map(|special| special.0));
        ids.extend(infix.iter().map(|special| special.0));
        ids.extend(second);
        ids.extend(suffix.iter().map(|special| special.0));
        Some((ids, type_ids))
    }

    /// Returns the ids of `text`, without truncation and without the special tokens around it.
    fn bare(&mut self, text: &str) -> Option<Ids> {
        let (engine, splits) = (self.engine, self.options.split_special_tokens);
        if engine.characters.admit(text, &mut self.unchecked)
            && let Some(ids) = engine.pipeline.encode(text, splits)
        {
            return Some(ids);
        }
        let ids = (text.len() > LONG_TEXT).then(|| (self.stand_in)(text))??;
        Some(ids.into_iter().map(Token::from).collect())
    }
}

fn cut<T>(mut values: Vec<T>, truncation: Option<&Truncation>) -> Vec<T> {
    if let Some(truncation) = truncation {
        truncation.cut(&mut values, truncation.max_length);
    }
    values
}
