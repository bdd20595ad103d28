use bytemuck::Pod;

use crate::plan::Plan;
use crate::pool::Buffer;
use crate::{DType, Result};

/// A contiguous output that owns its memory.
pub struct Tensor {
    buffer: Buffer,
    shape: Vec<usize>,
    dtype: DType,
}

impl Tensor {
    /// Allocates the output of `plan`. Its content is arbitrary until it is filled.
    pub(crate) fn new(plan: &Plan) -> Result<Self> {
        Ok(Self {
            buffer: Buffer::new(plan.bytes())?,
            shape: plan.shape.clone(),
            dtype: plan.dtype,
        })
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns the memory as elements of `T`. The size of `T` must divide the size of the memory.
    pub fn elements<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(self.buffer.bytes())
    }

    pub fn elements_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.buffer.bytes_mut())
    }
}
