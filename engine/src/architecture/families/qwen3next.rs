//! Qwen3-Next and Qwen3-Coder-Next: the layers of Qwen3.5 with experts, with each delta net's four input projections fused
//! into two.

use serde_json::json;

use super::{Family, WeightLayout, qwen3moe, qwen35, qwen35moe};
use crate::architecture::config::limit;
use crate::architecture::config_json::ConfigJson;
use crate::architecture::{DeltaInputs, GgufConfig, Mixer, ModelConfig, WeightRole};

pub(super) const FAMILY: Family = Family {
    name: "qwen3next",
    model_types: &[("qwen3_next", "Qwen3NextForCausalLM")],
    container: None,
    defaults: || {
        let mut defaults = qwen35::defaults(json!({
            "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48, "num_key_value_heads": 2,
            "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512, "decoder_sparse_step": 1, "norm_topk_prob": true,
        }));
        defaults["vocab_size"] = 151_936.into();
        defaults
    },
    from_json,
    from_gguf,
    to_gguf: |config| qwen3moe::check_feed_forwards(config).and_then(|()| qwen35::describe_layers(config)),
    weights: WeightLayout {
        peft_names_of_experts: qwen3moe::FAMILY.weights.peft_names_of_experts,
        ..qwen35::FAMILY.weights
    },
};

fn from_json(json: &ConfigJson) -> Result<ModelConfig, String> {
    let shared_width = Some(json.size("shared_expert_intermediate_size", limit::WIDTH)?);
    let config = qwen35::from_json(json, |layer| qwen3moe::feed_forward(json, layer, shared_width))?;
    Ok(with_inputs(config, |_| DeltaInputs::Fused))
}

/// The first files had `in_proj_qkvz` whole. Unlike Qwen3.5's, none has its value heads in another order.
fn from_gguf(gguf: &GgufConfig) -> Result<ModelConfig, String> {
    let is_whole = |layer| gguf.has(WeightRole::DeltaQkvGate.in_layer(layer));
    let inputs = |layer| if is_whole(layer) { DeltaInputs::Fused } else { DeltaInputs::FusedInParts };
    Ok(with_inputs(qwen35moe::from_gguf(gguf)?, inputs))
}

fn with_inputs(mut config: ModelConfig, inputs: impl Fn(usize) -> DeltaInputs) -> ModelConfig {
    for (layer, mixer) in config.mixers.iter_mut().enumerate() {
        if let Mixer::DeltaNet(shape) = mixer {
            (shape.inputs, shape.tiled_output) = (inputs(layer), false);
        }
    }
    config
}
