//! Qwen2: a Llama whose queries, keys and values always have biases.

use serde_json::json;

use super::{Family, WeightLayout, llama};
use crate::architecture::config_json::ConfigJson;
use crate::architecture::{AttentionShape, Description, ModelConfig};

pub(super) const FAMILY: Family = Family {
    name: "qwen2",
    model_types: &[("qwen2", "Qwen2ForCausalLM")],
    container: None,
    defaults: || json!({"num_key_value_heads": 32, "max_position_embeddings": 32_768}),
    from_json,
    from_gguf: llama::from_gguf,
    to_gguf,
    weights: WeightLayout::USUAL,
};

fn from_json(json: &ConfigJson) -> Result<ModelConfig, String> {
    json.partly_sliding_decoder(AttentionShape { qkv_bias: true, ..json.attention()?.fully_rotated()? }, json.dense()?)
}

fn to_gguf(config: &ModelConfig) -> Result<Description, &'static str> {
    if config.attentions().any(|shape| shape.heads * shape.head_dim != config.hidden) {
        return Err("`head_dim` of its own");
    }
    Description::without_divisors_or_output_bias(config)
}
