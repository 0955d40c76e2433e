//! Several templates for one model, templates without end, and histories that a template rejects.

use lanefuse::DType;
use lanefuse::internal::Random;
use lanefuse_engine::Error;
use lanefuse_engine::cancel::Cancellation;
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::text::Role::{Assistant, System, Tool, User};
use lanefuse_engine::text::{Conversation, Message, Role, ToolCall};
use serde_json::json;

use crate::export::{exported, numbered_model};
use crate::fixtures::*;
use crate::labels::tool_use;
use crate::random_requests::schema;

fn conversation(turns: &[(Role, &str)]) -> Conversation {
    Vec::from_iter(turns.iter().map(|&(role, text)| Message::new(role, text))).into()
}

#[test]
fn the_template_for_tools_is_used_saved_and_exported() {
    let for_tools = format!("{{{{ tools[0].function.name if tools }}}}:{CHATML}");
    let listed = json!([{"name": "default", "template": CHATML}, {"name": "tool_use", "template": for_tools}]);
    let folder = numbered_model(json!({}), 1.0);
    write_json(folder.path().join("tokenizer_config.json"), &json!({"chat_template": listed, "eos_token": "</s>"}));
    let model = ModelFolder::open(folder.path()).unwrap();
    let saved = folder.path().join("saved");
    model.side_files(DType::F32, None).unwrap().write(&saved).unwrap();
    assert_eq!(exported(&folder, None, "f32").unwrap().metadata["tokenizer.chat_template.tool_use"], for_tools);

    for path in [folder.path().into(), saved, folder.path().join("model.gguf")] {
        let tokenizer = ModelFolder::open(&path).unwrap().tokenizer().unwrap();
        let dataset = load(&tokenizer, &[tool_use(), chat(&[("user", "a"), ("assistant", "b")])]).unwrap();
        let [with_tools, without] = [0, 1].map(|row| tokenizer.decode(&dataset.examples[row].tokens).unwrap());
        assert!(with_tools.starts_with("add:<|im_start|>") && without.starts_with("<|im_start|>"), "{path:?}");
    }
}

#[test]
fn a_template_without_end_is_stopped_by_name() {
    let endless = |body: &str| {
        format!("{{% for a in range(99999) %}}{{% for b in range(99999) %}}{body}{{% endfor %}}{{% endfor %}}")
    };
    let captured = format!("{{% set all %}}{}{{% endset %}}", endless("Some text"));
    for (source, limit) in [(endless(&"x".repeat(4000)), "64 MiB"), (endless(""), "steps"), (captured, "steps")] {
        let template = tokenizer(CHATML).template_from(&source);
        assert_refused(template.render(&conversation(&[(User, "a")])), &["chat template", limit]);
    }
}

#[test]
fn cancelled_work_stops() {
    let (tokenizer, cancellation) = (tokenizer(CHATML), Cancellation::default());
    let render = || tokenizer.template().unwrap().render(&conversation(&[(User, "a")]));
    assert!(cancellation.watch(render).is_ok());
    cancellation.cancel();
    assert!(matches!(cancellation.watch(render), Err(Error::Cancelled)) && render().is_ok());
    let encode = || tokenizer.encode_within(&"a ".repeat(100_000), false, usize::MAX);
    assert!(matches!(cancellation.watch(encode), Err(Error::Cancelled)));
}

#[test]
fn a_history_is_rearranged_only_if_the_template_rejects_it_or_drops_a_turn() {
    let render = |rule: &str, conversation: &Conversation| {
        let source = format!(
            "{{% for m in messages %}}{rule}{{{{ m.role[0] }}}}:{{{{ m.content }}}}{{{{ '!' * m.get('tool_calls', []) | length }}}} {{% endfor %}}"
        );
        tokenizer(CHATML).template_from(&source).render_history(conversation, true)
    };
    let reject = |condition: &str| format!("{{{{ raise_exception('No') if {condition} }}}}");
    let systems = conversation(&[(System, "A"), (System, "B"), (User, "1"), (System, "C"), (User, "2")]);
    assert_eq!(render("", &systems).unwrap(), "s:A s:B u:1 s:C u:2 ");
    let skip = "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}";
    for rule in [&reject("m.role == 'system' and not loop.first"), skip] {
        assert_eq!(render(rule, &systems).unwrap(), "s:A\n\nB u:1 u:C u:2 ");
    }
    let alternating = reject("(m.role == 'user') != (loop.index is odd)");
    assert_eq!(
        render(&alternating, &conversation(&[(Assistant, "Hi"), (User, "1"), (User, "2")])).unwrap(),
        "u: a:Hi u:1\n\n2 "
    );

    let mut calls = conversation(&[(User, "1"), (Assistant, ""), (Tool, "2"), (Tool, "3")]);
    calls.messages[1].tool_calls = vec![ToolCall { id: None, name: "f".into(), arguments: json!({}) }; 2];
    assert_eq!(render(&reject("m.get('tool_calls', []) | length > 1"), &calls).unwrap(), "u:1 a:! t:2 a:! t:3 ");
    assert_refused(render(&reject("true"), &calls), &["No"]);
}

#[test]
fn text_that_never_reaches_the_output_has_a_limit_too() {
    let printing = "{% for a in range(20000) %}{{ messages[0].content }}{% endfor %}";
    let nested = (0..118).fold(json!(vec![0; 300_000]), |inner, _| json!([inner]));
    let given = Conversation { tools: vec![nested], ..conversation(&[(User, &"a".repeat(12_000))]) };
    for source in [
        format!("{{% macro all() %}}{printing}{{% endmacro %}}{{{{ all() | length }}}}"),
        format!("{{% set all %}}{printing}{{% endset %}}"),
        "{{ tools | tojson(indent=4) | length }}".into(),
    ] {
        assert_refused(tokenizer(CHATML).template_from(&source).render(&given), &["chat template", "128 MiB"]);
    }
}

/// A turn of the assistant's with a call of this id.
fn call(id: &str) -> Message {
    let mut message = Message::new(Assistant, "");
    message.tool_calls.push(ToolCall { id: Some(id.into()), name: "f".into(), arguments: json!({}) });
    message
}

fn result(id: Option<&str>, text: &str) -> Message {
    let mut message = Message::new(Tool, text);
    message.tool_call_id = id.map(String::from);
    message
}

#[test]
fn a_result_that_the_template_drops_is_moved_or_refused() {
    let render = |drops: &str, messages: &[Message]| {
        let source = format!(
            "{{% for m in messages %}}{{% if not (m.role == 'tool' and ({drops})) %}}\
             {{{{ m.role[0] }}}}:{{{{ m.content }}}} {{% endif %}}{{% endfor %}}"
        );
        tokenizer(CHATML).template_from(&source).render_history(&messages.to_vec().into(), true)
    };
    let (user, apart) = (Message::new(User, "1"), "loop.first or loop.previtem.role in ['user', 'system']");
    // The result's text is in another turn too.
    let late = [call("a"), user.clone(), result(None, "1")];
    assert_eq!(render("false", &late).unwrap(), "a: u:1 t:1 ");
    assert_eq!(render(apart, &late).unwrap(), "a: t:1 u:1 ");
    let crossed = [call("a"), call("b"), user.clone(), result(Some("b"), "B"), result(Some("a"), "A")];
    assert_eq!(render(apart, &crossed).unwrap(), "a: t:A a: t:B u:1 ");
    assert_eq!(render(apart, &[result(Some("a"), "A"), user]).unwrap(), "u:A u:1 ");
    assert_refused(render("true", &late), &["leaves out", "`tool`"]);
}

#[test]
#[ignore = "needs LANEFUSE_TRL_TEMPLATES, which ci/test sets"]
fn real_templates_keep_every_result_and_take_any_schema() {
    let folder = std::path::PathBuf::from(std::env::var_os("LANEFUSE_TRL_TEMPLATES").unwrap());
    let tool = |parameters| json!({"type": "function", "function": {"name": "f", "parameters": parameters}});
    for name in ["gemma4", "gemma4_v10", "qwen3", "qwen3_5_think", "qwen3_coder", "llama3_1"] {
        let source = std::fs::read_to_string(folder.join(format!("{name}.jinja"))).unwrap();
        let template = tokenizer(CHATML).template_from(&source);
        let render = |messages, tools| {
            let given = Conversation { messages, tools };
            template.render_history(&given, true).unwrap_or_else(|cause| panic!("{name}: {cause}: {given:?}"))
        };
        let (user, found) = (Message::new(User, "?"), result(Some("a"), "Sunny"));
        for messages in [
            vec![user.clone(), call("a"), user.clone(), found.clone()],
            vec![user.clone(), call("a"), Message::new(System, "!"), found.clone()],
            vec![found.clone(), user.clone()],
        ] {
            let prompt = render(messages, Vec::new());
            assert!(prompt.contains("Sunny") && !prompt.contains("<|tool_response><|turn>"), "{name}: {prompt}");
        }
        let inner = json!({"type": "object", "description": "Where to", "properties": {}, "required": true});
        let prompt = render(vec![user.clone()], vec![tool(json!({"type": "object", "properties": {"a": inner}}))]);
        assert!(prompt.contains("Where to"), "{name}: {prompt}");
        for seed in 0..300 {
            render(vec![user.clone()], vec![tool(schema(&mut Random::new(seed), 3))]);
        }
    }
}
