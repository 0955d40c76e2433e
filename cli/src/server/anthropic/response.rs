//! A reply as Anthropic's message, as the events of its stream, or as its error.

use axum::http::StatusCode;
use lanefuse_engine::generate::{Finish, Outcome};
use serde_json::{Value, json};

use crate::server::blocks::{Block, BlockFormat, Kind};
use crate::server::error::ApiError;
use crate::server::generation::call_arguments;
use crate::server::random_id;

pub struct Message {
    id: String,
    model: String,
    prompt_tokens: usize,
}

impl Message {
    pub fn new(model: String, prompt_tokens: usize) -> Self {
        Self { id: format!("msg_{}", random_id()), model, prompt_tokens }
    }

    fn to_json(&self, blocks: &[Block], ending: &Value, usage: Value) -> Value {
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model,
            "content": Vec::from_iter(blocks.iter().map(content)),
            "stop_reason": ending["stop_reason"], "stop_sequence": ending["stop_sequence"], "usage": usage,
        })
    }

    /// Here `input_tokens` are only those that did not come from the cache.
    fn usage(&self, cached: usize, predicted: usize) -> Value {
        json!({
            "input_tokens": self.prompt_tokens - cached, "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached, "output_tokens": predicted,
        })
    }
}

impl BlockFormat for Message {
    /// What the cache holds is not known before the request has a slot. The last event corrects these counts.
    fn started(&self) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": self.to_json(&[], &Value::Null, self.usage(0, 0))})]
    }

    fn opened(&self, block: &Block) -> Vec<Value> {
        vec![json!({"type": "content_block_start", "index": block.index, "content_block": content(block)})]
    }

    fn added(&self, block: &Block, piece: &str) -> Option<Value> {
        Some(match block.kind {
            Kind::Thoughts => delta(block, "thinking_delta", "thinking", piece),
            Kind::Text => delta(block, "text_delta", "text", piece),
            Kind::Call(_) => delta(block, "input_json_delta", "partial_json", piece),
        })
    }

    fn closed(&self, block: &Block) -> Vec<Value> {
        let signature = (block.kind == Kind::Thoughts).then(|| delta(block, "signature_delta", "signature", ""));
        signature.into_iter().chain([json!({"type": "content_block_stop", "index": block.index})]).collect()
    }

    fn ended(&self, blocks: &[Block], outcome: &Outcome) -> Vec<Value> {
        let usage = self.usage(outcome.timings.cached, outcome.timings.predicted);
        vec![
            json!({"type": "message_delta", "delta": ending(blocks, outcome), "usage": usage}),
            json!({"type": "message_stop"}),
        ]
    }

    fn failed(&self, cause: &ApiError) -> Value {
        error(cause).1
    }

    fn ping(&self, _blocks: &[Block]) -> Value {
        json!({"type": "ping"})
    }

    fn whole(&self, blocks: &[Block], outcome: &Outcome) -> Value {
        self.to_json(blocks, &ending(blocks, outcome), self.usage(outcome.timings.cached, outcome.timings.predicted))
    }
}

fn content(Block { kind, id, text, .. }: &Block) -> Value {
    match kind {
        // Clients need a signature to send back, but nothing checks it.
        Kind::Thoughts => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call(name) => {
            json!({"type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": call_arguments::of_reply(text)})
        }
    }
}

fn delta(block: &Block, kind: &str, member: &str, piece: &str) -> Value {
    json!({"type": "content_block_delta", "index": block.index, "delta": {"type": kind, member: piece}})
}

fn ending(blocks: &[Block], outcome: &Outcome) -> Value {
    let (reason, sequence) = match &outcome.finish {
        Finish::End if blocks.iter().any(|block| matches!(block.kind, Kind::Call(_))) => ("tool_use", None),
        Finish::End => ("end_turn", None),
        Finish::Stop(sequence) => ("stop_sequence", Some(sequence)),
        Finish::Limit => ("max_tokens", None),
        Finish::Context => ("model_context_window_exceeded", None),
    };
    json!({"stop_reason": reason, "stop_sequence": sequence})
}

/// The status and the body that Anthropic's clients know `cause` by.
pub fn error(cause: &ApiError) -> (StatusCode, Value) {
    let (status, kind) = match cause.status {
        StatusCode::SERVICE_UNAVAILABLE => {
            (StatusCode::from_u16(529).expect("it has three digits"), "overloaded_error")
        }
        status @ StatusCode::PAYLOAD_TOO_LARGE => (status, "request_too_large"),
        status @ StatusCode::REQUEST_TIMEOUT => (status, "timeout_error"),
        status if status.is_server_error() => (status, "api_error"),
        status => (status, cause.kind()),
    };
    let message = match cause.overflow {
        // Agents look for these words, and then shorten the conversation. The reply needs one token of the context.
        Some((tokens, context)) => format!("prompt is too long: {tokens} tokens > {} maximum", context - 1),
        None => cause.message.clone(),
    };
    let mut error = json!({"type": kind, "message": message});
    if let Some(code) = cause.anthropic_code {
        error["details"] = json!({"error_code": code});
    }
    (status, json!({"type": "error", "error": error}))
}
