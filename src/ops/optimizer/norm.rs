//! The global norm of the gradients, and the factor that clips them.

use std::fmt;

use half::bf16;
use rayon::prelude::*;

use super::Parameter;
use super::parameter::check_each;
use super::rounding::Float;
use super::slices::whole;
use super::table::{CHUNK, Grid, ParameterTable};
use crate::checker::{Checker, ensure};
use crate::params::optimizer::GradientNormParams;
use crate::runtime::host::{dot, vectorised};
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// The Euclidean norm of all of some parameters' gradients together, kept on the device.
///
/// Given to [`Optimizer::step`](crate::Optimizer::step), it scales the gradients by `min(1, max_norm / (norm + 1e-6))` as
/// they are read, with no wait for the host. The gradients themselves stay as they are. If the norm is not finite, that
/// step changes neither weights nor state.
///
/// ```
/// # use lanefuse::{AdamW, Device, GradientNorm, Optimizer, Parameter, Tensor};
/// let device = Device::open("auto")?;
/// let weight = Tensor::from_slice(&device, &[2], &[1f32, 1.])?;
/// let gradient = Tensor::from_slice(&device, &[2], &[3f32, 4.])?;
/// let parameters = [Parameter::new(&weight, &gradient)];
/// let mut optimizer = Optimizer::new(&parameters, AdamW::new())?;
/// let norm = GradientNorm::new(&parameters, 1.0)?;
///
/// norm.update()?;
/// optimizer.step(1e-3, Some(&norm))?;
/// assert!((norm.value()? - 5.0).abs() < 1e-5);
/// # Ok::<(), lanefuse::Error>(())
/// ```
pub struct GradientNorm {
    table: ParameterTable,
    grid: Grid,
    max_norm: f32,
    sums: Tensor,
    norm: Tensor,
    /// Follows `norm` in memory. NaN if the norm is not finite.
    pub(super) clip: Tensor,
}

impl GradientNorm {
    /// A `max_norm` of infinity or of 0 measures the norm without clipping to it. Until the first update the norm is 0.
    pub fn new(parameters: &[Parameter], max_norm: f32) -> Result<Self> {
        let check = Checker(NormUpdate::NAME);
        ensure!(check, (0.0..).contains(&max_norm), "max_norm must be 0 or more, but is {max_norm}");
        let device = check_each(check, parameters)?;
        let table = ParameterTable::new(&device, parameters)?;
        let grid = table.grid_of_chunks(check)?;
        let sums = Tensor::zeros(&device, DType::F32, &[grid.blocks.next_multiple_of(4)])?;
        let results = Tensor::from_slice(&device, &[2], &[0f32, 1.0])?;
        let max_norm = if max_norm == 0.0 { f32::INFINITY } else { max_norm };
        Ok(Self { table, grid, max_norm, sums, norm: results.narrow(0, 0, 1)?, clip: results.narrow(0, 1, 1)? })
    }

    /// Queues the measurement of the gradients as they are now.
    pub fn update(&self) -> Result<()> {
        self.table.device().run(&NormUpdate(self))
    }

    /// Waits for the last update, and gives the norm from before clipping.
    pub fn value(&self) -> Result<f32> {
        Ok(self.norm.to_vec()?[0])
    }
}

impl fmt::Debug for GradientNorm {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("GradientNorm").field("max_norm", &self.max_norm).finish_non_exhaustive()
    }
}

/// The parameters were checked when the norm was made, and nobody else holds what it writes.
struct NormUpdate<'a>(&'a GradientNorm);

impl Op for NormUpdate<'_> {
    const NAME: &'static str = "gradient_norm";

    fn operands(&self) -> Operands<'_> {
        Operands::default()
    }

    fn check(&self, _: Checker) -> Result<()> {
        Ok(())
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let GradientNorm { grid, max_norm, sums, norm, .. } = self.0;
        let params = GradientNormParams {
            schedule: grid.schedule(),
            sums: sums.pointer(),
            norm_and_clip: norm.pointer(),
            quads: (sums.len() / 4) as u32,
            max_norm: *max_norm,
        };
        plan.launch(plan.kernel("gradient_norm_squares")?, [grid.blocks, 1, 1], params)?;
        plan.launch(plan.kernel("gradient_norm_finish")?, [1, 1, 1], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let GradientNorm { table, max_norm, .. } = self.0;
        let squares = table.entries.par_iter().map(|entry| {
            let sum = if entry.parameter.is_bf16() { sum_of_squares::<bf16> } else { sum_of_squares::<f32> };
            sum(host, &entry.parameter.gradient)
        });
        // Through f32, so that it overflows where a GPU's sum does.
        let norm = (squares.collect::<Vec<_>>().iter().fold(0.0, |sum, squares| sum + squares) as f32).sqrt();
        let clip = if norm.is_finite() { (max_norm / (norm + 1e-6)).min(1.0) } else { f32::NAN };
        host.set_floats(&self.0.norm, &[norm]);
        host.set_floats(&self.0.clip, &[clip]);
        Ok(())
    }
}

fn sum_of_squares<T: Float>(host: &Host, gradient: &Tensor) -> f64 {
    // SAFETY: this op holds the lock of the gradient's device, and writes no gradient.
    let gradient = unsafe { whole::<T>(host, gradient) };
    let of_chunk = |values: &mut Vec<f32>, chunk: &[T]| {
        vectorised(
            #[inline(always)]
            || {
                values.clear();
                values.extend(chunk.iter().map(|value| value.widen()));
                f64::from(dot(values, values))
            },
        )
    };
    // Collected first, so that the order of the sum does not depend on the threads.
    gradient.par_chunks(CHUNK).map_init(Vec::new, of_chunk).collect::<Vec<_>>().iter().sum()
}
