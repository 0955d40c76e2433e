//! A decoder's shape, and the tensors that follow from it.

use std::collections::BTreeMap;
use std::path::Path;

use lanefuse::DType;
use lanefuse::internal::QuantType;

use super::config_json::ConfigJson;
use super::{AttentionShape, Family, FeedForward, Mixer, json};
use crate::{Error, Result};

pub(super) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(super) const HEAD: &str = "lm_head.weight";
/// How the names of the routed experts' tensors start within a layer.
pub(super) const EXPERTS: &str = "mlp.experts.";

/// The layer that the tensor `name` belongs to, and its name within that.
pub(super) fn in_layer(name: &str) -> Option<(usize, &str)> {
    let (layer, rest) = name.strip_prefix("model.layers.")?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

/// The largest sizes that a file may give. They are far above any real model's, and keep every product within 64 bits.
pub(super) mod limit {
    pub const HIDDEN: usize = 1 << 17;
    pub const LAYERS: usize = 1 << 12;
    pub const HEADS: usize = 1 << 12;
    pub const HEAD_DIM: usize = 1 << 12;
    pub const CONV_WIDTH: usize = 1 << 8;
    pub const WIDTH: usize = 1 << 20;
    pub const EXPERTS: usize = 1 << 12;
    pub const EXPERT_WIDTH: usize = 1 << 16;
    pub const VOCABULARY: usize = 1 << 24;
    pub const POSITIONS: usize = 1 << 30;
}

/// `size`, which the setting `key` gave, if it is from 1 to `limit`.
pub(super) fn within(key: &str, size: Option<usize>, limit: usize) -> Result<usize, String> {
    match size {
        Some(size) if (1..=limit).contains(&size) => Ok(size),
        Some(size) => Err(format!("`{key}` is {size}, but must be from 1 to {limit}")),
        None => Err(format!("`{key}` is missing")),
    }
}

/// The shape of a decoder.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The architecture.
    pub family: Family,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The first half of each layer.
    pub mixers: Vec<Mixer>,
    /// The second half of each layer.
    pub feed_forwards: Vec<FeedForward>,
    /// Rows of the embedding, which may outnumber the tokenizer's tokens.
    pub vocabulary: usize,
    /// The epsilon of every RMSNorm.
    pub norm_eps: f32,
    /// Whether the output head is the embedding.
    pub tied: bool,
    /// What every RMSNorm but a delta net's own adds to its weight.
    pub norm_offset: f32,
    /// Whether each half of a layer has a norm after it too, and the layer's output is multiplied by `layer_scalar`.
    pub post_norms: bool,
    /// What a token's embedding is multiplied by.
    pub embedding_scale: Option<f32>,
    /// The bound that `cap * tanh(logit / cap)` puts on the logits.
    pub logit_cap: Option<f32>,
    /// The longest context that the model was made for.
    pub max_positions: usize,
    /// The standard deviation of fresh weights.
    pub initializer_range: f32,
    /// The embedding row that transformers gives no gradient from look-ups (`pad_token_id`).
    pub padding_token: Option<u32>,
    /// Whether transformers would add the routers' load-balancing loss in training (`output_router_logits`).
    pub balancing_loss: bool,
    /// Whether `AutoModelForCausalLM` loads it within a multimodal model, as the names in an adapter must then show.
    pub nested: bool,
    /// The types of the matrices that are quantised, by name. They keep them on the device, whatever their source.
    pub quantised: BTreeMap<String, QuantType>,
}

/// A linear layer inside a decoder layer. Its weight has `outputs` rows of `inputs` elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Projection {
    /// Its name in transformers, such as `model.layers.0.self_attn.q_proj`.
    pub module: String,
    /// The width of its output.
    pub outputs: usize,
    /// The width of its input.
    pub inputs: usize,
    /// Whether it has a bias.
    pub bias: bool,
}

impl ModelConfig {
    /// Reads a `config.json`. Whatever would change the model's maths and is not implemented is refused by name.
    pub fn read(path: &Path) -> Result<Self> {
        let refuse = |problem| Error::file(path, problem);
        let json = ConfigJson::new(json::read_object(path)?).map_err(refuse)?;
        let config = json.config().map_err(refuse)?;
        if json.is_multimodal() {
            tracing::info!("the model is multimodal: only its text model is loaded, and saved");
        } else if json.has_prediction_layers() {
            tracing::info!("the model's layers for multi-token prediction are neither loaded nor saved");
        }
        Ok(config)
    }

    /// The number of decoder layers.
    pub fn layers(&self) -> usize {
        self.mixers.len()
    }

    /// The name of the matrix that gives the logits.
    pub(crate) fn head_name(&self) -> &'static str {
        if self.tied { EMBEDDING } else { HEAD }
    }

    /// The shape of each layer that has attention.
    pub fn attentions(&self) -> impl Iterator<Item = &AttentionShape> {
        self.mixers.iter().filter_map(Mixer::attention)
    }

    /// The linear layers of `layer` that LoRA may adapt: its mixer's, then its feed-forward's or its shared expert's.
    pub fn projections(&self, layer: usize) -> Vec<Projection> {
        let linears = [self.mixers[layer].linears(self.hidden), self.feed_forwards[layer].linears(self.hidden)];
        let projection = |(name, outputs, inputs, bias)| Projection {
            module: format!("model.layers.{layer}.{name}"),
            outputs,
            inputs,
            bias,
        };
        linears.into_iter().flatten().map(projection).collect()
    }

    /// The [`projections`](Self::projections) of every layer.
    pub fn all_projections(&self) -> impl Iterator<Item = Projection> {
        (0..self.layers()).flat_map(|layer| self.projections(layer))
    }

    /// The projection `name` of `layer`, such as `self_attn.q_proj`.
    ///
    /// # Panics
    /// If the layer's shape has none of that name.
    pub fn projection(&self, layer: usize, name: &str) -> Projection {
        let module = format!("model.layers.{layer}.{name}");
        let found = self.projections(layer).into_iter().find(|projection| projection.module == module);
        found.unwrap_or_else(|| panic!("the model has no {module}"))
    }

    /// The name and shape of every tensor, as transformers' text model has them in memory.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let mut tensors = vec![(EMBEDDING.into(), vec![self.vocabulary, self.hidden])];
        for layer in 0..self.layers() {
            let norm = |name| (name, vec![self.hidden]);
            let mut own = Vec::from(["input_layernorm.weight", "post_attention_layernorm.weight"].map(norm));
            if self.post_norms {
                own.extend(["pre_feedforward_layernorm.weight", "post_feedforward_layernorm.weight"].map(norm));
                own.push(("layer_scalar", vec![1]));
            }
            own.extend(self.mixers[layer].parameters());
            own.extend(self.feed_forwards[layer].parameters(self.hidden));
            tensors.extend(own.into_iter().map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape)));
            for Projection { module, outputs, inputs, bias } in self.projections(layer) {
                tensors.push((format!("{module}.weight"), vec![outputs, inputs]));
                tensors.extend(bias.then(|| (format!("{module}.bias"), vec![outputs])));
            }
        }
        tensors.push(("model.norm.weight".into(), vec![self.hidden]));
        tensors.extend((!self.tied).then(|| (HEAD.into(), vec![self.vocabulary, self.hidden])));
        tensors
    }

    /// The bytes of weights that generating a token reads, with those that are not quantised in `dtype`.
    pub fn weight_bytes_per_token(&self, dtype: DType) -> usize {
        let bytes = |(name, mut shape): (String, Vec<usize>)| {
            match in_layer(&name) {
                None if name == EMBEDDING && !self.tied => shape[0] = 1,
                Some((layer, name)) if name.starts_with(EXPERTS) => {
                    shape[0] = self.feed_forwards[layer].experts().map_or(0, |experts| experts.chosen);
                }
                _ => {}
            }
            self.stored_bytes(&name, &shape, dtype)
        };
        self.tensors().into_iter().map(bytes).sum()
    }

    /// The size of the tensor `name`, or of a part of it, which is in `dtype` unless it is quantised.
    pub(crate) fn stored_bytes(&self, name: &str, shape: &[usize], dtype: DType) -> usize {
        let elements: usize = shape.iter().product();
        let blocks = |kind: &QuantType| elements / kind.block_elements() * kind.block_bytes();
        self.quantised.get(name).map_or(elements * dtype.size(), blocks)
    }
}
