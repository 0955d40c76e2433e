//! The decoder: one for every family, for training and for inference.
//!
//! Each part's `forward` returns what its `backward` needs, and inference drops it. A layer's record is kept for the
//! backward pass or, with gradient checkpointing, made again from the layer's input.

mod attention;
mod blueprint;
mod builder;
mod cache;
mod delta_net;
mod experts;
mod feed_forward;
mod forward;
mod gradients;
mod head;
mod layer;
mod layer_inputs;
mod limits;
mod linear;
mod lora;
mod matrix;
mod norm;
mod pass;
mod placement;
mod query_scale;
mod save;
mod shared_keys;
mod sinks;
mod source;
mod stack;
mod sublayers;
mod tails;
mod tensors;
mod weight;

pub use blueprint::{Blueprint, Gradients, Lora, Source, Split};
pub use cache::{Cache, CacheSize, Run, Saved};
pub(crate) use cache::{SavedState, Snapshotter, StateParts};
pub use forward::Forward;
pub use lanefuse::internal::head_chunk;
use lanefuse::internal::{dry_twin, is_dry};
use lanefuse::{DType, Device, Tensor};
pub use pass::{Mode, Noise, PassOptions};
pub use placement::Portion;
pub use weight::{Group, NamedWeight};

use self::builder::{Builder, Stage};
use self::head::Head;
use self::layer::Layer;
use self::layer_inputs::LayerInputs;
use self::lora::{Adapters, Table};
use crate::architecture::{ModelConfig, WeightId};
use crate::{Error, Result, Setting};

/// A model on one or more devices.
pub struct Model {
    config: ModelConfig,
    /// In the order of their layers. The last one has the embedding and the head too.
    stages: Vec<Stage>,
    trained: Vec<NamedWeight>,
    dtype: DType,
    positions: usize,
    embedding: Table,
    layer_inputs: Option<LayerInputs>,
    layers: Vec<Layer>,
    head: Head,
    split: Split,
    switchable: usize,
}

/// The size of a model's weights, by where they are.
#[derive(Clone, Copy, Debug, Default)]
pub struct WeightBytes {
    /// On its devices.
    pub device: usize,
    /// Of the layers that run on the CPU beside it.
    pub host_layers: usize,
    /// Of other layers' experts that stay on the host.
    pub host_experts: usize,
}

impl Model {
    /// Allocates the model and streams its weights to the device, one tensor at a time.
    pub fn new(device: &Device, blueprint: Blueprint) -> Result<Self> {
        Self::split(device, blueprint, Split::default())
    }

    /// As [`new`](Self::new), with a part on the host.
    pub fn split(device: &Device, blueprint: Blueprint, split: Split) -> Result<Self> {
        Self::over(&[Portion::whole(device)], blueprint, split)
    }

    /// As [`split`](Self::split), with the other layers divided among `portions`, of which there must be one at least.
    pub fn over(portions: &[Portion], blueprint: Blueprint, split: Split) -> Result<Self> {
        let (Blueprint { config, dtype, positions, .. }, device) = (blueprint, &portions[portions.len() - 1].device);
        limits::refuse_odd_sizes(config)?;
        let split = if device.target().is_some() { split } else { Split::default() };
        if blueprint.gradients != Gradients::None {
            if split != Split::default() {
                return Err(Error::Setting("a model with layers or experts on the host cannot be trained".into()));
            } else if blueprint.lora.is_none() && !config.quantised.is_empty() {
                let rank = Setting("lora_r");
                return Err(Error::Setting(format!(
                    "quantised weights cannot be trained; train an adapter with {rank}"
                )));
            }
        }
        let first = split.host_layers.min(config.layers());
        if let Some(source) = config.first_kv_source().filter(|_| !config.can_split_at(first)) {
            return Err(Error::Setting(format!(
                "the layers from {source} on share keys and values, and cannot be split between devices; set {} to 0, or to {} or more",
                Setting("n_gpu_layers"),
                config.layers() - source
            )));
        }
        let cpu = || if is_dry(device) { dry_twin(&Device::cpu()) } else { Device::cpu() };
        let devices = portions.iter().map(|portion| portion.device.clone());
        let on_devices = devices.zip(placement::divide(config, first, portions));
        let used = on_devices.filter(|(own, layers)| own == device || !layers.is_empty());
        let placement = (first > 0).then(|| (cpu(), 0..first)).into_iter().chain(used);
        let builder = |(device, layers)| Builder::new(device, layers, blueprint, split.host_expert_layers);
        let (mut builders, mut layers) = (placement.map(builder).collect::<Result<Vec<_>>>()?, Vec::new());

        let last = builders.len() - 1;
        builders[last].start(Group::Embedding)?;
        let embedding = Table::embedding(&mut builders[last])?;
        let layer_inputs =
            config.layer_input_width.map(|width| LayerInputs::new(&mut builders[last], width)).transpose()?;
        for at in 0..builders.len() {
            let counts = [0, 1].map(|kind| builders.iter().map(|builder| builder.stage.counts()[kind]).sum());
            let builder = &mut builders[at];
            builder.count_on_from(counts);
            for index in builder.stage.layers.clone() {
                layers.push(Layer::new(builder, index)?);
            }
        }
        let head = Head::new(&mut builders[last], &embedding)?;
        let stages = Vec::from_iter(builders.into_iter().map(|builder| builder.stage));
        let mut trained = Vec::from_iter(stages.iter().flat_map(Stage::trained_weights).cloned());
        trained.sort_by_key(|weight| weight.group);
        let (config, switchable) = (config.clone(), blueprint.switchable.len());
        let model = Self {
            config,
            stages,
            trained,
            dtype,
            positions,
            embedding,
            layer_inputs,
            layers,
            head,
            split,
            switchable,
        };
        model.weights_changed()?;
        Ok(model)
    }

    /// Its shape.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The device that has its embedding and its head.
    pub fn device(&self) -> &Device {
        &self.last_stage().device
    }

    /// The CPU, if whole layers are there while a GPU has the rest.
    pub fn host(&self) -> Option<&Device> {
        (self.split.host_layers > 0).then(|| &self.stages[0].device)
    }

    /// The sum of the most memory that each of its devices has held, without the [`host`](Self::host).
    pub(crate) fn peak_bytes(&self) -> usize {
        let devices = self.stages.iter().map(|stage| &stage.device).filter(|&device| Some(device) != self.host());
        devices.map(|device| device.memory_use().peak).sum()
    }

    /// How many of its layers are on `device`.
    pub fn layers_on(&self, device: &Device) -> usize {
        self.stages.iter().filter(|stage| stage.device == *device).map(|stage| stage.layers.len()).sum()
    }

    /// The part of [`WeightBytes::device`] that is on `device`.
    pub fn weight_bytes_on(&self, device: &Device) -> usize {
        self.bytes_of(|id| id.layer.map_or(self.device(), |layer| self.device_of(layer)) == device).device
    }

    /// The size of its weights, without any adapters.
    pub fn weight_bytes(&self) -> WeightBytes {
        self.bytes_of(|_| true)
    }

    fn bytes_of(&self, counts: impl Fn(&WeightId) -> bool) -> WeightBytes {
        let mut bytes = WeightBytes::default();
        for id in self.config.weights().into_iter().filter(counts) {
            *match id.layer {
                Some(layer) if layer < self.split.host_layers => &mut bytes.host_layers,
                Some(layer) if layer < self.split.host_expert_layers && id.role.is_routed_experts() => {
                    &mut bytes.host_experts
                }
                _ => &mut bytes.device,
            } += self.config.stored_bytes(id, self.dtype);
        }
        bytes
    }

    fn device_of(&self, layer: usize) -> &Device {
        &self.stages.iter().find(|stage| stage.layers.contains(&layer)).expect("every layer has a stage").device
    }

    /// The stage with the embedding and the head.
    fn last_stage(&self) -> &Stage {
        self.stages.last().expect("there is at least one")
    }

    /// The type of its activations, and of its weights that are not quantised.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// How many adapters a run may choose among.
    pub fn switchable_adapters(&self) -> usize {
        self.switchable
    }

    /// The weights that training changes: the adapters' if there are any. A split does not change their order.
    pub fn trained_weights(&self) -> &[NamedWeight] {
        &self.trained
    }

    /// Zeroes all that passes have added to the gradients.
    pub fn clear_gradients(&self) -> Result<()> {
        self.stages.iter().try_for_each(|stage| match &stage.adapters {
            Some(adapters) => adapters.clear_gradients(),
            None => Ok(stage.gradients.all.iter().try_for_each(Tensor::fill_with_zeros)?),
        })
    }

    /// Must follow every change to [`trained_weights`](Self::trained_weights).
    pub fn weights_changed(&self) -> Result<()> {
        self.stages.iter().flat_map(|stage| &stage.adapters).try_for_each(Adapters::refresh)
    }
}
