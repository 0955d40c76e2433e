//! A model that is split by layers over simulated cards of two families.

use super::*;

const TWO: &str = "--device sim:gfx1031,sim:gfx1201";
const GENERATE: &str = "generate --model model --prompt sky -n 5 --temp 0 --dtype f32";

fn with_three_layers() -> Workspace {
    let workspace = Workspace::new();
    tiny_model::write_model(&workspace.path("model"), json!({"num_hidden_layers": 3}), 1);
    workspace
}

fn of_each(list: &Value, name: &str) -> Vec<u64> {
    list.as_array().unwrap().iter().map(|entry| entry[name].as_u64().unwrap()).collect()
}

#[test]
fn two_families_give_the_tokens_of_one_device() {
    let workspace = with_three_layers();
    let expected = workspace.json(&format!("{GENERATE} --device sim:gfx1201"))["tokens"].clone();
    assert_eq!(expected.as_array().unwrap().len(), 5);
    for flags in ["--tensor-split 2,1", "--split-mode layer --n-gpu-layers 2", "--model-draft model --draft-max 2"] {
        assert_eq!(workspace.json(&format!("{GENERATE} {TWO} {flags}"))["tokens"], expected, "{flags}");
    }
    let bench =
        workspace.json("bench model --model model -p 2 -n 1 --device sim:gfx1201,sim:gfx1201 --tensor-split 1,2");
    assert_eq!(bench["layers"], json!([1, 2]));
}

#[test]
fn reports_cover_every_card_and_say_each_thing_once() {
    let workspace = with_three_layers();
    let bench = format!("bench train --model model --max-length 8 --iterations 1 {TWO} --tensor-split 2,1");
    let output = workspace.command(&format!("{bench} --json")).output().unwrap();
    let (report, log) =
        (serde_json::from_slice::<Value>(&output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    let device = report["device"].as_str().unwrap();
    assert!(device.contains("gfx1031") && device.contains("gfx1201"), "{device}");
    assert_eq!(log.matches("not real hardware").count(), 1, "{log}");
    let log = workspace.log(&format!("{GENERATE} {TWO} --tensor-split 2,1"));
    assert!(log.contains("2 layers in") && log.contains("1 layer in"), "{log}");
}

#[test]
fn a_card_that_is_listed_twice_has_its_memory_once() {
    let workspace = Workspace::new();
    let plan = workspace.json("fit --model model --memory 1GiB --device sim:gfx1201,sim:gfx1031,sim:gfx1201");
    assert_eq!(of_each(&plan["devices"], "available_bytes"), [1 << 29, 1 << 30, 1 << 29]);
}

#[test]
fn fit_plans_each_card_and_moves_layers_from_the_one_with_the_head() {
    let workspace = Workspace::new();
    let shape = json!({"num_hidden_layers": 16, "hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 65536});
    tiny_model::write_shape(&workspace.path("large"), shape);
    let fit = |flags: &str| workspace.json(&format!("fit --model large -c 64 -np 1 --memory 450MiB {TWO} {flags}"));
    let [one, even, chosen] = ["-sm none", "-ts 1,1", ""].map(fit);
    assert_eq!([&one["fits"], &even["fits"], &chosen["fits"]], [false, false, true]);
    assert_eq!([of_each(&one["devices"], "layers"), of_each(&even["devices"], "layers")], [vec![16], vec![8, 8]]);
    for name in ["weights_bytes", "kv_bytes"] {
        assert_eq!(one[name], of_each(&chosen["devices"], name).iter().sum::<u64>());
    }
    let [first, last] = of_each(&chosen["devices"], "layers")[..] else { panic!("{chosen}") };
    assert_eq!(even["remedies"][0]["change"], format!("--tensor-split {first},{last}"));
    assert_eq!(fit(&format!("-ts {first},{last}"))["devices"], chosen["devices"]);
}

#[test]
fn a_split_that_cannot_be_made_is_refused_with_its_cause() {
    let workspace = Workspace::new();
    for (flags, words) in [
        (format!("{TWO} --tensor-split 1,1,1"), "lists 2 devices"),
        (format!("{TWO} --split-mode row"), "by whole layers"),
        ("--device sim:gfx1031 --tensor-split 1,1".into(), "stands for sim:gfx1031 only"),
        ("--device cpu,sim:gfx1031".into(), "over GPUs only"),
    ] {
        workspace.refused(&format!("{GENERATE} {flags}"), &[words]);
    }
    workspace.refused(&format!("eval --model model --data rows.jsonl {TWO}"), &["measured on one device"]);
    workspace.refused(&format!("bench model --model model --profile {TWO}"), &["take one device"]);
    workspace.refused(&format!("kernels {TWO}"), &["is a list"]);
}

/// Every step's loss and gradient norm.
fn figures(run: &Value) -> Vec<f64> {
    let steps = run["log_history"].as_array().unwrap().iter().filter(|entry| entry["loss"].is_number());
    steps.flat_map(|step| ["loss", "grad_norm"].map(|name| step[name].as_f64().unwrap())).collect()
}

#[test]
fn two_families_train_to_the_losses_of_one_device_which_resumes_their_checkpoint() {
    let workspace = with_three_layers();
    workspace.write_pairs();
    let cases = [
        "--data rows.jsonl --max-grad-norm 0.1",
        "--data rows.jsonl --optim adamw_8bit --fused-backward --max-grad-norm 0",
        "--data rows.jsonl --lora-r 2 --lora-dropout 0.2 --modules-to-save lm_head --quantize-base q8_0",
        "--data pairs.jsonl --objective dpo --optim adafactor",
    ];
    for (index, case) in cases.iter().enumerate() {
        let train = |name: &str, flags: &str| {
            let common = "--dtype f32 --learning-rate 3e-3 --max-steps 3 --logging-steps 1 --save-steps 1";
            let batch = "--per-device-train-batch-size 2 --gradient-accumulation-steps 1";
            figures(
                &workspace
                    .json(&format!("train --model model {case} {common} {batch} --output-dir {name}{index} {flags}")),
            )
        };
        let expected = train("one", "--device sim:gfx1201");
        let split = train("two", &format!("{TWO} --split-mode layer"));
        let resumed =
            train("resumed", &format!("--device sim:gfx1201 --resume-from-checkpoint two{index}/checkpoint-1"));
        assert_eq!([expected.len(), split.len(), resumed.len()], [6; 3]);
        for found in [split, resumed] {
            let worst = found.iter().zip(&expected).map(|(a, b)| (a / b - 1.0).abs()).max_by(f64::total_cmp).unwrap();
            println!("{case}: {worst:e}");
            assert!(worst < 1e-3, "{case}: {found:?} and {expected:?}");
        }
    }
    // The adapters of both cards are saved, and merged.
    let tokens =
        |model: &str| workspace.json(&GENERATE.replace("model model", &format!("model {model}")))["tokens"].clone();
    assert_eq!([tokens("two2"), tokens("two2/merged")], [tokens("one2"), tokens("one2/merged")]);
    workspace.refused(&format!("bench train --model model {TWO}"), &["add --split-mode layer"]);

    let plan = workspace.json(&format!("fit --train --model model --max-length 32 {TWO} --tensor-split 2,1"));
    assert_eq!(of_each(&plan["devices"], "layers"), [2, 1]);
}

#[test]
fn a_list_alone_is_planned_as_a_rank_on_each_device() {
    let workspace = with_three_layers();
    let fit =
        |flags: &str| workspace.json(&format!("fit --train --model model --max-length 32 {flags}"))["devices"].take();
    let (alone, ranks, shards) = (fit("--device sim:gfx1201"), fit(TWO), fit(&format!("{TWO} --shard")));
    assert_eq!(of_each(&ranks, "layers"), [3, 3]);
    assert_eq!(of_each(&ranks, "total_bytes")[1], of_each(&alone, "total_bytes")[0]);
    assert!(of_each(&shards, "optimizer_bytes")[1] < of_each(&ranks, "optimizer_bytes")[1]);
}
