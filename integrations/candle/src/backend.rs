//! All that depends on the kind of device: its stream, new memory on it, and the pointer to that memory.

use std::ffi::c_void;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cpu_backend::CpuDevice;
use candle_core::{CpuStorage, DType, Device, Error, Result, Shape, Storage};

/// lanefuse's handle to the same device, which queues its work on candle's stream.
///
/// # Safety
///
/// `device`, or a clone of it, must outlive the result and all of its tensors.
pub unsafe fn open(device: &Device) -> Result<lanefuse::Device> {
    match device {
        Device::Cpu => Ok(lanefuse::Device::cpu()),
        #[cfg(feature = "cuda")]
        // SAFETY: passed on to the caller.
        Device::Cuda(device) => unsafe { cuda::open(device) },
        _ => Err(unsupported_device()),
    }
}

/// Memory for a contiguous tensor, with any contents.
pub fn allocate(device: &Device, dtype: DType, shape: &Shape) -> Result<Storage> {
    match device {
        // Rust may not view host memory that was never written.
        Device::Cpu => CpuDevice.zeros_impl(shape, dtype).map(Storage::Cpu),
        #[cfg(feature = "cuda")]
        // SAFETY: only kernels touch this memory, and any bits are a number to them.
        Device::Cuda(device) => unsafe { device.alloc_uninit(shape, dtype) }.map(Storage::Cuda),
        _ => Err(unsupported_device()),
    }
}

fn unsupported_device() -> Error {
    Error::msg("lanefuse runs on candle's CPU device, and on its CUDA device if lanefuse-candle has the feature `cuda`")
}

pub fn unsupported_dtype(dtype: DType) -> Error {
    Error::msg(format!("lanefuse takes f32, bf16 and f16, and u32 for targets, but not {}", dtype.as_str()))
}

/// One of candle's buffers.
///
/// On CUDA, asking for a pointer also marks a read or a write at this point of the stream, for other streams to wait
/// for. So ask once more after the work on that memory is queued.
pub trait Memory {
    /// How many elements it holds.
    fn length(&self) -> Result<usize>;
    /// The first element, to read.
    fn pointer(&self) -> Result<*const c_void>;
    /// The first element, to write.
    fn pointer_mut(&mut self) -> Result<*mut c_void>;
}

/// Evaluates `$result` for the `$elements` of `$buffer`, whose enum `$kind` has a variant for each type.
macro_rules! for_any_dtype {
    ($kind:ident, $buffer:expr, $dtype:expr, $elements:ident => $result:expr) => {
        match $buffer {
            $kind::F32($elements) => Ok($result),
            $kind::BF16($elements) => Ok($result),
            $kind::F16($elements) => Ok($result),
            $kind::U32($elements) => Ok($result),
            $kind::U8($elements) => Ok($result),
            _ => Err(unsupported_dtype($dtype)),
        }
    };
}

impl Memory for CpuStorage {
    fn length(&self) -> Result<usize> {
        for_any_dtype!(Self, self, self.dtype(), elements => elements.len())
    }

    fn pointer(&self) -> Result<*const c_void> {
        for_any_dtype!(Self, self, self.dtype(), elements => elements.as_ptr().cast())
    }

    fn pointer_mut(&mut self) -> Result<*mut c_void> {
        for_any_dtype!(Self, self, self.dtype(), elements => elements.as_mut_ptr().cast())
    }
}

impl Memory for Storage {
    fn length(&self) -> Result<usize> {
        match self {
            Self::Cpu(storage) => storage.length(),
            #[cfg(feature = "cuda")]
            Self::Cuda(storage) => storage.length(),
            _ => Err(unsupported_device()),
        }
    }

    fn pointer(&self) -> Result<*const c_void> {
        match self {
            Self::Cpu(storage) => storage.pointer(),
            #[cfg(feature = "cuda")]
            Self::Cuda(storage) => storage.pointer(),
            _ => Err(unsupported_device()),
        }
    }

    fn pointer_mut(&mut self) -> Result<*mut c_void> {
        match self {
            Self::Cpu(storage) => storage.pointer_mut(),
            #[cfg(feature = "cuda")]
            Self::Cuda(storage) => storage.pointer_mut(),
            _ => Err(unsupported_device()),
        }
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use std::collections::btree_map::{BTreeMap, Entry};
    use std::sync::{Mutex, PoisonError};

    use candle_core::cuda::CudaStorageSlice;
    use candle_core::cuda::cudarc::driver::{DevicePtr, DevicePtrMut};
    use candle_core::{CudaDevice, CudaStorage};

    use super::*;

    /// Each GPU is opened once, so that its kernels are loaded once.
    static GPUS: Mutex<BTreeMap<usize, lanefuse::Device>> = Mutex::new(BTreeMap::new());

    /// # Safety
    ///
    /// As for [`super::open`].
    pub unsafe fn open(device: &CudaDevice) -> Result<lanefuse::Device> {
        let (stream, mut gpus) = (device.cuda_stream(), GPUS.lock().unwrap_or_else(PoisonError::into_inner));
        let ordinal = stream.context().ordinal();
        let gpu = match gpus.entry(ordinal) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(lanefuse::Device::open(&format!("cuda:{ordinal}")).map_err(Error::wrap)?)
            }
        };
        // SAFETY: the stream is this GPU's, in the primary context that both libraries use. `device` keeps it alive.
        unsafe { gpu.on_stream(stream.cu_stream().cast()) }.map_err(Error::wrap)
    }

    impl Memory for CudaStorage {
        fn length(&self) -> Result<usize> {
            for_any_dtype!(CudaStorageSlice, &self.slice, self.dtype(), slice => slice.len())
        }

        fn pointer(&self) -> Result<*const c_void> {
            let stream = self.device.cuda_stream();
            for_any_dtype!(CudaStorageSlice, &self.slice, self.dtype(), slice => slice.device_ptr(&stream).0 as _)
        }

        fn pointer_mut(&mut self) -> Result<*mut c_void> {
            let stream = self.device.cuda_stream();
            for_any_dtype!(CudaStorageSlice, &mut self.slice, self.dtype(), slice => slice.device_ptr_mut(&stream).0 as _)
        }
    }
}
