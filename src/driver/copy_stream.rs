//! A second stream, on which uploads run beside the kernels of the first.

use std::sync::Arc;

use super::resources::{Event, PinnedMemory, Stream, WITHOUT_TIMING};
use super::{Driver, Handle};
use crate::Result;

/// The number of pinned staging buffers. The host fills one while the device reads the other.
const STAGES: usize = 2;

/// Carries bytes through pinned memory into slots on the device.
pub struct CopyStream {
    /// Dropped first, which waits for the copies from `stages`.
    stream: Stream,
    driver: Arc<Driver>,
    stages: PinnedMemory,
    stage_bytes: usize,
    next_stage: usize,
    /// For each stage, the end of the last copy from it.
    copied: Vec<Event>,
    /// For each slot, the end of the last work that used it.
    vacated: Vec<Event>,
}

impl CopyStream {
    /// The slots are free once the work queued so far is done.
    pub fn new(driver: &Arc<Driver>, slots: usize, stage_bytes: usize) -> Result<Self> {
        let events = |count| (0..count).map(|_| Event::new(&driver.context, WITHOUT_TIMING)).collect::<Result<_>>();
        let this = Self {
            stream: Stream::new(&driver.context)?,
            driver: driver.clone(),
            stages: PinnedMemory::new(&driver.context, STAGES * stage_bytes)?,
            stage_bytes,
            next_stage: 0,
            copied: events(STAGES)?,
            vacated: events(slots)?,
        };
        (0..slots).try_for_each(|slot| this.release(slot))?;
        Ok(this)
    }

    /// Lets `fill` set `bytes` bytes, and copies them to a slot as soon as it is free. Work that is queued on the driver's
    /// own stream from now on waits for them.
    ///
    /// # Safety
    ///
    /// The slot must be `bytes` or more of device memory at `address`, which stays allocated while this stream lives. All
    /// work that uses it must be queued between this call and the slot's [`release`](Self::release).
    pub unsafe fn upload(
        &mut self,
        slot: usize,
        address: Handle,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        assert!(bytes <= self.stage_bytes);
        let (stage, copied) = (self.stages.at(self.next_stage * self.stage_bytes), &self.copied[self.next_stage]);
        self.next_stage = (self.next_stage + 1) % STAGES;
        copied.synchronize()?;
        // SAFETY: the stage is initialised memory of ours, which no copy reads any more.
        fill(unsafe { std::slice::from_raw_parts_mut(stage, bytes) });
        self.stream.wait_for(&self.vacated[slot])?;
        // SAFETY: the caller vouches for the slot, and the stage is not filled again before `copied` has happened.
        unsafe { self.stream.upload(address, stage, bytes)? };
        self.stream.record(copied)?;
        self.driver.stream.wait_for(copied)
    }

    /// Marks the slot as free once the work that is queued so far has finished.
    pub fn release(&self, slot: usize) -> Result<()> {
        self.driver.stream.record(&self.vacated[slot])
    }
}
