//! What a run shows: a progress bar, the log's lines, and at the end a plot of the loss and how the model has changed.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use lanefuse::internal::collectives::Traffic;
use lanefuse::internal::has_true_clock;
use lanefuse_engine::Bytes;
use lanefuse_engine::devices::Devices;
use lanefuse_engine::train::{LogEntry, Outcome, Progress};
use textplots::{Chart, Plot, Shape};

pub struct Display<'a> {
    devices: &'a Devices,
    bar: ProgressBar,
    started: Instant,
    /// Since when the speed is measured, and the steps and tokens since then. The first step also loads the kernels,
    /// which NVIDIA's driver may have to compile, so it counts only while it is the only one.
    measured_from: Instant,
    steps: u32,
    tokens: usize,
    first_step_ended: Option<Instant>,
}

impl<'a> Display<'a> {
    pub fn new(devices: &'a Devices, (done, total): (usize, usize), has_bar: bool) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}").expect("the template is valid");
        let target = if has_bar { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let bar =
            ProgressBar::with_draw_target(Some(total as u64), target).with_style(style).with_position(done as u64);
        // A step can take minutes, and the bar should not wait for the first.
        bar.tick();
        let (bar, started) = (bar.with_finish(ProgressFinish::AndClear), Instant::now());
        Self { devices, bar, started, measured_from: started, steps: 0, tokens: 0, first_step_ended: None }
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// A simulator's time says nothing of a GPU's.
    pub fn tokens_per_second(&self) -> Option<f64> {
        (self.devices.chosen().all(has_true_clock) && self.steps > 0)
            .then(|| self.tokens as f64 / self.measured_from.elapsed().as_secs_f64())
    }

    pub fn show(&mut self, progress: &Progress) {
        match self.first_step_ended {
            None => self.first_step_ended = Some(Instant::now()),
            Some(ended) if ended != self.measured_from => (self.measured_from, self.steps, self.tokens) = (ended, 0, 0),
            Some(_) => {}
        }
        (self.steps, self.tokens) = (self.steps + 1, self.tokens + progress.tokens);
        self.bar.inc(1);
        let total = self.bar.length().unwrap_or(0);
        let left = (self.measured_from.elapsed() / self.steps)
            .saturating_mul(u32::try_from(total - self.bar.position()).unwrap_or(u32::MAX));
        let speed = self.tokens_per_second().map(|rate| format!("{rate:.0} tokens/s, ")).unwrap_or_default();
        let status = format!("{speed}{} left, peak {}", HumanDuration(left), Bytes(self.devices.peak_bytes()));
        self.bar.set_message(format!("loss {:.4}, {status}", progress.loss));
        for entry in &progress.logged {
            // Without a terminal there is no bar, so the lines carry its figures.
            let status = if self.bar.is_hidden() { format!("; {status}") } else { String::new() };
            self.bar.suspend(|| tracing::info!("step {}/{total}: {}{status}", entry.step, figures(entry)));
        }
    }
}

/// What a step has exchanged, in words.
pub fn traffic(Traffic { sent_bytes, busy, stalled }: Traffic) -> String {
    let sent = Bytes(sent_bytes as usize);
    format!(
        "in the last step, each rank sent {sent}; collectives ran for {busy:.1?}, and held up the device for {stalled:.1?}"
    )
}

/// An entry of the log, in words.
pub fn figures(entry: &LogEntry) -> String {
    let rewards = entry.rewards().map_or(String::new(), |rewards| {
        format!(", reward margin {:.3}, accuracy {:.0}%", rewards.margin(), 100.0 * rewards.accuracy)
    });
    match *entry {
        LogEntry { loss: Some(loss), grad_norm: Some(norm), learning_rate: Some(rate), .. } => {
            format!("loss {loss:.4}{rewards}, gradient norm {norm:.3}, rate {rate:.2e}")
        }
        _ => format!("evaluation loss {:.4}{rewards}", entry.eval_loss.unwrap_or(f64::NAN)),
    }
}

/// The evaluations of the model as it started and of the result, a line each, as far as the run has them.
pub fn before_and_after(Outcome { before, after, best, .. }: &Outcome) -> String {
    let Some(after) = after else { return String::new() };
    let mut lines = Vec::from_iter(before.iter().map(|before| format!("before: {}", figures(before))));
    let which = if best.is_some() { format!(" (step {}, the best)", after.step) } else { String::new() };
    lines.push(format!("after:  {}{which}", figures(after)));
    if before.as_ref().is_some_and(|before| before.eval_loss < after.eval_loss) {
        lines.push("The model does worse on the evaluation rows than before; try a lower --learning-rate.".into());
    }
    lines.join("\n")
}

/// The training loss by step, if there are two to draw a line between.
pub fn plot(log: &[LogEntry]) -> Option<String> {
    let points: Vec<_> = log.iter().filter_map(|entry| Some((entry.step as f32, entry.loss? as f32))).collect();
    let &[(first, _), .., (last, _)] = &points[..] else { return None };
    let (line, mut chart) = (Shape::Lines(&points), Chart::new(120, 40, first, last));
    let chart = chart.lineplot(&line);
    chart.axis();
    chart.figures();
    Some(format!("loss by step:\n{}", chart.to_string().trim_end()))
}
