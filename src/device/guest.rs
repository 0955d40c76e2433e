//! Working inside another framework, on its streams and with its memory.

use std::any::Any;
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Device, Executor};
use crate::Result;
use crate::checker::{Checker, ensure};

const CHECK: Checker = Checker("device");
/// Kernels move this many bytes at a time.
const ALIGNMENT: usize = 16;

/// Another framework's allocator, from which [`Device::with_allocator`] takes all memory.
///
/// ```
/// # use std::{ffi::c_void, ptr::NonNull};
/// # use lanefuse::{Allocator, DType, Device, Tensor};
/// struct Heap;
///
/// // SAFETY: a vector's elements are aligned, and stay where they are until it is dropped.
/// unsafe impl Allocator for Heap {
///     type Block = Vec<u128>;
///
///     fn allocate(&self, bytes: usize) -> Option<(NonNull<c_void>, Vec<u128>)> {
///         let mut block = vec![0; bytes.div_ceil(16)];
///         Some((NonNull::new(block.as_mut_ptr())?.cast(), block))
///     }
/// }
///
/// // SAFETY: the heap is the CPU's memory.
/// let device = unsafe { Device::cpu().with_allocator(Heap) };
/// assert_eq!(Tensor::zeros(&device, DType::F32, &[3])?.to_vec::<f32>()?, [0.; 3]);
/// # Ok::<(), lanefuse::Error>(())
/// ```
///
/// # Safety
///
/// The pointer that `allocate` returns must be to `bytes` writable bytes, which nothing else uses until the block is
/// dropped. Moving the block must not move them.
pub unsafe trait Allocator: Send + Sync + 'static {
    /// Owns one allocation, and gives it back when it is dropped. That can be while kernels that use it are still queued.
    type Block: Send + Sync + 'static;

    /// At least `bytes` bytes, which is never zero, on a multiple of 16; or `None` if there is too little memory.
    fn allocate(&self, bytes: usize) -> Option<(NonNull<c_void>, Self::Block)>;
}

/// An [`Allocator`]'s block, whatever its type.
pub(super) type Block = Box<dyn Any + Send + Sync>;
/// An [`Allocator`], whatever its type.
pub(super) type Allocate = Arc<dyn Fn(usize) -> Option<(NonNull<c_void>, Block)> + Send + Sync>;

impl Device {
    /// The same GPU on a stream that another library owns. This calls nothing in the runtime, so it is cheap enough for
    /// each call of a framework whose stream changes.
    ///
    /// The result shares this device's kernels and [path](Self::set_path). Otherwise it is a device of its own, with an
    /// empty cache and no allocator, and its tensors do not mix with this one's. It takes over this device's
    /// [limit on memory](Self::set_memory_limit), but counts only its own memory against it.
    ///
    /// Dropping it waits for the stream only if it has cached memory or has uploaded from the host. So either keep one for
    /// each stream, or give it an [allocator](Self::with_allocator).
    ///
    /// # Safety
    ///
    /// As for [`open_on_stream`](Self::open_on_stream).
    pub unsafe fn on_stream(&self, stream: *mut c_void) -> Result<Self> {
        let Executor::Gpu(driver) = &self.0.executor else {
            return Err(CHECK.invalid(format!("{self} has no streams")));
        };
        // SAFETY: passed on to the caller.
        let driver = unsafe { driver.on_stream(stream.expose_provenance()) };
        Ok(self.sibling(Executor::Gpu(driver.into()), None))
    }

    /// The same processor or GPU, on the same stream, which takes all memory from `allocator` and caches none. That
    /// covers new tensors, and the scratch memory that operations need.
    ///
    /// The result is a device of its own, as that of [`on_stream`](Self::on_stream) is.
    ///
    /// # Safety
    ///
    /// The allocator must give memory of this device. On a GPU it must be ordered by this device's stream, as PyTorch's
    /// and `hipMallocAsync` are: a block may be used by the work that is queued from now on, and once it is dropped, its
    /// next user must come after the work that is queued so far.
    #[must_use]
    pub unsafe fn with_allocator(&self, allocator: impl Allocator) -> Self {
        let allocate = move |bytes| allocator.allocate(bytes).map(|(start, block)| (start, Box::new(block) as Block));
        let executor = match &self.0.executor {
            Executor::Cpu => Executor::Cpu,
            Executor::Gpu(driver) => Executor::Gpu(driver.clone()),
            Executor::Dry(_) => return self.dry_twin(),
        };
        self.sibling(executor, Some(Arc::new(allocate)))
    }

    /// Gives the cached memory that no tensor uses back to the system. If there is any, this waits for the queued work.
    ///
    /// ```
    /// # use lanefuse::{DType, Device, Tensor};
    /// let device = Device::open("auto")?;
    /// drop(Tensor::zeros(&device, DType::F32, &[1024, 1024])?);
    /// assert!(device.memory_use().reserved >= 4 << 20);
    /// device.release_cache();
    /// assert_eq!(device.memory_use().reserved, 0);
    /// # Ok::<(), lanefuse::Error>(())
    /// ```
    pub fn release_cache(&self) {
        self.0.pool.lock().unwrap().trim(&self.0.executor);
    }

    fn sibling(&self, executor: Executor, allocate: Option<Allocate>) -> Self {
        let pool = self.0.pool.lock().unwrap().empty_like();
        Self::from_parts(self.0.name.clone(), self.0.gpu.clone(), executor, pool, allocate)
    }

    /// A block's address and its owner, or `None` if it does not fit. No lock is held while the allocator runs, since
    /// it may take locks of its own, such as Python's.
    pub(super) fn borrow(&self, allocate: &Allocate, bytes: usize) -> Result<Option<(usize, Block)>> {
        let Some((start, block)) = allocate(bytes) else { return Ok(None) };
        let address = start.as_ptr().expose_provenance();
        ensure!(CHECK, address.is_multiple_of(ALIGNMENT), "the allocator gave {start:p}, which is no multiple of 16");
        if let Executor::Cpu = self.0.executor {
            // SAFETY: the allocator vouches for the range. Host memory must be initialised before a tensor may view it.
            unsafe { start.cast::<u8>().write_bytes(0, bytes) };
        }
        let fits = self.0.pool.lock().unwrap().count_borrowed(bytes);
        Ok(fits.then_some((address, block)))
    }
}
