//! Sums of one stripe of rows, and of several.

use super::reference;
use crate::ops::column_sum::column_sum;
use crate::random::Random;
use crate::verify::{Case, Check, Suite, tolerance};
use crate::{DType, Result};

pub fn cases(suite: Suite) -> Vec<Case> {
    let draw = |random: &mut Random| [random.range(1..700), 8 * random.range(1..20)];
    suite.float_cases("column_sum", &[[5, 72], [259, 8]], &[[4096, 1152], [70_000, 128]], draw, run)
}

fn run(check: &mut Check, dtype: DType, [rows, width]: [usize; 2]) -> Result<()> {
    let (x, values) = check.normal_slice(dtype, &[rows, width], 1.0)?;
    let (sums, start) = check.normal(dtype, &[width], 4.0)?;
    column_sum(&x, &sums)?;
    check.close("the sums", &sums, &reference::column_sum(&values, &start), tolerance(dtype))
}
