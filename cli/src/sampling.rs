//! The sampling flags of `generate`, `chat` and `serve`.

use std::hash::{BuildHasher, RandomState};

use anyhow::Context;
use clap::Args;
use lanefuse::internal::Sampling;
use lanefuse_engine::files::{ModelFolder, SamplingDefaults};
use lanefuse_engine::generate::Sampler;
use serde::Serialize;

const DEFAULT_WINDOW: i64 = 64;

/// With llama.cpp's names, in the order in which they apply.
#[derive(Args, Clone)]
#[command(next_help_heading = "Sampling (a default is the model's own, or else as shown)")]
pub struct SamplingFlags {
    /// How many of the latest tokens the penalties look at; -1 for all [default: 64]
    #[arg(long, allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    repeat_last_n: Option<i64>,
    /// Divides their logits; 1 for no change [default: 1]
    #[arg(long)]
    repeat_penalty: Option<f32>,
    /// Is taken from a logit for each occurrence among them [default: 0]
    #[arg(long, allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Is taken from their logits once [default: 0]
    #[arg(long, allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Keep this many of the likeliest tokens; 0 for all [default: 40]
    #[arg(long, allow_negative_numbers = true)]
    top_k: Option<i64>,
    /// Keep the fewest that hold this much probability; 1 for all [default: 0.95]
    #[arg(long)]
    top_p: Option<f32>,
    /// Keep those that are at least this likely, relative to the likeliest; 0 for all [default: 0.05]
    #[arg(long)]
    min_p: Option<f32>,
    /// The temperature; 0 always takes the likeliest token [default: 0.8]
    #[arg(long, alias = "temperature")]
    temp: Option<f32>,
    /// Makes the draws repeatable; -1 for a new one each time
    #[arg(long, short, default_value_t = -1, allow_negative_numbers = true)]
    seed: i64,
}

impl SamplingFlags {
    /// Refuses values that have no meaning, before any model is read.
    pub fn check(&self) -> anyhow::Result<()> {
        Ok(self.over(SamplingDefaults::default()).sampler().map(drop)?)
    }

    /// With the model's defaults for the flags that were not given.
    pub fn settings(&self, model: &ModelFolder) -> anyhow::Result<SamplingSettings> {
        let settings = self.over(model.sampling_defaults()?);
        settings.sampler().context("the model's own defaults cannot be used; give the flag")?;
        Ok(settings)
    }

    fn over(&self, model: SamplingDefaults) -> SamplingSettings {
        let usual = Sampling::default();
        SamplingSettings {
            repeat_last_n: self.repeat_last_n.or(model.repeat_last_n).unwrap_or(DEFAULT_WINDOW),
            repeat_penalty: self.repeat_penalty.or(model.repeat_penalty).unwrap_or(usual.repeat_penalty),
            frequency_penalty: self.frequency_penalty.or(model.frequency_penalty).unwrap_or(usual.frequency_penalty),
            presence_penalty: self.presence_penalty.or(model.presence_penalty).unwrap_or(usual.presence_penalty),
            top_k: self.top_k.or(model.top_k).map_or(usual.top_k, |top_k| top_k.max(0) as usize),
            top_p: self.top_p.or(model.top_p).unwrap_or(usual.top_p),
            min_p: self.min_p.or(model.min_p).unwrap_or(usual.min_p),
            temperature: self.temp.or(model.temperature).unwrap_or(usual.temperature),
            seed: self.seed,
        }
    }
}

/// A value for each of those flags.
#[derive(Clone, Copy, Serialize)]
pub struct SamplingSettings {
    pub repeat_last_n: i64,
    pub repeat_penalty: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub temperature: f32,
    pub seed: i64,
}

impl SamplingSettings {
    pub fn sampler(&self) -> lanefuse_engine::Result<Sampler> {
        let Self { repeat_penalty, frequency_penalty, presence_penalty, top_k, top_p, min_p, temperature, .. } = *self;
        let settings = Sampling {
            repeat_penalty,
            frequency_penalty,
            presence_penalty,
            top_k,
            top_p,
            min_p,
            temperature,
            ..Sampling::default()
        };
        // llama.cpp's seeds have 32 bits, so its clients also write -1 as the highest.
        let seed = u64::try_from(self.seed).ok().filter(|&seed| seed != u64::from(u32::MAX));
        Sampler::new(settings, usize::try_from(self.repeat_last_n).unwrap_or(usize::MAX), seed.unwrap_or_else(random))
    }
}

/// Differs at every call.
pub fn random() -> u64 {
    RandomState::new().hash_one(())
}
