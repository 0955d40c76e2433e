//! Qwen3.5: gated delta nets, with gated attention in every fourth layer, and norms that multiply by `1 + weight`.
//!
//! Its RoPE takes three positions, for time, height and width. For text all three are the same, which is plain RoPE.

use serde_json::json;

use super::{Family, WeightLayout};
use crate::architecture::config::limit;
use crate::architecture::config_json::{ConfigJson, FULL_ATTENTION};
use crate::architecture::{
    AttentionShape, DeltaInputs, DeltaNetShape, Description, FeedForward, GgufConfig, Mixer, ModelConfig, WeightRole,
};
use crate::formats::gguf::Value;

const LINEAR_ATTENTION: &str = "linear_attention";

pub(super) const FAMILY: Family = Family {
    name: "qwen35",
    model_types: &[("qwen3_5_text", "Qwen3_5ForCausalLM")],
    container: None,
    defaults: || {
        defaults(json!({
            "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 32, "num_key_value_heads": 4,
        }))
    },
    from_json: |json| from_json(json, |_| Ok(json.dense()?.into())),
    from_gguf: |gguf| from_gguf(gguf, |layer| Ok(gguf.dense(layer)?.into())),
    to_gguf,
    weights: WeightLayout {
        renamed: &[(WeightRole::FeedForwardNorm, ["post_attention_layernorm.weight", "post_attention_norm.weight"])],
        ..WeightLayout::USUAL
    },
};

/// `own`, with the defaults that the dense models and the mixtures of experts share.
pub(super) fn defaults(mut own: serde_json::Value) -> serde_json::Value {
    let shared = [
        ("vocab_size", 248_320),
        ("num_attention_heads", 16),
        ("head_dim", 256),
        ("max_position_embeddings", 32_768),
        ("full_attention_interval", 4),
        ("linear_conv_kernel_dim", 4),
        ("linear_key_head_dim", 128),
        ("linear_value_head_dim", 128),
        ("linear_num_key_heads", 16),
        ("linear_num_value_heads", 32),
    ];
    shared.into_iter().for_each(|(key, value)| own[key] = value.into());
    own["partial_rotary_factor"] = 0.25.into();
    own
}

pub(super) fn from_json(
    json: &ConfigJson,
    feed_forward: impl Fn(usize) -> Result<FeedForward, String>,
) -> Result<ModelConfig, String> {
    let bias = json.flag("attention_bias")?;
    let attention = gated(AttentionShape { qkv_bias: bias, output_bias: bias, ..json.attention()? });
    let (key_heads, value_heads) = json.head_counts("linear_num_key_heads", "linear_num_value_heads")?;
    let delta_net = DeltaNetShape {
        key_heads,
        value_heads,
        key_dim: json.size("linear_key_head_dim", limit::HEAD_DIM)?,
        value_dim: json.size("linear_value_head_dim", limit::HEAD_DIM)?,
        conv_width: json.size("linear_conv_kernel_dim", limit::CONV_WIDTH)?,
        inputs: DeltaInputs::Separate,
        tiled_output: false,
    };
    let kinds = json.layer_types(&[LINEAR_ATTENTION, FULL_ATTENTION])?;
    let config = json.decoder(|layer| {
        let recurrent = match &kinds {
            Some(kinds) => kinds[layer] == LINEAR_ATTENTION,
            None => is_recurrent(layer, json.size("full_attention_interval", usize::MAX)?),
        };
        Ok((if recurrent { Mixer::DeltaNet(delta_net) } else { attention.clone().into() }, feed_forward(layer)?))
    })?;
    Ok(ModelConfig { norm_offset: 1.0, ..config })
}

pub(super) fn from_gguf(
    gguf: &GgufConfig,
    feed_forward: impl Fn(usize) -> Result<FeedForward, String>,
) -> Result<ModelConfig, String> {
    let key_heads = gguf.size("ssm.group_count", None, limit::HEADS)?;
    let value_heads = gguf.size("ssm.time_step_rank", None, limit::HEADS)?;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(format!(
            "its delta nets' {value_heads} value heads are no multiple of their {key_heads} key heads"
        ));
    }
    let head_dim = gguf.size("ssm.state_size", None, limit::HEAD_DIM)?;
    gguf.only("ssm.inner_size", &[(value_heads * head_dim) as f32])?;
    let delta_net = DeltaNetShape {
        key_heads,
        value_heads,
        key_dim: head_dim,
        value_dim: head_dim,
        conv_width: gguf.size("ssm.conv_kernel", None, limit::CONV_WIDTH)?,
        inputs: DeltaInputs::Separate,
        tiled_output: key_heads > 1 && value_heads > key_heads,
    };
    let interval = gguf.size("full_attention_interval", Some(4), usize::MAX)?;
    let config = gguf.decoder(|layer| {
        let mixer = if gguf.layer_flag("attention.recurrent_layers", layer)?.unwrap_or(is_recurrent(layer, interval)) {
            Mixer::DeltaNet(delta_net)
        } else {
            gated(gguf.attention(layer, "")?).into()
        };
        Ok((mixer, feed_forward(layer)?))
    })?;
    Ok(ModelConfig { norm_offset: 1.0, ..config })
}

fn to_gguf(config: &ModelConfig) -> Result<Description, &'static str> {
    let mut description = describe_layers(config)?;
    // The pairs take the three positions in turn. One that no section covers would stand still.
    let pairs = config.main_attention().map_or(0, |shape| shape.rope.width as i32 / 2);
    let sections = [(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0];
    description.set("rope.dimension_sections", Value::Array(sections.map(Value::I32).into()));
    Ok(description)
}

/// All but RoPE's three positions.
pub(super) fn describe_layers(config: &ModelConfig) -> Result<Description, &'static str> {
    let first_attention = config.mixers.iter().position(|mixer| mixer.attention().is_some());
    let interval = first_attention.unwrap_or(config.layers()) + 1;
    let regular =
        (0..).zip(&config.mixers).all(|(at, mixer)| mixer.delta_net().is_some() == is_recurrent(at, interval));
    let delta_net = config.mixers.iter().find_map(Mixer::delta_net);
    let (true, Some(_), Some(delta_net)) = (regular, first_attention, delta_net) else {
        return Err("`layer_types` but delta nets with attention at a fixed interval");
    };
    if delta_net.key_dim != delta_net.value_dim {
        return Err("`linear_value_head_dim` other than `linear_key_head_dim`");
    }
    let mut description = Description::without_divisors_or_output_bias(config)?;
    description.size("full_attention_interval", interval);
    description.size("ssm.conv_kernel", delta_net.conv_width);
    description.size("ssm.state_size", delta_net.key_dim);
    description.size("ssm.group_count", delta_net.key_heads);
    description.size("ssm.time_step_rank", delta_net.value_heads);
    description.size("ssm.inner_size", delta_net.value_heads * delta_net.value_dim);
    Ok(description)
}

fn gated(attention: AttentionShape) -> AttentionShape {
    AttentionShape { qk_norm: true, output_gate: true, ..attention }
}

fn is_recurrent(layer: usize, attention_interval: usize) -> bool {
    !(layer + 1).is_multiple_of(attention_interval)
}
