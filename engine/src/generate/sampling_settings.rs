//! The sampling settings that a user can give, and what holds for those that neither the user nor the model gives.

use std::hash::{BuildHasher, RandomState};

use lanefuse::Sampling;
use serde::Serialize;

use super::Sampler;
use crate::Result;
use crate::files::SamplingDefaults;

const DEFAULT_REPEAT_LAST_N: i64 = 64;

/// A value for each setting, with llama.cpp's names and meanings.
#[derive(Clone, Copy, Serialize)]
#[allow(missing_docs, reason = "the command's help describes each")]
pub struct SamplingSettings {
    pub repeat_last_n: i64,
    pub repeat_penalty: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub temperature: f32,
    /// -1 for a new one each time.
    pub seed: i64,
}

impl SamplingSettings {
    /// Each setting is as `given`, or else the `model`'s own, or else llama.cpp's default. The seed is -1.
    pub fn new(given: SamplingDefaults, model: SamplingDefaults) -> Self {
        let usual = Sampling::default();
        Self {
            repeat_last_n: given.repeat_last_n.or(model.repeat_last_n).unwrap_or(DEFAULT_REPEAT_LAST_N),
            repeat_penalty: given.repeat_penalty.or(model.repeat_penalty).unwrap_or(usual.repeat_penalty),
            frequency_penalty: given.frequency_penalty.or(model.frequency_penalty).unwrap_or(usual.frequency_penalty),
            presence_penalty: given.presence_penalty.or(model.presence_penalty).unwrap_or(usual.presence_penalty),
            top_k: given.top_k.or(model.top_k).map_or(usual.top_k, |top_k| top_k.max(0) as usize),
            top_p: given.top_p.or(model.top_p).unwrap_or(usual.top_p),
            min_p: given.min_p.or(model.min_p).unwrap_or(usual.min_p),
            temperature: given.temperature.or(model.temperature).unwrap_or(usual.temperature),
            seed: -1,
        }
    }

    /// Refuses values that have no meaning.
    pub fn sampler(&self) -> Result<Sampler> {
        // llama.cpp's seeds have 32 bits, so its clients also write -1 as the highest.
        let seed = u64::try_from(self.seed).ok().filter(|&seed| seed != u64::from(u32::MAX));
        self.sampler_with(seed.unwrap_or_else(random_seed))
    }

    /// As [`sampler`](Self::sampler), with another seed.
    pub(crate) fn sampler_with(&self, seed: u64) -> Result<Sampler> {
        let Self { repeat_penalty, frequency_penalty, presence_penalty, top_k, top_p, min_p, temperature, .. } = *self;
        let settings = Sampling::default()
            .repeat_penalty(repeat_penalty)
            .frequency_penalty(frequency_penalty)
            .presence_penalty(presence_penalty)
            .top_k(top_k)
            .top_p(top_p)
            .min_p(min_p)
            .temperature(temperature);
        Sampler::new(settings, usize::try_from(self.repeat_last_n).unwrap_or(usize::MAX), seed)
    }
}

/// Differs at every call.
pub fn random_seed() -> u64 {
    RandomState::new().hash_one(())
}
