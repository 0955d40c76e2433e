//! Allocates the weights of one stage for the layers that ask for them, and keeps the list of them by name.

use std::ops::Range;
use std::sync::Arc;

use lanefuse::internal::ops::scale;
use lanefuse::internal::{MappedExperts, UploadRing, dry_twin, is_dry};
use lanefuse::{Device, QuantMatrix, QuantType, Tensor};

use super::blueprint::{Blueprint, Source};
use super::gradients::GradientBuffers;
use super::lora::{Adapter, Adapters};
use super::matrix::Matrix;
use super::query_scale::QueryScales;
use super::stack::Stack;
use super::weight::{Group, NamedWeight, Weight};
use crate::Result;
use crate::architecture::{ModelConfig, Projection, QueryScale, Rope, WeightId};
use crate::formats::Floats;

/// A range of layers on one device, with the lists of their weights.
pub struct Stage {
    pub device: Device,
    pub layers: Range<usize>,
    /// The weights that are not quantised.
    pub weights: Vec<NamedWeight>,
    /// What checkpoints hold, but training never changes.
    pub constants: Vec<NamedWeight>,
    pub adapters: Option<Adapters>,
    pub gradients: GradientBuffers,
}

impl Stage {
    /// Its adapters' weights if the model has adapters, and otherwise its own.
    pub fn trained_weights(&self) -> &[NamedWeight] {
        self.adapters.as_ref().map_or(&self.weights, Adapters::weights)
    }

    /// How many weights it has, and how many its adapters have.
    pub fn counts(&self) -> [usize; 2] {
        [self.weights.len(), self.adapters.as_ref().map_or(0, |adapters| adapters.weights().len())]
    }
}

pub struct Builder<'a> {
    pub config: &'a ModelConfig,
    pub stage: Stage,
    pub blueprint: Blueprint<'a>,
    /// How many weights the other stages have so far.
    weights_elsewhere: usize,
    host_expert_layers: usize,
    rotations: Vec<(Rope, Tensor)>,
    query_scales: Option<(QueryScale, Option<QueryScales>)>,
    /// The CPU that computes offloaded experts, and the ring through which quantised ones reach the GPU. All layers
    /// share them.
    host: Option<Device>,
    ring: Option<Arc<UploadRing>>,
}

impl<'a> Builder<'a> {
    /// On a GPU, the layers below `host_expert_layers` keep their routed experts in the host's memory.
    pub fn new(
        device: Device,
        layers: Range<usize>,
        blueprint: Blueprint<'a>,
        host_expert_layers: usize,
    ) -> Result<Self> {
        let adapters =
            blueprint.lora.map(|lora| Adapters::new(&device, lora, &blueprint, layers.clone())).transpose()?;
        let (weights, constants, gradients, rotations) = Default::default();
        let stage = Stage { device, layers, weights, constants, adapters, gradients };
        Ok(Self {
            config: blueprint.config,
            stage,
            blueprint,
            weights_elsewhere: 0,
            host_expert_layers,
            rotations,
            query_scales: None,
            host: None,
            ring: None,
        })
    }

    /// Must come before the first weight of `group`.
    pub fn start(&mut self, group: Group) -> Result<()> {
        self.stage.gradients.start(&self.stage.device, &self.blueprint, self.stage.layers.start, group)
    }

    /// Numbers its next weights and adapters on from all stages' counts, so that a split changes no random value.
    pub fn count_on_from(&mut self, [weights, adapted]: [usize; 2]) {
        let own = self.stage.counts();
        self.weights_elsewhere = weights - own[0];
        self.stage.adapters.iter_mut().for_each(|adapters| adapters.weights_elsewhere = adapted - own[1]);
    }

    pub fn zeros(&self, shape: &[usize]) -> Result<Tensor> {
        Ok(Tensor::zeros(&self.stage.device, self.blueprint.dtype, shape)?)
    }

    /// RoPE's table. Layers with the same RoPE share one.
    pub fn rotations(&mut self, rope: &Rope) -> Result<Tensor> {
        if let Some((_, table)) = self.rotations.iter().find(|(known, _)| known == rope) {
            return Ok(table.clone());
        }
        let positions = self.blueprint.positions;
        let frequencies = rope.in_context(positions).frequencies();
        let table = lanefuse::Rope::table_from_frequencies(&self.stage.device, positions, &frequencies)?;
        if rope.magnitude() != 1.0 {
            scale(&table, rope.magnitude(), None, &table)?;
        }
        self.rotations.push((rope.clone(), table.clone()));
        Ok(table)
    }

    /// The table of `scale`, unless it changes nothing. Neighbouring layers with the same scale share one.
    pub fn query_scales(&mut self, scale: QueryScale) -> Result<Option<QueryScales>> {
        if self.query_scales.as_ref().is_none_or(|(known, _)| *known != scale) {
            self.query_scales = Some((scale, QueryScales::new(&self.stage.device, scale, self.blueprint.positions)?));
        }
        Ok(self.query_scales.as_ref().and_then(|(_, scales)| scales.clone()))
    }

    /// A weight of one number, which is never trained. It is 1 unless it comes from a file.
    pub fn constant(&mut self, id: WeightId) -> Result<f32> {
        let (name, dtype) = (self.config.name(id), self.blueprint.dtype);
        let number = match self.blueprint.source {
            Source::Saved(weights) => weights.get(&name, &[1])?.to_f32()[0],
            _ => 1.0,
        };
        let value = Tensor::from_slice(&self.stage.device, &[1], &[number])?.to_dtype(dtype)?;
        self.stage.constants.push(Weight { value, gradient: None }.named(name, Group::of(id)));
        // A checkpoint stores it in the model's type, and a resumed run must go on with the same number.
        Ok(dtype.decode(&dtype.encode(&[number]))[0])
    }

    /// One weight that is made of the rows of `parts`, one below the other.
    pub fn weight(&mut self, parts: &[WeightId]) -> Result<Weight> {
        self.weight_on(&self.stage.device.clone(), parts)
    }

    /// As [`weight`](Self::weight), of parts that are all dense or all of one quantised type.
    pub fn matrix(&mut self, parts: &[WeightId]) -> Result<Matrix> {
        match self.config.quant_type(parts[0]) {
            Some(kind) => self.quantised(kind, parts).map(Matrix::Quantised),
            None => self.weight(parts).map(Matrix::Dense),
        }
    }

    /// Allocates a layer's routed experts, and returns the CPU device too if they are offloaded. `ids[0]` sizes the upload
    /// ring that all layers share, so its matrices must be as large as any.
    pub fn experts(&mut self, ids: &[WeightId]) -> Result<(Vec<Stack>, Option<Device>)> {
        let device = self.stage.device.clone();
        let has_values = !is_dry(&device) && !matches!(self.blueprint.source, Source::Blank);
        let host = (ids[0].layer < Some(self.host_expert_layers) && device.target().is_some()).then(|| {
            self.host.get_or_insert_with(|| if has_values { Device::cpu() } else { dry_twin(&Device::cpu()) }).clone()
        });
        let stack = |&id: &WeightId| match (self.config.quant_type(id), &host) {
            (None, host) => self.weight_on(host.as_ref().unwrap_or(&device), &[id]).map(Stack::Dense),
            (Some(kind), None) => self.quantised(kind, &[id]).map(Stack::Quantised),
            (Some(kind), Some(_)) => {
                let [largest, shape] = [ids[0], id].map(|id| self.config.shape(id));
                let new_ring = || UploadRing::for_experts(&device, largest[0], largest[1] * largest[2]);
                let ring = self.ring.take().map_or_else(new_ring, Ok)?;
                let blocks = if has_values { self.blueprint.host_blocks(id, kind, self.index())? } else { None };
                let experts = MappedExperts::new(self.ring.insert(ring), kind, [shape[0], shape[1], shape[2]], blocks)?;
                Ok(Stack::Mapped(Box::new(experts)))
            }
        };
        Ok((ids.iter().map(stack).collect::<Result<_>>()?, host))
    }

    /// The adapter of a linear layer that is made of `projections`, if it has one.
    pub fn adapter(&mut self, projections: &[Projection]) -> Result<Option<Adapter>> {
        let (Some(adapters), Some(lora)) = (&mut self.stage.adapters, self.blueprint.lora) else { return Ok(None) };
        adapters.add(projections, lora, Group::of(projections[0].id))
    }

    fn weight_on(&mut self, device: &Device, parts: &[WeightId]) -> Result<Weight> {
        let (shape, mut start) = (self.joined_shape(parts), 0);
        let value = Tensor::empty(device, self.blueprint.dtype, &shape)?;
        let weight = Weight { value, gradient: self.stage.gradients.take(&shape)? };
        for &id in parts {
            let part = weight.narrow(start, self.config.shape(id)[0])?;
            self.blueprint.fill(id, self.index(), &part.value)?;
            start += part.value.shape()[0];
            self.stage.weights.push(part.named(self.config.name(id), Group::of(id)));
        }
        Ok(weight)
    }

    fn quantised(&self, kind: QuantType, parts: &[WeightId]) -> Result<Box<QuantMatrix>> {
        let shape = self.joined_shape(parts);
        let (rows, columns) = shape.split_at(shape.len() - 1);
        let matrix = QuantMatrix::empty(&self.stage.device, kind, rows.iter().product(), columns[0])?;
        self.blueprint.fill_quantised(parts, kind, self.index(), &matrix)?;
        Ok(Box::new(matrix))
    }

    fn joined_shape(&self, parts: &[WeightId]) -> Vec<usize> {
        [&[parts.iter().map(|&id| self.config.shape(id)[0]).sum()], &self.config.shape(parts[0])[1..]].concat()
    }

    /// The next weight's index, which gives it random values of its own, however the model is split.
    fn index(&self) -> u64 {
        (self.weights_elsewhere + self.stage.weights.len()) as u64
    }
}
