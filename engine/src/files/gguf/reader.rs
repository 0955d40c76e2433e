//! A model in one GGUF file or in several parts, read through memory maps.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{fused, origin, rope, tokenizer};
use crate::architecture::{GgufConfig, ModelConfig, WeightRole};
use crate::formats::gguf::TensorType;
use crate::formats::gguf::header::{Header, Listed, Settings};
use crate::formats::weights::{Entry, Shard, Storage};
use crate::formats::{Floats, Weights};
use crate::text::{TemplateSources, Tokenizer};
use crate::{Error, Result};

/// ggml's other types, which are refused by these names.
const UNSUPPORTED_TYPES: [(u32, &str); 9] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
];

pub(crate) struct GgufModel {
    /// The first has the metadata.
    parts: Vec<Shard>,
    /// By their names in transformers.
    tensors: BTreeMap<String, Entry>,
    source_id: Option<String>,
}

impl GgufModel {
    /// Reads every part's header, and checks the tensors against the metadata. With `whole`, their data must be there.
    pub(crate) fn open(path: &Path, whole: bool) -> Result<(Self, ModelConfig)> {
        let first = Shard::map(path)?;
        Self::read(path, &first, whole).map_err(|error| match (Header::parse(&first.map), &error) {
            (Ok(header), Error::File { problem, .. } | Error::Tensor { problem, .. })
                if origin::is_ollamas(path, &header) =>
            {
                let subject =
                    if let Error::Tensor { name, .. } = &error { format!("tensor {name:?} ") } else { String::new() };
                let cause = problem.split("; download").next().unwrap_or_default();
                let remedy =
                    "Many of those have a layout that only Ollama reads; use a GGUF file of the model from the hub";
                Error::file(
                    path,
                    format!("is one of Ollama's files, and cannot be loaded ({subject}{cause}). {remedy}"),
                )
            }
            _ => error,
        })
    }

    fn read(path: &Path, first: &Shard, whole: bool) -> Result<(Self, ModelConfig)> {
        let in_first = |problem| Error::file(path, problem);
        let Header { settings, tensors: listed } = Header::parse(&first.map).map_err(in_first)?;
        let mut stored = BTreeMap::new();
        let mut parts = vec![first.clone()];
        add_tensors(&mut stored, &parts, listed, whole)?;
        for path in later_parts(path, &settings).map_err(in_first)? {
            let part = Shard::map(&path)?;
            let in_part = |problem| Error::file(&path, problem);
            let header = Header::parse(&part.map).map_err(in_part)?;
            if header.settings.get("split.no").map_err(in_part)? != Some(parts.len() as u32) {
                return Err(in_part("is not the part that its name says; download it again".into()));
            }
            parts.push(part.clone());
            add_tensors(&mut stored, &parts, header.tensors, whole)?;
        }

        let described = GgufConfig::new(&settings, &stored).map_err(in_first)?;
        let (mut config, blocks) = (described.config().map_err(in_first)?, described.blocks().map_err(in_first)?);
        let original_positions = described.original_positions();
        if blocks > config.layers() {
            tracing::info!("the model's layers for multi-token prediction are not loaded");
            let block = |name: &str| name.strip_prefix("blk.")?.split_once('.')?.0.parse::<usize>().ok();
            stored.retain(|name, _| !block(name).is_some_and(|block| (config.layers()..blocks).contains(&block)));
        }
        rope::take_divisors(&mut config, &mut stored, &parts, original_positions)
            .map_err(|(name, problem)| Error::tensor(path, name, problem))?;
        fused::split(&config, &mut stored).map_err(|(name, problem)| Error::tensor(path, &name, problem))?;
        let mut tensors = BTreeMap::new();
        for id in config.weights() {
            let (name, shape) = (config.name(id), config.shape(id));
            let (own_name, own_shape) = (config.family.gguf_name(id), config.gguf_shape(id));
            let refuse = |problem: String| Error::tensor(path, &own_name, problem);
            let missing = "is missing, or is stored in a way that this release does not know";
            let entry = stored.remove(&own_name).ok_or_else(|| refuse(missing.into()))?;
            if entry.shape != own_shape && entry.shape != shape {
                return Err(refuse(format!("has the shape {:?}, but the metadata implies {own_shape:?}", entry.shape)));
            }
            if let Storage::Quantised(kind) = entry.storage {
                if !config.is_matrix(id) {
                    let problem = "but only projections, experts and embeddings may be quantised";
                    return Err(refuse(format!("is of type {kind}, {problem}")));
                }
                config.quantised.insert(name.clone(), kind);
            }
            if id.role == WeightRole::DeltaDecay
                && let Some(rate) = floats(&entry, &parts[entry.shard])
                    .iter()
                    .flatten()
                    .find(|&&rate| !(f32::MIN..=0.0).contains(&rate))
            {
                return Err(refuse(format!("holds {rate}, but must hold negative numbers; download the file again")));
            }
            tensors.insert(name, Entry { shape, convention: config.gguf_convention(id), ..entry });
        }
        for id in config.unused_weights() {
            stored.remove(&config.family.gguf_name(id));
        }
        if let Some(name) = stored.keys().next() {
            let problem = format!("has no place in a model of the architecture {}", config.family.name);
            return Err(Error::tensor(path, name, problem));
        }
        Ok((Self { parts, tensors, source_id: origin::source_id(&settings) }, config))
    }

    /// Its tensors, as transformers has them.
    pub(crate) fn weights(&self) -> Result<Weights> {
        for (name, entry) in &self.tensors {
            self.parts[entry.shard].check_holds(name, &entry.bytes)?;
        }
        Ok(Weights::new(&self.parts[0].path, self.parts.clone(), self.tensors.clone()))
    }

    pub(crate) fn has_tokenizer(&self) -> Result<bool> {
        self.with_settings(tokenizer::is_present)
    }

    /// `templates` take the place of the file's own.
    pub(crate) fn tokenizer(&self, config: &ModelConfig, templates: Option<TemplateSources>) -> Result<Tokenizer> {
        self.with_settings(|settings| tokenizer::read(settings, config.vocabulary, templates))
    }

    /// The hub's id of the model that it was made from.
    pub(crate) fn source_id(&self) -> Option<&str> {
        self.source_id.as_deref()
    }

    pub(crate) fn with_settings<T>(&self, read: impl FnOnce(&Settings) -> Result<T, String>) -> Result<T> {
        let Shard { path, map } = &self.parts[0];
        Header::parse(map).and_then(|header| read(&header.settings)).map_err(|problem| Error::file(path, problem))
    }
}

/// The other parts of a file whose name ends as `-00001-of-00003.gguf` does.
fn later_parts(first: &Path, settings: &Settings) -> Result<Vec<PathBuf>, String> {
    let count = settings.get::<u32>("split.count")?.unwrap_or(1);
    if count <= 1 {
        return Ok(Vec::new());
    }
    if count > u16::MAX.into() {
        return Err(format!("claims to have {count} parts; download it again"));
    }
    let ending = |number: u32| format!("-{number:05}-of-{count:05}.gguf");
    if settings.required::<u32>("split.no")? != 0 {
        return Err(format!("is a later part of a split model; pass the one whose name ends in {}", ending(1)));
    }
    let Some(stem) = first.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending(1))) else {
        return Err(format!(
            "is the first of {count} parts, so its name must end in {} for the rest to be found",
            ending(1)
        ));
    };
    let part = |number| match first.with_file_name(format!("{stem}{}", ending(number))) {
        path if path.exists() => Ok(path),
        path => Err(format!("is the first of {count} parts, and {} is missing; download them all", path.display())),
    };
    (2..=count).map(part).collect()
}

/// Adds the tensors of the last of `parts`.
pub(super) fn add_tensors(
    all: &mut BTreeMap<String, Entry>,
    parts: &[Shard],
    mut listed: Vec<Listed>,
    whole: bool,
) -> Result<()> {
    let (shard, mut end) = (parts.len() - 1, 0);
    listed.sort_by_key(|tensor| tensor.start);
    for Listed { name, shape, kind, start } in listed {
        let refuse = |problem: &str| Error::tensor(&parts[shard].path, name, problem);
        let (storage, length) = layout(kind, &shape).map_err(|problem| refuse(&problem))?;
        // Without this, a small file could hold a model of any size.
        if start < end {
            return Err(refuse("overlaps another; download the file again"));
        }
        end = start.saturating_add(length);
        if whole {
            parts[shard].check_holds(name, &(start..end))?;
        }
        if all.insert(name.into(), Entry::new(shard, storage, shape, start..end)).is_some() {
            return Err(refuse("comes twice; download the file again"));
        }
    }
    Ok(())
}

/// How a tensor of ggml's type `kind` is stored, and in how many bytes.
fn layout(kind: u32, shape: &[usize]) -> Result<(Storage, usize), String> {
    let elements = shape.iter().product::<usize>();
    let kind = match TensorType::from_id(kind) {
        Some(TensorType::Float(dtype)) => return Ok((Storage::Float(dtype), elements * dtype.size())),
        Some(TensorType::Quantised(kind)) => kind,
        None => {
            let name = UNSUPPORTED_TYPES.iter().find(|(id, _)| *id == kind).map(|(_, name)| format!(" ({name})"));
            let (name, remedy) = (name.unwrap_or_default(), "use another quantisation, such as Q4_K_M");
            return Err(format!("is of type {kind}{name}, which is not supported; {remedy}"));
        }
    };
    let (columns, block) = (shape.last().copied().unwrap_or(1), kind.block_elements());
    if !columns.is_multiple_of(block) {
        return Err(format!(
            "has rows of {columns} elements, but {kind} has blocks of {block}; download the file again"
        ));
    }
    Ok((Storage::Quantised(kind), elements / block * kind.block_bytes()))
}

/// The values of a tensor of floats. A header without its data gives none.
pub(super) fn floats(entry: &Entry, part: &Shard) -> Option<Vec<f32>> {
    Some(entry.storage.dtype()?.decode(part.map.get(entry.bytes.clone())?))
}
