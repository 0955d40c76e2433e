//! Dropout's mask, one element at a time.

use crate::runtime::counter_random::random_bits;

/// What the element is multiplied by.
pub fn factor(probability: f64, seed: u64, row: u64, column: u64) -> f64 {
    let bits = (random_bits(seed, (row << 24) + column / 2) >> (column % 2 * 16)) as u16;
    if f64::from(bits) < (probability * 65_536.0).round() { 0.0 } else { 1.0 / (1.0 - probability) }
}
