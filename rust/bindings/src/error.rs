use padwise_core::{Error, Fault};
use pyo3::exceptions::{PyIndexError, PyMemoryError};
use pyo3::prelude::*;

pyo3::import_exception!(padwise._errors, DataError);

/// The Python exception for `error`.
pub fn raise(error: Error) -> PyErr {
    exception(&error, error.to_string())
}

/// The same, with the row named by `view`, which knows about files and the user's order.
pub fn raise_in(view: &Bound<PyAny>, error: Error) -> PyErr {
    let describe = |row| view.call_method1("describe", (row,))?.extract();
    match error.row().map(describe).transpose() {
        Ok(row) => exception(&error, error.message(row)),
        Err(failure) => failure,
    }
}

fn exception(error: &Error, message: String) -> PyErr {
    match error.fault() {
        Fault::Index { .. } => PyIndexError::new_err(message),
        Fault::OutOfMemory(_) => PyMemoryError::new_err(message),
        _ => DataError::new_err(message),
    }
}
