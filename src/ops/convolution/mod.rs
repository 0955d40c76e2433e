//! The short causal convolution that comes before a delta rule, and its backward pass.

mod cpu;

use super::column_sum;
use super::spans::Spans;
use crate::catalog::Kernel;
use crate::checker::{Checker, ensure};
use crate::params::recurrent::{ConvolutionBackwardParams, ConvolutionParams, ConvolutionProblem, MAX_TAPS, TokenRows};
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{DType, Result, Tensor};

/// `out[t] = silu(sum(weight[w] * x[t - (width - 1) + w]))` in each channel, within each span.
#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    /// `[tokens, channels]`
    pub x: &'a Tensor,
    /// `[channels, width]`, contiguous, with a width of 1 to 4.
    pub weight: &'a Tensor,
    /// The sequences that the tokens belong to.
    pub spans: &'a Spans,
}

impl Convolution<'_> {
    /// `history` is `[states, width - 1, channels]` in f32: each state's last inputs, oldest first.
    pub fn forward(self, history: Option<&Tensor>, out: &Tensor) -> Result<()> {
        out.device().run(&Forward { problem: self, history, out })
    }

    /// Sets `x_gradient`, and adds to `weight_gradient`. No span may have a state.
    pub fn backward(self, out_gradient: &Tensor, x_gradient: &Tensor, weight_gradient: Option<&Tensor>) -> Result<()> {
        x_gradient.device().run(&Backward { problem: self, out_gradient, x_gradient, weight_gradient })
    }

    fn channels(self) -> usize {
        self.x.shape()[1]
    }

    fn width(self) -> usize {
        self.weight.shape()[1]
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().reads("x", self.x).reads("weight", self.weight).reads("spans", self.spans.on_device())
    }

    pub(super) fn check(self, check: Checker) -> Result<(DType, [usize; 2])> {
        let (dtype, [tokens, channels]) = (self.x.dtype(), check.chunked("x", self.x)?);
        self.spans.check_tokens(check, "x", tokens)?;
        let [_, width] = check.rank("weight", self.weight)?;
        check.is("weight", self.weight, dtype, &[channels, width])?;
        check.contiguous("weight", self.weight)?;
        ensure!(check, width > 0, "weight has no taps");
        check.at_most("the convolution's width", width, MAX_TAPS as usize)?;
        Ok((dtype, [tokens, channels]))
    }

    fn on_device(self, kernel: &Kernel) -> (ConvolutionProblem, [usize; 3]) {
        let (runs, chunks) = self.spans.tables(&self.spans.whole);
        let (x, weight) = (TokenRows::of(self.x), self.weight.pointer());
        (
            ConvolutionProblem {
                runs,
                chunks,
                x,
                weight,
                channels: self.channels() as i32,
                width: self.width() as i32,
            },
            [self.spans.whole.chunks.len(), self.channels().div_ceil(kernel.tile[1]), 1],
        )
    }
}

struct Forward<'a> {
    problem: Convolution<'a>,
    history: Option<&'a Tensor>,
    out: &'a Tensor,
}

impl Op for Forward<'_> {
    const NAME: &'static str = "convolution";

    fn operands(&self) -> Operands<'_> {
        self.problem.operands().writes("history", self.history).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let (dtype, shape) = self.problem.check(check)?;
        self.problem.spans.check_states(check, "history", self.history, [self.problem.width() - 1, shape[1]])?;
        check.chunked_as("out", self.out, dtype, shape)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let kernel = plan.kernel_for(Self::NAME, self.out.dtype())?;
        let ((problem, blocks), history) = (self.problem.on_device(kernel), Tensor::pointer_or_null(self.history));
        plan.moves([self.problem.x, self.out]);
        plan.launch(kernel, blocks, ConvolutionParams { problem, out: TokenRows::of(self.out), history })
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        cpu::forward(self, host)
    }
}

struct Backward<'a> {
    problem: Convolution<'a>,
    out_gradient: &'a Tensor,
    x_gradient: &'a Tensor,
    weight_gradient: Option<&'a Tensor>,
}

impl Backward<'_> {
    fn flat_weight_gradient(&self) -> Result<Option<Tensor>> {
        self.weight_gradient.map(|gradient| gradient.reshape(&[gradient.len()])).transpose()
    }
}

impl Op for Backward<'_> {
    const NAME: &'static str = "convolution_backward";

    fn operands(&self) -> Operands<'_> {
        let operands = self.problem.operands().reads("out_gradient", self.out_gradient);
        operands.writes("x_gradient", self.x_gradient).writes("weight_gradient", self.weight_gradient)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let (dtype, shape) = self.problem.check(check)?;
        self.problem.spans.check_stateless(check)?;
        check.chunked_as("out_gradient", self.out_gradient, dtype, shape)?;
        check.chunked_as("x_gradient", self.x_gradient, dtype, shape)?;
        let Some(gradient) = self.weight_gradient else { return Ok(()) };
        check.is("weight_gradient", gradient, dtype, self.problem.weight.shape())?;
        check.contiguous("weight_gradient", gradient)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let kernel = plan.kernel_for(Self::NAME, self.x_gradient.dtype())?;
        let ((problem, blocks), gradient) = (self.problem.on_device(kernel), self.flat_weight_gradient()?);
        let sums =
            gradient.as_ref().map(|gradient| plan.scratch(DType::F32, &[blocks[0], gradient.len()])).transpose()?;
        let params = ConvolutionBackwardParams {
            problem,
            out_gradient: TokenRows::of(self.out_gradient),
            x_gradient: TokenRows::of(self.x_gradient),
            weight_sums: Tensor::pointer_or_null(sums.as_ref()),
        };
        plan.launch(kernel, blocks, params)?;
        sums.zip(gradient).map_or(Ok(()), |(sums, gradient)| column_sum::plan_sums(plan, &sums, None, &gradient))
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        cpu::backward(self, host)
    }
}
