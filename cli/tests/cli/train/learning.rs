//! A model learns its rows, and gives them back.

use super::*;

#[track_caller]
fn assert_knows_the_facts(workspace: &Workspace, flags: &str) {
    for (question, answer) in FACTS {
        let reply = workspace.json(&format!("generate {flags} --chat --temp 0 -n 12 --prompt {question}"));
        assert_eq!(reply["text"], answer, "{flags}");
    }
}

#[test]
fn full_fine_tuning_learns_with_each_optimiser() {
    let workspace = Workspace::new();
    let runs = ["--optim adamw", "--optim adamw_8bit --dtype bf16", "--optim adafactor --dtype bf16 --fused-backward"];
    for (index, flags) in runs.iter().enumerate() {
        workspace.json(&format!("{TRAIN} --output-dir out{index} --max-steps 40 --learning-rate 2e-2 {flags}"));
        assert_knows_the_facts(&workspace, &format!("--model out{index}"));
    }
}

#[test]
fn lora_learns_in_the_adapter_and_in_the_merged_model() {
    let workspace = Workspace::new();
    workspace
        .json(&format!("{TRAIN} --output-dir out --max-steps 60 --learning-rate 2e-2 --lora-r 8 --lora-dropout 0.05"));
    assert_knows_the_facts(&workspace, "--model model --adapter out");
    assert_knows_the_facts(&workspace, "--model out/merged");
    assert_ne!(workspace.json("generate --model model --chat --temp 0 -n 12 --prompt sky")["text"], "blue");
}

#[test]
#[cfg(feature = "sim")]
fn a_simulated_gpu_learns_and_answers() {
    let workspace = Workspace::new();
    workspace.json(&format!("{TRAIN} --output-dir out --max-steps 20 --learning-rate 2e-2 --device sim:gfx1201"));
    assert_knows_the_facts(&workspace, "--model out --device sim:gfx1201");
}

#[test]
fn evaluation_comes_first_and_follows_each_epoch() {
    let workspace = Workspace::new();
    let losses = |flags: &str, key: &str| {
        let summary = workspace.json(&format!("{TRAIN} --learning-rate 1e-2 --logging-steps 1 {flags}"));
        Vec::from_iter(summary["log_history"].as_array().unwrap().iter().filter_map(|entry| entry[key].as_f64()))
    };
    // An epoch is one step here, so its evaluation on the same rows is the next step's loss.
    let evaluated = losses("--output-dir a --eval-data rows.jsonl", "eval_loss");
    let trained = losses("--output-dir b", "loss");
    assert_eq!(evaluated.len(), 4);
    assert!(evaluated.iter().zip(&trained).all(|(a, b)| (a - b).abs() < 1e-5), "{evaluated:?} {trained:?}");

    let split = workspace.json(&format!("{TRAIN} --output-dir c --eval-split 0.25 --per-device-train-batch-size 1"));
    assert!(split["steps"] == 9 && split["eval_loss"].is_f64());
    workspace.refused(&format!("{TRAIN} --output-dir d --eval-split 0.9"), &["--eval-split is 0.9"]);
}

#[test]
fn a_loss_that_never_moves_is_plotted() {
    let flags = "--output-dir out --learning-rate 0 --logging-steps 1 --no-shuffle";
    let output = Workspace::new().command(&format!("{TRAIN} {flags}")).output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stderr).contains("loss by step"));
}
