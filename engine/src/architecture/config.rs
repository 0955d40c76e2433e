//! A decoder's shape, and the limits on it.

use std::collections::BTreeMap;
use std::path::Path;

use lanefuse::QuantType;

use super::config_json::ConfigJson;
use super::{AttentionShape, Family, FeedForward, Mixer, WeightId, WeightRole, Yarn};
use crate::formats::json;
use crate::{Error, Result};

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

/// Whether `layer` has a window, where the last of every `period` layers sees all tokens.
pub(super) fn is_sliding(layer: usize, period: usize) -> bool {
    !(layer + 1).is_multiple_of(period)
}

/// The shape of a decoder.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The architecture.
    pub family: &'static Family,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The first sublayer of each layer.
    pub mixers: Vec<Mixer>,
    /// The second sublayer of each layer.
    pub feed_forwards: Vec<FeedForward>,
    /// Rows of the embedding, which may outnumber the tokenizer's tokens.
    pub vocabulary: usize,
    /// The epsilon of every RMSNorm.
    pub norm_eps: f32,
    /// Whether the output head is the embedding.
    pub tied: bool,
    /// What every RMSNorm but a delta net's own adds to its weight.
    pub norm_offset: f32,
    /// Whether each sublayer has a norm after it too.
    pub post_norms: bool,
    /// Whether each layer's output is multiplied by a stored number. It needs `post_norms`, whose kernel applies it.
    pub layer_scalar: bool,
    /// The width of the input that a token brings to each layer, besides the residual stream. It needs `post_norms`.
    pub layer_input_width: Option<usize>,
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

    pub(super) fn with_logit_cap(self, logit_cap: Option<f32>) -> Result<Self, String> {
        match logit_cap.filter(|cap| !(cap.is_normal() && *cap > 0.0)) {
            Some(cap) => Err(format!("`final_logit_softcapping` is {cap}, but must be a positive number")),
            None => Ok(Self { logit_cap, ..self }),
        }
    }

    /// The number of decoder layers.
    pub fn layers(&self) -> usize {
        self.mixers.len()
    }

    /// The matrix that gives the logits.
    pub(crate) fn head(&self) -> WeightId {
        if self.tied { WeightRole::Embedding } else { WeightRole::Head }.into()
    }

    /// The shape of each layer that has attention.
    pub fn attentions(&self) -> impl Iterator<Item = &AttentionShape> {
        self.mixers.iter().filter_map(Mixer::attention)
    }

    /// Whether the layers before `layer` may be on another device than the rest: not if those attend to their keys.
    pub(crate) fn can_split_at(&self, layer: usize) -> bool {
        layer >= self.layers() || self.first_kv_source().is_none_or(|source| layer <= source)
    }

    /// The first layer whose keys and values later ones attend to.
    pub(crate) fn first_kv_source(&self) -> Option<usize> {
        self.attentions().filter_map(|shape| shape.kv_source).min()
    }

    /// The first layer that attends to another's keys and values. All after it do so too.
    pub(crate) fn first_kv_sharing(&self) -> Option<usize> {
        self.mixers.iter().position(|mixer| mixer.attention().is_some_and(|shape| shape.kv_source.is_some()))
    }

    /// The first attention without a window, or else the first of all. GGUF's plain keys describe this one.
    pub(super) fn main_attention(&self) -> Option<&AttentionShape> {
        self.attentions().find(|shape| shape.window.is_none()).or(self.attentions().next())
    }

    /// Says which of LongRoPE's factors are in use, if the model has them. `what` has a length of `positions`, and decides that.
    pub(crate) fn log_long_rope(&self, what: &str, positions: usize) {
        let Some(long) = self.attentions().find_map(|shape| shape.rope.long.as_ref()) else { return };
        let (factors, relation) = if long.applies_to(positions) { ("long", "over") } else { ("short", "within") };
        let original = long.original_positions;
        tracing::info!(
            "LongRoPE uses its {factors} factors: {what} has {positions} tokens, {relation} the original {original}"
        );
    }

    /// With the context that its YaRN reaches. Those who add YaRN to a config seldom raise the length beside it.
    pub(super) fn with_stretched_context(self) -> Self {
        let stretched = self.main_attention().and_then(|shape| shape.rope.yarn()).map_or(0, Yarn::positions);
        Self { max_positions: stretched.clamp(self.max_positions, limit::POSITIONS), ..self }
    }
}
