//! Box and Muller's method in f64: a radius times the sine of an angle.

use crate::ops::counter_random::random_bits;

fn uniform(bits: u16) -> f64 {
    (f64::from(bits) + 0.5) / 65_536.0
}

pub fn radius(bits: u16) -> f64 {
    (-2.0 * uniform(bits).ln()).sqrt()
}

pub fn sine(bits: u16) -> f64 {
    ((uniform(bits) - 0.5) * std::f64::consts::PI).sin()
}

pub fn standard_normal(seed: u64, index: u64) -> f64 {
    let bits = random_bits(seed, index);
    radius((bits >> 16) as u16) * sine(bits as u16)
}
