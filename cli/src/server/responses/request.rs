//! From a request's body to the one request that all protocols share.

use std::sync::Arc;

use lanefuse_engine::generate::Request;
use lanefuse_engine::text::Conversation;
use serde_json::{Value, json};

use super::conversation::messages;
use super::response::Response;
use super::tools::{Tools, flat_name};
use crate::server::Server;
use crate::server::blocks::BlockReply;
use crate::server::body::Body;
use crate::server::error::{ApiError, Result};
use crate::server::generation::{
    Chat, Generation, Prepared, ToolChoice, refuse_chat_only, refuse_other_names, refuse_set,
};

/// The most JSON that a response repeats from its request, apart from `instructions`. It is held while a request waits.
const MAX_SETTINGS_BYTES: usize = 1 << 20;

/// The scheduler's request for `body`, and what answers it.
pub fn prepare(server: Arc<Server>, body: &Body) -> Result<(Request, BlockReply<Response>)> {
    refuse_unsupported(body)?;
    let (mut settings, mut tools) = (settings(body)?, Tools::default());
    body.each("tools", |tool| tools.add(tool))?;
    let chat = Chat {
        conversation: Conversation { messages: messages(body)?, tools: tools.functions },
        tool_choice: tool_choice(&settings["tool_choice"])?,
        parallel_calls: body.get("parallel_tool_calls")?.unwrap_or(true),
        schema: schema(&settings["text"])?,
        thinking: server.thinking.for_request(body)?,
        continues: false,
        add_generation_prompt: true,
    };
    let generation = Generation { max_tokens: body.token_limit("max_output_tokens")?, ..server.next_turn(chat)? };
    let Prepared { request, parser, delivery, sampling, .. } = server.prepare(generation, body)?;
    settings["model"] = json!(server.name_for(body));
    settings["instructions"] = json!(body.value("instructions"));
    settings["temperature"] = json!(sampling.temperature);
    settings["top_p"] = json!(sampling.top_p);
    Ok((request, BlockReply::new(Response::new(settings, tools.declared), parser, delivery)))
}

/// The members that a response repeats, with their defaults.
fn settings(body: &Body) -> Result<Value> {
    let mut settings = json!({
        "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "text": {"format": {"type": "text"}},
        "reasoning": null, "max_output_tokens": null, "metadata": {},
    });
    for (name, setting) in settings.as_object_mut().into_iter().flatten() {
        if let Some(given) = body.value(name) {
            given.clone_into(setting);
        }
    }
    if settings.to_string().len() > MAX_SETTINGS_BYTES {
        let limit = MAX_SETTINGS_BYTES >> 20;
        return Err(ApiError::invalid(format!(
            "`tools`, `text`, `metadata` and the other settings are over {limit} MiB"
        )));
    }
    Ok(settings)
}

fn tool_choice(choice: &Value) -> Result<ToolChoice> {
    if let Some(name) = choice["name"].as_str().filter(|_| choice["type"] == "function" || choice["type"] == "custom") {
        return Ok(ToolChoice::Named(flat_name(choice["namespace"].as_str(), name)));
    }
    ToolChoice::of_word(choice)
}

fn schema(text: &Value) -> Result<Option<Value>> {
    if !text.is_object() {
        return Err(ApiError::invalid("`text` must be an object with a `format`"));
    }
    let format = &text["format"];
    match format["type"].as_str() {
        _ if format.is_null() => Ok(None),
        Some("text") => Ok(None),
        Some("json_object") => Ok(Some(json!({"type": "object"}))),
        Some("json_schema") if !format["schema"].is_null() => Ok(Some(format["schema"].clone())),
        _ => Err(ApiError::invalid("`text.format` needs the `type` text, json_object, or json_schema with a `schema`")),
    }
}

fn refuse_unsupported(body: &Body) -> Result<()> {
    if let Some(name) = ["previous_response_id", "conversation"].into_iter().find(|name| body.value(name).is_some()) {
        return Err(ApiError::invalid(format!(
            "`{name}` is not supported, since the server stores no responses; send the whole conversation in `input`"
        )));
    }
    const LOGPROBS: &str = "message.output_text.logprobs";
    if body.get::<Vec<&str>>("include")?.is_some_and(|extras| extras.contains(&LOGPROBS)) {
        return Err(ApiError::invalid(format!("`include` with {LOGPROBS} is not supported; use /v1/chat/completions")));
    }
    let own = json!({
        "background": false, "prompt": null, "context_management": [], "moderation": null, "text.verbosity": "medium",
        "reasoning.mode": "standard", "reasoning.context": "auto", "stop": [], "stop_sequences": [],
    });
    refuse_set(body, &own)?;
    refuse_chat_only(body)?;
    refuse_other_names(
        body,
        &[
            ("input", &["messages"]),
            ("instructions", &["system"]),
            ("max_output_tokens", &["max_tokens", "max_completion_tokens"]),
            ("text.format", &["response_format", "json_schema", "output_config", "output_format"]),
        ],
    )
}
