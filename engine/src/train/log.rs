//! The log of a run, under the names that transformers and TRL use.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::dpo::Rewards;

/// TRL's names for the chosen and the rejected reward, the accuracy and the margin.
const REWARDS: [&str; 4] = ["rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins"];

/// A line of the log: a training loss with its step's norm and rate, or an evaluation loss.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogEntry {
    /// The steps done.
    pub step: usize,
    /// The same, in passes over the data.
    pub epoch: f64,
    /// The mean of the steps since the last entry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss: Option<f64>,
    /// From before clipping.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grad_norm: Option<f64>,
    /// What this step used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub learning_rate: Option<f64>,
    /// The mean over the evaluation data's labelled tokens, or over its pairs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eval_loss: Option<f64>,
    /// The objective's own figures, by name.
    #[serde(flatten)]
    pub metrics: BTreeMap<String, f64>,
}

impl LogEntry {
    /// The rewards that go with its loss, in preference training.
    pub fn rewards(&self) -> Option<Rewards> {
        let [chosen, rejected, accuracy, _] = self.reward_names().map(|name| self.metrics.get(&name).copied());
        Some(Rewards { chosen: chosen?, rejected: rejected?, accuracy: accuracy? })
    }

    pub(super) fn with_rewards(mut self, rewards: Option<Rewards>) -> Self {
        let figures = rewards.into_iter().flat_map(|of| [of.chosen, of.rejected, of.accuracy, of.margin()]);
        self.metrics = self.reward_names().into_iter().zip(figures).collect();
        self
    }

    fn reward_names(&self) -> [String; 4] {
        let prefix = if self.eval_loss.is_some() { "eval_" } else { "" };
        REWARDS.map(|name| format!("{prefix}{name}"))
    }
}
