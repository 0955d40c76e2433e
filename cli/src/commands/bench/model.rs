//! Times a whole model: reading a prompt, and generating.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use lanefuse::internal::{Random, has_true_clock};
use lanefuse::{DType, Sampling};
use lanefuse_engine::Bytes;
use lanefuse_engine::architecture::{FileType, ModelConfig};
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::generate::{Generator, Sampler};
use lanefuse_engine::model::{self, Blueprint, Gradients, Source};
use serde::Serialize;

use super::profile::{self, Profile};
use super::{Options, described, kernel, shapes};
use crate::commands::generate::split::SplitFlags;
use crate::global::Global;
use crate::gpus::GpuFlags;
use crate::values::{Float, count};

const DEFAULT_ITERATIONS: usize = 3;

#[derive(Args)]
pub struct Model {
    /// A GGUF file, a transformers folder or a hub id; a folder with only config.json gets random weights
    #[arg(long, short, alias = "hf-repo")]
    model: PathBuf,
    /// The tokens of the prompt; 0 to time none
    #[arg(short = 'p', long, default_value_t = 512)]
    n_prompt: u32,
    /// The tokens to generate; 0 to time none
    #[arg(short = 'n', long, alias = "n-gen", default_value_t = 128)]
    n_predict: u32,
    /// The tokens that are in the cache before either
    #[arg(long, short, default_value_t = 0)]
    depth: u32,
    /// The CPU's threads [default: one for each core]
    #[arg(long, short, value_parser = count(4096))]
    threads: Option<usize>,
    /// Use random weights of this type: f32, f16, bf16, the quantised q4_k_m, or a tensor type such as q8_0 or iq4_nl
    #[arg(long = "type", value_name = "TYPE", value_parser = weight_type)]
    weight_type: Option<WeightType>,
    /// The type to compute in [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long, value_enum)]
    dtype: Option<Float>,
    /// Run each phase once more, and list every kernel's launches, time, and share of the device's ceiling
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    gpus: GpuFlags,
    #[command(flatten)]
    split: SplitFlags,
}

#[derive(Clone, Copy)]
enum WeightType {
    Float(DType),
    Quantised(FileType),
}

fn weight_type(name: &str) -> Result<WeightType, String> {
    match name.parse() {
        Ok(FileType::F32) => Ok(WeightType::Float(DType::F32)),
        Ok(FileType::F16) => Ok(WeightType::Float(DType::F16)),
        Ok(FileType::Bf16) => Ok(WeightType::Float(DType::BF16)),
        Ok(quantised) => Ok(WeightType::Quantised(quantised)),
        Err(_) => Err(format!("use one of f32, f16, bf16, q4_k_m, {}", shapes::tensor_types())),
    }
}

/// The rates are `None` for what was not timed, and on a device that is not real hardware.
#[derive(Serialize)]
struct Report {
    device: String,
    target: Option<&'static str>,
    /// On each device.
    layers: Vec<usize>,
    random_weights: bool,
    threads: usize,
    iterations: usize,
    depth: usize,
    prompt_n: usize,
    prompt_per_second: Option<f64>,
    predicted_n: usize,
    predicted_per_second: Option<f64>,
    weight_bytes_per_token: usize,
    weight_bytes_per_second: Option<f64>,
    peak_memory_bytes: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ceiling: Vec<kernel::Measurement>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    profile: Vec<Profile>,
}

impl Model {
    pub(super) fn run(self, global: &Global, options: &Options) -> Result<()> {
        let [prompt, predicted, depth] = [self.n_prompt, self.n_predict, self.depth].map(|tokens| tokens as usize);
        ensure!(prompt + predicted > 0, "-p and -n are both 0, so there is nothing to time");
        if let Some(threads) = self.threads {
            rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
        }
        let devices = self.gpus.open(global)?;
        options.prepare(&devices);
        let is_alone = devices.chosen().len() == 1;
        ensure!(is_alone || !(self.profile || options.ceiling), "--profile and --ceiling take one device");
        let (device, folder) = (devices.main().clone(), ModelFolder::open(&self.model)?);
        profile::check_device(self.profile, &device)?;
        let (positions, limit) = (depth + prompt.max(predicted), folder.config().max_positions);
        ensure!(positions <= limit, "--depth with -p or -n makes {positions} tokens, and the model takes {limit}");

        let weights = (self.weight_type.is_none() && folder.has_weights()?).then(|| folder.weights()).transpose()?;
        if weights.is_none() {
            tracing::info!("the weights are random");
        }
        let (config, dtype) = self.types(folder.config(), Float::or_default(self.dtype, &device))?;
        let source = weights.as_ref().map_or(Source::Random(0), Source::Saved);
        let blueprint = Blueprint {
            config: &config,
            dtype,
            positions,
            source,
            lora: None,
            switchable: &[],
            gradients: Gradients::None,
        };
        let split = self.split.split(&config)?.unwrap_or_default();
        let portions = devices.room(None)?.portions;
        let model = model::Model::over(&portions, blueprint, split)?;
        let layers = Vec::from_iter(devices.chosen().map(|device| model.layers_on(device)));
        if !is_alone {
            tracing::info!("layers on each device: {layers:?}");
        }

        let timed = devices.chosen().all(has_true_clock);
        let iterations = options.iterations.unwrap_or(if timed { DEFAULT_ITERATIONS } else { 1 });
        let mut sequence = Sequence::new(&model, positions, depth)?;
        let mut rate = |tokens: usize, steps: usize| -> Result<Option<f64>> {
            if tokens * steps == 0 {
                return Ok(None);
            }
            if iterations > 1 {
                sequence.time(tokens, 1)?;
            }
            let mut seconds = (0..iterations).map(|_| sequence.time(tokens, steps)).collect::<Result<Vec<_>>>()?;
            seconds.sort_by(f64::total_cmp);
            Ok(timed.then(|| (tokens * steps) as f64 / seconds[iterations / 2]))
        };
        let (prompt_per_second, predicted_per_second) = (rate(prompt, 1)?, rate(1, predicted)?);
        let mut profile = Vec::new();
        for (phase, tokens, steps) in [("prompt", prompt, 1), ("generated token", 1, predicted)] {
            if self.profile && tokens * steps > 0 {
                profile.push(Profile::of(&device, phase, steps, || sequence.time(tokens, steps))?);
            }
        }
        // The ceiling's own tensors may need the model's room.
        let peak_memory_bytes = devices.peak_bytes();
        drop(sequence);
        drop(model);
        let ceiling = if options.ceiling || self.profile { kernel::ceiling(&device, dtype)? } else { Vec::new() };
        profile.iter_mut().for_each(|phase| phase.compare_with(&ceiling));
        let weight_bytes_per_token = config.weight_bytes_per_token(dtype);
        let report = Report {
            device: described(&portions),
            target: device.target(),
            layers,
            random_weights: weights.is_none(),
            threads: rayon::current_num_threads(),
            iterations,
            depth,
            prompt_n: prompt,
            prompt_per_second,
            predicted_n: predicted,
            predicted_per_second,
            weight_bytes_per_token,
            weight_bytes_per_second: predicted_per_second.map(|rate| rate * weight_bytes_per_token as f64),
            peak_memory_bytes,
            ceiling,
            profile,
        };
        global.report(&report, || report.text())
    }

    /// The model in `--type`, and the type to compute in.
    fn types(&self, config: &ModelConfig, dtype: DType) -> Result<(ModelConfig, DType)> {
        Ok(match self.weight_type {
            None => (config.clone(), dtype),
            Some(WeightType::Quantised(file_type)) => (config.in_file_type(file_type), dtype),
            Some(WeightType::Float(float)) => {
                let agree = self.dtype.is_none() || dtype == float;
                ensure!(agree, "weights that are not quantised are computed in their own type; leave out --dtype");
                (config.in_file_type(FileType::F32), float)
            }
        })
    }
}

/// A sequence that starts each run from the same cached tokens.
struct Sequence<'a> {
    generator: Generator<'a>,
    sampler: Sampler,
    random: Random,
    vocabulary: u64,
    tokens: Vec<u32>,
    depth: usize,
}

impl<'a> Sequence<'a> {
    fn new(model: &'a model::Model, positions: usize, depth: usize) -> Result<Self> {
        let mut sequence = Self {
            generator: Generator::new(model, positions)?,
            sampler: Sampler::new(Sampling::greedy(), 0, 0)?,
            random: Random::new(0),
            vocabulary: model.config().vocabulary as u64,
            tokens: Vec::new(),
            depth,
        };
        if depth > 0 {
            sequence.step(depth)?;
            sequence.generator.remember()?;
        }
        Ok(sequence)
    }

    /// The seconds that `steps` of `tokens` each take.
    fn time(&mut self, tokens: usize, steps: usize) -> Result<f64> {
        self.tokens.truncate(self.depth);
        self.generator.forget_after(self.depth);
        let started = Instant::now();
        (0..steps).try_for_each(|_| self.step(tokens))?;
        Ok(started.elapsed().as_secs_f64())
    }

    /// Adds random tokens, and waits until the host has the one that would follow.
    fn step(&mut self, tokens: usize) -> Result<()> {
        self.tokens.extend((0..tokens).map(|_| (self.random.bits() % self.vocabulary) as u32));
        self.generator.next(&self.tokens, &self.sampler)?;
        Ok(())
    }
}

impl Report {
    fn text(&self) -> String {
        let phases = [
            ("prompt", self.prompt_n, self.prompt_per_second),
            ("generation", self.predicted_n, self.predicted_per_second),
        ];
        let phases = phases.into_iter().filter(|&(_, tokens, _)| tokens > 0).map(|(phase, tokens, rate)| {
            let speed = |rate| format!("{rate:.1} tokens/s (median of {})", self.iterations);
            let speed = rate.map_or("ran, with no speed to report".into(), speed);
            format!("{phase} of {tokens} tokens at depth {}: {speed}", self.depth)
        });
        let bandwidth = self.weight_bytes_per_second.map(|rate| format!(", {:.1} GB/s", rate / 1e9));
        let memory = [
            format!(
                "weights read for a token: {}{}",
                Bytes(self.weight_bytes_per_token),
                bandwidth.unwrap_or_default()
            ),
            format!("peak memory: {}", Bytes(self.peak_memory_bytes)),
        ];
        let limits = self.ceiling.iter().map(|limit| format!("ceiling: {limit}"));
        Vec::from_iter(phases.chain(memory).chain(limits).chain(self.profile.iter().map(Profile::text))).join("\n")
    }
}
