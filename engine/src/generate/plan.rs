//! How much memory serving takes. As in training there is no formula:
//! the model, its cache and its largest passes run on a dry twin of the device.

use std::fmt;

use lanefuse::internal::set_aside;
use lanefuse::{Device, PAGE_TOKENS};

use super::layout::{HostCacheLimits, Layout, longest_step};
use super::sampler::{Sampler, draw_tokens};
use crate::memory::{Supply, activation_bytes, conversion_bytes, counting_twin};
use crate::model::{Blueprint, Cache, Model, Run, Source, Split, StateParts};
use crate::{Bytes, Result};

/// What a scheduler is to run.
#[derive(Clone, Copy)]
pub struct Service<'a> {
    /// Where.
    pub device: &'a Device,
    /// The model. Its source is not looked at.
    pub target: (Blueprint<'a>, Split),
    /// The draft model.
    pub draft: Option<(Blueprint<'a>, Split)>,
    /// The most draft tokens that it makes in a step.
    pub draft_tokens: usize,
    /// Their caches.
    pub layout: Layout,
}

/// The memory of a service in one place.
#[derive(Clone, Copy, Debug, Default)]
pub struct Share {
    /// The models' weights.
    pub weights: usize,
    /// Their keys, values and recurrent states.
    pub cache: usize,
    /// Those, tables, adapters and the largest pass's activations.
    pub total: usize,
}

/// The memory of a service.
#[derive(Clone, Copy, Debug, Default)]
pub struct ServingPlan {
    /// On the device, even if that is the CPU.
    pub device: Share,
    /// Beside it on the host, without what is only kept to save time.
    pub host: Share,
    /// The most that one snapshot of each model takes.
    pub snapshot_bytes: usize,
    /// The pinned memory that snapshots pass through, if any are kept.
    pinned_bytes: usize,
}

impl ServingPlan {
    /// Whether there is room for it.
    pub fn fits(&self, supply: &Supply) -> bool {
        self.device.total <= supply.device && self.host.total <= supply.host_beside(self.device.total)
    }

    /// Limits a layout's host caches to the host's spare memory: half of it for swapped-out conversations, and a
    /// quarter for snapshots and their pinned memory.
    pub fn affordable(&self, layout: &Layout, supply: &Supply) -> HostCacheLimits {
        let (host_caches, spare) =
            (layout.host_caches, supply.host_beside(self.device.total).saturating_sub(self.host.total));
        let for_snapshots = (spare / 4).saturating_sub(self.pinned_bytes);
        let snapshots = for_snapshots.checked_div(layout.slots * self.snapshot_bytes).unwrap_or(0);
        HostCacheLimits {
            snapshots: host_caches.snapshots.min(snapshots),
            prompt_cache_bytes: host_caches.prompt_cache_bytes.min(spare / 2),
            ..host_caches
        }
    }

    /// Takes the device's memory. This must come before the models are made.
    pub fn reserve(&self, device: &Device) -> Result<()> {
        Ok(set_aside(device, self.device.total)?)
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [total, weights, cache] = [self.total, self.weights, self.cache].map(Bytes);
        write!(
            f,
            "{total} (weights {weights}, cache {cache}, the rest {})",
            Bytes(self.total - self.weights - self.cache)
        )
    }
}

impl Service<'_> {
    /// Plans its memory, without loading any weights.
    pub fn measure(&self) -> Result<ServingPlan> {
        let (twin, mut plan) = (counting_twin(self.device)?, ServingPlan::default());
        let (mut held, mut conversion) = (Vec::new(), 0);
        for (index, (blueprint, split)) in [self.target].into_iter().chain(self.draft).enumerate() {
            let model = Model::split(&twin, Blueprint { source: Source::Blank, ..blueprint }, split)?;
            let layout = if index == 0 { self.layout } else { self.layout.for_draft(&model) };
            let in_use =
                || [Some(&twin), model.host()].map(|device| device.map_or(0, |device| device.memory_use().in_use));
            let (before, cache) = (in_use(), Cache::new(&model, layout.cache_size(self.draft_tokens))?);
            let weights = model.weight_bytes();
            plan.device.weights += weights.device;
            plan.device.cache += in_use()[0] - before[0];
            plan.host.weights += weights.host_layers + weights.host_experts;
            plan.host.cache += in_use()[1] - before[1];
            let states = StateParts::of(&cache)?;
            plan.snapshot_bytes += states.bytes();
            plan.pinned_bytes += if twin.target().is_some() { states.pinned_bytes() } else { 0 };
            conversion = conversion.max(conversion_bytes(blueprint.config));
            held.push((model, cache));
        }
        let lasting = twin.memory_use().in_use;
        for (model, cache) in &held {
            self.rehearse(model, cache)?;
            plan.host.total += model.weight_bytes().host_experts + model.host().map_or(0, |cpu| cpu.memory_use().peak);
        }
        // Weights are converted before the cache is there.
        plan.device.total =
            lasting + activation_bytes(&twin, lasting).max(conversion.saturating_sub(plan.device.cache));
        Ok(plan)
    }

    /// Runs passes at the end of a full context: every slot's reply, with prompts of several lengths in the first's place.
    fn rehearse(&self, model: &Model, cache: &Cache) -> Result<()> {
        let Layout { slots, context, prompt_chunk, .. } = self.layout;
        let (pages, tokens) = (vec![0; context.div_ceil(PAGE_TOKENS)], vec![0; context]);
        let step =
            (if cache.is_recurrent() { longest_step(self.draft_tokens) } else { self.draft_tokens + 1 }).min(context);
        let run = |slot, length| Run {
            slot,
            pages: &pages,
            cached: context - length,
            tokens: &tokens[..length],
            draft_tokens: 0,
        };
        let prompts = std::iter::successors(Some(prompt_chunk.min(context)), |length| Some(length / 4));
        let passes = prompts.take_while(|&length| length > step).chain([step]).map(|first| (slots, first));
        for (slots, first) in passes.chain([(1, step), (1, 1)]) {
            let runs = Vec::from_iter((0..slots).map(|slot| run(slot, if slot == 0 { first } else { step })));
            let rows = slots * (self.draft_tokens + 1);
            let logits = model.infer(cache, &runs, &vec![0; rows])?;
            // Requests that read their logits draw from a copy.
            draw_tokens(&logits.to_dtype(logits.dtype())?, &vec![Sampler::greedy().draw(&[], &[]); rows])?;
        }
        Ok(())
    }
}
