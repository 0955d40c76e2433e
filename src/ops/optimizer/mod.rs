//! Fused optimisers, each step a few launches however many tensors it updates.

mod adafactor;
mod adamw;
mod norm;
mod parameter;
mod rounding;
mod slices;
mod state;
mod table;

use std::fmt;

pub use adafactor::Adafactor;
pub use adamw::AdamW;
pub use norm::GradientNorm;
pub use parameter::Parameter;
use state::OwnState;
pub use state::StateLayout;

use crate::checker::{Checker, ensure};
use crate::params::optimizer::StepParams;
use crate::random::Random;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Device, Result, Tensor};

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

impl Algorithm {
    /// The tensors of state that a weight of this type and shape takes, for a caller that [keeps them](Parameter::state).
    pub fn state_layout(self, dtype: DType, shape: &[usize]) -> Vec<StateLayout> {
        match self {
            Self::AdamW(options) => options.state_layout(dtype, shape),
            Self::Adafactor(_) => adafactor::state_layout(shape),
        }
    }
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
    own_state: OwnState,
    seed: u64,
    steps: u64,
}

/// An algorithm with its tables, which say where the state is.
enum AlgorithmState {
    AdamW(Box<adamw::AdamWState>),
    Adafactor(Box<adafactor::AdafactorState>),
}

impl Optimizer {
    /// Allocates the state, as zeros, for the parameters that [bring none](Parameter::state). The parameters must be on
    /// one device, and no weight or state may overlap another, or a gradient.
    pub fn new(parameters: &[Parameter], algorithm: impl Into<Algorithm>) -> Result<Self> {
        let (check, algorithm) = (Checker(OptimizerStep::NAME), algorithm.into());
        let device = parameter::check_each(check, parameters)?;
        for (index, parameter) in parameters.iter().enumerate() {
            state::check_callers(check, algorithm, index, parameter)?;
        }
        parameter::check_disjoint(check, parameters)?;
        let mut parameters = parameters.to_vec();
        let own_state = OwnState::share_out(&device, algorithm, &mut parameters)?;
        let state = match algorithm {
            Algorithm::AdamW(options) => {
                AlgorithmState::AdamW(adamw::AdamWState::new(check, &device, &parameters, options)?.into())
            }
            Algorithm::Adafactor(options) => {
                AlgorithmState::Adafactor(adafactor::AdafactorState::new(check, &device, &parameters, options)?.into())
            }
        };
        Ok(Self { device, algorithm, state, own_state, seed: 0, steps: 0 })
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
    /// would be empty is left out. A name never changes its layout. State that a parameter brought is not among them.
    pub fn state(&self) -> Vec<(String, Tensor)> {
        self.own_state.named()
    }
}

impl fmt::Debug for Optimizer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = formatter.debug_struct("Optimizer");
        fields.field("device", &self.device).field("algorithm", &self.algorithm);
        fields.field("seed", &self.seed).field("steps", &self.steps).finish_non_exhaustive()
    }
}

/// One step. The parameters and their state were checked when the optimiser was made.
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
