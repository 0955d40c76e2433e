//! The kinds of mixer and of feed-forward that a layer may have, each behind one set of calls.

use lanefuse::Tensor;
use lanefuse::internal::NormedInput;

use super::attention::{self, SelfAttention};
use super::builder::Builder;
use super::delta_net::{self, DeltaNet};
use super::experts::{self, BesideDense, Experts, beside_dense};
use super::feed_forward::{self, Dense};
use super::pass::Pass;
use crate::architecture::WeightRole::{Down, Gate, GateUp, Up};
use crate::{Result, architecture};

#[expect(clippy::large_enum_variant, reason = "a layer has one, and most models one kind")]
pub enum Mixer {
    Attention(SelfAttention),
    DeltaNet(DeltaNet),
}

pub enum MixerRecord {
    Attention(Box<attention::Record>),
    DeltaNet(Box<delta_net::Record>),
}

impl Mixer {
    pub fn new(builder: &mut Builder, layer: usize) -> Result<Self> {
        match &builder.config.mixers[layer] {
            architecture::Mixer::Attention(shape) => SelfAttention::new(builder, layer, shape).map(Self::Attention),
            architecture::Mixer::DeltaNet(shape) => DeltaNet::new(builder, layer, shape).map(Self::DeltaNet),
        }
    }

    pub fn forward(&self, input: NormedInput, residual: Option<&Tensor>, pass: &Pass) -> Result<(Tensor, MixerRecord)> {
        match self {
            Self::Attention(mixer) => mixer
                .forward(input, residual, pass)
                .map(|(output, record)| (output, MixerRecord::Attention(record.into()))),
            Self::DeltaNet(mixer) => mixer
                .forward(input, residual, pass)
                .map(|(output, record)| (output, MixerRecord::DeltaNet(record.into()))),
        }
    }

    pub fn backward(&self, record: MixerRecord, output_gradient: &Tensor, pass: &Pass) -> Result<Tensor> {
        match (self, record) {
            (Self::Attention(mixer), MixerRecord::Attention(record)) => mixer.backward(*record, output_gradient, pass),
            (Self::DeltaNet(mixer), MixerRecord::DeltaNet(record)) => mixer.backward(*record, output_gradient, pass),
            _ => unreachable!("a mixer gets its own record"),
        }
    }
}

#[expect(clippy::large_enum_variant, reason = "a layer has one, and most models one kind")]
pub enum FeedForward {
    Dense(Dense),
    Experts(Experts),
    BesideDense(BesideDense),
}

pub enum FeedForwardRecord {
    Dense(Box<feed_forward::Record>),
    Experts(Box<experts::Record>),
    BesideDense(Box<beside_dense::Record>),
}

impl FeedForwardRecord {
    /// Drops what the backward pass does not need.
    pub fn keep_for_backward(&mut self) {
        if let Self::Dense(record) = self {
            record.keep_for_backward();
        }
    }
}

impl FeedForward {
    pub fn new(builder: &mut Builder, layer: usize) -> Result<Self> {
        let shape = builder.config.feed_forwards[layer];
        let dense = shape.dense().map(|dense| Dense::new(builder, layer, &[Gate, Up, GateUp], Down, dense.activation));
        match (dense.transpose()?, shape.experts()) {
            (Some(dense), None) => Ok(Self::Dense(dense)),
            (Some(dense), Some(&shape)) => BesideDense::new(builder, layer, shape, dense).map(Self::BesideDense),
            (None, shape) => Experts::new(builder, layer, *shape.expect("it is not dense")).map(Self::Experts),
        }
    }

    pub fn record(&self, input: NormedInput, pass: &Pass) -> Result<FeedForwardRecord> {
        match self {
            Self::Dense(dense) => dense.record(input, pass).map(Box::new).map(FeedForwardRecord::Dense),
            Self::Experts(experts) => {
                experts.record(input.compute()?, pass).map(Box::new).map(FeedForwardRecord::Experts)
            }
            Self::BesideDense(both) => both.record(input, pass).map(Box::new).map(FeedForwardRecord::BesideDense),
        }
    }

    /// The norm and all of this in a few launches, if that can take an input like this one.
    pub fn fused<'a>(&'a self, input: NormedInput<'a>, pass: &Pass) -> Option<experts::Fused<'a>> {
        let Self::Experts(experts) = self else { return None };
        experts.quantised(input.norm, pass).filter(|fused| fused.layer.can_decode(input.input))
    }

    pub fn output(&self, record: &FeedForwardRecord, residual: Option<&Tensor>) -> Result<Tensor> {
        match (self, record) {
            (Self::Dense(dense), FeedForwardRecord::Dense(record)) => dense.output(record, residual),
            (Self::Experts(experts), FeedForwardRecord::Experts(record)) => experts.output(record, residual),
            (Self::BesideDense(both), FeedForwardRecord::BesideDense(record)) if residual.is_none() => {
                both.output(record)
            }
            _ => unreachable!("a record goes back to the feed-forward that made it"),
        }
    }

    /// Returns the gradient of its normed input. What reads the stream through other norms adds to `stream_gradient`.
    pub fn backward(
        &self,
        record: FeedForwardRecord,
        output_gradient: &Tensor,
        stream_gradient: &Tensor,
    ) -> Result<Tensor> {
        match (self, record) {
            (Self::Dense(dense), FeedForwardRecord::Dense(record)) => dense.backward(*record, output_gradient),
            (Self::Experts(experts), FeedForwardRecord::Experts(record)) => experts.backward(*record, output_gradient),
            (Self::BesideDense(both), FeedForwardRecord::BesideDense(record)) => {
                both.backward(*record, output_gradient, stream_gradient)
            }
            _ => unreachable!("a record goes back to the feed-forward that made it"),
        }
    }
}
