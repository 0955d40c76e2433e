//! However a run is stopped, it goes on to the same bits, and only as the same run.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use lanefuse::internal::Random;

use super::*;

const RUN: &str = "train --model model --data rows.jsonl --learning-rate 1e-2 --per-device-train-batch-size 3";

/// Starts a run, and returns once it has printed `cue`.
fn start(command: &mut Command, cue: &str) -> Child {
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut seen = Vec::new();
    assert!(lines.by_ref().inspect(|line| seen.push(line.clone())).any(|line| line.contains(cue)), "{seen:?}");
    // A full pipe would hold it up.
    std::thread::spawn(move || lines.count());
    child
}

/// `run` with `change`, which takes the place of the input that it names, if any.
fn changed(run: &str, change: &str) -> String {
    let input = ["--model model", "--data rows.jsonl"]
        .into_iter()
        .find(|input| input.split(' ').next() == change.split(' ').next());
    input.map_or_else(|| format!("{run} {change}"), |input| run.replace(input, change))
}

fn send(child: &Child, signal: i32) {
    // SAFETY: the child has not been waited for, so the id is still its own.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

#[track_caller]
fn assert_same_files(workspace: &Workspace, found: &str, expected: &str) {
    let (found, expected) = (workspace.files(found), workspace.files(expected));
    assert_eq!(Vec::from_iter(found.keys()), Vec::from_iter(expected.keys()));
    found.iter().for_each(|(name, bytes)| assert!(*bytes == expected[name], "{name:?} differs"));
}

/// Each step is saved, so that many kills fall into a save.
fn survives_kills(flags: &str) {
    let workspace = if flags.contains("experts") { Workspace::with_experts() } else { Workspace::new() };
    let mut random = Random::new(flags.len() as u64);
    let mut run = format!(
        "{RUN} {flags} --dtype bf16 --max-steps 12 --save-steps 1 --save-total-limit 2 --logging-steps 5 --eval-data rows.jsonl"
    );
    if flags.contains("dpo") {
        workspace.write_pairs();
        run = run.replace("rows.jsonl", "pairs.jsonl");
    }
    if flags.contains("--adapter tuned") {
        workspace.json(&format!("{RUN} --lora-r 2 --lora-dropout 0.1 --max-steps 2 --output-dir tuned"));
    }
    let step_time = workspace.json(&format!("{run} --output-dir unbroken"))["seconds"].as_f64().unwrap() / 12.0;
    let resumed = format!("{run} --output-dir killed --resume-from-checkpoint");
    let mut kills = 0;
    while kills < 12 && workspace.checkpoints("killed").last() != Some(&12) {
        let mut child = start(&mut workspace.command(&resumed), "plan:");
        sleep(Duration::from_secs_f64(2.5 * step_time * random.uniform()));
        child.kill().unwrap();
        let status = child.wait().unwrap();
        assert!(status.success() || status.signal() == Some(libc::SIGKILL), "{status}");
        kills += 1;
    }
    workspace.json(&resumed);
    assert_same_files(&workspace, "killed", "unbroken");
    assert_eq!(workspace.checkpoints("killed"), [11, 12]);
}

#[test]
fn full_fine_tuning_survives_kills() {
    ["--optim adamw", "--optim adamw_8bit", "--optim adafactor --fused-backward"].into_iter().for_each(survives_kills);
}

#[test]
fn lora_with_dropout_survives_kills() {
    for optim in ["adamw", "adamw_8bit", "adafactor"] {
        survives_kills(&format!("--lora-r 4 --lora-dropout 0.2 --optim {optim}"));
    }
}

#[test]
fn qlora_saved_modules_and_adapted_experts_survive_kills() {
    survives_kills("--lora-r 4 --load-in-4bit");
    survives_kills("--lora-r 4 --modules-to-save embed_tokens,lm_head --optim adamw_8bit");
    survives_kills("--lora-r 3 --lora-targets all-linear,experts --modules-to-save lm_head --quantize-base q8_0");
}

#[test]
fn preference_training_survives_kills() {
    ["", "--lora-r 4", "--adapter tuned"].iter().for_each(|flags| survives_kills(&format!("--objective dpo {flags}")));
}

#[test]
fn going_on_from_an_adapter_survives_kills() {
    survives_kills("--adapter tuned --warmup-ratio 0.2");
}

#[test]
fn keeping_the_best_checkpoint_survives_kills() {
    let workspace = Workspace::new();
    workspace.write_rows("other.jsonl", &[("sky", "green"), ("grass", "white")]);
    let run = format!(
        "{RUN} --learning-rate 3e-2 --max-steps 30 --save-steps 7 --save-total-limit 2 --eval-data other.jsonl --eval-steps 1 \
         --load-best-model-at-end --resume-from-checkpoint"
    );
    workspace.json(&format!("{run} --output-dir unbroken"));
    let resumed = format!("{run} --output-dir killed");
    for step in [1, 3, 7, 12, 21] {
        if workspace.checkpoints("killed").last() < Some(&step) {
            let mut child = start(&mut workspace.command(&resumed), &format!("step {step}/"));
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }
    workspace.json(&resumed);
    assert_same_files(&workspace, "killed", "unbroken");
    assert!(matches!(workspace.checkpoints("killed")[..], [..28, 30]));
}

#[test]
fn ctrl_c_saves_a_checkpoint_and_a_second_run_stays_out() {
    let workspace = Workspace::new();
    let run = format!("{RUN} --lr-scheduler-type constant --save-strategy no --logging-steps 1");
    let endless = format!("{run} --max-steps 100000 --output-dir out");
    let mut child = start(&mut workspace.command(&endless), "step 2/");
    let second = workspace.command(&format!("{endless} --resume-from-checkpoint --max-steps 1")).output().unwrap();
    send(&child, libc::SIGINT);
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert!(
        !second.status.success() && String::from_utf8_lossy(&second.stderr).contains("another run is writing here")
    );

    let [step] = workspace.checkpoints("out")[..] else { panic!("there should be one checkpoint") };
    let run = format!("{run} --max-steps {}", step + 2);
    workspace.json(&format!("{run} --output-dir unbroken"));
    workspace.json(&format!("{run} --output-dir resumed --resume-from-checkpoint out/checkpoint-{step}"));
    assert_same_files(&workspace, "resumed", "unbroken");
}

#[test]
fn under_nohup_a_hangup_does_not_stop_a_run() {
    let workspace = Workspace::new();
    let run = format!("{RUN} --max-steps 100 --logging-steps 1 --output-dir out");
    let mut child = start(workspace.command_under(&["nohup"], &run).stdin(Stdio::null()), "step 1/");
    send(&child, libc::SIGHUP);
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_full_disk_loses_no_earlier_checkpoint() {
    let workspace = Workspace::new();
    let run = format!("{RUN} --output-dir out --save-steps 2 --save-total-limit 1 --resume-from-checkpoint");
    workspace.json(&format!("{run} --max-steps 2"));
    let before = workspace.files("out");
    let small_files = ["sh", "-c", "trap '' XFSZ; ulimit -f 32; exec \"$0\" \"$@\""];
    // First a checkpoint fails, and then the result.
    for (flags, failed) in [("--max-steps 4", "out/checkpoint-4: "), ("--max-steps 3 --save-strategy no", "out: ")] {
        let mut command = workspace.command_under(&small_files, &format!("{run} {flags}"));
        refused(&mut command, &[&format!("{failed}cannot be written"), "out/checkpoint-2 is intact"]);
        assert!(workspace.files("out") == before);
    }
    workspace.json(&format!("{run} --max-steps 4"));
    assert_eq!(workspace.checkpoints("out"), [4]);
}

#[test]
fn checkpoints_follow_the_strategy_and_the_limit() {
    let workspace = Workspace::new();
    let cases: [(&str, &[usize]); 4] = [
        ("--save-strategy epoch", &[2, 4, 6, 8, 10, 11]),
        ("--save-strategy epoch --save-total-limit 3", &[8, 10, 11]),
        ("--save-steps 5", &[5, 10, 11]),
        ("--save-strategy no", &[]),
    ];
    for (index, (flags, expected)) in cases.into_iter().enumerate() {
        workspace.json(&format!("{RUN} --max-steps 11 --output-dir out{index} {flags}"));
        assert_eq!(workspace.checkpoints(&format!("out{index}")), expected);
    }
}

#[test]
fn another_run_or_a_damaged_checkpoint_is_refused_by_name() {
    for (flags, weights) in [("", "model.safetensors"), ("--lora-r 2", "adapter_model.safetensors")] {
        let workspace = Workspace::new();
        workspace.json(&format!("{RUN} {flags} --output-dir out --max-steps 2"));
        let before = workspace.files("out");
        let run = format!("{RUN} {flags} --output-dir out --max-steps 4 --resume-from-checkpoint");
        workspace.write_rows("fewer.jsonl", &FACTS[1..]);
        tiny_model::write_model(&workspace.path("reseeded"), json!({}), 2);
        tiny_model::write_model(&workspace.path("stretched"), json!({"rope_theta": 1e6}), 1);
        for (change, cause) in [
            ("--learning-rate 0.5", "--learning-rate was 0.01 and is now 0.5"),
            ("--optim adafactor", "--optim was"),
            ("--lora-r 3", "--lora-r was"),
            ("--data fewer.jsonl", "the rows differ"),
            ("--max-length 9", "the rows differ"),
            ("--model reseeded", "--model is not the model"),
            ("--model stretched", "--model is not the model"),
            ("--max-steps 1", "past the 1"),
        ] {
            workspace.refused(&changed(&run, change), &["checkpoint-2", cause]);
        }
        workspace.refused(&format!("{run} out --output-dir new"), &["is a run's result"]);
        workspace.refused(&format!("{run} out/checkpoint-9"), &["cannot open the checkpoint out/checkpoint-9"]);

        for name in [weights, "optimizer.bin", "trainer_state.json"] {
            let path = workspace.path("out/checkpoint-2").join(name);
            let whole = fs::read(&path).unwrap();
            let mut flipped = whole.clone();
            flipped[whole.len() - 2] ^= 1;
            for damaged in [&flipped, &whole[..whole.len() / 2], &[]] {
                fs::write(&path, damaged).unwrap();
                workspace.refused(&run, &[name, "damaged"]);
            }
            fs::write(&path, whole).unwrap();
        }
        assert!(workspace.files("out") == before);

        // A model that has only moved is the same model.
        fs::rename(workspace.path("model"), workspace.path("moved")).unwrap();
        workspace.json(&changed(&run, "--model moved"));
        let path = workspace.path("out/checkpoint-4/trainer_state.json");
        let mut state = read_json(&path);
        state["lanefuse"] = json!({"version": 3});
        fs::write(path, state.to_string()).unwrap();
        workspace.refused(&changed(&run, "--model moved"), &["format version 3", "update lanefuse"]);
    }
}

#[test]
fn a_run_does_not_need_its_base_models_folder_once_it_has_started() {
    for flags in ["", "--lora-r 2"] {
        let workspace = Workspace::new();
        let run = format!("{RUN} {flags} --max-steps 40 --logging-steps 1 --save-steps 1 --save-total-limit 1");
        workspace.json(&format!("{run} --output-dir unmoved"));
        let mut child = start(&mut workspace.command(&format!("{run} --output-dir moved")), "step 1/");
        send(&child, libc::SIGSTOP);
        assert!(!workspace.path("moved/trainer_state.json").exists());
        fs::rename(workspace.path("model"), workspace.path("elsewhere")).unwrap();
        send(&child, libc::SIGCONT);
        assert!(child.wait().unwrap().success());
        assert_same_files(&workspace, "moved", "unmoved");
    }
}

#[test]
fn only_the_product_of_batch_size_and_accumulation_must_stay() {
    let workspace = Workspace::new();
    let run = |size: usize, flags: &str| {
        let batch = format!("--per-device-train-batch-size {size} --gradient-accumulation-steps {}", 4 / size);
        workspace.json(&format!("{TRAIN} {batch} --lr-scheduler-type constant --resume-from-checkpoint {flags}"));
    };
    run(1, "--max-steps 1 --output-dir resumed");
    run(4, "--max-steps 2 --output-dir resumed");
    run(4, "--max-steps 2 --output-dir unbroken");
    let [resumed, unbroken] =
        ["resumed", "unbroken"].map(|name| fs::read(workspace.path(name).join("model.safetensors")).unwrap());
    assert!(resumed == unbroken);
}

#[test]
fn a_run_without_checkpoints_that_ended_in_its_last_write_starts_again() {
    let workspace = Workspace::new();
    let run = format!("{RUN} --lora-r 1 --max-steps 2 --save-strategy no --resume-from-checkpoint --output-dir");
    // The adapter is written, and the merged model is too large.
    let killed = workspace
        .command_under(&["sh", "-c", "ulimit -c 0; ulimit -f 64; exec \"$0\" \"$@\""], &format!("{run} out"))
        .output();
    assert!(killed.unwrap().status.signal().is_some() && workspace.path("out/adapter_config.json").exists());
    workspace.json(&format!("{run} out"));
    workspace.json(&format!("{run} unbroken"));
    assert_same_files(&workspace, "out", "unbroken");
    workspace.refused(&format!("{run} model"), &["is not empty"]);
}

#[test]
fn a_checkpoint_of_the_first_release_goes_on_with_rows_that_are_now_labelled_differently() {
    let workspace = Workspace::new();
    let template = "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}\
                    {% if add_generation_prompt %}<assistant>{% endif %}";
    fs::write(workspace.path("model/chat_template.jinja"), template).unwrap();
    fs::write(workspace.path("tools.jsonl"), r#"{"prompt": "a", "completion": "b", "tools": [{"name": "tide"}]}"#)
        .unwrap();
    for (data, is_affected) in [("rows", false), ("tools", true)] {
        let run =
            format!("train --model model --data {data}.jsonl --output-dir {data} --resume-from-checkpoint --max-steps");
        workspace.json(&format!("{run} 1"));
        let path = workspace.path(&format!("{data}/checkpoint-1/trainer_state.json"));
        let mut state = read_json(&path);
        state["lanefuse"]["data_digest"] = json!("0123456789abcdef");
        fs::write(&path, state.to_string()).unwrap();
        workspace.refused(&format!("{run} 2"), &["the rows differ"]);
        state["lanefuse"].as_object_mut().unwrap().remove("labelling").unwrap();
        fs::write(&path, state.to_string()).unwrap();
        if is_affected {
            assert!(workspace.log(&format!("{run} 2")).contains("warning: the release that wrote this checkpoint"));
            assert!(!workspace.log(&format!("{run} 3")).contains("the release that wrote"));
        } else {
            workspace.refused(&format!("{run} 2"), &["the rows differ"]);
        }
    }
}
