//! DPO's reference is the model as the run found it. Where training changes that model, its log-probabilities are computed
//! ahead, and each checkpoint keeps them.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use super::job::Job;
use super::learner::{EVALUATED_ROWS, Learner};
use super::rows::Rows;
use crate::formats::atomic;
use crate::{Error, Result};

const FILE: &str = "reference.bin";
/// The time between two lines about the progress.
const QUIET: Duration = Duration::from_secs(30);

/// The log-probability of each sequence: the training rows', and then the evaluation rows'.
pub(super) struct Reference {
    /// NaN where none has been computed. A short run leaves out the rows that it does not reach.
    log_probs: Vec<f64>,
    training: usize,
}

impl Reference {
    /// With none computed yet.
    pub fn new(rows: &Rows) -> Self {
        Self { log_probs: vec![f64::NAN; rows.training.len() + rows.evaluation.len()], training: rows.training.len() }
    }

    /// Takes over a checkpoint's. Those of the evaluation rows count only if these are the same rows.
    pub fn read(&mut self, folder: &Path, has_same_evaluation: bool) -> Result<()> {
        let path = folder.join(FILE);
        let bytes = fs::read(&path).map_err(Error::io("read", &path))?;
        let count = if has_same_evaluation { self.log_probs.len() } else { self.training };
        for (log_prob, &stored) in self.log_probs[..count].iter_mut().zip(bytes.as_chunks().0) {
            *log_prob = f64::from_le_bytes(stored);
        }
        Ok(())
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let bytes = Vec::from_iter(self.log_probs.iter().flat_map(|log_prob| log_prob.to_le_bytes()));
        atomic::write_bytes(&folder.join(FILE), &bytes)
    }

    pub fn of_training(&self, indices: &[usize]) -> Vec<f64> {
        indices.iter().map(|&index| self.log_probs[index]).collect()
    }

    pub fn of_evaluation(&self) -> &[f64] {
        &self.log_probs[self.training..]
    }

    pub fn is_complete_for(&self, job: &Job) -> bool {
        self.missing(job).is_empty()
    }

    /// Computes those that `job` needs and that are missing. `untrained` must be the model that the run started from.
    pub fn complete(&mut self, job: &Job, untrained: &Learner) -> Result<()> {
        let (batches, Rows { training, evaluation }) = (self.missing(job), job.rows);
        if !batches.is_empty() {
            let pairs = batches.iter().map(Vec::len).sum::<usize>() / 2;
            let noun = if pairs == 1 { "pair" } else { "pairs" };
            tracing::info!("computing the reference's log-probabilities of {pairs} {noun}");
        }
        let mut last_line = Instant::now();
        for (done, batch) in batches.iter().enumerate() {
            if last_line.elapsed() > QUIET {
                tracing::info!("{}% computed", 100 * done / batches.len());
                last_line = Instant::now();
            }
            let row = |&index: &usize| training.get(index).unwrap_or_else(|| &evaluation[index - training.len()]);
            for (&index, log_prob) in batch.iter().zip(untrained.log_probs(&Vec::from_iter(batch.iter().map(row)))?) {
                self.log_probs[index] = log_prob;
            }
        }
        Ok(())
    }

    /// The missing rows, in the batches that the first epoch and an evaluation take them in. They then round as they do
    /// there, however long the run is.
    fn missing(&self, job: &Job) -> Vec<Vec<usize>> {
        let (order, evaluation) =
            (job.rows.order(job.settings, 0), Vec::from_iter(self.training..self.log_probs.len()));
        let steps = order.chunks(job.settings.sequences_per_step()).take(job.total_steps());
        let is_missing = |batch: &&[usize]| batch.iter().any(|&index| self.log_probs[index].is_nan());
        steps.chain(evaluation.chunks(EVALUATED_ROWS)).filter(is_missing).map(Vec::from).collect()
    }
}
