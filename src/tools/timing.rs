//! Times a piece of work by the device's own clock.

use std::time::{Duration, Instant};

use crate::{Device, Result};

/// Long enough for a GPU to leave its idle clocks.
const WARM_UP: Duration = Duration::from_millis(100);
/// A shorter sample would mostly time the events around it, so quick work is queued several times in each.
const SHORTEST_SAMPLE_SECONDS: f64 = 1e-3;
const MOST_RUNS_A_SAMPLE: usize = 200;

/// Whether the device's times say anything about hardware. An emulator behind HIP can be recognised only by its name.
pub fn has_true_clock(device: &Device) -> bool {
    device.gpu().is_none_or(|gpu| !gpu.build.simulated && !gpu.properties.name.to_lowercase().contains("emulated"))
}

/// What one run needs at the least, whatever the kernel really does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    /// A multiply-add counts as two `flops`; `bytes` has each operand once.
    #[allow(missing_docs)]
    Arithmetic { flops: f64, bytes: f64 },
    /// Bytes read and bytes written.
    Bytes(f64),
}

/// The quartiles of the seconds that one run took.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Timing {
    pub lower: f64,
    pub median: f64,
    pub upper: f64,
    pub samples: usize,
}

impl Timing {
    /// Of at least one sample.
    pub fn of(mut seconds: Vec<f64>) -> Self {
        seconds.sort_by(f64::total_cmp);
        let (samples, last) = (seconds.len(), seconds.len() - 1);
        let median = seconds[last / 2].midpoint(seconds[samples / 2]);
        Self { lower: seconds[last / 4], median, upper: seconds[last - last / 4], samples }
    }
}

/// A workload whose tensors are on a device.
pub struct Job {
    device: Device,
    queue: Box<dyn FnMut() -> Result<()>>,
    /// What one run amounts to.
    pub work: Work,
}

impl Job {
    pub(super) fn new(device: &Device, work: Work, queue: impl FnMut() -> Result<()> + 'static) -> Self {
        Self { device: device.clone(), queue: Box::new(queue), work }
    }

    /// The time of `runs` runs together.
    pub fn time(&mut self, runs: usize) -> Result<Duration> {
        self.device.time(|| (0..runs).try_for_each(|_| (self.queue)()))
    }

    /// Warms up, and takes `samples` samples, or as many as fit in about a second. A single sample is a single run with
    /// no warm-up, which is what an emulator that counts instructions needs.
    pub fn measure(&mut self, samples: Option<usize>) -> Result<Timing> {
        if samples.is_some_and(|samples| samples <= 1) {
            return Ok(Timing::of(vec![self.sample(1)?]));
        }
        let (runs, seconds) = self.warm_up(WARM_UP)?;
        let samples = samples.unwrap_or((seconds.recip() as usize).clamp(3, 200));
        Ok(Timing::of((0..samples).map(|_| self.sample(runs)).collect::<Result<_>>()?))
    }

    /// Gives the runs that make a sample, and the seconds that such a sample takes.
    pub(super) fn warm_up(&mut self, duration: Duration) -> Result<(usize, f64)> {
        // The first run loads the kernels and allocates scratch memory.
        self.time(1)?;
        let (start, mut runs) = (Instant::now(), 1);
        loop {
            let seconds = self.sample(runs)?;
            runs = ((SHORTEST_SAMPLE_SECONDS / seconds).ceil() as usize).clamp(1, MOST_RUNS_A_SAMPLE);
            if start.elapsed() >= duration {
                return Ok((runs, seconds * runs as f64));
            }
        }
    }

    /// The seconds for each of `runs` runs.
    pub(super) fn sample(&mut self, runs: usize) -> Result<f64> {
        Ok(self.time(runs)?.as_secs_f64() / runs as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::Timing;

    #[test]
    fn an_outlier_moves_no_quartile() {
        let timing = Timing::of(vec![4.0, 1.0, 900.0, 2.0, 3.0]);
        assert_eq!(timing, Timing { lower: 2.0, median: 3.0, upper: 4.0, samples: 5 });
        assert_eq!(Timing::of(vec![1.0, 2.0]).median, 1.5);
    }
}
