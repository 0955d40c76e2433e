//! One tensor through an activation, times another: a feed-forward's inner step, and output gates.

mod cpu;

use crate::checker::Checker;
use crate::params::decoder::{ActivationParams, Chunks, Heads};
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
}

impl<'a> GatedActivation<'a> {
    /// `gates` go through `activation`, and `ups` do not.
    pub fn new(activation: Activation, gates: &'a Tensor, ups: &'a Tensor) -> Self {
        Self { kind: activation, gates, ups }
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
    gate: GatedActivation<'a>,
    out: &'a Tensor,
}

impl Op for Forward<'_> {
    const NAME: &'static str = "gated_activation";

    fn operands(&self) -> Operands<'_> {
        let GatedActivation { gates, ups, .. } = self.gate;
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
    gate: GatedActivation<'a>,
    out_gradient: &'a Tensor,
    gradients: [&'a Tensor; 2],
}

impl Op for Backward<'_> {
    const NAME: &'static str = "gated_activation_backward";

    fn operands(&self) -> Operands<'_> {
        let (GatedActivation { gates, ups, .. }, [of_gates, of_ups]) = (self.gate, self.gradients);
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
