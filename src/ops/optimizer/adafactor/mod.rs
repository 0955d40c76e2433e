//! Adafactor, whose second moment is the product of a row's and a column's mean square.

mod cpu;

use super::table::{BumpAllocator, Grid, ParameterTable, as_bytes};
use super::{OptimizerStep, Parameter};
use crate::checker::Checker;
use crate::params::optimizer::{AdafactorParams, BAND_ROWS, MatrixEntry, STRIP_COLUMNS};
use crate::runtime::Plan;
use crate::{DType, Device, Result, Tensor};

const EPSILON: f32 = 1e-30;
/// The length of the rows into which a vector is cut, so that a long one is shared among blocks.
const VECTOR_ROW: usize = 4096;
/// Kernels count rows and columns in 32 bits.
const MAX_LENGTH: usize = 1 << 30;

/// The options of Adafactor as transformers' `Trainer` runs it: no momentum, no scaling by the weight's size, a given
/// learning rate, `beta2 = 1 - step^-0.8`, and each parameter's update divided by its root mean square if that is over 1.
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
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
#[non_exhaustive]
pub struct Adafactor {}

impl Adafactor {
    /// The settings above.
    pub fn new() -> Self {
        Self {}
    }
}

/// How a parameter is factored. A vector has batches of one row, of which the last may be short.
#[derive(Clone, Copy)]
struct Matrices {
    batches: usize,
    rows: usize,
    columns: usize,
    /// `None` for a vector.
    row_state: Option<usize>,
}

pub struct AdafactorState {
    table: ParameterTable,
    matrices: Vec<Matrices>,
    matrices_on_device: Tensor,
    strips: Grid,
    bands: Grid,
    row_means: Tensor,
    column_means: Tensor,
}

impl AdafactorState {
    pub fn new(check: Checker, device: &Device, parameters: &[Parameter]) -> Result<Self> {
        let (mut matrices, mut row_cursor, mut column_cursor) =
            (Vec::new(), BumpAllocator::default(), BumpAllocator::default());
        let table = ParameterTable::new(device, parameters, |parameter| {
            let count = parameter.weight.len();
            if let [.., rows, columns] = *parameter.weight.shape() {
                let row_state = Some(row_cursor.take(count / columns));
                matrices.push(Matrices { batches: count / rows / columns, rows, columns, row_state });
                column_cursor.take(count / rows)
            } else {
                let columns = count.min(VECTOR_ROW);
                matrices.push(Matrices { batches: count.div_ceil(columns), rows: 1, columns, row_state: None });
                column_cursor.take(count)
            }
        })?;
        let entry = |&Matrices { batches, rows, columns, row_state }: &Matrices| {
            check.at_most("the length of a factored axis", rows.max(columns), MAX_LENGTH)?;
            let row_state = row_state.map_or(-1, |start| start as i64);
            Ok(MatrixEntry { batches: batches as i64, row_state, rows: rows as i32, columns: columns as i32 })
        };
        let entries = matrices.iter().map(entry).collect::<Result<Vec<_>>>()?;
        let strips = matrices.iter().map(|shape| shape.batches * shape.columns.div_ceil(STRIP_COLUMNS as usize));
        let bands = matrices.iter().map(|shape| shape.batches * shape.rows.div_ceil(BAND_ROWS as usize));
        Ok(Self {
            matrices_on_device: Tensor::from_slice(device, &[size_of_val(&entries[..])], as_bytes(&entries))?,
            strips: table.grid(check, strips)?,
            bands: table.grid(check, bands)?,
            row_means: Tensor::zeros(device, DType::F32, &[row_cursor.0])?,
            column_means: Tensor::zeros(device, DType::F32, &[column_cursor.0])?,
            table,
            matrices,
        })
    }

    pub fn state(&self) -> Vec<(String, Tensor)> {
        vec![("row_means".into(), self.row_means.clone()), ("column_means".into(), self.column_means.clone())]
    }

    pub(super) fn plan(&self, step: &OptimizerStep, plan: &mut Plan) -> Result<()> {
        let (bands, parameters) = (self.bands.blocks, self.matrices.len());
        let params = AdafactorParams {
            schedule: self.bands.schedule(),
            step: step.params(),
            matrices: self.matrices_on_device.pointer(),
            row_means: self.row_means.pointer(),
            column_means: self.column_means.pointer(),
            band_sums: plan.scratch(DType::F32, &[bands, 2])?.pointer(),
            update_scales: plan.scratch(DType::F32, &[parameters])?.pointer(),
            share: share(step.number),
            epsilon: EPSILON,
        };
        let by_strips = AdafactorParams { schedule: self.strips.schedule(), ..params };
        plan.launch(plan.kernel("adafactor_columns")?, [self.strips.blocks, 1, 1], by_strips)?;
        plan.launch(plan.kernel("adafactor_rows")?, [bands, 1, 1], params)?;
        plan.launch(plan.kernel("adafactor_scales")?, [parameters, 1, 1], params)?;
        plan.launch(plan.kernel("adafactor_apply")?, [bands, 1, 1], params)
    }
}

/// The new gradient's part of the running means, `1 - beta2`.
fn share(step: u64) -> f32 {
    (step as f64).powf(-0.8) as f32
}
