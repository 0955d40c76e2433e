//! gpt-oss: sliding and full layers in turn, with a sink for each head, and experts with a clamped SwiGLU. Every product
//! within a layer has a bias.

use lanefuse::Activation;
use serde_json::json;

use super::{Family, WeightLayout};
use crate::architecture::config::{is_sliding, limit};
use crate::architecture::config_json::{ConfigJson, FULL_ATTENTION, SLIDING_ATTENTION};
use crate::architecture::{
    AttentionShape, Description, ExpertsShape, FeedForward, GgufConfig, ModelConfig, RopeScaling, WeightRole,
};
use crate::formats::gguf::Value;
use crate::formats::json::Object;

/// Every second layer sees all tokens, unless the model says otherwise.
const USUAL_PERIOD: usize = 2;
/// Its factor, and the length of the original context.
const RELEASED_YARN: (f32, usize) = (32.0, 4096);
const TRUNCATE: &str = "rope.scaling.yarn_truncate";

pub(super) const FAMILY: Family = Family {
    name: "gpt-oss",
    model_types: &[("gpt_oss", "GptOssForCausalLM")],
    container: None,
    defaults: || {
        json!({
            "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
            "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": true,
            "num_experts": 128, "num_experts_per_tok": 4, "sliding_window": 128, "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131_072, "rope_theta": 150_000,
        })
    },
    from_json,
    from_gguf,
    to_gguf,
    weights: WeightLayout {
        renamed: &[
            (WeightRole::FeedForwardNorm, ["post_attention_layernorm.weight", "post_attention_norm.weight"]),
            (WeightRole::Router, ["mlp.router.weight", "ffn_gate_inp.weight"]),
        ],
        packs_experts: true,
        ..WeightLayout::USUAL
    },
};

fn from_json(json: &ConfigJson) -> Result<ModelConfig, String> {
    for (key, usual) in [("swiglu_alpha", 1.702), ("swiglu_limit", 7.0)] {
        if let Some(value) = json.get::<f32>(key)?.filter(|&value| value != usual) {
            return Err(format!("`{key}` is {value}, but only {usual} is supported"));
        }
    }
    let mut changes = Object::new();
    changes.insert("moe_intermediate_size".into(), json.size("intermediate_size", limit::EXPERT_WIDTH)?.into());
    if json.rope_parameters()?.is_empty() {
        let (factor, original) = RELEASED_YARN;
        let yarn = json!({
            "rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original, "truncate": false,
        });
        changes.insert("rope_parameters".into(), yarn);
    }
    let json = json.with_changes(changes);
    let (kinds, bias) = (json.layer_types(&[SLIDING_ATTENTION, FULL_ATTENTION])?, json.flag("attention_bias")?);
    let heads = AttentionShape { qkv_bias: bias, output_bias: bias, sinks: true, ..json.attention()?.fully_rotated()? };
    json.decoder(|layer| {
        let slides = kinds.as_ref().map_or(is_sliding(layer, USUAL_PERIOD), |kinds| kinds[layer] == SLIDING_ATTENTION);
        let window = slides.then(|| json.size("sliding_window", limit::POSITIONS)).transpose()?;
        Ok((AttentionShape { window, ..heads.clone() }.into(), clamped(json.experts()?)))
    })
}

fn from_gguf(gguf: &GgufConfig) -> Result<ModelConfig, String> {
    let window = gguf.size("attention.sliding_window", None, limit::POSITIONS)?;
    gguf.decoder(|layer| {
        let window = gguf.slides(layer, USUAL_PERIOD)?.then_some(window);
        let mut attention = AttentionShape { window, sinks: true, ..gguf.full_attention(layer)? };
        if window.is_some() {
            attention.rope.theta = gguf.positive("rope.freq_base_swa", Some(attention.rope.theta))?;
        }
        // The releases do not truncate, but the converter that made their files did not say so.
        if let RopeScaling::Yarn(yarn) = &mut attention.rope.scaling
            && (yarn.factor, yarn.original_positions) == RELEASED_YARN
        {
            yarn.truncate = gguf.layer_flag(TRUNCATE, layer)?.unwrap_or(false);
        }
        Ok((attention.into(), clamped(gguf.experts(layer)?)))
    })
}

fn to_gguf(config: &ModelConfig) -> Result<Description, &'static str> {
    let (first, mut description) =
        (config.attentions().next().ok_or("model without attention")?, Description::without_divisors(config)?);
    if config.attentions().enumerate().any(|(layer, of)| of.window.is_some() != is_sliding(layer, USUAL_PERIOD)) {
        return Err("`layer_types` but sliding and full layers in turn");
    } else if config.tied {
        return Err("`tie_word_embeddings`");
    } else if !first.output_bias {
        return Err("model without `attention_bias`");
    }
    first.window.into_iter().for_each(|window| description.size("attention.sliding_window", window));
    first.rope.yarn().into_iter().for_each(|yarn| description.set(TRUNCATE, Value::Bool(yarn.truncate)));
    Ok(description)
}

fn clamped(experts: ExpertsShape) -> FeedForward {
    ExpertsShape { activation: Activation::ClampedSwiglu, biased: true, ..experts }.into()
}
