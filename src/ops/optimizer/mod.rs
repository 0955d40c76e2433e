//! Fused optimisers, each step a few launches however many tensors it updates.

mod adafactor;
mod adamw;
mod norm;
mod parameter;
mod rounding;
mod slices;
pub(crate) mod table;

use std::fmt;

pub use adafactor::Adafactor;
pub use adamw::AdamW;
pub use norm::GradientNorm;
pub use parameter::Parameter;

use crate::checker::{Checker, ensure};
use crate::params::optimizer::StepParams;
use crate::random::Random;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{Device, Result, Tensor};

/// The algorithm by which an [`Optimizer`] updates. Each algorithm's options convert into it.
///
/// ```
/// # use lanefuse::{Adafactor, AdamW, Algorithm};
/// let short_of_memory = true;
/// let algorithm: Algorithm = if short_of_memory { Adafactor::new().into() } else { AdamW::new().into() };
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Algorithm {
    /// Two moments for each weight.
    AdamW(AdamW),
    /// A mean square for each row and each column.
    Adafactor(Adafactor),
}

impl From<AdamW> for Algorithm {
    fn from(options: AdamW) -> Self {
        Self::AdamW(options)
    }
}

impl From<Adafactor> for Algorithm {
    fn from(options: Adafactor) -> Self {
        Self::Adafactor(options)
    }
}

/// Updates a fixed list of parameters from their gradients, and holds the state that this takes.
///
/// It computes in f32, and rounds bf16 weights and moments stochastically, so that updates too small for bf16 still add
/// up. The result depends only on the inputs, the seed and the step's number.
///
/// ```
/// # use lanefuse::{AdamW, Device, Optimizer, Parameter, Tensor};
/// let device = Device::open("auto")?;
/// let weight = Tensor::from_slice(&device, &[2], &[1f32, 1.])?;
/// let gradient = Tensor::from_slice(&device, &[2], &[3f32, -4.])?;
/// let parameters = [Parameter::new(&weight, &gradient)];
///
/// let mut optimizer = Optimizer::new(&parameters, AdamW::new())?.seed(7);
/// optimizer.step(0.25, None)?;
/// assert!((weight.to_vec::<f32>()?[1] - 1.25).abs() < 1e-5);
///
/// // Another optimiser takes over where this one stopped.
/// let mut resumed = Optimizer::new(&parameters, AdamW::new())?.seed(7);
/// resumed.set_steps(optimizer.steps());
/// for ((_, to), (_, from)) in resumed.state().iter().zip(&optimizer.state()) {
///     to.copy_from(from)?;
/// }
/// # Ok::<(), lanefuse::Error>(())
/// ```
pub struct Optimizer {
    device: Device,
    algorithm: Algorithm,
    state: AlgorithmState,
    seed: u64,
    steps: u64,
}

/// An algorithm with its tables and state.
enum AlgorithmState {
    AdamW(Box<adamw::AdamWState>),
    Adafactor(Box<adafactor::AdafactorState>),
}

impl Optimizer {
    /// Allocates the state, as zeros. The parameters must be on one device, and no weight may overlap another weight or
    /// a gradient.
    pub fn new(parameters: &[Parameter], algorithm: impl Into<Algorithm>) -> Result<Self> {
        let (check, algorithm) = (Checker(OptimizerStep::NAME), algorithm.into());
        let device = parameter::check_each(check, parameters)?;
        parameter::check_disjoint(check, parameters)?;
        let state = match algorithm {
            Algorithm::AdamW(options) => {
                AlgorithmState::AdamW(adamw::AdamWState::new(check, &device, parameters, options)?.into())
            }
            Algorithm::Adafactor(_) => {
                AlgorithmState::Adafactor(adafactor::AdafactorState::new(check, &device, parameters)?.into())
            }
        };
        Ok(Self { device, algorithm, state, seed: 0, steps: 0 })
    }

    /// Seeds the stochastic rounding. The default is 0.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Queues one update of every weight, with the gradients scaled as the last update of `clip` found.
    ///
    /// If that norm is not finite, weights and state stay as they are. The host does not wait to find out, so the step
    /// is counted all the same; [`set_steps`](Self::set_steps) takes it back.
    pub fn step(&mut self, learning_rate: f32, clip: Option<&GradientNorm>) -> Result<()> {
        let number = self.steps.saturating_add(1);
        // Mixed first, so that neighbouring seeds do not give the same noise a step apart.
        let seed = Random::new(self.seed).bits().wrapping_add(number);
        self.device.run(&OptimizerStep {
            state: &self.state,
            number,
            seed,
            learning_rate,
            clip: clip.map(|norm| &norm.clip),
        })?;
        self.steps = number;
        Ok(())
    }

    /// How many steps have been queued.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// Sets that count, on which the averaging and the rounding depend.
    pub fn set_steps(&mut self, steps: u64) {
        self.steps = steps;
    }

    /// Named views of the state, for a checkpoint to read and to write back. With those, the seed and the count of steps,
    /// an optimiser over the same list of parameters goes on to the same bits.
    ///
    /// Each is contiguous, has one axis, and is laid out alike on every device: the parameters follow one another in
    /// order, each padded with zeros to a multiple of 64 values. [`AdamW`] and [`Adafactor`] give the names; one that
    /// would be empty is left out. A name never changes its layout.
    pub fn state(&self) -> Vec<(String, Tensor)> {
        let mut state = match &self.state {
            AlgorithmState::AdamW(state) => state.state(),
            AlgorithmState::Adafactor(state) => state.state(),
        };
        state.retain(|(_, tensor)| !tensor.is_empty());
        state
    }
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = formatter.debug_struct("Optimizer");
        fields.field("device", &self.device).field("algorithm", &self.algorithm);
        fields.field("seed", &self.seed).field("steps", &self.steps).finish_non_exhaustive()
    }
}

/// One step. The parameters were checked when the optimiser was made, and the state was allocated after them.
struct OptimizerStep<'a> {
    state: &'a AlgorithmState,
    /// Counts from 1.
    number: u64,
    seed: u64,
    learning_rate: f32,
    clip: Option<&'a Tensor>,
}

impl OptimizerStep<'_> {
    fn params(&self) -> StepParams {
        StepParams { clip: Tensor::pointer_or_null(self.clip), seed: self.seed, learning_rate: self.learning_rate }
    }

    /// What weight decay leaves of a weight.
    fn kept(&self, parameter: &Parameter) -> f32 {
        1.0 - self.learning_rate * parameter.weight_decay
    }
}

impl Op for OptimizerStep<'_> {
    const NAME: &'static str = "optimizer";

    fn operands(&self) -> Operands<'_> {
        Operands::default().reads("the gradient norm", self.clip)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let rate = self.learning_rate;
        ensure!(
            check,
            rate.is_finite() && rate >= 0.0,
            "the learning rate must be finite and not negative, but is {rate}"
        );
        Ok(())
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        match self.state {
            AlgorithmState::AdamW(state) => state.plan(self, plan),
            AlgorithmState::Adafactor(state) => state.plan(self, plan),
        }
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let clip = self.clip.map_or(1.0, |clip| host.floats(clip)[0]);
        match self.state {
            _ if clip.is_nan() => {}
            AlgorithmState::AdamW(state) => state.cpu(self, clip, host),
            AlgorithmState::Adafactor(state) => state.cpu(self, clip, host),
        }
        Ok(())
    }
}
