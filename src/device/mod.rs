//! A device: its memory and its one stream.

mod arena;
mod executor;
mod gpu;
mod guest;
mod memory;
mod offline;
mod open;
mod pool;
mod profile;
pub(crate) mod workers;

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

pub(crate) use executor::{DeviceLock, Executor};
pub(crate) use gpu::Gpu;
pub use guest::Allocator;
pub use memory::{HostMemory, host_memory};
pub use pool::MemoryUse;
use pool::Pool;
use profile::Profiler;
pub use profile::{Cost, KernelProfile};
use workers::among_workers;

use crate::{Error, KernelPath, Result};

/// A GPU or the CPU, with one stream of work and a caching allocator. A clone is another handle to the same device.
///
/// On a GPU an operation returns once it is queued; reading a tensor waits for it. Every call leaves the thread's current
/// HIP device, or CUDA context, as it found it.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    name: String,
    gpu: Option<Arc<Gpu>>,
    executor: Executor,
    work_lock: Mutex<()>,
    pool: Mutex<Pool>,
    /// The caller's allocator. If there is one, the pool only counts.
    allocate: Option<guest::Allocate>,
    profiler: Mutex<Option<Profiler>>,
}

impl Device {
    fn new(name: String, gpu: Option<Gpu>, executor: Executor, pool: Pool) -> Self {
        Self::from_parts(name, gpu.map(Arc::new), executor, pool, None)
    }

    fn from_parts(
        name: String,
        gpu: Option<Arc<Gpu>>,
        executor: Executor,
        pool: Pool,
        allocate: Option<guest::Allocate>,
    ) -> Self {
        let (work_lock, profiler) = Default::default();
        Self(Arc::new(Inner { name, gpu, executor, work_lock, pool: Mutex::new(pool), allocate, profiler }))
    }

    /// The name that opens this very device, such as `hip:0` or `cpu`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The kernels' target, such as `gfx1151`; `None` for the CPU.
    pub fn target(&self) -> Option<&'static str> {
        self.gpu().map(|gpu| gpu.build.target)
    }

    /// Forces matmul and attention onto one path, or gives the choice back to the dispatch tables. An operation that
    /// the forced path cannot run then fails. The CPU has neither path, and ignores this.
    pub fn set_path(&self, path: KernelPath) {
        if let Some(gpu) = self.gpu() {
            gpu.dispatcher.lock().unwrap().overrides.path = path;
        }
    }

    /// Waits for all queued work, and reports a fault in any of it.
    pub fn synchronize(&self) -> Result<()> {
        if let Executor::Gpu(driver) = &self.0.executor { driver.synchronize() } else { Ok(()) }
    }

    /// How long the device takes for the work that `queue` queues, by its own clock. A simulator has none, and gives zero.
    pub fn time(&self, queue: impl FnOnce() -> Result<()>) -> Result<Duration> {
        if let Executor::Gpu(driver) = &self.0.executor {
            return driver.time(queue);
        }
        let start = Instant::now();
        queue().map(|()| start.elapsed())
    }

    /// How much memory this device holds, and has held.
    pub fn memory_use(&self) -> MemoryUse {
        self.0.pool.lock().unwrap().usage
    }

    /// Makes any allocation fail that would take [`MemoryUse::reserved`] past `bytes`.
    pub fn set_memory_limit(&self, bytes: usize) {
        self.0.pool.lock().unwrap().limit = bytes;
    }

    pub(crate) fn gpu(&self) -> Option<&Gpu> {
        self.0.gpu.as_deref()
    }

    /// A twin that makes the same choices and allocations, but has no memory and runs nothing.
    pub(crate) fn dry_twin(&self) -> Self {
        Self::new(self.0.name.clone(), self.gpu().cloned(), Executor::dry(), Pool::new(usize::MAX, true))
    }

    pub(crate) fn is_dry(&self) -> bool {
        matches!(self.0.executor, Executor::Dry(_))
    }

    pub(crate) fn set_aside(&self, bytes: usize) -> Result<()> {
        if !self.0.pool.lock().unwrap().set_aside(&self.0.executor, bytes)? {
            tracing::warn!(
                "{self} cannot give {} MiB in one piece, so the run takes its memory bit by bit, and may run out later",
                bytes.div_ceil(1 << 20)
            );
        }
        Ok(())
    }

    pub(crate) fn arena_reach(&self) -> usize {
        self.0.pool.lock().unwrap().arena_reach()
    }

    /// What the GPU has free, beyond what this device holds; `None` for the CPU.
    pub(crate) fn free_memory(&self) -> Result<Option<usize>> {
        let (Executor::Gpu(driver), Some(gpu)) = (&self.0.executor, self.gpu()) else { return Ok(None) };
        Ok(Some(memory::counted_once(driver.free_memory()?, &gpu.properties, host_memory)))
    }

    pub(crate) fn stop_caching(&self) {
        self.0.pool.lock().unwrap().stop_caching(&self.0.executor);
    }

    pub(crate) fn launched_kernels(&self) -> Vec<&'static str> {
        if let Executor::Gpu(driver) = &self.0.executor { driver.launched() } else { Vec::new() }
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let found = if let Some(allocate) = &self.0.allocate {
            let bytes = bytes.max(1);
            self.borrow(allocate, bytes)?.map(|(address, _block)| (address, Owner::Allocator { bytes, _block }))
        } else {
            let taken = self.0.pool.lock().unwrap().take(&self.0.executor, bytes)?;
            taken.map(|(address, bytes)| (address, Owner::Pool { bytes }))
        };
        let (address, owner) = found.ok_or_else(|| {
            let pool = self.0.pool.lock().unwrap();
            let limit = pool.limit.min(self.gpu().map_or(usize::MAX, |gpu| gpu.properties.memory));
            let limit = (limit < usize::MAX).then_some(limit);
            Error::OutOfMemory { device: self.to_string(), requested: bytes, in_use: pool.usage.in_use, limit }
        })?;
        Ok(Buffer { device: self.clone(), address, owner })
    }

    pub(crate) fn executor(&self) -> &Executor {
        &self.0.executor
    }

    /// Poisoning is ignored: an op that panicked has only left numbers in tensors, and any numbers are valid.
    pub(crate) fn lock(&self) -> DeviceLock<'_> {
        self.0.work_lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn run_pass<R: Send>(&self, pass: impl FnOnce() -> R + Send) -> R {
        if matches!(self.0.executor, Executor::Cpu) { among_workers(pass) } else { pass() }
    }
}

impl Drop for Inner {
    /// Each buffer holds the device, so by now every segment is free.
    fn drop(&mut self) {
        self.pool.get_mut().unwrap().trim(&self.executor);
    }
}

/// Handles are equal if they are clones of one another.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

/// The name and what it stands for, such as `hip:0 (AMD Radeon RX 9070 XT, gfx1201, 15.9 GiB)`.
impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.gpu().map(|gpu| &gpu.properties) {
            Some(gpu) => {
                let gibibytes = gpu.memory as f64 / f64::from(1 << 30);
                write!(formatter, "{} ({}, {}, {gibibytes:.1} GiB)", self.name(), gpu.name, gpu.target)
            }
            None => match rayon::current_num_threads() {
                1 => write!(formatter, "cpu (1 thread)"),
                threads => write!(formatter, "cpu ({threads} threads)"),
            },
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// Memory on a device, which goes back to its owner when it is dropped.
pub(crate) struct Buffer {
    /// First, so that a block goes back before its allocator and its stream can be dropped.
    owner: Owner,
    device: Device,
    address: usize,
}

enum Owner {
    /// Another library, which only lets us view it.
    Foreign,
    Pool {
        bytes: usize,
    },
    /// The caller's allocator, which gets it back when the block is dropped.
    Allocator {
        bytes: usize,
        _block: guest::Block,
    },
}

impl Buffer {
    pub fn foreign(device: &Device, address: usize) -> Self {
        Self { device: device.clone(), address, owner: Owner::Foreign }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Inner { pool, executor, .. } = &*self.device.0;
        match self.owner {
            Owner::Foreign => {}
            // SAFETY: the block came from this pool, and its last view is gone.
            Owner::Pool { bytes } => unsafe { pool.lock().unwrap().release(executor, self.address, bytes) },
            Owner::Allocator { bytes, .. } => pool.lock().unwrap().count_returned(bytes),
        }
    }
}
