//! Schemas that cannot be enforced, or that would take too much to compile.

use std::sync::Arc;
use std::thread;

use lanefuse_engine::generate::Vocabulary;
use lanefuse_engine::reply::CallFormat::{self, Bare, Elements, Gemma, Tagged};
use lanefuse_engine::reply::{Calls, Shape, Tool};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::random_requests::{chain_of_definitions, doubling_combinations};

fn shape(format: CallFormat, parameters: Value) -> Shape {
    let tools = vec![Tool { name: "f".into(), parameters }];
    Shape { calls: Some(Calls { format, tools, required: true, parallel: false }), ..Shape::default() }
}

fn allows(shape: &Shape, reply: &str) -> bool {
    let tokenizer = Arc::new(tokenizer(CHATML));
    let mut constraint = Vocabulary::new(tokenizer.clone()).constraint_for(shape).unwrap().unwrap();
    tokenizer.encode_rendered(reply).unwrap().into_iter().all(|token| constraint.try_push(token).unwrap())
        && constraint.may_end().unwrap()
}

/// A call whose only argument is `days`.
fn call(format: CallFormat, days: u32) -> String {
    match format {
        Tagged => format!(r#"<tool_call>{{"name": "f", "arguments": {{"days": {days}}}}}</tool_call>"#),
        Bare => format!(r#"{{"name": "f", "parameters": {{"days": {days}}}}}"#),
        Elements => format!("<tool_call><function=f>\n<parameter=days>\n{days}\n</parameter>\n</function></tool_call>"),
        _ => format!("<|tool_call>call:f{{days:{days}}}<tool_call|>"),
    }
}

#[test]
fn only_the_part_that_cannot_be_enforced_is_left_out() {
    for odd in [
        json!({"type": "string", "pattern": "^(?!-)[a-z-]+$"}),
        json!({"type": "object", "required": null}),
        json!({"$ref": "#/$defs/nowhere"}),
        json!({"type": "number", "multipleOf": 0.07}),
        json!({"type": "dict", "enum": [], "properties": []}),
        json!("string"),
        doubling_combinations(40),
    ] {
        let parameters =
            json!({"properties": {"days": {"type": "integer", "maximum": 7}, "odd": odd}, "required": ["days"]});
        for format in [Tagged, Bare, Elements, Gemma] {
            let shape = shape(format, parameters.clone());
            assert!(allows(&shape, &call(format, 7)) && !allows(&shape, &call(format, 8)), "{format:?} {odd}");
        }
    }
}

#[test]
fn references_and_combinations_have_limits() {
    let vocabulary = Vocabulary::new(Arc::new(tokenizer(CHATML)));
    let of_reply = |schema| vocabulary.constraint_for(&Shape { schema: Some(schema), ..Shape::default() });
    // The longest chains that the limit allows, of objects, of bare references and of nested lists.
    let bare = Value::from_iter((0..2040).map(|at| (at.to_string(), json!({"$ref": format!("#/$defs/{}", at + 1)}))));
    let bare = json!({"$ref": "#/$defs/0", "$defs": with(bare, json!({"2040": {"type": "object"}}))});
    let link = |at| json!({"$ref": format!("#/$defs/{at}")});
    let nest = |at| (0..59).fold(link(at + 1), |items, _| json!({"items": items}));
    let lists = Value::from_iter((0..34).map(|at| (at.to_string(), nest(at))));
    let lists = json!({"$ref": "#/$defs/0", "$defs": with(lists, json!({"34": {"type": "null"}}))});
    let compile_all = || {
        for schema in [chain_of_definitions(400), chain_of_definitions(680), bare, lists] {
            of_reply(schema.clone()).unwrap();
            for format in [Tagged, Elements, Gemma] {
                vocabulary.constraint_for(&shape(format, schema.clone())).unwrap();
            }
        }
    };
    // The caller may have little stack.
    thread::scope(|scope| drop(thread::Builder::new().stack_size(128 << 10).spawn_scoped(scope, compile_all).unwrap()));

    let spelt_with_zeros = |most| {
        let references =
            Vec::from_iter((1..=most).map(|zeros| json!({"$ref": format!("#/$defs/a/anyOf/{}", "0".repeat(zeros))})));
        json!({"anyOf": references, "$defs": {"a": {"anyOf": [{"type": "null"}]}}})
    };
    of_reply(spelt_with_zeros(4)).unwrap();
    assert_refused(of_reply(spelt_with_zeros(5)), &["over 4 ways"]);
    assert_refused(of_reply(chain_of_definitions(5000)), &["2048 levels"]);
    assert_refused(of_reply(doubling_combinations(40)), &["multiply out"]);
    assert!(vocabulary.constraint_for(&shape(Gemma, chain_of_definitions(5000))).is_ok());
    let huge = json!({"description": "a".repeat(1 << 20)});
    assert_refused(vocabulary.constraint_for(&shape(Tagged, huge)), &["the tool \"f\"", "limits"]);
}

#[test]
fn a_schema_that_would_take_long_to_compile_is_left_to_the_model_or_refused() {
    let object =
        |count: usize| json!({"properties": Value::from_iter((0..count).map(|at| (format!("p{at}"), json!({}))))});
    let days = json!({"properties": {"days": {"type": "integer", "maximum": 7}}, "required": ["days"]});
    let vocabulary = Vocabulary::new(Arc::new(tokenizer(CHATML)));
    let of_reply = |schema| vocabulary.constraint_for(&Shape { schema: Some(schema), ..Shape::default() });
    for costly in [
        object(3000),
        json!({"required": Vec::from_iter((0..3000).map(|at| at.to_string()))}),
        with(object(200), json!({"minProperties": 1, "additionalProperties": false})),
    ] {
        assert_refused(of_reply(costly.clone()), &["too many members", "20000"]);
        for format in [Tagged, Elements, Gemma] {
            let mut shape = shape(format, days.clone());
            shape.calls.as_mut().unwrap().tools.push(Tool { name: "g".into(), parameters: costly.clone() });
            assert_eq!(shape.with_safe_schemas().unwrap().calls.unwrap().tools[1].parameters, json!({}));
            assert!(allows(&shape, &call(format, 7)) && !allows(&shape, &call(format, 8)), "{format:?}");
        }
    }
    assert!(of_reply(object(500)).is_ok() && of_reply(json!({"enum": Vec::from_iter(0..20_000)})).is_ok());

    // The most tools, of an ordinary size, are all enforced. Of larger ones, as many are as the limit allows.
    for (members, enforced) in [(30, 512), (100, 165)] {
        let mut shape = shape(Tagged, object(members));
        let tools = &mut shape.calls.as_mut().unwrap().tools;
        tools.resize(512, tools[0].clone());
        let tools = shape.with_safe_schemas().unwrap().calls.unwrap().tools;
        assert_eq!(tools.iter().filter(|tool| tool.parameters == object(members)).count(), enforced);
    }
}
