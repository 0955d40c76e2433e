//! A second stream, on which downloads into pinned memory run beside the kernels of the first.

use std::collections::VecDeque;
use std::ffi::c_uint;
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Arc;

use super::copy_stream::{CopyApi, WITHOUT_TIMING};
use super::{Driver, Handle, NON_BLOCKING, Status};
use crate::{Error, Result};

const WHAT: &str = "streaming from the device";
/// A thread that waits for such an event sleeps, and does not spin.
const BLOCKING: c_uint = 1;

/// Its copies run in the order in which they are queued, and in no order with the driver's own stream unless told to.
pub struct DownloadStream {
    driver: Arc<Driver>,
    api: CopyApi,
    handle: Handle,
    /// The end of the driver's work, for this stream to wait for. A wait is for the record before it, not a later one.
    worked: Event,
    /// The end of the copies, for the driver's stream to wait for.
    copied: Event,
}

impl DownloadStream {
    /// `None` if the runtime lacks a function that it takes.
    pub fn new(driver: &Arc<Driver>) -> Result<Option<Arc<Self>>> {
        let (Some(api), mut handle) = (driver.api.copying, 0) else { return Ok(None) };
        let (worked, copied) = (Event::new(driver, WITHOUT_TIMING)?, Event::new(driver, WITHOUT_TIMING)?);
        // SAFETY: the pointer is to a local.
        driver.call("creating a stream", || unsafe { (driver.api.create_stream)(&mut handle, NON_BLOCKING) })?;
        Ok(Some(Arc::new(Self { driver: driver.clone(), api, handle, worked, copied })))
    }

    /// Makes the copies that are queued from now on wait for the work that is queued so far.
    pub fn follow_work(&self) -> Result<()> {
        self.order(self.driver.stream, &self.worked, self.handle)
    }

    /// Makes the work that is queued from now on wait for the copies that are queued so far.
    pub fn precede_work(&self) -> Result<()> {
        self.order(self.handle, &self.copied, self.driver.stream)
    }

    /// The error for a status that a [`Stage`] gave.
    pub fn error(&self, status: Status) -> Error {
        self.driver.error(WHAT, status)
    }

    fn order(&self, first: Handle, event: &Event, second: Handle) -> Result<()> {
        event.record(first)?;
        // SAFETY: the stream and the event are live.
        self.driver.call(WHAT, || unsafe { (self.api.wait_for_event)(second, event.handle, 0) })
    }

    /// An error is dropped: it means that the device is lost, and copies nothing more.
    fn synchronize(&self) {
        // SAFETY: the stream is live.
        let _ = self.driver.call(WHAT, || unsafe { (self.driver.api.synchronize)(self.handle) });
    }
}

impl Drop for DownloadStream {
    fn drop(&mut self) {
        self.synchronize();
        // SAFETY: the stream is ours and idle.
        let _ = self.driver.call("destroying a stream", || unsafe { (self.driver.api.destroy_stream)(self.handle) });
    }
}

/// A piece of pinned memory. One thread may have the stream fill it, and another wait for the bytes.
pub struct Stage {
    stream: Arc<DownloadStream>,
    address: usize,
    capacity: usize,
    /// How many bytes it holds once `copied` has happened.
    length: usize,
    copied: Event,
}

impl Stage {
    pub fn new(stream: &Arc<DownloadStream>, capacity: usize) -> Result<Self> {
        let (copied, mut memory) = (Event::new(&stream.driver, WITHOUT_TIMING | BLOCKING)?, null_mut());
        // SAFETY: the pointer is to a local.
        stream.driver.call("pinning memory", || unsafe { (stream.api.allocate_pinned)(&mut memory, capacity, 0) })?;
        Ok(Self { stream: stream.clone(), address: memory.expose_provenance(), capacity, length: 0, copied })
    }

    /// Takes as many bytes as it has room for off the front of `sources`, and queues their copies. After an error it is
    /// empty, and no copy is under way.
    ///
    /// # Safety
    ///
    /// `sources` must be device memory, which stays allocated until [`wait`](Self::wait) returns or the stage is dropped.
    pub unsafe fn fill(&mut self, sources: &mut VecDeque<Range<usize>>) -> Result<()> {
        let DownloadStream { driver, handle, .. } = &*self.stream;
        let mut queue = || {
            let mut length = 0;
            while length < self.capacity
                && let Some(source) = sources.front_mut()
            {
                let bytes = source.len().min(self.capacity - length);
                let to = with_exposed_provenance_mut(self.address + length);
                // SAFETY: the bytes fit in the stage, which nothing borrows now, and the caller vouches for the source.
                driver.call(WHAT, || unsafe { (driver.api.download)(to, source.start, bytes, *handle) })?;
                (length, source.start) = (length + bytes, source.start + bytes);
                sources.pop_front_if(|source| source.start == source.end);
            }
            self.copied.record(*handle).map(|()| length)
        };
        self.length = 0;
        self.length = queue().inspect_err(|_| self.stream.synchronize())?;
        Ok(())
    }

    /// The bytes of the last [`fill`](Self::fill), once they have arrived.
    pub fn wait(&self) -> Result<&[u8], Status> {
        // SAFETY: the event is live.
        self.stream.driver.status(|| unsafe { (self.stream.api.synchronize_event)(self.copied.handle) })?;
        // SAFETY: the copies have written these bytes and ended, and starting another takes `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(with_exposed_provenance(self.address), self.length) })
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.stream.synchronize();
        let memory = with_exposed_provenance_mut(self.address);
        // SAFETY: the memory is ours, and no copy writes it any more.
        let _ = self.stream.driver.call("unpinning memory", || unsafe { (self.stream.api.free_pinned)(memory) });
    }
}

struct Event {
    driver: Arc<Driver>,
    handle: Handle,
}

impl Event {
    fn new(driver: &Arc<Driver>, flags: c_uint) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: the pointer is to a local.
        driver.call("creating an event", || unsafe { (driver.api.create_event)(&mut handle, flags) })?;
        Ok(Self { driver: driver.clone(), handle })
    }

    fn record(&self, stream: Handle) -> Result<()> {
        // SAFETY: the event is live, and so are both streams while this file's types are.
        self.driver.call(WHAT, || unsafe { (self.driver.api.record_event)(self.handle, stream) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and both runtimes allow destroying one that is pending.
        let _ = self.driver.call("destroying an event", || unsafe { (self.driver.api.destroy_event)(self.handle) });
    }
}
