//! Whether and how hard a model thinks: the flags and a request's members, as a budget and variables for the chat template.

use std::sync::Once;

use anyhow::Context;
use clap::{Args, ValueEnum};
use lanefuse_engine::Error;
use lanefuse_engine::text::{ChatTemplate, Message, Role};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::body::Body;
use super::error::{ApiError, Result};

const ENABLE: &str = "enable_thinking";
const EFFORT: &str = "reasoning_effort";
const PRESERVE: &str = "preserve_thinking";

/// The efforts that clients and templates know, from the least to the most.
const LEVELS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

type Variables = Map<String, Value>;

#[derive(Clone)]
pub struct ThinkingSettings {
    /// For the chat template.
    pub variables: Variables,
    /// The tokens after which thoughts are ended.
    pub budget: Option<usize>,
}

#[derive(Args)]
pub struct ThinkingFlags {
    /// A JSON object of variables for the template
    #[arg(long, value_name = "JSON")]
    chat_template_kwargs: Option<String>,
    /// Whether to ask the template for thoughts
    #[arg(long, value_enum, default_value_t = Switch::Auto, allow_negative_numbers = true)]
    reasoning: Switch,
    /// How hard to think, such as low or high, for a template that takes this; none for not at all
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
    /// The tokens after which thoughts are ended; 0 for no thoughts, or -1 for no limit
    #[arg(long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    reasoning_budget: i64,
    /// Ask the template to keep earlier turns' thoughts in the prompt
    #[arg(long, overrides_with = "no_reasoning_preserve")]
    reasoning_preserve: bool,
    /// Ask it not to
    #[arg(long)]
    no_reasoning_preserve: bool,
}

/// With llama-server's other words for each.
#[derive(Clone, Copy, ValueEnum)]
enum Switch {
    #[value(aliases = ["true", "1", "enabled"])]
    On,
    #[value(aliases = ["false", "0", "disabled"])]
    Off,
    #[value(alias = "-1")]
    Auto,
}

impl Switch {
    fn is_on(self) -> Option<bool> {
        match self {
            Self::On => Some(true),
            Self::Off => Some(false),
            Self::Auto => None,
        }
    }
}

impl ThinkingFlags {
    pub fn settings(&self) -> anyhow::Result<ThinkingSettings> {
        let variables = serde_json::from_str(self.chat_template_kwargs.as_deref().unwrap_or("{}"))
            .context("--chat-template-kwargs must be a JSON object")?;
        let mut settings = ThinkingSettings { variables, budget: None };
        settings.variables.extend(self.reasoning.is_on().map(|is_on| (ENABLE.into(), json!(is_on))));
        if let Some(effort) = &self.reasoning_effort {
            settings.set_effort(effort);
        }
        settings.set_budget(self.reasoning_budget);
        if self.reasoning_preserve || self.no_reasoning_preserve {
            settings.variables.insert(PRESERVE.into(), json!(self.reasoning_preserve));
        }
        Ok(settings)
    }

    /// Says which of the flags the template of this `source` does not read.
    pub fn explain(&self, source: &str) {
        let has_effort = self.reasoning_effort.as_deref().is_some_and(is_level);
        for (is_given, flag, variable) in
            [(self.reasoning_preserve, "preserve", PRESERVE), (has_effort, "effort", EFFORT)]
        {
            if is_given && !source.contains(variable) {
                tracing::info!("--reasoning-{flag} has no effect: the chat template has no such switch");
            }
        }
    }
}

/// What OpenRouter's `reasoning`, Anthropic's `thinking` or Ollama's `think` asks for.
#[derive(Default, Deserialize)]
struct Wish {
    enabled: Option<bool>,
    #[serde(rename = "type")]
    kind: Option<String>,
    effort: Option<String>,
    #[serde(alias = "max_tokens")]
    budget_tokens: Option<i64>,
    exclude: Option<bool>,
}

impl Wish {
    /// From an object, or from a switch or an effort alone.
    fn of(body: &Body, name: &str) -> Result<Self> {
        let mut wish = Self::default();
        match body.value(name) {
            Some(&Value::Bool(is_on)) => wish.enabled = Some(is_on),
            Some(Value::String(word)) => match Switch::from_str(word, true) {
                Ok(switch) => wish.enabled = switch.is_on(),
                Err(_) => wish.effort = Some(word.clone()),
            },
            _ => wish = body.get(name)?.unwrap_or_default(),
        }
        if wish.exclude == Some(true) {
            return Err(ApiError::invalid(format!("`{name}.exclude` is not supported; leave it out")));
        }
        Ok(Self { enabled: wish.kind.as_ref().map(|kind| kind != "disabled").or(wish.enabled), ..wish })
    }
}

impl ThinkingSettings {
    /// The server's settings, with what a request says on top.
    pub fn for_request(&self, body: &Body) -> Result<Self> {
        let (mut is_on, mut effort) = (body.get::<bool>(ENABLE)?, body.get::<String>(EFFORT)?);
        let mut budgets = Vec::new();
        for name in ["thinking", "reasoning", "think"] {
            let wish = Wish::of(body, name)?;
            (is_on, effort) = (is_on.or(wish.enabled), effort.or(wish.effort));
            budgets.extend(wish.budget_tokens);
        }
        // llama-server's two, vLLM's and Qwen's.
        for name in ["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget", "thinking_budget"] {
            budgets.extend(body.get::<i64>(name)?);
        }
        let mut settings = self.clone();
        // To ask for an effort or a budget is to ask for thoughts, unless the request itself turns them off.
        if effort.as_deref().is_some_and(is_level) || budgets.iter().any(|&budget| budget > 0) {
            settings.variables.insert(ENABLE.into(), json!(true));
        }
        settings.variables.extend(body.get::<Variables>("chat_template_kwargs")?.unwrap_or_default());
        settings.variables.extend(is_on.map(|is_on| (ENABLE.into(), json!(is_on))));
        if let Some(effort) = effort {
            settings.set_effort(&effort);
        }
        if let Some(budget) = budgets.into_iter().filter(|&budget| budget >= 0).min() {
            settings.set_budget(budget);
        }
        if settings.variables.get(ENABLE).is_some_and(Value::is_string) {
            return Err(ApiError::invalid(format!("`{ENABLE}` must be true or false, without quotes")));
        }
        // A request that turns thinking on also lifts the server's budget of 0.
        settings.budget = settings.budget.filter(|&tokens| tokens > 0 || settings.is_off());
        Ok(settings)
    }

    pub fn is_off(&self) -> bool {
        self.variables.get(ENABLE) == Some(&Value::Bool(false))
    }

    pub fn set_effort(&mut self, effort: &str) {
        self.variables.shift_remove(EFFORT);
        match effort {
            "" | "default" => None,
            "none" => self.variables.insert(ENABLE.into(), json!(false)),
            level => self.variables.insert(EFFORT.into(), json!(level)),
        };
    }

    fn set_budget(&mut self, budget: i64) {
        if budget == 0 {
            self.variables.insert(ENABLE.into(), json!(false));
        }
        self.budget = usize::try_from(budget).ok();
    }

    /// `template` with these variables. Agents send an effort unasked, so one that the template rejects gives way to the
    /// nearest that it takes, or to the higher of two.
    pub fn apply(&self, template: ChatTemplate) -> ChatTemplate {
        let template =
            self.variables.iter().fold(template, |template, (name, value)| template.with_variable(name, value));
        let Some(asked) =
            LEVELS.iter().position(|&level| self.variables.get(EFFORT).is_some_and(|given| given == level))
        else {
            return template;
        };
        let with_level = |level: usize| template.clone().with_variable(EFFORT, &json!(LEVELS[level]));
        let question = vec![Message::new(Role::User, "?")].into();
        let is_taken = |&level: &usize| !matches!(with_level(level).render_prompt(&question), Err(Error::Template(_)));
        let mut levels = Vec::from_iter((0..LEVELS.len()).rev());
        levels.sort_by_key(|level| level.abs_diff(asked));
        let level = levels.into_iter().find(is_taken).unwrap_or(asked);
        if level != asked {
            static WARNING: Once = Once::new();
            let (asked, taken) = (LEVELS[asked], LEVELS[level]);
            WARNING.call_once(|| {
                tracing::warn!("the chat template rejects the effort {asked}, so it gets the nearest, {taken}")
            });
        }
        with_level(level)
    }
}

fn is_level(effort: &str) -> bool {
    !["", "default", "none"].contains(&effort)
}
