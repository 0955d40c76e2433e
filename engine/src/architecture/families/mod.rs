//! The model families. Each is a value that maps `config.json` and GGUF's metadata onto a [`ModelConfig`], and that
//! back onto GGUF. No code outside a family's file asks which family a model is.

mod gemma3;
mod gemma4;
mod gpt_oss;
mod llama;
mod ministral3;
mod mistral;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen35;
mod qwen35moe;
mod qwen3moe;
mod qwen3next;

use std::fmt;

use super::{ConfigJson, Description, GgufConfig, ModelConfig, WeightRole};

const ALL: &[&Family] = &[
    &llama::FAMILY,
    &mistral::FAMILY,
    &ministral3::FAMILY,
    &phi3::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &qwen3moe::FAMILY,
    &qwen3next::FAMILY,
    &qwen35::FAMILY,
    &qwen35moe::FAMILY,
    &gemma3::FAMILY,
    &gemma4::FAMILY,
    &gpt_oss::FAMILY,
];

/// A supported architecture.
pub struct Family {
    /// Its architecture in GGUF. Where families share one, a file is read as the first of them.
    pub name: &'static str,
    /// Each `model_type` of a text model, with its class in transformers. A multimodal model's lacks the `_text`.
    pub(super) model_types: &'static [(&'static str, &'static str)],
    /// The `model_type` of a multimodal model that may hold a text model of any family. It holds one of the first of
    /// `model_types`, unless its `text_config` names another.
    pub(super) container: Option<&'static str>,
    /// transformers' defaults for the settings that `config.json` may leave out.
    pub(super) defaults: fn() -> serde_json::Value,
    pub(super) from_json: fn(&ConfigJson) -> Result<ModelConfig, String>,
    pub(super) from_gguf: fn(&GgufConfig) -> Result<ModelConfig, String>,
    /// The metadata, or what the model has that llama.cpp's version of the family lacks.
    pub(super) to_gguf: fn(&ModelConfig) -> Result<Description, &'static str>,
    pub(crate) weights: WeightLayout,
}

/// How a family's weights differ from the usual names and order.
pub(crate) struct WeightLayout {
    /// Roles with their names in transformers and in GGUF, where either is not the usual one.
    pub(super) renamed: &'static [(WeightRole, [&'static str; 2])],
    /// RoPE pairs a head's two halves in transformers. This says that llama.cpp pairs neighbours, and so has the rows
    /// of the query and key projections permuted.
    pub(super) interleaves_rope_in_gguf: bool,
    /// Whether transformers' files have its experts as `packed_experts.rs` describes.
    pub(super) packs_experts: bool,
    /// Further `target_modules` that peft takes to mean the routed experts.
    pub(crate) peft_names_of_experts: &'static [&'static str],
    /// A token of the tokenizer that may lie one past the embedding's last row.
    pub(crate) token_without_row: Option<&'static str>,
}

impl WeightLayout {
    const USUAL: Self = Self {
        renamed: &[],
        interleaves_rope_in_gguf: false,
        packs_experts: false,
        peft_names_of_experts: &[],
        token_without_row: None,
    };
}

impl Family {
    pub(super) fn of_architecture(name: &str) -> Result<&'static Self, String> {
        let found = ALL.iter().find(|family| family.name == name).copied();
        found.ok_or_else(|| unknown(name, ALL.iter().map(|family| family.name)))
    }

    /// The family, and the `model_type` and the class of its text model. `inner` is the `model_type` in `text_config`.
    pub(super) fn of_model_type(
        name: &str,
        inner: Option<&str>,
    ) -> Result<(&'static Self, &'static str, &'static str), String> {
        let usual = ALL.iter().find(|family| family.container == Some(name));
        let name = usual.map_or(name, |family| inner.unwrap_or(family.model_types[0].0));
        let containers = ALL.iter().filter_map(|family| family.container);
        let types =
            ALL.iter().flat_map(|&family| family.model_types.iter().map(move |&(kind, class)| (family, kind, class)));
        let multimodal = |model_type: &'static str| model_type.trim_end_matches("_text");
        let found = types.clone().find(|&(_, model_type, _)| name == model_type || name == multimodal(model_type));
        found.ok_or_else(|| unknown(name, types.map(|(_, model_type, _)| multimodal(model_type)).chain(containers)))
    }
}

impl PartialEq for Family {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Debug for Family {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name)
    }
}

fn unknown(name: &str, known: impl Iterator<Item = &'static str>) -> String {
    let mut known = Vec::from_iter(known);
    known.dedup();
    format!("the architecture {name:?} is not supported; use a model of one of: {}", known.join(", "))
}
