//! The settings that decide how much memory serving takes, and the nearest ones that fit.

use lanefuse::{CacheType, DType, QuantType};

use super::CacheBudget;
use crate::architecture::ModelConfig;
use crate::devices::{Room, split_change};
use crate::files::{ModelFolder, SwitchableAdapter};
use crate::generate::{Layout, Service, ServingPlan};
use crate::hub::Quantisation;
use crate::model::{Blueprint, Gradients, Lora, Portion, Source, Split};
use crate::{Change, Remedy, Result};

/// A context is shortened by whole steps of this for each slot.
const CONTEXT_STEP: usize = 256;
const SMALL_CHUNK: usize = 128;
/// The largest first.
const WEIGHT_TYPES: [QuantType; 12] = {
    use QuantType::*;
    [Q8_0, Q6_K, Q5_K, Q4_K, IQ4_XS, Q3_K, IQ3_XXS, Q2_K, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S]
};

#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub room: &'a Room,
    pub config: &'a ModelConfig,
    pub lora: Option<Lora<'a>>,
    pub switchable: &'a [SwitchableAdapter],
    pub split: Split,
    pub draft: Option<(&'a ModelConfig, Split)>,
    pub draft_tokens: usize,
    pub dtype: DType,
    pub cache_types: [CacheType; 2],
    pub prompt_chunk: usize,
    pub budget: CacheBudget,
}

impl<'a> Setup<'a> {
    pub fn service(&self) -> Service<'a> {
        let Self { draft_tokens, dtype, cache_types, prompt_chunk, budget, .. } = *self;
        let (positions, source, gradients) = (budget.context(), Source::Blank, Gradients::None);
        let blueprint =
            |config, lora, switchable| Blueprint { config, dtype, positions, source, lora, switchable, gradients };
        let (slots, capacity, host_caches) = (budget.slots, budget.capacity(), budget.host_caches);
        Service {
            target: (blueprint(self.config, self.lora, self.switchable), self.split),
            draft: self.draft.map(|(config, split)| (blueprint(config, None, &[]), split)),
            draft_tokens,
            has_readouts: budget.has_readouts,
            layout: Layout {
                slots,
                context: positions,
                capacity,
                prompt_chunk,
                readout_rows: 1,
                cache_types,
                host_caches,
            },
        }
    }

    /// Its memory, with the layers divided so that they fit, if they can be.
    pub fn plan(&self) -> Result<ServingPlan> {
        let measure = |portions: &[Portion]| {
            let plan = self.service().measure(portions)?;
            let needs = plan.needs();
            Ok((plan, needs))
        };
        self.room.balance(self.config.layers().saturating_sub(self.split.host_layers), measure)
    }

    /// Each change that makes it fit alone or, failing that, the first combination that does.
    pub fn remedies(&self) -> Result<Vec<Remedy>> {
        let smallest = self.with_small_cache().with_small_passes().with_one_slot();
        let shortest = smallest.with_total(smallest.shortest_total());
        let alone = [Some(self.with_small_cache()), self.shortened()?, self.offloaded()?];
        let mut fitting = Vec::from_iter(self.other_shares()?);
        for setup in alone.into_iter().flatten().chain([self.with_small_passes(), self.with_one_slot()]) {
            fitting.extend(self.remedy(&setup)?);
        }
        if fitting.is_empty() {
            let together = [smallest.shortened()?, smallest.offloaded()?, shortest.offloaded()?];
            let first = [smallest].into_iter().chain(together.into_iter().flatten());
            fitting.extend(first.filter_map(|setup| self.remedy(&setup).transpose()).next().transpose()?);
        }
        Ok(fitting)
    }

    fn fitting_plan(&self) -> Result<Option<ServingPlan>> {
        Ok(Some(self.plan()?).filter(|plan| plan.fits(self.room)))
    }

    /// Shares of the layers that fit, in place of given ones.
    fn other_shares(&self) -> Result<Option<Remedy>> {
        let plan = Setup { room: &self.room.by_memory(), ..*self }.fitting_plan()?;
        let Some(plan) = plan else { return Ok(None) };
        let change = split_change(plan.devices.iter().map(|share| share.layers));
        Ok(change.map(|change| Remedy { changes: vec![change], total_bytes: plan.largest_need() }))
    }

    fn remedy(&self, other: &Self) -> Result<Option<Remedy>> {
        let changes = self.changes_to(other);
        Ok(other.fitting_plan()?.map(|plan| Remedy { changes, total_bytes: plan.largest_need() }))
    }

    pub fn changes_to(&self, other: &Self) -> Vec<Change> {
        let settings = |setup: &Self| {
            [
                Change::set("n_cpu_moe", setup.split.host_expert_layers),
                Change::set("n_gpu_layers", setup.config.layers() - setup.split.host_layers),
                Change::set("cache_type_k", setup.cache_types[0]),
                Change::set("cache_type_v", setup.cache_types[1]),
                Change::set("ubatch_size", setup.prompt_chunk),
                Change::set("parallel", setup.budget.slots),
                Change::set("ctx_size", setup.budget.total),
            ]
        };
        settings(other).into_iter().filter(|change| !settings(self).contains(change)).collect()
    }

    fn with_small_cache(self) -> Self {
        let has_blocks = self.config.attentions().all(|shape| shape.head_dim.is_multiple_of(32));
        let small = |given| if has_blocks && given != CacheType::Q4_0 { CacheType::Q8_0 } else { given };
        Self { cache_types: self.cache_types.map(small), ..self }
    }

    fn with_small_passes(self) -> Self {
        Self { prompt_chunk: self.prompt_chunk.min(SMALL_CHUNK), ..self }
    }

    fn with_one_slot(mut self) -> Self {
        self.budget.slots = 1;
        self
    }

    fn with_total(mut self, total: usize) -> Self {
        self.budget.total = total;
        self
    }

    fn shortest_total(&self) -> usize {
        let CacheBudget { total, slots, is_unified, is_adjustable, .. } = self.budget;
        if is_adjustable { total.min(CONTEXT_STEP * if is_unified { 1 } else { slots }) } else { total }
    }

    /// With the longest context that fits.
    fn shortened(self) -> Result<Option<Self>> {
        let (step, most) = (self.shortest_total(), self.budget.total.min(self.budget.capacity()));
        let is_too_long = |steps| Ok(self.with_total(steps * step).fitting_plan()?.is_none());
        let steps = first_of(1..most.div_ceil(step), is_too_long)?.unwrap_or(most.div_ceil(step)) - 1;
        Ok((steps > 0).then(|| self.with_total(steps * step)))
    }

    /// With the split that leaves most on the devices, if any fits. Experts go first, since a token reads few of them,
    /// and then whole layers.
    pub fn offloaded(self) -> Result<Option<Self>> {
        let with_experts =
            self.config.feed_forwards.iter().rposition(|of| of.experts().is_some()).map_or(0, |last| last + 1);
        // Layers that share keys and values go together.
        let whole = |layers| if self.config.can_split_at(layers) { layers } else { self.config.layers() };
        let after = |step: usize| Self {
            split: Split {
                host_expert_layers: step.min(with_experts),
                host_layers: whole(step.saturating_sub(with_experts)),
            },
            ..self
        };
        let steps = if self.room.main().target().is_some() { with_experts + self.config.layers() } else { 0 };
        // The first step is tried alone, since streaming experts takes memory of its own.
        let fits_device = |step| Ok(self.room.holds(&after(step).plan()?.needs()));
        let step = if fits_device(0)? { 0 } else { first_of(1..steps + 1, fits_device)?.unwrap_or(steps) };
        Ok(after(step).fitting_plan()?.map(|_| after(step)))
    }

    /// The largest weights that fit: one of the `published` files, or if there are none, a type.
    pub fn smaller_weights(&self, published: &[Quantisation]) -> Result<Option<Remedy>> {
        let fitting = |config: &ModelConfig, change: Change| {
            let plan = Setup { config, ..*self }.fitting_plan().transpose()?;
            Some(plan.map(|plan| Remedy { changes: vec![change], total_bytes: plan.largest_need() }))
        };
        if published.is_empty() {
            let in_type = |kind| fitting(&self.config.in_quant_type(kind), Change::WeightType(kind));
            return WEIGHT_TYPES.into_iter().find_map(in_type).transpose();
        }
        let supplies = self.room.supplies.iter().map(|supply| supply.device);
        let most_bytes = supplies.fold(self.plan()?.host.weights, usize::saturating_add) as u64;
        // A file whose header is refused, as for a type that is not supported, is no remedy.
        let mut candidates = published.iter().rev().filter(|file| file.bytes <= most_bytes);
        let of_file = |file: &Quantisation| {
            fitting(ModelFolder::open_header(&file.id).ok()?.config(), Change::set("model", &file.id))
        };
        candidates.find_map(of_file).transpose()
    }
}

/// Binary search for the first value in `range` that passes.
fn first_of(range: std::ops::Range<usize>, passes: impl Fn(usize) -> Result<bool>) -> Result<Option<usize>> {
    let (mut low, mut high) = (range.start, range.end);
    while low < high {
        let middle = low.midpoint(high);
        if passes(middle)? { high = middle } else { low = middle + 1 }
    }
    Ok((low < range.end).then_some(low))
}
