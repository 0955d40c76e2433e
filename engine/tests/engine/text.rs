//! The tokenizer, and templates' Python habits.

use lanefuse::internal::Random;
use lanefuse_engine::Result;
use lanefuse_engine::text::{Conversation, Encoded};
use serde_json::json;

use crate::fixtures::*;

fn render(source: &str) -> Result<String> {
    let tools = vec![json!({"z": "<é&'😀>", "a": [1, 2.0, 1e-5, true, null], "e": {}})];
    tokenizer(source).template()?.render(&Conversation { messages: Vec::new(), tools })
}

#[test]
fn tojson_writes_what_python_does() {
    let cases = [
        ("tools[0] | tojson", r#"{"z": "<é&'😀>", "a": [1, 2.0, 1e-05, true, null], "e": {}}"#),
        ("tools[0].z | tojson(ensure_ascii=True)", r#""<\u00e9&'\ud83d\ude00>""#),
        ("{'b': 1, 'a': [2, 3]} | tojson(separators=(',', ':'), sort_keys=true)", r#"{"a":[2,3],"b":1}"#),
        ("{'a': [1], 'b': []} | tojson(indent=2)", "{\n  \"a\": [\n    1\n  ],\n  \"b\": []\n}"),
    ];
    for (expression, expected) in cases {
        assert_eq!(render(&format!("{{{{ {expression} }}}}")).unwrap(), expected);
    }
}

#[test]
fn values_are_printed_as_python_prints_them() {
    let expected = r#"{'z': "<é&'😀>", 'a': [1, 2.0, 1e-05, True, None], 'e': {}}"#;
    assert_eq!(render("{{ tools[0] }}").unwrap(), expected);
    assert_eq!(render(r"{{ ['a\n', 'b'] | upper }} {{ 1e22 | string }}").unwrap(), r"['A\N', 'B'] 1e+22");
}

#[test]
fn transformers_additions_work() {
    assert_eq!(render("a\r\n  {% generation %}\r\nb {%- endgeneration -%} {{ eos_token }}").unwrap(), "a\nb</s>");
    assert!(render("{{ strftime_now('%Y') }}").unwrap().parse::<u32>().unwrap() >= 2025);
    assert_refused(render("\n{{ raise_exception('Roles must alternate') }}"), &["line 2", "Roles must alternate"]);
    assert_refused(render("{% if %}"), &["chat template", "line 1"]);
}

#[test]
fn a_character_split_over_tokens_is_streamed_once() {
    let tokenizer = tokenizer(CHATML);
    let mut stream = tokenizer.stream(&[u32::from(b'a')]);
    let pieces = [0x35, 0xE2, 0x82, 0xAC, 287, 0x21, 0xE2].map(|id| stream.push(id).unwrap());
    assert_eq!(pieces, ["5", "", "", "€", "", "!", ""]);
    assert_eq!(stream.finish().unwrap(), "\u{fffd}");
}

#[test]
fn the_templates_end_token_stops_a_reply() {
    let tokenizer = tokenizer_with(json!({"chat_template": [{"name": "default", "template": LLAMA}]}));
    assert_eq!(tokenizer.decode(tokenizer.stop_tokens()).unwrap(), "</s><|eot_id|>");
}

#[test]
fn tokens_that_only_the_config_lists_are_whole() {
    let decoder = json!({"271": {"content": "<b>", "special": false}, "270": {"content": "<a>", "special": true}});
    let tokenizer = tokenizer_with(json!({"added_tokens_decoder": decoder, "additional_special_tokens": ["<c>"]}));
    assert_eq!(tokenizer.encode("<a><b><c>x").unwrap(), [270, 271, 272, 120]);
    assert!(load(&tokenizer, &[json!({"text": "ab"})]).unwrap().has_changed);
    assert!(!load(&tokenizer_with(json!({})), &[json!({"text": "ab"})]).unwrap().has_changed);
}

#[test]
fn a_long_text_has_the_same_tokens_a_window_at_a_time() {
    let (tokenizer, mut random) = (tokenizer(CHATML), Random::new(1));
    let pieces = [" Red", "ed", "e", "€", "😀😀", "\n\n", "  ", "<|im_end|>", "12345", "'s"];
    let mixed = String::from_iter((0..100_000).map(|_| pieces[random.range(0..pieces.len())]));
    for text in [mixed, "ed".repeat(150_000), "\u{10000}".repeat(70_000), " ".repeat(300_000)] {
        let whole = tokenizer.encode(&text).unwrap();
        assert!(tokenizer.encode_within(&text, true, whole.len()).unwrap() == Encoded::Whole(whole.clone()));
        let Encoded::TooLong(estimate) = tokenizer.encode_within(&text, true, 100).unwrap() else {
            panic!("it was read whole")
        };
        assert!(estimate.abs_diff(whole.len()) < whole.len() / 10);
    }
}
