//! Moving elements in, out and between tensors.

use super::copy::Copy;
use crate::checker::ensure;
use crate::device::workers::copy_in_parallel;
use crate::device::{DeviceLock, Executor};
use crate::dtype::{as_bytes, as_bytes_mut};
use crate::tensor::{CHECK, Tensor};
use crate::{DType, Device, Element, Result};

impl Tensor {
    /// A contiguous tensor of zeros.
    pub fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let tensor = Self::empty(device, dtype, shape)?;
        tensor.fill_with_zeros()?;
        Ok(tensor)
    }

    /// A contiguous tensor with these values, in row-major order.
    pub fn from_slice<T: Element>(device: &Device, shape: &[usize], values: &[T]) -> Result<Self> {
        let tensor = Self::empty(device, T::DTYPE, shape)?;
        tensor.write_bytes(as_bytes(values))?;
        Ok(tensor)
    }

    /// The elements in row-major order, once the work queued so far has finished. `T` must be the tensor's type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        ensure!(CHECK, T::DTYPE == self.dtype(), "cannot read {self:?} as {}; convert it with `to_dtype`", T::DTYPE);
        let mut values = vec![T::default(); self.len()];
        self.read_bytes(as_bytes_mut(&mut values))?;
        Ok(values)
    }

    /// Sets the elements from their little-endian bytes, in row-major order. `bytes` is not read after this returns, even
    /// if it is pinned memory.
    pub fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        ensure!(CHECK, bytes.len() == self.bytes(), "{self:?} takes {} bytes, not {}", self.bytes(), bytes.len());
        self.write_contiguously(|tensor| tensor.upload(&tensor.device().lock(), bytes))
    }

    /// Gets the elements' little-endian bytes, in row-major order, once the work queued so far has finished.
    pub fn read_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        ensure!(CHECK, bytes.len() == self.bytes(), "{self:?} has {} bytes, not {}", self.bytes(), bytes.len());
        let contiguous = if self.is_contiguous() { self } else { &self.to_dtype(self.dtype())? };
        contiguous.download(&self.device().lock(), bytes)
    }

    /// Sets every element to zero.
    pub fn fill_with_zeros(&self) -> Result<()> {
        self.write_contiguously(|tensor| tensor.clear(&tensor.device().lock()))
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
        let staged = Self::empty(self.device(), self.dtype(), self.shape())?;
        write(&staged)?;
        self.copy_from(&staged)
    }

    // These three check that they stay within the tensor.

    fn upload(&self, _: &DeviceLock, bytes: &[u8]) -> Result<()> {
        assert!(self.is_contiguous() && self.bytes() == bytes.len());
        match self.device().executor() {
            Executor::Cpu => {
                // SAFETY: the tensor covers the range, and this thread holds the device lock.
                unsafe { self.pointer::<u8>().copy_from(bytes.as_ptr(), bytes.len()) };
                Ok(())
            }
            // SAFETY: the tensor covers the range.
            Executor::Gpu(driver) if !self.is_empty() => unsafe {
                driver.upload(self.as_ptr().addr(), bytes, copy_in_parallel)
            },
            _ => Ok(()),
        }
    }

    fn download(&self, _: &DeviceLock, bytes: &mut [u8]) -> Result<()> {
        assert!(self.is_contiguous() && self.bytes() == bytes.len());
        match self.device().executor() {
            Executor::Cpu => {
                // SAFETY: the tensor covers the range, host memory is always initialised, and this thread holds the device lock.
                unsafe { self.pointer::<u8>().copy_to(bytes.as_mut_ptr(), bytes.len()) };
                Ok(())
            }
            // SAFETY: the tensor covers the range.
            Executor::Gpu(driver) if !self.is_empty() => unsafe { driver.download(self.as_ptr().addr(), bytes) },
            _ => Ok(()),
        }
    }

    pub(super) fn clear(&self, _: &DeviceLock) -> Result<()> {
        assert!(self.is_contiguous());
        match self.device().executor() {
            Executor::Cpu => {
                // SAFETY: the tensor covers the range, and this thread holds the device lock.
                unsafe { self.pointer::<u8>().write_bytes(0, self.bytes()) };
                Ok(())
            }
            // SAFETY: the tensor covers the range.
            Executor::Gpu(driver) if !self.is_empty() => unsafe { driver.clear(self.as_ptr().addr(), self.bytes()) },
            _ => Ok(()),
        }
    }
}
