//! OpenAI's messages and tools.

use lanefuse_engine::text::{Conversation, Message, Role, ToolCall, wrapped_tool};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::server::Server;
use crate::server::body::Body;
use crate::server::error::{ApiError, Result};
use crate::server::generation::history::role_of;
use crate::server::generation::{Chat, ToolChoice, call_arguments};

#[derive(Deserialize)]
struct GivenMessage {
    role: String,
    #[serde(default)]
    content: Value,
    reasoning_content: Option<String>,
    /// Other servers' name for the same, which their clients send back.
    #[serde(default)]
    reasoning: Value,
    /// Its name in gpt-oss's template, and in Ollama.
    #[serde(default)]
    thinking: Value,
    refusal: Option<String>,
    tool_calls: Option<Vec<GivenCall>>,
    /// The older form of a single call.
    function_call: Option<Function>,
    tool_call_id: Option<String>,
    name: Option<String>,
}

#[derive(Deserialize)]
struct GivenCall {
    id: Option<String>,
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    #[serde(default)]
    arguments: Value,
}

pub fn chat(server: &Server, body: &Body) -> Result<Chat> {
    body.require("messages")?;
    let messages = body.each("messages", |given| {
        message(GivenMessage::deserialize(given).map_err(|cause| cause.to_string())?, body)
    })?;
    let continues = body.value("continue_final_message").map(|given| given != false);
    let chat = Chat {
        conversation: Conversation { messages, tools: body.each("tools", |tool| wrapped_tool(tool.clone()))? },
        tool_choice: tool_choice(body)?,
        parallel_calls: body.get("parallel_tool_calls")?.unwrap_or(true),
        schema: None,
        thinking: server.thinking.for_request(body)?,
        continues: continues != Some(false),
        add_generation_prompt: body.get("add_generation_prompt")?.unwrap_or(true),
    };
    if continues == Some(true) && !chat.has_begun_reply() {
        return Err(ApiError::invalid("`continue_final_message` needs a last message of text from the assistant"));
    }
    Ok(chat)
}

/// `/apply-template`
pub fn apply_template(server: &Server, body: &Body) -> Result<Value> {
    Ok(json!({"prompt": server.render(chat(server, body)?, false)?.0}))
}

fn message(given: GivenMessage, body: &Body) -> Result<Message, String> {
    let role = match given.role.as_str() {
        "tool" | "function" => Role::Tool,
        other => role_of(other)?,
    };
    let mut message = Message::new(role, "");
    let thought = given.reasoning.as_str().or(given.thinking.as_str());
    message.reasoning_content = given.reasoning_content.or(thought.map(String::from));
    (message.tool_call_id, message.name) = (given.tool_call_id, given.name);
    message.content = match given.content {
        Value::String(text) => text,
        Value::Null if role == Role::Assistant || role == Role::Tool => given.refusal.unwrap_or_default(),
        Value::Array(parts) => {
            let mut texts = Vec::new();
            for part in &parts {
                match (part.as_str().or(part["text"].as_str()).or(part["refusal"].as_str()), part["thinking"].as_str())
                {
                    (Some(text), _) => texts.push(text),
                    (None, Some(thought)) => message.reasoning_content.get_or_insert_default().push_str(thought),
                    (None, None) => return Err(format!("a part has the type {}, but models take text", part["type"])),
                }
            }
            texts.join("\n")
        }
        result if role == Role::Tool => result.to_string(),
        _ => return Err("`content` must be a text or a list of text parts".into()),
    };
    let older = given.function_call.map(|function| GivenCall { id: None, function });
    for GivenCall { id, function: Function { name, arguments } } in given.tool_calls.into_iter().flatten().chain(older)
    {
        message.tool_calls.push(ToolCall { id, name, arguments: call_arguments::parse(arguments, body)? });
    }
    Ok(message)
}

fn tool_choice(body: &Body) -> Result<ToolChoice> {
    let Some(choice) = body.value("tool_choice") else { return Ok(ToolChoice::Auto) };
    choice["function"]["name"]
        .as_str()
        .map_or_else(|| ToolChoice::of_word(choice), |name| Ok(ToolChoice::Named(name.into())))
}
