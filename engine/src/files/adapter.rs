//! A LoRA adapter in peft's layout.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::LoraConfig;
use crate::architecture::{ModelConfig, Projection};
use crate::formats::{Tensor, Weights};
use crate::{Error, Result};

/// What peft puts before the names of a model's modules.
pub(super) const PEFT_PREFIX: &str = "base_model.model.";

/// A saved adapter that is known to fit its model.
pub struct Adapter {
    folder: PathBuf,
    config: LoraConfig,
    weights: Weights,
}

/// The adapter of one projection, which adds `scale * b * a` to its weight.
pub struct LoraWeights<'a> {
    /// `rank` rows of the projection's input width.
    pub a: Tensor<'a>,
    /// A row of `rank` elements for each of the projection's outputs.
    pub b: Tensor<'a>,
    /// The inner size.
    pub rank: usize,
    /// What the product is multiplied by.
    pub scale: f32,
}

impl Adapter {
    /// The name of the weights' file in an adapter's folder.
    pub const WEIGHTS_FILE: &str = "adapter_model.safetensors";

    /// The names that peft gives to the A and B matrices of `module`.
    pub fn tensor_names(module: &str) -> [String; 2] {
        ["A", "B"].map(|matrix| format!("{PEFT_PREFIX}{module}.lora_{matrix}.weight"))
    }

    /// Opens the adapter in `folder`, and checks that it has exactly the tensors that its config implies for `model`.
    pub fn open(folder: &Path, model: &ModelConfig) -> Result<Self> {
        let path = folder.join(Self::WEIGHTS_FILE);
        let (mut config, mut weights) = (LoraConfig::read(folder)?, Weights::open(&path)?);
        config.nested = weights.keep_text_model(PEFT_PREFIX);
        if let Some(name) = weights.names().find(|name| name.contains(".mlp.experts.")) {
            return Err(Error::tensor(
                &path,
                name,
                "adapts routed experts, which is not supported; merge it with peft",
            ));
        }
        for (projection, order) in model.fused_orders() {
            let [_, b] = Self::tensor_names(&projection.module);
            weights.set_row_order(&b, order);
        }
        let adapter = Self { folder: folder.into(), config, weights };
        let mut used = HashSet::new();
        for projection in model.all_projections() {
            if adapter.get(&projection)?.is_some() {
                used.extend(Self::tensor_names(&projection.module));
            }
        }
        if let Some(name) = adapter.weights.names().find(|&name| !used.contains(name)) {
            let problem =
                "is not LoRA on a projection in this model's layers; check the base model, or merge with peft";
            return Err(Error::tensor(&path, name, problem));
        }
        Ok(adapter)
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Its settings.
    pub fn config(&self) -> &LoraConfig {
        &self.config
    }

    /// The adapter of `projection`, if it has one.
    pub fn get(&self, projection: &Projection) -> Result<Option<LoraWeights<'_>>> {
        let Some((rank, scale)) = self.config.rank_and_scale(&projection.module) else { return Ok(None) };
        let [a, b] = Self::tensor_names(&projection.module);
        let a = self.weights.get(&a, &[rank, projection.inputs])?;
        let b = self.weights.get(&b, &[projection.outputs, rank])?;
        Ok(Some(LoraWeights { a, b, rank, scale }))
    }
}
