//! How many tokens the cache holds, and how its slots share them.

use lanefuse::PAGE_TOKENS;

use crate::architecture::ModelConfig;
use crate::generate::HostCacheLimits;

/// What the caches may hold.
#[derive(Clone, Copy)]
pub struct CacheBudget {
    /// How many requests run at once.
    pub slots: usize,
    /// The tokens that the slots share out.
    pub total: usize,
    /// Whether the user can set `total`, so that a remedy may lower it.
    pub is_adjustable: bool,
    /// Whether each slot may use all of `total`, and not only an equal part.
    pub is_unified: bool,
    /// The most tokens that the model takes.
    pub model_limit: usize,
    /// Whether requests may ask for their prompts' probabilities or embeddings, which takes memory in a pass.
    pub has_readouts: bool,
    /// What is kept on the host.
    pub host_caches: HostCacheLimits,
}

impl CacheBudget {
    /// Without a `ctx_size`, a model's own context is cut to this, since all of it seldom fits beside the weights.
    pub const DEFAULT_CONTEXT: usize = 16_384;

    /// For one request of `total` tokens.
    pub fn once(total: usize) -> Self {
        Self {
            slots: 1,
            total,
            is_adjustable: false,
            is_unified: true,
            model_limit: total,
            has_readouts: false,
            host_caches: HostCacheLimits::default(),
        }
    }

    /// For one conversation.
    pub fn for_chat(ctx_size: Option<usize>, config: &ModelConfig) -> Self {
        let host_caches = HostCacheLimits { snapshots: 2, ..HostCacheLimits::default() };
        let total = Self::total_for(ctx_size, config).min(config.max_positions);
        Self { is_adjustable: true, host_caches, ..Self::once(total) }
    }

    /// The tokens that the setting `ctx_size` stands for. Zero is the model's own limit.
    pub fn total_for(ctx_size: Option<usize>, config: &ModelConfig) -> usize {
        match ctx_size {
            None => config.max_positions.min(Self::DEFAULT_CONTEXT),
            Some(0) => config.max_positions,
            Some(tokens) => tokens,
        }
    }

    /// The most tokens of one request.
    pub fn context(&self) -> usize {
        self.share().min(self.model_limit)
    }

    /// The tokens of all requests together.
    pub fn capacity(&self) -> usize {
        let equal_parts = self.slots * self.context().next_multiple_of(PAGE_TOKENS);
        if self.is_unified { self.total.min(equal_parts) } else { equal_parts }
    }

    /// The tokens that one slot may have, if the model takes that many.
    pub fn share(&self) -> usize {
        if self.is_unified { self.total } else { self.total / self.slots }
    }
}
