//! Conversations, in the form that chat templates take.

use serde_json::{Value, json};

use super::ThoughtFormat;

/// The most messages in a conversation. The time that some templates take grows with the square of their number.
pub const MAX_MESSAGES: usize = 10_000;

/// Who a message is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Standing instructions.
    System,
    /// The person.
    User,
    /// The model.
    Assistant,
    /// The result of a tool call.
    Tool,
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Who it is from.
    pub role: Role,
    /// Its text, which may be empty beside tool calls.
    pub content: String,
    /// What the assistant thought before it replied.
    pub reasoning_content: Option<String>,
    /// The tools that the assistant calls.
    pub tool_calls: Vec<ToolCall>,
    /// In a tool's result, the [`ToolCall::id`] that it answers.
    pub tool_call_id: Option<String>,
    /// The name of the tool or the speaker.
    pub name: Option<String>,
}

/// The assistant's call of a function.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    /// What the result refers to it by.
    pub id: Option<String>,
    /// The function's name.
    pub name: String,
    /// An object with a member for each argument.
    pub arguments: Value,
}

/// Messages, and the tools that the assistant may call in them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// The turns, in order.
    pub messages: Vec<Message>,
    /// The JSON schema of each tool.
    pub tools: Vec<Value>,
}

/// A tool as templates expect it, `{"type": "function", "function": {...}}`, from that or from the function alone.
pub fn wrapped_tool(tool: Value) -> Result<Value, String> {
    let Value::Object(mut members) = tool else { return Err("a tool must be an object".into()) };
    if let Some(kind) = members.get("type").filter(|kind| !kind.is_null() && *kind != "function")
        && !members.contains_key("function")
    {
        return Err(format!("a tool has the type {kind}, but only functions are supported"));
    }
    let mut tool = if members.get("function").is_some_and(Value::is_object) {
        Value::Object(members)
    } else {
        members.shift_remove("type");
        // Anthropic's name for the same.
        if let Some(schema) = members.shift_remove("input_schema") {
            members.entry("parameters").or_insert(schema);
        }
        json!({"type": "function", "function": members})
    };
    if tool["type"].is_null() {
        tool = json!({"type": "function", "function": tool["function"].take()});
    }
    if tool["function"]["name"].is_string() { Ok(tool) } else { Err("a tool has no `name`".into()) }
}

impl Message {
    /// A message with nothing but text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        let content = content.into();
        Self { role, content, reasoning_content: None, tool_calls: Vec::new(), tool_call_id: None, name: None }
    }

    /// What it thought, from `reasoning_content` or from a think block in its text, unless that is blank.
    pub(crate) fn reasoning(&self) -> Option<&str> {
        let thoughts = ThoughtFormat::ALL.into_iter().filter_map(|format| self.thought_and_answer(format).0);
        thoughts.map(str::trim_end).find(|thought| !thought.is_empty())
    }

    /// Its text, less any think block.
    pub(crate) fn answer(&self) -> &str {
        let answers = ThoughtFormat::ALL.map(|format| self.thought_and_answer(format).1);
        answers.into_iter().min_by_key(|answer| answer.len()).unwrap_or_default()
    }

    /// What it thought, if it says, and the rest of its text. A think block in the text need not be closed.
    pub(crate) fn thought_and_answer(&self, format: ThoughtFormat) -> (Option<&str>, &str) {
        let opened = self.content.trim_start().strip_prefix(format.opening());
        let (inline, answer) = match self.closed_block(format) {
            Some((thought, answer)) => {
                (Some(thought.trim_end()), answer.strip_prefix(format.gap()).unwrap_or(answer).trim_start())
            }
            None => (opened, if opened.is_some() { "" } else { self.content.as_str() }),
        };
        let given = self.reasoning_content.as_deref().filter(|thought| !thought.trim().is_empty());
        (given.or(inline).map(|thought| thought.trim_start_matches(format.opening()).trim_start()), answer)
    }

    /// The format of the think block in its text, if there is one.
    pub(crate) fn inline_thought_format(&self) -> Option<ThoughtFormat> {
        ThoughtFormat::ALL.into_iter().find(|&format| self.closed_block(format).is_some())
    }

    /// The inside of the think block that its text starts with, and what follows the block.
    fn closed_block(&self, format: ThoughtFormat) -> Option<(&str, &str)> {
        if let Some(opened) = self.content.trim_start().strip_prefix(format.opening()) {
            return opened.split_once(format.closing());
        }
        // A reply to a prompt that opened the block has only the closing mark. Within a line, that is a mere mention.
        let (thought, answer) = self.content.split_once(format.closing()).filter(|_| format.has_own_closing())?;
        let ends_line = answer.is_empty() || answer.starts_with(['\r', '\n']);
        (!thought.contains(format.opening()) && (thought.ends_with('\n') || ends_line)).then_some((thought, answer))
    }

    /// Templates test whether a member exists, so what is unused is left out. Harmony's call the thoughts
    /// `thinking`.
    pub(super) fn to_json(&self, is_harmony: bool) -> Value {
        let role = match self.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let mut message = json!({"role": role, "content": self.content});
        let texts = [
            (if is_harmony { "thinking" } else { "reasoning_content" }, &self.reasoning_content),
            ("tool_call_id", &self.tool_call_id),
            ("name", &self.name),
        ];
        for (key, text) in texts {
            if let Some(text) = text {
                message[key] = json!(text);
            }
        }
        if !self.tool_calls.is_empty() {
            message["tool_calls"] = self.tool_calls.iter().map(ToolCall::to_json).collect();
        }
        message
    }
}

impl ToolCall {
    fn to_json(&self) -> Value {
        let mut call = json!({"type": "function", "function": {"name": self.name, "arguments": self.arguments}});
        if let Some(id) = &self.id {
            call["id"] = json!(id);
        }
        call
    }
}

impl From<Vec<Message>> for Conversation {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, tools: Vec::new() }
    }
}
