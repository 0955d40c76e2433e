//! Whether and how hard a model thinks: the flags and a request's members, as variables for the chat template.

use anyhow::Context;
use clap::{Args, ValueEnum};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::body::Body;
use super::error::{ApiError, Result};

const ENABLE: &str = "enable_thinking";
const EFFORT: &str = "reasoning_effort";
const PRESERVE: &str = "preserve_thinking";

pub type Variables = Map<String, Value>;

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
    /// 0 for no thoughts, or -1 for no limit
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
    pub fn variables(&self) -> anyhow::Result<Variables> {
        let mut variables: Variables = serde_json::from_str(self.chat_template_kwargs.as_deref().unwrap_or("{}"))
            .context("--chat-template-kwargs must be a JSON object")?;
        if let Some(is_on) = self.reasoning.is_on() {
            variables.insert(ENABLE.into(), json!(is_on));
        }
        if let Some(effort) = &self.reasoning_effort {
            set_effort(&mut variables, effort);
        }
        let budget = self.reasoning_budget;
        set_budget(&mut variables, budget).map_err(|why| anyhow::anyhow!("--reasoning-budget {budget} {why}"))?;
        if self.reasoning_preserve || self.no_reasoning_preserve {
            variables.insert(PRESERVE.into(), json!(self.reasoning_preserve));
        }
        Ok(variables)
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
pub struct Wish {
    enabled: Option<bool>,
    #[serde(rename = "type")]
    kind: Option<String>,
    effort: Option<String>,
    #[serde(alias = "max_tokens")]
    budget_tokens: Option<i64>,
    exclude: Option<bool>,
}

impl Wish {
    pub fn new(enabled: Option<bool>, effort: Option<String>) -> Self {
        Self { enabled, effort, ..Self::default() }
    }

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

/// The server's `variables`, with what the request says on top.
pub fn for_request(variables: Variables, body: &Body) -> Result<Variables> {
    with_wish(variables, body, Wish::of(body, "thinking")?)
}

/// The same for a protocol that has read the member `thinking` itself.
pub fn with_wish(mut variables: Variables, body: &Body, thinking: Wish) -> Result<Variables> {
    let (mut is_on, mut effort) = (body.get::<bool>(ENABLE)?, body.get::<String>(EFFORT)?);
    let mut budgets = Vec::new();
    for (name, wish) in
        [("thinking", thinking), ("reasoning", Wish::of(body, "reasoning")?), ("think", Wish::of(body, "think")?)]
    {
        (is_on, effort) = (is_on.or(wish.enabled), effort.or(wish.effort));
        budgets.push((format!("the budget of `{name}`"), wish.budget_tokens));
    }
    // llama-server's two, vLLM's and Qwen's.
    for name in ["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget", "thinking_budget"] {
        budgets.push((format!("`{name}`"), body.get(name)?));
    }
    // To ask for an effort is to ask for thoughts, unless the request itself turns them off.
    if effort.as_deref().is_some_and(is_level) {
        variables.insert(ENABLE.into(), json!(true));
    }
    variables.extend(body.get::<Variables>("chat_template_kwargs")?.unwrap_or_default());
    variables.extend(is_on.map(|is_on| (ENABLE.into(), json!(is_on))));
    if let Some(effort) = effort {
        set_effort(&mut variables, &effort);
    }
    for (name, budget) in budgets {
        set_budget(&mut variables, budget.unwrap_or(-1)).map_err(|why| ApiError::invalid(format!("{name} {why}")))?;
    }
    if variables.get(ENABLE).is_some_and(Value::is_string) {
        return Err(ApiError::invalid(format!("`{ENABLE}` must be true or false, without quotes")));
    }
    Ok(variables)
}

pub fn is_off(variables: &Variables) -> bool {
    variables.get(ENABLE) == Some(&Value::Bool(false))
}

fn is_level(effort: &str) -> bool {
    !["", "default", "none"].contains(&effort)
}

fn set_effort(variables: &mut Variables, effort: &str) {
    variables.shift_remove(EFFORT);
    match effort {
        "" | "default" => None,
        "none" => variables.insert(ENABLE.into(), json!(false)),
        level => variables.insert(EFFORT.into(), json!(level)),
    };
}

fn set_budget(variables: &mut Variables, budget: i64) -> Result<(), &'static str> {
    if budget == 0 {
        variables.insert(ENABLE.into(), json!(false));
    }
    if budget > 0 { Err("is not supported: thoughts are off with 0, and have no limit with -1") } else { Ok(()) }
}
