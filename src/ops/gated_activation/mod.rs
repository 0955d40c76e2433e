//! One tensor through an activation, times another: a feed-forward's inner step, and output gates.

mod cpu;

use super::router::Assignment;
use crate::checker::Checker;
use crate::params::activation::Curve;
use crate::params::decoder::{ActivationParams, Chunks, Heads, Matrix};
use crate::runtime::{Host, Op, Operands, Plan};
use crate::{Result, Tensor};

/// The function that the gates of a [`GatedActivation`] go through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `x * sigmoid(x)`, as in SwiGLU.
    Silu,
    /// GELU in its approximation by tanh, as in GeGLU.
    GeluTanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// gpt-oss's `x * sigmoid(1.702 * x)`, for gates that are cut off at 7. It multiplies `clamp(up, -7, 7) + 1`.
    #[doc(hidden)]
    ClampedSwiglu,
}

impl Activation {
    /// GELU has this form since `(1 + tanh(u)) / 2` is `sigmoid(2u)`.
    pub(super) fn curve(self) -> Curve {
        let root = (8.0 / std::f32::consts::PI).sqrt();
        let silu = Curve { linear: 1.0, cubic: 0.0, limit: f32::INFINITY, up_offset: 0.0, times_x: 1 };
        match self {
            Self::Silu => silu,
            Self::GeluTanh => Curve { linear: root, cubic: root * 0.044_715, ..silu },
            Self::Sigmoid => Curve { times_x: 0, ..silu },
            Self::ClampedSwiglu => Curve { linear: 1.702, limit: 7.0, up_offset: 1.0, ..silu },
        }
    }
}

/// `activation(gates) * ups`, element by element: the inner step of a gated feed-forward.
///
/// All tensors have one float type and one shape, `[rows, width]` or `[tokens, heads, size]`, in
/// [aligned rows](crate#aligned-rows). So the gates and the ups may be the two halves of one product's output.
///
/// ```
/// # use lanefuse::{Activation, DType, Device, GatedActivation, Tensor};
/// let device = Device::open("auto")?;
/// let both = Tensor::from_slice(&device, &[1, 16], [[100f32; 8], [3.; 8]].as_flattened())?;
/// let (gates, ups) = (both.narrow(1, 0, 8)?, both.narrow(1, 8, 8)?);
/// let out = Tensor::empty(&device, DType::F32, &[1, 8])?;
///
/// GatedActivation::new(Activation::Silu, &gates, &ups).run(&out)?;
/// assert!((out.to_vec::<f32>()?[0] - 300.0).abs() < 1e-3);
/// # Ok::<(), lanefuse::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing happens until `run` or `backward`"]
pub struct GatedActivation<'a> {
    kind: Activation,
    gates: &'a Tensor,
    ups: &'a Tensor,
    biases: Option<(&'a Assignment, [&'a Tensor; 2])>,
}

impl<'a> GatedActivation<'a> {
    /// `gates` go through `activation`, and `ups` do not.
    pub fn new(activation: Activation, gates: &'a Tensor, ups: &'a Tensor) -> Self {
        Self { kind: activation, gates, ups, biases: None }
    }

    /// First adds to each of the assignment's rows its expert's biases: those of the gates and those of the ups, each
    /// `[experts, width]`.
    #[doc(hidden)]
    pub fn expert_biases(self, assignment: &'a Assignment, biases: Option<[&'a Tensor; 2]>) -> Self {
        Self { biases: biases.map(|biases| (assignment, biases)), ..self }
    }

    /// Queues the op. `out` may be `ups` itself.
    pub fn run(self, out: &Tensor) -> Result<()> {
        out.device().run(&Forward { gate: self, out })
    }

    /// Overwrites `gradients` with those of the gates and of the ups. They may be the gates and the ups themselves.
    ///
    /// ```
    /// # use lanefuse::{Activation, Device, GatedActivation, Tensor};
    /// # let device = Device::open("auto")?;
    /// let filled = |value: f32| Tensor::from_slice(&device, &[1, 8], &[value; 8]);
    /// let (gates, ups, out_gradient) = (filled(0.)?, filled(3.)?, filled(1.)?);
    ///
    /// GatedActivation::new(Activation::Silu, &gates, &ups).backward(&out_gradient, [&gates, &ups])?;
    /// // At zero, SiLU is zero and has a slope of a half.
    /// assert!((gates.to_vec::<f32>()?[0] - 1.5).abs() < 1e-5 && ups.to_vec::<f32>()?[0] == 0.0);
    /// # Ok::<(), lanefuse::Error>(())
    /// ```
    pub fn backward(self, out_gradient: &Tensor, gradients: [&Tensor; 2]) -> Result<()> {
        self.gates.device().run(&Backward { gate: self, out_gradient, gradients })
    }

    /// The operands that are only ever read.
    fn bias_operands(self) -> Operands<'a> {
        self.biases.map_or_else(Operands::default, |(assignment, [of_gates, of_ups])| {
            let operands = Operands::default().reads("the assignment", &assignment.storage);
            operands.reads("the gates' biases", of_gates).reads("the ups' biases", of_ups)
        })
    }

    fn check(self, check: Checker, others: &[(&str, &Tensor)]) -> Result<()> {
        if let Some((assignment, biases)) = self.biases {
            let (dtype, [_, width]) = (self.gates.dtype(), check.rank("gates", self.gates)?);
            check.is("gates", self.gates, dtype, &[assignment.rows(), width])?;
            biases
                .into_iter()
                .try_for_each(|of| check.chunked_as("the biases", of, dtype, [assignment.experts, width]))?;
        }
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
        let ([tokens, heads, size], (assignment, biases)) =
            ([0, 1, 2].map(|axis| shaped.shape()[axis]), self.biases.unzip());
        let params = ActivationParams {
            gates: view(self.gates)?,
            ups: view(self.ups)?,
            out: view(out)?,
            gates_gradient: view(gradients[0])?,
            ups_gradient: view(gradients[1])?,
            chunks: Chunks::new(tokens * heads, size),
            heads: heads as u32,
            curve: self.kind.curve(),
            row_experts: Tensor::pointer_or_null(assignment.map(|assignment| &assignment.row_experts)),
            gate_biases: Matrix::of(biases.map(|biases| biases[0])),
            up_biases: Matrix::of(biases.map(|biases| biases[1])),
        };
        plan.moves_bytes(out.bytes() * if name.ends_with("backward") { 5 } else { 3 });
        plan.launch(kernel, params.chunks.blocks(kernel), params)
    }
}

struct Forward<'a> {
    gate: GatedActivation<'a>,
    out: &'a Tensor,
}

impl Op for Forward<'_> {
    const NAME: &'static str = "gated_activation";

    fn operands(&self) -> Operands<'_> {
        let GatedActivation { gates, ups, .. } = self.gate;
        self.gate.bias_operands().reads("gates", gates).reads_or_is("ups", ups, self.out).writes("out", self.out)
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
    gate: GatedActivation<'a>,
    out_gradient: &'a Tensor,
    gradients: [&'a Tensor; 2],
}

impl Op for Backward<'_> {
    const NAME: &'static str = "gated_activation_backward";

    fn operands(&self) -> Operands<'_> {
        let (GatedActivation { gates, ups, .. }, [of_gates, of_ups]) = (self.gate, self.gradients);
        let inputs = self.gate.bias_operands().reads_or_is("gates", gates, of_gates).reads_or_is("ups", ups, of_ups);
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
