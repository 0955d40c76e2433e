//! How a model's makers say that its tokens should be drawn, in `generation_config.json` or in GGUF's metadata.

use serde_json::{Value, json};

use crate::formats::gguf::{self, Metadata, Settings};
use crate::formats::json::{self, Object};

const PREFIX: &str = "general.sampling.";

/// The settings that a model gives. A flag or a request outranks them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "the command's help describes each")]
pub struct SamplingDefaults {
    pub top_k: Option<i64>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub temperature: Option<f32>,
    pub repeat_last_n: Option<i64>,
    pub repeat_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
}

impl SamplingDefaults {
    pub(super) fn from_json(settings: &Object) -> Result<Self, String> {
        let off = json!({
            "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": null, "num_beams": 1, "penalty_alpha": 0,
            "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0, "bad_words_ids": [], "sequence_bias": [],
            "begin_suppress_tokens": [], "stop_strings": [], "forced_bos_token_id": null, "forced_eos_token_id": null,
            "guidance_scale": 1, "mirostat": 0, "xtc_probability": 0,
        });
        for (name, off) in off.as_object().into_iter().flatten() {
            let is_off =
                |value: &Value| value == off || value.as_f64().is_some_and(|value| Some(value) == off.as_f64());
            if !json::present(settings, name).is_none_or(is_off) {
                warn_of_unused(name);
            }
        }
        let number = |name| json::optional::<f32>(settings, name);
        let is_greedy = json::optional(settings, "do_sample")? == Some(false);
        Ok(Self {
            top_k: number("top_k")?.map(|count| count as i64),
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            temperature: if is_greedy { Some(0.0) } else { number("temperature")? },
            repeat_last_n: json::optional(settings, "penalty_last_n")?,
            repeat_penalty: number("penalty_repeat")?.or(number("repetition_penalty")?),
            presence_penalty: number("presence_penalty")?,
            frequency_penalty: number("frequency_penalty")?,
        })
    }

    pub(super) fn from_gguf(settings: &Settings) -> Result<Self, String> {
        let number = |name: &str| settings.get::<f32>(&format!("{PREFIX}{name}"));
        for name in ["mirostat", "xtc_probability"] {
            if number(name)?.is_some_and(|value| value != 0.0) {
                warn_of_unused(&format!("{PREFIX}{name}"));
            }
        }
        if settings.keys().any(|key| key == "general.sampling.sequence") {
            warn_of_unused("general.sampling.sequence");
        }
        Ok(Self {
            top_k: number("top_k")?.map(|count| count as i64),
            top_p: number("top_p")?,
            min_p: number("min_p")?,
            temperature: number("temp")?,
            repeat_last_n: number("penalty_last_n")?.map(|count| count as i64),
            repeat_penalty: number("penalty_repeat")?,
            ..Self::default()
        })
    }

    pub(crate) fn metadata(&self) -> Metadata {
        if [self.presence_penalty, self.frequency_penalty].into_iter().flatten().any(|penalty| penalty != 0.0) {
            tracing::warn!("GGUF has no place for the model's default presence and frequency penalties");
        }
        let count = |count: i64| gguf::Value::I32(count.clamp(-1, i32::MAX.into()) as i32);
        let settings = [
            ("top_k", self.top_k.map(count)),
            ("top_p", self.top_p.map(gguf::Value::F32)),
            ("min_p", self.min_p.map(gguf::Value::F32)),
            ("temp", self.temperature.map(gguf::Value::F32)),
            ("penalty_last_n", self.repeat_last_n.map(count)),
            ("penalty_repeat", self.repeat_penalty.map(gguf::Value::F32)),
        ];
        settings.into_iter().filter_map(|(name, value)| Some((format!("{PREFIX}{name}"), value?))).collect()
    }
}

fn warn_of_unused(name: &str) {
    tracing::warn!("the model's default `{name}` is not used: lanefuse has no such way to draw tokens");
}
