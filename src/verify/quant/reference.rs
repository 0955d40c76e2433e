//! The definitions, in f64, a weight at a time.

use half::f16;
use rayon::prelude::*;

use crate::ops::quant::lattice::LatticeGroup;
use crate::ops::quant::repack::{Packed, read_group};
use crate::ops::quant::types::{Codes, Format, GROUP, QuantType, Scales};

/// The weights of a file's blocks.
pub fn weights(quant: QuantType, blocks: &[u8]) -> Vec<f64> {
    let of_group = |packed: Packed| (0..GROUP).map(move |at| weight(quant.format(), &packed, at));
    let groups = |block| (0..quant.block_elements() / GROUP).map(move |group| read_group(quant, block, group));
    blocks.par_chunks(quant.block_bytes()).flat_map_iter(|block| groups(block).flat_map(of_group)).collect()
}

fn weight(format: Format, packed: &Packed, at: usize) -> f64 {
    let field = |plane: &[u32; 8], bits: usize| match bits {
        0 => 0,
        _ => plane[at / 4 % bits] as usize >> (at % 4 * 8 + at / 4 / bits * bits) & ((1 << bits) - 1),
    };
    let (low, high) = (field(&packed.low, format.low_bits), field(&packed.high, format.high_bits));
    let [first, second, ..] = packed.scales.to_le_bytes();
    let code = match format.codes {
        Codes::Plain => (low | high << format.low_bits) as i8 - format.zero,
        Codes::Book(book) => book[low],
        Codes::Grid(grid) => {
            let point =
                usize::from(packed.low[at / 16].to_le_bytes()[at / 4 % 4]) + 256 * usize::from(second >> (at / 4) & 1);
            grid[point][at % 4] * [1, -1][high]
        }
        Codes::Points(lattice) => {
            let low = u64::from(packed.low[0]) | u64::from(packed.low[1]) << 32;
            lattice.codes(LatticeGroup { low, high: packed.high[0], scales: packed.scales })[at] - format.zero
        }
    };
    let halves = |word: u32| [word as u16, (word >> 16) as u16].map(|bits| f16::from_bits(bits).to_f64());
    let ([factor, minimum_factor], own) = (halves(packed.block_scales), [first, second][at / 16]);
    let [scale, minimum] = match format.scales {
        Scales::Half | Scales::HalfAndMinimum => halves(packed.scales),
        Scales::Exponent => [2f64.powi(i32::from(first) - 128), 0.0],
        Scales::Byte | Scales::GridByte => [factor * f64::from(first.cast_signed()), 0.0],
        Scales::ByteAndMinimum => [factor * f64::from(first), -minimum_factor * f64::from(second)],
        Scales::TwoBytes => [factor * f64::from(own.cast_signed()), 0.0],
        Scales::Nibbles => [factor * f64::from(own & 15), -minimum_factor * f64::from(own >> 4)],
        Scales::Nibble => [factor * (f64::from(first) / 2.0 + 0.25), 0.0],
        Scales::Eighths(lattice) => [factor * f64::from(lattice.scale(packed.scales, at / 16)), 0.0],
    };
    scale * f64::from(code) + minimum
}

/// What a matvec makes of its input: in each group, the nearest multiple of a 127th of the largest. The quotient is
/// taken in f32, since that decides which way a near tie goes.
pub fn rounded_input(input: &[f64]) -> Vec<f64> {
    let of_group = |group: &[f64]| {
        let largest = group.iter().fold(f64::from(f32::MIN_POSITIVE.sqrt()), |largest, value| value.abs().max(largest));
        let code = |value: f64| (value as f32 * (127.0 / largest as f32)).round_ties_even();
        group.iter().map(|&value| f64::from(code(value)) * largest / 127.0).collect::<Vec<_>>()
    };
    input.chunks(GROUP).flat_map(of_group).collect()
}

/// `a @ b'`, where both have rows of `k`.
pub fn product(a: &[f64], b: &[f64], k: usize) -> Vec<f64> {
    let of_row = |a| b.par_chunks(k).map(move |b| std::iter::zip(a, b).map(|(a, b): (&f64, _)| a * b).sum::<f64>());
    a.par_chunks(k).flat_map(of_row).collect()
}
