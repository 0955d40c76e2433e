//! How many tokens the cache holds, and how its slots share them.

use lanefuse::internal::PAGE_TOKENS;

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
    /// What is kept on the host.
    pub host_caches: HostCacheLimits,
}

impl CacheBudget {
    /// For one request of `total` tokens.
    pub fn once(total: usize) -> Self {
        Self {
            slots: 1,
            total,
            is_adjustable: false,
            is_unified: true,
            model_limit: total,
            host_caches: HostCacheLimits::default(),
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
