//! A request's members, its tools and its history.

use super::*;
use crate::random_requests::{chain_of_definitions, doubling_combinations, history, pick, schema};

/// A call in each format.
const CALLS: [&str; 4] = [
    "<tool_call>{{ c.function | tojson }}</tool_call>",
    "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}",
    "<tool_call><function={{ c.function.name }}>{% for k, v in c.function.arguments | items %}{{ k }}{% endfor %}",
    "<|tool_call>call:{{ c.function.name }}{ {{- c.function.arguments | dictsort }}",
];

/// As strict about a history as Qwen3.5's and Llama 3's templates together.
fn strict_template(call: &str) -> String {
    let rules = "{% for m in messages %}{{ raise_exception('System') if m.role == 'system' and not loop.first }}\
                 {{ raise_exception('Calls') if m.get('tool_calls', []) | length > 1 }}{% endfor %}\
                 {{ raise_exception('User') if not messages | selectattr('role', 'eq', 'user') | list }}{# </think> #}";
    rules.to_string() + &CHATML.replace("<call>{{ c.function | tojson }}</call>", call)
}

fn tool(parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": "f", "parameters": parameters}})
}

#[test]
fn any_tools_and_any_history_are_served_in_every_call_format() {
    for (call, first_seed) in CALLS.into_iter().zip((0..).step_by(1000)) {
        let folder = model(&strict_template(call));
        let server = Server::new(&folder, "");
        for seed in first_seed..first_seed + 50 {
            let random = &mut Random::new(seed);
            let tools = [tool(schema(random, 3)), json!({"name": "g", "parameters": schema(random, 2)})];
            let choice = pick(random, &["auto", "required", "required", "none"]);
            let request = json!({
                "messages": history(random), "tools": tools, "tool_choice": choice, "max_tokens": 100, "seed": seed,
                "stream": seed % 4 == 0,
            });
            let response = server.post(CHAT, &request);
            assert!(response.status == 200 && !response.text.contains("{\"error\""), "{request}: {}", response.text);
        }
    }
}

#[test]
fn a_schema_that_is_deep_or_wide_through_its_references_gets_a_reply_or_400() {
    let folder = model(&strict_template(CALLS[0]));
    let server = Server::new(&folder, "");
    server.ask(CHAT, &hello(json!({"json_schema": chain_of_definitions(400)})));
    for schema in [chain_of_definitions(5000), doubling_combinations(60)] {
        server.ask(CHAT, &hello(json!({"tools": [tool(schema.clone())], "tool_choice": "required"})));
        server.refuses(CHAT, &hello(json!({"json_schema": schema})), "limit");
    }
}

#[test]
fn the_effort_reaches_the_template_and_none_turns_thinking_off() {
    let folder = model("{{ messages[0].content }} {{ reasoning_effort }} {{ enable_thinking }} <think>{# </think> #}");
    let [plain, flagged, none] = ["", "--reasoning-effort high --reasoning-budget 0", "--reasoning-effort none"]
        .map(|flags| Server::new(&folder, flags));
    let off = "False <think>\n</think>\n\n";
    for (server, changes, expected) in [
        (&plain, json!({"reasoning_effort": "low"}), "Hi low True <think>".into()),
        (&plain, json!({"reasoning": {"effort": "low"}}), "Hi low True <think>".into()),
        (&plain, json!({"think": "high"}), "Hi high True <think>".into()),
        (&plain, json!({"thinking": false}), format!("Hi  {off}")),
        (&plain, json!({"reasoning": false}), format!("Hi  {off}")),
        (&plain, json!({"think": "low", "chat_template_kwargs": {"enable_thinking": false}}), format!("Hi low {off}")),
        (&none, json!({}), format!("Hi  {off}")),
        (&none, json!({"reasoning_effort": "high"}), "Hi high True <think>".into()),
        (&plain, json!({"reasoning_effort": "none"}), format!("Hi  {off}")),
        (&plain, json!({"thinking": {"type": "disabled"}}), format!("Hi  {off}")),
        (&flagged, json!({}), format!("Hi high {off}")),
        (&flagged, json!({"enable_thinking": true, "reasoning_effort": "low"}), "Hi low True <think>".into()),
    ] {
        assert_eq!(server.ask("/apply-template", &hello(changes))["prompt"], expected);
    }
}

#[test]
fn an_earlier_replys_thoughts_reach_the_template_by_any_of_their_names() {
    let folder = model("{% for turn in messages %}{{ turn.reasoning_content }}{{ turn.content }}{% endfor %}");
    let server = Server::new(&folder, "");
    for name in ["reasoning_content", "reasoning", "thinking"] {
        let messages = json!([{"role": "assistant", "content": "B", name: "A"}, {"role": "user", "content": "C"}]);
        assert_eq!(server.ask("/apply-template", &json!({"messages": messages}))["prompt"], "ABC");
    }
}

#[test]
fn a_member_that_would_change_the_reply_works_or_is_refused() {
    let folder = model(CHATML);
    let server = Server::new(&folder, "");
    for (name, value) in [
        ("thinking_budget_tokens", json!("many")),
        ("samplers", json!(["temperature", "top_k"])),
        ("min_tokens", json!(5)),
        ("guided_regex", json!("a+")),
        ("modalities", json!(["text", "audio"])),
        ("adaptive_target", json!(0.5)),
        ("skip_special_tokens", json!(false)),
        ("prompt_logprobs", json!(0)),
        ("add_special_tokens", json!(true)),
        ("thinking", json!(7)),
        ("reasoning", json!({"exclude": true})),
    ] {
        server.refuses(CHAT, &hello(json!({name: value})), name);
    }
    server.ask(CHAT, &hello(json!({"skip_special_tokens": true, "add_special_tokens": false})));
    server.ask("/v1/completions", &json!({"prompt": "a", "max_tokens": 1, "add_special_tokens": true}));
    let settings =
        json!({"prompt": "a", "n_predict": 1, "samplers": ["penalties", "dry", "top_k"], "repetition_penalty": 1.5});
    let found = &server.ask("/completion", &settings)["generation_settings"];
    assert_eq!(
        ["repeat_penalty", "top_k", "top_p", "temperature"].map(|name| found[name].as_f64().unwrap()),
        [1.5, 40.0, 1.0, 1.0]
    );

    let prompt = |changes| {
        let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Go"}]);
        server.ask("/apply-template", &with(json!({"messages": messages}), changes))["prompt"]
            .as_str()
            .unwrap()
            .to_string()
    };
    assert!(
        prompt(json!({})).ends_with("Go") && prompt(json!({"continue_final_message": false})).ends_with("assistant\n")
    );
    assert!(
        prompt(json!({"add_generation_prompt": false, "continue_final_message": false})).ends_with("Go<|im_end|>\n")
    );
}

#[test]
fn tools_are_checked_before_the_template_runs_and_simplified_if_it_rejects_them() {
    let tools = "{% for t in tools or [] %}{{ t.function.parameters.title }}\
                 {% for key in t.function.parameters.required %}{% endfor %}\
                 {% for a in range(99999 if t.function.parameters.default else 0) %}\
                 {% for b in range(99999) %}{% endfor %}{% endfor %}{% endfor %}";
    let folder = model(&(tools.to_string() + &strict_template(CALLS[0])));
    let server = Server::new(&folder, "");
    let deep = (0..100).fold(json!(0), |inner, _| json!([inner]));
    server.refuses(CHAT, &hello(json!({"tools": [tool(json!({"default": deep}))]})), "levels deep");
    let odd = hello(json!({"tools": [tool(json!({"title": "Kept", "required": true}))]}));
    server.ask(CHAT, &odd);
    assert!(server.ask("/apply-template", &odd)["prompt"].as_str().unwrap().starts_with("Kept"));
}
