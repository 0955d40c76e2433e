//! Fills of any length, at aligned and at odd addresses.

use super::reference;
use crate::ops::fill_normal::fill_normal;
use crate::random::Random;
use crate::verify::{Case, Check, Suite, tolerance};
use crate::{DType, Result};

/// A GPU's logarithm may be 2^-22 off near 1, which the square root magnifies to 6e-5 of the deviation.
const SMALL_RADIUS_ERROR: f64 = 1e-4;

/// Each problem is the offset and the length.
pub fn cases(suite: Suite) -> Vec<Case> {
    let draw = |random: &mut Random| [random.pick(&[0, 1, 8]), random.range(1..10_000)];
    suite.float_cases("fill_normal", &[[0, 43], [1, 19]], &[[0, 4_000_003], [3, 1 << 20]], draw, run)
}

fn run(check: &mut Check, dtype: DType, [offset, length]: [usize; 2]) -> Result<()> {
    let (seed, (whole, mut expected)) = (check.random.bits(), check.normal(dtype, &[offset + length + 8], 0.5)?);
    fill_normal(&whole.narrow(0, offset, length)?, 0.5, seed)?;
    for index in 0..length {
        expected[offset + index] = 0.5 * reference::standard_normal(seed, index as u64);
    }
    check.close("the numbers and their neighbours", &whole, &expected, tolerance(dtype).max(SMALL_RADIUS_ERROR))
}
