//! How a token is drawn, and the form in which the kernels take that.

use crate::Result;
use crate::checker::{Checker, ensure};
use crate::params::sample::{SamplePenalty, SampleRow};

const CHECK: Checker = Checker("sample");

/// How to draw tokens. The meanings, the order in which the fields apply, and the defaults are llama.cpp's: no penalties,
/// a `top_k` of 40, a `top_p` of 0.95, a `min_p` of 0.05 and a temperature of 0.8.
///
/// ```
/// # use lanefuse::Sampling;
/// let settings = Sampling::unfiltered().top_p(0.9).temperature(0.6);
/// assert!(settings.validate().is_ok() && settings.top_k == 0);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides a recent token's logit if that is positive, and multiplies it otherwise; 1 changes nothing.
    pub repeat_penalty: f32,
    /// Is taken from a token's logit for each time that it is among the [recent](Draw::recent) ones.
    pub frequency_penalty: f32,
    /// Is taken from each recent token's logit once.
    pub presence_penalty: f32,
    /// Keeps this many of the likeliest tokens, with lower ids first among equals; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest of the likeliest that hold this part of the remaining probability. At 1 or more that is all, and at
    /// 0 or less the likeliest alone.
    pub top_p: f32,
    /// Keeps the tokens that are at least this likely, relative to the likeliest. At 0 or less that is all, and above 1 the
    /// likeliest alone.
    pub min_p: f32,
    /// Divides the remaining logits. At 0 or less the likeliest token is taken, the lowest id among equals.
    pub temperature: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            repeat_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            temperature: 0.8,
        }
    }
}

impl Sampling {
    /// Draws from the softmax of the logits as it is.
    pub fn unfiltered() -> Self {
        Self { top_k: 0, top_p: 1.0, min_p: 0.0, temperature: 1.0, ..Self::default() }
    }

    /// Always takes the likeliest token.
    pub fn greedy() -> Self {
        Self::default().temperature(0.0)
    }

    /// Sets [`repeat_penalty`](#structfield.repeat_penalty).
    #[must_use]
    pub fn repeat_penalty(self, repeat_penalty: f32) -> Self {
        Self { repeat_penalty, ..self }
    }

    /// Sets [`frequency_penalty`](#structfield.frequency_penalty).
    #[must_use]
    pub fn frequency_penalty(self, frequency_penalty: f32) -> Self {
        Self { frequency_penalty, ..self }
    }

    /// Sets [`presence_penalty`](#structfield.presence_penalty).
    #[must_use]
    pub fn presence_penalty(self, presence_penalty: f32) -> Self {
        Self { presence_penalty, ..self }
    }

    /// Sets [`top_k`](#structfield.top_k).
    #[must_use]
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Sets [`top_p`](#structfield.top_p).
    #[must_use]
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// Sets [`min_p`](#structfield.min_p).
    #[must_use]
    pub fn min_p(self, min_p: f32) -> Self {
        Self { min_p, ..self }
    }

    /// Sets [`temperature`](#structfield.temperature).
    #[must_use]
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Refuses settings that have no meaning, as [`Sample`](crate::Sample) does. A server can call this before a
    /// request joins a batch.
    pub fn validate(&self) -> Result<()> {
        for (name, value) in [
            ("repeat_penalty", self.repeat_penalty),
            ("frequency_penalty", self.frequency_penalty),
            ("presence_penalty", self.presence_penalty),
            ("top_p", self.top_p),
            ("min_p", self.min_p),
            ("temperature", self.temperature),
        ] {
            ensure!(CHECK, value.is_finite(), "{name} must be finite, but is {value}");
        }
        let repeat_penalty = self.repeat_penalty;
        let positive = repeat_penalty > 0.0;
        ensure!(CHECK, positive, "repeat_penalty must be positive (1 is off), but is {repeat_penalty}");
        Ok(())
    }
}

/// What a [`Sample`](crate::Sample) needs to draw one row's token.
#[derive(Clone, Debug, PartialEq)]
pub struct Draw {
    pub(crate) settings: Sampling,
    pub(crate) uniform: f32,
    pub(crate) recent: Vec<u32>,
}

impl Draw {
    /// `uniform` is a new random number in `[0, 1)` for each draw. It picks a place among the tokens that remain, with the
    /// likeliest first.
    pub fn new(settings: Sampling, uniform: f32) -> Self {
        Self { settings, uniform, recent: Vec::new() }
    }

    /// The tokens that the penalties look at; by default there are none. An id past the vocabulary has no effect.
    #[must_use]
    pub fn recent(self, tokens: impl IntoIterator<Item = u32>) -> Self {
        Self { recent: tokens.into_iter().collect(), ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(CHECK, (0.0..1.0).contains(&self.uniform), "uniform must lie in [0, 1), but is {}", self.uniform);
        self.settings.validate()
    }

    pub(super) fn row(&self, vocabulary: usize) -> SampleRow {
        let Sampling { top_k, top_p, min_p, temperature, .. } = self.settings;
        // The cast saturates.
        let fraction = |part: f32| (f64::from(part) * 2f64.powi(32)) as u32;
        SampleRow {
            top_k: if top_k < vocabulary { top_k as u32 } else { 0 },
            top_p_fraction: fraction(top_p),
            draw_fraction: fraction(self.uniform),
            log_min_p: min_p.clamp(0.0, 1.0).ln(),
            inverse_temperature: if temperature > 0.0 && min_p <= 1.0 { temperature.recip() } else { 0.0 },
        }
    }

    /// One for each token that occurs in `recent`.
    pub(super) fn penalties(&self, row: usize, vocabulary: usize) -> Vec<SamplePenalty> {
        let Sampling { repeat_penalty, frequency_penalty, presence_penalty, .. } = self.settings;
        if (repeat_penalty, frequency_penalty, presence_penalty) == (1.0, 0.0, 0.0) {
            return Vec::new();
        }
        let mut recent: Vec<_> = self.recent.iter().copied().filter(|&token| (token as usize) < vocabulary).collect();
        recent.sort_unstable();
        let penalty = |occurrences: &[u32]| SamplePenalty {
            row: row as u32,
            token: occurrences[0],
            repeat: repeat_penalty,
            subtract: occurrences.len() as f32 * frequency_penalty + presence_penalty,
        };
        recent.chunk_by(u32::eq).map(penalty).collect()
    }
}
