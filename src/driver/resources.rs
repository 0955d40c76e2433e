//! Streams, events and pinned memory, each of which goes back to the runtime when it is dropped.
//!
//! Errors in a drop are ignored: they mean that the device is lost, and the resource with it.

use std::ffi::c_uint;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;
use std::time::Duration;

use super::{Context, Handle, Status};
use crate::Result;

/// A stream that does not wait for the default one.
const NON_BLOCKING: c_uint = 1;

/// An event's flags. A thread that waits for a blocking event sleeps, and does not spin.
pub const WITH_TIMING: c_uint = 0;
pub const BLOCKING: c_uint = 1;
pub const WITHOUT_TIMING: c_uint = 2;

/// A queue of work, which runs in order.
pub struct Stream {
    context: Arc<Context>,
    handle: Handle,
    is_ours: bool,
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the pointer is to a local.
        context.call("creating a stream", |api| unsafe { (api.create_stream)(&mut handle, NON_BLOCKING) })?;
        Ok(Self { context: context.clone(), handle, is_ours: true })
    }

    /// # Safety
    ///
    /// `handle` must be a stream of the context's device that outlives the result.
    pub unsafe fn borrowed(context: &Arc<Context>, handle: Handle) -> Self {
        Self { context: context.clone(), handle, is_ours: false }
    }

    pub fn handle(&self) -> Handle {
        self.handle
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.context.call("waiting for the device", |api| unsafe { (api.synchronize)(self.handle) })
    }

    /// Makes the event stand for the end of the work that is queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: the event and the stream are live.
        self.context.call("recording an event", |api| unsafe { (api.record_event)(event.handle, self.handle) })
    }

    /// Makes the work that is queued from now on wait for the event, as it was last recorded. The caller does not wait.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: the stream and the event are live.
        self.context.call("ordering two streams", |api| unsafe { (api.wait_for_event)(self.handle, event.handle, 0) })
    }

    /// # Safety
    ///
    /// `bytes` bytes from `to` must be device memory. `from` must be as many of pinned memory, which stay as they are
    /// until the copy has run.
    pub unsafe fn upload(&self, to: Handle, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        self.context.call("copying to the device", |api| unsafe { (api.upload)(to, from, bytes, self.handle) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_ours {
            let _ = self.synchronize();
            // SAFETY: the stream is ours and idle.
            let _ = self.context.status(|api| unsafe { (api.destroy_stream)(self.handle) });
        }
    }
}

/// A point in a stream's work. An event that was never recorded counts as complete.
pub struct Event {
    context: Arc<Context>,
    handle: Handle,
}

impl Event {
    pub fn new(context: &Arc<Context>, flags: c_uint) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the pointer is to a local.
        context.call("creating an event", |api| unsafe { (api.create_event)(&mut handle, flags) })?;
        Ok(Self { context: context.clone(), handle })
    }

    /// Blocks until it has happened.
    pub fn synchronize(&self) -> Result<()> {
        self.status_of_synchronize().map_err(|status| self.context.error("waiting for a copy", status))
    }

    pub fn status_of_synchronize(&self) -> Result<(), Status> {
        // SAFETY: the event is live.
        self.context.status(|api| unsafe { (api.synchronize_event)(self.handle) })
    }

    /// Both must have timing, and have happened.
    pub fn time_since(&self, start: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        let (start, end) = (start.handle, self.handle);
        // SAFETY: both events are live, and the pointer is to a local.
        self.context.call("reading a timer", |api| unsafe { (api.elapsed)(&mut milliseconds, start, end) })?;
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and both runtimes allow destroying one that is pending.
        let _ = self.context.status(|api| unsafe { (api.destroy_event)(self.handle) });
    }
}

/// Initialised host memory that the device can reach. Whoever queues a copy of it must wait for that before dropping it.
pub struct PinnedMemory {
    context: Arc<Context>,
    address: usize,
}

impl PinnedMemory {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let mut memory = null_mut();
        // SAFETY: the pointer is to a local.
        context.call("pinning memory", |api| unsafe { (api.allocate_pinned)(&mut memory, bytes, 0) })?;
        // SAFETY: it has just been allocated with this size.
        unsafe { memory.write_bytes(0, bytes) };
        Ok(Self { context: context.clone(), address: memory.expose_provenance() })
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        with_exposed_provenance_mut(self.address + offset)
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and its owner has waited for the copies.
        let _ = self.context.status(|api| unsafe { (api.free_pinned)(self.at(0)) });
    }
}
