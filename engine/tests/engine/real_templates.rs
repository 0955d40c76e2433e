//! The real templates of Qwen, Llama and Gemma, from the folder that `LANEFUSE_TRL_TEMPLATES` names: `chat_templates`
//! in an installed trl package. `ci/test` installs that, and runs these tests with `--ignored`.

use std::path::Path;
use std::{env, fs};

use lanefuse_engine::formats::ModelFolder;
use lanefuse_engine::reply::{Thinking, ThoughtFormat};
use lanefuse_engine::text::{Message, Role, Tokenizer};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::labels::{colours, tool_use};

const QWEN_ELEMENTS: [&str; 7] =
    ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_6_v2", "qwen3_8", "qwen3_coder", "qwen3_coder_next"];
const GEMMA4: [&str; 6] = ["gemma4", "gemma4_v2", "gemma4_v5", "gemma4_v6", "gemma4_v9", "gemma4_v10"];

fn real(name: &str) -> Tokenizer {
    let folder = env::var_os("LANEFUSE_TRL_TEMPLATES").expect("LANEFUSE_TRL_TEMPLATES must name trl's chat_templates");
    let source = fs::read_to_string(Path::new(&folder).join(format!("{name}.jinja"))).unwrap();
    if name.starts_with("gemma4") { gemma4_tokenizer(&source) } else { tokenizer(&source) }
}

/// With Gemma 4's tokens in the place of others, and the end tokens that its settings list.
fn gemma4_tokenizer(template: &str) -> Tokenizer {
    let folder = model_folder(json!({"chat_template": template}));
    let path = folder.path().join("tokenizer.json");
    let mut definition: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
    let marks = ["<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>", "<|channel>", "<channel|>", "<|\"|>"];
    marks.iter().enumerate().for_each(|(at, mark)| definition["added_tokens"][2 + at]["content"] = json!(mark));
    write_json(path, &definition);
    write_json(folder.path().join("generation_config.json"), &json!({"eos_token_id": [259, 261, 262]}));
    ModelFolder::open(folder.path()).unwrap().tokenizer().unwrap()
}

#[test]
#[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
fn replies_are_labelled_and_prompts_match_the_training_text() {
    let qwen = ["qwen2", "qwen2_5", "qwen3", "qwen3_training", "qwen3_instruct_2507", "qwen3_thinking_2507", "smollm2"];
    let llama = ["llama3", "llama3_1", "llama3_2"];
    let qwen = [&qwen[..], &QWEN_ELEMENTS].concat();
    let families =
        [(&qwen[..], "<|im_end|>"), (&llama, "<|eot_id|>"), (&["gemma3"], "<end_of_turn>"), (&GEMMA4, "<turn|>")];
    for (names, end) in families {
        for name in names {
            let tokenizer = real(name);
            let dataset = load(&tokenizer, &[colours()]).unwrap();
            assert_eq!(learnt(&tokenizer, &dataset), [format!("Red{end}"), format!("Blue{end}")], "{name}");
            let question = vec![Message::new(Role::System, "Be brief"), Message::new(Role::User, "One?")].into();
            let prompt = dataset.template.unwrap().render_prompt(&question).unwrap();
            assert!(tokenizer.decode(&dataset.examples[0].tokens).unwrap().starts_with(&(prompt + "Red")), "{name}");
        }
    }
}

#[test]
#[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
fn tool_calls_and_reasoning() {
    let (qwen, llama) = (real("qwen3"), real("llama3_1"));
    let call = r#"{"name": "add", "parameters": {"b": 1, "a": 2}}<|eot_id|>"#;
    assert_eq!(learnt(&llama, &load(&llama, &[tool_use()]).unwrap()), [call, "3<|eot_id|>"]);

    let mut row = tool_use();
    row["messages"][3]["reasoning_content"] = json!("Easy");
    let call = "<tool_call>\n{\"name\": \"add\", \"arguments\": {\"b\": 1, \"a\": 2}}\n</tool_call><|im_end|>";
    assert_eq!(learnt(&qwen, &load(&qwen, &[row]).unwrap()), [call, "<think>\nEasy\n</think>\n\n3<|im_end|>"]);
}

#[test]
#[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
fn calls_in_elements_are_learnt_without_the_opening_that_the_prompt_has() {
    let qwen = real("qwen3_6");
    let mut row = tool_use();
    row["messages"][1]["reasoning_content"] = json!("Add");
    row["messages"][3]["reasoning_content"] = json!("Easy");
    let call = "<function=add>\n<parameter=b>\n1\n</parameter>\n<parameter=a>\n2\n</parameter>\n</function>";
    let call = format!("Add\n</think>\n\n<tool_call>\n{call}\n</tool_call><|im_end|>");
    assert_eq!(learnt(&qwen, &load(&qwen, &[row]).unwrap()), [&call, "Easy\n</think>\n\n3<|im_end|>"]);
}

#[test]
#[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
fn gemma4_learns_nothing_of_the_results_inside_its_turn() {
    let (gemma, early) = (real("gemma4_v10"), real("gemma4_v9"));
    let call = "<|tool_call>call:add{a:2,b:1}<tool_call|>";
    let mut row = tool_use();
    let turns = row["messages"].as_array_mut().unwrap();
    turns[1]["tool_calls"] = json!([turns[1]["tool_calls"][0], turns[1]["tool_calls"][0]]);
    turns.insert(3, json!({"role": "tool", "content": "3<turn|>"}));
    let calls = format!("{call}{call}<|tool_response>");
    for tokenizer in [&gemma, &early] {
        assert_eq!(learnt(tokenizer, &load(tokenizer, &[row.clone()]).unwrap()), [&calls, "3<turn|>"]);
        for length in [2, 4] {
            let unfinished = json!({"messages": row["messages"].as_array().unwrap()[..length]});
            assert_eq!(learnt(tokenizer, &load(tokenizer, &[unfinished]).unwrap()), [calls.as_str()]);
        }
    }

    row["messages"][4]["reasoning_content"] = json!("Easy");
    let dataset = load(&gemma, &[row.clone()]).unwrap();
    assert_eq!(learnt(&gemma, &dataset), [&calls, "<|channel>thought\nEasy\n<channel|>3<turn|>"]);
    assert!(gemma.decode(&dataset.examples[0].tokens).unwrap().starts_with("<s><|turn>system\n<|think|>"));

    row["messages"][1]["content"] = json!("Let me see.");
    assert_refused(load(&early, &[row]), &["after the end of its turn"]);
}

#[test]
#[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
fn the_generation_prompt_shows_where_thoughts_are() {
    use Thinking::{Maybe, No, Open};
    use ThoughtFormat::{Channel, Tags};
    for (name, on, off) in [("qwen3_6", Open(Tags), No), ("qwen3_coder", No, No), ("gemma4_v10", Maybe(Channel), No)] {
        let tokenizer = real(name);
        let found = [true, false].map(|thinks| {
            let template = tokenizer.template().unwrap().clone().with_variable("enable_thinking", &json!(thinks));
            Thinking::after(&template.render_prompt(&vec![Message::new(Role::User, "?")].into()).unwrap(), &template)
        });
        assert_eq!(found, [on, off], "{name}");
    }
}

#[test]
#[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
fn a_template_that_rejects_a_row_says_why() {
    let gemma = real("gemma");
    assert_refused(load(&gemma, &[colours()]), &["line 1", "System role"]);
}

#[test]
#[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
fn tool_call_formats_are_recognised() {
    use lanefuse_engine::reply::CallFormat::{self, Bare, Elements, Gemma, Tagged};
    let known = [("qwen2_5", Tagged), ("qwen3", Tagged), ("llama3_1", Bare), ("llama3_2", Bare)];
    let known =
        known.into_iter().chain(QWEN_ELEMENTS.map(|name| (name, Elements))).chain(GEMMA4.map(|name| (name, Gemma)));
    let unknown = ["gemma3", "smollm2"].map(|name| (name, None));
    for (name, format) in known.map(|(name, format)| (name, Some(format))).chain(unknown) {
        let tokenizer = real(name);
        assert_eq!(CallFormat::of(tokenizer.template().unwrap()).ok(), format, "{name}");
    }
}
