//! Turns Python's indices into checked positions in a view.

use numpy::{PyArray1, PyArrayMethods};
use padwise_core::View;
use pyo3::exceptions::{PyIndexError, PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt, PyList};

use crate::error::raise;

type Any<'py> = Bound<'py, PyAny>;

/// Positions that are already in Rust, so that using them needs no second pass over Python objects.
#[pyclass(frozen, module = "padwise._native")]
pub struct Positions(pub Vec<usize>);

/// Converts `indices` to positions in `view`. A negative index counts from the end, and a bool is
/// refused.
pub fn positions(view: &View, indices: &Any) -> PyResult<Vec<usize>> {
    if let Ok(positions) = indices.cast_exact::<Positions>() {
        return Ok(positions.get().0.clone());
    }
    let position = |item: Any| view.position(index(&item)?).map_err(raise);
    let mut positions = Vec::new();
    if let Ok(list) = indices.cast::<PyList>() {
        positions.reserve_exact(list.len());
        for item in list {
            positions.push(position(item)?);
        }
    } else if let Ok(array) = indices.cast::<PyArray1<i64>>() {
        positions.reserve_exact(array.len()?);
        for &index in array.try_readonly()?.as_array() {
            positions.push(view.position(index).map_err(raise)?);
        }
    } else {
        // `tolist` turns a boolean mask into Python bools, which are refused below. Iterating over
        // the mask would not give Python bools.
        let items = match indices.hasattr("tolist")? {
            true => indices.call_method0("tolist")?,
            false => indices.clone(),
        };
        for item in items.try_iter()? {
            positions.push(position(item?)?);
        }
    }
    Ok(positions)
}

#[inline]
fn index(item: &Any) -> PyResult<i64> {
    let not_an_integer = || PyTypeError::new_err(format!("indices must be integers, not {item:?}"));
    let index = item.extract().map_err(|error: PyErr| {
        if error.is_instance_of::<PyOverflowError>(item.py()) {
            PyIndexError::new_err(format!("index {item} is out of range"))
        } else {
            not_an_integer()
        }
    })?;
    if matches!(index, 0 | 1) && !item.is_exact_instance_of::<PyInt>() && is_bool(item)? {
        return Err(not_an_integer());
    }
    Ok(index)
}

/// Returns whether `item` is a bool. The items of a torch mask convert to integers, as Python's own
/// bools do, so they are unwrapped with `item()` first.
#[cold]
fn is_bool(item: &Any) -> PyResult<bool> {
    let plain = match item.hasattr("item")? {
        true => item.call_method0("item")?,
        false => item.clone(),
    };
    Ok(plain.is_instance_of::<PyBool>())
}
