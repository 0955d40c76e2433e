//! Problems and tensors for the ops that walk along rows.

use super::{Case, Check, Suite};
use crate::random::Random;
use crate::{DType, Result, Tensor};

impl Suite {
    /// A case of `op` for each of the suite's problems. Small ones run in every float type, the first large one too and
    /// the others in bf16, and drawn ones in a drawn type.
    pub(crate) fn float_cases<P: Copy + std::fmt::Debug + Send + Sync + 'static>(
        self,
        op: &str,
        small: &[P],
        large: &[P],
        draw: impl Fn(&mut Random) -> P,
        run: fn(&mut Check, DType, P) -> Result<()>,
    ) -> Vec<Case> {
        let in_every_type = |&problem| DType::FLOATS.map(|dtype| (dtype, problem));
        let problems: Vec<_> = match self {
            Self::Small => small.iter().flat_map(in_every_type).collect(),
            Self::Large => {
                let others = large[1..].iter().map(|&problem| (DType::BF16, problem));
                in_every_type(&large[0]).into_iter().chain(others).collect()
            }
            Self::Random(seed) => {
                let mut random = Random::new(op.bytes().fold(seed, |seed, byte| seed.rotate_left(7) ^ u64::from(byte)));
                (0..2).map(|_| (random.pick(&DType::FLOATS), draw(&mut random))).collect()
            }
        };
        let case =
            |(dtype, problem)| Case::new(format!("{op} {dtype} {problem:?}"), move |check| run(check, dtype, problem));
        problems.into_iter().map(case).collect()
    }
}

impl Check<'_> {
    /// Random values as a slice of a wider tensor, with NaNs on either side.
    pub fn normal_slice(&mut self, dtype: DType, shape: &[usize], deviation: f64) -> Result<(Tensor, Vec<f64>)> {
        let (tensor, values) = self.normal(dtype, shape, deviation)?;
        Ok((self.relaid(&tensor, 8)?, values))
    }

    /// Indices below `end`, with one in eight at or far past it.
    pub fn indices(&mut self, count: usize, end: usize) -> Vec<u32> {
        let mut draw = |_| match self.random.range(0..8) {
            0 => self.random.pick(&[end as u32, 1 << 31, u32::MAX]),
            _ => self.random.range(0..end) as u32,
        };
        (0..count).map(&mut draw).collect()
    }
}

/// The element-wise sum.
pub(crate) fn added(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}
