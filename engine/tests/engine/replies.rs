//! Thoughts, tool calls and schemas: the grammar that a model is kept to, and the parser of what it writes.

use std::sync::Arc;

use lanefuse_engine::generate::{Finish, Request, Vocabulary};
use lanefuse_engine::reply::*;
use lanefuse_engine::text::{Message, Role, Thinking, ThoughtFormat};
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
pub fn parse(shape: &Shape, pieces: impl IntoIterator<Item = String>) -> Vec<Part> {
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

pub fn is_allowed(shape: &Shape, reply: &str) -> bool {
    let tokenizer = Arc::new(tokenizer(CHATML));
    let mut constraint = Vocabulary::new(tokenizer.clone()).constraint(shape.grammar().unwrap().unwrap()).unwrap();
    let tokens = tokenizer.encode_rendered(reply).unwrap();
    tokens.into_iter().all(|token| constraint.try_push(token).unwrap()) && constraint.may_end().unwrap()
}

/// The parts of a reply that passes its grammar, and comes apart alike wherever it is split.
pub fn parts_of(shape: &Shape, reply: &str) -> Vec<Part> {
    assert!(is_allowed(shape, reply), "{reply:?}");
    let parts = parse(shape, reply.chars().map(String::from));
    for (at, _) in reply.char_indices() {
        assert_eq!(parse(shape, [reply[..at].into(), reply[at..].into()]), parts, "{reply:?} at {at}");
    }
    parts
}

#[test]
fn replies_pass_their_grammar_and_come_apart_alike_wherever_they_are_split() {
    use CallFormat::{Bare, Tagged};
    let (no, maybe, open) = (Thinking::No, Thinking::Maybe(ThoughtFormat::Tags), Thinking::Open(ThoughtFormat::Tags));
    let arguments = r#"{"city": "a\"}b", "days": 2}"#;
    let tagged = format!("<tool_call>\n{{\"name\": \"weather_2\", \"arguments\": {arguments}}}\n</tool_call>");
    let bare = format!(r#"{{"name": "weather_2", "parameters": {arguments}}}"#);
    let call = || vec![Part::Call("weather_2".into()), Part::Arguments(arguments.into())];
    let (thought, text) =
        (|text: &str| vec![Part::Reasoning(text.into())], |text: &str| vec![Part::Content(text.into())]);
    let cases = [
        (maybe, Tagged, "1 < 2 <tool ".into(), text("1 < 2 <tool ")),
        (maybe, Tagged, "<think>\nHm, é\n</think>\n\nYes".into(), [thought("Hm, é"), text("Yes")].concat()),
        (maybe, Tagged, format!("<think>\n\n</think>\n\n{tagged}\n{tagged}"), [call(), call()].concat()),
        (
            open,
            Tagged,
            format!("A <tool_call>?</think>So.\n{tagged}"),
            [thought("A <tool_call>?"), text("So."), call()].concat(),
        ),
        (no, Tagged, tagged.clone(), call()),
        (no, Bare, bare.clone(), call()),
        (no, Bare, format!("<|python_tag|>{bare}"), call()),
        (no, Bare, r#" {"nation": 1}"#.into(), text(r#" {"nation": 1}"#)),
    ];
    for (thinking, format, reply, expected) in cases {
        assert_eq!(parts_of(&shape(thinking, format, false), &reply), expected, "{reply:?}");
    }
    for (format, call) in [(Tagged, &tagged), (Bare, &bare)] {
        for wrong in [call.replace("weather_2", "other"), call.replace(": 2", ": 8"), call[..call.len() - 1].into()] {
            assert!(!is_allowed(&shape(maybe, format, false), &wrong), "{wrong:?}");
        }
        assert!(is_allowed(&shape(maybe, format, true), &format!("<think>a</think>\n\n{call}")));
        assert!(!is_allowed(&shape(no, format, true), "Text"));
    }
}

#[test]
fn a_spent_budget_allows_only_the_end_of_the_thoughts_and_then_a_call() {
    let tokenizer = Arc::new(tokenizer(CHATML));
    let vocabulary = Vocabulary::new(tokenizer.clone());
    let (analysis, next) = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant");
    for (thoughts, calls, opening, closing, call) in [
        (ThoughtFormat::Tags, CallFormat::Tagged, "<think>", "\n</think>\n\n", "<tool_call>"),
        (ThoughtFormat::Channel, CallFormat::Gemma, "<|channel>thought", "\n<channel|>", "<|tool_call>call:weather"),
        (ThoughtFormat::Brackets, CallFormat::Mistral, "[THINK]", "[/THINK]", "[TOOL_CALLS]weather"),
        (ThoughtFormat::Harmony, CallFormat::Harmony, analysis, next, " to=functions.weather"),
    ] {
        for (thinking, opening) in [(Thinking::Maybe(thoughts), opening), (Thinking::Open(thoughts), "")] {
            let shape = shape(thinking, calls, true);
            let grammar = vocabulary.constraint_for(&shape).unwrap();
            let mut constraint = vocabulary.limit_thoughts(grammar, &shape, 3).unwrap().unwrap();
            // The third token of the thoughts is half a character.
            for (text, is_forced) in [(opening, false), ("abé", false), (closing, true), (call, false)] {
                for token in tokenizer.encode_rendered(text).unwrap() {
                    assert!(!is_forced || !constraint.try_push(b'?'.into()).unwrap(), "{thinking:?}");
                    assert!(constraint.try_push(token).unwrap(), "{thinking:?} in {text:?}");
                }
            }
        }
    }
}

#[test]
fn a_random_model_keeps_to_schemas_and_required_calls_with_or_without_a_draft() {
    let setup = setup();
    let vocabulary = Vocabulary::new(setup.tokenizer.clone());
    let mut shapes = [CallFormat::Tagged, CallFormat::Bare, CallFormat::Elements, CallFormat::Gemma]
        .map(|format| shape(Thinking::No, format, true))
        .to_vec();
    shapes.iter_mut().for_each(|shape| shape.calls.as_mut().unwrap().parallel = false);
    shapes.push(Shape { schema: Some(parameters()), ..Shape::default() });
    for (seed, shape) in (0..10).zip(shapes.iter().cycle()) {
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
    assert_eq!(format("<tool_call><function={{ c.function.name }}>").unwrap(), CallFormat::Elements);
    assert_eq!(format("<|tool_call>call:{{ c.function.name }}{}").unwrap(), CallFormat::Gemma);
    assert_refused(format("<function={{ c.function.name }}>"), &["supported formats"]);
}

#[test]
fn a_reply_that_the_client_began_goes_on_inside_or_after_its_thoughts() {
    use Thinking::{Maybe, No, Open};
    use ThoughtFormat::{Channel, Tags};
    for (before, thought, content, added, after) in [
        (Open(Tags), None, "It is", "\n</think>\n\nIt is", No),
        (Open(Tags), Some("Hm, "), "", "Hm, ", Open(Tags)),
        (Open(Tags), None, "<think>\nHm", "Hm", Open(Tags)),
        (Maybe(Tags), None, "<think>\n\n</think>\n\n", "<think>\n\n</think>\n\n", No),
        (Maybe(Tags), None, " It is", " It is", No),
        (Maybe(Tags), None, "", "", Maybe(Tags)),
        (Maybe(Channel), Some("Hm"), "It is", "<|channel>thought\nHm\n<channel|>It is", No),
        (No, None, "It is", "It is", No),
    ] {
        let (mut begun, mut prompt) = (Message::new(Role::Assistant, content), String::new());
        begun.reasoning_content = thought.map(String::from);
        assert_eq!((before.begin(&begun, &mut prompt), prompt.as_str()), (after, added));
    }
}
