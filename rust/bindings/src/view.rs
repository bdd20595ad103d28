//! Views, and the calls that read through them.

use numpy::{IntoPyArray, PyArray1};
use padwise_core::{self as core, Packs, Value};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pythonize::depythonize;

use crate::arrow::{Column, integers};
use crate::error::raise_in;
use crate::output::to_numpy;
use crate::rows::positions;

pub type Integers<'py> = Bound<'py, PyArray1<i64>>;
type Any<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "padwise._native")]
pub struct Recipe {
    recipe: core::Recipe,
    keys: Vec<Py<PyAny>>,
    new_batch: Py<PyAny>,
    wrap: Option<Py<PyAny>>,
}

#[pymethods]
impl Recipe {
    #[new]
    fn new(
        spec: Any,
        keys: Vec<Py<PyAny>>,
        new_batch: Py<PyAny>,
        wrap: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        Ok(Self {
            recipe: depythonize(&spec)?,
            keys,
            new_batch,
            wrap,
        })
    }
}

#[pyclass(frozen, subclass, module = "padwise._native")]
pub struct View(pub core::View);

#[pymethods]
impl View {
    #[new]
    fn new(
        chunk_lens: Vec<usize>,
        order: Option<Any>,
        packs: Option<(Any, Any, Option<Any>, usize, bool)>,
    ) -> PyResult<Self> {
        let packs = packs.map(|(offsets, rows, starts, length, separated)| {
            PyResult::Ok(Packs {
                offsets: integers(&offsets)?,
                rows: integers(&rows)?,
                starts: starts.as_ref().map(integers).transpose()?,
                length,
                separated,
            })
        });
        let order = order.as_ref().map(integers).transpose()?;
        let view = core::View::new(&chunk_lens, packs.transpose()?, order);
        Ok(Self(view))
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn positions<'py>(slf: &Bound<'py, Self>, indices: Any) -> PyResult<Integers<'py>> {
        let positions = positions(slf, &indices)?.into_iter();
        Ok(PyArray1::from_iter(slf.py(), positions.map(|it| it as i64)))
    }

    fn collate<'py>(
        slf: &Bound<'py, Self>,
        recipe: &Recipe,
        columns: Bound<PyTuple>,
        indices: Any,
        seed: u64,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (py, view) = (slf.py(), slf.get());
        let positions = positions(slf, &indices)?;
        let columns = (columns
            .iter()
            .map(|column| Ok(column.cast_into::<Column>()?)))
        .collect::<PyResult<Vec<_>>>()?;
        let columns = columns
            .iter()
            .map(|column| &column.get().0)
            .collect::<Vec<_>>();
        let batch = py
            .detach(|| core::collate(&recipe.recipe, &columns, &view.0, &positions, seed))
            .map_err(|error| raise_in(slf, error))?;

        if let Some(place) = batch.without_target {
            slf.call_method1("warn_without_target", place)?;
        }
        let result = recipe.new_batch.bind(py).call0()?.cast_into::<PyDict>()?;
        for (key, value) in recipe.keys.iter().zip(batch.values) {
            let value = match (value, &recipe.wrap) {
                (Value::Integer(value), _) => value.into_pyobject(py)?.into_any(),
                (Value::Tensor(tensor), None) => to_numpy(py, tensor)?,
                (Value::Tensor(tensor), Some(wrap)) => {
                    wrap.bind(py).call1((to_numpy(py, tensor)?,))?
                }
            };
            result.set_item(key, value)?;
        }
        Ok(result)
    }

    fn export<'py>(
        slf: &Bound<'py, Self>,
        column: &Column,
        spec: Any,
        indices: Any,
    ) -> PyResult<(Any<'py>, Integers<'py>, Integers<'py>, Integers<'py>)> {
        let (py, view) = (slf.py(), slf.get());
        let (features, separator, dtype): (Vec<usize>, _, _) = depythonize(&spec)?;
        let (column, positions) = (&column.0, positions(slf, &indices)?);
        let lists = py
            .detach(|| core::export(column, &features, separator, dtype, &view.0, &positions))
            .map_err(|error| raise_in(slf, error))?;
        Ok((
            to_numpy(py, lists.values)?,
            lists.offsets.into_pyarray(py),
            lists.piece_lens.into_pyarray(py),
            lists.piece_offsets.into_pyarray(py),
        ))
    }

    fn list_lengths<'py>(
        slf: &Bound<'py, Self>,
        column: &Column,
        depth: usize,
        allow_nulls: bool,
    ) -> PyResult<Integers<'py>> {
        let (py, view) = (slf.py(), slf.get());
        let column = &column.0;
        let lengths = py.detach(|| core::lengths(column, &view.0, depth, allow_nulls));
        Ok((lengths.map_err(|error| raise_in(slf, error))?).into_pyarray(py))
    }
}
