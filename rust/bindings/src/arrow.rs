//! Imports pyarrow arrays through the Arrow PyCapsule interface, without copying.

use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow_array::Int64Array;
use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema, from_ffi_and_data_type};
use arrow_buffer::ScalarBuffer;
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType, Schema};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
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

/// Returns the values of an int64 array. They are not checked here, because every use of them as an
/// index is bounds-checked.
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
    let exported = Exported::new(array).map_err(|error| corrupt(&error.value(array.py())))?;
    let data_type = DataType::try_from(&exported.schema).map_err(|error| corrupt(&error))?;
    exported.import(data_type).map_err(|error| corrupt(&error))
}

/// An array or a record batch that pyarrow has validated and handed over.
pub struct Exported {
    schema: FFI_ArrowSchema,
    array: FFI_ArrowArray,
}

impl Exported {
    pub fn new(data: &Bound<PyAny>) -> PyResult<Self> {
        let py = data.py();
        // The C interface carries no buffer sizes, so this is the last point to check them.
        data.call_method0(intern!(py, "validate"))?;
        let (schema, array): (Bound<PyCapsule>, Bound<PyCapsule>) = data
            .call_method0(intern!(py, "__arrow_c_array__"))?
            .extract()?;
        let schema = schema.pointer_checked(Some(c"arrow_schema"))?;
        let array = array.pointer_checked(Some(c"arrow_array"))?;
        // SAFETY: capsules of these names hold these structs, and both capsules outlive this block.
        // `from_raw` marks the originals as released, so each is freed once.
        Ok(unsafe {
            Self {
                schema: FFI_ArrowSchema::from_raw(schema.cast().as_ptr()),
                array: FFI_ArrowArray::from_raw(array.cast().as_ptr()),
            }
        })
    }

    /// Treats the data as a record batch, and parses its schema. Returns `None` if arrow-rs cannot
    /// represent the schema. That includes a field name that is not UTF-8, on which arrow-rs
    /// panics.
    pub fn batch(self) -> Option<ExportedBatch> {
        let parse = AssertUnwindSafe(|| Schema::try_from(&self.schema));
        let schema = catch_unwind(parse).ok()?.ok()?;
        Some(ExportedBatch {
            schema,
            exported: self,
        })
    }

    /// Imports the array. `data_type` must have been read from `self.schema`.
    fn import(self, data_type: DataType) -> Result<ArrayData, ArrowError> {
        // SAFETY: both callers take the type from the array's own schema, and `validate` has checked
        // that each buffer is as long as the array's type, length and offset imply.
        unsafe { from_ffi_and_data_type(self.array, data_type) }
    }
}

/// A record batch whose schema can be looked at before its arrays are imported.
pub struct ExportedBatch {
    schema: Schema,
    exported: Exported,
}

impl ExportedBatch {
    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// Imports the batch as a struct array with one child for each column.
    pub fn import(self) -> Result<ArrayData, ArrowError> {
        self.exported.import(DataType::Struct(self.schema.fields))
    }
}
