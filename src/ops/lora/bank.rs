//! The weights of several adapters for one linear layer.

use crate::checker::{Checker, ensure};
use crate::params::lora::{LORA_RANK_STEP, LoraFactors};
use crate::runtime::rowwise::CHUNK;
use crate::{DType, Device, Result, Tensor};

const MAX_RANK: usize = 1 << 16;
/// Of the input and of the output. With this limit, and the next, every field of the table has 32 bits.
const MAX_WIDTH: usize = 1 << 21;
const MAX_ELEMENTS: usize = 1 << 34;

/// Several LoRA adapters for a linear layer, whose output is that of one or more projections side by side.
pub struct LoraBank {
    pub(super) inputs: usize,
    /// Of each projection.
    pub(super) widths: Vec<usize>,
    pub(super) weights: Tensor,
    /// `[adapters][projections]`
    pub(super) factors: Vec<LoraFactors>,
    pub(super) factors_on_device: Tensor,
    /// The same without padding.
    ranks: Vec<usize>,
}

impl LoraBank {
    /// Makes room for adapters whose matrices are zeros until they are [set](Self::set). Each adapter has a rank and a scale
    /// for each of the projections, whose outputs have `widths`. A rank of 0 leaves that projection alone.
    pub fn new(
        device: &Device,
        dtype: DType,
        inputs: usize,
        widths: &[usize],
        adapters: &[Vec<(usize, f32)>],
    ) -> Result<Self> {
        let check = Checker(super::NAME);
        let is_whole = inputs > 0 && inputs.is_multiple_of(CHUNK);
        ensure!(check, is_whole, "the inputs must be a positive multiple of {CHUNK}, but are {inputs}");
        ensure!(check, !widths.is_empty(), "there must be a projection");
        let outputs = widths.iter().copied().fold(0, usize::saturating_add);
        check.at_most("the number of inputs or outputs", inputs.max(outputs), MAX_WIDTH)?;
        let (mut factors, mut elements) = (Vec::new(), 0);
        for adapter in adapters {
            ensure!(check, adapter.len() == widths.len(), "each adapter must have a rank for each projection");
            let mut first_output = 0;
            for (&(rank, scale), width) in adapter.iter().zip(widths) {
                check.at_most("a rank", rank, MAX_RANK)?;
                let rank = rank.next_multiple_of(LORA_RANK_STEP as usize);
                let first_column = first_output / CHUNK * CHUNK;
                first_output += width;
                let columns = first_output.next_multiple_of(CHUNK) - first_column;
                factors.push(LoraFactors {
                    start: (elements / CHUNK) as u32,
                    rank: rank as u32,
                    first_column: first_column as u32,
                    columns: columns as u32,
                    scale,
                });
                elements += rank * (inputs + columns);
                check.at_most("the number of weights", elements, MAX_ELEMENTS)?;
            }
        }
        let of_factors = |of: &LoraFactors| [of.start, of.rank, of.first_column, of.columns, of.scale.to_bits()];
        let words = Vec::from_iter(factors.iter().flat_map(of_factors));
        Ok(Self {
            inputs,
            widths: widths.into(),
            weights: Tensor::zeros(device, dtype, &[elements])?,
            factors,
            factors_on_device: Tensor::from_slice(device, &[words.len()], &words)?,
            ranks: adapters.iter().flatten().map(|&(rank, _)| rank).collect(),
        })
    }

    /// Copies an adapter's matrices for one projection. `a` is `[rank, inputs]` and `b` is `[outputs, rank]`, of any float type.
    pub fn set(&self, adapter: usize, projection: usize, a: &Tensor, b: &Tensor) -> Result<()> {
        let is_known = adapter < self.adapters() && projection < self.widths.len();
        ensure!(Checker(super::NAME), is_known, "there is no projection {projection} of an adapter {adapter}");
        let at = adapter * self.widths.len() + projection;
        let [own_a, own_b] = self.matrices(&self.factors[at])?.map(|matrix| matrix.narrow(0, 0, self.ranks[at]));
        let padding = self.widths[..projection].iter().sum::<usize>() % CHUNK;
        own_a?.copy_from(a)?;
        own_b?.narrow(1, padding, self.widths[projection])?.copy_from(&b.t()?)
    }

    pub(super) fn adapters(&self) -> usize {
        self.factors.len() / self.widths.len()
    }

    /// In whole chunks.
    pub(super) fn outputs(&self) -> usize {
        self.widths.iter().sum::<usize>().next_multiple_of(CHUNK)
    }

    /// An adapter's entry for each projection.
    pub(super) fn factors_of(&self, adapter: u32) -> &[LoraFactors] {
        &self.factors[adapter as usize * self.widths.len()..][..self.widths.len()]
    }

    /// A and B as they are stored, each with a row for each rank.
    pub(super) fn matrices(&self, factors: &LoraFactors) -> Result<[Tensor; 2]> {
        let (start, rank) = (factors.start as usize * CHUNK, factors.rank as usize);
        let view = |start, width| self.weights.narrow(0, start, rank * width)?.reshape(&[rank, width]);
        Ok([view(start, self.inputs)?, view(start + rank * self.inputs, factors.columns as usize)?])
    }
}
