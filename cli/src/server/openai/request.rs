//! From a request's body to the scheduler's request.

use std::sync::Arc;
use std::time::Duration;

use lanefuse_engine::Error;
use lanefuse_engine::generate::{Request, SamplingSettings};
use lanefuse_engine::reply::{Parser, Shape};
use lanefuse_engine::text::{Encoded, StopStrings};
use serde::Deserialize;
use serde_json::{Value, json};

use super::fields;
use super::response::{Api, Options, Reply};
use crate::server::body::Body;
use crate::server::error::{ApiError, Result};
use crate::server::{ReasoningFormat, Server};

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

impl Body {
    fn sampling(&self, defaults: &SamplingSettings) -> Result<SamplingSettings> {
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
        if !positions.is_sorted() {
            return Err(ApiError::invalid(
                "`samplers` must keep the order penalties, top_k, top_p, min_p, temperature",
            ));
        }
        Ok(std::array::from_fn(|position| names.is_empty() || positions.contains(&position)))
    }

    fn schema(&self) -> Result<Option<Value>> {
        let Some(format) = self.value("response_format") else { return self.get("json_schema") };
        let given = [&format["json_schema"]["schema"], &format["schema"]].into_iter().find(|schema| !schema.is_null());
        match format["type"].as_str() {
            Some("text") => self.get("json_schema"),
            Some("json_object") => Ok(Some(given.cloned().unwrap_or_else(|| json!({"type": "object"})))),
            Some("json_schema") if given.is_some() => Ok(given.cloned()),
            _ => Err(ApiError::invalid(
                "`response_format` needs the `type` text, json_object, or json_schema with `json_schema.schema`",
            )),
        }
    }

    fn logprobs(&self, api: Api) -> Result<Option<usize>> {
        let asked = match api {
            Api::Chat if self.flag("logprobs")? => Some(self.get("top_logprobs")?.unwrap_or(0)),
            Api::Chat if self.get::<usize>("top_logprobs")?.is_some_and(|count| count > 0) => {
                return Err(ApiError::invalid("`top_logprobs` needs `logprobs` to be true"));
            }
            Api::Completions => self.get("logprobs")?,
            _ => None,
        };
        Ok(asked.or(self.get("n_probs")?.filter(|&count| count > 0)))
    }
}

/// The scheduler's request for `body`, and what answers it.
pub fn prepare(server: Arc<Server>, api: Api, body: &Body) -> Result<(Request, Reply)> {
    let (request, parser, options) = server.prepare(api, body)?;
    let reply = Reply::new(server, options, parser, request.prompt.clone());
    Ok((request, reply))
}

impl Server {
    fn prepare(&self, api: Api, body: &Body) -> Result<(Request, Parser, Options)> {
        fields::refuse_unsupported(api, body)?;
        let (prompt, mut shape) = if api == Api::Chat {
            let (text, shape) = self.render(body, true)?;
            (self.encode(&text, false, 0)?, shape)
        } else {
            (self.prompt(body.require("prompt")?)?, Shape::default())
        };
        shape.schema = body.schema()?;
        let sampling = body.sampling(&self.sampling)?;
        let limit = body.get("n_predict")?.or(body.get("max_completion_tokens")?).or(body.get("max_tokens")?);
        let limit = limit.filter(|&limit: &i64| limit >= 0).unwrap_or(self.n_predict);
        let stops = match body.get("stop")? {
            Some(Value::String(stop)) => vec![stop],
            _ => body.get("stop")?.unwrap_or_default(),
        };
        let mut request = Request {
            stops: StopStrings::new(stops)?,
            ignore_end: body.flag("ignore_eos")?,
            logit_bias: body.value("logit_bias").map_or(Ok(Vec::new()), |given| self.logit_bias(given))?,
            logprobs: body.logprobs(api)?,
            reuse_cache: body.get("cache_prompt")?.unwrap_or(true),
            ..Request::new(prompt, usize::try_from(limit).unwrap_or(usize::MAX), sampling.sampler()?)
        };
        request.check(self.budget.context(), self.config.vocabulary)?;
        request.constraint = self.vocabulary.constraint_for(&shape)?;
        if request.logprobs.is_some() {
            // The first use lists the tokens, which must not happen on the thread that serves all connections.
            self.vocabulary.bytes(0)?;
        }
        let ping_seconds = body.get("sse_ping_interval")?.unwrap_or(self.ping_seconds);
        let options = Options {
            api,
            stream: body.flag("stream")?,
            include_usage: body.value("stream_options").is_some_and(|given| given["include_usage"] == true),
            return_tokens: body.flag("return_tokens")?,
            ping_interval: u64::try_from(ping_seconds).ok().filter(|&seconds| seconds > 0).map(Duration::from_secs),
            sampling,
        };
        let mut parser = Parser::new(&shape);
        if body.get("reasoning_format")?.unwrap_or(self.reasoning_format) == ReasoningFormat::None {
            parser = parser.keeping_thoughts();
        }
        Ok((request, parser, options))
    }

    /// The tokens of a text that follows `before` others in a prompt. One that is far too long is not read to its end.
    fn encode(&self, text: &str, is_plain: bool, before: usize) -> Result<Vec<u32>> {
        let context = self.budget.context();
        let tokens = match self.tokenizer.encode_within(text, is_plain, 2 * context)? {
            Encoded::Whole(tokens) if before + tokens.len() < context => return Ok(tokens),
            Encoded::Whole(tokens) => tokens.len(),
            Encoded::TooLong(estimate) => estimate,
        };
        Err(Error::PromptTooLong { tokens: before + tokens, context }.into())
    }

    /// Text, or a list of token ids and texts.
    fn prompt(&self, prompt: &Value) -> Result<Vec<u32>> {
        let parts = match prompt.as_array().map(Vec::as_slice) {
            Some([Value::Array(only)]) => only,
            Some(parts) => parts,
            None => std::slice::from_ref(prompt),
        };
        let wrong = || ApiError::invalid("`prompt` must be one text, or one list of token ids");
        if parts.len() > 1 && parts.iter().all(Value::is_string) {
            return Err(wrong());
        }
        let mut tokens = Vec::new();
        for (index, part) in parts.iter().enumerate() {
            match part {
                Value::String(text) => tokens.extend(self.encode(text, index == 0, tokens.len())?),
                id => tokens.push(u32::deserialize(id).map_err(|_| wrong())?),
            }
        }
        Ok(tokens)
    }

    /// OpenAI's object, or llama-server's list of pairs. A token is an id or a text, and `false` rules it out.
    fn logit_bias(&self, given: &Value) -> Result<Vec<(u32, f32)>> {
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
