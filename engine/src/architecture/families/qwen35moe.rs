//! Qwen3.5 with a mixture of experts, and a shared expert, in every layer.

use serde_json::json;

use super::{Family, qwen35};
use crate::architecture::config::limit;
use crate::architecture::config_json::ConfigJson;
use crate::architecture::{ExpertsShape, GgufConfig, ModelConfig};

pub(super) const FAMILY: Family = Family {
    name: "qwen35moe",
    model_types: &[("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")],
    defaults: || {
        qwen35::defaults(json!({
            "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256,
            "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        }))
    },
    from_json,
    from_gguf,
    ..qwen35::FAMILY
};

fn from_json(json: &ConfigJson) -> Result<ModelConfig, String> {
    let shared_width = Some(json.size("shared_expert_intermediate_size", limit::WIDTH)?);
    qwen35::from_json(json, |_| Ok(ExpertsShape { shared_width, ..json.experts()? }.into()))
}

pub(super) fn from_gguf(gguf: &GgufConfig) -> Result<ModelConfig, String> {
    let dense_width = gguf.size("feed_forward_length", None, limit::WIDTH).ok();
    let shared_width = Some(gguf.size("expert_shared_feed_forward_length", dense_width, limit::WIDTH)?);
    qwen35::from_gguf(gguf, |layer| Ok(ExpertsShape { shared_width, ..gguf.experts(layer)? }.into()))
}
