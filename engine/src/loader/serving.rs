//! Fits the models of a service into memory, places them and loads them.

use std::num::NonZero;
use std::sync::Arc;

use lanefuse::{CacheType, DType, Device};

use super::CacheBudget;
use super::serving_fit::Setup;
use crate::devices::{Devices, Layers, Room};
use crate::files::{Adapter, ModelFolder, SwitchableAdapter};
use crate::generate::{Layout, Scheduler, ServingPlan, Share, Speculation};
use crate::hub::Quantisation;
use crate::model::{Blueprint, Lora, Model, Portion, Source, Split};
use crate::text::Tokenizer;
use crate::train::Precision;
use crate::{Bytes, Error, Remedy, Result, Setting, Shortage};

/// How the models are to run.
#[derive(Clone, Copy)]
pub struct ServingOptions {
    /// The type to compute in.
    pub dtype: DType,
    /// Of the cached keys, and of the values.
    pub cache_types: [CacheType; 2],
    /// The most prompt tokens in a pass.
    pub prompt_chunk: usize,
    /// What stays on the host. `None` leaves that to the loader, which keeps as much on the device as fits.
    pub split: Option<Split>,
    /// What of the draft model stays on the host.
    pub draft_split: Split,
    /// Whether n-grams of the context draft tokens.
    pub ngrams: bool,
    /// The fewest and the most draft tokens in a step.
    pub draft_tokens: [usize; 2],
    /// A cap on each device's memory.
    pub memory: Option<usize>,
}

impl ServingOptions {
    /// The default of `prompt_chunk`.
    pub const PROMPT_CHUNK: NonZero<usize> = NonZero::new(512).unwrap();

    /// The defaults on `device`, without speculation.
    pub(crate) fn new(device: &Device) -> Self {
        let dtype = Precision::default_on(device).into();
        Self {
            dtype,
            cache_types: [CacheType::of(dtype); 2],
            prompt_chunk: Self::PROMPT_CHUNK.get(),
            split: None,
            draft_split: Split::default(),
            ngrams: false,
            draft_tokens: [0; 2],
            memory: None,
        }
    }
}

/// The models of a service with their weights in place, and the layout of the cache that there is room for.
pub(crate) struct Loaded {
    model: Model,
    draft: Option<Model>,
    ngrams: bool,
    draft_tokens: [usize; 2],
    layout: Layout,
}

impl Loaded {
    /// Allocates the caches.
    pub fn scheduler<'a>(&'a self, tokenizer: &'a Tokenizer) -> Result<Scheduler<'a>> {
        let [min, max] = self.draft_tokens;
        let speculation = Speculation { draft: self.draft.as_ref(), ngrams: self.ngrams, min, max };
        Scheduler::new(&self.model, Some(speculation), tokenizer, self.layout)
    }
}

/// The models of a service, before their weights are read.
pub struct Models {
    /// Where they run.
    pub devices: Devices,
    /// The model.
    pub folder: ModelFolder,
    /// Its adapter.
    pub adapter: Option<Adapter>,
    /// The adapters that each request chooses among.
    pub switchable: Vec<SwitchableAdapter>,
    /// The draft model.
    pub draft: Option<ModelFolder>,
    /// How they run.
    pub options: ServingOptions,
}

impl Models {
    /// Whether anything drafts tokens.
    pub fn speculates(&self) -> bool {
        self.draft.is_some() || self.options.ngrams
    }

    fn setup<'a>(&'a self, room: &'a Room, budget: CacheBudget) -> Setup<'a> {
        let ServingOptions { dtype, cache_types, prompt_chunk, split, draft_split, draft_tokens: [_, most], .. } =
            self.options;
        let draft = self.draft.as_ref().map(|draft| (draft.config(), draft_split));
        let (config, lora) = (self.folder.config(), self.adapter.as_ref().map(Lora::Saved));
        let (split, draft_tokens) = (split.unwrap_or_default(), if self.speculates() { most } else { 0 });
        let switchable = &self.switchable;
        Setup { room, config, lora, switchable, split, draft, draft_tokens, dtype, cache_types, prompt_chunk, budget }
    }

    /// The devices to use, and the memory plan and cache layout for the options as given. Spare cards come before the CPU,
    /// and without a split, everything is on the devices.
    pub fn plan(&self, budget: CacheBudget) -> Result<(Room, ServingPlan, Layout)> {
        let (room, plan) = self.devices.least_room(self.options.memory, |room| {
            let plan = self.setup(room, budget).plan().map_err(|cause| {
                Error::Setting(format!("cannot prepare for a context of {} tokens: {cause}", budget.capacity()))
            })?;
            let is_enough = room.holds(&plan.needs());
            Ok((plan, is_enough))
        })?;
        let layout = self.setup(&room, budget).service().layout;
        Ok((room, plan, layout))
    }

    /// For a `plan` that does not fit. Its remedies are the nearest settings that fit, and then the largest weights.
    pub fn shortage(&self, room: &Room, budget: CacheBudget, plan: &ServingPlan) -> Result<Shortage> {
        // Advice is worth giving even if the hub cannot be asked.
        let published = self.folder.is_gguf().then(|| Quantisation::list(self.folder.name()).ok()).flatten();
        let smaller = self.setup(room, budget).smaller_weights(&published.unwrap_or_default())?;
        let remedies = self.setup(room, budget).remedies()?.into_iter().chain(smaller).collect();
        Ok(Shortage { remedies, ..bare_shortage(room, plan) })
    }

    /// Unless the `plan` of the options fits, chooses the split if they leave it open, or else refuses them.
    fn fit<'a>(&'a self, room: &'a Room, budget: CacheBudget, plan: ServingPlan) -> Result<(Setup<'a>, ServingPlan)> {
        let asked = self.setup(room, budget);
        if room.main().target().is_none() && asked.split != Split::default() {
            let [layers, experts] = ["n_gpu_layers", "n_cpu_moe"].map(Setting);
            tracing::info!("{layers} and {experts} have no effect: the device is the CPU");
        }
        if plan.fits(room) {
            return Ok((asked, plan));
        }
        let Some(chosen) = self.options.split.is_none().then(|| asked.offloaded()).transpose()?.flatten() else {
            return Err(Error::Memory(self.shortage(room, budget, &plan)?.into()));
        };
        let smaller = chosen.plan()?;
        let remedy = Remedy { changes: asked.changes_to(&chosen), total_bytes: smaller.largest_need() };
        tracing::warn!("{}, so a part runs on the CPU: {remedy}", bare_shortage(room, &plan).cause());
        Ok((chosen, smaller))
    }

    /// Fits the models into memory, loads their weights, and lends `work` a scheduler over them.
    pub fn run<T, E: From<Error>>(
        &self,
        tokenizer: &Arc<Tokenizer>,
        budget: CacheBudget,
        work: impl FnOnce(&mut Scheduler) -> Result<T, E>,
    ) -> Result<T, E> {
        work(&mut self.load(budget)?.scheduler(tokenizer)?)
    }

    /// Fits the models into memory, and loads their weights.
    pub(crate) fn load(&self, budget: CacheBudget) -> Result<Loaded> {
        let Self { folder, draft, options, .. } = self;
        let (room, plan, _) = self.plan(budget)?;
        let (setup, plan) = self.fit(&room, budget, plan)?;
        tracing::info!("plan: {}", places(&plan));
        let service = setup.service();
        let host_caches = plan.affordable(&service.layout, &room);
        let layout = Layout { host_caches, readout_rows: plan.readout_rows, ..service.layout };
        folder.config().log_long_rope("a slot's context", layout.context);
        if layout.host_caches.prompt_cache_bytes < budget.host_caches.prompt_cache_bytes {
            let (setting, bytes) = (Setting("cache_ram"), Bytes(layout.host_caches.prompt_cache_bytes));
            tracing::info!("{setting} is cut to {bytes}, half of the memory to spare");
        }
        if plan.snapshot_bytes > 0 && layout.host_caches.snapshots < budget.host_caches.snapshots {
            let (count, each) = (layout.host_caches.snapshots, Bytes(plan.snapshot_bytes));
            tracing::info!("a slot's snapshots are cut to {count} of {each}, a quarter of the memory to spare");
        }

        room.reserve(&plan.needs())?;
        let load = |portions: &[Portion], folder: &ModelFolder, (blueprint, split): (Blueprint, Split)| {
            Model::over(portions, Blueprint { source: Source::Saved(&folder.weights()?), ..blueprint }, split)
        };
        let model = load(&plan.portions, folder, service.target)?;
        let draft = draft.as_ref().zip(service.draft);
        let draft = draft.map(|(folder, draft)| load(&[Portion::whole(room.main())], folder, draft)).transpose()?;
        Ok(Loaded { model, draft, ngrams: options.ngrams, draft_tokens: options.draft_tokens, layout })
    }
}

fn bare_shortage(room: &Room, plan: &ServingPlan) -> Shortage {
    let needs = plan.needs();
    if !room.holds(&needs) {
        return room.shortage(&needs);
    }
    let place = Some("the host".into());
    Shortage { needed: plan.host.total, available: room.host_beside(&needs), place, remedies: Vec::new() }
}

/// What `plan` puts where, in words.
fn places(plan: &ServingPlan) -> String {
    let on_device = |(share, portion): (&Share, &Portion)| match plan.devices.len() {
        1 => format!("{share} on {}", portion.device.name()),
        _ => format!("{} in {share} on {}", Layers(share.layers), portion.device.name()),
    };
    let on_host = (plan.host.total > 0).then(|| format!("{} on the host", plan.host));
    Vec::from_iter(plan.devices.iter().zip(&plan.portions).map(on_device).chain(on_host)).join(", and ")
}
