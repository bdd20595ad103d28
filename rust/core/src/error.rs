use std::fmt;

use crate::{DType, Number};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. A message ends with the remedy, unless the remedy depends on the other columns.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("index {index} is out of range for {len} rows")]
    Index { index: i64, len: usize },
    #[error("could not allocate {0} bytes")]
    OutOfMemory(usize),
    #[error("the call was interrupted")]
    Interrupted,
    #[error("the type {0} cannot become a tensor")]
    Unsupported(String),
    #[error("the Arrow data is corrupt: {0}")]
    Corrupt(&'static str),
    #[error("found a null")]
    Null,
    #[error("found a null, which cannot be packed; filter such rows out first")]
    NullInPack,
    #[error("the value {value} does not fit {dtype}{}", dtype.advice(*value))]
    DoesNotFit { value: Number, dtype: DType },
    #[error("{len} values exceed max_length={limit}")]
    TooLong { len: usize, limit: usize },
    #[error("has length {len} where {expected} is needed; {reason}")]
    Ragged {
        len: usize,
        expected: usize,
        reason: &'static str,
    },
    #[error("its length differs from that of '{0}', which it must match token for token")]
    Misaligned(String),
    #[error("the batch would take more than max_bytes={0}; use fewer or shorter rows")]
    TooLarge(usize),
    #[error("the document lengths must be non-negative and add up to the row's {0} tokens")]
    DocumentLengths(usize),
    #[error(
        "holds padding (a null, or a zero in the stored mask), which a packed batch cannot hide; \
         tokenize without padding"
    )]
    PaddingInPack,
    #[error("positions restart inside a document, so the row seems to hold several")]
    HiddenDocuments,
    #[error("positions repeat or fall back, but not to where a document starts")]
    TangledPositions,
    #[error(
        "holds a pair of texts, which the tokenizer would truncate from both, and not from one \
         end; tokenize it with max_length, or pass keep_special_tokens=False to cut it plainly"
    )]
    UnevenPair,
    #[error(
        "holds values other than 1, so it seems to number documents, which would be taken for \
         one; give their lengths in a seq_lengths column, and leave the mask out"
    )]
    NumberedMask,
    #[error("a document of {len} tokens does not fit a pack of {limit}")]
    Overflow { len: usize, limit: usize },
    #[error("more than 2**32 documents cannot be packed at once; shard the dataset first")]
    TooManyDocuments,
    #[error("more than 2**32 rows cannot be grouped by length at once; shard the dataset first")]
    TooManyRows,
    #[error("{len} tokens alone exceed max_tokens={limit}; raise it, or truncate the rows")]
    OverBudget { len: usize, limit: usize },
    #[error("PADWISE_NUM_THREADS must be a positive whole number, not {0:?}")]
    ThreadCount(String),
}

/// A [`Fault`] with its column and row. It is boxed to keep `Result`s small in loops over rows.
#[derive(Debug, Clone, PartialEq)]
pub struct Error(Box<Located>);

#[derive(Debug, Clone, PartialEq)]
struct Located {
    fault: Fault,
    column: Option<String>,
    row: Option<usize>,
}

impl Error {
    pub fn fault(&self) -> &Fault {
        &self.0.fault
    }

    /// Returns the number of the row, counted through all chunks of the source.
    pub fn row(&self) -> Option<usize> {
        self.0.row
    }

    pub fn column(&self) -> Option<&str> {
        self.0.column.as_deref()
    }

    /// Names the column, unless the error has one already.
    #[cold]
    pub fn in_column(mut self, name: &str) -> Self {
        self.0.column.get_or_insert_with(|| name.to_owned());
        self
    }
}

impl Fault {
    #[cold]
    pub fn at(self, row: usize) -> Error {
        let mut error = Error::from(self);
        error.0.row = Some(row);
        error
    }
}

impl From<Fault> for Error {
    #[cold]
    fn from(fault: Fault) -> Self {
        Self(Box::new(Located {
            fault,
            column: None,
            row: None,
        }))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fault = self.fault();
        match (self.column(), self.row()) {
            (Some(column), Some(row)) => write!(f, "column '{column}', row {row}: {fault}"),
            (Some(column), None) => write!(f, "column '{column}': {fault}"),
            (None, Some(row)) => write!(f, "row {row}: {fault}"),
            (None, None) => write!(f, "{fault}"),
        }
    }
}

impl std::error::Error for Error {}
