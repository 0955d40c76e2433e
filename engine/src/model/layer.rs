//! A decoder layer: `x += attention(norm(x))`, then `x += feed_forward(norm(x))`.

use lanefuse::Tensor;
use lanefuse::internal::ops::{rms_norm, rms_norm_backward};

use super::attention::{self, SelfAttention};
use super::beside;
use super::builder::{Builder, Group, Weight};
use super::feed_forward::{self, FeedForward};
use super::pass::Pass;
use crate::Result;

pub struct Norm {
    weight: Weight,
    eps: f32,
}

impl Norm {
    pub fn new(builder: &mut Builder, name: &str) -> Result<Self> {
        Ok(Self { weight: builder.weight(name, &[builder.config.hidden])?, eps: builder.config.norm_eps })
    }

    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let output = beside(input, input.shape())?;
        rms_norm(input, &self.weight.value, self.eps, &output)?;
        Ok(output)
    }

    /// Adds the input's gradient to `gradient`.
    pub fn backward(&self, input: &Tensor, output_gradient: Tensor, gradient: &Tensor) -> Result<()> {
        let Weight { value, gradient: of_weight } = &self.weight;
        Ok(rms_norm_backward(input, value, self.eps, &output_gradient, Some(gradient), gradient, of_weight.as_ref())?)
    }
}

pub struct Layer {
    attention_norm: Norm,
    attention: SelfAttention,
    feed_forward_norm: Norm,
    feed_forward: FeedForward,
}

pub struct Record {
    attention: attention::Record,
    /// The residual stream between the two halves.
    middle: Tensor,
    feed_forward: feed_forward::Record,
}

impl Record {
    /// Without what only the output needed.
    pub fn for_backward(mut self) -> Self {
        self.feed_forward.shed();
        self
    }
}

impl Layer {
    pub fn new(builder: &mut Builder, index: usize) -> Result<Self> {
        builder.start(Group::Layer(index));
        let projections = builder.config.projections(index);
        Ok(Self {
            attention_norm: Norm::new(builder, &format!("model.layers.{index}.input_layernorm.weight"))?,
            attention: SelfAttention::new(builder, index, &projections[..4])?,
            feed_forward_norm: Norm::new(builder, &format!("model.layers.{index}.post_attention_layernorm.weight"))?,
            feed_forward: FeedForward::new(builder, &projections[4..])?,
        })
    }

    /// Everything but the last product, which the backward pass does not need.
    pub fn record(&self, input: &Tensor, pass: &Pass) -> Result<Record> {
        let (middle, attention) = self.attention.forward(self.attention_norm.forward(input)?, input, pass)?;
        let feed_forward = self.feed_forward.record(self.feed_forward_norm.forward(&middle)?, pass)?;
        Ok(Record { attention, middle, feed_forward })
    }

    pub fn output(&self, record: &Record) -> Result<Tensor> {
        self.feed_forward.output(&record.feed_forward, &record.middle)
    }

    /// Turns `gradient` from the output's into the input's.
    pub fn backward(&self, input: &Tensor, record: Record, gradient: &Tensor, pass: &Pass) -> Result<()> {
        let Record { attention, middle, feed_forward } = record.for_backward();
        self.feed_forward_norm.backward(&middle, self.feed_forward.backward(feed_forward, gradient)?, gradient)?;
        self.attention_norm.backward(input, self.attention.backward(attention, gradient, pass)?, gradient)
    }
}
