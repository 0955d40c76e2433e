//! From a conversation, in whichever protocol it came, to a prompt and the shape of its reply.

use lanefuse_engine::reply::{CallFormat, Calls, Shape, Tool};
use lanefuse_engine::text::{ChatTemplate, Conversation, MAX_MESSAGES, Message, Role, Thinking, ThoughtFormat};
use serde_json::{Value, json};

use super::Generation;
use crate::server::Server;
use crate::server::error::{ApiError, Result};
use crate::server::thinking::ThinkingSettings;

/// A conversation, and what is asked of its next turn.
pub struct Chat {
    pub conversation: Conversation,
    pub tool_choice: ToolChoice,
    pub parallel_calls: bool,
    /// The JSON schema of the reply's text.
    pub schema: Option<Value>,
    pub thinking: ThinkingSettings,
    /// Whether a last message of text from the assistant is the start of the reply.
    pub continues: bool,
    pub add_generation_prompt: bool,
}

#[derive(PartialEq, Eq)]
pub enum ToolChoice {
    None,
    Auto,
    Required,
    Named(String),
}

impl ToolChoice {
    /// From one of the words that both of OpenAI's protocols have for it.
    pub fn of_word(word: &Value) -> Result<Self> {
        match word.as_str() {
            Some("none") => Ok(Self::None),
            Some("auto") => Ok(Self::Auto),
            Some("required") => Ok(Self::Required),
            _ => Err(ApiError::invalid("`tool_choice` must be none, auto, required, or name a function")),
        }
    }
}

impl Chat {
    /// Whether the last message is the start of the reply.
    pub fn has_begun_reply(&self) -> bool {
        let is_text = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
        self.continues && self.conversation.messages.last().is_some_and(is_text)
    }

    fn calls(&self, template: &ChatTemplate) -> Result<Option<Calls>> {
        let mut tools = Vec::from_iter(self.conversation.tools.iter().map(Tool::of));
        let mut parallel = self.parallel_calls;
        match &self.tool_choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto if tools.is_empty() => return Ok(None),
            ToolChoice::Required if tools.is_empty() => {
                return Err(ApiError::invalid("`tool_choice` requires a call, but there are no `tools`"));
            }
            ToolChoice::Auto | ToolChoice::Required => {}
            ToolChoice::Named(name) => {
                tools.retain(|tool| tool.name == *name);
                parallel = false;
                if tools.is_empty() {
                    return Err(ApiError::invalid(format!(
                        "`tool_choice` names {name:?}, but `tools` has no such function"
                    )));
                }
            }
        }
        let required = self.tool_choice != ToolChoice::Auto;
        Ok(Some(Calls { format: CallFormat::of(template)?, tools, required, parallel }))
    }
}

impl Server {
    /// The request for the next turn of `chat`, with no limit on its length yet.
    pub fn next_turn(&self, chat: Chat) -> Result<Generation> {
        let thought_budget = chat.thinking.budget;
        let (text, shape) = self.render(chat, true)?;
        Ok(Generation { prompt: self.encode(&text, false, 0)?, shape, thought_budget, ..Generation::default() })
    }

    /// The prompt's text, and what the reply may hold. With `for_reply`, tools past the limits are refused first.
    pub fn render(&self, mut chat: Chat, for_reply: bool) -> Result<(String, Shape)> {
        let count = chat.conversation.messages.len();
        if count > MAX_MESSAGES {
            return Err(ApiError::invalid(format!("there are {count} messages, and the limit is {MAX_MESSAGES}")));
        }
        let has_begun = chat.has_begun_reply();
        let begun = chat.conversation.messages.pop_if(|_| has_begun);
        let Chat { conversation, thinking: settings, .. } = &chat;
        if conversation.messages.is_empty() {
            return Err(ApiError::invalid("the conversation has nothing to reply to"));
        }
        let template = self.template.clone().map_err(ApiError::invalid)?;
        let template = template.for_tools().filter(|_| !conversation.tools.is_empty()).unwrap_or(template);
        let template = settings.apply(template);
        let calls = chat.calls(&template)?;
        calls.iter().filter(|_| for_reply).try_for_each(Calls::check_limits)?;
        let mut text = template.render_history(conversation, has_begun || chat.add_generation_prompt)?;
        let mut thinking = Thinking::after(&text, &template);
        let has_builtin_tools =
            settings.variables.get("builtin_tools").is_some_and(|tools| !tools.is_null() && *tools != json!([]));
        if for_reply && has_builtin_tools && thinking.format() == Some(ThoughtFormat::Harmony) {
            return Err(ApiError::invalid("`builtin_tools` is not supported; send them as functions in `tools`"));
        }
        if let Some(begun) = begun {
            thinking = thinking.begin(&begun, &mut text);
        }
        // Some templates have no switch, and always open a think block.
        if settings.is_off() {
            thinking = thinking.skip(&mut text);
        }
        Ok((text, Shape { thinking, calls, schema: chat.schema }))
    }
}
