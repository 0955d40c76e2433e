//! `lanefuse fit`: the memory plan of `serve` or `train`, from a model's config or header alone.

use anyhow::{Context, Result};
use clap::Args;
use lanefuse::Device;
use lanefuse::internal::{BUILDS, host_memory};
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::generate::Share;
use lanefuse_engine::loader::Planner;
use lanefuse_engine::memory::Supply;
use lanefuse_engine::{Bytes, Shortage};
use serde_json::{Value, json};

use super::serve::Serve;
use super::train::Train;
use crate::global::Global;

/// Of the stand-in for a card that is not there. They only size some scratch memory.
const COMPUTE_UNITS: usize = 96;

#[derive(Args)]
#[command(args_override_self = true)]
pub struct Fit {
    /// Plan for `train`, with its flags in place of these
    #[arg(long)]
    train: bool,
    #[command(flatten)]
    serve: Serve,
}

#[derive(Args)]
#[command(args_override_self = true, override_usage = "lanefuse fit --train [OPTIONS]")]
pub struct FitTraining {
    #[command(flatten)]
    pub train: Train,
}

impl Fit {
    pub fn run(self, global: &Global) -> Result<()> {
        let Serve { models, budget, foreign, .. } = &self.serve;
        foreign.refuse_unsupported()?;
        let (device, supply) = machine(global, models.memory)?;
        let models = models.models(device, |path| ModelFolder::open_header(path))?;
        let budget = budget.budget(models.folder.config())?;
        let (plan, layout) = models.plan(budget)?;
        let (fits, host_caches) = (plan.fits(&supply), plan.affordable(&layout, &supply));
        let shortage = (!fits).then(|| models.shortage(budget, &plan, &supply)).transpose()?;
        let kept = host_caches.prompt_cache_bytes + host_caches.snapshots * layout.slots * plan.snapshot_bytes;

        let (Share { weights, cache, total }, host) = (plan.device, plan.host);
        let summary = json!({
            "weights_bytes": weights, "kv_bytes": cache, "activation_bytes": total - weights - cache,
            "optimizer_bytes": 0, "total_bytes": total, "available_bytes": supply.device, "fits": fits,
            "host": {
                "weights_bytes": host.weights, "kv_bytes": host.cache, "total_bytes": host.total,
                "prompt_cache_bytes": kept, "available_bytes": supply.host_beside(total),
            },
            "remedies": remedies(shortage.as_ref()),
        });
        global.report(&summary, || {
            let verdict = match &shortage {
                None => format!("It fits in {}.", Bytes(supply.device)),
                Some(shortage) => format!("It does not fit: {shortage}"),
            };
            format!("device: {}\nhost:   {host}, and up to {} for earlier prompts\n{verdict}", plan.device, Bytes(kept))
        })
    }
}

impl FitTraining {
    /// Rows are taken to be as long as `--max-length` allows, so the data is not read.
    pub fn run(self, global: &Global) -> Result<()> {
        let step = &self.train.step;
        let model =
            step.model.as_ref().context("--model is required: a transformers folder, a GGUF file or a hub id")?;
        let ((device, supply), model) = (machine(global, step.memory)?, ModelFolder::open_header(model)?);
        let settings = &step.settings(&device)?;
        settings.validate_for(&model)?;
        let adapter = step.adapter(&model, settings)?;
        let recipe = step.recipe(&model, adapter.as_ref(), settings);
        let step_tokens = step.max_length.saturating_mul(settings.sequences_per_step());
        let planner = Planner { device: &device, recipe, step_tokens, cap: step.memory };
        let least = planner.least()?;
        let fits = least.total_bytes <= supply.device;
        let plan = if fits { planner.plan_within(supply.device, None)? } else { least };
        let shortage = (!fits).then(|| planner.shortage(least, supply.device)).transpose()?;

        let (optimizer, activations) = (plan.lasting_bytes - plan.weights_bytes, plan.total_bytes - plan.lasting_bytes);
        let summary = json!({
            "weights_bytes": plan.weights_bytes, "kv_bytes": 0, "activation_bytes": activations,
            "optimizer_bytes": optimizer, "total_bytes": plan.total_bytes, "available_bytes": supply.device,
            "fits": fits, "least_bytes": least.total_bytes, "pass_tokens": plan.pass_tokens, "remedies": remedies(shortage.as_ref()),
        });
        global.report(&summary, || {
            let [total, weights, optimizer, activations, least, available] =
                [plan.total_bytes, plan.weights_bytes, optimizer, activations, least.total_bytes, supply.device]
                    .map(Bytes);
            let verdict = match &shortage {
                None => format!("It fits in {available}, and with the smallest passes in {least}."),
                Some(shortage) => format!("It does not fit: {shortage}"),
            };
            format!(
                "device: {total} (weights {weights}, gradients and optimiser {optimizer}, activations {activations} \
                 for {} tokens a pass)\n{verdict}",
                plan.pass_tokens
            )
        })
    }
}

fn remedies(shortage: Option<&Shortage>) -> Value {
    let remedies = shortage.iter().flat_map(|shortage| &shortage.remedies);
    remedies.map(|remedy| json!({"change": remedy.to_string(), "total_bytes": remedy.total_bytes})).collect()
}

/// The device to plan for, and its memory. `--memory` may describe a card that is larger than this machine's, or absent.
fn machine(global: &Global, memory: Option<usize>) -> Result<(Device, Supply)> {
    let device = global.open_device()?;
    let Some(bytes) = memory else { return Ok((device.clone(), Supply::of(&device, None)?)) };
    let host = host_memory().map_or(usize::MAX, |memory| memory.available);
    let radeon = BUILDS.iter().find(|build| build.target.starts_with("gfx"));
    let Some(build) = radeon.filter(|_| global.device == "auto" && device.target().is_none()) else {
        return Ok((device.clone(), Supply { device: bytes, ..Supply::of(&device, None)? }));
    };
    tracing::info!("planning for a Radeon ({}) with {}; --device cpu plans for the CPU", build.target, Bytes(bytes));
    Ok((build.offline_device(COMPUTE_UNITS)?, Supply { device: bytes, host, is_shared: false }))
}
