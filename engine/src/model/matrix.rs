//! A weight matrix, dense or quantised, and the three ways in which a model uses one.

use lanefuse::internal::QuantMatrix;
use lanefuse::internal::ops::gather_rows;
use lanefuse::{Matmul, Tensor};

use super::builder::Weight;
use crate::Result;

/// It has a row for each output. Cloning it shares its memory.
#[derive(Clone)]
pub enum Matrix {
    Dense(Weight),
    /// Never trained.
    Quantised(Box<QuantMatrix>),
}

impl Matrix {
    pub fn shape(&self) -> [usize; 2] {
        match self {
            Self::Dense(weight) => [0, 1].map(|axis| weight.value.shape()[axis]),
            Self::Quantised(matrix) => [matrix.rows(), matrix.columns()],
        }
    }

    /// The weight, if it is trained.
    pub fn trained(&self) -> Option<&Weight> {
        match self {
            Self::Dense(weight) if weight.gradient.is_some() => Some(weight),
            _ => None,
        }
    }

    /// `out = input @ self' + bias + addend`
    pub fn apply(&self, input: &Tensor, bias: Option<&Tensor>, addend: Option<&Tensor>, out: &Tensor) -> Result<()> {
        Ok(match self {
            Self::Dense(weight) => product(input, &weight.value.t()?, bias, addend, out),
            Self::Quantised(matrix) => matrix.apply(input, bias, addend, out),
        }?)
    }

    /// `out = gradient @ self + addend`
    pub fn apply_transposed(&self, gradient: &Tensor, addend: Option<&Tensor>, out: &Tensor) -> Result<()> {
        Ok(match self {
            Self::Dense(weight) => product(gradient, &weight.value, None, addend, out),
            Self::Quantised(matrix) => matrix.apply_transposed(gradient, addend, out),
        }?)
    }

    pub fn gather_rows(&self, indices: &Tensor, out: &Tensor) -> Result<()> {
        Ok(match self {
            Self::Dense(weight) => gather_rows(&weight.value, indices, out),
            Self::Quantised(matrix) => matrix.gather_rows(indices, out),
        }?)
    }
}

fn product(
    a: &Tensor,
    b: &Tensor,
    bias: Option<&Tensor>,
    addend: Option<&Tensor>,
    out: &Tensor,
) -> lanefuse::Result<()> {
    let product = Matmul::new(a, b);
    let product = bias.map_or(product, |bias| product.bias(bias));
    addend.map_or(product, |addend| product.addend(addend)).run(out)
}
