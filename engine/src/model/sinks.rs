//! Attention's sinks: a weight in the model's type, which the kernels take in f32.

use lanefuse::{DType, Tensor};

use super::builder::Builder;
use super::weight::Weight;
use crate::Result;
use crate::architecture::WeightRole;

pub struct Sinks {
    pub weight: Weight,
    /// The values in f32, unless training changes them.
    frozen: Option<Tensor>,
}

impl Sinks {
    pub fn new(builder: &mut Builder, layer: usize) -> Result<Self> {
        let weight = builder.weight(&[WeightRole::Sinks.in_layer(layer)])?;
        let frozen = weight.gradient.is_none().then(|| weight.value.to_dtype(DType::F32)).transpose()?;
        Ok(Self { weight, frozen })
    }

    pub fn values(&self) -> Result<Tensor> {
        Ok(self.frozen.clone().map_or_else(|| self.weight.value.to_dtype(DType::F32), Ok)?)
    }
}
