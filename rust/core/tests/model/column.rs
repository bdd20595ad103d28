//! Arrow arrays with arbitrary offsets and validity, and a slow way to read them.

use std::sync::Arc;

use arbitrary::{Result, Unstructured};
use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field};

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    List,
    LargeList,
    View,
    LargeView,
    Fixed(usize),
}

impl Kind {
    pub fn levels(u: &mut Unstructured) -> Result<[Self; 3]> {
        let mut kind = || {
            let fixed = Self::Fixed(u.int_in_range(0..=3)?);
            let all = [
                Self::List,
                Self::LargeList,
                Self::View,
                Self::LargeView,
                fixed,
            ];
            u.choose(&all).copied()
        };
        Ok([kind()?, kind()?, kind()?])
    }
}

#[derive(Debug, Clone)]
pub enum Tree {
    Null,
    /// A list whose offsets point outside its child.
    Corrupt,
    Value(i64),
    List(Vec<Tree>),
}

/// One array. Its first `offset` items are sliced off.
#[derive(Debug)]
pub struct Raw {
    offset: usize,
    valid: Vec<bool>,
    items: Items,
}

#[derive(Debug)]
enum Items {
    Values { values: Vec<i64>, wide: bool },
    Lists(Kind, Vec<i64>, Vec<i64>, Box<Raw>),
}

impl Raw {
    /// Mostly sound, so that the checks on offsets do not hide everything behind them.
    pub fn arbitrary(u: &mut Unstructured, kinds: &[Kind], at_least: usize) -> Result<Self> {
        let offset = u.int_in_range(0..=2)?;
        let count = offset + at_least + u.int_in_range(0..=4)?;
        let has_nulls = u.ratio(1, 4)?;
        let valid = (0..count).map(|_| Ok(!has_nulls || u.ratio(3, 4)?));
        let valid = valid.collect::<Result<_>>()?;
        let Some((&kind, inner)) = kinds.split_first() else {
            let wide = u.arbitrary()?;
            let values = (0..count).map(|_| match wide && rare(u)? {
                true => u.arbitrary(),
                // -1 is the id of stored padding.
                false => u
                    .arbitrary::<i8>()
                    .map(|it| if it < -64 { -1 } else { it.into() }),
            });
            let values = values.collect::<Result<_>>()?;
            let items = Items::Values { values, wide };
            return Ok(Self {
                offset,
                valid,
                items,
            });
        };

        let (mut starts, mut sizes, mut end) = (Vec::new(), Vec::new(), 0);
        for _ in 0..=count {
            let size = match kind {
                Kind::Fixed(size) => size as i64,
                _ => u.int_in_range(0..=4)?,
            };
            let is_view = matches!(kind, Kind::View | Kind::LargeView);
            starts.push(if is_view {
                u.int_in_range(0..=end)?
            } else {
                end
            });
            sizes.push(size);
            end += size;
        }
        if rare(u)? {
            let large = matches!(kind, Kind::LargeList | Kind::LargeView);
            let wrong = if large {
                u.arbitrary()?
            } else {
                u.arbitrary::<i32>()?.into()
            };
            let target = if u.arbitrary()? {
                &mut starts
            } else {
                &mut sizes
            };
            target[u.int_in_range(0..=count)?] = wrong;
        }
        let needed = if rare(u)? { 0 } else { end as usize };
        let child = Box::new(Self::arbitrary(u, inner, needed)?);
        let items = Items::Lists(kind, starts, sizes, child);
        Ok(Self {
            offset,
            valid,
            items,
        })
    }

    pub fn rows(&self) -> Vec<Tree> {
        let members = match &self.items {
            Items::Lists(.., child) => child.rows(),
            Items::Values { .. } => Vec::new(),
        };
        let row = |index: usize| match &self.items {
            _ if !self.valid[index] => Tree::Null,
            Items::Values { values, .. } => Tree::Value(values[index]),
            Items::Lists(kind, starts, sizes, _) => {
                let start = i128::from(starts[index]);
                let (start, end) = match *kind {
                    Kind::List | Kind::LargeList => (start, starts[index + 1].into()),
                    Kind::View | Kind::LargeView => (start, start + i128::from(sizes[index])),
                    Kind::Fixed(size) => ((index * size) as i128, ((index + 1) * size) as i128),
                };
                match 0 <= start && start <= end && end <= members.len() as i128 {
                    true => Tree::List(members[start as usize..end as usize].to_vec()),
                    false => Tree::Corrupt,
                }
            }
        };
        (self.offset..self.valid.len()).map(row).collect()
    }

    /// The size that the type gives the lists `depth` levels down.
    pub fn fixed_size(&self, depth: usize) -> Option<usize> {
        match &self.items {
            Items::Lists(.., child) if depth > 0 => child.fixed_size(depth - 1),
            Items::Lists(Kind::Fixed(size), ..) => Some(*size),
            _ => None,
        }
    }

    pub fn to_arrow(&self) -> ArrayData {
        let wide = |values: &[i64]| Buffer::from_vec(values.to_vec());
        let int32 = |values: &[i64]| values.iter().map(|&it| it as i32).collect::<Buffer>();
        let (data_type, buffers, children) = match &self.items {
            Items::Values { values, wide: true } => (DataType::Int64, vec![wide(values)], vec![]),
            Items::Values { values, .. } => (DataType::Int32, vec![int32(values)], vec![]),
            Items::Lists(kind, starts, sizes, child) => {
                let child = child.to_arrow();
                let item = Arc::new(Field::new("item", child.data_type().clone(), true));
                let (data_type, buffers) = match *kind {
                    Kind::List => (DataType::List(item), vec![int32(starts)]),
                    Kind::LargeList => (DataType::LargeList(item), vec![wide(starts)]),
                    Kind::View => (DataType::ListView(item), vec![int32(starts), int32(sizes)]),
                    Kind::LargeView => (
                        DataType::LargeListView(item),
                        vec![wide(starts), wide(sizes)],
                    ),
                    Kind::Fixed(size) => (DataType::FixedSizeList(item, size as i32), vec![]),
                };
                (data_type, buffers, vec![child])
            }
        };
        let builder = ArrayData::builder(data_type)
            .len(self.valid.len() - self.offset)
            .offset(self.offset)
            .null_bit_buffer(Some(self.valid.iter().copied().collect()))
            .buffers(buffers)
            .child_data(children);
        // SAFETY: every buffer is long enough. Only the offsets can be wrong, as after an import
        // through the C interface, and nothing but the code under test follows them.
        unsafe { builder.build_unchecked() }
    }
}

/// False once the bytes have run out.
fn rare(u: &mut Unstructured) -> Result<bool> {
    Ok(u.arbitrary::<u8>()? >= 248)
}
