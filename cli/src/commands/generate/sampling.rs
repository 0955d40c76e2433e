//! The sampling flags of `generate`, `chat` and `serve`.

use std::hash::{BuildHasher, RandomState};

use clap::Args;
use lanefuse::internal::Sampling;
use lanefuse_engine::generate::Sampler;
use serde::Serialize;

/// With llama.cpp's names and defaults, in the order in which they apply.
#[derive(Args, Clone, Serialize)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// How many of the latest tokens the penalties look at; -1 for all
    #[arg(long, default_value_t = 64, allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    pub repeat_last_n: i64,
    /// Divides their logits; 1 for no change
    #[arg(long, default_value_t = Sampling::default().repeat_penalty)]
    pub repeat_penalty: f32,
    /// Is taken from a logit for each occurrence among them
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    pub frequency_penalty: f32,
    /// Is taken from their logits once
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    pub presence_penalty: f32,
    /// Keep this many of the likeliest tokens; 0 for all
    #[arg(long, default_value_t = Sampling::default().top_k)]
    pub top_k: usize,
    /// Keep the fewest that hold this much probability; 1 for all
    #[arg(long, default_value_t = Sampling::default().top_p)]
    pub top_p: f32,
    /// Keep those that are at least this likely, relative to the likeliest; 0 for all
    #[arg(long, default_value_t = Sampling::default().min_p)]
    pub min_p: f32,
    /// The temperature; 0 always takes the likeliest token
    #[arg(long, alias = "temperature", default_value_t = Sampling::default().temperature)]
    #[serde(rename = "temperature")]
    pub temp: f32,
    /// Makes the draws repeatable; -1 for a new one each time
    #[arg(long, short, default_value_t = -1, allow_negative_numbers = true)]
    pub seed: i64,
}

impl SamplingFlags {
    pub fn sampler(&self) -> lanefuse_engine::Result<Sampler> {
        let Self {
            repeat_penalty, frequency_penalty, presence_penalty, top_k, top_p, min_p, temp: temperature, ..
        } = *self;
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
