//! An adapter that each request may choose for itself, from a peft folder or a GGUF file.

use std::path::{Path, PathBuf};

use super::gguf::GgufAdapter;
use super::{Adapter, ModelFolder};
use crate::architecture::Projection;
use crate::formats::json;
use crate::{Error, Result, Setting};

/// An adapter that shares its base with others. It is known to fit that model, and adapts nothing but projections.
pub struct SwitchableAdapter {
    path: PathBuf,
    source: Source,
}

enum Source {
    Peft(Box<Adapter>),
    Gguf(GgufAdapter),
}

impl SwitchableAdapter {
    /// Opens the peft folder or the GGUF file at `path`. The format of `model` may be either.
    pub fn open(path: &Path, model: &ModelFolder) -> Result<Self> {
        let config = model.config();
        let source = if path.is_dir() {
            let adapter = Adapter::open_for(path, model)?;
            let refuse = |part: &str| {
                let remedy = format!("pass it as {} to apply it to every request", Setting("adapter"));
                Err(Error::file(path, format!("{part}, so requests cannot switch it on and off; {remedy}")))
            };
            if adapter.config().saved_modules(config).contains(&true) {
                return refuse("holds a trained embedding or head (`modules_to_save`)");
            } else if (0..config.layers()).any(|layer| !adapter.config().expert_targets(config, layer).is_empty()) {
                return refuse("adapts the routed experts (`target_parameters`)");
            }
            Source::Peft(adapter.into())
        } else if matches!(path.try_exists(), Ok(false)) {
            return Err(Error::file(
                path,
                "does not exist; give a local peft folder or GGUF file, as a hub id is not taken",
            ));
        } else if path.extension().is_some_and(|end| end == "safetensors" || end == "bin" || end == "json") {
            return Err(Error::file(
                path,
                "is not a whole adapter; give the peft folder, which holds adapter_config.json",
            ));
        } else {
            let stored = if model.is_gguf() { config } else { &config.as_exported() };
            Source::Gguf(GgufAdapter::open(path, stored)?)
        };
        let adapter = Self { path: path.into(), source };
        if config.all_projections().all(|projection| adapter.rank_and_scale(&projection).0 == 0) {
            return Err(Error::file(path, "adapts no projection of this model"));
        }
        Ok(adapter)
    }

    /// Where it was read from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The source of the chat template that it was saved with, if there is one.
    pub fn chat_template(&self) -> Result<Option<String>> {
        let path = self.path.join("chat_template.jinja");
        path.exists().then(|| json::read_text(&path)).transpose()
    }

    /// The rank is 0 if `projection` is not a target.
    pub(crate) fn rank_and_scale(&self, projection: &Projection) -> (usize, f32) {
        match &self.source {
            Source::Peft(adapter) => adapter.config().rank_and_scale(&projection.module).unwrap_or_default(),
            Source::Gguf(adapter) => (adapter.rank(projection), 1.0),
        }
    }

    /// A as `[rank, inputs]`, and B as `[outputs, rank]`.
    pub(crate) fn matrices(&self, projection: &Projection) -> Result<[Vec<f32>; 2]> {
        match &self.source {
            Source::Peft(adapter) => {
                Ok(adapter.get(projection)?.map(|lora| [lora.a.to_f32(), lora.b.to_f32()]).unwrap_or_default())
            }
            Source::Gguf(adapter) => adapter.matrices(projection),
        }
    }
}
