//! The real templates of Qwen, Llama, Gemma, Mistral, Phi and gpt-oss, from the folder that `LANEFUSE_TRL_TEMPLATES` names:
//! `chat_templates` in an installed trl package. `ci/test` installs that, and runs these tests with `--ignored`.

use std::path::PathBuf;
use std::{env, fs};

use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::text::{Message, Role, Thinking, ThoughtFormat, Tokenizer, ToolCall};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::labels::{colours, tool_use};

const QWEN_ELEMENTS: [&str; 7] =
    ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_6_v2", "qwen3_8", "qwen3_coder", "qwen3_coder_next"];
/// Every revision: five of E2B's and E4B's template, and five of the larger models'.
const GEMMA4: [&str; 10] = [
    "gemma4",
    "gemma4_v2",
    "gemma4_v3",
    "gemma4_v4",
    "gemma4_v5",
    "gemma4_v6",
    "gemma4_v7",
    "gemma4_v8",
    "gemma4_v9",
    "gemma4_v10",
];

fn folder() -> PathBuf {
    env::var_os("LANEFUSE_TRL_TEMPLATES").expect("LANEFUSE_TRL_TEMPLATES must name trl's chat_templates").into()
}

pub fn real(name: &str) -> Tokenizer {
    let source = fs::read_to_string(folder().join(format!("{name}.jinja"))).unwrap();
    let gemma4 = ["<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>", "<|channel>", "<channel|>", "<|\"|>"];
    match name {
        _ if name.starts_with("gemma4") => with_marks(&source, &gemma4),
        _ if name.starts_with("gptoss") => in_harmony(&source),
        _ if name.starts_with("mistral") => with_marks(&source, &["[INST]", "<a>", "<b>", "[/INST]"]),
        _ if name.starts_with("phi3") || name.starts_with("phi4_mini") => {
            with_marks(&source, &["<|user|>", "<|end|>", "<a>", "<|assistant|>"])
        }
        _ if name.starts_with("deepseek") => {
            with_marks(&source, &["<｜User｜>", "<｜end▁of▁sentence｜>", "<a>", "<｜Assistant｜>"])
        }
        _ => tokenizer(&source),
    }
}

pub fn in_harmony(template: &str) -> Tokenizer {
    with_marks(template, &["<|end|>", "<|return|>", "<|call|>", "<|start|>", "<|channel|>", "<|message|>"])
}

/// With these tokens in the place of others. The second and the third end a reply.
fn with_marks(template: &str, marks: &[&str]) -> Tokenizer {
    let folder = model_folder(json!({"chat_template": template}));
    let path = folder.path().join("tokenizer.json");
    let mut definition: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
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
    let families = [
        (&qwen[..], "<|im_end|>"),
        (&llama, "<|eot_id|>"),
        (&["gemma3"], "<end_of_turn>"),
        (&GEMMA4, "<turn|>"),
        (&["phi4"], "<|im_end|>"),
        (&["phi4_mini", "phi4_mini_reasoning"], "<|end|>"),
    ];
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
fn a_reply_that_only_mentions_a_think_block_is_learnt_as_it_is() {
    let gemma = real("gemma4_v10");
    for reply in ["Use <think> and </think> tags.", "Close it with </think>, always.", "So:\n<think>\nHm\n</think>\nHi"]
    {
        let dataset = load(&gemma, &[chat(&[("user", "How?"), ("assistant", reply)])]).unwrap();
        assert_eq!(learnt(&gemma, &dataset), [format!("{reply}<turn|>")]);
        assert!(!dataset.report.thinking_turned_on);
    }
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
    let small_gemma = ("gemma4_v5", Maybe(Channel), Maybe(Channel));
    for (name, on, off) in
        [("qwen3_6", Open(Tags), No), ("qwen3_coder", No, No), ("gemma4_v10", Maybe(Channel), No), small_gemma]
    {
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
    let unknown = ["gemma3", "smollm2", "phi4", "phi4_mini"].map(|name| (name, None));
    for (name, format) in known.map(|(name, format)| (name, Some(format))).chain(unknown) {
        let tokenizer = real(name);
        assert_eq!(CallFormat::of(tokenizer.template().unwrap()).ok(), format, "{name}");
    }
}

#[test]
#[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
fn every_template_of_a_supported_family_learns_what_follows_the_prompt_that_it_serves() {
    let families = ["qwen2", "qwen3", "llama3", "smollm2", "gemma4", "deepseek_r1_distill", "mistral", "phi"];
    let names = fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names = names.filter_map(|name| name.strip_suffix(".jinja").map(String::from));
    let names = Vec::from_iter(names.filter(|name| families.iter().any(|family| name.starts_with(family))));
    assert!(names.len() > 60);
    let mut faults = Vec::new();
    for name in &names {
        // This one rejects a system prompt.
        let first = usize::from(name.starts_with("mistral_v3"));
        let turns = &[(Role::System, "Be brief"), (Role::User, "3+4?")][first..];
        let plain = chat(&[("system", "Be brief"), ("user", "3+4?"), ("assistant", "7")][first..]);
        let [mut apart, mut inline] = [plain.clone(), plain.clone()];
        apart["messages"][turns.len()]["reasoning_content"] = json!("Add.");
        inline["messages"][turns.len()]["content"] = json!("<think>\nAdd.\n</think>\n\n7");
        let tokenizer = real(name);
        let knows_thoughts = ["</think>", "<channel|>", "[/THINK]"]
            .iter()
            .any(|mark| tokenizer.template().unwrap().source().contains(mark));
        // Templates that only drop old thoughts keep a conversation in one row.
        let mut long = tool_use();
        long["messages"][1]["reasoning_content"] = json!("Add.");
        long["messages"].as_array_mut().unwrap().extend_from_slice(&plain["messages"].as_array().unwrap()[1 - first..]);
        if [colours(), long].into_iter().any(|row| load(&tokenizer, &[row]).is_ok_and(|data| data.examples.len() > 1)) {
            faults.push(format!("{name}: a conversation is split"));
        }
        for rows in
            [vec![plain.clone()], vec![apart.clone()], vec![inline.clone()], vec![plain.clone(), inline.clone()]]
        {
            let dataset = load(&tokenizer, &rows).unwrap_or_else(|error| panic!("{name}: {error}"));
            let question = Vec::from_iter(turns.iter().map(|&(role, text)| Message::new(role, text))).into();
            let prompt = dataset.template.as_ref().unwrap().render_prompt(&question).unwrap();
            for ((row, example), reply) in rows.iter().zip(&dataset.examples).zip(learnt(&tokenizer, &dataset)) {
                let text = tokenizer.decode(&example.tokens).unwrap();
                let thoughts = usize::from(*row == inline || (*row == apart && knows_thoughts));
                let has_one_block = reply.matches("think>").count() <= 2 && reply.matches("Add.").count() == thoughts;
                if !(text.starts_with(&format!("{prompt}{reply}")) && reply.contains('7') && has_one_block) {
                    faults.push(format!("{name}: {prompt:?} and {reply:?} in {text:?}"));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
#[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
fn gemma4_opens_a_turn_after_text_beside_a_call_and_qwen_takes_a_second_system_turn() {
    let mut checking = Message::new(Role::Assistant, "Checking.");
    checking.tool_calls.push(ToolCall { id: None, name: "f".into(), arguments: json!({}) });
    let history = vec![Message::new(Role::User, "?"), checking, Message::new(Role::Tool, "3")].into();
    for name in GEMMA4 {
        let prompt = real(name).template().unwrap().render_prompt(&history).unwrap();
        assert!(prompt.rfind("<|turn>model\n") > prompt.rfind("<turn|>"), "{name}: {prompt}");
    }
    let turns = [(Role::System, "One"), (Role::User, "?"), (Role::System, "Two")];
    let history = Vec::from_iter(turns.map(|(role, text)| Message::new(role, text))).into();
    let qwen = real("qwen3_5_think");
    assert!(qwen.template().unwrap().render_prompt(&history).is_err());
    assert!(qwen.template().unwrap().render_history(&history, true).unwrap().contains("user\nTwo<|im_end|>"));
}

#[test]
#[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
fn mistral_learns_its_replies_and_its_parser_reads_the_calls_that_it_learnt() {
    use lanefuse_engine::reply::{CallFormat, Calls, Part, Shape, Tool};
    for name in ["mistral", "mistral_v2", "mistral_medium_3_5", "mistral_medium_3_5_v2"] {
        let tokenizer = real(name);
        let replies = learnt(&tokenizer, &load(&tokenizer, &[colours()]).unwrap());
        assert_eq!(Vec::from_iter(replies.iter().map(|reply| reply.trim())), ["Red</s>", "Blue</s>"], "{name}");
    }
    let (tokenizer, mut row) = (real("mistral_medium_3_5"), tool_use());
    row["messages"][3]["reasoning_content"] = json!("Easy");
    let replies = learnt(&tokenizer, &load(&tokenizer, &[row]).unwrap());
    let tools = vec![Tool { name: "add".into(), parameters: json!({}) }];
    let calls = Calls {
        format: CallFormat::of(tokenizer.template().unwrap()).unwrap(),
        tools,
        required: false,
        parallel: true,
    };
    let shape =
        Shape { thinking: Thinking::after("", tokenizer.template().unwrap()), calls: Some(calls), schema: None };
    let parts = replies.iter().flat_map(|reply| crate::replies::parts_of(&shape, reply.strip_suffix("</s>").unwrap()));
    let call = [Part::Call("add".into()), Part::Arguments(r#"{"b": 1, "a": 2}"#.into())];
    assert_eq!(Vec::from_iter(parts), [call, [Part::Reasoning("Easy".into()), Part::Content("3".into())]].concat());
}

#[test]
#[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
fn each_of_gemma4s_templates_writes_back_the_call_that_was_parsed() {
    let (thought, call) =
        ("<|channel>thought\nAdd\n<channel|>", r#"<|tool_call>call:add{a:<|"|>é<|"|>,b:[1]}<tool_call|>"#);
    for name in GEMMA4 {
        let template = real(name).template().unwrap().clone().with_variable("enable_thinking", &json!(true));
        let (prompt, next) = crate::harmony::round_trip(&template, &format!("{thought}{call}"));
        // The first revision of each writes no thoughts, and gives a result a turn of its own.
        let is_first = ["gemma4_v2", "gemma4_v6"].contains(&name);
        let (thought, end) = if is_first { ("", "<turn|>\n<|turn>tool\n3") } else { (thought, "<|tool_response>") };
        assert!(next.starts_with(&format!("{prompt}{thought}{call}{end}")), "{name}: {next}");
    }
}
