//! A linear layer: one or several projections of the same input, with their biases and adapters.

use std::sync::Arc;

use lanefuse::internal::ops::column_sum;
use lanefuse::internal::{LoraBank, LoraRows, NormedInput};
use lanefuse::{QuantMatrix, Tensor};

use super::builder::Builder;
use super::lora;
use super::matrix::{ColumnOrder, Matrix};
use super::pass::Pass;
use super::tensors::empty_like;
use super::weight::Weight;
use crate::Result;
use crate::architecture::WeightRole;

pub struct Linear {
    /// One for each run of projections of one type, with the first output that it gives.
    matrices: Vec<(usize, Matrix)>,
    inputs: usize,
    outputs: usize,
    bias: Option<Weight>,
    adapter: Option<lora::Adapter>,
    switchable: Option<LoraBank>,
}

pub struct Record {
    /// Gone once nothing needs it any more.
    input: Option<Tensor>,
    adapter: Option<lora::Record>,
    lora_rows: Option<Arc<LoraRows>>,
}

impl Record {
    /// Drops what the backward pass does not need: a layer with an adapter has frozen weights, and so no use for its input.
    pub fn keep_for_backward(&mut self) {
        if self.adapter.is_some() {
            self.input = None;
        }
    }
}

/// As many rows as `like` has, which start where wide loads can, whatever their width.
pub fn aligned_rows(like: &Tensor, width: usize) -> Result<Tensor> {
    Ok(empty_like(like, &[like.shape()[0], width.next_multiple_of(8)])?.narrow(1, 0, width)?)
}

/// The part of the last axis that belongs to `matrix`, whose outputs start at `first`.
fn columns(all: &Tensor, first: usize, matrix: &Matrix) -> Result<Tensor> {
    Ok(all.narrow(all.shape().len() - 1, first, matrix.shape()[0])?)
}

impl Linear {
    /// Fuses the projections in `roles` that `layer` has. They must share one input.
    pub fn new(builder: &mut Builder, layer: usize, roles: &[WeightRole]) -> Result<Self> {
        let (config, mut matrices, mut outputs) = (builder.config, Vec::new(), 0);
        let projections =
            Vec::from_iter(config.projections(layer).into_iter().filter(|of| roles.contains(&of.id.role)));
        let ids = Vec::from_iter(projections.iter().flat_map(|of| config.parts(of.id)));
        for run in ids.chunk_by(|&a, &b| config.quant_type(a) == config.quant_type(b)) {
            let matrix = builder.matrix(run)?;
            let first = outputs;
            outputs += matrix.shape()[0];
            matrices.push((first, matrix));
        }
        let biases = Vec::from_iter(ids.iter().map(|id| id.bias()));
        let bias = projections[0].bias.then(|| builder.weight(&biases)).transpose()?;
        let (adapter, switchable) = (builder.adapter(&projections)?, lora::switchable::bank(builder, &projections)?);
        Ok(Self { matrices, inputs: projections[0].inputs, outputs, bias, adapter, switchable })
    }

    /// For weights whose columns have a delta net's value heads in GGUF's order. Its input, and its adapter, keep
    /// transformers' order.
    pub fn with_tiled_input(mut self, key_heads: usize, value_heads: usize) -> Self {
        let order = ColumnOrder { outer: key_heads, inner: value_heads / key_heads };
        for (_, matrix) in self.matrices.iter_mut().filter(|_| order.outer > 1 && order.inner > 1) {
            *matrix = Matrix::Permuted(Box::new(matrix.clone()), order);
        }
        self
    }

    /// All that `backward` needs, which is less work than the output.
    pub fn record(&self, input: Tensor, pass: &Pass) -> Result<Record> {
        let adapter = self.adapter.as_ref().filter(|_| pass.options.uses_adapters);
        let adapter = adapter.map(|adapter| adapter.record(&input, pass.options.mode.noise())).transpose()?;
        Ok(Record { input: Some(input), adapter, lora_rows: pass.lora_rows.clone() })
    }

    pub fn output(&self, record: &Record, residual: Option<&Tensor>) -> Result<Tensor> {
        let input = record.input.as_ref().expect("the input is dropped only after the output is computed");
        let padded = aligned_rows(input, self.outputs.next_multiple_of(8))?;
        let output = padded.narrow(1, 0, self.outputs)?;
        for (first, matrix) in &self.matrices {
            let [bias, residual] = [self.bias(), residual].map(|all| all.map(|all| columns(all, *first, matrix)));
            let (bias, residual) = (bias.transpose()?, residual.transpose()?);
            matrix.apply(input, bias.as_ref(), residual.as_ref(), &columns(&output, *first, matrix)?)?;
        }
        if let Some((adapter, record)) = self.adapter.as_ref().zip(record.adapter.as_ref()) {
            adapter.add_to(record, &output)?;
        }
        if let Some((bank, rows)) = self.switchable.as_ref().zip(record.lora_rows.as_ref()) {
            bank.add_to(rows, input, &padded)?;
        }
        Ok(output)
    }

    pub fn forward(&self, input: Tensor, pass: &Pass, residual: Option<&Tensor>) -> Result<(Tensor, Record)> {
        let mut record = self.record(input, pass)?;
        let output = self.output(&record, residual)?;
        record.keep_for_backward();
        Ok((output, record))
    }

    /// While one token is decoded, quantised weights apply the norm themselves, which saves a launch.
    pub fn forward_normed(&self, mut normed: NormedInput, pass: &Pass) -> Result<(Tensor, Record)> {
        let all_quantised = self.matrices.iter().all(|(_, matrix)| matrix.quantised().is_some());
        if !normed.can_fuse() || self.is_adapted(pass) || !all_quantised {
            return self.forward(normed.compute()?, pass, None);
        }
        let output = aligned_rows(normed.input, self.outputs)?;
        for (first, matrix) in &self.matrices {
            let bias = self.bias().map(|all| columns(all, *first, matrix)).transpose()?;
            let (quantised, out) = (matrix.quantised().expect("all are"), columns(&output, *first, matrix)?);
            quantised.apply_normed(normed, bias.as_ref(), &out)?;
            normed.post_norm = None;
        }
        Ok((output, Record { input: None, adapter: None, lora_rows: None }))
    }

    /// Its weights, if they are one quantised matrix with no bias, and no adapter applies in `pass`. A fused kernel can then
    /// take its place.
    pub fn bare_quantised(&self, pass: &Pass) -> Option<&QuantMatrix> {
        match (&self.matrices[..], &self.bias) {
            ([(_, matrix)], None) if !self.is_adapted(pass) => matrix.quantised(),
            _ => None,
        }
    }

    fn is_adapted(&self, pass: &Pass) -> bool {
        self.adapter.is_some() || (self.switchable.is_some() && pass.lora_rows.is_some())
    }

    fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref().map(|bias| &bias.value)
    }

    /// Adds to its own gradients, and returns the input's.
    pub fn backward(&self, record: Record, output_gradient: &Tensor) -> Result<Tensor> {
        // Only a model without quantised weights has its weights trained, and there all projections are fused.
        if let Some((input, weight)) = record.input.zip(self.matrices[0].1.trained()) {
            weight.add_gradient(output_gradient, &input, 1.0)?;
        }
        if let Some(gradient) = self.bias.as_ref().and_then(|bias| bias.gradient.as_ref()) {
            column_sum(output_gradient, gradient)?;
        }
        let gradient = empty_like(output_gradient, &[output_gradient.shape()[0], self.inputs])?;
        let mut so_far = None;
        if let Some((adapter, record)) = self.adapter.as_ref().zip(record.adapter) {
            adapter.backward(record, output_gradient, &gradient)?;
            so_far = Some(&gradient);
        }
        for (first, matrix) in &self.matrices {
            matrix.apply_transposed(&columns(output_gradient, *first, matrix)?, so_far, &gradient)?;
            so_far = Some(&gradient);
        }
        Ok(gradient)
    }
}
