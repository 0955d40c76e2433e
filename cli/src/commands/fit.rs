//! `lanefuse fit`: the memory plan of `serve` or `train`, from a model's config or header alone.

use anyhow::{Context, Result};
use clap::Args;
use lanefuse::internal::BUILDS;
use lanefuse_engine::devices::{Devices, Layers, Room};
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::generate::Share;
use lanefuse_engine::loader::Planner;
use lanefuse_engine::train::{DevicePlan, MemoryPlan, Settings};
use lanefuse_engine::{Bytes, Shortage};
use serde_json::{Map, Value, json};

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
        let Serve { models, lora, budget, foreign, .. } = &self.serve;
        foreign.refuse_unsupported()?;
        let devices = machine(global, models.gpus.open(global)?, models.memory)?;
        let mut models = models.models(devices, |path| ModelFolder::open_header(path))?;
        models.switchable = lora.open(&models.folder)?;
        let budget = budget.budget(models.folder.config())?;
        let (room, plan, layout) = models.plan(budget)?;
        let (fits, host_caches) = (plan.fits(&room), plan.affordable(&layout, &room));
        let shortage = (!fits).then(|| models.shortage(&room, budget, &plan)).transpose()?;
        let kept = host_caches.prompt_cache_bytes + host_caches.snapshots * layout.slots * plan.snapshot_bytes;

        let figures = |&Share { layers, weights, cache, total }: &Share| {
            json!({
                "layers": layers, "weights_bytes": weights, "kv_bytes": cache,
                "activation_bytes": total - weights - cache, "optimizer_bytes": 0, "total_bytes": total,
            })
        };
        let (mut summary, host) = (summary(&room, plan.devices.iter().map(figures), shortage.as_ref()), plan.host);
        summary["host"] = json!({
            "weights_bytes": host.weights, "kv_bytes": host.cache, "total_bytes": host.total,
            "prompt_cache_bytes": kept, "available_bytes": room.host_beside(&plan.needs()),
        });
        global.report(&summary, || {
            let verdict = match &shortage {
                None => format!("It fits in {}.", available(&room)),
                Some(shortage) => format!("It does not fit: {shortage}"),
            };
            let devices = lines(&room, plan.devices.iter().map(|share| (share.layers, share.to_string())));
            format!("{devices}host:   {host}, and up to {} for earlier prompts\n{verdict}", Bytes(kept))
        })
    }
}

impl FitTraining {
    /// Rows are taken to be as long as `--max-length` allows, so the data is not read.
    pub fn run(self, global: &Global) -> Result<()> {
        let step = &self.train.step;
        let model =
            step.model.as_ref().context("--model is required: a transformers folder, a GGUF file or a hub id")?;
        let model = ModelFolder::open_header(model)?;
        let alone = |name: &&str| Ok(Devices::one(&global.open(name)?));
        let ranks = match step.gpus.ranks(global) {
            1 => vec![step.gpus.open(global)?],
            _ => global.device_names().iter().map(alone).collect::<Result<_>>()?,
        };
        let size = ranks.len();
        if (1..size).any(|rank| ranks[..rank].iter().any(|earlier| earlier.main() == ranks[rank].main())) {
            tracing::warn!(
                "a device that is listed several times is planned as that many devices, each with all its memory"
            );
        }
        let ranks: Vec<_> = ranks.into_iter().map(|rank| machine(global, rank, step.memory)).collect::<Result<_>>()?;
        let settings = self.train.settings(ranks[0].main(), size)?;
        settings.validate_for(&model)?;
        let plans = ranks.iter().map(|devices| self.plan(&model, devices, &settings)).collect::<Result<_>>()?;
        let TrainingFit { least, plan, shortage } = TrainingFit::of_ranks(plans);
        let room = &plan.room;

        let parts = |&DevicePlan { weights_bytes, lasting_bytes, total_bytes, .. }: &DevicePlan| {
            [total_bytes, weights_bytes, lasting_bytes - weights_bytes, total_bytes - lasting_bytes]
        };
        let figures = plan.devices.iter().zip(least.needs()).map(|(device, least)| {
            let [total, weights, optimizer, activations] = parts(device);
            json!({
                "layers": device.layers, "weights_bytes": weights, "kv_bytes": 0, "activation_bytes": activations,
                "optimizer_bytes": optimizer, "total_bytes": total, "least_bytes": least,
            })
        });
        let mut summary = summary(room, figures, shortage.as_ref());
        summary["pass_tokens"] = plan.pass_tokens.into();
        global.report(&summary, || {
            let in_words = |device: &DevicePlan| {
                let [total, weights, optimizer, activations] = parts(device).map(Bytes);
                let memory = format!(
                    "{total} (weights {weights}, gradients and optimiser {optimizer}, activations {activations} \
                     for {} tokens a pass)",
                    plan.pass_tokens
                );
                (device.layers, memory)
            };
            let verdict = match &shortage {
                None => {
                    let least = sizes(least.needs().into_iter());
                    format!("It fits in {}, and with the smallest passes in {least}.", available(room))
                }
                Some(shortage) => format!("It does not fit: {shortage}"),
            };
            format!("{}{verdict}", lines(room, plan.devices.iter().map(in_words)))
        })
    }

    /// For one rank, which runs on `devices`.
    fn plan(&self, model: &ModelFolder, devices: &Devices, settings: &Settings) -> Result<TrainingFit> {
        let step = &self.train.step;
        let adapter = step.adapter(model, settings)?;
        let recipe = step.recipe(model, adapter.as_ref(), settings);
        let step_tokens = step.max_length.saturating_mul(settings.sequences_per_rank());
        let planner = Planner::of_recipe(devices, step.memory, recipe, step_tokens)?;
        let least = planner.least()?;
        let shortage = (!least.fits()).then(|| planner.shortage(&least)).transpose()?;
        let plan = if least.fits() { planner.plan(None)? } else { least.clone() };
        Ok(TrainingFit { least, plan, shortage })
    }
}

struct TrainingFit {
    /// With the smallest passes.
    least: MemoryPlan,
    plan: MemoryPlan,
    shortage: Option<Shortage>,
}

impl TrainingFit {
    /// Lists all ranks' devices together. The shortage is that of the first rank that has one.
    fn of_ranks(ranks: Vec<Self>) -> Self {
        let join = |mut all: Self, rank: Self| {
            all.least.append(rank.least);
            all.plan.append(rank.plan);
            Self { shortage: all.shortage.or(rank.shortage), ..all }
        };
        ranks.into_iter().reduce(join).expect("there is a rank")
    }
}

/// Each device's `figures` under `devices`, and beside that their sums in bytes and the verdict.
fn summary(room: &Room, figures: impl Iterator<Item = Value>, shortage: Option<&Shortage>) -> Value {
    let mut devices = Vec::from_iter(figures);
    for ((figures, portion), supply) in devices.iter_mut().zip(&room.portions).zip(&room.supplies) {
        figures["device"] = portion.device.name().into();
        figures["available_bytes"] = supply.device.into();
    }
    let mut summary = json!({});
    for name in devices[0].as_object().into_iter().flat_map(Map::keys).filter(|name| name.ends_with("_bytes")) {
        summary[name] = devices.iter().filter_map(|figures| figures[name].as_u64()).fold(0, u64::saturating_add).into();
    }
    summary["devices"] = devices.into();
    summary["fits"] = shortage.is_none().into();
    summary["remedies"] = remedies(shortage);
    summary
}

/// A line for each device, from its number of layers and its memory in words.
fn lines(room: &Room, devices: impl Iterator<Item = (usize, String)>) -> String {
    let lines = devices.zip(&room.portions).map(|((layers, memory), portion)| match room.portions.len() {
        1 => format!("device: {memory}\n"),
        _ => format!("{}: {}, {memory}\n", portion.device.name(), Layers(layers)),
    });
    lines.collect()
}

fn available(room: &Room) -> String {
    sizes(room.supplies.iter().map(|supply| supply.device))
}

fn sizes(bytes: impl Iterator<Item = usize>) -> String {
    Vec::from_iter(bytes.map(|bytes| Bytes(bytes).to_string())).join(" and ")
}

fn remedies(shortage: Option<&Shortage>) -> Value {
    let remedies = shortage.iter().flat_map(|shortage| &shortage.remedies);
    remedies.map(|remedy| json!({"change": remedy.to_string(), "total_bytes": remedy.total_bytes})).collect()
}

/// The devices to plan for. `--memory` may describe cards that are larger than this machine's, or one that is absent.
fn machine(global: &Global, devices: Devices, memory: Option<usize>) -> Result<Devices> {
    let lacks_gpu = global.device == "auto" && devices.main().target().is_none();
    let radeon = BUILDS.iter().find(|build| build.target.starts_with("gfx")).filter(|_| lacks_gpu);
    let Some((build, bytes)) = radeon.zip(memory) else { return Ok(devices.assuming(memory)) };
    tracing::info!("planning for a Radeon ({}) with {}; --device cpu plans for the CPU", build.target, Bytes(bytes));
    Ok(Devices::one(&build.offline_device(COMPUTE_UNITS)?).assuming(memory))
}
