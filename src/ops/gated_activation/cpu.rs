//! The gated activation on the CPU.

use super::{Backward, Curve, Forward};
use crate::runtime::Host;
use crate::runtime::host::vectorised;
use crate::runtime::maths::exp;

/// The activation and its slope.
#[inline(always)]
fn activate(gate: f32, Curve { linear, cubic, times_x }: Curve) -> (f32, f32) {
    // The sigmoid is 0 or 1 long before this bound, which keeps the cube finite.
    let x = gate.clamp(-1e4, 1e4);
    let cubic = cubic * x * x;
    let sigmoid = 1.0 / (1.0 + exp(-x * (linear + cubic)));
    let slope = sigmoid * (1.0 - sigmoid) * (linear + 3.0 * cubic);
    if times_x { (gate * sigmoid, sigmoid + x * slope) } else { (sigmoid, slope) }
}

pub(super) fn forward(op: &Forward, host: &Host) {
    let (gates, ups, curve) = (host.rows(op.gate.gates), host.rows(op.gate.ups), op.gate.kind.curve());
    host.write_rows(op.out, |row, out| {
        let gates = gates.get(row);
        ups.read(row, out);
        vectorised(
            #[inline(always)]
            move || out.iter_mut().zip(gates).for_each(|(up, gate)| *up *= activate(gate, curve).0),
        );
    });
}

pub(super) fn backward(op: &Backward, host: &Host) {
    let [gates, ups, out_gradient, of_ups] =
        [op.gate.gates, op.gate.ups, op.out_gradient, op.gradients[1]].map(|tensor| host.rows(tensor));
    let curve = op.gate.kind.curve();
    host.write_rows(op.gradients[0], |row, values| {
        gates.read(row, values);
        let (mut ups, gradient) = (ups.get(row), out_gradient.get(row));
        vectorised(
            #[inline(always)]
            || {
                for ((gate, up), gradient) in values.iter_mut().zip(&mut ups).zip(gradient) {
                    let (value, slope) = activate(*gate, curve);
                    (*gate, *up) = (gradient * slope * *up, gradient * value);
                }
            },
        );
        // SAFETY: both gradients have the same rows, and each goes to one task.
        unsafe { of_ups.write(row, &ups) };
    });
}
