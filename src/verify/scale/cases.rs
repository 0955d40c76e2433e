//! Onto another tensor, and then in place.

use super::reference::scaled;
use crate::ops::scale::scale;
use crate::random::Random;
use crate::verify::{Case, Check, Suite, added, tolerance};
use crate::{DType, Result};

const FACTOR: f32 = -1.7;

pub fn cases(suite: Suite) -> Vec<Case> {
    let draw = |random: &mut Random| [random.range(1..40), 8 * random.range(1..40)];
    suite.float_cases("scale", &[[3, 40]], &[[1024, 3840]], draw, run)
}

fn run(check: &mut Check, dtype: DType, shape: [usize; 2]) -> Result<()> {
    let ((x, values), (sum, addends)) = (check.normal_slice(dtype, &shape, 1.0)?, check.normal(dtype, &shape, 1.0)?);
    scale(&x, FACTOR, Some(&sum), &sum)?;
    check.close("the sum", &sum, &added(&scaled(&values, FACTOR), &addends), tolerance(dtype))?;
    scale(&x, FACTOR, None, &x)?;
    check.close("x, in place", &x, &scaled(&values, FACTOR), tolerance(dtype))
}
