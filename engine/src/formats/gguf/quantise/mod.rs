//! Encodes rows of weights in ggml's types.

mod blocks;
mod fit;
mod grid;
mod lanes;

use half::f16;
use lanefuse::internal::{Random, vectorised};
use lanefuse::{DType, QuantType};

use self::fit::BATCH;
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
        matches!(self, Self::Float(_) | Self::Quantised(Q5_0 | Q5_1 | Q8_0 | Q4_K | Q5_K | Q6_K | IQ4_NL))
    }

    /// The bytes of `values`, which fill whole blocks and are within [`limit`](Self::limit).
    pub(crate) fn encode(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::Float(dtype) => dtype.encode(values),
            Self::Quantised(kind) => quantise(kind, values),
        }
    }
}

/// Blocks of small random weights, in any type.
pub(crate) fn random_blocks(kind: QuantType, weights: usize, random: &mut Random) -> Vec<u8> {
    use QuantType::*;
    let mut bytes =
        Vec::from_iter((0..weights / kind.block_elements() * kind.block_bytes()).map(|_| random.bits() as u8));
    // The high byte of an f16 of about 2^-13, of either sign.
    let small = |high: &mut u8| *high = *high & 0x83 | 0x08;
    for block in bytes.chunks_mut(kind.block_bytes()) {
        match kind {
            // A block opens with its step's exponent.
            MXFP4 => block[0] = 120,
            // Only the step is touched, so that a benchmark looks up all of the grid.
            IQ2_XXS | IQ2_XS | IQ2_S | IQ1_S => small(&mut block[1]),
            // The same, where the step's high byte is the top nibbles of these two.
            IQ1_M => (block[53], block[55]) = (block[53] & 0x3f | 0x80, block[55] & 0x8f),
            // Any bits will do for levels. Steps are f16 at even places, so make every such pair small.
            _ => block.iter_mut().skip(1).step_by(2).for_each(small),
        }
    }
    bytes
}

fn quantise(kind: QuantType, values: &[f32]) -> Vec<u8> {
    let bytes = |weights: usize| weights / kind.block_elements() * kind.block_bytes();
    let mut out = Vec::with_capacity(bytes(values.len().next_multiple_of(BATCH)));
    let (batches, rest) = values.as_chunks::<BATCH>();
    batches.iter().for_each(|batch| append_batch(kind, batch, &mut out));
    if !rest.is_empty() {
        // Blocks do not affect each other, so those that fill the batch up are simply cut off again.
        let mut batch = [0.0; BATCH];
        batch[..rest.len()].copy_from_slice(rest);
        append_batch(kind, &batch, &mut out);
        out.truncate(bytes(values.len()));
    }
    out
}

fn append_batch(kind: QuantType, batch: &[f32; BATCH], out: &mut Vec<u8>) {
    vectorised(
        #[inline(always)]
        || match kind {
            QuantType::Q5_0 => blocks::q5_0(batch, out),
            QuantType::Q5_1 => blocks::q5_1(batch, out),
            QuantType::Q8_0 => blocks::q8_0(batch, out),
            QuantType::Q4_K => blocks::k_with_offsets::<4>(batch, out),
            QuantType::Q5_K => blocks::k_with_offsets::<5>(batch, out),
            QuantType::Q6_K => blocks::q6_k(batch, out),
            QuantType::IQ4_NL => blocks::iq4_nl(batch, out),
            _ => unreachable!("no file type of real weights has {kind}"),
        },
    );
}

#[cfg(test)]
mod tests {
    use std::array;

    use lanefuse::{Device, QuantMatrix, Tensor};

    use super::QuantType::*;
    use super::*;

    const BITS: [(QuantType, u32); 7] = [(Q8_0, 8), (Q5_0, 5), (Q5_1, 5), (Q4_K, 4), (Q5_K, 5), (Q6_K, 6), (IQ4_NL, 4)];

    fn wave(i: usize) -> f32 {
        (i as f32 * 12.9898).sin() * (1.0 + (i / 32 % 5) as f32) / 5.0
    }

    /// What the library reads from the blocks of `row`.
    fn round_trip(kind: QuantType, row: &[f32]) -> Vec<f32> {
        let cpu = Device::cpu();
        let values = Tensor::empty(&cpu, DType::F32, &[1, row.len()]).unwrap();
        QuantMatrix::new(&cpu, kind, 1, row.len(), &quantise(kind, row)).unwrap().dequantise(0, &values).unwrap();
        values.to_vec().unwrap()
    }

    #[test]
    fn errors_are_within_those_of_an_even_grid() {
        let limit = f16::MAX.to_f32();
        let rows: [[f32; 512]; 8] = [
            array::from_fn(wave),
            array::from_fn(|i| wave(i).abs() * 6e4),
            array::from_fn(|i| (wave(i) * 2.0 * limit).clamp(-limit, limit)),
            array::from_fn(|i| if i == 70 { 3.0 } else { 0.0 }),
            array::from_fn(|i| wave(i) / 100.0 - 1.0),
            [0.0; 512],
            [0.5; 512],
            [-0.5; 512],
        ];
        for (kind, bits) in BITS {
            for (index, row) in rows.iter().enumerate() {
                let squares = round_trip(kind, row).into_iter().zip(row).map(|(found, value)| (found - value).powi(2));
                let rms = (squares.sum::<f32>() / row.len() as f32).sqrt();
                // Rounding to an even grid over the whole row leaves its spacing over the root of 12.
                let extreme = row.iter().fold(0.0, |most, value| value.abs().max(most));
                let bound = 2.0 * extreme / ((1 << bits) - 1) as f32 / 12f32.sqrt();
                assert!(rms <= bound, "{kind:?}, row {index}: {rms} is above {bound}");
            }
        }
    }

    #[test]
    fn weights_too_small_for_any_step_become_zero() {
        for (kind, _) in BITS {
            for scale in [1e-12, 1e-20, 1e-30, 1e-42] {
                let row: [f32; 256] = array::from_fn(|i| if i % 7 == 0 { 0.0 } else { wave(i) * scale });
                assert_eq!(round_trip(kind, &row), [0.0; 256], "{kind:?} at {scale}");
            }
        }
    }

    #[test]
    fn a_small_block_does_not_depend_on_the_rest_of_its_row() {
        let row: [f32; BATCH + 96] = array::from_fn(wave);
        for kind in [Q8_0, Q5_0, Q5_1, IQ4_NL] {
            assert_eq!(quantise(kind, &row), Vec::from_iter(row.chunks(32).flat_map(|block| quantise(kind, block))));
        }
    }

    #[test]
    fn wide_vectors_change_no_byte() {
        let batch = array::from_fn(wave);
        let mut plain = Vec::new();
        blocks::k_with_offsets::<5>(&batch, &mut plain);
        blocks::q6_k(&batch, &mut plain);
        blocks::iq4_nl(&batch, &mut plain);
        assert_eq!(plain, [Q5_K, Q6_K, IQ4_NL].map(|kind| quantise(kind, &batch)).concat());
    }
}
