//! Times one op, and the device's limits.

use std::fmt;

use anyhow::{Context, Result, ensure};
use lanefuse::internal::{AttentionShape, MatmulShape, Work, Workload, has_true_clock, pin_variant};
use lanefuse::{DType, Device, KernelPath};
use serde::Serialize;

use super::Options;
use crate::global::{Global, Path};

#[derive(Serialize)]
struct Report {
    device: String,
    target: Option<&'static str>,
    #[serde(flatten)]
    result: Measurement,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ceiling: Vec<Measurement>,
}

/// The times and rates are `None` on a device that is not real hardware.
#[derive(Serialize)]
pub struct Measurement {
    problem: String,
    pub variant: Option<&'static str>,
    iterations: usize,
    flops: Option<f64>,
    bytes: f64,
    seconds: Option<f64>,
    pub flops_per_second: Option<f64>,
    pub bytes_per_second: Option<f64>,
}

pub fn run(global: &Global, options: &Options, workload: Workload) -> Result<()> {
    let device = options.open_device(global)?;
    if let Some(wanted) = &options.variant {
        let decision = workload.decision(&device)?;
        let decision =
            decision.with_context(|| format!("{workload} has no variants on {device}; leave out --variant"))?;
        ensure!(decision.variant == wanted, "{workload} has no variant `{wanted}`; use {}", decision.legal.join(", "));
    }
    // A quantised product that has no kernel on the matrix unit falls back, which suits a model but not its own timing.
    if let (Path::Mma, Some(decision)) = (global.path, workload.decision(&device)?) {
        ensure!(!decision.variant.starts_with("tile"), "the MMA path cannot run {workload} on {device}");
    }
    if options.iterations == Some(1) && has_true_clock(&device) {
        tracing::warn!("a single iteration has no warm-up, so its time includes one-off costs");
    }
    let result = measure(&device, workload, options.iterations)?;
    let dtype = match workload {
        Workload::Matmul(MatmulShape { dtype, .. }) | Workload::Attention(AttentionShape { dtype, .. }) => dtype,
        Workload::QuantMatmul(shape) => shape.dtype,
        _ => DType::BF16,
    };
    let ceiling = if options.ceiling { ceiling(&device, dtype)? } else { Vec::new() };
    let report = Report { device: device.to_string(), target: device.target(), result, ceiling };
    global.report(&report, || {
        let limits: String = report.ceiling.iter().map(|limit| format!("\nceiling: {limit}")).collect();
        format!("{}{limits}", report.result)
    })
}

fn measure(device: &Device, workload: Workload, iterations: Option<usize>) -> Result<Measurement> {
    let variant = workload.decision(device)?.map(|decision| decision.variant);
    let mut job = workload.prepare(device)?;
    let (iterations, seconds) = if has_true_clock(device) {
        let timing = job.measure(iterations)?;
        (timing.samples, Some(timing.median))
    } else {
        let runs = iterations.unwrap_or(1);
        job.time(runs)?;
        (runs, None)
    };
    let (flops, bytes) = match job.work {
        Work::Arithmetic { flops, bytes } => (Some(flops), bytes),
        Work::Bytes(bytes) => (None, bytes),
    };
    let rate = |amount: Option<f64>| Some(amount? / seconds?);
    let (problem, flops_per_second, bytes_per_second) = (workload.to_string(), rate(flops), rate(Some(bytes)));
    Ok(Measurement { problem, variant, iterations, flops, bytes, seconds, flops_per_second, bytes_per_second })
}

/// The copy bandwidth, and the best large matmul on each path. It leaves the device without overrides.
pub fn ceiling(device: &Device, dtype: DType) -> Result<Vec<Measurement>> {
    const SAMPLES: Option<usize> = Some(15);
    if !has_true_clock(device) {
        return Ok(Vec::new());
    }
    device.set_path(KernelPath::Auto);
    pin_variant(device, None);
    let mut limits = vec![measure(device, Workload::Copy { bytes: Workload::UNCACHED_BYTES }, SAMPLES)?];
    let matmul = Workload::matmul(dtype, "nt", [if device.target().is_some() { 4096 } else { 1024 }; 3]);
    let Some(decision) = matmul.decision(device)? else {
        limits.push(measure(device, matmul, SAMPLES)?);
        return Ok(limits);
    };
    for path in ["mma", "tile"] {
        let variants = decision.legal.iter().filter(|variant| variant.starts_with(path));
        let results = variants.map(|variant| {
            pin_variant(device, Some(variant));
            measure(device, matmul, SAMPLES)
        });
        let results = results.collect::<Result<Vec<_>>>()?.into_iter();
        limits.extend(results.reduce(|best, next| if next.seconds < best.seconds { next } else { best }));
    }
    pin_variant(device, None);
    Ok(limits)
}

impl fmt::Display for Measurement {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let variant = self.variant.map(|variant| format!(" ({variant})")).unwrap_or_default();
        write!(formatter, "{}{variant}: ", self.problem)?;
        let Some((seconds, bandwidth)) = self.seconds.zip(self.bytes_per_second) else {
            return write!(formatter, "ran, with no speed to report");
        };
        write!(formatter, "{:.4} ms, ", seconds * 1e3)?;
        match self.flops_per_second {
            Some(rate) if rate >= 1e12 => write!(formatter, "{:.2} TFLOP/s, ", rate / 1e12)?,
            Some(rate) => write!(formatter, "{:.1} GFLOP/s, ", rate / 1e9)?,
            None => {}
        }
        write!(formatter, "{:.1} GB/s (median of {})", bandwidth / 1e9, self.iterations)
    }
}
