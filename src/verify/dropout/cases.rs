//! Every device must drop the very elements that the reference does.

use super::reference;
use crate::ops::dropout::dropout;
use crate::random::Random;
use crate::verify::{Case, Check, Suite, added, tolerance};
use crate::{DType, Result};

pub fn cases(suite: Suite) -> Vec<Case> {
    let draw = |random: &mut Random| (random.pick(&[0.0, 0.01, 0.5]), [random.range(1..40), 8 * random.range(1..40)]);
    suite.float_cases("dropout", &[(0.3, [5, 40])], &[(0.05, [4096, 576]), (0.01, [1024, 4096])], draw, run)
}

fn run(check: &mut Check, dtype: DType, (probability, shape): (f32, [usize; 2])) -> Result<()> {
    let (seed, first_row, width) = (check.random.bits(), check.random.bits() >> 28, shape[1] as u64);
    let (x, values) = check.normal_slice(dtype, &shape, 1.0)?;
    let factor = |at: u64| reference::factor(probability.into(), seed, first_row + at / width, at % width);
    let expected: Vec<_> = values.iter().zip(0..).map(|(value, at)| value * factor(at)).collect();

    let (sums, start) = check.normal(dtype, &shape, 1.0)?;
    dropout(&x, probability, seed, first_row, true, &sums)?;
    check.close("the accumulated result", &sums, &added(&start, &expected), tolerance(dtype))?;
    dropout(&x, probability, seed, first_row, false, &x)?;
    check.close("the result in place", &x, &expected, tolerance(dtype))
}
