//! Hands tensors to NumPy without copying.

use numpy::ndarray::{ArrayViewMut, IxDyn};
use numpy::{Element, PyArray, PyArray1};
use padwise_core::{DType, Tensor};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

pub type Integers<'py> = Bound<'py, PyArray1<i64>>;

/// The base object of a NumPy array. When the last view of the array is freed, the tensor's memory
/// returns to the pool.
#[pyclass(frozen, module = "padwise._native")]
struct Memory(Tensor);

pub fn to_numpy(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    match tensor.dtype() {
        DType::Bool => wrap::<bool>(py, tensor),
        DType::Int8 => wrap::<i8>(py, tensor),
        DType::Int16 => wrap::<i16>(py, tensor),
        DType::Int32 => wrap::<i32>(py, tensor),
        DType::Int64 => wrap::<i64>(py, tensor),
        DType::UInt8 => wrap::<u8>(py, tensor),
        DType::UInt16 => wrap::<u16>(py, tensor),
        DType::UInt32 => wrap::<u32>(py, tensor),
        DType::UInt64 => wrap::<u64>(py, tensor),
        DType::Float16 => wrap::<half::f16>(py, tensor),
        DType::Float32 => wrap::<f32>(py, tensor),
        DType::Float64 => wrap::<f64>(py, tensor),
    }
}

/// Returns an error if the product of the nonzero axes is out of range. That can happen for an empty
/// tensor, and neither NumPy nor torch can compute its strides then.
pub fn check_shape(tensor: &Tensor) -> PyResult<()> {
    let mut axes = tensor.shape().iter().map(|&len| len.max(1));
    match axes.try_fold(tensor.dtype().size(), usize::checked_mul) {
        Some(bytes) if bytes <= isize::MAX as usize => Ok(()),
        _ => Err(PyValueError::new_err("the batch has an impossible shape")),
    }
}

fn wrap<T: Element>(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    check_shape(&tensor)?;
    let data = tensor.elements_mut::<u8>().as_mut_ptr().cast::<T>();
    let memory = Bound::new(py, Memory(tensor))?;
    let shape = IxDyn(memory.get().0.shape());
    // SAFETY: a tensor holds one aligned, filled element of its dtype (which is `T`) for each index
    // of its shape, and the check above keeps the strides in range. The elements are on the heap,
    // so moving the tensor left them in place. `memory` keeps them alive for as long as the array,
    // and nothing in Rust reads them again.
    let array = unsafe {
        let view = ArrayViewMut::from_shape_ptr(shape, data);
        PyArray::borrow_from_array(&view, memory.into_any())
    };
    Ok(array.into_any())
}
