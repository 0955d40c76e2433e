//! Sums over rows, which is what the gradients of biases and norms are.

use rayon::prelude::*;

use crate::checker::Checker;
use crate::params::decoder::{ColumnSumParams, Matrix};
use crate::runtime::maths::add;
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// Adds the sum of the rows of `x` to `sums`: a bias's gradient. It sums in f32, in a fixed order, and rounds once.
pub fn column_sum(x: &Tensor, sums: &Tensor) -> Result<()> {
    sums.device().run(&ColumnSum { x, sums })
}

struct ColumnSum<'a> {
    x: &'a Tensor,
    sums: &'a Tensor,
}

impl Op for ColumnSum<'_> {
    const NAME: &'static str = "column_sum";

    fn operands(&self) -> Operands<'_> {
        Operands::default().reads("x", self.x).writes("sums", self.sums)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let [_, width] = check.chunked("x", self.x)?;
        check.chunked_as("sums", self.sums, self.x.dtype(), [width])
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        plan_sums(plan, self.x, None, self.sums)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let x = host.rows(self.x);
        add_on_cpu(host, x.count, self.sums, |row, terms| x.read(row, terms));
        Ok(())
    }
}

/// Adds the rows of `x`, which is f32 or has the type of `sums`. With `weights`, a matrix like `x` and an f32 for each
/// row, every element is multiplied by both first.
pub(super) fn plan_sums(plan: &mut Plan, x: &Tensor, weights: Option<(&Tensor, &Tensor)>, sums: &Tensor) -> Result<()> {
    let kernel = plan.kernel_for(ColumnSum::NAME, sums.dtype())?;
    let (rows, width) = (x.shape()[0], x.shape()[1]);
    let (stripes, (factors, row_scales)) = (rows.div_ceil(kernel.tile[0]), weights.unzip());
    let stripe_sums = (stripes > 1).then(|| plan.scratch(DType::F32, &[stripes, width])).transpose()?;
    let params = ColumnSumParams {
        x: Matrix::of(x),
        factors: Matrix::of(factors),
        row_scales: Tensor::pointer_or_null(row_scales),
        stripe_sums: Tensor::pointer_or_null(stripe_sums.as_ref()),
        sums: sums.pointer(),
        rows: rows as i32,
        width: width as i32,
        x_is_f32: (x.dtype() == DType::F32).into(),
    };
    plan.launch(kernel, [stripes, width.div_ceil(kernel.tile[1]), 1], params)?;
    stripe_sums.map_or(Ok(()), |stripe_sums| plan_sums(plan, &stripe_sums, None, sums))
}

/// Adds to `sums` the terms that `fill` sets for each of `rows` rows, in an order that no number of threads changes.
pub(super) fn add_on_cpu(host: &Host, rows: usize, sums: &Tensor, fill: impl Fn(usize, &mut [f32]) + Sync) {
    const STRIPE: usize = 128;
    let width = sums.len();
    let sum_stripe = |first: usize| {
        let (mut sums, mut terms) = (vec![0.0; width], vec![0.0; width]);
        for row in first..rows.min(first + STRIPE) {
            fill(row, &mut terms);
            add(&mut sums, &terms);
        }
        sums
    };
    let stripes: Vec<_> = (0..rows).into_par_iter().step_by(STRIPE).map(sum_stripe).collect();
    let mut total = host.floats(sums);
    stripes.iter().for_each(|stripe| add(&mut total, stripe));
    host.set_floats(sums, &total);
}
