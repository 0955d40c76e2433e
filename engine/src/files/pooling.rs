//! What a model's files say about its use for embeddings.

use serde::Deserialize;
use serde_json::Value as Json;

use super::ModelFolder;
use crate::formats::gguf::Value;
use crate::formats::gguf::header::Settings;
use crate::formats::json::{self, Object};
use crate::{Error, Result, Setting};

/// The steps of a sentence-transformers model.
const MODULES: &str = "modules.json";

/// How the states of a text's tokens become its embedding. The discriminants are llama.cpp's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// They do not: each token has an embedding of its own.
    None = 0,
    /// Their mean.
    Mean = 1,
    /// The first token's.
    First = 2,
    /// The last token's.
    Last = 3,
}

#[derive(Deserialize)]
struct Module {
    r#type: String,
    path: String,
}

impl Pooling {
    pub(super) fn from_gguf(settings: &Settings) -> Result<Option<Self>, String> {
        let key = Self::gguf_key(settings.required("general.architecture")?);
        let Some(number) = settings.get::<u32>(&key)? else { return Ok(None) };
        let known = [Self::None, Self::Mean, Self::First, Self::Last].into_iter().find(|&known| known as u32 == number);
        known.map(Some).ok_or_else(|| format!("`{key}` is {number}, but only 0 to 3 are supported, and no reranking"))
    }

    /// As GGUF metadata.
    pub(crate) fn metadata(self, architecture: &str) -> (String, Value) {
        (Self::gguf_key(architecture), Value::U32(self as u32))
    }

    fn gguf_key(architecture: &str) -> String {
        format!("{architecture}.pooling_type")
    }

    /// From the settings of sentence-transformers' module, which has a switch for each mode, or names one.
    fn from_json(settings: &Object) -> Result<Self, String> {
        let switched = settings.iter().filter(|(_, on)| **on == true);
        let mut modes = Vec::from_iter(switched.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")));
        modes.extend(settings.get("pooling_mode").and_then(Json::as_str));
        match modes[..] {
            ["mean_tokens" | "mean"] => Ok(Self::Mean),
            ["cls_token" | "cls"] => Ok(Self::First),
            ["lasttoken"] => Ok(Self::Last),
            _ => Err(format!(
                "asks for the pooling {modes:?}, but only one of mean, cls and lasttoken is supported; {} chooses one",
                Setting("pooling")
            )),
        }
    }
}

impl ModelFolder {
    /// The pooling of a sentence-transformers folder, if it is one.
    pub(super) fn pooling_of_modules(&self) -> Result<Option<Pooling>> {
        let modules = self.modules()?;
        let Some(module) = modules.iter().find(|module| module.is("Pooling")) else { return Ok(None) };
        let path = self.required_file(&format!("{}/config.json", module.path))?;
        Pooling::from_json(&json::read_object(&path)?).map(Some).map_err(|problem| Error::file(&path, problem))
    }

    /// The pooling for its GGUF file. If that file cannot give the folder's embeddings, it gets none, with a warning.
    pub(crate) fn exported_pooling(&self) -> Option<Pooling> {
        self.check_embeddings().and_then(|()| self.pooling()).unwrap_or_else(|error| {
            tracing::warn!("the file gets no pooling, since it cannot give this model's embeddings: {error}");
            None
        })
    }

    /// Refuses a folder whose embeddings are more than the pooled states of a causal model.
    pub(super) fn check_embeddings(&self) -> Result<()> {
        let is_built = |module: &&Module| ["Transformer", "Pooling", "Normalize"].iter().any(|kind| module.is(kind));
        if let Some(module) = self.modules()?.iter().find(|module| !is_built(module)) {
            return Err(self.error(format!("{MODULES} has the step {:?}, which is not supported", module.r#type)));
        }
        if self.text_config()?.get("is_causal") == Some(&Json::Bool(false)) {
            return Err(self.error("`is_causal` is off, but only causal language models are supported".into()));
        }
        Ok(())
    }

    fn modules(&self) -> Result<Vec<Module>> {
        let Some(path) = self.file(MODULES)? else { return Ok(Vec::new()) };
        serde_json::from_str(&json::read_text(&path)?)
            .map_err(|cause| Error::file(&path, format!("is not a list of sentence-transformers' modules: {cause}")))
    }
}

impl Module {
    fn is(&self, class: &str) -> bool {
        self.r#type.rsplit('.').next() == Some(class)
    }
}
