//! Orders, batches and packs, which need only lengths. Callers pass arrays that only they hold.

use std::num::NonZeroUsize;

use numpy::{IntoPyArray, PyReadonlyArray1};
use padwise_core::recipe::Padding;
use padwise_core::{self as core, Budget, CallCost, Packing};
use pyo3::prelude::*;
use pythonize::depythonize;

use crate::error::raise;
use crate::output::Integers;

type Any<'py> = Bound<'py, PyAny>;
type Arrays<'py> = (
    Integers<'py>,
    Integers<'py>,
    Option<Integers<'py>>,
    Integers<'py>,
);

#[pyfunction]
pub fn mix(parts: Vec<u64>) -> u64 {
    core::mix(&parts)
}

#[pyfunction]
pub fn permutation(py: Python<'_>, len: usize, seed: u64) -> PyResult<Integers<'_>> {
    let order = py.detach(|| core::permutation(len, seed));
    Ok(order.map_err(raise)?.into_pyarray(py))
}

#[pyfunction]
pub fn line_widths<'py>(
    lengths: PyReadonlyArray1<'py, i64>,
    padding: Any,
) -> PyResult<Integers<'py>> {
    let (py, lengths) = (lengths.py(), lengths.as_slice()?);
    let padding: Padding = depythonize(&padding)?;
    let width = |&len: &i64| padding.line_width(len as usize) as i64;
    let widths: Vec<_> = py.detach(|| lengths.iter().map(width).collect());
    Ok(widths.into_pyarray(py))
}

#[pyfunction]
pub fn cut_batches<'py>(
    lengths: PyReadonlyArray1<'py, i64>,
    order: PyReadonlyArray1<i64>,
    rows: Option<usize>,
    tokens: Option<usize>,
    padding: Any,
) -> PyResult<Integers<'py>> {
    let budget = Budget {
        rows,
        tokens,
        padding: depythonize(&padding)?,
    };
    let (py, lengths, order) = (lengths.py(), lengths.as_slice()?, order.as_slice()?);
    let bounds = py.detach(|| core::cut_batches(lengths, order, budget));
    Ok(bounds.map_err(raise)?.into_pyarray(py))
}

#[pyfunction]
pub fn group_by_length<'py>(
    lengths: PyReadonlyArray1<'py, i64>,
    fixed: f64,
    per_pair: f64,
) -> PyResult<Integers<'py>> {
    let (py, lengths) = (lengths.py(), lengths.as_slice()?);
    let bounds = py.detach(|| core::group_by_length(lengths, CallCost { fixed, per_pair }));
    Ok(bounds.into_pyarray(py))
}

#[pyfunction]
pub fn concat<'py>(
    lengths: PyReadonlyArray1<'py, i64>,
    length: NonZeroUsize,
    drop_last: bool,
    skip: i64,
) -> PyResult<Arrays<'py>> {
    let (py, lengths) = (lengths.py(), lengths.as_slice()?);
    let packing = py.detach(|| core::concat(lengths, length, drop_last, skip));
    Ok(arrays(py, packing.map_err(raise)?))
}

#[pyfunction]
pub fn best_fit<'py>(
    lengths: PyReadonlyArray1<'py, i64>,
    length: NonZeroUsize,
    overflow: Any,
    seed: u64,
) -> PyResult<Arrays<'py>> {
    let (py, lengths, overflow) = (lengths.py(), lengths.as_slice()?, depythonize(&overflow)?);
    let packing = py.detach(|| core::best_fit(lengths, length, overflow, seed));
    Ok(arrays(py, packing.map_err(raise)?))
}

fn arrays(py: Python<'_>, packing: Packing) -> Arrays<'_> {
    (
        packing.offsets.into_pyarray(py),
        packing.rows.into_pyarray(py),
        packing.starts.map(|starts| starts.into_pyarray(py)),
        packing.sizes.into_pyarray(py),
    )
}
