//! Ministral 3 and Devstral 2: a Mistral with YaRN, whose queries grow each time the position passes the original context.
//!
//! llama.cpp's converter also gives this architecture to the text model of Mistral Small 3.1 and 3.2.

use serde_json::json;

use super::{Family, llama};
use crate::architecture::config::{limit, within};
use crate::architecture::config_json::ConfigJson;
use crate::architecture::{AttentionShape, Description, GgufConfig, ModelConfig, QueryScale};
use crate::formats::gguf::Value;
use crate::formats::json::{Object, optional};

const BETA_IN_GGUF: &str = "attention.temperature_scale";

pub(super) const FAMILY: Family = Family {
    name: "mistral3",
    model_types: &[("ministral3", "Ministral3ForCausalLM")],
    defaults: || {
        json!({
            "vocab_size": 131_072, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 34,
            "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262_144,
            "rms_norm_eps": 1e-5, "pad_token_id": 11,
            "rope_parameters": {
                "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384,
                "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
            },
        })
    },
    from_json,
    from_gguf,
    to_gguf,
    ..llama::FAMILY
};

fn from_json(json: &ConfigJson) -> Result<ModelConfig, String> {
    if json.get("is_causal")? == Some(false) {
        return Err("`is_causal` is off, but only causal language models are supported".into());
    }
    let (rope, key): (Object, _) = (json.rope_parameters()?, "original_max_position_embeddings");
    let period = || {
        let positions = json.size("max_position_embeddings", limit::POSITIONS)?;
        within(key, optional(&rope, key)?.or(Some(positions)), limit::POSITIONS)
    };
    let query_scale = query_scale("llama_4_scaling_beta", optional(&rope, "llama_4_scaling_beta")?, period)?;
    let attention = AttentionShape { window: json.window()?, query_scale, ..json.full_attention()? };
    Ok(ModelConfig { nested: json.is_multimodal(), ..json.uniform_decoder(attention, json.dense()?)? })
}

fn from_gguf(gguf: &GgufConfig) -> Result<ModelConfig, String> {
    let query_scale = query_scale(BETA_IN_GGUF, gguf.number(BETA_IN_GGUF)?, || gguf.original_positions())?;
    let config = gguf.decoder(|layer| {
        Ok((AttentionShape { query_scale, ..gguf.full_attention(layer)? }.into(), gguf.dense(layer)?.into()))
    })?;
    // The file does not say that it came from a multimodal model. Of the releases, those of up to 40 layers did.
    Ok(ModelConfig { nested: config.layers() <= 40, ..config })
}

fn to_gguf(config: &ModelConfig) -> Result<Description, &'static str> {
    let mut description = Description::of(config);
    let Some(AttentionShape { rope, query_scale, .. }) = config.main_attention() else { return Ok(description) };
    if let Some(yarn) = rope.yarn() {
        description.set("rope.scaling.yarn_beta_fast", Value::F32(yarn.beta_fast));
        description.set("rope.scaling.yarn_beta_slow", Value::F32(yarn.beta_slow));
    }
    if let Some(QueryScale { beta, period }) = *query_scale {
        description.set(BETA_IN_GGUF, Value::F32(beta));
        // The one key serves YaRN too.
        if rope.yarn().is_none() {
            description.size("rope.scaling.original_context_length", period);
        }
    }
    Ok(description)
}

/// From the setting `key`.
fn query_scale(
    key: &str,
    beta: Option<f32>,
    period: impl Fn() -> Result<usize, String>,
) -> Result<Option<QueryScale>, String> {
    match beta {
        None | Some(0.0) => Ok(None),
        Some(beta) if beta.is_normal() && beta > 0.0 => Ok(Some(QueryScale { beta, period: period()? })),
        Some(beta) => Err(format!("`{key}` is {beta}, but must not be negative")),
    }
}
