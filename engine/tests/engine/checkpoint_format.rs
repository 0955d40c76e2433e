//! Every later release must go on from the checkpoints in `tests/checkpoints`, so those are never written again.

use std::fs;
use std::path::{Path, PathBuf};

use approx::abs_diff_eq;
use lanefuse::Device;
use lanefuse_engine::train::{Job, LogEntry, Optim, Resume, Saving, Settings};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{assert_refused, with};
use crate::tiny_model::write_model;
use crate::training::{dpo, full, fused, job, lora, random_rows, run};

/// Between them, they have each layout of the optimiser's file, and each format.
fn runs() -> [(&'static str, Settings); 4] {
    [
        ("version-1/lora-adamw", Settings { lora_r: 1, ..lora() }),
        ("version-1/full-adamw-8bit", Settings { optim: Optim::AdamW8Bit, ..full() }),
        ("version-1/fused-adafactor", Settings { optim: Optim::Adafactor, ..fused() }),
        ("version-2/dpo-adafactor", Settings { optim: Optim::Adafactor, ..dpo(full()) }),
    ]
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/checkpoints").join(name)
}

fn four_steps(settings: &Settings, resume: Option<&Resume>) -> (TempDir, Vec<LogEntry>) {
    let (folder, device, rows) = (TempDir::new().unwrap(), Device::cpu(), random_rows(6, 12));
    let shape = json!({"hidden_size": 8, "intermediate_size": 8, "tie_word_embeddings": true});
    let model = write_model(folder.path(), shape, 1);
    let job = Job { saving: Saving::Steps(1), ..job(&device, &model, &rows, settings) };
    let log = run(job, &folder.path().join("out"), resume).unwrap();
    (folder, log)
}

#[test]
fn checkpoints_of_each_version_go_on_as_an_unbroken_run_does() {
    for (name, settings) in runs() {
        let ((folder, resumed), (_, unbroken)) =
            (four_steps(&settings, Some(&Resume::From(fixture(name)))), four_steps(&settings, None));
        let written = fs::read(folder.path().join("out/checkpoint-2/trainer_state.json")).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&written).unwrap()["lanefuse"]["version"], 2);
        assert_eq!(resumed.len(), 4);
        for (resumed, unbroken) in resumed.iter().zip(unbroken) {
            // They were written on another processor, which may round otherwise.
            let near = abs_diff_eq!(resumed.loss.unwrap(), unbroken.loss.unwrap(), epsilon = 1e-4);
            assert!(near, "{name}: {resumed:?} {unbroken:?}");
        }
    }
}

/// Trains a model whose config has `before`, and goes on with the same weights under a config that has `after`.
fn resume_with(before: Value, after: Value) -> lanefuse_engine::Result<Vec<LogEntry>> {
    let (folder, device, rows, settings) = (TempDir::new().unwrap(), Device::cpu(), random_rows(6, 12), full());
    let train = |name: &str, changes, resume| {
        let model = write_model(&folder.path().join(name), changes, 1);
        let job = Job { saving: Saving::Steps(2), ..job(&device, &model, &rows, &settings) };
        run(job, &folder.path().join(name).with_extension("out"), resume)
    };
    train("before", before, None).unwrap();
    let resume = Resume::From(folder.path().join("before.out/checkpoint-2"));
    train("after", after, Some(&resume))
}

#[test]
fn a_model_that_treats_positions_otherwise_is_another_model() {
    let long_rope = |long: f32, original: usize| {
        let (short, long) = ([1.0; 8], [long; 8]);
        json!({"rope_scaling": {"rope_type": "longrope", "short_factor": short, "long_factor": long,
                                "attention_factor": 1, "original_max_position_embeddings": original}})
    };
    let yarn = |changes| json!({"rope_scaling": with(json!({"rope_type": "yarn", "factor": 4}), changes)});
    let window = |size: usize| json!({"use_sliding_window": true, "max_window_layers": 1, "sliding_window": size});
    for (before, after) in [
        (long_rope(2.0, 4), long_rope(3.0, 4)),
        (long_rope(2.0, 4), long_rope(2.0, 64)),
        (yarn(json!({})), yarn(json!({"attention_factor": 2}))),
        (yarn(json!({})), yarn(json!({"beta_fast": 8}))),
        (window(4), window(5)),
    ] {
        assert_eq!(resume_with(before.clone(), before.clone()).unwrap().len(), 4);
        assert_refused(resume_with(before, after), &["is not the model"]);
    }
}

#[test]
fn gemma4s_window_stays_out_of_its_digest_as_in_version_1() {
    let gemma = |window: usize| {
        json!({"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "global_head_dim": 16, "sliding_window": window,
               "layer_types": ["sliding_attention", "full_attention"]})
    };
    assert_eq!(resume_with(gemma(4), gemma(5)).unwrap().len(), 4);
}

#[test]
#[ignore = "writes the fixtures that do not exist yet"]
fn write_missing_fixtures() {
    for (name, settings) in runs().into_iter().filter(|(name, _)| !fixture(name).exists()) {
        let (folder, _) = four_steps(&settings, None);
        fs::create_dir_all(fixture(name)).unwrap();
        for entry in fs::read_dir(folder.path().join("out/checkpoint-1")).unwrap().map(Result::unwrap) {
            if !entry.file_name().to_string_lossy().starts_with("tokenizer") {
                fs::copy(entry.path(), fixture(name).join(entry.file_name())).unwrap();
            }
        }
    }
}
