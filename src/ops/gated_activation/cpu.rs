//! The gated activation on the CPU.

use super::{Backward, Forward, GatedActivation};
use crate::params::activation::Curve;
use crate::runtime::Host;
use crate::runtime::host::vectorised;
use crate::runtime::maths::{add, exp};

/// The gate's activation, its slope, and what it multiplies.
#[inline(always)]
fn activate(gate: f32, up: f32, Curve { linear, cubic, limit, up_offset, times_x }: Curve) -> (f32, f32, f32) {
    let (is_cut, up) = (gate > limit, if up.abs() > limit { limit.copysign(up) } else { up });
    let gate = if is_cut { limit } else { gate };
    // The sigmoid is 0 or 1 long before this bound, which keeps the cube finite.
    let x = gate.clamp(-1e4, 1e4);
    let cubic = cubic * x * x;
    let sigmoid = 1.0 / (1.0 + exp(-x * (linear + cubic)));
    let slope = sigmoid * (1.0 - sigmoid) * (linear + 3.0 * cubic);
    let (value, slope) = if times_x != 0 { (gate * sigmoid, sigmoid + x * slope) } else { (sigmoid, slope) };
    (value, if is_cut { 0.0 } else { slope }, up + up_offset)
}

/// A function that reads one row's gates into its buffer and returns the row's ups, both with their biases.
fn reader<'a>(op: GatedActivation<'a>, host: &'a Host) -> impl Fn(usize, &mut [f32]) -> Vec<f32> + Sync + 'a {
    let (all_gates, all_ups) = (host.rows(op.gates), host.rows(op.ups));
    let biases =
        op.biases.map(|(all, biases)| (host.elements::<u32>(&all.row_experts), biases.map(|of| host.rows(of))));
    move |row, gates| {
        all_gates.read(row, gates);
        let mut ups = all_ups.get(row);
        if let Some((experts, [of_gates, of_ups])) = &biases {
            add(gates, &of_gates.get(experts[row] as usize));
            add(&mut ups, &of_ups.get(experts[row] as usize));
        }
        ups
    }
}

pub(super) fn forward(op: &Forward, host: &Host) {
    let (read, curve) = (reader(op.gate, host), op.gate.kind.curve());
    host.write_rows(op.out, |row, values| {
        let ups = read(row, values);
        vectorised(
            #[inline(always)]
            move || {
                for (gate, up) in values.iter_mut().zip(ups) {
                    let (value, _, factor) = activate(*gate, up, curve);
                    *gate = value * factor;
                }
            },
        );
    });
}

pub(super) fn backward(op: &Backward, host: &Host) {
    let [out_gradient, of_ups] = [op.out_gradient, op.gradients[1]].map(|tensor| host.rows(tensor));
    let (read, curve) = (reader(op.gate, host), op.gate.kind.curve());
    host.write_rows(op.gradients[0], |row, values| {
        let (mut ups, gradient) = (read(row, values), out_gradient.get(row));
        vectorised(
            #[inline(always)]
            || {
                for ((gate, up), gradient) in values.iter_mut().zip(&mut ups).zip(gradient) {
                    let (value, slope, factor) = activate(*gate, *up, curve);
                    *gate = gradient * slope * factor;
                    *up = if up.abs() > curve.limit { 0.0 } else { gradient * value };
                }
            },
        );
        // SAFETY: both gradients have the same rows, and each goes to one task.
        unsafe { of_ups.write(row, &ups) };
    });
}
