//! Times training steps on full-length rows of random tokens, all of them labelled. For DPO, a row is two of those.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Args;
use lanefuse::internal::{Random, has_true_clock};
use lanefuse_engine::Bytes;
use lanefuse_engine::data::Example;
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::loader::Planner;
use lanefuse_engine::model::Source;
use lanefuse_engine::train::{Learner, Ranks};
use serde_json::json;

use super::profile::{self, Profile};
use super::{Options, described, kernel};
use crate::commands::train::StepFlags;
use crate::global::Global;

const DEFAULT_STEPS: usize = 5;

#[derive(Args)]
pub struct Train {
    /// Run one more step, and list every kernel's launches, time, and share of the device's ceiling
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    flags: StepFlags,
}

pub fn run(global: &Global, options: &Options, train: &Train) -> Result<()> {
    let flags = &train.flags;
    flags.threads.start()?;
    let folder = ModelFolder::open(flags.model.as_ref().context("--model is required; its config.json is enough")?)?;
    ensure!(
        flags.gpus.ranks(global) == 1,
        "bench train runs one process; to time a model that is split over {}, add --split-mode layer",
        global.device
    );
    let devices = flags.gpus.open(global)?;
    options.prepare(&devices);
    let device = devices.main().clone();
    profile::check_device(train.profile, &device)?;
    let (settings, config, length) = (flags.settings(&device)?, folder.config(), flags.max_length);
    let step_tokens = settings.sequences_per_step().saturating_mul(length);
    ensure!(step_tokens <= 1 << 26, "a step would have {step_tokens} tokens; use fewer rows or shorter ones");
    let adapter = flags.adapter(&folder, &settings)?;
    let recipe = flags.recipe(&folder, adapter.as_ref(), &settings);
    let plan = Planner::of_recipe(&devices, flags.memory, recipe, step_tokens)?.plan(None)?;
    let portions = &plan.room.portions;
    ensure!(portions.len() == 1 || !(train.profile || options.ceiling), "--profile and --ceiling take one device");
    let weights = folder.has_weights()?.then(|| folder.weights()).transpose()?;
    let source = weights.as_ref().map_or(Source::Random(settings.seed), Source::Saved);
    plan.reserve()?;
    let mut learner = Learner::new(&Ranks::default(), portions, recipe, source, None, plan.pass_tokens)?;

    let mut random = Random::new(settings.seed);
    let mut step = || {
        let row = |_| Example {
            tokens: (0..length).map(|_| random.range(0..config.vocabulary) as u32).collect(),
            labelled: (0..length).map(|at| at > 0).collect(),
        };
        let rows = Vec::from_iter((0..settings.sequences_per_step()).map(row));
        let rows = Vec::from_iter(&rows);
        // A run computes these once, ahead, so they are not timed.
        let reference = recipe.needs_reference().then(|| learner.log_probs(&rows)).transpose()?;
        let start = Instant::now();
        // A step ends by reading its loss, so the host's clock covers the device's work and its own.
        let loss = learner.step_against(&rows, reference.as_deref(), settings.learning_rate)?.loss;
        ensure!(loss.is_finite(), "the loss is {loss}; try a lower --learning-rate");
        Ok(start.elapsed().as_secs_f64())
    };
    let steps = options.iterations.unwrap_or(DEFAULT_STEPS);
    if steps > 1 {
        step()?;
    }
    let mut times = (0..steps).map(|_| step()).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);

    let seconds = portions.iter().all(|portion| has_true_clock(&portion.device)).then(|| times[steps / 2]);
    let (speed, peak) = (seconds.map(|seconds| step_tokens as f64 / seconds), devices.peak_bytes());
    let mut profile = train.profile.then(|| Profile::of(&device, "step", 1, step)).transpose()?;
    // The ceiling's own tensors may need the model's room.
    drop(learner);
    device.set_memory_limit(usize::MAX);
    let ceiling =
        if options.ceiling || train.profile { kernel::ceiling(&device, settings.dtype.into())? } else { Vec::new() };
    profile.iter_mut().for_each(|profile| profile.compare_with(&ceiling));
    let mut report = json!({
        "device": described(portions), "iterations": steps, "tokens": step_tokens, "seconds": seconds,
        "tokens_per_second": speed, "peak_memory_bytes": peak, "plan": plan,
    });
    if !ceiling.is_empty() {
        report["ceiling"] = json!(ceiling);
    }
    if let Some(profile) = &profile {
        report["profile"] = json!([profile]);
    }
    global.report(&report, || {
        let speed =
            speed.map_or("no speed to report".into(), |speed| format!("{speed:.0} tokens/s (median of {steps})"));
        let summary = format!(
            "steps of {step_tokens} tokens, up to {} a pass: {speed}, peak memory {}",
            plan.pass_tokens,
            Bytes(peak)
        );
        let limits = ceiling.iter().map(|limit| format!("ceiling: {limit}"));
        Vec::from_iter([summary].into_iter().chain(limits).chain(profile.iter().map(Profile::text))).join("\n")
    })
}
