//! Qwen3 with a mixture of experts in all of its layers, or in some.

use serde_json::json;

use super::{Family, WeightLayout, qwen3};
use crate::architecture::config::limit;
use crate::architecture::config_json::ConfigJson;
use crate::architecture::{AttentionShape, Description, ExpertsShape, FeedForward, GgufConfig, ModelConfig};

pub(super) const FAMILY: Family = Family {
    name: "qwen3moe",
    model_types: &[("qwen3_moe", "Qwen3MoeForCausalLM")],
    container: None,
    defaults: || {
        json!({
            "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
            "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 32_768,
            "decoder_sparse_step": 1, "moe_intermediate_size": 768, "num_experts_per_tok": 8, "num_experts": 128,
        })
    },
    from_json,
    from_gguf,
    to_gguf: |config| check_feed_forwards(config).and_then(|()| Description::without_divisors_or_output_bias(config)),
    // Its experts were once linear layers, and peft still knows them by those names.
    weights: WeightLayout { peft_names_of_experts: &["gate_proj", "up_proj", "down_proj"], ..WeightLayout::USUAL },
};

fn from_json(json: &ConfigJson) -> Result<ModelConfig, String> {
    // Unlike Qwen2's and Qwen3's, this switch acts on every layer.
    let attention = AttentionShape { window: json.switched_window()?, ..qwen3::attention_from_json(json)? };
    json.decoder(|layer| Ok((attention.clone().into(), feed_forward(json, layer, None)?)))
}

/// Experts, unless the config makes `layer` dense.
pub(super) fn feed_forward(
    json: &ConfigJson,
    layer: usize,
    shared_width: Option<usize>,
) -> Result<FeedForward, String> {
    let experts = ExpertsShape { normalise: json.flag("norm_topk_prob")?, shared_width, ..json.experts()? };
    let dense_layers: Vec<usize> = json.get("mlp_only_layers")?.unwrap_or_default();
    let step = json.size("decoder_sparse_step", limit::LAYERS)?;
    let has_experts = !dense_layers.contains(&layer) && (layer + 1).is_multiple_of(step);
    Ok(if has_experts { experts.into() } else { json.dense()?.into() })
}

fn from_gguf(gguf: &GgufConfig) -> Result<ModelConfig, String> {
    gguf.decoder(|layer| Ok((qwen3::attention_from_gguf(gguf, layer)?.into(), gguf.experts(layer)?.into())))
}

/// Names what GGUF cannot describe of them.
pub(super) fn check_feed_forwards(config: &ModelConfig) -> Result<(), &'static str> {
    for feed_forward in &config.feed_forwards {
        match feed_forward {
            FeedForward::Dense(_) => return Err("dense layers (`mlp_only_layers`, `decoder_sparse_step`)"),
            FeedForward::Experts(experts) if !experts.normalise => return Err("router without `norm_topk_prob`"),
            FeedForward::Experts(_) => {}
        }
    }
    Ok(())
}
