//! The flags that say what a training step does.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use lanefuse::Device;
use lanefuse_engine::files::{Adapter, LoraConfig, ModelFolder};
use lanefuse_engine::train::{Objective, Optim, Precision, Recipe, Schedule, Settings, defaults};
use serde::de::DeserializeOwned;

use super::base::BaseFlags;
use crate::gpus::GpuFlags;
use crate::threads::Threads;
use crate::{size, values};

/// Parses one of `names` as the engine's enum that is stored under that name.
pub(super) fn one_of<T: DeserializeOwned + Clone + Send + Sync + 'static>(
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
    /// sft learns the replies; dpo learns to prefer each row's `chosen` reply to its `rejected` one
    #[arg(long, default_value = "sft", value_parser = one_of::<Objective>(&["sft", "dpo"]))]
    objective: Objective,
    /// For dpo: the higher it is, the nearer the model stays to how it started [default: 0.1]
    #[arg(long, allow_negative_numbers = true)]
    beta: Option<f64>,
    /// Rows are cut to this many tokens
    #[arg(long, default_value_t = defaults::MAX_LENGTH)]
    #[arg(value_parser = values::max_length())]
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
    #[command(flatten)]
    pub threads: Threads,

    /// The rate at the end of the warm-up [default: 5e-5, and 1e-6 for dpo]
    #[arg(long, allow_negative_numbers = true, help_heading = "Optimiser")]
    learning_rate: Option<f64>,
    /// What the rate does after the warm-up
    #[arg(long, default_value_t = defaults::LR_SCHEDULER_TYPE, help_heading = "Optimiser")]
    #[arg(value_parser = one_of::<Schedule>(&["linear", "cosine", "constant", "constant_with_warmup"]))]
    lr_scheduler_type: Schedule,
    /// The steps over which the rate rises from 0
    #[arg(long, default_value_t = defaults::WARMUP_STEPS, help_heading = "Optimiser")]
    warmup_steps: usize,
    /// The same, as a fraction of all steps
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true, help_heading = "Optimiser")]
    warmup_ratio: f64,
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
    /// A step learns from this many rows on each GPU, times --gradient-accumulation-steps
    #[arg(long, default_value_t = defaults::PER_DEVICE_TRAIN_BATCH_SIZE, help_heading = "Optimiser")]
    per_device_train_batch_size: usize,
    /// Only its product with the batch size counts: rows are packed into passes as memory allows
    #[arg(long, default_value_t = defaults::GRADIENT_ACCUMULATION_STEPS, help_heading = "Optimiser")]
    gradient_accumulation_steps: usize,

    /// Go on from this adapter of --model, ours or peft's, with its own rank, alpha, dropout and targets
    #[arg(long, value_name = "FOLDER", help_heading = "LoRA")]
    adapter: Option<PathBuf>,
    /// Train adapters of this rank, and not the weights
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..), help_heading = "LoRA")]
    lora_r: Option<u32>,
    /// The adapters' output is scaled by alpha / r [default: 2 r]
    #[arg(long, help_heading = "LoRA")]
    lora_alpha: Option<f64>,
    /// The probability of dropping an element of an adapter's input [default: 0]
    #[arg(long, allow_negative_numbers = true, help_heading = "LoRA")]
    lora_dropout: Option<f64>,
    /// The projections to adapt, such as q_proj,v_proj; `experts` means the routed experts [default: all-linear, which leaves those out]
    #[arg(long, value_delimiter = ',', num_args = 1.., help_heading = "LoRA")]
    lora_targets: Vec<String>,
    #[command(flatten)]
    base: BaseFlags,

    /// Keep only each layer's input, and compute the rest again [default]
    #[arg(long, overrides_with = "no_gradient_checkpointing", help_heading = "Memory")]
    gradient_checkpointing: bool,
    /// Keep all activations: faster, in more memory
    #[arg(long, help_heading = "Memory")]
    no_gradient_checkpointing: bool,
    /// Update each layer as its gradient appears, so that the whole gradient never exists; excludes accumulation and clipping
    #[arg(long, help_heading = "Memory")]
    fused_backward: bool,
    /// Plan for this much of each device's memory, such as 12GiB, and never take more
    #[arg(long, value_parser = size::parse, help_heading = "Memory")]
    pub memory: Option<usize>,
    #[command(flatten)]
    pub gpus: GpuFlags,
}

impl StepFlags {
    pub fn checkpointing(&self) -> bool {
        !self.no_gradient_checkpointing && (self.gradient_checkpointing || defaults::GRADIENT_CHECKPOINTING)
    }

    pub fn settings(&self, device: &Device) -> Result<Settings> {
        let saved = self.adapter.as_deref().map(LoraConfig::read).transpose()?;
        saved.iter().try_for_each(|saved| self.refuse_other_values_than(saved))?;
        let lora_r = saved.as_ref().map_or(self.lora_r.unwrap_or(0) as usize, LoraConfig::rank);
        let is_dpo = self.objective == Objective::Dpo;
        ensure!(is_dpo || self.beta.is_none(), "--beta needs --objective dpo");
        let of_lora = self.lora_alpha.is_some() || self.lora_dropout.is_some() || !self.lora_targets.is_empty();
        ensure!(lora_r > 0 || !of_lora, "LoRA's other flags need --lora-r; without it, all weights are trained");
        let usual = defaults::settings(device, lora_r);
        let short = ["q", "k", "v", "o", "gate", "up", "down"].map(String::from);
        let targets = if self.lora_targets.is_empty() { &usual.lora_targets } else { &self.lora_targets };
        let in_full = |target: &String| if short.contains(target) { format!("{target}_proj") } else { target.clone() };
        let settings = Settings {
            objective: self.objective,
            beta: self.beta.unwrap_or(if is_dpo { defaults::BETA } else { usual.beta }),
            dtype: self.dtype.unwrap_or(usual.dtype),
            learning_rate: self.learning_rate.unwrap_or(if is_dpo {
                defaults::DPO_LEARNING_RATE
            } else {
                usual.learning_rate
            }),
            lr_scheduler_type: self.lr_scheduler_type,
            warmup_steps: self.warmup_steps,
            warmup_ratio: self.warmup_ratio,
            weight_decay: self.weight_decay,
            max_grad_norm: self.max_grad_norm.unwrap_or(if self.fused_backward { 0.0 } else { usual.max_grad_norm }),
            optim: self.optim,
            per_device_train_batch_size: self.per_device_train_batch_size,
            gradient_accumulation_steps: self.gradient_accumulation_steps,
            world_size: usual.world_size,
            shard: usual.shard,
            fused_backward: self.fused_backward,
            no_shuffle: self.no_shuffle,
            seed: self.seed,
            lora_r,
            lora_alpha: saved.as_ref().map(LoraConfig::alpha).or(self.lora_alpha).unwrap_or(usual.lora_alpha),
            lora_dropout: saved.map(|saved| saved.dropout().into()).or(self.lora_dropout).unwrap_or(usual.lora_dropout),
            lora_targets: targets.iter().map(in_full).collect(),
            modules_to_save: self.base.modules_to_save(),
            quantize_base: self.base.quantize_base(),
        };
        settings.validate()?;
        if settings.fused_backward {
            tracing::info!("--fused-backward: gradients are neither accumulated nor clipped");
        }
        if settings.lr_scheduler_type == Schedule::Constant
            && (settings.warmup_steps > 0 || settings.warmup_ratio > 0.0)
        {
            tracing::warn!("the schedule `constant` has no warm-up, as in transformers; `constant_with_warmup` has");
        }
        if is_dpo && settings.lora_dropout > 0.0 {
            tracing::warn!("DPO trains without LoRA's dropout, as in TRL");
        }
        Ok(settings)
    }

    /// A recipe may repeat what the adapter has.
    fn refuse_other_values_than(&self, saved: &LoraConfig) -> Result<()> {
        let values = [
            ("--lora-r", self.lora_r.map(f64::from), saved.rank() as f32),
            ("--lora-alpha", self.lora_alpha, saved.alpha() as f32),
            ("--lora-dropout", self.lora_dropout, saved.dropout()),
        ];
        for (flag, given, own) in values {
            if let Some(given) = given.filter(|&given| given as f32 != own) {
                bail!("{flag} is {given}, but --adapter has {own} and keeps it; leave out {flag}");
            }
        }
        Ok(())
    }

    /// The adapter to go on from, if there is one.
    pub fn adapter(&self, model: &ModelFolder, settings: &Settings) -> Result<Option<Adapter>> {
        let Some(folder) = &self.adapter else { return Ok(None) };
        let adapter = Adapter::open_for(folder, model)?;
        if let Some(asked) = settings.lora(model.config())? {
            let (own, config) = (adapter.config(), model.config());
            ensure!(
                self.lora_targets.is_empty() || asked.adapted_weights(config) == own.adapted_weights(config),
                "--adapter has other targets than --lora-targets, and keeps them; leave out --lora-targets"
            );
            ensure!(
                settings.modules_to_save.is_empty() || asked.saved_modules(config) == own.saved_modules(config),
                "--adapter saves other modules than --modules-to-save, and keeps them; leave out --modules-to-save"
            );
        }
        Ok(Some(adapter))
    }

    /// For rows that are as long as `--max-length` allows.
    pub fn recipe<'a>(
        &self,
        model: &'a ModelFolder,
        adapter: Option<&'a Adapter>,
        settings: &'a Settings,
    ) -> Recipe<'a> {
        Recipe {
            config: model.config(),
            adapter,
            settings,
            checkpointing: self.checkpointing(),
            longest_row: self.max_length,
        }
    }
}
