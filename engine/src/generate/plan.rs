//! How much memory serving takes. As in training there is no formula:
//! the model, its cache and its largest passes run on a dry twin of each device.

use std::fmt;

use lanefuse::PAGE_TOKENS;

use super::layout::{HostCacheLimits, Layout, longest_step};
use super::readout;
use super::sampler::{Sampler, draw_tokens};
use crate::devices::Room;
use crate::memory::{activation_bytes, conversion_bytes, counting_twins};
use crate::model::{Blueprint, Cache, Model, Portion, Run, Source, Split, StateParts};
use crate::{Bytes, Result};

/// More rows of a readout at a time would save little.
const MAX_READOUT_ROWS: usize = 32;

/// What a scheduler is to run.
#[derive(Clone, Copy)]
pub struct Service<'a> {
    /// The model. Its source is not looked at.
    pub target: (Blueprint<'a>, Split),
    /// The draft model, which is on the last device alone.
    pub draft: Option<(Blueprint<'a>, Split)>,
    /// The most draft tokens in a step, from that model or from n-grams.
    pub draft_tokens: usize,
    /// Whether requests may ask for a [`Readout`](super::Readout).
    pub has_readouts: bool,
    /// Their caches.
    pub layout: Layout,
}

/// The memory of a service in one place.
#[derive(Clone, Copy, Debug, Default)]
pub struct Share {
    /// How many of the model's layers are there.
    pub layers: usize,
    /// The models' weights.
    pub weights: usize,
    /// Their keys, values and recurrent states.
    pub cache: usize,
    /// Those, tables, adapters and the largest pass's activations.
    pub total: usize,
}

/// The memory of a service.
#[derive(Clone, Debug, Default)]
pub struct ServingPlan {
    /// How the layers are divided among the devices.
    pub portions: Vec<Portion>,
    /// On each of those, even if that is the CPU.
    pub devices: Vec<Share>,
    /// Beside them on the host, without what is only kept to save time.
    pub host: Share,
    /// The most that one snapshot of each model takes.
    pub snapshot_bytes: usize,
    /// The [`Layout::readout_rows`] that fit in this memory. It is never made larger for them.
    pub readout_rows: usize,
    /// The pinned memory that snapshots pass through, if any are kept.
    pinned_bytes: usize,
}

impl ServingPlan {
    /// The bytes on each device.
    pub fn needs(&self) -> Vec<usize> {
        self.devices.iter().map(|share| share.total).collect()
    }

    /// The most bytes on one device.
    pub(crate) fn largest_need(&self) -> usize {
        self.needs().into_iter().max().unwrap_or(0)
    }

    /// Whether there is room for it.
    pub fn fits(&self, room: &Room) -> bool {
        room.holds(&self.needs()) && self.host.total <= room.host_beside(&self.needs())
    }

    /// Limits a layout's host caches to the host's spare memory: half of it for swapped-out conversations, and a
    /// quarter for snapshots and their pinned memory.
    pub fn affordable(&self, layout: &Layout, room: &Room) -> HostCacheLimits {
        let (host_caches, spare) =
            (layout.host_caches, room.host_beside(&self.needs()).saturating_sub(self.host.total));
        let for_snapshots = (spare / 4).saturating_sub(self.pinned_bytes);
        let snapshots = for_snapshots.checked_div(layout.slots * self.snapshot_bytes).unwrap_or(0);
        HostCacheLimits {
            snapshots: host_caches.snapshots.min(snapshots),
            prompt_cache_bytes: host_caches.prompt_cache_bytes.min(spare / 2),
            ..host_caches
        }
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
    /// Plans its memory on `portions`, without loading any weights.
    pub fn measure(&self, portions: &[Portion]) -> Result<ServingPlan> {
        let (twins, devices) = (counting_twins(portions)?, vec![Share::default(); portions.len()]);
        let mut plan = ServingPlan { portions: portions.into(), devices, readout_rows: 1, ..ServingPlan::default() };
        let (main, mut held, mut conversion) = (&twins[twins.len() - 1].device, Vec::new(), 0);
        let in_use = || Vec::from_iter(twins.iter().map(|twin| twin.device.memory_use().in_use));
        for (index, (blueprint, split)) in [self.target].into_iter().chain(self.draft).enumerate() {
            let (blueprint, is_target) = (Blueprint { source: Source::Blank, ..blueprint }, index == 0);
            let model =
                if is_target { Model::over(&twins, blueprint, split)? } else { Model::split(main, blueprint, split)? };
            let layout = if is_target { self.layout } else { self.layout.for_draft(&model) };
            let on_host = || model.host().map_or(0, |cpu| cpu.memory_use().in_use);
            let (before, before_on_host) = (in_use(), on_host());
            let cache = Cache::new(&model, layout.cache_size(self.draft_tokens))?;
            for ((share, Portion { device, .. }), before) in plan.devices.iter_mut().zip(&twins).zip(before) {
                share.layers += if is_target { model.layers_on(device) } else { 0 };
                share.weights += model.weight_bytes_on(device);
                share.cache += device.memory_use().in_use - before;
            }
            let weights = model.weight_bytes();
            plan.host.layers += model.host().filter(|_| is_target).map_or(0, |cpu| model.layers_on(cpu));
            plan.host.weights += weights.host_layers + weights.host_experts;
            plan.host.cache += on_host() - before_on_host;
            let states = StateParts::of(&cache)?;
            plan.snapshot_bytes += states.bytes();
            plan.pinned_bytes += if main.target().is_some() { states.pinned_bytes() } else { 0 };
            conversion = conversion.max(conversion_bytes(blueprint.config));
            held.push((model, cache));
        }
        let lasting = in_use();
        for (model, cache) in &held {
            self.rehearse(model, cache)?;
            plan.host.total += model.weight_bytes().host_experts + model.host().map_or(0, |cpu| cpu.memory_use().peak);
        }
        for ((share, twin), &lasting) in plan.devices.iter_mut().zip(&twins).zip(&lasting) {
            // Weights are converted before the cache is there.
            let converting = if share.weights > 0 { conversion.saturating_sub(share.cache) } else { 0 };
            share.total = lasting + activation_bytes(&twin.device, lasting).max(converting);
        }
        if self.has_readouts {
            let ((model, cache), last) = (&held[0], twins.len() - 1);
            plan.readout_rows = self.readout_rows(model, cache, lasting[last], plan.devices[last].total)?;
        }
        Ok(plan)
    }

    /// The most rows that can be read at a time after the longest prompt's pass, if the head's device has `total` bytes, of
    /// which `lasting` are taken. One row always fits, since the plan has the logits of a draw and their copy.
    fn readout_rows(&self, model: &Model, cache: &Cache, lasting: usize, total: usize) -> Result<usize> {
        let length = self.layout.prompt_chunk.min(self.layout.context);
        let (pages, tokens) = (vec![0; length.div_ceil(PAGE_TOKENS)], vec![0; length]);
        let run = Run { slot: 0, pages: &pages, cached: 0, tokens: &tokens, draft_tokens: 0, adapters: &[] };
        let states = model.hidden_states(cache, &[run], &Vec::from_iter(0..length as u32))?;
        let need = || lasting + activation_bytes(model.device(), lasting);
        // The need never falls, so the rows are tried in rising order, and are not blamed for what the pass took.
        let (limit, mut rows) = (total.max(need()), 1);
        while 2 * rows <= length.min(MAX_READOUT_ROWS) {
            readout::rehearse(model, &states, 2 * rows)?;
            if need() > limit {
                break;
            }
            rows *= 2;
        }
        Ok(rows)
    }

    /// Runs passes at the end of a full context: every slot's reply, with prompts of several lengths in the first's place.
    /// Each uses all switchable adapters.
    fn rehearse(&self, model: &Model, cache: &Cache) -> Result<()> {
        let Layout { slots, context, prompt_chunk, .. } = self.layout;
        let (pages, tokens) = (vec![0; context.div_ceil(PAGE_TOKENS)], vec![0; context]);
        let step =
            (if cache.is_recurrent() { longest_step(self.draft_tokens) } else { self.draft_tokens + 1 }).min(context);
        let adapters = Vec::from_iter((0..model.switchable_adapters()).map(|index| (index, 1.0)));
        let run = |slot, length| Run {
            slot,
            pages: &pages,
            cached: context - length,
            tokens: &tokens[..length],
            draft_tokens: 0,
            adapters: &adapters,
        };
        let prompts = std::iter::successors(Some(prompt_chunk.min(context)), |length| Some(length / 4));
        let passes = prompts.take_while(|&length| length > step).chain([step]).map(|first| (slots, first));
        for (slots, first) in passes.chain([(1, step), (1, 1)]) {
            let runs = Vec::from_iter((0..slots).map(|slot| run(slot, if slot == 0 { first } else { step })));
            let rows = slots * (self.draft_tokens + 1);
            let draws = vec![Sampler::greedy().draw(&[], &[]); rows];
            // Only a readout sends all of a prompt's tokens through the layers that share keys and values.
            if self.has_readouts && model.config().first_kv_sharing().is_some() {
                let all = Vec::from_iter(0..runs.iter().map(|run| run.tokens.len() as u32).sum());
                model.hidden_states(cache, &runs, &all)?;
            }
            // Requests that read their logits draw from a copy.
            let logits = model.infer(cache, &runs, &vec![0; rows])?;
            draw_tokens(&logits.to_dtype(logits.dtype())?, &draws)?;
        }
        Ok(())
    }
}
