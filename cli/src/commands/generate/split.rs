//! The flags that keep a part of a model on the host.

use anyhow::{Result, ensure};
use clap::Args;
use lanefuse_engine::architecture::{ModelConfig, WeightId, WeightRole};
use lanefuse_engine::model::Split;
use regex::Regex;

/// `--n-gpu-layers`.
#[derive(Clone, Copy, Default)]
pub enum GpuLayers {
    #[default]
    Auto,
    AtMost(usize),
}

impl GpuLayers {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match text {
            "auto" | "-1" => Ok(Self::Auto),
            "all" => Ok(Self::AtMost(usize::MAX)),
            _ => text.parse().map(Self::AtMost).or(Err("give a number, `all` or `auto`")),
        }
    }

    pub fn split(self, config: &ModelConfig) -> Split {
        let Self::AtMost(layers) = self else { return Split::default() };
        Split { host_layers: config.layers().saturating_sub(layers), ..Split::default() }
    }
}

#[derive(Args, Clone)]
pub struct SplitFlags {
    /// The layers on the GPU; the first ones, if any are left, run on the CPU
    #[arg(long, alias = "gpu-layers", value_name = "N", default_value = "auto", allow_negative_numbers = true)]
    #[arg(value_parser = GpuLayers::parse)]
    n_gpu_layers: GpuLayers,
    /// Keep the experts of so many of the first layers in the host's memory
    #[arg(long, value_name = "N")]
    n_cpu_moe: Option<usize>,
    /// Keep all experts there
    #[arg(long, overrides_with = "n_cpu_moe")]
    cpu_moe: bool,
    /// The same in llama.cpp's older words, such as exps=CPU; the pattern must name all experts of the first layers
    #[arg(long, value_name = "PATTERN=CPU", value_delimiter = ',')]
    override_tensor: Vec<String>,
}

impl SplitFlags {
    /// `None` if the flags leave it open.
    pub fn split(&self, config: &ModelConfig) -> Result<Option<Split>> {
        let experts = self.cpu_moe.then_some(usize::MAX).or(self.n_cpu_moe).max(self.overridden_layers(config)?);
        let host_expert_layers = experts.unwrap_or(0).min(config.layers());
        let is_given = experts.is_some() || matches!(self.n_gpu_layers, GpuLayers::AtMost(_));
        Ok(is_given.then(|| Split { host_expert_layers, ..self.n_gpu_layers.split(config) }))
    }

    /// The `--n-cpu-moe` that `--override-tensor` amounts to.
    fn overridden_layers(&self, config: &ModelConfig) -> Result<Option<usize>> {
        if self.override_tensor.is_empty() {
            return Ok(None);
        }
        let given = self.override_tensor.join(",");
        let refusal = format!(
            "--override-tensor {given} is not supported: only the routed experts of the first layers can go to the CPU, \
             as with --n-cpu-moe"
        );
        let pattern = |entry: &String| Regex::new(entry.strip_suffix("=CPU")?).ok();
        let patterns = self.override_tensor.iter().map(pattern).collect::<Option<Vec<_>>>();
        let patterns = patterns.ok_or_else(|| anyhow::anyhow!("{refusal}"))?;
        // A file may have each layer's gates and ups as one tensor or as two.
        let is_named = |name: &str| {
            let names = [name.into(), name.replace("gate_up", "gate"), name.replace("gate_up", "up")];
            names.iter().any(|name: &String| patterns.iter().any(|pattern| pattern.is_match(name)))
        };
        // The usual patterns match the experts' scales too, which are a few numbers that stay with the router.
        let movable = config.weights().into_iter().filter(|id| id.role != WeightRole::ExpertScales);
        let (named, others): (Vec<_>, Vec<_>) = movable.partition(|&id| is_named(&config.family.gguf_name(id)));
        let layer_of_experts = |id: &WeightId| id.layer.filter(|_| id.role.is_routed_experts());
        let layers = named.iter().filter_map(layer_of_experts).max().map(|last| last + 1);
        let is_left_out = |layer| Some(layer) < layers;
        ensure!(named.iter().all(|id| id.role.is_routed_experts()), "{refusal}");
        ensure!(!others.iter().filter_map(layer_of_experts).any(is_left_out), "{refusal}");
        if layers.is_none() {
            tracing::info!("--override-tensor {given} has no effect: the model has no such tensor");
        }
        Ok(layers)
    }
}
