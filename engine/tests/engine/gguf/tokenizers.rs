//! Tokenizers from metadata. `ci/peers` compares them with llama.cpp's.

use lanefuse_engine::text::{Conversation, Message, Role, Tokenizer};

use super::*;

/// The tiny model's tokenizer, with changes to the keys that start with `tokenizer.ggml.`.
fn changed(changes: Value) -> Result<Tokenizer> {
    let changes = changes.as_object().unwrap().iter().map(|(key, to)| (format!("tokenizer.ggml.{key}"), to.clone()));
    Gguf::tiny().with(changes.collect()).open()?.tokenizer()
}

fn hello() -> Conversation {
    Conversation { messages: vec![Message::new(Role::User, "Hello")], tools: Vec::new() }
}

#[test]
fn an_exported_tokenizer_reads_back_as_it_was() {
    let (found, expected) = (changed(json!({})).unwrap(), tokenizer(CHATML));
    let text = "<think> Red\0  é€</s>\r\n";
    let ids = found.encode(text).unwrap();
    assert_eq!((&ids, found.decode(&ids).unwrap()), (&expected.encode(text).unwrap(), text.into()));
    assert_eq!(found.encode_prompt(&hello()).unwrap(), expected.encode_prompt(&hello()).unwrap());
    // Padding rows are no tokens.
    assert_eq!((found.vocabulary(), found.decode(&[287]).unwrap()), (expected.vocabulary(), String::new()));
    let stops = found.decode(found.stop_tokens()).unwrap();
    assert_eq!(stops, "</s><|im_end|><|eot_id|><|eom_id|><end_of_turn>");
}

#[test]
fn each_rule_splits_in_its_own_way() {
    let tokens = ["1", "2", "3", "4", "Ġ", "12", "34", "Ġ1", "123"];
    for (rule, expected) in [
        ("gpt-2", &[5, 6, 7][..]),
        ("smollm", &[0, 1, 2, 3, 4, 0]),
        ("deepseek-r1-qwen", &[0, 1, 2, 3, 4, 0]),
        ("llama3", &[8, 3, 4, 0]),
    ] {
        let changes = json!({"pre": rule, "tokens": tokens, "token_type": null, "merges": ["1 2", "3 4", "Ġ 1"]});
        assert_eq!(changed(changes).unwrap().encode("1234 1").unwrap(), expected, "{rule}");
    }
}

#[test]
fn text_and_conversations_open_with_one_bos() {
    for changes in [json!({"add_bos_token": true}), json!({"add_bos_token": null, "pre": "llama-bpe"})] {
        let tokenizer = changed(changes).unwrap();
        assert_eq!([tokenizer.encode("a").unwrap(), tokenizer.encode("<s>a").unwrap()], [[258, 97]; 2]);
        assert_eq!(tokenizer.encode_rendered("a").unwrap(), [97]);
        assert_eq!(tokenizer.encode_prompt(&hello()).unwrap()[..2], [258, 260]);
        let writes_bos = tokenizer.template().unwrap().with_source(LLAMA);
        assert!(writes_bos.render(&hello()).unwrap().starts_with("<s><|start_header_id|>"));
    }
}

#[test]
fn sentence_piece_joins_by_score_and_falls_back_to_bytes() {
    let tokenizer = changed(json!({
        "model": "llama", "merges": null, "add_bos_token": null, "bos_token_id": null, "eos_token_id": null,
        "tokens": ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a", "ab"],
        "token_type": [2, 3, 3, 6, 6, 1, 1, 1, 1, 1],
        "scores": [0.0, 0.0, 0.0, 0.0, 0.0, -5.0, -6.0, -7.0, -2.0, -1.0],
    }))
    .unwrap();
    assert_eq!(tokenizer.encode("ab aé</s>a").unwrap(), [1, 5, 9, 8, 3, 4, 2, 8]);
    assert_eq!(tokenizer.decode(&[5, 9, 8, 3, 4]).unwrap(), "ab aé");
}

#[test]
fn only_qwen35_keeps_a_combining_mark_with_its_letter() {
    // U+0301 is the bytes CC 81, which are spelt "Ì" and "ģ".
    for (rule, expected) in [("qwen2", &[0, 1, 2][..]), ("qwen35", &[3, 2])] {
        let changes = json!({"pre": rule, "tokens": ["e", "Ì", "ģ", "eÌ"], "token_type": null, "merges": ["e Ì"]});
        assert_eq!(changed(changes).unwrap().encode("e\u{301}").unwrap(), expected, "{rule}");
    }
}

#[test]
fn gemma4_joins_by_rank_within_lines_and_ends_at_its_own_tokens() {
    let tokenizer = changed(json!({
        "model": "gemma4", "pre": null, "add_bos_token": false, "bos_token_id": 1, "eos_token_id": 0, "eot_token_id": null,
        "tokens": ["<eos>", "<bos>", "<turn|>", "<|tool_response>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "\n", "▁a", "a▁",
                   "\n\n", "a\n"],
        "token_type": [3, 3, 3, 4, 1, 6, 6, 1, 1, 1, 1, 1, 1, 1],
        "merges": ["a \n", "▁ a", "a ▁", "\n \n"],
    }))
    .unwrap();
    let ids = tokenizer.encode("a aa\n\né<turn|>").unwrap();
    assert_eq!(ids, [1, 8, 10, 8, 12, 5, 6, 2]);
    assert_eq!(tokenizer.decode(&ids[2..]).unwrap(), " aa\n\né<turn|>");
    assert_eq!(tokenizer.stop_tokens(), [0, 2, 3]);
}

#[test]
fn an_unknown_or_damaged_tokenizer_is_refused() {
    for (changes, part) in [
        (json!({"pre": "viking"}), "\"viking\""),
        (json!({"pre": null}), "tokenizer.ggml.pre"),
        (json!({"model": "t5"}), "\"t5\""),
        (json!({"model": "none"}), "no tokenizer"),
        (json!({"merges": ["<|start_header_id|> <|end_header_id|>"]}), "merge 0"),
        (json!({"token_type": [1]}), "1 values for 288 tokens"),
        (json!({"tokens": ["a", "a"], "token_type": null}), "tokens 0 and 1"),
        (json!({"tokens": vec!["a"; 289]}), "288 rows"),
        (json!({"model": "llama", "tokens": ["a".repeat(257)], "token_type": null}), "limit is 256"),
    ] {
        assert_refused(changed(changes), &["tiny.gguf", part]);
    }
}
