//! Times the headline kernels on the device that is present, or on the one that `LANEFUSE_BENCH_DEVICE` names.

use std::env;
use std::time::Duration;

use criterion::measurement::{Measurement, ValueFormatter, WallTime};
use criterion::{Criterion, SamplingMode, Throughput};
use lanefuse::internal::{Work, Workload, dry_twin, has_true_clock};
use lanefuse::{Adafactor, AdamW, DType, Device, QuantType, Result};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // `cargo test --all-targets` starts this program too, without the flag.
    if !env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let name = env::var("LANEFUSE_BENCH_DEVICE").unwrap_or("auto".into());
    let device = Device::open(&name).map_err(|error| error.to_string())?;
    if !has_true_clock(&device) {
        return Err(format!("{device} is not real hardware, so it has no speed to measure").into());
    }
    match device.target() {
        Some(_) => eprintln!("Timing {device} by its own events."),
        None => eprintln!("No GPU is in use, so these are the times of {device}, on smaller problems."),
    }

    let mut criterion = Criterion::default()
        .with_measurement(DeviceTime)
        .sample_size(20)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    // Criterion keeps each group's results apart, so a run is compared only with the last one on the same target.
    let mut group = criterion.benchmark_group(device.target().unwrap_or("cpu"));
    group.sampling_mode(SamplingMode::Flat);
    for workload in workloads(&device) {
        group.throughput(throughput(workload, &device)?);
        // Made on first use, so that a benchmark which is filtered out takes no memory.
        let mut job = None;
        group.bench_function(workload.to_string(), |bencher| {
            let job = job.get_or_insert_with(|| workload.prepare(&device).unwrap_or_else(|error| panic!("{error}")));
            bencher.iter_custom(|runs| job.time(runs as usize).unwrap_or_else(|error| panic!("{error}")));
        });
    }
    group.finish();
    criterion.final_summary();
    Ok(())
}

fn workloads(device: &Device) -> Vec<Workload> {
    // On a GPU, the matvec's weights and the optimisers' tensors are larger than any cache.
    let (side, tokens) = if device.target().is_some() { (4096, 2048) } else { (512, 128) };
    let mut workloads = Vec::new();
    for dtype in [DType::BF16, DType::F16] {
        workloads.extend(["nt", "nn", "tn"].map(|layout| Workload::matmul(dtype, layout, [side; 3])));
    }
    workloads.push(Workload::matmul(DType::BF16, "nt", [1, 8 * side, 2 * side]));
    for head_size in [64, 128, 256] {
        workloads.extend(Workload::attention(DType::BF16, [32, 8], head_size, tokens));
    }
    for quant_type in [QuantType::Q4_K, QuantType::IQ4_NL] {
        let product =
            |rows, transposed| Workload::quant_matmul(quant_type, DType::BF16, transposed, [rows, 2 * side, side]);
        workloads.extend([1, 16, 64, tokens].map(|rows| product(rows, false)));
        workloads.push(product(tokens, true));
    }
    workloads
        .extend([1, 16].map(|queries| Workload::decode_attention(DType::BF16, [32, 8], 128, [queries, 8 * tokens])));
    for algorithm in [AdamW::new().into(), AdamW::new().eight_bit(true).into(), Adafactor::new().into()] {
        workloads.push(Workload::Optimizer { dtype: DType::BF16, algorithm, parameters: 4 * side * side });
    }
    workloads.push(Workload::Copy { bytes: 32 * side * side });
    workloads
}

/// Operations count as criterion's elements. With few of them for each byte, as in a matvec, memory is the limit.
fn throughput(workload: Workload, device: &Device) -> Result<Throughput> {
    Ok(match workload.prepare(&dry_twin(device))?.work {
        Work::Arithmetic { flops, bytes } if flops > 8.0 * bytes => Throughput::Elements(flops as u64),
        Work::Arithmetic { bytes, .. } | Work::Bytes(bytes) => Throughput::BytesDecimal(bytes as u64),
    })
}

/// Durations that the benchmark brings itself, shown as criterion's own are, but with FLOP/s for elements.
struct DeviceTime;

impl Measurement for DeviceTime {
    type Intermediate = ();
    type Value = Duration;

    fn start(&self) {}

    fn end(&self, (): ()) -> Duration {
        unreachable!("only `iter_custom` can read the device's clock")
    }

    fn add(&self, first: &Duration, second: &Duration) -> Duration {
        *first + *second
    }

    fn zero(&self) -> Duration {
        Duration::ZERO
    }

    fn to_f64(&self, value: &Duration) -> f64 {
        WallTime.to_f64(value)
    }

    fn formatter(&self) -> &dyn ValueFormatter {
        self
    }
}

impl ValueFormatter for DeviceTime {
    fn scale_values(&self, typical: f64, values: &mut [f64]) -> &'static str {
        WallTime.formatter().scale_values(typical, values)
    }

    fn scale_throughputs(&self, typical: f64, throughput: &Throughput, nanoseconds: &mut [f64]) -> &'static str {
        let &Throughput::Elements(flops) = throughput else {
            return WallTime.formatter().scale_throughputs(typical, throughput, nanoseconds);
        };
        let (scale, unit) = if flops as f64 / typical < 1e3 { (1.0, "GFLOP/s") } else { (1e-3, "TFLOP/s") };
        nanoseconds.iter_mut().for_each(|value| *value = scale * flops as f64 / *value);
        unit
    }

    fn scale_for_machines(&self, values: &mut [f64]) -> &'static str {
        WallTime.formatter().scale_for_machines(values)
    }
}
