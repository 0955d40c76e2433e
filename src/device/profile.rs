//! Counts and times every launch while a piece of work runs.

use std::collections::HashMap;
use std::time::Duration;

use super::{Device, Executor};
use crate::Result;
use crate::checker::Checker;
use crate::driver::{Driver, Stopwatch};

/// The host waits for the timings after this many launches, which bounds the number of live events.
const MOST_PENDING: usize = 4096;

/// The least work that a launch's result needs, for a profile. Zeros where the op does not say.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Cost {
    /// A multiply-add counts as two.
    pub flops: f64,
    /// The bytes read and written, counting each operand once.
    pub bytes: f64,
}

/// All launches of one kernel.
#[derive(Clone, Debug, Default)]
pub struct KernelProfile {
    /// The kernel's name.
    pub name: &'static str,
    /// How often it ran.
    pub launches: usize,
    /// By the device's clock, from an event before each launch to one after it.
    pub time: Duration,
    /// The sum over the launches.
    pub cost: Cost,
}

#[derive(Default)]
pub(super) struct Profiler {
    kernels: HashMap<&'static str, KernelProfile>,
    /// The kernel of each of the stopwatch's laps.
    pending: Vec<&'static str>,
    stopwatch: Stopwatch,
}

impl Profiler {
    pub fn record(
        &mut self,
        driver: &Driver,
        name: &'static str,
        cost: Cost,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.stopwatch.lap(driver, launch)?;
        self.pending.push(name);
        let own = self.kernels.entry(name).or_insert(KernelProfile { name, ..KernelProfile::default() });
        own.launches += 1;
        own.cost = Cost { flops: own.cost.flops + cost.flops, bytes: own.cost.bytes + cost.bytes };
        if self.pending.len() < MOST_PENDING { Ok(()) } else { self.collect(driver) }
    }

    fn collect(&mut self, driver: &Driver) -> Result<()> {
        for (name, time) in self.pending.drain(..).zip(self.stopwatch.take_laps(driver)?) {
            self.kernels.entry(name).and_modify(|own| own.time += time);
        }
        Ok(())
    }
}

impl Device {
    /// Calls `launch`, and counts and times it if a profile is being taken.
    pub(crate) fn profiled(
        &self,
        driver: &Driver,
        kernel: &'static str,
        cost: Cost,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        match self.0.profiler.lock().unwrap().as_mut() {
            Some(profiler) => profiler.record(driver, kernel, cost, launch),
            None => launch(),
        }
    }

    /// Runs `work`, and gives the kernels that any thread launched meanwhile, the longest-running first.
    pub(crate) fn profile<R>(&self, work: impl FnOnce() -> R) -> Result<(R, Vec<KernelProfile>)> {
        let Executor::Gpu(driver) = &self.0.executor else {
            return Err(Checker("profile").unsupported(format!("{self} launches no kernels; name a GPU")));
        };
        *self.0.profiler.lock().unwrap() = Some(Profiler::default());
        let result = work();
        let mut profiler = self.0.profiler.lock().unwrap().take().unwrap_or_default();
        let collected = profiler.collect(driver);
        let mut kernels = Vec::from_iter(profiler.kernels.into_values());
        kernels.sort_by_key(|kernel| (std::cmp::Reverse(kernel.time), kernel.name));
        collected.map(|()| (result, kernels))
    }
}
