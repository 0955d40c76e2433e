//! Times pieces of a stream's work by the device's own clock.

use std::time::Duration;

use super::{Driver, Handle};
use crate::Result;

/// A pair of events for each lap. They are reused, and must be [released](Self::release) to the driver that made them.
#[derive(Default)]
pub struct Stopwatch {
    events: Vec<Handle>,
    laps: usize,
}

impl Stopwatch {
    /// Times the work that `queue` queues.
    pub fn lap(&mut self, driver: &Driver, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        while self.events.len() < 2 * self.laps + 2 {
            let mut event = 0;
            // SAFETY: the pointer is to a local.
            driver.call("creating a timer", || unsafe { (driver.api.create_event)(&mut event, 0) })?;
            self.events.push(event);
        }
        // SAFETY: the event and the stream are live.
        let record =
            |event| driver.call("starting a timer", || unsafe { (driver.api.record_event)(event, driver.stream) });
        record(self.events[2 * self.laps])?;
        queue()?;
        record(self.events[2 * self.laps + 1])?;
        self.laps += 1;
        Ok(())
    }

    /// Waits for the laps so far, and gives their times in order.
    pub fn take_laps(&mut self, driver: &Driver) -> Result<Vec<Duration>> {
        let laps = std::mem::take(&mut self.laps);
        driver.synchronize()?;
        let time = |events: &[Handle]| {
            let mut milliseconds = 0.0;
            // SAFETY: both events are live and have happened.
            driver
                .call("reading a timer", || unsafe { (driver.api.elapsed)(&mut milliseconds, events[0], events[1]) })?;
            Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
        };
        self.events.chunks(2).take(laps).map(time).collect()
    }

    /// Errors are dropped: they mean that the device is lost, and these events with it.
    pub fn release(self, driver: &Driver) {
        for event in self.events {
            // SAFETY: the event is ours, and both runtimes allow destroying one that is pending.
            let _ = driver.call("destroying a timer", || unsafe { (driver.api.destroy_event)(event) });
        }
    }
}
