//! `lanefuse kernels`.

mod resources;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use lanefuse::internal::{BUILDS, Build, Decision, TableRow, Workload};
use lanefuse::{DType, Device, Error, QuantType};
use lanefuse_engine::formats::atomic;
use serde::Serialize;
use serde_json::json;

use self::resources::Resources;
use crate::global::Global;

/// The target whose kernels are PTX. Its driver allocates their registers, so they have no metadata to read.
const NVIDIA: &str = "nvidia";

#[derive(Args)]
pub struct Kernels {
    /// Targets such as gfx1151, which need not be present, or `all` [default: the device's, or without a GPU a summary of all]
    #[arg(long, value_delimiter = ',')]
    gfx: Vec<String>,
    /// Also write the code objects, as DIR/<gfx>/*.hsaco
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
}

#[derive(Serialize)]
struct Target {
    target: &'static str,
    kernels: Vec<Kernel>,
    choices: Vec<Choice>,
}

#[derive(Serialize)]
struct Kernel {
    name: &'static str,
    module: &'static str,
    threads: usize,
    params_bytes: usize,
    lds_bytes: usize,
    #[serde(flatten)]
    resources: Option<Resources>,
    waves_per_simd: Option<f64>,
}

#[derive(Serialize)]
struct Choice {
    problem: String,
    /// `None` if the forced path cannot run the problem.
    variant: Option<&'static str>,
    legal: Vec<&'static str>,
    rule: Option<TableRow>,
}

impl Kernels {
    pub fn run(self, global: &Global) -> Result<()> {
        let present = self.gfx.is_empty().then(|| global.open_device()).transpose()?;
        let (is_present, mut targets) = (present.as_ref().is_some_and(|device| device.target().is_some()), Vec::new());
        for (build, device) in self.builds(present)? {
            device.set_path(global.path.into());
            let choices = typical_problems().map(|workload| choice(&device, workload)).collect::<Result<_>>()?;
            let target = Target { target: build.target, kernels: kernels(build)?, choices };
            if let Some(folder) = &self.dump {
                dump(build, &folder.join(build.target))?;
            }
            targets.push(target);
        }
        let text = || match self.gfx.is_empty() && !is_present {
            true => summary(&targets),
            false => Vec::from_iter(targets.iter().map(Target::to_string)).join("\n"),
        };
        global.report(&json!({ "targets": targets }), text)
    }

    /// Each with a device that chooses among its kernels. Only a device that is present brings the user's table.
    fn builds(&self, present: Option<Device>) -> Result<Vec<(&'static Build, Device)>> {
        if let Some(device) = present
            && let Some(target) = device.target()
        {
            let simulated = Build::find(target, true).filter(|_| self.dump.is_none());
            let build = Build::require(target).or_else(|error| simulated.ok_or(error))?;
            return Ok(vec![(build, device)]);
        }
        let builds = if self.gfx.is_empty() || self.gfx == ["all"] {
            BUILDS.iter().filter(|build| !build.simulated).collect()
        } else {
            self.gfx.iter().map(|gfx| Build::require(gfx)).collect::<Result<Vec<_>, _>>()?
        };
        ensure!(
            !builds.is_empty(),
            "this build has no GPU kernels. Install clang and lld, and build again with LANEFUSE_GFX=all"
        );
        builds.into_iter().map(|build| Ok((build, build.offline_device(0)?))).collect()
    }
}

fn summary(targets: &[Target]) -> String {
    let lines = targets.iter().map(|Target { target, kernels, .. }| {
        let most_lds = kernels.iter().map(|kernel| kernel.lds_bytes).max().unwrap_or(0);
        let resources = Vec::from_iter(kernels.iter().filter_map(|kernel| kernel.resources.as_ref()));
        let spilling = resources.iter().filter(|used| used.vector_spills + used.scalar_spills > 0).count();
        let spills = if resources.is_empty() { String::new() } else { format!(", {spilling} with spills") };
        format!("{target:8}  {} kernels, up to {most_lds} bytes of LDS{spills}\n", kernels.len())
    });
    String::from_iter(lines)
        + "There is no GPU here. For each kernel of a target, name it with --gfx, or give --gfx all."
}

fn kernels(build: &Build) -> Result<Vec<Kernel>> {
    let mut kernels = Vec::new();
    for module in build.modules {
        let metadata = match build.simulated || build.target == NVIDIA {
            true => Vec::new(),
            false => resources::read(&module.image()).with_context(|| format!("the code object of {}", module.name))?,
        };
        kernels.extend(module.kernels.iter().map(|kernel| {
            let resources = metadata.iter().find(|resources| resources.name == kernel.name);
            Kernel {
                name: kernel.name,
                module: module.name,
                threads: kernel.threads,
                params_bytes: kernel.params_bytes,
                lds_bytes: resources.map_or(kernel.shared_bytes, |resources| resources.lds_bytes),
                resources: resources.cloned(),
                waves_per_simd: resources.map(|resources| resources.occupancy(build.target, kernel.threads)),
            }
        }));
    }
    Ok(kernels)
}

/// Decoding, a small batch, a training step's three products, LoRA's thin one, attention, and the same for serving.
fn typical_problems() -> impl Iterator<Item = Workload> {
    let products = [
        (DType::BF16, "nt", [1, 4096, 4096]),
        (DType::BF16, "nt", [16, 4096, 4096]),
        (DType::BF16, "nt", [2048, 4096, 4096]),
        (DType::BF16, "nn", [2048, 4096, 4096]),
        (DType::BF16, "tn", [4096, 4096, 2048]),
        (DType::BF16, "nt", [2048, 16, 4096]),
        (DType::F32, "nt", [2048, 4096, 4096]),
    ];
    let attention = [128, 512].into_iter().flat_map(|size| Workload::attention(DType::BF16, [32, 8], size, 2048));
    let quantised = [(1, false), (32, false), (2048, false), (2048, true)]
        .map(|(rows, transposed)| Workload::quant_matmul(QuantType::Q4_K, DType::BF16, transposed, [rows, 4096, 4096]));
    let decoding = Workload::decode_attention(DType::BF16, [32, 8], 128, [1, 4096]);
    let products = products.into_iter().map(|(dtype, layout, sizes)| Workload::matmul(dtype, layout, sizes));
    products.chain(attention).chain(quantised).chain([decoding])
}

fn choice(device: &Device, workload: Workload) -> Result<Choice> {
    let problem = workload.to_string();
    match workload.decision(device) {
        Err(Error::IllegalOverride { legal, .. }) => Ok(Choice { problem, variant: None, legal, rule: None }),
        decision => {
            let Decision { variant, legal, rule, .. } = decision?.context("the problem has no variants")?;
            Ok(Choice { problem, variant: Some(variant), legal, rule })
        }
    }
}

/// The code objects, and in `catalog.json` what the host assumes of each kernel.
fn dump(build: &Build, folder: &Path) -> Result<()> {
    for module in build.modules {
        let image = &*module.image();
        let (extension, bytes) = match build.target {
            NVIDIA => ("ptx", image.strip_suffix(b"\0").unwrap_or(image)),
            _ => ("hsaco", image),
        };
        atomic::write_bytes(&folder.join(module.name).with_extension(extension), bytes)?;
    }
    let kernels = Vec::from_iter(build.kernels().map(|(module, kernel)| {
        json!({ "name": kernel.name, "module": module.name, "threads": kernel.threads, "params_bytes": kernel.params_bytes })
    }));
    Ok(atomic::write_json(&folder.join("catalog.json"), &json!({ "version": 1, "kernels": kernels }))?)
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let width = self.kernels.iter().map(|kernel| kernel.name.len()).max().unwrap_or(0);
        let mut line = |name: &str, cells: &[String]| {
            let cells: String = cells.iter().map(|cell| format!("{cell:>11}")).collect();
            writeln!(formatter, "{name:width$}{cells}")
        };
        let titles = ["threads", "LDS bytes", "VGPRs", "SGPRs", "spills", "scratch", "waves/SIMD"].map(String::from);
        let has_metadata = self.kernels.iter().any(|kernel| kernel.resources.is_some());
        line(self.target, if has_metadata { &titles } else { &titles[..2] })?;
        for kernel in &self.kernels {
            let counts = kernel.resources.iter().flat_map(|used| {
                [
                    used.vector_registers,
                    used.scalar_registers,
                    used.vector_spills + used.scalar_spills,
                    used.scratch_bytes,
                ]
            });
            let counts = [kernel.threads, kernel.lds_bytes].into_iter().chain(counts).map(|count| count.to_string());
            line(kernel.name, &Vec::from_iter(counts.chain(kernel.waves_per_simd.map(|waves| waves.to_string()))))?;
        }

        writeln!(formatter, "\nWhat runs on {}:", self.target)?;
        let width = self.choices.iter().map(|choice| choice.problem.len()).max().unwrap_or(0);
        for Choice { problem, variant, legal, rule } in &self.choices {
            let reason = match (variant, rule) {
                (_, Some(TableRow { table, number, row })) => format!("row {number} of table {table}, {}", row.source),
                (Some(_), None) => "no row applies".into(),
                (None, None) => "not on this path".into(),
            };
            let (variant, legal) = (variant.unwrap_or("-"), legal.join(" "));
            writeln!(formatter, "{problem:width$}  {variant:12}  {reason} (legal: {legal})")?;
        }
        Ok(())
    }
}
