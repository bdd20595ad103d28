//! Bindings for ordering, batching and packing rows, which need only the rows' lengths.
//!
//! The arrays are read without the GIL, so callers must pass arrays that nobody else holds.

use std::iter::zip;
use std::num::NonZeroUsize;

use numpy::{Element, IntoPyArray, PyArray1, PyReadonlyArray1};
use padwise_core::recipe::Padding;
use padwise_core::{self as core, Budget, CallCost, Ingredient, Packing};
use pyo3::exceptions::PyValueError;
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

/// The order of an epoch's rows, in either of the two integer types that Python stores it in.
#[derive(FromPyObject)]
pub enum Order<'py> {
    Wide(PyReadonlyArray1<'py, i64>),
    Narrow(PyReadonlyArray1<'py, u32>),
}

#[derive(FromPyObject)]
pub struct Cost<'py> {
    widths: PyReadonlyArray1<'py, i64>,
    multiple: usize,
    joined: bool,
    axes: Vec<PyReadonlyArray1<'py, i64>>,
}

impl Cost<'_> {
    fn borrowed(&self) -> PyResult<core::Cost<'_>> {
        let axes = self.axes.iter().map(|axis| axis.as_slice());
        Ok(core::Cost {
            widths: self.widths.as_slice()?,
            padding: Padding {
                multiple: Some(self.multiple),
                joined: self.joined,
                ..Padding::default()
            },
            axes: axes.collect::<Result<_, _>>()?,
        })
    }
}

#[pyfunction]
pub fn cut_batches<'py>(
    py: Python<'py>,
    costs: Vec<Cost>,
    order: Order,
    rows: Option<usize>,
    tokens: Option<usize>,
) -> PyResult<Integers<'py>> {
    let costs = costs
        .iter()
        .map(Cost::borrowed)
        .collect::<PyResult<Vec<_>>>()?;
    let budget = Budget { rows, tokens };
    let bounds = match &order {
        Order::Wide(order) => {
            let order = order.as_slice()?;
            py.detach(|| core::cut_batches(&costs, order, budget))
        }
        Order::Narrow(order) => {
            let order = order.as_slice()?;
            py.detach(|| core::cut_batches(&costs, order, budget))
        }
    };
    Ok(bounds.map_err(raise)?.into_pyarray(py))
}

#[pyfunction]
pub fn shuffled_by_size<'py>(
    sizes: PyReadonlyArray1<'py, i64>,
    count: usize,
    seed: u64,
) -> PyResult<Bound<'py, PyArray1<u32>>> {
    let (py, sizes) = (sizes.py(), sizes.as_slice()?);
    let order = py.detach(|| core::shuffled_by_size(sizes, count, seed));
    Ok(order.map_err(raise)?.into_pyarray(py))
}

#[pyfunction]
pub fn gather_runs<'py>(
    order: Order<'py>,
    bounds: PyReadonlyArray1<i64>,
    chosen: PyReadonlyArray1<i64>,
) -> PyResult<Any<'py>> {
    fn gather<'py, I: Element + Copy>(
        order: PyReadonlyArray1<'py, I>,
        bounds: &[i64],
        chosen: &[i64],
    ) -> PyResult<Any<'py>> {
        let (py, order) = (order.py(), order.as_slice()?);
        let gathered = py.detach(|| core::gather_runs(order, bounds, chosen));
        Ok(gathered.map_err(raise)?.into_pyarray(py).into_any())
    }
    let (bounds, chosen) = (bounds.as_slice()?, chosen.as_slice()?);
    match order {
        Order::Wide(order) => gather(order, bounds, chosen),
        Order::Narrow(order) => gather(order, bounds, chosen),
    }
}

#[pyfunction]
pub fn shuffled_passes(
    py: Python<'_>,
    len: u32,
    key: [u64; 2],
    first: usize,
    count: usize,
    first_seed: u64,
) -> PyResult<Bound<'_, PyArray1<u32>>> {
    let seeds = (0..count).map(|pass| match pass {
        0 => first_seed,
        _ => core::mix(&[key[0], key[1], (first + pass) as u64]),
    });
    let rows = py.detach(|| core::shuffled_passes(len, seeds));
    Ok(rows.map_err(raise)?.into_pyarray(py))
}

#[pyfunction]
pub fn interleave<'py>(
    py: Python<'py>,
    sizes: Vec<PyReadonlyArray1<u32>>,
    weights: Vec<f64>,
    taken: Vec<u64>,
    limit: u64,
) -> PyResult<(Bound<'py, PyArray1<u16>>, Vec<usize>)> {
    let sources = zip(&sizes, zip(weights, taken)).map(|(sizes, (weight, taken))| {
        let sizes = sizes.as_slice()?;
        Ok(Ingredient {
            sizes,
            weight,
            taken,
        })
    });
    let sources = sources.collect::<PyResult<Vec<_>>>()?;
    let turns = py.detach(|| core::interleave(&sources, limit));
    let (turns, counts) = turns.map_err(raise)?;
    Ok((turns.into_pyarray(py), counts))
}

#[pyfunction]
pub fn take_in_turn<'py>(
    turns: PyReadonlyArray1<'py, u16>,
    rows: Vec<PyReadonlyArray1<u32>>,
    firsts: Vec<i64>,
) -> PyResult<Integers<'py>> {
    let (py, turns) = (turns.py(), turns.as_slice()?);
    let rows = rows.iter().map(|own| own.as_slice());
    let rows = rows.collect::<Result<Vec<_>, _>>()?;
    let order = py.detach(|| core::take_in_turn(turns, &rows, &firsts));
    Ok(order.map_err(raise)?.into_pyarray(py))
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
pub fn prefix_tree<'py>(
    keys: PyReadonlyArray1<'py, i64>,
    stride: NonZeroUsize,
    lengths: PyReadonlyArray1<'py, i64>,
) -> PyResult<(Integers<'py>, Integers<'py>)> {
    let py = keys.py();
    let tree = core::prefix_tree(keys.as_slice()?, stride, lengths.as_slice()?)
        .ok_or_else(|| PyValueError::new_err("the lengths do not fit the keys"))?;
    Ok((tree.nodes.into_pyarray(py), tree.borrowed.into_pyarray(py)))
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
