//! Phi-3, Phi-4 and Phi-4-mini: a Llama that stores its queries, keys and values as one matrix, and its gates and ups as another.
//!
//! The mini models rotate a part of each head, with LongRoPE.

use serde_json::json;

use super::{Family, WeightLayout};
use crate::architecture::config::limit;
use crate::architecture::config_json::ConfigJson;
use crate::architecture::{AttentionShape, DenseShape, Description, GgufConfig, ModelConfig};
use crate::formats::json::Object;

pub(super) const FAMILY: Family = Family {
    name: "phi3",
    model_types: &[("phi3", "Phi3ForCausalLM")],
    container: None,
    defaults: || {
        json!({
            "vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
            "num_attention_heads": 32, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5, "pad_token_id": 32_000,
        })
    },
    from_json,
    from_gguf,
    to_gguf,
    weights: WeightLayout::USUAL,
};

fn from_json(json: &ConfigJson) -> Result<ModelConfig, String> {
    if json.get::<f32>("resid_pdrop")?.is_some_and(|rate| rate != 0.0) {
        return Err("`resid_pdrop` is not supported; set it to 0".into());
    }
    let mut rope = json.rope_parameters()?;
    // The first releases had other names for LongRoPE.
    if rope.get("rope_type").or(rope.get("type")).is_some_and(|kind| kind == "su" || kind == "yarn") {
        rope.insert("rope_type".into(), "longrope".into());
    }
    let attention = json.with_changes(Object::from_iter([("rope_scaling".into(), rope.into())])).attention()?;
    let window = within_context(json.window()?, json.size("max_position_embeddings", limit::POSITIONS)?);
    json.uniform_decoder(
        AttentionShape { window, fused: true, ..attention },
        DenseShape { fused: true, ..json.dense()? },
    )
}

fn from_gguf(gguf: &GgufConfig) -> Result<ModelConfig, String> {
    let window = within_context(gguf.window()?, gguf.size("context_length", None, limit::POSITIONS)?);
    gguf.decoder(|layer| {
        let attention = AttentionShape { window, fused: true, ..gguf.attention(layer, "")? };
        Ok((attention.into(), DenseShape { fused: true, ..gguf.dense(layer)? }.into()))
    })
}

fn to_gguf(config: &ModelConfig) -> Result<Description, &'static str> {
    if config.attentions().any(|shape| shape.heads * shape.head_dim != config.hidden) {
        return Err("`head_dim` of its own");
    }
    let mut description = Description::without_divisors_or_output_bias(config)?;
    config.main_attention().into_iter().for_each(|shape| description.long_rope(&shape.rope));
    Ok(description)
}

/// Phi-4-mini has a window that is longer than its context, which would only make its cache larger.
fn within_context(window: Option<usize>, positions: usize) -> Option<usize> {
    window.filter(|&window| window < positions)
}
