//! The final norm and the output head. Only tokens that are labelled or asked for get this far.

use lanefuse::internal::ops::soft_cap;
use lanefuse::{DType, Embedding, Tensor};

use super::builder::Builder;
use super::lora::Table;
use super::norm::{Norm, Stream};
use super::tensors::rows_of;
use super::weight::Group;
use crate::Result;
use crate::architecture::WeightRole;

pub struct Head {
    norm: Norm,
    pub table: Table,
    cap: Option<f32>,
}

impl Head {
    pub fn new(builder: &mut Builder, embedding: &Table) -> Result<Self> {
        builder.start(Group::Head)?;
        let norm = Norm::new(builder, WeightRole::FinalNorm.into())?;
        Ok(Self { norm, table: Table::head(builder, embedding)?, cap: builder.config.logit_cap })
    }

    /// Of the `wanted` rows, or of all.
    pub fn logits(&self, mut stream: Stream, wanted: Option<&Tensor>) -> Result<Tensor> {
        if let Some(wanted) = wanted {
            stream = rows_of(&stream.finish()?, wanted)?.into();
        }
        let (normed, matrix) = (self.norm.of_stream(&stream), self.table.matrix(true)?);
        let logits = Tensor::empty(normed.input.device(), DType::F32, &[normed.input.shape()[0], matrix.shape()[0]])?;
        match matrix.quantised() {
            Some(matrix) => matrix.apply_normed(normed, None, &logits)?,
            None => matrix.apply(&normed.compute()?, None, None, &logits)?,
        }
        self.cap.map_or(Ok(()), |cap| soft_cap(&logits, cap))?;
        Ok(logits)
    }

    /// The final norm alone.
    pub fn normalise(&self, states: &Tensor) -> Result<Tensor> {
        Ok(self.norm.of(states).compute()?)
    }

    /// Writes the negative log-probability of each `labelled` token's target to `out`. Given a weight for each, it also
    /// replaces `stream` with the gradient of their weighted sum.
    pub fn score(
        &self,
        stream: &Tensor,
        [labelled, targets]: [&Tensor; 2],
        uses_adapters: bool,
        weights: Option<&[f32]>,
        out: &Tensor,
    ) -> Result<()> {
        let picked = rows_of(stream, labelled)?;
        let (normed, matrix) = (self.norm.of(&picked).compute()?, self.table.matrix(uses_adapters)?);
        let loss = matrix.cross_entropy(&normed, targets).soft_cap(self.cap);
        let Some(weights) = weights else { return Ok(loss.run(out)?) };
        let weights = Tensor::from_slice(stream.device(), &[weights.len()], weights)?;
        let matrix_gradient = matrix.trained().and_then(|weight| weight.gradient.as_ref());
        loss.forward_and_backward(out, &weights, &normed, matrix_gradient)?;
        // By now `normed` holds its own gradient, and the stream's values are needed no more.
        let picked_gradient = self.norm.backward(&picked, &normed)?;
        stream.fill_with_zeros()?;
        Ok(Embedding::new(stream, labelled).backward(&picked_gradient, stream)?)
    }
}
