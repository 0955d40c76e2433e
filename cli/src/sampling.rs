//! The sampling flags of `generate`, `chat` and `serve`.

use anyhow::Context;
use clap::Args;
use lanefuse_engine::files::{ModelFolder, SamplingDefaults};
use lanefuse_engine::generate::SamplingSettings;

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
        let given = SamplingDefaults {
            repeat_last_n: self.repeat_last_n,
            repeat_penalty: self.repeat_penalty,
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            temperature: self.temp,
        };
        SamplingSettings { seed: self.seed, ..SamplingSettings::new(given, model) }
    }
}
