//! What a run writes: its checkpoints, and its result.

use std::path::{Path, PathBuf};

use super::log::LogEntry;
use super::{Trainer, digest};
use crate::formats::atomic;
use crate::{Error, Result, Setting};

/// What a run has come to.
#[derive(Debug)]
pub struct Outcome {
    /// The steps that it took.
    pub steps: usize,
    /// All that was logged, before a resumption too.
    pub log: Vec<LogEntry>,
    /// The evaluation before the first step, unless that was on other rows.
    pub before: Option<LogEntry>,
    /// The evaluation of the result.
    pub after: Option<LogEntry>,
    /// The checkpoint that the result is, if the best was asked for.
    pub best: Option<PathBuf>,
}

impl Trainer<'_> {
    /// Writes a checkpoint unless this step has one, and returns its folder. Old ones go only once it is on the disk.
    ///
    /// Rank 0 writes all of it, so it is whole or absent whichever rank dies.
    pub fn save_checkpoint(&mut self) -> Result<PathBuf> {
        let step = self.state.global_step;
        let path = self.output.checkpoint(step);
        let (ranks, device) = (self.job.ranks.clone(), self.job.device);
        let is_missing = ranks.of_first(self.saved_step != step || !path.exists())?;
        if !ranks.is_first() {
            if is_missing {
                self.learner.state().send(&ranks, device)?;
            }
            return Ok(path);
        }
        if is_missing {
            self.refuse_overflown_weights()?;
            let written = atomic::write_folder(&path, |folder| {
                self.learner.state().write(folder, &ranks, device)?;
                self.save_trained(folder)?;
                self.reference.iter().try_for_each(|reference| reference.write(folder))?;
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
    pub fn finish(mut self) -> Result<Outcome> {
        let best = self.state.best_global_step.filter(|_| self.job.load_best_model_at_end);
        let steps = self.state.global_step;
        let writes = self.job.ranks.is_first();
        let evaluation = |step| self.state.evaluations().find(|entry| entry.step == step).cloned();
        let (before, mut after) = (evaluation(0), evaluation(best.unwrap_or(steps)));
        if let Some((step, base)) = best.filter(|&step| step != steps).zip(self.base.take()) {
            let folder = self.output.checkpoint(step);
            if self.job.ranks.of_first(writes && !self.state.has_checkpoint(&folder, step))? {
                let (last, resume) = (self.save_checkpoint()?, Setting("resume_from_checkpoint"));
                // A rank that failed now would end the run while rank 0 is still writing.
                self.job.ranks.gather(())?;
                let remedy = format!("{} has the last step, and {resume} takes the next best", last.display());
                return Err(Error::file(&folder, format!("the best checkpoint is missing or damaged; {remedy}")));
            }
            if writes || after.is_none() {
                // The plan has room for one model.
                drop(self.learner);
                self.learner = self.job.load(&base, Some(&folder), &self.plan)?;
            }
        }
        if after.is_none() {
            // A run that was resumed at its last step may have other evaluation rows than it had then.
            after = self.evaluate()?;
        }
        if writes {
            self.write_result()?;
            // The run may have been killed between its last checkpoint and this.
            self.remove_old_checkpoints()?;
        }
        let best = best.map(|step| self.output.checkpoint(step));
        Ok(Outcome { steps, log: self.state.log_history, before, after, best })
    }

    fn write_result(&mut self) -> Result<()> {
        self.refuse_overflown_weights()?;
        self.state.own.checksums.clear();
        let (path, merged) = (&self.output.path, self.output.path.join("merged"));
        let write = || {
            self.output.begin_result()?;
            self.save_trained(path)?;
            if self.job.merges() {
                atomic::write_folder(&merged, |folder| self.save_model(folder))?;
            } else if self.job.no_merge && merged.is_dir() {
                tracing::warn!("{} is from before the run was resumed, and has the adapter of then", merged.display());
            }
            // Last, so that it marks a result that is whole.
            self.state.write(path)?;
            self.output.end_result()
        };
        write().map_err(|error| self.failed_to_save(path, error))
    }

    fn remove_old_checkpoints(&self) -> Result<()> {
        let (step, best) = (self.state.global_step, self.state.best_global_step);
        let surpassed = self.state.own.saved_as_best.iter().filter(|&&saved| Some(saved) != best && saved != step);
        surpassed.for_each(|&saved| self.output.remove_checkpoint(saved));
        match self.job.save_total_limit {
            0 => Ok(()),
            limit => self.output.keep_only(limit, step, best),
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
}
