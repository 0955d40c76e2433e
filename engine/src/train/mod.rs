//! Fine-tuning: the loop over steps, with its log, evaluations and checkpoints.

mod base_type;
mod best;
mod date;
pub mod defaults;
mod digest;
mod dpo;
mod job;
mod learner;
mod log;
mod memory;
mod optimizer_file;
mod output;
mod passes;
mod ranks;
mod reference;
mod rows;
mod saving;
mod settings;
mod shards;
mod split;
mod start;
mod state;
mod tensorboard;
mod unlearnable;

pub use base_type::BaseType;
pub use date::date_of_run;
pub use dpo::Rewards;
pub use job::{Job, Length, Saving};
pub use learner::{Learner, Measured, Recipe};
pub use log::LogEntry;
pub use memory::{DevicePlan, MemoryPlan};
pub use output::Resume;
pub(crate) use passes::Packing;
pub use ranks::{Connection, Ranks};
pub use rows::Rows;
pub use saving::Outcome;
pub use settings::{MAX_LENGTHS, Objective, Optim, Precision, Schedule, Settings};

use lanefuse::internal::collectives::Traffic;

use self::output::OutputFolder;
use self::reference::Reference;
use self::state::State;
use self::tensorboard::EventFile;
use crate::files::SideFiles;
use crate::formats::Weights;
use crate::{Error, Result, Setting};

/// What happened in a step.
#[derive(Debug)]
pub struct Progress {
    /// The step's own loss.
    pub loss: f64,
    /// The tokens that it learnt from.
    pub tokens: usize,
    /// What this rank exchanged with the others.
    pub traffic: Traffic,
    /// What it added to the log.
    pub logged: Vec<LogEntry>,
}

/// A run under way.
pub struct Trainer<'a> {
    job: Job<'a>,
    learner: Learner,
    /// The model's own weights, if the best checkpoint is to be loaded at the end.
    base: Option<Weights>,
    /// In preference training, unless the model without its adapters is the reference.
    reference: Option<Reference>,
    plan: MemoryPlan,
    output: OutputFolder,
    events: Option<EventFile>,
    state: State,
    /// What goes beside saved weights, and beside saved adapters.
    model_files: SideFiles,
    adapter_files: SideFiles,
    /// The step of the latest checkpoint, or the start.
    saved_step: usize,
    /// An epoch, and the order of its rows.
    order: Option<(usize, Vec<usize>)>,
}

impl Trainer<'_> {
    /// The memory that it was planned to take.
    pub fn plan(&self) -> &MemoryPlan {
        &self.plan
    }

    /// The steps that are done, and the steps in all.
    pub fn steps(&self) -> (usize, usize) {
        (self.state.global_step, self.state.max_steps)
    }

    /// Does what needs the untrained model, and returns the evaluation of that. The first step calls it too, so it is
    /// only for a caller that shows that evaluation, or times the steps.
    pub fn prepare(&mut self) -> Result<Option<LogEntry>> {
        if self.state.global_step > 0 || !self.state.log_history.is_empty() {
            return Ok(None);
        }
        self.reference.iter_mut().try_for_each(|reference| reference.complete(&self.job, &self.learner))?;
        self.evaluate()
    }

    /// Takes a step, with whatever falls due after it; `None` once all are done.
    pub fn step(&mut self) -> Result<Option<Progress>> {
        let ((done, total), per_epoch) = (self.steps(), self.job.steps_per_epoch());
        if done == total {
            return Ok(None);
        }
        let mut logged = Vec::from_iter(self.prepare()?);
        let Job { rows, settings, .. } = self.job;
        let epoch = done / per_epoch;
        let order =
            self.order.take().filter(|(of, _)| *of == epoch).unwrap_or_else(|| (epoch, rows.order(settings, epoch)));
        let window =
            self.order.insert(order).1.chunks(settings.sequences_per_step()).nth(done % per_epoch).unwrap_or_default();
        let reference = self.reference.as_ref().map(|reference| reference.of_training(window));
        let window: Vec<_> = window.iter().map(|&index| &rows.training[index]).collect();
        let (step, rate) = (done + 1, settings.rate(done, total));
        // What came before, such as an evaluation, is no part of this step's traffic.
        self.job.ranks.take_traffic()?;
        let Measured { loss, gradient_norm, rewards } =
            self.learner.step_against(&window, reference.as_deref(), rate)?;
        let traffic = self.job.ranks.take_traffic()?;
        self.refuse_non_finite(step, [("loss", loss), ("gradient's norm", gradient_norm)])?;

        (self.state.global_step, self.state.epoch) = (step, step as f64 / per_epoch as f64);
        let own = &mut self.state.own;
        own.unlogged_losses.push(loss);
        own.unlogged_rewards.extend(rewards);
        // A run that is shorter than its logging interval still logs once.
        if step.is_multiple_of(self.job.logging_steps) || (step == total && own.unlogged_losses.len() == step) {
            let (losses, rewards) =
                (std::mem::take(&mut own.unlogged_losses), std::mem::take(&mut own.unlogged_rewards));
            let loss = Some(losses.iter().sum::<f64>() / losses.len() as f64);
            let entry = LogEntry { loss, grad_norm: Some(gradient_norm), learning_rate: Some(rate), ..self.entry() };
            logged.push(self.record(entry.with_rewards(Rewards::mean(&rewards))));
        }
        logged.extend(self.evaluate_and_save()?);
        Ok(Some(Progress { loss, tokens: window.iter().map(|row| row.tokens.len()).sum(), traffic, logged }))
    }

    /// Does each if it is due after the latest step, and returns the evaluation.
    fn evaluate_and_save(&mut self) -> Result<Option<LogEntry>> {
        let ((step, total), per_epoch) = (self.steps(), self.job.steps_per_epoch());
        let is_due = |interval| step.is_multiple_of(interval) || step == total;
        let eval_steps = if self.job.eval_steps > 0 { self.job.eval_steps } else { per_epoch };
        let evaluation = if is_due(eval_steps) { self.evaluate()? } else { None };
        let loss = evaluation.as_ref().and_then(|entry| entry.eval_loss);
        let is_best = self.job.load_best_model_at_end && loss.is_some_and(|loss| self.state.improves_with(loss));
        let is_scheduled = match self.job.saving {
            Saving::Never => false,
            Saving::EachEpoch => is_due(per_epoch),
            Saving::Steps(interval) => is_due(interval),
        };
        if is_best && !is_scheduled {
            self.state.own.saved_as_best.push(step);
        }
        if is_best || is_scheduled {
            self.save_checkpoint()?;
        }
        Ok(evaluation)
    }

    /// Logs the loss on the evaluation rows, if there are any.
    fn evaluate(&mut self) -> Result<Option<LogEntry>> {
        let rows = &self.job.rows.evaluation;
        if rows.is_empty() {
            return Ok(None);
        }
        let (loss, rewards) =
            self.learner.evaluate_against(rows, self.reference.as_ref().map(Reference::of_evaluation))?;
        self.refuse_non_finite(self.state.global_step, [("evaluation loss", loss)])?;
        Ok(Some(self.record(LogEntry { eval_loss: Some(loss), ..self.entry() }.with_rewards(rewards))))
    }

    /// For the latest step, without figures.
    fn entry(&self) -> LogEntry {
        LogEntry { step: self.state.global_step, epoch: self.state.epoch, ..LogEntry::default() }
    }

    fn record(&mut self, entry: LogEntry) -> LogEntry {
        // The log itself is safe in the checkpoints, so this is no reason to end the run.
        if let Some(Err(error)) = self.events.as_mut().map(|events| events.add(&entry)) {
            tracing::warn!("{error}; TensorBoard gets no more of this run's log");
            self.events = None;
        }
        self.state.log_history.push(entry.clone());
        entry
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
