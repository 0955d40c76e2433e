//! One optimiser and one gradient norm for weights on several devices. The library's serve one device each.

use lanefuse::{Algorithm, DType, GradientNorm, Optimizer, Parameter, Tensor};

use crate::Result;
use crate::formats::Floats;
use crate::model::NamedWeight;

/// Divides `weights` into parts, each of neighbours on one device.
fn parts(weights: &[NamedWeight]) -> impl Iterator<Item = &[NamedWeight]> {
    weights.chunk_by(|a, b| a.value.device() == b.value.device())
}

/// The norm of all gradients together.
pub(super) struct SplitNorm {
    of_parts: Vec<GradientNorm>,
    /// If there are several parts, each has a vector of all their norms on its device. The norm of that is the whole's.
    of_whole: Vec<(Tensor, GradientNorm)>,
}

impl SplitNorm {
    pub fn new(weights: &[NamedWeight], parameter: impl Fn(&NamedWeight) -> Parameter, max_norm: f32) -> Result<Self> {
        let of_part = |part: &[NamedWeight]| GradientNorm::new(&Vec::from_iter(part.iter().map(&parameter)), max_norm);
        let of_parts = parts(weights).map(of_part).collect::<lanefuse::Result<Vec<_>>>()?;
        let of_whole = |part: &[NamedWeight]| {
            let norms = Tensor::zeros(part[0].value.device(), DType::F32, &[of_parts.len()])?;
            Ok((norms.clone(), GradientNorm::new(&[Parameter::new(&norms, &norms)], max_norm)?))
        };
        let of_whole = parts(weights).filter(|_| of_parts.len() > 1).map(of_whole).collect::<Result<_>>()?;
        Ok(Self { of_parts, of_whole })
    }

    /// Measures the gradients as they are now. With several parts, the host waits for each.
    pub fn update(&self) -> Result<()> {
        self.of_parts.iter().try_for_each(GradientNorm::update)?;
        if self.of_whole.is_empty() {
            return Ok(());
        }
        let values = self.of_parts.iter().map(GradientNorm::value).collect::<lanefuse::Result<Vec<_>>>()?;
        for (norms, norm) in &self.of_whole {
            norms.write_bytes(&DType::F32.encode(&values))?;
            norm.update()?;
        }
        Ok(())
    }

    /// From before clipping.
    pub fn value(&self) -> Result<f32> {
        Ok(self.on_device_of(0).value()?)
    }

    fn on_device_of(&self, part: usize) -> &GradientNorm {
        self.of_whole.get(part).map_or(&self.of_parts[part], |(_, norm)| norm)
    }
}

/// An optimiser for each part.
pub(super) struct SplitOptimizer(Vec<Optimizer>);

impl SplitOptimizer {
    pub fn new(
        weights: &[NamedWeight],
        parameter: impl Fn(&NamedWeight) -> Parameter,
        algorithm: Algorithm,
        seed: u64,
    ) -> Result<Self> {
        let of_part = |(part, index): (&[NamedWeight], u64)| {
            Ok(Optimizer::new(&Vec::from_iter(part.iter().map(&parameter)), algorithm)?.seed(seed.wrapping_add(index)))
        };
        parts(weights).zip(0..).map(of_part).collect::<Result<_>>().map(Self)
    }

    /// `norm` must be of the same weights.
    pub fn step(&mut self, rate: f32, norm: &SplitNorm) -> Result<()> {
        let mut parts = self.0.iter_mut().enumerate();
        Ok(parts.try_for_each(|(part, optimizer)| optimizer.step(rate, Some(norm.on_device_of(part))))?)
    }

    pub fn steps(&self) -> u64 {
        self.0[0].steps()
    }

    pub fn set_steps(&mut self, steps: u64) {
        self.0.iter_mut().for_each(|optimizer| optimizer.set_steps(steps));
    }

    /// The parts' tensors of one name follow each other, and together they are the tensor that one optimiser would have.
    /// So a checkpoint does not depend on the split.
    pub fn state(&self) -> Vec<(String, Tensor)> {
        let mut state = Vec::from_iter(self.0.iter().flat_map(Optimizer::state));
        let names = Vec::from_iter(state.iter().map(|(name, _)| name.clone()));
        // One optimiser lists its state by moment, and within a moment f32 before bf16.
        state.sort_by_key(|(name, tensor)| {
            (name.starts_with("second"), tensor.dtype() == DType::BF16, names.iter().position(|first| first == name))
        });
        state
    }
}
