//! The native part of light rows, which makes them cheap to hand out and to turn back into
//! positions. Python code makes them act as dicts.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList};
use pyo3::{PyTraverseError, PyVisit};

use crate::indices::{Positions, positions};
use crate::view::View;

type Any<'py> = Bound<'py, PyAny>;

const MAX_KEPT_HANDLES: usize = 4096;

/// A position in a view, and the values that have been read from there.
#[pyclass(frozen, subclass, module = "padwise._native")]
pub struct Handle {
    #[pyo3(get, name = "_view")]
    view: Py<PyAny>,
    /// The position in the view. It changes only while nobody but the pool holds the handle.
    position: AtomicUsize,
    cells: OnceLock<Cells>,
}

struct Cells {
    /// The values that the user sees, and is free to change.
    values: Py<PyDict>,
    /// The values as they were read, in lists and dicts of their own, to detect changes by.
    originals: Py<PyDict>,
}

#[pymethods]
impl Handle {
    #[new]
    fn new(view: Py<PyAny>, position: usize) -> Self {
        Self {
            view,
            position: position.into(),
            cells: OnceLock::new(),
        }
    }

    #[getter(_position)]
    fn position(&self) -> usize {
        self.position.load(Relaxed)
    }

    #[getter(_values)]
    fn values(&self) -> Option<&Py<PyDict>> {
        self.cells.get().map(|cells| &cells.values)
    }

    #[getter(_changed)]
    fn changed(&self, py: Python) -> bool {
        let differ = |cells: &Cells| !is_intact(cells.values.bind(py), cells.originals.bind(py));
        self.cells.get().is_some_and(differ)
    }

    fn _open(&self, names: Bound<PyDict>, unread: Any) -> PyResult<&Py<PyDict>> {
        let values = PyDict::new(names.py());
        (names.iter()).try_for_each(|(name, _)| values.set_item(name, &unread))?;
        let (originals, values) = (values.copy()?.unbind(), values.unbind());
        Ok(&self
            .cells
            .get_or_init(|| Cells { values, originals })
            .values)
    }

    fn _remember(&self, name: Any, value: Any) -> PyResult<()> {
        if let Some(Cells { values, originals }) = self.cells.get() {
            (originals.bind(name.py())).set_item(&name, snapshot(&value)?)?;
            values.bind(name.py()).set_item(&name, value)?;
        }
        Ok(())
    }

    // No `__clear__` is needed, because every reference cycle passes through a dict, whose own
    // `clear` breaks it.
    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        if let Some(cells) = self.cells.get() {
            visit.call(&cells.values)?;
            visit.call(&cells.originals)?;
        }
        visit.call(&self.view)
    }
}

/// Copies the lists and dicts in `value` at every depth. The other objects in them are shared.
fn snapshot<'py>(value: &Any<'py>) -> PyResult<Any<'py>> {
    let py = value.py();
    if let Ok(list) = value.cast_exact::<PyList>() {
        let copy = list.get_slice(0, list.len());
        // A list that starts with a number rarely holds containers. If it does, `is_intact` takes
        // the shared ones for changed.
        if list.get_item(0).is_ok_and(|first| !is_number(&first)) {
            for (index, item) in list.iter().enumerate() {
                copy.set_item(index, snapshot(&item)?)?;
            }
        }
        Ok(copy.into_any())
    } else if let Ok(dict) = value.cast_exact::<PyDict>() {
        let copy = PyDict::new(py);
        for (key, item) in dict {
            copy.set_item(key, snapshot(&item)?)?;
        }
        Ok(copy.into_any())
    } else {
        Ok(value.clone())
    }
}

/// Returns whether `value` still holds the same objects as its `snapshot`. It compares by identity,
/// because `==` would miss a change from 1 to 1.0.
fn is_intact(value: &Any, snapshot: &Any) -> bool {
    if value.is(snapshot) {
        // An unhashable object is likely mutable, so it may have been changed in place.
        is_number(value) || value.hash().is_ok()
    } else if let (Ok(list), Ok(old)) = (value.cast_exact::<PyList>(), snapshot.cast::<PyList>()) {
        let mut items = list.iter().zip(old);
        list.len() == old.len() && items.all(|(item, old)| is_intact(&item, &old))
    } else if let (Ok(dict), Ok(old)) = (value.cast_exact::<PyDict>(), snapshot.cast::<PyDict>()) {
        let mut entries = dict.iter().zip(old);
        dict.len() == old.len()
            && entries.all(|(new, old)| new.0.is(&old.0) && is_intact(&new.1, &old.1))
    } else {
        false
    }
}

#[inline]
fn is_number(value: &Any) -> bool {
    value.is_exact_instance_of::<PyInt>() || value.is_exact_instance_of::<PyFloat>()
}

/// Hands out the handles of one view. Allocating and freeing them would take a third of the time of
/// a batch. So, like CPython's `zip`, the pool keeps the objects and reuses those that nobody else
/// holds any more.
#[pyclass(frozen, module = "padwise._native")]
pub struct HandlePool {
    view: Py<View>,
    /// Makes the handle of a position.
    new_handle: Py<PyAny>,
    kept: Mutex<Vec<Py<Handle>>>,
}

#[pymethods]
impl HandlePool {
    #[new]
    fn new(view: Py<View>, new_handle: Py<PyAny>) -> Self {
        Self {
            view,
            new_handle,
            kept: Mutex::default(),
        }
    }

    fn handles<'py>(&self, indices: Any<'py>) -> PyResult<Bound<'py, PyList>> {
        let (py, positions) = (indices.py(), positions(&self.view.get().0, &indices)?);
        let fresh = |position: usize| -> PyResult<Py<Handle>> {
            let handle = self.new_handle.bind(py).call1((position,))?;
            Ok(handle.cast_into()?.unbind())
        };
        let (Ok(mut kept), ..=MAX_KEPT_HANDLES) = (self.kept.try_lock(), positions.len()) else {
            let handles = positions.into_iter().map(fresh);
            return PyList::new(py, handles.collect::<PyResult<Vec<_>>>()?);
        };
        for (slot, &position) in positions.iter().enumerate() {
            match kept.get_mut(slot) {
                Some(old) if is_unused(py, old) => old.get().position.store(position, Relaxed),
                Some(old) => *old = fresh(position)?,
                None => kept.push(fresh(position)?),
            }
        }
        PyList::new(py, &kept[..positions.len()])
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        // If `handles` holds the lock, the pool is in use and cannot be garbage, so skipping the
        // kept handles is safe.
        if let Ok(kept) = self.kept.try_lock() {
            kept.iter().try_for_each(|handle| visit.call(handle))?;
        }
        visit.call(&self.new_handle)
    }
}

/// Returns whether `handle` can be reused: only the pool holds it, and its values were never read.
fn is_unused(_py: Python, handle: &Py<Handle>) -> bool {
    // SAFETY: `handle` owns a reference to the object, and `_py` shows that the GIL is held.
    let references = unsafe { pyo3::ffi::Py_REFCNT(handle.as_ptr()) };
    references == 1 && handle.get().cells.get().is_none()
}

/// Returns the view and the positions of `rows`, if that is a list of unchanged handles of one
/// view.
#[pyfunction]
pub fn unpack<'py>(rows: Any<'py>) -> Option<(Any<'py>, Positions)> {
    let (py, rows) = (rows.py(), rows.cast_into::<PyList>().ok()?);
    let (mut view, mut positions) = (None, Vec::with_capacity(rows.len()));
    for row in rows {
        let handle = row.cast::<Handle>().ok()?.get();
        let first = view.get_or_insert_with(|| handle.view.bind(py).clone());
        if !first.is(&handle.view) || handle.changed(py) {
            return None;
        }
        positions.push(handle.position());
    }
    Some((view?, Positions(positions)))
}
