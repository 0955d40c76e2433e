//! The embedding and its backward pass.

use rayon::prelude::*;

use crate::checker::Checker;
use crate::params::decoder::{Chunks, GatherParams, Matrix, SCATTER_SEGMENT, ScatterParams, SortIndicesParams};
use crate::runtime::maths::add;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// The sort's work grows with the square of this.
const MAX_SCATTERED_ROWS: usize = 1 << 20;

/// `out[t] = table[indices[t]]`, with `u32` indices. An index past the table gives a row of zeros.
pub fn gather_rows(table: &Tensor, indices: &Tensor, out: &Tensor) -> Result<()> {
    out.device().run(&Gather { table, indices, out })
}

/// `table[indices[t]] += rows[t]`. The rows of one index are summed in f32, in a fixed order, and rounded once. Indices
/// past the table are ignored.
pub fn scatter_add_rows(rows: &Tensor, indices: &Tensor, table: &Tensor) -> Result<()> {
    table.device().run(&ScatterAdd { rows, indices, table })
}

fn check_lookup(check: Checker, table: &Tensor, indices: &Tensor, name: &str, rows: &Tensor) -> Result<()> {
    let [_, width] = check.chunked("table", table)?;
    let [count] = check.rank("indices", indices)?;
    check.one_per_row("indices", indices, DType::U32, count)?;
    check.chunked_as(name, rows, table.dtype(), [count, width])
}

pub(super) struct Gather<'a> {
    pub table: &'a Tensor,
    pub indices: &'a Tensor,
    pub out: &'a Tensor,
}

impl Op for Gather<'_> {
    const NAME: &'static str = "gather_rows";

    fn operands(&self) -> Operands<'_> {
        Operands::default().reads("table", self.table).reads("indices", self.indices).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        check_lookup(check, self.table, self.indices, "out", self.out)?;
        check.at_most("the size of out in bytes", self.out.bytes(), 1 << 35)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        // One kernel moves every type, as 16-bit pieces.
        let pieces = self.out.dtype().size() / 2;
        let [table, out] =
            [self.table, self.out].map(Matrix::of).map(|of| Matrix { stride: of.stride * pieces as i64, ..of });
        let chunks = Chunks::new(self.out.shape()[0], self.out.shape()[1] * pieces);
        let (indices, table_rows) = (self.indices.pointer(), self.table.shape()[0] as u32);
        let kernel = plan.kernel(Self::NAME)?;
        plan.moves([self.out; 2]);
        plan.launch(kernel, chunks.blocks(kernel), GatherParams { table, out, indices, chunks, table_rows })
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let (table, indices) = (host.rows(self.table), host.elements::<u32>(self.indices));
        host.write_rows(self.out, |row, out| match indices[row] as usize {
            index if index < table.count => table.read(index, out),
            _ => out.fill(0.0),
        });
        Ok(())
    }
}

struct ScatterAdd<'a> {
    rows: &'a Tensor,
    indices: &'a Tensor,
    table: &'a Tensor,
}

impl Op for ScatterAdd<'_> {
    const NAME: &'static str = "scatter_add_rows";

    fn operands(&self) -> Operands<'_> {
        Operands::default().reads("rows", self.rows).reads("indices", self.indices).writes("table", self.table)
    }

    fn check(&self, check: Checker) -> Result<()> {
        check_lookup(check, self.table, self.indices, "rows", self.rows)?;
        check.at_most("the number of indices", self.indices.len(), MAX_SCATTERED_ROWS)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let (count, width) = (self.indices.len(), self.table.shape()[1]);
        let sorted = plan.scratch(DType::U32, &[count, 2])?;
        let sort = plan.kernel("sort_indices")?;
        let params =
            SortIndicesParams { indices: self.indices.pointer(), sorted: sorted.pointer(), count: count as i32 };
        plan.launch(sort, [count.div_ceil(sort.tile[0]), 1, 1], params)?;

        let segment_sums = plan.scratch(DType::F32, &[count / SCATTER_SEGMENT as usize, width])?;
        let kernel = plan.kernel_for(Self::NAME, self.table.dtype())?;
        for (chunks, sums_segments) in [(Chunks::of(&segment_sums), true), (Chunks::of(self.rows), false)] {
            let params = ScatterParams {
                rows: Matrix::of(self.rows),
                table: Matrix::of(self.table),
                segment_sums: Matrix::of(&segment_sums),
                sorted: sorted.pointer(),
                chunks,
                table_rows: self.table.shape()[0] as u32,
                count: count as i32,
                sums_segments: sums_segments.into(),
            };
            plan.launch(kernel, chunks.blocks(kernel), params)?;
        }
        Ok(())
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let (rows, table) = (host.rows(self.rows), host.rows(self.table));
        let indices = host.elements::<u32>(self.indices).into_iter().map(|index| index as usize);
        let mut sorted: Vec<_> = indices.zip(0..).filter(|&(index, _)| index < table.count).collect();
        sorted.sort_unstable();
        sorted.par_chunk_by(|a, b| a.0 == b.0).for_each(|run| {
            let (index, mut values) = (run[0].0, vec![0.0; table.width]);
            let mut sums = table.get(index);
            // By segments, as on a GPU: one long f32 sum would lose the low bits of a frequent index's rows.
            for segment in run.chunks(SCATTER_SEGMENT as usize) {
                let mut of_segment = rows.get(segment[0].1);
                for &(_, row) in &segment[1..] {
                    rows.read(row, &mut values);
                    add(&mut of_segment, &values);
                }
                add(&mut sums, &of_segment);
            }
            // SAFETY: each index has one run, and each run goes to one task.
            unsafe { table.write(index, &sums) };
        });
        Ok(())
    }
}
