//! The arguments of a call, from JSON inside a string that may have been cut off.

use serde_json::{Value, json};

use crate::server::body::Body;

/// Of the places from the end at which a text that was cut off is tried.
const MAX_CUTS: usize = 8;

/// The object that templates need. A call that `max_tokens` cut off is closed, and any other text becomes one member.
pub fn parse(given: Value, body: &Body) -> Result<Value, String> {
    let parsed = match &given {
        Value::String(text) if text.trim().is_empty() => Some(Value::Null),
        Value::String(text) => {
            body.admit(text.as_bytes())?;
            text.parse().ok().or_else(|| closed(text, true))
        }
        _ => None,
    };
    Ok(match parsed.unwrap_or(given) {
        Value::Null => json!({}),
        object @ Value::Object(_) => object,
        other => json!({"arguments": other}),
    })
}

/// The arguments that the model has written, as an object even if a limit has cut them off. A string that was
/// cut is left out, or a client could take half a file for the whole.
pub fn of_reply(text: &str) -> Value {
    closed(text, false).unwrap_or_else(|| json!({}))
}

/// The longest start of `text` that is JSON once its lists and objects are closed, and its string if it `may_end_in_string`.
fn closed(text: &str, may_end_in_string: bool) -> Option<Value> {
    let (mut closers, mut is_in_string, mut is_escaped) = (String::new(), false, false);
    // The ends to try, each with what closes the text there.
    let mut cuts = std::collections::VecDeque::new();
    for (at, byte) in text.bytes().enumerate() {
        let mut end = None;
        match byte {
            _ if is_escaped => is_escaped = false,
            b'"' => is_in_string = !is_in_string,
            b'\\' if is_in_string => (is_escaped, end) = (true, Some(at)),
            _ if is_in_string => {}
            // JSON that is nested more deeply than this is not parsed in any case.
            b'{' | b'[' if closers.len() > 128 => return None,
            b'{' | b'[' => {
                closers.insert(0, if byte == b'{' { '}' } else { ']' });
                end = Some(at + 1);
            }
            b'}' | b']' => drop(closers.drain(..closers.len().min(1))),
            b',' => end = Some(at),
            _ => {}
        }
        if let Some(end) = end.filter(|_| may_end_in_string || !is_in_string) {
            cuts.push_front((end, is_in_string, closers.clone()));
            cuts.truncate(MAX_CUTS);
        }
    }
    if may_end_in_string || !is_in_string {
        cuts.push_front((text.len(), is_in_string, closers));
    }
    let close = |(end, is_in_string, closers): (usize, bool, String)| {
        [&text[..end], if is_in_string { "\"" } else { "" }, &closers].concat().parse().ok()
    };
    cuts.into_iter().find_map(close).filter(Value::is_object)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_was_cut_off_keeps_what_it_had() {
        for (text, expected) in [
            (r#"{"a": "Kö"#, json!({"a": "Kö"})),
            (r#"{"a": "x\u00"#, json!({"a": "x"})),
            (r#"{"a": [1, {"b": tr"#, json!({"a": [1, {}]})),
            (r#"{"a": 1, "b""#, json!({"a": 1})),
            ("{", json!({})),
            ("city=Oslo", json!({"arguments": "city=Oslo"})),
            ("[1]", json!({"arguments": [1]})),
        ] {
            assert_eq!(parse(text.into(), &Body::default()), Ok(expected), "{text}");
        }
    }
}
