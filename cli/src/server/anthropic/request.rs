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
use crate::server::generation::{Chat, Generation, Prepared, ToolChoice, refuse_beside_chat};
use crate::server::thinking::{self, Wish};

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

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Thinking {
    Disabled,
    Adaptive,
    Enabled { budget_tokens: Option<usize> },
}

/// The scheduler's request for `body`, and what answers it.
pub fn prepare(server: Arc<Server>, body: &Body) -> Result<(Request, BlockReply<Message>)> {
    let generation = Generation {
        max_tokens: body.get("max_tokens")?,
        stops: body.get("stop_sequences")?.unwrap_or_default(),
        thought_budget: match body.get("thinking")? {
            Some(Thinking::Enabled { budget_tokens }) => budget_tokens,
            _ => None,
        },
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
    let is_on = body.get::<Thinking>("thinking")?.map(|thinking| !matches!(thinking, Thinking::Disabled));
    Ok(Chat {
        conversation: conversation(body)?,
        tool_choice: match body.get("tool_choice")? {
            Some(Choice::None) => ToolChoice::None,
            Some(Choice::Auto) | None => ToolChoice::Auto,
            Some(Choice::Any) => ToolChoice::Required,
            Some(Choice::Tool { name }) => ToolChoice::Named(name),
        },
        parallel_calls: body.value("tool_choice").is_none_or(|choice| choice["disable_parallel_tool_use"] != true),
        // The second is the older name.
        schema: format.or(body.get("output_format")?).map(|Format::JsonSchema { schema }| schema),
        variables: thinking::with_wish(server.template_variables.clone(), body, Wish::new(is_on, effort))?,
        continues: true,
        add_generation_prompt: true,
    })
}

fn refuse_unsupported(body: &Body) -> Result<()> {
    let own = json!({
        "mcp_servers": [], "container": null, "thread": null, "compaction": null, "resumption.type": "disabled",
        "output_config.task_budget": null, "parallel_tool_calls": true,
    });
    refuse_beside_chat(body, &own)?;
    // Claude Code sends an edit that keeps all thoughts, and so changes nothing.
    let edits = body.value("context_management").and_then(|given| given["edits"].as_array());
    match edits.into_iter().flatten().find(|edit| edit["keep"] != "all" && edit["keep"]["type"] != "all") {
        Some(edit) => Err(ApiError::invalid(format!(
            "`context_management` with the edit {} is not supported; shorten the messages in the client",
            edit["type"]
        ))),
        None => Ok(()),
    }
}
