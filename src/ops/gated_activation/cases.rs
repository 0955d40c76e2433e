//! Each activation, forward and then backward in place.

use super::Activation::{self, GeluTanh, Silu};
use super::reference::{slope, value};
use super::{gated_activation, gated_activation_backward};
use crate::verify::{Case, Check, Random, Suite, tolerance};
use crate::{DType, Result};

pub fn cases(suite: Suite) -> Vec<Case> {
    let (small, large) = ([(Silu, [3, 40]), (GeluTanh, [2, 24])], [(Silu, [2048, 1536]), (GeluTanh, [256, 15_360])]);
    let draw = |random: &mut Random| (random.pick(&[Silu, GeluTanh]), [random.range(1..40), 8 * random.range(1..40)]);
    suite.float_cases("gated_activation", &small, &large, draw, run)
}

fn run(check: &mut Check, dtype: DType, (kind, [rows, width]): (Activation, [usize; 2])) -> Result<()> {
    let (gate_up, inputs) = check.normal_slice(dtype, &[rows, 2 * width], 3.0)?;
    let (out_gradient, gradients) = check.normal_slice(dtype, &[rows, width], 1.0)?;
    let (mut expected, mut expected_gradient) = (Vec::new(), Vec::new());
    for (inputs, gradient) in inputs.chunks(2 * width).zip(gradients.chunks(width)) {
        let (gates, ups) = inputs.split_at(width);
        expected.extend((0..width).map(|i| value(kind, gates[i]) * ups[i]));
        expected_gradient.extend((0..width).map(|i| gradient[i] * slope(kind, gates[i]) * ups[i]));
        expected_gradient.extend((0..width).map(|i| gradient[i] * value(kind, gates[i])));
    }

    let (out, gradient) = (check.poisoned(dtype, &[rows, width])?, check.poisoned(dtype, gate_up.shape())?);
    gated_activation(kind, &gate_up, &out)?;
    check.close("out", &out, &expected, tolerance(dtype))?;
    for (what, gradient) in [("the gradient", &gradient), ("the gradient, in place", &gate_up)] {
        gated_activation_backward(kind, &gate_up, &out_gradient, gradient)?;
        check.close(what, gradient, &expected_gradient, tolerance(dtype))?;
    }
    Ok(())
}
