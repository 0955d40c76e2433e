//! The CPU's f32 maths, without branches or calls, so that loops over it are vectorised.

use std::f32::consts::LOG2_E;

/// Within a few units in the last place. It is zero below -87 and infinite above 88, and NaN stays NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that number in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts, of which the first is short enough to be multiplied exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let shifted = x * LOG2_E + ROUNDER;
    let doublings = shifted - ROUNDER;
    let r = x - doublings * LN_2[0] - doublings * LN_2[1];
    let series =
        1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    let value = series * f32::from_bits((shifted.to_bits() << 23).wrapping_add(1f32.to_bits()));
    let value = if x < -87.0 { 0.0 } else { value };
    if x > 88.0 { f32::INFINITY } else { value }
}

/// An exponential that overflows gives exactly 1. Near zero, where the quotient cancels, a series takes over.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let square = x * x;
    let near_zero = x + x * square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0)));
    let elsewhere = 1.0 - 2.0 / (exp(2.0 * x) + 1.0);
    if square < 0.04 { near_zero } else { elsewhere }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

/// Combines `term` of every value, in enough independent chains to fill the vector units. `start` must be neutral.
#[inline(always)]
pub fn reduce(values: &[f32], start: f32, term: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<32>();
    let mut chains = [start; 32];
    for chunk in chunks {
        for lane in 0..32 {
            chains[lane] = combine(chains[lane], term(chunk[lane]));
        }
    }
    chains.into_iter().chain(rest.iter().map(|&value| term(value))).fold(start, combine)
}

#[cfg(test)]
mod tests {
    use approx::abs_diff_eq;

    use super::{exp, tanh};

    #[test]
    fn they_follow_the_standard_library() {
        for x in (-87_000..=88_000).map(|step| step as f32 / 1000.0) {
            let wide = f64::from(x);
            assert!(abs_diff_eq!(f64::from(exp(x)) / wide.exp(), 1.0, epsilon = 4e-7), "exp({x})");
            assert!(abs_diff_eq!(f64::from(tanh(x)), wide.tanh(), epsilon = 2e-6 * wide.tanh().abs()), "tanh({x})");
        }
    }

    #[test]
    fn they_saturate_and_keep_nan() {
        assert_eq!([f32::NEG_INFINITY, -1e30, 1e30, f32::INFINITY].map(exp), [0.0, 0.0, f32::INFINITY, f32::INFINITY]);
        assert_eq!([-1e30, 300.0].map(tanh), [-1.0, 1.0]);
        assert!(exp(f32::NAN).is_nan() && tanh(f32::NAN).is_nan());
    }
}
