//! From a request's body to the one request that all protocols share.

use std::sync::Arc;

use lanefuse_engine::generate::Request;
use serde::Deserialize;
use serde_json::{Value, json};

use super::conversation::conversation;
use super::response::Message;
use crate::server::Server;
use crate::server::blocks::BlockReply;
use crate::server::body::Body;
use crate::server::error::{ApiError, Result};
use crate::server::generation::{
    Chat, Generation, Prepared, ToolChoice, refuse_chat_only, refuse_other_names, refuse_set,
};

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<Format>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Format {
    JsonSchema { schema: Value },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Choice {
    None,
    Auto,
    Any,
    Tool { name: String },
}

#[derive(Default, Deserialize)]
struct CallLimit {
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Default, Deserialize)]
struct ContextManagement {
    edits: Option<Vec<Value>>,
}

/// The scheduler's request for `body`, and what answers it.
pub fn prepare(server: Arc<Server>, body: &Body) -> Result<(Request, BlockReply<Message>)> {
    let generation = Generation {
        max_tokens: body.token_limit("max_tokens")?,
        stops: body.get("stop_sequences")?.unwrap_or_default(),
        ..server.next_turn(chat(&server, body)?)?
    };
    let Prepared { request, parser, delivery, .. } = server.prepare(generation, body)?;
    let message = Message::new(server.name_for(body), request.prompt.len());
    Ok((request, BlockReply::new(message, parser, delivery)))
}

/// Clients ask this to learn whether a prompt fits, so it may be longer than the context.
pub fn count_tokens(server: &Server, body: &Body) -> Result<Value> {
    let (text, _) = server.render(chat(server, body)?, false)?;
    Ok(json!({"input_tokens": server.encode_whole(&text, false)?.len()}))
}

fn chat(server: &Server, body: &Body) -> Result<Chat> {
    refuse_unsupported(body)?;
    let OutputConfig { effort, format } = body.get("output_config")?.unwrap_or_default();
    let CallLimit { disable_parallel_tool_use } = body.get("tool_choice")?.unwrap_or_default();
    let mut thinking = server.thinking.for_request(body)?;
    // Here an effort does not turn thinking on: clients send one with every request.
    if let Some(effort) = effort {
        thinking.set_effort(&effort);
    }
    Ok(Chat {
        conversation: conversation(body)?,
        tool_choice: match body.get("tool_choice")? {
            Some(Choice::None) => ToolChoice::None,
            Some(Choice::Auto) | None => ToolChoice::Auto,
            Some(Choice::Any) => ToolChoice::Required,
            Some(Choice::Tool { name }) => ToolChoice::Named(name),
        },
        parallel_calls: disable_parallel_tool_use != Some(true),
        // The second is the older name.
        schema: format.or(body.get("output_format")?).map(|Format::JsonSchema { schema }| schema),
        thinking,
        continues: true,
        add_generation_prompt: true,
    })
}

fn refuse_unsupported(body: &Body) -> Result<()> {
    if body.value("thread").is_some() {
        // The clients' tool runners ask for a thread by themselves, and go on without one when they get this code.
        let refusal = ApiError::invalid("`thread` is not supported, since no messages are stored; send all of them");
        return Err(ApiError { anthropic_code: Some("thread_unsupported_request"), ..refusal });
    }
    let own = json!({
        "mcp_servers": [], "container": null, "compaction": null, "resumption.type": "disabled",
        "output_config.task_budget": null,
    });
    refuse_set(body, &own)?;
    refuse_chat_only(body)?;
    refuse_other_names(
        body,
        &[
            ("messages", &["input"]),
            ("system", &["instructions"]),
            ("max_tokens", &["max_completion_tokens", "max_output_tokens"]),
            ("stop_sequences", &["stop"]),
            ("output_config.format", &["response_format", "json_schema", "text"]),
            ("tool_choice.disable_parallel_tool_use", &["parallel_tool_calls"]),
        ],
    )?;
    let thinking = body.value("thinking").and_then(|thinking| thinking["type"].as_str());
    if let Some(kind) = thinking.filter(|kind| !["enabled", "adaptive", "disabled"].contains(kind)) {
        return Err(ApiError::invalid(format!("`thinking` has the type {kind:?}; use enabled, adaptive or disabled")));
    }
    // Claude Code sends an edit that keeps all thoughts, and so changes nothing.
    let ContextManagement { edits } = body.get("context_management")?.unwrap_or_default();
    match edits.into_iter().flatten().find(|edit| edit["keep"] != "all" && edit["keep"]["type"] != "all") {
        Some(edit) => Err(ApiError::invalid(format!(
            "`context_management` with the edit {} is not supported; shorten the messages in the client",
            edit["type"]
        ))),
        None => Ok(()),
    }
}
