//! Views, and the calls that read through them.

use std::sync::Arc;

use numpy::{IntoPyArray, PyArray1};
use padwise_core::{self as core, Export, Packs, Value};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pythonize::depythonize;

use crate::arrow::{Column, integers};
use crate::dlpack::to_capsule;
use crate::error::raise;
use crate::indices::positions;
use crate::output::{Integers, to_numpy};

type Any<'py> = Bound<'py, PyAny>;
/// A batch, and the checks that found something in it.
type Collated<'py> = (Bound<'py, PyDict>, Option<Vec<usize>>);
type PackArrays<'py> = (
    Any<'py>,
    Any<'py>,
    Option<Any<'py>>,
    Any<'py>,
    Vec<Option<i64>>,
);

#[pyclass(frozen, module = "padwise._native")]
pub struct Recipe {
    pub recipe: core::Recipe,
    keys: Vec<Py<PyAny>>,
    new_batch: Py<PyAny>,
    from_dlpack: Option<Py<PyAny>>,
}

#[pymethods]
impl Recipe {
    #[new]
    fn new(
        spec: Any,
        keys: Vec<Py<PyAny>>,
        new_batch: Py<PyAny>,
        from_dlpack: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        Ok(Self {
            recipe: depythonize(&spec)?,
            keys,
            new_batch,
            from_dlpack,
        })
    }
}

impl Recipe {
    /// Returns the outputs of `batch` in a new dict, with the findings of its checks. Each tensor
    /// is what `from_dlpack` makes of it or, without that, a NumPy array.
    pub fn wrapped<'py>(&self, py: Python<'py>, batch: core::Batch) -> PyResult<Collated<'py>> {
        let result = self.new_batch.bind(py).call0()?.cast_into::<PyDict>()?;
        for (key, value) in self.keys.iter().zip(batch.values) {
            let value = match (value, &self.from_dlpack) {
                (Value::Integer(value), _) => value.into_pyobject(py)?.into_any(),
                (Value::Tensor(tensor), None) => to_numpy(py, tensor)?,
                (Value::Tensor(tensor), Some(from_dlpack)) => {
                    from_dlpack.bind(py).call1((to_capsule(py, tensor)?,))?
                }
            };
            result.set_item(key, value)?;
        }
        Ok((result, Some(batch.findings).filter(|it| !it.is_empty())))
    }
}

#[pyclass(frozen, module = "padwise._native")]
pub struct View(pub Arc<core::View>);

#[pymethods]
impl View {
    #[new]
    fn new(
        chunk_lens: Vec<usize>,
        order: Option<Any>,
        packs: Option<PackArrays>,
    ) -> PyResult<Self> {
        let packs = packs.map(|(offsets, rows, starts, sizes, separators)| {
            PyResult::Ok(Packs {
                offsets: integers(&offsets)?,
                rows: integers(&rows)?,
                starts: starts.as_ref().map(integers).transpose()?,
                sizes: integers(&sizes)?,
                separators,
            })
        });
        let order = order.as_ref().map(integers).transpose()?;
        let view = core::View::new(&chunk_lens, packs.transpose()?, order);
        Ok(Self(Arc::new(view)))
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn lend(&self, column: &Column) -> Column {
        Column(column.0.through(Arc::clone(&self.0)))
    }

    fn positions<'py>(&self, indices: Any<'py>) -> PyResult<Integers<'py>> {
        let positions = positions(&self.0, &indices)?.into_iter();
        let positions = positions.map(|position| position as i64);
        Ok(PyArray1::from_iter(indices.py(), positions))
    }

    fn collate<'py>(
        &self,
        recipe: &Recipe,
        columns: Bound<'py, PyTuple>,
        indices: Any,
        seed: u64,
    ) -> PyResult<Collated<'py>> {
        let (py, positions) = (columns.py(), positions(&self.0, &indices)?);
        let columns = borrowed(&columns)?;
        let batch = py
            .detach(|| core::collate(&recipe.recipe, &columns, &self.0, &positions, seed))
            .map_err(raise)?;
        recipe.wrapped(py, batch)
    }

    fn export<'py>(
        &self,
        columns: Bound<'py, PyTuple>,
        spec: Any,
        indices: Any<'py>,
    ) -> PyResult<(Any<'py>, Integers<'py>, Integers<'py>, Integers<'py>)> {
        let (py, positions) = (indices.py(), positions(&self.0, &indices)?);
        let (columns, how): (_, Export) = (borrowed(&columns)?, depythonize(&spec)?);
        let lists = py
            .detach(|| core::export(&columns, &how, &self.0, &positions))
            .map_err(raise)?;
        Ok((
            to_numpy(py, lists.values)?,
            lists.offsets.into_pyarray(py),
            lists.piece_lens.into_pyarray(py),
            lists.piece_offsets.into_pyarray(py),
        ))
    }

    fn lengths<'py>(
        &self,
        py: Python<'py>,
        column: &Column,
        depth: usize,
        allow_nulls: bool,
    ) -> PyResult<Integers<'py>> {
        let lengths = py.detach(|| core::lengths(&column.0, &self.0, depth, allow_nulls));
        Ok(lengths.map_err(raise)?.into_pyarray(py))
    }
}

fn borrowed<'a>(columns: &'a Bound<PyTuple>) -> PyResult<Vec<&'a core::Column>> {
    let each = |column: Borrowed<'a, '_, PyAny>| Ok(&column.cast::<Column>()?.get().0);
    columns.iter_borrowed().map(each).collect()
}
