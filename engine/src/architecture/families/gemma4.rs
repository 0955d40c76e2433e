//! Gemma 4: sliding layers, and global ones with larger heads and a RoPE of their own. Each sublayer has a norm
//! before it and after it.
//!
//! The 26B-A4B has experts beside each dense feed-forward. In the E2B and the E4B each layer has an input of its own, and
//! the last layers attend to the keys and values of earlier ones.

use std::collections::BTreeMap;

use lanefuse::Activation;
use serde_json::json;

use super::{Family, WeightLayout};
use crate::architecture::config::limit;
use crate::architecture::config_json::{ConfigJson, FULL_ATTENTION, SLIDING_ATTENTION};
use crate::architecture::{
    AttentionShape, DenseShape, Description, ExpertsShape, FeedForward, GgufConfig, Mixer, ModelConfig, ROPE_DIVISORS,
    RopeScaling, WeightRole,
};
use crate::formats::gguf::Value;
use crate::formats::json::Object;

/// The settings that may differ by layer.
const PER_LAYER: [&str; 2] = ["head_dim", "num_key_value_heads"];
/// How many of the last layers attend to the keys and values of earlier ones.
const SHARING: &str = "num_kv_shared_layers";
const SHARING_IN_GGUF: &str = "attention.shared_kv_layers";

pub(super) const FAMILY: Family = Family {
    name: "gemma4",
    model_types: &[("gemma4_unified_text", "Gemma4UnifiedForCausalLM"), ("gemma4_text", "Gemma4ForCausalLM")],
    container: None,
    defaults: || {
        json!({
            "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
            "max_position_embeddings": 262_144, "sliding_window": 1024, "pad_token_id": 0, "tie_word_embeddings": true,
            "hidden_activation": "gelu_pytorch_tanh",
        })
    },
    from_json,
    from_gguf,
    to_gguf,
    weights: WeightLayout {
        renamed: &[
            (WeightRole::FeedForwardNorm, ["pre_feedforward_layernorm.weight", "ffn_norm.weight"]),
            (WeightRole::Router, ["router.proj.weight", "ffn_gate_inp.weight"]),
            (WeightRole::ExpertsGateUp, ["experts.gate_up_proj", "ffn_gate_up_exps.weight"]),
            (WeightRole::ExpertsGate, ["experts.gate_proj", "ffn_gate_exps.weight"]),
            (WeightRole::ExpertsUp, ["experts.up_proj", "ffn_up_exps.weight"]),
            (WeightRole::ExpertsDown, ["experts.down_proj", "ffn_down_exps.weight"]),
        ],
        ..WeightLayout::USUAL
    },
};

fn from_json(json: &ConfigJson) -> Result<ModelConfig, String> {
    let json = &match json.get::<String>("model_type")?.as_deref() {
        Some("gemma4_text") => json.with_defaults(
            json!({"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144, "sliding_window": 512}),
        ),
        _ if json.flag("enable_moe_block")? || json.get("hidden_size_per_layer_input")? > Some(0) => {
            return Err("the unified Gemma 4 has neither `enable_moe_block` nor `hidden_size_per_layer_input`".into());
        }
        _ => json.clone(),
    };
    if json.get::<String>("use_bidirectional_attention")?.is_some_and(|tokens| tokens != "vision") {
        return Err("`use_bidirectional_attention` covers text, but only causal language models are supported".into());
    }
    let (kinds, layers) = (json.layer_types(&[SLIDING_ATTENTION, FULL_ATTENTION])?, json.layers()?);
    let (bias, keys_are_values) = (json.flag("attention_bias")?, json.flag("attention_k_eq_v")?);
    let window = json.size("sliding_window", limit::POSITIONS)?;
    let sharing = json.size_unless_zero(SHARING, layers)?.unwrap_or(0);
    let listed = listed_overrides(json)?;
    let config = json.without("per_layer_config").decoder(|layer| {
        // transformers makes the last layer global, whatever the list says.
        let slides = layer + 1 < layers
            && kinds.as_ref().map_or(!(layer + 1).is_multiple_of(6), |kinds| kinds[layer] == SLIDING_ATTENTION);
        let mut own = match &listed {
            Some(listed) => listed.get(&layer).cloned().unwrap_or_default(),
            None if slides => Object::new(),
            None => global_overrides(json, keys_are_values)?,
        };
        own.insert("rope_parameters".into(), rope_parameters(json, slides)?);
        own.insert("rope_scaling".into(), serde_json::Value::Null);
        let attention = AttentionShape {
            qkv_bias: bias,
            output_bias: bias,
            window: slides.then_some(window),
            keys_are_values: keys_are_values && !slides,
            ..normed(json.with_changes(own).attention()?.fully_rotated()?)
        };
        Ok((attention.into(), feed_forward_from_json(json, layer + sharing >= layers)?))
    })?;
    let config = share_keys_and_values(config, (SHARING, sharing), |own, slides| {
        own.iter().rposition(|mixer| mixer.attention().is_some_and(|shape| shape.window.is_some() == slides))
    })?;
    let layer_input_width = json.size_unless_zero("hidden_size_per_layer_input", limit::HEAD_DIM)?;
    if layer_input_width.is_some() && json.get("vocab_size_per_layer_input")? != Some(config.vocabulary) {
        return Err("a `vocab_size_per_layer_input` other than `vocab_size` is not supported".into());
    }
    // transformers has no load-balancing loss for this family.
    let config = ModelConfig { layer_input_width, balancing_loss: false, ..config };
    finish(config, json.is_multimodal()).with_logit_cap(json.get("final_logit_softcapping")?)
}

fn feed_forward_from_json(json: &ConfigJson, shares_keys: bool) -> Result<FeedForward, String> {
    let mut dense = json.gelu_dense()?;
    if shares_keys && json.flag("use_double_wide_mlp")? {
        dense.width *= 2;
    }
    if !json.flag("enable_moe_block")? {
        return Ok(dense.into());
    }
    let chosen = json.size("top_k_experts", json.size("num_experts", limit::EXPERTS)?)?;
    let json =
        json.without("hidden_act").with_changes(Object::from_iter([("num_experts_per_tok".into(), chosen.into())]));
    Ok(beside(dense, json.experts()?))
}

fn beside(dense: DenseShape, experts: ExpertsShape) -> FeedForward {
    ExpertsShape { activation: dense.activation, beside: Some(dense), ..experts }.into()
}

/// Makes the last `sharing` layers attend to the keys and values of others, as the setting `key` asks. `source` picks one
/// among the layers before those, for a layer that slides or does not.
fn share_keys_and_values(
    mut config: ModelConfig,
    (key, sharing): (&str, usize),
    source: impl Fn(&[Mixer], bool) -> Option<usize>,
) -> Result<ModelConfig, String> {
    let first = config.layers().saturating_sub(sharing);
    let (own, later) = config.mixers.split_at_mut(first);
    let kind = |shape: &AttentionShape| (shape.window, shape.kv_heads, shape.head_dim);
    for (layer, mixer) in (first..).zip(later) {
        let Mixer::Attention(shape) = mixer else { continue };
        let fits = |&index: &usize| own[index].attention().map(kind) == Some(kind(shape));
        let found = source(own, shape.window.is_some()).filter(fits).ok_or_else(|| {
            format!("`{key}` is {sharing}, which leaves no layer of its own kind for layer {layer} to share keys with")
        })?;
        (shape.kv_source, shape.keys_are_values) = (Some(found), false);
    }
    Ok(config)
}

/// llama.cpp takes the last of the layers that have keys of their own for the global layers, and the one before it for the
/// sliding ones.
fn source_in_gguf(own_layers: usize, slides: bool) -> Option<usize> {
    own_layers.checked_sub(1 + usize::from(slides))
}

/// Where `per_layer_config` is there, even empty, transformers ignores the settings of [`global_overrides`].
fn listed_overrides(json: &ConfigJson) -> Result<Option<BTreeMap<usize, Object>>, String> {
    let Some(listed) = json.get::<BTreeMap<String, Object>>("per_layer_config")? else {
        return Ok(json.is_null("per_layer_config").then(BTreeMap::new));
    };
    let check = |(layer, own): (String, Object)| match own.keys().find(|key| !PER_LAYER.contains(&key.as_str())) {
        Some(key) => Err(format!("`per_layer_config` sets `{key}`, but only {PER_LAYER:?} may differ by layer")),
        None => Ok((layer.parse().map_err(|_| format!("`per_layer_config` has {layer:?}, which is no layer"))?, own)),
    };
    listed.into_iter().map(check).collect::<Result<_, _>>().map(Some)
}

fn global_overrides(json: &ConfigJson, keys_are_values: bool) -> Result<Object, String> {
    let mut own = Object::from_iter([("head_dim".into(), json.size("global_head_dim", limit::HEAD_DIM)?.into())]);
    let kv_heads = json.get::<usize>("num_global_key_value_heads")?.filter(|_| keys_are_values);
    own.extend(kv_heads.map(|heads| ("num_key_value_heads".into(), heads.into())));
    Ok(own)
}

fn rope_parameters(json: &ConfigJson, slides: bool) -> Result<serde_json::Value, String> {
    let kind = if slides { SLIDING_ATTENTION } else { FULL_ATTENTION };
    match json.get::<Object>("rope_parameters")? {
        Some(mut kinds) => kinds.remove(kind).ok_or_else(|| format!("`rope_parameters` has none for {kind:?}")),
        None if slides => Ok(json!({"rope_theta": 1e4})),
        None => Ok(json!({"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6})),
    }
}

fn from_gguf(gguf: &GgufConfig) -> Result<ModelConfig, String> {
    if !gguf.has_tensor(ROPE_DIVISORS) {
        return Err(format!("tensor {ROPE_DIVISORS:?} is missing; download the file again"));
    }
    let window = gguf.size("attention.sliding_window", None, limit::POSITIONS)?;
    let config = gguf.decoder(|layer| {
        let pattern = "attention.sliding_window_pattern";
        let slides = gguf.layer_flag(pattern, layer)?.ok_or_else(|| gguf.missing(pattern))?;
        let mut attention = AttentionShape {
            window: slides.then_some(window),
            keys_are_values: !slides && !gguf.has(WeightRole::Value.in_layer(layer)),
            ..normed(gguf.attention(layer, if slides { "_swa" } else { "" })?)
        };
        if slides {
            attention.rope.scaling = RopeScaling::None;
        }
        let gelu = |dense| DenseShape { activation: Activation::GeluTanh, ..dense };
        let feed_forward = match gguf.has(WeightRole::Router.in_layer(layer)) {
            true => beside(gelu(gguf.any_dense(layer)?), gguf.experts(layer)?),
            false => gelu(gguf.dense(layer)?).into(),
        };
        Ok((attention.into(), feed_forward))
    })?;
    let sharing = gguf.size_unless_zero(SHARING_IN_GGUF, config.layers())?.unwrap_or(0);
    let config = ModelConfig {
        layer_input_width: gguf.size_unless_zero("embedding_length_per_layer_input", limit::HEAD_DIM)?,
        ..share_keys_and_values(config, (&gguf.key(SHARING_IN_GGUF), sharing), |own, slides| {
            source_in_gguf(own.len(), slides)
        })?
    };
    // The default is llama.cpp's. The file does not say that it came from a multimodal model, but every release is one.
    finish(config, true)
        .with_logit_cap(Some(gguf.number("final_logit_softcapping")?.unwrap_or(30.0)).filter(|&cap| cap != 0.0))
}

fn to_gguf(config: &ModelConfig) -> Result<Description, &'static str> {
    let of_kind = |slides| config.attentions().filter(move |shape| shape.window.is_some() == slides);
    let global = of_kind(false).next().ok_or("model without a global layer")?;
    let sliding = of_kind(true).next().ok_or("model without a sliding layer")?;
    if global.output_bias {
        return Err("`attention_bias`");
    }
    if global.rope.yarn().is_some() {
        return Err("YaRN");
    }
    if sliding.rope.scaling != RopeScaling::None {
        return Err("RoPE scaling in sliding layers");
    }
    if config.attentions().any(|shape| shape.head_dim != if shape.window.is_some() { sliding } else { global }.head_dim)
    {
        return Err("`head_dim` that differs between layers of one type");
    }
    let own_layers = config.first_kv_sharing().unwrap_or(config.layers());
    if config
        .attentions()
        .skip(own_layers)
        .any(|shape| shape.kv_source != source_in_gguf(own_layers, shape.window.is_some()))
    {
        return Err(
            "shared keys and values, unless a sliding and then a global layer come just before those that share",
        );
    }
    let mut description = Description::of(config);
    description.heads(sliding, "_swa");
    description.rope_divisors = Some(global.rope.overall_divisors());
    let pattern = config.attentions().map(|shape| Value::Bool(shape.window.is_some()));
    description.set("attention.sliding_window_pattern", Value::Array(pattern.collect()));
    description.size("attention.sliding_window", sliding.window.unwrap_or_default());
    description.size(SHARING_IN_GGUF, config.layers() - own_layers);
    description.size("embedding_length_per_layer_input", config.layer_input_width.unwrap_or(0));
    description.set("final_logit_softcapping", Value::F32(config.logit_cap.unwrap_or(0.0)));
    Ok(description)
}

/// The norms of queries and keys stand in for the scores' scale.
fn normed(attention: AttentionShape) -> AttentionShape {
    AttentionShape { qk_norm: true, value_norm: true, scale: 1.0, ..attention }
}

fn finish(config: ModelConfig, nested: bool) -> ModelConfig {
    let embedding_scale = Some((config.hidden as f32).sqrt());
    ModelConfig { post_norms: true, layer_scalar: true, embedding_scale, nested, ..config }
}
