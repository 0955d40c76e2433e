//! `lanefuse train`.

mod base;
pub mod config;
mod display;
mod flags;
mod launch;
mod step_flags;

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};
use display::Display;
use flags::ReportTo;
pub use flags::Train;
use lanefuse::Device;
use lanefuse_engine::Bytes;
use lanefuse_engine::data::{Dataset, Report};
use lanefuse_engine::devices::Devices;
use lanefuse_engine::files::ModelFolder;
use lanefuse_engine::loader::{Planner, load_training_data, start_training_over};
use lanefuse_engine::text::Tokenizer;
use lanefuse_engine::train::{Job, LogEntry, Objective, Outcome, Ranks, Rows, Settings, date_of_run};
use launch::Place;
use serde_json::json;
pub use step_flags::StepFlags;

use crate::global::Global;
use crate::interrupt::{Interrupt, Interrupted};

const PREVIEWED_ROWS: usize = 3;

impl Train {
    pub fn run(self, global: &Global) -> Result<()> {
        // SAFETY: no command has started a thread before this.
        let mut place = unsafe { Place::take(global, &self.step.gpus, self.dry_run)? };
        if self.dry_run && !place.is_first() {
            return Ok(());
        }
        let outcome = self.run_at(&place, global);
        match &outcome {
            Err(error) if !error.is::<Interrupted>() => place.prepare_to_fail(),
            _ => place.wait_for_children(),
        }
        outcome
    }

    /// For a run of so many `ranks`.
    pub fn settings(&self, device: &Device, ranks: usize) -> Result<Settings> {
        let settings = Settings { world_size: ranks, shard: self.ranks.shard, ..self.step.settings(device)? };
        settings.validate()?;
        if settings.shard && ranks == 1 {
            tracing::warn!("--shard saves nothing, since this run has one rank");
        }
        Ok(settings)
    }

    fn run_at(&self, place: &Place, global: &Global) -> Result<()> {
        // These may come from the config, so the parser cannot require them.
        let model =
            self.step.model.as_ref().context("--model is required: a transformers folder, a GGUF file or a hub id")?;
        self.data.check()?;
        let output = self.output_dir.as_ref().context("--output-dir is required: a new or empty folder");
        let output = if self.dry_run { None } else { Some(output?) };
        self.step.threads.start()?;
        let devices = place.open_devices(global, &self.step.gpus)?;
        let device = devices.main().clone();
        let settings = self.settings(&device, place.size())?;
        let length = self.length()?;
        let ranks = if self.dry_run { Ranks::default() } else { place.join(&self.ranks, &device)? };

        let model = self.data.with_template(ModelFolder::open(model)?)?;
        let adapter = self.step.adapter(&model, &settings)?;
        let date = date_of_run(self.output_dir.as_deref().unwrap_or(Path::new("")), self.resume().as_ref());
        // The ranks' machines may be in different time zones.
        let date = ranks.of_first(date.to_string())?.parse()?;
        let (tokenizer, max_length) = (model.adapted_tokenizer(adapter.as_ref())?.on_date(date), self.step.max_length);
        let Dataset { examples, report, template, has_changed, .. } =
            load_training_data(&self.data.files()?, &model, &tokenizer, max_length, settings.objective)?;
        let rows = match (&self.eval_data[..], self.eval_split) {
            (paths @ [_, ..], _) => {
                let files = self.data.other_files(paths)?;
                let held_out = match settings.objective {
                    Objective::Sft => Dataset::load_with_template(&files, &tokenizer, template.as_ref(), max_length)?,
                    Objective::Dpo => Dataset::load_pairs(&files, &tokenizer, max_length)?,
                };
                tracing::info!("evaluation data: {}", held_out.report);
                Rows { training: examples, evaluation: held_out.examples }
            }
            ([], Some(fraction)) => Rows::split(examples, fraction, &settings)?,
            ([], None) => Rows { training: examples, evaluation: Vec::new() },
        };
        let job = Job {
            device: &device,
            ranks,
            model: &model,
            adapter: adapter.as_ref(),
            rows: &rows,
            rows_have_changed: has_changed,
            template: template.as_ref(),
            settings: &settings,
            length,
            checkpointing: self.step.checkpointing(),
            memory: self.step.memory,
            logging_steps: self.logging_steps,
            eval_steps: self.eval_steps.unwrap_or(0),
            tensorboard: self.report_to == ReportTo::Tensorboard,
            saving: self.saving(),
            save_total_limit: self.save_total_limit.unwrap_or(0),
            load_best_model_at_end: self.load_best_model_at_end,
            no_merge: self.no_merge,
        };
        match output {
            Some(output) => self.train(&devices, job, output, &report, global),
            None => dry_run(&devices, &job, &tokenizer, &report, global),
        }
    }

    fn train(&self, devices: &Devices, job: Job, output: &Path, report: &Report, global: &Global) -> Result<()> {
        let (has_adapters, resume) = (job.settings.lora_r > 0, self.resume());
        let written = match has_adapters {
            true if job.merges() => "the adapter, and the merged model in merged/,",
            true if job.no_merge => "the adapter",
            true => "the adapter (a base in GGUF or MXFP4 gets no merged/)",
            false => "the model",
        };
        let ranks = job.ranks.clone();
        let mut trainer = start_training_over(devices, job, output, resume.as_ref())?;
        tracing::info!("plan: {}", trainer.plan());
        match trainer.steps() {
            _ if resume.is_none() => {}
            (0, _) => tracing::info!("no step has been saved yet, so the run starts from the beginning"),
            (done, total) => tracing::info!("going on after step {done} of {total}"),
        }

        if let Some(entry) = trainer.prepare()? {
            tracing::info!("before the first step: {}", display::figures(&entry));
        }

        let (earlier_steps, _) = trainer.steps();
        let interrupt = Interrupt::catch("saving a checkpoint after this step")?;
        let (mut display, mut traffic) = (Display::new(devices, trainer.steps(), ranks.is_first()), None);
        while let Some(progress) = trainer.step()? {
            display.show(&progress);
            traffic = (ranks.size() > 1).then_some(progress.traffic);
            if ranks.any(interrupt.asked())? {
                let checkpoint = trainer.save_checkpoint()?;
                ranks.leave()?;
                let saved = format!("saved {}; go on with --resume-from-checkpoint", checkpoint.display());
                return Err(Interrupted(saved).into());
            }
        }
        let (seconds, speed) = (display.elapsed().as_secs_f64(), display.tokens_per_second());
        drop(display);
        let (outcome, peak) = (trainer.finish()?, devices.peak_bytes());
        let (is_first, world_size) = (ranks.is_first(), ranks.size());
        ranks.leave()?;
        if !is_first {
            return Ok(());
        }
        traffic.into_iter().for_each(|traffic| tracing::info!("{}", display::traffic(traffic)));
        let collectives = traffic.map(|traffic| {
            let [busy, stalled] = [traffic.busy, traffic.stalled].map(|time| time.as_secs_f64());
            json!({"sent_bytes": traffic.sent_bytes as u64, "seconds": busy, "stalled_seconds": stalled})
        });

        let Outcome { steps, log, before, after, best } = &outcome;
        if let Some(plot) = display::plot(log) {
            tracing::info!("{plot}");
        }
        let eval_loss = |entry: &Option<LogEntry>| entry.as_ref()?.eval_loss;
        let summary = json!({
            "output_dir": output.to_string_lossy(), "steps": steps, "loss": log.iter().rev().find_map(|entry| entry.loss),
            "initial_eval_loss": eval_loss(before), "eval_loss": eval_loss(after),
            "best_model_checkpoint": best.as_deref().map(Path::to_string_lossy), "seconds": seconds,
            "tokens_per_second": speed, "peak_memory_bytes": peak, "data": report, "log_history": log,
            "world_size": world_size, "collectives": collectives,
        });
        global.report(&summary, || {
            let (peak, output, comparison) = (Bytes(peak), output.display(), display::before_and_after(&outcome));
            let taken =
                if steps - earlier_steps == 1 { "1 step".into() } else { format!("{} steps", steps - earlier_steps) };
            format!("{taken} in {seconds:.0} s, peak memory {peak}; wrote {written} to {output}\n{comparison}")
        })
    }
}

fn dry_run(devices: &Devices, job: &Job, tokenizer: &Tokenizer, report: &Report, global: &Global) -> Result<()> {
    let (sides, legend): (&[&str], _) = match job.settings.objective {
        Objective::Sft => (&[""], "The model learns what stands between ⟦ and ⟧."),
        Objective::Dpo => (&[", chosen", ", rejected"], "The replies that are compared stand between ⟦ and ⟧."),
    };
    let shown = job.rows.training.iter().take(PREVIEWED_ROWS * sides.len());
    let rows = shown.map(|row| row.preview(tokenizer, "⟦", "⟧")).collect::<Result<Vec<_>, _>>()?;
    // A run that does not fit is still worth looking at.
    let planner = Planner::new(devices, job)?;
    let (plan, refusal) = match planner.plan(None) {
        Ok(plan) => (plan, None),
        Err(refusal) => (planner.least()?, Some(refusal.to_string())),
    };
    let steps = job.total_steps();
    let summary = json!({"data": report, "rows": rows, "steps": steps, "memory": plan, "fits": refusal.is_none(), "problem": refusal});
    global.report(&summary, || {
        let mut text = format!("{legend}\n\n");
        for (index, row) in rows.iter().enumerate() {
            let (number, side) = (index / sides.len() + 1, sides[index % sides.len()]);
            let _ = writeln!(text, "Row {number}{side}:\n{}\n", row.trim_end_matches('\n'));
        }
        format!("{text}{steps} steps, in {plan}\n{}", refusal.as_deref().unwrap_or_default())
    })
}
