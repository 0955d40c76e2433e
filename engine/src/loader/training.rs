//! Fits a training run into memory: how many tokens a pass may have, or which settings would make the run fit.

use std::path::Path;

use lanefuse::Device;

use crate::architecture::FileType;
use crate::data::{DataFiles, Dataset};
use crate::files::ModelFolder;
use crate::memory::Supply;
use crate::text::Tokenizer;
use crate::train::{
    BaseType, Job, MemoryPlan, Objective, Optim, Precision, Recipe, Resume, Settings, Trainer, defaults,
};
use crate::{Change, Error, Remedy, Result, Setting, Shortage};

/// Without a cap, passes grow until their activations take this much. Larger ones are hardly faster.
const DEFAULT_ACTIVATIONS: usize = 1 << 30;
/// More tokens than this gain nothing in any amount of memory.
const MAX_PASS_TOKENS: usize = 1 << 16;

/// Reads the rows that `model` is to learn, and logs what became of them.
pub fn load_training_data(
    files: &DataFiles,
    model: &ModelFolder,
    tokenizer: &Tokenizer,
    max_length: usize,
    objective: Objective,
) -> Result<Dataset> {
    let dataset = match objective {
        Objective::Sft => Dataset::load(files, tokenizer, max_length)?,
        Objective::Dpo => Dataset::load_pairs(files, tokenizer, max_length)?,
    };
    tracing::info!("data: {}", dataset.report);
    let positions = model.config().max_positions;
    if dataset.report.longest_row.min(max_length) > positions {
        let setting = Setting("max_length");
        tracing::warn!("the model was made for {positions} tokens, and some rows are longer; see {setting}");
    }
    Ok(dataset)
}

/// Fits `job` into memory and loads its model, from a checkpoint if it is to `resume`.
pub fn start_training<'a>(job: Job<'a>, output: &Path, resume: Option<&Resume>) -> Result<Trainer<'a>> {
    let planner = Planner::new(&job)?;
    Trainer::new(job, output, resume, |preferred| planner.plan(preferred))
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
    /// The user's cap on the device's memory.
    pub cap: Option<usize>,
}

impl<'a> Planner<'a> {
    /// For `job`, whose settings it checks. No weights are loaded.
    pub fn new(job: &Job<'a>) -> Result<Self> {
        job.validate()?;
        let step_tokens = job.rows.most_tokens(job.settings);
        Ok(Self { device: job.device, recipe: job.recipe(), step_tokens, cap: job.memory })
    }

    /// The largest passes that fit, or `preferred` if those do. Otherwise the error has settings that would fit.
    pub fn plan(&self, preferred: Option<usize>) -> Result<MemoryPlan> {
        self.plan_within(self.available()?, preferred)
    }

    /// As [`plan`](Self::plan), if `available` bytes were to be had.
    pub fn plan_within(&self, available: usize, preferred: Option<usize>) -> Result<MemoryPlan> {
        let least = self.least()?;
        if least.total_bytes > available {
            return Err(Error::Memory(self.shortage(least, available)?.into()));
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

    /// With the smallest passes: one row or pair, or for a fused backward pass a whole step.
    pub fn least(&self) -> Result<MemoryPlan> {
        let Self { recipe, step_tokens, .. } = *self;
        self.measure(if recipe.settings.fused_backward { step_tokens } else { recipe.least_pass_tokens() })
    }

    /// What the device has free, or the cap if that is less.
    pub fn available(&self) -> Result<usize> {
        Ok(Supply::of(self.device, self.cap)?.device)
    }

    fn measure(&self, pass_tokens: usize) -> Result<MemoryPlan> {
        self.recipe.measure(self.device, pass_tokens, self.step_tokens)
    }

    /// Why the `least` plan does not fit in `available` bytes, and what would.
    pub fn shortage(&self, least: MemoryPlan, available: usize) -> Result<Shortage> {
        let place = (self.cap != Some(available)).then(|| self.device.name().into());
        Ok(Shortage { needed: least.total_bytes, available, place, remedies: self.remedies(available)? })
    }

    /// Other settings, and then each smaller type of the base that leaves the rows longer.
    fn remedies(&self, available: usize) -> Result<Vec<Remedy>> {
        let mut remedies = Vec::from_iter(self.settings_that_fit(available, false)?);
        for (base_type, file_type, name) in
            [(BaseType::Q8_0, FileType::Q8_0, "Q8_0"), (BaseType::Q4KM, FileType::Q4KM, "Q4_K_M")]
        {
            let longest_so_far = remedies.last().map_or(0, row_length);
            if longest_so_far == usize::MAX {
                break;
            }
            // A file that is quantised already has to be replaced with a smaller one.
            let settings = &Settings { quantize_base: Some(base_type), ..self.recipe.settings.clone() };
            let config = &self.recipe.config.in_file_type(file_type);
            let (recipe, change) = match self.recipe.config.is_quantised() {
                false => (Recipe { settings, ..self.recipe }, Change::set("quantize_base", base_type)),
                true => (Recipe { config, ..self.recipe }, Change::QuantisedBase(name)),
            };
            if let Some(mut remedy) = (Planner { recipe, ..*self }).settings_that_fit(available, true)?
                && row_length(&remedy) > longest_so_far
            {
                remedy.changes.push(change);
                remedies.push(remedy);
            }
        }
        Ok(remedies)
    }

    /// Tries savings one on top of the other, from the one that changes least to the one that changes most.
    fn settings_that_fit(&self, available: usize, needs_lora: bool) -> Result<Option<Remedy>> {
        let mut trial =
            Trial { settings: self.recipe.settings.clone(), planner: *self, asked: *self, changes: Vec::new() };
        if needs_lora {
            trial.use_lora();
        }
        let mut bytes = trial.bytes()?;
        if bytes <= available {
            return Ok(Some(trial.remedy(bytes)));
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
                return Ok(Some(trial.remedy(bytes)));
            }
        }
        Ok(None)
    }
}

/// The length that `remedy` cuts rows to, or `usize::MAX` if it leaves them whole.
fn row_length(remedy: &Remedy) -> usize {
    let length = |change: &Change| match change {
        Change::Set(Setting("max_length"), length) => length.parse().ok(),
        _ => None,
    };
    remedy.changes.iter().find_map(length).unwrap_or(usize::MAX)
}

/// The run with some savings.
#[derive(Clone)]
struct Trial<'a> {
    settings: Settings,
    planner: Planner<'a>,
    /// The run before any saving.
    asked: Planner<'a>,
    changes: Vec<(&'static str, String)>,
}

impl Trial<'_> {
    fn bytes(&self) -> Result<usize> {
        let recipe = Recipe { settings: &self.settings, ..self.planner.recipe };
        Ok(Planner { recipe, ..self.planner }.least()?.total_bytes)
    }

    fn remedy(&self, total_bytes: usize) -> Remedy {
        let changes = self.changes.iter().map(|(name, value)| Change::set(name, value));
        let asked = self.asked.recipe.settings;
        let dropped = [
            ("fused_backward", asked.fused_backward && !self.settings.fused_backward),
            ("modules_to_save", asked.modules_to_save != self.settings.modules_to_save),
        ];
        let dropped = dropped.into_iter().filter_map(|(name, is_off)| is_off.then_some(Change::Unset(Setting(name))));
        Remedy { changes: changes.chain(dropped).collect(), total_bytes }
    }

    /// Records a change. It always returns true, so that a saving can end with it.
    fn note(&mut self, name: &'static str, value: impl ToString) -> bool {
        self.changes.retain(|(earlier, _)| *earlier != name);
        self.changes.push((name, value.to_string()));
        true
    }

    fn full_with(&mut self, optim: Optim, name: &str) -> bool {
        let saves =
            self.settings.lora_r == 0 && self.settings.optim != Optim::Adafactor && self.settings.optim != optim;
        saves && {
            self.settings.optim = optim;
            self.note("optim", name)
        }
    }

    fn fuse(&mut self) -> bool {
        let Self { settings, planner, .. } = self;
        if settings.lora_r > 0 || (settings.fused_backward && settings.rows_per_step() == 1) {
            return false;
        }
        (settings.fused_backward, settings.max_grad_norm, planner.step_tokens) =
            (true, 0.0, planner.recipe.least_pass_tokens());
        (settings.per_device_train_batch_size, settings.gradient_accumulation_steps) = (1, 1);
        let changes = [
            ("fused_backward", ""),
            ("per_device_train_batch_size", "1"),
            ("gradient_accumulation_steps", "1"),
            ("max_grad_norm", "0"),
        ];
        changes.into_iter().all(|(name, value)| self.note(name, value))
    }

    /// LoRA makes the savings on gradients and the optimiser needless.
    fn use_lora(&mut self) -> bool {
        self.settings.lora_r == 0 && {
            self.changes.retain(|(name, _)| ["gradient_checkpointing", "dtype"].contains(name));
            let asked = self.asked.recipe.settings.clone();
            let Settings { lora_r, lora_alpha, lora_targets, .. } = defaults::settings(self.planner.device, 16);
            self.settings = Settings {
                dtype: self.settings.dtype,
                lora_r,
                lora_alpha,
                lora_targets,
                fused_backward: false,
                ..asked
            };
            self.planner.step_tokens = self.asked.step_tokens;
            self.note("lora_r", lora_r)
        }
    }

    fn shorten(&mut self, length: usize) -> bool {
        self.planner.recipe.longest_row > length && {
            self.planner.recipe.longest_row = length;
            self.planner.step_tokens =
                self.planner.step_tokens.min(length.saturating_mul(self.settings.sequences_per_step()));
            self.note("max_length", length)
        }
    }
}

/// Each says whether it changed anything.
const SAVINGS: [fn(&mut Trial) -> bool; 11] = [
    |trial| {
        !std::mem::replace(&mut trial.planner.recipe.checkpointing, true) && trial.note("gradient_checkpointing", "")
    },
    |trial| {
        std::mem::replace(&mut trial.settings.dtype, Precision::Bf16) == Precision::F32 && trial.note("dtype", "bf16")
    },
    |trial| trial.full_with(Optim::AdamW8Bit, "adamw_8bit"),
    |trial| trial.full_with(Optim::Adafactor, "adafactor"),
    |trial| trial.fuse(),
    |trial| trial.use_lora(),
    |trial| !std::mem::take(&mut trial.settings.modules_to_save).is_empty(),
    |trial| trial.shorten(8192),
    |trial| trial.shorten(2048),
    |trial| trial.shorten(512),
    |trial| trial.shorten(128),
];
