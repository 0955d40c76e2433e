//! The flags that say which models `generate`, `chat`, `eval` and `serve` run, and how.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use lanefuse::CacheType;
use lanefuse_engine::architecture::ModelConfig;
use lanefuse_engine::devices::Devices;
use lanefuse_engine::files::{Adapter, ModelFolder};
use lanefuse_engine::generate::{Scheduler, check_draft_tokens};
use lanefuse_engine::hub::HubOptions;
use lanefuse_engine::loader::{CacheBudget, Models, ServingOptions};
use lanefuse_engine::text::Tokenizer;

use super::rope::RopeFlags;
use super::speculation::SpeculationFlags;
use super::split::SplitFlags;
use crate::global::Global;
use crate::gpus::GpuFlags;
use crate::size;
use crate::threads::Threads;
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
    #[arg(long, value_name = "N", default_value_t = ServingOptions::PROMPT_CHUNK)]
    ubatch_size: NonZero<usize>,
    /// Another bound on the same; the lower one counts
    #[arg(long, short, value_name = "N", default_value = "2048")]
    pub batch_size: NonZero<usize>,
    #[command(flatten)]
    threads: Threads,
    #[command(flatten)]
    pub gpus: GpuFlags,
    #[command(flatten)]
    split: SplitFlags,
    #[command(flatten)]
    rope: RopeFlags,
    /// Plan for this much of each device's memory, such as 12GiB, and never take more
    #[arg(long, value_parser = size::parse)]
    pub memory: Option<usize>,
    #[command(flatten)]
    speculation: SpeculationFlags,
}

impl ModelFlags {
    /// Opens the device and reads all but the weights, so that mistakes show before the long wait.
    pub fn open(&self, global: &Global) -> Result<Opened> {
        self.open_with(global, Ok)
    }

    /// As [`open`](Self::open), with the model as `change` leaves it.
    pub fn open_with(
        &self,
        global: &Global,
        change: impl FnOnce(ModelFolder) -> Result<ModelFolder>,
    ) -> Result<Opened> {
        self.threads.start()?;
        let models = self.models(self.gpus.open(global)?, |path| ModelFolder::open(path))?;
        let models = Models { folder: change(models.folder)?, ..models };
        let tokenizer = Arc::new(models.folder.adapted_tokenizer(models.adapter.as_ref())?);
        if let Some(draft) = &models.draft {
            check_draft_tokens(&tokenizer, &draft.tokenizer()?)?;
        }
        Ok(Opened { models, tokenizer })
    }

    /// The models, as `open` reads each.
    pub fn models(&self, devices: Devices, open: fn(&Path) -> lanefuse_engine::Result<ModelFolder>) -> Result<Models> {
        let (speculation, draft_tokens) = (&self.speculation, self.speculation.draft_tokens()?);
        speculation.explain();
        HubOptions { offline: self.offline, token: self.hf_token.clone() }.install();
        let (model, adapter) = Adapter::resolve(&self.model_name()?, self.adapter.as_deref(), true)?;
        let open = |path: &Path| open(path)?.with_rope(&self.rope.overrides());
        let folder = open(&model)?;
        let adapter = adapter.map(|path| Adapter::open_for(&path, &folder)).transpose()?;
        let draft = speculation.model_draft.as_deref().map(open).transpose()?;
        let (dtype, draft_layers) =
            (Float::or_default(self.dtype, devices.main()), speculation.n_gpu_layers_draft.unwrap_or_default());
        let options = ServingOptions {
            dtype,
            cache_types: [self.cache_type_k, self.cache_type_v].map(|given| given.unwrap_or(CacheType::of(dtype))),
            prompt_chunk: self.ubatch_size.min(self.batch_size).get(),
            split: self.split.split(folder.config())?,
            draft_split: draft.as_ref().map(|draft| draft_layers.split(draft.config())).unwrap_or_default(),
            ngrams: speculation.uses_ngrams(),
            draft_tokens,
            memory: self.memory,
        };
        Ok(Models { devices, folder, adapter, switchable: Vec::new(), draft, options })
    }

    /// Whether the flags ask for a type of cache or for speculation, which only generating uses.
    pub fn has_flags_of_generation(&self) -> bool {
        self.cache_type_k.or(self.cache_type_v).is_some() || self.speculation.is_on()
    }

    fn model_name(&self) -> Result<PathBuf> {
        let model = self.model.as_ref().context("--model is missing")?;
        let Some(file) = &self.hf_file else { return Ok(model.clone()) };
        ensure!(!model.exists(), "--hf-file names a file on the hub, but {} is not a hub id", model.display());
        // As in llama.cpp, the file outranks a tag.
        Ok(format!("{}:{file}", model.to_string_lossy().split(':').next().unwrap_or_default()).into())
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
    pub fn run<T>(&self, budget: CacheBudget, work: impl FnOnce(&mut Scheduler) -> Result<T>) -> Result<T> {
        self.models.run(&self.tokenizer, budget, work)
    }
}
