//! The rows of a run: which are held out, and which each step gets.

use std::iter::repeat_n;

use lanefuse::internal::Random;

use super::learner::Use;
use super::settings::Settings;
use crate::data::Example;
use crate::{Error, Result, Setting};

/// The rows to train on and to evaluate with. For preference training, each row is two consecutive examples.
pub struct Rows {
    /// In the file's order.
    pub training: Vec<Example>,
    /// May be none.
    pub evaluation: Vec<Example>,
}

impl Rows {
    /// Holds out a `fraction` of the rows, drawn from the seed, and at least one.
    pub fn split(all: Vec<Example>, fraction: f64, settings: &Settings) -> Result<Self> {
        let width = settings.objective.sequences_per_row();
        let rows = all.len() / width;
        let count = (fraction * rows as f64).ceil() as usize;
        if !(fraction > 0.0 && count < rows) {
            return Err(Error::Setting(format!(
                "{} is {fraction}, but must be above 0 and leave some of the {rows} rows",
                Setting("eval_split")
            )));
        }
        let ranks = shuffled(rows, Use::Split.random(settings.seed, 0));
        let mut rows = Self { training: Vec::new(), evaluation: Vec::new() };
        for (row, rank) in all.into_iter().zip(ranks.into_iter().flat_map(|rank| repeat_n(rank, width))) {
            if rank < count { &mut rows.evaluation } else { &mut rows.training }.push(row);
        }
        Ok(rows)
    }

    pub(super) fn longest(&self) -> usize {
        self.training.iter().chain(&self.evaluation).map(|row| row.tokens.len()).max().unwrap_or(0)
    }

    /// The most tokens that a rank can have in a step, and no fewer than a row whose sequences are all of the longest.
    pub(crate) fn most_tokens(&self, settings: &Settings) -> usize {
        let mut lengths: Vec<_> = self.training.iter().map(|row| row.tokens.len()).collect();
        lengths.sort_unstable();
        let of_step = lengths.iter().rev().take(settings.sequences_per_rank()).sum::<usize>();
        of_step.max(self.longest() * settings.objective.sequences_per_row())
    }

    /// The order of the training examples in an epoch.
    pub(super) fn order(&self, settings: &Settings, epoch: usize) -> Vec<usize> {
        let (count, width) = (self.training.len(), settings.objective.sequences_per_row());
        if settings.no_shuffle {
            return (0..count).collect();
        }
        let rows = shuffled(count / width, Use::Order.random(settings.seed, epoch));
        rows.into_iter().flat_map(|row| row * width..(row + 1) * width).collect()
    }
}

fn shuffled(count: usize, mut random: Random) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    for last in (1..count).rev() {
        order.swap(last, random.range(0..last + 1));
    }
    order
}
