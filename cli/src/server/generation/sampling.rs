//! The members of a request that say how tokens are drawn. Every protocol takes them under llama-server's names.

use lanefuse_engine::generate::SamplingSettings;
use lanefuse_engine::text::Encoded;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::server::Server;
use crate::server::body::Body;
use crate::server::error::{ApiError, Result};

/// The most entries of `logit_bias`.
const MAX_BIASES: usize = 4096;
/// The samplers in the order in which they apply, each by llama-server's names and its letter.
const SAMPLERS: [&[&str]; 5] = [
    &["penalties", "e"],
    &["top_k", "top-k", "k"],
    &["top_p", "top-p", "nucleus", "p"],
    &["min_p", "min-p", "m"],
    &["temperature", "temp", "t"],
];
/// The rest of llama-server's. Clients list them even when they are off.
const OTHER_SAMPLERS: [&str; 14] = [
    "dry",
    "d",
    "top_n_sigma",
    "top-n-sigma",
    "s",
    "typ_p",
    "typical_p",
    "y",
    "xtc",
    "x",
    "infill",
    "i",
    "adaptive_p",
    "a",
];

impl Body {
    pub(super) fn sampling(&self, defaults: &SamplingSettings) -> Result<SamplingSettings> {
        let repeat_penalty = self.get("repeat_penalty")?.or(self.get("repetition_penalty")?);
        let mut settings = SamplingSettings {
            repeat_last_n: self.get("repeat_last_n")?.unwrap_or(defaults.repeat_last_n),
            repeat_penalty: repeat_penalty.unwrap_or(defaults.repeat_penalty),
            frequency_penalty: self.get("frequency_penalty")?.unwrap_or(defaults.frequency_penalty),
            presence_penalty: self.get("presence_penalty")?.unwrap_or(defaults.presence_penalty),
            top_k: self.get::<i64>("top_k")?.map_or(defaults.top_k, |top_k| top_k.max(0) as usize),
            top_p: self.get("top_p")?.unwrap_or(defaults.top_p),
            min_p: self.get("min_p")?.unwrap_or(defaults.min_p),
            temperature: self.get("temperature")?.unwrap_or(defaults.temperature),
            seed: self.get("seed")?.unwrap_or(defaults.seed),
        };
        let [penalties, top_k, top_p, min_p, temperature] = self.samplers()?;
        settings.repeat_last_n = if penalties { settings.repeat_last_n } else { 0 };
        settings.top_k = if top_k { settings.top_k } else { 0 };
        settings.top_p = if top_p { settings.top_p } else { 1.0 };
        settings.min_p = if min_p { settings.min_p } else { 0.0 };
        settings.temperature = if temperature { settings.temperature } else { 1.0 };
        Ok(settings)
    }

    /// Which of [`SAMPLERS`] are on. Any others that `samplers` names are off by their own settings.
    fn samplers(&self) -> Result<[bool; 5]> {
        let names: Vec<String> = match self.value("samplers") {
            Some(Value::String(letters)) => letters.chars().take(64).map(String::from).collect(),
            _ => self.get("samplers")?.unwrap_or_default(),
        };
        let positions =
            names.iter().filter_map(|name| SAMPLERS.iter().position(|known| known.contains(&name.as_str())));
        let positions = Vec::from_iter(positions);
        if positions.len() + names.iter().filter(|name| OTHER_SAMPLERS.contains(&name.as_str())).count() < names.len() {
            // llama-server takes such a request too.
            tracing::warn!("a request's `samplers` has an unknown name; if it is a misspelt one, that sampler is off");
        }
        if !positions.is_sorted() {
            return Err(ApiError::invalid(
                "`samplers` must keep the order penalties, top_k, top_p, min_p, temperature",
            ));
        }
        Ok(std::array::from_fn(|position| names.is_empty() || positions.contains(&position)))
    }
}

impl Server {
    /// OpenAI's object, or llama-server's list of pairs. A token is an id or a text, and `false` rules it out.
    pub(super) fn logit_bias(&self, given: &Value) -> Result<Vec<(u32, f32)>> {
        let wrong = || {
            ApiError::invalid(format!(
                "`logit_bias` must map up to {MAX_BIASES} token ids or texts to numbers or false"
            ))
        };
        let pairs: Vec<(Value, Value)> = match given {
            Value::Object(members) if members.len() <= MAX_BIASES => {
                let token = |key: &String| key.parse::<u32>().map_or_else(|_| json!(key), Value::from);
                members.iter().map(|(key, bias)| (token(key), bias.clone())).collect()
            }
            Value::Array(pairs) if pairs.len() <= MAX_BIASES => Vec::deserialize(given).map_err(|_| wrong())?,
            _ => return Err(wrong()),
        };
        let mut biases = Vec::new();
        for (token, bias) in pairs {
            let bias = if bias == false { f32::NEG_INFINITY } else { bias.as_f64().ok_or_else(wrong)? as f32 };
            let tokens = match token {
                Value::String(text) => match self.tokenizer.encode_within(&text, false, MAX_BIASES)? {
                    Encoded::Whole(tokens) => tokens,
                    Encoded::TooLong(_) => return Err(wrong()),
                },
                id => vec![u32::deserialize(id).map_err(|_| wrong())?],
            };
            biases.extend(tokens.into_iter().map(|token| (token, bias)));
            if biases.len() > MAX_BIASES {
                return Err(wrong());
            }
        }
        Ok(biases)
    }
}
