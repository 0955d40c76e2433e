//! Direct preference optimisation (Rafailov et al., 2023), with TRL's default loss.
//!
//! A reply's reward is `beta * (log p(reply) - log p_reference(reply))`. A pair's margin is the chosen reply's reward less
//! the rejected one's, and its loss is `-log(sigmoid(margin))`. A step's loss is the mean of its pairs'.

use std::iter::repeat_n;

use lanefuse::{DType, Tensor};
use serde::{Deserialize, Serialize};

use super::passes::{Pass, log_probs};
use super::ranks::Ranks;
use crate::Result;
use crate::model::{Forward, Mode, Model, PassOptions};

/// Means over some pairs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rewards {
    /// The reward of the chosen reply.
    pub chosen: f64,
    /// The reward of the rejected reply.
    pub rejected: f64,
    /// The share of pairs whose chosen reply has the higher reward.
    pub accuracy: f64,
}

impl Rewards {
    /// How far the chosen reply is ahead.
    pub fn margin(&self) -> f64 {
        self.chosen - self.rejected
    }

    /// Those of all ranks' pairs, in order.
    pub(super) fn of_all_ranks(own: &[Self], ranks: &Ranks) -> Result<Vec<Self>> {
        let all = ranks.concatenate(own.iter().flat_map(|pair| [pair.chosen, pair.rejected]))?;
        Ok(all.as_chunks().0.iter().map(Self::of_pair).collect())
    }

    fn of_pair(&[chosen, rejected]: &[f64; 2]) -> Self {
        Self { chosen, rejected, accuracy: f64::from(chosen > rejected) }
    }

    /// `None` if there are none.
    pub(super) fn mean(all: &[Self]) -> Option<Self> {
        let mean = |of: fn(&Self) -> f64| all.iter().map(of).sum::<f64>() / all.len() as f64;
        (!all.is_empty()).then(|| Self {
            chosen: mean(|rewards| rewards.chosen),
            rejected: mean(|rewards| rewards.rejected),
            accuracy: mean(|rewards| rewards.accuracy),
        })
    }
}

/// The mean loss of `pairs`.
pub(super) fn loss(pairs: &[Rewards]) -> f64 {
    // In this form, no margin overflows.
    let of_margin = |margin: f64| (-margin).max(0.0) + (-margin.abs()).exp().ln_1p();
    pairs.iter().map(Rewards::margin).map(of_margin).sum::<f64>() / pairs.len() as f64
}

/// The objective, for the pairs of one step or one evaluation.
#[derive(Clone, Copy)]
pub(super) struct Dpo<'a> {
    pub beta: f64,
    /// The reference's log-probability of each sequence. Without them, the reference is the model with its adapters off.
    pub reference: Option<&'a [f64]>,
}

impl Dpo<'_> {
    /// Runs a pass's pairs through the model, and returns the rewards of each. The host waits for the device once.
    pub fn forward<'m>(&self, model: &'m Model, pass: &Pass, mode: Mode) -> Result<(Forward<'m>, Vec<Rewards>)> {
        // The reference goes first, so that its activations are gone before the model's own are kept.
        let base_losses = Tensor::empty(model.device(), DType::F32, pass.losses.shape())?;
        if self.reference.is_none() {
            let options = PassOptions { uses_adapters: false, ..Mode::Inference.into() };
            model.forward(pass.rows, options)?.negative_log_probs(&base_losses)?;
        }
        let forward = model.forward(pass.rows, mode.into())?;
        forward.negative_log_probs(&pass.losses)?;

        let reference = match self.reference {
            Some(all) => all[pass.first_row..][..pass.rows.len()].to_vec(),
            None => log_probs(pass.rows, &base_losses)?,
        };
        let own = log_probs(pass.rows, &pass.losses)?;
        let rewards = Vec::from_iter(own.iter().zip(reference).map(|(own, reference)| self.beta * (own - reference)));
        Ok((forward, rewards.as_chunks().0.iter().map(Rewards::of_pair).collect()))
    }

    /// For each labelled token of a pass, the slope of the step's loss in the token's negative log-probability.
    pub fn weights(&self, pass: &Pass, rewards: &[Rewards], pairs_in_step: usize) -> Vec<f32> {
        let slopes = rewards.iter().map(|pair| self.beta / (1.0 + pair.margin().exp()) / pairs_in_step as f64);
        let of_rows = slopes.flat_map(|slope| [slope as f32, -slope as f32]);
        pass.rows.iter().zip(of_rows).flat_map(|(row, slope)| repeat_n(slope, row.labelled_tokens())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loss_is_finite_at_any_margin() {
        let at = |chosen| loss(&[Rewards { chosen, rejected: 0.0, accuracy: 0.0 }]);
        assert_eq!([at(-1e4), at(1e4)], [1e4, 0.0]);
        assert!((at(0.0) - std::f64::consts::LN_2).abs() < 1e-15 && at(f64::NAN).is_nan());
    }
}
