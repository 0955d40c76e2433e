//! The final norm and the output head. Only tokens that are labelled or asked for get this far.

use lanefuse::internal::ops::{cross_entropy, gather_rows, scatter_add_rows, soft_cap};
use lanefuse::{DType, Tensor};

use super::builder::Builder;
use super::matrix::Matrix;
use super::norm::{Norm, Stream};
use super::tensors::empty_like;
use super::weight::Group;
use crate::Result;
use crate::architecture::WeightRole;

/// The most logits that exist at a time: 1,024 tokens of a vocabulary of 152,000 in bf16.
const CHUNK_BYTES: usize = 320_000_000;
/// A chunk is a whole number of matmul tiles.
const CHUNK_UNIT: usize = 128;

/// The most tokens that go through the output head at a time in training.
pub fn head_chunk(vocabulary: usize, dtype: DType) -> usize {
    (CHUNK_BYTES / (vocabulary * dtype.size()) / CHUNK_UNIT).max(1) * CHUNK_UNIT
}

pub struct Head {
    norm: Norm,
    matrix: Matrix,
    cap: Option<f32>,
}

impl Head {
    pub fn new(builder: &mut Builder, embedding: &Matrix) -> Result<Self> {
        builder.start(Group::Head)?;
        let norm = Norm::new(builder, WeightRole::FinalNorm.into())?;
        let matrix =
            if builder.config.tied { embedding.clone() } else { builder.matrix(&[WeightRole::Head.into()])? };
        Ok(Self { norm, matrix, cap: builder.config.logit_cap })
    }

    /// Of the `wanted` rows, or of all.
    pub fn logits(&self, mut stream: Stream, wanted: Option<&Tensor>) -> Result<Tensor> {
        if let Some(wanted) = wanted {
            stream = rows_of(&stream.finish()?, wanted)?.into();
        }
        let normed = self.norm.of_stream(&stream);
        let logits =
            Tensor::empty(normed.input.device(), DType::F32, &[normed.input.shape()[0], self.matrix.shape()[0]])?;
        match self.matrix.quantised() {
            Some(matrix) => matrix.apply_normed(normed, None, &logits)?,
            None => self.matrix.apply(&normed.compute()?, None, None, &logits)?,
        }
        self.cap.map_or(Ok(()), |cap| soft_cap(&logits, cap))?;
        Ok(logits)
    }

    /// Writes the negative log-probability of each `labelled` token's target to `out`. Given a weight for each, it also
    /// replaces `stream` with the gradient of their weighted sum. Each chunk of logits is overwritten with its
    /// own gradient and goes straight back through the head.
    pub fn score(
        &self,
        stream: &Tensor,
        [labelled, targets]: [&Tensor; 2],
        weights: Option<&[f32]>,
        out: &Tensor,
    ) -> Result<()> {
        let picked = rows_of(stream, labelled)?;
        let normed = self.norm.of(&picked).compute()?;
        let vocabulary = self.matrix.shape()[0];
        let chunk = head_chunk(vocabulary, stream.dtype());
        let buffer = empty_like(stream, &[chunk.min(labelled.len()), vocabulary])?;
        for first in (0..labelled.len()).step_by(chunk) {
            let count = chunk.min(labelled.len() - first);
            let part = |tensor: &Tensor| tensor.narrow(0, first, count);
            let (hidden, logits) = (part(&normed)?, buffer.narrow(0, 0, count)?);
            self.matrix.apply(&hidden, None, None, &logits)?;
            let Some(weights) = weights else {
                cross_entropy(&logits, &part(targets)?, self.cap, None, &part(out)?)?;
                continue;
            };
            // The kernel takes one weight, so each run of equal weights is a launch.
            let mut start = 0;
            for run in weights[first..][..count].chunk_by(|a, b| a == b) {
                let own = |tensor: &Tensor| tensor.narrow(0, start, run.len());
                cross_entropy(&own(&logits)?, &own(&part(targets)?)?, self.cap, Some(run[0]), &own(&part(out)?)?)?;
                start += run.len();
            }
            self.matrix.trained().map_or(Ok(()), |weight| weight.add_gradient(&logits, &hidden, 1.0))?;
            self.matrix.apply_transposed(&logits, None, &hidden)?;
        }
        if weights.is_none() {
            return Ok(());
        }
        drop(buffer);
        // By now `normed` holds its own gradient, and the stream's values are needed no more.
        let picked_gradient = self.norm.backward(&picked, &normed)?;
        stream.fill_with_zeros()?;
        Ok(scatter_add_rows(&picked_gradient, labelled, stream)?)
    }
}

fn rows_of(stream: &Tensor, indices: &Tensor) -> Result<Tensor> {
    let rows = empty_like(stream, &[indices.len(), stream.shape()[1]])?;
    gather_rows(stream, indices, &rows)?;
    Ok(rows)
}
