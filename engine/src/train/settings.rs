//! What decides the numbers of a run. A checkpoint stores all of it, and resuming checks it.

use std::fmt;
use std::ops::RangeInclusive;

use lanefuse::{DType, Device};
use serde::{Deserialize, Serialize};

use super::BaseType;
use crate::architecture::ModelConfig;
use crate::files::{LoraConfig, ModelFolder};
use crate::{Error, Result, Setting};

/// What `max_length`, the number of tokens that rows are cut to, may be.
pub const MAX_LENGTHS: RangeInclusive<usize> = 2..=1 << 20;

/// Each field is the flag of the same name, and means what it does in transformers' `TrainingArguments`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the command's help describes each")]
pub struct Settings {
    #[serde(default)]
    pub objective: Objective,
    /// Zero unless the objective is DPO.
    #[serde(default)]
    pub beta: f64,
    pub dtype: Precision,
    pub learning_rate: f64,
    pub lr_scheduler_type: Schedule,
    pub warmup_steps: usize,
    #[serde(default)]
    pub warmup_ratio: f64,
    pub weight_decay: f64,
    /// Zero for no clipping.
    pub max_grad_norm: f64,
    pub optim: Optim,
    pub per_device_train_batch_size: usize,
    pub gradient_accumulation_steps: usize,
    /// The number of ranks, each of which takes a batch.
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub world_size: usize,
    /// Is not stored, since it changes only the rounding.
    #[serde(skip)]
    pub shard: bool,
    pub fused_backward: bool,
    pub no_shuffle: bool,
    pub seed: u64,
    /// Zero for full fine-tuning.
    pub lora_r: usize,
    pub lora_alpha: f64,
    pub lora_dropout: f64,
    pub lora_targets: Vec<String>,
    #[serde(default)]
    pub modules_to_save: Vec<String>,
    #[serde(default)]
    pub quantize_base: Option<BaseType>,
}

fn one() -> usize {
    1
}

fn is_one(number: &usize) -> bool {
    *number == 1
}

/// What a run minimises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Objective {
    /// Supervised fine-tuning: the cross-entropy of the labelled tokens.
    #[default]
    Sft,
    /// Direct preference optimisation, on pairs of a chosen and a rejected reply.
    Dpo,
}

impl Objective {
    /// How many consecutive examples make one row of its data. A pair is the chosen one, and then the rejected one.
    pub fn sequences_per_row(self) -> usize {
        if self == Self::Dpo { 2 } else { 1 }
    }
}

/// The type that a model is trained in. f16 would need loss scaling, and gain nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// With updates rounded stochastically.
    Bf16,
    /// Twice the memory.
    F32,
}

impl Precision {
    /// bf16 on a GPU, and f32 on the CPU, which multiplies in f32 in any case.
    pub fn default_on(device: &Device) -> Self {
        if device.target().is_some() { Self::Bf16 } else { Self::F32 }
    }
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        if precision == Precision::F32 { Self::F32 } else { Self::BF16 }
    }
}

/// The optimiser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Optim {
    /// Two moments in the weights' type.
    #[serde(rename = "adamw")]
    AdamW,
    /// Two moments in a byte each.
    #[serde(rename = "adamw_8bit")]
    AdamW8Bit,
    /// A row and a column for each matrix.
    #[serde(rename = "adafactor")]
    Adafactor,
}

/// How the learning rate changes after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Schedule {
    /// Falls to zero in a straight line.
    Linear,
    /// Falls to zero along half a cosine.
    Cosine,
    /// Stays, and as in transformers has no warm-up.
    Constant,
    /// Stays.
    ConstantWithWarmup,
}

/// The name that it is stored under.
impl fmt::Display for Optim {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// The name that it is stored under.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl Settings {
    /// As [`validate`](Self::validate), and that they can train this model.
    pub fn validate_for(&self, model: &ModelFolder) -> Result<()> {
        self.validate()?;
        if model.is_gguf() && self.lora_r == 0 {
            let problem = format!(
                "a GGUF file cannot be fine-tuned in full. Train an adapter on it with {} 16, or pass \
                           the folder or hub id that it was made from",
                Setting("lora_r")
            );
            return Err(model.error(problem));
        }
        if !model.config().quantised.is_empty() && self.lora_r == 0 {
            return Err(model.error(format!(
                "quantised experts cannot be fine-tuned in full. Train an adapter with {} 16, or pass a release of the \
                 model in bf16",
                Setting("lora_r")
            )));
        }
        if model.config().balancing_loss {
            let problem = "`output_router_logits` asks for the routers' load-balancing loss, which is not supported; set it \
                           to false in config.json";
            return Err(model.error(problem.into()));
        }
        model.config().check_base_type(self.quantize_base)
    }

    /// The rows that one step learns from, on all ranks together.
    pub fn rows_per_step(&self) -> usize {
        self.rows_per_rank().saturating_mul(self.world_size)
    }

    /// The most of them that one rank takes.
    pub fn rows_per_rank(&self) -> usize {
        self.per_device_train_batch_size.saturating_mul(self.gradient_accumulation_steps)
    }

    /// The sequences in the rows of a step.
    pub fn sequences_per_step(&self) -> usize {
        self.rows_per_step().saturating_mul(self.objective.sequences_per_row())
    }

    /// The most of them that one rank takes.
    pub fn sequences_per_rank(&self) -> usize {
        self.rows_per_rank().saturating_mul(self.objective.sequences_per_row())
    }

    /// The rate of the step that follows `done` of `total`. The first step of a warm-up has the rate 0.
    pub fn rate(&self, done: usize, total: usize) -> f64 {
        let warmup = self.warmup_steps.max((self.warmup_ratio * total as f64).ceil() as usize);
        let progress = done.saturating_sub(warmup) as f64 / total.saturating_sub(warmup).max(1) as f64;
        self.learning_rate
            * match self.lr_scheduler_type {
                Schedule::Constant => 1.0,
                _ if done < warmup => done as f64 / warmup as f64,
                Schedule::ConstantWithWarmup => 1.0,
                Schedule::Linear => 1.0 - progress,
                Schedule::Cosine => 0.5 * (1.0 + (std::f64::consts::PI * progress).cos()),
            }
    }

    /// Refuses values and combinations that have no meaning.
    pub fn validate(&self) -> Result<()> {
        let amounts = [
            ("learning_rate", self.learning_rate),
            ("weight_decay", self.weight_decay),
            ("max_grad_norm", self.max_grad_norm),
        ];
        if let Some((name, value)) =
            amounts.into_iter().find(|&(_, value)| !((value as f32).is_finite() && value >= 0.0))
        {
            return Err(Error::Setting(format!("{} is {value}, but must be finite and not negative", Setting(name))));
        }
        let [fused, batch, accumulation] =
            ["fused_backward", "per_device_train_batch_size", "gradient_accumulation_steps"].map(Setting);
        let updates = "updates each layer as soon as its gradient appears, so";
        Err(Error::Setting(match self {
            _ if self.rows_per_step() == 0 => {
                format!("{batch} and {accumulation} must be at least 1")
            }
            Self { objective: Objective::Dpo, beta, .. } if !(*beta > 0.0 && (*beta as f32).is_finite()) => {
                format!("{} is {beta}, but must be finite and above 0", Setting("beta"))
            }
            Self { warmup_ratio, .. } if !(0.0..=1.0).contains(warmup_ratio) => {
                format!("{} is {warmup_ratio}, but must be from 0 to 1", Setting("warmup_ratio"))
            }
            Self { warmup_steps: 1.., warmup_ratio, .. } if *warmup_ratio > 0.0 => {
                format!("{} and {} both set the warm-up; give one", Setting("warmup_steps"), Setting("warmup_ratio"))
            }
            Self { lora_r: 0, quantize_base: Some(_), .. } => {
                format!(
                    "{} needs {}, since quantised weights cannot be trained",
                    Setting("quantize_base"),
                    Setting("lora_r")
                )
            }
            Self { lora_r: 0, modules_to_save, .. } if !modules_to_save.is_empty() => {
                format!(
                    "{} needs {}; without it, all weights are trained",
                    Setting("modules_to_save"),
                    Setting("lora_r")
                )
            }
            Self { lora_r: 1.., lora_targets, .. } if lora_targets.is_empty() => {
                format!("{} names no projection", Setting("lora_targets"))
            }
            Self { fused_backward: true, gradient_accumulation_steps: 2.., .. } => {
                format!("{fused} {updates} it cannot accumulate; drop {accumulation}, or raise {batch} instead")
            }
            Self { fused_backward: true, max_grad_norm, .. } if *max_grad_norm > 0.0 => {
                format!("{fused} {updates} it cannot clip by the global norm; drop {}", Setting("max_grad_norm"))
            }
            Self { fused_backward: true, shard: true, .. } => {
                format!("{fused} {updates} there is no whole gradient to divide; drop it or {}", Setting("shard"))
            }
            Self { fused_backward: true, lora_r: 1.., .. } => {
                format!("{fused} is for full fine-tuning: LoRA's gradient is small already")
            }
            _ => return Ok(()),
        }))
    }

    /// The adapters to train on `model`, if any.
    pub fn lora(&self, model: &ModelConfig) -> Result<Option<LoraConfig>> {
        if self.lora_r == 0 {
            return Ok(None);
        }
        let config = LoraConfig::for_model(model, self.lora_r, self.lora_alpha, self.lora_dropout, &self.lora_targets)?;
        config.saving(model, &self.modules_to_save).map(Some)
    }
}
