//! LoRA with a choice of adapters for each row, as a server needs it.

mod bank;
mod rows;

use std::iter::zip;

use rayon::prelude::*;

pub use self::bank::LoraBank;
pub use self::rows::LoraRows;
use crate::checker::{Checker, ensure};
use crate::params::decoder::Matrix;
use crate::params::lora::{LoraFactors, LoraParams, LoraTerm};
use crate::runtime::host::{dot, vectorised};
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

const NAME: &str = "lora";

impl LoraBank {
    /// Adds `scale * input[row] A' B'` to `out[row]` for each adapter that the row has chosen, summed in f32. Other
    /// rows change no bit of a row's result.
    ///
    /// Both have the bank's type. The width of `out` is that of all projections, rounded up to a multiple of 8.
    pub fn add_to(&self, rows: &LoraRows, input: &Tensor, out: &Tensor) -> Result<()> {
        out.device().run(&Lora { bank: self, rows, input, out })
    }
}

struct Lora<'a> {
    bank: &'a LoraBank,
    rows: &'a LoraRows,
    input: &'a Tensor,
    out: &'a Tensor,
}

impl Lora<'_> {
    /// Each of the `terms` with each projection that its adapter targets.
    fn products<'t>(&'t self, terms: &'t [LoraTerm]) -> impl Iterator<Item = (&'t LoraTerm, &'t LoraFactors)> {
        let of_term = |term: &'t LoraTerm| self.bank.factors_of(term.adapter).iter().map(move |of| (term, of));
        terms.iter().flat_map(of_term).filter(|(_, factors)| factors.rank > 0)
    }

    fn cpu_tile(&self, terms: &[LoraTerm], host: &Host) -> Result<()> {
        let (input, out, tile) = (host.rows(self.input), host.rows(self.out), terms[0].range());
        let [inputs, mut sums] = [input, out].map(|all| Vec::from_iter(tile.clone().map(|row| all.get(row))));
        for (term, factors) in self.products(terms) {
            let [a, b] = self.bank.matrices(factors)?;
            for rank in 0..factors.rank as usize {
                let [a, b] = [&a, &b].map(|matrix| host.rows(matrix).get(rank));
                vectorised(
                    #[inline(always)]
                    || {
                        for (input, sums) in zip(&inputs, &mut sums) {
                            let low_rank = dot(input, &a) * (term.scale * factors.scale);
                            let sums = &mut sums[factors.first_column as usize..];
                            zip(sums, &b).for_each(|(sum, weight)| *sum += weight * low_rank);
                        }
                    },
                );
            }
        }
        // SAFETY: each row lies in one tile, and each tile goes to one task.
        zip(tile, &sums).for_each(|(row, sums)| unsafe { out.write(row, sums) });
        Ok(())
    }
}

impl Op for Lora<'_> {
    const NAME: &'static str = NAME;

    fn operands(&self) -> Operands<'_> {
        let inputs = Operands::default().reads("the bank", &self.bank.weights).reads("rows", &self.rows.on_device);
        inputs.reads("input", self.input).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let Self { bank, rows, input, out } = *self;
        check.chunked_as("input", input, bank.weights.dtype(), [rows.rows, bank.inputs])?;
        check.chunked_as("out", out, bank.weights.dtype(), [rows.rows, bank.outputs()])?;
        let known = bank.adapters();
        ensure!(check, rows.adapters <= known, "a row has adapter {}, but the bank has {known}", rows.adapters - 1);
        Ok(())
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let (&Self { bank, rows, input, out }, terms) = (self, &self.rows.terms);
        let Some(max_rank) = self.products(terms).map(|(_, factors)| factors.rank as usize).max() else {
            return Ok(());
        };
        let (shrink, expand) =
            (plan.kernel_for("lora_shrink", out.dtype())?, plan.kernel_for("lora_expand", out.dtype())?);
        let projections = bank.widths.len();
        let params = LoraParams {
            input: Matrix::of(input),
            out: Matrix::of(out),
            weights: bank.weights.pointer(),
            factors: bank.factors_on_device.pointer(),
            terms: rows.on_device.pointer(),
            low_rank: plan.scratch(DType::F32, &[terms.len(), projections, max_rank, shrink.tile[0]])?.pointer(),
            inputs: bank.inputs as i32,
            outputs: bank.outputs() as i32,
            projections: projections as i32,
            max_rank: max_rank as i32,
        };
        plan.moves([input]);
        plan.launch(shrink, [terms.len(), max_rank / shrink.tile[1], projections], params)?;
        plan.moves([out; 2]);
        plan.launch(expand, [terms.len(), bank.outputs().div_ceil(expand.tile[1]), 1], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let tiles = self.rows.terms.par_chunk_by(|term, next| term.first_row == next.first_row);
        tiles.try_for_each(|terms| self.cpu_tile(terms, host))
    }
}
