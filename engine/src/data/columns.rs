//! The members of a row that no layout reads. Most are only listed, but some change what the row means.

use serde_json::Value;

use crate::Setting;
use crate::formats::json::{Object, present};

const PREFERENCE: &str = "is of preference data";
const REJECTED_ROW: &str = "marks the reply as a bad one, which would be learnt all the same. Leave such rows out";
const MEDIA: &str = "holds more than text, and only text can be learnt";
const MASK: &str = "says which tokens to learn, which is not supported. Give a turn the `weight` 0 to leave it out";

/// Each with the reason why a row that uses it is refused.
pub(super) const MEANINGFUL: [(&str, &str); 18] = [
    ("chosen", PREFERENCE),
    ("rejected", PREFERENCE),
    ("label", REJECTED_ROW),
    ("kto_tag", REJECTED_ROW),
    ("completions", "is of stepwise supervision, which is not supported"),
    ("weight", "weighs a whole row, which is not supported. Give a turn the `weight` 0 to leave it out"),
    ("chat_template_kwargs", "sets the template's variables for one row, which is not supported"),
    ("documents", "is for the template, and is not supported. Put the documents into a turn"),
    ("completion_mask", MASK),
    ("assistant_masks", MASK),
    ("loss_mask", MASK),
    ("image", MEDIA),
    ("images", MEDIA),
    ("audio", MEDIA),
    ("audios", MEDIA),
    ("video", MEDIA),
    ("videos", MEDIA),
    ("tool_choice", "is not supported. The turns alone show which tools are called"),
];

/// Other trainers' ways to leave a turn, or a part of one, out of the loss.
const TURN_SWITCHES: [&str; 7] =
    ["train", "training", "loss", "loss_mask", "train_detail", "training_detail", "loss_scale"];

/// Refuses a row that would teach something else without one of its members. `is_pair` says that it is read for
/// preference training.
pub(super) fn refuse_meaningful(row: &Object, is_pair: bool) -> Result<(), String> {
    let replies = ["messages", "conversations", "completion", "output"];
    let is_text = !is_pair && replies.iter().all(|key| present(row, key).is_none());
    // Some sets of preferences hold the chosen conversation a second time, for fine-tuning.
    let learns_chosen = present(row, "messages").is_some_and(|turns| Some(turns) == row.get("chosen"));
    let matters = |name: &str, value: &Value| match name {
        "chosen" | "rejected" => !is_pair && !learns_chosen,
        // Beside a plain text, a label is its class, and a weight is some fact about it.
        "label" | "kto_tag" => !is_text && number(value) == Some(0.0),
        "weight" => !is_text && number(value).is_some_and(|weight| weight != 1.0),
        "tool_choice" => value == "none",
        _ => !is_empty(value),
    };
    match MEANINGFUL.iter().find(|(name, _)| present(row, name).is_some_and(|value| matters(name, value))) {
        Some((name, PREFERENCE)) => Err(format!(
            "the column `{name}` {PREFERENCE}. To learn the preference, train with {} dpo. To take the chosen replies \
                 alone, use {} completion=chosen, or messages=chosen for whole conversations",
            Setting("objective"),
            Setting("columns")
        )),
        Some((name, why)) => Err(format!("the column `{name}` {why}; remove the column if it means something else")),
        None => Ok(()),
    }
}

/// The same for a turn.
pub(super) fn refuse_turn_switches(turn: &Object) -> Result<(), String> {
    let is_on = |value: &Value| number(value) == Some(1.0) || is_empty(value);
    match TURN_SWITCHES.iter().find(|name| present(turn, name).is_some_and(|value| !is_on(value))) {
        Some(name) => Err(format!("`{name}` {MASK}")),
        None => Ok(()),
    }
}

/// The names of the members of `object` that hold something, and are none of `read`.
pub(super) fn unread<'a>(object: &'a Object, read: &'a [&str]) -> impl Iterator<Item = &'a str> {
    object.iter().filter(|(name, value)| !is_empty(value) && !read.contains(&name.as_str())).map(|(name, _)| &**name)
}

/// True is 1 and false is 0. A table that has been through CSV has its numbers and truths as strings.
fn number(value: &Value) -> Option<f64> {
    match value {
        Value::String(text) => number(&text.to_lowercase().parse().ok().filter(|inner: &Value| !inner.is_string())?),
        Value::Bool(truth) => Some(f64::from(*truth)),
        other => other.as_f64(),
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => ["", "[]", "{}"].contains(&text.trim()),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.values().all(Value::is_null),
        Value::Bool(_) | Value::Number(_) => false,
    }
}
