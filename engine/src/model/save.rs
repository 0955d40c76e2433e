//! Writes a model's weights in transformers' and peft's layouts, one tensor at a time.

use std::collections::BTreeMap;
use std::path::Path;

use lanefuse::{DType, Matmul, Tensor};

use super::Model;
use super::lora::{Update, b_as_stored};
use super::tensors::bytes;
use crate::architecture::{ModelConfig, Projection, WeightId, WeightRole};
use crate::files::Adapter;
use crate::formats::packed_experts::ExpertPacking;
use crate::formats::{SHARD_BYTES, TensorSpec, Weights, write_model_weights, write_safetensors};
use crate::{Error, Result};

/// How many of a weight's elements are merged at a time, so that saving needs less memory than a training pass.
const MERGED_ELEMENTS: usize = 1 << 20;

/// Where a weight's values are, before an adapter is merged into them.
enum Values<'a> {
    Loaded(&'a Tensor),
    /// In the base's files, under this name. The model has them quantised.
    Original(&'a Weights, String),
}

impl Model {
    /// Whether it has LoRA adapters.
    pub fn has_adapters(&self) -> bool {
        self.last_stage().adapters.is_some()
    }

    /// Whether [`save_weights`](Self::save_weights) writes one matrix for both the embedding and the head.
    pub fn is_tied(&self) -> bool {
        let adapters = self.last_stage().adapters.as_ref();
        adapters.map_or(self.config.tied, |adapters| adapters.config.leaves_tied(&self.config))
    }

    /// Writes the weights into `folder`, with any adapters merged into them. Of those that were quantised as they were
    /// loaded, it takes the originals.
    pub fn save_weights(&self, folder: &Path) -> Result<()> {
        let (config, adapters) = (&self.config, self.last_stage().adapters.as_ref());
        let loaded = self.stages.iter().flat_map(|stage| stage.weights.iter().chain(&stage.constants));
        let loaded = BTreeMap::from_iter(loaded.map(|weight| (&weight.name, &weight.value)));
        let originals = adapters.and_then(|adapters| adapters.originals.as_ref());
        let values_of = |id: WeightId| {
            let (copy, name) = match id.role {
                WeightRole::Embedding => (self.embedding.copy(), config.name(id)),
                WeightRole::Head => (self.head.table.copy(), config.name(config.head())),
                _ => (None, config.name(id)),
            };
            match (copy.or(loaded.get(&name).copied()), originals) {
                (Some(tensor), _) => Ok(Values::Loaded(tensor)),
                (None, Some(originals)) => Ok(Values::Original(originals, name)),
                (None, None) => Err(Error::Setting("quantised weights cannot be saved as safetensors".into())),
            }
        };
        let ids = ModelConfig { tied: self.is_tied(), ..config.clone() }.weights();
        let values = ids.iter().copied().map(values_of).collect::<Result<Vec<_>>>()?;
        let spec = |(&id, values): (&WeightId, &Values)| TensorSpec {
            name: config.name(id),
            dtype: if let Values::Loaded(tensor) = values { tensor.dtype() } else { self.dtype },
            shape: config.packing(id).map_or(config.shape(id), |_| ExpertPacking::float_shape(&config.shape(id))),
        };
        let specs = Vec::from_iter(ids.iter().zip(&values).map(spec));
        let in_file_order = self.in_file_order(|projection| config.name(projection.id));
        write_model_weights(folder, &specs, SHARD_BYTES, |index| {
            let mut of_stages = self.stages.iter().flat_map(|stage| &stage.adapters);
            let update = of_stages.find_map(|adapters| adapters.update(config, ids[index]).transpose()).transpose()?;
            let shape = config.shape(ids[index]);
            let bytes = self.merged(&values[index], &shape, update)?;
            Ok(match config.packing(ids[index]) {
                Some(packing) => packing.store_floats(&bytes, &shape),
                None => in_file_order(&specs[index].name, bytes),
            })
        })
    }

    /// Writes the adapters, if there are any, and their config into `folder`.
    pub fn save_adapters(&self, folder: &Path, base_model: &str) -> Result<()> {
        let Some(adapters) = &self.last_stage().adapters else { return Ok(()) };
        let mut tensors = Vec::from_iter(self.trained.iter().map(|weight| (weight.name.clone(), &weight.value)));
        // peft saves a tied copy under both of its names.
        let head = Adapter::copy_name(&self.config.name(WeightRole::Head.into()));
        tensors.extend(self.embedding.copy().filter(|_| self.is_tied()).map(|copy| (head, copy)));

        let name_of_b = |module: &str| Adapter::tensor_names(module)[1].clone();
        let experts = (0..self.config.layers()).flat_map(|layer| adapters.config.expert_targets(&self.config, layer));
        let experts = BTreeMap::from_iter(experts.map(|target| (name_of_b(&target.module), target)));
        let spec = |(name, tensor): &(String, &Tensor)| TensorSpec {
            name: adapters.config.stored_name(name),
            dtype: tensor.dtype(),
            shape: if experts.contains_key(name) {
                vec![tensor.shape()[1], tensor.shape()[0]]
            } else {
                tensor.shape().into()
            },
        };
        let in_file_order = self.in_file_order(|projection| name_of_b(&projection.module));
        write_safetensors(&folder.join(Adapter::WEIGHTS_FILE), &Vec::from_iter(tensors.iter().map(spec)), |index| {
            let (name, tensor) = &tensors[index];
            match experts.get(name) {
                Some(target) => b_as_stored(target, tensor),
                None => Ok(in_file_order(name, bytes(tensor)?)),
            }
        })?;
        adapters.config.write(folder, base_model)
    }

    /// Reorders a named tensor's bytes for its file, if `name_of` gives that name for a fused projection.
    fn in_file_order(&self, name_of: impl Fn(&Projection) -> String) -> impl Fn(&str, Vec<u8>) -> Vec<u8> {
        let orders =
            BTreeMap::from_iter(self.config.fused_orders().map(|(of, order)| (name_of(&of), (order, of.outputs))));
        move |name, bytes| match orders.get(name) {
            Some(&(order, rows)) => order.store(&bytes, rows),
            None => bytes,
        }
    }

    /// The bytes of a weight of `shape` plus `update`, summed in f32 and rounded once.
    fn merged(&self, values: &Values, shape: &[usize], update: Option<Update>) -> Result<Vec<u8>> {
        let (&columns, rows) = shape.split_last().expect("a weight has an axis");
        let (rows, mut all) = (rows.iter().product::<usize>(), Vec::new());
        let mut merge = |rows_of: &dyn Fn(usize, usize) -> Result<Tensor>| -> Result<()> {
            // No piece has the rows of two experts.
            let (outputs, step) = (shape[shape.len() - 2], MERGED_ELEMENTS.div_ceil(columns));
            let pieces = (0..rows / outputs).flat_map(|at| (0..outputs).step_by(step).map(move |first| (at, first)));
            for (expert, first) in pieces {
                let count = step.min(outputs - first);
                let sum = rows_of(expert * outputs + first, count)?.to_dtype(DType::F32)?;
                if let Some(Update { a, b, scale }) = &update {
                    let (a, b) = (a.select(0, expert)?, b.select(0, expert)?.narrow(0, first, count)?);
                    Matmul::new(&b, &a).scale(*scale).addend(&sum).run(&sum)?;
                }
                all.extend(bytes(&sum.to_dtype(self.dtype)?)?);
            }
            Ok(())
        };
        match values {
            Values::Loaded(tensor) if update.is_none() => return bytes(tensor),
            Values::Loaded(tensor) => {
                merge(&|first, count| Ok(tensor.reshape(&[rows, columns])?.narrow(0, first, count)?))?;
            }
            Values::Original(originals, name) => {
                let original = originals.get(name, shape)?;
                let device = update.as_ref().map_or(self.device(), |update| update.a.device());
                merge(&|first, count| {
                    let piece = Tensor::empty(device, original.dtype(), &[count, columns])?;
                    let row_bytes = columns * original.dtype().size();
                    piece.write_bytes(&original.bytes()[first * row_bytes..][..count * row_bytes])?;
                    Ok(piece)
                })?;
            }
        }
        Ok(all)
    }
}
