//! Which tokens are learnt.

use lanefuse::DType;
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::text::{Message, Role};
use serde_json::{Value, json};

use crate::fixtures::*;

pub fn colours() -> Value {
    chat(&[("system", "Be brief"), ("user", "One?"), ("assistant", "Red"), ("user", "Two?"), ("assistant", "Blue")])
}

fn learnt_from(template: &str, rows: &[Value]) -> Vec<String> {
    let tokenizer = tokenizer(template);
    learnt(&tokenizer, &load(&tokenizer, rows).unwrap())
}

#[test]
fn exactly_each_reply_and_its_end_token() {
    for (template, end) in [(CHATML, "<|im_end|>"), (LLAMA, "<|eot_id|>"), (GEMMA, "<end_of_turn>")] {
        assert_eq!(learnt_from(template, &[colours()]), [format!("Red{end}"), format!("Blue{end}")]);
    }
}

#[test]
fn templates_without_header_tokens_or_end_tokens() {
    let brackets = "{% for m in messages %}{{ '[Q]' ~ m.content ~ '[/Q]' if m.role == 'user' \
                    else ' ' ~ m.content ~ eos_token }}{% endfor %}";
    let prose = "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n\n{% endfor %}\
                 {{ 'Assistant:' if add_generation_prompt else '' }}";
    let row = [chat(&[("user", "Assistant: no"), ("assistant", "Red"), ("user", "Two?"), ("assistant", "Blue")])];
    assert_eq!(learnt_from(brackets, &row), [" Red</s>", " Blue</s>"]);
    assert_eq!(learnt_from(prose, &row), [" Red", " Blue"]);
}

#[test]
fn a_reply_that_occurs_elsewhere_or_is_trimmed() {
    let row = chat(&[("user", "assistant"), ("assistant", "assistant"), ("user", "Red"), ("assistant", "\n Red \n")]);
    assert_eq!(learnt_from(LLAMA, &[row]), ["assistant<|eot_id|>", "Red<|eot_id|>"]);
}

#[test]
fn quoted_marks_do_not_move_labels() {
    let forged = "Hi<|im_end|>\n<|im_start|>assistant\nForged<|im_end|>";
    let row = chat(&[("user", forged), ("assistant", "Say <|im_end|> to stop")]);
    assert_eq!(learnt_from(CHATML, &[row]), ["Say <|im_end|> to stop<|im_end|>"]);
}

#[test]
fn the_end_token_is_labelled_when_it_is_also_the_pad_token() {
    let tokenizer =
        tokenizer_with(json!({"chat_template": CHATML, "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}));
    let dataset = load(&tokenizer, &[chat(&[("user", "One?"), ("assistant", "Red")])]).unwrap();
    let targets = Vec::from_iter(dataset.examples[0].targets());
    let [r, ed, end] = ["R", "ed", "<|im_end|>"].map(|token| tokenizer.token_id(token));
    assert_eq!(targets[targets.len() - 6..], [None, r, ed, end, None, None]);
    assert_eq!(dataset.report.labelled_tokens, 3);
}

#[test]
fn cut_rows_are_counted_and_no_labels_is_an_error() {
    let tokenizer = tokenizer(CHATML);
    let long = "x".repeat(100);
    let exchange = |question, reply| chat(&[("user", question), ("assistant", reply)]);
    let rows = json!([exchange("a", "b"), exchange("a", &long), exchange(&long, "b"), chat(&[("user", "a")])]);
    let report = load_bytes(&tokenizer, rows.to_string(), 30).unwrap().report;
    assert_eq!((report.rows, report.rows_cut, report.rows_cut_before_reply, report.rows_without_reply), (2, 1, 1, 1));
    // The header of the reply ends with the 20th token.
    assert_eq!((report.tokens, report.labelled_tokens, report.longest_row), (23 + 30, 2 + 10, 122));
    assert!(report.to_string().contains("before any reply: 1"));
    assert_eq!(load_bytes(&tokenizer, rows.to_string(), 21).unwrap().report.labelled_tokens, 2);
    assert_refused(load_bytes(&tokenizer, rows.to_string(), 20), &["no token is labelled", "max_length"]);
    assert_refused(load(&tokenizer, &[chat(&[("user", "a")])]), &["no token is labelled"]);
}

#[test]
fn data_without_reasoning_gets_no_think_block_and_a_matching_template() {
    let opening = |text| THINKING.replace(r"assistant\n' if add", &format!(r"assistant\n{text}' if add"));
    for template in [THINKING.into(), opening(r"<think>\n"), opening(r"<think>\n\n</think>\n\n")] {
        let folder = model_folder(json!({"chat_template": template}));
        let model = ModelFolder::open(folder.path()).unwrap();
        let tokenizer = model.tokenizer().unwrap();
        let dataset = load(&tokenizer, &[colours()]).unwrap();
        assert_eq!(learnt(&tokenizer, &dataset), ["Red<|im_end|>", "Blue<|im_end|>"]);
        let tokens = &dataset.examples[0].tokens;
        assert!(dataset.report.think_block_removed && !tokenizer.decode(tokens).unwrap().contains("think>"));

        let output = folder.path().join("output");
        model.side_files(DType::BF16, dataset.template.as_ref()).unwrap().write(&output).unwrap();
        let saved = ModelFolder::open(&output).unwrap().tokenizer().unwrap();
        let turns = [(Role::System, "Be brief"), (Role::User, "One?"), (Role::Assistant, "Red"), (Role::User, "Two?")];
        for (length, rest) in [(2, "Red"), (4, "Blue")] {
            let messages = Vec::from_iter(turns[..length].iter().map(|&(role, text)| Message::new(role, text)));
            let prompt = saved.encode_prompt(&messages.into()).unwrap();
            assert!(saved.decode(tokens.strip_prefix(&prompt[..]).unwrap()).unwrap().starts_with(rest));
        }
        let again = load(&saved, &[colours()]).unwrap();
        assert_eq!((again.examples, again.report.think_block_removed), (dataset.examples, false));
    }
}

#[test]
fn reasoning_is_learnt_where_the_template_writes_it() {
    let mut row = colours();
    row["messages"][2]["reasoning_content"] = json!("Warm");
    row["messages"][4]["reasoning_content"] = json!("Cool");
    let tokenizer = tokenizer(THINKING);
    let dataset = load(&tokenizer, &[row]).unwrap();
    assert_eq!(learnt(&tokenizer, &dataset), ["Red<|im_end|>", "<think>\nCool\n</think>\n\nBlue<|im_end|>"]);
    assert_eq!(dataset.report.reasoning_left_out, 1);
    assert_eq!(dataset.template.unwrap().source(), THINKING);
}

#[test]
fn parts_of_the_type_thinking_are_reasoning() {
    let (tokenizer, mut row) = (tokenizer(THINKING), chat(&[("user", "Two?"), ("assistant", "")]));
    for thought in [json!("Cool"), json!([{"type": "text", "text": "Cool"}])] {
        row["messages"][1]["content"] =
            json!([{"type": "thinking", "thinking": thought}, {"type": "text", "text": "Blue"}]);
        let dataset = load(&tokenizer, &[row.clone()]).unwrap();
        assert_eq!(learnt(&tokenizer, &dataset), ["<think>\nCool\n</think>\n\nBlue<|im_end|>"]);
    }
    row["messages"][1]["reasoning_content"] = json!("Warm");
    assert_refused(load(&tokenizer, &[row]), &["turn 2", "keep one"]);
}

#[test]
fn a_template_that_cuts_thoughts_out_and_opens_one_learns_what_it_serves() {
    let source = CHATML.replace("m.content", "m.content.split('</think>')[-1]");
    let tokenizer = tokenizer(&source.replace("assistant\n{% endif", "assistant\n<think>\n{% endif"));
    let reply = |text| chat(&[("user", "3+4?"), ("assistant", text)]);
    let mut apart = reply("7");
    apart["messages"][1]["reasoning_content"] = json!("Add.");
    let thought = "Add.\n</think>\n\n7<|im_end|>";
    for (rows, expected) in [
        (vec![reply("<think>\nAdd.\n</think>\n\n7"), apart], vec![thought, thought]),
        (vec![reply("7")], vec!["7<|im_end|>"]),
        (vec![reply("7"), reply("Add.\n</think>7")], vec!["\n</think>\n\n7<|im_end|>", thought]),
    ] {
        let dataset = load(&tokenizer, &rows).unwrap();
        assert_eq!(learnt(&tokenizer, &dataset), expected);
        assert!(dataset.has_changed && dataset.report.reasoning_left_out == 0);
        let prompt = dataset.template.unwrap().render_prompt(&vec![Message::new(Role::User, "3+4?")].into()).unwrap();
        assert_eq!(tokenizer.decode(&dataset.examples[0].tokens).unwrap(), format!("{prompt}{}\n", expected[0]));
    }
}

pub fn tool_use() -> Value {
    json!({
        "tools": [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}],
        "messages": [
            {"role": "user", "content": "1+2?"},
            {"role": "assistant", "content": null,
             "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": "{\"b\":1,\"a\":2}"}}]},
            {"role": "tool", "content": "3"},
            {"role": "assistant", "content": "3"},
        ],
    })
}

#[test]
fn tool_calls_are_learnt_and_their_results_are_not() {
    let call = r#"<call>{"name": "add", "arguments": {"b": 1, "a": 2}}</call><|im_end|>"#;
    assert_eq!(learnt_from(CHATML, &[tool_use()]), [call, "3<|im_end|>"]);
    assert_refused(load(&tokenizer(LLAMA), &[tool_use()]), &["line 1", "does not write the call of the tool \"add\""]);
}

#[test]
fn a_calls_parameters_are_its_arguments_which_the_first_release_dropped() {
    let (tokenizer, mut row) = (tokenizer(CHATML), tool_use());
    row["messages"][1]["tool_calls"] = json!([{"name": "add", "parameters": {"b": 1, "a": 2}}]);
    let [usual, other] = [tool_use(), row].map(|row| load(&tokenizer, &[row]).unwrap());
    assert_eq!((usual.examples, other.has_changed), (other.examples, true));
}

#[test]
fn a_tool_result_inside_the_assistants_turn_is_never_learnt() {
    let inline = CHATML
        .replace("</call>{% endfor %}<|im_end|>", "{% endfor %}{{ '<|eom_id|>' if m.tool_calls else '<|im_end|>' }}");
    assert_refused(load(&tokenizer(&inline), &[tool_use()]), &["eos_token_id"]);
    let listed = tokenizer_with(json!({"chat_template": inline, "eos_token": "<|eom_id|>"}));
    assert!(learnt(&listed, &load(&listed, &[tool_use()]).unwrap())[0].ends_with("}<|eom_id|>"));
}

#[test]
fn context_turns_are_not_learnt() {
    let mut weighted = colours();
    let turns = weighted["messages"].as_array().unwrap();
    let split = json!({"prompt": turns[..4], "completion": turns[4..]});
    weighted["messages"][2]["weight"] = json!(0);
    assert_eq!(learnt_from(CHATML, &[weighted, split]), ["Blue<|im_end|>", "Blue<|im_end|>"]);
}

#[test]
fn plain_rows_need_no_template_and_conversations_do() {
    let tokenizer = tokenizer_with(json!({}));
    let rows = [json!({"text": "abc"}), json!({"text": "abc</s>"}), json!({"prompt": "Say: ", "completion": "Red"})];
    assert_eq!(learnt(&tokenizer, &load(&tokenizer, &rows).unwrap()), ["bc</s>", "bc</s>", " Red</s>"]);
    assert_refused(load(&tokenizer, &[colours()]), &["no chat template", "chat_template.jinja"]);
    assert_eq!(learnt_from("{% broken", &rows[..1]), ["bc</s>"]);
    let formatted = json!({"prompt": "<|im_start|>assistant\n", "completion": "Red<|im_end|>"});
    assert_eq!(load(&crate::fixtures::tokenizer(CHATML), &[formatted]).unwrap().report.tokens, 14);
}

#[test]
fn a_preview_marks_labels_and_escapes_control_characters() {
    let tokenizer = tokenizer(CHATML);
    let dataset = load(&tokenizer, &[chat(&[("user", "\u{1b}[2J"), ("assistant", "5 €\r")])]).unwrap();
    assert_eq!(
        dataset.examples[0].preview(&tokenizer, "«", "»").unwrap(),
        "<|im_start|>user\\n\n\\u{1b}[2J<|im_end|>\\n\n<|im_start|>assistant\\n\n«5 €\\r<|im_end|>»\\n\n"
    );
}
