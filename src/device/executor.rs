//! What stands behind a device: the CPU, a GPU's driver, or a dry run.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, MutexGuard};

use super::pool::Source;
use crate::Result;
use crate::driver::Driver;

pub enum Executor {
    Cpu,
    Gpu(Arc<Driver>),
    /// Only counts memory; this is the next address to hand out.
    Dry(AtomicUsize),
}

/// The lock that a thread holds to give a device work. On the CPU, only its holder may touch the device's memory. On a
/// GPU, it keeps another thread's work from being queued between the launches of one op.
pub type DeviceLock<'a> = MutexGuard<'a, ()>;

/// Host memory starts on a cache line, since a vector that straddles two takes twice as long to load.
const LINE: usize = 64;

/// The system zeroes memory lazily only for small alignments. So this asks for one line more, and the block starts at
/// the next line within it. The byte before the block stores how many bytes were skipped.
fn host_layout(bytes: usize) -> Option<Layout> {
    Layout::array::<u8>(bytes.checked_add(LINE)?).ok()
}

impl Executor {
    pub fn dry() -> Self {
        Self::Dry(AtomicUsize::new(1 << 20))
    }
}

impl Source for Executor {
    fn allocate(&self, bytes: usize) -> Result<Option<usize>> {
        assert!(bytes > 0);
        match self {
            Self::Cpu => {
                // SAFETY: the size is not zero.
                let pointer = host_layout(bytes).map(|layout| unsafe { alloc_zeroed(layout) });
                let Some(pointer) = pointer.filter(|pointer| !pointer.is_null()) else { return Ok(None) };
                let skipped = LINE - pointer.addr() % LINE;
                // SAFETY: the allocation has at least a line.
                unsafe { pointer.add(skipped - 1).write(skipped as u8) };
                Ok(Some(pointer.expose_provenance() + skipped))
            }
            Self::Gpu(driver) => driver.allocate(bytes),
            Self::Dry(next) => Ok(Some(next.fetch_add(bytes.next_multiple_of(256), Ordering::Relaxed))),
        }
    }

    unsafe fn free(&self, address: usize, bytes: usize) {
        match self {
            Self::Cpu => {
                let layout = host_layout(bytes).expect("it was allocated with this layout");
                let line = std::ptr::with_exposed_provenance_mut::<u8>(address);
                // SAFETY: the caller vouches that the address is from `allocate`, and no tensor covers the byte before it.
                unsafe { dealloc(line.sub(line.sub(1).read().into()), layout) }
            }
            // SAFETY: passed on to the caller. An error means that the device is lost, which its next use reports.
            Self::Gpu(driver) => drop(unsafe { driver.free(address) }),
            Self::Dry(_) => {}
        }
    }
}
