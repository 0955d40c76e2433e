//! llama-server's flags and environment variables.

use super::*;

#[test]
fn its_command_lines_start_the_server() {
    let folder = model(CHATML);
    let flags = "--no-mmproj --offline --timeout 60 --log-file log --reasoning-effort low --no-reasoning-preserve \
                 --reasoning-budget 0 --mirostat 0 --typical 1.0 -sm layer -ot exps=CPU --ctx_size 512 -nocb -Cb ff --top-k -1";
    let server = Server::new(&folder, flags);
    assert!(
        server.log.contains("--no-mmproj has no effect") && server.log.contains("up to 512 tokens"),
        "{}",
        server.log
    );
    assert!(std::fs::read_to_string(folder.path().join("log")).unwrap().contains("listening on"));

    std::fs::write(folder.path().join("broken.jinja"), "{% for turn in messages %}").unwrap();
    let log = Server::new(&folder, "--chat-template-file broken.jinja").log.clone();
    assert!(log.contains("broken.jinja: the chat template stops at its line 1"), "{log}");
    for (flags, part) in [
        ("-m . --mirostat 2", "--mirostat 2 is not supported"),
        ("-m . --ssl-key-file key", "--ssl-key-file is not supported"),
        ("-m . -ot attn=CPU", "--override-tensor attn=CPU is not supported"),
        ("-m . --path ./public", "--path ./public is not supported: the server has its own chat page"),
        ("-m . --path=public", "--path public is not supported"),
        ("-m . -hfx a", "there is no flag -hfx"),
        ("-hf a/b:Q8_0 -hff m.gguf", "model \"a/b:m.gguf\""),
    ] {
        refused(&mut command(folder.path(), "", &format!("serve --port 0 {flags}")), &[part]);
    }
}

#[test]
fn rope_flags_lengthen_the_context_and_say_what_has_no_effect() {
    let folder = model(CHATML);
    let flags = "-c 0 --rope-scaling yarn --rope-scale 2 --rope-freq-scale 0.25 --yarn-orig-ctx 3000 --yarn-attn-factor 2 \
                 --yarn-beta-fast -1 --rope-freq-base 0";
    let log = Server::new(&folder, flags).log.clone();
    assert!(log.contains("up to 12000 tokens") && log.contains("--yarn-attn-factor has no effect"), "{log}");
    refused(&mut command(folder.path(), "", "serve --port 0 -m . --rope-scale -2"), &["--rope-scale is -2"]);
}

#[test]
fn its_variables_stand_for_flags_that_the_command_line_lacks() {
    let folder = model(CHATML);
    let mut command = command(folder.path(), "", "serve --alias given");
    let variables =
        [("MODEL", "."), ("PORT", "0"), ("ALIAS", "set"), ("CTX_SIZE", "512"), ("N_PARALLEL", "2"), ("NO_MMAP", "1")];
    command.envs(variables.map(|(name, value)| (format!("LLAMA_ARG_{name}"), value)));
    let server = Server::start(command.env("LLAMA_ARG_EMBEDDINGS", "0").env("LLAMA_ARG_MISSPELT", "1"));
    assert_eq!(server.call("GET /props", "", "").json()["model_alias"], "given");
    assert!(
        server.log.contains("2 slots of up to 256") && server.log.contains("LLAMA_ARG_MISSPELT is ignored"),
        "{}",
        server.log
    );
    refused(command.env("LLAMA_ARG_JINJA", "false"), &["--no-jinja is not supported"]);
}

#[test]
fn a_flag_outranks_the_variable_for_its_opposite() {
    let folder = model(CHATML);
    let flags = "serve -m . --port 0 --no-context-shift --jinja --kv-offload --no-webui-mcp-proxy --path tile";
    let mut command = command(folder.path(), "", flags);
    let variables = [("CONTEXT_SHIFT", "1"), ("JINJA", "0"), ("KV_OFFLOAD", "0"), ("UI_MCP_PROXY", "1")];
    let server = Server::start(command.envs(variables.map(|(name, value)| (format!("LLAMA_ARG_{name}"), value))));
    assert!(server.log.contains("LLAMA_ARG_JINJA stands for --no-jinja"), "{}", server.log);
    refused(command.env("LLAMA_ARG_STATIC_PATH", "public"), &["LLAMA_ARG_STATIC_PATH is not supported", "no files"]);
}

#[test]
fn reasoning_takes_each_of_its_words() {
    let folder = model("is {{ enable_thinking }}");
    for (word, expected) in [("true", "is True"), ("enabled", "is True"), ("0", "is False"), ("-1", "is ")] {
        let server = Server::new(&folder, &format!("-rea {word}"));
        assert_eq!(server.ask("/apply-template", &hello(json!({})))["prompt"], expected);
    }
}

#[test]
#[cfg(all(feature = "sim", target_os = "linux", target_arch = "x86_64"))]
fn a_pattern_of_experts_for_the_cpu_is_n_cpu_moe() {
    let folder = TempDir::new().unwrap();
    let experts =
        json!({"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32});
    tiny_model::write_shape(folder.path(), experts);
    let fit =
        |flags: &str| command(folder.path(), "", &format!("fit --model . --device sim:gfx1031 -c 64 --json {flags}"));
    let on_host = |flags| {
        serde_json::from_slice::<Value>(&fit(flags).output().unwrap().stdout).unwrap()["host"]["weights_bytes"].clone()
    };
    assert_eq!(
        [on_host("-ot exps=CPU"), on_host(r"-ot blk\.0\.ffn_(up|down|gate)_exps=CPU")],
        [on_host("-cmoe"), on_host("-ncmoe 1")]
    );
    assert_ne!(on_host("-ncmoe 1"), on_host(""));
    refused(&mut fit(r"-ot blk\.1\..*exps=CPU"), &["first layers"]);
}
