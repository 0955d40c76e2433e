//! Evaluations, and the checkpoint that they find best.

use super::*;

/// The model soon learns the form of the replies, and later learns by heart what these rows contradict.
const RUN: &str = "train --model model --data rows.jsonl --eval-data other.jsonl --learning-rate 2e-2 \
                   --lr-scheduler-type constant --eval-steps 2 --load-best-model-at-end";

fn workspace() -> Workspace {
    let workspace = Workspace::new();
    workspace.write_rows("other.jsonl", &[("sky", "green"), ("grass", "white"), ("snow", "blue")]);
    workspace
}

/// The step and the loss of each evaluation.
fn evaluations(summary: &Value) -> Vec<(usize, f64)> {
    let entries = summary["log_history"].as_array().unwrap().iter();
    entries.filter_map(|entry| Some((entry["step"].as_u64()? as usize, entry["eval_loss"].as_f64()?))).collect()
}

fn lowest(summary: &Value) -> (usize, f64) {
    evaluations(summary).into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap()
}

#[test]
fn the_result_is_the_best_checkpoint_and_no_limit_removes_that() {
    let cases: [(&str, &str, &[usize]); 3] = [
        ("--save-steps 1 --save-total-limit 1", "model.safetensors", &[31]),
        ("--save-steps 1 --save-total-limit 3", "model.safetensors", &[30, 31]),
        ("--save-strategy no --lora-r 8", "adapter_model.safetensors", &[]),
    ];
    for (flags, weights, others) in cases {
        let workspace = workspace();
        let summary = workspace.json(&format!("{RUN} --max-steps 31 --output-dir out {flags}"));
        let ((best, loss), all) = (lowest(&summary), evaluations(&summary));
        assert_eq!(Vec::from_iter(all.iter().map(|&(step, _)| step)), Vec::from_iter((0..31).step_by(2).chain([31])));
        assert!((4..28).contains(&best), "{all:?}");
        assert_eq!([&summary["initial_eval_loss"], &summary["eval_loss"]], [all[0].1, loss]);
        assert_eq!(workspace.checkpoints("out"), [&[best], others].concat());
        let checkpoint = summary["best_model_checkpoint"].as_str().unwrap();
        assert!(checkpoint.ends_with(&format!("checkpoint-{best}")));
        assert!(workspace.files("out")[Path::new(weights)] == workspace.files(checkpoint)[Path::new(weights)]);
        assert_eq!(read_json(&workspace.path("out/trainer_state.json"))["best_global_step"], best);

        let result = if others.is_empty() { "out/merged" } else { "out" };
        let again = RUN.replace("--model model", &format!("--model {result} --max-steps 1 --output-dir again"));
        assert!((evaluations(&workspace.json(&again))[0].1 - loss).abs() < 1e-4);
    }
}

#[test]
fn the_best_checkpoint_outlives_a_resumption() {
    let workspace = workspace();
    let run = format!("{RUN} --save-steps 2 --save-total-limit 1 --resume-from-checkpoint");
    let (best, _) = lowest(&workspace.json(&format!("{run} --max-steps 28 --output-dir out")));
    let weights = |folder: &str| fs::read(workspace.path(folder).join("model.safetensors")).unwrap();
    let expected = weights("out");

    workspace.json(&format!("{run} out/checkpoint-28 --max-steps 30 --output-dir elsewhere"));
    assert!(workspace.checkpoints("elsewhere") == [best, 30] && weights("elsewhere") == expected);
    let without = run.replace("--load-best-model-at-end", "");
    workspace.json(&format!("{without} --max-steps 30 --output-dir out"));
    assert!(workspace.checkpoints("out") == [best, 30] && weights("out") != expected);
    workspace.json(&format!("{run} --max-steps 32 --output-dir out"));
    assert!(workspace.checkpoints("out") == [best, 32] && weights("out") == expected);

    let longer = format!("{run} --max-steps 34 --output-dir out");
    workspace.refused(&longer.replace("other.jsonl", "rows.jsonl"), &["chosen on other rows (--eval-data)"]);
    fs::write(workspace.path(&format!("out/checkpoint-{best}/model.safetensors")), "").unwrap();
    assert!(workspace.log(&longer).contains(&format!("warning: step {best} has the lowest evaluation loss")));
}

#[test]
fn the_summary_compares_only_evaluations_on_the_same_rows() {
    let workspace = workspace();
    let run = format!("{TRAIN} --learning-rate 1e-2 --output-dir out --resume-from-checkpoint --eval-data");
    let text = workspace.command(&format!("{run} rows.jsonl --max-steps 1")).output().unwrap().stdout;
    let text = String::from_utf8(text).unwrap();
    assert!(text.contains("\nbefore: evaluation loss ") && text.contains("\nafter:  evaluation loss "), "{text}");
    assert!(workspace.json(&format!("{run} rows.jsonl --max-steps 2"))["initial_eval_loss"].is_f64());
    let summary = workspace.json(&format!("{run} other.jsonl --max-steps 3"));
    assert!(summary["initial_eval_loss"].is_null() && summary["eval_loss"].is_f64());

    // This run has no step left to take.
    let on_rows = workspace.json(&format!("{run} rows.jsonl --max-steps 3"));
    let next = format!("{} rows.jsonl --max-steps 1", run.replace("--output-dir out", "--output-dir again"));
    let of_result = workspace.json(&next.replace("--model model", "--model out"));
    assert!(on_rows["eval_loss"].is_f64() && on_rows["eval_loss"] == of_result["initial_eval_loss"]);
}

/// The step and the bytes of each event in the output's files, in TensorBoard's order. No step may pass 127.
fn events(workspace: &Workspace, output: &str) -> Vec<(u8, Vec<u8>)> {
    let mut events = Vec::new();
    for file in workspace.files(&format!("{output}/runs")).into_values() {
        let mut rest = &file[..];
        while let Some(&length) = rest.first_chunk() {
            let (record, later) = rest.split_at(u64::from_le_bytes(length) as usize + 16);
            // A record has 12 bytes before its event, and that has 10 before its step.
            events.push((record[22], record[23..record.len() - 4].to_vec()));
            rest = later;
        }
    }
    events
}

#[test]
fn tensorboard_gets_each_figure_of_the_log_once() {
    let workspace = workspace();
    let run = format!("{RUN} --logging-steps 1 --report-to tensorboard --output-dir out --resume-from-checkpoint");
    workspace.json(&format!("{run} --max-steps 2"));
    let summary = workspace.json(&format!("{run} --max-steps 4"));
    let events = events(&workspace, "out");
    let steps_with = |part: &[u8]| {
        let has_part = |event: &[u8]| event.windows(part.len()).any(|window| window == part);
        Vec::from_iter(events.iter().filter(|(_, event)| has_part(event)).map(|&(step, _)| step))
    };
    assert_eq!(steps_with(b"train/grad_norm"), [1, 2, 3, 4]);
    for (step, loss) in evaluations(&summary) {
        assert_eq!(steps_with(&[&b"\x0a\x09eval/loss\x15"[..], &(loss as f32).to_le_bytes()].concat()), [step as u8]);
    }
    let session_start = b"\x3a\x02\x08\x01";
    assert_eq!(steps_with(session_start), [0, 3]);

    // This is all that a run leaves if it is killed before its first checkpoint.
    fs::create_dir(workspace.path("early")).unwrap();
    fs::rename(workspace.path("out/runs"), workspace.path("early/runs")).unwrap();
    workspace.json(&format!("{run} --max-steps 1 --output-dir early"));
}

#[test]
fn evaluation_rows_that_are_trained_on_get_a_warning() {
    let (workspace, run) = (workspace(), format!("{TRAIN} --max-steps 1"));
    let log = workspace.log(&format!("{run} --eval-data other.jsonl --eval-data rows.jsonl --output-dir shared"));
    assert!(log.contains("4 of the 7 different evaluation rows are trained on too"), "{log}");
    assert!(!workspace.log(&format!("{run} --eval-data other.jsonl --output-dir apart")).contains("trained on too"));
}
