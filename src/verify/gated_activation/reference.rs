//! The activations in f64, as their papers define them.

use crate::ops::gated_activation::Activation;

pub fn value(kind: Activation, x: f64) -> f64 {
    match kind {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::GeluTanh => {
            x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh())
        }
    }
}

/// A central difference, which shares no algebra with the kernel and is good to about 1e-10.
pub fn slope(kind: Activation, x: f64) -> f64 {
    const STEP: f64 = 1e-5;
    (value(kind, x + STEP) - value(kind, x - STEP)) / (2.0 * STEP)
}
