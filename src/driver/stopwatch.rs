//! Times pieces of a stream's work by the device's own clock.

use std::time::Duration;

use super::Driver;
use super::resources::{Event, WITH_TIMING};
use crate::Result;

/// A pair of events for each lap. They are reused, so a stopwatch serves one driver.
#[derive(Default)]
pub struct Stopwatch {
    events: Vec<Event>,
    laps: usize,
}

impl Stopwatch {
    /// Times the work that `queue` queues.
    pub fn lap(&mut self, driver: &Driver, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        while self.events.len() < 2 * self.laps + 2 {
            self.events.push(Event::new(&driver.context, WITH_TIMING)?);
        }
        driver.stream.record(&self.events[2 * self.laps])?;
        queue()?;
        driver.stream.record(&self.events[2 * self.laps + 1])?;
        self.laps += 1;
        Ok(())
    }

    /// Waits for the laps so far, and gives their times in order.
    pub fn take_laps(&mut self, driver: &Driver) -> Result<Vec<Duration>> {
        let laps = std::mem::take(&mut self.laps);
        driver.synchronize()?;
        self.events.chunks(2).take(laps).map(|pair| pair[1].time_since(&pair[0])).collect()
    }
}
