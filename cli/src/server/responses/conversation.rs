//! The instructions and the input items of a request.

use lanefuse_engine::text::{Message, Role};
use serde_json::{Value, json};

use super::tools::{INPUT, flat_name};
use crate::server::body::Body;
use crate::server::error::{ApiError, Result};
use crate::server::generation::call_arguments;
use crate::server::generation::history::{History, role_of, string, text_of};

pub fn messages(body: &Body) -> Result<Vec<Message>> {
    let mut history = History::default();
    if let Some(instructions) = body.get::<&str>("instructions")?.filter(|text| !text.is_empty()) {
        history.add_text(Role::System, instructions);
    }
    match body.require("input")? {
        Value::String(text) => history.add_text(Role::User, text),
        Value::Array(_) => drop(body.each("input", |item| add_item(&mut history, item, body))?),
        _ => return Err(ApiError::invalid("`input` must be a text or a list of items")),
    }
    Ok(history.0)
}

fn add_item(history: &mut History, item: &Value, body: &Body) -> Result<(), String> {
    match item["type"].as_str().unwrap_or("message") {
        "message" => {
            let role = role_of(string(item, "role")?)?;
            history.add_text(role, &text_of(item.get("content").ok_or("a message needs its `content`")?)?);
        }
        // Only OpenAI's own servers can read `encrypted_content`, so of their thoughts the summary is all there is.
        "reasoning" => match text_of(&item["content"])? {
            thoughts if thoughts.is_empty() => history.add_thoughts(&text_of(&item["summary"])?),
            thoughts => history.add_thoughts(&thoughts),
        },
        kind @ ("function_call" | "custom_tool_call") => {
            let arguments = match kind {
                "function_call" => call_arguments::parse(item["arguments"].clone(), body)?,
                _ => json!({INPUT: string(item, "input")?}),
            };
            let name = flat_name(item["namespace"].as_str(), string(item, "name")?);
            history.add_call(string(item, "call_id")?, &name, arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            history.add_result(string(item, "call_id")?, &text_of(&item["output"])?);
        }
        "item_reference" => {
            return Err(
                "an `item_reference` needs a stored response; send the item itself, as clients do with `store: false`"
                    .into(),
            );
        }
        kind => return Err(format!("an item of the type {kind:?} is not supported")),
    }
    Ok(())
}
