//! Tokenizes Arrow strings, and returns the ids as the buffers of Arrow lists.

use arrow_buffer::ArrowNativeType;
use arrow_data::ArrayData;
use arrow_schema::DataType;
use numpy::{Element, IntoPyArray, PyArray1, PyArrayMethods, PyReadonlyArray1};
use padwise_text::{Options, Row};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pythonize::depythonize;

use crate::arrow::import;
use crate::error::{DataError, RowError};

type Spans = Vec<Vec<(usize, usize)>>;

#[pyclass(frozen, module = "padwise._native")]
pub struct Engine(padwise_text::Engine);

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, json: &str) -> PyResult<Self> {
        let engine = py.detach(|| padwise_text::Engine::load(json));
        (engine.map(Self)).map_err(|error| PyValueError::new_err(error.to_string()))
    }

    #[getter]
    fn id_count(&self) -> u32 {
        self.0.id_count()
    }

    #[getter]
    fn is_byte_level(&self) -> bool {
        self.0.is_byte_level()
    }

    fn record(&self, trusted: &str, doubted: &str) {
        self.0.record(trusted, doubted);
    }

    fn split(&self, text: &str) -> Option<(String, Vec<usize>)> {
        self.0.split(text)
    }

    fn encode<'py>(
        &self,
        options: Bound<'py, PyAny>,
        first: Bound<PyAny>,
        second: Option<Bound<PyAny>>,
        spans: Option<Spans>,
        narrow: bool,
        stand_in: Py<PyAny>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let (py, options) = (options.py(), depythonize(&options)?);
        let first = import(&first, "text")?;
        let second = second.map(|it| import(&it, "text")).transpose()?;
        let rows = py.detach(|| rows(&first, second.as_ref(), spans.as_ref(), &options))?;
        match narrow {
            true => self.encode_as::<u16>(py, &rows, &options, &stand_in),
            false => self.encode_as::<i32>(py, &rows, &options, &stand_in),
        }
    }
}

impl Engine {
    fn encode_as<'py, T: Element + TryFrom<u32> + Default>(
        &self,
        py: Python<'py>,
        rows: &[Row],
        options: &Options,
        stand_in: &Py<PyAny>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let mut raised = None;
        let mut ask = |text: &str| match raised {
            Some(_) => None,
            None => ids_from(stand_in, text)
                .map_err(|error| raised = Some(error))
                .ok(),
        };
        let encoded = py.detach(|| self.0.encode::<T>(rows, options, &mut ask));
        raised.map_or(Ok(()), Err)?;
        let encoded = encoded.map_err(|error| DataError::new_err(error.to_string()))?;
        let parts = (
            encoded.ids.into_pyarray(py),
            encoded.marks.into_pyarray(py),
            encoded.offsets.into_pyarray(py),
            encoded.doubtful,
            String::from_iter(encoded.unchecked),
        );
        parts.into_pyobject(py)
    }
}

type Buffers<'py> = (Bound<'py, PyArray1<i32>>, Bound<'py, PyArray1<u8>>);

#[pyfunction]
pub fn split_lines<'py>(
    py: Python<'py>,
    block: &[u8],
    keep_breaks: bool,
) -> PyResult<Buffers<'py>> {
    let lines = py.detach(|| padwise_text::split_lines(block, keep_breaks));
    let lines = lines.ok_or_else(|| PyValueError::new_err("a block of lines is over 2 GiB"))?;
    Ok((lines.offsets.into_pyarray(py), lines.bytes.into_pyarray(py)))
}

fn ids_from(stand_in: &Py<PyAny>, text: &str) -> PyResult<Vec<u32>> {
    Python::attach(|py| {
        let ids: PyReadonlyArray1<u32> = stand_in.bind(py).call1((text,))?.extract()?;
        Ok(ids.to_vec()?)
    })
}

fn rows<'a>(
    first: &'a ArrayData,
    second: Option<&'a ArrayData>,
    spans: Option<&'a Spans>,
    options: &Options,
) -> PyResult<Vec<Row<'a>>> {
    let texts = strings(first)?.into_iter();
    Ok(match (second, spans) {
        (Some(second), _) => {
            let row = match options.end_of_text {
                Some(_) => Row::Completion,
                None => Row::Pair,
            };
            let pairs = texts.zip(strings(second)?);
            pairs.map(|(first, second)| row(first, second)).collect()
        }
        (None, Some(spans)) => {
            let chats = texts.zip(spans);
            chats.map(|(text, spans)| Row::Chat(text, spans)).collect()
        }
        (None, None) => texts.map(Row::Text).collect(),
    })
}

fn strings(array: &ArrayData) -> PyResult<Vec<&str>> {
    match array.data_type() {
        _ if array.is_empty() => Ok(Vec::new()),
        DataType::Utf8 => checked_strings::<i32>(array),
        DataType::LargeUtf8 => checked_strings::<i64>(array),
        _ => Err(PyTypeError::new_err("expected an array of strings")),
    }
}

/// Returns the strings of `array`, and checks the offsets and the UTF-8 of each. Arrow's own
/// validation would go through the whole parent of a sliced array.
fn checked_strings<Offset: ArrowNativeType>(array: &ArrayData) -> PyResult<Vec<&str>> {
    let (offsets, bytes) = (array.buffer::<Offset>(0), &array.buffers()[1]);
    let text = |row: usize| {
        let (start, end) = (offsets.get(row)?, offsets.get(row + 1)?);
        str::from_utf8(bytes.get(start.to_usize()?..end.to_usize()?)?).ok()
    };
    let invalid = |row| RowError::new_err((None::<String>, row, "the text is not valid UTF-8"));
    (0..array.len())
        .map(|row| text(row).ok_or_else(|| invalid(row)))
        .collect()
}
