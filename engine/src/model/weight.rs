//! A weight with its gradient.

use lanefuse::{Matmul, Tensor};

use crate::Result;
use crate::architecture::{WeightId, WeightRole};

/// Weights whose gradients are complete at the same moment of the backward pass. They sort as the forward pass meets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Group {
    /// The embedding, which comes last; with it a tied output head, and what makes the layers' own inputs.
    Embedding,
    /// A decoder layer.
    Layer(usize),
    /// The final norm and an untied output head.
    Head,
}

impl Group {
    pub(super) fn of(id: WeightId) -> Self {
        let is_of_head = matches!(id.role, WeightRole::FinalNorm | WeightRole::Head);
        id.layer.map_or(if is_of_head { Self::Head } else { Self::Embedding }, Self::Layer)
    }
}

/// A tensor as a checkpoint has it. It may be some rows of a fused weight.
#[derive(Clone)]
pub struct NamedWeight {
    /// Its name in transformers or peft.
    pub name: String,
    /// Its values.
    pub value: Tensor,
    /// Its gradient, if it is trained.
    pub gradient: Option<Tensor>,
    /// When that is complete.
    pub group: Group,
}

impl NamedWeight {
    /// Zeroes the gradient, if there is one.
    pub fn clear_gradient(&self) -> Result<()> {
        Ok(self.gradient.as_ref().map_or(Ok(()), Tensor::fill_with_zeros)?)
    }
}

#[derive(Clone)]
pub struct Weight {
    pub value: Tensor,
    pub gradient: Option<Tensor>,
}

impl Weight {
    pub fn narrow(&self, start: usize, length: usize) -> Result<Self> {
        self.view(|tensor| tensor.narrow(0, start, length))
    }

    pub fn view(&self, view: impl Fn(&Tensor) -> lanefuse::Result<Tensor>) -> Result<Self> {
        Ok(Self { value: view(&self.value)?, gradient: self.gradient.as_ref().map(view).transpose()? })
    }

    /// Adds the gradient of `output = scale * input @ weight'`, if the weight is trained.
    pub fn add_gradient(&self, output_gradient: &Tensor, input: &Tensor, scale: f32) -> Result<()> {
        let Some(gradient) = &self.gradient else { return Ok(()) };
        Ok(Matmul::new(&output_gradient.t()?, input).scale(scale).addend(gradient).run(gradient)?)
    }

    /// Adds the sum of the rows to the gradient of this vector, if it is trained. Unlike `column_sum`, it takes any width.
    pub fn add_rows_to_gradient(&self, rows: &Tensor) -> Result<()> {
        if self.gradient.is_none() {
            return Ok(());
        }
        let (count, dtype) = (rows.shape()[0], self.value.dtype());
        let ones = Tensor::from_slice(rows.device(), &[count, 1], &vec![1f32; count])?.to_dtype(dtype)?;
        self.view(|vector| vector.reshape(&[1, vector.len()]))?.add_gradient(&ones, &rows.to_dtype(dtype)?, 1.0)
    }

    pub fn named(self, name: String, group: Group) -> NamedWeight {
        NamedWeight { name, value: self.value, gradient: self.gradient, group }
    }
}
