//! The parts of an assistant's reply: thoughts, text and tool calls.
//!
//! A [`Shape`] says what a reply may hold. From it come both the grammar that the model is kept to and the [`Parser`]
//! that takes the reply apart, so a call always has the one spelling that the parser knows.

mod grammar;
mod parser;

pub use grammar::MAX_SCHEMA_DEPTH;
pub use parser::{Parser, Part};
use serde_json::{Value, json};

use crate::text::{ChatTemplate, Message, Role, ToolCall};
use crate::{Error, Result};

const THINK: &str = "<think>";
const THINK_END: &str = "</think>";
const CALL: &str = "<tool_call>";
const CALL_END: &str = "</tool_call>";
const PYTHON_TAG: &str = "<|python_tag|>";

/// The tokens that divide a reply. They reach its text even where a tokenizer calls them special.
pub(crate) const MARKS: [&str; 5] = [THINK, THINK_END, CALL, CALL_END, PYTHON_TAG];

/// What a reply may hold.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    /// Whether it starts with thoughts.
    pub thinking: Thinking,
    /// The calls that it may make.
    pub calls: Option<Calls>,
    /// The JSON schema of its text.
    pub schema: Option<Value>,
}

/// Whether a reply starts with thoughts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Thinking {
    /// It does not.
    #[default]
    No,
    /// It may open a think block.
    Maybe,
    /// The prompt has opened one.
    Open,
}

impl Thinking {
    /// For the reply to `prompt`, which `template` wrote.
    pub fn after(prompt: &str, template: &ChatTemplate) -> Self {
        match prompt.trim_end() {
            prompt if prompt.ends_with(THINK) => Self::Open,
            prompt if prompt.ends_with(THINK_END) || !template.source().contains(THINK_END) => Self::No,
            _ => Self::Maybe,
        }
    }
}

/// The calls that a reply may make.
#[derive(Clone, Debug)]
pub struct Calls {
    /// How the model writes them.
    pub format: CallFormat,
    /// At least one.
    pub tools: Vec<Tool>,
    /// Whether it must make one.
    pub required: bool,
    /// Whether it may make several.
    pub parallel: bool,
}

/// A function that a model may call.
#[derive(Clone, Debug)]
pub struct Tool {
    /// Its name.
    pub name: String,
    /// The JSON schema of the object that holds its arguments.
    pub parameters: Value,
}

/// How a model writes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFormat {
    /// Qwen and Hermes: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, after any text.
    Tagged,
    /// Llama 3: `{"name": ..., "parameters": ...}` as the whole reply.
    Bare,
}

impl CallFormat {
    /// The one in which `template` writes a call.
    pub fn of(template: &ChatTemplate) -> Result<Self> {
        let mut reply = Message::new(Role::Assistant, "");
        reply.tool_calls.push(ToolCall { id: Some("call_0".into()), name: "probe".into(), arguments: json!({}) });
        let text = template.render(&vec![Message::new(Role::User, "?"), reply].into()).unwrap_or_default();
        let writes = |format: Self| text.contains(format.head("probe").trim_end());
        match [Self::Tagged, Self::Bare].map(writes) {
            [true, _] if text.contains(CALL) => Ok(Self::Tagged),
            [_, true] => Ok(Self::Bare),
            _ => Err(Error::Template(
                "the model's chat template writes tool calls in none of the supported formats, which are the JSON of \
                 Qwen, Hermes and Llama 3. Leave out the tools, or pass another template with --chat-template-file"
                    .into(),
            )),
        }
    }

    /// A call's text up to its arguments.
    fn head(self, name: &str) -> String {
        let key = match self {
            Self::Tagged => "arguments",
            Self::Bare => "parameters",
        };
        format!(r#"{{"name": {}, "{key}": "#, json!(name))
    }
}
