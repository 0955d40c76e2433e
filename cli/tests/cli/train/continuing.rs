//! `--adapter`: a new run that starts from an earlier one's adapter.

use super::*;

const FIRST: &str = "--lora-r 4 --lora-alpha 12 --lora-targets q,v,down --learning-rate 2e-2 --max-steps 5";

#[test]
fn a_run_starts_where_the_adapter_is_and_keeps_its_shape() {
    let workspace = Workspace::new();
    workspace.write_rows("new.jsonl", &[("coal", "black"), ("2+2", "4")]);
    let first = workspace.json(&format!("{TRAIN} {FIRST} --eval-data new.jsonl --no-merge --output-dir first"));
    let before = workspace.files("first");
    assert!(!workspace.path("first/merged").exists());

    let run = "train --model model --data new.jsonl --eval-data new.jsonl --adapter first --threads 2";
    let second = workspace.json(&format!("{run} --learning-rate 2e-2 --max-steps 5 --output-dir second"));
    assert_eq!(second["initial_eval_loss"], first["eval_loss"]);
    assert!(second["eval_loss"].as_f64() < first["eval_loss"].as_f64());
    let config = |folder: &str| read_json(&workspace.path(folder).join("adapter_config.json"));
    assert_eq!(config("second"), config("first"));
    assert!(workspace.files("first") == before && workspace.path("second/merged").exists());

    // The first run's flags may be repeated, as a recipe does.
    workspace.json(&format!("{run} {FIRST} --output-dir third"));
    let weights = |folder: &str| fs::read(workspace.path(folder).join("adapter_model.safetensors")).unwrap();
    assert!(weights("third") == weights("second"));
}

#[test]
fn flags_that_the_adapter_contradicts_and_another_adapter_are_refused() {
    let workspace = Workspace::new();
    workspace.json(&format!("{TRAIN} {FIRST} --output-dir first --save-steps 4"));
    for (flags, cause) in [
        ("first --lora-r 8", "--lora-r is 8, but --adapter has 4"),
        ("first --lora-alpha 8", "--adapter has 12"),
        ("first --lora-dropout 0.1", "leave out --lora-dropout"),
        ("first --lora-targets q,v", "other targets"),
        ("first --output-dir first", "is not empty"),
        ("model", "adapter_config.json"),
        ("first/adapter_model.safetensors", "is a file, but an adapter is the folder"),
    ] {
        workspace.refused(&format!("{TRAIN} --output-dir out --adapter {flags}"), &[cause]);
    }
    let run = format!("{TRAIN} --output-dir out --resume-from-checkpoint --adapter first");
    workspace.json(&run);
    workspace.refused(&format!("{run}/checkpoint-4"), &["started from another --adapter"]);
}
