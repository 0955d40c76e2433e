//! A model's chat template: the Jinja program that turns a conversation into text.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use fancy_regex::Regex;
use minijinja::{Environment, Value};

use super::{Conversation, Message, python};
use crate::{Error, Result};

const NAME: &str = "chat template";

/// transformers' marks around what the assistant wrote. They print nothing, and labels do not depend on them.
static GENERATION_TAG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid"));

/// Renders conversations as transformers' `apply_chat_template` does. Cloning it is cheap.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    source: Arc<str>,
    variables: Arc<BTreeMap<String, Value>>,
    environment: Arc<Environment<'static>>,
    /// Goes before the text unless the template has written it.
    opening: Arc<str>,
}

impl ChatTemplate {
    /// The source is compiled at its first use, so that a broken template does not stop work on plain text.
    pub(super) fn new(source: &str, special_tokens: &BTreeMap<String, String>, opening: &str) -> Self {
        let variables = special_tokens.iter().map(|(name, text)| (name.clone(), Value::from(text))).collect();
        Self {
            source: source.into(),
            variables: Arc::new(variables),
            environment: environment(source),
            opening: opening.into(),
        }
    }

    /// Another template for the same tokenizer.
    pub fn with_source(&self, source: &str) -> Self {
        Self { source: source.into(), environment: environment(source), ..self.clone() }
    }

    /// This template with a variable set, such as `enable_thinking`.
    pub fn with_variable(mut self, name: &str, value: &serde_json::Value) -> Self {
        Arc::make_mut(&mut self.variables).insert(name.into(), Value::from_serialize(value));
        self
    }

    /// The Jinja source.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The text of a finished conversation.
    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        self.run(conversation, false)
    }

    /// The text of a conversation, followed by the opening of the assistant's next turn.
    pub fn render_prompt(&self, conversation: &Conversation) -> Result<String> {
        self.run(conversation, true)
    }

    fn run(&self, conversation: &Conversation, add_generation_prompt: bool) -> Result<String> {
        let messages = Vec::from_iter(conversation.messages.iter().map(Message::to_json));
        let tools = Some(&conversation.tools).filter(|tools| !tools.is_empty());
        let given = [
            ("messages", Value::from_serialize(messages)),
            ("tools", Value::from_serialize(tools)),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(add_generation_prompt)),
        ];
        let variables = self.variables.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let context = Value::from_iter(variables.chain(given));
        let text =
            self.environment.get_template(NAME).and_then(|template| template.render(context)).map_err(|cause| {
                let what = cause.detail().map_or_else(|| cause.kind().to_string(), String::from);
                Error::Template(format!(
                    "the model's chat template stops at its line {}: {what}",
                    cause.line().unwrap_or(1)
                ))
            })?;
        Ok(if text.starts_with(&*self.opening) { text } else { format!("{}{text}", self.opening) })
    }
}

fn environment(source: &str) -> Arc<Environment<'static>> {
    // Jinja reads every line ending as a line feed.
    let source = GENERATION_TAG.replace_all(source, "${1}with${2}").replace("\r\n", "\n");
    let mut environment = python::environment();
    environment.set_loader(move |name| Ok((name == NAME).then(|| source.clone())));
    Arc::new(environment)
}
