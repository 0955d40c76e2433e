//! Writes a model, or an adapter alone, as a GGUF file that llama.cpp runs.

mod adapter;
mod progress;
mod random;

use std::path::Path;

use lanefuse::{DType, QuantType};
use rayon::prelude::*;

pub use self::adapter::export_adapter;
use self::progress::Progress;
use self::random::RandomWeights;
use crate::architecture::{Description, FileType, ModelConfig, WeightId, WeightRole};
use crate::files::gguf::{spaces, vocabulary};
use crate::files::{Adapter, LoraWeights, ModelFolder};
use crate::formats::atomic::Sink;
use crate::formats::gguf::{Metadata, TensorInfo, TensorType, Value, writer};
use crate::formats::{Floats, Tensor, Weights};
use crate::text::Tokenizer;
use crate::{Error, Result, Setting};

/// Rows are encoded in parallel, this many at a time, so that no tensor is ever in memory as f32.
const BATCH_ROWS: usize = 2048;

/// A tensor of the file.
struct OutputTensor {
    id: WeightId,
    /// Its shape in transformers.
    shape: Vec<usize>,
    info: TensorInfo,
}

/// Writes `model` to `output`, atomically, with the peft adapter in the folder `adapter` merged into it in f32.
pub fn export(model: &ModelFolder, adapter: Option<&Path>, output: &Path, file_type: FileType) -> Result<()> {
    refuse_gguf(model)?;
    let file_type = file_type.for_real_weights()?;
    let adapter = adapter.map(|folder| Adapter::open_for(folder, model)).transpose()?;
    let base = model.config();
    let tied = adapter.as_ref().map_or(base.tied, |adapter| adapter.config().leaves_tied(base));
    let config = &ModelConfig { tied, ..base.clone() };
    let adapts_mxfp4 = |adapter: &Adapter| {
        (0..base.layers())
            .flat_map(|layer| adapter.config().expert_targets(base, layer))
            .any(|of| base.stays_in_mxfp4(of.id))
    };
    if adapter.as_ref().is_some_and(adapts_mxfp4) {
        return Err(model.error(format!(
            "its experts are in MXFP4, whose steps are too coarse to hold their adapter; export that with {}, or merge it \
             into a release in bf16",
            Setting("adapter_only")
        )));
    }
    let tokenizer = model.adapted_tokenizer(adapter.as_ref())?;
    let weights = model.weights()?;

    let metadata = other_metadata(model, adapter.as_ref(), Some(&tokenizer), file_type)?;
    write(model, metadata, output, &outputs(config, file_type), |out, file| {
        if base.stays_in_mxfp4(out.id) {
            return copy_mxfp4(&weights, base, out.id, file);
        }
        let (whole, first_row) = config.whole(out.id);
        let original = Original::new(&weights, adapter.as_ref(), base, whole)?;
        let (convention, column_order) = (config.gguf_convention(out.id), config.gguf_column_order(out.id));
        let row = |stored| {
            let values = original.row(first_row + convention.rows.map_or(stored, |order| order.original(stored)));
            let column = |stored| column_order.map_or(stored, |order| order.original(stored));
            (0..values.len()).map(|stored| convention.values.stored(values[column(stored)])).collect()
        };
        let refuse = |problem| Error::tensor(Path::new(model.name()), &config.name(whole), problem);
        write_rows(file, out.info.kind, out.shape.iter().product::<usize>() / original.columns, row, refuse)
    })
}

/// Writes a model of `model`'s shape with random weights, for benchmarks. It needs no file but `config.json`.
pub fn export_random(model: &ModelFolder, output: &Path, file_type: FileType) -> Result<()> {
    refuse_gguf(model)?;
    let tokenizer = model.has_tokenizer()?.then(|| model.tokenizer()).transpose()?;
    let outputs = outputs(model.config(), file_type);
    let mut weights = RandomWeights::new(model.config(), &outputs);
    let metadata = other_metadata(model, None, tokenizer.as_ref(), file_type)?;
    write(model, metadata, output, &outputs, |out, file| weights.write(out, file))
}

fn refuse_gguf(model: &ModelFolder) -> Result<()> {
    let problem = format!(
        "it is a GGUF file already. Export from the folder or hub id that it was made from, which takes the \
                   same {}; `generate`, `chat` and `serve` take an adapter beside a GGUF file",
        Setting("adapter")
    );
    if model.is_gguf() { Err(model.error(problem)) } else { Ok(()) }
}

fn outputs(config: &ModelConfig, file_type: FileType) -> Vec<OutputTensor> {
    let out = |id| {
        let (name, kind) = (config.family.gguf_name(id), file_type.tensor_type(config, id));
        OutputTensor { id, shape: config.shape(id), info: TensorInfo { name, shape: config.gguf_shape(id), kind } }
    };
    config.as_exported().weights().into_iter().map(out).collect()
}

fn write(
    model: &ModelFolder,
    other_metadata: Metadata,
    output: &Path,
    outputs: &[OutputTensor],
    mut fill: impl FnMut(&OutputTensor, &mut Sink) -> Result<()>,
) -> Result<()> {
    let description = Description::new(model.config()).map_err(|problem| model.error(problem))?;
    if let Some(window) = description.ignored_window {
        tracing::warn!(
            "llama.cpp ignores this family's sliding window, so the file's context is cut to its {window} tokens"
        );
    }
    let metadata = [description.metadata(model.config()), other_metadata].concat();
    let mut tensors = Vec::from_iter(outputs.iter().map(|out| out.info.clone()));
    let (of_rope, kind) = (description.rope_tensors(), TensorType::Float(DType::F32));
    tensors.extend(of_rope.iter().map(|&(name, values)| TensorInfo {
        name: name.into(),
        shape: vec![values.len()],
        kind,
    }));
    let mut progress = Progress::new(tensors.iter().map(TensorInfo::bytes).sum());
    writer::write(output, &metadata, &tensors, |index, file| match outputs.get(index) {
        Some(out) => fill(out, file).map(|()| progress.add(out.info.bytes())),
        None => file.write(&kind.encode(of_rope[index - outputs.len()].1)),
    })
}

fn write_rows(
    file: &mut Sink,
    kind: TensorType,
    rows: usize,
    row: impl Fn(usize) -> Vec<f32> + Sync,
    refuse: impl Fn(String) -> Error + Sync,
) -> Result<()> {
    let encode = |index| {
        let values = row(index);
        match values.iter().find(|value| value.is_nan() || value.abs() > kind.limit()) {
            None => Ok(kind.encode(&values)),
            Some(value) if value.is_finite() => Err(refuse(format!("holds {value}, too much for f16; export as bf16"))),
            Some(value) => Err(refuse(format!("holds {value}; the model or its adapter is damaged, or has diverged"))),
        }
    };
    for start in (0..rows).step_by(BATCH_ROWS) {
        let batch = start..rows.min(start + BATCH_ROWS);
        for bytes in batch.into_par_iter().map(encode).collect::<Result<Vec<_>>>()? {
            file.write(&bytes)?;
        }
    }
    Ok(())
}

/// All but the shape.
fn other_metadata(
    model: &ModelFolder,
    adapter: Option<&Adapter>,
    tokenizer: Option<&Tokenizer>,
    file_type: FileType,
) -> Result<Metadata> {
    // The folder's name alone: the rest of a path is nobody else's business.
    let name = Path::new(model.name()).file_name().unwrap_or_default().to_string_lossy();
    let mut metadata = Vec::from([
        ("general.name".into(), Value::String(spaces::model_name(&name, tokenizer))),
        ("general.quantization_version".into(), Value::U32(2)),
    ]);
    metadata.extend(file_type.number().map(|number| ("general.file_type".into(), Value::U32(number))));
    let url = |id| Value::String(format!("https://huggingface.co/{id}"));
    metadata.extend(match adapter {
        // With an adapter merged into it, it is no longer the hub's model.
        Some(adapter) => Some((Adapter::MERGED_KEY.into(), Value::U32(adapter.checksum()?))),
        None => model.hub_id().map(|id| ("general.source.repo_url".into(), url(id))),
    });
    metadata.extend(model.sampling_defaults()?.metadata());
    metadata.extend(model.exported_pooling().map(|pooling| pooling.metadata(model.config().family.name)));
    metadata.extend(match tokenizer {
        None => vocabulary::none(),
        Some(tokenizer) => vocabulary::metadata(tokenizer, model.config().vocabulary)?.ok_or_else(|| {
            let known =
                "only SentencePiece BPE, Gemma's, and the rules of GPT-2, SmolLM, Qwen, Llama 3, Mistral and Phi-4 are known";
            model.error(format!("its tokenizer cannot be exported: {known}. Use llama.cpp's converter"))
        })?,
    });
    Ok(metadata)
}

/// The tensor that holds `id` in a folder. For the experts' gates or ups, also which half of each expert's part they are.
fn as_in_folder(id: WeightId) -> (WeightId, Option<usize>) {
    let half = [WeightRole::ExpertsGate, WeightRole::ExpertsUp].iter().position(|&role| role == id.role);
    (WeightId { role: half.map_or(id.role, |_| WeightRole::ExpertsGateUp), ..id }, half)
}

/// Writes the blocks of the experts' matrix `id` as they are.
fn copy_mxfp4(weights: &Weights, config: &ModelConfig, id: WeightId, file: &mut Sink) -> Result<()> {
    let (stored, half) = as_in_folder(id);
    let (shape, parts) = (config.shape(stored), 1 + usize::from(half.is_some()));
    let blocks = weights.blocks(&config.name(stored), QuantType::MXFP4, &shape)?;
    let pieces = blocks.bytes().chunks(blocks.bytes().len() / (shape[0] * parts));
    pieces.skip(half.unwrap_or(0)).step_by(parts).try_for_each(|piece| file.write(piece))
}

/// The rows that an output tensor is made from, with any adapter merged into them. A vector's rows are its elements.
struct Original<'a> {
    tensor: Tensor<'a>,
    columns: usize,
    /// For the experts' gates or ups: which half of each expert's fused rows they are, and the rows in a half.
    half: Option<(usize, usize)>,
    update: Option<Update>,
}

impl<'a> Original<'a> {
    fn new(weights: &'a Weights, adapter: Option<&'a Adapter>, config: &ModelConfig, id: WeightId) -> Result<Self> {
        let shape = config.shape(id);
        let (stored, half) = as_in_folder(id);
        let (copy, lora) = match (adapter, id.role) {
            (None, _) => (None, None),
            (Some(adapter), WeightRole::Embedding | WeightRole::Head) => (adapter.copy_of(config, id.role)?, None),
            (Some(adapter), _) => (None, adapter.of_weight(config, stored)?),
        };
        // An adapter's copy of a tied embedding leaves the base's to be the head.
        let stored = if id.role == WeightRole::Head { config.head() } else { stored };
        Ok(Self {
            tensor: copy.map_or_else(|| weights.get(&config.name(stored), &config.shape(stored)), Ok)?,
            columns: shape[1..].last().copied().unwrap_or(1),
            half: half.map(|half| (half, if id.is_bias { 1 } else { shape[1] })),
            update: lora.map(Update::new),
        })
    }

    fn row(&self, row: usize) -> Vec<f32> {
        let row = self.half.map_or(row, |(half, rows)| (2 * (row / rows) + half) * rows + row % rows);
        let (dtype, bytes) = (self.tensor.dtype(), self.tensor.bytes());
        let mut values = dtype.decode(&bytes[row * self.columns * dtype.size()..][..self.columns * dtype.size()]);
        if let Some(update) = &self.update {
            update.add_to_row(row, &mut values);
        }
        values
    }
}

/// What an adapter adds to one weight: `b * a`, with the scale already in `b`. Both lie as in [`LoraWeights`].
struct Update {
    a: Vec<f32>,
    b: Vec<f32>,
    experts: usize,
    rank: usize,
}

impl Update {
    fn new(lora: LoraWeights) -> Self {
        let b = lora.b.to_f32().into_iter().map(|value| value * lora.scale).collect();
        Self { a: lora.a.to_f32(), b, experts: lora.experts, rank: lora.rank }
    }

    fn add_to_row(&self, row: usize, values: &mut [f32]) {
        let Self { experts, rank, .. } = *self;
        let outputs = self.b.len() / (rank * experts);
        let (expert, output) = (row / outputs, row % outputs);
        let b = self.b[output * rank * experts + expert..].iter().step_by(experts);
        for (b, a) in b.zip(self.a.chunks(values.len()).skip(expert * rank).take(rank)) {
            values.iter_mut().zip(a).for_each(|(value, a)| *value += b * a);
        }
    }
}
