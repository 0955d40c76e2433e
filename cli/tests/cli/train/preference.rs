//! `--objective dpo`.

use std::f64::consts::LN_2;

use super::*;

const DPO: &str = "train --objective dpo --model model --data pairs.jsonl";

fn turns(texts: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    roles.zip(texts).map(|(role, content)| json!({"role": role, "content": content})).collect()
}

fn reply(text: &str) -> Value {
    json!([{"role": "assistant", "content": text}])
}

/// A dry run on this one row.
fn preview(workspace: &Workspace, row: &Value) -> String {
    fs::write(workspace.path("pairs.jsonl"), row.to_string()).unwrap();
    format!("{DPO} --dry-run")
}

#[test]
fn each_layout_gives_the_same_pair() {
    let workspace = Workspace::new();
    let whole = |last| turns(&["a", "b", "c", last]);
    let prompt = turns(&["a", "b", "c"]);
    for row in [
        json!({"prompt": prompt, "chosen": reply("yes"), "rejected": reply("no")}),
        json!({"prompt": prompt, "chosen": "yes", "rejected": "no"}),
        json!({"prompt": prompt.to_string(), "chosen": reply("yes").to_string(), "rejected": reply("no").to_string()}),
        json!({"chosen": whole("yes"), "rejected": whole("no")}),
        json!({"prompt": "c", "chosen": whole("yes"), "rejected": whole("no"), "messages": whole("yes")}),
        json!({"prompt": prompt, "chosen": whole("yes"), "rejected": whole("no")}),
        json!({"history": [["a", "b"]], "instruction": "c", "chosen": "yes", "rejected": "no"}),
    ] {
        let expected =
            ["yes", "no"].map(|text| format!("<user>a<end><assistant>b<end><user>c<end><assistant>⟦{text}<end>⟧"));
        assert_eq!(workspace.json(&preview(&workspace, &row))["rows"], json!(expected), "{row}");
    }
    for row in [
        json!({"prompt": "Sky is", "chosen": " blue", "rejected": " red<end>"}),
        json!({"chosen": "Sky is blue", "rejected": "Sky is red"}),
    ] {
        let run = preview(&workspace, &row);
        assert_eq!(workspace.json(&run)["rows"], json!(["Sky is⟦ blue<end>⟧", "Sky is⟦ red<end>⟧"]));
        assert!(workspace.log(&run).contains("skip the model's chat template"));
    }
    let run = preview(&workspace, &json!({"prompt": "q", "chosen": "y", "rejected": "n", "score": 3}));
    let summary = workspace.json(&format!("{run} --columns instruction=prompt"));
    assert_eq!(summary["rows"][1], "<user>q<end><assistant>⟦n<end>⟧");
    assert!(summary["data"]["rows"] == 1 && summary["data"]["ignored_columns"] == json!(["score"]));
}

#[test]
fn turns_in_a_string_are_found_by_one_rule_in_pairs_and_in_tables() {
    let workspace = Workspace::new();
    let turn = r#"{"role": "user", "content": "a"}"#;
    for (prompt, expected) in [
        (format!(" [{turn}]"), Ok("<user>a<end>")),
        ("[1, 2]".into(), Ok("[1, 2]")),
        (format!("[{turn}, 5]"), Err("turn 2 of `prompt`")),
        (format!("[{turn}]").replace('"', "'"), Err("json.dumps")),
    ] {
        fs::write(workspace.path("table.csv"), format!("prompt,completion\n\"{}\",y\n", prompt.replace('"', "\"\"")))
            .unwrap();
        let pair = preview(&workspace, &json!({"prompt": prompt, "chosen": "y", "rejected": "n"}));
        for run in [&pair, "train --model model --data table.csv --dry-run"] {
            match expected {
                Ok(text) => assert!(workspace.json(run)["rows"][0].as_str().unwrap().contains(text), "{prompt}: {run}"),
                Err(cause) => _ = workspace.refused(run, &[cause]),
            }
        }
    }
}

#[test]
fn a_row_that_is_no_pair_is_refused_and_a_pair_is_dropped_whole() {
    let workspace = Workspace::new();
    let unweighted = json!([{"role": "assistant", "content": "y", "weight": 0}]);
    for (row, cause) in [
        (json!({"prompt": "q", "chosen": "y"}), "needs `chosen` and `rejected`"),
        (json!({"question": "q", "chosen": "y", "rejected": "n"}), "name that with --columns"),
        (json!({"chosen": reply("y"), "rejected": reply("n")}), "has no `prompt`"),
        (json!({"chosen": [], "rejected": reply("n")}), "has no `prompt`"),
        (json!({"prompt": "q", "chosen": 1, "rejected": "n"}), "`chosen` is a number"),
        (json!({"prompt": "q", "chosen": reply("y"), "rejected": [{"content": "n"}]}), "turn 1 of `rejected`"),
        (json!({"prompt": "q", "chosen": unweighted, "rejected": "n"}), "`weight` 0"),
        (json!({"prompt": "q", "chosen": "y", "rejected": "n", "images": ["a.png"]}), "`images`"),
    ] {
        workspace.refused(&preview(&workspace, &row), &["pairs.jsonl, line 1", cause]);
    }
    let run =
        preview(&workspace, &json!({"chosen": turns(&["a", "b", "q", "y"]), "rejected": turns(&["a", "b", "q"])}));
    workspace.refused(&run, &["no token is labelled"]);

    workspace.write_pairs();
    let report = &workspace.json(&format!("{run} --max-length 7"))["data"];
    assert_eq!([&report["rows"], &report["rows_cut_before_reply"], &report["tokens"]], [2, 2, 28]);
    workspace.refused(&format!("{run} --beta 0"), &["--beta is 0"]);
    workspace.refused(&run.replace("--objective dpo", ""), &["preference data", "--objective dpo"]);
}

#[test]
fn the_reference_is_the_model_as_it_starts_and_the_chosen_replies_gain_on_it() {
    let workspace = Workspace::new();
    workspace.write_pairs();
    workspace.json(&format!("{TRAIN} --lora-r 4 --learning-rate 2e-2 --output-dir tuned"));
    let run = format!("{DPO} --eval-data pairs.jsonl --learning-rate 1e-2 --logging-steps 1 --max-steps 6");
    for (index, flags) in ["", "--lora-r 4 --lora-dropout 0.5", "--adapter tuned"].iter().enumerate() {
        let summary = workspace.json(&format!("{run} {flags} --output-dir out{index}"));
        let log = summary["log_history"].as_array().unwrap();
        let (first_step, last) = (&log[1], log.last().unwrap());
        assert_eq!([&log[0]["eval_loss"], &first_step["loss"], &first_step["rewards/margins"]], [LN_2, LN_2, 0.0]);
        assert!(last["eval_rewards/accuracies"] == 1.0 && last["eval_rewards/margins"].as_f64() > Some(0.2), "{last}");
        assert_eq!(workspace.path(&format!("out{index}/checkpoint-6/reference.bin")).exists(), index != 1);
    }
}

#[test]
fn a_run_that_grows_or_gets_other_evaluation_rows_keeps_its_reference() {
    let workspace = Workspace::new();
    workspace.write_pairs();
    let run = format!(
        "{DPO} --learning-rate 1e-2 --lr-scheduler-type constant --per-device-train-batch-size 1 --resume-from-checkpoint"
    );
    assert!(workspace.log(&format!("{run} --max-steps 1 --output-dir grown")).contains("probabilities of 1 pair\n"));
    let run = format!("{run} --eval-data pairs.jsonl --max-steps");
    let [grown, unbroken] = ["grown", "unbroken"].map(|output| {
        let loss = workspace.json(&format!("{run} 5 --output-dir {output}"))["eval_loss"].clone();
        (loss, fs::read(workspace.path(output).join("model.safetensors")).unwrap())
    });
    assert!(grown == unbroken);
    assert!(!workspace.log(&format!("{run} 6 --output-dir grown")).contains("computing the reference"));
    workspace.refused(&format!("{run} 7 --output-dir grown --beta 0.2"), &["--beta was 0.1"]);
    fs::write(workspace.path("grown/checkpoint-6/reference.bin"), "").unwrap();
    workspace.refused(&format!("{run} 7 --output-dir grown"), &["reference.bin", "damaged"]);
}

#[test]
fn bench_and_fit_count_both_sequences_of_a_pair() {
    let workspace = Workspace::new();
    for flags in ["", "--lora-r 2"] {
        let flags = format!("{flags} --model model --objective dpo --max-length 16 --per-device-train-batch-size 3");
        let (bench, fit) = (
            workspace.json(&format!("bench train --iterations 1 {flags}")),
            workspace.json(&format!("fit --train {flags}")),
        );
        assert_eq!([&bench["tokens"], &fit["pass_tokens"]], [96, 96]);
        assert!(bench["peak_memory_bytes"].as_u64().unwrap() <= fit["total_bytes"].as_u64().unwrap());
    }
}
