//! Llama 2 and 3, SmolLM2 and their kin: attention and a dense feed-forward in every layer, each with or without biases.

use serde_json::json;

use super::{Family, WeightLayout};
use crate::architecture::config_json::ConfigJson;
use crate::architecture::{AttentionShape, DenseShape, Description, GgufConfig, ModelConfig};

pub(super) const FAMILY: Family = Family {
    name: "llama",
    model_types: &[("llama", "LlamaForCausalLM")],
    container: None,
    defaults: || json!({"max_position_embeddings": 2048}),
    from_json,
    from_gguf,
    to_gguf: |config| Ok(Description::of(config)),
    weights: WeightLayout { interleaves_rope_in_gguf: true, ..WeightLayout::USUAL },
};

fn from_json(json: &ConfigJson) -> Result<ModelConfig, String> {
    let bias = json.flag("attention_bias")?;
    let attention = AttentionShape { qkv_bias: bias, output_bias: bias, ..json.full_attention()? };
    json.uniform_decoder(attention, DenseShape { bias: json.flag("mlp_bias")?, ..json.dense()? })
}

pub(super) fn from_gguf(gguf: &GgufConfig) -> Result<ModelConfig, String> {
    gguf.decoder(|layer| Ok((gguf.full_attention(layer)?.into(), gguf.dense(layer)?.into())))
}
