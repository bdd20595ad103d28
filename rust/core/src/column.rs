//! Chunked columns of numbers, or of lists of them to any depth, over the caller's buffers.

use std::ops::Range;
use std::sync::Arc;

use arrow_buffer::{NullBuffer, ScalarBuffer};
use arrow_data::ArrayData;
use arrow_schema::DataType;

use crate::prefetch::prefetch;
use crate::values::{Values, buffer};
use crate::{Fault, Number, Result, View};

/// One column of a source, in chunks. The chunks must nest equally deep, but may differ in list
/// layout and in value type.
///
/// Offsets are not trusted. They are checked as each row is read, so the cost of opening a column
/// does not grow with its number of rows.
#[derive(Debug, Clone)]
pub struct Column {
    name: String,
    /// The levels of lists, indexed first by depth and then by chunk.
    levels: Vec<Vec<Level>>,
    leaves: Vec<Leaf>,
    /// A view to read this column through, in place of the batch's view. It is needed when a
    /// batch's columns come from several sources, each with its own view.
    view: Option<Arc<View>>,
}

/// One level of lists in one chunk.
#[derive(Debug, Clone)]
pub(crate) struct Level {
    extents: Extents,
    nulls: Option<NullBuffer>,
    child_len: usize,
}

/// Where the lists of a level lie in the level below, in each of Arrow's list layouts.
#[derive(Debug, Clone)]
enum Extents {
    Offsets(ScalarBuffer<i32>),
    LargeOffsets(ScalarBuffer<i64>),
    Views(ScalarBuffer<i32>, ScalarBuffer<i32>),
    LargeViews(ScalarBuffer<i64>, ScalarBuffer<i64>),
    Fixed { first: usize, size: usize },
}

/// The innermost values of one chunk, and their validity bitmap.
#[derive(Debug, Clone)]
pub(crate) struct Leaf {
    pub values: Values,
    pub nulls: Option<NullBuffer>,
}

impl Column {
    pub fn new<'a>(name: &str, chunks: impl IntoIterator<Item = &'a ArrayData>) -> Result<Self> {
        let mut column = Self {
            name: name.to_owned(),
            levels: Vec::new(),
            leaves: Vec::new(),
            view: None,
        };
        for chunk in chunks {
            column.push(chunk).map_err(|error| error.in_column(name))?;
        }
        Ok(column)
    }

    /// Returns a copy of the column that is always read through `view`, whichever view a batch is
    /// made from. Errors in the copy name positions in the view, not rows of the source.
    pub fn through(&self, view: Arc<View>) -> Self {
        Self {
            view: Some(view),
            ..self.clone()
        }
    }

    pub(crate) fn view(&self) -> Option<&View> {
        self.view.as_deref()
    }

    fn push(&mut self, mut data: &ArrayData) -> Result<()> {
        let mut depth = 0;
        while let Some((level, child)) = Level::new(data)? {
            if depth == self.levels.len() {
                self.levels.push(Vec::new());
            }
            self.levels[depth].push(level);
            (data, depth) = (child, depth + 1);
        }
        self.leaves.push(Leaf {
            values: Values::new(data)?,
            nulls: nulls(data)?,
        });
        if (self.levels.iter()).any(|level| level.len() != self.leaves.len()) {
            return Err(Fault::Corrupt("chunks differ in how deeply their lists nest").into());
        }
        Ok(())
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the number of levels of lists above the values, such as 1 for `list<int32>`.
    pub fn depth(&self) -> usize {
        self.levels.len()
    }

    /// Returns whether any level of any chunk may hold a null.
    pub fn has_nulls(&self) -> bool {
        let in_lists = self.levels.iter().flatten().any(|it| it.nulls.is_some());
        in_lists || self.leaves.iter().any(Leaf::has_nulls)
    }

    /// Returns the level of lists at `depth`, with one entry for each chunk.
    pub(crate) fn level(&self, depth: usize) -> &[Level] {
        &self.levels[depth]
    }

    pub(crate) fn leaf(&self, chunk: usize) -> &Leaf {
        &self.leaves[chunk]
    }

    /// Returns the length of the lists at `depth` if they are fixed-size lists.
    pub(crate) fn fixed_size(&self, depth: usize) -> Option<usize> {
        self.levels.get(depth)?.first()?.fixed_size()
    }
}

impl Level {
    /// Returns the outermost level of `data` and its child array, or `None` if `data` is not a list
    /// array.
    fn new(data: &ArrayData) -> Result<Option<(Self, &ArrayData)>> {
        let (len, bounds) = (data.len(), data.len().saturating_add(1));
        let extents = match data.data_type() {
            DataType::List(_) => Extents::Offsets(buffer(data, 0, bounds)?),
            DataType::LargeList(_) => Extents::LargeOffsets(buffer(data, 0, bounds)?),
            DataType::ListView(_) => Extents::Views(buffer(data, 0, len)?, buffer(data, 1, len)?),
            DataType::LargeListView(_) => {
                Extents::LargeViews(buffer(data, 0, len)?, buffer(data, 1, len)?)
            }
            DataType::FixedSizeList(_, size) => Extents::Fixed {
                first: data.offset(),
                size: usize::try_from(*size).map_err(|_| Fault::Corrupt("a negative list size"))?,
            },
            _ => return Ok(None),
        };
        let child = (data.child_data().first()).ok_or(Fault::Corrupt("a list without values"))?;
        let level = Self {
            extents,
            nulls: nulls(data)?,
            child_len: child.len(),
        };
        Ok(Some((level, child)))
    }

    /// Returns the range that list `index` covers in the level below, or `None` if it is null.
    ///
    /// This is the one place that reads offsets, and every range it returns is in bounds.
    #[inline(always)]
    pub fn extent(&self, index: usize) -> Result<Option<Range<usize>>, Fault> {
        if (self.nulls.as_ref()).is_some_and(|nulls| nulls.is_null(index)) {
            return Ok(None);
        }
        // A negative number becomes a huge one, which the check below refuses.
        let view = |start: usize, len: usize| (start, start.saturating_add(len));
        let (start, end) = match &self.extents {
            Extents::Offsets(at) => (at[index] as usize, at[index + 1] as usize),
            Extents::LargeOffsets(at) => (at[index] as usize, at[index + 1] as usize),
            Extents::Views(at, len) => view(at[index] as usize, len[index] as usize),
            Extents::LargeViews(at, len) => view(at[index] as usize, len[index] as usize),
            Extents::Fixed { first, size } => {
                view(first.saturating_add(index).saturating_mul(*size), *size)
            }
        };
        if start <= end && end <= self.child_len {
            Ok(Some(start..end))
        } else {
            Err(Fault::Corrupt("list offsets point outside the values"))
        }
    }

    #[inline(always)]
    pub fn prefetch(&self, index: usize) {
        match &self.extents {
            Extents::Offsets(at) | Extents::Views(at, _) => prefetch(at.get(index)),
            Extents::LargeOffsets(at) | Extents::LargeViews(at, _) => prefetch(at.get(index)),
            Extents::Fixed { .. } => {}
        }
    }

    pub fn fixed_size(&self) -> Option<usize> {
        match self.extents {
            Extents::Fixed { size, .. } => Some(size),
            _ => None,
        }
    }

    pub fn has_nulls(&self) -> bool {
        self.nulls.is_some()
    }
}

impl Leaf {
    #[inline(always)]
    pub fn has_nulls(&self) -> bool {
        self.nulls.is_some() || matches!(self.values, Values::Null)
    }

    /// Returns the value at `index`, or `None` if it is null.
    pub fn get(&self, index: usize) -> Option<Number> {
        let is_null = self.has_nulls() && self.valid(index..index + 1).is_empty();
        (!is_null).then(|| self.values.get(index))
    }

    /// Returns the parts of `range` that hold no null.
    pub fn valid(&self, range: Range<usize>) -> Vec<Range<usize>> {
        match (&self.values, &self.nulls) {
            (Values::Null, _) => Vec::new(),
            (_, None) => vec![range],
            (_, Some(nulls)) => {
                let bits = nulls.inner().slice(range.start, range.len());
                let shifted = |(start, end)| range.start + start..range.start + end;
                bits.set_slices().map(shifted).collect()
            }
        }
    }
}

/// Returns the validity bitmap of `data`, or `None` if the bitmap marks no null.
fn nulls(data: &ArrayData) -> Result<Option<NullBuffer>> {
    match data.nulls() {
        Some(nulls) if nulls.len() != data.len() => {
            Err(Fault::Corrupt("a validity bitmap of the wrong length").into())
        }
        nulls => Ok(nulls.filter(|nulls| nulls.null_count() > 0).cloned()),
    }
}
