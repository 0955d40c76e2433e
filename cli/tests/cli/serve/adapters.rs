//! `--lora`: how a request chooses its adapters, and what is refused.

use lanefuse_engine::files::ModelFolder;

use super::*;

const LIST: &str = "/lora-adapters";

/// A model with the peft folders `sql`, `poems` and `old/sql`.
fn model_with_adapters() -> TempDir {
    let folder = model(CHATML);
    let base = ModelFolder::open(folder.path()).unwrap();
    for (name, rank, target) in [("sql", 4, "all-linear"), ("poems", 9, "k_proj"), ("old/sql", 2, "down_proj")] {
        tiny_model::write_adapter(&folder.path().join(name), &base, rank, &[target], rank as u64);
    }
    folder
}

fn output(folder: &TempDir, arguments: &str) -> Value {
    let done = command(folder.path(), "", &format!("{arguments} --json")).output().unwrap();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    serde_json::from_slice(&done.stdout).unwrap()
}

impl Server {
    fn greedy_text(&self, choice: Value) -> Value {
        let body = hello(with(json!({"temperature": 0, "max_tokens": 12, "ignore_eos": true}), choice));
        self.ask(CHAT, &body)["choices"][0]["message"]["content"].clone()
    }

    /// One member of each entry of the list at `pointer`.
    fn column(&self, route: &str, pointer: &str, member: &str) -> Value {
        let all = self.call(&format!("GET {route}"), "", "").json();
        all.pointer(pointer).unwrap().as_array().unwrap().iter().map(|entry| entry[member].clone()).collect()
    }
}

#[test]
fn a_request_chooses_by_model_or_by_lora_and_otherwise_gets_the_servers_scales() {
    let folder = model_with_adapters();
    let [base, sql] = ["", "--adapter sql"].map(|flags| Server::new(&folder, flags).greedy_text(json!({})));
    let server = Server::new(&folder, "--alias m --lora-scaled poems:0.5 --lora sql,old/sql --lora-scaled sql:0");
    assert_eq!(server.column(LIST, "", "path"), json!(["poems", "sql", "old/sql", "sql"]));
    assert_eq!(server.column(LIST, "", "scale"), json!([0.5, 1.0, 1.0, 0.0]));
    assert_eq!(server.column("/v1/models", "/data", "id"), json!(["m", "poems", "sql", "sql-2", "sql-3", "base"]));

    let scale = |id: usize, scale: f32| json!({"id": id, "scale": scale});
    let usual = server.greedy_text(json!({"lora": [scale(2, 1.0), scale(0, 0.5), scale(1, 1.0)]}));
    assert!(base != sql && usual != base && usual != sql);
    for (choice, expected) in [
        (json!({"model": "sql"}), &sql),
        (json!({"model": "m", "lora": [scale(1, 1.0)]}), &sql),
        (json!({"lora": [scale(1, 0.25), scale(3, 0.75)]}), &sql),
        (json!({"model": "base"}), &base),
        (json!({"lora": [scale(0, 0.0)]}), &base),
        (json!({"model": "m", "lora": []}), &usual),
        (json!({"model": "gpt-4o"}), &usual),
    ] {
        assert_eq!(&server.greedy_text(choice.clone()), expected, "{choice}");
    }

    assert_eq!(server.ask(LIST, &json!([scale(1, 1.0)])), json!({"success": true}));
    for (scales, cause) in [
        (json!([scale(0, 1.0), scale(4, 1.0)]), "no adapter 4"),
        (json!([scale(0, 1.0), scale(0, 1.0)]), "twice"),
        (json!([{"id": 0}]), "scale"),
        (json!({"id": 0, "scale": 1}), "sequence"),
    ] {
        server.refuses(LIST, &scales, cause);
        server.refuses(CHAT, &hello(json!({"lora": scales})), cause);
    }
    server.refuses(CHAT, &hello(json!({"lora": [{"id": 0, "scale": 1e39}]})), "finite");
    server.refuses(CHAT, &hello(json!({"lora": [scale(0, 1e38)]})), "from -1000 to 1000");
    for name in ["sql", "base"] {
        server.refuses(CHAT, &hello(json!({"model": name, "lora": [scale(0, 1.0)]})), "only one");
    }
    assert_eq!(server.column(LIST, "", "scale"), json!([0.0, 1.0, 0.0, 0.0]));
    assert_eq!(server.greedy_text(json!({})), sql);

    let waiting = Server::new(&folder, "--adapter sql --lora poems --lora-init-without-apply");
    assert_eq!((waiting.column(LIST, "", "scale"), waiting.greedy_text(json!({}))), (json!([0.0]), sql.clone()));
    assert_ne!(waiting.greedy_text(json!({"model": "poems"})), sql);
}

#[test]
fn a_model_that_names_nothing_is_logged_once_and_without_its_name() {
    let folder = model_with_adapters();
    let server = Server::new(&folder, "--alias m --lora sql --log-file log.txt");
    let warnings_after = |name| {
        server.greedy_text(json!({"model": name}));
        let log = std::fs::read_to_string(folder.path().join("log.txt")).unwrap();
        assert!(!log.contains("misspelt"), "{log}");
        log.matches("`model` is neither").count()
    };
    assert_eq!(["m", "sql", "base", "misspelt", "other"].map(warnings_after), [0, 0, 0, 1, 1]);
}

#[test]
fn every_route_that_runs_the_model_takes_the_choice() {
    let folder = model_with_adapters();
    let [server, alone] = ["--lora poems,sql --lora-init-without-apply", "--adapter sql"]
        .map(|flags| Server::new(&folder, &format!("--alias m --embeddings --pooling last {flags}")));
    let (chat, prompt, input) = (hello(json!({})), json!({"prompt": "Hi"}), json!({"input": "Hi"}));
    for (route, body, pointer) in [
        (CHAT, &chat, "/choices/0/message/content"),
        ("/v1/completions", &prompt, "/choices/0/text"),
        ("/completion", &prompt, "/content"),
        ("/v1/messages", &chat, "/content/0/text"),
        ("/v1/responses", &input, "/output/0/content/0/text"),
        ("/v1/embeddings", &input, "/data/0/embedding/0"),
    ] {
        let body = with(body.clone(), json!({"temperature": 0, "n_predict": 12, "ignore_eos": true}));
        let ask = |server: &Server, choice| server.ask(route, &with(body.clone(), choice));
        let [named, listed, bare] = [json!({"model": "sql"}), json!({"lora": [{"id": 1, "scale": 1}]}), json!({})]
            .map(|choice| ask(&server, choice));
        assert_eq!([&named["model"], &listed["model"]], ["sql", "m"], "{route}");
        let expected = ask(&alone, json!({})).pointer(pointer).unwrap().clone();
        let is_expected = |reply: Value| match (reply.pointer(pointer).unwrap(), expected.as_f64()) {
            (found, Some(number)) => (found.as_f64().unwrap() - number).abs() < 1e-4,
            (found, None) => *found == expected,
        };
        assert_eq!([named, listed, bare].map(is_expected), [true, true, false], "{route}");
    }
}

#[test]
fn a_quantised_base_takes_folders_and_gguf_files_and_the_plan_counts_them() {
    let folder = model_with_adapters();
    output(&folder, "export --model . --output q.gguf --type q8_0");
    output(&folder, "export --model . --adapter sql --adapter-only --output file.gguf --type f32");
    let serve =
        |flags: &str| Server::start(&mut command(folder.path(), "", &format!("serve --model q.gguf --port 0 {flags}")));
    let (server, expected) = (serve("--lora sql,file.gguf"), serve("--adapter sql").greedy_text(json!({})));
    let [of_folder, of_file, base] = ["sql", "file", "base"].map(|name| server.greedy_text(json!({"model": name})));
    assert!(of_folder == expected && of_file == expected && base != expected, "{of_folder} {of_file} {expected}");

    tiny_model::write_adapter(
        &folder.path().join("large"),
        &ModelFolder::open(folder.path()).unwrap(),
        2048,
        &["q_proj"],
        1,
    );
    let [without, with] = ["", "--lora large"]
        .map(|flags| output(&folder, &format!("fit --model q.gguf {flags}"))["total_bytes"].as_u64().unwrap());
    assert!(with >= without + 2 * 2048 * (64 + 64) * 4, "{with} against {without}");
}

#[test]
fn what_is_not_an_adapter_for_this_model_is_refused_by_name() {
    let (folder, other) = (model_with_adapters(), TempDir::new().unwrap());
    output(&folder, "export --model . --output q.gguf --type q8_0");
    output(&folder, "export --model . --adapter sql --adapter-only --output file.gguf --type f32");
    tiny_model::write_shape(&other.path().join("qwen3"), json!({}));
    tiny_model::write_shape(&other.path().join("narrow"), json!({"model_type": "llama"}));
    let shown = other.path().display();
    for (flags, cause) in [
        ("--model . --lora q.gguf", "is not a LoRA adapter"),
        ("--model . --lora absent.gguf", "absent.gguf"),
        ("--model . --lora org/name", "a hub id is not taken"),
        ("--model . --lora sql/adapter_model.safetensors", "adapter_config.json"),
        ("--model . --lora old", "adapter_config.json"),
        ("--model . --lora-scaled sql", "a colon"),
        ("--model . --lora-scaled sql:nan", "finite"),
        (&format!("--model {shown}/qwen3 --lora file.gguf"), "for the architecture \"llama\""),
        (&format!("--model {shown}/narrow --lora file.gguf"), "blk.0.attn_q.weight.lora_a"),
    ] {
        let done = command(folder.path(), "", &format!("fit {flags}")).output().unwrap();
        let message = String::from_utf8_lossy(&done.stderr);
        assert!(!done.status.success() && message.contains(cause), "{flags}: {message}");
    }
    let server = Server::new(&folder, "");
    assert_eq!(server.call("GET /lora-adapters", "", "").json(), json!([]));
    server.refuses(CHAT, &hello(json!({"lora": [{"id": 0, "scale": 1}]})), "--lora");
}
