//! Encodes texts, pairs, completions and chats into token ids.

use std::collections::BTreeSet;
use std::panic::catch_unwind;
use std::sync::{Mutex, OnceLock};

use serde::Deserialize;
use tk_encode::pipeline::PipelineToken;
use tk_encode::{Result, TruncationDirection, TruncationParams, TruncationStrategy, truncate_pair};

use crate::characters::Characters;
use crate::pipeline::{Pipeline, Scratch};
use crate::spans::Spellings;

/// After a text of more bytes than this, the scratch buffers are freed instead of being reused.
const LONGEST_TO_RECYCLE: usize = 4 << 20;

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

#[derive(Deserialize)]
struct Truncation {
    max_length: usize,
    #[serde(with = "Direction")]
    direction: TruncationDirection,
    #[serde(with = "Strategy")]
    strategy: TruncationStrategy,
}

#[derive(Deserialize)]
#[serde(remote = "TruncationDirection", rename_all = "snake_case")]
enum Direction {
    Left,
    Right,
}

#[derive(Deserialize)]
#[serde(remote = "TruncationStrategy", rename_all = "snake_case")]
enum Strategy {
    LongestFirst,
    OnlyFirst,
    OnlySecond,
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
    idle: Mutex<Vec<Scratch>>,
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
            idle: Mutex::default(),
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

    /// Returns the length in bytes of each word that `text` is split into.
    pub fn word_lengths(&self, text: &str) -> Option<Vec<usize>> {
        let mut scratch = self.scratch();
        let lengths = self.pipeline.word_lengths(text, &mut scratch);
        self.recycle(scratch);
        lengths
    }

    /// Encodes `rows`. A row that is in doubt, or has an id that does not fit `T`, is left empty
    /// and listed in `doubtful`.
    pub fn encode<T>(&self, rows: &[Row], options: &Options) -> Result<Encoded<T>>
    where
        T: TryFrom<u32> + Default,
    {
        let mut run = Run {
            engine: self,
            options,
            scratch: self.scratch(),
            unchecked: BTreeSet::new(),
            longest: 0,
        };
        let mut encoded = Encoded::default();
        encoded.offsets.push(0);
        let fits = |id: u32| id < self.id_count() && T::try_from(id).is_ok();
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
        if run.longest <= LONGEST_TO_RECYCLE {
            self.recycle(run.scratch);
        }
        Ok(encoded)
    }

    fn scratch(&self) -> Scratch {
        let idle = self.idle.try_lock().ok().and_then(|mut idle| idle.pop());
        idle.unwrap_or_else(|| self.pipeline.new_scratch())
    }

    fn recycle(&self, scratch: Scratch) {
        if let Ok(mut idle) = self.idle.try_lock() {
            idle.push(scratch);
        }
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

type Ids = Vec<PipelineToken>;
type Marked = (Ids, Vec<u8>);

/// The state of one call of `encode`. Its methods return `None` for a row that is in doubt.
struct Run<'a> {
    engine: &'a Engine,
    options: &'a Options,
    scratch: Scratch,
    unchecked: BTreeSet<char>,
    longest: usize,
}

impl Run<'_> {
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
        let templates = self.engine.pipeline.templates();
        let (template, second) = match second {
            Some(second) => (&templates.pair, Some(self.bare(second)?)),
            None => (&templates.single, None),
        };
        let (first, is_pair) = (self.bare(first)?, second.is_some());
        let adds = self.options.add_special_tokens;
        if !is_pair && truncation.is_none() && (!adds || template.n_special() == 0) {
            return Some((first, Vec::new()));
        }
        let truncation = truncation.map(|it| TruncationParams {
            max_length: it.max_length,
            direction: it.direction,
            strategy: it.strategy,
            stride: 0,
        });
        let added = if adds { template.n_special() } else { 0 };
        let (first, second) = truncate_pair(first, second, truncation.as_ref(), added).ok()?;
        let encoding = match adds {
            true => template.post_process::<true>(first, second),
            false => template.post_process::<false>(first, second),
        };
        let type_ids = match (is_pair, encoding.type_ids()) {
            (true, Some(type_ids)) => type_ids.to_vec(),
            (true, None) => vec![0; encoding.len()],
            (false, _) => Vec::new(),
        };
        Some((encoding.ids().to_vec(), type_ids))
    }

    /// Returns the ids of `text`, without truncation and without the special tokens around it.
    fn bare(&mut self, text: &str) -> Option<Ids> {
        let Engine {
            pipeline,
            characters,
            ..
        } = self.engine;
        if !characters.admit(text, &mut self.unchecked) {
            return None;
        }
        self.longest = self.longest.max(text.len());
        pipeline.encode(text, self.options.split_special_tokens, &mut self.scratch)
    }
}

fn cut<T>(mut values: Vec<T>, truncation: Option<&Truncation>) -> Vec<T> {
    if let Some(truncation) = truncation {
        let excess = values.len().saturating_sub(truncation.max_length);
        match truncation.direction {
            TruncationDirection::Left => _ = values.drain(..excess),
            TruncationDirection::Right => values.truncate(truncation.max_length),
        }
    }
    values
}
