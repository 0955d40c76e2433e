//! Random schemas, histories and replies, both sound and malformed. The command's tests use this file too.

use lanefuse::internal::Random;
use serde_json::{Value, json};

const KEYS: [&str; 10] = ["a", "b", "city", "", "é", "a:b", "x>y", "$ref", "two\nlines", "type"];

pub fn pick<T: Clone>(random: &mut Random, choices: &[T]) -> T {
    choices[random.range(0..choices.len())].clone()
}

fn several<T>(random: &mut Random, most: usize, mut make: impl FnMut(&mut Random) -> T) -> Vec<T> {
    (0..random.range(0..most + 1)).map(|_| make(random)).collect()
}

/// Objects of which each refers to the next.
pub fn chain_of_definitions(length: usize) -> Value {
    let link = |at: usize| json!({"type": "object", "properties": {"next": {"$ref": format!("#/$defs/d{}", at + 1)}}});
    let links = (0..=length).map(|at| (format!("d{at}"), if at < length { link(at) } else { json!({"type": "null"}) }));
    json!({"$ref": "#/$defs/d0", "$defs": Value::from_iter(links)})
}

/// A schema with two to the power of `count` alternatives.
pub fn doubling_combinations(count: usize) -> Value {
    let either = |at| json!({"anyOf": [{"required": [format!("a{at}")]}, {"required": [format!("b{at}")]}]});
    json!({"allOf": Value::from_iter((0..count).map(either))})
}

pub fn value(random: &mut Random, depth: usize) -> Value {
    match random.range(0..if depth == 0 { 4 } else { 6 }) {
        0 => pick(random, &[Value::Null, json!(true), json!(false)]),
        1 => pick(random, &[json!(0), json!(-1), json!(3), json!(0.07), json!(1e300), json!(u64::MAX), json!(70_000)]),
        2 | 3 => json!(text(random, 2)),
        4 => several(random, 3, |random| value(random, depth - 1)).into(),
        _ => several(random, 3, |random| (pick(random, &KEYS), value(random, depth - 1))).into_iter().collect(),
    }
}

/// Of the marks of every format, whole and in parts.
pub fn text(random: &mut Random, most_pieces: usize) -> String {
    let pieces = "<think>|</think>|<tool_call>|</tool_call>|<function=|<function=f>\n|<parameter=|<parameter=a>\n|\
                  \n</parameter>|</function>|{\"name\": \"f\", \"arguments\": |{\"name\": \"f\", \"parameters\": |call:f{|\
                  {|}|[|]|,|:|a:|\"|\\|\n| |é|😀|7|true|None|<|>|>\n|word|\u{2003}";
    let with_bars =
        ["<|channel>thought", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>", "<|python_tag|>", "<|im_end|>"];
    let pieces = Vec::from_iter(pieces.split('|').chain(with_bars));
    several(random, most_pieces, |random| pick(random, &pieces)).concat()
}

pub fn schema(random: &mut Random, depth: usize) -> Value {
    let types = ["object", "object", "array", "string", "integer", "number", "boolean", "null", "dict"];
    let patterns = ["^(?!-)[a-z-]+$", "^[a-z]{2,5}$", "(", "(a{99}){99}", r"\d+\b", "^$", r"(.)\1", r"[^\s\S]"];
    let targets =
        ["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/nowhere", "other.json", "#/anyOf/0", "#/type", "#a"];
    let bounds =
        ["minimum", "maximum", "exclusiveMinimum", "multipleOf", "minLength", "maxLength", "minItems", "maxItems"];
    let others =
        ["const", "nullable", "uniqueItems", "minProperties", "$schema", "$id", "x-guidance", "dependentRequired"];
    let keyword = |random: &mut Random| {
        let inner =
            |random: &mut Random| if random.range(0..8) == 0 { value(random, 0) } else { schema(random, depth - 1) };
        let (name, sound) = match random.range(0..if depth == 0 { 9 } else { 15 }) {
            0 | 1 => ("type", json!(pick(random, &types))),
            2 => ("type", json!(several(random, 3, |random| pick(random, &types)))),
            3 => pick(
                random,
                &[("format", json!("date-time")), ("format", json!("odd")), ("required", json!(["a", "b"]))],
            ),
            4 => ("pattern", json!(pick(random, &patterns))),
            5 => ("$ref", json!(pick(random, &targets))),
            6 => (
                pick(random, &bounds),
                pick(random, &[json!(0), json!(2), json!(9), json!(0.07), json!(70_000), json!(1e19)]),
            ),
            7 => ("enum", several(random, 3, |random| value(random, 1)).into()),
            8 => (pick(random, &others), value(random, 1)),
            9..=11 => {
                let named = several(random, 3, |random| (pick(random, &KEYS), inner(random)));
                (
                    pick(random, &["properties", "properties", "properties", "$defs", "patternProperties"]),
                    named.into_iter().collect(),
                )
            }
            12 => (pick(random, &["items", "additionalProperties", "not", "if"]), inner(random)),
            _ => (pick(random, &["anyOf", "oneOf", "allOf", "prefixItems"]), several(random, 3, inner).into()),
        };
        (name, if random.range(0..12) == 0 { value(random, 1) } else { sound })
    };
    several(random, 5, keyword).into_iter().collect()
}

/// Messages in OpenAI's format, in any order.
pub fn history(random: &mut Random) -> Value {
    let call = |random: &mut Random| {
        let whole = value(random, 2).to_string();
        let cut = &whole[..whole.floor_char_boundary(random.range(0..whole.len() + 1))];
        let choices = [json!(whole), json!(cut), value(random, 2)];
        json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": pick(random, &choices)}})
    };
    let message = |random: &mut Random| {
        let (role, words) =
            (pick(random, &["system", "developer", "user", "user", "assistant", "assistant", "tool"]), text(random, 3));
        let mut message =
            json!({"role": role, "content": pick(random, &[json!(words), json!([{"type": "text", "text": words}])])});
        if role == "assistant" {
            message["tool_calls"] = several(random, 2, call).into();
            message["reasoning_content"] = pick(random, &[Value::Null, json!(words)]);
            message["content"] = pick(random, &[Value::Null, message["content"].clone()]);
        }
        message
    };
    let mut messages = several(random, 5, message);
    messages.insert(0, json!({"role": pick(random, &["system", "user", "user"]), "content": "First"}));
    messages.into()
}
