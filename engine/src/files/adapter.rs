//! A LoRA adapter in peft's layout.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::{ExpertTarget, LoraConfig};
use crate::architecture::{ModelConfig, Projection, WeightId, WeightRole};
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

/// The adapter of one projection, which adds `scale * b * a` to its weight, or of one for each routed expert.
pub struct LoraWeights<'a> {
    /// `[experts, rank, inputs]`
    pub a: Tensor<'a>,
    /// `[outputs, rank, experts]`
    pub b: Tensor<'a>,
    /// 1 for a projection.
    pub experts: usize,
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

    /// The name that peft gives to its copy of the weight `name`.
    pub(crate) fn copy_name(name: &str) -> String {
        format!("{PEFT_PREFIX}{name}")
    }

    /// Opens the adapter in `folder`, and checks that it has exactly the tensors that its config implies for `model`.
    pub fn open(folder: &Path, model: &ModelConfig) -> Result<Self> {
        let path = folder.join(Self::WEIGHTS_FILE);
        let (mut config, mut weights) = (LoraConfig::read(folder)?, Weights::open(&path)?);
        config.nested = weights.keep_text_model(PEFT_PREFIX);
        let is_of_one_expert =
            |name: &str| name.split(".experts.").nth(1).is_some_and(|rest| rest.starts_with(char::is_numeric));
        if let Some(name) = weights.names().find(|name| is_of_one_expert(name)) {
            let problem = "adapts one routed expert, as peft did with transformers 4; to convert the adapter, load it \
                           with today's peft and save it again";
            return Err(Error::tensor(&path, name, problem));
        }
        let of_experts = (0..model.layers()).flat_map(|layer| config.expert_targets(model, layer));
        let of_experts = of_experts.filter_map(|target| target.order.map(|order| (target.module, order)));
        for (module, order) in model.fused_orders().map(|(of, order)| (of.module, order)).chain(of_experts) {
            let [_, b] = Self::tensor_names(&module);
            weights.set_row_order(&b, order);
        }
        let adapter = Self { folder: folder.into(), config, weights };
        let mut used = HashSet::new();
        for projection in model.all_projections() {
            if adapter.get(&projection)?.is_some() {
                used.extend(Self::tensor_names(&projection.module));
            }
        }
        for target in (0..model.layers()).flat_map(|layer| adapter.config.expert_targets(model, layer)) {
            adapter.of_experts(&target)?;
            used.extend(Self::tensor_names(&target.module));
        }
        // Older releases of transformers gave keys and values of their own to layers that never used them.
        let unused = model.unused_weights().into_iter().map(|id| model.name(id).replace(".weight", ""));
        used.extend(unused.flat_map(|module| Self::tensor_names(&module)));
        for role in [WeightRole::Embedding, WeightRole::Head] {
            used.extend(adapter.copy_of(model, role)?.map(|_| Self::copy_name(&model.name(role.into()))));
        }
        if let Some(name) = adapter.weights.names().find(|&name| !used.contains(name)) {
            let problem = "is not LoRA on a projection or on the routed experts of this model's layers; check the base \
                           model, or merge with peft";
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
        self.read(&projection.module, [1, projection.outputs, projection.inputs], rank, scale).map(Some)
    }

    pub(crate) fn of_experts(&self, target: &ExpertTarget) -> Result<LoraWeights<'_>> {
        self.read(&target.module, target.shape, target.rank, target.scale)
    }

    /// The adapter of the weight `id`, be that a projection's or the routed experts'.
    pub(crate) fn of_weight(&self, model: &ModelConfig, id: WeightId) -> Result<Option<LoraWeights<'_>>> {
        let Some(layer) = id.layer else { return Ok(None) };
        if let Some(projection) = model.projections(layer).iter().find(|projection| projection.id == id) {
            return self.get(projection);
        }
        let target = self.config.expert_targets(model, layer).into_iter().find(|target| target.id == id);
        target.map(|target| self.of_experts(&target)).transpose()
    }

    /// Its trained copy of the embedding or the head, whichever `role` says, if it has one.
    pub(crate) fn copy_of(&self, model: &ModelConfig, role: WeightRole) -> Result<Option<Tensor<'_>>> {
        let id = if self.config.leaves_tied(model) { WeightRole::Embedding } else { role }.into();
        let read = || self.weights.get(&Self::copy_name(&model.name(id)), &model.shape(id));
        self.config.saves(model, role).then(read).transpose()
    }

    fn read(&self, module: &str, shape: [usize; 3], rank: usize, scale: f32) -> Result<LoraWeights<'_>> {
        let ([a, b], [experts, outputs, inputs]) = (Self::tensor_names(module), shape);
        let a = self.weights.get(&a, &[experts * rank, inputs])?;
        let b = self.weights.get(&b, &[outputs, rank * experts])?;
        Ok(LoraWeights { a, b, experts, rank, scale })
    }
}
