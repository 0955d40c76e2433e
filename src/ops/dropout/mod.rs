//! Dropout with a mask that is recomputed, not stored.

use crate::checker::{Checker, ensure};
use crate::params::decoder::{Chunks, DropoutParams, Matrix};
use crate::runtime::counter_random::random_bits;
use crate::runtime::host::vectorised;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{Result, Tensor};

/// Sets `out` to `x * keep / (1 - probability)`, or adds that to it. `out` may be the same view as `x`.
///
/// The mask depends on `seed`, `first_row + row` and the column alone, and is the same on every device, so the backward
/// pass is the same call. Its rate is the multiple of 1/65,536 nearest to `probability`.
pub fn dropout(x: &Tensor, probability: f32, seed: u64, first_row: u64, accumulate: bool, out: &Tensor) -> Result<()> {
    out.device().run(&Dropout { x, probability, seed, first_row, accumulate, out })
}

struct Dropout<'a> {
    x: &'a Tensor,
    probability: f32,
    seed: u64,
    first_row: u64,
    accumulate: bool,
    out: &'a Tensor,
}

impl Dropout<'_> {
    /// An element is kept, and multiplied by the scale, if its 16 random bits reach the threshold.
    fn threshold_and_scale(&self) -> (u32, f32) {
        ((self.probability * 65_536.0).round() as u32, 1.0 / (1.0 - self.probability))
    }
}

impl Op for Dropout<'_> {
    const NAME: &'static str = "dropout";

    fn operands(&self) -> Operands<'_> {
        Operands::default().reads_or_is("x", self.x, self.out).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let probability = self.probability;
        ensure!(
            check,
            (0.0..1.0).contains(&probability),
            "probability must be at least 0 and below 1, but is {probability}"
        );
        check.chunked_as("out", self.out, self.x.dtype(), check.chunked::<2>("x", self.x)?)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let (kernel, chunks) = (plan.kernel_for(Self::NAME, self.x.dtype())?, Chunks::of(self.x));
        let (&Self { seed, first_row, .. }, (threshold, scale)) = (self, self.threshold_and_scale());
        let (x, out, accumulate) = (Matrix::of(self.x), Matrix::of(self.out), self.accumulate.into());
        let params = DropoutParams { x, out, seed, first_row, chunks, threshold, scale, accumulate };
        plan.moves([self.x, self.out]);
        plan.launch(kernel, chunks.blocks(kernel), params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let (x, before) = (host.rows(self.x), host.rows(self.out));
        let (seed, (threshold, scale)) = (self.seed, self.threshold_and_scale());
        host.write_rows(self.out, |row, values| {
            x.read(row, values);
            let (pairs, first) = (values.as_chunks_mut::<2>().0, self.first_row.wrapping_add(row as u64) << 24);
            vectorised(
                #[inline(always)]
                move || {
                    // A mask, since a branch would keep the loop from being vectorised.
                    let keep = |value: f32, bits| {
                        f32::from_bits((value * scale).to_bits() & u32::from(bits >= threshold).wrapping_neg())
                    };
                    for (index, pair) in pairs.iter_mut().enumerate() {
                        let bits = random_bits(seed, first | index as u64);
                        *pair = [keep(pair[0], bits & 0xffff), keep(pair[1], bits >> 16)];
                    }
                },
            );
            if self.accumulate {
                values.iter_mut().zip(before.get(row)).for_each(|(value, before)| *value += before);
            }
        });
        Ok(())
    }
}
