//! Encodes rows of weights in ggml's types.
//!
//! A quantised block stores small integers, the levels, and the steps that they are multiples of. The K types have
//! 256 elements in groups, each with a step of its own that is itself a small multiple of the block's f16 unit. A
//! group's step is the best of a few least-squares fits; the levels are chosen last, against the steps as stored.

use std::array;

use half::f16;
use lanefuse::internal::Random;
use lanefuse::{DType, QuantType};

use super::TensorType;
use crate::formats::Floats;

impl TensorType {
    /// The largest magnitude that it is sure to hold.
    pub(crate) fn limit(self) -> f32 {
        if matches!(self, Self::Float(DType::F32 | DType::BF16)) { f32::MAX } else { f16::MAX.to_f32() }
    }

    /// Whether [`encode`](Self::encode) takes it.
    pub(crate) fn can_be_encoded(self) -> bool {
        use QuantType::*;
        matches!(self, Self::Float(_) | Self::Quantised(Q5_0 | Q8_0 | Q4_K | Q5_K | Q6_K))
    }

    /// The bytes of `values`, which fill whole blocks and are within [`limit`](Self::limit).
    pub(crate) fn encode(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::Float(dtype) => dtype.encode(values),
            Self::Quantised(QuantType::Q5_0) => blocks(values, q5_0),
            Self::Quantised(QuantType::Q8_0) => blocks(values, q8_0),
            Self::Quantised(QuantType::Q4_K) => blocks(values, |block, out| k_with_offsets(block, 15, out)),
            Self::Quantised(QuantType::Q5_K) => blocks(values, |block, out| k_with_offsets(block, 31, out)),
            Self::Quantised(QuantType::Q6_K) => blocks(values, q6_k),
            Self::Quantised(kind) => unreachable!("no file type of real weights has {kind}"),
        }
    }
}

/// Blocks of small random weights, in any type.
pub(crate) fn random_blocks(kind: QuantType, weights: usize, random: &mut Random) -> Vec<u8> {
    let mut bytes =
        Vec::from_iter((0..weights / kind.block_elements() * kind.block_bytes()).map(|_| random.bits() as u8));
    if kind == QuantType::MXFP4 {
        // A block opens with its step's exponent.
        bytes.iter_mut().step_by(kind.block_bytes()).for_each(|exponent| *exponent = 120);
    } else {
        // Any bits will do for levels. Steps are f16 at even places, so make every such pair about 2^-13, of either sign.
        bytes.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x83 | 0x08);
    }
    bytes
}

fn blocks<const N: usize>(values: &[f32], encode: impl Fn(&[f32; N], &mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    values.as_chunks().0.iter().for_each(|block| encode(block, &mut out));
    out
}

/// `value = step * level`, with levels from -127 to 127.
fn q8_0(block: &[f32; 32], out: &mut Vec<u8>) {
    let step = store(extreme(block).abs() / 127.0, out);
    out.extend(block.map(|value| level(value, step, -127, 127) as u8));
}

/// `value = step * (level - 16)`. The fifth bits come first, then element `i` shares a byte with `i + 16`.
fn q5_0(block: &[f32; 32], out: &mut Vec<u8>) {
    let step = store(fit_step(block, 16), out);
    let levels = block.map(|value| (level(value, step, -16, 15) + 16) as u8);
    out.extend((0..32).map(|i| u32::from(levels[i] >> 4) << i).sum::<u32>().to_le_bytes());
    out.extend(nibbles(&levels));
}

/// Q4_K and Q5_K: `value = step * level - offset` in eight groups, with levels up to `top` and 6-bit steps and offsets.
fn k_with_offsets(block: &[f32; 256], top: i32, out: &mut Vec<u8>) {
    let groups = block.as_chunks::<32>().0;
    let fits: [_; 8] = array::from_fn(|group| fit_step_and_offset(&groups[group], top));
    let mut quantise = |values: [f32; 8]| {
        let unit = store(extreme(&values) / 63.0, out);
        (unit, values.map(|value| level(value, unit, 0, 63) as u8))
    };
    let (step_unit, steps) = quantise(fits.map(|(step, _)| step));
    let (offset_unit, offsets) = quantise(fits.map(|(_, offset)| offset));
    // The first four of each take six bits of a byte. The other four fill the bits that are left, and four more bytes.
    for sixes in [steps, offsets] {
        out.extend((0..4).map(|i| sixes[i] | (sixes[i + 4] >> 4) << 6));
    }
    out.extend((4..8).map(|i| steps[i] & 15 | offsets[i] << 4));

    let levels: [u8; 256] = array::from_fn(|i| {
        let (step, offset) = (step_unit * f32::from(steps[i / 32]), offset_unit * f32::from(offsets[i / 32]));
        level(block[i] + offset, step, 0, top) as u8
    });
    if top > 15 {
        out.extend((0..32).map(|i| (0..8).map(|group| (levels[32 * group + i] >> 4) << group).sum::<u8>()));
    }
    out.extend(levels.chunks(64).flat_map(nibbles));
}

/// `value = step * (level - 32)` in sixteen groups, with signed 8-bit steps.
fn q6_k(block: &[f32; 256], out: &mut Vec<u8>) {
    let groups = block.as_chunks::<16>().0;
    let fits: [_; 16] = array::from_fn(|group| fit_step(&groups[group], 32));
    let unit = f16::from_f32(extreme(&fits) / -128.0).to_f32();
    let steps = fits.map(|step| level(step, unit, -128, 127));
    let levels: [u8; 256] = array::from_fn(|i| (level(block[i], unit * steps[i / 16] as f32, -32, 31) + 32) as u8);
    out.extend(levels.chunks(128).flat_map(nibbles));
    for half in levels.chunks(128) {
        out.extend((0..32).map(|i| (0..4).map(|part| (half[32 * part + i] >> 4) << (2 * part)).sum::<u8>()));
    }
    out.extend(steps.map(|step| step as u8));
    store(unit, out);
}

/// A step for levels from `-reach` to `reach - 1`. Its sign puts the extreme value on the longer side.
fn fit_step<const N: usize>(values: &[f32; N], reach: i32) -> f32 {
    let (extreme, weights) = (extreme(values), importance(values));
    let mut best = (0.0, 0.0);
    for slack in -9..=9 {
        let trial = -extreme / (reach as f32 + 0.1 * slack as f32);
        let (mut level_value, mut level_level) = (0.0, 0.0);
        for (&value, weight) in values.iter().zip(weights) {
            let level = level(value, trial, -reach, reach - 1) as f32;
            level_value += weight * level * value;
            level_level += weight * level * level;
        }
        // With these levels, the best step takes this much off the squared error.
        let step = level_value / level_level;
        if step * level_value > best.0 {
            best = (step * level_value, step);
        }
    }
    best.1
}

/// A step and an offset, neither negative, for levels from 0 to `top`.
fn fit_step_and_offset(values: &[f32; 32], top: i32) -> (f32, f32) {
    let weights = importance(values);
    let sum = |term: &dyn Fn(usize) -> f32| (0..32).map(|i| weights[i] * term(i)).sum::<f32>();
    let low = values.iter().fold(0.0, |low, &value| value.min(low));
    let span = values.iter().fold(low, |high, &value| value.max(high)) - low;
    let (total, value_sum) = (sum(&|_| 1.0), sum(&|i| values[i]));
    let mut best = (f32::INFINITY, (span / top as f32, -low));
    for slack in -10..=10 {
        let trial = span / (top as f32 + 0.1 * slack as f32);
        let levels = values.map(|value| level(value - low, trial, 0, top) as f32);
        let (level_sum, level_level) = (sum(&|i| levels[i]), sum(&|i| levels[i] * levels[i]));
        let level_value = sum(&|i| levels[i] * values[i]);
        let determinant = total * level_level - level_sum * level_sum;
        if determinant <= 1e-4 * total * level_level {
            // The levels are all alike, which fixes no line.
            continue;
        }
        let offset = ((level_sum * level_value - level_level * value_sum) / determinant).max(0.0);
        let step = (level_value + offset * level_sum) / level_level;
        let error = sum(&|i| (step * levels[i] - offset - values[i]).powi(2));
        if error < best.0 {
            best = (error, (step, offset));
        }
    }
    best.1
}

/// How much each value's error counts in a fit: large weights matter more to a model than small ones.
fn importance<const N: usize>(values: &[f32; N]) -> [f32; N] {
    let rms = (values.iter().map(|value| value * value).sum::<f32>() / N as f32).sqrt();
    values.map(|value| rms + value.abs())
}

/// The multiple of `step` from `low` to `high` that is nearest to `value`.
fn level(value: f32, step: f32, low: i32, high: i32) -> i32 {
    let ratio = if step == 0.0 { 0.0 } else { value / step };
    // Truncating a positive number rounds it without a call into the maths library.
    (ratio.clamp(low as f32, high as f32) - low as f32 + 0.5) as i32 + low
}

/// The value of the largest magnitude.
fn extreme(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |extreme: f32, &value| if value.abs() > extreme.abs() { value } else { extreme })
}

/// Appends `value` as an f16, and gives what a reader will see.
fn store(value: f32, out: &mut Vec<u8>) -> f32 {
    let stored = f16::from_f32(value);
    out.extend(stored.to_le_bytes());
    stored.to_f32()
}

/// The low four bits of each level: the first half in the low nibbles, the second in the high ones.
fn nibbles(levels: &[u8]) -> impl Iterator<Item = u8> {
    let (first, second) = levels.split_at(levels.len() / 2);
    first.iter().zip(second).map(|(low, high)| low & 15 | high << 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Element `i` of a block, read as ggml's layouts prescribe.
    fn decode(kind: QuantType, block: &[u8], i: usize) -> f32 {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        let bits = |at: usize, shift: usize, count: u32| f32::from(block[at] >> shift & ((1 << count) - 1));
        match kind {
            QuantType::Q8_0 => half(0) * f32::from(block[2 + i] as i8),
            QuantType::Q5_0 => half(0) * (bits(6 + i % 16, i / 16 * 4, 4) + 16.0 * bits(2 + i / 8, i % 8, 1) - 16.0),
            QuantType::Q6_K => {
                let low = bits(i / 128 * 64 + i % 64, i % 128 / 64 * 4, 4);
                let high = bits(128 + i / 128 * 32 + i % 32, i % 128 / 32 * 2, 2);
                half(208) * f32::from(block[192 + i / 16] as i8) * (low + 16.0 * high - 32.0)
            }
            _ => {
                let group = i / 32;
                let six = |which: usize| match group {
                    0..4 => bits(4 + 4 * which + group, 0, 6),
                    _ => bits(8 + group, 4 * which, 4) + 16.0 * bits(4 * which + group, 6, 2),
                };
                let low = bits(block.len() - 128 + i / 64 * 32 + i % 32, group % 2 * 4, 4);
                let high = if kind == QuantType::Q5_K { bits(16 + i % 32, group, 1) } else { 0.0 };
                half(0) * six(0) * (low + 16.0 * high) - half(2) * six(1)
            }
        }
    }

    #[test]
    fn errors_are_within_those_of_an_even_grid() {
        use QuantType::*;
        let wave = |i: usize| (i as f32 * 12.9898).sin() * (1.0 + (i / 32 % 5) as f32) / 5.0;
        let rows: [[f32; 512]; 5] =
            [array::from_fn(wave), array::from_fn(|i| wave(i).abs() * 6e4), [0.0; 512], [0.5; 512], [-0.5; 512]];
        for (kind, bits) in [(Q8_0, 8), (Q5_0, 5), (Q4_K, 4), (Q5_K, 5), (Q6_K, 6)] {
            let stored = TensorType::Quantised(kind);
            for row in &rows {
                let (bytes, (elements, size)) = (stored.encode(row), stored.block());
                assert_eq!(bytes.len(), row.len() / elements * size);
                let error = |i: usize| decode(kind, &bytes[i / elements * size..][..size], i % elements) - row[i];
                let rms = ((0..row.len()).map(|i| error(i).powi(2)).sum::<f32>() / row.len() as f32).sqrt();
                // Rounding to an even grid over the whole row leaves its spacing over the root of 12.
                let bound = 2.0 * extreme(row).abs() / ((1 << bits) - 1) as f32 / 12f32.sqrt();
                assert!(rms <= bound, "{kind:?}: {rms} is above {bound}");
            }
        }
    }
}
