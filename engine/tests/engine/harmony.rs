//! Harmony, the format of gpt-oss: its replies, its end tokens, and what its real template is given.

use std::fs;

use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::reply::{CallFormat, Calls, Parser, Part, Shape, Tool};
use lanefuse_engine::text::Thinking::{Closed, Maybe, No, Open};
use lanefuse_engine::text::ThoughtFormat::Harmony;
use lanefuse_engine::text::{ChatTemplate, Conversation, Message, Role, Thinking, Tokenizer, ToolCall};
use serde_json::{Value, json};

use crate::export::{exported, numbered_model};
use crate::fixtures::*;
use crate::replies::{is_allowed, parse, parts_of};

const THOUGHT: &str = "<|channel|>analysis<|message|>";
const PREAMBLE: &str = "<|channel|>commentary<|message|>";
const FINAL: &str = "<|channel|>final<|message|>";
const NEXT: &str = "<|end|><|start|>assistant";
const CALL: &str = r#" to=functions.add<|channel|>commentary json<|message|>{"b": 1, "a": 2}"#;

fn shape(thinking: Thinking, required: bool) -> Shape {
    let parameters = json!({"properties": {"a": {"type": "string"}}, "additionalProperties": false});
    let tools = ["f", "f.2"].map(|name| Tool { name: name.into(), parameters: parameters.clone() }).into();
    Shape {
        thinking,
        calls: Some(Calls { format: CallFormat::Harmony, tools, required, parallel: true }),
        schema: None,
    }
}

fn plain(thinking: Thinking) -> Shape {
    Shape { thinking, ..Shape::default() }
}

fn thought(text: &str) -> Part {
    Part::Reasoning(text.into())
}

fn content(text: &str) -> Part {
    Part::Content(text.into())
}

#[test]
fn each_channel_goes_to_its_part() {
    for (thinking, reply, expected) in [
        (Maybe(Harmony), format!("{FINAL} 1 < 2\n"), vec![content(" 1 < 2\n")]),
        (Maybe(Harmony), format!("<|start|>assistant{FINAL}"), vec![]),
        (Maybe(Harmony), format!("{THOUGHT}Hm, é{NEXT}{FINAL}Yes<|end|>"), vec![thought("Hm, é"), content("Yes")]),
        (Maybe(Harmony), format!("{FINAL}Write <|end|> last"), vec![content("Write <|end|> last")]),
        (Open(Harmony), format!("A{NEXT}{THOUGHT}B{NEXT}{FINAL}C"), vec![thought("A\n\nB"), content("C")]),
        (Closed(Harmony), "<|channel|>final <|constrain|>json<|message|>{}".into(), vec![content("{}")]),
    ] {
        for shape in [plain(thinking), shape(thinking, false)] {
            assert_eq!(parts_of(&shape, &reply), expected, "{reply}");
        }
    }
    let slip = format!("<|channel|>commentary to=assistant{THOUGHT}A{NEXT}{PREAMBLE}B{NEXT}{FINAL}C");
    assert_eq!(parts_of(&shape(Maybe(Harmony), false), &slip), [thought("A"), content("B\n\nC")]);
    assert!(!is_allowed(&plain(Closed(Harmony)), &format!("{THOUGHT}A{NEXT}{FINAL}B")));
    assert!(!is_allowed(&plain(Maybe(Harmony)), &format!("{THOUGHT}A")));
}

#[test]
fn a_call_names_its_tool_before_or_after_the_channel() {
    let arguments = r#"{"a": "}<|end|><|start|>"}"#;
    for name in ["f", "f.2"] {
        for header in [
            " to=functions.NAME<|channel|>commentary json",
            " to=functions.NAME<|channel|>commentary",
            " to=functions.NAME<|channel|>analysis <|constrain|>json",
            "<|channel|>commentary to=functions.NAME <|constrain|>json",
            "<|channel|>commentary to=functions.NAME<|constrain|>json",
            "<|channel|>analysis to=functions.NAME code",
            "<|channel|>commentary to=functions.NAME",
        ] {
            let call = format!("{}<|message|>{arguments}", header.replace("NAME", name));
            let expected = [thought("Hm"), content("So."), Part::Call(name.into()), Part::Arguments(arguments.into())];
            let reply = format!("{THOUGHT}Hm{NEXT}{PREAMBLE}So.{NEXT}{call}");
            assert_eq!(parts_of(&shape(Maybe(Harmony), false), &reply), expected);
            assert_eq!(parts_of(&shape(Closed(Harmony), true), &call), expected[2..]);
            assert_eq!(parts_of(&shape(No, true), &format!("{NEXT}{call}")), expected[2..]);
            assert!(!is_allowed(&plain(Maybe(Harmony)), &call));
            for wrong in [call.replace("functions.f", "functions.g"), call.replace(r#""a""#, r#""b""#)] {
                assert!(!is_allowed(&shape(Maybe(Harmony), false), &wrong), "{wrong}");
            }
        }
    }
    assert!(!is_allowed(&shape(Maybe(Harmony), true), &format!("{THOUGHT}Hm{NEXT}{FINAL}No")));
}

#[test]
fn a_schema_binds_the_final_channel_alone() {
    let schema = Some(json!({"type": "array", "items": {"type": "string"}}));
    let json = r#"["<|end|><|start|>"]"#;
    for shape in [plain(Maybe(Harmony)), shape(Maybe(Harmony), false)] {
        let shape = Shape { schema: schema.clone(), ..shape };
        assert_eq!(parts_of(&shape, &format!("{THOUGHT}Hm{NEXT}{FINAL}{json}")), [thought("Hm"), content(json)]);
        for wrong in [format!("{FINAL}[1]"), json.into(), format!("{PREAMBLE}So.{NEXT}{FINAL}[]")] {
            assert!(!is_allowed(&shape, &wrong), "{wrong}");
        }
    }
}

#[test]
fn a_reply_that_breaks_the_format_or_is_cut_off_loses_no_text_and_shows_no_header() {
    for (reply, expected) in [
        (" today".into(), vec![content(" today")]),
        ("<|channel|>final Yes".into(), vec![content("Yes")]),
        ("<|channel|>commentary to=python code<|message|>1+2".into(), vec![thought("1+2")]),
        (format!("{THOUGHT}Hm{NEXT}<|channel|>commentary to=func"), vec![thought("Hm")]),
        (format!("{THOUGHT}Hm{NEXT}<|channel|>final"), vec![thought("Hm")]),
        (format!("{THOUGHT}1 <"), vec![thought("1 <")]),
    ] {
        assert_eq!(parse(&plain(Maybe(Harmony)), reply.chars().map(String::from)), expected, "{reply}");
    }
}

#[test]
fn thoughts_may_stay_in_the_text() {
    let mut parser = Parser::new(&plain(Maybe(Harmony))).keeping_thoughts();
    let parts = parser.push(&format!("{THOUGHT}Hm{NEXT}{FINAL}Yes"));
    assert_eq!(parts, [THOUGHT, "Hm", "<|end|>", "Yes"].map(content));
}

#[test]
fn a_reply_may_be_begun_or_have_its_thoughts_skipped() {
    let mut prompt = "<|start|>assistant".to_string();
    assert_eq!(Maybe(Harmony).skip(&mut prompt), Closed(Harmony));
    assert_eq!(prompt, format!("<|start|>assistant{THOUGHT}{NEXT}"));
    for (thought, text, added, after) in [
        (None, "It is", format!("{FINAL}It is"), No),
        (Some("Hm"), "", format!("{THOUGHT}Hm"), Open(Harmony)),
        (Some("Hm"), "It is", format!("{THOUGHT}Hm{NEXT}{FINAL}It is"), No),
    ] {
        let (mut begun, mut prompt) = (Message::new(Role::Assistant, text), String::new());
        begun.reasoning_content = thought.map(String::from);
        assert_eq!((Maybe(Harmony).begin(&begun, &mut prompt), prompt), (after, added));
    }
}

#[test]
fn the_end_of_a_message_ends_a_reply_only_without_harmonys_tokens() {
    let template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|end|>{% endfor %}\
                    {{ '<assistant>' if add_generation_prompt }}";
    for (marks, is_harmony) in [(["<|end|>", "<|return|>", "<|call|>"], true), (["<|end|>", "<a>", "<b>"], false)] {
        let folder = numbered_model(json!({"eos_token_id": [259, 260]}), 1.0);
        let path = folder.path().join("tokenizer.json");
        let mut definition: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
        (2..).zip(marks).for_each(|(at, mark)| definition["added_tokens"][at]["content"] = json!(mark));
        write_json(path, &definition);
        write_json(folder.path().join("tokenizer_config.json"), &json!({"chat_template": template}));
        let file = exported(&folder, None, "f32").unwrap();
        // llama.cpp shows a token of the type 4, and hides one of the type 3.
        assert_eq!(file.metadata["tokenizer.ggml.token_type"][260], if is_harmony { 4 } else { 3 });
        for model in [ModelFolder::open(folder.path()).unwrap(), file.open().unwrap()] {
            let tokenizer = model.tokenizer().unwrap();
            let stops = [260, 261, 262].map(|id| tokenizer.stop_tokens().contains(&id));
            assert_eq!(stops, [!is_harmony, is_harmony, is_harmony]);
        }
    }
}

/// The prompt for a question with the tool `add`, and the prompt after a client has sent back `reply` and a result.
pub fn round_trip(template: &ChatTemplate, reply: &str) -> (String, String) {
    let parameters = json!({"type": "object", "properties": {}});
    let mut conversation = Conversation::from(vec![Message::new(Role::User, "1+2?")]);
    let function = json!({"name": "add", "description": "Adds", "parameters": parameters});
    conversation.tools.push(json!({"type": "function", "function": function}));
    let prompt = template.render_history(&conversation, true).unwrap();
    let (format, tools) = (CallFormat::of(template).unwrap(), vec![Tool { name: "add".into(), parameters }]);
    let calls = Some(Calls { format, tools, required: false, parallel: true });
    let mut message = Message::new(Role::Assistant, "");
    for part in parts_of(&Shape { thinking: Thinking::after(&prompt, template), calls, schema: None }, reply) {
        match part {
            Part::Reasoning(text) => message.reasoning_content = Some(text),
            Part::Content(text) => message.content = text,
            Part::Call(name) => message.tool_calls.push(ToolCall { id: None, name, arguments: Value::Null }),
            Part::Arguments(json) => message.tool_calls[0].arguments = json.parse().unwrap(),
        }
    }
    conversation.messages.extend([message, Message::new(Role::Tool, "3")]);
    (prompt, template.render_history(&conversation, true).unwrap())
}

/// `ci/test` runs the ignored tests that have this in their names.
mod real_templates {
    use super::*;
    use crate::labels::{colours, tool_use};
    use crate::real_templates::{in_harmony, real};

    const NAMES: [&str; 2] = ["gptoss", "gptoss_training"];

    /// The real template with the faults of Unsloth's, and with those of the earliest releases.
    fn faulty() -> [Tokenizer; 2] {
        let earlier_answer = r#"{{- "<|start|>assistant<|channel|>final<|message|>" + message.content + "<|end|>" }}"#;
        let last_answer = earlier_answer.replace("<|end|>", "<|return|>");
        let by_thoughts = |answer: &str, with: &str, without: &str| {
            answer.replace(
                "<|channel|>final",
                &format!(r#"" + ("{with}" if "thinking" in message else "{without}") + ""#),
            )
        };
        let unsloths = vec![
            (earlier_answer, by_thoughts(earlier_answer, "<|channel|>analysis", "<|channel|>final")),
            (last_answer.as_str(), earlier_answer.into()),
        ];
        let earliest = vec![
            (earlier_answer, by_thoughts(earlier_answer, "<|channel|>final", "")),
            (last_answer.as_str(), by_thoughts(&last_answer, "<|channel|>final", "")),
            ("message.content and not future_final_message.found", "message.content".into()),
            ("message.thinking and not future_final_message.found", "false".into()),
            ("if param_spec.description %}", r#"if param_spec.description + "" %}"#.into()),
        ];
        [unsloths, earliest].map(|changes| {
            let source = real("gptoss").template().unwrap().source().to_string();
            in_harmony(&changes.into_iter().fold(source, |source, (from, to)| {
                assert!(source.contains(from), "{from}");
                source.replace(from, &to)
            }))
        })
    }

    fn result(name: &str, text: &str) -> String {
        format!(r#"<|call|><|start|>functions.{name} to=assistant{PREAMBLE}"{text}"{NEXT}"#)
    }

    #[test]
    #[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
    fn a_call_is_written_back_with_its_thoughts_and_its_preamble() {
        for name in NAMES {
            for before in [String::new(), format!("{THOUGHT}Hm{NEXT}"), format!("{THOUGHT}Hm{NEXT}{PREAMBLE}So.{NEXT}")]
            {
                let (prompt, next) = round_trip(real(name).template().unwrap(), &format!("{before}{CALL}"));
                assert_eq!(next, format!("{prompt}{before}{CALL}{}", result("add", "3")));
            }
        }
    }

    #[test]
    #[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
    fn a_history_keeps_every_call_result_system_turn_and_tool() {
        let mut calls = Message::new(Role::Assistant, format!("{THOUGHT}Hm<|end|>"));
        let mut messages = Vec::new();
        for name in ["f", "g"] {
            calls.tool_calls.push(ToolCall { id: Some(name.into()), name: name.into(), arguments: json!({}) });
            // The results come in the opposite order.
            messages.insert(0, Message::new(Role::Tool, name.to_uppercase()));
            messages[0].tool_call_id = Some(name.into());
        }
        messages.splice(..0, [Message::new(Role::User, "?"), Message::new(Role::System, "Later"), calls]);
        let parameters =
            json!({"type": "object", "properties": {"items": {"type": "string", "description": "Things"}}});
        let tools = vec![json!({"type": "function", "function": {"name": "f", "parameters": parameters}})];
        let template = real("gptoss").template().unwrap().clone().with_variable("reasoning_effort", &json!("low"));
        let prompt = template.render_history(&Conversation { messages, tools }, true).unwrap();
        let call = |name| format!(" to=functions.{name}<|channel|>commentary json<|message|>{{}}");
        let calls = [call("f"), result("f", "F"), call("g"), result("g", "G")].concat();
        assert!(prompt.ends_with(&format!("Later{NEXT}{THOUGHT}Hm{NEXT}{calls}")), "{prompt}");
        assert!(prompt.contains("Reasoning: low") && prompt.contains("// Things\nitems?: string"), "{prompt}");
    }

    #[test]
    #[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
    fn a_faulty_template_gives_the_prompts_of_the_right_one() {
        let reply = |text, thought: Option<&str>, calls| {
            let mut reply = Message::new(Role::Assistant, text);
            reply.reasoning_content = thought.map(String::from);
            reply.tool_calls = vec![ToolCall { id: None, name: "f".into(), arguments: json!({}) }; calls];
            [reply, Message::new(if calls == 0 { Role::User } else { Role::Tool }, "?")]
        };
        let replies =
            [reply("So.", Some("Hm"), 1), reply("A", Some("Ah"), 0), reply("B", None, 0), reply("C", None, 1)];
        let parameters = json!({"type": "object", "properties": {"undescribed": {"type": "string"}}});
        let tools = vec![json!({"type": "function", "function": {"name": "f", "parameters": parameters}})];
        let mut conversation = Conversation { messages: vec![Message::new(Role::User, "?")], tools };
        let (right, faulty) = (real("gptoss"), faulty());
        for turns in replies {
            conversation.messages.extend(turns);
            // What comes before holds the date.
            let prompt = |tokenizer: &Tokenizer| {
                let text = tokenizer.template().unwrap().render_history(&conversation, true).unwrap();
                text[text.find("undescribed").unwrap()..].to_string()
            };
            faulty.iter().for_each(|tokenizer| assert_eq!(prompt(tokenizer), prompt(&right)));
        }
    }

    #[test]
    #[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
    fn each_reply_is_learnt_as_the_model_writes_it_after_the_prompt_that_is_served() {
        let question = |text| format!("<|start|>user<|message|>{text}{NEXT}");
        let (one, two, sum) = (question("One?"), question("Two?"), question("1+2?"));
        let mut thinking = colours();
        thinking["messages"][2]["reasoning_content"] = json!("Hm");
        thinking["messages"][4]["content"] = json!("<think>\nAh\n</think>\n\nBlue");
        let mut unlearnt = thinking.clone();
        unlearnt["messages"][2]["weight"] = json!(0);
        let mut calls = tool_use();
        calls["messages"][1]["thinking"] = json!("Hm");
        calls["messages"][3]["thinking"] = json!("Ah");
        let mut parallel = tool_use();
        let turns = parallel["messages"].as_array_mut().unwrap();
        turns[1]["tool_calls"] = json!([turns[1]["tool_calls"][0], turns[1]["tool_calls"][0]]);
        turns.insert(3, turns[2].clone());

        let first = |before: &str| format!("{one}«{before}{FINAL}Red<|return|>»");
        let second = |before: &str| format!("{one}{FINAL}Red<|end|>{two}«{before}{FINAL}Blue<|return|>»");
        let (hm, ah) = (format!("{THOUGHT}Hm{NEXT}"), format!("{THOUGHT}Ah{NEXT}"));
        let call = format!("{CALL}{}", result("add", "3").replace("<|call|>", "<|call|>»"));
        let cases = [
            (colours(), vec![first(""), second("")]),
            (thinking, vec![first(&hm), second(&ah)]),
            (unlearnt, vec![second(&ah)]),
            (calls, vec![format!("{sum}«{hm}{call}«{ah}{FINAL}3<|return|>»")]),
            (parallel, vec![format!("{sum}«{call}«{call}«{FINAL}3<|return|>»")]),
        ];
        for tokenizer in NAMES.map(real).into_iter().chain(faulty()) {
            for (row, expected) in &cases {
                let dataset = load(&tokenizer, std::slice::from_ref(row)).unwrap();
                let rows = dataset.examples.iter().map(|row| row.preview(&tokenizer, "«", "»").unwrap());
                let rows = rows.map(|row| row[row.find("<|start|>user").unwrap()..].to_string());
                assert_eq!(Vec::from_iter(rows), *expected);
                assert_eq!((dataset.report.reasoning_left_out, dataset.report.system_left_out), (0, 0));
                assert_eq!(dataset.template.unwrap().source(), tokenizer.template().unwrap().source());
            }
        }
    }
}
