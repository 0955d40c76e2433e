//! A table of where a run's time goes, by kernel.

use std::fmt;

use anyhow::{Result, ensure};
use lanefuse::Device;
use lanefuse::internal::{KernelProfile, has_true_clock, profile};
use serde::Serialize;

use super::kernel::Measurement;

/// One more run of a phase, with every launch timed.
#[derive(Serialize)]
pub struct Profile {
    phase: &'static str,
    /// The steps that the figures are divided by.
    steps: usize,
    kernels: Vec<Kernel>,
}

/// For one step. The times and shares are `None` on a device that is not real hardware.
#[derive(Serialize)]
struct Kernel {
    name: &'static str,
    launches: f64,
    flops: f64,
    bytes: f64,
    seconds: Option<f64>,
    /// The larger of its shares of the two ceilings, and which that is. `None` if its op counts no work for it.
    share_of_ceiling: Option<f64>,
    ceiling: Option<&'static str>,
}

/// Refuses `--profile` before any long work is done.
pub fn check_device(wanted: bool, device: &Device) -> Result<()> {
    ensure!(!wanted || device.target().is_some(), "--profile times a GPU's kernels, and the CPU has none");
    Ok(())
}

impl Profile {
    /// `work` runs the phase's steps.
    pub fn of<T>(device: &Device, phase: &'static str, steps: usize, work: impl FnOnce() -> Result<T>) -> Result<Self> {
        let (result, kernels) = profile(device, work)?;
        result?;
        let each = |total: f64| total / steps as f64;
        let kernel = |KernelProfile { name, launches, time, cost }| Kernel {
            name,
            launches: each(launches as f64),
            flops: each(cost.flops),
            bytes: each(cost.bytes),
            seconds: has_true_clock(device).then(|| each(time.as_secs_f64())),
            share_of_ceiling: None,
            ceiling: None,
        };
        Ok(Self { phase, steps, kernels: kernels.into_iter().map(kernel).collect() })
    }

    /// `ceiling` is the copy, and then the best matmul of each path.
    pub fn compare_with(&mut self, ceiling: &[Measurement]) {
        for kernel in &mut self.kernels {
            let path = if kernel.name.contains("_mma_") { "mma" } else { "tile" };
            let matmul = ceiling.iter().find(|limit| limit.variant.is_some_and(|variant| variant.starts_with(path)));
            let shares = [
                ("copy", kernel.bytes, ceiling.first().and_then(|copy| copy.bytes_per_second)),
                ("matmul", kernel.flops, matmul.and_then(|matmul| matmul.flops_per_second)),
            ];
            let share = |(name, work, limit): (_, f64, Option<f64>)| Some((name, work / kernel.seconds? / limit?));
            let largest = shares
                .into_iter()
                .filter_map(share)
                .filter(|&(_, share)| share > 0.0)
                .max_by(|a, b| a.1.total_cmp(&b.1));
            (kernel.ceiling, kernel.share_of_ceiling) = largest.unzip();
        }
    }
}

/// In Markdown, so that it can be pasted into a report.
impl fmt::Display for Profile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let launches: f64 = self.kernels.iter().map(|kernel| kernel.launches).sum();
        let seconds: Option<f64> = self.kernels.iter().map(|kernel| kernel.seconds).sum();
        let width = self.kernels.iter().map(|kernel| kernel.name.len()).max().unwrap_or(0).max("Kernel".len());
        let mut row = |[name, launches, time, share, ceiling]: [&str; 5]| {
            write!(formatter, "\n| {name:width$} | {launches:>8} | {time:>9} | {share:>5} | {ceiling:>14} |")
        };
        let milliseconds =
            |seconds: Option<f64>| seconds.map(|seconds| format!("{:.3}", seconds * 1e3)).unwrap_or_default();
        let count = |launches: f64| ((launches * 10.0).round() / 10.0).to_string();
        row(["Kernel", "Launches", "ms", "Time", "Of the ceiling"])?;
        row([&"-".repeat(width), "-------:", "--------:", "----:", "-------------:"])?;
        for kernel in &self.kernels {
            let share = kernel.seconds.zip(seconds).map(|(own, all)| format!("{:.0}%", 100.0 * own / all));
            let ceiling =
                kernel.share_of_ceiling.zip(kernel.ceiling).map(|(share, of)| format!("{:.0}% of {of}", 100.0 * share));
            row([
                kernel.name,
                &count(kernel.launches),
                &milliseconds(kernel.seconds),
                &share.unwrap_or_default(),
                &ceiling.unwrap_or_default(),
            ])?;
        }
        row(["All", &count(launches), &milliseconds(seconds), "", ""])
    }
}

impl Profile {
    /// The table under a heading, with blank lines around both.
    pub fn text(&self) -> String {
        format!("\nKernels of one {}:\n{self}\n", self.phase)
    }
}
