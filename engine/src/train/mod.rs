//! Fine-tuning: the loop over steps, with its log, evaluations and checkpoints.

pub mod defaults;
mod digest;
mod learner;
mod memory;
mod output;
mod rows;
mod settings;
mod state;
mod unlearnable;

use std::path::{Path, PathBuf};

use lanefuse::{DType, Device};
pub use learner::{Learner, Measured, Recipe};
pub use memory::MemoryPlan;
pub use output::Resume;
pub use rows::Rows;
pub use settings::{MAX_LENGTHS, Optim, Precision, Schedule, Settings};
pub use state::LogEntry;

use self::output::{OutputFolder, index_of, read_optimizer, write_optimizer};
use self::state::State;
use crate::files::{Adapter, ModelFolder, SideFiles};
use crate::formats::{Weights, atomic};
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
    /// Where it runs.
    pub device: &'a Device,
    /// What it starts from.
    pub model: &'a ModelFolder,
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
    /// A cap on the device's memory.
    pub memory: Option<usize>,
    /// The steps between entries of the log; zero for the last step alone.
    pub logging_steps: usize,
    /// When checkpoints are written.
    pub saving: Saving,
    /// How many are kept; zero for all.
    pub save_total_limit: usize,
}

impl<'a> Job<'a> {
    /// The steps of one epoch. The last may have fewer rows.
    pub fn steps_per_epoch(&self) -> usize {
        self.rows.training.len().div_ceil(self.settings.rows_per_step())
    }

    /// The steps of the whole run.
    pub fn total_steps(&self) -> usize {
        match self.length {
            Length::Steps(steps) => steps,
            Length::Epochs(epochs) => (epochs * self.steps_per_epoch() as f64).ceil() as usize,
        }
    }

    fn warn_of_unlearnable_tokens(&self, weights: &Weights) -> Result<()> {
        if self.settings.lora_r == 0 || !self.model.has_tokenizer()? {
            return Ok(());
        }
        let tokens = unlearnable::tokens(self.model.config(), weights, &self.model.tokenizer()?, &self.rows.training)?;
        if !tokens.is_empty() {
            tracing::warn!(
                "LoRA cannot teach this model to write {}, so its replies may never end: the output head has the same \
                 row for other tokens, as a base model's has for those that it never saw. Start from the model's \
                 instruct version, or train all of its weights by leaving out {}",
                tokens[..tokens.len().min(8)].join(", "),
                Setting("lora_r")
            );
        }
        Ok(())
    }

    /// What it trains, and how.
    pub fn recipe(&self) -> Recipe<'a> {
        let Self { model, settings, checkpointing, rows, .. } = *self;
        Recipe { config: model.config(), settings, checkpointing, longest_row: rows.longest() }
    }
}

/// What happened in a step.
#[derive(Debug)]
pub struct Progress {
    /// The step's own loss.
    pub loss: f64,
    /// The tokens that it learnt from.
    pub tokens: usize,
    /// What it added to the log.
    pub logged: Vec<LogEntry>,
}

/// A run under way.
pub struct Trainer<'a> {
    job: Job<'a>,
    learner: Learner,
    plan: MemoryPlan,
    output: OutputFolder,
    state: State,
    /// What goes beside saved weights, and beside saved adapters.
    model_files: SideFiles,
    adapter_files: SideFiles,
    /// The step of the latest checkpoint, or the start.
    saved_step: usize,
    /// An epoch, and the order of its rows.
    order: Option<(usize, Vec<usize>)>,
}

impl<'a> Trainer<'a> {
    /// Loads the model, once all that can be checked without it has passed. `fit` plans the memory, with passes of the
    /// given number of tokens if it can.
    pub(crate) fn new(
        job: Job<'a>,
        output: &Path,
        resume: Option<&Resume>,
        fit: impl Fn(Option<usize>) -> Result<MemoryPlan>,
    ) -> Result<Self> {
        let (mut output, start) = OutputFolder::inspect(output, resume)?;
        // A run that cannot fit is refused before its weights are downloaded.
        let mut plan = fit(None)?;
        let (dtype, has_adapters) = (DType::from(job.settings.dtype), job.settings.lora_r > 0);
        let model_files =
            if job.model.is_gguf() { SideFiles::default() } else { job.model.side_files(dtype, job.template)? };
        let adapter_files = if has_adapters { job.model.tokenizer_files(job.template)? } else { SideFiles::default() };
        let base = job.model.weights()?;
        job.warn_of_unlearnable_tokens(&base)?;
        job.model.config().log_long_rope("the longest row", job.rows.longest());
        let model_digest = digest::of_model(job.model.config(), &base)?;
        let lora_targets = job.model.config().resolve_lora_targets(&job.settings.lora_targets);
        let settings = Settings { lora_targets, ..job.settings.clone() };
        let mut state = State::new(settings, digest::of_rows(&job.rows.training), model_digest);
        if let Some(folder) = &start {
            let mut saved = State::read(folder)?;
            saved.adopt(folder, &state.own, job.rows_have_changed)?;
            saved.check_files(folder)?;
            if saved.global_step > job.total_steps() {
                let (step, total) = (saved.global_step, job.total_steps());
                return Err(Error::file(folder, format!("is from step {step}, past the {total} that are asked for")));
            }
            if output.checkpoints()?.last().is_some_and(|(step, _)| *step > saved.global_step) {
                tracing::warn!("later checkpoints in {} are replaced as this run reaches them", output.path.display());
            }
            if saved.max_steps != job.total_steps() {
                let (before, now) = (saved.max_steps, job.total_steps());
                tracing::warn!("the run had {before} steps and now has {now}, which the schedule follows from here on");
            }
            plan = fit(Some(saved.own.pass_tokens))?;
            if plan.pass_tokens != saved.own.pass_tokens {
                tracing::warn!("passes differ in size from the checkpoint's, so the run will round differently");
            }
            state = saved;
        }
        (state.own.pass_tokens, state.max_steps) = (plan.pass_tokens, job.total_steps());
        state.own.gguf_file = job.model.is_gguf().then(|| job.model.name().into());

        let (adapter, weights) = match &start {
            Some(folder) if has_adapters => (Some(Adapter::open(folder, job.model.config())?), base),
            Some(folder) => (None, ModelFolder::open(folder)?.weights()?),
            None => (None, base),
        };
        output.claim()?;
        if let Some(bytes) = job.memory {
            job.device.set_memory_limit(bytes);
        }
        plan.reserve(job.device)?;
        let mut learner =
            Learner::new(job.device, job.recipe(), Source::Saved(&weights), adapter.as_ref(), plan.pass_tokens)?;
        match &start {
            Some(folder) => read_optimizer(folder, &state.own.optimizer, &learner.state())?,
            None => state.own.optimizer = index_of(&learner.state()),
        }
        learner.set_steps(state.global_step);
        let saved_step = state.global_step;
        Ok(Self { job, learner, plan, output, state, model_files, adapter_files, saved_step, order: None })
    }

    /// The memory that it was planned to take.
    pub fn plan(&self) -> MemoryPlan {
        self.plan
    }

    /// The steps that are done, and the steps in all.
    pub fn steps(&self) -> (usize, usize) {
        (self.state.global_step, self.state.max_steps)
    }

    /// All that was logged, before a resumption too.
    pub fn log(&self) -> &[LogEntry] {
        &self.state.log_history
    }

    /// Takes a step, with whatever falls due after it; `None` once all are done.
    pub fn step(&mut self) -> Result<Option<Progress>> {
        let ((done, total), per_epoch) = (self.steps(), self.job.steps_per_epoch());
        if done == total {
            return Ok(None);
        }
        let Job { rows, settings, .. } = self.job;
        let epoch = done / per_epoch;
        let order =
            self.order.take().filter(|(of, _)| *of == epoch).unwrap_or_else(|| (epoch, rows.order(settings, epoch)));
        let window =
            self.order.insert(order).1.chunks(settings.rows_per_step()).nth(done % per_epoch).unwrap_or_default();
        let window: Vec<_> = window.iter().map(|&index| &rows.training[index]).collect();
        let (step, rate) = (done + 1, settings.rate(done, total));
        let Measured { loss, gradient_norm } = self.learner.step(&window, rate)?;
        self.refuse_non_finite(step, [("loss", loss), ("gradient's norm", gradient_norm)])?;

        let (ends_epoch, is_last) = (step % per_epoch == 0, step == total);
        let entry = LogEntry { step, epoch: step as f64 / per_epoch as f64, ..LogEntry::default() };
        (self.state.global_step, self.state.epoch) = (step, entry.epoch);
        self.state.own.unlogged_losses.push(loss);
        let mut logged = Vec::new();
        // A run that is shorter than its logging interval still logs once.
        if step.is_multiple_of(self.job.logging_steps) || (is_last && self.state.own.unlogged_losses.len() == step) {
            let losses = std::mem::take(&mut self.state.own.unlogged_losses);
            let loss = Some(losses.iter().sum::<f64>() / losses.len() as f64);
            logged.push(LogEntry { loss, grad_norm: Some(gradient_norm), learning_rate: Some(rate), ..entry });
        }
        if (ends_epoch || is_last) && !rows.evaluation.is_empty() {
            let loss = self.learner.evaluate(&rows.evaluation)?;
            self.refuse_non_finite(step, [("evaluation loss", loss)])?;
            logged.push(LogEntry { eval_loss: Some(loss), ..entry });
        }
        self.state.log_history.extend_from_slice(&logged);
        let due = match self.job.saving {
            Saving::Never => false,
            Saving::EachEpoch => ends_epoch || is_last,
            Saving::Steps(interval) => step.is_multiple_of(interval) || is_last,
        };
        if due {
            self.save_checkpoint()?;
        }
        Ok(Some(Progress { loss, tokens: window.iter().map(|row| row.tokens.len()).sum(), logged }))
    }

    /// Writes a checkpoint unless this step has one, and returns its folder. Old ones go only once it is on the disk.
    pub fn save_checkpoint(&mut self) -> Result<PathBuf> {
        let step = self.state.global_step;
        let path = self.output.checkpoint(step);
        if self.saved_step != step || !path.exists() {
            self.refuse_overflown_weights()?;
            let written = atomic::write_folder(&path, |folder| {
                write_optimizer(folder, &self.learner.state())?;
                self.save_trained(folder)?;
                self.state.own.checksums = digest::of_tensor_files(folder)?;
                self.state.write(folder)
            });
            written.map_err(|error| self.failed_to_save(&path, error))?;
            self.saved_step = step;
        }
        self.remove_old_checkpoints()?;
        Ok(path)
    }

    /// Writes the result into the output folder: the model, or the adapter with the merged model in `merged/`.
    /// A GGUF file's rounded weights are not worth merging into, so it gets the adapter alone.
    pub fn finish(&mut self) -> Result<()> {
        self.refuse_overflown_weights()?;
        self.state.own.checksums.clear();
        let path = &self.output.path;
        let write = || {
            self.output.begin_result()?;
            self.save_trained(path)?;
            if self.learner.model().has_adapters() && !self.job.model.is_gguf() {
                atomic::write_folder(&path.join("merged"), |folder| self.save_model(folder))?;
            }
            // Last, so that it marks a result that is whole.
            self.state.write(path)?;
            self.output.end_result()
        };
        write().map_err(|error| self.failed_to_save(path, error))?;
        // The run may have been killed between its last checkpoint and this.
        self.remove_old_checkpoints()
    }

    fn remove_old_checkpoints(&self) -> Result<()> {
        match self.job.save_total_limit {
            0 => Ok(()),
            limit => self.output.keep_only(limit, self.state.global_step),
        }
    }

    /// The file that failed was in a hidden folder, which is gone by now.
    fn failed_to_save(&self, path: &Path, error: Error) -> Error {
        let Error::Io { action: "write", cause, .. } = error else { return error };
        let remedy = match self.output.checkpoints().unwrap_or_default().pop() {
            Some((_, latest)) => {
                format!(
                    "{} is intact: make room, and go on with {}",
                    latest.display(),
                    Setting("resume_from_checkpoint")
                )
            }
            None => format!("Make room, or choose another {}", Setting("output_dir")),
        };
        Error::file(path, format!("cannot be written: {cause}. {remedy}"))
    }

    fn save_trained(&self, folder: &Path) -> Result<()> {
        if !self.learner.model().has_adapters() {
            return self.save_model(folder);
        }
        self.adapter_files.write(folder)?;
        self.learner.model().save_adapters(folder, self.job.model.peft_name())
    }

    fn save_model(&self, folder: &Path) -> Result<()> {
        self.learner.model().save_weights(folder)?;
        self.model_files.write(folder)
    }

    fn refuse_overflown_weights(&self) -> Result<()> {
        self.refuse_non_finite(self.state.global_step, [("weights' norm", self.learner.weight_norm()?)])
    }

    fn refuse_non_finite<const COUNT: usize>(&self, step: usize, figures: [(&str, f64); COUNT]) -> Result<()> {
        let Some((what, value)) = figures.into_iter().find(|(_, value)| !value.is_finite()) else { return Ok(()) };
        let remedy = match self.output.checkpoints()?.pop() {
            _ if self.state.global_step == 0 => "Nothing has been trained yet, so check the model's weights".into(),
            Some((_, path)) => {
                format!("Start again with a lower {}; {} is as it was", Setting("learning_rate"), path.display())
            }
            None => format!("Start again with a lower {}", Setting("learning_rate")),
        };
        Err(Error::Diverged(format!("the {what} is not finite ({value}) at step {step}. {remedy}")))
    }
}
