//! Moving elements in, out and between tensors.

use super::{CHECK, Tensor};
use crate::dtype::{as_bytes, as_bytes_mut};
use crate::ops::check::ensure;
use crate::ops::copy::Copy;
use crate::{DType, Device, Element, Result};

impl Tensor {
    /// A contiguous tensor with these values, in row-major order.
    pub fn from_slice<T: Element>(device: &Device, shape: &[usize], values: &[T]) -> Result<Self> {
        let tensor = Self::empty(device, T::DTYPE, shape)?;
        tensor.write_bytes(as_bytes(values))?;
        Ok(tensor)
    }

    /// The elements in row-major order, once the work queued so far has finished. `T` must be the tensor's type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        ensure!(CHECK, T::DTYPE == self.dtype, "cannot read {self:?} as {}; convert it with `to_dtype`", T::DTYPE);
        let mut values = vec![T::default(); self.len()];
        self.read_bytes(as_bytes_mut(&mut values))?;
        Ok(values)
    }

    /// Sets the elements from their little-endian bytes, in row-major order. `bytes` is not read after this returns, even
    /// if it is pinned memory.
    pub fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        ensure!(CHECK, bytes.len() == self.bytes(), "{self:?} takes {} bytes, not {}", self.bytes(), bytes.len());
        self.write_contiguously(|tensor| tensor.device().upload(tensor, bytes))
    }

    /// Gets the elements' little-endian bytes, in row-major order, once the work queued so far has finished.
    pub fn read_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        ensure!(CHECK, bytes.len() == self.bytes(), "{self:?} has {} bytes, not {}", self.bytes(), bytes.len());
        let contiguous = if self.is_contiguous() { self } else { &self.to_dtype(self.dtype)? };
        self.device().download(contiguous, bytes)
    }

    /// Sets every element to zero.
    pub fn fill_with_zeros(&self) -> Result<()> {
        self.write_contiguously(|tensor| tensor.device().clear(tensor))
    }

    /// Copies a tensor of the same shape on the same device. Floats are converted, to the nearest.
    pub fn copy_from(&self, source: &Self) -> Result<()> {
        self.device().run(&Copy { from: source, to: self })
    }

    /// A contiguous copy in another float type, or in the same type.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        let copy = Self::empty(self.device(), dtype, self.shape())?;
        copy.copy_from(self)?;
        Ok(copy)
    }

    fn write_contiguously(&self, write: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        if self.is_contiguous() {
            return write(self);
        }
        let staged = Self::empty(self.device(), self.dtype, self.shape())?;
        write(&staged)?;
        self.copy_from(&staged)
    }
}
