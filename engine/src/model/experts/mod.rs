//! A mixture of experts: each token's few routed experts, weighted by a router, and perhaps a shared one behind a gate.

pub mod beside_dense;
mod biases;
mod routed;

use lanefuse::internal::ops::RmsNormLayer;
use lanefuse::internal::{ExpertLayer, ExpertOptions, Router, Routing};
use lanefuse::{DType, Matmul, Tensor};

pub use self::beside_dense::BesideDense;
use self::routed::Routed;
use super::builder::Builder;
use super::feed_forward::{self, Dense};
use super::pass::Pass;
use super::tensors::empty_like;
use super::weight::Weight;
use crate::Result;
use crate::architecture::{ExpertsShape, WeightRole};

pub struct Experts {
    router: Router,
    /// A row for each expert, and below them the shared expert's gate.
    logits: Weight,
    logit_bias: Option<Weight>,
    routed: Routed,
    shared: Option<Dense>,
}

/// A norm and the experts after it, as the few launches of a decoding step.
pub struct Fused<'a> {
    pub layer: ExpertLayer<'a>,
    options: ExpertOptions<'a>,
}

impl Fused<'_> {
    pub fn decode(&self, input: &Tensor, residual: Option<&Tensor>, out: &Tensor) -> Result<()> {
        Ok(self.layer.decode(&self.options, input, residual, out)?)
    }
}

pub struct Record {
    /// Only if the weights are trained.
    input: Option<Tensor>,
    routing: Routing,
    routed: routed::Record,
    /// The routed experts' outputs. The router's gradient needs them, and the shared expert's too.
    rows: Tensor,
    shared: Option<(Tensor, feed_forward::Record)>,
}

impl Experts {
    pub fn new(builder: &mut Builder, layer: usize, shape: ExpertsShape) -> Result<Self> {
        let ExpertsShape { count, chosen, normalise, shared_width, .. } = shape;
        let router = Router { experts: count, chosen, normalise, shared: shared_width.is_some() };
        let gates = [WeightRole::Router, WeightRole::SharedRouter].map(|role| role.in_layer(layer));
        let (gate_up, down) = ([WeightRole::SharedGate, WeightRole::SharedUp], WeightRole::SharedDown);
        Ok(Self {
            router,
            logits: builder.weight(&gates[..1 + usize::from(router.shared)])?,
            logit_bias: shape.biased.then(|| builder.weight(&[gates[0].bias()])).transpose()?,
            routed: Routed::new(builder, layer, shape)?,
            shared: shared_width.map(|_| Dense::new(builder, layer, &gate_up, down, shape.activation)).transpose()?,
        })
    }

    /// With the norm before it, if every expert is quantised, on the device, and has no adapter in `pass`.
    pub fn quantised<'a>(&'a self, norm: RmsNormLayer<'a>, pass: &Pass) -> Option<Fused<'a>> {
        let shared = if let Some(shared) = &self.shared { Some(shared.quantised(pass)?) } else { None };
        let layer = ExpertLayer {
            norm,
            router: self.router,
            router_weights: &self.logits.value,
            routed: self.routed.quantised()?,
            shared,
        };
        let router_bias = self.logit_bias.as_ref().map(|bias| &bias.value);
        Some(Fused { layer, options: ExpertOptions { router_bias, ..self.routed.options() } })
    }

    pub fn record(&self, input: Tensor, pass: &Pass) -> Result<Record> {
        let logits = Tensor::empty(input.device(), DType::F32, &[input.shape()[0], self.router.logits()])?;
        let (weights, bias) = (self.logits.value.t()?, self.logit_bias.iter().map(|bias| &bias.value));
        bias.fold(Matmul::new(&input, &weights), Matmul::bias).run(&logits)?;
        let routing =
            self.routed.options().down_biases.into_iter().fold(self.router.route(&logits)?, Routing::with_biases);
        // In this order, the device works on the shared expert while the host works on the others.
        let job = self.routed.prepare(&input, routing.assignment())?;
        let through_shared = |shared: &Dense| -> Result<_> {
            let mut record = shared.record_shared(input.clone(), pass)?;
            let output = shared.output(&record, None)?;
            record.keep_for_backward();
            Ok((output, record))
        };
        let shared = self.shared.as_ref().map(through_shared).transpose()?;
        let (rows, routed) = self.routed.forward(job, input.device(), pass)?;
        Ok(Record { input: self.logits.gradient.is_some().then_some(input), routing, routed, rows, shared })
    }

    pub fn output(&self, record: &Record, residual: Option<&Tensor>) -> Result<Tensor> {
        let Record { routing, rows, shared, .. } = record;
        let output = empty_like(rows, &[rows.shape()[0] / self.router.chosen, rows.shape()[1]])?;
        routing.combine(rows, shared.as_ref().map(|(output, _)| output), residual, &output)?;
        Ok(output)
    }

    pub fn backward(&self, record: Record, output_gradient: &Tensor) -> Result<Tensor> {
        // The experts' outputs are overwritten with their own gradients.
        let Record { input, routing, routed, rows, shared } = record;
        let logit_gradient = empty_like(output_gradient, &[output_gradient.shape()[0], self.router.logits()])?;
        routing.combine_backward(output_gradient, &rows, shared.as_ref().map(|(output, _)| output), &logit_gradient)?;
        input.map_or(Ok(()), |input| self.logits.add_gradient(&logit_gradient, &input, 1.0))?;
        self.logit_bias.iter().try_for_each(|bias| bias.add_rows_to_gradient(&logit_gradient))?;

        let through_router = Matmul::new(&logit_gradient, &self.logits.value);
        let gradient = empty_like(output_gradient, output_gradient.shape())?;
        match self.shared.as_ref().zip(shared) {
            Some((expert, (own, record))) => through_router.addend(&expert.backward(record, &own)?).run(&gradient)?,
            None => through_router.run(&gradient)?,
        }
        routing.assignment().sum(&self.routed.backward(routed, rows)?, Some(&gradient), &gradient)?;
        Ok(gradient)
    }
}
