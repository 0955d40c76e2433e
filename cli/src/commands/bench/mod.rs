//! `lanefuse bench`.

mod kernel;
mod model;
mod profile;
pub mod shapes;
mod train;

use anyhow::Result;
use clap::{Args, Subcommand};
use lanefuse::Device;
use lanefuse::internal::{has_true_clock, pin_like_large, pin_variant};
use lanefuse_engine::devices::Devices;
use lanefuse_engine::model::Portion;

use crate::global::Global;
use crate::values::count;

#[derive(Args)]
pub struct Bench {
    #[command(subcommand)]
    subject: Subject,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Subject {
    /// A matrix product of [m, k] and [k, n]
    Matmul(shapes::Matmul),
    /// A few rows of bf16 times a quantised matrix, as in decoding
    Matvec(shapes::Matvec),
    /// Flash attention's forward or backward pass
    Attention(shapes::Attention),
    /// One step of an optimiser
    Optimizer(shapes::Optimizer),
    /// A model reading a prompt and generating, in tokens a second
    Model(model::Model),
    /// Whole training steps, on rows of random tokens; a model with only a config.json gets random weights
    Train(Box<train::Train>),
}

#[derive(Args)]
#[command(next_help_heading = "Options of every benchmark")]
struct Options {
    /// Samples to take the median of; 1 is a single run with no warm-up [default: about a second's worth]
    #[arg(long, global = true, value_parser = count(1_000_000))]
    iterations: Option<usize>,
    /// Use this variant, such as mma_large; `lanefuse kernels` lists them
    #[arg(long, global = true, value_name = "NAME")]
    variant: Option<String>,
    /// Use the variants that the table picks for large shapes
    #[arg(long, global = true, conflicts_with = "variant")]
    like_large: bool,
    /// Also measure the device's copy bandwidth, and its best large matmul on each path
    #[arg(long, global = true)]
    ceiling: bool,
}

impl Bench {
    pub fn run(self, global: &Global) -> Result<()> {
        let workload = match self.subject {
            Subject::Matmul(shape) => shape.try_into()?,
            Subject::Matvec(shape) => shape.into(),
            Subject::Attention(shape) => shape.into(),
            Subject::Optimizer(shape) => shape.into(),
            Subject::Model(model) => return model.run(global, &self.options),
            Subject::Train(train) => return train::run(global, &self.options, &train),
        };
        kernel::run(global, &self.options, workload)
    }
}

/// The devices of a report's `device`.
fn described(portions: &[Portion]) -> String {
    Vec::from_iter(portions.iter().map(|portion| portion.device.to_string())).join(", ")
}

impl Options {
    fn open_device(&self, global: &Global) -> Result<Device> {
        let device = global.open_device()?;
        self.prepare(&Devices::one(&device));
        Ok(device)
    }

    /// Pins the variants, and says so if the times are not a GPU's.
    fn prepare(&self, devices: &Devices) {
        for device in devices.chosen() {
            pin_variant(device, self.variant.as_deref());
            pin_like_large(device, self.like_large);
        }
        if devices.main().target().is_none() {
            tracing::info!("no GPU is in use, so these are the CPU's times");
        } else if !devices.chosen().all(has_true_clock) {
            tracing::info!("a GPU is not real hardware, so the work runs but no speed is reported");
        }
    }
}
