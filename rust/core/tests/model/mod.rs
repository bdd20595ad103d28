//! Arbitrary columns and options, and what collating them must give. Shared with the fuzzer.

mod column;
mod reference;

use std::num::NonZeroUsize;

use arbitrary::{Arbitrary, Result, Unstructured};
use padwise_core::recipe::{
    Axis, Boundaries, Content, Group, Input, Output, Padding, Segment, Separator, Side,
    SpecialTokens,
};
use padwise_core::{Column, DType, Fault, Number, Packs, Recipe, Value, View};

use column::{Kind, Raw, Tree};
use reference::{Grid, IGNORED, PAD, SEPARATOR};

/// Collates the case that `bytes` describe, and returns whether it made a batch.
///
/// # Panics
///
/// If the core and the reference disagree, on the batch or on whether there is one.
pub fn check(bytes: &[u8]) -> bool {
    Case::arbitrary(&mut Unstructured::new(bytes)).is_ok_and(|case| case.check())
}

#[derive(Debug)]
pub struct Case {
    chunks: Vec<Raw>,
    depth: usize,
    features: Vec<Axis>,
    indices: Vec<usize>,
    padding: Padding,
    /// The length of concatenated packs, and whether a separator follows each row.
    packs: Option<(NonZeroUsize, bool)>,
    special_tokens: Option<SpecialTokens>,
    pad_nulls: bool,
    /// Whether the input says so, and not the recipe.
    input_pads_nulls: bool,
    narrow: bool,
}

impl Case {
    fn arbitrary(u: &mut Unstructured) -> Result<Self> {
        let (depth, kinds) = (u.int_in_range(1..=3)?, Kind::levels(u)?);
        let mut features = Vec::new();
        for kind in &kinds[u.int_in_range(1..=depth)?..depth] {
            features.push(match *kind {
                Kind::Fixed(size) => Axis::Fixed(size),
                _ => *u.choose(&[Axis::Longest, Axis::Longest, Axis::Equal])?,
            });
        }
        let plain = depth - features.len() == 1;
        let side = |left| if left { Side::Left } else { Side::Right };
        let joined = plain && u.ratio(1, 4)?;
        let packed = plain && !joined && u.ratio(1, 4)?;
        let padding = Padding {
            max_length: Option::<u8>::arbitrary(u)?.map(|it| usize::from(it % 9)),
            to_max_length: !joined && u.arbitrary()?,
            truncation: Option::arbitrary(u)?.map(side),
            side: side(!joined && !packed && u.arbitrary()?),
            multiple: Option::<u8>::arbitrary(u)?.map(|it| usize::from(it % 5 + 1)),
            joined,
            flat: joined && u.ratio(1, 3)?,
            packed,
        };
        let length = NonZeroUsize::MIN.saturating_add(u.int_in_range(0..=9)?);
        // Packs measure their features by whole documents, which the reference no longer has.
        let is_measured = features.iter().any(|it| !matches!(it, Axis::Fixed(_)));
        let packs = (plain && !is_measured && u.ratio(1, 3)?).then_some((length, u.arbitrary()?));
        let (pad_nulls, input_pads_nulls, narrow) = u.arbitrary()?;
        let special_tokens = SpecialTokens {
            ids: (0..128).collect(),
            count: u.int_in_range(1..=3)?,
            pad_id: u.ratio(1, 2)?.then_some(-1),
            pair_separator: None,
        };
        let special_tokens = (features.is_empty() && u.arbitrary()?).then_some(special_tokens);
        let indices = (0..u.int_in_range(0..=5)?).map(|_| u.int_in_range(0..=30));
        let indices = indices.collect::<Result<_>>()?;
        let chunks = (0..u.int_in_range(1..=3)?).map(|_| Raw::arbitrary(u, &kinds[..depth], 0));
        Ok(Self {
            chunks: chunks.collect::<Result<_>>()?,
            depth,
            features,
            indices,
            padding,
            packs,
            special_tokens,
            pad_nulls,
            input_pads_nulls,
            narrow,
        })
    }

    fn has_documents(&self) -> bool {
        (self.padding.joined && !self.padding.flat) || self.padding.packed
    }

    fn check(&self) -> bool {
        let rows = self.chunks.iter().flat_map(Raw::rows).collect::<Vec<_>>();
        let rows = match self.packs {
            Some((length, separated)) => reference::concat(rows, length.get(), separated),
            None => Some(rows),
        };
        let count = rows.as_ref().map_or(0, Vec::len);
        let positions = self.indices.iter().filter_map(|it| it.checked_rem(count));
        let positions: Vec<_> = positions.collect();
        let expected = rows.and_then(|rows| {
            let chosen: Vec<Tree> = positions.iter().map(|&it| rows[it].clone()).collect();
            reference::collate(self, &chosen)
        });
        let actual = self.collate(&positions);
        assert_eq!(
            actual.as_ref().ok(),
            expected.as_ref(),
            "{actual:?} {self:?}"
        );
        actual.is_ok()
    }

    fn collate(&self, positions: &[usize]) -> padwise_core::Result<Vec<Grid>> {
        let arrays: Vec<_> = self.chunks.iter().map(Raw::to_arrow).collect();
        let lens: Vec<_> = arrays.iter().map(|array| array.len()).collect();
        let column = Column::new("x", &arrays)?;
        let mut view = View::new(&lens, None, None);
        if let Some((length, separated)) = self.packs {
            let mut lengths = padwise_core::lengths(&column, &view, 0, false)?;
            for len in &mut lengths {
                *len += i64::from(separated && *len > 0);
            }
            let packing = padwise_core::concat(&lengths, length, false, 0)?;
            let packs = Packs {
                offsets: packing.offsets.into(),
                rows: packing.rows.into(),
                starts: packing.starts.map(Into::into),
                sizes: packing.sizes.into(),
                separators: vec![separated.then_some(SEPARATOR); lens.len()],
            };
            view = View::new(&lens, Some(packs), None);
        }
        let batch = padwise_core::collate(&self.recipe(), &[&column], &view, positions, 0)?;
        let grids = batch.values.iter().map(|value| match value {
            Value::Tensor(tensor) => Ok(Grid {
                shape: tensor.shape().to_vec(),
                values: match tensor.dtype() {
                    DType::Int32 => tensor
                        .elements::<i32>()
                        .iter()
                        .map(|&it| it.into())
                        .collect(),
                    _ => tensor.elements().to_vec(),
                },
            }),
            Value::Integer(_) => Err(Fault::Corrupt("no integer was asked for").into()),
        });
        grids.collect()
    }

    /// Values and both masks, then positions and labels where there can be any.
    fn recipe(&self) -> Recipe {
        let output = |content, pad| Output {
            dtype: if self.narrow {
                DType::Int32
            } else {
                DType::Int64
            },
            pad: Number::Signed(pad),
            content,
        };
        let mut outputs = vec![
            output(Content::Values(0), PAD),
            output(Content::Mask(0), 0),
            output(Content::ValueMask(0), 0),
        ];
        if !self.padding.flat {
            outputs.push(output(Content::Positions(None), 0));
        }
        if !self.padding.flat && self.features.is_empty() {
            let (input, gates) = (0, Vec::new());
            outputs.push(output(Content::NextTokens { input, gates }, IGNORED));
        }
        let segment = Segment {
            column: 0,
            constant: None,
        };
        let group = Group {
            inputs: vec![Input {
                blocks: vec![vec![segment]],
                features: self.features.clone(),
                separator: Separator::Token,
                pad_nulls: self.pad_nulls && self.input_pads_nulls,
                cut_whole: false,
                must_rise: false,
            }],
            padding: Some(self.padding),
            stored_mask: None,
            documents: self.has_documents().then_some(Boundaries::Rows),
            masking: None,
            special_tokens: self.special_tokens.clone(),
            outputs,
            checks: Vec::new(),
        };
        Recipe {
            groups: vec![group],
            pad_nulls: self.pad_nulls && !self.input_pads_nulls,
            max_bytes: 1 << 30,
        }
    }
}
