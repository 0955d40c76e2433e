//! Fills a matrix from what is already on the device: a file's blocks, or its own first rows.

use super::{GROUP, QuantMatrix, file_row_bytes};
use crate::checker::Checker;
use crate::params::quant::RepackParams;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

impl QuantMatrix {
    /// Sets the first rows from the bytes of whole rows, which lie as in a file.
    pub(super) fn repack(&self, blocks: &Tensor) -> Result<()> {
        self.device().run(&Repack { matrix: self, blocks })
    }

    /// Fills the rest of the matrix with copies of its first `period` rows, for benchmarks.
    #[doc(hidden)]
    pub fn repeat_rows(&self, period: usize) -> Result<()> {
        let mut filled = period;
        while (1..self.rows).contains(&filled) {
            let rows = filled.min(self.rows - filled);
            self.planes
                .iter()
                .try_for_each(|plane| plane.narrow(0, filled, rows)?.copy_from(&plane.narrow(0, 0, rows)?))?;
            filled += rows;
        }
        Ok(())
    }
}

struct Repack<'a> {
    matrix: &'a QuantMatrix,
    blocks: &'a Tensor,
}

impl Repack<'_> {
    fn row_bytes(&self) -> usize {
        file_row_bytes(self.matrix.quant_type, self.matrix.columns)
    }

    fn rows(&self) -> usize {
        self.blocks.len() / self.row_bytes()
    }
}

impl Op for Repack<'_> {
    const NAME: &'static str = "repack";

    fn operands(&self) -> Operands<'_> {
        Operands::default().reads("blocks", self.blocks).writes("the matrix", &self.matrix.storage)
    }

    fn check(&self, check: Checker) -> Result<()> {
        check.one_per_row("blocks", self.blocks, DType::U8, self.rows() * self.row_bytes())?;
        self.matrix.check_rows(check, 0, self.rows())
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let (kernel, groups) = (plan.kernel(Self::NAME)?, self.rows() * self.matrix.columns / GROUP);
        let params = RepackParams {
            blocks: self.blocks.pointer(),
            planes: self.matrix.params(),
            groups: groups as u32,
            block_bytes: self.matrix.quant_type.block_bytes() as u32,
        };
        plan.launch(kernel, [groups.div_ceil(kernel.tile[0]), 1, 1], params)
    }

    fn cpu(&self, _: &Host) -> Result<()> {
        Err(Checker(Self::NAME).unsupported("the CPU reads blocks where they lie".into()))
    }
}
