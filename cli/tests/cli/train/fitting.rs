//! `fit`, and what `generate` does with a model that is too large.

use serde_json::Value;

use super::{TRAIN, Workspace};

const SHAPES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/shapes");

fn bytes(summary: &Value, name: &str) -> u64 {
    summary[format!("{name}_bytes")].as_u64().unwrap()
}

impl Workspace {
    /// `fit` for one of the real shapes, whose folders have only a config.
    pub(super) fn fit(&self, shape: &str, flags: &str) -> Value {
        std::fs::create_dir_all(self.path(shape)).unwrap();
        std::fs::copy(format!("{SHAPES}/{shape}/config.json"), self.path(shape).join("config.json")).unwrap();
        self.json(&format!("fit --model {shape} {flags}"))
    }
}

#[test]
#[cfg(all(feature = "sim", target_os = "linux"))]
fn only_what_sliding_and_recurrent_layers_keep_is_counted() {
    const GIB: u64 = 1 << 30;
    let (workspace, flags) = (Workspace::new(), "--device sim:gfx1031 -np 1 -c 32768 --memory 100GiB");
    // 40 layers keep a window of 1,024 and a pass of 512, and 8 keep all, in bf16.
    let gemma = workspace.fit("gemma-4-12b", flags);
    assert_eq!(bytes(&gemma, "kv"), 2 * 2 * (40 * 1536 * 8 * 256 + 8 * 32768 * 512));
    // 10 layers keep all in 34 bytes for 32 values, and 30 a state in f32.
    let qwen = workspace.fit("qwen3.5-35b-a3b", &format!("{flags} -ctk q8_0 -ctv q8_0"));
    assert_eq!(bytes(&qwen, "kv"), 10 * 32768 * 2 * 2 * 256 / 32 * 34 + 30 * 4 * (32 * 128 * 128 + 3 * 8192));
    assert_eq!([&gemma["fits"], &qwen["fits"]], [true, true]);
    assert!((22 * GIB..23 * GIB).contains(&bytes(&gemma, "weights")), "{gemma}");
    assert!((64 * GIB..65 * GIB).contains(&bytes(&qwen, "weights")), "{qwen}");
}

#[test]
#[cfg(all(feature = "sim", target_os = "linux"))]
fn each_remedy_is_enough() {
    let (workspace, flags) = (Workspace::new(), "--device sim:gfx1031 -np 1 -c 262144 --memory 26GiB");
    let asked = workspace.fit("gemma-4-12b", flags);
    let remedies = asked["remedies"].as_array().unwrap();
    let changes = Vec::from_iter(remedies.iter().map(|remedy| remedy["change"].as_str().unwrap()));
    assert!(asked["fits"] == false && changes.last() == Some(&"a GGUF file in Q8_0"), "{asked}");
    for (remedy, change) in remedies.iter().zip(&changes).filter(|(_, change)| change.starts_with("--")) {
        let changed = workspace.fit("gemma-4-12b", &format!("{flags} {change}"));
        assert!(changed["fits"] == true && bytes(&changed, "total") == bytes(remedy, "total"), "{change}: {changed}");
    }
    let context: u64 = changes.iter().find_map(|change| change.strip_prefix("--ctx-size ")).unwrap().parse().unwrap();
    assert_eq!(workspace.fit("gemma-4-12b", &format!("{flags} -c {}", context + 256))["fits"], false);
}

#[test]
fn training_takes_what_fit_says() {
    let (workspace, long) = (Workspace::new(), "word ".repeat(20));
    workspace.write_rows("rows.jsonl", &[("say", long.as_str()); 4]);
    std::fs::write(workspace.path("run.toml"), "max-length = 64\nper-device-train-batch-size = 4\n").unwrap();
    for flags in ["--config run.toml", "--config run.toml --lora-r 4"] {
        let planned = workspace.json(&format!("fit --model model --train {flags}"));
        let run = workspace.json(&format!("{TRAIN} {flags} --max-steps 1 --output-dir out{}", flags.len()));
        assert_eq!(bytes(&planned, "total"), bytes(&run, "peak_memory"));
    }
    let asked = workspace.fit("gemma-4-12b", "--train --dtype bf16 --memory 40GiB");
    let change = asked["remedies"][0]["change"].as_str().unwrap();
    assert_eq!(asked["fits"], false);
    assert_eq!(workspace.fit("gemma-4-12b", &format!("--train --dtype bf16 --memory 40GiB {change}"))["fits"], true);
}

#[test]
#[cfg(all(feature = "sim", target_os = "linux"))]
fn a_model_that_is_too_large_is_split_or_refused_and_its_tokens_stay() {
    use serde_json::json;

    use super::tiny_model;

    let workspace = Workspace::new();
    let experts = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 3, "num_experts": 16, "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    });
    tiny_model::write_model(&workspace.path("experts"), experts, 1);
    tiny_model::write_model(&workspace.path("dense"), json!({"num_hidden_layers": 3, "intermediate_size": 512}), 1);
    for (model, flag) in [("experts", "--n-cpu-moe"), ("dense", "--n-gpu-layers")] {
        let generate =
            format!("generate --device sim:gfx1031 --dtype f32 --model {model} --prompt hello -n 6 --temp 0");
        let whole = workspace.json(&generate);
        let limit = bytes(&whole, "peak_memory") - 1;
        let limited = format!("{generate} --memory {limit}");
        let output = workspace.command(&limited).arg("--json").output().unwrap();
        let (log, split) = (String::from_utf8(output.stderr).unwrap(), serde_json::from_slice::<Value>(&output.stdout));
        assert!(log.contains(&format!("a part runs on the CPU: {flag}")), "{log}");
        assert!(split.is_ok_and(|split| split["tokens"] == whole["tokens"] && bytes(&split, "peak_memory") <= limit));
        for flags in ["--n-gpu-layers 0", "--n-gpu-layers 2 --n-cpu-moe 2", "--cpu-moe"] {
            assert_eq!(workspace.json(&format!("{generate} {flags}"))["tokens"], whole["tokens"], "{model} {flags}");
        }
        // Nothing is loaded first.
        std::fs::remove_file(workspace.path(model).join("model.safetensors")).unwrap();
        workspace.refused(&format!("{limited} --n-gpu-layers 99"), &["too little memory", "--memory allows", flag]);
        workspace.refused(&format!("{generate} --memory 2KiB"), &["No setting makes this model fit"]);
    }
}
