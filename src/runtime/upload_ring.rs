//! Brings data that does not fit the device through it in pieces, ahead of the work that needs them.

use std::sync::{Mutex, PoisonError};

use crate::device::workers::copy_in_parallel;
use crate::device::{Device, Executor};
use crate::driver::CopyStream;
use crate::{DType, Result, Tensor};

/// A ring of slots on a device. The host fills as many as are free, while the device still works on what came before.
pub struct UploadRing {
    /// It is dropped before the slots that it writes.
    cursor: Mutex<Cursor>,
    /// `[slots, bytes]`
    slots: Tensor,
}

struct Cursor {
    next_slot: usize,
    /// Only a GPU has one. On other devices, uploads run in order with the device's work.
    stream: Option<CopyStream>,
}

impl UploadRing {
    /// Takes its slots from the device, and for a GPU twice `slot_bytes` of pinned memory from the host.
    pub(crate) fn new(device: &Device, slots: usize, slot_bytes: usize) -> Result<Self> {
        let memory = Tensor::empty(device, DType::U8, &[slots, slot_bytes])?;
        let stream = match device.executor() {
            Executor::Gpu(driver) => Some(CopyStream::new(driver, slots, slot_bytes)?),
            _ => None,
        };
        Ok(Self { cursor: Mutex::new(Cursor { next_slot: 0, stream }), slots: memory })
    }

    pub(crate) fn device(&self) -> &Device {
        self.slots.device()
    }

    pub(crate) fn slot_bytes(&self) -> usize {
        self.slots.shape()[1]
    }

    /// Uploads `bytes` to the start of a slot, and calls `queue` with it. The slot is reserved until the work that
    /// `queue` queues has finished.
    pub(crate) fn with_slot(&self, bytes: &[u8], queue: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
        let mut cursor = self.cursor.lock().unwrap_or_else(PoisonError::into_inner);
        let index = cursor.next_slot;
        cursor.next_slot = (index + 1) % self.slots.shape()[0];
        let slot = self.slots.select(0, index)?;
        let filled = slot.narrow(0, 0, bytes.len())?;
        let Some(stream) = cursor.stream.as_mut() else {
            filled.write_bytes(bytes)?;
            return queue(&slot);
        };
        if !bytes.is_empty() {
            let fill = |stage: &mut [u8]| copy_in_parallel(stage, bytes);
            // SAFETY: the slot has that many bytes and outlives the stream, and only `queue` gets to use it.
            unsafe { stream.upload(index, filled.as_ptr().addr(), bytes.len(), fill)? };
        }
        let queued = queue(&slot);
        stream.release(index).and(queued)
    }
}

#[cfg(all(test, simulator))]
mod tests {
    use super::*;

    /// Nothing here frees memory or reads it back, so the simulator runs only what the streams' own waits force it to.
    #[test]
    fn each_piece_arrives_before_its_work_and_stays_until_that_is_done() {
        let device = Device::open("sim:gfx1151").unwrap();
        let (ring, kept) = (UploadRing::new(&device, 2, 32).unwrap(), Tensor::empty(&device, DType::U8, &[9, 32]));
        let kept = kept.unwrap();
        for piece in 0..9 {
            ring.with_slot(&[piece; 32], |slot| kept.select(0, piece.into())?.copy_from(slot)).unwrap();
        }
        assert_eq!(kept.to_vec::<u8>().unwrap(), Vec::from_iter((0..9).flat_map(|piece| [piece; 32])));
    }
}
