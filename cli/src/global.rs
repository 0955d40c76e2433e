//! The flags that every command takes.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use lanefuse::{Device, KernelPath};
use serde::Serialize;

use crate::output;

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Global {
    /// auto, cpu, hip, hip:N, cuda, cuda:N, or a simulated GPU such as sim:gfx1151; for a model, also a list: hip:0,hip:1
    #[arg(long, global = true, default_value = "auto", value_parser = device_list)]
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
    /// The names in `--device`, of which there is one at least.
    pub fn device_names(&self) -> Vec<&str> {
        self.device.split(',').collect()
    }

    /// Opens the device of a command that takes only one.
    pub fn open_device(&self) -> Result<Device> {
        ensure!(self.device_names().len() == 1, "--device {} is a list, and this takes one device", self.device);
        self.open(&self.device)
    }

    /// Opens a device, sets its path, and names it on standard error.
    pub fn open(&self, name: &str) -> Result<Device> {
        Ok(self.prepare(Device::open(name)?))
    }

    /// As [`open`](Self::open), for a device that is open already.
    pub fn prepare(&self, device: Device) -> Device {
        device.set_path(self.path.into());
        tracing::info!("device: {device}");
        if let Some(note) = device.target().and_then(start_up_note) {
            tracing::info!("{note}");
        }
        device
    }

    /// Prints a command's result: `value` with `--json`, and otherwise the lines of `text`.
    pub fn report(&self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(value)? } else { text() };
        output::print(&format!("{}\n", text.trim_end_matches('\n')))
    }
}

fn device_list(given: &str) -> Result<String, &'static str> {
    let names = Vec::from_iter(given.split(',').map(str::trim).map(device_name));
    let is_vague = |name: &String| ["", "auto", "hip", "cuda"].contains(&name.as_str());
    match names.len() > 1 && names.iter().any(is_vague) {
        true => Err("a list names each device in full, as in hip:0,hip:1"),
        false => Ok(names.join(",")),
    }
}

/// Also takes llama.cpp's names, such as `ROCm0`.
fn device_name(given: &str) -> String {
    let name = given.to_ascii_lowercase();
    let numbered = [("rocm", "hip"), ("cuda", "cuda")].into_iter().find_map(|(theirs, ours)| {
        name.strip_prefix(theirs)?.parse::<usize>().ok().map(|index| format!("{ours}:{index}"))
    });
    numbered.unwrap_or_else(|| if name == "none" { "cpu" } else { given }.into())
}

/// Why the first work on a GPU of this target may take long.
fn start_up_note(target: &str) -> Option<&'static str> {
    (target == "nvidia").then_some(
        "NVIDIA's driver compiles each kernel when it first runs on a machine, which can take half a minute in all",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_have_llama_cpps_names_too() {
        let names = ["ROCm1", "CUDA0", "none", "cuda", "hip:2", "Vulkan0"].map(device_name);
        assert_eq!(names, ["hip:1", "cuda:0", "cpu", "cuda", "hip:2", "Vulkan0"]);
    }

    #[test]
    fn a_list_names_each_device_in_full() {
        assert_eq!(device_list("ROCm0, hip:1").unwrap(), "hip:0,hip:1");
        assert!(["hip:0,", "hip,hip:1", "auto,auto"].iter().all(|list| device_list(list).is_err()));
    }

    #[test]
    fn only_nvidias_kernels_are_compiled_at_their_first_launch() {
        assert!(start_up_note("nvidia").unwrap().contains("compiles") && start_up_note("gfx1151").is_none());
    }
}
