//! Per-layer embeddings: a narrow input that a token brings to each layer, besides the residual stream.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use lanefuse::internal::ops::scale;
use lanefuse::{Activation, Embedding, GatedActivation, Tensor};

use super::builder::Builder;
use super::linear::{self, Linear};
use super::matrix::Matrix;
use super::norm::{Norm, Stream};
use super::pass::Pass;
use super::tensors::{empty_like, moved};
use crate::Result;
use crate::architecture::WeightRole;

/// Makes all layers' inputs at once: `(sqrt(width) * table[token] + norm(projection(embedded) / sqrt(hidden))) / sqrt(2)`.
pub struct LayerInputs {
    table: Matrix,
    projection: Matrix,
    norm: Norm,
    width: usize,
}

/// Only weights that are trained need one.
pub struct Record {
    embedded: Tensor,
    /// `[tokens * layers, width]`
    projected: Tensor,
}

impl LayerInputs {
    pub fn new(builder: &mut Builder, width: usize) -> Result<Self> {
        let factor = (builder.config.hidden as f32).sqrt().recip();
        Ok(Self {
            table: builder.matrix(&[WeightRole::LayerEmbedding.into()])?,
            projection: builder.matrix(&[WeightRole::EmbeddingProjection.into()])?,
            norm: Norm::new(builder, WeightRole::EmbeddingProjectionNorm.into())?.of_multiple(factor),
            width,
        })
    }

    /// Gives the pass its layers' inputs.
    pub fn forward(&self, tokens: &Tensor, embedded: &Tensor, pass: &mut Pass) -> Result<Option<Record>> {
        let for_all_layers = || empty_like(embedded, &[tokens.len(), self.table.shape()[1]]);
        let (rows, projected) = (for_all_layers()?, for_all_layers()?);
        self.table.gather_rows(tokens, &rows)?;
        scale(&rows, (self.width as f32).sqrt(), None, &rows)?;
        self.projection.apply(embedded, None, None, &projected)?;
        let projected = self.by_layer(&projected)?;
        let inputs = self.norm.onto(&projected, &self.by_layer(&rows)?, FRAC_1_SQRT_2)?.finish()?;
        pass.layer_inputs = Some(inputs.reshape(rows.shape())?);
        Ok((pass.is_training() && self.table.trained().is_some())
            .then(|| Record { embedded: embedded.clone(), projected }))
    }

    /// Adds to its weights' gradients, and to that of the embedded tokens. `rows` are the table's rows that get one.
    pub fn backward(&self, record: Record, rows: &Tensor, embedded_gradient: &Tensor, pass: &Pass) -> Result<()> {
        let (Some(table), Some(projection), Some(gradient)) =
            (self.table.trained(), self.projection.trained(), &pass.layer_inputs)
        else {
            unreachable!("there is a record")
        };
        scale(gradient, FRAC_1_SQRT_2, None, gradient)?;
        let of_projected =
            self.norm.backward(&record.projected, &self.by_layer(gradient)?)?.reshape(gradient.shape())?;
        projection.add_gradient(&of_projected, &record.embedded, 1.0)?;
        self.projection.apply_transposed(&of_projected, Some(embedded_gradient), embedded_gradient)?;
        scale(gradient, (self.width as f32).sqrt(), None, gradient)?;
        let lookup = Embedding::new(&table.value, rows);
        Ok(table.gradient.iter().try_for_each(|of_table| lookup.backward(gradient, of_table))?)
    }

    /// Copies the gradients of the inputs of `layers` from their stage's pass to the one that made the inputs.
    pub fn return_gradients(&self, layers: &Range<usize>, from: &Pass, to: &Pass) -> Result<()> {
        let inputs = from.layer_inputs.as_ref().zip(to.layer_inputs.as_ref());
        let Some((from, to)) = inputs.filter(|(from, to)| from.device() != to.device()) else { return Ok(()) };
        let columns = |all: &Tensor| all.narrow(1, layers.start * self.width, layers.len() * self.width);
        Ok(columns(to)?.copy_from(&columns(&moved(from.clone(), to.device())?)?)?)
    }

    /// With a row for each token and layer.
    fn by_layer(&self, all: &Tensor) -> Result<Tensor> {
        Ok(all.reshape(&[all.len() / self.width, self.width])?)
    }
}

/// A layer's last step: `x += norm(output(gelu(gate(x)) * input))`.
pub struct InputGate {
    /// Its own among the layers' inputs.
    columns: Range<usize>,
    gate: Linear,
    output: Linear,
    norm: Norm,
}

pub struct GateRecord {
    stream: Tensor,
    gate: linear::Record,
    gates: Tensor,
    output: linear::Record,
    projected: Tensor,
}

impl InputGate {
    pub fn new(builder: &mut Builder, layer: usize, width: usize) -> Result<Self> {
        Ok(Self {
            columns: layer * width..(layer + 1) * width,
            gate: Linear::new(builder, layer, &[WeightRole::LayerInputGate])?,
            output: Linear::new(builder, layer, &[WeightRole::LayerInputOutput])?,
            norm: Norm::new(builder, WeightRole::LayerInputPostNorm.in_layer(layer))?,
        })
    }

    pub fn record(&self, stream: Tensor, pass: &Pass) -> Result<GateRecord> {
        let (gates, gate) = self.gate.forward(stream.clone(), pass, None)?;
        let gated = empty_like(&gates, gates.shape())?;
        GatedActivation::new(Activation::GeluTanh, &gates, &self.input(pass)?).run(&gated)?;
        let (projected, output) = self.output.forward(gated, pass, None)?;
        Ok(GateRecord { stream, gate, gates, output, projected })
    }

    /// The stream after this step, times `scale`.
    pub fn output(&self, record: &GateRecord, scale: f32) -> Result<Stream<'_>> {
        self.norm.onto(&record.projected, &record.stream, scale)
    }

    /// Adds to the stream's `gradient`, and overwrites the layer's input with its own.
    pub fn backward(&self, record: GateRecord, gradient: &Tensor, pass: &Pass) -> Result<()> {
        let GateRecord { gate, gates, output, projected, .. } = record;
        let (input, of_gated) =
            (self.input(pass)?, self.output.backward(output, &self.norm.backward(&projected, gradient)?)?);
        GatedActivation::new(Activation::GeluTanh, &gates, &input).backward(&of_gated, [&gates, &input])?;
        Ok(scale(&self.gate.backward(gate, &gates)?, 1.0, Some(gradient), gradient)?)
    }

    fn input(&self, pass: &Pass) -> Result<Tensor> {
        Ok(pass.layer_inputs.as_ref().expect("they come with the embedding").narrow(
            1,
            self.columns.start,
            self.columns.len(),
        )?)
    }
}
