//! Experts beside a dense feed-forward: `norm(dense(norm(x))) + norm(experts(norm(x)))`. The router has a norm of its own,
//! and each expert's output has a scale.

use lanefuse::internal::{ExpertLayer, ExpertOptions, NormedInput, Router, Routing};
use lanefuse::{Activation, DType, Matmul, Tensor};

use super::routed::{self, Routed};
use crate::Result;
use crate::architecture::{ExpertsShape, WeightRole};
use crate::model::builder::Builder;
use crate::model::feed_forward::{self, Dense};
use crate::model::norm::Norm;
use crate::model::pass::Pass;
use crate::model::tensors::empty_like;
use crate::model::weight::Weight;

/// The norm before the dense feed-forward is the layer's.
pub struct BesideDense {
    /// Of the experts, and of the dense feed-forward too.
    activation: Activation,
    dense: Dense,
    dense_post_norm: Norm,
    router_norm: Norm,
    router: Router,
    /// A row for each expert.
    logits: Weight,
    logit_scale: f32,
    scales: Weight,
    experts_norm: Norm,
    routed: Routed,
    experts_post_norm: Norm,
}

pub struct Record {
    stream: Tensor,
    dense: feed_forward::Record,
    /// Only if the weights are trained.
    router_input: Option<Tensor>,
    routing: Routing,
    routed: routed::Record,
    /// Each chosen expert's output.
    rows: Tensor,
    /// The inputs of the two post norms: the dense feed-forward's output, and the experts' weighted sum.
    outputs: [Tensor; 2],
}

impl BesideDense {
    pub fn new(builder: &mut Builder, layer: usize, shape: ExpertsShape, dense: Dense) -> Result<Self> {
        let id = |role: WeightRole| role.in_layer(layer);
        Ok(Self {
            activation: shape.activation,
            dense,
            dense_post_norm: Norm::new(builder, id(WeightRole::DensePostNorm))?,
            router_norm: Norm::new(builder, id(WeightRole::RouterNorm))?,
            router: Router { experts: shape.count, chosen: shape.chosen, normalise: shape.normalise, shared: false },
            logits: builder.weight(&[id(WeightRole::Router)])?,
            logit_scale: (builder.config.hidden as f32).sqrt().recip(),
            scales: builder.weight(&[id(WeightRole::ExpertScales)])?,
            experts_norm: Norm::new(builder, id(WeightRole::ExpertsNorm))?,
            routed: Routed::new(builder, layer, shape)?,
            experts_post_norm: Norm::new(builder, id(WeightRole::ExpertsPostNorm))?,
        })
    }

    pub fn record(&self, input: NormedInput, pass: &Pass) -> Result<Record> {
        // The first norm of the stream brings its values up to date.
        let stream = input.input;
        let router_input = NormedInput { post_norm: input.post_norm, ..self.router_norm.of(stream) }.compute()?;
        let logits = Tensor::empty(stream.device(), DType::F32, &[stream.shape()[0], self.router.logits()])?;
        Matmul::new(&router_input, &self.logits.value.t()?).scale(self.logit_scale).run(&logits)?;
        let routing = self.router.route(&logits)?.with_scales(&self.scales.value, self.scales.gradient.as_ref());

        // In this order, the device works on the dense feed-forward while the host works on the experts.
        let job = self.routed.prepare(&self.experts_norm.of(stream).compute()?, routing.assignment())?;
        let mut dense = self.dense.record(NormedInput { post_norm: None, ..input }, pass)?;
        let outputs = [self.dense.output(&dense, None)?, empty_like(stream, stream.shape())?];
        dense.keep_for_backward();
        let (rows, routed) = self.routed.forward(job, stream.device(), pass)?;
        routing.combine(&rows, None, None, &outputs[1])?;
        let router_input = self.logits.gradient.is_some().then_some(router_input);
        Ok(Record { stream: stream.clone(), dense, router_input, routing, routed, rows, outputs })
    }

    /// The output in a few launches, if all weights are quantised and on the device, and the input has few tokens.
    pub fn decode(&self, input: NormedInput, pass: &Pass) -> Result<Option<Tensor>> {
        let (stream, Some(routed), shared @ Some(_)) =
            (input.input, self.routed.quantised(), self.dense.quantised(pass))
        else {
            return Ok(None);
        };
        let norm = self.experts_norm.op();
        let layer = ExpertLayer { norm, router: self.router, router_weights: &self.logits.value, routed, shared };
        if !layer.can_decode(stream) {
            return Ok(None);
        }
        let outputs = [empty_like(stream, stream.shape())?, empty_like(stream, stream.shape())?];
        let options = ExpertOptions {
            activation: self.activation,
            post_norm: input.post_norm,
            router_norm: Some(self.router_norm.op().weight),
            shared_norm: Some(input.norm.weight),
            logit_scale: self.logit_scale,
            scales: Some(&self.scales.value),
            shared_out: Some(&outputs[0]),
            ..ExpertOptions::default()
        };
        layer.decode(&options, stream, None, &outputs[1])?;
        self.sum(&outputs).map(Some)
    }

    pub fn output(&self, record: &Record) -> Result<Tensor> {
        self.sum(&record.outputs)
    }

    fn sum(&self, [of_dense, of_experts]: &[Tensor; 2]) -> Result<Tensor> {
        self.experts_post_norm.onto(of_experts, &self.dense_post_norm.of(of_dense).compute()?, 1.0)?.finish()
    }

    /// Returns the gradient of the dense feed-forward's normed input. The router and the experts add to the stream's.
    pub fn backward(&self, record: Record, output_gradient: &Tensor, stream_gradient: &Tensor) -> Result<Tensor> {
        // The experts' outputs are overwritten with their own gradients.
        let Record { stream, dense, router_input, routing, routed, rows, outputs: [of_dense, of_experts] } = record;
        let gradient = self.experts_post_norm.backward(&of_experts, output_gradient)?;
        let logit_gradient = empty_like(&stream, &[stream.shape()[0], self.router.logits()])?;
        routing.combine_backward(&gradient, &rows, None, &logit_gradient)?;
        routing.assignment().sum(&self.routed.backward(routed, rows)?, None, &gradient)?;
        self.experts_norm.backward_onto(&stream, gradient.clone(), stream_gradient)?;

        router_input.map_or(Ok(()), |input| self.logits.add_gradient(&logit_gradient, &input, self.logit_scale))?;
        Matmul::new(&logit_gradient, &self.logits.value).scale(self.logit_scale).run(&gradient)?;
        self.router_norm.backward_onto(&stream, gradient, stream_gradient)?;
        self.dense.backward(dense, &self.dense_post_norm.backward(&of_dense, output_gradient)?)
    }
}
