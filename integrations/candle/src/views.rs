//! lanefuse's views of candle's memory. Nothing is copied.

use std::ffi::c_void;
use std::ops::Deref;
use std::ptr::NonNull;

use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Error, Layout, Result, Shape, Storage, StorageRef, Tensor, bail};

use crate::backend::{self, Memory, unsupported_dtype};

/// One device as both libraries know it. lanefuse takes its stream and all of its memory from candle.
#[derive(Clone, Debug)]
pub struct SharedDevice {
    pub lanefuse: lanefuse::Device,
    pub candle: Device,
}

impl SharedDevice {
    pub fn new(device: &Device) -> Result<Self> {
        // SAFETY: the allocator keeps a clone of `device` for as long as lanefuse's handle or any of its tensors lives.
        // It gives memory of that device, which candle allocates and frees in the order of the same stream.
        let lanefuse = unsafe { backend::open(device)?.with_allocator(CandleAllocator(device.clone())) };
        Ok(Self { lanefuse, candle: device.clone() })
    }

    /// `name` says in an error which tensor this is.
    pub fn input<'a>(&self, name: &str, tensor: &'a Tensor) -> Result<Input<'a>> {
        if !tensor.device().same_device(&self.candle) {
            let (found, wanted) = (tensor.device(), &self.candle);
            bail!("all tensors must be on one device, {wanted:?}, but {name} is on {found:?}");
        }
        let (storage, layout) = tensor.storage_and_layout();
        let view = check_layout(&*storage, layout).and_then(|()| storage.pointer()).and_then(|start| {
            // SAFETY: the storage covers the layout. The lock keeps writers away while the view lives, and nothing in this
            // crate writes to an input.
            unsafe { self.view(start.cast_mut(), tensor.dtype(), layout) }
        });
        Ok(Input { view: view.map_err(|error| Error::msg(format!("{name}: {error}")))?, storage })
    }

    /// Contiguous memory with any contents, for an op to fill.
    pub fn output(&self, dtype: DType, shape: impl Into<Shape>) -> Result<Output> {
        let shape = shape.into();
        let mut storage = backend::allocate(&self.candle, dtype, &shape)?;
        // SAFETY: the storage has this shape and type, and nobody else has it while the view lives.
        let view = unsafe { self.view(storage.pointer_mut()?, dtype, &Layout::contiguous(&shape))? };
        Ok(Output { view, storage })
    }

    /// # Safety
    ///
    /// `start` must point to a buffer of `dtype` on this device that covers `layout`. While the view lives, the buffer
    /// must stay, nothing else may write to it, and nothing else may read what is written through the view. Work that
    /// is still queued after that does no harm, since whatever candle does next goes to the same stream.
    pub unsafe fn view(&self, start: *mut c_void, dtype: DType, layout: &Layout) -> Result<lanefuse::Tensor> {
        let dtype = match dtype {
            DType::F32 => lanefuse::DType::F32,
            DType::BF16 => lanefuse::DType::BF16,
            DType::F16 => lanefuse::DType::F16,
            DType::U32 => lanefuse::DType::U32,
            other => return Err(unsupported_dtype(other)),
        };
        if layout.shape().elem_count() == 0 {
            // An empty buffer may have no address.
            return lanefuse::Tensor::empty(&self.lanefuse, dtype, layout.dims()).map_err(Error::wrap);
        }
        let first = start.wrapping_byte_add(layout.start_offset() * dtype.size());
        // SAFETY: passed on to the caller.
        unsafe { lanefuse::Tensor::from_raw_parts(&self.lanefuse, first, dtype, layout.dims(), layout.stride()) }
            .map_err(Error::wrap)
    }
}

/// candle's safe functions can make a tensor that is larger than its buffer.
pub fn check_layout(buffer: &impl Memory, layout: &Layout) -> Result<()> {
    let (length, shape) = (buffer.length()?, layout.dims());
    let last = shape.iter().zip(layout.stride()).fold(layout.start_offset(), |last, (size, &stride)| {
        last.saturating_add(size.saturating_sub(1).saturating_mul(stride))
    });
    if last >= length && !shape.contains(&0) {
        bail!("a tensor of {shape:?} reaches past its buffer of {length} elements");
    }
    Ok(())
}

/// A view of one of candle's tensors, with the lock for reading it. No clone of the view may outlive this.
pub struct Input<'a> {
    view: lanefuse::Tensor,
    storage: StorageRef<'a>,
}

impl Deref for Input<'_> {
    type Target = lanefuse::Tensor;

    fn deref(&self) -> &lanefuse::Tensor {
        &self.view
    }
}

impl Drop for Input<'_> {
    fn drop(&mut self) {
        // Marks the read. It cannot fail, since it did not when the view was made.
        let _ = self.storage.pointer();
    }
}

/// A view of new memory, which becomes one of candle's tensors once it is written. No clone of the view may outlive this.
pub struct Output {
    view: lanefuse::Tensor,
    storage: Storage,
}

impl Output {
    pub fn into_storage(mut self) -> Result<(Storage, Shape)> {
        // Marks the write.
        self.storage.pointer_mut()?;
        Ok((self.storage, self.view.shape().into()))
    }

    /// A tensor outside candle's graph.
    pub fn into_tensor(self) -> Result<Tensor> {
        self.into_storage().map(|(storage, shape)| Tensor::from_storage(storage, shape, BackpropOp::none(), false))
    }
}

impl Deref for Output {
    type Target = lanefuse::Tensor;

    fn deref(&self) -> &lanefuse::Tensor {
        &self.view
    }
}

/// Gives lanefuse its scratch memory and an optimiser's state.
struct CandleAllocator(Device);

/// What lanefuse asks of a block. candle aligns the host's memory only for its type.
const ALIGNMENT: usize = 16;

// SAFETY: the storage owns `bytes` bytes past the aligned pointer, which stay in place until it is dropped.
unsafe impl lanefuse::Allocator for CandleAllocator {
    type Block = Storage;

    fn allocate(&self, bytes: usize) -> Option<(NonNull<c_void>, Storage)> {
        let mut storage = backend::allocate(&self.0, DType::U8, &bytes.checked_add(ALIGNMENT)?.into()).ok()?;
        let start = storage.pointer_mut().ok()?.map_addr(|address| address.next_multiple_of(ALIGNMENT));
        Some((NonNull::new(start)?, storage))
    }
}
