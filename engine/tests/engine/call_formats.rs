//! Calls whose arguments are not JSON: Qwen's elements, and Gemma 4's own syntax.

use lanefuse_engine::reply::CallFormat::{Elements, Gemma};
use lanefuse_engine::reply::*;
use lanefuse_engine::text::{Thinking, ThoughtFormat};
use serde_json::{Value, json};

use crate::fixtures::with;
use crate::replies::{is_allowed, parse, parts_of};

fn parameters() -> Value {
    json!({
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "code": {"type": "string", "maxLength": 3},
            "unit": {"enum": ["c", "cm", "7", 8]},
            "count": {"type": "integer", "minimum": -1, "maximum": 70},
            "scale": {"anyOf": [{"type": "number"}, {"type": "null"}]},
            "dc:note": {"type": ["string", "null"]},
            "force": {"type": "boolean"},
            "ids[]": {"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 2},
            "tree": {"$ref": "#/$defs/tree"},
            "any": {},
            "map": {"type": "object", "properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "string"}},
        },
        "required": ["count", "text"],
        "$defs": {"tree": {
            "type": "object", "properties": {"below": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
            "required": ["below"],
        }},
    })
}

fn shape_of(format: CallFormat, parameters: Value) -> Shape {
    let tools = [("f", parameters), ("f2", json!({"additionalProperties": false}))];
    let tools = tools.map(|(name, parameters)| Tool { name: name.into(), parameters }).into();
    let thinking = Thinking::Maybe(if format == Gemma { ThoughtFormat::Channel } else { ThoughtFormat::Tags });
    Shape { thinking, calls: Some(Calls { format, tools, required: false, parallel: true }), schema: None }
}

/// A call of `name`, from each argument's key and its value as the model spells it. In Gemma's, `'` is the quote.
fn call(format: CallFormat, name: &str, arguments: &[(&str, &str)]) -> String {
    let written = Vec::from_iter(arguments.iter().map(|(key, value)| match format {
        Gemma => format!("{key}:{}", value.replace('\'', "<|\"|>")),
        _ => format!("<parameter={key}>\n{value}\n</parameter>\n"),
    }));
    match format {
        Gemma => format!("<|tool_call>call:{name}{{{}}}<tool_call|>", written.join(",")),
        _ => format!("<tool_call>\n<function={name}>\n{}</function>\n</tool_call>", written.concat()),
    }
}

fn arguments_of(shape: &Shape, reply: &str) -> Value {
    let parts = parts_of(shape, reply);
    let [Part::Call(_), Part::Arguments(json)] = &parts[..] else { panic!("{parts:?}") };
    json.parse().unwrap_or_else(|cause| panic!("{json}: {cause}"))
}

/// A call with the arguments that are required, and this one between them or in the place of one.
fn call_with(format: CallFormat, key: &str, value: &str) -> String {
    let [text, count] = [("text", if format == Gemma { "'a'" } else { "a" }), ("count", "1")]
        .map(|required| Some(required).filter(|required| required.0 != key));
    call(format, "f", &Vec::from_iter([text, Some((key, value)), count].into_iter().flatten()))
}

#[test]
fn values_get_the_types_of_the_schema() {
    let awkward = "\n \"é\\\t}, </parameter> <|\"| </function></tool_call><tool_call|>\n</para\n";
    for (key, in_elements, in_gemma, expected) in [
        ("text", "7", "'7'", json!("7")),
        ("text", "", "''", json!("")),
        ("text", awkward, &format!("'{awkward}'"), json!(awkward)),
        ("code", "é\n1", "'é\n1'", json!("é\n1")),
        ("unit", "cm", "'cm'", json!("cm")),
        ("unit", "7", "'7'", json!("7")),
        ("unit", "8", "8", json!(8)),
        ("count", "-1", "-1", json!(-1)),
        ("scale", "2.5e-3", "2.5e-3", json!(0.0025)),
        ("scale", "None", "null", json!(null)),
        ("dc:note", "null", "null", json!(null)),
        ("dc:note", "12", "'12'", json!("12")),
        ("force", "True", "true", json!(true)),
        ("force", "false", "false", json!(false)),
        ("ids[]", "[1, 2]", "[1,2]", json!([1, 2])),
        ("tree", r#"{"below": [{"below": []}]}"#, "{below:[{below:[]}]}", json!({"below": [{"below": []}]})),
        ("any", r#"[{"a b": {}}, "]"]"#, "[{a b:{}},']']", json!([{"a b": {}}, "]"])),
        ("any", "[1", "'[1'", json!("[1")),
        ("map", r#"{"a": null, "ab": "c"}"#, "{ab:'c',a:null}", json!({"a": null, "ab": "c"})),
    ] {
        for (format, value) in [(Elements, in_elements), (Gemma, in_gemma)] {
            let found = arguments_of(&shape_of(format, parameters()), &call_with(format, key, value));
            assert_eq!(found, with(json!({"text": "a", "count": 1}), json!({key: expected})), "{format:?}");
        }
    }
}

#[test]
fn calls_that_break_the_schema_cannot_be_written() {
    for format in [Elements, Gemma] {
        let shape = shape_of(format, parameters());
        for (key, in_elements, in_gemma) in [
            ("code", "abcd", "'abcd'"),
            ("unit", "m", "'m'"),
            ("count", "71", "71"),
            ("count", "\"1\"", "'1'"),
            ("force", "yes", "1"),
            ("ids[]", "[]", "[]"),
            ("ids[]", "[1, 2, 3]", "[1,2,3]"),
            ("tree", r#"{"below": [{}]}"#, "{below:[{}]}"),
            ("map", r#"{"a": "c"}"#, "{a:'c'}"),
            ("unknown", "1", "1"),
        ] {
            let wrong = call_with(format, key, if format == Gemma { in_gemma } else { in_elements });
            assert!(!is_allowed(&shape, &wrong), "{wrong}");
        }
        let (count, text) = (("count", "1"), ("text", "'a'"));
        assert!(is_allowed(&shape, &call(format, "f", &[count, text])));
        for (name, arguments) in [("f", &[count][..]), ("f", &[count, text, count]), ("f2", &[count]), ("g", &[])] {
            assert!(!is_allowed(&shape, &call(format, name, arguments)), "{format:?} {name} {arguments:?}");
        }
    }
}

#[test]
fn thoughts_and_text_come_before_any_number_of_calls() {
    let thoughts = [(Elements, "<think>\nHm\n</think>\n\n", "\n"), (Gemma, "<|channel>thought\nHm\n<channel|>", "")];
    for (format, thought, gap) in thoughts {
        let (mut shape, empty) = (shape_of(format, parameters()), call(format, "f2", &[]));
        let (hm, text) = (Part::Reasoning("Hm".into()), Part::Content("So.".into()));
        let [name, none] = [Part::Call("f2".into()), Part::Arguments("{}".into())];
        assert_eq!(parts_of(&shape, &format!("{thought}So.")), [hm.clone(), text.clone()]);
        let reply = format!("{thought}So.{gap}{empty}{gap}{empty}");
        assert_eq!(parts_of(&shape, &reply), [hm, text, name.clone(), none.clone(), name, none]);

        shape.calls.as_mut().unwrap().required = true;
        assert!(is_allowed(&shape, &format!("{thought}{empty}")) && !is_allowed(&shape, &format!("{thought}So.")));
    }
}

#[test]
fn a_call_ends_thoughts_that_are_still_open() {
    let expected = [Part::Reasoning("Hm".into()), Part::Call("f2".into()), Part::Arguments("{}".into())];
    for (format, marks, opening) in
        [(Elements, ThoughtFormat::Tags, "<think>"), (Gemma, ThoughtFormat::Channel, "<|channel>thought")]
    {
        let (shape, call) = (shape_of(format, parameters()), call(format, "f2", &[]));
        assert_eq!(parts_of(&shape, &format!("{opening}\nHm\n{call}")), expected);
        assert_eq!(parts_of(&Shape { thinking: Thinking::Open(marks), ..shape }, &format!("Hm\n{call}")), expected);
    }
}

#[test]
fn a_call_in_elements_may_lack_its_marks() {
    let (shape, bare) = (shape_of(Elements, parameters()), "<function=f2>\n</function>");
    let [text, name, none] = [Part::Content("So.".into()), Part::Call("f2".into()), Part::Arguments("{}".into())];
    for ending in ["", "\n", "\n</tool_call>"] {
        assert_eq!(parts_of(&shape, &format!("So.\n{bare}{ending}")), [text.clone(), name.clone(), none.clone()]);
    }
    let twice = format!("{bare}\n{}", call(Elements, "f2", &[]));
    assert_eq!(parts_of(&shape, &twice), [name.clone(), none.clone(), name, none]);
    assert_eq!(
        parts_of(&shape, "Write <function=g> or <function="),
        [Part::Content("Write <function=g> or <function=".into())]
    );
    assert!(!is_allowed(&shape, "<function=f>\n</function>"));
}

#[test]
fn a_string_is_streamed_before_it_ends() {
    for (format, start) in
        [(Elements, "<tool_call>\n<function=f>\n<parameter=text>\nOnce"), (Gemma, "<|tool_call>call:f{text:<|\"|>Once")]
    {
        assert_eq!(
            parse(&shape_of(format, parameters()), [start.into()])[1],
            Part::Arguments(r#"{"text": "Once"#.into())
        );
    }
}

#[test]
fn unusual_schemas_work() {
    let keys = Vec::from_iter((0..70).map(|number| format!("k{number}")));
    let many =
        json!({"properties": Value::from_iter(keys.iter().map(|key| (key, json!({"const": 1})))), "required": keys});
    let flags = Value::from_iter((0..300).map(|number| (format!("k{number}"), json!({"type": "integer"}))));
    let wide = json!({"properties": flags, "additionalProperties": true});
    let circular = json!({"properties": {"k1": {"$ref": "#/properties/k1"}}});
    for format in [Elements, Gemma] {
        let all = call(format, "f", &Vec::from_iter(keys.iter().map(|key| (key.as_str(), "1"))));
        assert!(is_allowed(&shape_of(format, many.clone()), &all));
        for parameters in [json!({}), wide.clone(), circular.clone(), json!({"properties": {"k1": true, "k2": false}})]
        {
            assert_eq!(
                arguments_of(&shape_of(format, parameters), &call(format, "f", &[("k1", "1")])),
                json!({"k1": 1})
            );
        }
    }
}
