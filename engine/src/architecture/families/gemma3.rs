//! Gemma 3: five sliding layers to each global one, with a RoPE for each kind. Each sublayer has a norm before it and
//! after it, and every norm multiplies by `1 + weight`.

use lanefuse::Activation;
use serde_json::json;

use super::{Family, WeightLayout};
use crate::architecture::config::{is_sliding, limit};
use crate::architecture::config_json::{ConfigJson, FULL_ATTENTION, SLIDING_ATTENTION};
use crate::architecture::{AttentionShape, DenseShape, Description, GgufConfig, ModelConfig, RopeScaling, WeightRole};
use crate::formats::gguf::Value;
use crate::formats::json::Object;

/// Every sixth layer is global, unless the model says otherwise.
const USUAL_PERIOD: usize = 6;

pub(super) const FAMILY: Family = Family {
    name: "gemma3",
    model_types: &[("gemma3_text", "Gemma3ForCausalLM")],
    container: None,
    defaults: || {
        json!({
            "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
            "max_position_embeddings": 131_072, "sliding_window": 4096, "sliding_window_pattern": USUAL_PERIOD,
            "rope_theta": 1e6, "rope_local_base_freq": 1e4, "pad_token_id": 0, "tie_word_embeddings": true,
        })
    },
    from_json,
    from_gguf,
    to_gguf,
    weights: WeightLayout {
        renamed: &[(WeightRole::FeedForwardNorm, ["pre_feedforward_layernorm.weight", "ffn_norm.weight"])],
        // The text-only models have the multimodal ones' tokenizer.
        token_without_row: Some("<image_soft_token>"),
        ..WeightLayout::USUAL
    },
};

fn from_json(json: &ConfigJson) -> Result<ModelConfig, String> {
    if json.flag("use_bidirectional_attention")? {
        return Err("`use_bidirectional_attention` is on, but only causal language models are supported".into());
    }
    if json.get::<f32>("attn_logit_softcapping")?.is_some() {
        return Err("`attn_logit_softcapping` is not supported; set it to null".into());
    }
    let (kinds, bias) = (json.layer_types(&[SLIDING_ATTENTION, FULL_ATTENTION])?, json.flag("attention_bias")?);
    let scale = (json.size("query_pre_attn_scalar", limit::HIDDEN)? as f32).sqrt().recip();
    let config = json.decoder(|layer| {
        let slides = match &kinds {
            Some(kinds) => kinds[layer] == SLIDING_ATTENTION,
            None => is_sliding(layer, json.size("sliding_window_pattern", usize::MAX)?),
        };
        let window = slides.then(|| json.size("sliding_window", limit::POSITIONS)).transpose()?;
        let heads = with_rope_of(json, slides)?.attention()?.fully_rotated()?;
        let attention = AttentionShape { qkv_bias: bias, output_bias: bias, qk_norm: true, scale, window, ..heads };
        Ok((attention.into(), json.gelu_dense()?.into()))
    })?;
    // transformers' multimodal model computes its logits without the text model's cap.
    let logit_cap = json.get("final_logit_softcapping")?;
    if json.is_multimodal() && logit_cap.is_some() {
        return Err("`final_logit_softcapping` is not supported in a multimodal Gemma 3; set it to null".into());
    }
    finish(config, json.is_multimodal()).with_logit_cap(logit_cap)
}

/// A copy of `json` with the RoPE settings of one kind of layer only. The older `rope_scaling` applies to global layers.
fn with_rope_of(json: &ConfigJson, slides: bool) -> Result<ConfigJson, String> {
    let (kind, theta) =
        if slides { (SLIDING_ATTENTION, "rope_local_base_freq") } else { (FULL_ATTENTION, "rope_theta") };
    let mut rope = Object::from_iter([("rope_theta".into(), json!(json.get::<f64>(theta)?))]);
    let by_kind = json.get::<std::collections::BTreeMap<String, Option<Object>>>("rope_parameters")?;
    rope.extend(by_kind.and_then(|mut kinds| kinds.remove(kind)?).unwrap_or_default());
    rope.extend(json.get::<Object>("rope_scaling")?.filter(|_| !slides).unwrap_or_default());
    Ok(json.without("rope_parameters").with_changes(Object::from_iter([("rope_scaling".into(), rope.into())])))
}

fn from_gguf(gguf: &GgufConfig) -> Result<ModelConfig, String> {
    let window = gguf.window()?;
    let (layers, hidden) = (gguf.blocks()?, gguf.size("embedding_length", None, limit::HIDDEN)?);
    let config = gguf.decoder(|layer| {
        let slides = gguf.slides(layer, USUAL_PERIOD)?;
        let mut attention =
            AttentionShape { qk_norm: true, window: window.filter(|_| slides), ..gguf.full_attention(layer)? };
        attention.scale = scale_in_gguf(layers, hidden, &attention);
        if attention.window.is_some() {
            (attention.rope.theta, attention.rope.scaling) =
                (gguf.positive("rope.freq_base_swa", Some(1e4))?, RopeScaling::None);
        }
        Ok((attention.into(), DenseShape { activation: Activation::GeluTanh, ..gguf.dense(layer)? }.into()))
    })?;
    // The file does not say that it came from a multimodal model. Of the releases, those from 34 layers on did.
    finish(config, layers >= 34).with_logit_cap(gguf.number("final_logit_softcapping")?.filter(|&cap| cap != 0.0))
}

fn to_gguf(config: &ModelConfig) -> Result<Description, &'static str> {
    let period =
        config.attentions().position(|shape| shape.window.is_none()).ok_or("model without a global layer")? + 1;
    if config.attentions().enumerate().any(|(layer, shape)| shape.window.is_some() != is_sliding(layer, period)) {
        return Err("`layer_types` but global layers at a fixed interval");
    }
    if config.attentions().any(|shape| shape.scale != scale_in_gguf(config.layers(), config.hidden, shape)) {
        return Err("`query_pre_attn_scalar` of its own");
    }
    if config.attentions().any(|shape| shape.rope.yarn().is_some()) {
        return Err("YaRN");
    }
    let mut description = Description::without_divisors_or_output_bias(config)?;
    if let Some(AttentionShape { window: Some(window), rope, .. }) = config.attentions().next() {
        if rope.scaling != RopeScaling::None {
            return Err("RoPE scaling in sliding layers");
        }
        description.size("attention.sliding_window", *window);
        description.size("attention.sliding_window_pattern", period);
        description.set("rope.freq_base_swa", Value::F32(rope.theta));
    }
    description.set("final_logit_softcapping", Value::F32(config.logit_cap.unwrap_or(0.0)));
    Ok(description)
}

/// GGUF has no key for the scale of the scores. llama.cpp knows the 27B, whose scale differs, by its 62 layers.
fn scale_in_gguf(layers: usize, hidden: usize, shape: &AttentionShape) -> f32 {
    (if layers == 62 { hidden / shape.heads } else { shape.head_dim } as f32).sqrt().recip()
}

fn finish(config: ModelConfig, nested: bool) -> ModelConfig {
    let embedding_scale = Some((config.hidden as f32).sqrt());
    ModelConfig { norm_offset: 1.0, post_norms: true, embedding_scale, nested, ..config }
}
