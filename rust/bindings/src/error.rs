use padwise_core::{Error, Fault};
use pyo3::exceptions::{PyIndexError, PyMemoryError, PyValueError};
use pyo3::prelude::*;

pyo3::import_exception!(padwise._errors, DataError);
pyo3::import_exception!(padwise._errors, RowError);

/// The Python exception for `error`. One about a row keeps its number, for the caller to name it.
pub fn raise(error: Error) -> PyErr {
    match (error.fault(), error.row()) {
        (Fault::Index { .. }, _) => PyIndexError::new_err(error.to_string()),
        (Fault::OutOfMemory(_), _) => PyMemoryError::new_err(error.to_string()),
        (Fault::ThreadCount(_), _) => PyValueError::new_err(error.to_string()),
        (fault, Some(row)) => {
            let column = error.column().map(str::to_owned);
            RowError::new_err((column, row, fault.to_string(), kind(fault)))
        }
        (_, None) => DataError::new_err(error.to_string()),
    }
}

/// Names the faults for which the caller chooses the way out.
fn kind(fault: &Fault) -> Option<&'static str> {
    match fault {
        Fault::Null => Some("null"),
        Fault::TooLong { .. } => Some("too long"),
        Fault::Ragged { .. } => Some("ragged"),
        Fault::Misaligned(_) => Some("misaligned"),
        _ => None,
    }
}
