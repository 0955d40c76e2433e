//! What cannot work gives an error that names the cause, and loses nothing.

use super::*;

#[test]
fn a_bad_model_or_row_is_refused_before_anything_is_written() {
    let workspace = Workspace::new();
    let weights = fs::read(workspace.path("model/model.safetensors")).unwrap();
    let model = |name: &str, changes, weights: Option<&[u8]>| {
        tiny_model::write_shape(&workspace.path(name), changes);
        weights.inspect(|bytes| fs::write(workspace.path(name).join("model.safetensors"), bytes).unwrap());
    };
    model("bare", json!({}), None);
    model("cut", json!({}), Some(&weights[..weights.len() - 100]));
    model("empty", json!({}), Some(&[]));
    model("alien", json!({"model_type": "mamba"}), Some(&weights));
    model("wider", json!({"intermediate_size": 72}), Some(&weights));
    model("odd", json!({"hidden_size": 36}), Some(&weights));
    model("balanced", json!({"model_type": "qwen3_moe", "output_router_logits": true}), None);
    workspace.refused("train --data rows.jsonl --output-dir out --model balanced", &["load-balancing loss"]);
    for (model, cause) in [
        ("nowhere", "no such folder"),
        ("bare", "neither model.safetensors"),
        ("cut", "runs past the end of the file"),
        ("empty", "is cut short"),
        ("alien", "mamba"),
        ("wider", "but the config implies"),
        ("odd", "36"),
    ] {
        workspace.refused(&format!("train --data rows.jsonl --output-dir out --model {model}"), &[cause]);
        workspace.refused(&format!("generate --prompt sky --model {model}"), &[cause]);
    }
    fs::write(workspace.path("bad.jsonl"), "{\"text\": \"fine\"}\n{\"text\": 5}\n").unwrap();
    for (flags, cause) in [
        ("--data bad.jsonl", "bad.jsonl, line 2"),
        ("--eval-data bad.jsonl", "bad.jsonl, line 2"),
        ("--data nowhere.jsonl", "nowhere.jsonl"),
        ("--max-length 3", "no token is labelled"),
        ("--learning-rate nan", "--learning-rate is NaN"),
        ("--per-device-train-batch-size 0", "at least 1"),
        ("--beta 0.1", "needs --objective dpo"),
        ("--warmup-ratio 1.5", "from 0 to 1"),
        ("--warmup-ratio 0.1 --warmup-steps 2", "give one"),
        ("--eval-steps 2", "--eval-steps needs rows to evaluate on"),
        ("--load-best-model-at-end", "add --eval-data or --eval-split"),
        ("--lora-alpha 4", "need --lora-r"),
        ("--lora-r 4 --lora-dropout 1", "dropout"),
        ("--lora-r 4 --lora-targets q_prj", "\"q_prj\""),
        ("--lora-r 4000000000", "4000000000"),
        ("--fused-backward --gradient-accumulation-steps 2", "cannot accumulate"),
        ("--fused-backward --max-grad-norm 1", "cannot clip"),
        ("--memory 4KiB", "No setting makes this model fit"),
    ] {
        workspace.refused(&format!("{TRAIN} --output-dir out {flags}"), &[cause]);
    }
    assert!(!workspace.path("out").exists());
}

/// One bit of this file is flipped, which makes the Parquet reader panic.
#[test]
fn a_broken_template_file_is_named_and_no_row_is_blamed() {
    let workspace = Workspace::new();
    for (source, cause) in [("{% for turn in messages %}", "line 1"), ("\n{{ messages | nonesuch }}", "line 2")] {
        fs::write(workspace.path("broken.jinja"), source).unwrap();
        for command in ["train --dry-run", "eval"] {
            let run = format!("{command} --model model --data rows.jsonl --chat-template-file broken.jinja");
            let message = workspace.refused(&run, &["broken.jinja", cause]);
            assert!(!message.contains("rows.jsonl"), "{message}");
        }
    }
}

#[test]
fn a_damaged_parquet_file_prints_no_panic() {
    let workspace = Workspace::new();
    fs::write(workspace.path("damaged.parquet"), include_bytes!("damaged.parquet")).unwrap();
    workspace.refused(&format!("{TRAIN} --dry-run --data damaged.parquet"), &["its contents contradict its schema"]);
}

#[test]
fn a_folder_with_earlier_work_is_left_alone() {
    let workspace = Workspace::new();
    fs::create_dir(workspace.path("out")).unwrap();
    fs::write(workspace.path("out/.gitkeep"), "").unwrap();
    workspace.json(&format!("{TRAIN} --output-dir out"));
    workspace.json(&format!("{TRAIN} --output-dir other --save-strategy no"));
    let before = workspace.files("");
    for flags in [
        "out",
        "model",
        "other --resume-from-checkpoint",
        "other --resume-from-checkpoint out/checkpoint-3",
        "out/checkpoint-3",
    ] {
        workspace.refused(&format!("{TRAIN} --output-dir {flags}"), &["is not empty"]);
    }
    workspace.refused(&format!("{TRAIN} --output-dir rows.jsonl"), &["rows.jsonl"]);
    assert!(workspace.files("") == before);
}

#[test]
fn a_loss_that_is_not_finite_stops_the_run_and_is_never_saved() {
    let workspace = Workspace::new();
    let flags = "--max-steps 50 --learning-rate 1e30 --warmup-steps 1 --save-steps 1 --save-total-limit 1";
    workspace.refused(&format!("{TRAIN} --output-dir out {flags}"), &["is not finite", "lower --learning-rate"]);
    let [step] = workspace.checkpoints("out")[..] else { panic!("there should be one checkpoint") };
    let saved = lanefuse_engine::files::ModelFolder::open(workspace.path(&format!("out/checkpoint-{step}"))).unwrap();
    let weights = saved.weights().unwrap();
    for (name, shape) in saved.config().tensors() {
        assert!(weights.get(&name, &shape).unwrap().to_f32().iter().all(|value| value.is_finite()), "{name}");
    }
    assert!(!workspace.path("out/model.safetensors").exists());

    tiny_model::write_weights(&workspace.path("model"), |_, _| f32::NAN);
    workspace.refused(&format!("{TRAIN} --output-dir new"), &["is not finite", "check the model's weights"]);
}

#[test]
fn the_flags_that_a_refusal_suggests_fit() {
    let workspace = Workspace::new();
    tiny_model::write_model(&workspace.path("model"), json!({"hidden_size": 64, "num_hidden_layers": 8}), 1);
    workspace.write_rows("rows.jsonl", &[("short", "row"), ("long", &"row ".repeat(40))]);
    let asked =
        format!("{TRAIN} --max-steps 1 --no-gradient-checkpointing --max-grad-norm 1 --gradient-accumulation-steps 2");
    let needed = |flags: &str| workspace.json(&format!("{flags} --dry-run"))["memory"]["total_bytes"].as_u64().unwrap();
    let (mut cap, mut suggestions) = (needed(&format!("{asked} --memory 1KiB")) - 1, Vec::new());
    loop {
        let run = format!("{asked} --output-dir out{cap} --memory {cap}");
        let message = workspace.refused(&run, &["too little memory", "--memory allows"]);
        let Some((flags, _)) = message.split_once("fit with:\n  ").and_then(|(_, rest)| rest.split_once(" (")) else {
            break;
        };
        assert!(workspace.json(&format!("{run} {flags}"))["peak_memory_bytes"].as_u64().unwrap() <= cap);
        cap = needed(&format!("{asked} {flags} --memory 1KiB")) - 1;
        suggestions.push(flags.to_owned());
    }
    for flag in ["--gradient-checkpointing", "bf16", "adamw_8bit", "adafactor", "--fused-backward", "--max-length"] {
        assert!(suggestions.iter().any(|flags| flags.contains(flag)), "{flag} is not in {suggestions:?}");
    }
}

#[test]
fn a_dry_run_needs_no_weights_and_writes_nothing() {
    let workspace = Workspace::new();
    fs::remove_file(workspace.path("model/model.safetensors")).unwrap();
    let before = workspace.files("");
    let summary = workspace.json(&format!("{TRAIN} --dry-run --output-dir out"));
    assert_eq!(summary["rows"][0], "<user>sky<end><assistant>⟦blue<end>⟧");
    assert!(summary["fits"] == true && summary["steps"] == 3);
    assert_eq!(workspace.json(&format!("{TRAIN} --dry-run --memory 4KiB"))["fits"], false);
    assert!(workspace.files("") == before && !workspace.path("out").exists());
}
