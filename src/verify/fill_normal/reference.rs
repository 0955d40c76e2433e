//! Box and Muller's method in f64: a radius times the sine of an angle.

use crate::ops::fill_normal::{radius, sine};
use crate::runtime::counter_random::random_bits;

pub fn standard_normal(seed: u64, index: u64) -> f64 {
    let bits = random_bits(seed, index);
    radius((bits >> 16) as u16) * sine(bits as u16)
}
