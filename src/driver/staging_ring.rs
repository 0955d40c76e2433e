//! The pinned memory that every upload on a device's stream goes through.
//!
//! The runtime never sees the caller's bytes, for two reasons. It would pin the pages of a large upload itself, which
//! hangs a Strix Halo if they belong to a mapped file. And if the memory is already pinned, it reads it after the call
//! has returned, when the caller may have changed or freed it.

use std::sync::Arc;

use super::resources::{Event, PinnedMemory, Stream, WITHOUT_TIMING};
use super::{Context, Handle};
use crate::Result;

const STAGES: usize = 4;
const STAGE_BYTES: usize = 4 << 20;
/// Each upload starts on a line of the cache, and at the alignment that copy engines like.
const ALIGNMENT: usize = 256;

/// Uploads fill one stage after another. The host waits only when it comes round to a stage that the device is yet to read.
pub struct StagingRing {
    memory: PinnedMemory,
    /// For each stage, the end of the copies from it.
    read: Vec<Event>,
    stage: usize,
    /// How many bytes of that stage are taken.
    taken: usize,
}

impl StagingRing {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let read = (0..STAGES).map(|_| Event::new(context, WITHOUT_TIMING)).collect::<Result<_>>()?;
        Ok(Self { memory: PinnedMemory::new(context, STAGES * STAGE_BYTES)?, read, stage: 0, taken: 0 })
    }

    /// # Safety
    ///
    /// `bytes.len()` bytes from `address` must be device memory. `stream` must be the same in every call, and be idle when
    /// the ring is dropped.
    pub unsafe fn upload(
        &mut self,
        stream: &Stream,
        address: Handle,
        bytes: &[u8],
        copy: fn(&mut [u8], &[u8]),
    ) -> Result<()> {
        for (piece, to) in bytes.chunks(STAGE_BYTES).zip((address..).step_by(STAGE_BYTES)) {
            if self.taken + piece.len() > STAGE_BYTES {
                let next = (self.stage + 1) % STAGES;
                stream.record(&self.read[self.stage])?;
                self.read[next].synchronize()?;
                (self.stage, self.taken) = (next, 0);
            }
            let staged = self.memory.at(self.stage * STAGE_BYTES + self.taken);
            self.taken += piece.len().next_multiple_of(ALIGNMENT);
            // SAFETY: this part of the stage is initialised, and no copy reads it any more. Nothing writes it again before
            // the stage's event has happened. The caller vouches for the device's side.
            unsafe {
                copy(std::slice::from_raw_parts_mut(staged, piece.len()), piece);
                stream.upload(to, staged, piece.len())?;
            }
        }
        Ok(())
    }
}
