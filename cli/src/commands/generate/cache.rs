//! The flags that say how much the cache holds.

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use lanefuse_engine::architecture::ModelConfig;
use lanefuse_engine::generate::HostCacheLimits;
use lanefuse_engine::loader::CacheBudget;

/// The slots that share the whole context when `--parallel` is not given.
const DEFAULT_SLOTS: usize = 4;
const DEFAULT_SNAPSHOTS: u16 = 16;
const DEFAULT_SNAPSHOT_STEP: i64 = 4096;

#[derive(Args)]
pub struct CacheFlags {
    /// The tokens in the cache; 0 for the model's own limit [default: that, up to 16384]
    #[arg(long, short, value_name = "N")]
    ctx_size: Option<usize>,
    /// The slots, among which the context is shared out [default: 4, with --kv-unified]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = value_parser!(i64).range(-1..=256))]
    parallel: Option<i64>,
    /// Let each slot use the whole context; later requests pause while it is full
    #[arg(long, overrides_with = "no_kv_unified")]
    kv_unified: bool,
    /// Give each slot an equal part of the context
    #[arg(long)]
    no_kv_unified: bool,
    /// The host's memory for conversations that had to leave the device; 0 for none, -1 for what is to spare
    #[arg(long, value_name = "MiB", default_value_t = 8192, allow_negative_numbers = true)]
    #[arg(value_parser = value_parser!(i64).range(-1..=1 << 30))]
    cache_ram: i64,
    /// The most snapshots of a slot's sliding and recurrent state
    #[arg(long, visible_alias = "swa-checkpoints", value_name = "N", default_value_t = DEFAULT_SNAPSHOTS)]
    ctx_checkpoints: u16,
    /// Take one after so many tokens without any, besides those near a prompt's start and end; 0 for never
    #[arg(long, visible_alias = "checkpoint-every-n-tokens", value_name = "N", default_value_t = DEFAULT_SNAPSHOT_STEP)]
    #[arg(allow_negative_numbers = true, value_parser = value_parser!(i64).range(-1..))]
    checkpoint_min_step: i64,
}

impl CacheFlags {
    pub fn budget(&self, config: &ModelConfig) -> Result<CacheBudget> {
        let given = self.parallel.filter(|&slots| slots > 0).map(|slots| slots as usize);
        let (slots, total) = (given.unwrap_or(DEFAULT_SLOTS), CacheBudget::total_for(self.ctx_size, config));
        let host_caches = HostCacheLimits {
            snapshots: self.ctx_checkpoints.into(),
            snapshot_step: self.checkpoint_min_step.max(0) as usize,
            prompt_cache_bytes: usize::try_from(self.cache_ram).map_or(usize::MAX, |mebibytes| mebibytes << 20),
        };
        let is_unified = self.kv_unified || (given.is_none() && !self.no_kv_unified);
        let budget = CacheBudget {
            slots,
            total,
            is_unified,
            model_limit: config.max_positions,
            is_adjustable: true,
            has_readouts: true,
            host_caches,
        };
        ensure!(budget.share() >= 2, "a context of {total} leaves no room in each of {slots} slots; raise --ctx-size");
        if budget.share() > budget.model_limit {
            tracing::warn!(
                "each slot gets {} tokens and not {}, since the model takes no more",
                budget.model_limit,
                budget.share()
            );
        }
        Ok(budget)
    }
}
