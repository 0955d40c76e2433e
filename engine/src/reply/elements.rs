//! Arguments as Qwen3-Coder and Qwen3.5 write them, each in an element of its own:
//!
//! ```text
//! <parameter=city>
//! Köln
//! </parameter>
//! </function>
//! ```
//!
//! A string stands there without quotes or escapes, and any other value as JSON, so only the schema tells `7` from `"7"`.

use serde_json::{Value, json};

use super::json::pass_string;
use super::rules::{Members, Rules, literal, text_pattern};
use super::schema::{self, Form};
use crate::Result;

const KEY: &str = "<parameter=";
const VALUE_END: &str = "\n</parameter>";
const END: &str = "</function>";

/// Most of these templates print the constants as Python does, so the models write either.
const PYTHON: [(&str, &str); 3] = [("True", "true"), ("False", "false"), ("None", "null")];

/// The rule for the arguments, and for the tag that ends them.
pub(super) fn rule(rules: &mut Rules, root: &Value) -> Result<String> {
    let object = schema::arguments(root);
    let tag = |key: &str| format!("{KEY}{key}>");
    let keys = schema::keys(object);
    let mut members = Members::default();
    for (keys, list) in keys.iter().zip([&mut members.required, &mut members.optional]) {
        for key in keys {
            let value = value_rule(rules, schema::member(object, key), root)?;
            list.push(rules.rule(&format!(r#"{} {value} "\n""#, literal(&tag(key))))?);
        }
    }
    if let Some(schema) = schema::other_member(object) {
        let listed = Vec::from_iter(keys.iter().flatten().map(|key| tag(key)));
        let key = rules.except(&format!(r#""{KEY}" /[^<>\n]+/ ">""#), &listed)?;
        members.other = Some(format!(r#"{key} {} "\n""#, value_rule(rules, schema, root)?));
    }
    Ok(format!(r#"{} "{END}""#, rules.in_any_order(&members, "")?))
}

/// From the line break after the key's tag to the closing tag.
fn value_rule(rules: &mut Rules, schema: &Value, root: &Value) -> Result<String> {
    let forms = schema::forms(schema, root);
    let spellings = Vec::from_iter(forms.iter().flat_map(|form| match form {
        Form::Constant(Value::String(text)) => vec![text.clone()],
        Form::Constant(value) => {
            let json = value.to_string();
            let python = PYTHON.iter().find(|(_, known)| *known == json).map(|(python, _)| python.to_string());
            python.into_iter().chain([json]).collect()
        }
        _ => Vec::new(),
    }));
    if forms.iter().all(|form| matches!(form, Form::Constant(_))) {
        let choices = spellings.iter().map(|text| literal(&format!("\n{text}{VALUE_END}")));
        return rules.rule(&Vec::from_iter(choices).join(" | "));
    }
    if forms.iter().any(is_text) {
        let limit = if let [Form::Text(limit)] = forms[..] { limit } else { None };
        // An empty string may take a single line break.
        return rules.shortest(&format!(r#"("\n" {})? {}"#, text_pattern(limit), literal(VALUE_END)));
    }
    let json = rules.json(&standalone(schema, root), true)?;
    let python = PYTHON.iter().filter(|(python, _)| spellings.iter().any(|text| text == python));
    let python = String::from_iter(python.map(|(python, _)| format!(r#" | "{python}""#)));
    rules.rule(&format!(r#""\n" ({json}{python}) {}"#, literal(VALUE_END)))
}

fn is_text(form: &Form) -> bool {
    matches!(form, Form::Text(_) | Form::Constant(Value::String(_)))
}

/// `schema` with what its references into `root` need.
fn standalone(schema: &Value, root: &Value) -> Value {
    const REFERENCE: &str = r##""$ref":"#"##;
    if !schema.to_string().contains(REFERENCE) {
        return schema.clone();
    }
    let both = json!({"allOf": [schema], "$defs": {"root": root}}).to_string();
    both.replace(REFERENCE, &format!("{REFERENCE}/$defs/root")).parse().expect("only the inside of strings changed")
}

/// Turns the elements into a JSON object. A string is passed on as it comes, and any other value once it is whole.
#[derive(Clone, Debug)]
pub(super) struct Reader {
    root: Value,
    state: State,
    has_members: bool,
}

#[derive(Clone, Debug)]
enum State {
    Between,
    /// At the line break after the tag of this key.
    Value(String),
    Text,
}

impl Reader {
    pub(super) fn new(parameters: &Value) -> Self {
        Self { root: parameters.clone(), state: State::Between, has_members: false }
    }

    /// Moves what is settled from `text` to `json`, and says whether the arguments have ended.
    pub(super) fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        while let Some(next) = self.advance(text, json) {
            self.state = next;
        }
        let has_ended = matches!(self.state, State::Between) && text.trim_start().starts_with(END);
        if has_ended {
            *text = &text.trim_start()[END.len()..];
            *json += if self.has_members { "}" } else { "{}" };
        }
        has_ended
    }

    /// The next state, or `None` to wait for more text.
    fn advance(&mut self, text: &mut &str, json: &mut String) -> Option<State> {
        match &self.state {
            State::Between => {
                let tag = text.trim_start().strip_prefix(KEY)?;
                let (key, rest) = tag.split_at(tag.find(">\n")?);
                *json += &format!("{}{}: ", if self.has_members { ", " } else { "{" }, json!(key));
                (*text, self.has_members) = (&rest[1..], true);
                Some(State::Value(key.into()))
            }
            State::Value(key) => {
                let forms = schema::forms(schema::member(schema::arguments(&self.root), key), &self.root);
                if let Some((value, rest)) = text.split_once(VALUE_END) {
                    *json += &typed(value.strip_prefix('\n').unwrap_or(value), &forms);
                    *text = rest;
                    return Some(State::Between);
                }
                (forms.iter().all(is_text) && !VALUE_END.starts_with(*text)).then(|| {
                    json.push('"');
                    *text = &text[1..];
                    State::Text
                })
            }
            State::Text => pass_string(text, VALUE_END, json).then(|| {
                json.push('"');
                State::Between
            }),
        }
    }
}

/// The JSON of a value. Where the schema allows both a string and what the text spells, it is the latter.
fn typed(text: &str, forms: &[Form]) -> String {
    let spelt = PYTHON.iter().find(|(python, _)| *python == text.trim()).map_or(text.trim(), |(_, json)| json);
    let is_allowed = |value: Value| {
        forms.iter().any(|form| match *form {
            Form::Constant(constant) => !constant.is_string() && *constant == value,
            Form::Integer(_) => value.as_f64().is_some_and(|number| number.fract() == 0.0),
            Form::Number(_) => value.is_number(),
            Form::Text(_) => false,
            Form::Array(_) => value.is_array(),
            Form::Object(_) => value.is_object(),
        })
    };
    let is_listed = forms.iter().any(|form| matches!(form, Form::Constant(constant) if *constant == text));
    if !is_listed && spelt.parse().is_ok_and(is_allowed) { spelt.into() } else { json!(text).to_string() }
}
