//! The settings of one reply.

use crate::files::SamplingDefaults;
use crate::generate::{Request, SamplingSettings, random_seed};
use crate::{Error, Result};

/// How long a reply may be, and how its tokens are drawn.
///
/// The sampling settings mean what they do in llama.cpp, and apply in the order in which they stand here. Each default is
/// the model's own if its files give one, and otherwise as shown. A value without meaning is refused when the reply starts.
///
/// ```
/// # use lanefuse_engine::ReplyOptions;
/// let greedy = ReplyOptions::new().temperature(0.0).max_tokens(100);
/// let repeatable = ReplyOptions::new().top_p(0.9).seed(1);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ReplyOptions {
    max_tokens: Option<usize>,
    sampling: SamplingDefaults,
    seed: Option<u64>,
}

impl ReplyOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tokens to generate, thoughts included. By default only the context limits them.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// Makes the latest tokens less likely to come again; 1, the default, changes nothing.
    pub fn repeat_penalty(mut self, penalty: f32) -> Self {
        self.sampling.repeat_penalty = Some(penalty);
        self
    }

    /// Keeps this many of the likeliest tokens; 0 keeps all. The default is 40.
    pub fn top_k(mut self, tokens: usize) -> Self {
        self.sampling.top_k = Some(tokens.try_into().unwrap_or(i64::MAX));
        self
    }

    /// Keeps the fewest tokens that hold this much probability; 1 keeps all. The default is 0.95.
    pub fn top_p(mut self, probability: f32) -> Self {
        self.sampling.top_p = Some(probability);
        self
    }

    /// Keeps the tokens that are at least this likely, relative to the likeliest; 0 keeps all. The default is 0.05.
    pub fn min_p(mut self, ratio: f32) -> Self {
        self.sampling.min_p = Some(ratio);
        self
    }

    /// Divides the logits; at 0 or less the likeliest token is always taken. The default is 0.8.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.sampling.temperature = Some(temperature);
        self
    }

    /// Makes the draws repeatable. By default each reply has a new seed.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// For a model that has these sampling settings of its own.
    pub(crate) fn request(&self, prompt: Vec<u32>, model: SamplingDefaults) -> Result<Request> {
        for (name, value) in [("top_p", self.sampling.top_p), ("min_p", self.sampling.min_p)] {
            if let Some(value) = value.filter(|value| !(0.0..=1.0).contains(value)) {
                return Err(Error::Setting(format!("{name} must be from 0 to 1, but is {value}")));
            }
        }
        let sampler =
            SamplingSettings::new(self.sampling, model).sampler_with(self.seed.unwrap_or_else(random_seed))?;
        Ok(Request::new(prompt, self.max_tokens.unwrap_or(usize::MAX), sampler))
    }
}
