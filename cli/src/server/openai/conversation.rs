//! From OpenAI's messages and tools to a prompt, and the shape of its reply.

use lanefuse_engine::reply::{CallFormat, Calls, Shape, Tool};
use lanefuse_engine::text::{
    ChatTemplate, Conversation, MAX_MESSAGES, Message, Role, Thinking, ThoughtFormat, ToolCall, wrapped_tool,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::call_arguments;
use crate::server::body::Body;
use crate::server::error::{ApiError, Result};
use crate::server::{Server, thinking};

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

impl Server {
    /// The prompt's text, and what the reply may hold. With `for_reply`, tools past the limits are refused first.
    pub fn render(&self, body: &Body, for_reply: bool) -> Result<(String, Shape)> {
        let (mut messages, tools) = (messages(body)?, tools(body)?);
        let variables = thinking::for_request(self.template_variables.clone(), body)?;
        let template = self.template.clone().map_err(ApiError::invalid)?;
        let template = template.for_tools().filter(|_| !tools.is_empty()).unwrap_or(template);
        let template = variables.iter().fold(template, |template, (name, value)| template.with_variable(name, value));

        // A last message from the assistant is the start of the reply, unless the request says otherwise.
        let continues = body.value("continue_final_message").map(|given| given != false);
        let is_begun = |last: &mut Message| last.role == Role::Assistant && last.tool_calls.is_empty();
        let begun = messages.pop_if(|last| continues != Some(false) && is_begun(last));
        if continues == Some(true) && begun.is_none() {
            return Err(ApiError::invalid("`continue_final_message` needs a last message of text from the assistant"));
        }
        if messages.is_empty() {
            return Err(ApiError::invalid("`messages` has nothing to reply to"));
        }
        let calls = calls(body, &tools, &template)?;
        calls.iter().filter(|_| for_reply).try_for_each(Calls::check_limits)?;
        let add_generation_prompt = begun.is_some() || body.get("add_generation_prompt")?.unwrap_or(true);
        let mut text = template.render_history(&Conversation { messages, tools }, add_generation_prompt)?;
        let mut thinking = Thinking::after(&text, &template);
        let has_builtin_tools =
            variables.get("builtin_tools").is_some_and(|tools| !tools.is_null() && *tools != json!([]));
        if for_reply && has_builtin_tools && thinking.format() == Some(ThoughtFormat::Harmony) {
            return Err(ApiError::invalid("`builtin_tools` is not supported; send them as functions in `tools`"));
        }
        if let Some(begun) = begun {
            thinking = thinking.begin(&begun, &mut text);
        }
        // Some templates have no switch, and always open a think block.
        if thinking::is_off(&variables) {
            thinking = thinking.skip(&mut text);
        }
        Ok((text, Shape { thinking, calls, schema: None }))
    }
}

fn messages(body: &Body) -> Result<Vec<Message>> {
    let given = body.require("messages")?.as_array().ok_or_else(|| ApiError::invalid("`messages` must be a list"))?;
    if given.len() > MAX_MESSAGES {
        return Err(ApiError::invalid(format!("there are {} messages, and the limit is {MAX_MESSAGES}", given.len())));
    }
    let parse = |(index, given): (usize, &Value)| {
        let parsed = GivenMessage::deserialize(given).map_err(|cause| cause.to_string());
        parsed
            .and_then(|given| message(given, body))
            .map_err(|problem| ApiError::invalid(format!("`messages[{index}]`: {problem}")))
    };
    given.iter().enumerate().map(parse).collect()
}

fn message(given: GivenMessage, body: &Body) -> Result<Message, String> {
    let role = match given.role.as_str() {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        other => return Err(format!("the role {other:?} is unknown; use system, user, assistant or tool")),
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

fn tools(body: &Body) -> Result<Vec<Value>> {
    let given = body.get::<Vec<Value>>("tools")?.unwrap_or_default().into_iter().enumerate();
    let wrap =
        |(index, tool)| wrapped_tool(tool).map_err(|problem| ApiError::invalid(format!("`tools[{index}]`: {problem}")));
    given.map(wrap).collect()
}

fn calls(body: &Body, tools: &[Value], template: &ChatTemplate) -> Result<Option<Calls>> {
    let mut tools = Vec::from_iter(tools.iter().map(Tool::of));
    let mut parallel = body.get("parallel_tool_calls")?.unwrap_or(true);
    let choice = body.get("tool_choice")?.unwrap_or(json!("auto"));
    let required = match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("none"), _) => return Ok(None),
        (Some("auto"), _) if tools.is_empty() => return Ok(None),
        (Some("auto"), _) => false,
        (Some("required"), _) => true,
        (_, Some(name)) => {
            tools.retain(|tool| tool.name == name);
            parallel = false;
            true
        }
        _ => return Err(ApiError::invalid("`tool_choice` must be none, auto, required, or name a function")),
    };
    if tools.is_empty() {
        return Err(ApiError::invalid(format!("`tool_choice` is {choice}, but `tools` has no such function")));
    }
    Ok(Some(Calls { format: CallFormat::of(template)?, tools, required, parallel }))
}
