//! The flags that every command takes.

use anyhow::Result;
use clap::{Args, ValueEnum};
use lanefuse::{Device, KernelPath};
use serde::Serialize;

use crate::output;

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Global {
    /// auto, cpu, hip, hip:N, cuda, cuda:N, or a simulated GPU such as sim:gfx1151
    #[arg(long, global = true, default_value = "auto")]
    pub device: String,
    /// Which kind of matmul and attention kernel to use
    #[arg(long, global = true, value_enum, default_value_t = Path::Auto)]
    pub path: Path,
    /// Print one JSON value on standard output
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Path {
    /// What the GPU's dispatch table prefers
    Auto,
    /// Matrix instructions
    Mma,
    /// No matrix instructions
    Tile,
}

impl From<Path> for KernelPath {
    fn from(path: Path) -> Self {
        match path {
            Path::Auto => Self::Auto,
            Path::Mma => Self::Mma,
            Path::Tile => Self::Tile,
        }
    }
}

impl Global {
    /// Opens the device, sets its path, and names it on standard error.
    pub fn open_device(&self) -> Result<Device> {
        let device = Device::open(&self.device)?;
        device.set_path(self.path.into());
        tracing::info!("device: {device}");
        Ok(device)
    }

    /// Prints a command's result: `value` with `--json`, and otherwise the lines of `text`.
    pub fn report(&self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(value)? } else { text() };
        output::print(&format!("{}\n", text.trim_end_matches('\n')))
    }
}
