//! A run as it is asked for.

use std::collections::HashSet;
use std::path::Path;

use lanefuse::Device;

use super::learner::{Learner, Recipe};
use super::memory::MemoryPlan;
use super::ranks::Ranks;
use super::rows::Rows;
use super::settings::Settings;
use super::unlearnable;
use crate::architecture::WeightRole;
use crate::files::{Adapter, ModelFolder};
use crate::formats::Weights;
use crate::model::Source;
use crate::text::ChatTemplate;
use crate::{Error, Result, Setting};

/// How long to train.
#[derive(Clone, Copy, Debug)]
pub enum Length {
    /// Passes over the data; the steps are rounded up.
    Epochs(f64),
    /// Steps.
    Steps(usize),
}

impl Length {
    /// Refuses a run without steps, and one without an end.
    pub fn validate(self) -> Result<Self> {
        Err(Error::Setting(match self {
            Self::Steps(0) => format!("{} is 0, but must be at least 1", Setting("max_steps")),
            Self::Epochs(epochs) if !(epochs > 0.0 && epochs <= 1e6) => {
                format!("{} is {epochs}, but must be above 0 and at most a million", Setting("num_train_epochs"))
            }
            _ => return Ok(self),
        }))
    }
}

/// When to write a checkpoint. With any but `Never`, the last step gets one too.
#[derive(Clone, Copy, Debug)]
pub enum Saving {
    /// Only when interrupted.
    Never,
    /// After each epoch.
    EachEpoch,
    /// After every so many steps.
    Steps(usize),
}

/// A run as it is asked for. What lies outside `settings` and the rows may change when it is resumed.
pub struct Job<'a> {
    /// Where it runs, or the last of the devices that it is split over.
    pub device: &'a Device,
    /// The processes that share it. There must be as many as `settings` says.
    pub ranks: Ranks,
    /// What it starts from.
    pub model: &'a ModelFolder,
    /// An adapter of that model to go on from. `settings` then has its rank, alpha and dropout.
    pub adapter: Option<&'a Adapter>,
    /// What it learns.
    pub rows: &'a Rows,
    /// Whether the first release would have made other rows of the same files.
    pub rows_have_changed: bool,
    /// The template that the rows were written with, which is saved with the result.
    pub template: Option<&'a ChatTemplate>,
    /// What decides the numbers.
    pub settings: &'a Settings,
    /// How long it goes on.
    pub length: Length,
    /// Whether to keep only each layer's input, and compute the rest again.
    pub checkpointing: bool,
    /// A cap on each device's memory.
    pub memory: Option<usize>,
    /// The steps between entries of the log; zero for the last step alone.
    pub logging_steps: usize,
    /// The steps between evaluations; zero for one after each epoch.
    pub eval_steps: usize,
    /// Whether the log also goes to TensorBoard's event files.
    pub tensorboard: bool,
    /// When checkpoints are written.
    pub saving: Saving,
    /// How many are kept; zero for all.
    pub save_total_limit: usize,
    /// Whether the result is the step with the lowest evaluation loss, and not the last.
    pub load_best_model_at_end: bool,
    /// Whether to leave out the model that the adapters are merged into.
    pub no_merge: bool,
}

impl<'a> Job<'a> {
    /// Refuses settings that cannot train its model, or that need rows which it lacks.
    pub fn validate(&self) -> Result<()> {
        self.settings.validate_for(self.model)?;
        let asked = [("eval_steps", self.eval_steps > 0), ("load_best_model_at_end", self.load_best_model_at_end)];
        if let Some((name, _)) = asked.into_iter().find(|&(_, is_set)| is_set && self.rows.evaluation.is_empty()) {
            let [name, data, split] = [name, "eval_data", "eval_split"].map(Setting);
            return Err(Error::Setting(format!("{name} needs rows to evaluate on; add {data} or {split}")));
        }
        Ok(())
    }

    pub(super) fn warn_of_shared_rows(&self) {
        let Rows { training, evaluation } = self.rows;
        let mut unseen: HashSet<_> = evaluation.iter().map(|row| &row.tokens).collect();
        let all = unseen.len();
        let shared = training.iter().filter(|row| unseen.remove(&row.tokens)).count();
        if shared > 0 {
            tracing::warn!(
                "{shared} of the {all} different evaluation rows are trained on too, so the evaluation loss will be lower \
                 than on new data"
            );
        }
    }

    /// The steps of one epoch. The last may have fewer rows.
    pub fn steps_per_epoch(&self) -> usize {
        self.rows.training.len().div_ceil(self.settings.sequences_per_step())
    }

    /// The steps of the whole run.
    pub fn total_steps(&self) -> usize {
        match self.length {
            Length::Steps(steps) => steps,
            Length::Epochs(epochs) => (epochs * self.steps_per_epoch() as f64).ceil() as usize,
        }
    }

    /// Whether the result has a merged model. Weights that the base's files have rounded are not worth merging into.
    pub fn merges(&self) -> bool {
        let is_folder_of_floats = !self.model.is_gguf() && self.model.config().quantised.is_empty();
        self.settings.lora_r > 0 && !self.no_merge && is_folder_of_floats
    }

    pub(super) fn warn_of_unlearnable_tokens(&self, weights: &Weights) -> Result<()> {
        let (config, fresh) = (self.model.config(), self.settings.lora(self.model.config())?);
        let lora = self.adapter.map(Adapter::config).or(fresh.as_ref());
        if lora.is_none_or(|lora| lora.saves(config, WeightRole::Head)) || !self.model.has_tokenizer()? {
            return Ok(());
        }
        let tokens = unlearnable::tokens(config, weights, &self.model.tokenizer()?, &self.rows.training)?;
        if !tokens.is_empty() {
            tracing::warn!(
                "LoRA cannot teach this model to write {}, so its replies may never end: the output head has the same \
                 row for other tokens, as a base model's has for those that it never saw. Start from the model's \
                 instruct version, train the head too with {} lm_head, or train all weights by leaving out {}",
                tokens[..tokens.len().min(8)].join(", "),
                Setting("modules_to_save"),
                Setting("lora_r")
            );
        }
        Ok(())
    }

    /// What it trains, and how.
    pub fn recipe(&self) -> Recipe<'a> {
        let Self { model, adapter, settings, checkpointing, rows, .. } = *self;
        Recipe { config: model.config(), adapter, settings, checkpointing, longest_row: rows.longest() }
    }

    /// Loads the model as `checkpoint` has it, or else as the run starts, with a new optimiser.
    pub(super) fn load(&self, base: &Weights, checkpoint: Option<&Path>, plan: &MemoryPlan) -> Result<Learner> {
        let (adapter, weights) = match checkpoint {
            Some(folder) if self.settings.lora_r > 0 => (Some(Adapter::open(folder, self.model.config())?), None),
            Some(folder) => (None, Some(ModelFolder::open(folder)?.weights()?)),
            None => (None, None),
        };
        let source = Source::Saved(weights.as_ref().unwrap_or(base));
        Learner::new(&self.ranks, &plan.room.portions, self.recipe(), source, adapter.as_ref(), plan.pass_tokens)
    }
}
