//! What a run does unless it is told otherwise. The `lanefuse train` command and [`FineTune`](crate::FineTune) both start
//! from these. Each constant is the setting of the same name.

#![allow(missing_docs, reason = "the command's help describes each")]

use lanefuse::Device;

use super::{Objective, Optim, Precision, Schedule, Settings};

pub const MAX_LENGTH: usize = 1024;
pub const SEED: u64 = 42;
pub const LEARNING_RATE: f64 = 5e-5;
/// TRL's defaults for DPO, which needs a far lower rate.
pub const DPO_LEARNING_RATE: f64 = 1e-6;
pub const BETA: f64 = 0.1;
pub const LR_SCHEDULER_TYPE: Schedule = Schedule::Linear;
pub const WARMUP_STEPS: usize = 0;
pub const WEIGHT_DECAY: f64 = 0.0;
pub const OPTIM: Optim = Optim::AdamW;
pub const PER_DEVICE_TRAIN_BATCH_SIZE: usize = 8;
pub const GRADIENT_ACCUMULATION_STEPS: usize = 1;
pub const GRADIENT_CHECKPOINTING: bool = true;
pub const NUM_TRAIN_EPOCHS: f64 = 3.0;
pub const LOGGING_STEPS: usize = 10;
pub const SAVE_STEPS: usize = 500;
pub const DDP_TIMEOUT: usize = 1800;

/// For a run on `device` with adapters of the rank `lora_r`, or without any if that is zero.
pub fn settings(device: &Device, lora_r: usize) -> Settings {
    Settings {
        objective: Objective::Sft,
        beta: 0.0,
        dtype: Precision::default_on(device),
        learning_rate: LEARNING_RATE,
        lr_scheduler_type: LR_SCHEDULER_TYPE,
        warmup_steps: WARMUP_STEPS,
        warmup_ratio: 0.0,
        weight_decay: WEIGHT_DECAY,
        max_grad_norm: 1.0,
        optim: OPTIM,
        per_device_train_batch_size: PER_DEVICE_TRAIN_BATCH_SIZE,
        gradient_accumulation_steps: GRADIENT_ACCUMULATION_STEPS,
        world_size: 1,
        shard: false,
        fused_backward: false,
        no_shuffle: false,
        seed: SEED,
        lora_r,
        lora_alpha: 2.0 * lora_r as f64,
        lora_dropout: 0.0,
        lora_targets: Vec::from_iter((lora_r > 0).then(|| "all-linear".into())),
        modules_to_save: Vec::new(),
        quantize_base: None,
    }
}
