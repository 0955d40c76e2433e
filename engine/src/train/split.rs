//! One optimiser and one gradient norm for weights on several devices. The library's serve one device each.

use lanefuse::{Algorithm, DType, Device, GradientNorm, Optimizer, Parameter, Tensor};

use super::optimizer_file::Segment;
use crate::Result;
use crate::formats::Floats;
use crate::model::NamedWeight;

/// Parameters that lie on one device.
pub(super) struct Part {
    pub device: Device,
    pub parameters: Vec<Parameter>,
}

impl Part {
    /// Divides `weights` into runs of neighbours on one device.
    pub fn by_device(weights: &[NamedWeight], parameter: impl Fn(&NamedWeight) -> Parameter) -> Vec<Self> {
        let part = |run: &[NamedWeight]| Self {
            device: run[0].value.device().clone(),
            parameters: run.iter().map(&parameter).collect(),
        };
        weights.chunk_by(|a, b| a.value.device() == b.value.device()).map(part).collect()
    }
}

/// The norm of all gradients together.
pub(super) struct SplitNorm {
    of_parts: Vec<GradientNorm>,
    /// If there are several parts, each has a vector of all their norms on its device. The norm of that is the whole's.
    of_whole: Vec<(Tensor, GradientNorm)>,
}

impl SplitNorm {
    pub fn new(parts: &[Part], max_norm: f32) -> Result<Self> {
        let of_part = |part: &Part| GradientNorm::new(&part.parameters, max_norm);
        let of_parts = parts.iter().map(of_part).collect::<lanefuse::Result<Vec<_>>>()?;
        let of_whole = |part: &Part| {
            let norms = Tensor::zeros(&part.device, DType::F32, &[parts.len()])?;
            Ok((norms.clone(), GradientNorm::new(&[Parameter::new(&norms, &norms)], max_norm)?))
        };
        let of_whole = parts.iter().filter(|_| parts.len() > 1).map(of_whole).collect::<Result<_>>()?;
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
    pub fn new(parts: &[Part], algorithm: Algorithm, seed: u64) -> Result<Self> {
        let of_part = |(part, index): (&Part, u64)| {
            Ok(Optimizer::new(&part.parameters, algorithm)?.seed(seed.wrapping_add(index)))
        };
        parts.iter().zip(0..).map(of_part).collect::<Result<_>>().map(Self)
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

    /// Under each name, the parts' tensors together are the tensor that one optimiser would have. So a
    /// checkpoint does not depend on the split.
    pub fn state(&self) -> Vec<(String, Vec<Segment>)> {
        let mut state = Vec::from_iter(self.0.iter().flat_map(Optimizer::state));
        let names = Vec::from_iter(state.iter().map(|(name, _)| name.clone()));
        // One optimiser lists its state by moment, and within a moment f32 before bf16.
        state.sort_by_key(|(name, tensor)| {
            (name.starts_with("second"), tensor.dtype() == DType::BF16, names.iter().position(|first| first == name))
        });
        let segments = |same: &[(String, Tensor)]| same.iter().map(|(_, tensor)| tensor.clone().into()).collect();
        state.chunk_by(|a, b| a.0 == b.0).map(|same| (same[0].0.clone(), segments(same))).collect()
    }
}
