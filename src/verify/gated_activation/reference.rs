//! The activations in f64, as their papers define them.

use crate::ops::gated_activation::Activation;

/// Where gates and ups are cut off.
fn limit(kind: Activation) -> f64 {
    if kind == Activation::ClampedSwiglu { 7.0 } else { f64::INFINITY }
}

/// The product of a gate and an up that lie within the limit.
fn product(kind: Activation, x: f64, up: f64) -> f64 {
    match kind {
        Activation::Silu => x / (1.0 + (-x).exp()) * up,
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()) * up,
        Activation::GeluTanh => {
            x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh()) * up
        }
        Activation::ClampedSwiglu => x / (1.0 + (-1.702 * x).exp()) * (up + 1.0),
    }
}

pub fn value(kind: Activation, gate: f64, up: f64) -> f64 {
    product(kind, gate.min(limit(kind)), up.clamp(-limit(kind), limit(kind)))
}

/// The slopes along the gate and the up, by central differences, which share no algebra with the kernel and are good to
/// about 1e-10. As in PyTorch, a value right on the limit still has a slope.
pub fn slopes(kind: Activation, gate: f64, up: f64) -> [f64; 2] {
    const STEP: f64 = 1e-5;
    let (x, y) = (gate.min(limit(kind)), up.clamp(-limit(kind), limit(kind)));
    let along = |dx: f64, dy: f64| (product(kind, x + dx, y + dy) - product(kind, x - dx, y - dy)) / (2.0 * STEP);
    [if x == gate { along(STEP, 0.0) } else { 0.0 }, if y == up { along(0.0, STEP) } else { 0.0 }]
}
