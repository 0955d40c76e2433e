//! From the scheduler's events to the JSON of each route, whole or as a stream.

use std::sync::Arc;

use lanefuse_engine::generate::{Finish, Logprobs, Outcome, SamplingSettings, Token, random_seed};
use lanefuse_engine::reply::{Parser, Part};
use serde_json::{Value, json};

use crate::server::completion::{Delivery, Responder, server_events};
use crate::server::error::Result;
use crate::server::{BUILD, Server, now};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    /// `/v1/chat/completions`
    Chat,
    /// `/v1/completions`
    Completions,
    /// llama-server's own `/completion`
    Native,
}

/// What a request says about its response.
pub struct Options {
    pub api: Api,
    pub delivery: Delivery,
    pub include_usage: bool,
    pub return_tokens: bool,
    pub sampling: SamplingSettings,
}

/// What a reply has gained since it was last sent.
#[derive(Default)]
struct Unsent {
    content: String,
    reasoning: String,
    /// Each with its index, and at a call's start its id and name.
    calls: Vec<Value>,
    tokens: Vec<u32>,
    logprobs: Vec<Value>,
}

/// Gathers a reply. A stream is sent what is unsent after each token, and any other response all of it at the end.
pub struct Reply {
    server: Arc<Server>,
    options: Options,
    parser: Parser,
    id: String,
    created: u64,
    prompt: Vec<u32>,
    predicted: usize,
    calls: usize,
    unsent: Unsent,
}

impl Reply {
    pub fn new(server: Arc<Server>, options: Options, parser: Parser, prompt: Vec<u32>) -> Self {
        let (id, created) = (format!("chatcmpl-{:016x}{:016x}", random_seed(), random_seed()), now());
        Self { server, options, parser, id, created, prompt, predicted: 0, calls: 0, unsent: Unsent::default() }
    }

    /// A stream's chunk of what is unsent, if that is anything.
    fn chunk(&mut self) -> Option<Value> {
        let Unsent { content, reasoning, calls, tokens, logprobs } = std::mem::take(&mut self.unsent);
        let is_empty = content.is_empty() && reasoning.is_empty() && calls.is_empty() && logprobs.is_empty();
        let chosen = match self.options.api {
            Api::Native if !is_empty || !tokens.is_empty() => return Some(self.native(content, tokens, logprobs)),
            _ if is_empty => return None,
            Api::Chat => {
                let members = [("content", json!(content)), ("reasoning_content", json!(reasoning))];
                let members = members.into_iter().chain([("tool_calls", json!(calls))]);
                let delta = members.filter(|(_, value)| value != "" && *value != json!([])).collect();
                choice("delta", delta, Some(logprobs), None)
            }
            _ => choice("text", json!(content), Some(logprobs), None),
        };
        Some(self.envelope(json!([chosen])))
    }

    /// The chunks that end a stream.
    fn last_chunks(&mut self, outcome: &Outcome) -> Vec<Value> {
        self.flush();
        let mut chunks = Vec::from_iter(self.chunk());
        if self.options.api != Api::Chat {
            chunks.push(self.whole(outcome));
            return chunks;
        }
        let mut last = self.envelope(json!([choice("delta", json!({}), None, Some(self.reason(outcome)))]));
        if self.options.include_usage {
            chunks.push(std::mem::replace(&mut last, self.envelope(json!([]))));
            last["usage"] = usage(outcome);
        }
        last["timings"] = outcome.timings.to_json();
        chunks.push(last);
        chunks
    }

    fn flush(&mut self) {
        if let Some(part) = self.parser.finish() {
            self.add_part(part);
        }
    }

    fn add_part(&mut self, part: Part) {
        let Unsent { content, reasoning, calls, .. } = &mut self.unsent;
        match part {
            Part::Content(text) => *content += &text,
            Part::Reasoning(text) => *reasoning += &text,
            Part::Call(name) => {
                let (id, function) = (format!("call_{:016x}", random_seed()), json!({"name": name, "arguments": ""}));
                let mut call = json!({"id": id, "type": "function", "function": function});
                if self.options.delivery.stream {
                    call["index"] = json!(self.calls);
                }
                calls.push(call);
                self.calls += 1;
            }
            Part::Arguments(text) => match calls.last_mut().map(|call| &mut call["function"]["arguments"]) {
                Some(Value::String(arguments)) => *arguments += &text,
                _ => calls.push(json!({"index": self.calls - 1, "function": {"arguments": text}})),
            },
        }
    }

    fn logprob(&self, id: u32, logprob: f32) -> Result<Value> {
        let bytes = self.server.vocabulary.bytes(id)?;
        // JSON has no infinity.
        let logprob = logprob.max(f32::MIN);
        Ok(json!({"id": id, "token": String::from_utf8_lossy(bytes), "bytes": bytes, "logprob": logprob}))
    }

    fn reason(&self, outcome: &Outcome) -> &'static str {
        match outcome.finish {
            Finish::Limit | Finish::Context => "length",
            Finish::End if self.calls > 0 => "tool_calls",
            Finish::End | Finish::Stop(_) => "stop",
        }
    }

    fn envelope(&self, choices: Value) -> Value {
        let object = match self.options.api {
            Api::Chat if self.options.delivery.stream => "chat.completion.chunk",
            Api::Chat => "chat.completion",
            _ => "text_completion",
        };
        json!({
            "choices": choices, "created": self.created, "id": self.id, "model": self.server.name,
            "system_fingerprint": BUILD, "object": object,
        })
    }

    fn native(&self, content: String, tokens: Vec<u32>, logprobs: Vec<Value>) -> Value {
        let mut response = json!({
            "index": 0, "content": content, "tokens": tokens, "stop": false, "id_slot": -1,
            "tokens_predicted": self.predicted, "tokens_evaluated": self.prompt.len(),
        });
        if !logprobs.is_empty() {
            response["completion_probabilities"] = json!(logprobs);
        }
        response
    }

    fn native_end(&self, mut response: Value, outcome: &Outcome) -> Value {
        let (stop_type, stopping_word) = match &outcome.finish {
            Finish::End => ("eos", ""),
            Finish::Stop(word) => ("word", word.as_str()),
            Finish::Limit | Finish::Context => ("limit", ""),
        };
        for (key, value) in [
            ("stop", json!(true)),
            ("id_slot", json!(outcome.slot)),
            ("model", json!(self.server.name)),
            ("generation_settings", json!(self.options.sampling)),
            ("prompt", json!(self.server.tokenizer.decode(&self.prompt).ok())),
            ("truncated", json!(outcome.finish == Finish::Context)),
            ("stop_type", json!(stop_type)),
            ("stopping_word", json!(stopping_word)),
            ("tokens_cached", json!(self.prompt.len() + self.predicted.saturating_sub(1))),
            ("timings", outcome.timings.to_json()),
        ] {
            response[key] = value;
        }
        response
    }
}

impl Responder for Reply {
    fn delivery(&self) -> Delivery {
        self.options.delivery
    }

    fn opening(&mut self) -> String {
        let role = json!({"role": "assistant", "content": null});
        server_events(
            (self.options.api == Api::Chat).then(|| self.envelope(json!([choice("delta", role, None, None)]))),
        )
    }

    fn add(&mut self, token: Token) -> Result<()> {
        self.predicted += 1;
        self.unsent.tokens.push(token.id);
        if let Some(Logprobs { drawn, top }) = token.logprobs {
            let mut entry = self.logprob(token.id, drawn)?;
            entry["top_logprobs"] =
                top.iter().map(|&(id, logprob)| self.logprob(id, logprob)).collect::<Result<_>>()?;
            self.unsent.logprobs.push(entry);
        }
        self.parser.push(&token.text).into_iter().for_each(|part| self.add_part(part));
        Ok(())
    }

    fn unsent(&mut self) -> String {
        server_events(self.chunk())
    }

    fn closing(&mut self, outcome: &Outcome) -> String {
        server_events(self.last_chunks(outcome)) + if self.options.api == Api::Native { "" } else { "data: [DONE]\n\n" }
    }

    fn whole(&mut self, outcome: &Outcome) -> Value {
        self.flush();
        let Unsent { content, reasoning, calls, tokens, logprobs } = std::mem::take(&mut self.unsent);
        let (key, reply) = match self.options.api {
            Api::Native => {
                let tokens = if self.options.return_tokens { tokens } else { Vec::new() };
                return self.native_end(self.native(content, tokens, logprobs), outcome);
            }
            Api::Completions => ("text", json!(content)),
            Api::Chat => {
                let mut message = json!({"role": "assistant", "content": content});
                if !reasoning.is_empty() {
                    message["reasoning_content"] = json!(reasoning);
                }
                if !calls.is_empty() {
                    message["tool_calls"] = json!(calls);
                }
                ("message", message)
            }
        };
        let mut response = self.envelope(json!([choice(key, reply, Some(logprobs), Some(self.reason(outcome)))]));
        response["usage"] = usage(outcome);
        response["timings"] = outcome.timings.to_json();
        response
    }
}

fn choice(key: &str, reply: Value, logprobs: Option<Vec<Value>>, finish_reason: Option<&str>) -> Value {
    let logprobs = logprobs.filter(|entries| !entries.is_empty()).map(|entries| json!({"content": entries}));
    json!({"index": 0, key: reply, "logprobs": logprobs, "finish_reason": finish_reason})
}

fn usage(Outcome { timings, .. }: &Outcome) -> Value {
    let prompt = timings.cached + timings.prompt;
    json!({
        "completion_tokens": timings.predicted, "prompt_tokens": prompt, "total_tokens": prompt + timings.predicted,
        "prompt_tokens_details": {"cached_tokens": timings.cached},
    })
}
