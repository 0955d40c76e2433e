//! `--config`.

use super::*;

/// What a run of `config` and `flags` stored of its settings, and its count of steps.
fn settings(workspace: &Workspace, config: &str, flags: &str) -> (Value, Value) {
    fs::write(workspace.path("run.toml"), config).unwrap();
    let output = TempDir::new_in(&workspace.0).unwrap();
    let name = output.path().file_name().unwrap().display();
    workspace.json(&format!("{TRAIN} {flags} --config run.toml --output-dir {name}"));
    let state = read_json(&output.path().join("trainer_state.json"));
    (state["lanefuse"]["settings"].clone(), state["max_steps"].clone())
}

#[test]
fn the_shipped_recipes_run_as_they_say() {
    let workspace = Workspace::new();
    let mut expected = json!({
        "dtype": "bf16", "learning_rate": 5e-5, "lr_scheduler_type": "cosine", "warmup_steps": 10, "weight_decay": 0.01,
        "max_grad_norm": 1.0, "optim": "adamw", "per_device_train_batch_size": 1, "gradient_accumulation_steps": 6,
        "fused_backward": false, "no_shuffle": false, "seed": 3407, "objective": "sft", "beta": 0.0, "warmup_ratio": 0.0,
        "lora_r": 0, "lora_alpha": 0.0, "lora_dropout": 0.0, "lora_targets": [], "modules_to_save": [],
        "quantize_base": null,
    });
    let full = include_str!("../../../../examples/recipes/full.toml");
    assert_eq!(settings(&workspace, full, ""), (expected.clone(), json!(5)));

    let targets = ["q", "k", "v", "o", "gate", "up", "down"].map(|name| format!("{name}_proj"));
    let changes =
        json!({"learning_rate": 1e-4, "lora_r": 32, "lora_alpha": 64.0, "lora_dropout": 0.01, "lora_targets": targets});
    expected.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    assert_eq!(settings(&workspace, include_str!("../../../../examples/recipes/lora.toml"), ""), (expected, json!(8)));
}

#[test]
fn the_command_line_takes_precedence() {
    let workspace = Workspace::new();
    let config = "\u{feff}device = 'hip'\r\nlearning_rate = 0.5\r\nseed = 7\r\nmax-steps = 5\r\nlora-r = 2\r\nlora-targets = ['q', 'v']";
    let (found, steps) =
        settings(&workspace, config, "--learning-rate 1e-3 --lora-targets k_proj --num-train-epochs 2");
    assert_eq!(
        json!([found["learning_rate"], found["seed"], found["lora_targets"], steps]),
        json!([1e-3, 7, ["k_proj"], 2])
    );
    assert_eq!(settings(&workspace, config, "").1, 5);
    let (found, _) = settings(&workspace, "warmup-steps = 2", "--warmup-ratio 0.5");
    assert_eq!(json!([found["warmup_steps"], found["warmup_ratio"]]), json!([0, 0.5]));
}

#[test]
fn a_mistake_is_refused_with_its_file_and_key() {
    let workspace = Workspace::new();
    for (config, cause) in [
        ("learning-rte = 1e-4", "did you mean `learning-rate`?"),
        ("[lora]\nr = 4", "`lora` is not a setting"),
        ("optim = 'sgd'", "adafactor"),
        ("seed = true", "`seed` cannot be true"),
        ("warmup-steps = 1.5", "--warmup-steps"),
        ("fused-backward = 'no'", "--fused-backward"),
        ("max_steps = 1\nmax-steps = 2", "twice"),
        ("seed = ", "line 1"),
        ("", "no settings"),
        ("version = '1'", "without quotes"),
        ("version = 2", "format version 2"),
    ] {
        fs::write(workspace.path("run.toml"), config).unwrap();
        workspace.refused(&format!("{TRAIN} --dry-run --config run.toml"), &["run.toml", cause]);
    }
}

#[test]
fn repeated_inputs_add_up_or_are_refused_and_still_replace_a_recipes() {
    let workspace = Workspace::new();
    workspace.write_rows("more.jsonl", &FACTS[..1]);
    fs::write(workspace.path("run.toml"), "model = 'absent'\ndata = ['rows.jsonl', 'more.jsonl', 'more.jsonl']")
        .unwrap();
    let rows = |flags: &str| workspace.json(&format!("train --model model --dry-run {flags}"))["data"]["rows"].clone();
    assert_eq!(rows("--data rows.jsonl --data more.jsonl"), 5);
    assert_eq!([rows("--config run.toml"), rows("--config run.toml --data more.jsonl")], [6, 1]);
    let (found, _) = settings(&workspace, "lora-r = 2\nlora-targets = ['o']", "--lora-targets q --lora-targets v");
    assert_eq!(found["lora_targets"], json!(["q_proj", "v_proj"]));
    for (command, flag) in [("train", "model"), ("train", "config"), ("serve", "adapter"), ("fit", "model-draft")] {
        workspace.refused(&format!("{command} --{flag} a --{flag}=b"), &[&format!("--{flag} is given twice")]);
    }
}
