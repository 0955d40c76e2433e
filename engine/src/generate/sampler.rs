//! The settings of each draw, and the probabilities behind it.

use lanefuse::internal::Random;
use lanefuse::{DType, Draw, Sample, Sampling, Tensor};

use crate::{Error, Result};

/// Draws tokens from logits.
///
/// A draw's random number depends only on the seed and the token's position. So a reply is the same whatever shares
/// its batch, and however many positions one step looks at.
#[derive(Clone, Debug)]
pub struct Sampler {
    settings: Sampling,
    /// How many of the latest tokens the penalties look at.
    window: usize,
    seed: u64,
}

impl Sampler {
    /// The same seed gives the same draws.
    pub fn new(settings: Sampling, window: usize, seed: u64) -> Result<Self> {
        settings.validate().map_err(|cause| Error::Setting(cause.to_string()))?;
        Ok(Self { settings, window, seed })
    }

    /// Always takes the likeliest token.
    pub fn greedy() -> Self {
        Self { settings: Sampling::greedy(), window: 0, seed: 0 }
    }

    /// For one of several replies to a prompt. As in llama-server, their seeds count up from the first's.
    pub fn for_choice(&self, index: usize) -> Self {
        Self { seed: self.seed.wrapping_add(index as u64), ..*self }
    }

    /// The draw that follows `tokens` and then `draft_tokens`.
    pub(super) fn draw(&self, tokens: &[u32], draft_tokens: &[u32]) -> Draw {
        self.nth_draw(tokens, draft_tokens, 0)
    }

    /// A second draw after `tokens`, which has nothing to do with the first.
    pub(super) fn redraw(&self, tokens: &[u32]) -> Draw {
        self.nth_draw(tokens, &[], 1)
    }

    /// Each position has two random numbers.
    fn nth_draw(&self, tokens: &[u32], draft_tokens: &[u32], nth: usize) -> Draw {
        let position = tokens.len() + draft_tokens.len();
        let recent = tokens.iter().chain(draft_tokens).skip(position.saturating_sub(self.window));
        Draw::new(self.settings, self.uniform(2 * position + nth)).recent(recent.copied())
    }

    fn uniform(&self, index: usize) -> f32 {
        // 24 bits, so that rounding to f32 cannot give 1.
        (Random::stream(self.seed, index as u64).bits() >> 40) as f32 / (1 << 24) as f32
    }
}

/// One token for each row of `logits`, which this may overwrite.
pub(super) fn draw_tokens(logits: &Tensor, draws: &[Draw]) -> Result<Vec<u32>> {
    let tokens = Tensor::empty(logits.device(), DType::U32, &[draws.len()])?;
    Sample::new(logits, draws).run(&tokens)?;
    Ok(tokens.to_vec()?)
}

/// The model's own probabilities, before any bias, penalty or temperature, as natural logarithms.
#[derive(Clone, Debug)]
pub struct Logprobs {
    /// Of the token that was drawn.
    pub drawn: f32,
    /// The likeliest tokens, in order.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    pub(super) fn new(logits: &[f32], drawn: u32, count: usize) -> Self {
        let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let log_sum = logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
        let logprob = |token: u32| logits[token as usize] - best - log_sum;
        let likeliest_first = |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
        let mut top = Vec::from_iter(0..logits.len() as u32);
        if count < top.len() {
            top.select_nth_unstable_by(count, likeliest_first);
            top.truncate(count);
        }
        top.sort_unstable_by(likeliest_first);
        Self { drawn: logprob(drawn), top: top.iter().map(|&token| (token, logprob(token))).collect() }
    }
}
