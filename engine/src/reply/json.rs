//! Arguments in JSON, as Qwen up to 3, Hermes and Llama 3 write them.

use serde_json::Value;

use super::rules::Rules;
use crate::Result;

/// The rule for the arguments, and for the brace that closes the call's own object.
pub(super) fn rule(rules: &mut Rules, parameters: &Value) -> Result<String> {
    Ok(format!(r#"{} "}}""#, object_rule(rules, parameters)?))
}

/// The rule for the arguments alone.
pub(super) fn object_rule(rules: &mut Rules, parameters: &Value) -> Result<String> {
    let mut parameters = parameters.clone();
    parameters["type"] = "object".into();
    rules.json(&parameters, true)
}

/// Passes an object on as it is, and finds its end.
#[derive(Clone, Debug, Default)]
pub(super) struct Reader {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Reader {
    /// Moves what is settled from `text` to `json`, and says whether the arguments have ended.
    pub(super) fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        let last = text.bytes().position(|byte| self.ends_at(byte));
        let (settled, rest) = text.split_at(last.map_or(text.len(), |last| last + 1));
        *json += settled;
        *text = rest;
        last.is_some()
    }

    fn ends_at(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'\\' => self.escaped = true,
            b'"' => self.in_string = !self.in_string,
            b'{' if !self.in_string => self.depth += 1,
            b'}' if !self.in_string => {
                self.depth = self.depth.saturating_sub(1);
                return self.depth == 0;
            }
            _ => {}
        }
        false
    }
}

/// Moves the inside of a string from `text` to `json`, as far as it is settled, and says whether its `end` has come.
pub(super) fn pass_string(text: &mut &str, end: &str, json: &mut String) -> bool {
    let found = text.find(end);
    let (settled, rest) = text.split_at(found.unwrap_or_else(|| crate::text::before_partial(text, end)));
    let quoted = Value::from(settled).to_string();
    *json += &quoted[1..quoted.len() - 1];
    *text = rest.strip_prefix(end).unwrap_or(rest);
    found.is_some()
}
