//! The best checkpoint: the one with the lowest evaluation loss, and the earliest of those.

use std::fs;
use std::path::Path;

use super::output::{OutputFolder, checkpoint_in};
use super::state::State;
use crate::formats::atomic;
use crate::{Error, Result};

impl State {
    /// Makes the latest step the best if its evaluation `loss` is the lowest so far, and says whether it is.
    pub(super) fn improves_with(&mut self, loss: f64) -> bool {
        let improves = self.best_metric.is_none_or(|best| loss < best);
        if improves {
            (self.best_global_step, self.best_metric) = (Some(self.global_step), Some(loss));
        }
        improves
    }

    /// For a run that goes on from the checkpoint `start`: finds the best one that is still there, and sees to it that
    /// the output folder has it. The run may not have kept its best so far, or may have written to another folder.
    pub(super) fn recover_best(&mut self, start: &Path, output: &OutputFolder) -> Result<()> {
        let evaluations = self.evaluations().filter_map(|entry| Some((entry.step, entry.eval_loss?)));
        let mut ranking = Vec::from_iter(evaluations.filter(|&(step, _)| step > 0));
        ranking.sort_by(|(_, first), (_, second)| first.total_cmp(second));
        let found = ranking.iter().find_map(|&(step, loss)| {
            let places = [output.checkpoint(step), start.into(), checkpoint_in(&start.join(".."), step)];
            Some((step, loss, places.into_iter().find(|folder| self.has_checkpoint(folder, step))?))
        });
        (self.best_global_step, self.best_metric) = found.as_ref().map(|&(step, loss, _)| (step, loss)).unzip();
        if let Some((step, _)) = ranking.first().filter(|(step, _)| self.best_global_step != Some(*step)) {
            tracing::warn!(
                "step {step} has the lowest evaluation loss so far, but no whole checkpoint, so it is left out"
            );
        }
        match found {
            Some((step, _, folder)) if folder != output.checkpoint(step) => {
                copy_files(&folder, &output.checkpoint(step))
            }
            _ => Ok(()),
        }
    }

    /// Whether `folder` is this run's checkpoint of `step`, and whole.
    pub(super) fn has_checkpoint(&self, folder: &Path, step: usize) -> bool {
        State::read(folder).is_ok_and(|saved| {
            let is_own = saved.global_step == step && self.log_history.starts_with(&saved.log_history);
            is_own && saved.check_files(folder).is_ok()
        })
    }
}

fn copy_files(from: &Path, to: &Path) -> Result<()> {
    let copy = |folder: &Path| {
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            if entry.path().is_file() {
                fs::copy(entry.path(), folder.join(entry.file_name()))?;
            }
        }
        Ok(())
    };
    atomic::write_folder(to, |folder| copy(folder).map_err(Error::io("copy the best checkpoint to", to)))
}
