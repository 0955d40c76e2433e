//! A linear layer: one or several projections of the same input, with their biases and adapters.

use lanefuse::internal::ops::column_sum;
use lanefuse::internal::{NormedInput, QuantMatrix};
use lanefuse::{Matmul, Tensor};

use super::builder::{Builder, Weight};
use super::matrix::{Matrix, Tiling};
use super::pass::Pass;
use super::{beside, lora};
use crate::Result;
use crate::formats::Projection;

pub struct Linear {
    /// One for each run of projections of one type, with the first output that it gives.
    matrices: Vec<(usize, Matrix)>,
    inputs: usize,
    outputs: usize,
    bias: Option<Weight>,
    adapter: Option<lora::Adapter>,
}

pub struct Record {
    /// Gone once nothing needs it any more.
    input: Option<Tensor>,
    adapter: Option<lora::Record>,
}

impl Record {
    /// Drops what only the output needed. A layer with an adapter has frozen weights.
    pub fn shed(&mut self) {
        if self.adapter.is_some() {
            self.input = None;
        }
    }
}

impl Weight {
    /// Adds the gradient of `output = scale * input @ weight'`, if the weight is trained.
    pub fn add_gradient(&self, output_gradient: &Tensor, input: &Tensor, scale: f32) -> Result<()> {
        let Some(gradient) = &self.gradient else { return Ok(()) };
        Ok(Matmul::new(&output_gradient.t()?, input).scale(scale).addend(gradient).run(gradient)?)
    }
}

/// As many rows as `like` has, which start where wide loads can, whatever their width.
pub fn aligned_rows(like: &Tensor, width: usize) -> Result<Tensor> {
    Ok(beside(like, &[like.shape()[0], width.next_multiple_of(8)])?.narrow(1, 0, width)?)
}

/// The part of the last axis that belongs to `matrix`, whose outputs start at `first`.
fn columns(all: &Tensor, first: usize, matrix: &Matrix) -> Result<Tensor> {
    Ok(all.narrow(all.shape().len() - 1, first, matrix.shape()[0])?)
}

impl Linear {
    pub fn new(builder: &mut Builder, projections: &[Projection]) -> Result<Self> {
        let parts = |kind| Vec::from_iter(projections.iter().map(|of| (format!("{}.{kind}", of.module), of.outputs)));
        let (config, inputs) = (builder.config, projections[0].inputs);
        let (mut matrices, mut outputs) = (Vec::new(), 0);
        for run in parts("weight").chunk_by(|(a, _), (b, _)| config.quantised.get(a) == config.quantised.get(b)) {
            matrices.push((outputs, builder.matrix(run, inputs)?));
            outputs += run.iter().map(|(_, rows)| rows).sum::<usize>();
        }
        Ok(Self {
            matrices,
            inputs,
            outputs,
            bias: projections[0].bias.then(|| builder.fused(&parts("bias"), &[])).transpose()?,
            adapter: builder.add_adapter(projections)?,
        })
    }

    /// For weights whose columns have a delta net's value heads in GGUF's order. Its input, and its adapter, keep
    /// transformers' order.
    pub fn with_tiled_input(mut self, key_heads: usize, value_heads: usize) -> Self {
        let tiling = Tiling { outer: key_heads, inner: value_heads / key_heads };
        for (_, matrix) in self.matrices.iter_mut().filter(|_| tiling.outer > 1 && tiling.inner > 1) {
            *matrix = Matrix::Tiled(Box::new(matrix.clone()), tiling);
        }
        self
    }

    /// All that `backward` needs, which is less work than the output.
    pub fn record(&self, input: Tensor, pass: &Pass) -> Result<Record> {
        let adapter = self.adapter.as_ref().map(|adapter| adapter.record(&input, pass.noise)).transpose()?;
        Ok(Record { input: Some(input), adapter })
    }

    pub fn output(&self, record: &Record, residual: Option<&Tensor>) -> Result<Tensor> {
        let input = record.input.as_ref().expect("a record is shed only after its output");
        let output = aligned_rows(input, self.outputs)?;
        for (first, matrix) in &self.matrices {
            let [bias, residual] = [self.bias(), residual].map(|all| all.map(|all| columns(all, *first, matrix)));
            let (bias, residual) = (bias.transpose()?, residual.transpose()?);
            matrix.apply(input, bias.as_ref(), residual.as_ref(), &columns(&output, *first, matrix)?)?;
        }
        if let Some((adapter, record)) = self.adapter.as_ref().zip(record.adapter.as_ref()) {
            adapter.add_to(record, &output)?;
        }
        Ok(output)
    }

    pub fn forward(&self, input: Tensor, pass: &Pass, residual: Option<&Tensor>) -> Result<(Tensor, Record)> {
        let mut record = self.record(input, pass)?;
        let output = self.output(&record, residual)?;
        record.shed();
        Ok((output, record))
    }

    /// While one token is decoded, quantised weights apply the norm themselves, which saves a launch.
    pub fn forward_normed(&self, mut normed: NormedInput, pass: &Pass) -> Result<(Tensor, Record)> {
        let all_quantised = self.matrices.iter().all(|(_, matrix)| matrix.quantised().is_some());
        if !normed.can_fuse() || self.adapter.is_some() || !all_quantised {
            return self.forward(normed.compute()?, pass, None);
        }
        let output = aligned_rows(normed.input, self.outputs)?;
        for (first, matrix) in &self.matrices {
            let bias = self.bias().map(|all| columns(all, *first, matrix)).transpose()?;
            let (quantised, out) = (matrix.quantised().expect("all are"), columns(&output, *first, matrix)?);
            quantised.apply_normed(normed, bias.as_ref(), &out)?;
            normed.post_norm = None;
        }
        Ok((output, Record { input: None, adapter: None }))
    }

    /// Its weights, if they are one quantised matrix and it has nothing else.
    pub fn bare_quantised(&self) -> Option<&QuantMatrix> {
        match (&self.matrices[..], &self.bias, &self.adapter) {
            ([(_, matrix)], None, None) => matrix.quantised(),
            _ => None,
        }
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
        let gradient = beside(output_gradient, &[output_gradient.shape()[0], self.inputs])?;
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
