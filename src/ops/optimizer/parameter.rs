//! What an optimiser updates, and the checks that are made once for all its steps.

use crate::checker::{Checker, ensure};
use crate::{DType, Device, Result, Tensor};

/// A weight and the tensor in which its gradient is found at each step.
///
/// Both are contiguous, of one shape, and both bf16 or both f32. They may be slices of larger buffers, at any offset;
/// those that start on a multiple of 16 bytes are fastest.
///
/// ```
/// # use lanefuse::{DType, Device, Parameter, Tensor};
/// # let device = Device::cpu();
/// let weights = Tensor::zeros(&device, DType::BF16, &[96, 32])?;
/// let gradients = Tensor::zeros(&device, DType::BF16, &[96, 32])?;
/// let query = Parameter::new(&weights.narrow(0, 0, 64)?, &gradients.narrow(0, 0, 64)?).weight_decay(0.01);
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Parameter {
    pub(crate) weight: Tensor,
    pub(crate) gradient: Tensor,
    pub(crate) weight_decay: f32,
}

impl Parameter {
    /// A parameter without weight decay. It shares both tensors' memory.
    pub fn new(weight: &Tensor, gradient: &Tensor) -> Self {
        Self { weight: weight.clone(), gradient: gradient.clone(), weight_decay: 0.0 }
    }

    /// Multiplies the weight by `1 - learning_rate * weight_decay` at each step.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }

    pub(super) fn is_bf16(&self) -> bool {
        self.weight.dtype() == DType::BF16
    }

    fn check(&self, check: Checker, index: usize, device: &Device) -> Result<()> {
        let Self { weight, gradient, weight_decay } = self;
        let name = |part| format!("the {part} of parameter {index}");
        if weight.dtype() == DType::F16 {
            let reason = "has too little range for squared gradients and small updates; train in bf16 or f32";
            return Err(check.unsupported(format!("{} is f16, which {reason}", name("weight"))));
        }
        check.dtype(&name("weight"), weight, &[DType::BF16, DType::F32])?;
        check.is(&name("gradient"), gradient, weight.dtype(), weight.shape())?;
        for (name, tensor) in [(name("weight"), weight), (name("gradient"), gradient)] {
            let (found, wanted) = (tensor.device().name(), device.name());
            let hint = if found == wanted { ", which was opened separately" } else { "" };
            ensure!(check, tensor.device() == device, "{name} is on {found}, but the first is on {wanted}{hint}");
            check.contiguous(&name, tensor)?;
        }
        let is_valid = weight_decay.is_finite() && *weight_decay >= 0.0;
        ensure!(check, is_valid, "{} must be finite and not negative, but is {weight_decay}", name("weight decay"));
        Ok(())
    }
}

/// Checks each parameter, and returns the device that they share.
pub fn check_each(check: Checker, parameters: &[Parameter]) -> Result<Device> {
    ensure!(check, !parameters.is_empty(), "there must be at least one parameter");
    let device = parameters[0].weight.device();
    parameters.iter().enumerate().try_for_each(|(index, parameter)| parameter.check(check, index, device))?;
    Ok(device.clone())
}

/// Refuses a weight that overlaps another or a gradient. Gradients are only read, and may overlap each other.
pub fn check_disjoint(check: Checker, parameters: &[Parameter]) -> Result<()> {
    const PARTS: [&str; 2] = ["weight", "gradient"];
    let mut spans = Vec::new();
    for (index, parameter) in parameters.iter().enumerate().filter(|(_, parameter)| !parameter.weight.is_empty()) {
        for (part, tensor) in [&parameter.weight, &parameter.gradient].into_iter().enumerate() {
            let start = tensor.as_ptr().addr();
            spans.push((start, start + tensor.bytes(), part, index));
        }
    }
    spans.sort_unstable();
    // For each part, the furthest end so far and whose it is.
    let mut furthest = [(0, 0); 2];
    for (start, end, part, index) in spans {
        let must_clear = if PARTS[part] == "weight" { &furthest[..] } else { &furthest[..1] };
        for (&(other_end, other), other_part) in must_clear.iter().zip(PARTS) {
            let part = PARTS[part];
            ensure!(
                check,
                other_end <= start,
                "the {part} of parameter {index} overlaps the {other_part} of parameter {other}"
            );
        }
        furthest[part] = furthest[part].max((end, index));
    }
    Ok(())
}
