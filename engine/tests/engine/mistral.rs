//! Mistral's families: their configs, their calls and thoughts, and the ids that their templates want.

use lanefuse_engine::architecture::QueryScale;
use lanefuse_engine::reply::CallFormat::{Mistral, MistralList};
use lanefuse_engine::reply::{CallFormat, Calls, Part, Shape, Tool};
use lanefuse_engine::text::{Message, Role, Thinking, ThoughtFormat, ToolCall};
use serde_json::{Value, json};

use crate::config::{attention, read};
use crate::export::{exported, numbered_model};
use crate::fixtures::*;
use crate::labels::{colours, tool_use};
use crate::replies::{is_allowed, parse, parts_of};

/// As the older Mistrals' templates do, this lists calls, insists on their ids, and writes the id after a result.
const LISTING: &str = r#"{% for m in messages %}
{%- if m.role == 'user' %}[INST]{{ m.content }}[/INST]
{%- elif m.role == 'tool' %}[RESULT]{{ m.content }} {{ m.tool_call_id }}[/RESULT]
{%- elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}
    {{- raise_exception('Nine') if c.id is not string or c.id | length != 9 }}
    {{- (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ']</s>' if loop.last else ', ' }}{% endfor %}
{%- else %}{{ m.content }}</s>{% endif %}{% endfor %}"#;

#[test]
fn windows_and_text_models_are_as_in_transformers() {
    let windows = |changes| Vec::from_iter(read(changes).unwrap().attentions().map(|shape| shape.window));
    assert_eq!(windows(json!({"model_type": "mistral"})), [Some(4096); 2]);
    assert_eq!(windows(json!({"model_type": "mistral", "sliding_window": null})), [None; 2]);
    let mixed = json!({"model_type": "ministral", "layer_types": ["full_attention", "sliding_attention"]});
    assert_eq!(windows(mixed), [None, Some(4096)]);

    for (inner, architecture) in [("mistral", "mistral3"), ("ministral3", "mistral3")] {
        // transformers writes the outer `true` even for a model with a head of its own.
        let text = with(config(), json!({"model_type": inner, "tie_word_embeddings": false}));
        let found = read(json!({"model_type": "mistral3", "tie_word_embeddings": true, "text_config": text})).unwrap();
        assert_eq!((found.family.name, found.nested, found.tied), (architecture, true, false));
    }
    assert_refused(
        read(json!({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}})),
        &["\"mistral4\""],
    );
    assert_refused(read(json!({"model_type": "ministral3", "is_causal": false})), &["is_causal"]);
}

#[test]
fn ministral3_keeps_its_query_scale_through_gguf() {
    let folder = numbered_model(json!({"model_type": "ministral3", "head_dim": 8}), 1.0);
    let file = exported(&folder, None, "f32").unwrap().open().unwrap();
    let (shape, scale) = (attention(file.config()), QueryScale { beta: 0.1, period: 16_384 });
    assert_eq!(shape.query_scale, Some(scale));
    assert!((shape.rope.magnitude() - 1.0).abs() < 1e-6);
    assert_eq!([16_383, 16_384, 32_767].map(|position| scale.at(position) > 1.069), [false, true, true]);
}

fn shape_of(format: CallFormat, parallel: bool) -> Shape {
    let parameters = json!({"properties": {"a": {"type": "string"}}, "additionalProperties": false});
    let tools = ["f", "f2"].map(|name| Tool { name: name.into(), parameters: parameters.clone() }).into();
    let calls = Some(Calls { format, tools, required: false, parallel });
    Shape { thinking: Thinking::Maybe(ThoughtFormat::Brackets), calls, schema: None }
}

#[test]
fn thoughts_text_and_calls_come_apart_with_or_without_ids() {
    let expected = [
        Part::Reasoning("Hm".into()),
        Part::Content("So [1].".into()),
        Part::Call("f".into()),
        Part::Arguments(r#"{"a": "}],[ARGS]"}"#.into()),
        Part::Call("f2".into()),
        Part::Arguments("{}".into()),
    ];
    for (format, calls) in [
        (Mistral, r#"[TOOL_CALLS]f[ARGS]{"a": "}],[ARGS]"}[TOOL_CALLS]f2[CALL_ID]abc123XYZ[ARGS]{}"#),
        (
            MistralList,
            r#"[TOOL_CALLS] [{"name": "f", "arguments": {"a": "}],[ARGS]"}, "id": "abc123XYZ"}, {"name": "f2", "arguments": {}}]"#,
        ),
    ] {
        assert_eq!(parts_of(&shape_of(format, true), &format!("[THINK]Hm[/THINK]So [1].{calls}")), expected);
        assert_eq!(parts_of(&shape_of(format, true), calls), expected[2..]);
        assert_eq!(parts_of(&shape_of(format, true), "So [1]."), expected[1..2]);
        assert!(!is_allowed(&shape_of(format, false), calls), "only one call");
        for (right, wrong) in [("f2", "g"), (r#""a""#, r#""b""#), ("abc123XYZ", "abc")] {
            assert!(!is_allowed(&shape_of(format, true), &calls.replace(right, wrong)), "{format:?} {wrong}");
        }
        let mention = "[TOOL_CALLS][g] is a mark";
        let parts = parse(&shape_of(format, true), mention.chars().map(String::from));
        assert_eq!(parts, [Part::Content(mention.into())]);
    }
}

#[test]
fn calls_are_numbered_if_the_template_rejects_their_ids() {
    let tokenizer = tokenizer(LISTING);
    let template = tokenizer.template().unwrap();
    assert_eq!(CallFormat::of(template).unwrap(), MistralList);
    let ids_in_text = |ids: [Option<&str>; 2]| {
        let mut messages = vec![Message::new(Role::User, "?"), Message::new(Role::Assistant, "")];
        for id in ids.map(|id| id.map(String::from)) {
            messages[1].tool_calls.push(ToolCall { id: id.clone(), name: "f".into(), arguments: json!({}) });
            // The results come in the opposite order.
            messages.insert(2, Message::new(Role::Tool, "3"));
            messages[2].tool_call_id = id;
        }
        let text = template.render_history(&messages.into(), true).unwrap();
        let words = text.split(|character: char| !character.is_alphanumeric());
        Vec::from_iter(words.filter_map(|word| word.parse::<u32>().ok().filter(|_| word.len() == 9)))
    };
    assert_eq!(ids_in_text([Some("call_a"), Some("call_b")]), [1, 2, 2, 1]);
    assert_eq!(ids_in_text([None, None]), [1, 2, 1, 2]);
    assert_eq!(ids_in_text([Some("000000007"), Some("000000008")]), [7, 8, 8, 7]);
}

#[test]
fn of_several_results_only_the_last_leads_to_a_reply() {
    let (tokenizer, call) = (tokenizer(LISTING), json!({"function": {"name": "f", "arguments": {}}}));
    let row = json!({"messages": [
        {"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call, call]},
        {"role": "tool", "content": "1"}, {"role": "tool", "content": "2"}, {"role": "assistant", "content": "3"},
    ]});
    let call = |number| format!(r#"{{"name": "f", "arguments": {{}}, "id": "00000000{number}"}}"#);
    let calls = format!("[TOOL_CALLS][{}, {}]</s>", call(1), call(2));
    assert_eq!(learnt(&tokenizer, &load(&tokenizer, &[row]).unwrap()), [&calls, "3</s>"]);
}

/// As Mistral-Nemo's template does, this writes the tools before the user's latest turn, and the system prompt only into a
/// user's turn that is the last message.
const MOVING: &str = r"{% set questions = messages | selectattr('role', 'eq', 'user') | list %}{% for m in messages %}
{%- if m.role == 'user' %}{{ '[TOOLS]' if tools and m == questions[-1] else '' }}[INST]
    {{- messages[0].content ~ ': ' if loop.last and messages[0].role == 'system' else '' }}{{ m.content }}[/INST]
{%- elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]
{%- elif m.role == 'assistant' %}{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}</s>
{%- endif %}{% endfor %}";

#[test]
fn where_a_template_moves_the_system_prompt_or_the_tools_each_reply_follows_its_own_prompt() {
    let tokenizer = tokenizer(MOVING);
    let check = |row: &Value, expected: &[&str]| {
        let dataset = load(&tokenizer, std::slice::from_ref(row)).unwrap();
        let rows = dataset.examples.iter().map(|row| row.preview(&tokenizer, "«", "»").unwrap());
        assert_eq!(Vec::from_iter(rows), expected);
        assert_eq!(dataset.report.conversations_split, usize::from(expected.len() > 1));
        dataset.report.system_left_out
    };
    let mut row = colours();
    let rows =
        ["[INST]Be brief: One?[/INST]«Red</s>»", "[INST]One?[/INST]Red</s>[INST]Be brief: Two?[/INST]«Blue</s>»"];
    assert_eq!(check(&row, &rows), 0);
    row["messages"][2]["weight"] = json!(0);
    check(&row, &rows[1..]);
    let mut row = colours();
    row["messages"].as_array_mut().unwrap().remove(0);
    check(&row, &["[INST]One?[/INST]«Red</s>»[INST]Two?[/INST]«Blue</s>»"]);

    let mut row = tool_use();
    let first = "[TOOLS][INST]1+2?[/INST]«add</s>»[RESULT]3[/RESULT]«3</s>»";
    check(&row, &[first]);
    let mut instructed = row.clone();
    instructed["system"] = json!("Add");
    let rows = [
        "[TOOLS][INST]Add: 1+2?[/INST]«add</s>»",
        "[TOOLS][INST]Add\\n\n\\n\n1+2?[/INST]add</s>[RESULT]3[/RESULT]«3</s>»",
    ];
    assert_eq!(check(&instructed, &rows), 0);
    let more = [json!({"role": "user", "content": "Sure?"}), json!({"role": "assistant", "content": "Yes"})];
    row["messages"].as_array_mut().unwrap().extend(more);
    check(&row, &[first, "[INST]1+2?[/INST]add</s>[RESULT]3[/RESULT]3</s>[TOOLS][INST]Sure?[/INST]«Yes</s>»"]);
}

#[test]
fn a_system_prompt_that_the_template_drops_is_moved_into_a_turn_of_the_users() {
    let mut call = Message::new(Role::Assistant, "");
    call.tool_calls.push(ToolCall { id: None, name: "f".into(), arguments: json!({}) });
    let turns = [(Role::System, "Rule"), (Role::User, "1"), (Role::Assistant, "2"), (Role::User, "3")];
    let turns = turns.map(|(role, text)| Message::new(role, text));
    let history = Vec::from_iter(turns.into_iter().chain([call, Message::new(Role::Tool, "4")])).into();
    for (source, questions) in [
        (MOVING.into(), "[INST]1[/INST]2</s>[INST]Rule\n\n3[/INST]"),
        // This one never writes it, and the next one rewrites it.
        (MOVING.replace("loop.last", "false"), "[INST]Rule\n\n1[/INST]2</s>[INST]3[/INST]"),
        (format!("{{{{ messages[0].content | replace('R', 'r') }}}}{MOVING}"), "rule[INST]1[/INST]2</s>[INST]3[/INST]"),
    ] {
        let prompt = tokenizer(&source).template().unwrap().render_history(&history, true).unwrap();
        assert_eq!(prompt, format!("{questions}f</s>[RESULT]4[/RESULT]"));
    }
}
