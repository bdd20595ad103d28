//! Makes Python objects of single cells of an Arrow array, as pyarrow's `as_py` does, but faster.

use std::ops::Range;

use arrow_buffer::{ArrowNativeType, bit_util::get_bit};
use arrow_data::ArrayData;
use arrow_schema::DataType;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::arrow::import;

type Any<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "padwise._native")]
pub struct Objects(ArrayData);

#[pymethods]
impl Objects {
    #[new]
    fn new(array: Any, name: &str) -> PyResult<Self> {
        import(&array, name).map(Self)
    }

    /// Returns `NotImplemented` for a cell that is corrupt, or has a type that is not known here.
    fn get<'py>(&self, py: Python<'py>, row: usize) -> Any<'py> {
        cell(py, &self.0, row).unwrap_or_else(|| py.NotImplemented().into_bound(py))
    }
}

/// Evaluates `$body` with `$numbers` as the values of `$array`, or `$other` if it has no numbers.
macro_rules! with_numbers {
    ($array:expr, $numbers:ident => $body:expr, $other:expr) => {
        with_numbers!($array, $numbers => $body, $other; Int8 i8, Int16 i16, Int32 i32, Int64 i64,
            UInt8 u8, UInt16 u16, UInt32 u32, UInt64 u64, Float32 f32, Float64 f64)
    };
    ($array:expr, $numbers:ident => $body:expr, $other:expr; $($kind:ident $type:ty),*) => {
        match $array.data_type() {
            $(DataType::$kind => {
                let $numbers = $array.buffer::<$type>(0);
                $body
            })*
            _ => $other,
        }
    };
}

fn cell<'py>(py: Python<'py>, array: &ArrayData, row: usize) -> Option<Any<'py>> {
    if row >= array.len() {
        return None;
    }
    let stored = array.offset() + row;
    match array.data_type() {
        kind if array.is_null(row) || kind == &DataType::Null => Some(py.None().into_bound(py)),
        DataType::Boolean => object(py, get_bit(array.buffers().first()?, stored)),
        DataType::Utf8 => text(py, array, extent::<i32>(array, row)?),
        DataType::LargeUtf8 => text(py, array, extent::<i64>(array, row)?),
        DataType::List(_) => list(py, array.child_data().first()?, extent::<i32>(array, row)?),
        DataType::LargeList(_) => list(py, array.child_data().first()?, extent::<i64>(array, row)?),
        DataType::Struct(fields) => {
            let members = PyDict::new(py);
            for (field, child) in fields.iter().zip(array.child_data()) {
                members
                    .set_item(field.name(), cell(py, child, stored)?)
                    .ok()?;
            }
            (members.len() == fields.len()).then(|| members.into_any())
        }
        _ => with_numbers!(array, numbers => object(py, *numbers.get(row)?), None),
    }
}

fn extent<Offset: ArrowNativeType>(array: &ArrayData, row: usize) -> Option<Range<usize>> {
    let offsets = array.buffer::<Offset>(0);
    let (start, end) = (
        offsets.get(row)?.to_usize()?,
        offsets.get(row + 1)?.to_usize()?,
    );
    (start <= end).then_some(start..end)
}

fn text<'py>(py: Python<'py>, array: &ArrayData, bytes: Range<usize>) -> Option<Any<'py>> {
    object(
        py,
        str::from_utf8(array.buffers().get(1)?.get(bytes)?).ok()?,
    )
}

fn list<'py>(py: Python<'py>, values: &ArrayData, rows: Range<usize>) -> Option<Any<'py>> {
    if rows.end > values.len() {
        return None;
    }
    let one_by_one = || {
        let cells = rows.clone().map(|row| cell(py, values, row));
        PyList::new(py, cells.collect::<Option<Vec<_>>>()?).ok()
    };
    let list = match values.null_count() {
        0 => with_numbers!(values, all => PyList::new(py, all.get(rows)?).ok(), one_by_one()),
        _ => one_by_one(),
    };
    list.map(Bound::into_any)
}

fn object<'py>(py: Python<'py>, value: impl IntoPyObject<'py>) -> Option<Any<'py>> {
    value.into_bound_py_any(py).ok()
}
