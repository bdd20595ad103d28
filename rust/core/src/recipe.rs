//! What to make of a batch's columns. Resolved once for a schema, then used for every batch.
//!
//! The caller builds recipes, not the user: an index in one that points nowhere is a bug.

use serde::Deserialize;

use crate::{DType, Number};

#[derive(Debug, Clone, Deserialize)]
pub struct Recipe {
    pub groups: Vec<Group>,
    /// Whether nulls become padding. If not, they are errors.
    pub pad_nulls: bool,
    /// The most that all outputs of a batch may take together.
    pub max_bytes: usize,
}

/// Inputs that share one grid, and the outputs made from them.
///
/// An input that is only copied may have features. One that decides about tokens may not.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    /// The first decides the grid. The others must have its lengths.
    pub inputs: Vec<Input>,
    /// `None` stacks rows of equal length as they are.
    pub padding: Option<Padding>,
    /// The input whose zeros mark tokens that are padding already.
    pub stored_mask: Option<usize>,
    /// Set for a packed batch.
    pub documents: Option<Documents>,
    pub masking: Option<Masking>,
    /// Set if truncation is to spare the tokens around a text.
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
    /// The innermost levels, which belong to one token.
    pub features: Vec<Axis>,
    pub separator: Separator,
    /// Whether its nulls become padding, whatever the recipe says.
    pub pad_nulls: bool,
    /// Whether it is cut in one piece where special tokens are spared, so that a count has no jump.
    pub cut_whole: bool,
}

/// The size of one level of features.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Axis {
    /// That of the batch's longest list. Shorter ones are padded.
    Longest,
    /// That of the batch's first list, which all must have.
    Equal,
    #[serde(untagged)]
    Fixed(usize),
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Segment {
    pub column: usize,
    /// Stands in for each of the column's values.
    pub constant: Option<i64>,
}

/// What a column holds at the token that a packed view appends to each document.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Separator {
    /// The value before it.
    #[default]
    Repeat,
    /// The value before it, plus one.
    Increment,
    Value(i64),
    /// The separator itself.
    Token,
    /// The separator after a label that is a token to predict, and `ignored` after any other.
    Target {
        ignored: i64,
        /// The column that such a label equals. Without it, all labels but `ignored` count.
        ids: Option<usize>,
    },
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Padding {
    pub max_length: Option<usize>,
    /// Pad to `max_length`, not to the longest line.
    pub to_max_length: bool,
    /// The end that a line over `max_length` loses. `None` makes such a line an error.
    pub truncation: Option<Side>,
    pub side: Side,
    pub multiple: Option<usize>,
    /// Put all lines end to end in one.
    pub joined: bool,
    /// Leave out the axis of that one line.
    pub flat: bool,
    /// Pack the lines, which must be plain lists, into few rows of the width that they would have.
    pub packed: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Left,
    #[default]
    Right,
}

/// What a tokenizer puts around a text.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SpecialTokens {
    pub ids: Vec<i64>,
    /// How many it puts at the end that truncation cuts.
    pub count: usize,
    /// The id of stored padding, which may lie beyond them.
    pub pad_id: Option<i64>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Documents {
    pub boundaries: Boundaries,
    /// An input of positions. It must not reveal boundaries that `boundaries` lacks.
    pub stored_positions: Option<usize>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Boundaries {
    /// Each row is one document.
    Rows,
    /// Each piece of a packed view is one.
    Pieces,
    /// This column lists the lengths of each row's documents.
    Column(usize),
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
    /// 1 where an input has a value, so with the axes of its features.
    ValueMask(usize),
    /// An input's values where the token before can predict them and no gate is 0.
    NextTokens { input: usize, gates: Vec<usize> },
    /// Only padding, for [`Masking`] to write into.
    Blank,
    /// Counts the real tokens of each line or document, from this number.
    Positions(i64),
    /// The number of each token's document.
    DocumentIndex,
    /// Where each document starts in the flattened grid, then the grid's size.
    DocumentOffsets,
    /// The length of the longest document: a number, not a tensor.
    LongestDocument,
    /// For each line: its length, then the bounds of the two ranges that truncation keeps of it.
    Kept,
}

/// Something that a batch may show, and that the user should then hear of.
#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    /// Truncation left a line without a target in this output.
    CutTargets(usize),
    /// This output holds no target. If `shifted`, the first of a row is none.
    NoTarget {
        output: usize,
        shifted: bool,
    },
    /// A whole number changed on its way into this output.
    Rounding(usize),
    Change(Change),
}

/// One of `effects` befell an input.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Change {
    pub input: usize,
    pub effects: Vec<Effect>,
    /// The groups of text that the input might belong to.
    pub texts: Vec<usize>,
    pub unless: Option<Excuse>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// It holds padding.
    Padded,
    Cut,
    /// It is wider than its longest line.
    Widened,
    /// A line does not start a row.
    Moved,
    /// Its first axis has the lengths of a text that was cut or moved without it.
    Slipped,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Excuse {
    /// It lies token for token as one of the texts does.
    Aligned,
    /// It is not rows of zeros and ones, all of one length other than a text's.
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
    /// By id, whether a token always starts a word.
    pub starts: Vec<bool>,
    /// An input of character ranges. A token that does not touch the one before starts a word.
    pub offsets_input: Option<usize>,
    /// Whether one that overlaps the one before does too, as the bytes of one character do.
    #[serde(default)]
    pub split_overlaps: bool,
}
