//! The embedding and its backward pass.

use rayon::prelude::*;

use super::quant::QuantMatrix;
use super::weights::Weights;
use crate::checker::Checker;
use crate::params::decoder::{Chunks, GatherParams, Matrix, SCATTER_SEGMENT, ScatterParams, SortIndicesParams};
use crate::runtime::maths::add;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// The sort's work grows with the square of this.
const MAX_SCATTERED_ROWS: usize = 1 << 20;

/// A token embedding: `out[t] = table[ids[t]]`.
///
/// `table` is `[vocabulary, width]` of a float type, in [aligned rows](crate#aligned-rows). `ids` is `[tokens]` of u32, and
/// contiguous. An id past the table gives a row of zeros, and has no gradient.
///
/// ```
/// # use lanefuse::{DType, Device, Embedding, Tensor};
/// let device = Device::open("auto")?;
/// let table = Tensor::from_slice(&device, &[2, 8], [[1f32; 8], [2.; 8]].as_flattened())?;
/// let ids = Tensor::from_slice(&device, &[3], &[1u32, 0, 99])?;
/// let out = Tensor::empty(&device, DType::F32, &[3, 8])?;
///
/// Embedding::new(&table, &ids).run(&out)?;
/// assert_eq!(out.to_vec::<f32>()?, [[2.; 8], [1.; 8], [0.; 8]].as_flattened());
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run` or `backward`"]
pub struct Embedding<'a> {
    table: Weights<'a>,
    ids: &'a Tensor,
}

impl<'a> Embedding<'a> {
    /// Looks `ids` up in `table`.
    pub fn new(table: &'a Tensor, ids: &'a Tensor) -> Self {
        Self { table: Weights::Floats(table), ids }
    }

    /// The same for a quantised table, whose rows come out in any float type.
    pub fn quantised(table: &'a QuantMatrix, ids: &'a Tensor) -> Self {
        Self { table: Weights::Quantised(table), ids }
    }

    /// Queues the lookup. `out` is `[tokens, width]`, of the table's type.
    pub fn run(self, out: &Tensor) -> Result<()> {
        match self.table {
            Weights::Floats(table) => out.device().run(&Gather { table, ids: self.ids, out }),
            Weights::Quantised(table) => table.gather_rows(self.ids, out),
        }
    }

    /// Adds each row of `out_gradient` to its id's row of `table_gradient`, which has the table's shape and
    /// `out_gradient`'s type. The rows of one id are summed in f32, in a fixed order, and rounded once. It takes up to
    /// 1,048,576 ids.
    ///
    /// ```
    /// # use lanefuse::{DType, Device, Embedding, Tensor};
    /// # let device = Device::open("auto")?;
    /// let zeros = || Tensor::zeros(&device, DType::F32, &[2, 8]);
    /// let (table, table_gradient) = (zeros()?, zeros()?);
    /// let ids = Tensor::from_slice(&device, &[3], &[1u32, 0, 1])?;
    /// let out_gradient = Tensor::from_slice(&device, &[3, 8], &[1f32; 24])?;
    ///
    /// Embedding::new(&table, &ids).backward(&out_gradient, &table_gradient)?;
    /// assert_eq!(table_gradient.to_vec::<f32>()?, [[1.; 8], [2.; 8]].as_flattened());
    /// # Ok::<(), lanefuse::Error>(())
    /// ```
    pub fn backward(self, out_gradient: &Tensor, table_gradient: &Tensor) -> Result<()> {
        let check = Checker(ScatterAdd::NAME);
        check.is("table_gradient", table_gradient, table_gradient.dtype(), &self.table.shape(check, "table")?)?;
        table_gradient.device().run(&ScatterAdd { rows: out_gradient, ids: self.ids, table: table_gradient })
    }
}

/// The table and the rows each come with their name.
fn check_lookup(check: Checker, table: (&str, &Tensor), ids: &Tensor, rows: (&str, &Tensor)) -> Result<()> {
    let [_, width] = check.chunked(table.0, table.1)?;
    let [count] = check.rank("ids", ids)?;
    check.one_per_row("ids", ids, DType::U32, count)?;
    check.chunked_as(rows.0, rows.1, table.1.dtype(), [count, width])
}

pub(super) struct Gather<'a> {
    pub table: &'a Tensor,
    pub ids: &'a Tensor,
    pub out: &'a Tensor,
}

impl Op for Gather<'_> {
    const NAME: &'static str = "embedding";

    fn operands(&self) -> Operands<'_> {
        Operands::default().reads("table", self.table).reads("ids", self.ids).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        check_lookup(check, ("table", self.table), self.ids, ("out", self.out))?;
        check.at_most("the size of out in bytes", self.out.bytes(), 1 << 35)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        // One kernel moves every type, as 16-bit pieces.
        let pieces = self.out.dtype().size() / 2;
        let [table, out] =
            [self.table, self.out].map(Matrix::of).map(|of| Matrix { stride: of.stride * pieces as i64, ..of });
        let chunks = Chunks::new(self.out.shape()[0], self.out.shape()[1] * pieces);
        let (indices, table_rows) = (self.ids.pointer(), self.table.shape()[0] as u32);
        let kernel = plan.kernel("gather_rows")?;
        plan.moves([self.out; 2]);
        plan.launch(kernel, chunks.blocks(kernel), GatherParams { table, out, indices, chunks, table_rows })
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let (table, indices) = (host.rows(self.table), host.elements::<u32>(self.ids));
        host.write_rows(self.out, |row, out| match indices[row] as usize {
            index if index < table.count => table.read(index, out),
            _ => out.fill(0.0),
        });
        Ok(())
    }
}

struct ScatterAdd<'a> {
    rows: &'a Tensor,
    ids: &'a Tensor,
    table: &'a Tensor,
}

impl Op for ScatterAdd<'_> {
    const NAME: &'static str = "embedding_backward";

    fn operands(&self) -> Operands<'_> {
        Operands::default().reads("out_gradient", self.rows).reads("ids", self.ids).writes("table_gradient", self.table)
    }

    fn check(&self, check: Checker) -> Result<()> {
        check_lookup(check, ("table_gradient", self.table), self.ids, ("out_gradient", self.rows))?;
        check.at_most("the number of ids", self.ids.len(), MAX_SCATTERED_ROWS)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let (count, width) = (self.ids.len(), self.table.shape()[1]);
        let sorted = plan.scratch(DType::U32, &[count, 2])?;
        let sort = plan.kernel("sort_indices")?;
        let params = SortIndicesParams { indices: self.ids.pointer(), sorted: sorted.pointer(), count: count as i32 };
        plan.launch(sort, [count.div_ceil(sort.tile[0]), 1, 1], params)?;

        let segment_sums = plan.scratch(DType::F32, &[count / SCATTER_SEGMENT as usize, width])?;
        let kernel = plan.kernel_for("scatter_add_rows", self.table.dtype())?;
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
        let indices = host.elements::<u32>(self.ids).into_iter().map(|index| index as usize);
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
