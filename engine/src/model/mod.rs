//! The decoder: one for every family, for training and for inference.
//!
//! Each part's `forward` returns what its `backward` needs, and inference drops it. A layer's record is kept for the
//! backward pass or, with gradient checkpointing, made again from the layer's input.

mod attention;
mod builder;
mod cache;
mod delta_net;
mod experts;
mod feed_forward;
mod halves;
mod head;
mod layer;
mod limits;
mod linear;
mod lora;
mod matrix;
mod norm;
mod pass;
mod rotations;
mod save;

use std::ops::Range;

pub use builder::{Blueprint, Gradients, Group, Lora, NamedWeight, Source};
pub use cache::{Cache, CacheSize, Run, Saved};
pub(crate) use cache::{SavedState, Snapshotter, StateParts};
pub use head::head_chunk;
use lanefuse::internal::ops::{scale, scatter_add_rows};
use lanefuse::internal::{Span, dry_twin, is_dry, run_pass};
use lanefuse::{DType, Device, Sequences, Tensor};
pub use pass::Noise;

use self::builder::{Builder, Built};
use self::head::Head;
use self::layer::Layer;
use self::lora::Adapters;
use self::matrix::Matrix;
use self::norm::Stream;
use self::pass::{Indices, Mixing, Pass};
use crate::data::Example;
use crate::formats::ModelConfig;
use crate::{Error, Result};

/// A model on a device.
pub struct Model {
    config: ModelConfig,
    device: Device,
    /// The CPU, and how many of the first layers are there.
    host: Option<(Device, usize)>,
    dtype: DType,
    positions: usize,
    embedding: Matrix,
    layers: Vec<Layer>,
    head: Head,
    weights: Vec<NamedWeight>,
    constants: Vec<NamedWeight>,
    adapters: Option<Adapters>,
    split: Split,
}

/// The size of a model's weights, by where they are.
#[derive(Clone, Copy, Debug, Default)]
pub struct WeightBytes {
    /// On its device.
    pub device: usize,
    /// Of the layers that run on the CPU beside it.
    pub host_layers: usize,
    /// Of other layers' experts that stay on the host.
    pub host_experts: usize,
}

/// What of a model stays on the host, beside a GPU that has the rest. Such a model only infers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Split {
    /// So many of the first layers run on the CPU, with their caches.
    pub host_layers: usize,
    /// So many of the first layers keep their routed experts there.
    pub host_expert_layers: usize,
}

/// How to go through some rows for their gradient.
pub struct Training<'a> {
    /// What each token's loss counts for.
    pub loss_weight: f32,
    /// Whether to keep only each layer's input, and compute the rest again.
    pub checkpointing: bool,
    /// What LoRA's dropout draws from.
    pub noise: Noise,
    /// Hears of each group of weights once its gradient is complete and the pass needs its values no more.
    pub on_gradient: &'a mut dyn FnMut(Group) -> Result<()>,
}

impl Model {
    /// Allocates the model and streams its weights to the device, one tensor at a time.
    pub fn new(device: &Device, blueprint: Blueprint) -> Result<Self> {
        Self::split(device, blueprint, Split::default())
    }

    /// As [`new`](Self::new), with a part on the host.
    pub fn split(device: &Device, blueprint: Blueprint, split: Split) -> Result<Self> {
        let Blueprint { config, dtype, positions, .. } = blueprint;
        limits::refuse_odd_sizes(config)?;
        let split = if device.target().is_some() { split } else { Split::default() };
        let (first, mut layers, mut host) = (split.host_layers.min(config.layers()), Vec::new(), None);
        if first > 0 {
            let cpu = if is_dry(device) { dry_twin(&Device::cpu()) } else { Device::cpu() };
            let mut builder = Builder::new(&cpu, blueprint, split, 0..first)?;
            layers = (0..first).map(|index| Layer::new(&mut builder, index)).collect::<Result<_>>()?;
            builder.finish().adapters.as_ref().map_or(Ok(()), Adapters::refresh)?;
            host = Some((cpu, first));
        }
        let mut builder = Builder::new(device, blueprint, split, first..config.layers())?;
        let embedding = builder.matrix(&[("model.embed_tokens.weight".into(), config.vocabulary)], config.hidden)?;
        for index in first..config.layers() {
            layers.push(Layer::new(&mut builder, index)?);
        }
        let head = Head::new(&mut builder, &embedding)?;
        let (Built { weights, constants, adapters }, config, device) =
            (builder.finish(), config.clone(), device.clone());
        let model = Self {
            config,
            device,
            host,
            dtype,
            positions,
            embedding,
            layers,
            head,
            weights,
            constants,
            adapters,
            split,
        };
        model.weights_changed()?;
        Ok(model)
    }

    /// Its shape.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// Where it lives.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The CPU, if whole layers are there.
    pub fn host(&self) -> Option<&Device> {
        self.host.as_ref().map(|(cpu, _)| cpu)
    }

    /// Without any adapters.
    pub fn weight_bytes(&self) -> WeightBytes {
        let mut bytes = WeightBytes::default();
        for (name, shape) in self.config.tensors() {
            let layer = name.strip_prefix("model.layers.").and_then(|rest| rest.split('.').next()?.parse().ok());
            let is_below = |count| layer.is_some_and(|layer: usize| layer < count);
            let place = if is_below(self.split.host_layers) {
                &mut bytes.host_layers
            } else if is_below(self.split.host_expert_layers) && name.contains(".mlp.experts.") {
                &mut bytes.host_experts
            } else {
                &mut bytes.device
            };
            *place += self.config.stored_bytes(&name, &shape, self.dtype);
        }
        bytes
    }

    fn device_of(&self, layer: usize) -> &Device {
        self.host.as_ref().filter(|(_, layers)| layer < *layers).map_or(&self.device, |(cpu, _)| cpu)
    }

    /// The type of its activations, and of its weights that are not quantised.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The weights that training changes: the adapters' if there are any.
    pub fn trained_weights(&self) -> &[NamedWeight] {
        self.adapters.as_ref().map_or(&self.weights, Adapters::weights)
    }

    /// Zeroes all that passes have added to the gradients.
    pub fn clear_gradients(&self) -> Result<()> {
        match &self.adapters {
            Some(adapters) => adapters.clear_gradients(),
            None => self.weights.iter().try_for_each(NamedWeight::clear_gradient),
        }
    }

    /// Must follow every change to [`trained_weights`](Self::trained_weights).
    pub fn weights_changed(&self) -> Result<()> {
        self.adapters.as_ref().map_or(Ok(()), Adapters::refresh)
    }

    /// Writes the loss of each of the rows' labelled tokens to `losses`, and with `training` adds to the gradients.
    pub fn learn(&self, rows: &[&Example], losses: &Tensor, training: Option<Training>) -> Result<()> {
        let tokens: Vec<u32> = rows.iter().flat_map(|row| &row.tokens).copied().collect();
        let lengths: Vec<usize> = rows.iter().map(|row| row.tokens.len()).collect();
        let positions: Vec<u32> = lengths.iter().flat_map(|&length| 0..length as u32).collect();
        let targets = rows.iter().flat_map(|row| row.targets()).zip(0..);
        let (labelled, targets): (Vec<u32>, Vec<u32>) = targets.filter_map(|(target, at)| Some((at, target?))).unzip();
        // transformers gives the padding token's row no gradient from look-ups, and an index past the table is skipped.
        let learning =
            tokens.iter().map(|&token| if Some(token) == self.config.padding_token { u32::MAX } else { token });
        // Everything is uploaded before the first launch, since an upload may wait for the device.
        let mut indices = Indices::default();
        let places = [
            indices.add(learning),
            indices.add(labelled),
            indices.add(targets),
            self.add_tokens(&tokens, &mut indices)?,
        ];
        let mixing = Mixing::Packed(Sequences::new(self.device(), &lengths)?);
        let spans = Vec::from_iter(lengths.iter().copied().map(Span::whole));
        let noise = training.as_ref().map(|training| training.noise);
        let pass = self.pass(&self.device, indices, &positions, &spans, mixing, noise)?;
        let [learning, labelled, targets, tokens] = places.map(|place| pass.indices(&place));
        let (learning, labelled, targets) = (learning?, labelled?, targets?);

        let mut stream = self.embed(&tokens?)?;
        let mut trail = Vec::new();
        for layer in &self.layers {
            let record = layer.record(&stream.clone().into(), &pass)?;
            let input = std::mem::replace(&mut stream, layer.output(&record)?.finish()?);
            if let Some(training) = &training {
                trail.push((input, (!training.checkpointing).then(|| record.for_backward())));
            }
        }
        let loss_weight = training.as_ref().map(|training| training.loss_weight);
        let gradient = self.head.learn(stream, &labelled, &targets, losses, loss_weight)?;
        let (Some(gradient), Some(Training { on_gradient, .. })) = (gradient, training) else { return Ok(()) };

        on_gradient(Group::Head)?;
        for (index, (input, record)) in trail.into_iter().enumerate().rev() {
            let layer = &self.layers[index];
            let record = record.map_or_else(|| layer.record(&input.clone().into(), &pass), Ok)?;
            layer.backward(&input, record, &gradient, &pass)?;
            on_gradient(Group::Layer(index))?;
        }
        if let Some(table) = self.embedding.trained().and_then(|weight| weight.gradient.as_ref()) {
            self.scale_embedded(&gradient)?;
            scatter_add_rows(&gradient, &learning, table)?;
        }
        on_gradient(Group::Embedding)
    }

    /// Adds the runs' tokens to the cache. Returns the f32 logits that follow each of `wanted`, which count the tokens
    /// of all runs in order.
    pub fn infer(&self, cache: &Cache, runs: &[Run], wanted: &[u32]) -> Result<Tensor> {
        let tokens: Vec<u32> = runs.iter().flat_map(|run| run.tokens).copied().collect();
        let positions: Vec<u32> = runs.iter().flat_map(|run| run.positions().map(|at| at as u32)).collect();
        let spans = Vec::from_iter(runs.iter().map(Run::span));
        let pass_on = |device, mut indices| {
            let visit = cache.visit(device, runs, &mut indices);
            self.pass(device, indices, &positions, &spans, Mixing::Cached(visit.into()), None)
        };
        let mut indices = Indices::default();
        let wants_all = wanted.iter().copied().eq(0..tokens.len() as u32);
        let (tokens, wanted) = (self.add_tokens(&tokens, &mut indices)?, indices.add(wanted.iter().copied()));
        let (pass, mut layers) = (pass_on(&self.device, indices)?, &self.layers[..]);
        let mut stream = self.embed(&pass.indices(&tokens)?)?;
        if let Some((cpu, count)) = &self.host {
            let on_host = infer_through(&layers[..*count], moved(&stream, cpu)?, &pass_on(cpu, Indices::default())?)?;
            (stream, layers) = (moved(&on_host.finish()?, &self.device)?, &layers[*count..]);
        }
        let wanted = pass.indices(&wanted)?;
        self.head.logits(infer_through(layers, stream, &pass)?, (!wants_all).then_some(&wanted))
    }

    fn pass<'a>(
        &self,
        device: &Device,
        indices: Indices,
        positions: &[u32],
        spans: &[Span],
        mixing: Mixing<'a>,
        noise: Option<Noise>,
    ) -> Result<Pass<'a>> {
        let limit = self.positions;
        if positions.iter().any(|&position| position as usize >= limit) {
            return Err(Error::Setting(format!("a sequence is longer than the {limit} tokens that were planned for")));
        }
        let is_recurrent = self.config.mixers.iter().any(|mixer| mixer.delta_net().is_some());
        Pass::new(device, indices, positions, if is_recurrent { spans } else { &[] }, mixing, noise)
    }

    fn add_tokens(&self, tokens: &[u32], indices: &mut Indices) -> Result<Range<usize>> {
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= self.config.vocabulary) {
            return Err(Error::Setting(format!(
                "token {token} lies past the vocabulary of {}",
                self.config.vocabulary
            )));
        }
        Ok(indices.add(tokens.iter().copied()))
    }

    fn embed(&self, tokens: &Tensor) -> Result<Tensor> {
        let stream = Tensor::empty(self.device(), self.dtype(), &[tokens.len(), self.config.hidden])?;
        self.embedding.gather_rows(tokens, &stream)?;
        self.scale_embedded(&stream)?;
        Ok(stream)
    }

    fn scale_embedded(&self, rows: &Tensor) -> Result<()> {
        Ok(self.config.embedding_scale.map_or(Ok(()), |factor| scale(rows, factor, None, rows))?)
    }
}

fn infer_through<'a>(layers: &'a [Layer], input: Tensor, pass: &Pass) -> Result<Stream<'a>> {
    run_pass(pass.positions.device(), || {
        layers.iter().try_fold(input.into(), |stream, layer| layer.infer(&stream, pass))
    })
}

/// A new tensor of the same type on the same device.
fn beside(tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
    Ok(Tensor::empty(tensor.device(), tensor.dtype(), shape)?)
}

/// A copy on another device.
fn moved(tensor: &Tensor, to: &Device) -> Result<Tensor> {
    let copy = Tensor::empty(to, tensor.dtype(), tensor.shape())?;
    copy.write_bytes(&bytes(tensor)?)?;
    Ok(copy)
}

fn bytes(tensor: &Tensor) -> Result<Vec<u8>> {
    let mut bytes = vec![0; tensor.len() * tensor.dtype().size()];
    tensor.read_bytes(&mut bytes)?;
    Ok(bytes)
}
