//! LoRA: `y += scale * dropout(x) A' B'`.
//!
//! The adapters of projections that are fused share one product with their A matrices, and so one dropout mask. They are
//! trained in f32, as peft does, and multiplied as a copy in the model's type.

mod experts;
pub mod switchable;
mod table;

use std::ops::Range;

use lanefuse::internal::ops::dropout;
use lanefuse::internal::{Random, is_dry};
use lanefuse::{DType, Device, Matmul, Tensor};

pub use self::experts::{ExpertAdapter, ExpertRecord, b_as_stored};
pub use self::table::Table;
use super::blueprint::{Blueprint, Gradients, Lora};
use super::pass::Noise;
use super::tensors::{empty_like, load};
use super::weight::{Group, NamedWeight, Weight};
use crate::Result;
use crate::architecture::{ModelConfig, Projection, WeightId};
use crate::files::{self, ExpertTarget, LoraConfig};
use crate::formats::{Floats, Weights};

/// A matrix starts on a multiple of this many elements, for the kernels' wide loads.
const ALIGNMENT: usize = 8;

/// All of a stage's adapters, in one tensor, so that one launch converts them and one clears their gradients.
pub struct Adapters {
    pub config: LoraConfig,
    /// The base's files, if it was quantised as it was loaded. The adapters are merged into these.
    pub originals: Option<Weights>,
    /// How many weights the other stages' adapters have so far.
    pub weights_elsewhere: usize,
    masters: Weight,
    working: Tensor,
    used: usize,
    weights: Vec<NamedWeight>,
    /// Of the copies of the embedding and the head, which are tensors of their own.
    copy_gradients: Vec<Tensor>,
}

/// What an adapter adds to each of a weight's matrices: `scale * b * a`. A projection counts as one expert.
pub struct Update {
    /// `[experts, rank, inputs]`
    pub a: Tensor,
    /// `[experts, outputs, rank]`
    pub b: Tensor,
    pub scale: f32,
}

impl Adapters {
    pub fn new(device: &Device, lora: Lora, blueprint: &Blueprint, layers: Range<usize>) -> Result<Self> {
        let config = match lora {
            Lora::Saved(adapter) => adapter.config().clone(),
            Lora::Fresh(config, _) => config.clone(),
        };
        let projections = layers.clone().flat_map(|layer| blueprint.config.projections(layer));
        let size =
            |of: Projection| Some(config.rank_and_scale(&of.module)?.0 * (of.inputs + of.outputs) + 2 * ALIGNMENT);
        // The experts' widths are multiples of the alignment.
        let experts = layers.flat_map(|layer| config.expert_targets(blueprint.config, layer));
        let experts =
            experts.map(|ExpertTarget { shape: [count, outputs, inputs], rank, .. }| count * rank * (inputs + outputs));
        let shape = [projections.filter_map(size).chain(experts).sum::<usize>().next_multiple_of(ALIGNMENT)];
        let zeros = |dtype| Tensor::zeros(device, dtype, &shape);
        let gradient = (blueprint.gradients != Gradients::None).then(|| zeros(DType::F32)).transpose()?;
        let masters = Weight { value: zeros(DType::F32)?, gradient };
        let working = if blueprint.dtype == DType::F32 { masters.value.clone() } else { zeros(blueprint.dtype)? };
        let originals = blueprint.originals().cloned();
        let (weights, copy_gradients) = Default::default();
        Ok(Self { config, originals, weights_elsewhere: 0, masters, working, used: 0, weights, copy_gradients })
    }

    pub fn weights(&self) -> &[NamedWeight] {
        &self.weights
    }

    /// What they add to the weight `id` of `model`, if anything.
    pub fn update(&self, model: &ModelConfig, id: WeightId) -> Result<Option<Update>> {
        let find = |name: String| self.weights.iter().find(|weight| weight.name == name).map(|weight| &weight.value);
        let matrices = |module: &str| {
            let [a, b] = files::Adapter::tensor_names(module).map(find);
            a.zip(b)
        };
        let mut experts = id.layer.into_iter().flat_map(|layer| self.config.expert_targets(model, layer));
        if let Some(ExpertTarget { module, rank, scale, .. }) = experts.find(|target| target.id == id) {
            let Some((a, b)) = matrices(&module) else { return Ok(None) };
            return Ok(Some(Update { a: a.unflatten(0, rank)?, b: b.unflatten(0, rank)?.t()?, scale }));
        }
        let name = model.name(id);
        let adapted = name.strip_suffix(".weight").and_then(|of| matrices(of).zip(self.config.rank_and_scale(of)));
        let Some(((a, b), (rank, scale))) = adapted else { return Ok(None) };
        Ok(Some(Update { a: a.unflatten(0, rank)?, b: b.unflatten(0, b.shape()[0])?, scale }))
    }

    pub fn clear_gradients(&self) -> Result<()> {
        Ok(self.masters.gradient.iter().chain(&self.copy_gradients).try_for_each(Tensor::fill_with_zeros)?)
    }

    /// Converts the trained values to the model's type.
    pub fn refresh(&self) -> Result<()> {
        if self.working.dtype() != DType::F32 {
            self.working.copy_from(&self.masters.value)?;
        }
        Ok(())
    }

    /// The adapter of a linear layer that is made of `projections`, unless none of them is a target.
    pub fn add(&mut self, projections: &[Projection], lora: Lora, group: Group) -> Result<Option<Adapter>> {
        let ranks: Vec<_> = projections.iter().map(|of| self.config.rank_and_scale(&of.module)).collect();
        let (total_rank, inputs) = (ranks.iter().flatten().map(|(rank, _)| rank).sum(), projections[0].inputs);
        if total_rank == 0 {
            return Ok(None);
        }
        let number = self.next_number();
        let (all_a, a) = self.take([total_rank, inputs])?;
        let (mut parts, mut first_rank, mut first_output) = (Vec::new(), 0, 0);
        for (projection, rank_and_scale) in projections.iter().zip(ranks) {
            if let Some((rank, scale)) = rank_and_scale {
                let (master_b, b) = self.take([projection.outputs, rank])?;
                let masters = [all_a.narrow(first_rank, rank)?, master_b];
                self.fill(projection, lora, &masters)?;
                let names = files::Adapter::tensor_names(&projection.module);
                self.weights.extend(masters.into_iter().zip(names).map(|(master, name)| master.named(name, group)));
                parts.push(Part { b, scale, first_rank, first_output });
                first_rank += rank;
            }
            first_output += projection.outputs;
        }
        Ok(Some(Adapter { a, parts, dropout: self.config.dropout(), number }))
    }

    /// The next weight's place among all stages', which gives it random values of its own.
    fn next_number(&self) -> u64 {
        (self.weights_elsewhere + self.weights.len()) as u64
    }

    /// A matrix as it is trained, and as it is multiplied. Both have the one gradient.
    fn take(&mut self, shape: [usize; 2]) -> Result<(Weight, Weight)> {
        let (start, length) = (self.used, shape[0] * shape[1]);
        self.used += length.next_multiple_of(ALIGNMENT);
        let view = |tensor: &Tensor| tensor.narrow(0, start, length)?.reshape(&shape);
        let master = self.masters.view(view)?;
        Ok((master.clone(), Weight { value: view(&self.working)?, ..master }))
    }

    fn fill(&self, projection: &Projection, lora: Lora, [a, b]: &[Weight; 2]) -> Result<()> {
        match lora {
            Lora::Saved(adapter) => {
                let saved = adapter.get(projection)?.expect("the adapter's own config made it a target");
                load(&saved.a, &a.value).and_then(|()| load(&saved.b, &b.value))
            }
            Lora::Fresh(..) if is_dry(a.value.device()) => Ok(()),
            Lora::Fresh(_, seed) => self.draw(&a.value, seed),
        }
    }

    /// Gives the next adapter's A its first values. B stays zero, so that training starts from the base model.
    fn draw(&self, a: &Tensor, seed: u64) -> Result<()> {
        let (mut random, bound) = (Random::stream(seed, self.next_number()), (a.shape()[1] as f64).powf(-0.5));
        let values: Vec<_> = (0..a.len()).map(|_| ((2.0 * random.uniform() - 1.0) * bound) as f32).collect();
        Ok(a.write_bytes(&DType::F32.encode(&values))?)
    }
}

/// The adapter of one linear layer.
pub struct Adapter {
    /// The parts' A matrices, one below the other.
    a: Weight,
    parts: Vec<Part>,
    dropout: f32,
    /// Sets its dropout apart from other adapters'.
    number: u64,
}

struct Part {
    b: Weight,
    scale: f32,
    first_rank: usize,
    first_output: usize,
}

impl Part {
    fn columns_of(&self, low_rank: &Tensor, output: &Tensor) -> Result<(Tensor, Tensor)> {
        let [outputs, rank] = [0, 1].map(|axis| self.b.value.shape()[axis]);
        Ok((low_rank.narrow(1, self.first_rank, rank)?, output.narrow(1, self.first_output, outputs)?))
    }
}

pub struct Record {
    /// The input, after dropout.
    kept: Tensor,
    low_rank: Tensor,
    noise: Option<Noise>,
}

impl Adapter {
    pub fn record(&self, input: &Tensor, noise: Option<Noise>) -> Result<Record> {
        let own = |noise: Noise| Noise { seed: Random::stream(noise.seed, self.number).bits(), ..noise };
        let noise = noise.filter(|_| self.dropout > 0.0).map(own);
        let mut kept = input.clone();
        if let Some(noise) = noise {
            kept = empty_like(input, input.shape())?;
            dropout(input, self.dropout, noise.seed, noise.first_token, false, &kept)?;
        }
        let low_rank = empty_like(input, &[input.shape()[0], self.a.value.shape()[0]])?;
        Matmul::new(&kept, &self.a.value.t()?).run(&low_rank)?;
        Ok(Record { kept, low_rank, noise })
    }

    pub fn add_to(&self, record: &Record, output: &Tensor) -> Result<()> {
        self.parts.iter().try_for_each(|part| {
            let (low_rank, output) = part.columns_of(&record.low_rank, output)?;
            Ok(Matmul::new(&low_rank, &part.b.value.t()?).scale(part.scale).addend(&output).run(&output)?)
        })
    }

    /// Adds to its own gradients, and writes its part of the input's.
    pub fn backward(&self, record: Record, output_gradient: &Tensor, input_gradient: &Tensor) -> Result<()> {
        let low_rank_gradient = empty_like(&record.low_rank, record.low_rank.shape())?;
        for part in &self.parts {
            let (low_rank, upstream) = part.columns_of(&record.low_rank, output_gradient)?;
            let (gradient, _) = part.columns_of(&low_rank_gradient, output_gradient)?;
            Matmul::new(&upstream, &part.b.value).scale(part.scale).run(&gradient)?;
            part.b.add_gradient(&upstream, &low_rank, part.scale)?;
        }
        self.a.add_gradient(&low_rank_gradient, &record.kept, 1.0)?;
        Matmul::new(&low_rank_gradient, &self.a.value).run(input_gradient)?;
        if let Some(noise) = record.noise {
            dropout(input_gradient, self.dropout, noise.seed, noise.first_token, false, input_gradient)?;
        }
        Ok(())
    }
}
