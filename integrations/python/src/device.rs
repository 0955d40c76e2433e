//! A device with the caller's stream and allocator, views of the caller's memory, and errors as Python's exceptions.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{NonNull, with_exposed_provenance_mut};

use lanefuse::{Allocator, DType, Error, Tensor};
use pyo3::exceptions::{PyMemoryError, PyNotImplementedError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

/// An address, the name of a type, a shape, and strides in elements.
#[derive(FromPyObject)]
pub struct View(usize, PyBackedStr, Vec<usize>, Vec<usize>);

pub fn parse_dtype(name: &str) -> PyResult<DType> {
    match name {
        "bf16" => Ok(DType::BF16),
        "f16" => Ok(DType::F16),
        "f32" => Ok(DType::F32),
        "u32" => Ok(DType::U32),
        "u8" => Ok(DType::U8),
        _ => Err(PyTypeError::new_err(format!("there is no type {name}"))),
    }
}

#[pyclass(frozen)]
pub struct Device(lanefuse::Device);

#[pymethods]
impl Device {
    #[new]
    fn open(python: Python, name: &str) -> PyResult<Self> {
        run(python, || lanefuse::Device::open(name)).map(Self)
    }

    /// `allocate(bytes)` returns an address, and an object that keeps that memory alive.
    fn on_stream(&self, stream: usize, allocate: Py<PyAny>) -> PyResult<Self> {
        // SAFETY: the package calls on the result only while that stream of this GPU is PyTorch's current one, and so is
        // live. The allocator is ordered by it.
        let device = unsafe {
            self.0.on_stream(with_exposed_provenance_mut(stream)).map_err(exception)?.with_allocator(Callback(allocate))
        };
        // Dropping the last handle could wait for the stream, which its owner may have destroyed by then.
        std::mem::forget(device.clone());
        Ok(Self(device))
    }

    fn synchronize(&self, python: Python) -> PyResult<()> {
        run(python, || self.0.synchronize())
    }
}

impl Device {
    pub fn tensor(&self, View(address, dtype, shape, strides): &View) -> PyResult<Tensor> {
        let dtype = parse_dtype(dtype)?;
        // An empty tensor's address may be null.
        if shape.contains(&0) {
            return Tensor::empty(&self.0, dtype, shape).map_err(exception);
        }
        // SAFETY: the package describes a live tensor of this device, whose memory is used in the order of the stream.
        unsafe { Tensor::from_raw_parts(&self.0, with_exposed_provenance_mut(*address), dtype, shape, strides) }
            .map_err(exception)
    }

    pub fn tensors<const N: usize>(&self, views: &[View; N]) -> PyResult<[Tensor; N]> {
        let tensors = views.iter().map(|view| self.tensor(view)).collect::<PyResult<Vec<_>>>()?;
        Ok(tensors.try_into().expect("there is one for each view"))
    }
}

thread_local! {
    /// What the allocator raised, which says more than the library's own error would.
    static ALLOCATOR_ERROR: Cell<Option<PyErr>> = const { Cell::new(None) };
}

struct Callback(Py<PyAny>);

// SAFETY: the package's callback returns new memory of the size that is asked for, and its owner.
unsafe impl Allocator for Callback {
    type Block = Py<PyAny>;

    fn allocate(&self, bytes: usize) -> Option<(NonNull<c_void>, Py<PyAny>)> {
        let result = Python::attach(|python| self.0.call1(python, (bytes,))?.extract::<(usize, Py<PyAny>)>(python));
        let (address, owner) = result.map_err(|error| ALLOCATOR_ERROR.set(Some(error))).ok()?;
        Some((NonNull::new(with_exposed_provenance_mut(address))?, owner))
    }
}

/// Lets other Python threads go on while `work` runs.
pub fn run<T: Send>(python: Python, work: impl FnOnce() -> lanefuse::Result<T> + Send) -> PyResult<T> {
    python.detach(work).map_err(exception)
}

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::InvalidArgument { .. } => PyValueError::new_err(message),
        Error::Unsupported { .. } => PyNotImplementedError::new_err(message),
        Error::OutOfMemory { .. } => ALLOCATOR_ERROR.take().unwrap_or_else(|| PyMemoryError::new_err(message)),
        _ => PyRuntimeError::new_err(message),
    }
}
