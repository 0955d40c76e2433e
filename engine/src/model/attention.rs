//! Causal self-attention with RoPE. One product gives the queries, keys and values, which stay side by side.
//!
//! In a layer that attends to another's keys and values, the product has no heads of those kinds.

use lanefuse::internal::ops::{NormedRope, scale};
use lanefuse::internal::{NormedInput, Rotation};
use lanefuse::{Activation, Attention, DType, GatedActivation, Sequences, Tensor};

use super::builder::Builder;
use super::cache::AttentionLayer;
use super::linear::{self, Linear};
use super::pass::{Mixing, Pass};
use super::query_scale::QueryScales;
use super::sinks::Sinks;
use super::tensors::empty_like;
use super::weight::Weight;
use crate::Result;
use crate::architecture::AttentionShape;
use crate::architecture::WeightRole::{AttentionOutput, Key, KeyNorm, Query, QueryKeyValue, QueryNorm, Value};

pub struct SelfAttention {
    layer: usize,
    shape: AttentionShape,
    /// Whether later layers attend to its keys and values.
    is_kv_source: bool,
    qkv: Linear,
    rotations: Tensor,
    query_scales: Option<QueryScales>,
    sinks: Option<Sinks>,
    /// Of each query head and each key head, before RoPE.
    norms: Option<[Weight; 2]>,
    /// The weight of the values' norm, which has only its offset of 1.
    zeros: Option<Tensor>,
    norm_offset: f32,
    eps: f32,
    output: Linear,
}

pub struct Record {
    qkv: linear::Record,
    /// `[tokens, heads of all kinds, head]`
    projected: Tensor,
    /// Only for whole sequences.
    attended: Option<Attended>,
    mixed: Tensor,
    output: linear::Record,
}

struct Attended {
    /// The queries and keys after RoPE, and the values. The first two replace their input, unless something needs that.
    inputs: [Tensor; 3],
    sinks: Option<Tensor>,
    log_sums: Tensor,
}

/// Views of the product's output, or of its gradient.
struct Parts {
    queries: Tensor,
    gates: Option<Tensor>,
    keys: Tensor,
    values: Tensor,
}

impl SelfAttention {
    pub fn new(builder: &mut Builder, layer: usize, shape: &AttentionShape) -> Result<Self> {
        let config = builder.config;
        Ok(Self {
            layer,
            shape: shape.clone(),
            is_kv_source: config.attentions().any(|other| other.kv_source == Some(layer)),
            norms: shape.qk_norm.then(|| Self::norms(builder, layer, shape)).transpose()?,
            zeros: (shape.value_norm && shape.kv_source.is_none())
                .then(|| builder.zeros(&[shape.head_dim]))
                .transpose()?,
            norm_offset: config.norm_offset,
            eps: config.norm_eps,
            rotations: builder.rotations(&shape.rope)?,
            query_scales: shape.query_scale.map_or(Ok(None), |scale| builder.query_scales(scale))?,
            sinks: shape.sinks.then(|| Sinks::new(builder, layer)).transpose()?,
            qkv: Linear::new(builder, layer, &[Query, Key, Value, QueryKeyValue])?,
            output: Linear::new(builder, layer, &[AttentionOutput])?,
        })
    }

    /// Without keys of its own it has no norm for them, and RoPE's op gets one that it never reads.
    fn norms(builder: &mut Builder, layer: usize, shape: &AttentionShape) -> Result<[Weight; 2]> {
        let query = builder.weight(&[QueryNorm.in_layer(layer)])?;
        let key = match shape.kv_source {
            Some(_) => query.view(|like| Tensor::zeros(like.device(), like.dtype(), like.shape()))?,
            None => builder.weight(&[KeyNorm.in_layer(layer)])?,
        };
        Ok([query, key])
    }

    pub fn forward(&self, input: NormedInput, residual: Option<&Tensor>, pass: &Pass) -> Result<(Tensor, Record)> {
        let (projected, qkv) = self.qkv.forward_normed(input, pass)?;
        let (tokens, AttentionShape { heads, head_dim, .. }) = (projected.shape()[0], &self.shape);
        self.scale_queries(&projected, pass)?;
        let projected = projected.unflatten(1, *head_dim)?;
        let Parts { queries, gates, keys, values } = self.parts(&projected)?;
        let mixed = empty_like(&queries, queries.shape())?;
        let attended = match &pass.mixing {
            Mixing::Packed(sequences) => Some(self.attend(&projected, sequences, pass, &mixed)?),
            Mixing::Cached(metadata) => {
                let rotation =
                    Rotation { rope: self.rope(0, pass), value_norm: self.zeros.as_ref().map(|zeros| (zeros, 1.0)) };
                let sinks = self.sinks()?;
                let layer = AttentionLayer { index: self.layer, shape: &self.shape, rotation, sinks: sinks.as_ref() };
                metadata.attend(layer, [&queries, &keys, &values], pass, &mixed)?;
                None
            }
        };
        let mut gated = mixed.clone();
        if let Some(gates) = &gates {
            gated = empty_like(&mixed, mixed.shape())?;
            GatedActivation::new(Activation::Sigmoid, gates, &mixed).run(&gated)?;
        }
        let (stream, output) = self.output.forward(gated.reshape(&[tokens, heads * head_dim])?, pass, residual)?;
        Ok((stream, Record { qkv, projected, attended, mixed, output }))
    }

    fn attend(&self, projected: &Tensor, sequences: &Sequences, pass: &Pass, mixed: &Tensor) -> Result<Attended> {
        let (tokens, AttentionShape { heads, head_dim, .. }) = (projected.shape()[0], &self.shape);
        let kv_heads = self.shape.own_kv_heads();
        let Parts { gates, mut values, .. } = self.parts(projected)?;
        if let Some(zeros) = &self.zeros {
            let normed = empty_like(&values, values.shape())?;
            self.value_norm(zeros, &self.rotations.narrow(1, 0, 0)?, pass).forward(&values, &normed)?;
            values = normed;
        }
        let is_needed = (self.norms.is_some() && pass.is_training()) || self.shape.keys_are_values;
        let rotated = match is_needed || gates.is_some() {
            true => empty_like(projected, &[tokens, heads + kv_heads, *head_dim])?,
            false => projected.narrow(1, 0, heads + kv_heads)?,
        };
        for (first, unrotated) in self.rotated_heads(projected)? {
            self.rope(first, pass).forward(&unrotated, &rotated.narrow(1, first, unrotated.shape()[1])?)?;
        }
        let [keys, values] = match self.shape.kv_source {
            Some(source) => pass.shared_keys.of(source),
            None => [rotated.narrow(1, *heads, kv_heads)?, values],
        };
        if self.is_kv_source {
            pass.shared_keys.keep(self.layer, [keys.clone(), values.clone()]);
        }
        let inputs = [rotated.narrow(1, 0, *heads)?, keys, values];
        let log_sums = Tensor::empty(mixed.device(), DType::F32, &[*heads, tokens])?;
        let sinks = self.sinks()?;
        self.packed(&inputs, sequences).sinks(sinks.as_ref()).forward(mixed, &log_sums)?;
        Ok(Attended { inputs, sinks, log_sums })
    }

    pub fn backward(&self, record: Record, output_gradient: &Tensor, pass: &Pass) -> Result<Tensor> {
        let Record { qkv, projected, attended, mixed, output } = record;
        let (Some(Attended { inputs: attended, sinks, log_sums }), Mixing::Packed(sequences)) =
            (attended, &pass.mixing)
        else {
            unreachable!("only whole sequences are trained on")
        };
        let ([tokens, all_heads], head_dim) = ([0, 1].map(|axis| projected.shape()[axis]), self.shape.head_dim);
        let mut mixed_gradient = self.output.backward(output, output_gradient)?.unflatten(1, head_dim)?;
        let gradient = empty_like(&projected, projected.shape())?;
        let (inputs, mut of) = (self.parts(&projected)?, self.parts(&gradient)?);
        if let Some((gates, of_gates)) = inputs.gates.as_ref().zip(of.gates.as_ref()) {
            let gated_gradient = std::mem::replace(&mut mixed_gradient, empty_like(&mixed, mixed.shape())?);
            GatedActivation::new(Activation::Sigmoid, gates, &mixed)
                .backward(&gated_gradient, [of_gates, &mixed_gradient])?;
        }
        let flat_gradient = gradient.reshape(&[tokens, all_heads * head_dim])?;
        let [of_keys, of_values] = self.key_and_value_gradients(&flat_gradient)?;
        (of.keys, of.values) = (of_keys.unflatten(1, head_dim)?, of_values.unflatten(1, head_dim)?);
        let attention = self.packed(&attended, sequences).sinks(sinks.as_ref());
        if let Some(Sinks { weight, .. }) = self.sinks.as_ref().filter(|sinks| sinks.weight.gradient.is_some()) {
            let of_sinks = Tensor::empty(mixed.device(), DType::F32, &[1, self.shape.heads])?;
            let gradients = [&of.queries, &of.keys, &of.values, &of_sinks.select(0, 0)?];
            attention.backward_with_sinks(&mixed, &log_sums, &mixed_gradient, gradients)?;
            weight.add_rows_to_gradient(&of_sinks)?;
        } else {
            attention.backward(&mixed, &log_sums, &mixed_gradient, [&of.queries, &of.keys, &of.values])?;
        }
        if let Some(source) = self.shape.kv_source {
            pass.shared_keys.add_gradients(source, [&of_keys, &of_values])?;
        } else if self.is_kv_source {
            pass.shared_keys.move_gradients(self.layer, [&of_keys, &of_values])?;
        }

        let norm_gradients =
            self.norms.as_ref().and_then(|[query, key]| query.gradient.as_ref().zip(key.gradient.as_ref()));
        for ((first, unrotated), (_, gradient)) in
            self.rotated_heads(&projected)?.into_iter().zip(self.rotated_heads(&gradient)?)
        {
            self.rope(first, pass).backward(&unrotated, &gradient, norm_gradients)?;
        }
        if let Some(zeros) = &self.zeros {
            self.value_norm(zeros, &self.rotations.narrow(1, 0, 0)?, pass).backward(
                &inputs.values,
                &of.values,
                None,
            )?;
        }
        if self.shape.keys_are_values {
            scale(&of_values, 1.0, Some(&of_keys), &of_keys)?;
        }
        self.scale_queries(&flat_gradient, pass)?;
        self.qkv.backward(qkv, &flat_gradient)
    }

    /// Room for them, with a row for each token: in the product's `gradient`, or apart if the product has no such heads.
    fn key_and_value_gradients(&self, gradient: &Tensor) -> Result<[Tensor; 2]> {
        let width = self.shape.kv_heads * self.shape.head_dim;
        let apart = || empty_like(gradient, &[gradient.shape()[0], width]);
        let from_end = |count: usize| gradient.narrow(1, gradient.shape()[1] - count * width, width);
        Ok(match (self.shape.kv_source, self.shape.keys_are_values) {
            (Some(_), _) => [apart()?, apart()?],
            (None, true) => [from_end(1)?, apart()?],
            (None, false) => [from_end(2)?, from_end(1)?],
        })
    }

    /// In the product's output, or in its gradient. It makes no difference that this comes before RoPE.
    fn scale_queries(&self, projected: &Tensor, pass: &Pass) -> Result<()> {
        let width = self.shape.heads * self.shape.head_dim;
        self.query_scales.as_ref().map_or(Ok(()), |scales| scales.apply(projected, width, &pass.positions))
    }

    fn sinks(&self) -> Result<Option<Tensor>> {
        self.sinks.as_ref().map(Sinks::values).transpose()
    }

    fn packed<'a>(&self, [queries, keys, values]: &'a [Tensor; 3], sequences: &'a Sequences) -> Attention<'a> {
        let attention = Attention::new(queries, keys, values).causal(true).sequences(sequences);
        attention.scale(self.shape.scale).window(self.shape.window)
    }

    fn parts(&self, projected: &Tensor) -> Result<Parts> {
        let AttentionShape { heads, output_gate, .. } = self.shape;
        let (stride, kv_heads) = (1 + usize::from(output_gate), self.shape.own_kv_heads());
        let of_queries = projected.narrow(1, 0, heads * stride)?.unflatten(1, stride)?;
        Ok(Parts {
            queries: of_queries.select(2, 0)?,
            gates: output_gate.then(|| of_queries.select(2, 1)).transpose()?,
            keys: projected.narrow(1, heads * stride, kv_heads)?,
            values: projected.narrow(1, projected.shape()[1] - kv_heads, kv_heads)?,
        })
    }

    /// Views of the heads that RoPE rotates, each with the index of its first head among the query and key heads.
    fn rotated_heads(&self, projected: &Tensor) -> Result<Vec<(usize, Tensor)>> {
        let (heads, parts) = (self.shape.heads, self.parts(projected)?);
        Ok(match parts.gates {
            Some(_) => vec![(0, parts.queries), (heads, parts.keys)],
            None => vec![(0, projected.narrow(1, 0, heads + self.shape.own_kv_heads())?)],
        })
    }

    fn rope<'a>(&'a self, first_head: usize, pass: &'a Pass) -> NormedRope<'a> {
        NormedRope {
            table: &self.rotations,
            positions: &pass.positions,
            query_heads: self.shape.heads - first_head,
            norms: self.norms.as_ref().map(|[query, key]| (&query.value, &key.value)),
            norm_offset: self.norm_offset,
            eps: self.eps,
        }
    }

    /// RoPE's op without any angle is a norm of heads.
    fn value_norm<'a>(&'a self, zeros: &'a Tensor, no_angles: &'a Tensor, pass: &'a Pass) -> NormedRope<'a> {
        NormedRope {
            table: no_angles,
            norms: Some((zeros, zeros)),
            norm_offset: 1.0,
            ..self.rope(self.shape.heads, pass)
        }
    }
}
