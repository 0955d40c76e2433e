//! A second stream, on which uploads run beside the kernels of the first.

use std::ffi::c_uint;
use std::ptr::null_mut;
use std::sync::Arc;

use super::{Driver, Handle, NON_BLOCKING, Status, function_table};
use crate::Result;

function_table!(CopyApi {
    allocate_pinned: fn(*mut *mut u8, usize, c_uint) -> Status = ["hipHostMalloc", "cuMemHostAlloc"];
    free_pinned: fn(*mut u8) -> Status = ["hipHostFree", "cuMemFreeHost"];
    wait_for_event: fn(Handle, Handle, c_uint) -> Status = ["hipStreamWaitEvent", "cuStreamWaitEvent"];
    synchronize_event: fn(Handle) -> Status = ["hipEventSynchronize", "cuEventSynchronize"];
});

pub const WITHOUT_TIMING: c_uint = 2;
/// The host fills one while the device reads the other.
const STAGES: usize = 2;

/// Carries bytes through pinned memory into slots on the device. An event that was never recorded counts as past.
pub struct CopyStream {
    driver: Arc<Driver>,
    api: CopyApi,
    stream: Option<Handle>,
    /// The address of all stages.
    pinned: Option<usize>,
    stage_bytes: usize,
    next_stage: usize,
    /// For each stage, the end of the last copy from it. Then for each slot, the end of the last work that used it.
    events: Vec<Handle>,
}

impl CopyStream {
    /// `None` if the runtime lacks a function that it takes. The slots are free once the work queued so far is done.
    pub fn new(driver: &Arc<Driver>, slots: usize, stage_bytes: usize) -> Result<Option<Self>> {
        let Some(api) = driver.api.copying else { return Ok(None) };
        let mut this = Self {
            driver: driver.clone(),
            api,
            stream: None,
            pinned: None,
            stage_bytes,
            next_stage: 0,
            events: Vec::new(),
        };
        let (mut handle, mut pinned) = (0, null_mut());
        // SAFETY: the pointer is to a local.
        driver.call("creating a stream", || unsafe { (driver.api.create_stream)(&mut handle, NON_BLOCKING) })?;
        this.stream = Some(handle);
        // SAFETY: likewise.
        driver.call("pinning memory", || unsafe { (api.allocate_pinned)(&mut pinned, STAGES * stage_bytes, 0) })?;
        this.pinned = Some(pinned.expose_provenance());
        // SAFETY: it has just been allocated with this size.
        unsafe { pinned.write_bytes(0, STAGES * stage_bytes) };
        for _ in 0..STAGES + slots {
            // SAFETY: the pointer is to a local.
            driver.call("creating an event", || unsafe { (driver.api.create_event)(&mut handle, WITHOUT_TIMING) })?;
            this.events.push(handle);
        }
        (0..slots).try_for_each(|slot| this.release(slot))?;
        Ok(Some(this))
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
        const WHAT: &str = "streaming to the device";
        assert!(bytes <= self.stage_bytes);
        let (stream, pinned) = self.stream.zip(self.pinned).expect("`new` has made both");
        let stage = std::ptr::with_exposed_provenance_mut(pinned + self.next_stage * self.stage_bytes);
        let (copied, vacated) = (self.events[self.next_stage], self.events[STAGES + slot]);
        self.next_stage = (self.next_stage + 1) % STAGES;
        let (driver, api) = (&self.driver, self.api);
        // SAFETY: the handles are live. The stage is initialised memory of ours, which no copy reads any more when it is
        // filled. The copy starts after all earlier work on the slot, and ends before any later.
        unsafe {
            driver.call(WHAT, || (api.synchronize_event)(copied))?;
            fill(std::slice::from_raw_parts_mut(stage, bytes));
            driver.call(WHAT, || (api.wait_for_event)(stream, vacated, 0))?;
            driver.call(WHAT, || (driver.api.upload)(address, stage, bytes, stream))?;
            driver.call(WHAT, || (driver.api.record_event)(copied, stream))?;
            driver.call(WHAT, || (api.wait_for_event)(driver.stream, copied, 0))
        }
    }

    /// Frees the slot from the end of the work that is queued so far.
    pub fn release(&self, slot: usize) -> Result<()> {
        let (driver, vacated) = (&self.driver, self.events[STAGES + slot]);
        // SAFETY: the event and the stream are live.
        driver.call("recording an event", || unsafe { (driver.api.record_event)(vacated, driver.stream) })
    }
}

impl Drop for CopyStream {
    /// Errors are dropped: they mean that the device is lost, and these resources with it.
    fn drop(&mut self) {
        let (driver, api) = (&self.driver, self.api);
        let call = |function: &dyn Fn() -> Status| drop(driver.call("closing a stream", function));
        // SAFETY: all of these are ours, and the copies have ended before any is given up.
        unsafe {
            if let Some(stream) = self.stream {
                call(&|| (driver.api.synchronize)(stream));
                call(&|| (driver.api.destroy_stream)(stream));
            }
            self.events.iter().for_each(|&event| call(&|| (driver.api.destroy_event)(event)));
            if let Some(pinned) = self.pinned {
                call(&|| (api.free_pinned)(std::ptr::with_exposed_provenance_mut(pinned)));
            }
        }
    }
}
