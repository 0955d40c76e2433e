//! The CPU's products with many rows: float matmuls on slabs of dequantised weights.

use super::QuantMatrix;
use super::product::Product;
use crate::ops::router::Assignment;
use crate::{DType, Matmul, Result, Tensor};

/// Slabs are whole tiles of the matmul where they can be.
const TILE_ROWS: usize = 128;

impl QuantMatrix {
    pub(super) fn apply_in_slabs(&self, Product { input, bias, addend, out, .. }: Product) -> Result<()> {
        self.for_each_slab(input.dtype(), |first, slab| {
            let part = |tensor: &Tensor| tensor.narrow(tensor.shape().len() - 1, first, slab.shape()[0]);
            let (bias, addend) = (bias.map(part).transpose()?, addend.map(part).transpose()?);
            multiply(input, &slab.t()?, bias.as_ref(), addend.as_ref(), &part(out)?)
        })
    }

    pub(super) fn apply_transposed_in_slabs(
        &self,
        gradient: &Tensor,
        addend: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        // From one slab to the next, the sums stay in f32.
        if out.dtype() != DType::F32 && self.slab_rows(gradient.dtype()) < self.rows {
            let sums = Tensor::empty(out.device(), DType::F32, out.shape())?;
            addend.map(|addend| sums.copy_from(addend)).transpose()?;
            self.apply_transposed_in_slabs(gradient, addend.and(Some(&sums)), &sums)?;
            return out.copy_from(&sums);
        }
        self.for_each_slab(gradient.dtype(), |first, slab| {
            let addend = if first == 0 { addend } else { Some(out) };
            multiply(&gradient.narrow(1, first, slab.shape()[0])?, slab, None, addend, out)
        })
    }

    /// A slab is some whole experts. Those without rows are skipped.
    pub(super) fn apply_experts_transposed_in_slabs(
        &self,
        assignment: &Assignment,
        gradient: &Tensor,
        addend: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        let (experts, outputs, dtype) = (assignment.experts, self.rows / assignment.experts, gradient.dtype());
        let step = (self.slab_bytes / (outputs * self.columns * dtype.size())).clamp(1, experts);
        let scratch = Tensor::empty(out.device(), dtype, &[step * outputs, self.columns])?;
        (0..experts).step_by(step).try_for_each(|first| {
            let count = step.min(experts - first);
            let (offsets, slab) =
                (assignment.offsets.narrow(0, first, count + 1)?, scratch.narrow(0, 0, count * outputs)?);
            self.dequantise_experts(first * outputs, &offsets, &slab)?;
            let slab = slab.unflatten(0, outputs)?;
            let matmul = assignment.grouped_by(Matmul::new(gradient, &slab), &offsets);
            addend.into_iter().fold(matmul, Matmul::addend).run(out)
        })
    }

    /// Slabs are of about one size, since a thin last one would leave threads idle.
    fn slab_rows(&self, dtype: DType) -> usize {
        let most = (self.slab_bytes / (self.columns * dtype.size())).max(1);
        let unit = if most >= TILE_ROWS { TILE_ROWS } else { 1 };
        let slabs = self.rows.div_ceil(most / unit * unit).max(1);
        self.rows.div_ceil(slabs).max(1).next_multiple_of(unit)
    }

    /// Calls `consume` with each slab's first row and its weights. A matrix without rows has one empty slab.
    fn for_each_slab(&self, dtype: DType, consume: impl Fn(usize, &Tensor) -> Result<()>) -> Result<()> {
        let step = self.slab_rows(dtype);
        let scratch = Tensor::empty(self.device(), dtype, &[step.min(self.rows), self.columns])?;
        (0..self.rows.max(1)).step_by(step).try_for_each(|first| {
            let slab = scratch.narrow(0, 0, step.min(self.rows - first))?;
            self.dequantise(first, &slab)?;
            consume(first, &slab)
        })
    }
}

fn multiply(a: &Tensor, b: &Tensor, bias: Option<&Tensor>, addend: Option<&Tensor>, out: &Tensor) -> Result<()> {
    let matmul = bias.into_iter().fold(Matmul::new(a, b), Matmul::bias);
    addend.into_iter().fold(matmul, Matmul::addend).run(out)
}
