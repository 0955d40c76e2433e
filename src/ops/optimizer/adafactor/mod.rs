//! Adafactor, whose second moment is the product of a row's and a column's mean square.

mod cpu;

use super::state::padded_product;
use super::table::{Grid, ParameterTable, as_bytes};
use super::{OptimizerStep, Parameter, StateLayout};
use crate::checker::{Checker, ensure};
use crate::params::optimizer::{AdafactorParams, BAND_ROWS, MatrixEntry, STRIP_COLUMNS};
use crate::runtime::Plan;
use crate::{DType, Device, Result, Tensor};

const EPSILON: f32 = 1e-30;
/// The length of the rows into which a vector is cut, so that a long one is shared among blocks.
const VECTOR_ROW: usize = 4096;
/// Kernels count rows and columns in 32 bits.
const MAX_LENGTH: usize = 1 << 30;

/// The options of Adafactor. By default it runs as in transformers' `Trainer`: no momentum, no scaling by the weight's size,
/// a given learning rate, `beta2 = 1 - step^-0.8`, and each parameter's update divided by its root mean square if that is
/// over 1.
///
/// The last two axes are factored, and any before them are batches. The [state](crate::Optimizer::state) is f32:
/// `row_means` and `column_means`. A parameter with fewer than two axes is not factored, and has a column mean for each
/// element and no row means. Give each matrix of a fused weight a [`Parameter`] of its own.
///
/// ```
/// # use lanefuse::{Adafactor, DType, Device, Optimizer, Parameter, Tensor};
/// let device = Device::open("auto")?;
/// let weight = Tensor::zeros(&device, DType::F32, &[2, 2])?;
/// let gradient = Tensor::from_slice(&device, &[2, 2], &[1f32, 2., 3., 4.])?;
///
/// Optimizer::new(&[Parameter::new(&weight, &gradient)], Adafactor::new())?.step(1.0, None)?;
/// assert!((weight.to_vec::<f32>()?[0] + 0.774597).abs() < 1e-5);
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
#[non_exhaustive]
pub struct Adafactor {
    decay_rate: f64,
    clip_threshold: f32,
    least_weight_rms: Option<f32>,
}

impl Adafactor {
    /// The settings above.
    pub fn new() -> Self {
        Self { decay_rate: -0.8, clip_threshold: 1.0, least_weight_rms: None }
    }

    /// The exponent in `beta2 = 1 - step^decay_rate`. It must not be positive.
    pub fn decay_rate(self, decay_rate: f64) -> Self {
        Self { decay_rate, ..self }
    }

    /// An update whose root mean square is larger than this is scaled down to it. It must be positive.
    pub fn clip_threshold(self, clip_threshold: f32) -> Self {
        Self { clip_threshold, ..self }
    }

    /// Makes each step relative to the size of the weight, as the paper and `torch.optim.Adafactor` do. The update is then
    /// multiplied by `min(learning_rate, 1 / sqrt(step)) * max(least_rms, rms(weight))`, where both take 1e-3 for
    /// `least_rms`. Weight decay still goes by the learning rate.
    pub fn relative_step(self, least_rms: impl Into<Option<f32>>) -> Self {
        Self { least_weight_rms: least_rms.into(), ..self }
    }

    fn check(self, check: Checker) -> Result<()> {
        let Self { decay_rate, clip_threshold: threshold, least_weight_rms } = self;
        ensure!(check, (f64::MIN..=0.0).contains(&decay_rate), "the decay rate must be 0 or less, but is {decay_rate}");
        let is_positive = threshold > 0.0;
        ensure!(check, is_positive, "the clip threshold must be positive, but is {threshold}");
        let least = least_weight_rms.unwrap_or(0.0);
        ensure!(check, (0.0..=f32::MAX).contains(&least), "least_rms must be finite and not negative, but is {least}");
        Ok(())
    }

    /// The new gradient's part of the running means, `1 - beta2`.
    fn share(self, step: &OptimizerStep) -> f32 {
        (step.number as f64).powf(self.decay_rate) as f32
    }

    /// What multiplies the update, apart from the weight's size.
    fn step_size(self, step: &OptimizerStep) -> f32 {
        let most = self.least_weight_rms.map_or(f32::INFINITY, |_| (step.number as f32).sqrt().recip());
        step.learning_rate.min(most)
    }
}

impl Default for Adafactor {
    fn default() -> Self {
        Self::new()
    }
}

pub(super) fn state_layout(shape: &[usize]) -> Vec<StateLayout> {
    let [rows, columns] = match shape {
        _ if shape.contains(&0) => [0, 0],
        [batches @ .., rows, columns] => [rows, columns].map(|length| padded_product(batches.iter().chain([length]))),
        _ => [0, padded_product(shape)],
    };
    [("row_means", rows), ("column_means", columns)]
        .map(|(name, len)| StateLayout { name, dtype: DType::F32, len })
        .into()
}

/// How a parameter is factored. A vector has batches of one row, of which the last may be short.
#[derive(Clone, Copy)]
struct Matrices {
    batches: usize,
    rows: usize,
    columns: usize,
    is_vector: bool,
}

impl Matrices {
    fn of(weight: &Tensor) -> Self {
        let count = weight.len();
        if let [.., rows, columns] = *weight.shape() {
            return Self { batches: count / rows / columns, rows, columns, is_vector: false };
        }
        let columns = count.min(VECTOR_ROW);
        Self { batches: count.div_ceil(columns), rows: 1, columns, is_vector: true }
    }
}

pub struct AdafactorState {
    options: Adafactor,
    table: ParameterTable,
    matrices: Vec<Matrices>,
    matrices_on_device: Tensor,
    strips: Grid,
    bands: Grid,
}

impl AdafactorState {
    pub fn new(check: Checker, device: &Device, parameters: &[Parameter], options: Adafactor) -> Result<Self> {
        options.check(check)?;
        let table = ParameterTable::new(device, parameters)?;
        let matrices: Vec<_> = table.entries.iter().map(|entry| Matrices::of(&entry.parameter.weight)).collect();
        let entry = |&Matrices { batches, rows, columns, is_vector }: &Matrices| {
            check.at_most("the length of a factored axis", rows.max(columns), MAX_LENGTH)?;
            let has_row_means = (!is_vector).into();
            Ok(MatrixEntry { batches: batches as i64, has_row_means, rows: rows as i32, columns: columns as i32 })
        };
        let entries = matrices.iter().map(entry).collect::<Result<Vec<_>>>()?;
        let strips = matrices.iter().map(|shape| shape.batches * shape.columns.div_ceil(STRIP_COLUMNS as usize));
        let bands = matrices.iter().map(|shape| shape.batches * shape.rows.div_ceil(BAND_ROWS as usize));
        Ok(Self {
            matrices_on_device: Tensor::from_slice(device, &[size_of_val(&entries[..])], as_bytes(&entries))?,
            strips: table.grid(check, strips)?,
            bands: table.grid(check, bands)?,
            options,
            table,
            matrices,
        })
    }

    pub(super) fn plan(&self, step: &OptimizerStep, plan: &mut Plan) -> Result<()> {
        let (bands, parameters) = (self.bands.blocks, self.matrices.len());
        let Adafactor { clip_threshold, least_weight_rms, .. } = self.options;
        let weight_squares = least_weight_rms.map(|_| plan.scratch(DType::F32, &[bands])).transpose()?;
        let params = AdafactorParams {
            schedule: self.bands.schedule(),
            step: step.params(),
            matrices: self.matrices_on_device.pointer(),
            band_sums: plan.scratch(DType::F32, &[bands, 2])?.pointer(),
            update_scales: plan.scratch(DType::F32, &[parameters])?.pointer(),
            weight_squares: Tensor::pointer_or_null(weight_squares.as_ref()),
            share: self.options.share(step),
            epsilon: EPSILON,
            clip_threshold,
            step_size: self.options.step_size(step),
            least_weight_rms: least_weight_rms.unwrap_or(0.0),
        };
        let by_strips = AdafactorParams { schedule: self.strips.schedule(), ..params };
        plan.launch(plan.kernel("adafactor_columns")?, [self.strips.blocks, 1, 1], by_strips)?;
        plan.launch(plan.kernel("adafactor_rows")?, [bands, 1, 1], params)?;
        if weight_squares.is_some() {
            plan.launch(plan.kernel("adafactor_weights")?, [bands, 1, 1], params)?;
        }
        plan.launch(plan.kernel("adafactor_scales")?, [parameters, 1, 1], params)?;
        plan.launch(plan.kernel("adafactor_apply")?, [bands, 1, 1], params)
    }
}
