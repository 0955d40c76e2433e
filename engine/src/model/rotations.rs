//! RoPE's table: each position's cosines, then its sines.

use lanefuse::internal::is_dry;
use lanefuse::{DType, Device, Tensor};
use rayon::prelude::*;

use crate::Result;
use crate::architecture::Rope;

/// The angles are rounded to f32 before their sines are taken, as in transformers.
pub fn table(device: &Device, rope: &Rope, positions: usize) -> Result<Tensor> {
    let shape = [positions, rope.width];
    if is_dry(device) {
        return Ok(Tensor::empty(device, DType::F32, &shape)?);
    }
    let (frequencies, mut values) = (rope.frequencies(), vec![0f32; positions * rope.width]);
    values.par_chunks_mut(rope.width).enumerate().for_each(|(position, row)| {
        let (cosines, sines) = row.split_at_mut(frequencies.len());
        for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(&frequencies) {
            (*sine, *cosine) = (position as f32 * frequency).sin_cos();
        }
    });
    Ok(Tensor::from_slice(device, &shape, &values)?)
}
