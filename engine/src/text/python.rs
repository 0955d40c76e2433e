//! What chat templates expect of Python and of transformers' Jinja environment.

use std::cell::Cell;
use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use crate::cancel;

/// Of lists and dictionaries inside each other.
const MAX_DEPTH: usize = 200;
/// Of all that one rendering prints or turns into JSON. Text that a macro prints counts again when its result is printed.
pub(super) const MAX_PRINTED_BYTES: usize = 128 << 20;

thread_local! {
    /// By this thread's rendering. What macros and blocks capture never reaches the writer of the output.
    static PRINTED_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// The result of `render`, unless it was stopped at [`MAX_PRINTED_BYTES`].
pub(super) fn within_limit<T>(render: impl FnOnce() -> T) -> Option<T> {
    PRINTED_BYTES.set(0);
    Some(render()).filter(|_| PRINTED_BYTES.get() <= MAX_PRINTED_BYTES)
}

fn print(output: &mut impl Write, text: &str) -> Result<(), Error> {
    stop_if_cancelled()?;
    PRINTED_BYTES.set(PRINTED_BYTES.get() + text.len());
    if PRINTED_BYTES.get() > MAX_PRINTED_BYTES {
        return Err(ErrorKind::WriteFailure.into());
    }
    Ok(output.write_str(text)?)
}

pub(super) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        stop_if_cancelled()?;
        minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
    });
    environment.add_filter("tojson", tojson);
    environment.set_formatter(|output, _, value| print(output, &to_text(value)?));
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
    strftime(chrono::Local::now().fixed_offset(), format)
}

/// A `strftime_now` for which it is always the start of `date`.
pub(super) fn strftime_on(date: chrono::NaiveDate) -> Value {
    let midnight = date.and_time(chrono::NaiveTime::MIN).and_utc().fixed_offset();
    Value::from_function(move |format: String| strftime(midnight, &format))
}

fn strftime(time: chrono::DateTime<chrono::FixedOffset>, format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", time.format(format)).map_err(|_| invalid(format!("bad date format {format:?}")))?;
    Ok(text)
}

/// Python's `str`. Templates print parts of a tool's schema with it, such as a list of types.
fn to_text(value: &Value) -> Result<String, Error> {
    value.as_str().map_or_else(|| repr(value, 0), |text| Ok(text.into()))
}

fn repr(value: &Value, depth: usize) -> Result<String, Error> {
    stop_if_cancelled()?;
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
    let mut json = String::new();
    style.dump(&mut json, value, 0)?;
    Ok(json)
}

struct JsonStyle {
    indent: Option<String>,
    comma: String,
    colon: String,
    ascii: bool,
    sorted: bool,
}

impl JsonStyle {
    fn dump(&self, json: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(invalid("the value is nested too deeply for tojson"));
        }
        match value.kind() {
            ValueKind::None => print(json, "null"),
            ValueKind::Bool => print(json, &value.is_true().to_string()),
            ValueKind::Number if value.is_integer() => print(json, &value.to_string()),
            ValueKind::Number => print(json, &float(f64::try_from(value.clone())?)),
            ValueKind::String => print(json, &self.string(&value.to_string())),
            ValueKind::Seq | ValueKind::Iterable => {
                self.enclose(json, ["[", "]"], value.try_iter()?, depth, |json, item| self.dump(json, &item, depth + 1))
            }
            ValueKind::Map => {
                let mut keys = Vec::from_iter(value.try_iter()?);
                if self.sorted {
                    keys.sort();
                }
                self.enclose(json, ["{", "}"], keys.into_iter(), depth, |json, key| {
                    print(json, &(self.string(&key.to_string()) + &self.colon))?;
                    self.dump(json, &value.get_item(&key)?, depth + 1)
                })
            }
            kind => Err(invalid(format!("tojson cannot write a value that is {kind}"))),
        }
    }

    fn enclose(
        &self,
        json: &mut String,
        [opening, closing]: [&str; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        dump: impl Fn(&mut String, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let new_line =
            |depth| self.indent.as_ref().map_or(String::new(), |indent| format!("\n{}", indent.repeat(depth)));
        let (before_item, mut is_empty) = (new_line(depth + 1), true);
        print(json, opening)?;
        for item in items {
            print(json, if is_empty { "" } else { &self.comma })?;
            print(json, &before_item)?;
            dump(json, item)?;
            is_empty = false;
        }
        if !is_empty {
            print(json, &new_line(depth))?;
        }
        print(json, closing)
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
