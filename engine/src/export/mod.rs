//! Writes a model as a GGUF file that llama.cpp runs.

mod progress;
mod random;

use std::collections::HashMap;
use std::path::Path;

use rayon::prelude::*;

use self::progress::Progress;
use self::random::RandomWeights;
use crate::formats::atomic::Sink;
pub use crate::formats::gguf::FileType;
use crate::formats::gguf::{
    Description, Metadata, Place, ROPE_DIVISORS, TensorInfo, TensorType, Value, vocabulary, writer,
};
use crate::formats::{Adapter, Dtype, FeedForward, LoraWeights, ModelConfig, ModelFolder, Tensor, Weights};
use crate::text::Tokenizer;
use crate::{Error, Result};

/// Rows are encoded in parallel, this many at a time, so that no tensor is ever in memory as f32.
const BATCH_ROWS: usize = 2048;

/// A tensor of the file.
struct Slot {
    /// In transformers, like the shape.
    name: String,
    shape: Vec<usize>,
    place: Place,
    info: TensorInfo,
}

/// Writes `model` to `output`, atomically, with the peft adapter in the folder `adapter` merged into it in f32.
pub fn export(model: &ModelFolder, adapter: Option<&Path>, output: &Path, file_type: FileType) -> Result<()> {
    refuse_gguf(model)?;
    if let FileType::Uniform(kind) = file_type {
        return Err(Error::Setting(format!(
            "only random weights can be exported as {}; use f32, f16, bf16, q8_0 or q4_k_m, and llama-quantize for the rest",
            kind.to_string().to_lowercase()
        )));
    }
    let config = model.config();
    let adapter = adapter.map(|folder| Adapter::open_for(folder, model)).transpose()?;
    let tokenizer = model.adapted_tokenizer(adapter.as_ref())?;
    let weights = model.weights()?;
    let projections = config.all_projections().map(|one| (format!("{}.weight", one.module), one));
    let projections = HashMap::<_, _>::from_iter(projections);

    let metadata = other_metadata(model, adapter.as_ref(), Some(&tokenizer), file_type)?;
    write(model, metadata, output, &slots(config, file_type), |slot, file| {
        let original = Original::new(&weights, slot)?;
        let lora =
            adapter.as_ref().zip(projections.get(&slot.name)).map(|(adapter, projection)| adapter.get(projection));
        let update = lora.transpose()?.flatten().map(Update::new);
        let (convention, column_order) = (slot.place.convention(config), slot.place.column_order(config));
        let row = |stored| {
            let row = convention.rows.map_or(stored, |order| order.original(stored));
            let mut values = original.row(row);
            if let Some(update) = &update {
                update.add_to_row(row, &mut values);
            }
            let column = |stored| column_order.map_or(stored, |order| order.original(stored));
            (0..values.len()).map(|stored| convention.values.stored(values[column(stored)])).collect()
        };
        let refuse = |problem| Error::tensor(Path::new(model.name()), &slot.name, problem);
        write_rows(file, slot.info.kind, slot.shape.iter().product::<usize>() / original.columns, row, refuse)
    })
}

/// Writes a model of `model`'s shape with random weights, for benchmarks. It needs no file but `config.json`.
pub fn export_random(model: &ModelFolder, output: &Path, file_type: FileType) -> Result<()> {
    refuse_gguf(model)?;
    let tokenizer = model.has_tokenizer()?.then(|| model.tokenizer()).transpose()?;
    let slots = slots(model.config(), file_type);
    let mut weights = RandomWeights::new(model.config(), &slots);
    let metadata = other_metadata(model, None, tokenizer.as_ref(), file_type)?;
    write(model, metadata, output, &slots, |slot, file| weights.write(slot, file))
}

fn refuse_gguf(model: &ModelFolder) -> Result<()> {
    let problem = "it is a GGUF file already. Export from the folder or hub id that it was made from, which takes the \
                   same --adapter; `generate`, `chat` and `serve` take an adapter beside a GGUF file";
    if model.is_gguf() { Err(model.error(problem.into())) } else { Ok(()) }
}

/// The experts' gates and ups are apart, since llama.cpp does not take them fused for every family.
fn slots(config: &ModelConfig, file_type: FileType) -> Vec<Slot> {
    let mut apart = config.clone();
    for feed_forward in &mut apart.feed_forwards {
        if let FeedForward::Experts(experts) = feed_forward {
            experts.fused = false;
        }
    }
    let slot = |(name, shape): (String, Vec<usize>)| {
        let place = Place::of(config, &name);
        let kind = file_type.tensor_type(config, &place, &shape);
        Slot { info: TensorInfo { name: place.gguf_name(), shape: place.shape(&shape), kind }, name, shape, place }
    };
    apart.tensors().into_iter().map(slot).collect()
}

fn write(
    model: &ModelFolder,
    other_metadata: Metadata,
    output: &Path,
    slots: &[Slot],
    mut fill: impl FnMut(&Slot, &mut Sink) -> Result<()>,
) -> Result<()> {
    let description = Description::new(model.config()).map_err(|problem| model.error(problem))?;
    let metadata = [description.metadata(model.config()), other_metadata].concat();
    let mut tensors = Vec::from_iter(slots.iter().map(|slot| slot.info.clone()));
    let (divisors, kind) = (description.rope_divisors.unwrap_or_default(), TensorType::Float(Dtype::F32));
    if !divisors.is_empty() {
        tensors.push(TensorInfo { name: ROPE_DIVISORS.into(), shape: vec![divisors.len()], kind });
    }
    let mut progress = Progress::new(tensors.iter().map(TensorInfo::bytes).sum());
    writer::write(output, &metadata, &tensors, |index, file| match slots.get(index) {
        Some(slot) => fill(slot, file).map(|()| progress.add(slot.info.bytes())),
        None => file.write(&kind.encode(&divisors)),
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
        ("general.name".into(), Value::String(name.into())),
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
    metadata.extend(match tokenizer {
        None => vocabulary::none(),
        Some(tokenizer) => vocabulary::metadata(tokenizer, model.config().vocabulary)?.ok_or_else(|| {
            let known = "only SentencePiece BPE, Gemma's, and the rules of GPT-2, SmolLM, Qwen and Llama 3 are known";
            model.error(format!("its tokenizer cannot be exported: {known}. Use llama.cpp's converter"))
        })?,
    });
    Ok(metadata)
}

/// The rows that a slot is made from. A vector's rows are its elements.
struct Original<'a> {
    tensor: Tensor<'a>,
    columns: usize,
    /// For the experts' gates or ups: which half of each expert's fused rows they are, and the rows in a half.
    half: Option<(usize, usize)>,
}

impl<'a> Original<'a> {
    fn new(weights: &'a Weights, Slot { name, shape, place, .. }: &Slot) -> Result<Self> {
        let half = ["ffn_gate_exps", "ffn_up_exps"].iter().position(|&module| module == place.module());
        let tensor = match (half, name.rsplit_once('.')) {
            (Some(_), Some((experts, _))) => {
                weights.get(&format!("{experts}.gate_up_proj"), &[shape[0], 2 * shape[1], shape[2]])?
            }
            _ => weights.get(name, shape)?,
        };
        Ok(Self { tensor, columns: shape[1..].last().copied().unwrap_or(1), half: half.map(|half| (half, shape[1])) })
    }

    fn row(&self, row: usize) -> Vec<f32> {
        let row = self.half.map_or(row, |(half, rows)| (2 * (row / rows) + half) * rows + row % rows);
        let (dtype, bytes) = (self.tensor.dtype(), self.tensor.bytes());
        dtype.decode(&bytes[row * self.columns * dtype.size()..][..self.columns * dtype.size()])
    }
}

/// What an adapter adds to one weight: `b * a`, with the scale already in `b`.
struct Update {
    a: Vec<f32>,
    b: Vec<f32>,
    rank: usize,
}

impl Update {
    fn new(lora: LoraWeights) -> Self {
        let b = lora.b.to_f32().into_iter().map(|value| value * lora.scale).collect();
        Self { a: lora.a.to_f32(), b, rank: lora.rank }
    }

    fn add_to_row(&self, row: usize, values: &mut [f32]) {
        for (b, a) in self.b[row * self.rank..][..self.rank].iter().zip(self.a.chunks(values.len())) {
            values.iter_mut().zip(a).for_each(|(value, a)| *value += b * a);
        }
    }
}
