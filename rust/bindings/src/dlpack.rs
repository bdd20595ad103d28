//! Hands tensors to torch through DLPack, without copying.
//!
//! This is quicker than going through NumPy, and torch needs no GIL to free such a tensor.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use padwise_core::{DType, Tensor};
use pyo3::ffi::{PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New, PyObject};
use pyo3::prelude::*;

use crate::output::check_shape;

/// The name of a capsule that nobody has taken. A consumer renames it, and then owns the tensor.
const UNUSED: &CStr = c"dltensor";
const CPU: i32 = 1;

/// The fields up to `deleter` are those of `DLManagedTensor` in `dlpack.h`.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    dtype: DataType,
    shape: *mut i64,
    /// Null stands for a contiguous tensor.
    strides: *mut i64,
    byte_offset: u64,
    manager_ctx: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
    /// These two own the memory that `data` and `shape` point to.
    owners: (Tensor, Vec<i64>),
}

#[repr(C)]
struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl From<DType> for DataType {
    fn from(dtype: DType) -> Self {
        let code = match dtype {
            DType::Int8 | DType::Int16 | DType::Int32 | DType::Int64 => 0,
            DType::UInt8 | DType::UInt16 | DType::UInt32 | DType::UInt64 => 1,
            DType::Float16 | DType::Float32 | DType::Float64 => 2,
            DType::Bool => 6,
        };
        let (bits, lanes) = (8 * dtype.size() as u8, 1);
        Self { code, bits, lanes }
    }
}

pub fn to_capsule(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    check_shape(&tensor)?;
    let mut shape: Vec<_> = tensor.shape().iter().map(|&len| len as i64).collect();
    // The elements and the shape are on the heap, so moving their owners leaves them in place.
    let managed = Box::into_raw(Box::new(Managed {
        data: tensor.elements_mut::<u8>().as_mut_ptr().cast(),
        device: [CPU, 0],
        ndim: shape.len() as i32,
        dtype: tensor.dtype().into(),
        shape: shape.as_mut_ptr(),
        strides: null_mut(),
        byte_offset: 0,
        manager_ctx: null_mut(),
        deleter: delete,
        owners: (tensor, shape),
    }));
    // SAFETY: the GIL is held, and the name is static. The new capsule owns `managed`, and if none
    // could be made, nothing else has seen that pointer.
    unsafe {
        let capsule = PyCapsule_New(managed.cast(), UNUSED.as_ptr(), Some(delete_if_unused));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete(managed))
    }
}

/// Returns the tensor's memory to the pool. Any thread may call this.
///
/// # Safety
///
/// `managed` must come from `to_capsule`, and must not be used again.
unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: `to_capsule` made the pointer from a box.
    drop(unsafe { Box::from_raw(managed) });
}

/// The destructor of a capsule.
///
/// # Safety
///
/// `capsule` must come from `to_capsule`, and the GIL must be held.
unsafe extern "C" fn delete_if_unused(capsule: *mut PyObject) {
    // SAFETY: a capsule that still has its first name still owns its tensor.
    unsafe {
        if PyCapsule_IsValid(capsule, UNUSED.as_ptr()) != 0 {
            delete(PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
        }
    }
}
