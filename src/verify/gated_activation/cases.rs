//! Each activation, forward and then backward in place, with gates that lie between other heads. The clamped one also
//! gets the biases of three experts.

use super::reference::{slopes, value};
use crate::ops::gated_activation::Activation::{self, ClampedSwiglu, GeluTanh, Sigmoid, Silu};
use crate::ops::gated_activation::GatedActivation;
use crate::ops::router::Router;
use crate::random::Random;
use crate::verify::{Case, Check, Suite, tolerance};
use crate::{DType, Result};

pub fn cases(suite: Suite) -> Vec<Case> {
    let small = [(Silu, [3, 1, 40]), (GeluTanh, [2, 1, 24]), (Sigmoid, [2, 3, 16]), (ClampedSwiglu, [5, 1, 48])];
    let large = [
        (Silu, [2048, 1, 1536]),
        (GeluTanh, [256, 1, 15_360]),
        (Sigmoid, [512, 16, 256]),
        (ClampedSwiglu, [512, 1, 2880]),
    ];
    let draw = |random: &mut Random| {
        let kind = random.pick(&[Silu, GeluTanh, Sigmoid, ClampedSwiglu]);
        (kind, [random.range(1..20), random.range(1..4), 8 * random.range(1..30)])
    };
    suite.float_cases("gated_activation", &small, &large, draw, run)
}

fn run(check: &mut Check, dtype: DType, (kind, shape @ [rows, heads, width]): (Activation, [usize; 3])) -> Result<()> {
    let shape = if heads == 1 { &[rows, width][..] } else { &shape };
    let (gates, mut gate_values) = check.normal_slice(dtype, shape, 3.0)?;
    let (ups, mut up_values) = check.normal(dtype, shape, 3.0)?;
    let (out_gradient, gradients) = check.normal_slice(dtype, shape, 1.0)?;
    let mut gated = GatedActivation::new(kind, &gates, &ups);

    let (routing, biases);
    if kind == ClampedSwiglu && heads == 1 {
        let router = Router { experts: 3, chosen: 1, normalise: true, shared: false };
        routing = router.route(&check.normal(DType::F32, &[rows, router.experts], 1.0)?.0)?;
        let bias_shape = [router.experts, width];
        biases = [check.normal_slice(dtype, &bias_shape, 4.0)?, check.normal(dtype, &bias_shape, 4.0)?];
        gated = gated.expert_biases(routing.assignment(), Some([&biases[0].0, &biases[1].0]));
        let experts = routing.assignment().row_experts.to_vec::<u32>()?;
        for (values, (_, biases)) in [&mut gate_values, &mut up_values].into_iter().zip(&biases) {
            for (at, value) in values.iter_mut().enumerate() {
                // The sum in f32 decides on which side of the limit a value lies.
                *value = f64::from((*value + biases[experts[at / width] as usize * width + at % width]) as f32);
            }
        }
    }
    let each = |of: &dyn Fn(usize) -> f64| Vec::from_iter((0..gradients.len()).map(of));
    let [of_gates, of_ups] =
        [0, 1].map(|side| each(&|i| gradients[i] * slopes(kind, gate_values[i], up_values[i])[side]));

    let (out, other) = (check.poisoned(dtype, shape)?, check.poisoned(dtype, shape)?);
    gated.run(&out)?;
    check.close("out", &out, &each(&|i| value(kind, gate_values[i], up_values[i])), tolerance(dtype))?;
    for written in [[&out, &other], [&gates, &ups]] {
        gated.backward(&out_gradient, written)?;
        check.close("the gates' gradient", written[0], &of_gates, tolerance(dtype))?;
        check.close("the ups' gradient", written[1], &of_ups, tolerance(dtype))?;
    }
    Ok(())
}
