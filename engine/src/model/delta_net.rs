//! A gated delta net: a short convolution, the delta rule, and a norm of each head under a gate.
//!
//! One product gives the convolution's input, the gate `z`, and the rule's `b` and `a`, which stay side by side.

use lanefuse::internal::NormedInput;
use lanefuse::internal::ops::{Convolution, DeltaGradients, DeltaHeads, DeltaNetStep, DeltaRule};
use lanefuse::{Activation, GatedActivation, RmsNorm, Tensor};

use super::builder::Builder;
use super::linear::{self, Linear};
use super::pass::Pass;
use super::tensors::empty_like;
use super::weight::Weight;
use crate::Result;
use crate::architecture::DeltaNetShape;
use crate::architecture::WeightRole::{self, *};

pub struct DeltaNet {
    layer: usize,
    heads: DeltaHeads,
    input: Linear,
    /// `[channels, width]`
    filter: Weight,
    a_log: Weight,
    dt_bias: Weight,
    norm: Weight,
    eps: f32,
    output: Linear,
}

pub struct Record {
    input: linear::Record,
    projected: Tensor,
    /// The queries, keys and values, after the convolution.
    qkv: Tensor,
    mixed: Tensor,
    output: linear::Record,
}

/// Views of the product's output, or of its gradient.
struct Parts {
    unfiltered: Tensor,
    z: Tensor,
    gates: Tensor,
}

impl DeltaNet {
    pub fn new(builder: &mut Builder, layer: usize, shape: &DeltaNetShape) -> Result<Self> {
        let &DeltaNetShape { key_heads, value_heads, key_dim, value_dim, tiled_output, .. } = shape;
        let (config, heads) = (builder.config, DeltaHeads { key_heads, value_heads, key_dim, value_dim });
        heads.check()?;
        let input =
            Linear::new(builder, layer, &[DeltaQkv, DeltaGate, DeltaBeta, DeltaAlpha, DeltaQkvGate, DeltaBetaAlpha])?;
        let output = Linear::new(builder, layer, &[DeltaOutput])?;
        let mut weight = |role: WeightRole| builder.weight(&[role.in_layer(layer)]);
        Ok(Self {
            layer,
            heads,
            input,
            filter: weight(DeltaConvolution)?.view(|filter| filter.select(1, 0))?,
            a_log: weight(DeltaDecay)?,
            dt_bias: weight(DeltaTimeBias)?,
            norm: weight(DeltaNorm)?,
            eps: config.norm_eps,
            output: if tiled_output { output.with_tiled_input(key_heads, value_heads) } else { output },
        })
    }

    pub fn forward(&self, input: NormedInput, residual: Option<&Tensor>, pass: &Pass) -> Result<(Tensor, Record)> {
        let (projected, input) = self.input.forward_normed(input, pass)?;
        let (parts, (history, memory)) = (self.parts(&projected)?, pass.states(self.layer).unzip());
        let (qkv, mixed) =
            (empty_like(&projected, parts.unfiltered.shape())?, empty_like(&projected, parts.z.shape())?);
        let step = DeltaNetStep {
            rule: self.rule(&parts.unfiltered, &parts, pass),
            filter: &self.filter.value,
            z: &parts.z,
            norm_weight: &self.norm.value,
            eps: self.eps,
        };
        let gated = if let Some((history, memory)) = history.zip(memory).filter(|_| step.can_run()) {
            // Only inference has states, and it never looks at the record.
            step.run(history, memory, &mixed)?;
            mixed.clone()
        } else {
            self.convolution(&parts, pass).forward(history, &qkv)?;
            self.rule(&qkv, &parts, pass).forward(memory, &mixed)?;
            let gated = self.normed(&mixed)?;
            GatedActivation::new(Activation::Silu, &parts.z, &gated).run(&gated)?;
            gated
        };
        let (stream, output) = self.output.forward(gated, pass, residual)?;
        Ok((stream, Record { input, projected, qkv, mixed, output }))
    }

    pub fn backward(&self, record: Record, output_gradient: &Tensor, pass: &Pass) -> Result<Tensor> {
        let Record { input, projected, qkv, mixed, output } = record;
        let gated_gradient = self.output.backward(output, output_gradient)?;
        let gradient = linear::aligned_rows(&projected, projected.shape()[1])?;
        let (parts, of) = (self.parts(&projected)?, self.parts(&gradient)?);
        let mixed_gradient = self.gated_norm_backward(mixed, [&parts.z, &of.z], gated_gradient)?;
        let qkv_gradient = empty_like(&qkv, qkv.shape())?;
        let weights = self.a_log.gradient.as_ref().zip(self.dt_bias.gradient.as_ref());
        let gradients = DeltaGradients { qkv: &qkv_gradient, gates: &of.gates, weights };
        self.rule(&qkv, &parts, pass).backward(&mixed_gradient, gradients)?;
        self.convolution(&parts, pass).backward(&qkv_gradient, &of.unfiltered, self.filter.gradient.as_ref())?;
        self.input.backward(input, &gradient)
    }

    /// Sets the gradient of `z`, and returns that of `mixed` in the memory of `gradient`.
    fn gated_norm_backward(&self, mixed: Tensor, [z, of_z]: [&Tensor; 2], gradient: Tensor) -> Result<Tensor> {
        let normed = self.normed(&mixed)?;
        GatedActivation::new(Activation::Silu, z, &normed).backward(&gradient, [of_z, &normed])?;
        let (input, of_normed, of_input) = (self.by_head(&mixed)?, self.by_head(&normed)?, self.by_head(&gradient)?);
        self.norm(&input).backward(&of_normed, &of_input, self.norm.gradient.as_ref())?;
        Ok(gradient)
    }

    fn normed(&self, mixed: &Tensor) -> Result<Tensor> {
        let normed = empty_like(mixed, mixed.shape())?;
        self.norm(&self.by_head(mixed)?).run(&self.by_head(&normed)?)?;
        Ok(normed)
    }

    /// With a row for each head of each token.
    fn by_head(&self, values: &Tensor) -> Result<Tensor> {
        Ok(values.reshape(&[values.len() / self.heads.value_dim, self.heads.value_dim])?)
    }

    fn parts(&self, projected: &Tensor) -> Result<Parts> {
        let (channels, values) = (self.heads.channels(), self.heads.value_width());
        Ok(Parts {
            unfiltered: projected.narrow(1, 0, channels)?,
            z: projected.narrow(1, channels, values)?,
            gates: projected.narrow(1, channels + values, 2 * self.heads.value_heads)?,
        })
    }

    fn convolution<'a>(&'a self, parts: &'a Parts, pass: &'a Pass) -> Convolution<'a> {
        Convolution { x: &parts.unfiltered, weight: &self.filter.value, spans: &pass.spans }
    }

    fn rule<'a>(&'a self, qkv: &'a Tensor, parts: &'a Parts, pass: &'a Pass) -> DeltaRule<'a> {
        let (a_log, dt_bias) = (&self.a_log.value, &self.dt_bias.value);
        DeltaRule { heads: self.heads, qkv, gates: &parts.gates, a_log, dt_bias, spans: &pass.spans }
    }

    /// Unlike the model's other norms, this one has no offset.
    fn norm<'a>(&'a self, heads: &'a Tensor) -> RmsNorm<'a> {
        RmsNorm::new(heads, &self.norm.value, self.eps)
    }
}
