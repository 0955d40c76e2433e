//! A model's files: in transformers' layout, in a local folder or on the hub, or in GGUF.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::gguf::GgufModel;
use super::{Adapter, Pooling, SamplingDefaults};
use crate::architecture::{ConfigJson, ModelConfig, RopeOverrides, WeightRole};
use crate::formats::json::{self, Object};
use crate::formats::weights_writer::{INDEX_FILE, WEIGHTS_FILE};
use crate::formats::{CONFIG, Weights};
use crate::hub::Repository;
use crate::text::{TemplateSources, Tokenizer};
use crate::{Error, Result};
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(super) const TEMPLATE: &str = "chat_template.jinja";
/// Where older multimodal models keep the template of their processor.
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
const NAMED_TEMPLATES: &str = "additional_chat_templates";

/// A model's files. Of a folder, only `config.json` has to exist: the others are read, or downloaded, when they are
/// asked for.
pub struct ModelFolder {
    name: String,
    source: Source,
    config: ModelConfig,
    /// The chat template that the user gave in place of its own.
    template: Option<TemplateSources>,
}

enum Source {
    Local(PathBuf),
    Hub(Repository),
    Gguf(GgufModel),
}

impl Source {
    fn file(&self, name: &str) -> Result<Option<PathBuf>, String> {
        match self {
            // A dangling link counts as a file, so that reading it fails by name.
            Self::Local(folder) => match folder.join(name).symlink_metadata() {
                Ok(_) => Ok(Some(folder.join(name))),
                Err(_) if !folder.is_dir() => Err("the folder is no longer there".into()),
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
                Err(cause) => Err(format!("cannot read {name}: {cause}")),
            },
            Self::Hub(model) => model.file(name),
            Self::Gguf(_) => Ok(None),
        }
    }
}

impl ModelFolder {
    /// Opens the folder or the GGUF file `model` or, if there is none, the hub's model of that id: `owner/name`, or
    /// `owner/name:Q4_K_M` for one of its GGUF files.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        Self::open_path(model.as_ref(), true)
    }

    /// As [`open`](Self::open), for a memory plan: a GGUF file may end after its header, and of one on the hub
    /// no more is fetched.
    pub fn open_header(model: impl AsRef<Path>) -> Result<Self> {
        Self::open_path(model.as_ref(), false)
    }

    fn open_path(path: &Path, whole: bool) -> Result<Self> {
        let name = path.to_string_lossy().into_owned();
        let refuse = |problem: &str| Error::Model { model: name.clone(), problem: problem.into() };
        let open_gguf = |file: &Path| {
            let (model, config) = GgufModel::open(file, whole)?;
            Ok(Self { name: name.clone(), source: Source::Gguf(model), config, template: None })
        };
        let source = if path.is_dir() {
            Source::Local(path.into())
        } else if path.is_file() {
            return open_gguf(path);
        } else if path.exists() {
            return Err(refuse("this is neither a folder nor a file that can be mapped into memory"));
        } else if let Some(hub) = Repository::new(&name).filter(|hub| hub.has_tag() || !is_gguf_name(path)) {
            match hub
                .gguf(whole, |header| GgufModel::open(header, false).map(drop))
                .map_err(|problem| refuse(&problem))?
            {
                Some(file) => return open_gguf(&file),
                None => Source::Hub(hub),
            }
        } else if is_gguf_name(path) {
            return Err(refuse("there is no such file"));
        } else {
            return Err(refuse("there is no such folder, and a hub id has the form owner/name or owner/name:Q4_K_M"));
        };
        let Some(config) = source.file(CONFIG).map_err(|problem| refuse(&problem))? else {
            return Err(refuse(match source {
                Source::Hub(hub) => return Err(refuse(&hub.not_found())),
                _ if path.join(super::lora_config::FILE).exists() => {
                    "this folder is an adapter, and a whole model is needed here. Pass its base model, or the folder \
                     `merged` if it has one"
                }
                _ if holds_gguf(path) => "the folder has no config.json; pass the GGUF file in it",
                _ => "the folder has no config.json; pass one that a model was saved into",
            }));
        };
        Ok(Self { config: ModelConfig::read(&config)?, name, source, template: None })
    }

    /// The same model with its RoPE changed, for running it. Its files stay as they are.
    pub fn with_rope(mut self, overrides: &RopeOverrides) -> Result<Self> {
        self.config.override_rope(overrides).map(|()| self)
    }

    /// The same model with the chat template in the file `path`, which outranks its own and an adapter's.
    pub fn with_template_file(self, path: &Path) -> Result<Self> {
        let template = TemplateSources::single(&json::read_text(path)?);
        if template.is_empty() {
            return Err(Error::file(path, "is empty, but must hold a chat template in Jinja"));
        }
        template.check().map_err(|problem| Error::file(path, problem))?;
        Ok(Self { template: Some(template), ..self })
    }

    /// The path or the id that it was opened by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The model's shape.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// Whether it is a GGUF file.
    pub fn is_gguf(&self) -> bool {
        matches!(self.source, Source::Gguf(_))
    }

    /// Whether it has weights. This downloads them unless they are sharded.
    pub fn has_weights(&self) -> Result<bool> {
        Ok(self.is_gguf() || self.file(WEIGHTS_FILE)?.is_some() || self.file(INDEX_FILE)?.is_some())
    }

    /// Whether it has a tokenizer.
    pub fn has_tokenizer(&self) -> Result<bool> {
        match &self.source {
            Source::Gguf(model) => model.has_tokenizer(),
            _ => Ok(self.file(TOKENIZER)?.is_some()),
        }
    }

    /// Maps the weights, and checks that every tensor of [`ModelConfig::tensors`] is there in its shape.
    pub fn weights(&self) -> Result<Weights> {
        if let Source::Gguf(model) = &self.source {
            return model.weights();
        }
        let mut weights = self.text_weights()?;
        weights.unpack_experts(&self.config)?;
        weights.fuse_experts(&self.config)?;
        for (projection, order) in self.config.fused_orders() {
            weights.set_row_order(&self.config.name(projection.id), order);
        }
        let expected = BTreeMap::from_iter(self.config.tensors());
        for (name, shape) in expected.iter().filter(|(name, _)| !self.config.quantised.contains_key(*name)) {
            weights.float_type(name, shape)?;
        }
        let [head, embedding] = [WeightRole::Head, WeightRole::Embedding].map(|role| self.config.name(role.into()));
        if let Some(shape) = weights.shape(&head).filter(|_| self.config.tied)
            && weights.get(&head, shape)?.bytes() != weights.get(&embedding, shape)?.bytes()
        {
            return Err(
                self.error(format!("{head} is not the embedding; set `tie_word_embeddings` to false in {CONFIG}"))
            );
        }
        // Old checkpoints store RoPE's frequencies, and some tied ones a copy of the embedding.
        let unused = Vec::from_iter(self.config.unused_weights().into_iter().map(|id| self.config.name(id)));
        let redundant = |name: &str| name.ends_with(".inv_freq") || name == head || unused.iter().any(|of| of == name);
        if let Some(name) = weights.names().find(|&name| !expected.contains_key(name) && !redundant(name)) {
            return Err(self.error(format!("{CONFIG} has no place for the tensor {name:?}; are both of one model?")));
        }
        Ok(weights)
    }

    /// A folder's tensors, by their names in a text model.
    fn text_weights(&self) -> Result<Weights> {
        let mut weights = if let Some(path) = self.file(WEIGHTS_FILE)? {
            Weights::open(&path)?
        } else if let Some(index) = self.file(INDEX_FILE)? {
            let shards = shard_names(&index)?.into_iter().map(|name| self.required_file(&name));
            Weights::open_shards(&index, &shards.collect::<Result<Vec<_>>>()?)?
        } else {
            return Err(self.error(format!(
                "it has neither {WEIGHTS_FILE} nor {INDEX_FILE}; download the weights, or save them as safetensors"
            )));
        };
        weights.nest_bare_model();
        weights.keep_text_model("");
        Ok(weights)
    }

    /// Readies the model to give embeddings, and says whether it can generate too. Embeddings need no head, so a model
    /// that was saved without its own loads as if that were tied. This may download the weights.
    pub fn prepare_for_embeddings(&mut self) -> Result<bool> {
        self.check_embeddings()?;
        let head = self.config.name(WeightRole::Head.into());
        let has_head = self.config.tied || self.is_gguf() || self.text_weights()?.shape(&head).is_some();
        self.config.tied |= !has_head;
        Ok(has_head)
    }

    /// How the model says that its embeddings are pooled, if it does.
    pub fn pooling(&self) -> Result<Option<Pooling>> {
        match &self.source {
            Source::Gguf(model) => model.with_settings(Pooling::from_gguf),
            _ => self.pooling_of_modules(),
        }
    }

    /// Loads the tokenizer, with the chat template and the tokens that end a reply.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.adapted_tokenizer(None)
    }

    /// As [`tokenizer`](Self::tokenizer), with the chat template that `adapter` was saved with, if there is one.
    pub fn adapted_tokenizer(&self, adapter: Option<&Adapter>) -> Result<Tokenizer> {
        let of_adapter =
            |name: &str| Ok(adapter.map(|adapter| adapter.folder().join(name)).filter(|path| path.exists()));
        let templates = match self.template.clone().or(read_templates(of_adapter)?) {
            None => read_templates(|name| self.file(name))?,
            adapted => adapted,
        };
        if let Source::Gguf(model) = &self.source {
            return model.tokenizer(&self.config, templates);
        }
        let mut settings = self.object(SPECIAL_TOKENS)?;
        settings.extend(self.object(TOKENIZER_CONFIG)?);
        if templates.is_none() && json::present(&settings, "chat_template").is_none() {
            settings.extend(self.object(PROCESSOR_TEMPLATE)?.remove_entry("chat_template"));
        }
        let path = self.required_file(TOKENIZER)?;
        let mut tokenizer = Tokenizer::read(&path, &settings, self.config.vocabulary, templates, self.eos_tokens()?)?;
        tokenizer.suppressed = json::one_or_many(&self.object(GENERATION_CONFIG)?, "suppress_tokens")
            .map_err(|problem| self.error(format!("{GENERATION_CONFIG}: {problem}")))?;
        let (ids, rows) = (tokenizer.vocabulary(), self.config.vocabulary);
        let exempt = self.config.family.weights.token_without_row.and_then(|token| tokenizer.token_id(token));
        tokenizer.without_row = exempt.filter(|&id| id as usize == rows);
        if ids > rows + usize::from(tokenizer.without_row.is_some()) {
            return Err(Error::file(&path, format!("has {ids} ids, but the model's `vocab_size` is {rows}")));
        }
        Ok(tokenizer)
    }

    /// The ids that `generation_config.json`, or else `config.json`, gives as `eos_token_id`.
    pub fn eos_tokens(&self) -> Result<Vec<u32>> {
        for (name, settings) in [(GENERATION_CONFIG, self.object(GENERATION_CONFIG)?), (CONFIG, self.text_config()?)] {
            let ids = json::one_or_many(&settings, "eos_token_id");
            let ids = ids.map_err(|problem| self.error(format!("{name}: {problem}")))?;
            if !ids.is_empty() {
                return Ok(ids);
            }
        }
        Ok(Vec::new())
    }

    /// How the model says that its tokens should be drawn. It warns of each setting that cannot be followed.
    pub fn sampling_defaults(&self) -> Result<SamplingDefaults> {
        match &self.source {
            Source::Gguf(model) => model.with_settings(SamplingDefaults::from_gguf),
            _ => SamplingDefaults::from_json(&self.object(GENERATION_CONFIG)?)
                .map_err(|problem| self.error(format!("{GENERATION_CONFIG}: {problem}"))),
        }
    }

    /// The name by which peft can load it: for a GGUF file, the hub's id of its source, if it gives one.
    pub fn peft_name(&self) -> &str {
        match &self.source {
            Source::Gguf(model) => model.source_id().unwrap_or(&self.name),
            _ => &self.name,
        }
    }

    /// The checksum of the adapter that `export` merged into this GGUF file, if it did.
    pub(super) fn merged_adapter(&self) -> Result<Option<u32>> {
        match &self.source {
            Source::Gguf(model) => model.with_settings(|settings| settings.get(Adapter::MERGED_KEY)),
            _ => Ok(None),
        }
    }

    /// Its id, if it is a model in transformers' layout on the hub.
    pub(crate) fn hub_id(&self) -> Option<&str> {
        matches!(self.source, Source::Hub(_)).then_some(&self.name)
    }

    pub(super) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        self.source.file(name).map_err(|problem| self.error(problem))
    }

    pub(super) fn required_file(&self, name: &str) -> Result<PathBuf> {
        self.file(name)?.ok_or_else(|| self.error(format!("{name} is missing; download or copy the whole model")))
    }

    /// The `config.json` of the text model alone: none for a GGUF file.
    pub(super) fn text_config(&self) -> Result<Object> {
        let Some(path) = self.file(CONFIG)? else { return Ok(Object::new()) };
        let json = ConfigJson::new(json::read_object(&path)?).map_err(|problem| Error::file(&path, problem))?;
        Ok(json.into_text_model())
    }

    /// The settings in the file `name`: none if it does not exist.
    pub(super) fn object(&self, name: &str) -> Result<Object> {
        self.file(name)?.map_or(Ok(Object::new()), |path| json::read_object(&path))
    }

    pub(crate) fn error(&self, problem: String) -> Error {
        Error::Model { model: self.name.clone(), problem }
    }
}

/// The file in which transformers keeps a template other than the default one.
pub(super) fn named_template(name: &str) -> String {
    format!("{NAMED_TEMPLATES}/{name}.jinja")
}

/// The templates that are files of their own, which `find` looks for by name.
fn read_templates(find: impl Fn(&str) -> Result<Option<PathBuf>>) -> Result<Option<TemplateSources>> {
    let Some(default) = find(TEMPLATE)? else { return Ok(None) };
    // This downloads the only other one that is ever rendered.
    find(&named_template(TemplateSources::TOOL_USE))?;
    let mut named = vec![(TemplateSources::DEFAULT.to_string(), json::read_text(&default)?)];
    for entry in fs::read_dir(default.with_file_name(NAMED_TEMPLATES)).into_iter().flatten().flatten() {
        if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".jinja") {
            named.push((name.into(), json::read_text(&entry.path())?));
        }
    }
    Ok(Some(named.iter().map(|(name, source)| (&**name, &**source)).collect()))
}

fn is_gguf_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}

fn holds_gguf(folder: &Path) -> bool {
    fs::read_dir(folder).into_iter().flatten().flatten().any(|entry| is_gguf_name(&entry.path()))
}

fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let map: BTreeMap<String, String> =
        json::required(&json::read_object(index)?, "weight_map").map_err(|problem| Error::file(index, problem))?;
    match map.values().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
        Some(name) => Err(Error::file(index, format!("names the shard {name:?}, which is not a file beside it"))),
        None => Ok(map.into_values().collect()),
    }
}
