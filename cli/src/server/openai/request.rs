//! From a request's body to the one request that all protocols share.

use std::sync::Arc;

use lanefuse_engine::generate::{Readout, Request};
use serde_json::{Value, json};

use super::conversation::chat;
use super::infill::infill;
use super::response::{Api, Options, Reply};
use crate::server::body::Body;
use crate::server::error::{ApiError, Result};
use crate::server::generation::{Generation, Prepared, refuse_set, refuse_unsupported};
use crate::server::prompts::Purpose;
use crate::server::worker::Requests;
use crate::server::{Server, now, random_id};

/// The most choices for one prompt.
const MAX_CHOICES: usize = 128;
/// The most tokens that a response echoes, with their alternatives.
const MAX_ECHOED: usize = 1 << 20;
/// The most tokens that several replies to one request may have together.
const MAX_GENERATED: usize = 1 << 24;
/// The same with log-probabilities, which take far more memory. Each alternative counts as a token.
const MAX_GENERATED_WITH_LOGPROBS: usize = 1 << 20;
/// The most entries of `response_fields`.
const MAX_FIELDS: usize = 64;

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

    fn choices(&self) -> Result<usize> {
        let (n, n_cmpl): (Option<f64>, _) = (self.get("n")?, self.get("n_cmpl")?);
        if n.is_some() && n_cmpl.is_some() && n != n_cmpl {
            return Err(ApiError::invalid("`n` and `n_cmpl` differ; give only one of them"));
        }
        match n.or(n_cmpl).unwrap_or(1.0) {
            count if count.fract() == 0.0 && (1..=MAX_CHOICES).contains(&(count as usize)) => Ok(count as usize),
            count => {
                Err(ApiError::invalid(format!("`n` is {count}, but must be a whole number from 1 to {MAX_CHOICES}")))
            }
        }
    }

    fn response_fields(&self) -> Result<Vec<String>> {
        let fields: Vec<String> = self.get("response_fields")?.unwrap_or_default();
        if fields.len() > MAX_FIELDS {
            return Err(ApiError::invalid(format!("`response_fields` may have up to {MAX_FIELDS} entries")));
        }
        Ok(fields)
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

/// Refuses several replies that could be too large together. The context bounds a single one.
fn check_replies(request: &Request, prompts: &[Arc<[u32]>], context: usize) -> Result<()> {
    let tokens: usize = prompts.iter().map(|prompt| request.max_tokens.min(context - prompt.len())).sum();
    let (entries, what, limit) = match request.logprobs {
        Some(count) => (tokens * (1 + count), "tokens and alternatives", MAX_GENERATED_WITH_LOGPROBS),
        None => (tokens, "tokens", MAX_GENERATED),
    };
    if prompts.len() > 1 && entries > limit {
        return Err(ApiError::invalid(format!(
            "the {} replies could have {entries} {what}, and the limit is {limit}; set a lower `max_tokens`",
            prompts.len()
        )));
    }
    Ok(())
}

/// The scheduler's requests for `body`, and what answers each: the choices of the first prompt, and then the next one's.
pub fn prepare(server: Arc<Server>, api: Api, body: &Body) -> Result<(Requests, Vec<Reply>)> {
    refuse_unsupported(body, api == Api::Chat)?;
    if api != Api::Completions {
        refuse_set(body, &json!({"echo": false}))?;
    }
    if !api.is_native() {
        refuse_set(body, &json!({"response_fields": []}))?;
    }
    let (choices, mut prompts) = (body.choices()?, Vec::new());
    let mut generation = match api {
        Api::Chat => server.next_turn(chat(&server, body)?)?,
        Api::Infill => infill(&server, body)?,
        Api::Completions | Api::Native => {
            prompts = server.prompts("prompt", body.require("prompt")?, Purpose::Replies(choices))?;
            Generation { prompt: prompts.remove(0), ..Generation::default() }
        }
    };
    generation.shape.schema = body.schema()?;
    generation.max_tokens = body.get("max_completion_tokens")?.or(body.get("max_tokens")?);
    generation.stops = match body.get("stop")? {
        Some(Value::String(stop)) => vec![stop],
        _ => body.get("stop")?.unwrap_or_default(),
    };
    generation.logprobs = body.logprobs(api)?;
    let Prepared { mut request, parser, delivery, sampling } = server.prepare(generation, body)?;
    let prompts = [std::mem::take(&mut request.prompt)].into_iter().chain(prompts);
    let prompts = Vec::from_iter(prompts.flat_map(|prompt| std::iter::repeat_n(Arc::<[u32]>::from(prompt), choices)));
    let echo = body.flag("echo")?;
    if echo {
        let tokens: usize = prompts.iter().map(|prompt| prompt.len()).sum();
        let entries = tokens * (1 + request.logprobs.unwrap_or(0));
        if entries > MAX_ECHOED {
            return Err(ApiError::invalid(format!(
                "`echo` would list {entries} tokens and alternatives, and the limit is {MAX_ECHOED}"
            )));
        }
        request.readout = Some(Readout::Echo);
    }
    check_replies(&request, &prompts, server.budget.context())?;
    let options = Arc::new(Options {
        api,
        delivery,
        id: format!("chatcmpl-{}", random_id()),
        created: now(),
        model: server.name_for(body),
        choices,
        echo,
        has_logprobs: request.logprobs.is_some(),
        include_usage: body.value("stream_options").is_some_and(|given| given["include_usage"] == true),
        return_tokens: body.flag("return_tokens")?,
        response_fields: body.response_fields()?,
        sampling,
    });
    let reply = |(index, prompt)| Reply::new(server.clone(), options.clone(), index, parser.clone(), prompt);
    let replies = prompts.iter().cloned().enumerate().map(reply).collect();
    let requests = prompts.into_iter().enumerate().map(move |(index, prompt)| Request {
        prompt: prompt.to_vec(),
        sampler: request.sampler.for_choice(index % choices),
        ..request.clone()
    });
    Ok((Box::new(requests), replies))
}
