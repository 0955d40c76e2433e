//! What a model remembers of its sequences.
//!
//! Full attention keeps every token, in pages that any sequence may hold. The other layers keep a *state* for each slot:
//! sliding attention a ring of the latest tokens, and a delta net its memory. A state cannot go back far.

mod metadata;
mod saved;
mod snapshot;

use std::ops::Range;

use lanefuse::internal::Span;
use lanefuse::{CacheType, DType, KvCache, PAGE_TOKENS, Tensor};
pub use metadata::{AttentionLayer, AttentionMetadata};
pub use saved::Saved;
pub use snapshot::{SavedState, Snapshotter, StateParts};

use super::Model;
use crate::Result;
use crate::architecture::{Mixer, ModelConfig};

/// What a cache has room for.
#[derive(Clone, Copy, Debug)]
pub struct CacheSize {
    /// The sequences that have a state.
    pub slots: usize,
    /// The tokens of all of them together.
    pub tokens: usize,
    /// The most tokens of one.
    pub context: usize,
    /// The most new tokens of one in a pass.
    pub longest_run: usize,
    /// Of the keys, and of the values.
    pub types: [CacheType; 2],
}

/// Every layer's memory. Which sequence has which pages and which slot is the caller's business.
pub struct Cache {
    layers: Vec<Store>,
    pages: usize,
    ring: Option<Ring>,
}

enum Store {
    Paged(KvCache),
    Sliding(KvCache),
    Recurrent {
        history: Tensor,
        memory: Tensor,
    },
    /// The layer reads another's.
    Shared,
}

/// Each slot has `pages` of the sliding layers' caches to itself, and goes round and round them.
#[derive(Clone, Copy)]
struct Ring {
    window: usize,
    pages: usize,
}

impl Ring {
    /// A pass writes its tokens before it attends, so the first one's window must survive the last. If that is a whole
    /// context, the layers are better off with pages, which sequences can share.
    fn of(config: &ModelConfig, size: CacheSize) -> Option<Self> {
        let window = config.attentions().filter_map(|shape| shape.window).max()?;
        let pages = (window - 1 + size.longest_run).div_ceil(PAGE_TOKENS);
        (pages * PAGE_TOKENS < size.context).then_some(Self { window, pages })
    }
}

/// The next tokens of one sequence.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// Where its state is.
    pub slot: usize,
    /// Its pages, enough for these tokens too.
    pub pages: &'a [u32],
    /// How many of its tokens the cache holds already.
    pub cached: usize,
    /// The new ones.
    pub tokens: &'a [u32],
    /// How many of the last are draft tokens, which a recurrent state does not take in.
    pub draft_tokens: usize,
    /// The switchable adapters that it uses: each one's index, and a scale.
    pub adapters: &'a [(usize, f32)],
}

impl Run<'_> {
    pub(super) fn positions(&self) -> Range<usize> {
        self.cached..self.cached + self.tokens.len()
    }

    pub(super) fn span(&self) -> Span {
        let tokens = self.tokens.len();
        Span { tokens, state: Some(self.slot), resumes: self.cached > 0, kept: tokens - self.draft_tokens }
    }
}

impl Cache {
    /// Each layer's part is on that layer's device.
    pub fn new(model: &Model, size: CacheSize) -> Result<Self> {
        let (pages, ring, [keys, values]) =
            (size.tokens.div_ceil(PAGE_TOKENS), Ring::of(model.config(), size), size.types);
        let store = |(layer, mixer): (usize, &Mixer)| -> Result<Store> {
            let device = model.device_of(layer);
            Ok(match mixer {
                Mixer::Attention(shape) if shape.kv_source.is_some() => Store::Shared,
                Mixer::Attention(shape) => {
                    let cache =
                        |pages| KvCache::new(device, pages * PAGE_TOKENS, shape.kv_heads, shape.head_dim, keys, values);
                    match shape.window.and(ring) {
                        Some(ring) => Store::Sliding(cache(size.slots * ring.pages)?),
                        None => Store::Paged(cache(pages)?),
                    }
                }
                Mixer::DeltaNet(shape) => {
                    let states = |rows, width| Tensor::zeros(device, DType::F32, &[size.slots, rows, width]);
                    Store::Recurrent {
                        history: states(shape.conv_width - 1, shape.channels())?,
                        memory: states(shape.value_heads, shape.key_dim * shape.value_dim)?,
                    }
                }
            })
        };
        Ok(Self { layers: model.config().mixers.iter().enumerate().map(store).collect::<Result<_>>()?, pages, ring })
    }

    /// The number of pages.
    pub fn pages(&self) -> usize {
        self.pages
    }

    /// Whether slots have a state besides their pages.
    pub fn has_state(&self) -> bool {
        self.ring.is_some() || self.is_recurrent()
    }

    /// Whether a slot's state cannot go back at all.
    pub fn is_recurrent(&self) -> bool {
        self.layers.iter().any(|store| matches!(store, Store::Recurrent { .. }))
    }

    /// How many tokens the sequence has in the cache after the run.
    pub fn held_after(&self, run: &Run) -> usize {
        run.positions().end - if self.is_recurrent() { run.draft_tokens } else { 0 }
    }

    /// The fewest tokens that the sequence can go on from after the run, except none.
    pub fn earliest_after(&self, run: &Run) -> usize {
        let overwritten = |ring: Ring| run.positions().end.saturating_sub(ring.pages * PAGE_TOKENS);
        match self.ring {
            _ if self.is_recurrent() => self.held_after(run),
            Some(ring) if overwritten(ring) > 0 => overwritten(ring) + ring.window - 1,
            _ => 0,
        }
    }
}
