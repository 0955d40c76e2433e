//! What a model's files say about drawing its tokens, and models that are damaged.

use super::*;

fn export(folder: &TempDir, flags: &str) -> String {
    let output = command(folder.path(), "", &format!("export --overwrite {flags}")).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    log
}

#[test]
fn a_models_own_defaults_hold_unless_a_flag_or_a_request_says_otherwise() {
    let folder = model(CHATML);
    let tokens = |server: &Server, changes| {
        let request = json!({"prompt": "a", "n_predict": 6, "return_tokens": true, "seed": 1});
        server.ask("/completion", &with(request, changes))["tokens"].clone()
    };
    let plain = Server::new(&folder, "");
    let favourite = tokens(&plain, json!({"temperature": 0}))[0].clone();
    let banned = json!({"logit_bias": [[favourite, false]]});
    let [greedy, drawn] =
        [0.0, 0.8].map(|temperature| tokens(&plain, with(banned.clone(), json!({"temperature": temperature}))));
    assert_ne!(greedy, drawn);

    let defaults = json!({"top_k": 1, "suppress_tokens": [favourite], "typical_p": 0.5});
    write_json(folder.path().join("generation_config.json"), &defaults);
    let log = export(&folder, "--model . --output m.gguf --type f32");
    assert!(log.contains("`typical_p` is not used") && log.contains("100% written"), "{log}");
    for model in [".", "m.gguf"] {
        let start =
            |flags| Server::start(&mut command(folder.path(), "", &format!("serve --port 0 --model {model} {flags}")));
        let server = start("");
        assert_eq!(
            [tokens(&server, json!({})), tokens(&server, json!({"top_k": 40}))],
            [greedy.clone(), drawn.clone()]
        );
        assert_eq!(tokens(&start("--top-k 40"), json!({})), drawn);
    }
}

#[test]
#[cfg(all(feature = "sim", target_os = "linux", target_arch = "x86_64"))]
fn the_peak_memory_of_a_split_model_is_that_of_all_its_cards() {
    let folder = TempDir::new().unwrap();
    tiny_model::write_model(folder.path(), json!({"num_hidden_layers": 3}), 1);
    let flags = "-c 32 -np 1 --device sim:gfx1031,sim:gfx1201 --tensor-split 2,1";
    let plan = command(folder.path(), "", &format!("fit --model . --json {flags}")).output().unwrap().stdout;
    let plan = serde_json::from_slice::<Value>(&plan).unwrap();
    let peak = super::speculation::peak_bytes(&Server::new(&folder, flags));
    assert!(peak >= plan["weights_bytes"].as_u64().unwrap() + plan["kv_bytes"].as_u64().unwrap(), "{peak}: {plan}");
}

#[test]
fn weights_that_are_not_finite_give_an_error_and_the_server_lives_on() {
    for damaged in ["model.layers.0.mlp.down_proj.weight", "lm_head.weight"] {
        let folder = model(CHATML);
        tiny_model::write_weights(folder.path(), |name, at| if name == damaged && at == 100 { f32::NAN } else { 0.1 });
        refused(&mut command(folder.path(), "", "generate --model . --prompt a"), &["not finite"]);
        let server = Server::new(&folder, "");
        let response = server.post(CHAT, &hello(json!({})));
        assert!(response.status == 500 && response.text.contains("not finite"), "{}", response.text);
        assert_eq!(server.call("GET /health", "", "").status, 200);
    }

    // In a quantised file, the same is a norm's weight or a block's scale.
    let folder = model(CHATML);
    export(&folder, "--model . --output m.gguf --type q8_0");
    let whole = std::fs::read(folder.path().join("m.gguf")).unwrap();
    for start in [whole.len() / 2, whole.len() - 64] {
        let mut damaged = whole.clone();
        damaged[start..start + 64].fill(0xff);
        std::fs::write(folder.path().join("m.gguf"), damaged).unwrap();
        refused(&mut command(folder.path(), "", "generate --model m.gguf --prompt a"), &["not finite"]);
    }
}

#[test]
fn an_adapter_is_exported_with_the_base_that_it_names_and_runs_on_the_file_that_it_was_trained_on() {
    let folder = model(CHATML);
    let run = |arguments: &str| {
        let output = command(folder.path(), "", arguments).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && !log.contains("warning"), "{log}");
        log
    };
    std::fs::write(folder.path().join("rows"), r#"{"prompt": "a", "completion": "b"}"#).unwrap();
    run("train --model . --data rows --lora-r 2 --max-steps 1 --output-dir out");
    export(&folder, "--model out --output a.gguf");
    export(&folder, "--model . --adapter out --output b.gguf");
    assert!(
        std::fs::read(folder.path().join("a.gguf")).unwrap() == std::fs::read(folder.path().join("b.gguf")).unwrap()
    );
    run("train --model a.gguf --data rows --lora-r 2 --max-steps 1 --output-dir again");
    assert!(run("generate --model again --prompt a -n 1").contains("whose base is a.gguf"));

    // Alone, it is the same whether its base is a folder or a GGUF file.
    run("export --model again --adapter-only --output c.gguf");
    export(&folder, "--model . --adapter again --adapter-only --type f32 --output d.gguf");
    let read = |name| std::fs::read(folder.path().join(name)).unwrap();
    assert!(read("c.gguf") == read("d.gguf"));
    std::fs::write(folder.path().join("out/chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    let log = export(&folder, "--model out --adapter-only --output c.gguf");
    assert!(log.contains("warning") && log.contains("--chat-template-file out"), "{log}");
    refused(&mut command(folder.path(), "", "export --model . --adapter-only --output e.gguf"), &["needs an adapter"]);
}
