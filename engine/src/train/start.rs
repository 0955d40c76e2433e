//! The start of a run: from its model, or from a checkpoint.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::job::Job;
use super::memory::MemoryPlan;
use super::output::{OutputFolder, Resume};
use super::ranks::Ranks;
use super::reference::Reference;
use super::settings::Settings;
use super::state::State;
use super::tensorboard::EventFile;
use super::{Trainer, digest};
use crate::files::{Adapter, SideFiles};
use crate::formats::Weights;
use crate::{Error, Result};

impl<'a> Trainer<'a> {
    /// Loads the model, once all that can be checked without it has passed. `fit` plans the memory, with passes of the
    /// given number of tokens if it can.
    pub(crate) fn new(
        job: Job<'a>,
        output: &Path,
        resume: Option<&Resume>,
        fit: impl Fn(Option<usize>) -> Result<MemoryPlan>,
    ) -> Result<Self> {
        let ranks = job.ranks.clone();
        assert_eq!(ranks.size(), job.settings.world_size, "the settings count the ranks");
        let (mut output, start) = find_start(&ranks, output, resume)?;
        // A run that cannot fit is refused before its weights are downloaded.
        let mut plan = fit(None)?;
        let (dtype, has_adapters) = (job.settings.dtype.into(), job.settings.lora_r > 0);
        let mut model_files =
            if job.model.is_gguf() { SideFiles::default() } else { job.model.side_files(dtype, job.template)? };
        let adapter_files = if has_adapters { job.model.tokenizer_files(job.template)? } else { SideFiles::default() };
        let base = job.model.weights()?;
        job.warn_of_unlearnable_tokens(&base)?;
        job.warn_of_shared_rows();
        job.model.config().log_long_rope("the longest row", job.rows.longest());
        let mut state = first_state(&job, &base)?;
        ranks.agree_on_job(&job, &state.own)?;
        let saved = start.as_deref().map(State::read).transpose()?;
        ranks
            .agree(json!({"the checkpoint": saved.as_ref().map(|saved| (saved.global_step, &saved.own.checksums))}))?;
        let mut reference = job.recipe().needs_reference().then(|| Reference::new(job.rows));
        if let Some((folder, mut saved)) = start.as_ref().zip(saved) {
            let has_same_evaluation = saved.own.eval_digest == state.own.eval_digest;
            saved.adopt(folder, &state.own, job.rows_have_changed)?;
            saved.check_files(folder)?;
            check_length(&job, folder, &saved, &output)?;
            reference.iter_mut().try_for_each(|reference| reference.read(folder, has_same_evaluation))?;
            plan = fit(Some(saved.own.pass_tokens))?;
            state = saved;
        }
        // A checkpoint has one size of pass for all ranks.
        let pass_tokens = ranks.gather(plan.pass_tokens)?.into_iter().fold(plan.pass_tokens, usize::min);
        if pass_tokens != plan.pass_tokens {
            plan = fit(Some(pass_tokens))?;
        }
        if start.is_some() && plan.pass_tokens != state.own.pass_tokens {
            tracing::warn!("passes differ in size from the checkpoint's, so the run will round differently");
        }
        (state.own.pass_tokens, state.max_steps) = (plan.pass_tokens, job.total_steps());
        state.own.gguf_file = job.model.is_gguf().then(|| job.model.name().into());

        if ranks.is_first() {
            output.claim()?;
            if let Some(folder) = start.as_ref().filter(|_| job.load_best_model_at_end) {
                state.recover_best(folder, &output)?;
            }
        }
        (state.best_global_step, state.best_metric) = ranks.of_first((state.best_global_step, state.best_metric))?;
        plan.reserve()?;
        // A run that has grown longer, or has other evaluation rows, needs its untrained model once more.
        if let Some(reference) = reference.as_mut().filter(|known| start.is_some() && !known.is_complete_for(&job)) {
            reference.complete(&job, &job.load(&base, None, &plan)?)?;
        }
        let mut learner = job.load(&base, start.as_deref(), &plan)?;
        match &start {
            Some(folder) => learner.state().read(folder, &state.own.optimizer)?,
            None => state.own.optimizer = learner.state().index(),
        }
        learner.set_steps(state.global_step);
        if job.model.config().tied && !learner.model().is_tied() {
            model_files.untie_head();
        }
        let events = (job.tensorboard && ranks.is_first())
            .then(|| EventFile::create(&output.path, &state.log_history, state.global_step));
        Ok(Self {
            base: job.load_best_model_at_end.then_some(base),
            events: events.transpose()?,
            saved_step: state.global_step,
            order: None,
            job,
            learner,
            reference,
            plan,
            output,
            state,
            model_files,
            adapter_files,
        })
    }
}

/// The output folder, and the checkpoint to go on from. Rank 0 locks the folder, and says which checkpoint is the latest.
fn find_start(ranks: &Ranks, path: &Path, resume: Option<&Resume>) -> Result<(OutputFolder, Option<PathBuf>)> {
    if ranks.is_first() {
        let (output, start) = OutputFolder::inspect(path, resume)?;
        ranks.of_first(output.checkpoints()?.pop().map(|(step, _)| step))?;
        return Ok((output, start));
    }
    let (output, latest) = (OutputFolder::unclaimed(path), ranks.of_first(None)?);
    let start = resume.and_then(|resume| match resume {
        Resume::Latest => latest.map(|step| output.checkpoint(step)),
        Resume::From(folder) => Some(folder.clone()),
    });
    Ok((output, start))
}

/// The state of `job` before its first step.
fn first_state(job: &Job, base: &Weights) -> Result<State> {
    let config = job.model.config();
    let lora_targets = config.resolve_lora_targets(&job.settings.lora_targets);
    let settings = Settings { lora_targets, ..job.settings.clone() };
    let mut state = State::new(settings, digest::of_rows(&job.rows.training), digest::of_model(config, base)?);
    state.own.date = job.template.and_then(|template| template.printed_date()).map(|date| date.to_string());
    state.own.eval_digest = digest::of_rows(&job.rows.evaluation);
    state.own.adapter_checksum = job.adapter.map(Adapter::checksum).transpose()?;
    Ok(state)
}

/// Refuses a checkpoint from past the end of `job`, and warns of what its place in the run changes.
fn check_length(job: &Job, folder: &Path, saved: &State, output: &OutputFolder) -> Result<()> {
    let (step, before, total) = (saved.global_step, saved.max_steps, job.total_steps());
    if step > total {
        return Err(Error::file(folder, format!("is from step {step}, past the {total} that are asked for")));
    }
    if output.checkpoints()?.last().is_some_and(|(latest, _)| *latest > step) {
        tracing::warn!("later checkpoints in {} are replaced as this run reaches them", output.path.display());
    }
    if before != total {
        tracing::warn!("the run had {before} steps and now has {total}, which the schedule follows from here on");
    }
    Ok(())
}
