//! Collates record batches whose schema has been seen before, in a single native call. No view
//! outlives the call.

use arrow_data::ArrayData;
use arrow_schema::Schema;
use padwise_core::{self as core, Column, View};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::arrow::Exported;
use crate::indices::positions;
use crate::view::Recipe;

type Any<'py> = Bound<'py, PyAny>;
type Collated<'py> = (Bound<'py, PyDict>, Option<Vec<usize>>, Any<'py>);

/// A recipe, and where its columns are in the record batches of one schema.
#[pyclass(frozen, module = "padwise._native")]
pub struct KnownSchema {
    schema: Schema,
    recipe: Py<Recipe>,
    columns: Vec<(String, usize)>,
    /// An object of the caller's choice, which is returned with each batch.
    owner: Py<PyAny>,
}

#[pymethods]
impl KnownSchema {
    fn __eq__(&self, other: &Self) -> bool {
        self.schema == other.schema
    }

    #[staticmethod]
    fn of(
        batch: Any,
        recipe: Py<Recipe>,
        columns: Vec<(String, usize)>,
        owner: Py<PyAny>,
    ) -> Option<Self> {
        Some(Self {
            schema: Exported::new(&batch).ok()?.batch()?.schema().clone(),
            recipe,
            columns,
            owner,
        })
    }
}

#[pyfunction]
pub fn collate_known<'py>(
    known: Bound<'py, PyList>,
    batches: Bound<'py, PyList>,
    indices: Option<Any<'py>>,
    seed: u64,
) -> PyResult<Option<Collated<'py>>> {
    let py = known.py();
    let Some((known, chunks)) = import(&known, &batches) else {
        return Ok(None);
    };
    let (known, lens) = (
        known.get(),
        Vec::from_iter(chunks.iter().map(ArrayData::len)),
    );
    let view = View::new(&lens, None, None);
    let Some(columns) = known.columns(&chunks).filter(|_| !view.is_empty()) else {
        return Ok(None);
    };
    let positions = match indices {
        Some(indices) => positions(&view, &indices)?,
        None => (0..view.len()).collect(),
    };
    let (recipe, columns) = (known.recipe.get(), Vec::from_iter(&columns));
    let collate = || core::collate(&recipe.recipe, &columns, &view, &positions, seed);
    let Ok(batch) = py.detach(collate) else {
        return Ok(None);
    };
    let (batch, findings) = recipe.wrapped(py, batch)?;
    Ok(Some((batch, findings, known.owner.bind(py).clone())))
}

/// Imports `batches`, and returns them with the entry of `known` that has their schema. Returns
/// `None` unless all batches are valid and match the same entry.
fn import<'py>(
    known: &Bound<'py, PyList>,
    batches: &Bound<PyList>,
) -> Option<(Bound<'py, KnownSchema>, Vec<ArrayData>)> {
    let (mut found, mut chunks) = (None, Vec::with_capacity(batches.len()));
    if known.is_empty() {
        return None;
    }
    for batch in batches {
        let exported = Exported::new(&batch).ok()?.batch()?;
        let mut schemas = known
            .iter()
            .filter_map(|it| it.cast_into::<KnownSchema>().ok());
        let own = schemas.find(|it| &it.get().schema == exported.schema())?;
        if !found.get_or_insert_with(|| own.clone()).is(&own) {
            return None;
        }
        chunks.push(exported.import().ok()?);
    }
    Some((found?, chunks))
}

impl KnownSchema {
    fn columns(&self, chunks: &[ArrayData]) -> Option<Vec<Column>> {
        let column = |(name, index): &(String, usize)| {
            let arrays = chunks.iter().map(|chunk| chunk.child_data().get(*index));
            Column::new(name, arrays.collect::<Option<Vec<_>>>()?).ok()
        };
        self.columns.iter().map(column).collect()
    }
}
