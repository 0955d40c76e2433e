//! Which model an adapter was trained on.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Adapter, ModelFolder, lora_config};
use crate::formats::{CONFIG, json};
use crate::hub::Repository;
use crate::{Error, Result, Setting};

impl Adapter {
    /// Under this key, a GGUF file has the [`checksum`](Self::checksum) of the adapter that was merged into it.
    pub(crate) const MERGED_KEY: &str = "lanefuse.merged_adapter";

    /// The CRC-32 of its file of weights.
    pub(crate) fn checksum(&self) -> Result<u32> {
        let path = self.folder().join(Self::WEIGHTS_FILE);
        Ok(crc32fast::hash(&fs::read(&path).map_err(Error::io("read", &path))?))
    }

    /// The model and the adapter that `model` and `adapter` stand for: if `model` is itself an adapter's folder, its base
    /// and that. With `takes_gguf`, the base is the GGUF file that it was trained on, if that is still there.
    pub fn resolve(model: &Path, adapter: Option<&Path>, takes_gguf: bool) -> Result<(PathBuf, Option<PathBuf>)> {
        if model.join(CONFIG).exists() || !model.join(lora_config::FILE).exists() {
            return Ok((model.into(), adapter.map(Path::to_path_buf)));
        }
        let refuse = |problem: String| Error::Model { model: model.display().to_string(), problem };
        if adapter.is_some() {
            return Err(refuse(format!(
                "this folder is an adapter, and so is {}; only one can be used",
                Setting("adapter")
            )));
        }
        let file = gguf_file(model).filter(|file| takes_gguf && Path::new(file).is_file());
        let remedy = format!("Pass its base as {}, and this folder as {}", Setting("model"), Setting("adapter"));
        let base = file.or(named_base(model)?);
        let base = base.ok_or_else(|| refuse(format!("this folder is an adapter that names no base. {remedy}")))?;
        if !Path::new(&base).exists() && !is_hub_id(&base) {
            return Err(refuse(format!("this folder is an adapter for {base:?}, which is not there. {remedy}")));
        }
        tracing::info!("{} is an adapter, whose base is {base}", model.display());
        Ok((base.into(), Some(model.into())))
    }

    /// As [`open`](Self::open), with a warning if it seems to be for another model of the same shape.
    pub fn open_for(folder: &Path, model: &ModelFolder) -> Result<Self> {
        let adapter = Self::open(folder, model.config())?;
        let (name, shown) = (model.name(), folder.display());
        let is_merged = match model.merged_adapter()? {
            Some(checksum) => checksum == adapter.checksum()?,
            None => is_same_place(Path::new(name), &folder.join("merged")) == Some(true),
        };
        if is_merged {
            tracing::warn!(
                "the adapter {shown} is merged into {name} already, and now counts twice; leave out {}",
                Setting("adapter")
            );
        } else if let Some(base) = named_base(folder)?
            && !gguf_file(folder).iter().chain([&base]).any(|base| is_called(model, base))
        {
            tracing::warn!(
                "the adapter {shown} was trained on {base:?}, and the model is {name:?}; check that they are the same"
            );
        }
        Ok(adapter)
    }
}

fn named_base(adapter: &Path) -> Result<Option<String>> {
    let config = json::read_object(&adapter.join(lora_config::FILE))?;
    Ok(config.get("base_model_name_or_path").and_then(Value::as_str).filter(|name| !name.is_empty()).map(String::from))
}

/// peft cannot load a GGUF file, so an adapter's config names the file's source, and the run's state names the file.
fn gguf_file(adapter: &Path) -> Option<String> {
    let state = json::read_object(&adapter.join("trainer_state.json")).ok()?;
    Some(state.get("lanefuse")?["gguf_file"].as_str()?.into())
}

/// Whether `name` may well mean `model`. A download or a conversion keeps the last part of a model's name.
fn is_called(model: &ModelFolder, name: &str) -> bool {
    if name == model.name() || name == model.peft_name() {
        return true;
    }
    let (own, other) = (Path::new(model.name()), Path::new(name));
    let last_part = |path: &Path| {
        let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        name.trim_end_matches(".gguf").replace(|character: char| !character.is_alphanumeric(), "")
    };
    let (own_part, other_part) = (last_part(own), last_part(other));
    let is_in_hub_cache = model.name().contains(&format!("models--{}", name.replace('/', "--")));
    if model.is_gguf() || other.extension().is_some_and(|extension| extension == "gguf") {
        return own_part.starts_with(&other_part) || other_part.starts_with(&own_part) || is_in_hub_cache;
    }
    let are_both_on_the_hub = is_hub_id(name) && !other.exists() && !own.exists();
    is_same_place(own, other).unwrap_or(is_in_hub_cache || (own_part == other_part && !are_both_on_the_hub))
}

/// `None` unless both exist.
fn is_same_place(first: &Path, second: &Path) -> Option<bool> {
    Some(fs::canonicalize(first).ok()? == fs::canonicalize(second).ok()?)
}

/// A relative path of two parts looks like one too, unless its folder is there.
fn is_hub_id(name: &str) -> bool {
    Repository::new(name).is_some() && !Path::new(name).parent().is_some_and(Path::exists)
}
