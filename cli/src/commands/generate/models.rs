//! The flags that say which models `generate`, `chat` and `serve` run, and how.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use lanefuse::Device;
use lanefuse::internal::CacheType;
use lanefuse_engine::formats::{Adapter, HubOptions, ModelConfig, ModelFolder, Quantisation};
use lanefuse_engine::generate::{Draft, Layout, Scheduler, ServingPlan, check_draft_tokens};
use lanefuse_engine::memory::{Bytes, Supply};
use lanefuse_engine::model::{Blueprint, Lora, Model, Source, Split};
use lanefuse_engine::text::Tokenizer;

use super::room::Room;
use super::setup::{Remedy, Setup};
use super::split::{self, GpuLayers, SplitFlags};
use crate::global::Global;
use crate::size;
use crate::values::Float;

#[derive(Args, Clone)]
pub struct ModelFlags {
    /// A GGUF file, a transformers folder, an adapter's folder or a hub id: owner/name, or owner/name:Q4_K_M for GGUF
    #[arg(long, short, visible_alias = "hf-repo", required = true)]
    model: Option<PathBuf>,
    /// The GGUF file in that repository on the hub
    #[arg(long, value_name = "FILE")]
    hf_file: Option<String>,
    /// The hub's access token, in place of HF_TOKEN
    #[arg(long, value_name = "TOKEN")]
    hf_token: Option<String>,
    /// Use only what has been downloaded before
    #[arg(long)]
    offline: bool,
    /// A peft adapter's folder
    #[arg(long)]
    adapter: Option<PathBuf>,
    /// The type to compute in [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long, value_enum)]
    dtype: Option<Float>,
    /// The type of the cached keys: f32, f16, bf16, q8_0 or q4_0 [default: the type to compute in]
    #[arg(long, value_name = "TYPE")]
    cache_type_k: Option<CacheType>,
    /// The type of the cached values
    #[arg(long, value_name = "TYPE")]
    cache_type_v: Option<CacheType>,
    /// The most prompt tokens in a pass of the model
    #[arg(long, value_name = "N", default_value = "512")]
    ubatch_size: NonZero<usize>,
    /// Another bound on the same; the lower one counts
    #[arg(long, short, value_name = "N", default_value = "2048")]
    batch_size: NonZero<usize>,
    /// The CPU's threads; -1 for one on each core
    #[arg(long, short, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..=1024))]
    threads: i64,
    #[command(flatten)]
    split: SplitFlags,
    /// Plan for this much of the device's memory, such as 12GiB, and never take more
    #[arg(long, value_parser = size::parse)]
    pub memory: Option<usize>,
    /// A small model with the same tokens, which guesses ahead
    #[arg(long, visible_alias = "spec-draft-model", aliases = ["spec-draft-hf", "hf-repo-draft"], value_name = "MODEL")]
    model_draft: Option<PathBuf>,
    /// Its layers on the GPU [default: all]
    #[arg(long, aliases = ["gpu-layers-draft", "spec-draft-ngl"], value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = GpuLayers::parse)]
    n_gpu_layers_draft: Option<GpuLayers>,
    /// The fewest guesses in a step
    #[arg(long, visible_alias = "spec-draft-n-min", alias = "draft-n-min", value_name = "N", default_value_t = 0)]
    draft_min: usize,
    /// The most guesses in a step
    #[arg(long, visible_alias = "spec-draft-n-max", aliases = ["draft", "draft-n"], value_name = "N")]
    #[arg(default_value_t = 16)]
    draft_max: usize,
}

impl ModelFlags {
    /// Opens the device and reads all but the weights, so that mistakes show before the long wait.
    pub fn open(&self, global: &Global) -> Result<Opened> {
        if let Ok(threads @ 1..) = usize::try_from(self.threads) {
            rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
        }
        let models = self.models(global.open_device()?, |path| ModelFolder::open(path))?;
        let tokenizer = Arc::new(models.folder.adapted_tokenizer(models.adapter.as_ref())?);
        if let Some(draft) = &models.draft {
            check_draft_tokens(&tokenizer, &draft.tokenizer()?)?;
        }
        Ok(Opened { models, tokenizer })
    }

    /// The models, as `open` reads each.
    pub fn models(&self, device: Device, open: fn(&Path) -> lanefuse_engine::Result<ModelFolder>) -> Result<Models> {
        if self.model_draft.is_some() {
            Draft::check_lengths(self.draft_min, self.draft_max)?;
        }
        HubOptions { offline: self.offline, token: self.hf_token.clone() }.install();
        let (model, adapter) = Adapter::resolve(&self.model_name()?, self.adapter.as_deref(), true)?;
        let folder = open(&model)?;
        let adapter = adapter.map(|path| Adapter::open_for(&path, &folder)).transpose()?;
        let draft = self.model_draft.as_deref().map(open).transpose()?;
        let split = self.split.split(folder.config())?;
        Ok(Models { device, folder, draft, adapter, split, flags: self.clone() })
    }

    fn model_name(&self) -> Result<PathBuf> {
        let model = self.model.as_ref().context("--model is missing")?;
        let Some(file) = &self.hf_file else { return Ok(model.clone()) };
        ensure!(!model.exists(), "--hf-file names a file on the hub, but {} is not a hub id", model.display());
        // As in llama.cpp, the file outranks a tag.
        Ok(format!("{}:{file}", model.to_string_lossy().split(':').next().unwrap_or_default()).into())
    }
}

/// The models, before their weights are read.
pub struct Models {
    pub device: Device,
    pub folder: ModelFolder,
    pub draft: Option<ModelFolder>,
    adapter: Option<Adapter>,
    /// `None` if the flags leave it open.
    split: Option<Split>,
    flags: ModelFlags,
}

impl Models {
    /// As the flags have it, with all on the device that they leave open.
    pub fn setup(&self, room: Room) -> Setup<'_> {
        let (flags, config, dtype) =
            (&self.flags, self.folder.config(), Float::or_default(self.flags.dtype, &self.device));
        let draft = self.draft.as_ref().map(ModelFolder::config);
        Setup {
            device: &self.device,
            config,
            lora: self.adapter.as_ref().map(Lora::Saved),
            split: self.split.unwrap_or_default(),
            draft: draft.map(|config| (config, flags.n_gpu_layers_draft.unwrap_or_default().split(config))),
            guesses: draft.map_or(0, |_| flags.draft_max),
            dtype,
            cache_types: [flags.cache_type_k, flags.cache_type_v].map(|given| given.unwrap_or(CacheType::of(dtype))),
            prompt_chunk: flags.ubatch_size.min(flags.batch_size).get(),
            room,
        }
    }

    /// Chooses the split if the flags leave it open, and refuses what does not fit.
    fn plan(&self, room: Room, supply: &Supply) -> Result<(Setup<'_>, ServingPlan)> {
        let (mut setup, config) = (self.setup(room), self.folder.config());
        let mut plan = setup
            .service()
            .measure()
            .with_context(|| format!("cannot prepare for a context of {} tokens", room.capacity()))?;
        if self.device.target().is_none() && setup.split != Split::default() {
            tracing::info!("--n-gpu-layers and --n-cpu-moe have no effect: the device is the CPU");
        }
        if !plan.fits(supply) {
            let is_open = self.split.is_none();
            let Some(chosen) = is_open.then(|| setup.service().least_split(supply)).transpose()?.flatten() else {
                bail!(
                    "too little memory: {}. {}",
                    self.shortage(&plan, supply),
                    advice(&self.remedies(&setup, supply)?)
                );
            };
            let flags = split::flags(setup.split, chosen.0, config).join(" ");
            tracing::warn!("{}, so a part runs on the CPU: {flags}", self.shortage(&plan, supply));
            (setup.split, plan) = chosen;
        }
        let host = if plan.host.total > 0 { format!(", and {} on the host", plan.host) } else { String::new() };
        tracing::info!("plan: {} on {}{host}", plan.device, self.device.name());
        Ok((setup, plan))
    }

    /// The nearest settings that fit, and then the largest weights.
    pub fn remedies(&self, setup: &Setup, supply: &Supply) -> Result<Vec<Remedy>> {
        // Advice is worth giving even if the hub cannot be asked.
        let published = self.folder.is_gguf().then(|| Quantisation::list(self.folder.name()).ok()).flatten();
        let smaller = setup.smaller_weights(&published.unwrap_or_default(), supply)?;
        Ok(setup.remedies(supply)?.into_iter().chain(smaller).collect())
    }

    /// Which memory is too small for a plan that does not fit.
    pub fn shortage(&self, plan: &ServingPlan, supply: &Supply) -> String {
        let (needed, place, available) = if plan.device.total <= supply.device {
            (plan.host.total, "the host has room for".into(), supply.host_beside(plan.device.total))
        } else if self.flags.memory == Some(supply.device) {
            (plan.device.total, "--memory allows".into(), supply.device)
        } else {
            (plan.device.total, format!("{} has room for", self.device.name()), supply.device)
        };
        format!("this needs {}, and {place} {}", Bytes(needed), Bytes(available))
    }
}

pub fn advice(remedies: &[Remedy]) -> String {
    let each =
        remedies.iter().map(|remedy| format!("\n  {} ({} on the device)", remedy.change, Bytes(remedy.total_bytes)));
    match remedies {
        [] => "No setting makes this model fit; use a smaller one, or a machine with more memory".into(),
        _ => format!("It would fit with any one of:{}", String::from_iter(each)),
    }
}

/// The models, with the tokenizer that they share.
pub struct Opened {
    pub models: Models,
    pub tokenizer: Arc<Tokenizer>,
}

impl Opened {
    pub fn config(&self) -> &ModelConfig {
        self.models.folder.config()
    }

    /// The last part of the model's path.
    pub fn short_name(&self) -> String {
        let path = Path::new(self.models.folder.name());
        path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into()
    }

    /// Plans the memory, loads the weights, and lends `work` a scheduler over them.
    pub fn run<T>(&self, room: Room, work: impl FnOnce(&mut Scheduler) -> Result<T>) -> Result<T> {
        let Models { device, folder, draft, flags, .. } = &self.models;
        let supply = Supply::of(device, flags.memory)?;
        let (setup, plan) = self.models.plan(room, &supply)?;
        let service = setup.service();
        let layout = Layout { keep: plan.affordable(&service.layout, &supply), ..service.layout };
        if layout.keep.parked_bytes < room.keep.parked_bytes {
            tracing::info!("--cache-ram is cut to {}, half of the memory to spare", Bytes(layout.keep.parked_bytes));
        }
        if plan.snapshot_bytes > 0 && layout.keep.snapshots < room.keep.snapshots {
            let (count, each) = (layout.keep.snapshots, Bytes(plan.snapshot_bytes));
            tracing::info!("a slot's snapshots are cut to {count} of {each}, a quarter of the memory to spare");
        }

        device.set_memory_limit(flags.memory.unwrap_or(usize::MAX));
        plan.reserve(device)?;
        let load = |(folder, (blueprint, split)): (&ModelFolder, (Blueprint, Split))| {
            Model::split(device, Blueprint { source: Source::Saved(&folder.weights()?), ..blueprint }, split)
        };
        let (model, draft) =
            (load((folder, service.target))?, draft.as_ref().zip(service.draft).map(load).transpose()?);
        let draft = draft.as_ref().map(|model| Draft { model, min: flags.draft_min, max: flags.draft_max });
        work(&mut Scheduler::new(&model, draft, &self.tokenizer, layout)?)
    }
}
