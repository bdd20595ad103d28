use padwise_core::{Error, Fault};
use pyo3::exceptions::{PyIndexError, PyMemoryError, PyValueError};
use pyo3::prelude::*;

pyo3::import_exception!(padwise._errors, DataError);
pyo3::import_exception!(padwise._errors, RowError);

/// Runs Python's signal handlers, and returns whether one raised, as that of Ctrl-C does. Its
/// exception stays set on this thread until [`raise`] takes it.
pub fn is_interrupted() -> bool {
    let has_raised = |py: Python| {
        py.check_signals()
            .map_err(|error| error.restore(py))
            .is_err()
    };
    Python::try_attach(has_raised).unwrap_or(false)
}

/// Returns the Python exception for `error`. An error about a row becomes a `RowError` with the
/// row's number, so that the Python caller can describe the row.
pub fn raise(error: Error) -> PyErr {
    match (error.fault(), error.row()) {
        (Fault::Interrupted, _) => Python::attach(PyErr::fetch),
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

/// Returns a name for each fault whose remedy the Python caller chooses.
fn kind(fault: &Fault) -> Option<&'static str> {
    match fault {
        Fault::Null => Some("null"),
        Fault::TooLong { .. } => Some("too long"),
        Fault::Ragged { .. } => Some("ragged"),
        Fault::Misaligned(_) => Some("misaligned"),
        Fault::HiddenDocuments => Some("restart"),
        Fault::TangledPositions => Some("tangled"),
        _ => None,
    }
}
