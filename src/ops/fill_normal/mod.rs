//! Random weights, made on the device.

use std::sync::LazyLock;

use crate::checker::Checker;
use crate::params::decoder::FillNormalParams;
use crate::runtime::counter_random::random_bits;
use crate::runtime::rowwise::CHUNK;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// Fills a contiguous tensor with normal random numbers around zero. A seed gives the same numbers on every device, but
/// for their rounding.
pub fn fill_normal(out: &Tensor, deviation: f32, seed: u64) -> Result<()> {
    out.device().run(&FillNormal { out, deviation, seed })
}

struct FillNormal<'a> {
    out: &'a Tensor,
    deviation: f32,
    seed: u64,
}

impl Op for FillNormal<'_> {
    const NAME: &'static str = "fill_normal";

    fn operands(&self) -> Operands<'_> {
        Operands::default().writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        check.dtype("out", self.out, &DType::FLOATS)?;
        check.contiguous("out", self.out)?;
        check.not_negative("deviation", self.deviation)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let &Self { out, deviation, seed } = self;
        let kernel = plan.kernel_for(Self::NAME, out.dtype())?;
        let params = FillNormalParams { out: out.pointer(), count: out.len() as u64, seed, deviation };
        plan.launch(kernel, [out.len().div_ceil(kernel.threads * CHUNK), 1, 1], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        // Each factor comes from 16 bits, so tables replace the logarithm and the sine.
        static TABLES: LazyLock<[Vec<f32>; 2]> =
            LazyLock::new(|| [radius, sine].map(|factor| (0..=u16::MAX).map(|bits| factor(bits) as f32).collect()));
        const WIDTH: usize = 4096;
        let ([radii, sines], count) = (&*TABLES, self.out.len());
        let (flat, whole) = (self.out.reshape(&[count])?, count - count % WIDTH);
        let rows = flat.narrow(0, 0, whole)?.unflatten(0, WIDTH)?;
        for (first, part) in [(0, rows), (whole, flat.narrow(0, whole, count - whole)?)] {
            host.write_rows(&part, |row, values| {
                for (value, index) in values.iter_mut().zip(first + row * WIDTH..) {
                    let bits = random_bits(self.seed, index as u64) as usize;
                    *value = self.deviation * radii[bits >> 16] * sines[bits & 0xffff];
                }
            });
        }
        Ok(())
    }
}

fn uniform(bits: u16) -> f64 {
    (f64::from(bits) + 0.5) / 65_536.0
}

pub fn radius(bits: u16) -> f64 {
    (-2.0 * uniform(bits).ln()).sqrt()
}

pub fn sine(bits: u16) -> f64 {
    ((uniform(bits) - 0.5) * std::f64::consts::PI).sin()
}
