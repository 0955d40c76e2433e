//! Builds a conversation from a protocol that sends each text, thought, call and result as a block of its own.

use lanefuse_engine::text::{Message, Role, ToolCall};
use serde_json::{Value, json};

/// The types of the blocks whose `text` a model can read.
const TEXT_TYPES: [&str; 5] = ["text", "input_text", "output_text", "reasoning_text", "summary_text"];

/// The messages so far. All of the assistant's blocks in a row make one turn.
#[derive(Default)]
pub struct History(pub Vec<Message>);

impl History {
    pub fn add_text(&mut self, role: Role, text: &str) {
        match role {
            Role::Assistant => append(&mut self.assistant().content, text),
            _ => self.0.push(Message::new(role, text)),
        }
    }

    pub fn add_thoughts(&mut self, text: &str) {
        if !text.is_empty() {
            append(self.assistant().reasoning_content.get_or_insert_default(), text);
        }
    }

    pub fn add_call(&mut self, id: &str, name: &str, arguments: Value) {
        self.assistant().tool_calls.push(ToolCall { id: Some(id.into()), name: name.into(), arguments });
    }

    pub fn add_result(&mut self, call_id: &str, text: &str) {
        let mut result = Message::new(Role::Tool, text);
        result.tool_call_id = Some(call_id.into());
        self.0.push(result);
    }

    fn assistant(&mut self) -> &mut Message {
        if self.0.last().is_none_or(|last| last.role != Role::Assistant) {
            self.0.push(Message::new(Role::Assistant, ""));
        }
        self.0.last_mut().expect("there is a turn")
    }
}

fn append(text: &mut String, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { "\n" }, more]);
}

/// The role of a message that is not a tool's result.
pub fn role_of(name: &str) -> Result<Role, String> {
    match name {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        other => Err(format!("the role {other:?} is unknown; use one such as system, user or assistant")),
    }
}

/// The text of some content, which is a text or a list of text blocks. Each block starts a new line.
pub fn text_of(content: &Value) -> Result<String, String> {
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(blocks) => Ok(blocks.iter().map(block_text).collect::<Result<Vec<_>, _>>()?.join("\n")),
        _ => Err("content must be a text or a list of blocks".into()),
    }
}

pub fn block_text(block: &Value) -> Result<&str, String> {
    match string(block, "type")? {
        "refusal" => string(block, "refusal"),
        kind if TEXT_TYPES.contains(&kind) => string(block, "text"),
        kind => Err(format!("a block has the type {kind:?}, but only text is supported here")),
    }
}

/// A member that must be there, as a text.
pub fn string<'a>(object: &'a Value, name: &str) -> Result<&'a str, String> {
    object[name].as_str().ok_or_else(|| format!("`{name}` must be a text"))
}

/// A tool as templates expect it. It has no other members, since many templates print all that they are given.
pub fn function(name: &str, description: &str, parameters: &Value) -> Value {
    let mut function = json!({"name": name});
    if !description.is_empty() {
        function["description"] = description.into();
    }
    if !parameters.is_null() {
        function["parameters"] = parameters.clone();
    }
    json!({"type": "function", "function": function})
}
