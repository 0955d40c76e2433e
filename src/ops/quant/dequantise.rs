//! A quantised matrix's rows as floats.

use super::cpu::{Loops, Planes};
use super::{QuantMatrix, float_rows};
use crate::checker::Checker;
use crate::params::quant::DequantiseParams;
use crate::runtime::copy::Copy;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

impl QuantMatrix {
    /// Writes the rows from `first_row` on to `out`, which is `[n, columns]` of any float type.
    pub fn dequantise(&self, first_row: usize, out: &Tensor) -> Result<()> {
        out.device().run(&Dequantise { matrix: self, first_row, indices: None, offsets: None, out })
    }

    /// `out[t] = self[indices[t]]`, with `u32` indices. An index past the end gives a row of zeros.
    pub(crate) fn gather_rows(&self, indices: &Tensor, out: &Tensor) -> Result<()> {
        out.device().run(&Dequantise { matrix: self, first_row: 0, indices: Some(indices), offsets: None, out })
    }

    /// As `dequantise`, for whole experts with these offsets. The rows of one that has no input are unspecified.
    pub(super) fn dequantise_experts(&self, first_row: usize, offsets: &Tensor, out: &Tensor) -> Result<()> {
        out.device().run(&Dequantise { matrix: self, first_row, indices: None, offsets: Some(offsets), out })
    }
}

struct Dequantise<'a> {
    matrix: &'a QuantMatrix,
    first_row: usize,
    indices: Option<&'a Tensor>,
    offsets: Option<&'a Tensor>,
    out: &'a Tensor,
}

impl Dequantise<'_> {
    fn expert_rows(&self) -> usize {
        self.offsets.map_or(0, |offsets| self.out.shape()[0] / (offsets.len() - 1))
    }
}

impl Op for Dequantise<'_> {
    const NAME: &'static str = "dequantise";

    fn operands(&self) -> Operands<'_> {
        let inputs = Operands::default().reads("the matrix", &self.matrix.storage).reads("ids", self.indices);
        inputs.reads("offsets", self.offsets).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let [count, _] = check.rank("out", self.out)?;
        check.dtype("out", self.out, &DType::FLOATS)?;
        check.is("out", self.out, self.out.dtype(), &[count, self.matrix.columns])?;
        check.at_most("the number of elements in out", self.out.len(), 1 << 35)?;
        match self.indices {
            Some(indices) => check.one_per_row("ids", indices, DType::U32, count),
            None => self.matrix.check_rows(check, self.first_row, count),
        }
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        if self.out.is_empty() {
            return Ok(());
        }
        if !self.out.has_rows_aligned_to(16) {
            let aligned = plan.scratch(self.out.dtype(), self.out.shape())?;
            Dequantise { out: &aligned, ..*self }.plan(plan)?;
            return Copy { from: &aligned, to: self.out }.plan(plan);
        }
        let params = DequantiseParams {
            weights: self.matrix.params(),
            out: float_rows(self.out),
            indices: Tensor::pointer_or_null(self.indices),
            first_row: self.first_row as u32,
            count: self.out.shape()[0] as u32,
        };
        let kernel = plan.kernel(Self::NAME)?;
        plan.moves_bytes(self.out.bytes() + self.matrix.bytes_of_rows(self.out.shape()[0]));
        plan.launch(kernel, [self.out.len().div_ceil(kernel.tile[0]), 1, 1], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let indices = self.indices.map(|indices| host.elements::<u32>(indices));
        let (loops, planes) = (Loops::fastest(self.matrix.quant_type), Planes::of(self.matrix, host));
        let offsets = self.offsets.map(|offsets| host.elements::<u32>(offsets));
        host.write_rows(self.out, |row, out| {
            if let Some([start, end, ..]) = offsets.as_ref().map(|offsets| &offsets[row / self.expert_rows()..])
                && start == end
            {
                return;
            }
            match indices.as_ref().map_or(self.first_row + row, |indices| indices[row] as usize) {
                source if source < self.matrix.rows => planes.rows(source, 1).dequantise(loops, out),
                _ => out.fill(0.0),
            }
        });
        Ok(())
    }
}
