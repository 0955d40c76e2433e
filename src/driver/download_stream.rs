//! A second stream, on which downloads into pinned memory run beside the kernels of the first.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::resources::{BLOCKING, Event, PinnedMemory, Stream, WITHOUT_TIMING};
use super::{Driver, Status};
use crate::{Error, Result};

const WHAT: &str = "streaming from the device";

/// Its copies run in the order in which they are queued. Only `follow_work` and `precede_work` order them with the
/// driver's own stream.
pub struct DownloadStream {
    stream: Stream,
    driver: Arc<Driver>,
    /// The end of the driver's work, for this stream to wait for.
    worked: Event,
    /// The end of the copies, for the driver's stream to wait for.
    copied: Event,
}

impl DownloadStream {
    pub fn new(driver: &Arc<Driver>) -> Result<Arc<Self>> {
        let event = || Event::new(&driver.context, WITHOUT_TIMING);
        let stream = Stream::new(&driver.context)?;
        Ok(Arc::new(Self { stream, driver: driver.clone(), worked: event()?, copied: event()? }))
    }

    /// Makes the copies that are queued from now on wait for the work that is queued so far.
    pub fn follow_work(&self) -> Result<()> {
        self.driver.stream.record(&self.worked)?;
        self.stream.wait_for(&self.worked)
    }

    /// Makes the work that is queued from now on wait for the copies that are queued so far.
    pub fn precede_work(&self) -> Result<()> {
        self.stream.record(&self.copied)?;
        self.driver.stream.wait_for(&self.copied)
    }

    /// The error for a status that a [`StagingBuffer`] gave.
    pub fn error(&self, status: Status) -> Error {
        self.driver.context.error(WHAT, status)
    }

    /// An error is dropped: it means that the device is lost, and copies nothing more.
    fn synchronize(&self) {
        let _ = self.stream.synchronize();
    }
}

/// A piece of pinned memory. One thread may have the stream fill it, and another wait for the bytes.
pub struct StagingBuffer {
    stream: Arc<DownloadStream>,
    memory: PinnedMemory,
    capacity: usize,
    /// How many bytes it holds once `copied` has happened.
    length: usize,
    copied: Event,
}

impl StagingBuffer {
    pub fn new(stream: &Arc<DownloadStream>, capacity: usize) -> Result<Self> {
        let context = &stream.driver.context;
        let (memory, copied) = (PinnedMemory::new(context, capacity)?, Event::new(context, WITHOUT_TIMING | BLOCKING)?);
        Ok(Self { stream: stream.clone(), memory, capacity, length: 0, copied })
    }

    /// Takes as many bytes as fit off the front of `sources`, and queues their copies. After an error it is empty, and
    /// no copy is under way.
    ///
    /// # Safety
    ///
    /// `sources` must be device memory, which stays allocated until [`wait`](Self::wait) returns or the stage is dropped.
    pub unsafe fn fill(&mut self, sources: &mut VecDeque<Range<usize>>) -> Result<()> {
        let DownloadStream { driver, stream, .. } = &*self.stream;
        let mut queue = || {
            let mut length = 0;
            while length < self.capacity
                && let Some(source) = sources.front_mut()
            {
                let (to, bytes) = (self.memory.at(length), source.len().min(self.capacity - length));
                // SAFETY: the caller vouches for the source. The stage has room, and is not read before `copied`.
                driver.call(WHAT, |api| unsafe { (api.download)(to, source.start, bytes, stream.handle()) })?;
                (length, source.start) = (length + bytes, source.start + bytes);
                sources.pop_front_if(|source| source.start == source.end);
            }
            stream.record(&self.copied).map(|()| length)
        };
        self.length = 0;
        self.length = queue().inspect_err(|_| self.stream.synchronize())?;
        Ok(())
    }

    /// The bytes of the last [`fill`](Self::fill), once they have arrived.
    pub fn wait(&self) -> Result<&[u8], Status> {
        self.copied.status_of_synchronize()?;
        // SAFETY: the copies have written these bytes and ended, and starting another takes `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.memory.at(0), self.length) })
    }
}

impl Drop for StagingBuffer {
    /// No copy may write the memory once it is freed.
    fn drop(&mut self) {
        self.stream.synchronize();
    }
}
