//! Light rows: a view and a position, which act as a dict once something looks inside.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use numpy::{PyArray1, PyArrayMethods};
use pyo3::exceptions::{PyIndexError, PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyDict, PyIterator, PyList, PyType};

use crate::error::raise;
use crate::view::View;

type Any<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, mapping, module = "padwise._native")]
pub struct Row {
    #[pyo3(get, name = "_view")]
    view: Py<View>,
    /// Changes only while nobody else holds the row.
    position: AtomicUsize,
    /// Kept once built, so that changes to the row last.
    values: PyOnceLock<Py<PyAny>>,
}

impl Row {
    fn new(view: &Bound<View>, position: usize) -> Self {
        Self {
            view: view.clone().unbind(),
            position: position.into(),
            values: PyOnceLock::new(),
        }
    }

    fn stored<'py>(&self, py: Python<'py>) -> PyResult<Any<'py>> {
        self.view.bind(py).call_method1("row", (self.position(),))
    }

    fn dict<'py>(&self, py: Python<'py>) -> PyResult<&Any<'py>> {
        let build = || self.stored(py).map(Bound::unbind);
        Ok(self.values.get_or_try_init(py, build)?.bind(py))
    }

    /// Something with the row's keys, without building its values.
    fn keyed<'py>(&self, py: Python<'py>) -> PyResult<Any<'py>> {
        match self.values.get(py) {
            Some(values) => Ok(values.bind(py).clone()),
            None => self.view.bind(py).getattr("names"),
        }
    }
}

#[pymethods]
impl Row {
    #[getter(_position)]
    fn position(&self) -> usize {
        self.position.load(Relaxed)
    }

    #[getter(_changed)]
    fn changed(&self, py: Python) -> PyResult<bool> {
        match self.values.get(py) {
            // Unlike `==`, this tells 1 from 1.0, takes NaN for itself, and works on arrays.
            Some(values) => (values.bind(py).repr()?.as_any()).ne(self.stored(py)?.repr()?),
            None => Ok(false),
        }
    }

    fn __len__(&self, py: Python) -> PyResult<usize> {
        self.keyed(py)?.len()
    }

    fn __contains__(&self, key: Any) -> PyResult<bool> {
        self.keyed(key.py())?.contains(&key)
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        self.keyed(py)?.try_iter()
    }

    fn keys<'py>(&self, py: Python<'py>) -> PyResult<Any<'py>> {
        self.keyed(py)?.call_method0("keys")
    }

    fn __getitem__<'py>(&self, key: Any<'py>) -> PyResult<Any<'py>> {
        self.dict(key.py())?.get_item(&key)
    }

    fn __setitem__(&self, key: Any, value: Any) -> PyResult<()> {
        self.dict(key.py())?.set_item(&key, value)
    }

    fn __delitem__(&self, key: Any) -> PyResult<()> {
        self.dict(key.py())?.del_item(&key)
    }

    fn __eq__(&self, other: Any) -> PyResult<bool> {
        self.dict(other.py())?.eq(&other)
    }

    fn __or__<'py>(&self, other: Any<'py>) -> PyResult<Any<'py>> {
        self.dict(other.py())?.bitor(&other)
    }

    fn __ror__<'py>(&self, other: Any<'py>) -> PyResult<Any<'py>> {
        other.bitor(self.dict(other.py())?)
    }

    fn __repr__(&self, py: Python) -> PyResult<String> {
        Ok(self.dict(py)?.repr()?.to_string())
    }

    /// `get`, `items`, `pop` and the other methods of a dict.
    fn __getattr__<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Any<'py>> {
        // Libraries probe objects for attributes. That must fail here, before the row is built.
        PyDict::new(py).getattr(name)?;
        self.dict(py)?.getattr(name)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyType>, (Any<'py>,))> {
        Ok((py.get_type::<PyDict>(), (self.dict(py)?.clone(),)))
    }
}

/// Makes the light rows of one view. Allocating and freeing them would cost a third of a batch, so
/// like CPython's `zip` it keeps the objects, and reuses those that nobody else holds any more.
#[pyclass(frozen, module = "padwise._native")]
pub struct RowMaker {
    view: Py<View>,
    made: Mutex<Vec<Py<Row>>>,
}

const MAX_KEPT_ROWS: usize = 4096;

#[pymethods]
impl RowMaker {
    #[new]
    fn new(view: Py<View>) -> Self {
        let made = Mutex::default();
        Self { view, made }
    }

    fn rows<'py>(&self, indices: Any<'py>) -> PyResult<Bound<'py, PyList>> {
        let (py, view) = (indices.py(), self.view.bind(indices.py()));
        let positions = positions(view, &indices)?;
        let fresh = |position| Row::new(view, position);
        let (Ok(mut made), ..=MAX_KEPT_ROWS) = (self.made.try_lock(), positions.len()) else {
            return PyList::new(py, positions.into_iter().map(fresh));
        };
        for (slot, &position) in positions.iter().enumerate() {
            match made.get_mut(slot) {
                Some(row) if is_unused(py, row) => row.get().position.store(position, Relaxed),
                Some(row) => *row = Py::new(py, fresh(position))?,
                None => made.push(Py::new(py, fresh(position))?),
            }
        }
        PyList::new(py, &made[..positions.len()])
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Py<View>,)) {
        (py.get_type::<Self>(), (self.view.clone_ref(py),))
    }
}

fn is_unused(py: Python, row: &Py<Row>) -> bool {
    // SAFETY: `row` owns a reference to the object, and `py` shows that the GIL is held.
    let references = unsafe { pyo3::ffi::Py_REFCNT(row.as_ptr()) };
    references == 1 && row.get().values.get(py).is_none()
}

/// The view and positions of `rows`, if it is a list of unchanged light rows of one view.
#[pyfunction]
pub fn unpack<'py>(rows: Any<'py>) -> PyResult<Option<(Bound<'py, View>, Positions)>> {
    let (py, Ok(rows)) = (rows.py(), rows.cast_into::<PyList>()) else {
        return Ok(None);
    };
    let (mut view, mut positions) = (None, Vec::with_capacity(rows.len()));
    for row in rows {
        let Ok(row) = row.cast_exact::<Row>().map(Bound::get) else {
            return Ok(None);
        };
        let first = view.get_or_insert_with(|| row.view.bind(py).clone());
        if !first.is(&row.view) || row.changed(py)? {
            return Ok(None);
        }
        positions.push(row.position());
    }
    Ok(view.map(|view| (view, Positions(positions))))
}

/// Indices that need no second pass over Python objects.
#[pyclass(frozen, module = "padwise._native")]
pub struct Positions(Vec<usize>);

/// The positions in `view` of `indices`.
pub fn positions(view: &Bound<View>, indices: &Any) -> PyResult<Vec<usize>> {
    if let Ok(positions) = indices.cast_exact::<Positions>() {
        return Ok(positions.get().0.clone());
    }
    let rows = &view.get().0;
    let position = |item: Any| rows.position(index(&item)?).map_err(raise);
    let mut positions = Vec::new();
    if let Ok(list) = indices.cast::<PyList>() {
        positions.reserve_exact(list.len());
        for item in list {
            positions.push(position(item)?);
        }
    } else if let Ok(array) = indices.cast::<PyArray1<i64>>() {
        positions.reserve_exact(array.len()?);
        for &index in array.try_readonly()?.as_array() {
            positions.push(rows.position(index).map_err(raise)?);
        }
    } else {
        // `tolist` turns a boolean mask into bools, which are refused, where iterating would not.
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
    if item.is_exact_instance_of::<PyBool>() {
        return Err(not_an_integer());
    }
    item.extract().map_err(|error: PyErr| {
        if error.is_instance_of::<PyOverflowError>(item.py()) {
            PyIndexError::new_err(format!("index {item} is out of range"))
        } else {
            not_an_integer()
        }
    })
}
