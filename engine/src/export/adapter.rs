//! Writes a LoRA adapter alone, as the GGUF file that llama.cpp applies to a base model while it runs.

use std::path::Path;

use lanefuse::DType;

use super::write_rows;
use crate::architecture::{Description, FileType, ModelConfig, Projection, WeightId};
use crate::files::{Adapter, LoraWeights, ModelFolder};
use crate::formats::convention::Order;
use crate::formats::gguf::{TensorInfo, TensorType, Value, writer};
use crate::formats::{Tensor, json};
use crate::{Error, Result, Setting};

/// An A or a B matrix of the file.
struct Factor<'a> {
    info: TensorInfo,
    /// Its name in peft's file.
    source_name: String,
    source: &'a Tensor<'a>,
    /// Where its rows start among those of `source`.
    first_row: usize,
    multiplier: f32,
    row_order: Option<Order>,
    column_order: Option<Order>,
}

/// Writes the peft adapter in `folder` to `output`, atomically, in a type of floats. No weight of `model` is read, and it
/// may be a GGUF file.
pub fn export_adapter(model: &ModelFolder, folder: &Path, output: &Path, file_type: FileType) -> Result<()> {
    let kind = TensorType::Float(match file_type {
        FileType::F32 => DType::F32,
        FileType::F16 => DType::F16,
        FileType::Bf16 => DType::BF16,
        _ => {
            return Err(Error::Setting(format!(
                "an adapter alone is not quantised, so {} must be f32, f16 or bf16; its base may be of any type",
                Setting("type")
            )));
        }
    });
    let config = model.config();
    if !model.is_gguf() {
        // The adapter is of no use if llama.cpp cannot run its base.
        Description::new(config).map_err(|problem| model.error(problem))?;
    }
    let (adapter, source) = (Adapter::open_for(folder, model)?, folder.join(Adapter::WEIGHTS_FILE));
    let mut adapted = Vec::new();
    for projection in config.all_projections() {
        adapted.extend(adapter.get(&projection)?.map(|lora| (projection, lora)));
    }
    if adapted.is_empty() {
        return Err(Error::file(&source, "adapts no projection of this model, so there is nothing to export"));
    }
    warn_of_template(model, folder)?;

    // llama.cpp would take an alpha of zero for a scale of one.
    let alpha = adapted.iter().map(|(_, lora)| own_alpha(lora)).find(|&alpha| alpha != 0.0).unwrap_or(1.0);
    let stored = if model.is_gguf() { config } else { &config.as_exported() };
    let mut all = Vec::new();
    for (projection, lora) in &adapted {
        all.extend(
            stored.parts(projection.id).into_iter().flat_map(|id| factors(stored, projection, id, lora, alpha, kind)),
        );
    }
    let text = |text: &str| Value::String(text.into());
    let metadata = Vec::from([
        ("general.architecture".into(), text(config.family.name)),
        ("general.type".into(), text("adapter")),
        ("adapter.type".into(), text("lora")),
        ("adapter.lora.alpha".into(), Value::F32(alpha)),
    ]);
    let tensors = Vec::from_iter(all.iter().map(|factor| factor.info.clone()));
    writer::write(output, &metadata, &tensors, |index, file| {
        let Factor { info, source_name, source: tensor, first_row, multiplier, row_order, column_order } = &all[index];
        let (values, columns) = (tensor.to_f32(), info.shape[1]);
        let original = |order: &Option<Order>, stored| order.map_or(stored, |order| order.original(stored));
        let row = |stored| {
            let values = &values[(first_row + original(row_order, stored)) * columns..][..columns];
            (0..columns).map(|stored| multiplier * values[original(column_order, stored)]).collect()
        };
        write_rows(file, kind, info.shape[0], row, |problem| Error::tensor(&source, source_name, problem))
    })
}

/// The alpha from which llama.cpp would get this projection's scale: it divides alpha by the rank.
fn own_alpha(lora: &LoraWeights) -> f32 {
    lora.scale * lora.rank as f32
}

/// For the weight `id`, which is `projection`'s matrix or a part of it.
///
/// A's columns and B's rows are in the order that the base's weight has in GGUF. A file has one `alpha`, so where a
/// projection has another, B makes up the difference.
fn factors<'a>(
    config: &ModelConfig,
    projection: &Projection,
    id: WeightId,
    lora: &'a LoraWeights<'a>,
    alpha: f32,
    kind: TensorType,
) -> [Factor<'a>; 2] {
    let multiplier = own_alpha(lora) / alpha;
    let [a_name, b_name] = Adapter::tensor_names(&projection.module);
    let info =
        |matrix, shape| TensorInfo { name: format!("{}.lora_{matrix}", config.family.gguf_name(id)), shape, kind };
    [
        Factor {
            info: info('a', vec![lora.rank, projection.inputs]),
            source_name: a_name,
            source: &lora.a,
            first_row: 0,
            multiplier: 1.0,
            row_order: None,
            column_order: config.gguf_column_order(id),
        },
        Factor {
            info: info('b', vec![config.shape(id)[0], lora.rank]),
            source_name: b_name,
            source: &lora.b,
            first_row: config.whole(id).1,
            multiplier,
            row_order: config.gguf_convention(id).rows,
            column_order: None,
        },
    ]
}

/// llama.cpp takes the chat template from the base's file, even if the adapter was trained with another.
fn warn_of_template(model: &ModelFolder, folder: &Path) -> Result<()> {
    let path = folder.join("chat_template.jinja");
    if !path.exists() {
        return Ok(());
    }
    let (own, tokenizer) = (json::read_text(&path)?, model.has_tokenizer()?.then(|| model.tokenizer()).transpose()?);
    if !tokenizer.is_some_and(|tokenizer| tokenizer.template().is_ok_and(|template| template.source() == own)) {
        tracing::warn!(
            "the adapter has a chat template of its own, which its GGUF file cannot bring along; give llama-server {} {}",
            Setting("chat_template_file"),
            path.display()
        );
    }
    Ok(())
}
