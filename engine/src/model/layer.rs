//! A decoder layer: `x += mixer(norm(x))`, then `x += feed_forward(norm(x))`.
//!
//! With post norms, each sublayer's output goes through another norm before it is added. A layer that has an input of
//! its own adds that in a third step. A layer scalar multiplies the sum at the end.

use lanefuse::Tensor;
use lanefuse::internal::ops::scale;

use super::builder::Builder;
use super::layer_inputs::{GateRecord, InputGate};
use super::norm::{Norm, Stream};
use super::pass::Pass;
use super::sublayers::{FeedForward, FeedForwardRecord, Mixer, MixerRecord};
use super::tensors::empty_like;
use super::weight::Group;
use crate::Result;
use crate::architecture::WeightRole;

pub struct Layer {
    mixer_norm: Norm,
    mixer: Mixer,
    feed_forward_norm: Norm,
    feed_forward: FeedForward,
    post: Option<PostNorms>,
}

struct PostNorms {
    mixer: Norm,
    feed_forward: Norm,
    input_gate: Option<InputGate>,
    scale: f32,
}

pub struct Record {
    mixer: MixerRecord,
    /// The residual stream between the two sublayers.
    middle: Tensor,
    feed_forward: FeedForwardRecord,
    /// The inputs of the post norms.
    outputs: Option<[Tensor; 2]>,
    input_gate: Option<GateRecord>,
}

impl Record {
    /// Without what only the output needed.
    pub fn for_backward(mut self) -> Self {
        self.feed_forward.keep_for_backward();
        self
    }
}

impl Layer {
    pub fn new(builder: &mut Builder, index: usize) -> Result<Self> {
        builder.start(Group::Layer(index))?;
        let (config, id) = (builder.config, |role: WeightRole| role.in_layer(index));
        Ok(Self {
            mixer_norm: Norm::new(builder, id(WeightRole::MixerNorm))?,
            mixer: Mixer::new(builder, index)?,
            feed_forward_norm: Norm::new(builder, id(WeightRole::FeedForwardNorm))?,
            feed_forward: FeedForward::new(builder, index)?,
            post: match config.post_norms {
                false => None,
                true => Some(PostNorms {
                    mixer: Norm::new(builder, id(WeightRole::MixerPostNorm))?,
                    feed_forward: Norm::new(builder, id(WeightRole::FeedForwardPostNorm))?,
                    input_gate: config
                        .layer_input_width
                        .map(|width| InputGate::new(builder, index, width))
                        .transpose()?,
                    scale: if config.layer_scalar { builder.constant(id(WeightRole::LayerScalar))? } else { 1.0 },
                }),
            },
        })
    }

    /// Everything but the last step, which the backward pass does not need.
    pub fn record(&self, input: &Stream, pass: &Pass) -> Result<Record> {
        self.record_after(self.mix(input, pass)?, pass)
    }

    fn record_after(&self, (middle, mixed, mixer): (Stream, Tensor, MixerRecord), pass: &Pass) -> Result<Record> {
        let feed_forward = self.feed_forward.record(self.feed_forward_norm.of_stream(&middle), pass)?;
        let fed = self.post.as_ref().map(|_| self.feed_forward.output(&feed_forward, None)).transpose()?;
        let input_gate = match self.post.as_ref().zip(fed.as_ref()) {
            Some((PostNorms { feed_forward: norm, input_gate: Some(gate), .. }, fed)) => {
                Some(gate.record(norm.onto(fed, middle.values(), 1.0)?.finish()?, pass)?)
            }
            _ => None,
        };
        let outputs = fed.map(|fed| [mixed, fed]);
        Ok(Record { mixer, middle: middle.values().clone(), feed_forward, outputs, input_gate })
    }

    pub fn output(&self, record: &Record) -> Result<Stream<'_>> {
        match self.post.as_ref().zip(record.outputs.as_ref()) {
            Some((post, [_, fed])) => match post.input_gate.as_ref().zip(record.input_gate.as_ref()) {
                Some((gate, record)) => gate.output(record, post.scale),
                None => post.feed_forward.onto(fed, &record.middle, post.scale),
            },
            None => self.feed_forward.output(&record.feed_forward, Some(&record.middle)).map(Stream::from),
        }
    }

    /// The output alone.
    pub fn infer(&self, input: &Stream, pass: &Pass) -> Result<Stream<'_>> {
        if let (FeedForward::BesideDense(both), Some(post @ PostNorms { input_gate: None, .. })) =
            (&self.feed_forward, &self.post)
        {
            let (middle, mixed, mixer) = self.mix(input, pass)?;
            return match both.decode(self.feed_forward_norm.of_stream(&middle), pass)? {
                Some(fed) => post.feed_forward.onto(&fed, middle.values(), post.scale),
                None => self.output(&self.record_after((middle, mixed, mixer), pass)?),
            };
        }
        let norm = self.feed_forward_norm.of(input.values());
        let Some(experts) = self.feed_forward.fused(norm, pass).filter(|_| self.post.is_none()) else {
            return self.output(&self.record(input, pass)?);
        };
        let middle = self.mix(input, pass)?.0.finish()?;
        let output = empty_like(&middle, middle.shape())?;
        experts.decode(&middle, Some(&middle), &output)?;
        Ok(output.into())
    }

    /// The residual stream after the mixer, and the mixer's output and record.
    fn mix(&self, input: &Stream, pass: &Pass) -> Result<(Stream<'_>, Tensor, MixerRecord)> {
        let residual = self.post.is_none().then_some(input.values());
        let (mixed, mixer) = self.mixer.forward(self.mixer_norm.of_stream(input), residual, pass)?;
        let middle =
            self.post.as_ref().map_or(Ok(mixed.clone().into()), |post| post.mixer.onto(&mixed, input.values(), 1.0))?;
        Ok((middle, mixed, mixer))
    }

    /// Turns `gradient` from the output's into the input's.
    pub fn backward(&self, input: &Tensor, record: Record, gradient: &Tensor, pass: &Pass) -> Result<()> {
        let Record { mixer, middle, feed_forward, outputs, input_gate } = record.for_backward();
        let post = self.post.as_ref().zip(outputs);
        let mut upstream = gradient.clone();
        if let Some((post, [_, fed])) = &post {
            if post.scale != 1.0 {
                scale(gradient, post.scale, None, gradient)?;
            }
            if let Some((gate, record)) = post.input_gate.as_ref().zip(input_gate) {
                gate.backward(record, gradient, pass)?;
            }
            upstream = post.feed_forward.backward(fed, gradient)?;
        }
        self.feed_forward_norm.backward_onto(
            &middle,
            self.feed_forward.backward(feed_forward, &upstream, gradient)?,
            gradient,
        )?;
        if let Some((post, [mixed, _])) = post {
            upstream = post.mixer.backward(&mixed, gradient)?;
        }
        self.mixer_norm.backward_onto(input, self.mixer.backward(mixer, &upstream, pass)?, gradient)
    }
}
