//! The numbers of a run: what they are, and what must not change them.

use std::path::Path;

use approx::assert_abs_diff_eq;
use lanefuse::internal::Random;
use lanefuse::{DType, Device};
use lanefuse_engine::data::Example;
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::loader::start_training;
use lanefuse_engine::model::{Portion, Source};
use lanefuse_engine::train::*;
use serde_json::json;
use tempfile::TempDir;

use crate::fixtures::assert_refused;
use crate::tiny_model::*;

/// Full fine-tuning in f32, four rows a step.
pub fn full() -> Settings {
    Settings {
        objective: Objective::Sft,
        beta: 0.0,
        dtype: Precision::F32,
        learning_rate: 1e-2,
        lr_scheduler_type: Schedule::Constant,
        warmup_steps: 0,
        warmup_ratio: 0.0,
        weight_decay: 0.01,
        max_grad_norm: 1.0,
        optim: Optim::AdamW,
        per_device_train_batch_size: 4,
        gradient_accumulation_steps: 1,
        world_size: 1,
        shard: false,
        fused_backward: false,
        no_shuffle: false,
        seed: 1,
        lora_r: 0,
        lora_alpha: 0.0,
        lora_dropout: 0.0,
        lora_targets: Vec::new(),
        modules_to_save: Vec::new(),
        quantize_base: None,
    }
}

/// On all projections, with dropout.
pub fn lora() -> Settings {
    let lora_targets = ["q", "k", "v", "o", "gate", "up", "down"].map(|name| format!("{name}_proj")).into();
    Settings { lora_r: 4, lora_alpha: 8.0, lora_dropout: 0.25, lora_targets, ..full() }
}

pub fn fused() -> Settings {
    Settings { fused_backward: true, max_grad_norm: 0.0, ..full() }
}

pub fn dpo(settings: Settings) -> Settings {
    Settings { objective: Objective::Dpo, beta: 0.1, ..settings }
}

/// Random tokens, labelled from a random one on.
pub fn random_row(length: usize, random: &mut Random) -> Example {
    let first = random.range(1..length);
    let tokens = (0..length).map(|_| random.range(0..VOCABULARY) as u32).collect();
    Example { tokens, labelled: (0..length).map(|at| at >= first).collect() }
}

pub fn random_rows(count: usize, longest: usize) -> Rows {
    let mut random = Random::new(5);
    let training = (0..count).map(|_| random_row(random.range(2..longest + 1), &mut random)).collect();
    Rows { training, evaluation: Vec::new() }
}

/// Logs every step, and saves no checkpoint.
pub fn job<'a>(device: &'a Device, model: &'a ModelFolder, rows: &'a Rows, settings: &'a Settings) -> Job<'a> {
    Job {
        device,
        ranks: Default::default(),
        model,
        adapter: None,
        rows,
        rows_have_changed: false,
        template: None,
        settings,
        length: Length::Steps(4),
        checkpointing: true,
        memory: None,
        logging_steps: 1,
        eval_steps: 0,
        tensorboard: false,
        saving: Saving::Never,
        save_total_limit: 0,
        load_best_model_at_end: false,
        no_merge: false,
    }
}

pub fn run(job: Job, output: &Path, resume: Option<&Resume>) -> lanefuse_engine::Result<Vec<LogEntry>> {
    let mut trainer = start_training(job, output, resume)?;
    while trainer.step()?.is_some() {}
    Ok(trainer.finish()?.log)
}

const LONGEST: usize = 40;

fn learner(device: &str, model: &ModelFolder, settings: &Settings, checkpointing: bool, pass_tokens: usize) -> Learner {
    let recipe = Recipe { config: model.config(), adapter: None, settings, checkpointing, longest_row: LONGEST };
    let weights = model.weights().unwrap();
    let whole = [Portion::whole(&Device::open(device).unwrap())];
    Learner::new(&Ranks::default(), &whole, recipe, Source::Saved(&weights), None, pass_tokens).unwrap()
}

/// The losses and norms of three steps on the same rows, and then all trained weights.
fn three_steps(mut learner: Learner, rows: usize) -> [Vec<f32>; 2] {
    let rows = random_rows(rows, LONGEST).training;
    let steps = [(); 3].map(|()| learner.step(&Vec::from_iter(&rows), 1e-2).unwrap());
    let weights = learner.model().trained_weights().iter();
    let weights = weights.flat_map(|weight| weight.value.to_dtype(DType::F32).unwrap().to_vec::<f32>().unwrap());
    [steps.iter().flat_map(|step| [step.loss as f32, step.gradient_norm as f32]).collect(), weights.collect()]
}

#[test]
fn a_window_loss_is_the_mean_of_its_tokens_and_not_of_its_rows() {
    let folder = TempDir::new().unwrap();
    write_shape(folder.path(), json!({}));
    // Whatever the context, token 1 has the loss 1 and token 4 the loss 4.
    let other = ((1.0 - (-1f32).exp() - (-4f32).exp()) / (VOCABULARY - 2) as f32).ln();
    let model = write_weights(folder.path(), |name, at| match (name, at / 32) {
        ("model.embed_tokens.weight" | "model.norm.weight", _) => 1.0,
        ("lm_head.weight", token @ (1 | 4)) => -(token as f32) / 32.0,
        ("lm_head.weight", _) => other / 32.0,
        _ => 0.0,
    });
    let row = |token, count: usize| Example {
        tokens: vec![token; count + 1],
        labelled: (0..=count).map(|at| at > 0).collect(),
    };
    let rows = [row(4, 1), row(1, 9)];
    for pass_tokens in [10, 12] {
        let mut learner = learner("cpu", &model, &full(), true, pass_tokens);
        let losses = [learner.evaluate(&rows).unwrap(), learner.step(&[&rows[0], &rows[1]], 0.0).unwrap().loss];
        assert!(losses.iter().all(|loss| (loss - 1.3).abs() < 1e-5), "{losses:?}");
    }
}

#[test]
fn the_schedule_counts_from_zero_and_an_epoch_rounds_up() {
    let (folder, device, rows) = (TempDir::new().unwrap(), Device::cpu(), random_rows(13, 8));
    let model = write_model(folder.path(), json!({}), 1);
    let settings = Settings {
        learning_rate: 5e-5,
        lr_scheduler_type: Schedule::Cosine,
        warmup_steps: 10,
        per_device_train_batch_size: 1,
        gradient_accumulation_steps: 6,
        ..full()
    };
    let job = Job { length: Length::Epochs(5.0), ..job(&device, &model, &rows, &settings) };
    let log = run(job, &folder.path().join("out"), None).unwrap();
    assert_eq!((log.len(), log[14].step, log[14].epoch), (15, 15, 5.0));
    for (step, rate) in [(1, 0.0), (2, 5e-6), (11, 5e-5), (15, 4.7746e-6)] {
        assert_abs_diff_eq!(log[step - 1].learning_rate.unwrap(), rate, epsilon = 1e-10);
        let by_ratio = Settings { warmup_steps: 0, warmup_ratio: 0.62, ..settings.clone() };
        assert_eq!(by_ratio.rate(step - 1, 15), settings.rate(step - 1, 15));
    }
}

#[test]
fn a_window_gives_the_same_update_however_it_is_cut_into_passes() {
    let folder = TempDir::new().unwrap();
    let model = write_model(folder.path(), json!({}), 1);
    for settings in [full(), lora()] {
        let steps = |pass_tokens| three_steps(learner("cpu", &model, &settings, true, pass_tokens), 7);
        let whole = steps(1000);
        for pass_tokens in [1, LONGEST, 70] {
            for (found, expected) in steps(pass_tokens).iter().zip(&whole) {
                // Against a step of 1e-2 for each weight.
                let worst = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
                assert!(worst < 1e-4 && found.iter().all(|value| value.is_finite()), "{worst} at {pass_tokens}");
            }
        }
    }
    let with_dropout =
        |lora_dropout| three_steps(learner("cpu", &model, &Settings { lora_dropout, ..lora() }, true, 1), 7);
    assert!((with_dropout(0.0)[0][1] - with_dropout(0.25)[0][1]).abs() > 1e-3);
}

#[test]
fn pairs_give_the_same_update_however_they_are_cut_into_passes_and_with_a_fused_backward_pass() {
    let (folder, rows) = (TempDir::new().unwrap(), random_rows(8, LONGEST).training);
    let (model, rows) = (write_model(folder.path(), json!({}), 1), Vec::from_iter(&rows));
    let figures = |settings: Settings, pass_tokens| {
        let mut learner = learner("cpu", &model, &dpo(settings.clone()), true, pass_tokens);
        let reference = (settings.lora_r == 0).then(|| learner.log_probs(&rows).unwrap());
        let steps = [(); 3].map(|()| learner.step_against(&rows, reference.as_deref(), 1e-3).unwrap());
        steps.map(|step| [step.loss, step.gradient_norm, step.rewards.unwrap().chosen]).concat()
    };
    let unclipped = Settings { fused_backward: false, ..fused() };
    for (found, expected) in [
        (figures(full(), 1), figures(full(), 1000)),
        (figures(lora(), 100), figures(lora(), 1000)),
        (figures(fused(), 1000), figures(unclipped, 1000)),
    ] {
        assert_abs_diff_eq!(found[..], expected[..], epsilon = 1e-4);
    }
}

#[test]
fn a_split_parts_no_pair() {
    let row = |token| Example { tokens: vec![token], labelled: vec![false] };
    let rows = Rows::split((0..20).map(row).collect(), 0.25, &dpo(full())).unwrap();
    assert_eq!((rows.training.len(), rows.evaluation.len()), (14, 6));
    for pair in rows.training.chunks(2).chain(rows.evaluation.chunks(2)) {
        assert!(pair[0].tokens[0] % 2 == 0 && pair[1].tokens[0] == pair[0].tokens[0] + 1);
    }
}

#[test]
fn gradient_checkpointing_changes_no_bit() {
    let folder = TempDir::new().unwrap();
    let model = write_model(folder.path(), json!({}), 1);
    for (device, dtype) in [("cpu", Precision::F32), ("cpu", Precision::Bf16), ("sim:gfx1151", Precision::Bf16)] {
        for settings in [full(), lora()].map(|settings| Settings { dtype, ..settings }) {
            let steps = |checkpointing| three_steps(learner(device, &model, &settings, checkpointing, 70), 2);
            assert!(steps(true) == steps(false), "{device} {settings:?}");
        }
    }
}

#[test]
fn a_fused_backward_pass_equals_an_unclipped_ordinary_one() {
    for (tied, family) in [(true, "qwen3"), (false, "qwen2")] {
        let folder = TempDir::new().unwrap();
        let model = write_model(folder.path(), json!({"tie_word_embeddings": tied, "model_type": family}), 1);
        for optim in [Optim::AdamW, Optim::Adafactor] {
            let steps = |fused_backward| {
                three_steps(learner("cpu", &model, &Settings { optim, fused_backward, ..fused() }, true, 1000), 4)
            };
            let ([figures, weights], [expected_figures, expected_weights]) = (steps(true), steps(false));
            assert!(weights == expected_weights, "{optim:?}, tied: {tied}");
            assert!(figures.iter().zip(expected_figures).all(|(a, b)| (a / b - 1.0).abs() < 1e-6));
        }
    }
}

#[test]
fn a_fused_backward_pass_refuses_what_needs_the_whole_gradient() {
    assert_refused(Settings { gradient_accumulation_steps: 2, ..fused() }.validate(), &["cannot accumulate"]);
    assert_refused(Settings { max_grad_norm: 1.0, ..fused() }.validate(), &["cannot clip"]);
    assert_refused(
        Settings { fused_backward: true, max_grad_norm: 0.0, ..lora() }.validate(),
        &["is for full fine-tuning"],
    );
}

#[test]
fn evaluation_has_no_dropout_and_changes_no_step() {
    let (folder, settings) = (TempDir::new().unwrap(), lora());
    let model = write_model(folder.path(), json!({}), 1);
    let mut rows = Rows::split(random_rows(80, 12).training, 0.9, &settings).unwrap();
    assert_eq!((rows.training.len(), rows.evaluation.len()), (8, 72));
    let train = |rows: &Rows, name| run(job(&Device::cpu(), &model, rows, &settings), &folder.path().join(name), None);
    let (evaluations, steps): (Vec<_>, Vec<_>) =
        train(&rows, "with").unwrap().into_iter().partition(|entry| entry.eval_loss.is_some());
    assert_eq!(Vec::from_iter(evaluations.iter().map(|entry| entry.step)), [0, 2, 4]);

    let merged = ModelFolder::open(folder.path().join("with/merged")).unwrap();
    let held_out = std::mem::take(&mut rows.evaluation);
    let expected = learner("cpu", &merged, &full(), true, 1).step(&Vec::from_iter(&held_out), 0.0).unwrap().loss;
    assert_abs_diff_eq!(evaluations[2].eval_loss.unwrap(), expected, epsilon = 1e-5);
    assert_eq!(train(&rows, "without").unwrap(), steps);
}
