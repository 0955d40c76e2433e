//! `train`'s flags.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
use lanefuse::Device;
use lanefuse_engine::train::{Length, MAX_LENGTHS, Optim, Precision, Resume, Saving, Schedule, Settings, defaults};
use serde::de::DeserializeOwned;

use crate::data::DataFlags;
use crate::size;

/// Parses one of `names` as the engine's enum that is stored under that name.
fn one_of<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    names: &[&'static str],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(names.to_vec()).try_map(|name| serde_json::from_value(name.into()))
}

/// What a step does. `bench train` takes these too.
#[derive(Args)]
pub struct StepFlags {
    /// A transformers folder, a GGUF file or a hub id
    #[arg(long, short, alias = "hf-repo")]
    pub model: Option<PathBuf>,
    /// Rows are cut to this many tokens
    #[arg(long, default_value_t = defaults::MAX_LENGTH)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(*MAX_LENGTHS.start() as u64..=*MAX_LENGTHS.end() as u64))]
    pub max_length: usize,
    /// The type of weights, gradients and activations [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long, value_parser = one_of::<Precision>(&["bf16", "f32"]))]
    dtype: Option<Precision>,
    /// Seeds the order of the rows, the adapters, dropout and rounding
    #[arg(long, default_value_t = defaults::SEED)]
    seed: u64,
    /// Keep the rows in the file's order
    #[arg(long)]
    no_shuffle: bool,

    /// The rate at the end of the warm-up
    #[arg(long, default_value_t = defaults::LEARNING_RATE, allow_negative_numbers = true, help_heading = "Optimiser")]
    learning_rate: f64,
    /// What the rate does after the warm-up
    #[arg(long, default_value_t = defaults::LR_SCHEDULER_TYPE, help_heading = "Optimiser")]
    #[arg(value_parser = one_of::<Schedule>(&["linear", "cosine", "constant", "constant_with_warmup"]))]
    lr_scheduler_type: Schedule,
    /// The steps over which the rate rises from 0
    #[arg(long, default_value_t = defaults::WARMUP_STEPS, help_heading = "Optimiser")]
    warmup_steps: usize,
    /// Applies to all but norms and biases
    #[arg(long, default_value_t = defaults::WEIGHT_DECAY, allow_negative_numbers = true, help_heading = "Optimiser")]
    weight_decay: f64,
    /// Clip the gradient to this global norm; 0 for never [default: 1, and 0 with --fused-backward]
    #[arg(long, allow_negative_numbers = true, help_heading = "Optimiser")]
    max_grad_norm: Option<f64>,
    /// In bf16 these take 4, 2 and next to 0 bytes a weight
    #[arg(long, default_value_t = defaults::OPTIM, help_heading = "Optimiser")]
    #[arg(value_parser = one_of::<Optim>(&["adamw", "adamw_8bit", "adafactor"]))]
    optim: Optim,
    /// A step learns from this many rows, times --gradient-accumulation-steps
    #[arg(long, default_value_t = defaults::PER_DEVICE_TRAIN_BATCH_SIZE, help_heading = "Optimiser")]
    per_device_train_batch_size: usize,
    /// Only its product with the batch size counts: rows are packed into passes as memory allows
    #[arg(long, default_value_t = defaults::GRADIENT_ACCUMULATION_STEPS, help_heading = "Optimiser")]
    gradient_accumulation_steps: usize,

    /// Train adapters of this rank, and not the weights
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..), help_heading = "LoRA")]
    lora_r: Option<u32>,
    /// The adapters' output is scaled by alpha / r [default: 2 r]
    #[arg(long, help_heading = "LoRA")]
    lora_alpha: Option<f64>,
    /// The probability of dropping an element of an adapter's input [default: 0]
    #[arg(long, allow_negative_numbers = true, help_heading = "LoRA")]
    lora_dropout: Option<f64>,
    /// The projections to adapt, such as q_proj,v_proj [default: all-linear, which leaves out routed experts]
    #[arg(long, value_delimiter = ',', num_args = 1.., help_heading = "LoRA")]
    lora_targets: Vec<String>,

    /// Keep only each layer's input, and compute the rest again [default]
    #[arg(long, overrides_with = "no_gradient_checkpointing", help_heading = "Memory")]
    gradient_checkpointing: bool,
    /// Keep all activations: faster, in more memory
    #[arg(long, help_heading = "Memory")]
    no_gradient_checkpointing: bool,
    /// Update each layer as its gradient appears, so that the whole gradient never exists; excludes accumulation and clipping
    #[arg(long, help_heading = "Memory")]
    fused_backward: bool,
    /// Plan for this much of the device's memory, such as 12GiB, and never take more
    #[arg(long, value_parser = size::parse, help_heading = "Memory")]
    pub memory: Option<usize>,
}

impl StepFlags {
    pub fn checkpointing(&self) -> bool {
        !self.no_gradient_checkpointing && (self.gradient_checkpointing || defaults::GRADIENT_CHECKPOINTING)
    }

    pub fn settings(&self, device: &Device) -> Result<Settings> {
        let lora_r = self.lora_r.unwrap_or(0) as usize;
        let of_lora = self.lora_alpha.is_some() || self.lora_dropout.is_some() || !self.lora_targets.is_empty();
        ensure!(lora_r > 0 || !of_lora, "LoRA's other flags need --lora-r; without it, all weights are trained");
        let usual = defaults::settings(device, lora_r);
        let short = ["q", "k", "v", "o", "gate", "up", "down"].map(String::from);
        let targets = if self.lora_targets.is_empty() { &usual.lora_targets } else { &self.lora_targets };
        let in_full = |target: &String| if short.contains(target) { format!("{target}_proj") } else { target.clone() };
        let settings = Settings {
            dtype: self.dtype.unwrap_or(usual.dtype),
            learning_rate: self.learning_rate,
            lr_scheduler_type: self.lr_scheduler_type,
            warmup_steps: self.warmup_steps,
            weight_decay: self.weight_decay,
            max_grad_norm: self.max_grad_norm.unwrap_or(if self.fused_backward { 0.0 } else { usual.max_grad_norm }),
            optim: self.optim,
            per_device_train_batch_size: self.per_device_train_batch_size,
            gradient_accumulation_steps: self.gradient_accumulation_steps,
            fused_backward: self.fused_backward,
            no_shuffle: self.no_shuffle,
            seed: self.seed,
            lora_r,
            lora_alpha: self.lora_alpha.unwrap_or(usual.lora_alpha),
            lora_dropout: self.lora_dropout.unwrap_or(usual.lora_dropout),
            lora_targets: targets.iter().map(in_full).collect(),
        };
        settings.validate()?;
        if settings.fused_backward {
            tracing::info!("--fused-backward: gradients are neither accumulated nor clipped");
        }
        if settings.lr_scheduler_type == Schedule::Constant && settings.warmup_steps > 0 {
            tracing::warn!("the schedule `constant` has no warm-up, as in transformers; `constant_with_warmup` has");
        }
        Ok(settings)
    }
}

#[derive(Args)]
#[command(args_override_self = true)]
pub struct Train {
    /// A TOML file of flags; those on the command line take precedence
    #[arg(long)]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub data: DataFlags,
    /// A new or empty folder for the result and the checkpoints
    #[arg(long)]
    pub output_dir: Option<PathBuf>,
    /// Show a few rows with their labels, and the memory needed, without loading weights
    #[arg(long)]
    pub dry_run: bool,
    /// Passes over the data
    #[arg(long, default_value_t = defaults::NUM_TRAIN_EPOCHS, allow_negative_numbers = true)]
    num_train_epochs: f64,
    /// Train for this many steps instead; -1 for no such limit
    #[arg(long, default_value_t = -1, allow_negative_numbers = true, hide_default_value = true)]
    max_steps: i64,
    #[command(flatten)]
    pub step: StepFlags,

    /// Rows to measure the loss on after each epoch; repeat it for several files
    #[arg(long, overrides_with = "eval_split", help_heading = "Log and checkpoints")]
    pub eval_data: Vec<PathBuf>,
    /// Hold out this fraction of --data for that instead
    #[arg(long, help_heading = "Log and checkpoints")]
    pub eval_split: Option<f64>,
    /// The steps between entries of the log
    #[arg(long, default_value_t = defaults::LOGGING_STEPS, help_heading = "Log and checkpoints")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    pub logging_steps: usize,
    /// When to write a checkpoint; Ctrl-C always writes one
    #[arg(long, value_enum, default_value_t = SaveStrategy::Steps, help_heading = "Log and checkpoints")]
    save_strategy: SaveStrategy,
    /// The steps between checkpoints
    #[arg(long, default_value_t = defaults::SAVE_STEPS, help_heading = "Log and checkpoints")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    save_steps: usize,
    /// Keep only this many checkpoints
    #[arg(long, help_heading = "Log and checkpoints")]
    pub save_total_limit: Option<usize>,
    /// Go on from this checkpoint, or from the latest in --output-dir
    #[arg(long, num_args = 0..=1, default_missing_value = "latest", value_name = "FOLDER", help_heading = "Log and checkpoints")]
    resume_from_checkpoint: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum SaveStrategy {
    No,
    Epoch,
    Steps,
}

impl Train {
    pub fn length(&self) -> Result<Length> {
        let length = match self.max_steps {
            -1 => Length::Epochs(self.num_train_epochs),
            ..-1 => bail!("--max-steps is {}, but must be at least 1", self.max_steps),
            steps => Length::Steps(steps as usize),
        };
        Ok(length.validate()?)
    }

    pub fn saving(&self) -> Saving {
        match self.save_strategy {
            SaveStrategy::No => Saving::Never,
            SaveStrategy::Epoch => Saving::EachEpoch,
            SaveStrategy::Steps => Saving::Steps(self.save_steps),
        }
    }

    pub fn resume(&self) -> Option<Resume> {
        let is_latest = |path: &PathBuf| ["latest", "true", "True"].iter().any(|word| path.as_os_str() == *word);
        self.resume_from_checkpoint
            .clone()
            .map(|path| if is_latest(&path) { Resume::Latest } else { Resume::From(path) })
    }
}
