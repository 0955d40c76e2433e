//! A model's chat template: the Jinja program that turns a conversation into text.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, LazyLock};

use chrono::NaiveDate;
use fancy_regex::Regex;
use minijinja::{Environment, ErrorKind, Value};

use super::call_ids::with_numbered_calls;
use super::{Conversation, ThoughtFormat, harmony, python};
use crate::{Error, Result, cancel};

/// Several times the largest conversation that a request or a row can hold.
const MAX_TEXT_BYTES: usize = 64 << 20;
/// Of the template engine's instructions in one rendering.
const MAX_STEPS: u64 = 200_000_000;

/// transformers' marks around what the assistant wrote. They print nothing, and labels do not depend on them.
static GENERATION_TAG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("the pattern is valid"));

/// The Jinja source of each of a model's templates, by name. Most models have only the default one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TemplateSources(BTreeMap<String, String>);

impl TemplateSources {
    pub(crate) const DEFAULT: &str = "default";
    /// For conversations with tools.
    pub(crate) const TOOL_USE: &str = "tool_use";

    /// A single template.
    pub fn single(source: &str) -> Self {
        Self::from_iter([(Self::DEFAULT, source)])
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.0.contains_key(Self::DEFAULT)
    }

    /// Says what is wrong with a default template that no conversation could get through: its syntax, or a name that Jinja
    /// lacks. Any other failure may be the fault of the conversation.
    pub fn check(&self) -> Result<(), String> {
        use ErrorKind::{SyntaxError, TemplateNotFound, UnknownFilter, UnknownFunction, UnknownTest};
        let messages = ["user", "assistant"].map(|role| serde_json::json!({"role": role, "content": "Hello"}));
        let mut environment = Arc::unwrap_or_clone(environment(Arc::new(self.clone())));
        environment.set_fuel(Some(step_limit(&messages, &[])));
        let context = minijinja::context! { messages };
        let rendered = python::within_limit(|| {
            environment.get_template(Self::DEFAULT)?.render_captured_to(context, LimitedText(Vec::new())).map(drop)
        });
        let is_broken = |cause: &minijinja::Error| {
            matches!(cause.kind(), SyntaxError | TemplateNotFound | UnknownFilter | UnknownFunction | UnknownTest)
        };
        let cause = rendered.and_then(Result::err).filter(is_broken);
        cause.map_or(Ok(()), |cause| Err(format!("the chat template {}", stop(&cause))))
    }

    /// All but the default one.
    pub(crate) fn others(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter(|(name, _)| *name != Self::DEFAULT).map(|(name, source)| (&**name, &**source))
    }
}

impl<'a> FromIterator<(&'a str, &'a str)> for TemplateSources {
    /// Blank ones are left out. As in llama.cpp, the one for tools stands in for a missing default.
    fn from_iter<T: IntoIterator<Item = (&'a str, &'a str)>>(named: T) -> Self {
        // Names become those of files and of GGUF keys.
        let plain = |name: &str| name.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
        let named = named.into_iter().filter(|(_, source)| !source.trim().is_empty());
        let mut sources = BTreeMap::from_iter(named.map(|(name, source)| (plain(name), source.to_string())));
        if let Some(source) = sources.get(Self::TOOL_USE).cloned() {
            sources.entry(Self::DEFAULT.into()).or_insert(source);
        }
        Self(sources)
    }
}

/// Renders conversations as transformers' `apply_chat_template` does. Cloning it is cheap.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    sources: Arc<TemplateSources>,
    /// The one of `sources` that a conversation without tools gets.
    name: &'static str,
    variables: Arc<BTreeMap<String, Value>>,
    environment: Arc<Environment<'static>>,
    /// Goes before the text unless the template has written it.
    opening: Arc<str>,
    /// What it takes for today, if not the clock's date.
    date: Option<NaiveDate>,
    /// For the default template and the one for tools.
    traits: Arc<BTreeMap<&'static str, Traits>>,
}

/// What every rendering needs to know about a source.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Traits {
    pub thought_format: Option<ThoughtFormat>,
    pub harmony_fault: Option<harmony::Fault>,
}

impl ChatTemplate {
    /// A broken source fails only when it is used, so that it does not stop work on plain text.
    pub(super) fn new(sources: TemplateSources, special_tokens: &BTreeMap<String, String>, opening: &str) -> Self {
        let variables = special_tokens.iter().map(|(name, text)| (name.clone(), Value::from(text))).collect();
        let sources = Arc::new(sources);
        Self {
            environment: environment(sources.clone()),
            sources,
            name: TemplateSources::DEFAULT,
            variables: Arc::new(variables),
            opening: opening.into(),
            date: None,
            traits: Arc::default(),
        }
        .examined()
    }

    /// This template with its traits. The format is stored first, since the renderings that look for a fault need it.
    fn examined(mut self) -> Self {
        for name in [TemplateSources::DEFAULT, TemplateSources::TOOL_USE] {
            let thought_format = self.sources.0.get(name).and_then(|source| ThoughtFormat::in_source(source));
            let mut traits = Traits { thought_format, harmony_fault: None };
            Arc::make_mut(&mut self.traits).insert(name, traits);
            traits.harmony_fault = harmony::Fault::of(&Self { name, ..self.clone() });
            Arc::make_mut(&mut self.traits).insert(name, traits);
        }
        self
    }

    pub(super) fn traits(&self) -> Traits {
        self.traits[self.name]
    }

    /// This template with another [`source`](Self::source).
    pub fn with_source(&self, source: &str) -> Self {
        let mut sources = self.sources.clone();
        Arc::make_mut(&mut sources).0.insert(self.name.into(), source.into());
        Self { environment: environment(sources.clone()), sources, ..self.clone() }.examined()
    }

    /// This template with a variable set, such as `enable_thinking`.
    pub fn with_variable(mut self, name: &str, value: &serde_json::Value) -> Self {
        Arc::make_mut(&mut self.variables).insert(name.into(), Value::from_serialize(value));
        self
    }

    /// This template, for which it is always the start of `date`.
    pub(super) fn on_date(mut self, date: NaiveDate) -> Self {
        Arc::make_mut(&mut self.variables).insert("strftime_now".into(), python::strftime_on(date));
        Self { date: Some(date), ..self }
    }

    /// That date, if the template can print it.
    pub(crate) fn printed_date(&self) -> Option<NaiveDate> {
        self.date.filter(|_| self.sources.0.values().any(|source| source.contains("strftime_now")))
    }

    /// The template that conversations with tools get, if the model has one of its own for them.
    pub fn for_tools(&self) -> Option<Self> {
        let name = TemplateSources::TOOL_USE;
        self.sources.0.contains_key(name).then(|| Self { name, ..self.clone() })
    }

    /// Undoes [`for_tools`](Self::for_tools).
    pub(crate) fn for_any(self) -> Self {
        Self { name: TemplateSources::DEFAULT, ..self }
    }

    /// The Jinja source.
    pub fn source(&self) -> &str {
        self.sources.0.get(self.name).map_or("", String::as_str)
    }

    /// That, and the model's other templates.
    pub fn sources(&self) -> &TemplateSources {
        &self.sources
    }

    pub(crate) fn is_harmony(&self) -> bool {
        ThoughtFormat::of(self) == Some(ThoughtFormat::Harmony)
    }

    /// The text of a finished conversation.
    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        self.run(conversation, false)
    }

    /// The text of a conversation, followed by the opening of the assistant's next turn.
    pub fn render_prompt(&self, conversation: &Conversation) -> Result<String> {
        let mut text = self.run(conversation, true)?;
        open_model_turn(&mut text);
        Ok(text)
    }

    /// A conversation that is rejected is tried again with the ids that Mistral's templates want for its calls.
    fn run(&self, conversation: &Conversation, add_generation_prompt: bool) -> Result<String> {
        let rendered = self.run_as_given(conversation, add_generation_prompt);
        match matches!(rendered, Err(Error::Template(_))).then(|| with_numbered_calls(conversation)).flatten() {
            Some(numbered) => self.run_as_given(&numbered, add_generation_prompt),
            None => rendered,
        }
    }

    fn run_as_given(&self, conversation: &Conversation, add_generation_prompt: bool) -> Result<String> {
        let fitted = self.is_harmony().then(|| harmony::fitted(conversation));
        let conversation = fitted.as_ref().unwrap_or(conversation);
        let messages = Vec::from_iter(conversation.messages.iter().map(|message| message.to_json(fitted.is_some())));
        let tools = Some(&conversation.tools).filter(|tools| !tools.is_empty());
        let steps = step_limit(&messages, &conversation.tools);
        let given = [
            ("messages", Value::from_serialize(messages)),
            ("tools", Value::from_serialize(tools)),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(add_generation_prompt)),
        ];
        let variables = self.variables.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let context = Value::from_iter(variables.chain(given));
        let name = tools.and_then(|_| self.for_tools()).map_or(self.name, |template| template.name);
        let mut output = LimitedText(Vec::new());
        // The shared environment compiles the template, once. Its copy gets this rendering's limit.
        let rendered = python::within_limit(|| {
            self.environment.get_template(name)?;
            let mut environment = Environment::clone(&self.environment);
            environment.set_fuel(Some(steps));
            environment.get_template(name)?.render_captured_to(context, &mut output).map(drop)
        });
        cancel::check()?;
        let too_much = || past_limit(&format!("prints more than {} MiB on the way", python::MAX_PRINTED_BYTES >> 20));
        rendered.ok_or_else(too_much)?.map_err(|cause| failure(&cause, steps))?;
        let mut text = String::from_utf8(output.0).expect("a template writes text");
        if !text.starts_with(&*self.opening) {
            text.insert_str(0, &self.opening);
        }
        Ok(text)
    }
}

/// After text beside a call, Gemma 4's templates end the model's turn, and open none for the reply to the call's result.
fn open_model_turn(prompt: &mut String) {
    let before_thoughts = prompt.strip_suffix("<|channel>thought\n").unwrap_or(prompt);
    if before_thoughts.ends_with("<turn|>\n") {
        prompt.insert_str(before_thoughts.len(), "<|turn>model\n");
    }
}

/// The limit grows with the conversation, so that a loop without end is stopped early, before it has filled the memory.
fn step_limit(messages: &[serde_json::Value], tools: &[serde_json::Value]) -> u64 {
    fn count(value: &serde_json::Value) -> u64 {
        1 + match value {
            serde_json::Value::Array(items) => items.iter().map(count).sum(),
            serde_json::Value::Object(members) => members.values().map(count).sum(),
            // Some templates go through a text character by character.
            serde_json::Value::String(text) => text.len() as u64 / 16,
            _ => 0,
        }
    }
    let values: u64 = messages.iter().chain(tools).map(count).sum();
    MAX_STEPS.min(1_000_000 + 1_000 * values + 100 * (messages.len() as u64).pow(2))
}

fn failure(cause: &minijinja::Error, steps: u64) -> Error {
    match cause.kind() {
        ErrorKind::OutOfFuel => past_limit(&format!("takes more than {steps} steps")),
        ErrorKind::WriteFailure => past_limit(&format!("writes more than {} MiB", MAX_TEXT_BYTES >> 20)),
        _ => Error::Template(format!("the model's chat template {}", stop(cause))),
    }
}

/// Where a template has stopped, and why.
fn stop(cause: &minijinja::Error) -> String {
    let what = cause.detail().map_or_else(|| cause.kind().to_string(), String::from);
    format!("stops at its line {}: {what}", cause.line().unwrap_or(1))
}

fn past_limit(what: &str) -> Error {
    Error::Setting(format!(
        "the model's chat template {what}, which is the limit. It has a loop without end, or the conversation is too \
         large for it"
    ))
}

struct LimitedText(Vec<u8>);

impl io::Write for LimitedText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_TEXT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn environment(sources: Arc<TemplateSources>) -> Arc<Environment<'static>> {
    // Jinja reads every line ending as a line feed.
    let prepare = |source: &String| GENERATION_TAG.replace_all(source, "${1}with${2}").replace("\r\n", "\n");
    let mut environment = python::environment();
    environment.set_loader(move |name| Ok(sources.0.get(name).map(prepare)));
    Arc::new(environment)
}
