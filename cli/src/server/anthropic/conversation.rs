//! Anthropic's system prompt, messages and tools.

use lanefuse_engine::text::{Conversation, Role};
use serde_json::{Value, json};

use crate::server::body::Body;
use crate::server::error::{ApiError, Result};
use crate::server::generation::call_arguments;
use crate::server::generation::history::{History, block_text, function, role_of, string, text_of};

/// Claude Code starts its system prompt with such a line. It is not meant for the model, and it differs in every
/// request, so no prompt would ever come from the cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

pub fn conversation(body: &Body) -> Result<Conversation> {
    let mut history = History::default();
    let system = text_of(body.value("system").unwrap_or(&Value::Null));
    let system = system.map_err(|problem| ApiError::invalid(format!("`system`: {problem}")))?;
    let system = match system.split_once('\n').unwrap_or((&system, "")) {
        (first, rest) if first.starts_with(BILLING_LINE) && first.trim_end().ends_with(';') => rest,
        _ => &system,
    };
    if !system.is_empty() {
        history.add_text(Role::System, system);
    }
    let is_users = |message: &Value| message["role"] == "user";
    let mut later_turns = body.require("messages")?.as_array().into_iter().flatten().filter(|it| is_users(it)).count();
    body.each("messages", |message| {
        later_turns -= usize::from(is_users(message));
        let is_cleared = message["clear_at"] == "next_user_message" && later_turns > 0;
        if is_cleared { Ok(()) } else { add_message(&mut history, message, body) }
    })?;
    Ok(Conversation { messages: history.0, tools: body.each("tools", tool)? })
}

fn add_message(history: &mut History, message: &Value, body: &Body) -> Result<(), String> {
    let role = role_of(string(message, "role")?)?;
    if message["output_config"].as_object().is_some_and(|settings| !settings.is_empty()) {
        return Err("`output_config` is not supported in a message; set it for the whole request".into());
    }
    let blocks = match &message["content"] {
        Value::String(text) => &vec![json!({"type": "text", "text": text})],
        Value::Array(blocks) => blocks,
        _ => return Err("`content` must be a text or a list of blocks".into()),
    };
    // Templates want the results of calls before anything else that the user says.
    let mut texts = Vec::new();
    for block in blocks {
        match (string(block, "type")?, role) {
            ("thinking", Role::Assistant) => history.add_thoughts(string(block, "thinking")?),
            // Only Anthropic's own servers can decrypt these.
            ("redacted_thinking", Role::Assistant) => {}
            ("tool_use", Role::Assistant) => {
                let arguments = call_arguments::parse(block["input"].clone(), body)?;
                history.add_call(string(block, "id")?, string(block, "name")?, arguments);
            }
            ("tool_result", Role::User) => {
                // Templates have no place for this flag, and the model must know.
                let mark = match block["is_error"] {
                    Value::Bool(true) => "Error: ",
                    Value::Bool(false) | Value::Null => "",
                    _ => return Err("`is_error` must be true or false".into()),
                };
                history.add_result(string(block, "tool_use_id")?, &[mark, &text_of(&block["content"])?].concat());
            }
            _ => texts.push(block_text(block)?),
        }
    }
    if !texts.is_empty() || blocks.is_empty() {
        history.add_text(role, &texts.join("\n"));
    }
    Ok(())
}

fn tool(tool: &Value) -> Result<Value, String> {
    if let Some(kind) = tool["type"].as_str().filter(|&kind| kind != "custom") {
        return Err(format!("the built-in tool {kind:?} is not supported; send only tools with an `input_schema`"));
    }
    if !tool["input_schema"].is_object() {
        return Err("`input_schema` must be an object".into());
    }
    let mut description = tool["description"].as_str().unwrap_or_default().to_string();
    for example in tool["input_examples"].as_array().into_iter().flatten() {
        description += &format!("\nExample input: {example}");
    }
    Ok(function(string(tool, "name")?, &description, &tool["input_schema"]))
}
