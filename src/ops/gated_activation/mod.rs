//! The gated activation of a feed-forward layer, and its backward pass.

pub mod cases;
mod reference;

use super::check::{Checker, Operands};
use super::host::vectorised;
use super::maths::exp;
use super::{Host, Op, Plan};
use crate::params::decoder::{ActivationParams, Chunks, Matrix};
use crate::{Result, Tensor};

/// The function that the gates go through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU in its approximation by tanh.
    GeluTanh,
}

impl Activation {
    /// Each is `x * sigmoid(linear * x + cubic * x³)`, since `(1 + tanh(u)) / 2` is `sigmoid(2u)`.
    fn coefficients(self) -> [f32; 2] {
        let root = (8.0 / std::f32::consts::PI).sqrt();
        match self {
            Self::Silu => [1.0, 0.0],
            Self::GeluTanh => [root, root * 0.044_715],
        }
    }
}

/// `out = activation(gates) * ups`, where each row of `gate_up` is the gates and then the ups.
pub fn gated_activation(kind: Activation, gate_up: &Tensor, out: &Tensor) -> Result<()> {
    out.device().run(&Forward { kind, gate_up, out })
}

/// Sets `gate_up_gradient`, which may be the same view as `gate_up`.
pub fn gated_activation_backward(
    kind: Activation,
    gate_up: &Tensor,
    out_gradient: &Tensor,
    gate_up_gradient: &Tensor,
) -> Result<()> {
    gate_up.device().run(&Backward { kind, gate_up, out_gradient, gate_up_gradient })
}

fn launch(
    plan: &mut Plan,
    name: &str,
    kind: Activation,
    [gate_up, out]: [&Tensor; 2],
    gradient: Option<&Tensor>,
) -> Result<()> {
    let (kernel, chunks, [linear, cubic]) = (plan.kernel_for(name, out.dtype())?, Chunks::of(out), kind.coefficients());
    let (gate_up, out, gate_up_gradient) = (Matrix::of(gate_up), Matrix::of(out), Matrix::of(gradient));
    plan.launch(
        kernel,
        chunks.blocks(kernel),
        ActivationParams { gate_up, out, gate_up_gradient, chunks, linear, cubic },
    )
}

/// The activation and its slope.
#[inline(always)]
fn activate(gate: f32, [linear, cubic]: [f32; 2]) -> (f32, f32) {
    // The sigmoid is 0 or 1 long before this bound, which keeps the cube finite.
    let x = gate.clamp(-1e4, 1e4);
    let cubic = cubic * x * x;
    let sigmoid = 1.0 / (1.0 + exp(-x * (linear + cubic)));
    (gate * sigmoid, sigmoid + sigmoid * (1.0 - sigmoid) * x * (linear + 3.0 * cubic))
}

struct Forward<'a> {
    kind: Activation,
    gate_up: &'a Tensor,
    out: &'a Tensor,
}

impl Op for Forward<'_> {
    const NAME: &'static str = "gated_activation";

    fn operands(&self) -> Operands<'_> {
        Operands::default().reads("gate_up", self.gate_up).writes("out", self.out)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let [rows, width] = check.chunked("out", self.out)?;
        check.chunked_as("gate_up", self.gate_up, self.out.dtype(), [rows, 2 * width])
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        launch(plan, Self::NAME, self.kind, [self.gate_up, self.out], None)
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let (gate_up, coefficients) = (host.rows(self.gate_up), self.kind.coefficients());
        host.write_rows(self.out, |row, out| {
            let gate_up = gate_up.get(row);
            let (gates, ups) = gate_up.split_at(out.len());
            vectorised(
                #[inline(always)]
                move || {
                    for i in 0..out.len().min(gates.len()).min(ups.len()) {
                        out[i] = activate(gates[i], coefficients).0 * ups[i];
                    }
                },
            );
        });
        Ok(())
    }
}

struct Backward<'a> {
    kind: Activation,
    gate_up: &'a Tensor,
    out_gradient: &'a Tensor,
    gate_up_gradient: &'a Tensor,
}

impl Op for Backward<'_> {
    const NAME: &'static str = "gated_activation_backward";

    fn operands(&self) -> Operands<'_> {
        let inputs = Operands::default().reads_or_is("gate_up", self.gate_up, self.gate_up_gradient);
        inputs.reads("out_gradient", self.out_gradient).writes("gate_up_gradient", self.gate_up_gradient)
    }

    fn check(&self, check: Checker) -> Result<()> {
        let (dtype, [rows, width]) = (self.out_gradient.dtype(), check.chunked("out_gradient", self.out_gradient)?);
        check.chunked_as("gate_up", self.gate_up, dtype, [rows, 2 * width])?;
        check.chunked_as("gate_up_gradient", self.gate_up_gradient, dtype, [rows, 2 * width])
    }

    fn plan(&self, plan: &mut Plan) -> Result<()> {
        launch(plan, Self::NAME, self.kind, [self.gate_up, self.out_gradient], Some(self.gate_up_gradient))
    }

    fn cpu(&self, host: &Host) -> Result<()> {
        let (gate_up, out_gradient) = (host.rows(self.gate_up), host.rows(self.out_gradient));
        let coefficients = self.kind.coefficients();
        host.write_rows(self.gate_up_gradient, |row, values| {
            gate_up.read(row, values);
            let ((gates, ups), gradient) = (values.split_at_mut(out_gradient.width), out_gradient.get(row));
            vectorised(
                #[inline(always)]
                move || {
                    for i in 0..gradient.len().min(gates.len()).min(ups.len()) {
                        let (value, slope) = activate(gates[i], coefficients);
                        (gates[i], ups[i]) = (gradient[i] * slope * ups[i], gradient[i] * value);
                    }
                },
            );
        });
        Ok(())
    }
}
