//! One tensor through an activation, times another: a feed-forward's inner step, and output gates.

mod cpu;

use crate::checker::Checker;
use crate::params::decoder::{ActivationParams, Chunks, Heads};
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{Result, Tensor};

/// The function that the gates go through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU in its approximation by tanh.
    GeluTanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
}

/// `sigmoid(linear * x + cubic * x³)`, or `x` times that.
#[derive(Clone, Copy)]
pub(super) struct Curve {
    pub linear: f32,
    pub cubic: f32,
    pub times_x: bool,
}

impl Activation {
    /// GELU has this form since `(1 + tanh(u)) / 2` is `sigmoid(2u)`.
    pub(super) fn curve(self) -> Curve {
        let root = (8.0 / std::f32::consts::PI).sqrt();
        let (linear, cubic) = if self == Self::GeluTanh { (root, root * 0.044_715) } else { (1.0, 0.0) };
        Curve { linear, cubic, times_x: self != Self::Sigmoid }
    }
}

/// `out = activation(gates) * ups`. All are `[rows, width]`, or all `[tokens, heads, size]`. `out` may be `ups`.
pub fn gated_activation(kind: Activation, gates: &Tensor, ups: &Tensor, out: &Tensor) -> Result<()> {
    out.device().run(&Forward { gate: Gate { kind, gates, ups }, out })
}

/// Sets the gradients of the gates and of the ups. Each may be the same view as what it is the gradient of.
pub fn gated_activation_backward(
    kind: Activation,
    [gates, ups]: [&Tensor; 2],
    out_gradient: &Tensor,
    gradients: [&Tensor; 2],
) -> Result<()> {
    gates.device().run(&Backward { gate: Gate { kind, gates, ups }, out_gradient, gradients })
}

#[derive(Clone, Copy)]
struct Gate<'a> {
    kind: Activation,
    gates: &'a Tensor,
    ups: &'a Tensor,
}

impl Gate<'_> {
    fn check(self, check: Checker, others: &[(&str, &Tensor)]) -> Result<()> {
        [("gates", self.gates), ("ups", self.ups)].iter().chain(others).try_for_each(|&(name, tensor)| {
            check.is(name, tensor, self.gates.dtype(), self.gates.shape())?;
            match tensor.shape().len() {
                3 => check.chunked::<3>(name, tensor).map(drop),
                _ => check.chunked::<2>(name, tensor).map(drop),
            }
        })
    }

    /// The forward kernel does not look at the gradients.
    fn launch(self, plan: &mut Plan, name: &str, out: &Tensor, gradients: [&Tensor; 2]) -> Result<()> {
        let view = |tensor: &Tensor| tensor.with_rank(3).map(|tensor| Heads::of(&tensor));
        let (kernel, shaped) = (plan.kernel_for(name, out.dtype())?, out.with_rank(3)?);
        let ([tokens, heads, size], curve) = ([0, 1, 2].map(|axis| shaped.shape()[axis]), self.kind.curve());
        let params = ActivationParams {
            gates: view(self.gates)?,
            ups: view(self.ups)?,
            out: view(out)?,
            gates_gradient: view(gradients[0])?,
            ups_gradient: view(gradients[1])?,
            chunks: Chunks::new(tokens * heads, size),
            heads: heads as u32,
            linear: curve.linear,
            cubic: curve.cubic,
            times_x: curve.times_x.into(),
        };
        plan.moves_bytes(out.bytes() * if name.ends_with("backward") { 5 } else { 3 });
        plan.launch(kernel, params.chunks.blocks(kernel), params)
    }
}

struct Forward<'a> {
    gate: Gate<'a>,
    out: &'a Tensor,
}

impl Op for Forward<'_> {
    const NAME: &'static str = "gated_activation";

    fn operands(&self) -> Operands<'_> {
        let Gate { gates, ups, .. } = self.gate;
        Operands::default().reads("gates", gates).reads_or_is("ups", ups, self.out).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        self.gate.check(check, &[("out", self.out)])
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        self.gate.launch(plan, Self::NAME, self.out, [self.out; 2])
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        cpu::forward(self, host);
        Ok(())
    }
}

struct Backward<'a> {
    gate: Gate<'a>,
    out_gradient: &'a Tensor,
    gradients: [&'a Tensor; 2],
}

impl Op for Backward<'_> {
    const NAME: &'static str = "gated_activation_backward";

    fn operands(&self) -> Operands<'_> {
        let (Gate { gates, ups, .. }, [of_gates, of_ups]) = (self.gate, self.gradients);
        let inputs = Operands::default().reads_or_is("gates", gates, of_gates).reads_or_is("ups", ups, of_ups);
        inputs
            .reads("out_gradient", self.out_gradient)
            .writes("the gates' gradient", of_gates)
            .writes("the ups' gradient", of_ups)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let [of_gates, of_ups] = self.gradients;
        let others =
            [("out_gradient", self.out_gradient), ("the gates' gradient", of_gates), ("the ups' gradient", of_ups)];
        self.gate.check(check, &others)
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        self.gate.launch(plan, Self::NAME, self.out_gradient, self.gradients)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        cpu::backward(self, host);
        Ok(())
    }
}
