//! Writes a LoRA adapter alone, as the GGUF file that llama.cpp applies to a base model while it runs.

use std::path::Path;

use lanefuse::DType;

use super::write_rows;
use crate::architecture::{Description, FileType, ModelConfig, WeightId, WeightRole};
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
    /// How many experts take turns in a row of `source`. The file has one expert's rows after another's.
    interleaved: usize,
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
    if adapter.config().saved_modules(config).contains(&true) {
        let problem = format!(
            "holds a trained embedding or head (`modules_to_save`), which llama.cpp's adapters cannot; leave out {} to \
             merge it into the model",
            Setting("adapter_only")
        );
        return Err(Error::file(&source, problem));
    }
    let stored = if model.is_gguf() { config } else { &config.as_exported() };
    // Each adapter with its module, and the base's tensors that it belongs to with their first rows in its B.
    let mut adapted = Vec::new();
    for layer in 0..config.layers() {
        for projection in config.projections(layer) {
            let parts = Vec::from_iter(stored.parts(projection.id).into_iter().map(|id| (id, stored.whole(id).1)));
            adapted.extend(adapter.get(&projection)?.map(|lora| (lora, projection.module, parts)));
        }
        for target in adapter.config().expert_targets(config, layer) {
            adapted.push((adapter.of_experts(&target)?, target.module, parts_of_experts(stored, layer, target.id)));
        }
    }
    if adapted.is_empty() {
        return Err(Error::file(&source, "adapts no projection of this model, so there is nothing to export"));
    }
    warn_of_template(model, folder)?;

    // llama.cpp would take an alpha of zero for a scale of one.
    let alpha = adapted.iter().map(|(lora, ..)| own_alpha(lora)).find(|&alpha| alpha != 0.0).unwrap_or(1.0);
    let mut all = Vec::new();
    for (lora, module, parts) in &adapted {
        all.extend(parts.iter().flat_map(|&part| factors(stored, module, part, lora, alpha, kind)));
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
        let Factor { info, source_name, source: tensor, first_row, interleaved, multiplier, row_order, column_order } =
            &all[index];
        let (values, columns) = (tensor.to_f32(), info.shape[info.shape.len() - 1]);
        let rows = info.shape.iter().product::<usize>() / columns;
        let original = |order: &Option<Order>, stored| order.map_or(stored, |order| order.original(stored));
        let row = |stored: usize| {
            let (expert, stored) = (stored / (rows / interleaved), stored % (rows / interleaved));
            let values = &values[(first_row + original(row_order, stored)) * columns * interleaved + expert..];
            (0..columns).map(|stored| multiplier * values[original(column_order, stored) * interleaved]).collect()
        };
        write_rows(file, kind, rows, row, |problem| Error::tensor(&source, source_name, problem))
    })
}

/// The alpha from which llama.cpp would get this projection's scale: it divides alpha by the rank.
fn own_alpha(lora: &LoraWeights) -> f32 {
    lora.scale * lora.rank as f32
}

/// The tensors in which `config` has the experts' weight `id`, each with its first row in an expert's matrix.
fn parts_of_experts(config: &ModelConfig, layer: usize, id: WeightId) -> Vec<(WeightId, usize)> {
    if config.feed_forwards[layer].parameters().contains(&id.role) {
        return vec![(id, 0)];
    }
    let [gates, ups] = [WeightRole::ExpertsGate, WeightRole::ExpertsUp].map(|role| role.in_layer(layer));
    vec![(gates, 0), (ups, config.shape(gates)[1])]
}

/// For the weight `id`, which is `module`'s matrix or the part of it from `first_row` on.
///
/// A's columns and B's rows are in the order that the base's weight has in GGUF. A file has one `alpha`, so where a
/// projection has another, B makes up the difference.
fn factors<'a>(
    config: &ModelConfig,
    module: &str,
    (id, first_row): (WeightId, usize),
    lora: &'a LoraWeights<'a>,
    alpha: f32,
    kind: TensorType,
) -> [Factor<'a>; 2] {
    let multiplier = own_alpha(lora) / alpha;
    let [a_name, b_name] = Adapter::tensor_names(module);
    let shape = config.shape(id);
    let (experts, &[outputs, inputs]) = shape.split_last_chunk().expect("it is a matrix, or one for each expert");
    let info =
        |matrix, shape| TensorInfo { name: format!("{}.lora_{matrix}", config.family.gguf_name(id)), shape, kind };
    [
        Factor {
            info: info('a', [experts, &[lora.rank, inputs]].concat()),
            source_name: a_name,
            source: &lora.a,
            first_row: 0,
            interleaved: 1,
            multiplier: 1.0,
            row_order: None,
            column_order: config.gguf_column_order(id),
        },
        Factor {
            info: info('b', [experts, &[outputs, lora.rank]].concat()),
            source_name: b_name,
            source: &lora.b,
            first_row,
            interleaved: lora.experts,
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
