//! Reads one column of Python lists, arrays or numbers into the buffers of Arrow lists.

use numpy::ndarray::ArrayViewD;
use numpy::{IntoPyArray, PyArray1, PyArrayDyn, PyArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyTuple};

use crate::error::DataError;
use crate::output::Integers;

type Any<'py> = Bound<'py, PyAny>;

/// Returns a pair for each depth of `cells`: the list offsets (or, at the last depth, the values)
/// and the positions of the nulls.
///
/// Returns `None` if it meets a value such as a string before it has met any number.
#[pyfunction]
pub fn read_cells<'py>(
    name: &str,
    cells: Vec<Any<'py>>,
    simplify: Any<'py>,
    max_depth: usize,
) -> PyResult<Option<Vec<(Any<'py>, Integers<'py>)>>> {
    let py = simplify.py();
    let mut reader = Reader {
        levels: Vec::new(),
        simplify,
        max_depth,
    };
    for (row, cell) in cells.iter().enumerate() {
        let reason = match reader.push(cell, 0) {
            Ok(()) => continue,
            Err(Stop::Python(error)) => return Err(error),
            Err(Stop::Mixed) if !reader.has_numbers() => return Ok(None),
            Err(Stop::Mixed) => "mixes numbers with other values, or lists of different depth",
            Err(Stop::TooDeep) => &format!("lists nest more than {max_depth} deep"),
            Err(Stop::TooLarge) => "holds an integer too large for int64, or to mix with floats",
        };
        return Err(DataError::new_err(format!(
            "column '{name}', row {row}: {reason}; columns=[...] leaves a column out"
        )));
    }
    let levels = reader.levels.into_iter().map(|level| level.finish(py));
    Ok(Some(levels.collect()))
}

/// The reason why a cell could not be read.
enum Stop {
    Mixed,
    TooDeep,
    TooLarge,
    Python(PyErr),
}

impl<E: Into<PyErr>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Python(error.into())
    }
}

struct Reader<'py> {
    levels: Vec<Level>,
    /// A Python function that turns tensors and the like into values that `push` can read, or
    /// returns `NotImplemented`.
    simplify: Any<'py>,
    max_depth: usize,
}

/// All items at one depth. Their kind is unknown until the first item that is not `None`.
#[derive(Default)]
struct Level {
    items: Items,
    nulls: Vec<i64>,
}

#[derive(Default)]
enum Items {
    #[default]
    Unknown,
    /// Where each list ends.
    Lists(Vec<i64>),
    Bools(Vec<bool>),
    Integers(Vec<i64>),
    Floats(Vec<f64>),
}

impl<'py> Reader<'py> {
    fn has_numbers(&self) -> bool {
        let is_number = |level: &Level| !matches!(level.items, Items::Unknown | Items::Lists(_));
        self.levels.iter().any(is_number)
    }

    #[inline]
    fn level(&mut self, depth: usize) -> &mut Level {
        if depth == self.levels.len() {
            self.levels.push(Level::default());
        }
        &mut self.levels[depth]
    }

    #[inline]
    fn push(&mut self, item: &Any<'py>, depth: usize) -> Result<(), Stop> {
        match item.cast_exact::<PyInt>() {
            Ok(int) => (self.level(depth)).integer(int.extract().map_err(|_| Stop::TooLarge)?),
            Err(_) => self.push_other(item, depth, true),
        }
    }

    fn push_other(&mut self, item: &Any<'py>, depth: usize, simplify: bool) -> Result<(), Stop> {
        if item.is_none() {
            self.level(depth).null();
            Ok(())
        } else if let Ok(list) = item.cast::<PyList>() {
            self.list(depth, list.iter(), |this, it| this.push(&it, depth + 1))
        } else if let Ok(float) = item.cast::<PyFloat>() {
            self.level(depth).float(float.value())
        } else if let Ok(flag) = item.cast::<PyBool>() {
            self.level(depth).flag(flag.is_true())
        } else if let Ok(int) = item.cast::<PyInt>() {
            (self.level(depth)).integer(int.extract().map_err(|_| Stop::TooLarge)?)
        } else if let Ok(tuple) = item.cast::<PyTuple>() {
            self.list(depth, tuple.iter(), |this, it| this.push(&it, depth + 1))
        } else if simplify {
            self.push_other(&self.simplify.call1((item,))?, depth, false)
        } else if let Ok(array) = item.cast::<PyArrayDyn<i64>>() {
            self.array(array.try_readonly()?.as_array(), depth, Level::integer)
        } else if let Ok(array) = item.cast::<PyArrayDyn<f64>>() {
            self.array(array.try_readonly()?.as_array(), depth, Level::float)
        } else if let Ok(array) = item.cast::<PyArrayDyn<bool>>() {
            self.array(array.try_readonly()?.as_array(), depth, Level::flag)
        } else {
            Err(Stop::Mixed)
        }
    }

    fn array<T: Copy>(
        &mut self,
        array: ArrayViewD<T>,
        depth: usize,
        push: impl Fn(&mut Level, T) -> Result<(), Stop> + Copy,
    ) -> Result<(), Stop> {
        match array.ndim() {
            0 => (array.iter()).try_for_each(|&value| push(self.level(depth), value)),
            1 => self.list(depth, array.iter(), |this, &value| {
                push(this.level(depth + 1), value)
            }),
            _ => self.list(depth, array.outer_iter(), |this, inner| {
                this.array(inner, depth + 1, push)
            }),
        }
    }

    fn list<T>(
        &mut self,
        depth: usize,
        mut members: impl Iterator<Item = T>,
        push: impl Fn(&mut Self, T) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        if depth == self.max_depth {
            return Err(Stop::TooDeep);
        }
        self.level(depth);
        members.try_for_each(|member| push(self, member))?;
        let end = self.level(depth + 1).len();
        self.level(depth).end_list(end as i64)
    }
}

impl Level {
    fn len(&self) -> usize {
        match &self.items {
            Items::Unknown => self.nulls.len(),
            Items::Lists(items) | Items::Integers(items) => items.len(),
            Items::Bools(items) => items.len(),
            Items::Floats(items) => items.len(),
        }
    }

    fn null(&mut self) {
        self.nulls.push(self.len() as i64);
        match &mut self.items {
            Items::Unknown => {}
            Items::Lists(ends) => ends.push(ends.last().copied().unwrap_or(0)),
            Items::Bools(items) => items.push(false),
            Items::Integers(items) => items.push(0),
            Items::Floats(items) => items.push(0.0),
        }
    }

    fn end_list(&mut self, end: i64) -> Result<(), Stop> {
        if let Items::Unknown = self.items {
            self.items = Items::Lists(vec![0; self.nulls.len()]);
        }
        let Items::Lists(ends) = &mut self.items else {
            return Err(Stop::Mixed);
        };
        ends.push(end);
        Ok(())
    }

    fn flag(&mut self, value: bool) -> Result<(), Stop> {
        if let Items::Unknown = self.items {
            self.items = Items::Bools(vec![false; self.nulls.len()]);
        }
        let Items::Bools(items) = &mut self.items else {
            return self.integer(value.into());
        };
        items.push(value);
        Ok(())
    }

    #[inline]
    fn integer(&mut self, value: i64) -> Result<(), Stop> {
        match &mut self.items {
            Items::Integers(items) => items.push(value),
            Items::Floats(items) => items.push(to_float(value)?),
            _ => {
                let mut items = self.take_integers()?;
                items.push(value);
                self.items = Items::Integers(items);
            }
        }
        Ok(())
    }

    fn float(&mut self, value: f64) -> Result<(), Stop> {
        if let Items::Floats(items) = &mut self.items {
            items.push(value);
            return Ok(());
        }
        let before = self.take_integers()?.into_iter().map(to_float);
        self.items = Items::Floats(before.chain([Ok(value)]).collect::<Result<_, _>>()?);
        Ok(())
    }

    /// Returns the items so far as integers, so that the caller can change the level's type.
    fn take_integers(&mut self) -> Result<Vec<i64>, Stop> {
        match &mut self.items {
            Items::Unknown => Ok(vec![0; self.nulls.len()]),
            Items::Bools(items) => Ok(items.iter().map(|&flag| flag.into()).collect()),
            Items::Integers(items) => Ok(std::mem::take(items)),
            Items::Lists(_) | Items::Floats(_) => Err(Stop::Mixed),
        }
    }

    fn finish(self, py: Python<'_>) -> (Any<'_>, Integers<'_>) {
        let items = match self.items {
            Items::Unknown => py.None().into_bound(py),
            Items::Lists(ends) => PyArray1::from_iter(py, [0].into_iter().chain(ends)).into_any(),
            Items::Bools(items) => items.into_pyarray(py).into_any(),
            Items::Integers(items) => items.into_pyarray(py).into_any(),
            Items::Floats(items) => items.into_pyarray(py).into_any(),
        };
        (items, self.nulls.into_pyarray(py))
    }
}

fn to_float(value: i64) -> Result<f64, Stop> {
    (value.unsigned_abs() <= padwise_core::EXACT_IN_F64)
        .then_some(value as f64)
        .ok_or(Stop::TooLarge)
}
