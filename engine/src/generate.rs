//! Continues one sequence, a token at a time.

use lanefuse::internal::{CacheType, Random, Sampling, sample};
use lanefuse::{DType, Tensor};

use crate::model::{Cache, Model, Run};
use crate::{Error, Result};

/// A prompt goes through the model in pieces of this many tokens, which bounds the memory for its activations.
const PROMPT_CHUNK: usize = 512;

/// Draws tokens from logits.
#[derive(Clone, Debug)]
pub struct Sampler {
    settings: Sampling,
    /// How many of the latest tokens the penalties look at.
    window: usize,
    random: Random,
}

impl Sampler {
    /// The same seed gives the same draws.
    pub fn new(settings: Sampling, window: usize, seed: u64) -> Result<Self> {
        settings.validate()?;
        Ok(Self { settings, window, random: Random::new(seed) })
    }

    /// The settings for the draw that follows `tokens`.
    pub fn next_draw(&mut self, tokens: &[u32]) -> Sampling {
        // 24 bits, so that rounding to f32 cannot give 1.
        let uniform = (self.random.bits() >> 40) as f32 / (1 << 24) as f32;
        Sampling { recent: tokens[tokens.len().saturating_sub(self.window)..].into(), uniform, ..self.settings.clone() }
    }
}

/// A model with the cache of one sequence.
pub struct Generator<'a> {
    model: &'a Model,
    cache: Cache,
    pages: Vec<u32>,
    context: usize,
    /// The tokens whose keys and values the cache holds.
    cached: Vec<u32>,
}

impl<'a> Generator<'a> {
    /// Has room for `context` tokens, and caches them in the model's own type.
    pub fn new(model: &'a Model, context: usize) -> Result<Self> {
        let cache_type = match model.dtype() {
            DType::BF16 => CacheType::BF16,
            DType::F16 => CacheType::F16,
            _ => CacheType::F32,
        };
        let cache = Cache::new(model, context, [cache_type; 2])?;
        Ok(Self { model, pages: (0..cache.pages() as u32).collect(), cache, context, cached: Vec::new() })
    }

    /// Keeps only the first `tokens` in the cache.
    pub fn forget_after(&mut self, tokens: usize) {
        self.cached.truncate(tokens);
    }

    /// The token that follows `tokens`. Only what differs from the tokens of the last call is computed.
    pub fn next(&mut self, tokens: &[u32], sampler: &mut Sampler) -> Result<u32> {
        if tokens.is_empty() || tokens.len() > self.context {
            return Err(Error::Setting(format!(
                "the text has {} tokens, and must have 1 to {}",
                tokens.len(),
                self.context
            )));
        }
        let shared = self.cached.iter().zip(tokens).take_while(|(cached, token)| cached == token).count();
        // The last token always runs, for its logits.
        self.cached.truncate(shared.min(tokens.len() - 1));
        let mut logits = None;
        for chunk in tokens[self.cached.len()..].chunks(PROMPT_CHUNK) {
            let run = Run { pages: &self.pages, cached: self.cached.len(), tokens: chunk };
            let is_last = run.cached + chunk.len() == tokens.len();
            logits = Some(self.model.infer(&self.cache, &[run], &[chunk.len() as u32 - 1][..usize::from(is_last)])?);
            self.cached.extend(chunk);
        }
        let token = Tensor::empty(self.model.device(), DType::U32, &[1])?;
        sample(&logits.expect("there was a chunk"), &[sampler.next_draw(tokens)], &token)?;
        Ok(token.to_vec()?[0])
    }
}
