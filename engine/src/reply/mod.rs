//! The parts of an assistant's reply: thoughts, text and tool calls.
//!
//! A [`Shape`] says what a reply may hold. From it come both the grammar that the model is kept to and the [`Parser`]
//! that takes the reply apart, so a call always has the one spelling that the parser knows. Each way of writing a
//! call's arguments has a file with both its rules and its reader: `json`, `elements`, `gemma` and `mistral`. In `harmony`
//! they cover the whole reply.

mod complexity;
mod elements;
mod gemma;
mod grammar;
mod harmony;
mod json;
mod loosen;
mod mistral;
mod parser;
mod rules;
mod schema;
mod thought_budget;

pub use complexity::MAX_SCHEMA_DEPTH;
pub use loosen::MAX_TOOLS;
pub use parser::{Parser, Part};
use serde_json::{Value, json};
pub(crate) use thought_budget::ThoughtBudget;

use crate::text::harmony::{CHANNEL, CONSTRAIN, END, MESSAGE, START};
use crate::text::{ChatTemplate, Message, Role, Thinking, ToolCall};
use crate::{Error, Result, Setting};

/// The tokens that divide a reply. They reach its text even where a tokenizer calls them special, unless they
/// end the reply, as `<|end|>` does for Phi.
pub(crate) const MARKS: [&str; 20] = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    gemma::QUOTE,
    "[THINK]",
    "[/THINK]",
    mistral::OPENING,
    "[CALL_ID]",
    "[ARGS]",
    START,
    CHANNEL,
    CONSTRAIN,
    MESSAGE,
    END,
];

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

impl Tool {
    /// From a tool as templates expect it. One without `parameters` takes none.
    pub fn of(wrapped: &Value) -> Self {
        let function = &wrapped["function"];
        let parameters = Some(function["parameters"].clone()).filter(|given| !given.is_null());
        Self {
            name: function["name"].as_str().unwrap_or_default().into(),
            parameters: parameters.unwrap_or_else(|| json!({"additionalProperties": false})),
        }
    }
}

/// How a model writes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallFormat {
    /// Qwen up to 3, and Hermes: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, after any text.
    Tagged,
    /// Llama 3: `{"name": ..., "parameters": ...}` as the whole reply.
    Bare,
    /// Qwen3-Coder and Qwen3.5: `<tool_call><function=name><parameter=key>...</parameter></function></tool_call>`.
    Elements,
    /// Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>}<tool_call|>`.
    Gemma,
    /// Mistral Small 3.2, Ministral 3 and Devstral: `[TOOL_CALLS]name[ARGS]{...}`.
    Mistral,
    /// Earlier Mistrals: `[TOOL_CALLS][{"name": ..., "arguments": ...}, ...]`.
    MistralList,
    /// gpt-oss: `<|channel|>commentary to=functions.name <|constrain|>json<|message|>{...}`, once in a reply.
    Harmony,
}

impl CallFormat {
    /// The one in which `template` writes a call.
    pub fn of(template: &ChatTemplate) -> Result<Self> {
        let template = &template.for_tools().unwrap_or_else(|| template.clone());
        let mut reply = Message::new(Role::Assistant, "");
        reply.tool_calls.push(ToolCall { id: Some("call_0".into()), name: "probe".into(), arguments: json!({}) });
        let text = template.render(&vec![Message::new(Role::User, "?"), reply].into()).unwrap_or_default();
        let is_written = |format: &Self| {
            text.contains(format.head("probe").trim_end()) && (*format == Self::Bare || text.contains(format.opening()))
        };
        let all =
            [Self::Tagged, Self::Bare, Self::Elements, Self::Gemma, Self::Mistral, Self::MistralList, Self::Harmony];
        if let Some(format) = all.into_iter().find(is_written) {
            return Ok(format);
        }
        // A template that takes no conversation at all, perhaps because of a variable, says why itself.
        template.render_prompt(&vec![Message::new(Role::User, "?")].into())?;
        Err(Error::Template(format!(
            "the model's chat template writes tool calls in none of the supported formats, which are those of \
                 Qwen, Hermes, Llama 3, Gemma 4, Mistral and gpt-oss. Leave out the tools, or pass another template \
                 with {}",
            Setting("chat_template_file")
        )))
    }

    /// The mark before a call. A bare one may do without.
    fn opening(self) -> &'static str {
        match self {
            Self::Tagged | Self::Elements => "<tool_call>",
            Self::Bare => "<|python_tag|>",
            Self::Gemma => "<|tool_call>",
            Self::Mistral | Self::MistralList => mistral::OPENING,
            Self::Harmony => CHANNEL,
        }
    }

    /// What a call may start with if the model leaves that mark out, as Qwen3-Coder does after text.
    fn unmarked_opening(self) -> Option<&'static str> {
        (self == Self::Elements).then_some("<function=")
    }

    /// Whether the mark also ends thoughts that are still open, as Qwen3.5 and Gemma 4 use it. Qwen3 drafts calls there.
    fn ends_thoughts(self) -> bool {
        matches!(self, Self::Elements | Self::Gemma)
    }

    /// A call's text from the mark up to its arguments. No tool's is the start of another's, except in Harmony,
    /// where this is the recipient in the header.
    fn head(self, name: &str) -> String {
        match self {
            Self::Tagged | Self::MistralList => format!(r#"{{"name": {}, "arguments": "#, json!(name)),
            Self::Bare => format!(r#"{{"name": {}, "parameters": "#, json!(name)),
            Self::Elements => format!("<function={name}>\n"),
            Self::Gemma => format!("call:{name}{{"),
            Self::Mistral => format!("{name}["),
            Self::Harmony => [harmony::FUNCTION, name].concat(),
        }
    }

    /// What a call ends with.
    fn closing(self) -> &'static str {
        match self {
            Self::Tagged | Self::Elements => "</tool_call>",
            Self::Bare | Self::MistralList => "}",
            Self::Mistral | Self::Harmony => "",
            Self::Gemma => "<tool_call|>",
        }
    }
}
