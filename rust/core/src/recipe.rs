//! Recipes, which say what outputs to make from a batch's columns. A recipe is built once for a
//! schema, and then used for every batch.
//!
//! Recipes come from padwise's Python code and not from the user, so an index that is out of range
//! in a recipe is a bug.

use serde::Deserialize;

use crate::{DType, Number};

#[derive(Debug, Clone, Deserialize)]
pub struct Recipe {
    pub groups: Vec<Group>,
    /// Whether nulls become padding. If not, they are errors.
    pub pad_nulls: bool,
    /// The most bytes that all outputs of a batch may take together.
    pub max_bytes: usize,
}

/// Inputs that share one grid, and the outputs made from them.
///
/// An input that is only copied may have features. An input that decides something about each
/// token, such as a gate, may not.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    /// The first input decides the grid. The others must have the same lengths.
    pub inputs: Vec<Input>,
    /// How lines are padded. With `None`, rows must be equally long and are stacked as they are.
    pub padding: Option<Padding>,
    /// The input whose zeros mark tokens that are padding already.
    pub stored_mask: Option<usize>,
    /// How to find the documents of a packed batch. It is `None` for other batches.
    pub documents: Option<Boundaries>,
    pub masking: Option<Masking>,
    /// The special tokens around a text that truncation must keep, if any.
    pub special_tokens: Option<SpecialTokens>,
    pub outputs: Vec<Output>,
    #[serde(default)]
    pub checks: Vec<Check>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Input {
    /// Each block adds one line for every row of the batch, made of its segments end to end.
    /// Most inputs are one block of one segment.
    pub blocks: Vec<Vec<Segment>>,
    /// The innermost levels of lists, which belong to one token. For example, a start and an end
    /// offset for each token form one level of size 2.
    pub features: Vec<Axis>,
    pub separator: Separator,
    /// Whether this input's nulls become padding, whatever `Recipe::pad_nulls` says.
    pub pad_nulls: bool,
    /// Whether truncation keeps one unbroken range of this input even where it keeps special tokens
    /// of the others. Stored positions need this, so that they have no jump.
    pub cut_whole: bool,
    /// Whether it holds stored positions, which must rise from each real token of a document to the
    /// next. A restart reveals a boundary that the recipe does not know of.
    pub must_rise: bool,
}

/// The size of one level of features.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Axis {
    /// The length of the batch's longest list. Shorter lists are padded.
    Longest,
    /// The length of the batch's first list, which all other lists must have too.
    Equal,
    #[serde(untagged)]
    Fixed(usize),
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Segment {
    pub column: usize,
    /// If set, this number replaces each of the column's values.
    pub constant: Option<i64>,
}

/// What a column holds at the token that a packed view appends to each document.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Separator {
    /// The document's last value.
    #[default]
    Repeat,
    /// The document's last value plus one.
    Increment,
    Value(i64),
    /// The id of the separator token.
    Token,
    /// The id of the separator token if the document's last label is a target, and `ignored`
    /// otherwise.
    Target {
        ignored: i64,
        /// The column of ids that a label must equal to be a target. Without this column, every
        /// label but `ignored` is a target.
        ids: Option<usize>,
    },
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Padding {
    pub max_length: Option<usize>,
    /// Whether to pad to `max_length` instead of the longest line.
    pub to_max_length: bool,
    /// The end that a line over `max_length` loses. `None` makes such a line an error.
    pub truncation: Option<Side>,
    pub side: Side,
    pub multiple: Option<usize>,
    /// Whether to put all lines end to end in one row.
    pub joined: bool,
    /// Whether to leave out the batch axis of that one row, so that `[1, n]` becomes `[n]`.
    pub flat: bool,
    /// Whether to pack the lines into few rows, each as wide as the padded batch would be. The
    /// lines must be plain lists.
    pub packed: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Left,
    #[default]
    Right,
}

/// The special tokens that a tokenizer puts around a text.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SpecialTokens {
    pub ids: Vec<i64>,
    /// How many special tokens the tokenizer puts at the end that truncation cuts.
    pub count: usize,
    /// The id of stored padding, which may lie between the special tokens and that end.
    pub pad_id: Option<i64>,
    /// The id that stands between the two texts of a pair.
    pub pair_separator: Option<i64>,
}

/// Where the documents of a packed batch start.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Boundaries {
    /// Each row is one document.
    Rows,
    /// Each piece of a packed view is one document.
    Pieces,
    /// This column lists the lengths of each row's documents.
    Column(usize),
    /// A document starts wherever the stored positions in this input restart.
    Positions(usize),
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Output {
    pub dtype: DType,
    pub pad: Number,
    pub content: Content,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// The values of an input.
    Values(usize),
    /// The values of an input, where the first input is not null.
    StoredMask(usize),
    /// 1 where an input has a token.
    Mask(usize),
    /// 1 where an input has a value. Unlike `Mask`, this output has the axes of the features.
    ValueMask(usize),
    /// Labels for next-token prediction. They are an input's values at each real token that follows
    /// another in the same row and document, and at which none of the inputs in `gates` is 0.
    NextTokens { input: usize, gates: Vec<usize> },
    /// Only padding, for [`Masking`] to write into.
    Blank,
    /// Counts the real tokens of each line or document, from this number. Without one, it counts
    /// from where stored positions restart, or else from 0.
    Positions(Option<i64>),
    /// The number of each token's document.
    DocumentIndex,
    /// Where each document starts in the flattened grid, then the grid's size.
    DocumentOffsets,
    /// The length of the longest document: a number, not a tensor.
    LongestDocument,
    /// Five numbers for each line: its length, then the start and end of each of the two ranges
    /// that truncation keeps.
    Kept,
}

/// A possible problem in a batch, about which the user gets a warning.
#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    /// Truncation left a line without a target in this output.
    CutTargets(usize),
    /// This output holds no target. If `shifted`, the first label of a row does not count.
    NoTarget {
        output: usize,
        shifted: bool,
    },
    /// The labels in one output are the ids in another, shifted one place to the left.
    Shifted {
        labels: usize,
        ids: usize,
    },
    /// The stored mask in this input numbers documents, as in `[1, 1, 2, 2, 0]`.
    NumberedMask(usize),
    /// Truncation cut a line at one end, and kept stored padding at its other end: the id `pad`
    /// where the input `mask` is 0.
    KeptPadding {
        mask: usize,
        pad: i64,
    },
    /// A line of the first input ends in `last`, which closes a text, and then in `pad` ids.
    UnmaskedPadding {
        last: i64,
        pad: i64,
    },
    /// A whole number was rounded when it was converted to this output's type.
    Rounding(usize),
    Change(Change),
}

/// A check that finds whether one of `effects` happened to an input.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Change {
    pub input: usize,
    pub effects: Vec<Effect>,
    /// The groups of text that the input might belong to.
    pub texts: Vec<usize>,
    pub unless: Option<Excuse>,
}

/// Something that collating may do to an input.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// The input holds padding.
    Padded,
    /// A line of the input was truncated.
    Cut,
    /// The grid is wider than the input's longest line.
    Widened,
    /// A line starts in the middle of a row, as it does with left padding.
    Moved,
    /// The input's rows are as long as those of a text, but the text was truncated or moved and the
    /// input no longer lines up with it.
    Slipped,
}

/// A condition under which a [`Change`] is not reported.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Excuse {
    /// The input lines up token for token with one of the texts.
    Aligned,
    /// The input does not look like multi-hot labels, which are equally long rows of zeros and ones
    /// whose lengths are not those of a text.
    NotMultiHot,
}

/// Hides random tokens of one output, and writes what they were to another.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Masking {
    pub ids_output: usize,
    pub labels_output: usize,
    pub probability: f64,
    /// Of the chosen tokens, the share that becomes `mask_id`.
    pub mask_share: f64,
    /// Of the chosen tokens, the share that becomes a random id below `vocabulary`.
    pub random_share: f64,
    pub mask_id: u32,
    pub vocabulary: u32,
    pub special_ids: Vec<i64>,
    /// The input that is non-zero at special tokens.
    pub special_input: Option<usize>,
    /// Set to choose whole words rather than tokens.
    pub words: Option<Words>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Words {
    /// For each id, whether that token always starts a word.
    pub starts: Vec<bool>,
    /// An input of character ranges. A token that does not touch the one before starts a word.
    pub offsets_input: Option<usize>,
    /// Whether a token also starts a word if its range overlaps that of the token before. The byte
    /// tokens of one character overlap in this way.
    #[serde(default)]
    pub split_overlaps: bool,
}
