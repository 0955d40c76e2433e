//! Each activation, forward and then backward in place, with gates that lie between other heads.

use super::reference::{slope, value};
use crate::ops::gated_activation::Activation::{self, GeluTanh, Sigmoid, Silu};
use crate::ops::gated_activation::GatedActivation;
use crate::random::Random;
use crate::verify::{Case, Check, Suite, tolerance};
use crate::{DType, Result};

pub fn cases(suite: Suite) -> Vec<Case> {
    let small = [(Silu, [3, 1, 40]), (GeluTanh, [2, 1, 24]), (Sigmoid, [2, 3, 16])];
    let large = [(Silu, [2048, 1, 1536]), (GeluTanh, [256, 1, 15_360]), (Sigmoid, [512, 16, 256])];
    let draw = |random: &mut Random| {
        (random.pick(&[Silu, GeluTanh, Sigmoid]), [random.range(1..20), random.range(1..4), 8 * random.range(1..30)])
    };
    suite.float_cases("gated_activation", &small, &large, draw, run)
}

fn run(check: &mut Check, dtype: DType, (kind, shape): (Activation, [usize; 3])) -> Result<()> {
    let shape = if shape[1] == 1 { &[shape[0], shape[2]][..] } else { &shape };
    let (gates, gate_values) = check.normal_slice(dtype, shape, 3.0)?;
    let (ups, up_values) = check.normal(dtype, shape, 3.0)?;
    let (out_gradient, gradients) = check.normal_slice(dtype, shape, 1.0)?;
    let each = |of: &dyn Fn(usize) -> f64| Vec::from_iter((0..gradients.len()).map(of));
    let of_gates = each(&|i| gradients[i] * slope(kind, gate_values[i]) * up_values[i]);
    let of_ups = each(&|i| gradients[i] * value(kind, gate_values[i]));

    let (out, other) = (check.poisoned(dtype, shape)?, check.poisoned(dtype, shape)?);
    GatedActivation::new(kind, &gates, &ups).run(&out)?;
    check.close("out", &out, &each(&|i| value(kind, gate_values[i]) * up_values[i]), tolerance(dtype))?;
    for written in [[&out, &other], [&gates, &ups]] {
        GatedActivation::new(kind, &gates, &ups).backward(&out_gradient, written)?;
        check.close("the gates' gradient", written[0], &of_gates, tolerance(dtype))?;
        check.close("the ups' gradient", written[1], &of_ups, tolerance(dtype))?;
    }
    Ok(())
}
