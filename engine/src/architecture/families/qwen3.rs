//! Qwen3: a Llama with a norm on each query and key head.

use serde_json::json;

use super::{Family, WeightLayout};
use crate::architecture::config_json::ConfigJson;
use crate::architecture::{AttentionShape, Description, GgufConfig, ModelConfig};

pub(super) const FAMILY: Family = Family {
    name: "qwen3",
    model_types: &[("qwen3", "Qwen3ForCausalLM")],
    container: None,
    defaults: || json!({"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32_768}),
    from_json: |json| json.partly_sliding_decoder(attention_from_json(json)?, json.dense()?),
    from_gguf,
    to_gguf: Description::without_divisors_or_output_bias,
    weights: WeightLayout::USUAL,
};

pub(super) fn attention_from_json(json: &ConfigJson) -> Result<AttentionShape, String> {
    let bias = json.flag("attention_bias")?;
    Ok(AttentionShape { qkv_bias: bias, output_bias: bias, qk_norm: true, ..json.attention()?.fully_rotated()? })
}

pub(super) fn attention_from_gguf(gguf: &GgufConfig, layer: usize) -> Result<AttentionShape, String> {
    Ok(AttentionShape { qk_norm: true, ..gguf.full_attention(layer)? })
}

fn from_gguf(gguf: &GgufConfig) -> Result<ModelConfig, String> {
    gguf.decoder(|layer| Ok((attention_from_gguf(gguf, layer)?.into(), gguf.dense(layer)?.into())))
}
