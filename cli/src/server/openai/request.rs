//! From a request's body to the one request that all protocols share.

use std::sync::Arc;

use lanefuse_engine::generate::Request;
use serde::Deserialize;
use serde_json::{Value, json};

use super::conversation::chat;
use super::response::{Api, Options, Reply};
use crate::server::Server;
use crate::server::body::Body;
use crate::server::error::{ApiError, Result};
use crate::server::generation::{Generation, Prepared, refuse_unsupported};

impl Body {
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
    refuse_unsupported(body, api == Api::Chat)?;
    let mut generation = match api {
        Api::Chat => server.next_turn(chat(&server, body)?)?,
        _ => Generation { prompt: server.prompt(body.require("prompt")?)?, ..Generation::default() },
    };
    generation.shape.schema = body.schema()?;
    generation.max_tokens = body.get("max_completion_tokens")?.or(body.get("max_tokens")?);
    generation.stops = match body.get("stop")? {
        Some(Value::String(stop)) => vec![stop],
        _ => body.get("stop")?.unwrap_or_default(),
    };
    generation.logprobs = body.logprobs(api)?;
    let Prepared { request, parser, delivery, sampling } = server.prepare(generation, body)?;
    let options = Options {
        api,
        delivery,
        include_usage: body.value("stream_options").is_some_and(|given| given["include_usage"] == true),
        return_tokens: body.flag("return_tokens")?,
        sampling,
    };
    let reply = Reply::new(server, options, parser, request.prompt.clone());
    Ok((request, reply))
}

impl Server {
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
}
