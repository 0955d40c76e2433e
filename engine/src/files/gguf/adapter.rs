//! A LoRA adapter in the GGUF file that llama.cpp takes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::reader::add_tensors;
use crate::architecture::{ModelConfig, Projection, WeightId};
use crate::formats::Weights;
use crate::formats::convention::Order;
use crate::formats::gguf::header::{Header, Settings};
use crate::formats::weights::Shard;
use crate::{Error, Result};

/// An adapter that is known to fit its model.
pub(crate) struct GgufAdapter {
    weights: Weights,
    /// By the projections' modules. GGUF has a few projections as several tensors, each with an adapter of its own.
    parts: BTreeMap<String, Vec<Part>>,
}

struct Part {
    /// Of A and of B.
    names: [String; 2],
    rank: usize,
    scale: f32,
    /// Where its outputs start among the projection's.
    first_output: usize,
    outputs: usize,
    /// The order of A's columns, unless it is the decoder's.
    column_order: Option<Order>,
}

impl GgufAdapter {
    /// `model` has its matrices divided as its GGUF file has them.
    pub(crate) fn open(path: &Path, model: &ModelConfig) -> Result<Self> {
        let (files, mut entries) = (vec![Shard::map(path)?], BTreeMap::new());
        let in_file = |problem| Error::file(path, problem);
        let Header { settings, tensors } = Header::parse(&files[0].map).map_err(in_file)?;
        let alpha = read_alpha(&settings, model).map_err(in_file)?;
        add_tensors(&mut entries, &files, tensors, true)?;
        let mut weights = Weights::new(path, files, entries);

        let names_of = |id: WeightId| ["a", "b"].map(|matrix| format!("{}.lora_{matrix}", model.family.gguf_name(id)));
        let mut used = BTreeSet::from_iter(model.unused_weights().into_iter().flat_map(names_of));
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for Projection { id, module, inputs, .. } in model.all_projections() {
            for id in model.parts(id) {
                let (names, outputs) = (names_of(id), model.shape(id)[0]);
                let Some(&[rank @ 1..=usize::MAX, _]) = weights.shape(&names[0]) else { continue };
                for (name, shape) in names.iter().zip([[rank, inputs], [outputs, rank]]) {
                    if weights.shape(name) != Some(&shape[..]) {
                        let problem = format!("must be there with the shape {shape:?}; is the adapter for this model?");
                        return Err(Error::tensor(path, name, problem));
                    }
                    weights.float_type(name, &shape)?;
                }
                if let Some(order) = model.gguf_convention(id).rows {
                    weights.set_row_order(&names[1], order);
                }
                used.extend(names.clone());
                // llama.cpp takes an alpha of zero for a scale of one.
                let scale = if alpha == 0.0 { 1.0 } else { alpha / rank as f32 };
                let (first_output, column_order) = (model.whole(id).1, model.gguf_column_order(id));
                let part = Part { names, rank, scale, first_output, outputs, column_order };
                parts.entry(module.clone()).or_default().push(part);
            }
        }
        if let Some(name) = weights.names().find(|&name| !used.contains(name)) {
            let problem = "is not LoRA on a projection of this model's layers. Check the base model; an adapter of the \
                           embedding, the head, the norms or routed experts must be merged into it";
            return Err(Error::tensor(path, name, problem));
        }
        Ok(Self { weights, parts })
    }

    /// It is 0 if `projection` is not a target.
    pub(crate) fn rank(&self, projection: &Projection) -> usize {
        self.parts_of(projection).iter().map(|part| part.rank).sum()
    }

    /// A as `[rank, inputs]` and B, times its scale, as `[outputs, rank]`. Each part has some of the ranks to itself.
    pub(crate) fn matrices(&self, projection: &Projection) -> Result<[Vec<f32>; 2]> {
        let (rank, inputs, mut first_rank) = (self.rank(projection), projection.inputs, 0);
        let [mut a, mut b] = [inputs, projection.outputs].map(|width| vec![0.0; rank * width]);
        for part in self.parts_of(projection) {
            for (at, value) in self.weights.get(&part.names[0], &[part.rank, inputs])?.to_f32().into_iter().enumerate()
            {
                let column = part.column_order.map_or(at % inputs, |order| order.original(at % inputs));
                a[(first_rank + at / inputs) * inputs + column] = value;
            }
            let of_b = self.weights.get(&part.names[1], &[part.outputs, part.rank])?.to_f32();
            for (at, value) in of_b.into_iter().enumerate() {
                b[(part.first_output + at / part.rank) * rank + first_rank + at % part.rank] = part.scale * value;
            }
            first_rank += part.rank;
        }
        Ok([a, b])
    }

    fn parts_of(&self, projection: &Projection) -> &[Part] {
        self.parts.get(&projection.module).map_or(&[], Vec::as_slice)
    }
}

/// Refuses all but a plain LoRA adapter for the architecture of `model`.
fn read_alpha(settings: &Settings, model: &ModelConfig) -> Result<f32, String> {
    if settings.get::<&str>("general.type")? != Some("adapter") || settings.get("adapter.type")? != Some("lora") {
        return Err("is not a LoRA adapter: `general.type` must be \"adapter\", and `adapter.type` \"lora\"".into());
    }
    let (architecture, expected) = (settings.required::<&str>("general.architecture")?, model.family.name);
    if architecture != expected {
        return Err(format!("is an adapter for the architecture {architecture:?}, but the model's is {expected:?}"));
    }
    if let Some(key) = settings.keys().find(|key| key.starts_with("adapter.alora.")) {
        return Err(format!("is an activated LoRA (`{key}`), which is not supported"));
    }
    Ok(settings.get::<f32>("adapter.lora.alpha")?.unwrap_or(0.0))
}
