//! Writes a model's weights in transformers' and peft's layouts, one tensor at a time.

use std::collections::BTreeMap;
use std::path::Path;

use lanefuse::{DType, Matmul, Tensor};

use super::tensors::bytes;
use super::{Model, NamedWeight};
use crate::architecture::Projection;
use crate::files::Adapter;
use crate::formats::{SHARD_BYTES, TensorSpec, write_model_weights, write_safetensors};
use crate::{Error, Result};

/// How many of a weight's elements are merged at a time, so that saving needs less memory than a training pass.
const MERGED_ELEMENTS: usize = 1 << 20;

impl Model {
    /// Whether it has LoRA adapters.
    pub fn has_adapters(&self) -> bool {
        self.last_stage().adapters.is_some()
    }

    /// Writes the weights into `folder`, with any adapters merged into them.
    pub fn save_weights(&self, folder: &Path) -> Result<()> {
        if !self.config.quantised.is_empty() {
            return Err(Error::Setting("quantised weights cannot be saved as safetensors".into()));
        }
        let all = Vec::from_iter(self.stages.iter().flat_map(|stage| stage.weights.iter().chain(&stage.constants)));
        let in_file_order = self.in_file_order(|projection| self.config.name(projection.id));
        write_model_weights(folder, &specs(all.iter().copied()), SHARD_BYTES, |index| {
            let NamedWeight { name, value, .. } = all[index];
            let adapters = self.last_stage().adapters.as_ref().zip(name.strip_suffix(".weight"));
            let bytes = match adapters.and_then(|(adapters, module)| adapters.of_module(module)) {
                Some((matrices, scale)) => merged(value, matrices, scale),
                None => bytes(value),
            };
            Ok(in_file_order(name, bytes?))
        })
    }

    /// Writes the adapters, if there are any, and their config into `folder`.
    pub fn save_adapters(&self, folder: &Path, base_model: &str) -> Result<()> {
        let Some(adapters) = &self.last_stage().adapters else { return Ok(()) };
        let weights = adapters.weights();
        let mut specs = specs(weights);
        specs.iter_mut().for_each(|spec| spec.name = adapters.config.stored_name(&spec.name));
        let in_file_order = self.in_file_order(|projection| Adapter::tensor_names(&projection.module)[1].clone());
        let stored = |index: usize| Ok(in_file_order(&weights[index].name, bytes(&weights[index].value)?));
        write_safetensors(&folder.join(Adapter::WEIGHTS_FILE), &specs, stored)?;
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
}

fn specs<'a>(weights: impl IntoIterator<Item = &'a NamedWeight>) -> Vec<TensorSpec> {
    let spec = |NamedWeight { name, value, .. }: &NamedWeight| TensorSpec {
        name: name.clone(),
        dtype: value.dtype(),
        shape: value.shape().into(),
    };
    weights.into_iter().map(spec).collect()
}

/// Summed in f32, and rounded once.
fn merged(weight: &Tensor, [a, b]: [&Tensor; 2], scale: f32) -> Result<Vec<u8>> {
    let (rows, step) = (weight.shape()[0], MERGED_ELEMENTS.div_ceil(weight.shape()[1]));
    let mut all = Vec::new();
    for first in (0..rows).step_by(step) {
        let part = |tensor: &Tensor| tensor.narrow(0, first, step.min(rows - first));
        let sum = part(weight)?.to_dtype(DType::F32)?;
        Matmul::new(&part(b)?, a).scale(scale).addend(&sum).run(&sum)?;
        all.extend(bytes(&sum.to_dtype(weight.dtype())?)?);
    }
    Ok(all)
}
