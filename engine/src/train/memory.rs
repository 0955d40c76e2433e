//! How much memory a run takes, and how many tokens a pass may have. There is no formula: the real step runs on a dry
//! twin of the device, which only counts. The run then takes that much in one piece, so that passes of ever-changing
//! lengths cannot scatter it.

use std::fmt;

use lanefuse::Device;
use lanefuse::internal::set_aside;
use serde::Serialize;

use super::learner::{EVALUATED_ROWS, Learner, Recipe};
use super::settings::{Optim, Precision, Settings};
use crate::data::Example;
use crate::export::FileType;
use crate::memory::{Bytes, Supply, activation_bytes, conversion_bytes, counting_twin};
use crate::model::Source;
use crate::{Error, Result};

/// Without a cap, passes grow until their activations take this much. Larger ones are hardly faster.
const DEFAULT_ACTIVATIONS: usize = 1 << 30;
/// More tokens than this gain nothing in any amount of memory.
const MAX_PASS_TOKENS: usize = 1 << 16;

/// The memory of a run.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct MemoryPlan {
    /// The model's own weights.
    pub weights_bytes: usize,
    /// Those, adapters, gradients and the optimiser's state.
    pub lasting_bytes: usize,
    /// Those and the largest pass's activations.
    pub total_bytes: usize,
    /// The most tokens in one pass.
    pub pass_tokens: usize,
}

impl MemoryPlan {
    /// Takes the memory. This must come before the model is made.
    pub fn reserve(&self, device: &Device) -> Result<()> {
        Ok(set_aside(device, self.total_bytes)?)
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { lasting_bytes, total_bytes, pass_tokens, .. } = *self;
        let (total, lasting) = (Bytes(total_bytes), Bytes(lasting_bytes));
        write!(
            f,
            "{total} of memory: {lasting} for weights, gradients and optimiser, the rest for {pass_tokens} tokens a pass"
        )
    }
}

/// What a run has to fit into.
#[derive(Clone, Copy)]
pub struct Planner<'a> {
    /// Where it runs.
    pub device: &'a Device,
    /// What it does.
    pub recipe: Recipe<'a>,
    /// The most tokens that one step can have.
    pub step_tokens: usize,
    /// `--memory`.
    pub cap: Option<usize>,
}

impl Planner<'_> {
    /// The largest passes that fit, or `preferred` if those do. Otherwise the error names flags that would fit.
    pub fn plan(&self, preferred: Option<usize>) -> Result<MemoryPlan> {
        self.plan_within(self.available()?, preferred)
    }

    /// As [`plan`](Self::plan), if `available` bytes were to be had.
    pub fn plan_within(&self, available: usize, preferred: Option<usize>) -> Result<MemoryPlan> {
        let least = self.least()?;
        if least.total_bytes > available {
            return Err(self.refusal(least, available)?);
        }
        if let Some(tokens) = preferred.filter(|&tokens| (least.pass_tokens..=self.step_tokens).contains(&tokens)) {
            let plan = self.measure(tokens)?;
            if plan.total_bytes <= available {
                return Ok(plan);
            }
        }
        let budget =
            if self.cap.is_some() { available } else { available.min(least.lasting_bytes + DEFAULT_ACTIVATIONS) };
        let mut tokens = self.step_tokens.min(MAX_PASS_TOKENS);
        while tokens > least.pass_tokens && least.total_bytes < budget {
            let plan = self.measure(tokens)?;
            if plan.total_bytes <= budget {
                return Ok(plan);
            }
            // Memory is close to linear in the tokens; aiming a little low makes sure that the search ends.
            let part = (budget - least.total_bytes) as f64 / (plan.total_bytes - least.total_bytes) as f64;
            tokens = least.pass_tokens + ((tokens - least.pass_tokens) as f64 * part * 0.97) as usize;
        }
        Ok(least)
    }

    /// With the smallest passes: one row, or for a fused backward pass a whole step.
    pub fn least(&self) -> Result<MemoryPlan> {
        self.measure(if self.recipe.settings.fused_backward { self.step_tokens } else { self.recipe.longest_row })
    }

    /// What the device has free, or the cap if that is less.
    pub fn available(&self) -> Result<usize> {
        Ok(Supply::of(self.device, self.cap)?.device)
    }

    fn measure(&self, pass_tokens: usize) -> Result<MemoryPlan> {
        let device = counting_twin(self.device)?;
        let mut learner = Learner::new(&device, self.recipe, Source::Blank, None, pass_tokens)?;
        let lasting_bytes = device.memory_use().in_use;
        // At worst, every token is labelled.
        let row = |length| Example { tokens: vec![0; length], labelled: (0..length).map(|at| at > 0).collect() };
        let longest = self.recipe.longest_row;
        let rows: Vec<_> =
            (0..pass_tokens).step_by(longest).map(|first| row(longest.min(pass_tokens - first))).collect();
        learner.step(&Vec::from_iter(&rows), 0.0)?;
        let activations = activation_bytes(&device, lasting_bytes);
        let losses = size_of::<f32>() * self.step_tokens.max(EVALUATED_ROWS * longest);
        let (conversion, weights_bytes) = (conversion_bytes(self.recipe.config), learner.model().weight_bytes().device);
        Ok(MemoryPlan {
            weights_bytes,
            lasting_bytes,
            total_bytes: lasting_bytes + conversion.max(activations + losses),
            pass_tokens,
        })
    }

    /// What would make the run fit, and what it would then take: flags or, if none would, a quantised base with them.
    pub fn remedy(&self, available: usize) -> Result<Option<(String, usize)>> {
        if let Some(flags) = self.flags_that_fit(available, false)? {
            return Ok(Some(flags));
        }
        for (file_type, name) in [(FileType::Q8_0, "Q8_0"), (FileType::Q4KM, "Q4_K_M")] {
            let config = &self.recipe.config.in_file_type(file_type);
            let quantised = Planner { recipe: Recipe { config, ..self.recipe }, ..*self };
            if let Some((flags, bytes)) = quantised.flags_that_fit(available, true)? {
                let base = format!("a quantised base, the model's {name} GGUF file, as --model");
                return Ok(Some((if flags.is_empty() { base } else { format!("{flags} and {base}") }, bytes)));
            }
        }
        Ok(None)
    }

    /// Tries savings one on top of the other, from the one that changes least to the one that changes most.
    fn flags_that_fit(&self, available: usize, needs_lora: bool) -> Result<Option<(String, usize)>> {
        let mut trial =
            Trial { settings: self.recipe.settings.clone(), planner: *self, asked: *self, flags: Vec::new() };
        if needs_lora {
            trial.use_lora();
        }
        let mut bytes = trial.bytes()?;
        if bytes <= available {
            return Ok(Some((trial.advice(), bytes)));
        }
        for saving in SAVINGS {
            let mut next = trial.clone();
            // Not every saving is one: a narrow model's adapters can outweigh a layer's gradient.
            if saving(&mut next)
                && let fewer = next.bytes()?
                && fewer < bytes
            {
                (trial, bytes) = (next, fewer);
            }
            if bytes <= available {
                return Ok(Some((trial.advice(), bytes)));
            }
        }
        Ok(None)
    }

    fn refusal(&self, least: MemoryPlan, available: usize) -> Result<Error> {
        let remedy = match self.remedy(available)? {
            Some((flags, bytes)) => format!("With {flags} it would take {}", Bytes(bytes)),
            None => "No setting makes this model fit; use a smaller one, or a device with more memory".into(),
        };
        let limit = if self.cap == Some(available) {
            "--memory allows".into()
        } else {
            format!("{} has room for", self.device.name())
        };
        let (needed, available) = (Bytes(least.total_bytes), Bytes(available));
        Ok(Error::Setting(format!("too little memory: this run needs {needed}, and {limit} {available}. {remedy}")))
    }
}

#[derive(Clone)]
struct Trial<'a> {
    settings: Settings,
    planner: Planner<'a>,
    /// The run before any saving.
    asked: Planner<'a>,
    flags: Vec<(&'static str, String)>,
}

impl Trial<'_> {
    fn bytes(&self) -> Result<usize> {
        let recipe = Recipe { settings: &self.settings, ..self.planner.recipe };
        Ok(Planner { recipe, ..self.planner }.least()?.total_bytes)
    }

    fn advice(&self) -> String {
        let flags = self.flags.iter().map(|(flag, value)| format!("--{flag} {value}").trim_end().to_string());
        let unfused = self.asked.recipe.settings.fused_backward && !self.settings.fused_backward;
        Vec::from_iter(flags).join(" ") + if unfused { " in place of --fused-backward" } else { "" }
    }

    fn flag(&mut self, flag: &'static str, value: impl ToString) -> bool {
        self.flags.retain(|(earlier, _)| *earlier != flag);
        self.flags.push((flag, value.to_string()));
        true
    }

    fn full_with(&mut self, optim: Optim, name: &str) -> bool {
        let saves =
            self.settings.lora_r == 0 && self.settings.optim != Optim::Adafactor && self.settings.optim != optim;
        saves && {
            self.settings.optim = optim;
            self.flag("optim", name)
        }
    }

    fn fuse(&mut self) -> bool {
        let Self { settings, planner, .. } = self;
        if settings.lora_r > 0 || (settings.fused_backward && settings.rows_per_step() == 1) {
            return false;
        }
        (settings.fused_backward, settings.max_grad_norm, planner.step_tokens) =
            (true, 0.0, planner.recipe.longest_row);
        (settings.per_device_train_batch_size, settings.gradient_accumulation_steps) = (1, 1);
        let flags = [
            ("fused-backward", ""),
            ("per-device-train-batch-size", "1"),
            ("gradient-accumulation-steps", "1"),
            ("max-grad-norm", "0"),
        ];
        flags.into_iter().all(|(flag, value)| self.flag(flag, value))
    }

    /// LoRA makes the savings on gradients and the optimiser needless.
    fn use_lora(&mut self) -> bool {
        self.settings.lora_r == 0 && {
            self.flags.retain(|(flag, _)| ["gradient-checkpointing", "dtype"].contains(flag));
            let asked = self.asked.recipe.settings.clone();
            self.settings = Settings {
                dtype: self.settings.dtype,
                lora_r: 16,
                lora_alpha: 32.0,
                lora_targets: vec!["all-linear".into()],
                fused_backward: false,
                ..asked
            };
            self.planner.step_tokens = self.asked.step_tokens;
            self.flag("lora-r", 16)
        }
    }

    fn shorten(&mut self, length: usize) -> bool {
        self.planner.recipe.longest_row > length && {
            self.planner.recipe.longest_row = length;
            self.planner.step_tokens =
                self.planner.step_tokens.min(length.saturating_mul(self.settings.rows_per_step()));
            self.flag("max-length", length)
        }
    }
}

/// Each says whether it changed anything.
const SAVINGS: [fn(&mut Trial) -> bool; 10] = [
    |trial| {
        !std::mem::replace(&mut trial.planner.recipe.checkpointing, true) && trial.flag("gradient-checkpointing", "")
    },
    |trial| {
        std::mem::replace(&mut trial.settings.dtype, Precision::Bf16) == Precision::F32 && trial.flag("dtype", "bf16")
    },
    |trial| trial.full_with(Optim::AdamW8Bit, "adamw_8bit"),
    |trial| trial.full_with(Optim::Adafactor, "adafactor"),
    |trial| trial.fuse(),
    |trial| trial.use_lora(),
    |trial| trial.shorten(8192),
    |trial| trial.shorten(2048),
    |trial| trial.shorten(512),
    |trial| trial.shorten(128),
];
