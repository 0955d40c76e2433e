//! RMSNorm and its backward pass.

pub(super) mod cpu;

use super::column_sum;
use crate::checker::{Checker, ensure};
use crate::params::decoder::{Matrix, RmsNormBackwardParams, RmsNormParams};
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// RMSNorm: `x / sqrt(mean(x²) + eps) * weight` along each row, computed in f32 and rounded once.
///
/// `x` is `[rows, width]` and `weight` is `[width]`. All tensors have one float type, and
/// [aligned rows](crate#aligned-rows).
///
/// ```
/// # use lanefuse::{DType, Device, RmsNorm, Tensor};
/// let device = Device::open("auto")?;
/// let x = Tensor::from_slice(&device, &[1, 8], &[-5f32; 8])?;
/// let weight = Tensor::from_slice(&device, &[8], &[2f32; 8])?;
/// let out = Tensor::empty(&device, DType::F32, &[1, 8])?;
///
/// RmsNorm::new(&x, &weight, 1e-6).run(&out)?;
/// assert!((out.to_vec::<f32>()?[0] + 2.0).abs() < 1e-5);
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run`, `backward` or `backward_adding`"]
pub struct RmsNorm<'a> {
    layer: RmsNormLayer<'a>,
    x: &'a Tensor,
}

impl<'a> RmsNorm<'a> {
    /// The norm of each row of `x`. A positive `eps` keeps a row of zeros finite.
    pub fn new(x: &'a Tensor, weight: &'a Tensor, eps: f32) -> Self {
        RmsNormLayer { weight, offset: 0.0, eps }.of(x)
    }

    /// Multiplies by `offset + weight`, which is summed in f32. Gemma's norms have an offset of 1.
    pub fn weight_offset(self, offset: f32) -> Self {
        Self { layer: RmsNormLayer { offset, ..self.layer }, ..self }
    }

    /// Queues the norm. `out` has `x`'s shape, and may be `x` itself.
    pub fn run(self, out: &Tensor) -> Result<()> {
        out.device().run(&Forward { norm: self, addend: None, scale: 1.0, out })
    }

    /// Overwrites `x_gradient`, and adds to `weight_gradient`. It needs nothing from [`run`](Self::run).
    ///
    /// ```
    /// # use lanefuse::{DType, Device, RmsNorm, Tensor};
    /// # let device = Device::open("auto")?;
    /// let ones = Tensor::from_slice(&device, &[3, 8], &[1f32; 24])?;
    /// let zeros = |shape| Tensor::zeros(&device, DType::F32, shape);
    /// let (weight, x_gradient, weight_gradient) = (ones.select(0, 0)?, zeros(&[3, 8])?, zeros(&[8])?);
    ///
    /// RmsNorm::new(&ones, &weight, 1e-6).backward(&ones, &x_gradient, Some(&weight_gradient))?;
    /// // Making a row longer changes nothing, and the weight's gradient sums over the three rows.
    /// assert!(x_gradient.to_vec::<f32>()?[0].abs() < 1e-5);
    /// assert!((weight_gradient.to_vec::<f32>()?[0] - 3.0).abs() < 1e-5);
    /// # Ok::<(), lanefuse::Error>(())
    /// ```
    pub fn backward(self, out_gradient: &Tensor, x_gradient: &Tensor, weight_gradient: Option<&Tensor>) -> Result<()> {
        self.x.device().run(&Backward { norm: self, out_gradient, addend: None, x_gradient, weight_gradient })
    }

    /// As [`backward`](Self::backward), but adds to `x_gradient` too. Where `x` is a residual stream, that already holds
    /// the gradient which went around the sublayer.
    pub fn backward_adding(
        self,
        out_gradient: &Tensor,
        x_gradient: &Tensor,
        weight_gradient: Option<&Tensor>,
    ) -> Result<()> {
        let addend = Some(x_gradient);
        self.x.device().run(&Backward { norm: self, out_gradient, addend, x_gradient, weight_gradient })
    }

    /// `out = (norm(x) + addend) * scale`. Either may be the same view as `out`.
    pub(crate) fn run_onto(self, addend: &Tensor, scale: f32, out: &Tensor) -> Result<()> {
        out.device().run(&Forward { norm: self, addend: Some(addend), scale, out })
    }
}

/// An [`RmsNorm`] without its input, for the ops that fuse one.
#[derive(Clone, Copy, Debug)]
pub struct RmsNormLayer<'a> {
    /// One for each column.
    pub weight: &'a Tensor,
    /// Is added to the weight in f32.
    pub offset: f32,
    /// Keeps a row of zeros finite.
    pub eps: f32,
}

impl<'a> RmsNormLayer<'a> {
    /// The norm of `x`.
    pub fn of(self, x: &'a Tensor) -> RmsNorm<'a> {
        RmsNorm { layer: self, x }
    }

    /// The type and the shape of `x`.
    pub(super) fn check(self, check: Checker, x: &Tensor) -> Result<(DType, [usize; 2])> {
        let (dtype, [rows, width]) = (x.dtype(), check.chunked("x", x)?);
        check.chunked_as("weight", self.weight, dtype, [width])?;
        check.not_negative("eps", self.eps)?;
        ensure!(check, self.offset.is_finite(), "the weight's offset must be finite, but is {}", self.offset);
        Ok((dtype, [rows, width]))
    }
}

struct Forward<'a> {
    norm: RmsNorm<'a>,
    addend: Option<&'a Tensor>,
    scale: f32,
    out: &'a Tensor,
}

impl Op for Forward<'_> {
    const NAME: &'static str = "rms_norm";

    fn operands(&self) -> Operands<'_> {
        let inputs =
            Operands::default().reads_or_is("x", self.norm.x, self.out).reads("weight", self.norm.layer.weight);
        inputs.reads_or_is("addend", self.addend, self.out).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let (dtype, shape) = self.norm.layer.check(check, self.norm.x)?;
        check.chunked_as("addend", self.addend, dtype, shape)?;
        check.chunked_as("out", self.out, dtype, shape)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let RmsNorm { layer: RmsNormLayer { weight, offset, eps }, x } = self.norm;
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
    norm: RmsNorm<'a>,
    out_gradient: &'a Tensor,
    /// `x_gradient` itself, if that is added to.
    addend: Option<&'a Tensor>,
    x_gradient: &'a Tensor,
    weight_gradient: Option<&'a Tensor>,
}

impl Op for Backward<'_> {
    const NAME: &'static str = "rms_norm_backward";

    fn operands(&self) -> Operands<'_> {
        Operands::default()
            .reads("x", self.norm.x)
            .reads("weight", self.norm.layer.weight)
            .reads("out_gradient", self.out_gradient)
            .writes("x_gradient", self.x_gradient)
            .writes("weight_gradient", self.weight_gradient)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let (dtype, shape) = self.norm.layer.check(check, self.norm.x)?;
        check.chunked_as("out_gradient", self.out_gradient, dtype, shape)?;
        check.chunked_as("x_gradient", self.x_gradient, dtype, shape)?;
        check.chunked_as("weight_gradient", self.weight_gradient, dtype, [shape[1]])
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let (RmsNorm { layer: RmsNormLayer { weight, offset, eps }, x }, rows) = (self.norm, self.norm.x.shape()[0]);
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
