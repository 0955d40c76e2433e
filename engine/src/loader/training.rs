//! Fits a training run into memory: how many tokens a pass may have, or which settings would make the run fit.

use std::path::Path;

use crate::architecture::FileType;
use crate::data::{DataFiles, Dataset};
use crate::devices::{Devices, Room, split_change};
use crate::files::ModelFolder;
use crate::memory::Supply;
use crate::model::Portion;
use crate::text::Tokenizer;
use crate::train::{
    BaseType, DevicePlan, Job, MemoryPlan, Objective, Optim, Precision, Recipe, Resume, Settings, Trainer, defaults,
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
    start_training_over(&Devices::one(job.device), job, output, resume)
}

/// As [`start_training`], on `devices`, whose main one is the job's.
pub fn start_training_over<'a>(
    devices: &Devices,
    job: Job<'a>,
    output: &Path,
    resume: Option<&Resume>,
) -> Result<Trainer<'a>> {
    let planner = Planner::new(devices, &job)?;
    Trainer::new(job, output, resume, |preferred| planner.plan(preferred))
}

/// What a run has to fit into.
#[derive(Clone)]
pub struct Planner<'a> {
    /// Where it runs.
    pub room: Room,
    /// What it does.
    recipe: Recipe<'a>,
    /// The most tokens that one step can have.
    step_tokens: usize,
    /// The [`least`](Self::least) plan, if choosing the room has measured it.
    known_least: Option<MemoryPlan>,
}

impl<'a> Planner<'a> {
    /// For `job` on `devices`. It checks the settings, and loads no weights.
    pub fn new(devices: &Devices, job: &Job<'a>) -> Result<Self> {
        job.validate()?;
        Self::of_recipe(devices, job.memory, job.recipe(), job.rows.most_tokens(job.settings))
    }

    /// On as few of `devices` as the smallest passes need, with at most `cap` on each.
    pub fn of_recipe(devices: &Devices, cap: Option<usize>, recipe: Recipe<'a>, step_tokens: usize) -> Result<Self> {
        let (room, least) = devices.least_room(cap, |room| {
            let least = Self { room: room.clone(), recipe, step_tokens, known_least: None }.least()?;
            let is_enough = least.fits();
            Ok((least, is_enough))
        })?;
        Ok(Self { room, recipe, step_tokens, known_least: Some(least) })
    }

    /// The largest passes that fit, or `preferred` if those do. Otherwise the error has settings that would fit.
    pub fn plan(&self, preferred: Option<usize>) -> Result<MemoryPlan> {
        let least = self.least()?;
        if !least.fits() {
            return Err(Error::Memory(self.shortage(&least)?.into()));
        }
        let measure = |tokens| self.recipe.measure(least.room.clone(), tokens, self.step_tokens);
        if let Some(tokens) = preferred.filter(|&tokens| (least.pass_tokens..=self.step_tokens).contains(&tokens)) {
            let plan = measure(tokens)?;
            if plan.fits() {
                return Ok(plan);
            }
        }
        let budget = |(least, supply): (&DevicePlan, &Supply)| match self.room.cap {
            Some(_) => supply.device,
            None => supply.device.min(least.lasting_bytes + DEFAULT_ACTIVATIONS),
        };
        let budgets = Vec::from_iter(least.devices.iter().zip(&self.room.supplies).map(budget));
        let least_needs = least.needs();
        let has_spare = least_needs.iter().zip(&budgets).all(|(need, budget)| need < budget);
        let mut tokens = self.step_tokens.min(MAX_PASS_TOKENS);
        while tokens > least.pass_tokens && has_spare {
            let plan = measure(tokens)?;
            let needs = plan.needs();
            // Memory is close to linear in the tokens; aiming a little low makes sure that the search ends.
            let part = |at: usize| (budgets[at] - least_needs[at]) as f64 / (needs[at] - least_needs[at]) as f64;
            let overfull = (0..needs.len()).filter(|&at| needs[at] > budgets[at]);
            let Some(part) = overfull.map(part).reduce(f64::min) else { return Ok(plan) };
            tokens = least.pass_tokens + ((tokens - least.pass_tokens) as f64 * part * 0.97) as usize;
        }
        Ok(least)
    }

    /// With the smallest passes: one row or pair, or for a fused backward pass a whole step. The layers are divided so
    /// that those fit, if they can be.
    pub fn least(&self) -> Result<MemoryPlan> {
        if let Some(least) = &self.known_least {
            return Ok(least.clone());
        }
        let Self { recipe, step_tokens, .. } = *self;
        let pass_tokens = if recipe.settings.fused_backward { step_tokens } else { recipe.least_pass_tokens() };
        self.room.balance(recipe.config.layers(), |portions: &[Portion]| {
            let plan = recipe.measure(self.room.with_shares(portions), pass_tokens, step_tokens)?;
            let needs = plan.needs();
            Ok((plan, needs))
        })
    }

    /// Why the `least` plan does not fit, and what would.
    pub fn shortage(&self, least: &MemoryPlan) -> Result<Shortage> {
        let balanced = Self { room: self.room.by_memory(), known_least: None, ..*self }.least()?;
        let shares = split_change(balanced.devices.iter().map(|device| device.layers));
        let other_shares = shares.filter(|_| balanced.fits()).map(|shares| remedy(vec![shares], &balanced));
        let remedies = other_shares.into_iter().chain(self.remedies()?).collect();
        Ok(Shortage { remedies, ..self.room.shortage(&least.needs()) })
    }

    /// Other settings, and then each smaller type of the base that leaves the rows longer.
    fn remedies(&self) -> Result<Vec<Remedy>> {
        let mut remedies = Vec::from_iter(self.settings_that_fit(false)?);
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
            if let Some(mut remedy) = self.with(recipe).settings_that_fit(true)?
                && row_length(&remedy) > longest_so_far
            {
                remedy.changes.push(change);
                remedies.push(remedy);
            }
        }
        Ok(remedies)
    }

    fn with<'b>(&self, recipe: Recipe<'b>) -> Planner<'b> {
        Planner { room: self.room.clone(), recipe, step_tokens: self.step_tokens, known_least: None }
    }

    /// Tries savings one on top of the other, from the one that changes least to the one that changes most.
    fn settings_that_fit(&self, needs_lora: bool) -> Result<Option<Remedy>> {
        let mut trial = Trial {
            settings: self.recipe.settings.clone(),
            planner: self.with(self.recipe),
            asked: self,
            changes: Vec::new(),
        };
        if needs_lora {
            trial.use_lora();
        }
        let mut plan = trial.least()?;
        if plan.fits() {
            return Ok(Some(trial.remedy(&plan)));
        }
        for saving in SAVINGS {
            let mut next = trial.clone();
            // Not every saving is one: a narrow model's adapters can outweigh a layer's gradient.
            if saving(&mut next)
                && let fewer = next.least()?
                && fewer.total_bytes < plan.total_bytes
            {
                (trial, plan) = (next, fewer);
            }
            if plan.fits() {
                return Ok(Some(trial.remedy(&plan)));
            }
        }
        Ok(None)
    }
}

fn remedy(changes: Vec<Change>, plan: &MemoryPlan) -> Remedy {
    Remedy { changes, total_bytes: plan.needs().into_iter().max().unwrap_or(0) }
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
    asked: &'a Planner<'a>,
    changes: Vec<(&'static str, String)>,
}

impl Trial<'_> {
    fn least(&self) -> Result<MemoryPlan> {
        self.planner.with(Recipe { settings: &self.settings, ..self.planner.recipe }).least()
    }

    fn remedy(&self, plan: &MemoryPlan) -> Remedy {
        let changes = self.changes.iter().map(|(name, value)| Change::set(name, value));
        let asked = self.asked.recipe.settings;
        let dropped = [
            ("fused_backward", asked.fused_backward && !self.settings.fused_backward),
            ("modules_to_save", asked.modules_to_save != self.settings.modules_to_save),
        ];
        let dropped = dropped.into_iter().filter_map(|(name, is_off)| is_off.then_some(Change::Unset(Setting(name))));
        remedy(changes.chain(dropped).collect(), plan)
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
        if settings.lora_r > 0 || settings.shard || (settings.fused_backward && settings.rows_per_step() == 1) {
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
            let Settings { lora_r, lora_alpha, lora_targets, .. } = defaults::settings(self.planner.room.main(), 16);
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
                self.planner.step_tokens.min(length.saturating_mul(self.settings.sequences_per_rank()));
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
