//! A reply as OpenAI's response object, as the events of its stream, or as its error.

use std::collections::HashMap;

use axum::http::StatusCode;
use lanefuse_engine::generate::{Finish, Outcome};
use serde_json::{Value, json};

use super::tools::{DeclaredTool, INPUT};
use crate::server::blocks::{Block, BlockFormat, Kind};
use crate::server::error::ApiError;
use crate::server::generation::call_arguments;
use crate::server::{now, random_id};

pub struct Response {
    /// The object before it has any output.
    in_progress: Value,
    declared: HashMap<String, DeclaredTool>,
}

impl Response {
    /// `settings` are the members that it repeats from its request.
    pub fn new(settings: Value, declared: HashMap<String, DeclaredTool>) -> Self {
        let own = json!({
            "id": format!("resp_{}", random_id()), "object": "response", "created_at": now(), "completed_at": null,
            "status": "in_progress", "error": null, "incomplete_details": null, "output": [], "usage": null,
            "store": false, "background": false, "previous_response_id": null, "truncation": "disabled",
        });
        Self { in_progress: with(own, settings), declared }
    }

    fn is_custom(&self, block: &Block) -> bool {
        matches!(&block.kind, Kind::Call(name) if self.declared.get(name).is_some_and(|declared| declared.is_custom))
    }

    fn item_id(&self, block: &Block) -> String {
        let prefix = match block.kind {
            Kind::Thoughts => "rs",
            Kind::Text => "msg",
            Kind::Call(_) if self.is_custom(block) => "ctc",
            Kind::Call(_) => "fc",
        };
        format!("{prefix}_{}", block.id)
    }

    /// The output item for `block`, as far as its events have described it.
    fn item(&self, block: &Block, is_closed: bool) -> Value {
        let content = Vec::from_iter(part(block));
        let item = match &block.kind {
            Kind::Thoughts => json!({"type": "reasoning", "summary": [], "content": content, "encrypted_content": ""}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call(name) => self.call(block, name, is_closed),
        };
        let status = match (is_closed, block.is_cut_off) {
            (false, _) => "in_progress",
            (true, false) => "completed",
            (true, true) => "incomplete",
        };
        with(item, json!({"id": self.item_id(block), "status": status}))
    }

    fn call(&self, block: &Block, name: &str, is_closed: bool) -> Value {
        let mut call = match self.is_custom(block) {
            true if is_closed => json!({"type": "custom_tool_call", "input": custom_input(block)}),
            true => json!({"type": "custom_tool_call", "input": ""}),
            false => json!({"type": "function_call", "arguments": block.text}),
        };
        let declared = self.declared.get(name);
        call["call_id"] = json!(format!("call_{}", block.id));
        call["name"] = json!(declared.map_or(name, |declared| &declared.name));
        if let Some(namespace) = declared.and_then(|declared| declared.namespace.as_ref()) {
            call["namespace"] = json!(namespace);
        }
        call
    }

    /// An event about what is inside the item for `block`.
    fn event(&self, block: &Block, name: &str, members: Value) -> Value {
        let mut event =
            json!({"type": format!("response.{name}"), "item_id": self.item_id(block), "output_index": block.index});
        if !matches!(block.kind, Kind::Call(_)) {
            event["content_index"] = json!(0);
        }
        with(event, members)
    }
}

impl BlockFormat for Response {
    fn started(&self) -> Vec<Value> {
        vec![json!({"type": "response.created", "response": self.in_progress}), self.ping(&[])]
    }

    fn opened(&self, block: &Block) -> Vec<Value> {
        let mut item = self.item(block, false);
        // The part is added by an event of its own.
        if let Some(content) = item.get_mut("content") {
            *content = json!([]);
        }
        let item = json!({"type": "response.output_item.added", "output_index": block.index, "item": item});
        let part = part(block).map(|part| self.event(block, "content_part.added", json!({"part": part})));
        [item].into_iter().chain(part).collect()
    }

    fn added(&self, block: &Block, piece: &str) -> Option<Value> {
        Some(match block.kind {
            Kind::Thoughts => self.event(block, "reasoning_text.delta", json!({"delta": piece})),
            Kind::Text => self.event(block, "output_text.delta", json!({"delta": piece, "logprobs": []})),
            // Its text lies inside JSON, and is sent once that is complete.
            Kind::Call(_) if self.is_custom(block) => return None,
            Kind::Call(_) => self.event(block, "function_call_arguments.delta", json!({"delta": piece})),
        })
    }

    fn closed(&self, block: &Block) -> Vec<Value> {
        let (item, event) = (self.item(block, true), |name, members| self.event(block, name, members));
        let mut events = match block.kind {
            Kind::Thoughts => vec![event("reasoning_text.done", json!({"text": block.text}))],
            Kind::Text => vec![event("output_text.done", json!({"text": block.text, "logprobs": []}))],
            Kind::Call(_) if self.is_custom(block) => vec![
                event("custom_tool_call_input.delta", json!({"delta": item["input"]})),
                event("custom_tool_call_input.done", json!({"input": item["input"]})),
            ],
            Kind::Call(_) => {
                vec![event("function_call_arguments.done", json!({"name": item["name"], "arguments": block.text}))]
            }
        };
        events.extend(part(block).map(|part| event("content_part.done", json!({"part": part}))));
        events.push(json!({"type": "response.output_item.done", "output_index": block.index, "item": item}));
        events
    }

    fn ended(&self, blocks: &[Block], outcome: &Outcome) -> Vec<Value> {
        let response = self.whole(blocks, outcome);
        let name = if response["status"] == "completed" { "response.completed" } else { "response.incomplete" };
        vec![json!({"type": name, "response": response})]
    }

    fn failed(&self, cause: &ApiError) -> Value {
        let code = if cause.status.is_client_error() { "invalid_prompt" } else { "server_error" };
        let failure = json!({"status": "failed", "error": {"code": code, "message": cause.message}});
        json!({"type": "response.failed", "response": with(self.in_progress.clone(), failure)})
    }

    /// Codex gives up on a stream that has no events for long, and does not count comments. OpenAI's Node client
    /// takes this event's response in place of the one that it has put together, so that must hold all that was sent.
    fn ping(&self, blocks: &[Block]) -> Value {
        let output = Value::from_iter(blocks.iter().map(|block| self.item(block, block.index + 1 < blocks.len())));
        json!({"type": "response.in_progress", "response": with(self.in_progress.clone(), json!({"output": output}))})
    }

    fn whole(&self, blocks: &[Block], Outcome { finish, timings, .. }: &Outcome) -> Value {
        let ending = match finish {
            Finish::End | Finish::Stop(_) => json!({"status": "completed", "completed_at": now()}),
            Finish::Limit | Finish::Context => {
                json!({"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}})
            }
        };
        let thought: usize = blocks.iter().filter(|block| block.kind == Kind::Thoughts).map(|block| block.tokens).sum();
        let prompt = timings.cached + timings.prompt;
        let mut response = with(self.in_progress.clone(), ending);
        response["output"] = blocks.iter().map(|block| self.item(block, true)).collect();
        response["usage"] = json!({
            "input_tokens": prompt, "input_tokens_details": {"cached_tokens": timings.cached, "cache_write_tokens": 0},
            "output_tokens": timings.predicted, "output_tokens_details": {"reasoning_tokens": thought},
            "total_tokens": prompt + timings.predicted,
        });
        response
    }

    fn number(event: &mut Value, place: usize) {
        event["sequence_number"] = json!(place);
    }
}

/// The one part of an item's content. A call has none.
fn part(Block { kind, text, .. }: &Block) -> Option<Value> {
    match kind {
        Kind::Thoughts => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Text => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
        Kind::Call(_) => None,
    }
}

fn custom_input(block: &Block) -> String {
    call_arguments::of_reply(&block.text)[INPUT].as_str().unwrap_or_default().into()
}

/// One object with the members of another on top.
fn with(mut object: Value, members: Value) -> Value {
    if let (Value::Object(object), Value::Object(members)) = (&mut object, members) {
        object.extend(members);
    }
    object
}

/// The status and the body that OpenAI's clients know `cause` by.
pub fn error(cause: &ApiError) -> (StatusCode, Value) {
    let code = match cause.status {
        _ if cause.overflow.is_some() => Some("context_length_exceeded"),
        StatusCode::UNAUTHORIZED => Some("invalid_api_key"),
        _ => None,
    };
    let kind = if cause.status.is_client_error() { "invalid_request_error" } else { "server_error" };
    (cause.status, json!({"error": {"message": cause.message, "type": kind, "param": null, "code": code}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ping_holds_what_the_stream_has_sent() {
        let patch = DeclaredTool { name: "patch".into(), namespace: None, is_custom: true };
        let format = Response::new(json!({}), [("patch".into(), patch)].into());
        let block = |index, kind, text: &str| Block {
            kind,
            index,
            id: index.to_string(),
            text: text.into(),
            tokens: 1,
            is_cut_off: false,
        };
        let call = json!({INPUT: "+a"}).to_string();
        let blocks = [block(0, Kind::Text, "Wait."), block(1, Kind::Call("patch".into()), &call)];
        let output = |count| format.ping(&blocks[..count])["response"]["output"].clone();

        assert_eq!(output(0), json!([]));
        assert_eq!(output(1)[0]["status"], "in_progress");
        assert_eq!(output(1)[0]["content"][0]["text"], "Wait.");
        assert_eq!(output(2)[0], format.closed(&blocks[0]).last().unwrap()["item"]);
        // A custom tool's input is sent only when its call closes.
        assert_eq!(output(2)[1]["input"], "");
    }
}
