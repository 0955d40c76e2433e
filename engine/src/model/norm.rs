//! An RMSNorm of whole rows, and the residual stream.

use lanefuse::Tensor;
use lanefuse::internal::ops::RmsNormLayer;
use lanefuse::internal::{NormedInput, PostNorm};

use super::builder::Builder;
use super::tensors::empty_like;
use super::weight::Weight;
use crate::Result;
use crate::architecture::WeightId;

pub struct Norm {
    weight: Weight,
    offset: f32,
    eps: f32,
}

/// The residual stream. A post norm that updates it is put off until the next norm, because one matvec launch can
/// compute both norms along with its product.
pub struct Stream<'a> {
    values: Tensor,
    pending: Option<Pending<'a>>,
}

/// `(norm(x) + residual) * scale`
struct Pending<'a> {
    norm: &'a Norm,
    x: Tensor,
    residual: Tensor,
    scale: f32,
}

impl From<Tensor> for Stream<'_> {
    fn from(values: Tensor) -> Self {
        Self { values, pending: None }
    }
}

impl Stream<'_> {
    /// Its values, which are right only once [`Norm::of_stream`]'s result has been taken.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Its values, with any post norm done.
    pub fn finish(self) -> Result<Tensor> {
        self.post_norm().map_or(Ok(()), |post_norm| post_norm.run(&self.values))?;
        Ok(self.values)
    }

    fn post_norm(&self) -> Option<PostNorm<'_>> {
        self.pending.as_ref().map(|Pending { norm, x, residual, scale }| PostNorm {
            norm: norm.op(),
            x,
            residual,
            scale: *scale,
        })
    }
}

impl Norm {
    pub fn new(builder: &mut Builder, id: WeightId) -> Result<Self> {
        let config = builder.config;
        Ok(Self { weight: builder.weight(&[id])?, offset: config.norm_offset, eps: config.norm_eps })
    }

    /// The norm of its input times `factor`, which differs in its epsilon alone.
    pub fn of_multiple(self, factor: f32) -> Self {
        Self { eps: self.eps / factor.powi(2), ..self }
    }

    pub fn of<'a>(&'a self, input: &'a Tensor) -> NormedInput<'a> {
        NormedInput { norm: self.op(), input, post_norm: None }
    }

    /// The same for the residual stream. Whatever takes the result brings the stream's values up to date.
    pub fn of_stream<'a>(&'a self, stream: &'a Stream) -> NormedInput<'a> {
        NormedInput { post_norm: stream.post_norm(), ..self.of(&stream.values) }
    }

    /// `(norm(input) + residual) * scale`
    pub fn onto(&self, input: &Tensor, residual: &Tensor, scale: f32) -> Result<Stream<'_>> {
        let pending = Pending { norm: self, x: input.clone(), residual: residual.clone(), scale };
        Ok(Stream { values: empty_like(input, input.shape())?, pending: Some(pending) })
    }

    /// The input's gradient.
    pub fn backward(&self, input: &Tensor, output_gradient: &Tensor) -> Result<Tensor> {
        let gradient = empty_like(input, input.shape())?;
        self.op().of(input).backward(output_gradient, &gradient, self.weight.gradient.as_ref())?;
        Ok(gradient)
    }

    /// Adds the input's gradient to `gradient`.
    pub fn backward_onto(&self, input: &Tensor, output_gradient: Tensor, gradient: &Tensor) -> Result<()> {
        Ok(self.op().of(input).backward_adding(&output_gradient, gradient, self.weight.gradient.as_ref())?)
    }

    pub fn op(&self) -> RmsNormLayer<'_> {
        RmsNormLayer { weight: &self.weight.value, offset: self.offset, eps: self.eps }
    }
}
