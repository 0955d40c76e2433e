//! RMSNorm and its backward pass.

pub(super) mod cpu;

use super::column_sum;
use crate::checker::Checker;
use crate::params::decoder::{Matrix, RmsNormBackwardParams, RmsNormParams};
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// `x / sqrt(mean(x²) + eps) * (offset + weight)` along each row.
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm<'a> {
    /// One for each column.
    pub weight: &'a Tensor,
    /// Is added to the weight in f32. Some models store how far each factor is from 1.
    pub offset: f32,
    /// Keeps a row of zeros finite.
    pub eps: f32,
}

impl RmsNorm<'_> {
    /// `out` may be the same view as `x`.
    pub fn forward(self, x: &Tensor, out: &Tensor) -> Result<()> {
        out.device().run(&Forward { norm: Norm { args: self, x }, addend: None, scale: 1.0, out })
    }

    /// `out = (norm(x) + addend) * scale`. Either may be the same view as `out`.
    pub fn forward_onto(self, x: &Tensor, addend: &Tensor, scale: f32, out: &Tensor) -> Result<()> {
        out.device().run(&Forward { norm: Norm { args: self, x }, addend: Some(addend), scale, out })
    }

    /// Sets `x_gradient`, and adds to `weight_gradient`. `addend`, the residual stream's gradient, is added to
    /// `x_gradient` and may be the same view.
    pub fn backward(
        self,
        x: &Tensor,
        out_gradient: &Tensor,
        addend: Option<&Tensor>,
        x_gradient: &Tensor,
        weight_gradient: Option<&Tensor>,
    ) -> Result<()> {
        x.device().run(&Backward { norm: Norm { args: self, x }, out_gradient, addend, x_gradient, weight_gradient })
    }

    /// The type and the shape of `x`.
    pub(super) fn check(self, check: Checker, x: &Tensor) -> Result<(DType, [usize; 2])> {
        let (dtype, [rows, width]) = (x.dtype(), check.chunked("x", x)?);
        check.chunked_as("weight", self.weight, dtype, [width])?;
        check.not_negative("eps", self.eps)?;
        Ok((dtype, [rows, width]))
    }
}

#[derive(Clone, Copy)]
struct Norm<'a> {
    args: RmsNorm<'a>,
    x: &'a Tensor,
}

struct Forward<'a> {
    norm: Norm<'a>,
    addend: Option<&'a Tensor>,
    scale: f32,
    out: &'a Tensor,
}

impl Op for Forward<'_> {
    const NAME: &'static str = "rms_norm";

    fn operands(&self) -> Operands<'_> {
        let inputs = Operands::default().reads_or_is("x", self.norm.x, self.out).reads("weight", self.norm.args.weight);
        inputs.reads_or_is("addend", self.addend, self.out).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let (dtype, shape) = self.norm.args.check(check, self.norm.x)?;
        check.chunked_as("addend", self.addend, dtype, shape)?;
        check.chunked_as("out", self.out, dtype, shape)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let Norm { args: RmsNorm { weight, offset, eps }, x } = self.norm;
        let params = RmsNormParams {
            x: Matrix::of(x),
            addend: Matrix::of(self.addend),
            out: Matrix::of(self.out),
            weight: weight.pointer(),
            width: weight.len() as i32,
            offset,
            eps,
            scale: self.scale,
        };
        plan.moves([x, self.out].into_iter().chain(self.addend));
        plan.launch(plan.kernel_for(Self::NAME, x.dtype())?, [x.shape()[0], 1, 1], params)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        cpu::forward(self, host);
        Ok(())
    }
}

struct Backward<'a> {
    norm: Norm<'a>,
    out_gradient: &'a Tensor,
    addend: Option<&'a Tensor>,
    x_gradient: &'a Tensor,
    weight_gradient: Option<&'a Tensor>,
}

impl Op for Backward<'_> {
    const NAME: &'static str = "rms_norm_backward";

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .reads("x", self.norm.x)
            .reads("weight", self.norm.args.weight)
            .reads("out_gradient", self.out_gradient)
            .reads_or_is("addend", self.addend, self.x_gradient)
            .writes("x_gradient", self.x_gradient)
            .writes("weight_gradient", self.weight_gradient)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let (dtype, shape) = self.norm.args.check(check, self.norm.x)?;
        check.chunked_as("out_gradient", self.out_gradient, dtype, shape)?;
        check.chunked_as("addend", self.addend, dtype, shape)?;
        check.chunked_as("x_gradient", self.x_gradient, dtype, shape)?;
        check.chunked_as("weight_gradient", self.weight_gradient, dtype, [shape[1]])
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let (Norm { args: RmsNorm { weight, offset, eps }, x }, rows) = (self.norm, self.norm.x.shape()[0]);
        let row_scales = self.weight_gradient.map(|_| plan.scratch(DType::F32, &[rows])).transpose()?;
        let params = RmsNormBackwardParams {
            x: Matrix::of(x),
            out_gradient: Matrix::of(self.out_gradient),
            addend: Matrix::of(self.addend),
            x_gradient: Matrix::of(self.x_gradient),
            weight: weight.pointer(),
            row_scales: Tensor::pointer_or_null(row_scales.as_ref()),
            width: weight.len() as i32,
            offset,
            eps,
        };
        plan.moves([x, self.out_gradient, self.x_gradient].into_iter().chain(self.addend));
        plan.launch(plan.kernel_for(Self::NAME, x.dtype())?, [rows, 1, 1], params)?;
        let Some((sums, row_scales)) = self.weight_gradient.zip(row_scales) else { return Ok(()) };
        column_sum::plan_sums(plan, x, Some((self.out_gradient, &row_scales)), sums)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        cpu::backward(self, host);
        Ok(())
    }
}
