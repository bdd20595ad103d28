//! Imports pyarrow arrays through the Arrow PyCapsule interface, without copying.

use arrow_array::Int64Array;
use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi};
use arrow_buffer::ScalarBuffer;
use arrow_data::ArrayData;
use arrow_schema::DataType;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::{DataError, raise};

#[pyclass(frozen, module = "padwise._native")]
pub struct Column(pub padwise_core::Column);

#[pymethods]
impl Column {
    #[new]
    fn new(name: &str, chunks: Vec<Bound<PyAny>>) -> PyResult<Self> {
        let chunks = chunks.iter().map(|chunk| import(chunk, name));
        let chunks = chunks.collect::<PyResult<Vec<_>>>()?;
        (padwise_core::Column::new(name, &chunks).map(Self)).map_err(raise)
    }

    #[getter]
    fn has_nulls(&self) -> bool {
        self.0.has_nulls()
    }
}

/// The values of an int64 array. They are only ever used with bounds checks.
pub fn integers(array: &Bound<PyAny>) -> PyResult<ScalarBuffer<i64>> {
    let data = import(array, "indices")?;
    if data.data_type() != &DataType::Int64 {
        return Err(PyTypeError::new_err("expected an int64 array"));
    }
    Ok(Int64Array::from(data).values().clone())
}

pub fn import(array: &Bound<PyAny>, name: &str) -> PyResult<ArrayData> {
    let corrupt = |reason: &dyn std::fmt::Display| {
        DataError::new_err(format!(
            "column '{name}': the Arrow data is corrupt: {reason}"
        ))
    };
    // The C interface carries no buffer sizes, so this is the last point where they can be checked.
    (array.call_method0("validate")).map_err(|error| corrupt(&error.value(array.py())))?;
    let (schema, array): (Bound<PyCapsule>, Bound<PyCapsule>) =
        array.call_method0("__arrow_c_array__")?.extract()?;
    let schema_pointer = schema.pointer_checked(Some(c"arrow_schema"))?;
    let array_pointer = array.pointer_checked(Some(c"arrow_array"))?;
    // SAFETY: capsules of these names hold these structs, and both capsules outlive this block.
    // `from_raw` marks the original as released, so it is freed once. `validate` has checked that
    // each buffer is as long as the array's length and offset imply.
    let data = unsafe {
        let array = FFI_ArrowArray::from_raw(array_pointer.cast().as_ptr());
        from_ffi(array, schema_pointer.cast::<FFI_ArrowSchema>().as_ref())
    };
    data.map_err(|error| corrupt(&error))
}
