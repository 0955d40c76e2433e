//! Shows how far an export has come: as a bar on a terminal, and elsewhere as a line for each tenth.

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

pub(super) struct Progress {
    bar: ProgressBar,
    tenths: u64,
}

impl Progress {
    pub(super) fn new(total_bytes: usize) -> Self {
        tracing::info!("writing {} of tensors", HumanBytes(total_bytes as u64));
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left");
        let bar = ProgressBar::new(total_bytes as u64).with_style(style.expect("the template is valid"));
        bar.tick();
        Self { bar: bar.with_finish(ProgressFinish::AndClear), tenths: 0 }
    }

    pub(super) fn add(&mut self, bytes: usize) {
        self.bar.inc(bytes as u64);
        let tenths = 10 * self.bar.position() / self.bar.length().unwrap_or(1).max(1);
        if self.bar.is_hidden() && tenths > self.tenths {
            tracing::info!("{}% written", 10 * tenths);
        }
        self.tenths = tenths;
    }
}
