//! Calls as Mistral's models write them. The newer ones name each call after a mark of its own, and the older ones list all:
//!
//! ```text
//! [TOOL_CALLS]weather[ARGS]{"city": "Köln"}
//! [TOOL_CALLS][{"name": "weather", "arguments": {"city": "Köln"}}]
//! ```
//!
//! A model may add an id to a call of either kind. That is dropped, since the server gives each call its own.

use serde_json::Value;

use super::json;
use super::rules::{Rules, literal};
use crate::Result;

pub(super) const OPENING: &str = "[TOOL_CALLS]";
const ID: &str = "/[a-zA-Z0-9]{9}/";

/// The rule for what follows a call's name and the bracket after it.
pub(super) fn named_rule(rules: &mut Rules, parameters: &Value) -> Result<String> {
    Ok(format!(r#"("CALL_ID]" {ID} "[")? "ARGS]" {}"#, json::object_rule(rules, parameters)?))
}

/// The rule for a listed call's arguments, and for the rest of the call's own object.
pub(super) fn listed_rule(rules: &mut Rules, parameters: &Value) -> Result<String> {
    let (before_id, after_id) = (literal(r#", "id": ""#), literal("\""));
    Ok(format!(r#"{} ({before_id} {ID} {after_id})? "}}""#, json::object_rule(rules, parameters)?))
}

/// The body of the rule for all that follows the first mark, where `call` is one call without its mark.
pub(super) fn named_calls(call: &str, parallel: bool) -> String {
    if parallel { format!("{call} ({} {call})*", literal(OPENING)) } else { call.into() }
}

/// The same for a list.
pub(super) fn listed_calls(call: &str, parallel: bool) -> String {
    let others = if parallel { format!(r#"("," SPACE? {call})*"#) } else { String::new() };
    format!(r#"SPACE? "[" {call} {others} "]""#)
}

/// Passes on a named call's arguments, without the marks and the id before them.
#[derive(Clone, Debug, Default)]
pub(super) struct Reader(Option<json::Reader>);

impl Reader {
    /// Moves what is settled from `text` to `json`, and says whether the arguments have ended.
    pub(super) fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        if self.0.is_none() {
            let Some(start) = text.find('{') else { return false };
            *text = &text[start..];
        }
        self.0.get_or_insert_default().read(text, json)
    }
}
