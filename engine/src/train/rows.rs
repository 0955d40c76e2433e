//! The rows of a run: which are held out, and which each step gets.

use lanefuse::internal::Random;

use super::learner::Use;
use super::settings::Settings;
use crate::data::Example;
use crate::{Error, Result, Setting};

/// The rows to train on and to evaluate with.
pub struct Rows {
    /// In the file's order.
    pub training: Vec<Example>,
    /// May be none.
    pub evaluation: Vec<Example>,
}

impl Rows {
    /// Holds out a `fraction` of the rows, drawn from the seed, and at least one.
    pub fn split(all: Vec<Example>, fraction: f64, seed: u64) -> Result<Self> {
        let count = (fraction * all.len() as f64).ceil() as usize;
        if !(fraction > 0.0 && count < all.len()) {
            let rows = all.len();
            return Err(Error::Setting(format!(
                "{} is {fraction}, but must be above 0 and leave some of the {rows} rows",
                Setting("eval_split")
            )));
        }
        let ranks = shuffled(all.len(), Use::Split.random(seed, 0));
        let mut rows = Self { training: Vec::new(), evaluation: Vec::new() };
        for (row, rank) in all.into_iter().zip(ranks) {
            if rank < count { &mut rows.evaluation } else { &mut rows.training }.push(row);
        }
        Ok(rows)
    }

    pub(super) fn longest(&self) -> usize {
        self.training.iter().chain(&self.evaluation).map(|row| row.tokens.len()).max().unwrap_or(0)
    }

    /// The most tokens that `count` rows can have, and no fewer than any one row.
    pub(crate) fn most_tokens(&self, count: usize) -> usize {
        let mut lengths: Vec<_> = self.training.iter().map(|row| row.tokens.len()).collect();
        lengths.sort_unstable();
        lengths.iter().rev().take(count).sum::<usize>().max(self.longest())
    }

    /// The order of the training rows in an epoch.
    pub(super) fn order(&self, settings: &Settings, epoch: usize) -> Vec<usize> {
        let count = self.training.len();
        if settings.no_shuffle {
            (0..count).collect()
        } else {
            shuffled(count, Use::Order.random(settings.seed, epoch))
        }
    }
}

fn shuffled(count: usize, mut random: Random) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    for last in (1..count).rev() {
        order.swap(last, random.range(0..last + 1));
    }
    order
}
