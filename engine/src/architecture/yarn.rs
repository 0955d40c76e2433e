//! YaRN, which stretches RoPE to a longer context: it slows the slow pairs, keeps the fast ones, and sharpens attention.

use std::f64::consts::TAU;

/// YaRN's settings, under their names in transformers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    /// What the slow frequencies are divided by.
    pub factor: f32,
    /// The length of the context before it was stretched.
    pub original_positions: usize,
    /// A pair is fast if it makes more turns than this in the original context.
    pub beta_fast: f32,
    /// A pair is slow if it makes fewer turns than this in the original context.
    pub beta_slow: f32,
    /// Whether the blend from fast to slow starts and ends at a whole pair.
    pub truncate: bool,
    /// How much of a fast pair's frequency is kept. Only llama.cpp has this setting, as `ext_factor`.
    pub extrapolation: f32,
    /// Queries and keys are multiplied by `1 + 0.1 * mscale * ln(factor)`.
    pub mscale: f32,
    /// They are divided by the same expression with this in the place of `mscale`.
    pub mscale_all_dim: f32,
}

impl Yarn {
    /// With the usual values of the other settings.
    pub(super) fn new(factor: f32, original_positions: usize) -> Self {
        Self {
            factor,
            original_positions,
            beta_fast: 32.0,
            beta_slow: 1.0,
            truncate: true,
            extrapolation: 1.0,
            mscale: 1.0,
            mscale_all_dim: 0.0,
        }
    }

    /// The length of the stretched context.
    pub(super) fn positions(&self) -> usize {
        (self.original_positions as f64 * f64::from(self.factor)).round() as usize
    }

    /// What queries and keys are multiplied by.
    pub(super) fn magnitude(&self) -> f32 {
        let growth = |mscale: f32| 1.0 + 0.1 * mscale * self.factor.max(1.0).ln();
        growth(self.mscale) / growth(self.mscale_all_dim)
    }

    /// The stretched `frequency` of `pair`, in a RoPE of `width` elements and the base `theta`.
    pub(super) fn apply(&self, pair: usize, frequency: f32, width: usize, theta: f32) -> f32 {
        // The pair, as a fraction, that makes so many turns in the original context.
        let pair_with = |turns: f32| {
            width as f64 / 2.0 * (self.original_positions as f64 / (f64::from(turns) * TAU)).log(theta.into())
        };
        let (first, last) = (pair_with(self.beta_fast), pair_with(self.beta_slow));
        let (first, last) = if self.truncate { (first.floor(), last.ceil()) } else { (first, last) };
        let (first, last) = (first.max(0.0), last.min(width as f64 - 1.0));
        let slowed = ((pair as f64 - first) / (last - first).max(0.001)).clamp(0.0, 1.0) as f32;
        let kept = (1.0 - slowed) * self.extrapolation;
        (1.0 - kept) * frequency / self.factor + kept * frequency
    }
}
