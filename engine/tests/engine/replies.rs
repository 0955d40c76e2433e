//! Thoughts, tool calls and schemas: the grammar that a model is kept to, and the parser of what it writes.

use lanefuse_engine::generate::{Finish, Request, Vocabulary};
use lanefuse_engine::reply::*;
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::scheduler::{run, sampler, setup};

fn parameters() -> Value {
    json!({
        "properties": {"city": {"enum": ["Köln", "a\"}b"]}, "days": {"type": "integer", "minimum": 1, "maximum": 7}},
        "required": ["city", "days"], "additionalProperties": false, "type": "object",
    })
}

fn shape(thinking: Thinking, format: CallFormat, required: bool) -> Shape {
    let tools = ["weather", "weather_2"].map(|name| Tool { name: name.into(), parameters: parameters() }).into();
    Shape { thinking, calls: Some(Calls { format, tools, required, parallel: true }), schema: None }
}

/// The parts, with neighbours of one kind joined.
fn parse(shape: &Shape, pieces: impl IntoIterator<Item = String>) -> Vec<Part> {
    let mut parser = Parser::new(shape);
    let mut parts = Vec::from_iter(pieces.into_iter().flat_map(|piece| parser.push(&piece)));
    parts.extend(parser.finish());
    parts.dedup_by(|next, last| match (last, next) {
        (Part::Reasoning(last), Part::Reasoning(next))
        | (Part::Content(last), Part::Content(next))
        | (Part::Arguments(last), Part::Arguments(next)) => {
            *last += next;
            true
        }
        _ => false,
    });
    parts
}

#[test]
fn replies_pass_their_grammar_and_come_apart_alike_wherever_they_are_split() {
    use CallFormat::{Bare, Tagged};
    use Thinking::{Maybe, No, Open};
    let arguments = r#"{"city": "a\"}b", "days": 2}"#;
    let tagged = format!("<tool_call>\n{{\"name\": \"weather_2\", \"arguments\": {arguments}}}\n</tool_call>");
    let bare = format!(r#"{{"name": "weather_2", "parameters": {arguments}}}"#);
    let call = || vec![Part::Call("weather_2".into()), Part::Arguments(arguments.into())];
    let (thought, text) =
        (|text: &str| vec![Part::Reasoning(text.into())], |text: &str| vec![Part::Content(text.into())]);
    let cases = [
        (Maybe, Tagged, "1 < 2 <tool ".into(), text("1 < 2 <tool ")),
        (Maybe, Tagged, "<think>\nHm, é\n</think>\n\nYes".into(), [thought("Hm, é"), text("Yes")].concat()),
        (Maybe, Tagged, format!("<think>\n\n</think>\n\n{tagged}\n{tagged}"), [call(), call()].concat()),
        (
            Open,
            Tagged,
            format!("A <tool_call>?</think>So.\n{tagged}"),
            [thought("A <tool_call>?"), text("So."), call()].concat(),
        ),
        (No, Tagged, tagged.clone(), call()),
        (No, Bare, bare.clone(), call()),
        (No, Bare, format!("<|python_tag|>{bare}"), call()),
        (No, Bare, r#" {"nation": 1}"#.into(), text(r#" {"nation": 1}"#)),
    ];
    let setup = setup();
    let vocabulary = Vocabulary::new(setup.tokenizer.clone());
    let is_allowed = |shape: &Shape, reply: &str| {
        let mut constraint = vocabulary.constraint(shape.grammar().unwrap().unwrap()).unwrap();
        let tokens = setup.tokenizer.encode_rendered(reply).unwrap();
        tokens.into_iter().all(|token| constraint.try_push(token).unwrap()) && constraint.may_end().unwrap()
    };
    for (thinking, format, reply, expected) in cases {
        let shape = shape(thinking, format, false);
        assert!(is_allowed(&shape, &reply), "{reply:?}");
        assert_eq!(parse(&shape, reply.chars().map(String::from)), expected, "{reply:?}");
        for (at, _) in reply.char_indices() {
            assert_eq!(parse(&shape, [reply[..at].into(), reply[at..].into()]), expected, "{reply:?} at {at}");
        }
    }
    for (format, call) in [(Tagged, &tagged), (Bare, &bare)] {
        for wrong in [call.replace("weather_2", "other"), call.replace(": 2", ": 8"), call[..call.len() - 1].into()] {
            assert!(!is_allowed(&shape(Maybe, format, false), &wrong), "{wrong:?}");
        }
        assert!(is_allowed(&shape(Maybe, format, true), &format!("<think>a</think>\n\n{call}")));
        assert!(!is_allowed(&shape(No, format, true), "Text"));
    }
}

#[test]
fn a_random_model_keeps_to_schemas_and_required_calls_with_or_without_a_draft() {
    let setup = setup();
    let vocabulary = Vocabulary::new(setup.tokenizer.clone());
    let mut shapes = [CallFormat::Tagged, CallFormat::Bare].map(|format| shape(Thinking::No, format, true)).to_vec();
    shapes.iter_mut().for_each(|shape| shape.calls.as_mut().unwrap().parallel = false);
    shapes.push(Shape { schema: Some(parameters()), ..Shape::default() });
    for (seed, shape) in (0..6).zip(shapes.iter().cycle()) {
        let [reply, drafted] = [None, Some(&setup.model)].map(|draft| {
            let constraint = Some(vocabulary.constraint(shape.grammar().unwrap().unwrap()).unwrap());
            run(&mut setup.scheduler(1, draft), Request { constraint, ..Request::new(vec![1], 250, sampler(seed)) })
        });
        assert_eq!((&reply.tokens, reply.outcome.unwrap().finish), (&drafted.tokens, Finish::End));
        let parts = parse(shape, [reply.text]);
        let ([Part::Call(_), Part::Arguments(text)] | [Part::Content(text)]) = &parts[..] else { panic!("{parts:?}") };
        let value: Value = serde_json::from_str(text).unwrap();
        assert!(value["city"].is_string() && (1..=7).contains(&value["days"].as_i64().unwrap()), "{value}");
    }
}

#[test]
fn schemas_that_cannot_be_enforced_are_refused_by_name() {
    let vocabulary = Vocabulary::new(setup().tokenizer);
    let compile =
        |schema| vocabulary.constraint(Shape { schema: Some(schema), ..Shape::default() }.grammar()?.unwrap());
    let nested =
        |levels| (1..levels).fold(json!({"type": "null"}), |items, _| json!({"type": "array", "items": items}));
    assert!(compile(nested(MAX_SCHEMA_DEPTH)).is_ok());
    assert_refused(compile(nested(MAX_SCHEMA_DEPTH + 1)), &["65 levels"]);
    assert_refused(compile(json!({"type": "array", "uniqueItems": true})), &["uniqueItems"]);
    assert_refused(compile(json!({"$ref": "other.json"})), &["other.json"]);
    assert_refused(compile(json!({"$ref": "#"})), &["schema"]);
    assert_refused(compile(json!("object")), &["must be an object"]);
}

#[test]
fn a_template_shows_its_call_format() {
    let format = |call: &str| {
        let source = CHATML.replace("<call>{{ c.function | tojson }}</call>", call);
        CallFormat::of(tokenizer(&source).template().unwrap())
    };
    assert_eq!(format("<tool_call>{{ c.function | tojson }}</tool_call>").unwrap(), CallFormat::Tagged);
    assert_eq!(format("{{ {'name': c.function.name, 'parameters': {} } | tojson }}").unwrap(), CallFormat::Bare);
    assert_refused(format("<tool_call><function={{ c.function.name }}>"), &["supported formats"]);
}
