//! AdamW, with moments in the weights' types or in 8 bits.

mod cpu;

use super::state::padded_product;
use super::table::{BLOCK, Grid, ParameterTable};
use super::{OptimizerStep, Parameter, StateLayout};
use crate::checker::{Checker, ensure};
use crate::params::optimizer::{AdamWParams, AdamWRates};
use crate::runtime::Plan;
use crate::{DType, Device, Result};

/// The options of Adam with decoupled weight decay, which computes what `torch.optim.AdamW` does.
///
/// The moments have their weight's type. The [state](crate::Optimizer::state) is `first_moment.f32` and
/// `second_moment.f32` for the f32 parameters, and the same with `.bf16` for the others.
///
/// ```
/// # use lanefuse::{AdamW, DType, Device, Optimizer, Parameter, Tensor};
/// # let device = Device::cpu();
/// # let weight = Tensor::zeros(&device, DType::BF16, &[100, 64])?;
/// # let gradient = Tensor::zeros(&device, DType::BF16, &[100, 64])?;
/// let options = AdamW::new().betas(0.9, 0.95).epsilon(1e-6).eight_bit(true);
/// let optimizer = Optimizer::new(&[Parameter::new(&weight, &gradient)], options)?;
/// let bytes: usize = optimizer.state().iter().map(|(_, tensor)| tensor.len()).sum();
/// assert_eq!(bytes as f32 / weight.len() as f32, 2.03125);
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct AdamW {
    betas: [f32; 2],
    epsilon: f32,
    eight_bit: bool,
}

impl AdamW {
    /// Betas of 0.9 and 0.999, and an epsilon of 1e-8.
    pub fn new() -> Self {
        Self { betas: [0.9, 0.999], epsilon: 1e-8, eight_bit: false }
    }

    /// How much of the first and of the second moment a step keeps: from 0 up to but excluding 1.
    pub fn betas(self, first: f32, second: f32) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// What is added to the root of the second moment. It must be positive.
    pub fn epsilon(self, epsilon: f32) -> Self {
        Self { epsilon, ..self }
    }

    /// Keeps each moment in one byte, and one exponent for each 64 of them. The state is then `first_moment.codes`,
    /// `first_moment.exponents`, and the same for `second_moment`.
    pub fn eight_bit(self, eight_bit: bool) -> Self {
        Self { eight_bit, ..self }
    }

    pub(super) fn state_layout(self, dtype: DType, shape: &[usize]) -> Vec<StateLayout> {
        let len = padded_product(shape);
        let part = |name, dtype, len| StateLayout { name, dtype, len };
        match dtype {
            _ if self.eight_bit => vec![
                part("first_moment.codes", DType::U8, len),
                part("first_moment.exponents", DType::U8, len / BLOCK),
                part("second_moment.codes", DType::U8, len),
                part("second_moment.exponents", DType::U8, len / BLOCK),
            ],
            DType::BF16 => vec![part("first_moment.bf16", dtype, len), part("second_moment.bf16", dtype, len)],
            _ => vec![part("first_moment.f32", DType::F32, len), part("second_moment.f32", DType::F32, len)],
        }
    }

    fn check(self, check: Checker) -> Result<()> {
        let Self { betas, epsilon, .. } = self;
        let are_valid = betas.iter().all(|beta| (0.0..1.0).contains(beta));
        ensure!(check, are_valid, "the betas must be at least 0 and less than 1, but are {betas:?}");
        // A GPU takes a subnormal for zero, and a weight without a gradient would then get 0 / 0.
        ensure!(check, epsilon.is_normal() && epsilon > 0.0, "epsilon must be from 1.2e-38 up, but is {epsilon:e}");
        Ok(())
    }

    fn rates(self, step: u64) -> AdamWRates {
        let Self { betas: [beta1, beta2], epsilon, .. } = self;
        let correction = |beta: f32| 1.0 / (1.0 - f64::from(beta).powf(step as f64));
        let (first_correction, second_correction) = (correction(beta1) as f32, correction(beta2).sqrt() as f32);
        AdamWRates { beta1, beta2, epsilon, first_correction, second_correction }
    }
}

impl Default for AdamW {
    fn default() -> Self {
        Self::new()
    }
}

pub struct AdamWState {
    options: AdamW,
    table: ParameterTable,
    grid: Grid,
}

impl AdamWState {
    pub fn new(check: Checker, device: &Device, parameters: &[Parameter], options: AdamW) -> Result<Self> {
        options.check(check)?;
        let table = ParameterTable::new(device, parameters)?;
        Ok(Self { options, grid: table.grid_of_chunks(check)?, table })
    }

    pub(super) fn plan(&self, step: &OptimizerStep, plan: &mut Plan) -> Result<()> {
        let kernel = plan.kernel(if self.options.eight_bit { "adamw_8bit" } else { "adamw" })?;
        let params =
            AdamWParams { schedule: self.grid.schedule(), step: step.params(), rates: self.options.rates(step.number) };
        plan.launch(kernel, [self.grid.blocks, 1, 1], params)
    }
}
