//! Rotary position embedding.

mod cpu;
mod normed;

pub use normed::NormedRope;
use normed::{Backward, MAX_HEAD_SIZE};
use rayon::prelude::*;

use crate::checker::{Checker, ensure};
use crate::dtype::as_bytes;
use crate::{DType, Device, Result, Tensor};

const CHECK: Checker = Checker("rope");

/// Rotary position embedding (RoPE): turns pairs of each head's elements by angles that grow with the token's position.
///
/// As in transformers, elements `i` and `i + rotated / 2` form a pair, and those from `rotated` on pass through. Heads are
/// `[tokens, heads, size]` of a float type, in [aligned rows](crate#aligned-rows). `rotated` and `size` are multiples of
/// 16, up to 512. Queries and keys that lie side by side can go through in one call.
///
/// ```
/// # use lanefuse::{Device, Rope, Tensor};
/// let device = Device::open("auto")?;
/// let table = Rope::table(&device, 1024, 16, 10_000.0)?;
/// let positions = Tensor::from_slice(&device, &[1], &[2u32])?;
/// let heads = Tensor::from_slice(&device, &[1, 1, 16], [[1f32; 8], [0.; 8]].as_flattened())?;
///
/// let rope = Rope::new(&table, &positions);
/// rope.run(&heads, &heads)?;
/// // The first pair turns by one radian for each position.
/// assert!((heads.to_vec::<f32>()?[8] - 2f32.sin()).abs() < 1e-5);
/// // The backward pass turns it back.
/// rope.backward(&heads, &heads)?;
/// assert!(heads.to_vec::<f32>()?[8].abs() < 1e-5);
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run` or `backward`"]
pub struct Rope<'a> {
    table: &'a Tensor,
    positions: &'a Tensor,
}

impl<'a> Rope<'a> {
    /// `table` is `[positions, rotated]` of f32, as [`Rope::table`] makes it: each row is `rotated / 2` cosines, and then
    /// as many sines. `positions` is `[tokens]` of u32, and contiguous. A position past the table counts as its last.
    pub fn new(table: &'a Tensor, positions: &'a Tensor) -> Self {
        Self { table, positions }
    }

    /// The table for positions from 0 up to `positions`, in which pair `i` has the frequency `theta^(-2i / rotated)`. One
    /// table serves all layers and steps.
    pub fn table(device: &Device, positions: usize, rotated: usize, theta: f32) -> Result<Tensor> {
        CHECK.positive("theta", theta)?;
        ensure!(CHECK, rotated.is_multiple_of(2), "the rotated elements come in pairs, but are {rotated}");
        CHECK.at_most("the number of rotated elements", rotated, MAX_HEAD_SIZE)?;
        let frequency = |pair: usize| theta.powf((2 * pair) as f32 / rotated as f32).recip();
        Self::table_from_frequencies(device, positions, &Vec::from_iter((0..rotated / 2).map(frequency)))
    }

    /// The same for any other frequencies, such as Llama 3's: the angle that each pair turns by from one position to the
    /// next. The angles are rounded to f32 before their sines are taken, as in transformers.
    pub fn table_from_frequencies(device: &Device, positions: usize, frequencies: &[f32]) -> Result<Tensor> {
        ensure!(CHECK, frequencies.iter().all(|frequency| frequency.is_finite()), "the frequencies must be finite");
        let rotated = 2 * frequencies.len();
        let table = Tensor::empty(device, DType::F32, &[positions, rotated])?;
        if device.is_dry() || table.is_empty() {
            return Ok(table);
        }
        let mut values = vec![0f32; table.len()];
        values.par_chunks_mut(rotated).enumerate().for_each(|(position, row)| {
            let (cosines, sines) = row.split_at_mut(frequencies.len());
            for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
                (*sine, *cosine) = (position as f32 * frequency).sin_cos();
            }
        });
        table.write_bytes(as_bytes(&values))?;
        Ok(table)
    }

    /// Queues the rotation of `x`. `out` is like `x`, and may be `x` itself.
    pub fn run(self, x: &Tensor, out: &Tensor) -> Result<()> {
        self.without_norms().forward(x, out)
    }

    /// Overwrites `x_gradient`, which is like `out_gradient` and may be `out_gradient` itself.
    pub fn backward(self, out_gradient: &Tensor, x_gradient: &Tensor) -> Result<()> {
        let rope = self.without_norms();
        x_gradient.device().run(&Backward { rope, x: None, out_gradient, gradient: x_gradient, norm_gradients: None })
    }

    /// Only the norms tell queries from keys.
    fn without_norms(self) -> NormedRope<'a> {
        let Self { table, positions } = self;
        NormedRope { table, positions, query_heads: 0, norms: None, norm_offset: 0.0, eps: 0.0 }
    }
}
