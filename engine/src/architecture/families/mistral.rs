//! Mistral, and the first Ministral and Devstral: a Llama without biases, and with a sliding window in some releases.
//!
//! llama.cpp has no architecture for it, so its GGUF files are Llama's, or Ministral 3's if the model is multimodal.

use serde_json::json;

use super::{Family, llama, ministral3};
use crate::architecture::config_json::{ConfigJson, FULL_ATTENTION, SLIDING_ATTENTION};
use crate::architecture::{AttentionShape, ModelConfig};

pub(super) const FAMILY: Family = Family {
    model_types: &[("mistral", "MistralForCausalLM"), ("ministral", "MinistralForCausalLM")],
    container: Some("mistral3"),
    defaults: || {
        json!({
            "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
            "sliding_window": 4096,
        })
    },
    from_json,
    ..llama::FAMILY
};

/// The same within a multimodal model. An adapter loads in llama.cpp only if it names the architecture of its base, so this
/// has the one that llama.cpp's converter writes.
const NESTED: Family = Family { name: ministral3::FAMILY.name, to_gguf: ministral3::FAMILY.to_gguf, ..FAMILY };

fn from_json(json: &ConfigJson) -> Result<ModelConfig, String> {
    let (kinds, window) = (json.layer_types(&[SLIDING_ATTENTION, FULL_ATTENTION])?, json.window()?);
    let (attention, dense) = (json.attention()?.fully_rotated()?, json.dense()?);
    let config = json.decoder(|layer| {
        let window = window.filter(|_| kinds.as_ref().is_none_or(|kinds| kinds[layer] == SLIDING_ATTENTION));
        Ok((AttentionShape { window, ..attention.clone() }.into(), dense.into()))
    })?;
    Ok(if json.is_multimodal() { ModelConfig { family: &NESTED, nested: true, ..config } } else { config })
}
