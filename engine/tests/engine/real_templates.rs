//! The real templates of Qwen, Llama and Gemma, from the folder that `LANEFUSE_TRL_TEMPLATES` names: `chat_templates`
//! in an installed trl package. Without that variable, these tests are skipped.

use std::path::Path;
use std::{env, fs};

use lanefuse_engine::text::{Message, Role, Tokenizer};
use serde_json::json;

use crate::fixtures::*;
use crate::labels::{colours, tool_use};

fn real(name: &str) -> Option<Tokenizer> {
    let Some(folder) = env::var_os("LANEFUSE_TRL_TEMPLATES") else {
        eprintln!("skipped: LANEFUSE_TRL_TEMPLATES is not set");
        return None;
    };
    Some(tokenizer(&fs::read_to_string(Path::new(&folder).join(format!("{name}.jinja"))).unwrap()))
}

#[test]
fn replies_are_labelled_and_prompts_match_the_training_text() {
    let qwen = ["qwen2", "qwen2_5", "qwen3", "qwen3_training", "qwen3_instruct_2507", "qwen3_thinking_2507", "smollm2"];
    let llama = ["llama3", "llama3_1", "llama3_2"];
    for (names, end) in [(&qwen[..], "<|im_end|>"), (&llama, "<|eot_id|>"), (&["gemma3"], "<end_of_turn>")] {
        for name in names {
            let Some(tokenizer) = real(name) else { return };
            let dataset = load(&tokenizer, &[colours()]).unwrap();
            assert_eq!(learnt(&tokenizer, &dataset), [format!("Red{end}"), format!("Blue{end}")], "{name}");
            let question = vec![Message::new(Role::System, "Be brief"), Message::new(Role::User, "One?")].into();
            let template = dataset.template.unwrap().with_variable("enable_thinking", &json!(false));
            let prompt = template.render_prompt(&question).unwrap();
            assert!(tokenizer.decode(&dataset.examples[0].tokens).unwrap().starts_with(&(prompt + "Red")), "{name}");
        }
    }
}

#[test]
fn tool_calls_and_reasoning() {
    let (Some(qwen), Some(llama)) = (real("qwen3"), real("llama3_1")) else { return };
    let call = r#"{"name": "add", "parameters": {"b": 1, "a": 2}}<|eot_id|>"#;
    assert_eq!(learnt(&llama, &load(&llama, &[tool_use()]).unwrap()), [call, "3<|eot_id|>"]);

    let mut row = tool_use();
    row["messages"][3]["reasoning_content"] = json!("Easy");
    let call = "<tool_call>\n{\"name\": \"add\", \"arguments\": {\"b\": 1, \"a\": 2}}\n</tool_call><|im_end|>";
    assert_eq!(learnt(&qwen, &load(&qwen, &[row]).unwrap()), [call, "<think>\nEasy\n</think>\n\n3<|im_end|>"]);
}

#[test]
fn a_template_that_rejects_a_row_says_why() {
    let Some(gemma) = real("gemma") else { return };
    assert_refused(load(&gemma, &[colours()]), &["line 1", "System role"]);
}

#[test]
fn tool_call_formats_are_recognised() {
    use lanefuse_engine::reply::CallFormat::{self, Bare, Tagged};
    let known = [("qwen2_5", Tagged), ("qwen3", Tagged), ("llama3_1", Bare), ("llama3_2", Bare)];
    let unknown = ["qwen3_coder", "gemma3", "smollm2"].map(|name| (name, None));
    for (name, format) in known.map(|(name, format)| (name, Some(format))).into_iter().chain(unknown) {
        let Some(tokenizer) = real(name) else { return };
        assert_eq!(CallFormat::of(tokenizer.template().unwrap()).ok(), format, "{name}");
    }
}
