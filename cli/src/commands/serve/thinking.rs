//! Whether and how hard a model thinks: the flags and a request's members, as variables for the chat template.

use anyhow::Context;
use clap::Args;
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
    #[arg(long, value_parser = ["on", "off", "auto"], default_value = "auto")]
    reasoning: String,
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

impl ThinkingFlags {
    pub fn variables(&self) -> anyhow::Result<Variables> {
        let mut variables: Variables = serde_json::from_str(self.chat_template_kwargs.as_deref().unwrap_or("{}"))
            .context("--chat-template-kwargs must be a JSON object")?;
        if self.reasoning != "auto" {
            variables.insert(ENABLE.into(), json!(self.reasoning == "on"));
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
        let has_effort = self.reasoning_effort.as_deref().is_some_and(|effort| !["none", "default"].contains(&effort));
        for (is_given, flag, variable) in
            [(self.reasoning_preserve, "preserve", PRESERVE), (has_effort, "effort", EFFORT)]
        {
            if is_given && !source.contains(variable) {
                tracing::info!("--reasoning-{flag} has no effect: the chat template has no such switch");
            }
        }
    }
}

/// The server's `variables`, with what the request says on top.
pub fn for_request(mut variables: Variables, body: &Body) -> Result<Variables> {
    variables.extend(body.get::<Variables>("chat_template_kwargs")?.unwrap_or_default());
    // Besides OpenAI's and llama-server's members, clients use OpenRouter's, Anthropic's, Qwen's and Ollama's.
    let [reasoning, thinking] = ["reasoning", "thinking"].map(|name| body.value(name).unwrap_or(&Value::Null));
    let switch = thinking["type"].as_str().map(|kind| kind != "disabled").or(reasoning["enabled"].as_bool());
    let think = body.value("think").map(|think| think != false);
    if let Some(is_on) = body.get(ENABLE)?.or(switch).or(think) {
        variables.insert(ENABLE.into(), json!(is_on));
    }
    if let Some(effort) = body.get(EFFORT)?.or(reasoning["effort"].as_str()) {
        set_effort(&mut variables, effort);
    }
    for (name, budget) in [
        ("reasoning_budget_tokens", body.get("reasoning_budget_tokens")?),
        ("thinking_budget_tokens", body.get("thinking_budget_tokens")?),
        ("thinking.budget_tokens", thinking["budget_tokens"].as_i64()),
        ("reasoning.max_tokens", reasoning["max_tokens"].as_i64()),
    ] {
        set_budget(&mut variables, budget.unwrap_or(-1)).map_err(|why| ApiError::invalid(format!("`{name}` {why}")))?;
    }
    if variables.get(ENABLE).is_some_and(Value::is_string) {
        return Err(ApiError::invalid(format!("`{ENABLE}` must be true or false, without quotes")));
    }
    Ok(variables)
}

pub fn is_off(variables: &Variables) -> bool {
    variables.get(ENABLE) == Some(&Value::Bool(false))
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
