//! How a scheduler spends memory.

use lanefuse::CacheType;

use crate::model::{CacheSize, Model};

/// What a scheduler has room for.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// How many requests run at once. Others wait.
    pub slots: usize,
    /// The most tokens of one prompt and its reply.
    pub context: usize,
    /// The tokens that the cache holds: at least `context`. When it is full, later requests pause for earlier ones.
    pub capacity: usize,
    /// The most prompt tokens in a pass, which bounds its memory and the pause between other replies' tokens.
    pub prompt_chunk: usize,
    /// How many tokens of a [`Readout`](super::Readout) go through the head at a time, which bounds the memory of their logits.
    pub readout_rows: usize,
    /// Of the keys, and of the values.
    pub cache_types: [CacheType; 2],
    /// What is kept on the host.
    pub host_caches: HostCacheLimits,
}

/// What is kept in the host's memory, so that later prompts need not be read again. The default is nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostCacheLimits {
    /// The most snapshots of a slot's sliding and recurrent state.
    pub snapshots: usize,
    /// One is taken after so many tokens without any, besides those near a prompt's start and end. Never, if 0.
    pub snapshot_step: usize,
    /// The room for conversations that had to leave the device.
    pub prompt_cache_bytes: usize,
}

impl Layout {
    /// For one request at a time, cached in the model's own type.
    pub fn single(model: &Model, context: usize) -> Self {
        let cache_types = [CacheType::of(model.dtype()); 2];
        Self {
            slots: 1,
            context,
            capacity: context,
            prompt_chunk: 512,
            readout_rows: 1,
            cache_types,
            host_caches: HostCacheLimits::default(),
        }
    }

    /// For a draft model, which is quick enough to read a swapped-out conversation again.
    pub(super) fn for_draft(self, draft: &Model) -> Self {
        Self {
            cache_types: [CacheType::of(draft.dtype()); 2],
            host_caches: HostCacheLimits { prompt_cache_bytes: 0, ..self.host_caches },
            ..self
        }
    }

    /// With up to `draft_tokens` in a step.
    pub(super) fn cache_size(&self, draft_tokens: usize) -> CacheSize {
        let longest_run = self.prompt_chunk.max(longest_step(draft_tokens)).min(self.context);
        CacheSize {
            slots: self.slots,
            tokens: self.capacity,
            context: self.context,
            longest_run,
            types: self.cache_types,
        }
    }
}

/// The most tokens of one reply in a pass: the last token and the draft tokens, and before them, for a recurrent model, the
/// accepted draft tokens of the step before.
pub(super) fn longest_step(draft_tokens: usize) -> usize {
    2 * draft_tokens + 1
}
