//! From the scheduler's events to the JSON of each route, whole or as a stream.

use std::sync::Arc;

use lanefuse_engine::generate::{Finish, Outcome, SamplingSettings, Timings, Token, random_seed};
use lanefuse_engine::reply::{Parser, Part};
use serde_json::{Value, json};

use super::logprobs::Entries;
use crate::server::completion::{Delivery, Responder, server_events};
use crate::server::error::Result;
use crate::server::{BUILD, Server};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    /// `/v1/chat/completions`
    Chat,
    /// `/v1/completions`
    Completions,
    /// llama-server's own `/completion`
    Native,
    /// Its `/infill`, which answers in the same shape
    Infill,
}

impl Api {
    pub fn is_native(self) -> bool {
        matches!(self, Self::Native | Self::Infill)
    }
}

/// What a request says about its response.
pub struct Options {
    pub api: Api,
    pub delivery: Delivery,
    pub id: String,
    pub created: u64,
    pub model: String,
    /// For each prompt.
    pub choices: usize,
    pub echo: bool,
    pub has_logprobs: bool,
    pub include_usage: bool,
    pub return_tokens: bool,
    /// The members that llama-server's last object is cut down to, such as `timings/prompt_n`. Without any it is whole.
    pub response_fields: Vec<String>,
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
    logprobs: Entries,
}

/// Gathers one choice. A stream is sent what is unsent after each token, and any other response all of it at the end.
pub struct Reply {
    server: Arc<Server>,
    options: Arc<Options>,
    index: usize,
    parser: Parser,
    prompt: Arc<[u32]>,
    /// The prompt's tokens that are still to be echoed.
    unechoed: usize,
    /// Of its text so far.
    characters: usize,
    predicted: usize,
    calls: usize,
    unsent: Unsent,
}

impl Reply {
    pub fn new(server: Arc<Server>, options: Arc<Options>, index: usize, parser: Parser, prompt: Arc<[u32]>) -> Self {
        let (unechoed, unsent) = (if options.echo { prompt.len() } else { 0 }, Unsent::default());
        Self { server, options, index, parser, prompt, unechoed, characters: 0, predicted: 0, calls: 0, unsent }
    }

    /// A stream's chunk of what is unsent, if that is anything.
    fn chunk(&mut self) -> Option<Value> {
        let Unsent { content, reasoning, calls, tokens, logprobs } = std::mem::take(&mut self.unsent);
        let is_empty = content.is_empty() && reasoning.is_empty() && calls.is_empty() && logprobs.is_empty();
        let chosen = match self.options.api {
            api if api.is_native() && (!is_empty || !tokens.is_empty()) => {
                return Some(self.native(content, tokens, &logprobs));
            }
            _ if is_empty => return None,
            Api::Chat => {
                let members = [("content", json!(content)), ("reasoning_content", json!(reasoning))];
                let members = members.into_iter().chain([("tool_calls", json!(calls))]);
                let delta = members.filter(|(_, value)| value != "" && *value != json!([])).collect();
                self.choice("delta", delta, &logprobs, None)
            }
            _ => self.choice("text", json!(content), &logprobs, None),
        };
        Some(self.envelope([chosen]))
    }

    /// The chunks that end a stream.
    fn last_chunks(&mut self, outcome: &Outcome) -> Vec<Value> {
        self.flush();
        let mut chunks = Vec::from_iter(self.chunk());
        if self.options.api != Api::Chat {
            chunks.push(self.whole(outcome));
            return chunks;
        }
        let reason = Some(self.reason(outcome));
        let mut last = self.envelope([self.choice("delta", json!({}), &Entries::default(), reason)]);
        if !self.options.include_usage {
            last["timings"] = outcome.timings.to_json();
        }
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

    fn choice(&self, key: &str, reply: Value, entries: &Entries, finish_reason: Option<&str>) -> Value {
        let mut choice = json!({"index": self.index, key: reply, "logprobs": null, "finish_reason": finish_reason});
        if !entries.is_empty() {
            if self.options.api == Api::Completions {
                choice["logprobs"] = entries.lists(&self.server.vocabulary);
            }
            choice["logprobs"]["content"] = entries.content(&self.server.vocabulary);
        }
        choice
    }

    /// Adds the sums over some choices' `outcomes` to a response. A prompt counts once, however many choices it has.
    fn with_usage(&self, mut response: Value, outcomes: &[Outcome]) -> Value {
        let [all, of_prompts] = [1, self.options.choices].map(|step| {
            let mut sum = Timings::default();
            outcomes.iter().step_by(step).for_each(|outcome| sum.add(&outcome.timings));
            sum
        });
        let prompt = of_prompts.cached + of_prompts.prompt;
        response["usage"] = json!({
            "completion_tokens": all.predicted, "prompt_tokens": prompt, "total_tokens": prompt + all.predicted,
            "prompt_tokens_details": {"cached_tokens": of_prompts.cached},
        });
        response["timings"] = all.to_json();
        response
    }

    fn reason(&self, outcome: &Outcome) -> &'static str {
        match outcome.finish {
            Finish::Limit | Finish::Context => "length",
            Finish::End if self.calls > 0 => "tool_calls",
            Finish::End | Finish::Stop(_) => "stop",
        }
    }

    fn envelope(&self, choices: impl IntoIterator<Item = Value>) -> Value {
        let object = match self.options.api {
            Api::Chat if self.options.delivery.stream => "chat.completion.chunk",
            Api::Chat => "chat.completion",
            _ => "text_completion",
        };
        let mut response = json!({
            "choices": [], "created": self.options.created, "id": self.options.id, "model": self.options.model,
            "system_fingerprint": BUILD, "object": object,
        });
        response["choices"] = choices.into_iter().collect();
        response
    }

    fn native(&self, content: String, tokens: Vec<u32>, logprobs: &Entries) -> Value {
        let mut response = json!({
            "index": self.index, "content": content, "tokens": tokens, "stop": false, "id_slot": -1,
            "tokens_predicted": self.predicted, "tokens_evaluated": self.prompt.len(),
        });
        if !logprobs.is_empty() {
            response["completion_probabilities"] = logprobs.content(&self.server.vocabulary);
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
            ("model", json!(self.options.model)),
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
        if self.options.response_fields.is_empty() {
            return response;
        }
        let field = |path: &String| Some((path.clone(), response.pointer(&format!("/{path}"))?.clone()));
        self.options.response_fields.iter().filter_map(field).collect()
    }
}

impl Responder for Reply {
    fn delivery(&self) -> Delivery {
        self.options.delivery
    }

    fn opening(&mut self) -> String {
        let role = json!({"role": "assistant", "content": null});
        server_events(
            (self.options.api == Api::Chat)
                .then(|| self.envelope([self.choice("delta", role, &Entries::default(), None)])),
        )
    }

    fn add(&mut self, token: Token) -> Result<()> {
        let (offset, is_echo) = (self.characters, self.unechoed > 0);
        self.characters += token.characters;
        if is_echo {
            self.unechoed -= 1;
            self.unsent.content += &token.text;
        } else {
            self.predicted += 1;
            self.unsent.tokens.push(token.id);
            self.parser.push(&token.text).into_iter().for_each(|part| self.add_part(part));
        }
        if self.options.has_logprobs {
            self.unsent.logprobs.add(token, offset, is_echo);
        }
        Ok(())
    }

    fn unsent(&mut self) -> String {
        // An echo is one chunk.
        if self.unechoed > 0 { String::new() } else { server_events(self.chunk()) }
    }

    fn closing(&mut self, outcome: &Outcome) -> String {
        server_events(self.last_chunks(outcome))
    }

    fn whole(&mut self, outcome: &Outcome) -> Value {
        self.flush();
        let Unsent { content, reasoning, calls, tokens, logprobs } = std::mem::take(&mut self.unsent);
        let (key, reply) = match self.options.api {
            Api::Native | Api::Infill => {
                let tokens = if self.options.return_tokens { tokens } else { Vec::new() };
                return self.native_end(self.native(content, tokens, &logprobs), outcome);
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
        let response = self.envelope([self.choice(key, reply, &logprobs, Some(self.reason(outcome)))]);
        self.with_usage(response, std::slice::from_ref(outcome))
    }

    fn ending(&self, outcomes: &[Outcome]) -> String {
        if self.options.api.is_native() {
            return String::new();
        }
        // The last chunk of a plain completion has the usage of its own choice anyway.
        let has_usage = self.options.include_usage && (self.options.api == Api::Chat || outcomes.len() > 1);
        server_events(has_usage.then(|| self.with_usage(self.envelope([]), outcomes))) + "data: [DONE]\n\n"
    }

    fn join(&self, wholes: Vec<Value>, outcomes: &[Outcome]) -> Value {
        if self.options.api.is_native() {
            return wholes.into();
        }
        self.with_usage(self.envelope(wholes.into_iter().map(|mut whole| whole["choices"][0].take())), outcomes)
    }
}
