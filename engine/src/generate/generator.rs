//! One sequence of token ids, without a tokenizer or a scheduler, as benchmarks need it.

use super::paged::{Feed, PagedModel};
use super::sampler::draw_tokens;
use super::{AdapterChoice, Layout, Sampler};
use crate::model::Model;
use crate::{Error, Result};

/// A model with the cache of one sequence.
pub struct Generator<'a> {
    paged: PagedModel<'a>,
    layout: Layout,
}

impl<'a> Generator<'a> {
    /// Has room for `context` tokens, and caches them in the model's own type.
    pub fn new(model: &'a Model, context: usize) -> Result<Self> {
        let layout = Layout::single(model, context);
        Ok(Self { paged: PagedModel::new(model, &layout, 0)?, layout })
    }

    /// Makes sure that [`forget_after`](Self::forget_after) can keep all the tokens that the cache has now.
    pub fn remember(&mut self) -> Result<()> {
        self.paged.remember(0)
    }

    /// Keeps at most the first `tokens` in the cache.
    pub fn forget_after(&mut self, tokens: usize) {
        self.paged.take_back(0, tokens);
    }

    /// The token that follows `tokens`. Only what differs from the tokens of the last call is computed.
    pub fn next(&mut self, tokens: &[u32], sampler: &Sampler) -> Result<u32> {
        let (length, context) = (tokens.len(), self.layout.context);
        if !(1..=context).contains(&length) || !self.paged.reserve(0, length, &[]) {
            return Err(Error::Setting(format!("the text has {length} tokens, and must have 1 to {context}")));
        }
        // The last token always runs, for its logits.
        self.forget_after(self.paged.shared(0, &tokens[..length - 1], &AdapterChoice::default()));
        loop {
            let start = self.paged.held(0);
            let end = length.min(start + self.layout.prompt_chunk);
            let feed = Feed {
                slot: 0,
                tokens: tokens[start..end].into(),
                draft_tokens: 0,
                wanted: usize::from(end == length),
            };
            let logits = self.paged.run(&[feed])?;
            if end == length {
                return Ok(draw_tokens(&logits, &[sampler.draw(tokens, &[])])?[0]);
            }
        }
    }
}
