//! What chat templates expect of Python and of transformers' Jinja environment.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use crate::cancel;

/// Of lists and dictionaries inside each other.
const MAX_DEPTH: usize = 200;

pub(super) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        stop_if_cancelled()?;
        minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
    });
    environment.add_filter("tojson", tojson);
    environment.set_formatter(|output, _, value| {
        stop_if_cancelled()?;
        Ok(output.write_str(&to_text(value)?)?)
    });
    environment.add_filter("string", to_text);
    environment.add_filter("upper", |value: &Value| to_text(value).map(|text| text.to_uppercase()));
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("strftime_now", strftime_now);
    // minijinja can iterate over none, and templates guard `tools | length` with this test.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment
}

fn stop_if_cancelled() -> Result<(), Error> {
    cancel::check().map_err(|cause| invalid(cause.to_string()))
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("bad date format {format:?}")))?;
    Ok(text)
}

/// Python's `str`. Templates print parts of a tool's schema with it, such as a list of types.
fn to_text(value: &Value) -> Result<String, Error> {
    value.as_str().map_or_else(|| repr(value, 0), |text| Ok(text.into()))
}

fn repr(value: &Value, depth: usize) -> Result<String, Error> {
    if depth > MAX_DEPTH {
        return Err(invalid("the value is nested too deeply to print"));
    }
    let join = |item: &dyn Fn(Value) -> Result<String, Error>| {
        value.try_iter()?.map(item).collect::<Result<Vec<_>, _>>().map(|items| items.join(", "))
    };
    let inner = |value: &Value| repr(value, depth + 1);
    Ok(match value.kind() {
        ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone())?),
        ValueKind::String => quoted(&value.to_string()),
        ValueKind::Seq => format!("[{}]", join(&|item| inner(&item))?),
        ValueKind::Map => {
            format!("{{{}}}", join(&|key| Ok(format!("{}: {}", inner(&key)?, inner(&value.get_item(&key)?)?)))?)
        }
        _ => value.to_string(),
    })
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escaped = text.chars().map(|character| match character {
        '\t' | '\n' | '\r' | '\\' => character.escape_default().to_string(),
        _ if character == quote => format!("\\{quote}"),
        _ if character.is_control() => format!("\\x{:02x}", u32::from(character)),
        _ => character.to_string(),
    });
    format!("{quote}{}{quote}", String::from_iter(escaped))
}

/// Python's `json.dumps`, to the byte: a model learnt its tools' schemas with exactly these spaces.
fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width.min(64)));
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(invalid("tojson takes two separators")),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(|flag| flag == Some(true));
    let style = JsonStyle { indent, comma, colon, ascii: flag("ensure_ascii")?, sorted: flag("sort_keys")? };
    options.assert_all_used()?;
    style.dump(value, 0)
}

struct JsonStyle {
    indent: Option<String>,
    comma: String,
    colon: String,
    ascii: bool,
    sorted: bool,
}

impl JsonStyle {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        if depth > MAX_DEPTH {
            return Err(invalid("the value is nested too deeply for tojson"));
        }
        Ok(match value.kind() {
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number if value.is_integer() => value.to_string(),
            ValueKind::Number => float(f64::try_from(value.clone())?),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.dump(&item, depth + 1));
                format!("[{}]", self.join(items.collect::<Result<_, _>>()?, depth))
            }
            ValueKind::Map => {
                let mut keys = Vec::from_iter(value.try_iter()?);
                if self.sorted {
                    keys.sort();
                }
                let members = keys.iter().map(|key| {
                    Ok(self.string(&key.to_string()) + &self.colon + &self.dump(&value.get_item(key)?, depth + 1)?)
                });
                format!("{{{}}}", self.join(members.collect::<Result<_, Error>>()?, depth))
            }
            kind => return Err(invalid(format!("tojson cannot write a value that is {kind}"))),
        })
    }

    fn join(&self, items: Vec<String>, depth: usize) -> String {
        match &self.indent {
            Some(indent) if !items.is_empty() => {
                let inner = format!("\n{}", indent.repeat(depth + 1));
                format!("{inner}{}\n{}", items.join(&format!("{}{inner}", self.comma)), indent.repeat(depth))
            }
            _ => items.join(&self.comma),
        }
    }

    fn string(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ascii {
            return quoted;
        }
        let escape = |unit| if unit < 0x7f { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
        quoted.encode_utf16().map(escape).collect()
    }
}

/// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
