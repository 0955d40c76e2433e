//! Norms of rows that are narrower and wider than a block.

use super::reference;
use crate::ops::rms_norm::RmsNorm;
use crate::random::Random;
use crate::verify::column_sum::reference::column_sum;
use crate::verify::{Case, Check, Suite, added, tolerance};
use crate::{DType, Result};

/// Large enough to show in every type.
const EPS: f32 = 0.25;
const OFFSET: f32 = 0.5;
const SCALE: f32 = 1.5;

pub fn cases(suite: Suite) -> Vec<Case> {
    let draw = |random: &mut Random| match random.flip() {
        true => [random.range(1..6), 8 * random.range(1..400)],
        false => [random.range(1..80), 8 * random.range(1..12)],
    };
    suite.float_cases("rms_norm", &[[3, 40], [2, 1048]], &[[4096, 576], [1024, 4096], [1, 5120]], draw, run)
}

fn run(check: &mut Check, dtype: DType, shape @ [_, width]: [usize; 2]) -> Result<()> {
    let (x, x_values) = check.normal_slice(dtype, &shape, 2.0)?;
    let (weight, weights) = check.normal(dtype, &[width], 1.0)?;
    let weights = added(&weights, &vec![OFFSET.into(); width]);
    let (norm, out) = (RmsNorm::new(&x, &weight, EPS).weight_offset(OFFSET), check.poisoned(dtype, &shape)?);
    norm.run(&out)?;
    let expected: Vec<_> = x_values.chunks(width).flat_map(|x| reference::forward(x, &weights, EPS.into())).collect();
    check.close("out", &out, &expected, tolerance(dtype))?;
    let (stream, addend) = check.normal_slice(dtype, &shape, 1.0)?;
    norm.run_onto(&stream, SCALE, &stream)?;
    let expected = Vec::from_iter(added(&expected, &addend).iter().map(|sum| sum * f64::from(SCALE)));
    check.close("the stream", &stream, &expected, tolerance(dtype))?;

    let (out_gradient, gradients) = check.normal(dtype, &shape, 1.0)?;
    let rows = x_values.chunks(width).zip(gradients.chunks(width));
    let (of_x, of_weight): (Vec<_>, Vec<_>) =
        rows.map(|(x, gradient)| reference::backward(x, &weights, EPS.into(), gradient)).unzip();
    let x_gradient = check.poisoned(dtype, &shape)?;
    norm.backward(&out_gradient, &x_gradient, None)?;
    check.close("x's gradient", &x_gradient, &of_x.concat(), tolerance(dtype))?;

    let (stream, addend) = check.normal_slice(dtype, &shape, 1.0)?;
    let (weight_gradient, start) = check.normal(dtype, &[width], 1.0)?;
    norm.backward_adding(&out_gradient, &stream, Some(&weight_gradient))?;
    check.close("the stream's gradient", &stream, &added(&of_x.concat(), &addend), tolerance(dtype))?;
    check.close("the weight's gradient", &weight_gradient, &column_sum(&of_weight.concat(), &start), tolerance(dtype))
}
