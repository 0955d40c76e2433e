//! Lookups with repeated indices, and with indices past the table.

use super::reference;
use crate::ops::embedding::Embedding;
use crate::random::Random;
use crate::verify::{Case, Check, Suite, tolerance};
use crate::{DType, Result, Tensor};

/// Each problem is the table's rows, the width and the number of indices.
pub fn cases(suite: Suite) -> Vec<Case> {
    let large = [[8192, 576, 4096], [1000, 256, 32_768], [2000, 4096, 1024]];
    let draw = |random: &mut Random| [random.range(1..50), 8 * random.range(1..10), random.range(1..500)];
    let mut cases = suite.float_cases("gather_rows", &[[7, 24, 21]], &large, draw, gather);
    cases.extend(suite.float_cases("scatter_add_rows", &[[7, 16, 267]], &large, draw, scatter));
    cases
}

fn gather(check: &mut Check, dtype: DType, [rows, width, count]: [usize; 3]) -> Result<()> {
    let (table, values) = check.normal_slice(dtype, &[rows, width], 1.0)?;
    let (indices, out) = (check.indices(count, rows), check.poisoned(dtype, &[count, width])?);
    Embedding::new(&table, &Tensor::from_slice(check.device, &[count], &indices)?).run(&out)?;
    check.close("out", &out, &reference::gather_rows(&values, &indices, width), 0.0)
}

fn scatter(check: &mut Check, dtype: DType, [table_rows, width, count]: [usize; 3]) -> Result<()> {
    let (table, mut expected) = check.normal(dtype, &[table_rows, width], 1.0)?;
    let (rows, values) = check.normal_slice(dtype, &[count, width], 1.0)?;
    // Half of the rows share an index, so that its run covers whole segments.
    let mut indices = check.indices(count, table_rows);
    indices.iter_mut().step_by(2).for_each(|index| *index = table_rows as u32 / 2);
    Embedding::new(&table, &Tensor::from_slice(check.device, &[count], &indices)?).backward(&rows, &table)?;
    reference::scatter_add_rows(&values, &indices, &mut expected, width);
    check.close("the table", &table, &expected, tolerance(dtype))
}
