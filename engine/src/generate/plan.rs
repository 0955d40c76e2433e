//! How much memory serving takes, and which part of a model has to stay on the host. As in training there is no formula:
//! the model, its cache and its largest passes run on a dry twin of the device.

use std::fmt;

use lanefuse::Device;
use lanefuse::internal::{PAGE_TOKENS, set_aside};

use super::layout::{Keep, Layout, longest_step};
use super::sampler::{Sampler, draw_tokens};
use crate::Result;
use crate::memory::{Bytes, Supply, activation_bytes, conversion_bytes, counting_twin};
use crate::model::{Blueprint, Cache, Model, Run, Source, Split, StateParts};

/// What a scheduler is to run.
#[derive(Clone, Copy)]
pub struct Service<'a> {
    /// Where.
    pub device: &'a Device,
    /// The model. Its source is not looked at.
    pub target: (Blueprint<'a>, Split),
    /// The draft model.
    pub draft: Option<(Blueprint<'a>, Split)>,
    /// The most guesses that it makes in a step.
    pub guesses: usize,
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

    /// Cuts what a layout keeps on the host to what is to spare there: half of it for parked conversations, and a
    /// quarter for snapshots and their pinned memory.
    pub fn affordable(&self, layout: &Layout, supply: &Supply) -> Keep {
        let (keep, spare) = (layout.keep, supply.host_beside(self.device.total).saturating_sub(self.host.total));
        let for_snapshots = (spare / 4).saturating_sub(self.pinned_bytes);
        let snapshots = for_snapshots.checked_div(layout.slots * self.snapshot_bytes).unwrap_or(0);
        Keep { snapshots: keep.snapshots.min(snapshots), parked_bytes: keep.parked_bytes.min(spare / 2), ..keep }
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
            let (before, cache) = (in_use(), Cache::new(&model, layout.cache_size(self.guesses))?);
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

    /// The split of the target that leaves most on the device, if any fits. Experts go first, since a token reads few
    /// of them, and then whole layers.
    pub fn least_split(&self, supply: &Supply) -> Result<Option<(Split, ServingPlan)>> {
        let config = self.target.0.config;
        let with_experts =
            config.feed_forwards.iter().rposition(|of| of.experts().is_some()).map_or(0, |last| last + 1);
        let split = |step: usize| Split {
            host_expert_layers: step.min(with_experts),
            host_layers: step.saturating_sub(with_experts),
        };
        let measure = |step| Self { target: (self.target.0, split(step)), ..*self }.measure();
        let steps = if self.device.target().is_some() { with_experts + config.layers() } else { 0 };
        // The first step is tried alone, since streaming experts takes memory of its own.
        let has_room = |step| Ok(measure(step)?.device.total <= supply.device);
        let step = if has_room(0)? { 0 } else { first_of(1..steps + 1, has_room)?.unwrap_or(steps) };
        let plan = measure(step)?;
        Ok(plan.fits(supply).then_some((split(step), plan)))
    }

    /// Runs passes at the end of a full context: every slot's reply, with prompts of several lengths in the first's place.
    fn rehearse(&self, model: &Model, cache: &Cache) -> Result<()> {
        let Layout { slots, context, prompt_chunk, .. } = self.layout;
        let (pages, tokens) = (vec![0; context.div_ceil(PAGE_TOKENS)], vec![0; context]);
        let step = (if cache.is_recurrent() { longest_step(self.guesses) } else { self.guesses + 1 }).min(context);
        let run =
            |slot, length| Run { slot, pages: &pages, cached: context - length, tokens: &tokens[..length], guesses: 0 };
        let prompts = std::iter::successors(Some(prompt_chunk.min(context)), |length| Some(length / 4));
        let passes = prompts.take_while(|&length| length > step).chain([step]).map(|first| (slots, first));
        for (slots, first) in passes.chain([(1, step), (1, 1)]) {
            let runs = Vec::from_iter((0..slots).map(|slot| run(slot, if slot == 0 { first } else { step })));
            let rows = slots * (self.guesses + 1);
            let logits = model.infer(cache, &runs, &vec![0; rows])?;
            // Requests that read their logits draw from a copy.
            draw_tokens(&logits.to_dtype(logits.dtype())?, &vec![Sampler::greedy().draw(&[], &[]); rows])?;
        }
        Ok(())
    }
}

/// The first of `range` that passes a test which all later ones pass too.
pub fn first_of(range: std::ops::Range<usize>, passes: impl Fn(usize) -> Result<bool>) -> Result<Option<usize>> {
    let (mut low, mut high) = (range.start, range.end);
    while low < high {
        let middle = low.midpoint(high);
        if passes(middle)? { high = middle } else { low = middle + 1 }
    }
    Ok((low < range.end).then_some(low))
}
