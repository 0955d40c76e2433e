//! What an optimiser updates, and the checks that are made once for all its steps.

use super::{Algorithm, StateLayout};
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
    /// The caller's. In an optimiser's own list, every parameter has one.
    pub(crate) state: Option<Vec<Tensor>>,
}

impl Parameter {
    /// A parameter without weight decay. It shares both tensors' memory.
    pub fn new(weight: &Tensor, gradient: &Tensor) -> Self {
        Self { weight: weight.clone(), gradient: gradient.clone(), weight_decay: 0.0, state: None }
    }

    /// Multiplies the weight by `1 - learning_rate * weight_decay` at each step.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }

    /// Keeps this parameter's state in the caller's tensors, and not in the optimiser's. They are those of
    /// [`Algorithm::state_layout`], in its order: zeros before the first step, each with one axis and starting on a multiple
    /// of 16 bytes.
    ///
    /// An optimiser is then cheap to make, and waits for nothing. So a framework whose gradients move can make one for
    /// each step.
    ///
    /// ```
    /// # use lanefuse::{AdamW, Algorithm, Device, Optimizer, Parameter, Tensor};
    /// let device = Device::open("auto")?;
    /// let weight = Tensor::from_slice(&device, &[2], &[1f32, 1.])?;
    /// let algorithm = Algorithm::from(AdamW::new());
    /// let layout = algorithm.state_layout(weight.dtype(), weight.shape());
    /// let state = layout.iter().map(|part| Tensor::zeros(&device, part.dtype, &[part.len]));
    /// let state = state.collect::<Result<Vec<_>, _>>()?;
    ///
    /// for steps in 0..2 {
    ///     let gradient = Tensor::from_slice(&device, &[2], &[1f32, -1.])?;
    ///     let mut optimizer = Optimizer::new(&[Parameter::new(&weight, &gradient).state(&state)], algorithm)?;
    ///     optimizer.set_steps(steps);
    ///     optimizer.step(0.25, None)?;
    /// }
    /// assert!((state[0].to_vec::<f32>()?[0] - 0.19).abs() < 1e-6); // The first moment.
    /// # Ok::<(), lanefuse::Error>(())
    /// ```
    #[must_use]
    pub fn state(self, tensors: &[Tensor]) -> Self {
        Self { state: Some(tensors.into()), ..self }
    }

    /// One tensor of the state, by its `StatePart`.
    pub(super) fn state_part(&self, part: u32) -> &Tensor {
        &self.state.as_ref().expect("an optimiser gives every parameter its state")[part as usize]
    }

    pub(super) fn layout(&self, algorithm: Algorithm) -> Vec<StateLayout> {
        algorithm.state_layout(self.weight.dtype(), self.weight.shape())
    }

    pub(super) fn is_bf16(&self) -> bool {
        self.weight.dtype() == DType::BF16
    }

    fn check(&self, check: Checker, index: usize, device: &Device) -> Result<()> {
        let Self { weight, gradient, weight_decay, .. } = self;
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

/// Refuses a weight or a state that overlaps anything else. Gradients are only read, and may overlap each other.
pub fn check_disjoint(check: Checker, parameters: &[Parameter]) -> Result<()> {
    let mut spans = Vec::new();
    for (index, Parameter { weight, gradient, state, .. }) in parameters.iter().enumerate() {
        let state = state.iter().flatten().map(|tensor| ("state", tensor));
        for (part, tensor) in [("weight", weight), ("gradient", gradient)].into_iter().chain(state) {
            let start = tensor.as_ptr().addr();
            spans.extend((!tensor.is_empty()).then_some((start, start + tensor.bytes(), part, index)));
        }
    }
    spans.sort_by_key(|&(start, end, ..)| (start, end));
    // The furthest end so far and whose it is, among what is written and among the gradients.
    let mut furthest = [(0, "", 0); 2];
    for (start, end, part, index) in spans {
        let is_gradient = part == "gradient";
        for &(other_end, other_part, other) in if is_gradient { &furthest[..1] } else { &furthest[..] } {
            ensure!(
                check,
                other_end <= start,
                "the {part} of parameter {index} overlaps the {other_part} of parameter {other}"
            );
        }
        let own = &mut furthest[usize::from(is_gradient)];
        *own = (*own).max((end, part, index));
    }
    Ok(())
}
